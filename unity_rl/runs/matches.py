"""From the arguments of ``eval`` to what it plays: policies, opponent, lessons and settings."""

import contextlib
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from unity_rl.errors import InputError
from unity_rl.paths import user_path
from unity_rl.runs.curriculum import find_lessons, lesson_title
from unity_rl.runs.evaluation import Match, Opponent
from unity_rl.runs.policies import PolicyLoader, reached_lessons
from unity_rl.settings.loading import load_settings
from unity_rl.settings.parameters import Parameter
from unity_rl.settings.private import LAUNCH_KEYS, trusted_launch
from unity_rl.settings.run import EnvSettings, RunSettings
from unity_rl.storage.folder import existing_run
from unity_rl.storage.run_settings import read_run_config
from unity_rl.storage.shipped import ActionChoice

logger = logging.getLogger(__name__)


class Subject(NamedTuple):
    folder: Path
    model: Path | None  # if an ONNX file is meant
    checkpoint: str | None
    trained: RunSettings | None  # the settings of its run, if they are known
    as_stored: Mapping[str, Any]  # and as its folder has them


def find_subject(run: Path, checkpoint: str | None, overrides: Mapping[str, Any]) -> Subject:
    folder, model = (run.parent, run) if is_model(run) else (existing_run(run), None)
    if model and checkpoint not in (None, "latest"):
        raise InputError(f"--checkpoint chooses within a run folder, and {run} is a model.")
    chosen = {key: overrides[key] for key in LAUNCH_KEYS if key in overrides}
    try:
        config = read_run_config(folder, lambda: load_settings({}, chosen).to_dict())
        trained = load_settings(config)
    except InputError:
        if not model:
            raise
        return Subject(folder, model, None, None, {})  # alone, or in a folder of mlagents-learn's
    trained = trained.model_copy(update=trusted_launch(config.as_stored, chosen))
    if checkpoint and is_model(named := user_path(checkpoint)):
        model = named if named.exists() else run / named
    return Subject(folder, model, None if model else checkpoint, trained, config.as_stored)


def is_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def prepare_match(
    stack: contextlib.ExitStack,
    subject: Subject,
    settings: EnvSettings,
    *,
    episodes: int,
    actions: ActionChoice | None,
    epsilon: float | None,
    opponent: str | None,
    lessons: Sequence[str],
    is_watched: bool,
    inherits_limit: bool,
) -> Match:
    loader, trained = (
        PolicyLoader(stack, settings.seed or 0, settings.renamed_sensors),
        subject.trained,
    )
    numbers = _lessons(subject, settings.environment_parameters, lessons)
    if subject.model:
        if epsilon is not None:
            logger.warning("evaluation_epsilon has no effect on an ONNX model.")
        policies = loader.model(subject.model, actions)
    else:
        explorations = (
            (getattr(e.algorithm, "exploration", None) for e in trained.every_behavior)
            if trained
            else ()
        )
        is_greedy = not any(getattr(each, "evaluation_epsilon", 0) for each in explorations)
        policies = loader.run(subject.folder, subject.checkpoint, actions, epsilon, is_greedy)

    rival: Opponent
    if opponent is None:
        # Teams that were trained together, without self-play, need not be rivals at all.
        rival = "self" if is_watched or (trained and not trained.has_self_play) else "auto"
    elif opponent.lower() in ("self", "random"):
        rival = "self" if opponent.lower() == "self" else "random"
    elif is_model(path := user_path(opponent)):
        rival = loader.model(path)
    elif path.is_file():
        rival = loader.checkpoint(path)
    elif path.is_dir():
        rival = loader.run(existing_run(path))
    else:
        raise InputError(
            f"--opponent is '{opponent}', which does not exist. Give random, self, a run's "
            "folder, a checkpoint or an .onnx file."
        )
    sibling = functools.partial(loader.sibling, subject.folder)
    limit = trained.max_episode_steps if trained and inherits_limit else None
    return Match(policies, rival, sibling, episodes, numbers, limit)


def _lessons(
    subject: Subject, parameters: Mapping[str, Parameter], wanted: Sequence[str]
) -> dict[str, int]:
    """Those that the run reached, whichever of its policies plays, so that all can be compared."""
    curricula = {name: each for name, each in parameters.items() if each.curriculum}
    numbers = {name: len(each.lessons) - 1 for name, each in curricula.items()}
    if curricula and subject.trained and (state := reached_lessons(subject.folder)):
        known = {name: each for name, each in curricula.items() if name in state["lessons"]}
        numbers |= find_lessons(known, state)
    for text in wanted:
        if not curricula:
            raise InputError(
                "--lesson needs a curriculum, and none is known here. Set the parameter itself, "
                "as in --set environment_parameters.NAME=2."
            )
        name, _, lesson = text.partition("=")
        if name.strip() in curricula and lesson:
            meant = {name.strip(): curricula[name.strip()]}
        else:
            meant, lesson = curricula, text
        found = {name: _lesson_number(each, lesson.strip()) for name, each in meant.items()}
        if all(number is None for number in found.values()):
            listed = "; ".join(
                f"'{name}' has "
                + ", ".join(lesson_title(each, n) for n in range(len(each.lessons)))
                for name, each in curricula.items()
            )
            raise InputError(
                f"There is no lesson '{text}': {listed}. Give a number, a name or last, alone "
                "or as PARAMETER=LESSON."
            )
        numbers |= {name: number for name, number in found.items() if number is not None}
    return numbers


def _lesson_number(parameter: Parameter, text: str) -> int | None:
    names = [lesson.name.casefold() for lesson in parameter.lessons]
    if text in map(str, range(len(names))):
        return int(text)
    if text and text.casefold() in names:
        return names.index(text.casefold())
    return len(names) - 1 if text.lower() == "last" else None

"""Settings that depend on the command, or on the behaviours that a scene turns out to have."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from unity_rl.errors import InputError
from unity_rl.settings.algorithms import LearningSettings
from unity_rl.settings.explaining import is_typo
from unity_rl.settings.fields import Scope, unused_settings
from unity_rl.settings.loading import load_settings, validate, warn_of_unused
from unity_rl.settings.run import (
    GYM_COPIES,
    RESTART_SETTINGS,
    EnvSettings,
    RunSettings,
    evaluation_seed,
)
from unity_rl.settings.yaml_text import Document
from unity_rl.types import Spec

logger = logging.getLogger(__name__)

_EPSILON = "algorithm.exploration.evaluation_epsilon"
# A capture frame rate unties game time from the clock, so 0 is part of normal speed.
NORMAL_SPEED = {"time_scale": 1, "capture_frame_rate": 0, "target_frame_rate": 60}
WINDOW = {"graphics": True, "width": 1280, "height": 720}


def env_settings(base: dict[str, Any], overrides: Mapping[str, Any]) -> EnvSettings:
    settings = validate(EnvSettings, Document(base, {}), overrides)
    warn_of_unused(settings)
    return settings


def take_epsilon(overrides: dict[str, Any]) -> float | None:
    """Remove the one setting of an algorithm that evaluation has, and check it."""
    if (epsilon := overrides.pop(_EPSILON, None)) is None:
        return None
    checked = load_settings({"algorithm": {"name": "dqn"}}, {_EPSILON: epsilon})
    return checked.to_dict()["algorithm"]["exploration"]["evaluation_epsilon"]


def evaluation_settings(
    trained: RunSettings | None,
    overrides: Mapping[str, Any],
    episodes: int,
    render: bool,
    recording: bool,
) -> EnvSettings:
    """Those that trained the policy, if they are known, for one player or a few copies."""
    trained = trained or RunSettings()
    base = trained.model_dump(
        include=set(EnvSettings.model_fields) - {"num_envs", "base_port", "lockstep"}
    )
    base["seed"] = evaluation_seed(trained.seed)
    kind = EnvSettings.model_construct(env=str(overrides.get("env", trained.env))).kind
    if kind != trained.kind:  # they were meant for another kind of player
        base |= {"env_args": (), "engine": {}}
        base = {key: value for key, value in base.items() if key not in RESTART_SETTINGS}
    if kind == "gym":
        del base["environment_parameters"], base["num_areas"]
    else:  # Unity plays on after a cut, so that would score only a part of each episode
        del base["max_episode_steps"], base["gym_image_layout"]
    if kind in (
        "build",
        "standin",
    ):  # a score that leaves out the episodes that crashed is not true
        base["max_restarts"] = 0
    if kind == trained.kind == "editor":
        base["base_port"] = trained.base_port
    if kind == "gym":
        base["num_envs"] = 1 if render or recording else min(episodes, GYM_COPIES)
    if render and kind in ("build", "editor"):
        base["engine"] |= NORMAL_SPEED
    if render and kind == "build":
        base["engine"] |= WINDOW

    settings = env_settings(base, overrides)
    _check_parameters(trained, settings)
    if render and kind == "build" and not settings.engine.graphics:
        raise InputError("--render needs graphics. Leave out --no-graphics.")
    return settings


def _check_parameters(trained: RunSettings, now: EnvSettings) -> None:
    known = trained.environment_parameters
    for name in now.environment_parameters.keys() - known.keys() if known else ():
        logger.warning(
            "The run never set the parameter '%s'. It set %s. A scene ignores a name that it "
            "does not read.",
            *(name, ", ".join(map(repr, known))),
        )


_IF_THERE_ARE_TWO = (
    " If these are two behaviours, list both under per_behavior (or under behaviors, in a file "
    "for mlagents-learn)."
)


def refuse_misspelt_behavior(
    name: str, known: Collection[str], listed: Collection[str], watched: Collection[str]
) -> None:
    """Stop if the config has a name that is nearly this behaviour's, and is no known one's.

    ``listed`` are those under ``per_behavior``, and ``watched`` those that a curriculum waits for.
    Any other name may be that of a behaviour which has yet to appear.
    """
    for subject, names in (("The config lists", listed), ("A curriculum waits for", watched)):
        for typed in (each for each in names if each not in known):
            plain = typed.partition("?team=")[0]
            is_same, is_close = plain.casefold() == name.casefold(), is_typo(plain, name)
            if is_same or (is_close and not (typed in listed and name in listed)):
                advice = "" if is_same else _IF_THERE_ARE_TWO
                raise InputError(
                    f"{subject} '{typed}', but the scene's behaviour is '{name}'. Write the name "
                    f"as the scene does, letter case included.{advice}"
                )
            if is_close:
                logger.warning(
                    "%s '%s', which has not appeared. Is '%s' meant?", subject, typed, name
                )


def unused_in_scene(settings: LearningSettings, spec: Spec) -> dict[str, str]:
    """The changed settings of an algorithm that this behaviour has no use for, with the reasons."""
    return unused_settings(Scope(settings, spec=spec))

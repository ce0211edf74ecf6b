"""The ``tournament`` command: saved policies play each other, and are rated by the results."""

import contextlib
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unity_rl.errors import InputError
from unity_rl.runner.context import open_env
from unity_rl.runner.evaluation import (
    EvalSource,
    Evaluation,
    Opponent,
    choose_lessons,
    is_model,
)
from unity_rl.runner.policies import LoadedPolicy, PolicyLoader
from unity_rl.runner.ranking import kept_policies
from unity_rl.settings.parameters import samplers_at
from unity_rl.settings.run import EnvSettings
from unity_rl.storage.run_settings import find_run
from unity_rl.viz.rendering import Renderer, RenderOptions

RANDOM = "random"
RATING_OF_RANDOM = 1000.0
MOST_POLICIES = 40
_ELO_PER_LOG_ODDS = 400 / math.log(10)
_LEVELS = {"easy": 1 / 3, "medium": 2 / 3, "hard": 1.0}  # of the way from random play to the best

logger = logging.getLogger(__name__)


def find_entrants(given: Sequence[Path]) -> list[Path]:
    """Each file itself, and all that each run or behaviour has kept."""
    paths: list[Path] = []
    for path in given:
        if is_model(path) or path.is_file():
            paths.append(path)
        else:
            paths += (each for _, each in reversed(kept_policies(path, find_run(path, None)[0])))
    paths = list({path.resolve(): path for path in paths}.values())
    if len(paths) > MOST_POLICIES:
        raise InputError(
            f"These are {len(paths)} policies, and a tournament takes {MOST_POLICIES} at most, "
            "since each plays every other. Name some of their files."
        )
    return paths


def run_tournament(
    paths: Sequence[Path], source: EvalSource, settings: EnvSettings, episodes: int
) -> dict[str, Any]:
    """``source`` gives the lesson to play in."""
    with contextlib.ExitStack() as stack:
        loader = PolicyLoader(stack, settings.seed or 0, settings.renamed_sensors)
        entrants = {
            str(path): (loader.model if is_model(path) else loader.checkpoint)(path)
            for path in paths
        }
        pool, check_stop = stack.enter_context(open_env(settings))
        parameters = settings.environment_parameters
        pool.set_parameters(samplers_at(parameters, choose_lessons(source, parameters, ())))
        unseen = Renderer(RenderOptions(), settings, pool, episodes, None)
        limit = source.trained.max_episode_steps if source.trained else None
        matches: list[dict[str, Any]] = []

        def play(own: Mapping[str, LoadedPolicy], other: Opponent, name: str) -> dict[str, Any]:
            place = episodes, limit, settings, pool, unseen, check_stop
            evaluation = Evaluation(own, other, lambda *_: None, *place)
            evaluation.play()
            if not evaluation.has_opponents:
                raise InputError(
                    "A tournament needs a scene with two teams, and this has one. To rank a run's "
                    "checkpoints by their scores, use: unity-rl eval RUN --checkpoint all"
                )
            evaluation.check_counts()
            ((behavior, scores),) = evaluation.results().items()
            counts = {key: scores[key] for key in ("wins", "draws", "losses")}
            matches.append({"policy": scores["policy"], "opponent": name, **counts})
            logger.info(
                "%s against %s: %d won, %d drawn, %d lost.",
                *(Path(scores["policy"]).name, Path(name).name, *counts.values()),
            )
            return {"policy": scores["policy"], "behavior": behavior, "step": scores["step"]}

        rows = {name: play(policy, "random", RANDOM) for name, policy in entrants.items()}
        for first, second in itertools.combinations(rows, 2):
            teams = (set(pool.teams[rows[each]["behavior"]].values()) for each in (first, second))
            is_one_behavior = rows[first]["behavior"] == rows[second]["behavior"]
            own, others = teams
            if (len(own) > 1) if is_one_behavior else own.isdisjoint(others):
                play(entrants[first], entrants[second], rows[second]["policy"])
    return _standings(list(rows.values()), matches)


def ratings(names: Sequence[str], matches: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """The Elo ratings that make the results likeliest, with the first at 0 (Bradley and Terry).

    Each match gets one more draw, or a policy that never lost would be rated infinitely high.
    """
    points = np.zeros((len(names), len(names)))
    for match in matches:
        own, other = names.index(match["policy"]), names.index(match["opponent"])
        points[own, other] += match["wins"] + (match["draws"] + 1) / 2
        points[other, own] += match["losses"] + (match["draws"] + 1) / 2
    games, strengths = points + points.T, np.ones(len(names))
    for _ in range(10_000):  # s_i = points_i / Σ_j games_ij / (s_i + s_j)
        strengths = points.sum(axis=1) / (games / (strengths[:, None] + strengths)).sum(axis=1)
    return _ELO_PER_LOG_ODDS * np.log(strengths / strengths[0])


def _standings(rows: list[dict[str, Any]], matches: list[dict[str, Any]]) -> dict[str, Any]:
    rated = ratings([RANDOM, *(row["policy"] for row in rows)], matches)[1:]
    for row, rating in zip(rows, rated.tolist(), strict=True):
        own = [each for each in matches if each["policy"] == row["policy"]]
        faced = [each for each in matches if each["opponent"] == row["policy"]]
        row["elo"] = RATING_OF_RANDOM + rating
        for key, reverse in ("wins", "losses"), ("draws", "draws"), ("losses", "wins"):
            row[key] = sum(each[key] for each in own) + sum(each[reverse] for each in faced)
    rows.sort(key=lambda row: row["elo"], reverse=True)
    behaviors = {row["behavior"]: None for row in rows}
    levels = {name: _levels([r for r in rows if r["behavior"] == name]) for name in behaviors}
    return {"standings": rows, "matches": matches, "levels": levels}


def _levels(rows: list[dict[str, Any]]) -> dict[str, str]:
    """Of one behaviour's policies, best first. Each level is weaker than the one above it."""
    lead, levels = rows[0]["elo"] - RATING_OF_RANDOM, {}
    for spare, (level, share) in reversed(list(enumerate(_LEVELS.items()))):
        if rows and lead > 0:
            wanted = RATING_OF_RANDOM + share * lead
            row = min(rows[: max(len(rows) - spare, 1)], key=lambda r: abs(r["elo"] - wanted))
            levels[level], rows = row["policy"], rows[rows.index(row) + 1 :]
    return dict(reversed(levels.items()))

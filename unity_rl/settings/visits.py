"""The environment settings of ``eval`` and ``inspect``."""

import logging
from collections.abc import Mapping
from typing import Any

from unity_rl.errors import InputError
from unity_rl.settings.loading import load_settings, validate, warn_of_unused
from unity_rl.settings.run import (
    GYM_COPIES,
    RESTART_SETTINGS,
    EnvSettings,
    RunSettings,
    evaluation_seed,
)
from unity_rl.settings.yaml_text import Document

_EPSILON = "algorithm.exploration.evaluation_epsilon"
# A capture frame rate unties game time from the clock, so 0 is part of normal speed.
NORMAL_SPEED = {"time_scale": 1, "capture_frame_rate": 0, "target_frame_rate": 60}
WINDOW = {"graphics": True, "width": 1280, "height": 720}

logger = logging.getLogger(__name__)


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

"""The commands as functions. Each returns the plain data that its command prints or stores.

What is slow to import is imported where it is used, so that bad input is refused at once.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unity_rl.errors import InputError
from unity_rl.experience.action_table import read_action_table
from unity_rl.pools.opening import player_program
from unity_rl.runs.folder import CONFIGURATION
from unity_rl.settings.loading import (
    Config,
    default_run_id,
    dotted,
    load_settings,
    validate,
    warn_of_unused,
)
from unity_rl.settings.run import EnvSettings
from unity_rl.settings.yaml_text import Document

PathLike = str | os.PathLike[str]

# Added to the run's seed, so that evaluation plays episodes that training did not.
_EVALUATION_SEED_OFFSET = 1_000_003
_EVALUATION_EPSILON = "algorithm.exploration.evaluation_epsilon"

logger = logging.getLogger(__name__)


def train(
    config: Config,
    *,
    env: PathLike | None = None,
    env_args: Sequence[str] | None = None,
    num_envs: int | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
    run_id: str | None = None,
    results_dir: PathLike | None = None,
    timeout_wait: float | None = None,
    overrides: Mapping[str, Any] | None = None,
    force: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Train, and return what is written to ``summary.json``; its ``run`` is the run's folder.

    ``config`` is a preset's name, a YAML file or a mapping. ``overrides`` changes any setting by
    its dotted key, as ``--set`` does. The named arguments beat both. Ctrl+C saves and returns with
    the status ``stopped``.
    """
    from unity_rl.runs.session import run_training

    named = _given(
        env=env,
        env_args=env_args,
        num_envs=num_envs,
        max_steps=max_steps,
        seed=seed,
        run_id=run_id,
        results_dir=results_dir,
        timeout_wait=timeout_wait,
    )
    settings = load_settings(config, {**(overrides or {}), **named})
    settings = settings.model_copy(update={"run_id": settings.run_id or default_run_id(config)})
    warn_of_unused(settings)
    return run_training(settings, force, progress)


def evaluate(
    run: PathLike,
    *,
    env: PathLike | None = None,
    env_args: Sequence[str] | None = None,
    episodes: int = 20,
    checkpoint: PathLike = "latest",
    seed: int | None = None,
    timeout_wait: float | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Play a run's policies without exploration, by default in the environment that trained them.

    Returns ``{"behaviors": {name: {"episodes", "mean_return", ...}}}``.
    """
    folder = Path(run).expanduser()
    if not (folder / CONFIGURATION).is_file():
        raise InputError(
            f"{folder} is not a run folder: it has no {CONFIGURATION}. "
            "Give the folder that training made, such as results/reacher."
        )
    if not isinstance(episodes, int) or episodes < 1:
        raise InputError(f"episodes must be a whole number of 1 or more, not {episodes!r}.")
    trained = load_settings(folder / CONFIGURATION)
    stored = trained.model_dump(include=set(EnvSettings.model_fields) - {"num_envs", "base_port"})
    if env is not None and EnvSettings(env=os.fspath(env) or None).kind != trained.kind:
        del stored["env_args"], stored["engine"]  # they were meant for another kind of player
    stored["seed"] = ((trained.seed or 0) + _EVALUATION_SEED_OFFSET) % 2**31
    named = _given(env=env, env_args=env_args, seed=seed, timeout_wait=timeout_wait)
    changes = dotted((overrides or {}).items())
    epsilon = changes.pop(_EVALUATION_EPSILON, None)
    if epsilon is not None:
        checked = load_settings({"algorithm": {"name": "dqn"}}, {_EVALUATION_EPSILON: epsilon})
        epsilon = checked.to_dict()["algorithm"]["exploration"]["evaluation_epsilon"]
    settings = _env_settings(stored, changes | named)
    if settings.kind == "gym" and settings.num_envs is None:
        settings = settings.model_copy(update={"num_envs": min(episodes, settings.worker_count)})
    if settings.kind == trained.kind == "editor" and settings.base_port is None:
        settings = settings.model_copy(update={"base_port": trained.base_port})

    from unity_rl.runs.evaluation import run_evaluation

    return run_evaluation(folder, settings, os.fspath(checkpoint), episodes, epsilon)


def check(config: Config, *, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return a config's resolved settings. Nothing is started; a missing build is a warning."""
    settings = load_settings(config, overrides)
    warn_of_unused(settings)
    try:
        if settings.env is not None:
            player_program(settings)
    except InputError as problem:
        if settings.kind != "build":
            raise
        logger.warning("%s", problem)
    for table in settings.action_tables():
        if Path(table).expanduser().exists():
            read_action_table(table)
        else:
            logger.warning("The action table %s is missing.", table)
    return settings.to_dict()


def inspect(
    env: PathLike,
    *,
    env_args: Sequence[str] | None = None,
    timeout_wait: float | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Run an environment briefly, and describe each behaviour's agents, sensors and actions."""
    from unity_rl.runs.inspection import run_inspection

    if os.fspath(env).lower().endswith(".demo"):
        raise InputError(
            "unity-rl does not read .demo recordings. Give inspect the build that recorded it."
        )
    named = _given(env=env, env_args=env_args, timeout_wait=timeout_wait)
    return run_inspection(_env_settings({"num_envs": 1}, {**(overrides or {}), **named}))


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _env_settings(base: dict[str, Any], overrides: Mapping[str, Any]) -> EnvSettings:
    settings = validate(EnvSettings, Document(base, {}), overrides)
    warn_of_unused(settings)
    return settings

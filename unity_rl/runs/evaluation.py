"""Playing saved policies without exploration."""

import dataclasses
import itertools
import logging
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.errors import InputError, StoppedError
from unity_rl.experience.collector import Collector, Controller
from unity_rl.experience.idle import IdlePolicy
from unity_rl.experience.transitions import Episode
from unity_rl.runs.checkpoints import Checkpoint, find_checkpoints, load_checkpoint
from unity_rl.runs.hardware import torch_configured
from unity_rl.runs.training import ABSENT_EXCHANGES
from unity_rl.runs.visiting import visit
from unity_rl.settings.algorithms import DqnSettings
from unity_rl.settings.run import EnvSettings
from unity_rl.steps import Spec

# One agent whose episode never ends must not hold up the result for ever.
_MOST_EPISODES_PER_COUNTED = 200
_REPORT_SECONDS = 10.0

logger = logging.getLogger(__name__)


def run_evaluation(
    run: Path, settings: EnvSettings, choice: str, count: int, epsilon: float | None
) -> dict[str, Any]:
    loaded = [load_checkpoint(path) for path in find_checkpoints(run, choice)]
    if epsilon is not None:
        loaded = [_with_epsilon(checkpoint, epsilon) for checkpoint in loaded]
    episodes = _play(settings, {checkpoint.behavior: checkpoint for checkpoint in loaded}, count)
    return {"behaviors": {name: _describe(played) for name, played in episodes.items() if played}}


def _with_epsilon(checkpoint: Checkpoint, epsilon: float) -> Checkpoint:
    settings = checkpoint.settings
    if not isinstance(settings, DqnSettings):
        logger.warning(
            "evaluation_epsilon has no effect on '%s': it is not DQN.", checkpoint.behavior
        )
        return checkpoint
    exploration = settings.exploration.model_copy(update={"evaluation_epsilon": epsilon})
    settings = settings.model_copy(update={"exploration": exploration})
    return dataclasses.replace(checkpoint, settings=settings)


def _play(
    settings: EnvSettings, checkpoints: dict[str, Checkpoint], count: int
) -> dict[str, list[Episode]]:
    """The first ``count`` episodes to start. The first to finish would favour the short ones."""
    finished: dict[str, list[Episode]] = defaultdict(list)
    playing: dict[str, str] = {}  # the scene's name for a behaviour, to its checkpoint's

    def make_controller(name: str, spec: Spec) -> Controller:
        if name not in checkpoints and checkpoints.keys() & pool.specs.keys():
            logger.warning("The run has no policy for '%s', so its agents stand idle.", name)
            return Controller(IdlePolicy(spec), explore=False)
        checkpoint = _match(name, spec, checkpoints, is_first=not playing)
        playing[name] = checkpoint.behavior
        algorithm = ALGORITHMS[checkpoint.settings.name]
        policy = algorithm.make_policy(spec, checkpoint.settings)
        policy.load_state_dict(checkpoint.algorithm["policy"])
        return algorithm.evaluation_controller(policy, checkpoint.settings, settings.seed or 0)

    def has_enough(name: str) -> bool:
        if len(finished[name]) < count:
            return False
        oldest = collector.trackers[name].oldest_open_episode()
        if oldest is None or len(finished[name]) >= _MOST_EPISODES_PER_COUNTED * count:
            return True
        return sum(episode.number < oldest for episode in finished[name]) >= count

    with (
        visit(settings) as (pool, check_stop),
        torch_configured(1, settings.seed or 0, torch.device("cpu")),
    ):
        collector = Collector(pool, make_controller, settings.max_episode_steps)
        collector.reset()
        last_heard: dict[str, int] = {}
        next_report = time.monotonic() + _REPORT_SECONDS
        try:
            for exchange in itertools.count():
                for name, experience in collector.collect().items():
                    if name in playing:
                        finished[name] += experience.episodes
                        last_heard[name] = exchange
                if time.monotonic() > next_report:
                    next_report += _REPORT_SECONDS
                    done = {name: len(episodes) for name, episodes in finished.items()}
                    logger.info("Episodes finished after %d exchanges: %s", exchange, done)
                # Wait a while for trained behaviours that have yet to appear.
                awaited = {name: 0 for name in checkpoints if name not in playing.values()}
                if finished and all(
                    exchange - heard >= ABSENT_EXCHANGES or (name in playing and has_enough(name))
                    for name, heard in (awaited | last_heard).items()
                ):
                    break
                check_stop()
        except StoppedError as stop:
            logger.warning("%s The result covers only the episodes that had finished.", stop)
    return {
        name: sorted(episodes, key=lambda episode: episode.number)[:count]
        for name, episodes in finished.items()
    }


def _match(name: str, spec: Spec, checkpoints: dict[str, Checkpoint], is_first: bool) -> Checkpoint:
    checkpoint = checkpoints.get(name)
    if checkpoint is None and is_first and len(checkpoints) == 1:
        (checkpoint,) = checkpoints.values()
        if checkpoint.spec.fits(spec):
            logger.warning("Playing '%s' with the policy of '%s'.", name, checkpoint.behavior)
    if checkpoint is None:
        raise InputError(
            f"The scene has the behaviour '{name}', and the run has policies only for "
            f"{', '.join(map(repr, checkpoints))}. Use the environment that it was trained on."
        )
    if not checkpoint.spec.fits(spec):
        raise InputError(
            f"The policy of '{checkpoint.behavior}' was trained with {checkpoint.spec}, but "
            f"'{name}' in this environment has {spec}. Use the environment that it was trained on."
        )
    return checkpoint


def _describe(episodes: list[Episode]) -> dict[str, Any]:
    returns = [episode.total_reward for episode in episodes]
    return {
        "episodes": len(episodes),
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.pstdev(returns),
        "min_return": min(returns),
        "max_return": max(returns),
        "mean_length": statistics.fmean(episode.length for episode in episodes),
    }

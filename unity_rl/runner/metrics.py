"""What a run measures for its logs: each behaviour's metrics, and where the time went."""

import contextlib
import logging
import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from unity_rl.algorithms.base import Algorithm
from unity_rl.rollout.transitions import Episode, Transitions, group_returns
from unity_rl.runner.scores import aggregate
from unity_rl.settings.algorithms import (
    AutoSettings,
    LearningSettings,
    OffPolicySettings,
    OnPolicySettings,
)
from unity_rl.settings.run import RunSettings
from unity_rl.storage.events import GROUP_RETURN_TAG, LENGTH_TAG, RETURN_TAG
from unity_rl.types import Statistic

_STALENESS_TAG = "Ray/Staleness"
_BATCHES_IN_HISTOGRAMS = 16
_STATISTICS_SHOWN = 3

# The parts of a run's time, by their keys in summary.json.
_ALWAYS_SHOWN = {
    "players": "waiting for the game",
    "bridge": "passing observations and actions",
    "policy": "choosing actions",
    "learning": "learning",
}
_PARTS = _ALWAYS_SHOWN | {"saving": "saving and logging", "evaluation": "evaluating"}
_ADVICE_UNDER_RAY = {
    "players": "raise --num-envs, and add nodes for them",
    "bridge": "raise ray.batch_exchanges or ray.players_per_actor",
    "policy": "raise ray.batch_exchanges or ray.players_per_actor",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Metrics:
    """One behaviour's measurements since its previous metrics, by TensorBoard tag."""

    step: int
    scalars: Mapping[str, float]
    histograms: Mapping[str, np.ndarray]
    is_periodic: bool  # taken because log_interval has passed, and not for a save or an evaluation


class MetricsRecorder:
    """Gathers what happens to one behaviour, until its metrics are taken."""

    def __init__(self, name: str, algorithm: Algorithm, settings: RunSettings) -> None:
        self.statistics: dict[str, float] = {}  # the scene's, as they were last logged
        self._algorithm = algorithm
        self._is_like_mlagents = settings.mlagents_logs
        self._reward_scale = settings.for_behavior(name).algorithm.reward_scale
        self._samples: dict[str, list[float]] = defaultdict(list)
        self._scene: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._aggregations: dict[str, str] = {}  # the first that each name came with
        self._has_warned_of_statistic = False
        self._batches: deque[Transitions] = deque(
            maxlen=_BATCHES_IN_HISTOGRAMS * settings.histograms
        )

    def add_transitions(self, batch: Transitions) -> None:
        if len(batch):
            self._batches.append(batch)

    def add_episodes(self, episodes: list[Episode], noise_free: list[Episode]) -> None:
        for episode in episodes:
            self._samples[RETURN_TAG].append(episode.total_reward)
            self._samples[LENGTH_TAG].append(episode.length - self._is_like_mlagents)
            earned = episode.score
            self._samples["Policy/Extrinsic Reward"].append(self._reward_scale * earned)
        if episodes and (of_groups := group_returns(episodes)):
            self._samples[GROUP_RETURN_TAG] += of_groups
        for episode in noise_free:
            self._samples["Environment/Noise-free Reward"].append(episode.total_reward)

    def add_staleness(self, updates: int) -> None:
        self._samples[_STALENESS_TAG].append(updates)

    def add_statistics(self, reported: Iterable[Statistic]) -> None:
        for name, value, aggregation in reported:
            if math.isfinite(value):
                self._scene[name, aggregation].append(value)
            elif not self._has_warned_of_statistic:
                self._has_warned_of_statistic = True
                logger.warning(
                    "The scene gave StatsRecorder %s for '%s'. Values that are not finite are "
                    "left out of TensorBoard. Look for a division by zero.",
                    *(value, name[:200]),
                )

    def take(self, step: int, more: Mapping[str, float], is_periodic: bool) -> Metrics:
        """Summarise what was gathered, beside the scalars in ``more``, and start afresh."""
        scalars = {tag: statistics.fmean(values) for tag, values in self._samples.items()}
        histograms = self._take_histograms()
        for tag in self._samples.keys() & {RETURN_TAG, GROUP_RETURN_TAG}:
            histograms[f"{tag}_hist"] = np.array(self._samples[tag])
        if staleness := self._samples.get(_STALENESS_TAG):
            scalars["Ray/Largest Staleness"] = max(staleness)
        self._samples.clear()
        scalars |= more
        if self._is_like_mlagents:
            scalars |= _losses_of_mlagents(more)
        self._add_scene_statistics(scalars, histograms)
        return Metrics(step, scalars, histograms, is_periodic)

    def _add_scene_statistics(
        self, scalars: dict[str, float], histograms: dict[str, np.ndarray]
    ) -> None:
        """One whose name is already in use gets a longer tag."""
        ours = {*scalars, RETURN_TAG, LENGTH_TAG}
        for (name, aggregation), values in self._scene.items():
            is_first = self._aggregations.setdefault(name, aggregation) == aggregation
            tag = name if is_first and name not in ours else f"{name} ({aggregation})"
            scalars[tag] = aggregate(aggregation, math.fsum(values), len(values), values[-1])
            self.statistics[tag] = scalars[tag]
            if aggregation == "histogram":
                histograms[f"{tag}_hist"] = np.array(values)
        self._scene.clear()

    def _take_histograms(self) -> dict[str, np.ndarray]:
        if not self._batches:
            return {}
        batch, algorithm = Transitions.concatenate(self._batches), self._algorithm
        self._batches.clear()
        values = algorithm.estimate_values(batch.observations, batch.forbidden)
        histograms = {} if values is None else {"Policy/Values": values}
        for index, column in enumerate(batch.continuous_actions.clip(-1, 1).T):
            histograms[f"Actions/Continuous {index}"] = column
        for index, column in enumerate(batch.discrete_actions.T):
            histograms[f"Actions/Branch {index}"] = column
        for name, weights in algorithm.policy.named_parameters():
            histograms[f"Weights/{name}"] = weights.detach().cpu().numpy()
        return histograms


def _losses_of_mlagents(ours: Mapping[str, float]) -> dict[str, float]:
    if critics := [ours[tag] for tag in ("Losses/Q1 Loss", "Losses/Q2 Loss") if tag in ours]:
        return {"Losses/Value Loss": ours.get("Losses/Value Loss", statistics.fmean(critics))}
    return {tag: abs(value) for tag, value in ours.items() if tag == "Losses/Policy Loss"}


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(_PARTS, 0.0)

    def add(self, seconds: Mapping[str, float]) -> None:
        for part, duration in seconds.items():
            self.seconds[part] += duration

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[part] += time.perf_counter() - started


def describe_statistics(values: Mapping[str, float]) -> str:
    """For the console, where a line has room for only a few."""
    shown = [f"{name[:40]} {value:.4g}" for name, value in values.items()][:_STATISTICS_SHOWN]
    return ", ".join(shown).replace("\n", " ")


def describe_time(
    seconds: Mapping[str, float],
    settings: RunSettings,
    uses_ray: bool = False,
    learners: Iterable[str] = (),
) -> str:
    """``learners`` are the behaviours that were trained."""
    total = sum(seconds.values())
    shares = [
        f"{duration / total:.0%} {_PARTS[part]}"
        for part, duration in seconds.items()
        if part in _ALWAYS_SHOWN or duration >= 0.01 * total
    ]
    largest = max(seconds, key=seconds.__getitem__)
    advice = _advice(largest, settings, learners)
    if uses_ray and largest in _ADVICE_UNDER_RAY:
        advice = _ADVICE_UNDER_RAY[largest]
    return f"Time spent: {', '.join(shares)}. To go faster, {advice}."


def _advice_on_learning(algorithm: LearningSettings) -> str:
    if isinstance(algorithm, AutoSettings):
        return "lower algorithm.hidden_sizes or algorithm.batch_size"
    if isinstance(algorithm, OffPolicySettings):
        return "raise algorithm.steps_per_update or lower algorithm.hidden_sizes"
    if isinstance(algorithm, OnPolicySettings):
        return "lower algorithm.actor_epochs and critic_epochs, or algorithm.hidden_sizes"
    return "lower algorithm.hidden_sizes, or make your algorithm's updates cheaper"


def _advice(part: str, settings: RunSettings, learners: Iterable[str]) -> str:
    if part == "learning":
        given = [settings.per_behavior.get(name, settings) for name in learners] or [settings]
        return "; or ".join(dict.fromkeys(_advice_on_learning(each.algorithm) for each in given))
    if part == "players":
        if settings.kind != "gym" and settings.worker_count > 1 and settings.lockstep:
            return "set lockstep to false, or raise --num-envs while cores are free"
        return {
            "build": "raise --num-envs while cores are free, or engine.time_scale",
            "standin": "raise --num-envs while cores are free",
            "editor": "train a build with --num-envs, or raise engine.time_scale",
            "gym": "speed up the environment's step, which runs in the trainer's process",
        }[settings.kind]
    more_agents = "raise --num-envs" if settings.kind == "gym" else "put more agents in the scene"
    return {
        "bridge": f"{more_agents}, or make the observations smaller",
        "policy": f"{more_agents}, or lower algorithm.hidden_sizes",
        "saving": "raise checkpoint_interval and log_interval, or set save_replay to false",
        "evaluation": "raise evaluation.interval or lower evaluation.episodes",
    }[part]

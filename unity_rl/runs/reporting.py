"""Gathering what happens to one behaviour between two TensorBoard points."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from unity_rl.algorithms.base import Algorithm
from unity_rl.errors import DivergedError
from unity_rl.experience.transitions import Episode, Transitions
from unity_rl.steps import Statistic
from unity_rl.storage.events import LENGTH_TAG, RETURN_TAG, SECONDS_TAG, EventLog

MOST_STATISTICS = 1000  # names, in one point
_BATCHES_IN_HISTOGRAMS = 16
_GROUP_TAG = "Environment/Group Cumulative Reward"


class Reporter:
    def __init__(
        self, name: str, algorithm: Algorithm, folder: Path, first_step: int, histograms: bool
    ) -> None:
        self._name = name
        self._algorithm = algorithm
        self._log = EventLog(folder, first_step)
        self._samples: dict[str, list[float]] = defaultdict(list)
        self._scene: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._batches: deque[Transitions] = deque(maxlen=_BATCHES_IN_HISTOGRAMS * histograms)

    def add(self, batch: Transitions, episodes: list[Episode], noise_free: list[float]) -> None:
        if len(batch):
            self._batches.append(batch)
        for episode in episodes:
            self._samples[RETURN_TAG].append(episode.total_reward)
            self._samples[LENGTH_TAG].append(episode.length)
            self._samples[_GROUP_TAG].append(episode.total_group_reward)
        if noise_free:
            self._samples["Environment/Noise-free Reward"] += noise_free

    def add_statistics(self, reported: Iterable[Statistic]) -> None:
        for name, value, aggregation in reported:
            if len(self._scene) < MOST_STATISTICS or (name, aggregation) in self._scene:
                self._scene[name, aggregation].append(value)

    def write(self, step: int, seconds: float, more: Mapping[str, float] = {}) -> None:
        """Raises ``DivergedError`` if a loss is not finite."""
        learning = self._algorithm.metrics()
        scalars, histograms = self._take_statistics()
        if not any(self._samples[_GROUP_TAG]):
            del self._samples[_GROUP_TAG]
        scalars |= {tag: statistics.fmean(values) for tag, values in self._samples.items()}
        self._samples.clear()
        scalars |= {**learning, **more, SECONDS_TAG: seconds}
        self._log.write(step, scalars, histograms | self._take_histograms())
        for tag, value in learning.items():
            if not math.isfinite(value):
                raise DivergedError(self._name, f"'{tag}' is {value}")

    def _take_statistics(self) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        scalars, histograms = {}, {}
        for (name, aggregation), values in self._scene.items():
            summaries = {"latest": values[-1], "sum": math.fsum(values)}
            scalars[name] = summaries.get(aggregation, statistics.fmean(values))
            if aggregation == "histogram":
                histograms[f"{name}_hist"] = np.array(values)
        self._scene.clear()
        return scalars, histograms

    def _take_histograms(self) -> dict[str, np.ndarray]:
        if not self._batches:
            return {}
        batch, algorithm = Transitions.concatenate(self._batches), self._algorithm
        self._batches.clear()
        histograms = {
            "Policy/Values": algorithm.estimate_values(batch.observations, batch.forbidden)
        }
        for index, column in enumerate(batch.continuous_actions.clip(-1, 1).T):
            histograms[f"Actions/Continuous {index}"] = column
        for index, column in enumerate(batch.discrete_actions.T):
            histograms[f"Actions/Branch {index}"] = column
        for name, weights in algorithm.policy.named_parameters():
            histograms[f"Weights/{name}"] = weights.detach().cpu().numpy()
        return histograms

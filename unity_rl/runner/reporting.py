"""Gathering what happens to one behaviour between two TensorBoard points."""

import logging
import math
import statistics
import textwrap
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

import numpy as np
from tqdm import tqdm

from unity_rl.algorithms.base import Algorithm
from unity_rl.errors import DivergedError
from unity_rl.rollout.transitions import Episode, Transitions, group_returns
from unity_rl.runner.curriculum import Curriculum
from unity_rl.runner.self_play import OpponentPool
from unity_rl.settings.loading import to_yaml
from unity_rl.settings.private import conceal
from unity_rl.settings.run import RunSettings
from unity_rl.storage.events import LENGTH_TAG, RETURN_TAG, SECONDS_TAG, EventLog
from unity_rl.types import Statistic

_BATCHES_IN_HISTOGRAMS = 16
_GROUP_TAG = "Environment/Group Cumulative Reward"
_STALENESS_TAG = "Ray/Staleness"

logger = logging.getLogger(__name__)


class Reporter:
    def __init__(
        self,
        name: str,
        algorithm: Algorithm,
        log: EventLog,
        first_step: int,
        settings: RunSettings,
        curriculum: Curriculum,
        ladder: OpponentPool | None,
    ) -> None:
        self.has_written = False
        self._curriculum = curriculum
        self._ladder = ladder
        self._is_like_mlagents = settings.mlagents_logs
        own = settings.for_behavior(name).algorithm
        self._reward_scale = own.reward_scale
        self._name = name
        self._algorithm = algorithm
        self._log = log
        lines = to_yaml(conceal(own.model_dump(mode="json")))
        self._log.write_text(first_step, "Hyperparameters", textwrap.indent(lines, "    "))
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
            earned = episode.total_reward + episode.total_group_reward
            self._samples["Policy/Extrinsic Reward"].append(self._reward_scale * earned)
        if episodes and (of_groups := group_returns(episodes)):
            self._samples[_GROUP_TAG] += of_groups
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

    def write(self, step: int, seconds: float, more: Mapping[str, float] = {}) -> None:
        """Raises ``DivergedError`` if a loss is not finite."""
        learning = self._algorithm.metrics()
        scalars = {tag: statistics.fmean(values) for tag, values in self._samples.items()}
        histograms = self._take_histograms()
        for tag in self._samples.keys() & {RETURN_TAG, _GROUP_TAG}:
            histograms[f"{tag}_hist"] = np.array(self._samples[tag])
        if staleness := self._samples.get(_STALENESS_TAG):
            scalars["Ray/Largest Staleness"] = max(staleness)
        self._samples.clear()
        for name, number in self._curriculum.lessons.items():
            scalars[f"Environment/Lesson Number/{name}"] = number
        if self._ladder:
            scalars["Self-play/ELO"] = self._ladder.elo
        if self._is_like_mlagents:
            learning |= _losses_of_mlagents(learning)
        self.has_written = True
        scalars |= {**learning, **more, SECONDS_TAG: seconds}
        self._log_scene(scalars, histograms)
        self._log.write(step, scalars, histograms)
        for tag, value in learning.items():
            if not math.isfinite(value):
                raise DivergedError(self._name, f"'{tag}' is {value}")

    def console_line(
        self, step: int, seconds: float, is_training: bool, seconds_left: float | None
    ) -> str:
        """In the words of mlagents-learn, which scripts look for. Call it before ``write``."""
        parts = [f"[INFO] {self._name}", f"Step: {step}", f"Time Elapsed: {seconds:.3f} s"]
        if returns := self._samples.get(RETURN_TAG):
            parts.append(f"Mean Reward: {np.mean(returns):.3f}")
            if of_groups := self._samples.get(_GROUP_TAG):
                parts.append(f"Mean Group Reward: {np.mean(of_groups):.3f}")
            else:
                parts.append(f"Std of Reward: {np.std(returns):.3f}")
        else:
            parts.append("No episode was completed since last summary")
        parts.append("Training" if is_training else "Not Training")
        if self._ladder:
            parts.append(f"ELO: {self._ladder.elo:.3f}")
        if seconds_left is not None:
            parts.append(f"Time Left: {tqdm.format_interval(seconds_left)}")
        if lessons := self._curriculum.describe():
            parts.append(f"Curriculum: {lessons}")
        return ". ".join(parts) + "."

    def _log_scene(self, scalars: dict[str, float], histograms: dict[str, np.ndarray]) -> None:
        """Add its statistics to a point. One whose name is already in use gets a longer tag."""
        ours = {*scalars, RETURN_TAG, LENGTH_TAG}
        for (name, aggregation), values in self._scene.items():
            is_first = self._aggregations.setdefault(name, aggregation) == aggregation
            tag = name if is_first and name not in ours else f"{name} ({aggregation})"
            summaries = {"latest": values[-1], "sum": math.fsum(values)}
            scalars[tag] = summaries.get(aggregation, statistics.fmean(values))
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

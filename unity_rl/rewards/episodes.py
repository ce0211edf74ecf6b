"""Each signal's rewards summed over whole episodes, which is what mlagents-learn reports."""

import itertools
import statistics
from collections import defaultdict

import numpy as np
import torch

from unity_rl.buffers.rollout import RolloutBatch
from unity_rl.buffers.sequences import find_teammates
from unity_rl.rewards.mixing import RewardSignals
from unity_rl.rewards.streams import SCENE, reward_tag
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import LearningSettings

_ROWS_AT_ONCE = 256
_MOST_OPEN_EPISODES = 100_000  # one that is cut off never ends, so the oldest are forgotten


class EpisodeRewards:
    """It rewards steps soon after they are played. That changes nothing that is learned."""

    def __init__(
        self, signals: RewardSignals | None, settings: LearningSettings, device: torch.device
    ) -> None:
        self._signals, self._settings, self._device = signals, settings, device
        self._waiting: list[Transitions] = []
        self._rows = 0
        self._open: dict[int, np.ndarray] = {}  # by the number of an episode's latest transition
        self._ended: dict[str, list[float]] = defaultdict(list)

    def add(self, transitions: Transitions, is_update_due: bool) -> None:
        """A rollout's last steps get their rewards before the signals learn from it."""
        self._waiting.append(transitions)
        self._rows += len(transitions)
        if is_update_due or self._rows >= _ROWS_AT_ONCE:
            self._sum()

    def take(self) -> dict[str, float]:
        """The means of the episodes that have ended since the last call, by tag."""
        self._sum()
        ended, self._ended = self._ended, defaultdict(list)
        return {reward_tag(name): statistics.fmean(sums) for name, sums in ended.items()}

    def _sum(self) -> None:
        parts = [each for each in self._waiting if len(each)]
        self._waiting, self._rows = [], 0
        if not parts:
            return
        steps, rewards = Transitions.concatenate(parts), {}
        if self._signals:
            batch = RolloutBatch.of(steps, self._device, with_next=True)
            rewards = self._signals.compute_rewards(batch, counts=False)
        if self._settings.name == "poca":  # which learns from the teammates' own rewards too
            rewards[SCENE] = self._settings.reward_scale * find_teammates(steps).rewards
        rows = np.array(list(rewards.values()), np.float64).T
        links = steps.numbers, steps.previous, steps.terminated | steps.truncated
        for row, number, previous, ends in zip(rows, *(x.tolist() for x in links), strict=True):
            sums = row + self._open.pop(previous, 0)
            if not ends:
                self._open[number] = sums
                continue
            for name, total in zip(rewards, sums.tolist(), strict=True):
                self._ended[name].append(total)
        excess = max(len(self._open) - _MOST_OPEN_EPISODES, 0)
        for number in list(itertools.islice(self._open, excess)):
            del self._open[number]

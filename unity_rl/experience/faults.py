"""Noticing NaN and infinity in what an environment sends."""

import logging
from collections import deque

import numpy as np

from unity_rl.errors import RunError
from unity_rl.steps import Spec, Steps, key_ids, key_workers

WINDOW_BATCHES = 10_000
MOST_IN_WINDOW = 100
MOST_BETWEEN_EPISODES = 20
_WARNINGS_IN_WINDOW = 5

logger = logging.getLogger(__name__)


class FaultMonitor:
    """Watches one behaviour, and stops the run when faults are the rule and not the exception."""

    def __init__(self, behavior: str, spec: Spec) -> None:
        self._behavior = behavior
        self._spec = spec
        self._now = 0
        self._recent: deque[int] = deque()
        self._since_clean_episode = 0

    def check(self, steps: Steps) -> np.ndarray | None:
        """[entries] bool, or None if every value is finite."""
        self._now += 1
        arrays = (steps.rewards, steps.group_rewards, *steps.observations)
        if all(np.isfinite(array).all() for array in arrays):
            return None
        faulty = np.zeros(len(steps), bool)
        for array in arrays:
            faulty |= ~np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
        self._report(self._describe(steps, int(faulty.argmax())), int(faulty.sum()))
        return faulty

    def note_clean_episode(self) -> None:
        self._since_clean_episode = 0

    def _report(self, fault: str, count: int) -> None:
        self._since_clean_episode += 1
        self._recent.append(self._now)
        while self._recent[0] <= self._now - WINDOW_BATCHES:
            self._recent.popleft()
        if (
            len(self._recent) >= MOST_IN_WINDOW
            or self._since_clean_episode >= MOST_BETWEEN_EPISODES
        ):
            raise RunError(
                f"{fault}, and non-finite values keep coming. Look for a division by zero or "
                "unstable physics where the scene computes this value."
            )
        if len(self._recent) <= _WARNINGS_IN_WINDOW:
            others = f", as are those of {count - 1} more like it" if count > 1 else ""
            logger.warning("%s. Its episode is dropped%s.", fault, others)

    def _describe(self, steps: Steps, row: int) -> str:
        agent = (
            f"Behaviour '{self._behavior}', agent {key_ids(steps.keys)[row]} "
            f"of worker {key_workers(steps.keys)[row]}"
        )
        for number, sensor in enumerate(self._spec.sensors):
            values = steps.observations[number][row].ravel()
            for index in np.flatnonzero(~np.isfinite(values)):
                return (
                    f"{agent}: observation {number} ('{sensor.name}') "
                    f"is {_name(values[index])} at index {index}"
                )
        if np.isfinite(steps.rewards[row]):
            return f"{agent}: the group reward is {_name(steps.group_rewards[row])}"
        return f"{agent}: the reward is {_name(steps.rewards[row])}"


def _name(value: float) -> str:
    return "NaN" if np.isnan(value) else "infinite"

"""Noticing NaN and infinity in what an environment sends."""

import logging
from collections import deque
from collections.abc import Callable

import numpy as np

from unity_rl.errors import RunError
from unity_rl.steps import Spec, Steps, key_ids, key_workers

WINDOW_BATCHES = 10_000
# Broken physics often stays broken until its episode ends, and that is still one fault. The run
# stops when the window holds any of these (faulty batches, batches that dropped an episode).
LIMITS = ((0, 20), (100, 3), (2000, 0))
_WARNINGS_IN_WINDOW = 5

logger = logging.getLogger(__name__)


class FaultMonitor:
    """Watches one behaviour, and stops the run when faults are the rule and not the exception."""

    def __init__(self, behavior: str, spec: Spec) -> None:
        self._behavior = behavior
        self._spec = spec
        self._now = 0
        self._faulty_batches: deque[int] = deque()
        self._dropping_batches: deque[int] = deque()

    def check(self, steps: Steps, already_dropped: Callable[[], np.ndarray]) -> np.ndarray | None:
        """Which entries are faulty, or None if every value is finite. Masks are [entries] bool."""
        self._now += 1
        sent = (steps.rewards, steps.group_rewards, steps.branch_rewards, *steps.observations)
        arrays = [array for array in sent if array is not None and array.dtype != np.uint8]
        if all(np.isfinite(array).all() for array in arrays):
            return None
        faulty = np.zeros(len(steps), bool)
        for array in arrays:
            faulty |= ~np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
        new = np.flatnonzero(faulty & ~already_dropped())
        self._report(self._describe(steps, int(new[0] if len(new) else faulty.argmax())), len(new))
        return faulty

    def _report(self, fault: str, dropped: int) -> None:
        self._faulty_batches.append(self._now)
        if dropped:
            self._dropping_batches.append(self._now)
        for batches in (self._faulty_batches, self._dropping_batches):
            while batches and batches[0] <= self._now - WINDOW_BATCHES:
                batches.popleft()
        faulty, dropping = len(self._faulty_batches), len(self._dropping_batches)
        if any(faulty >= limit[0] and dropping >= limit[1] for limit in LIMITS):
            raise RunError(
                f"{fault}, and non-finite values keep coming. Look for a division by zero or "
                "unstable physics where the scene computes this value."
            )
        if dropped and dropping <= _WARNINGS_IN_WINDOW:
            others = f", as are {dropped - 1} more like it" if dropped > 1 else ""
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
        for label, values in (("reward", steps.rewards), ("group reward", steps.group_rewards)):
            if not np.isfinite(values[row]):
                return f"{agent}: the {label} is {_name(values[row])}"
        return f"{agent}: the reward of a branch is not finite"


def _name(value: float) -> str:
    return "NaN" if np.isnan(value) else "infinite"

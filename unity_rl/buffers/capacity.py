"""What the behaviours of a run will need of memory, and refusing the run if that is too much."""

import functools
import logging
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from unity_rl.errors import InputError
from unity_rl.limits import MemoryLimit, container_limits, size_text, tightest_limit
from unity_rl.types import Spec

logger = logging.getLogger(__name__)

DEFAULT_ROWS = 1_000_000
DEFAULT_BYTES = 2_400_000_000
_DEFAULT_SHARE = 2 / 3  # of what is left, so that another behaviour still finds some
_ADVISED_SHARE = 0.9  # what a process has in use differs a little from launch to launch
_NEARLY_FULL = 0.96
_SECONDS_BETWEEN_CHECKS = 1.0


class Need(NamedTuple):
    what: str  # as a message names it
    size: int  # in bytes
    key: str  # of the setting under ``algorithm`` that it grows with
    value: int | None = None  # that setting's, if the size is in proportion to it


class MemoryBudget:
    """One for a run. What is free is read once, before any behaviour has filled a buffer."""

    def __init__(self, listed: Collection[str] = ()) -> None:
        """``listed`` are the behaviours that have a section of their own in the config."""
        self._listed = listed
        self._needs: dict[str, Sequence[Need]] = {}
        self._checked_at = time.monotonic()

    @functools.cached_property
    def limit(self) -> MemoryLimit:
        return tightest_limit()

    def claim(self, behavior: str, needs: Sequence[Need]) -> None:
        """In place of that behaviour's earlier claim."""
        self._needs[behavior] = needs
        if self._claimed > self.limit.free:
            raise InputError(self._refusal())

    def default_replay_size(self, behavior: str, spec: Spec) -> int:
        """Call after claiming the behaviour's other needs."""
        usual = default_capacity(spec)
        fitting = int(_DEFAULT_SHARE * (self.limit.free - self._claimed)) // row_bytes(spec)
        if fitting < usual:
            logger.info(
                "Behaviour '%s' keeps only its latest %s steps in its replay buffer, since %s. "
                "Set %s to choose the number yourself.",
                *(behavior, f"{fitting:,}", self.limit, self._key(behavior, "replay_size")),
            )
        return min(usual, fitting)

    def check_container(self) -> None:
        """Past a container's limit no allocation fails: the process is killed, with no save."""
        if time.monotonic() - self._checked_at >= _SECONDS_BETWEEN_CHECKS:
            self._checked_at = time.monotonic()
            for limit in container_limits():
                if limit.used > _NEARLY_FULL * limit.total:
                    raise MemoryError(str(limit))

    @property
    def _claimed(self) -> int:
        return sum(need.size for needs in self._needs.values() for need in needs)

    def _refusal(self) -> str:
        needs = [(name, need) for name, needs in self._needs.items() for need in needs]
        needs.sort(key=lambda each: -each[1].size)
        most = _largest_share([need.size for _, need in needs], _ADVISED_SHARE * self.limit.free)
        parts, changes = [], []
        for name, need in needs:
            if need.size > most:
                parts.append(f"{size_text(need.size)} for {need.what} of '{name}'")
                key = self._key(name, need.key)
                if need.value is None:
                    changes.append(f"lower {key}")
                elif value := _rounded_down(need.value * most / need.size):
                    changes.append(f"set {key} to {value} or less")
        advice = "Run it with more memory, or make the observations smaller."
        if len(changes) == len(parts):
            advice = f"To make it fit, {' and '.join(changes)}."
        return (
            f"Training needs about {size_text(self._claimed)} of memory, and {self.limit}. It "
            f"needs {' and '.join(parts)}. {advice}"
        )

    def _key(self, behavior: str, key: str) -> str:
        is_own = behavior in self._listed or len(self._needs) > 1
        return f"per_behavior.{behavior}.algorithm.{key}" if is_own else f"algorithm.{key}"


def default_capacity(spec: Spec) -> int:
    return min(DEFAULT_ROWS, DEFAULT_BYTES // row_bytes(spec))


def observation_bytes(spec: Spec) -> int:
    return sum(sensor.size * np.dtype(sensor.dtype).itemsize for sensor in spec.sensors)


def row_bytes(spec: Spec) -> int:
    """Of replay, with its links, flags and priority."""
    discrete = sum(spec.discrete_branches) + 12 * len(spec.discrete_branches)
    return observation_bytes(spec) + 4 * spec.continuous_actions + discrete + 46


def _largest_share(sizes: Sequence[int], total: float) -> float:
    """The size to which the largest, which come first, must be cut for all to fit in the total."""
    return max((total - sum(sizes[cut:])) / cut for cut in range(1, len(sizes) + 1))


def _rounded_down(number: float) -> int:
    """To two digits."""
    step = 10 ** max(len(str(int(number))) - 2, 0)
    return int(number) // step * step

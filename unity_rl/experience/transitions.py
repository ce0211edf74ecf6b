"""What a tracker makes of an environment's steps."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True)
class Transitions:
    """Decisions joined to what followed them. Every array has one row per transition."""

    numbers: np.ndarray  # int64, counting up from 0 within a behaviour
    previous: np.ndarray  # the number of the transition before it in its episode, or -1
    workers: np.ndarray
    observations: tuple[np.ndarray, ...]
    forbidden: np.ndarray
    continuous_actions: np.ndarray
    discrete_actions: np.ndarray
    log_probabilities: np.ndarray  # of the actions, where the policy reported them
    rewards: np.ndarray  # the agent's own plus its group's
    branch_rewards: np.ndarray  # [transitions, branches]; the same, unless each has its own
    next_observations: tuple[np.ndarray, ...]  # the true final ones, where an episode ended
    next_forbidden: np.ndarray
    terminated: np.ndarray  # ended with no future, so its value is 0
    truncated: np.ndarray  # ended by a time limit, so its value is bootstrapped

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> "Transitions":
        selected: list[Any] = [
            tuple(array[rows] for array in value) if isinstance(value, tuple) else value[rows]
            for value in self._values()
        ]
        return Transitions(*selected)

    @classmethod
    def concatenate(cls, parts: Sequence["Transitions"]) -> "Transitions":
        if len(parts) == 1:
            return parts[0]
        joined: list[Any] = [
            tuple(map(np.concatenate, zip(*values, strict=True)))
            if isinstance(values[0], tuple)
            else np.concatenate(values)
            for values in zip(*(part._values() for part in parts), strict=True)
        ]
        return cls(*joined)

    def to_dict(self) -> dict[str, Any]:
        return dict(zip(self.__slots__, self._values(), strict=True))

    def _values(self) -> list[Any]:
        return [getattr(self, field.name) for field in dataclasses.fields(self)]


@dataclass(frozen=True, slots=True)
class Episode:
    number: int  # in order of starting
    worker: int
    total_reward: float  # the agent's own
    total_group_reward: float
    length: int  # decisions

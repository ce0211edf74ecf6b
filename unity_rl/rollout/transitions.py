"""Transitions and episodes, which a tracker makes of steps."""

import dataclasses
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# The most that a designer might give for a goal. A lone reward beyond it is taken for a bug.
LARGEST_GOAL = 1000.0
_OUTLIER_RATIO = 100.0  # times the next highest return


class Membership(NamedTuple):
    """Each transition's group and times, from which POCA finds who acted together."""

    groups: np.ndarray  # see group_keys
    decided_at: np.ndarray  # counted in its tracker's batches
    outcome_at: np.ndarray  # when its reward and next observation came
    own_rewards: np.ndarray  # without its group's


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
    membership: tuple[np.ndarray, ...] = ()  # a Membership, for an algorithm that asks for it

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> "Transitions":
        selected: list[Any] = [
            tuple(array[rows] for array in value) if isinstance(value, tuple) else value[rows]
            for value in self.to_dict().values()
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
            for values in zip(*(part.to_dict().values() for part in parts), strict=True)
        ]
        return cls(*joined)

    def with_blank_memory(self, size: int) -> "Transitions":
        """For those that no policy with memory made."""
        blank = (np.zeros((len(self), size), np.float32),) * bool(size)
        return dataclasses.replace(
            self,
            observations=self.observations + blank,
            next_observations=self.next_observations + blank,
        )

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}


@dataclass(frozen=True, slots=True)
class Episode:
    number: int  # in order of starting
    worker: int
    total_reward: float  # the agent's own
    total_group_reward: float
    length: int  # decisions
    stream: int = 0  # see key_streams
    final_reward: float = 0.0  # its own and its group's
    truncated: bool = False
    in_group: bool = False
    left_early: bool = False  # its group played on, so it saw only part of that return
    was_cut: bool = False  # by the trainer, and not ended by the game
    in_warmup: bool = False  # warm-up chose some of its actions
    is_of_earlier_lesson: bool = False  # it began before the environment parameters last changed
    agent: int = 0  # within its worker, see AgentNumbers
    ended_with: int | None = None  # the same member's number, for all of a group that end at once

    @property
    def score(self) -> float:
        return self.total_reward + self.total_group_reward

    @property
    def group_return(self) -> float | None:
        """Only a member that stayed to the end knows it."""
        return self.total_group_reward if self.in_group and not self.left_early else None

    @property
    def game(self) -> tuple[int, int]:
        """Equal for the members of a group that share one result."""
        return self.stream, self.number if self.ended_with is None else self.ended_with


def group_returns(episodes: Sequence[Episode]) -> list[float]:
    return [each.group_return for each in episodes if each.group_return is not None]


def mean_without_outlier(returns: Iterable[float]) -> float:
    """One huge return, such as 1e9, must not reach a target or end a lesson."""
    *rest, highest = ordered = sorted(returns)
    is_outlier = rest and highest > max(LARGEST_GOAL, _OUTLIER_RATIO * max(map(abs, rest)))
    return statistics.fmean(rest if is_outlier else ordered)

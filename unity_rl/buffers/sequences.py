"""Finding a rollout's trajectories, an LSTM's sequences and an agent's teammates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unity_rl.rollout.transitions import Membership, Transitions


def successor_rows(rollout: Transitions) -> np.ndarray:
    """The row of the same episode's next transition, or -1 if the rollout does not hold one."""
    successors = np.full(len(rollout), -1)
    previous_rows = np.searchsorted(rollout.numbers[:-1], rollout.previous)
    linked = rollout.numbers[previous_rows] == rollout.previous
    successors[previous_rows[linked]] = np.flatnonzero(linked)
    return successors


def cut_chains(successors: np.ndarray, length: int | None) -> np.ndarray:
    """Unlink every so many transitions of an episode."""
    if length is None:
        return successors
    places = discounted_sums(np.ones(len(successors)), _predecessors(successors), 1.0)  # from 1
    return np.where(places % length == 0, -1, successors)


def discounted_sums(values: np.ndarray, successors: np.ndarray, decay: float) -> np.ndarray:
    """y_t = x_t + decay · y_{t+1}, along each chain. Each pass doubles how far the sums reach."""
    sums, weights = values, np.where(successors < 0, 0, decay).astype(values.dtype)
    while weights.any():
        sums = sums + weights * sums[successors]
        weights = weights * weights[successors]
        successors = successors[successors]
    return sums


def run_starts(successors: np.ndarray, length: int) -> np.ndarray:
    """With chains cut into runs of at most ``length``, the first row of each row's run."""
    predecessors = _predecessors(cut_chains(successors, length))
    firsts = np.where(predecessors < 0, np.arange(len(successors)), 0)
    return discounted_sums(firsts, predecessors, 1)


def _predecessors(successors: np.ndarray) -> np.ndarray:
    predecessors, linked = np.full(len(successors), -1), np.flatnonzero(successors >= 0)
    predecessors[successors[linked]] = linked
    return predecessors


class Windows(NamedTuple):
    """Short runs share a window, each from its own state. No row is taken from an empty place."""

    rows: Tensor  # [length, windows], the batch's row at each place
    starts: Tensor  # [length, windows], whether a run begins there
    places: Tensor  # [batch], where each row is in the flattened grid


def pack(begins: np.ndarray, length: int, device: torch.device) -> Windows:
    """``begins`` marks the rows of a batch at which a run, of at most ``length`` rows, begins.

    The shape depends only on the batch's size, so that one tape of an update serves all.
    """
    count = len(begins)
    firsts = np.flatnonzero(begins)
    sizes = np.diff(firsts, append=count)
    offsets, offset = [], 0
    for size in sizes.tolist():
        if offset % length + size > length:
            offset += -offset % length
        offsets.append(offset)
        offset += size
    # Any two neighbouring windows hold over ``length`` rows between them, so this many will do.
    windows = 2 * (count // (length + 1)) + 1
    columns, steps = np.divmod(np.repeat(offsets - firsts, sizes) + np.arange(count), length)
    rows, starts = np.zeros((length, windows), np.int64), np.ones((length, windows), bool)
    rows[steps, columns], starts[steps, columns] = np.arange(count), begins
    places = steps * windows + columns
    return Windows(*(torch.from_numpy(each).to(device) for each in (rows, starts, places)))


class Unroller:
    """Runs an LSTM that took no part in acting, such as a critic's, along each rollout's episodes.

    An episode starts from zeros, and goes on from the state in which the last rollout left it.
    """

    def __init__(self, lstm: Callable[[Tensor, Tensor], Tensor], size: int) -> None:
        self._lstm, self._size = lstm, size
        self._open: dict[int, Tensor] = {}  # by the number of the episode's latest transition

    @torch.no_grad()
    def __call__(self, inputs: Tensor, rollout: Transitions) -> tuple[Tensor, Tensor]:
        """[rows, ..., features] to the states before and after each row, [rows, ..., size]."""
        successors = successor_rows(rollout)
        before, after = inputs.new_zeros(2, *inputs.shape[:-1], self._size)
        rows = np.flatnonzero(_predecessors(successors) < 0)
        for row, previous in zip(rows.tolist(), rollout.previous[rows].tolist(), strict=True):
            before[row] = self._open.get(previous, 0)
        while len(rows):
            states = self._lstm(inputs[rows].flatten(0, -2), before[rows].flatten(0, -2))
            after[rows] = states.view(len(rows), *after.shape[1:])
            rows = rows[successors[rows] >= 0]
            before[successors[rows]] = after[rows]
            rows = successors[rows]
        last = np.flatnonzero((successors < 0) & ~(rollout.terminated | rollout.truncated))
        self._open = dict(zip(rollout.numbers[last].tolist(), after[last], strict=True))
        return before, after


class Teammates(NamedTuple):
    rows: np.ndarray  # [transitions, largest group]: its own row, then its teammates', then -1
    rewards: np.ndarray  # its own, its group's, and its teammates' own
    outcome_rows: np.ndarray  # whose outcome it takes: its own, unless it left before the others


def find_teammates(rollout: Transitions) -> Teammates:
    """A teammate's row is its decision that was in force when the agent made its own."""
    groups, decided, arrived, own_rewards = Membership(*rollout.membership)
    count = len(rollout)
    # One time line, on which each group has a stretch to itself. So has each agent without one.
    teams = np.unique(np.where(groups == 0, -1 - np.arange(count), groups), return_inverse=True)[1]
    offsets = teams * (arrived.max() - decided.min() + 1)
    begins, ends = offsets + decided, offsets + np.maximum(arrived, decided + 1)
    order = np.argsort(begins, kind="stable")
    # The rows decided while row r was in force are order[first[r] : last[r]], itself among them.
    first, last = np.searchsorted(begins[order], begins), np.searchsorted(begins[order], ends)
    sums = np.append(0, own_rewards[order].cumsum(dtype=np.float64))
    rewards = rollout.rewards + (sums[last] - sums[first] - own_rewards).astype(np.float32)

    sizes = last - first
    mates = np.repeat(np.arange(count), sizes)
    agents = order[np.repeat(last - sizes.cumsum(), sizes) + np.arange(sizes.sum())]
    by_agent = np.lexsort((mates != agents, agents))
    agents, mates = agents[by_agent], mates[by_agent]
    columns = np.arange(len(agents)) - np.searchsorted(agents, agents)
    rows = np.full((count, columns.max() + 1), -1)
    rows[agents, columns] = mates

    ended, own_rows = rollout.terminated | rollout.truncated, np.arange(count)
    reaches = 2 * ends + ~ended
    is_outlived = np.maximum.accumulate(reaches[order])[last - 1] > reaches
    # An earlier decision's reward overlaps those that the agent has had, so it is taken over only
    # where there is more to come. A decision that took no time could lead back to itself.
    may_follow = is_outlived[:, None] | (decided[rows] == decided[:, None])
    may_follow &= (rows >= 0) & (arrived > decided)[rows]
    # Rows are in the order that outcomes arrived, so the last one to end lasted longest.
    lifetimes = np.where(may_follow, rows + count * ~ended[rows], own_rows[:, None])
    return Teammates(rows, rewards, np.where(ended, lifetimes.max(axis=1) % count, own_rows))

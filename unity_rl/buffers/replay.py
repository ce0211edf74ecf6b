"""Replay in preallocated arrays, with n-step returns and optional priorities."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from unity_rl.buffers.capacity import row_bytes
from unity_rl.rollout.transitions import RaggedLists, Transitions
from unity_rl.types import Spec

# A wide tree has few levels, and each level is one array operation for the whole batch.
_FAN = 16


class SumTree:
    def __init__(self, capacity: int) -> None:
        # Each level is [nodes, _FAN]: the sums under each node's children, leaves last.
        self._levels: list[np.ndarray] = []
        while not self._levels or capacity > 1:
            capacity = -(-capacity // _FAN)
            self._levels.insert(0, np.zeros((capacity, _FAN)))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._levels[-1].ravel()[rows]

    def __setitem__(self, rows: np.ndarray, values: np.ndarray | float) -> None:
        for level in reversed(self._levels):
            level.ravel()[rows] = values
            rows = rows // _FAN
            values = level[rows].sum(axis=1)  # summed afresh, so rounding never builds up

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        """One row from each of ``count`` equal parts of the total. Never one of priority 0."""
        targets = (np.arange(count) + random.random(count)) / count * self._levels[0].sum()
        rows, batch = np.zeros(count, np.int64), np.arange(count)
        for level in self._levels:
            sums = level[rows].cumsum(axis=1)
            targets = targets.clip(0, np.nextafter(sums[:, -1], 0))
            children = (sums <= targets[:, None]).sum(axis=1)
            targets -= np.where(children > 0, sums[batch, children - 1], 0)
            rows = rows * _FAN + children
        return rows


_NONE = -1
_SMALLEST_ERROR = 1e-4  # keeps every transition within reach of sampling


@dataclass(frozen=True, slots=True)
class Sample:
    """The target for a row is ``rewards + discounts * value(next_observations)``."""

    rows: np.ndarray
    next_rows: np.ndarray
    observations: tuple[np.ndarray, ...]
    forbidden: np.ndarray
    continuous_actions: np.ndarray
    discrete_actions: np.ndarray
    rewards: np.ndarray  # r_t + γ r_{t+1} + ..., over k ≤ n steps; [rows] or [rows, branches]
    discounts: np.ndarray  # γ^k, or 0 if the episode terminated within them
    next_observations: tuple[np.ndarray, ...]  # k steps on
    next_forbidden: np.ndarray
    # Of sequences only:
    begins: np.ndarray | None = None  # marks the first row of each
    spans: np.ndarray | None = None  # k


class Replay:
    """A ring with one row per observation, so that each is stored once.

    A row also holds the action taken there, its reward and the row that followed. Rows with no
    successor, such as an episode's last, are never sampled. A successor is always the newer row,
    so the ring cannot overwrite it first.
    """

    def __init__(
        self,
        spec: Spec,
        capacity: int,
        seed: int,
        priority_exponent: float | None = None,
        per_branch: bool = False,
        lists: Collection[int] = (),
    ) -> None:
        """``lists`` are the sensors of which only the filled slots are kept."""
        self.transition_count = 0
        self.row_bytes = row_bytes(spec)
        self._capacity = capacity
        self._per_branch = per_branch
        # Rows are numbered from the run's start, and lie at their number modulo the capacity.
        self._rows_written = 0
        self._first_row = 0
        self._rows_filled = 0
        self.random = np.random.default_rng(seed)
        # The system commits these pages only as they are written.
        branches = len(spec.discrete_branches)
        self.observations = [
            RaggedLists(capacity, sensor.shape[1])
            if index in lists
            else np.zeros((capacity, *sensor.shape), sensor.dtype)
            for index, sensor in enumerate(spec.sensors)
        ]
        self._forbidden = np.zeros((capacity, sum(spec.discrete_branches)), bool)
        self._continuous_actions = np.zeros((capacity, spec.continuous_actions), np.float32)
        self._discrete_actions = np.zeros((capacity, branches), np.int64)
        self._rewards = np.zeros((capacity, branches if per_branch else 1), np.float32)
        self._terminal = np.zeros(capacity, bool)
        self._successors = np.full(capacity, _NONE, np.int64)
        self._predecessors = np.zeros(capacity, np.int64)  # true where its successor agrees
        # The transition that led to each row, and the way back from its number to the row.
        self._arrivals = np.full(capacity, _NONE, np.int64)
        self._row_of_arrival = np.zeros(capacity, np.int64)

        self._priority_exponent = priority_exponent or 0.0
        self._priorities = None if priority_exponent is None else SumTree(capacity)
        self._highest_priority = 1.0

    @property
    def held(self) -> range:
        """The numbers of the rows in the ring."""
        return range(max(self._first_row, self._rows_written - self._capacity), self._rows_written)

    @property
    def is_full(self) -> bool:
        return self._rows_filled >= self._capacity

    @property
    def rewards(self) -> np.ndarray:
        """Those of all its transitions, in no order."""
        return self._rewards[self._successors != _NONE]

    def forget_before(self, number: int) -> int:
        """Drop the rows before that one. Returns how many transitions they held."""
        rows = np.arange(self.held.start, max(number, self.held.start)) % self._capacity
        before = self.transition_count
        self._clear(rows)
        self._first_row = max(self._first_row, number)
        self._rows_filled = min(self._rows_filled, len(self.held))
        return before - self.transition_count

    def add(self, transitions: Transitions) -> None:
        most = self._capacity // 2
        if len(transitions) <= most:
            self._add(transitions)
            return
        for start in range(0, len(transitions), most):
            self._add(transitions[start : start + most])

    def sample(
        self,
        count: int,
        n_step: int,
        gamma: float,
        observations: bool = True,
        limit: float = np.inf,
    ) -> Sample:
        """Without ``observations``, the caller looks them up by their rows. Each step's reward is
        clipped to ±``limit``."""
        rows = last = self._draw_rows(count)
        rewards = np.zeros((count, self._rewards.shape[1]), np.float32)
        discounts = np.ones(count, np.float32)
        for _ in range(n_step):
            successors = self._successors[last]
            goes_on = successors != _NONE
            paid = self._rewards.take(last, axis=0).clip(-limit, limit)  # 0 past the end
            rewards += discounts[:, None] * paid
            discounts[goes_on] *= gamma
            last = np.where(goes_on, successors, last)
        return self._gather(rows, last, rewards, discounts, observations)

    def sample_sequences(
        self,
        count: int,
        length: int,
        n_step: int,
        gamma: float,
        observations: bool = True,
        limit: float = np.inf,
    ) -> Sample:
        """``count`` rows in all, as runs of one episode's steps. No return reaches past its run."""
        rows, begins = self._draw_sequences(count, length)
        places = np.arange(count)
        ends = np.append(np.flatnonzero(begins)[1:], count)[begins.cumsum() - 1]
        spans = np.minimum(ends - places, n_step)
        steps = np.arange(n_step)[:, None]
        weights = (gamma**steps * (steps < spans)).astype(np.float32)  # [n, count]
        summed = rows[np.minimum(places + steps, count - 1)]
        rewards = (weights[:, :, None] * self._rewards[summed].clip(-limit, limit)).sum(axis=0)
        last, discounts = self._successors[rows[places + spans - 1]], gamma**spans
        sample = self._gather(rows, last, rewards, discounts.astype(np.float32), observations)
        return dataclasses.replace(sample, begins=begins, spans=spans)

    def steps_within(
        self, sample: Sample, n_step: int, observations: bool = True
    ) -> tuple[Sample, np.ndarray]:
        """The single steps that its returns sum, as n batches in a row, and [n, batch] flags of
        those that count. The others repeat the step before them."""
        paths, counted = [sample.rows], [np.ones(len(sample.rows), bool)]
        for _ in range(n_step - 1):
            following = self._successors[paths[-1]]
            counted.append(following != sample.next_rows)
            paths.append(np.where(counted[-1], following, paths[-1]))
        rows = np.concatenate(paths)
        outcomes = self._successors[rows], self._rewards[rows], np.ones(len(rows), np.float32)
        return self._gather(rows, *outcomes, observations), np.array(counted)

    def importance_weights(self, rows: np.ndarray, beta: float) -> np.ndarray:
        """w = (N P)^−β, divided by the largest in the batch."""
        assert self._priorities is not None
        priorities = self._priorities[rows]
        return ((priorities / priorities.min()) ** -beta).astype(np.float32)

    def prioritize(self, rows: np.ndarray, errors: np.ndarray) -> None:
        """p = |δ|^α. New transitions get the highest so far."""
        assert self._priorities is not None
        sizes = np.nan_to_num(np.abs(errors), nan=0, posinf=0).astype(np.float64)
        priorities = (sizes + _SMALLEST_ERROR) ** self._priority_exponent
        self._priorities[rows] = priorities
        self._highest_priority = max(self._highest_priority, float(priorities.max()))

    def copy_rows(self, numbers: range) -> dict[str, np.ndarray]:
        """Each row with the step that led to it. That never changes, so it is saved once."""
        rows = np.arange(numbers.start, numbers.stop) % self._capacity
        sources = self._predecessors[rows]
        linked = self._successors[sources] == rows
        return (
            {name: array.take(rows, axis=0) for name, array in self._of_observations().items()}
            | {name: array[sources] for name, array in self._of_actions().items()}
            | {"rows_back": (rows - sources) % self._capacity * linked}
        )

    def copy_priorities(self) -> np.ndarray | None:
        """Those of the held rows, and then the highest so far."""
        if self._priorities is None:
            return None
        rows = np.arange(self.held.start, self.held.stop) % self._capacity
        return np.append(self._priorities[rows], self._highest_priority)

    def restore(
        self,
        held: range,
        parts: Iterable[tuple[int, Mapping[str, np.ndarray]]],
        priorities: np.ndarray | None,
    ) -> int:
        """Fill a new replay, of any capacity, from copied rows in order. Returns how many lack."""
        capacity = self._capacity
        self._first_row, self._rows_written = max(held.start, held.stop - capacity), held.stop
        present = np.zeros(capacity, bool)
        for start, part in parts:
            numbers = start + np.arange(len(part["rows_back"]))
            wanted = (numbers >= self._first_row) & (numbers < held.stop)
            rows = numbers[wanted] % capacity
            for name, array in self._of_observations().items():
                array[rows] = _as_type(part[name][wanted], array.dtype)
            present[rows] = True

            earlier = numbers - part["rows_back"]
            linked = wanted & (self._first_row <= earlier) & (earlier < numbers)
            linked &= present[earlier % capacity]
            sources, rows = earlier[linked] % capacity, numbers[linked] % capacity
            for name, array in self._of_actions().items():
                array[sources] = part[name][linked]
            self._successors[sources], self._predecessors[rows] = rows, sources
            self.transition_count += len(sources)
            if self._priorities is not None:
                own = earlier[linked] - held.start
                self._priorities[sources] = 1.0 if priorities is None else priorities[own]
        if priorities is not None:
            self._highest_priority = float(priorities[-1])
        self._rows_filled = int(np.count_nonzero(present))
        return len(self.held) - self._rows_filled

    def _of_observations(self) -> dict[str, np.ndarray | RaggedLists]:
        sensors = {f"sensor_{index}": array for index, array in enumerate(self.observations)}
        return sensors | {"forbidden": self._forbidden, "terminal": self._terminal}

    def _of_actions(self) -> dict[str, np.ndarray]:
        return {
            "continuous_actions": self._continuous_actions,
            "discrete_actions": self._discrete_actions,
            "rewards": self._rewards,
        }

    def _add(self, batch: Transitions) -> None:
        if not len(batch):
            return
        capacity = self._capacity
        # A transition starts from the row where its previous one arrived, unless that row is gone
        # or among those about to be written. Then it needs a row for its first observation too.
        rows = self._row_of_arrival[batch.previous % capacity]
        stored = (self._arrivals[rows] == batch.previous) & (batch.previous != _NONE)
        stored &= (rows - self._rows_written) % capacity >= 2 * len(batch)
        follows_in_batch = batch.previous >= batch.numbers[0]
        starts = np.flatnonzero(~(stored | follows_in_batch))
        if len(starts):
            observations = tuple(sensor[starts] for sensor in batch.observations)
            rows[starts] = self._append(observations, batch.forbidden[starts])

        next_rows = self._append(batch.next_observations, batch.next_forbidden)
        self._terminal[next_rows] = batch.terminated
        self._arrivals[next_rows] = batch.numbers
        self._row_of_arrival[batch.numbers % capacity] = next_rows
        rows[follows_in_batch] = next_rows[batch.previous[follows_in_batch] - batch.numbers[0]]

        self._continuous_actions[rows] = batch.continuous_actions
        self._discrete_actions[rows] = batch.discrete_actions
        self._rewards[rows] = batch.branch_rewards if self._per_branch else batch.rewards[:, None]
        self._successors[rows], self._predecessors[next_rows] = next_rows, rows
        if self._priorities is not None:
            self._priorities[rows] = self._highest_priority
        self.transition_count += len(batch)

    def _append(self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray) -> np.ndarray:
        count = len(forbidden)
        rows = np.arange(self._rows_written, self._rows_written + count) % self._capacity
        self._rows_written += count
        self._rows_filled += count
        self._clear(rows)
        for stored, sensor in zip(self.observations, observations, strict=True):
            stored[rows] = sensor
        self._forbidden[rows] = forbidden
        return rows

    def _clear(self, rows: np.ndarray) -> None:
        self.transition_count -= int(np.count_nonzero(self._successors[rows] != _NONE))
        self._rewards[rows] = 0
        self._terminal[rows] = False
        self._successors[rows] = self._arrivals[rows] = _NONE
        if self._priorities is not None:
            self._priorities[rows] = 0.0

    def _gather(
        self,
        rows: np.ndarray,
        last: np.ndarray,
        rewards: np.ndarray,
        discounts: np.ndarray,
        observations: bool,
    ) -> Sample:
        sensors = self.observations if observations else []
        discounts[self._terminal[last]] = 0
        return Sample(
            rows=rows,
            next_rows=last,
            observations=tuple(sensor.take(rows, axis=0) for sensor in sensors),
            forbidden=self._forbidden.take(rows, axis=0),
            continuous_actions=self._continuous_actions.take(rows, axis=0),
            discrete_actions=self._discrete_actions.take(rows, axis=0),
            rewards=rewards if self._per_branch else rewards[:, 0],
            discounts=discounts,
            next_observations=tuple(sensor.take(last, axis=0) for sensor in sensors),
            next_forbidden=self._forbidden.take(last, axis=0),
        )

    def _draw_sequences(self, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """A step is within reach of ``length`` starts, but an episode's first of only its own. So
        that one is ``length`` times as likely, and early steps are not neglected."""
        paths: list[np.ndarray] = []
        while sum(np.count_nonzero(each != _NONE) for each in paths) < count:
            rows = self._draw_rows(2 * count)
            is_first = self._successors[self._predecessors[rows]] != rows
            path = [rows[is_first | (self.random.random(len(rows)) * length < 1)]]
            for _ in range(length):
                path.append(np.where(path[-1] == _NONE, _NONE, self._successors[path[-1]]))
            grid = np.stack(path, axis=1)
            paths.append(np.where(grid[:, 1:] == _NONE, _NONE, grid[:, :-1]))  # [runs, length]
        grid = np.concatenate(paths)
        runs, steps = np.nonzero(grid != _NONE)
        return grid[runs[:count], steps[:count]], steps[:count] == 0

    def _draw_rows(self, count: int) -> np.ndarray:
        if self._priorities is not None:
            return self._priorities.draw(count, self.random)
        # Uniform over transitions, by rejecting the rows that start none.
        filled = min(self._rows_written, self._capacity)
        attempts = count * filled // self.transition_count + 16
        rows = np.empty(0, np.int64)
        while len(rows) < count:
            candidates = self.random.integers(filled, size=attempts)
            rows = np.concatenate([rows, candidates[self._successors[candidates] != _NONE]])
        return rows[:count]


def _as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A camera sends bytes, in which 255 stands for 1, or floats if its compression is off."""
    if values.dtype == dtype:
        return values
    return np.rint(255 * values.clip(0, 1)) if dtype == np.uint8 else values / np.float32(255)

"""The replay buffer of off-policy algorithms, with n-step returns and optional priorities."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unity_rl.buffers.capacity import observation_bytes, row_bytes
from unity_rl.buffers.lists import RaggedLists
from unity_rl.buffers.sequences import Windows, discounted_sums, pack
from unity_rl.rollout.transitions import Transitions
from unity_rl.types import Spec, as_dtype

_NONE = -1
_SMALLEST_ERROR = 1e-4  # keeps every transition within reach of sampling
_FAN = 16  # a wide sum tree has few levels, and each is one array operation for the whole batch
_MOST_OF_FREE_GPU_MEMORY = 0.6
_BYTES_COPIED_AT_ONCE = 64 * 1024**2
_CPU = torch.device("cpu")

# Saved rows, as ``ReplayBuffer.copy_rows`` gave them, each part with its first row's number.
SavedRows = Iterable[tuple[int, Mapping[str, np.ndarray]]]


class ReplayBatch(NamedTuple):
    """A row's target is ``rewards`` + γ^``steps`` V(``next_observations``), or ``rewards`` alone
    if it is ``terminated``."""

    observations: list[Tensor]  # per sensor, [batch, *shape]
    forbidden: Tensor  # [batch, sum of branches]
    continuous_actions: Tensor  # [batch, actions]
    discrete_actions: Tensor  # [batch, branches]
    rewards: Tensor  # r_t + γ r_{t+1} + ..., over k steps; [batch], or [batch, branches]
    steps: Tensor  # [batch], k: n, or fewer where the episode or the sequence ends sooner
    terminated: Tensor  # [batch], whether the episode ended within them, and not by a time limit
    next_observations: list[Tensor]  # k steps on
    next_forbidden: Tensor
    rows: Tensor  # [batch], where they lie in the buffer; on the CPU
    weights: Tensor | None = None  # [batch], under prioritised replay
    windows: Windows | None = None  # of sequences

    def with_next_memory(self, states: Tensor) -> "ReplayBatch":
        """The memory in replay is what an earlier LSTM made of the past. So s' gets the one of
        these ``states`` that follows the last of its k steps in this batch."""
        last_rows = torch.arange(-1, len(states) - 1, device=states.device) + self.steps
        memory = states.detach().index_select(0, last_rows)
        return self._replace(next_observations=[*self.next_observations[:-1], memory])


class ReplayBuffer:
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
        device: torch.device = _CPU,
    ) -> None:
        """``lists`` are the sensors of which only the filled slots are kept. Batches come on
        the ``device``."""
        self.transition_count = 0
        self.row_bytes = row_bytes(spec)
        self._capacity = capacity
        self._per_branch = per_branch
        self._device = device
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
        # How many steps of its episode came before each row. They are counted only when needed.
        self._places, self._rows_placed = np.zeros(capacity, np.int32), 0

        self._priority_exponent = priority_exponent or 0.0
        self._priorities = None if priority_exponent is None else SumTree(capacity)
        self._highest_priority = 1.0

        self.device_copy = None
        if device.type == "cuda" and not lists:  # which have no fixed size
            size = capacity * observation_bytes(spec)
            if size <= _MOST_OF_FREE_GPU_MEMORY * torch.cuda.mem_get_info(device)[0]:
                self.device_copy = DeviceReplay(self, device)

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

    def sample(self, count: int, n_step: int, gamma: float, limit: float = np.inf) -> ReplayBatch:
        """Each step's reward is clipped to ±``limit``."""
        rows = last = self._draw_rows(count)
        rewards = np.zeros((count, self._rewards.shape[1]), np.float32)
        steps, discount = np.zeros(count, np.int64), np.float32(1)
        for _ in range(n_step):
            successors = self._successors[last]
            goes_on = successors != _NONE
            # The reward is 0 past the end.
            rewards += discount * self._rewards.take(last, axis=0).clip(-limit, limit)
            discount *= np.float32(gamma)
            steps += goes_on
            last = np.where(goes_on, successors, last)
        return self._gather(rows, last, rewards, steps)

    def sample_sequences(
        self,
        count: int,
        length: int,
        n_step: int,
        gamma: float,
        limit: float = np.inf,
        aligned: bool = False,
    ) -> ReplayBatch:
        """``count`` rows in all, as runs of one episode's steps. No return reaches past its run.

        If ``aligned``, each run begins a multiple of ``length`` steps into its episode.
        """
        rows, begins = self._draw_sequences(count, length, aligned)
        places = np.arange(count)
        ends = np.append(np.flatnonzero(begins)[1:], count)[begins.cumsum() - 1]
        steps = np.minimum(ends - places, n_step)
        ahead = np.arange(n_step)[:, None]
        weights = (gamma**ahead * (ahead < steps)).astype(np.float32)  # [n, count]
        summed = rows[np.minimum(places + ahead, count - 1)]
        rewards = (weights[:, :, None] * self._rewards[summed].clip(-limit, limit)).sum(axis=0)
        batch = self._gather(rows, self._successors[rows[places + steps - 1]], rewards, steps)
        return batch._replace(windows=pack(begins, length, self._device))

    def steps_within(self, batch: ReplayBatch, n_step: int) -> tuple[ReplayBatch, np.ndarray]:
        """The single steps that its returns sum, as n batches in a row, and [n, batch] flags of
        those that count. The others repeat the step before them."""
        paths = [batch.rows.numpy()]
        counted = np.arange(n_step)[:, None] < batch.steps.cpu().numpy()
        for counts in counted[1:]:
            paths.append(np.where(counts, self._successors[paths[-1]], paths[-1]))
        rows = np.concatenate(paths)
        outcomes = self._successors[rows], self._rewards[rows], np.ones(len(rows), np.int64)
        return self._gather(rows, *outcomes), counted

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

    def restore(self, held: range, parts: SavedRows, priorities: np.ndarray | None) -> int:
        """Fill a new replay, of any capacity, from copied rows in order. Returns how many lack."""
        capacity = self._capacity
        self._first_row, self._rows_written = max(held.start, held.stop - capacity), held.stop
        present = np.zeros(capacity, bool)
        for start, part in parts:
            numbers = start + np.arange(len(part["rows_back"]))
            wanted = (numbers >= self._first_row) & (numbers < held.stop)
            rows = numbers[wanted] % capacity
            for name, array in self._of_observations().items():
                array[rows] = as_dtype(part[name][wanted], array.dtype)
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
        earlier = batch.numbers.searchsorted(batch.previous[follows_in_batch])
        rows[follows_in_batch] = next_rows[earlier]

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
        self, rows: np.ndarray, last: np.ndarray, rewards: np.ndarray, steps: np.ndarray
    ) -> ReplayBatch:
        on_cpu = self._device.type == "cpu"

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array) if on_cpu else torch.from_numpy(array).to(self._device)

        def observations(at: np.ndarray) -> list[Tensor]:
            if self.device_copy:
                return self.device_copy.take(at)
            return [tensor(sensor.take(at, axis=0)) for sensor in self.observations]

        return ReplayBatch(
            observations=observations(rows),
            forbidden=tensor(self._forbidden.take(rows, axis=0)),
            continuous_actions=tensor(self._continuous_actions.take(rows, axis=0)),
            discrete_actions=tensor(self._discrete_actions.take(rows, axis=0)),
            rewards=tensor(rewards if self._per_branch else rewards[:, 0]),
            steps=tensor(steps),
            terminated=tensor(self._terminal[last]),
            next_observations=observations(last),
            next_forbidden=tensor(self._forbidden.take(last, axis=0)),
            rows=torch.from_numpy(rows),
        )

    def _draw_sequences(
        self, count: int, length: int, aligned: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """A step is within reach of ``length`` starts, but an episode's first of only its own. So
        that one is ``length`` times as likely, and early steps are not neglected."""
        paths: list[np.ndarray] = []
        while sum(np.count_nonzero(each != _NONE) for each in paths) < count:
            rows = self._draw_rows(2 * count)
            is_first = self._successors[self._predecessors[rows]] != rows
            if aligned:
                path = [rows[is_first | (self._count_places()[rows] % length == 0)]]
            else:
                path = [rows[is_first | (self.random.random(len(rows)) * length < 1)]]
            for _ in range(length):
                path.append(np.where(path[-1] == _NONE, _NONE, self._successors[path[-1]]))
            grid = np.stack(path, axis=1)
            paths.append(np.where(grid[:, 1:] == _NONE, _NONE, grid[:, :-1]))  # [runs, length]
        grid = np.concatenate(paths)
        runs, steps = np.nonzero(grid != _NONE)
        return grid[runs[:count], steps[:count]], steps[:count] == 0

    def _count_places(self) -> np.ndarray:
        first, capacity = max(self._rows_placed, self.held.start), self._capacity
        rows = np.arange(first, self._rows_written) % capacity
        sources = self._predecessors[rows]
        linked = self._successors[sources] == rows
        among_new = np.arange(len(rows)) - (rows - sources) % capacity  # negative for an older one
        steps = linked * (1 + self._places[sources] * (among_new < 0))
        links = np.where(linked & (among_new >= 0), among_new, _NONE)
        self._places[rows], self._rows_placed = discounted_sums(steps, links, 1), self._rows_written
        return self._places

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


class DeviceReplay:
    """A copy of a buffer's observations on a GPU, so that each crosses to it only once."""

    def __init__(self, replay: ReplayBuffer, device: torch.device) -> None:
        self._replay = replay
        self._device = device
        self._next_row = 0
        self._sources = [torch.from_numpy(sensor) for sensor in replay.observations]
        self._copies = [torch.empty_like(sensor, device=device) for sensor in self._sources]

    def take(self, rows: np.ndarray) -> list[Tensor]:
        self._catch_up()
        indices = torch.from_numpy(rows).to(self._device)
        return [sensor.index_select(0, indices) for sensor in self._copies]

    def _catch_up(self) -> None:
        held, capacity = self._replay.held, len(self._copies[0])
        most = max(1, _BYTES_COPIED_AT_ONCE // self._replay.row_bytes)
        self._next_row = max(self._next_row, held.start)
        while self._next_row < held.stop:
            start = self._next_row % capacity
            count = min(held.stop - self._next_row, capacity - start, most)
            for copied, source in zip(self._copies, self._sources, strict=True):
                copied[start : start + count] = source[start : start + count]
            self._next_row += count


class SumTree:
    """Draws rows in proportion to their priorities."""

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

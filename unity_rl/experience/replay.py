"""Replay in preallocated arrays, with n-step returns."""

from dataclasses import dataclass

import numpy as np
import psutil

from unity_rl.errors import InputError
from unity_rl.experience.transitions import Transitions
from unity_rl.steps import Spec

_NONE = -1


@dataclass(frozen=True, slots=True)
class Sample:
    """The target for a row is ``rewards + discounts * value(next_observations)``."""

    observations: tuple[np.ndarray, ...]
    continuous_actions: np.ndarray
    rewards: np.ndarray  # r_t + γ r_{t+1} + ..., over k ≤ n steps
    discounts: np.ndarray  # γ^k, or 0 if the episode terminated within them
    next_observations: tuple[np.ndarray, ...]  # k steps on


class Replay:
    """A ring with one row per observation, so that each is stored once.

    A row also holds the action taken there, its reward and the row that followed. Rows with no
    successor, such as an episode's last, are never sampled. A successor is always the newer row,
    so the ring cannot overwrite it first.
    """

    def __init__(self, spec: Spec, capacity: int, seed: int) -> None:
        _refuse_if_too_large(spec, capacity)
        self.transition_count = 0
        self._capacity = capacity
        self._rows_written = 0
        self._random = np.random.default_rng(seed)
        # The system commits these pages only as they are written.
        self._observations = [np.zeros((capacity, *s.shape), np.float32) for s in spec.sensors]
        self._continuous_actions = np.zeros((capacity, spec.continuous_actions), np.float32)
        self._rewards = np.zeros(capacity, np.float32)
        self._terminal = np.zeros(capacity, bool)
        self._successors = np.full(capacity, _NONE, np.int64)
        # The transition that led to each row, and the way back from its number to the row.
        self._arrivals = np.full(capacity, _NONE, np.int64)
        self._row_of_arrival = np.zeros(capacity, np.int64)

    def add(self, transitions: Transitions) -> None:
        most = self._capacity // 2
        if len(transitions) <= most:
            self._add(transitions)
            return
        for start in range(0, len(transitions), most):
            self._add(transitions[start : start + most])

    def sample(self, count: int, n_step: int, gamma: float) -> Sample:
        rows = last = self._draw_rows(count)
        rewards = np.zeros(count, np.float32)
        discounts = np.ones(count, np.float32)
        for _ in range(n_step):
            successors = self._successors[last]
            goes_on = successors != _NONE
            rewards += discounts * self._rewards[last]  # 0 on a row with no successor
            discounts[goes_on] *= gamma
            last = np.where(goes_on, successors, last)
        discounts[self._terminal[last]] = 0
        return Sample(
            observations=tuple(sensor.take(rows, axis=0) for sensor in self._observations),
            continuous_actions=self._continuous_actions.take(rows, axis=0),
            rewards=rewards,
            discounts=discounts,
            next_observations=tuple(sensor.take(last, axis=0) for sensor in self._observations),
        )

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
            rows[starts] = self._append(tuple(sensor[starts] for sensor in batch.observations))

        next_rows = self._append(batch.next_observations)
        self._terminal[next_rows] = batch.terminated
        self._arrivals[next_rows] = batch.numbers
        self._row_of_arrival[batch.numbers % capacity] = next_rows
        rows[follows_in_batch] = next_rows[batch.previous[follows_in_batch] - batch.numbers[0]]

        self._continuous_actions[rows] = batch.continuous_actions
        self._rewards[rows] = batch.rewards
        self._successors[rows] = next_rows
        self.transition_count += len(batch)

    def _append(self, observations: tuple[np.ndarray, ...]) -> np.ndarray:
        count = len(observations[0])
        rows = np.arange(self._rows_written, self._rows_written + count) % self._capacity
        self._rows_written += count
        self.transition_count -= int(np.count_nonzero(self._successors[rows] != _NONE))
        for stored, sensor in zip(self._observations, observations, strict=True):
            stored[rows] = sensor
        self._rewards[rows] = 0
        self._terminal[rows] = False
        self._successors[rows] = self._arrivals[rows] = _NONE
        return rows

    def _draw_rows(self, count: int) -> np.ndarray:
        """Uniform over transitions, by rejecting the rows that start none."""
        filled = min(self._rows_written, self._capacity)
        attempts = count * filled // self.transition_count + 16
        rows = np.empty(0, np.int64)
        while len(rows) < count:
            candidates = self._random.integers(filled, size=attempts)
            rows = np.concatenate([rows, candidates[self._successors[candidates] != _NONE]])
        return rows[:count]


def _refuse_if_too_large(spec: Spec, capacity: int) -> None:
    row_bytes = 4 * (sum(sensor.size for sensor in spec.sensors) + spec.continuous_actions) + 29
    memory = psutil.virtual_memory().total
    if capacity * row_bytes > 0.8 * memory:
        raise InputError(
            f"A replay of {capacity:,} steps needs {capacity * row_bytes / 1e9:,.1f} GB, and this "
            f"machine has {memory / 1e9:.1f} GB. Set algorithm.replay_size to "
            f"{memory // 2 // row_bytes:,} or less."
        )

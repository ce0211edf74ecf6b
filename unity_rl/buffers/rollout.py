"""The rollout buffer of on-policy algorithms, and its minibatches."""

import array
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unity_rl.buffers.sequences import Windows, pack, run_starts, successor_rows
from unity_rl.rollout.transitions import Transitions, filled_slots, pad_slots
from unity_rl.settings.algorithms import MemorySettings

SPARE_SHARE = 1 / 8  # for the last exchange, which seldom ends exactly where the rollout does


class RolloutBuffer:
    """Rows are written once, into arrays that the system commits only as they fill. So an update
    and a checkpoint can both read them where they are, even while more are added.
    """

    def __init__(self, size: int, lists: Collection[int] = ()) -> None:
        """``lists`` are the sensors that keep only as many slots as their fullest list needs."""
        self.exchange_ends = array.array("q")
        self._size = size
        self._lists = lists
        self._largest_exchange = 0
        self._arrays: dict[tuple[str, int | None], np.ndarray] = {}  # by field, and place in it

    def __len__(self) -> int:
        return self.exchange_ends[-1] if self.exchange_ends else 0

    def add(self, transitions: Transitions) -> None:
        """If memory runs out on the way, the buffer holds what it held before."""
        self._largest_exchange = max(self._largest_exchange, len(transitions))
        self._write(transitions)
        self.exchange_ends.append(len(self) + len(transitions))

    def restore(self, transitions: Transitions, exchange_ends: list[int]) -> None:
        self._write(transitions)
        self.exchange_ends = array.array("q", exchange_ends)

    def transitions(self) -> Transitions:
        """Views of its rows. It must hold some."""
        fields: dict[str, Any] = {"observations": (), "next_observations": ()}
        for (name, place), stored in self._arrays.items():
            rows = stored[: len(self)]
            fields[name] = rows if place is None else (*fields.get(name, ()), rows)
        return Transitions(**fields)

    def clear(self) -> None:
        """Views stay as they are, since the next rollout gets arrays of its own."""
        self.exchange_ends, self._arrays = array.array("q"), {}

    def _write(self, transitions: Transitions) -> None:
        for key, values in _columns(transitions).items() if len(transitions) else ():
            if key[0].endswith("observations") and key[1] in self._lists:
                values = pad_slots(*filled_slots(values))
            _corner(self._with_room(key, values)[len(self) :], values)[:] = values

    def _with_room(self, key: tuple[str, int | None], values: np.ndarray) -> np.ndarray:
        old, held = self._arrays.get(key, values[:0]), len(self)
        rows, row_shape = held + len(values), max(old.shape[1:], values.shape[1:])
        if rows <= len(old) and row_shape == old.shape[1:]:
            return old
        spare = max(int(SPARE_SHARE * self._size), self._largest_exchange)
        new = np.zeros((max(rows, self._size) + spare, *row_shape), values.dtype)
        _corner(new, old[:held])[:] = old[:held]
        self._arrays[key] = new
        return new


def _columns(transitions: Transitions) -> dict[tuple[str, int | None], np.ndarray]:
    return {
        (name, place): values
        for name, field in transitions.to_dict().items()
        for place, values in (enumerate(field) if isinstance(field, tuple) else [(None, field)])
    }


def _corner(stored: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The first rows and slots of an array, as many as ``values`` has."""
    return stored[tuple(map(slice, values.shape[:2]))]


def window_tensors(begins: np.ndarray, length: int, device: torch.device) -> Windows[Tensor]:
    return Windows(*(torch.from_numpy(array).to(device) for array in pack(begins, length)))


class Dealer:
    def __init__(
        self, steps: Transitions, size: int, memory: MemorySettings | None, device: torch.device
    ) -> None:
        self._count, self._size, self._device = len(steps), size, device
        self._length = memory.sequence_length if memory else 0
        self._runs = run_starts(successor_rows(steps), self._length) if memory else None

    def epoch(self) -> Iterator[tuple[Tensor, Windows[Tensor] | None]]:
        """Rows, and their windows if there is memory. The few left over differ each epoch."""
        spare = self._count % self._size
        if self._runs is None:
            for rows in torch.randperm(self._count, device=self._device)[spare:].split(self._size):
                yield rows, None
            return
        # Runs are shuffled whole, and keep their own order.
        ranks = torch.randperm(self._count).numpy()[self._runs]
        for part in np.argsort(ranks, kind="stable")[spare:].reshape(-1, self._size):
            begins = np.diff(ranks[part], prepend=-1) != 0
            windows = window_tensors(begins, self._length, self._device)
            yield torch.from_numpy(part).to(self._device), windows

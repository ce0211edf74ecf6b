"""The rollout buffer of on-policy algorithms, and its minibatches."""

import array
import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unity_rl.buffers.lists import filled_slots, pad_slots
from unity_rl.buffers.sequences import Windows, pack, run_starts, successor_rows
from unity_rl.limits import tightest_limit
from unity_rl.rollout.demonstrations import Recording
from unity_rl.rollout.transitions import Membership, Transitions
from unity_rl.settings.algorithms import MemorySettings

SPARE_SHARE = 1 / 8  # for the last round of decisions, which seldom ends where the rollout does
_ROUND_ENDS = "exchange_ends"  # their key in a checkpoint


class RolloutBatch(NamedTuple):
    """Steps of a rollout or of a recording. A field that its reader has no use for stays empty."""

    observations: list[Tensor]  # per sensor, [batch, *shape]
    forbidden: Tensor  # [batch, sum of branches]
    continuous_actions: Tensor  # [batch, actions], as drawn, before clipping
    discrete_actions: Tensor  # [batch, branches]
    next_observations: list[Tensor] = []  # noqa: RUF012
    ended: Tensor | None = None  # [batch], by a time limit too; given with the next observations
    log_probabilities: Tensor | None = None  # of the policy that acted; [batch], or by action
    advantages: Tensor | None = None  # [batch]
    returns: Tensor | None = None  # [batch, reward streams]
    critic_states: Tensor | None = None  # before each step, if the critic has an LSTM of its own
    teammates: Any = None  # for POCA
    windows: Windows | None = None  # with memory

    @classmethod
    def of(
        cls, steps: Transitions, device: torch.device, with_next: bool = False
    ) -> "RolloutBatch":
        def tensors(*arrays: np.ndarray) -> list[Any]:
            return [torch.from_numpy(each).to(device) for each in arrays]

        batch = cls(
            tensors(*steps.observations),
            *tensors(steps.forbidden, steps.continuous_actions, steps.discrete_actions),
        )
        if not with_next:
            return batch
        ended, *later = tensors(steps.terminated | steps.truncated, *steps.next_observations)
        return batch._replace(next_observations=later, ended=ended)

    @classmethod
    def of_recording(
        cls, recording: Recording, rows: np.ndarray, device: torch.device
    ) -> "RolloutBatch":
        """The next observations are not decoded."""
        steps = dataclasses.replace(
            recording.steps[rows],
            observations=tuple(recording.observations(rows)),
            forbidden=recording.forbidden(rows),
        )
        return cls.of(steps, device)

    def minibatches(
        self,
        steps: Transitions,
        size: int,
        memory: MemorySettings | None = None,
        leaders: Tensor | None = None,
    ) -> Iterator["RolloutBatch"]:
        """One epoch over this batch, which has a row for each of ``steps``."""

        def pick(field: Any, rows: Tensor) -> Any:
            if isinstance(field, list):
                return [pick(each, rows) for each in field]
            return None if field is None else field.index_select(0, rows)

        for rows, windows in shuffled_rows(steps, size, memory, self.forbidden.device, leaders):
            yield RolloutBatch(*pick(list(self), rows))._replace(windows=windows)


class RolloutBuffer:
    """Rows are written once, into arrays that the system commits only as they fill. So an update
    and a checkpoint can both read them where they are, even while more are added.
    """

    def __init__(self, size: int, lists: Collection[int] = ()) -> None:
        """``lists`` are the sensors that keep only as many slots as their fullest list needs."""
        self.round_ends = array.array("q")  # the row after each round of decisions
        self._size = size
        self._lists = lists
        self._largest_round = 0
        self._arrays: dict[tuple[str, int | None], np.ndarray] = {}  # by field, and place in it

    def __len__(self) -> int:
        return self.round_ends[-1] if self.round_ends else 0

    def add(self, transitions: Transitions) -> None:
        """If memory runs out on the way, the buffer holds what it held before."""
        self._largest_round = max(self._largest_round, len(transitions))
        self._write(transitions)
        self.round_ends.append(len(self) + len(transitions))

    def transitions(self) -> Transitions:
        """Views of its rows. It must hold some."""
        fields: dict[str, Any] = {"observations": (), "next_observations": ()}
        for (name, place), stored in self._arrays.items():
            rows = stored[: len(self)]
            fields[name] = rows if place is None else (*fields.get(name, ()), rows)
        return Transitions(**fields)

    def clear(self) -> None:
        """Views stay as they are, since the next rollout gets arrays of its own."""
        self.round_ends, self._arrays = array.array("q"), {}

    def state_dict(self) -> dict[str, Any]:
        """The fields of ``Transitions``, as views."""
        if not len(self):
            return {}
        return {_ROUND_ENDS: self.round_ends.tolist()} | {
            name: list(map(torch.from_numpy, value))
            if isinstance(value, tuple)
            else torch.from_numpy(value)
            for name, value in self.transitions().to_dict().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Into an empty buffer. Raises ``MemoryError`` if the rows do not fit."""
        fields: dict[str, Any] = {
            name: tuple(map(Tensor.numpy, value)) if isinstance(value, list) else value.numpy()
            for name, value in state.items()
            if name != _ROUND_ENDS
        }
        steps = Transitions(**fields)
        if sum(each.nbytes for each in _columns(steps).values()) >= tightest_limit().free:
            raise MemoryError
        # A new tracker counts from 0 again, and -1 means no link, so these go below both.
        shift = steps.numbers[-1] + 2
        previous = np.where(steps.previous == -1, -1, steps.previous - shift)
        if steps.membership:  # so does its clock
            membership = Membership(*steps.membership)
            membership.decided_at[:] -= membership.outcome_at.max()
            membership.outcome_at[:] -= membership.outcome_at.max()
        self._write(dataclasses.replace(steps, numbers=steps.numbers - shift, previous=previous))
        self.round_ends = array.array("q", state[_ROUND_ENDS])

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
        spare = max(int(SPARE_SHARE * self._size), self._largest_round)
        new = np.zeros((max(rows, self._size) + spare, *row_shape), values.dtype)
        _corner(new, old[:held])[:] = old[:held]
        self._arrays[key] = new
        return new


def shuffled_rows(
    steps: Transitions,
    size: int,
    memory: MemorySettings | None,
    device: torch.device,
    leaders: Tensor | None = None,
) -> Iterator[tuple[Tensor, Windows | None]]:
    """One epoch's rows, with their windows if there is memory. A few are left over each time.

    Without memory, rows for which ``leaders`` names the same row stay together.
    """
    spare = len(steps) % size
    if memory is None:
        order = torch.randperm(len(steps), device=device)
        if leaders is not None:
            order = order[leaders].argsort(stable=True)
        for rows in order[spare:].split(size):
            yield rows, None
        return
    # Runs are shuffled whole, and keep their own order.
    runs = run_starts(successor_rows(steps), memory.sequence_length)
    ranks = torch.randperm(len(steps)).numpy()[runs]
    for part in np.argsort(ranks, kind="stable")[spare:].reshape(-1, size):
        begins = np.diff(ranks[part], prepend=-1) != 0
        yield torch.from_numpy(part).to(device), pack(begins, memory.sequence_length, device)


def _columns(transitions: Transitions) -> dict[tuple[str, int | None], np.ndarray]:
    return {
        (name, place): values
        for name, field in transitions.to_dict().items()
        for place, values in (enumerate(field) if isinstance(field, tuple) else [(None, field)])
    }


def _corner(stored: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The first rows and slots of an array, as many as ``values`` has."""
    return stored[tuple(map(slice, values.shape[:2]))]

"""Dealing a set of transitions out in minibatches of one size, so that one recording serves all."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from unity_rl.experience.chains import run_starts, successor_rows
from unity_rl.experience.transitions import Transitions
from unity_rl.experience.windows import Windows, pack
from unity_rl.settings.parts import MemorySettings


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

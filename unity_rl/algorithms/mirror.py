"""Replay's observations on the GPU, so that each crosses to it once and not at every draw."""

import numpy as np
import torch
from torch import Tensor

from unity_rl.experience.replay import Replay

_MOST_OF_FREE_MEMORY = 0.6
_BYTES_AT_ONCE = 64 * 1024**2


class ObservationMirror:
    """Links, priorities and the copy that is saved stay with ``Replay``."""

    def __init__(self, replay: Replay, device: torch.device) -> None:
        self._replay = replay
        self._device = device
        self._next_row = 0
        self._arrays = _arrays(replay)
        self._sensors = [
            torch.empty_like(torch.from_numpy(sensor), device=device) for sensor in self._arrays
        ]

    def take(self, rows: np.ndarray) -> list[Tensor]:
        self._catch_up()
        indices = torch.from_numpy(rows).to(self._device)
        return [sensor.index_select(0, indices) for sensor in self._sensors]

    def _catch_up(self) -> None:
        held, capacity = self._replay.held, len(self._sensors[0])
        self._next_row = max(self._next_row, held.start)
        while self._next_row < held.stop:
            start = self._next_row % capacity
            most = max(1, _BYTES_AT_ONCE // self._replay.row_bytes)
            count = min(held.stop - self._next_row, capacity - start, most)
            for mirrored, sensor in zip(self._sensors, self._arrays, strict=True):
                mirrored[start : start + count] = torch.from_numpy(sensor[start : start + count])
            self._next_row += count


def mirror_if_it_fits(replay: Replay, device: torch.device) -> ObservationMirror | None:
    arrays = _arrays(replay)
    if device.type != "cuda" or len(arrays) < len(replay.observations):  # lists have no fixed size
        return None
    size = sum(sensor.nbytes for sensor in arrays)
    fits = size <= _MOST_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]
    return ObservationMirror(replay, device) if fits else None


def _arrays(replay: Replay) -> list[np.ndarray]:
    return [sensor for sensor in replay.observations if isinstance(sensor, np.ndarray)]

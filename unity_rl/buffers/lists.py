"""Storing a BufferSensor's lists without their empty slots."""

import numpy as np


def filled_slots(lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[batch, slots, width] to all the filled slots, [filled, width], and each list's count.

    A BufferSensor's empty slots are rows of zeros. Attention reads the others as a set, so their
    places need not be stored.
    """
    is_filled = lists.any(axis=2)
    return lists[is_filled], is_filled.sum(axis=1)


def pad_slots(filled: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The reverse, with only as many slots as the fullest list needs, and the filled ones first."""
    is_filled = np.arange(counts.max(initial=1)) < counts[:, None]
    lists = np.zeros((*is_filled.shape, filled.shape[1]), filled.dtype)
    lists[is_filled] = filled
    return lists


class RaggedLists:
    """What replay needs of an array of [rows, slots, width], at the cost of the filled slots."""

    dtype = np.dtype(np.float32)

    def __init__(self, rows: int, width: int) -> None:
        self._width = width
        self._rows = np.full(rows, b"", object)

    def __setitem__(self, rows: np.ndarray, lists: np.ndarray) -> None:
        filled, counts = filled_slots(lists.astype(np.float32, copy=False))
        data, ends = filled.tobytes(), (4 * self._width * counts.cumsum()).tolist()
        for row, start, end in zip(rows.tolist(), [0, *ends], ends, strict=False):
            self._rows[row] = data[start:end]

    def take(self, rows: np.ndarray, axis: int = 0) -> np.ndarray:
        lists = self._rows[rows].tolist()
        counts = np.fromiter(map(len, lists), np.int64, len(lists)) // (4 * self._width)
        filled = np.frombuffer(b"".join(lists), np.float32)
        return pad_slots(filled.reshape(-1, self._width), counts)

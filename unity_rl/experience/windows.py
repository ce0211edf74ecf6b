"""Laying runs of consecutive steps out for an LSTM."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

Array = TypeVar("Array")


class Windows(NamedTuple, Generic[Array]):
    """Short runs share a window, each from its own state. No row is taken from an empty place."""

    rows: Array  # [length, windows], the batch's row at each place
    starts: Array  # [length, windows], whether a run begins there
    places: Array  # [batch], where each row is in the flattened grid


def pack(begins: np.ndarray, length: int) -> Windows[np.ndarray]:
    """``begins`` marks the rows of a batch at which a run, of at most ``length`` rows, begins.

    The shape depends only on the batch's size, so that one recording of an update serves all.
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
    return Windows(rows, starts, steps * windows + columns)

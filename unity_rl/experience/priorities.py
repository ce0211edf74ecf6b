"""Drawing rows in proportion to their priorities, without scanning them."""

import numpy as np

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

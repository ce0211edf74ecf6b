"""Bringing each actor's count of transitions into one count for the behaviour."""

import dataclasses
from collections import deque

import numpy as np

from unity_rl.experience.transitions import Transitions

_BATCHES_REMEMBERED = 256


class Numbering:
    """For one behaviour of one actor. A link further back than it remembers is dropped."""

    def __init__(self) -> None:
        self._starts: deque[tuple[int, int]] = deque(maxlen=_BATCHES_REMEMBERED)  # theirs, ours

    def renumber(self, batch: Transitions, first: int) -> Transitions:
        """The result is a copy, so that nothing holds on to the object store."""
        batch = batch[np.arange(len(batch))]
        if not len(batch):
            return batch
        self._starts.append((int(batch.numbers[0]), first))
        theirs, ours = np.array(self._starts).T
        places = np.searchsorted(theirs, batch.previous, side="right") - 1
        previous = np.where(places < 0, -1, batch.previous + (ours - theirs)[places])
        return dataclasses.replace(batch, numbers=first + np.arange(len(batch)), previous=previous)

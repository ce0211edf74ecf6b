"""When updates are due, and the averaging of what they report."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from unity_rl.settings.exploration import WarmupSettings


class UpdateSchedule:
    """Counts updates per transition, so that adding workers does not change the algorithm."""

    def __init__(self, steps_per_update: float, warmup: WarmupSettings) -> None:
        self._steps_per_update = steps_per_update
        self._warmup = warmup
        self._transitions = 0
        self._owed = 0.0

    def add(self, transitions: int, can_update: bool) -> None:
        """Nothing is owed for transitions that came too early, so there is no catching up."""
        in_warmup = min(max(self._warmup.steps - self._transitions, 0), transitions)
        self._transitions += transitions
        if can_update:
            self._owed += in_warmup / (self._warmup.steps_per_update or math.inf)
            self._owed += (transitions - in_warmup) / self._steps_per_update

    def take(self) -> int:
        due = int(self._owed + 1e-9)  # ten tenths fall just short of 1
        self._owed -= due
        return due

    def state_dict(self) -> dict[str, Any]:
        return {"transitions": self._transitions, "owed": self._owed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._transitions, self._owed = state["transitions"], state["owed"]


class Averages:
    """Sums on the device, so that no update waits for a GPU to hand back a number."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, ...], tuple[Tensor, int]] = {}  # by the tags reported together

    def add(self, values: dict[str, Tensor]) -> None:
        stacked = torch.stack(list(values.values())).detach()
        total, count = self._sums.get(tuple(values), (None, 0))
        self._sums[tuple(values)] = stacked if total is None else total + stacked, count + 1

    def take(self) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for tags, (totals, count) in self._sums.items():
            for tag, total in zip(tags, totals.tolist(), strict=True):
                sums[tag] += total
                counts[tag] += count
        self._sums.clear()
        return {tag: total / counts[tag] for tag, total in sums.items()}

"""When updates are due, and the averaging of what they report."""

import math
from typing import Any

import torch
from torch import Tensor

from unity_rl.settings.algorithms import WarmupSettings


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
        self._tags: list[str] = []
        self._sum = torch.zeros(())
        self._count = 0

    def add(self, values: dict[str, Tensor]) -> None:
        stacked = torch.stack(list(values.values())).detach()
        self._tags = list(values)
        self._sum = self._sum + stacked if self._count else stacked
        self._count += 1

    def take(self) -> dict[str, float]:
        count, self._count = self._count, 0
        return dict(zip(self._tags, (self._sum / count).tolist(), strict=True)) if count else {}

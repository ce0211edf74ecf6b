"""Running statistics that bring observations and rewards to unit scale."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

CLIP = 5.0
_FLOAT32_RESOLUTION = 2.0**-23
_SMALLEST_DEVIATION = 1e-30
_COUNT_BEFORE_LIMITING = 100


class ObservationNormalizer(nn.Module):
    """Joins the sensors into one vector and, if enabled, standardises each of its values.

    There is no fixed epsilon, which would flatten small-scale observations. A deviation is floored
    at what float32 can resolve around its mean.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self._count = 0
        self._mean = np.zeros(size, np.float64)
        self._squared_distances = np.zeros(size, np.float64)

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        flat = [sensor.flatten(1) for sensor in observations]
        joined = flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)  # [batch, size]
        if not self.enabled:
            return joined
        return ((joined - self.mean) * self.scale).clamp(-CLIP, CLIP)

    def update(self, observations: Sequence[np.ndarray]) -> None:
        count = len(observations[0])
        if not self.enabled or count == 0:
            return
        flat = [sensor.reshape(count, sensor.size // count) for sensor in observations]
        # Welford's update for a batch, in float64. Only distances from the mean are squared, so
        # a large offset costs no precision.
        values = np.concatenate(flat, axis=1, dtype=np.float64)
        if self._count >= _COUNT_BEFORE_LIMITING:
            # No one value may more than double a variance. A stray 1e30 then does not flatten its
            # feature for the rest of the run, while a real change is caught up with in a few steps.
            limit = np.where(self._squared_distances > 0, np.sqrt(self._squared_distances), np.inf)
            np.minimum(values, self._mean + limit, out=values)
            np.maximum(values, self._mean - limit, out=values)
        batch_mean = values.sum(axis=0) / count
        values -= batch_mean
        shift = batch_mean - self._mean
        total = self._count + count
        self._squared_distances += (values * values).sum(axis=0)
        self._squared_distances += shift * shift * (self._count * count / total)
        self._mean += shift * (count / total)
        self._count = total

        floor = np.abs(self._mean) * _FLOAT32_RESOLUTION + _SMALLEST_DEVIATION
        deviation = np.maximum(np.sqrt(self._squared_distances / total), floor)
        self.mean.copy_(torch.from_numpy(self._mean))
        self.scale.copy_(torch.from_numpy(1 / deviation))

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "count": self._count,
            "mean": torch.tensor(self._mean),
            "squared_distances": torch.tensor(self._squared_distances),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._mean = state["mean"].numpy().copy()
        self._squared_distances = state["squared_distances"].numpy().copy()


class RewardScaler:
    """Divides rewards by their size so far, so that one set of settings suits any reward scale.

    Rewards are scaled and never shifted: a shift would change whether ending early pays.
    """

    def __init__(self, gamma: float, enabled: bool) -> None:
        self._enabled = enabled
        # Unit rewards of random sign sum to a return of this size.
        self._horizon = 1 / math.sqrt(1 - min(gamma, 0.999) ** 2)
        self._count = 0
        self._sum_of_squares = 0.0

    @property
    def scale(self) -> float:
        if not self._enabled or self._sum_of_squares == 0:
            return 1.0
        size = self._horizon * math.sqrt(self._sum_of_squares / self._count)
        return 1 / max(size, _SMALLEST_DEVIATION)

    def update(self, rewards: np.ndarray) -> None:
        values = rewards.astype(np.float64)
        self._count += len(values)
        self._sum_of_squares += float(values @ values)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "sum_of_squares": self._sum_of_squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._sum_of_squares = state["count"], state["sum_of_squares"]

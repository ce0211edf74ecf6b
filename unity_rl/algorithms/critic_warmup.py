"""The first steps of a trained policy under a new critic, in which the policy does not change."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unity_rl.algorithms.base import Algorithm
from unity_rl.algorithms.dqn import DQN
from unity_rl.algorithms.sac import SAC


class CriticWarmup:
    """Each update runs as usual, and the policy's weights are then put back.

    DQN's policy is its critic, so what that learns is kept aside, and plays once warm-up is over.
    """

    def __init__(self, algorithm: Algorithm, steps: int) -> None:
        self.is_due = True
        self._algorithm = algorithm
        self._steps = steps
        self._parameters = list(algorithm.policy.parameters())
        if isinstance(algorithm, SAC):  # or it would chase an entropy that cannot move
            self._parameters += algorithm.log_temperatures.parameters()
        self._playing = self._copies()
        self._learning = self._copies() if isinstance(algorithm, DQN) else None

    @classmethod
    def of(cls, algorithm: Algorithm) -> "CriticWarmup | None":
        steps = getattr(algorithm.settings, "critic_warmup_steps", 0)
        return cls(algorithm, steps) if algorithm.transitions < steps else None

    def update(self) -> None:
        algorithm, updates = self._algorithm, self._algorithm.updates
        self.is_due = algorithm.transitions < self._steps
        if self._learning:
            self._load(self._learning)
        algorithm.update()
        if self._learning:
            self._learning = self._copies()
        if self.is_due and (self._learning or algorithm.updates > updates):
            self._load(self._playing)

    def _copies(self) -> list[Tensor]:
        return [each.detach().clone() for each in self._parameters]

    @torch.no_grad()
    def _load(self, values: Sequence[Tensor]) -> None:
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter.copy_(value)

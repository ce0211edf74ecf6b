"""The first steps of a trained policy under a new critic, which must not undo that policy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unity_rl.algorithms.base import Algorithm
from unity_rl.algorithms.sac import SAC
from unity_rl.algorithms.softq import SoftQ

_EASING = 4  # times as long as the warm-up
_FIRST_SHARE = 0.003


class CriticWarmup:
    """Each update runs as usual, and what it did to the policy is then taken back.

    A critic that has seen only one policy's actions is wrong about others. An actor that climbs its
    values is therefore eased in: it keeps a share of each update, which rises geometrically to 1.
    Where the policy is the critic, what it learns is kept aside, and plays once warm-up is over.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._steps = getattr(algorithm.settings, "critic_warmup_steps", 0)
        self._is_eased = not (algorithm.on_policy or algorithm.settings.policy_is_critic)
        self._end = self._steps * (1 + _EASING * self._is_eased)
        self.is_due = algorithm.transitions < self._end
        self._parameters: list[Tensor] = list(algorithm.policy.parameters()) if self.is_due else []
        # SAC's temperatures wait too, or they would chase an entropy that cannot move. That of
        # discrete actions may fall: the new critic rates the choices of a policy that seldom fails
        # almost alike, and beside so small a lead, the starting temperature randomises its play.
        self._falling: Tensor | None = None
        if self.is_due and isinstance(algorithm, SAC):
            temperatures = dict(algorithm.log_temperatures.items())
            self._falling = temperatures.pop("Discrete", None)
            self._parameters += temperatures.values()
        if self.is_due and isinstance(algorithm, SoftQ):
            self._parameters.append(algorithm.policy.temperature)
        self._playing = self._copies()
        self._learning = self._copies() if algorithm.settings.policy_is_critic else None

    def update(self) -> None:
        algorithm, updates = self._algorithm, self._algorithm.updates
        self.is_due = algorithm.transitions < self._end
        if self._learning:
            self._move_to(self._learning)
        ceiling = None if self._falling is None else self._falling.item()
        algorithm.update()
        if self._falling is not None:
            self._falling.data.clamp_(max=ceiling)
        if self._learning:
            self._learning = self._copies()
        if self.is_due and (self._learning or algorithm.updates > updates):
            left = (self._end - algorithm.transitions) / (_EASING * self._steps)
            share = _FIRST_SHARE**left if algorithm.transitions > self._steps else 0.0
            self._move_to(self._playing, 1 - share)
            self._playing = self._copies()

    def _copies(self) -> list[Tensor]:
        return [each.detach().clone() for each in self._parameters]

    @torch.no_grad()
    def _move_to(self, values: Sequence[Tensor], share: float = 1.0) -> None:
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter.lerp_(value, share)

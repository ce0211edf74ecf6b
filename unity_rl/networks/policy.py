"""Observations to actions, for a whole batch. A policy owns its normaliser and knows no ids."""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.acceleration.repeating import Repeater
from unity_rl.networks.branches import Branches
from unity_rl.networks.encoders import Encoder
from unity_rl.networks.layers import Mlp
from unity_rl.settings.algorithms import LearningSettings
from unity_rl.steps import Actions, Spec

LOG_DEVIATION_RANGE = (-10.0, 2.0)
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

# How continuous actions are made from the actor's mean u:
#   squashed       tanh of a Gaussian whose deviation depends on the observation
#   clipped        a Gaussian with one learned deviation per action, clipped by the pool
#   deterministic  tanh u
Form = Literal["squashed", "clipped", "deterministic"]


class Outputs(NamedTuple):
    means: Tensor  # [batch, continuous actions]
    log_deviations: Tensor  # likewise, or broadcastable to it; empty if deterministic
    scores: Tensor  # [batch, sum of branches], logits or action values


class Policy(nn.Module):
    temperature: Tensor  # of the softmax that explores among discrete actions

    def __init__(
        self, spec: Spec, settings: LearningSettings, form: Form, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.form = form
        self.repeater = Repeater()
        self.register_buffer("temperature", torch.ones(()), persistent=False)
        self.encoder = Encoder(spec, settings)
        self.branches = Branches(spec.discrete_branches)
        count = spec.continuous_actions
        self._sizes = [count, count if form == "squashed" else 0, sum(spec.discrete_branches)]
        self.actor = Mlp(
            self.encoder.size,
            settings.hidden_sizes,
            sum(self._sizes),
            settings.activation,
            layer_norm,
        )
        self.log_deviations = nn.Parameter(torch.zeros(count)) if form == "clipped" else None

    def forward(self, features: Tensor) -> Outputs:
        return self.split(self.actor(features))

    def split(self, values: Tensor) -> Outputs:
        means, log_deviations, scores = values.split_with_sizes(self._sizes, dim=1)
        if self.log_deviations is not None:
            log_deviations = self.log_deviations
        return Outputs(means, log_deviations.clamp(*LOG_DEVIATION_RANGE), scores)

    def act(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, explore: bool
    ) -> Actions:
        """Raises ``FloatingPointError`` if the network has diverged."""
        inputs = [torch.from_numpy(array) for array in (*observations, forbidden)]
        if self.temperature.is_cuda:
            inputs = [tensor.to(self.temperature.device) for tensor in inputs]
        results = self.repeater(functools.partial(self._decide, explore), inputs, key=explore)
        values, *actions = (tensor.cpu().numpy().copy() for tensor in results)
        if not np.isfinite(values).all():
            raise FloatingPointError
        return Actions(*actions)

    @torch.no_grad()
    def _decide(self, explore: bool, inputs: list[Tensor]) -> list[Tensor]:
        """The network's output, both kinds of action and, for PPO, their log-probabilities."""
        *observations, mask = inputs
        values = self.actor(self.encoder(observations))
        continuous, log_deviations, scores = outputs = self.split(values)

        if explore and self.form != "deterministic":
            noise = torch.randn_like(continuous)
            continuous = torch.addcmul(continuous, log_deviations.exp(), noise)
        if self.form != "clipped":
            continuous = continuous.tanh()

        discrete = self.branches.starts.expand(len(values), -1)  # empty, without branches
        if self.branches.sizes:
            if explore:  # the largest of scores plus Gumbel noise is a draw from their softmax
                gumbel = -torch.empty_like(scores).exponential_().clamp(min=1e-20).log()
                scores = scores + self.temperature * gumbel
            discrete = self.branches.best(scores, mask)

        if self.form == "clipped":
            return [
                values,
                continuous,
                discrete,
                self.judge(outputs, mask, continuous, discrete)[0],
            ]
        return [values, continuous, discrete]

    def judge(
        self, outputs: Outputs, forbidden: Tensor, continuous: Tensor, discrete: Tensor
    ) -> tuple[Tensor, Tensor]:
        """log π(a|s) of unclipped actions, and the entropy of π(·|s). Both [batch]."""
        distances = (continuous - outputs.means) * (-outputs.log_deviations).exp()
        spread = (outputs.log_deviations + _HALF_LOG_TWO_PI).sum()
        log_probabilities = -0.5 * distances.square().sum(dim=1) - spread
        entropies = (spread + 0.5 * continuous.shape[1]).expand(len(continuous))
        if self.branches.sizes:
            logs = self.branches.log_probabilities(outputs.scores, forbidden)
            log_probabilities = log_probabilities + self.branches.pick(logs, discrete).sum(dim=1)
            entropies = entropies - (logs.exp() * logs).sum(dim=1)
        return log_probabilities, entropies


def sample_squashed(outputs: Outputs) -> tuple[Tensor, Tensor]:
    """Reparameterised actions [batch, actions] and their log-probabilities [batch]."""
    noise = torch.randn_like(outputs.means)
    unsquashed = torch.addcmul(outputs.means, outputs.log_deviations.exp(), noise)
    # log π = log N(u) − log(1 − tanh² u), with 1 − tanh² u = 4 e^{−2u} / (1 + e^{−2u})²
    log_probabilities = (
        2 * (unsquashed + functional.softplus(-2 * unsquashed))
        - outputs.log_deviations
        - (0.5 * noise.square() + (_HALF_LOG_TWO_PI + math.log(4)))
    )
    return unsquashed.tanh(), log_probabilities.sum(dim=1)

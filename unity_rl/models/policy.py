"""Observations to actions, for a whole batch. A policy owns its normaliser and knows no ids."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.buffers.sequences import Windows
from unity_rl.models import mlagents
from unity_rl.models.encoders import Encoder
from unity_rl.models.layers import MLP, Memory, Recurrence
from unity_rl.models.traced_encoder import TracedEncoder
from unity_rl.settings.algorithms import LearningSettings
from unity_rl.tape import FastStep
from unity_rl.types import Actions, Spec

# Finite, so that a forbidden action adds 0 to an entropy and not NaN.
_FORBIDDEN_SCORE = -1e30
LOG_DEVIATION_RANGE = (-10.0, 2.0)
# mlagents-learn bounds only SAC's. The other bound is far beyond any use, and keeps exp finite.
_MLAGENTS_RANGES = {"squashed": (-20.0, 2.0), "clipped": (-20.0, 20.0)}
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


class Branches(nn.Module):
    """Discrete actions. The scores of all branches lie side by side."""

    starts: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = list(sizes)
        starts = list(itertools.accumulate(sizes, initial=0))[:-1]
        self.register_buffer("starts", torch.tensor(starts, dtype=torch.int64), persistent=False)

    def log_probabilities(self, scores: Tensor, forbidden: Tensor) -> Tensor:
        """A log-softmax within each branch, over its allowed actions."""
        return torch.cat([part.log_softmax(1) for part in self._allowed(scores, forbidden)], dim=1)

    def best(self, scores: Tensor, forbidden: Tensor) -> Tensor:
        """[batch, branches]"""
        return torch.stack([part.argmax(1) for part in self._allowed(scores, forbidden)], dim=1)

    def pick(self, scores: Tensor, actions: Tensor) -> Tensor:
        """[..., batch, sum of branches] at [batch, branches] actions, to [..., batch, branches]"""
        return scores.gather(-1, (actions + self.starts).expand(*scores.shape[:-1], -1))

    def join_actions(self, continuous: Tensor, discrete: Tensor) -> Tensor:
        """As the scene got them, in one vector: [..., continuous actions + sum of branches]."""
        blank = torch.zeros(*discrete.shape[:-1], sum(self.sizes), device=discrete.device)
        one_hot = blank.scatter(-1, discrete + self.starts, 1.0)
        return torch.cat([continuous.clamp(-1, 1), one_hot], dim=-1)

    def largest_entropy(self, forbidden: Tensor) -> Tensor:
        """[batch], that of a uniform choice among the allowed actions."""
        counts = [(~part).sum(dim=1) for part in forbidden.split(self.sizes, dim=1)]
        return torch.stack(counts).clamp(min=1).log().sum(dim=0)

    def _allowed(self, scores: Tensor, forbidden: Tensor) -> Sequence[Tensor]:
        return scores.masked_fill(forbidden, _FORBIDDEN_SCORE).split(self.sizes, dim=1)


class Policy(nn.Module):
    """A body and its heads.

    The body makes features of observations: ``encode`` runs the ``encoder``, and then the
    ``memory`` if there is one. The heads make distributions of features: ``forward`` runs the
    ``actor``, and splits its last layer by kind of action. They know only the body's size.

    With the architecture ``mlagents``, the ``dense`` layers lie between the encoder and the memory,
    and the actor is only a last layer. ``Outputs`` are in the scene's units with either.

    Those names, and the order in which they are made, are part of every checkpoint.
    """

    temperature: Tensor  # of the softmax that explores among discrete actions
    encoder: Encoder
    dense: mlagents.DenseLayers | None
    memory: Recurrence | None

    def __init__(
        self, spec: Spec, settings: LearningSettings, form: Form, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.form = form
        self.fast_step = FastStep()
        self.register_buffer("temperature", torch.ones(()), persistent=False)
        self.memory_size = settings.memory_settings.size if settings.memory_settings else 0
        self.log_deviation_range = LOG_DEVIATION_RANGE
        self.action_scale = 1  # the weights stand for continuous actions so many times as large
        if settings.architecture == "mlagents":
            body = mlagents.Body(spec, settings)
            self.encoder, self.dense, self.memory = body.encoder, body.dense, body.memory
            self.feature_size, self.log_deviation_range = body.size, _MLAGENTS_RANGES[form]
            self.action_scale = mlagents.ACTION_SCALE if form == "clipped" else 1
        else:
            self.encoder = (TracedEncoder if settings.encoder else Encoder)(spec, settings)
            self.dense = None
            self.memory = Memory(self.encoder.size, self.memory_size) if self.memory_size else None
            self.feature_size = self.encoder.size + self.memory_size // 2
        self.branches = Branches(spec.discrete_branches)
        count = spec.continuous_actions
        self._sizes = [count, count if form == "squashed" else 0, sum(spec.discrete_branches)]
        self.actor = MLP(
            self.feature_size,
            settings.hidden_sizes if self.dense is None else (),
            sum(self._sizes),
            settings.activation,
            layer_norm or (settings.actor_layer_norm and not settings.policy_is_critic),
        )
        self.log_deviations = nn.Parameter(torch.zeros(count)) if form == "clipped" else None
        if self.dense is not None:
            weights = self.actor.head.weight.detach().split_with_sizes(self._sizes)
            for weight, gain in zip(weights, (0.2, 0.2, 0.1), strict=True):
                weight.normal_(std=gain / self.feature_size**0.5)
            nn.init.zeros_(self.actor.head.bias)

    def encode(
        self, observations: Sequence[Tensor], windows: Windows | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The features that the actor reads and, with memory, each row's state after its step."""
        features = self.encoder(observations)
        if self.dense is not None:
            features = self.dense(features)
        if self.memory is None:
            return features, None
        states = self.memory(features, observations[-1], windows)
        outputs = states[:, : self.memory.width]
        return torch.cat([features, outputs], dim=1) if self.dense is None else outputs, states

    def body_parameters(self) -> list[Tensor]:
        parts = self.encoder, self.dense, self.memory
        return [each for part in parts if part is not None for each in part.parameters()]

    @torch.no_grad()
    def load_mlagents(self, state: mlagents.State) -> None:
        """From the ``Policy`` entry of a checkpoint of mlagents-learn."""
        assert isinstance(self.encoder, mlagents.SensorEncoder) and self.dense is not None
        assert isinstance(self.memory, mlagents.LSTM | None)
        mlagents.load_body(self.encoder, self.dense, self.memory, state, "network_body.")
        gaussian = "action_model._continuous_distribution."
        sizes = {f"{gaussian}mu": self._sizes[0], f"{gaussian}log_sigma": self._sizes[1]}
        for index, size in enumerate(self.branches.sizes):
            sizes[f"action_model._discrete_distribution.branches.{index}"] = size
        for key, parameter in self.actor.head.named_parameters():
            for name, part in zip(sizes, parameter.split(list(sizes.values())), strict=True):
                if len(part):
                    part.copy_(mlagents.read(state, f"{name}.{key}", part.shape))
        if self.log_deviations is not None and (count := self._sizes[0]):
            self.log_deviations.copy_(mlagents.read(state, f"{gaussian}log_sigma", (1, count))[0])

    def forward(self, features: Tensor) -> Outputs:
        return self.split(self.actor(features))

    def split(self, values: Tensor) -> Outputs:
        means, log_deviations, scores = values.split_with_sizes(self._sizes, dim=1)
        if self.log_deviations is not None:
            log_deviations = self.log_deviations
        if self.action_scale != 1:
            means = means / self.action_scale
            log_deviations = log_deviations - math.log(self.action_scale)
        return Outputs(means, log_deviations.clamp(*self.log_deviation_range), scores)

    def act(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, explore: bool
    ) -> Actions:
        """Raises ``FloatingPointError`` if the network has diverged."""
        inputs = [torch.from_numpy(array) for array in (*observations, forbidden)]
        if not self.temperature.is_cpu:
            inputs = [tensor.to(self.temperature.device) for tensor in inputs]
        decide = functools.partial(self._decide, explore)
        results = self.encoder.run_step(self.fast_step, decide, inputs)
        arrays: list[Any] = [
            None if each is None else each.cpu().numpy().copy() for each in results
        ]
        if not np.isfinite(arrays[0]).all():
            raise FloatingPointError
        return Actions(*arrays[1:])

    def replica(self) -> "Policy":
        """A copy, which records its own operations."""
        return copy.deepcopy(self, {id(self.fast_step): FastStep(self.fast_step.tapes)})

    def flat_weights(self) -> Tensor:
        """Its parameters and buffers, end to end, on the CPU. Self-play stores these."""
        return torch.cat([tensor.flatten() for tensor in self._real_tensors()]).cpu()

    def load_flat_weights(self, weights: Tensor) -> None:
        """In place, so that its recorded operations stay good."""
        tensors = list(self._real_tensors())
        parts = weights.split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))

    def _real_tensors(self) -> Iterator[Tensor]:
        tensors = itertools.chain(self.parameters(), self.buffers())
        return (tensor.detach() for tensor in tensors if tensor.is_floating_point())

    @torch.no_grad()
    def _decide(self, explore: bool, inputs: list[Tensor]) -> list[Tensor | None]:
        """The network's output, and then the fields of ``Actions``."""
        *observations, mask = inputs
        features, memory = self.encode(observations)
        values = self.actor(features)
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

        logs = None
        if self.form == "clipped":
            logs, _ = self.judge(outputs, mask, continuous, discrete)
        return [values, continuous, discrete, logs, memory]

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

    def log_probabilities_by_action(
        self, outputs: Outputs, forbidden: Tensor, continuous: Tensor, discrete: Tensor
    ) -> Tensor:
        """The terms of log π(a|s), as [batch, continuous actions + branches]."""
        distances = (continuous - outputs.means) * (-outputs.log_deviations).exp()
        terms = -0.5 * distances.square() - (outputs.log_deviations + _HALF_LOG_TWO_PI)
        if not self.branches.sizes:
            return terms
        logs = self.branches.log_probabilities(outputs.scores, forbidden)
        return torch.cat([terms, self.branches.pick(logs, discrete)], dim=1)

    def mlagents_entropy(self, outputs: Outputs, forbidden: Tensor) -> Tensor:
        """The batch's mean entropy as mlagents-learn counts it: the mean over continuous actions,
        before any tanh, plus the sum over branches."""
        terms = []
        if outputs.means.shape[1]:
            terms.append(outputs.log_deviations.mean() + (_HALF_LOG_TWO_PI + 0.5))
        if self.branches.sizes:
            logs = self.branches.log_probabilities(outputs.scores, forbidden)
            terms.append(-(logs.exp() * logs).sum(dim=1).mean())
        return sum(terms[1:], terms[0])


def make_clipped_policy(spec: Spec, settings: LearningSettings, deviation: float = 1.0) -> Policy:
    policy = Policy(spec, settings, "clipped")
    if policy.dense is None:
        policy.actor.start_near_zero()
    assert policy.log_deviations is not None
    nn.init.constant_(policy.log_deviations, math.log(deviation * policy.action_scale))
    return policy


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

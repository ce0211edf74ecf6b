"""Curiosity, RND and GAIL as mlagents-learn works them out, which ``formula: mlagents`` selects.

Their rewards are not rescaled, so their size depends on the shapes of the networks and on the
spread of the first weights. Both are therefore that tool's, and its weights fit.
"""

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from unity_rl.buffers.rollout import RolloutBatch
from unity_rl.errors import InputError
from unity_rl.models.mlagents import (
    ACTION_SCALE,
    Body,
    DenseLayers,
    State,
    load_layer,
    make_linear,
    make_value_head,
    read,
)
from unity_rl.models.policy import Branches
from unity_rl.rewards.signals import Batch, LossAndMetrics, Signal
from unity_rl.rollout.demonstrations import Recording
from unity_rl.settings.algorithms import (
    SIGNAL_SENSOR_KEYS,
    GAILSettings,
    LearningSettings,
    OnPolicySettings,
    SignalSettings,
)
from unity_rl.types import Spec

_MODEL_WIDTH = 256  # of curiosity's forward and inverse models
_FORWARD_WEIGHT, _INVERSE_WEIGHT = 2.0, 8.0
_PENALTY_WEIGHT = 10.0  # of GAIL's gradient penalty
_CODE_SIZE, _INFORMATION_LIMIT, _DUAL_RATE = 128, 0.5, 5e-4  # VAIL's
_EPSILON = 1e-7

logger = logging.getLogger(__name__)


class MLAgentsSignal(Signal):
    is_novelty = False
    checkpoint_keys: ClassVar[tuple[str, ...]]  # of its networks, in mlagents-learn

    def __init__(self, spec: Spec, settings: SignalSettings, algorithm: LearningSettings) -> None:
        super().__init__()
        self.branches = Branches(spec.discrete_branches)
        self._action_sizes = [spec.continuous_actions, sum(spec.discrete_branches)]
        self._action_scale = ACTION_SCALE if isinstance(algorithm, OnPolicySettings) else 1
        own = {key: getattr(settings, key) for key in ("hidden_sizes", *SIGNAL_SENSOR_KEYS)}
        self._body_settings = algorithm.model_copy(update=own | {"memory": None})

    @abstractmethod
    def load_mlagents(self, *states: State) -> None:
        """From the entries that ``checkpoint_keys`` names."""

    def _actions(self, batch: Batch) -> Tensor:
        """Continuous ones as they were drawn there, and then each branch as a one-hot vector."""
        choices = self.branches.join_actions(
            batch.continuous_actions[:, :0], batch.discrete_actions
        )
        return torch.cat([batch.continuous_actions * self._action_scale, choices], dim=1)


class Curiosity(MLAgentsSignal):
    checkpoint_keys = ("Module:Curiosity",)
    has_learned: Tensor

    def __init__(self, spec: Spec, settings: SignalSettings, algorithm: LearningSettings) -> None:
        super().__init__(spec, settings, algorithm)
        self._largest = 1 / settings.strength if settings.strength else math.inf
        self.body = Body(spec, self._body_settings)  # its normaliser never counts a step
        size = self.body.size
        self.inverse_model = DenseLayers(2 * size, [_MODEL_WIDTH])
        counts = zip(("continuous", "discrete"), self._action_sizes, strict=True)
        self.guesses = nn.ModuleDict(
            {kind: make_value_head(_MODEL_WIDTH, count) for kind, count in counts if count}
        )
        self.forward_model = DenseLayers(size + sum(self._action_sizes), [_MODEL_WIDTH])
        self.prediction = make_value_head(_MODEL_WIDTH, size)
        self.register_buffer("has_learned", torch.zeros(()))

    def rewards(self, batch: Batch) -> Tensor:
        """Nothing until it has learned, and at most 1 once multiplied by ``strength``."""
        before, after = self.body(batch.observations)[0], self.body(batch.next_observations)[0]
        errors = self._forward_errors(before, after, batch)
        return errors.clamp(max=self._largest) * self.has_learned

    def loss(self, batch: Batch, expert: RolloutBatch | None = None) -> LossAndMetrics:
        self.has_learned.fill_(1)
        before, after = self.body(batch.observations)[0], self.body(batch.next_observations)[0]
        forward = self._forward_errors(before, after, batch).mean()
        hidden, terms = self.inverse_model(torch.cat([before, after], dim=1)), []
        if "continuous" in self.guesses:
            drawn = batch.continuous_actions * self._action_scale
            terms.append((self.guesses["continuous"](hidden) - drawn).square())
        if "discrete" in self.guesses:
            scores = self.guesses["discrete"](hidden)
            logs = self.branches.log_probabilities(scores, torch.zeros_like(scores).bool())
            terms.append(-self.branches.pick(logs, batch.discrete_actions))
        inverse = torch.cat(terms, dim=1).sum(dim=1).mean()
        return _FORWARD_WEIGHT * forward + _INVERSE_WEIGHT * inverse, {
            "Losses/Curiosity Forward Loss": forward,
            "Losses/Curiosity Inverse Loss": inverse,
        }

    def load_mlagents(self, *states: State) -> None:
        (state,), forward = states, "forward_model_next_state_prediction"
        self.body.load_mlagents(state, "_state_encoder.")
        self.inverse_model.load_mlagents(state, "inverse_model_action_encoding.0.")
        for kind, layer in self.guesses.items():
            load_layer(layer, state, f"{kind}_action_prediction")
        self.forward_model.load_mlagents(state, f"{forward}.0.")
        load_layer(self.prediction, state, f"{forward}.1")
        self.has_learned.fill_(1)

    def _forward_errors(self, before: Tensor, after: Tensor, batch: Batch) -> Tensor:
        """½ ‖f(φ(s), a) − φ(s')‖²"""
        hidden = self.forward_model(torch.cat([before, self._actions(batch)], dim=1))
        return 0.5 * (self.prediction(hidden) - after).square().sum(dim=1)


class RND(MLAgentsSignal):
    checkpoint_keys = ("Module:RND-pred", "Module:RND-target")

    def __init__(self, spec: Spec, settings: SignalSettings, algorithm: LearningSettings) -> None:
        super().__init__(spec, settings, algorithm)
        self.predictor = Body(spec, self._body_settings)
        self.target = Body(spec, self._body_settings, shares=self.predictor.encoder)
        self.target.requires_grad_(False)

    def rewards(self, batch: Batch) -> Tensor:
        """‖f(s) − f*(s)‖², of the state before the action."""
        errors = self.predictor(batch.observations)[0] - self.target(batch.observations)[0]
        return errors.square().sum(dim=1)

    def loss(self, batch: Batch, expert: RolloutBatch | None = None) -> LossAndMetrics:
        loss = self.rewards(batch).mean()
        return loss, {"Losses/RND Loss": loss}

    def update_normalizers(self, observations: Sequence[np.ndarray]) -> None:
        if self._body_settings.normalize_observations:
            self.predictor.encoder.update_normalizers(observations)

    def load_mlagents(self, *states: State) -> None:
        for body, state in zip((self.predictor, self.target), states, strict=True):
            body.load_mlagents(state, "_encoder.")


class GAIL(MLAgentsSignal):
    checkpoint_keys = ("Module:GAIL",)
    beta: Tensor

    def __init__(
        self, spec: Spec, settings: GAILSettings, algorithm: LearningSettings, expert: Recording
    ) -> None:
        super().__init__(spec, settings, algorithm)
        self._expert, self._uses_actions = expert, settings.use_actions
        self._sensors = len(spec.sensors)
        extra = (sum(self._action_sizes) + 1) * settings.use_actions  # and whether it is an ending
        self.body = Body(spec, self._body_settings, extra)
        self.code = make_linear(self.body.size, _CODE_SIZE, 0.1) if settings.use_vail else None
        self.deviations = nn.Parameter(torch.ones(_CODE_SIZE * settings.use_vail))
        self.estimator = make_value_head(len(self.deviations) or self.body.size)
        self.estimator.weight.detach().mul_(0.2)
        self.register_buffer("beta", torch.zeros(()))

    def sample_expert(self, count: int) -> RolloutBatch:
        """Its normaliser counts the recorded steps alone."""
        rows, device = torch.randint(len(self._expert), (count,)).numpy(), self.beta.device
        if self._body_settings.normalize_observations:
            encoder = self.body.encoder
            encoder.update_normalizers(self._expert.observations(rows, encoder.images))
        ended = self._expert.steps.terminated[rows] | self._expert.steps.truncated[rows]
        batch = RolloutBatch.of_recording(self._expert, rows, device)
        return batch._replace(ended=torch.from_numpy(ended).to(device))

    def rewards(self, batch: Batch) -> Tensor:
        """−log(1 − D), up to about 16."""
        chances, _ = self._estimate(self._inputs(batch), noisy=False)
        return -(1 - chances * (1 - _EPSILON)).log()

    def loss(self, batch: Batch, expert: RolloutBatch | None = None) -> LossAndMetrics:
        assert expert is not None
        inputs = self._inputs(batch), self._inputs(expert)
        (own, own_codes), (recorded, recorded_codes) = map(self._estimate, inputs)
        cross_entropy = -((recorded + _EPSILON).log() + (1 - own + _EPSILON).log()).mean()
        penalty = _PENALTY_WEIGHT * self._gradient_penalty(*inputs)
        metrics = {
            "Losses/GAIL Loss": cross_entropy,
            "Policy/GAIL Policy Estimate": own.mean(),
            "Policy/GAIL Expert Estimate": recorded.mean(),
            "Policy/GAIL Grad Mag Loss": penalty,
        }
        if self.code is None:
            return cross_entropy + penalty, metrics
        # The sum of both batches' KL(N(μ, σ) ‖ N(0, 1)). β weighs it before its own step.
        variances, squares = self.deviations.square(), own_codes.square() + recorded_codes.square()
        divergence = (0.5 * squares + variances - variances.log() - 1).sum(dim=1).mean()
        excess, weight = divergence - _INFORMATION_LIMIT, self.beta.clone()
        beta = (weight + _DUAL_RATE * excess.detach()).clamp(min=0)
        self.beta.copy_(beta)
        metrics |= {"Losses/GAIL KL Loss": divergence, "Policy/GAIL Beta": beta}
        return cross_entropy + penalty + weight * excess, metrics

    @torch.no_grad()
    def load_mlagents(self, *states: State) -> None:
        (state,) = states
        self.body.load_mlagents(state, "encoder.")
        load_layer(self.estimator, state, "_estimator.0")
        if self.code is not None:
            load_layer(self.code, state, "_z_mu_layer")
            self.deviations.copy_(read(state, "_z_sigma", [_CODE_SIZE]))
            self.beta.copy_(read(state, "_beta", []))

    def _gradient_penalty(self, own: list[Tensor], expert: list[Tensor]) -> Tensor:
        """E(‖∇D‖ − 1)² between the two. The slope is by the first sensor alone."""
        between = [torch.lerp(a, b, torch.rand_like(a)) for a, b in zip(own, expert, strict=True)]
        first = between[0].requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):  # the faster attention has no second derivative
            chances, _ = self._estimate(between)
        (slopes,) = torch.autograd.grad(chances.sum(), first, create_graph=True)
        return ((slopes.square().sum(dim=1) + _EPSILON).sqrt() - 1).square().mean()

    def _inputs(self, batch: Batch) -> list[Tensor]:
        """The sensors as floats, and last the action, if it counts."""
        inputs = [each if each.is_floating_point() else each / 255 for each in batch.observations]
        del inputs[self._sensors :]  # the policy's memory
        if self._uses_actions:
            ended = batch.ended if isinstance(batch, RolloutBatch) else batch.terminated
            assert ended is not None
            inputs.append(torch.cat([self._actions(batch), ended[:, None].float()], dim=1))
        return inputs

    def _estimate(self, inputs: list[Tensor], noisy: bool = True) -> tuple[Tensor, Tensor]:
        """D as [batch], and the codes that it read, before any noise."""
        codes = seen = self.body(inputs, extra=inputs[-1] if self._uses_actions else None)[0]
        if self.code is not None:
            codes = seen = self.code(codes)
            if noisy:
                seen = codes + self.deviations * torch.randn_like(codes)
        return self.estimator(seen).sigmoid().flatten(), codes


def make_signal(
    name: str,
    spec: Spec,
    settings: SignalSettings,
    algorithm: LearningSettings,
    expert: Recording | None,
) -> MLAgentsSignal:
    def make(own: SignalSettings) -> MLAgentsSignal:
        if isinstance(own, GAILSettings) and expert is not None:
            return GAIL(spec, own, algorithm, expert)
        return (RND if name == "rnd" else Curiosity)(spec, own, algorithm)

    try:
        return make(settings)
    except InputError:  # the policy's encoder may well read an image that this one cannot
        logger.warning(
            "An image is too small for the visual encoder of the reward signal '%s', so that "
            "signal reads images with fully_connected.",
            name,
        )
        return make(settings.model_copy(update={"visual_encoder": "fully_connected"}))

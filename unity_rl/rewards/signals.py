"""The reward signals: curiosity, RND and GAIL. Each has a reward and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.buffers.replay import ReplayBatch
from unity_rl.buffers.rollout import RolloutBatch
from unity_rl.models.encoders import Encoder
from unity_rl.models.layers import MLP
from unity_rl.models.policy import Branches
from unity_rl.rollout.demonstrations import Recording
from unity_rl.settings.algorithms import GAILSettings, SignalSettings
from unity_rl.types import Spec

_FORWARD_SHARE = 0.2  # curiosity's β
_PENALTY_WEIGHT = 1.0  # of GAIL's gradient penalty
_INFORMATION_LIMIT = 0.5  # VAIL's I_c, in nats
_DUAL_RATE = 5e-4  # of VAIL's β

# Single steps from either buffer. A signal reads their observations, actions and next observations.
Batch = RolloutBatch | ReplayBatch
LossAndMetrics = tuple[Tensor, dict[str, Tensor]]


class Signal(nn.Module, ABC):
    """``rewards`` and ``loss`` keep to the rules of ``FastStep``."""

    is_novelty: ClassVar[bool]  # its rewards are errors, whose scale means nothing

    @abstractmethod
    def rewards(self, batch: Batch) -> Tensor:
        """[batch]"""

    @abstractmethod
    def loss(self, batch: Batch, expert: RolloutBatch | None = None) -> LossAndMetrics:
        """``expert`` is what ``sample_expert`` gave. Metrics are by TensorBoard tag."""

    def sample_expert(self, count: int) -> RolloutBatch | None:
        """Recorded steps, if it learns from any."""
        return None

    def update_normalizers(self, observations: Sequence[np.ndarray]) -> None:
        """If it has normalisers of its own, which count the steps that are played."""


class Curiosity(Signal):
    """The Intrinsic Curiosity Module (Pathak et al., 2017, arXiv:1705.05363).

    The reward is the error in predicting the next state's features φ. Those are learned by guessing
    the action between two states, so they leave out what the agent cannot affect.
    """

    is_novelty = True

    def __init__(self, spec: Spec, encoder: Encoder, settings: SignalSettings) -> None:
        super().__init__()
        *hidden, size = settings.hidden_sizes
        self._action_sizes = [spec.continuous_actions, sum(spec.discrete_branches)]
        self.branches = Branches(spec.discrete_branches)
        self.encoder = encoder
        self.features = MLP(encoder.size, hidden, size, "silu")
        self.inverse_model = MLP(2 * size, [size], sum(self._action_sizes), "silu")
        self.forward_model = MLP(size + sum(self._action_sizes), [size], size, "silu")

    def rewards(self, batch: Batch) -> Tensor:
        before, after = self._embed(batch.observations), self._embed(batch.next_observations)
        return self.forward_errors(before, after, batch)

    def loss(self, batch: Batch, expert: RolloutBatch | None = None) -> LossAndMetrics:
        before, after = self._embed(batch.observations), self._embed(batch.next_observations)
        forward = self.forward_errors(before, after, batch).mean()
        inverse = self.inverse_loss(before, after, batch)
        return _FORWARD_SHARE * forward + (1 - _FORWARD_SHARE) * inverse, {
            "Losses/Curiosity Forward Loss": forward,
            "Losses/Curiosity Inverse Loss": inverse,
        }

    def forward_errors(self, before: Tensor, after: Tensor, batch: Batch) -> Tensor:
        """½ ‖f(φ(s), a) − φ(s')‖²"""
        actions = self.branches.join_actions(batch.continuous_actions, batch.discrete_actions)
        predicted = self.forward_model(torch.cat([before, actions], dim=1))
        return 0.5 * (predicted - after).square().sum(dim=1)

    def inverse_loss(self, before: Tensor, after: Tensor, batch: Batch) -> Tensor:
        guesses = self.inverse_model(torch.cat([before, after], dim=1))
        continuous, scores = guesses.split_with_sizes(self._action_sizes, dim=1)
        losses = (continuous - batch.continuous_actions.clamp(-1, 1)).square().sum(dim=1)
        if self.branches.sizes:
            none_forbidden = torch.zeros_like(scores, dtype=torch.bool)
            logs = self.branches.log_probabilities(scores, none_forbidden)
            losses = losses - self.branches.pick(logs, batch.discrete_actions).sum(dim=1)
        return losses.mean()

    def _embed(self, observations: list[Tensor]) -> Tensor:
        """Normalised, or the forward model could lower its loss by shrinking them."""
        features = self.features(self.encoder(observations))
        return functional.layer_norm(features, features.shape[1:])


class RND(Signal):
    """Random Network Distillation (Burda et al., 2018, arXiv:1810.12894).

    The reward is the error in imitating a fixed random network. It is large in unfamiliar states.
    """

    is_novelty = True

    def __init__(self, encoder: Encoder, settings: SignalSettings) -> None:
        super().__init__()
        sizes = encoder.size, settings.hidden_sizes, settings.hidden_sizes[-1]
        self.encoder = encoder.requires_grad_(False)
        self.target = MLP(*sizes, "relu").requires_grad_(False)
        self.predictor = MLP(*sizes, "relu")
        for layer in self.target.modules():
            if isinstance(layer, nn.Linear):  # torch's default is nearly the same for every state
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def rewards(self, batch: Batch) -> Tensor:
        """‖f(s') − f*(s')‖²"""
        features = self.encoder(batch.next_observations)
        return (self.predictor(features) - self.target(features)).square().sum(dim=1)

    def loss(self, batch: Batch, expert: RolloutBatch | None = None) -> LossAndMetrics:
        loss = self.rewards(batch).mean()
        return loss, {"Losses/RND Loss": loss}


class GAIL(Signal):
    """Generative Adversarial Imitation Learning (Ho and Ermon, 2016, arXiv:1606.03476).

    A discriminator D learns to tell a recording's steps from the policy's, and the reward is for
    passing as the recording. ``use_vail`` adds the bottleneck of Peng et al. (arXiv:1810.00821).
    """

    is_novelty = False
    beta: Tensor

    def __init__(
        self, spec: Spec, encoder: Encoder, settings: GAILSettings, expert: Recording
    ) -> None:
        super().__init__()
        self._settings = settings
        self._expert = expert
        self.branches = Branches(spec.discrete_branches)
        self.encoder = encoder
        actions = (spec.continuous_actions + sum(spec.discrete_branches)) * settings.use_actions
        size = settings.hidden_sizes[-1]
        outputs = 2 * size if settings.use_vail else 1  # a code's means and log-deviations
        self.discriminator = MLP(encoder.size + actions, settings.hidden_sizes, outputs, "silu")
        self.code_reader = nn.Linear(size, 1) if settings.use_vail else None
        self.register_buffer("beta", torch.zeros(()))

    def sample_expert(self, count: int) -> RolloutBatch:
        rows = torch.randint(len(self._expert), (count,)).numpy()
        return RolloutBatch.of_recording(self._expert, rows, self.beta.device)

    def rewards(self, batch: Batch) -> Tensor:
        """−log(1 − D)"""
        return functional.softplus(self._logits(self.discriminator(self._inputs(batch))))

    def loss(self, batch: Batch, expert: RolloutBatch | None = None) -> LossAndMetrics:
        """−E_expert[log D] − E_π[log(1 − D)]"""
        assert expert is not None
        inputs = self._inputs(batch), self._inputs(expert)
        outputs = self.discriminator(torch.cat(inputs))
        own, recorded = self._logits(outputs, noisy=True).chunk(2)
        cross_entropy = (functional.softplus(own) + functional.softplus(-recorded)).mean()
        penalty = self.gradient_penalty(*inputs)
        loss = cross_entropy + _PENALTY_WEIGHT * penalty
        metrics = {
            "Losses/GAIL Loss": cross_entropy,
            "Policy/GAIL Policy Estimate": own.sigmoid().mean(),
            "Policy/GAIL Expert Estimate": recorded.sigmoid().mean(),
            "Policy/GAIL Grad Mag Loss": penalty,
        }
        if self.code_reader is None:
            return loss, metrics
        # KL(N(μ, σ) ‖ N(0, 1)), which β holds to its limit by dual ascent.
        means, logs = outputs.chunk(2, dim=1)
        divergence = (0.5 * (means.square() + (2 * logs).exp() - 1) - logs).sum(dim=1).mean()
        beta = (self.beta + _DUAL_RATE * (divergence.detach() - _INFORMATION_LIMIT)).clamp(min=0)
        self.beta.copy_(beta)
        metrics |= {"Losses/GAIL KL Loss": divergence, "Policy/GAIL Beta": beta}
        return loss + beta * divergence, metrics

    def gradient_penalty(self, own: Tensor, expert: Tensor) -> Tensor:
        """E‖∇ logit‖² between the two. D then slopes toward the recording, and is not a cliff."""
        between = torch.lerp(own, expert, torch.rand_like(own[:, :1])).detach().requires_grad_()
        logits = self._logits(self.discriminator(between))
        (slopes,) = torch.autograd.grad(logits.sum(), between, create_graph=True)
        return slopes.square().sum(dim=1).mean()

    def _inputs(self, batch: Batch) -> Tensor:
        features = self.encoder(batch.observations)
        if not self._settings.use_actions:
            return features
        actions = self.branches.join_actions(batch.continuous_actions, batch.discrete_actions)
        return torch.cat([features, actions], dim=1)

    def _logits(self, outputs: Tensor, noisy: bool = False) -> Tensor:
        if self.code_reader is None:
            return outputs.flatten()
        codes, logs = outputs.chunk(2, dim=1)
        if noisy:
            codes = codes + logs.exp() * torch.randn_like(codes)
        return self.code_reader(codes).flatten()

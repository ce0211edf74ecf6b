"""Generative Adversarial Imitation Learning (Ho and Ermon, 2016, arXiv:1606.03476).

A discriminator D learns to tell a recording's steps from the policy's, and the policy is paid for
passing as the recording. ``use_vail`` adds the bottleneck of Peng et al. (arXiv:1810.00821).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.models.encoders import Encoder
from unity_rl.models.layers import MLP
from unity_rl.models.policy import Branches
from unity_rl.rewards.base import Moves, Signal
from unity_rl.rollout.demonstrations import Recording
from unity_rl.settings.algorithms import GAILSettings
from unity_rl.tape import map_tensors
from unity_rl.types import Spec

_PENALTY_WEIGHT = 1.0
_INFORMATION_LIMIT = 0.5  # VAIL's I_c, in nats
_DUAL_RATE = 5e-4


class GAIL(Signal):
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

    def with_examples(self, moves: Moves) -> Moves:
        rows = torch.randint(len(self._expert), (len(moves.discrete_actions),)).numpy()
        steps = self._expert.steps
        expert = Moves(
            list(map(torch.from_numpy, self._expert.observations(rows))),
            torch.from_numpy(steps.continuous_actions[rows]),
            torch.from_numpy(steps.discrete_actions[rows]),
            next_observations=[],
        )
        return moves._replace(expert=map_tensors(lambda each: each.to(self.beta.device), expert))

    def rewards(self, moves: Moves) -> Tensor:
        """−log(1 − D)"""
        return functional.softplus(self._logits(self.discriminator(self._inputs(moves))))

    def loss(self, moves: Moves) -> tuple[Tensor, dict[str, Tensor]]:
        """−E_expert[log D] − E_π[log(1 − D)]"""
        inputs = self._inputs(moves), self._inputs(moves.expert)
        outputs = self.discriminator(torch.cat(inputs))
        own, expert = self._logits(outputs, noisy=True).chunk(2)
        cross_entropy = (functional.softplus(own) + functional.softplus(-expert)).mean()
        penalty = self.gradient_penalty(*inputs)
        loss = cross_entropy + _PENALTY_WEIGHT * penalty
        metrics = {
            "Losses/GAIL Loss": cross_entropy,
            "Policy/GAIL Policy Estimate": own.sigmoid().mean(),
            "Policy/GAIL Expert Estimate": expert.sigmoid().mean(),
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

    def _inputs(self, moves: Moves) -> Tensor:
        features = self.encoder(moves.observations)
        if not self._settings.use_actions:
            return features
        return torch.cat([features, moves.actions(self.branches)], dim=1)

    def _logits(self, outputs: Tensor, noisy: bool = False) -> Tensor:
        if self.code_reader is None:
            return outputs.flatten()
        codes, logs = outputs.chunk(2, dim=1)
        if noisy:
            codes = codes + logs.exp() * torch.randn_like(codes)
        return self.code_reader(codes).flatten()

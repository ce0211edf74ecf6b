"""The Intrinsic Curiosity Module (Pathak et al., 2017, arXiv:1705.05363).

The reward is the error in predicting the next state's features φ. Those are learned by guessing
the action between two states, so they leave out what the agent cannot affect.
"""

import torch
from torch import Tensor
from torch.nn import functional

from unity_rl.networks.branches import Branches
from unity_rl.networks.encoders import Encoder
from unity_rl.networks.layers import Mlp
from unity_rl.settings.parts import SignalSettings
from unity_rl.signals.base import Moves, Signal
from unity_rl.steps import Spec

_FORWARD_SHARE = 0.2  # the paper's β


class Curiosity(Signal):
    is_novelty = True

    def __init__(self, spec: Spec, encoder: Encoder, settings: SignalSettings) -> None:
        super().__init__()
        *hidden, size = settings.hidden_sizes
        self._action_sizes = [spec.continuous_actions, sum(spec.discrete_branches)]
        self.branches = Branches(spec.discrete_branches)
        self.encoder = encoder
        self.features = Mlp(encoder.size, hidden, size, "silu")
        self.inverse_model = Mlp(2 * size, [size], sum(self._action_sizes), "silu")
        self.forward_model = Mlp(size + sum(self._action_sizes), [size], size, "silu")

    def rewards(self, moves: Moves) -> Tensor:
        before, after = self._embed(moves.observations), self._embed(moves.next_observations)
        return self.forward_errors(before, after, moves)

    def loss(self, moves: Moves) -> tuple[Tensor, dict[str, Tensor]]:
        before, after = self._embed(moves.observations), self._embed(moves.next_observations)
        forward = self.forward_errors(before, after, moves).mean()
        inverse = self.inverse_loss(before, after, moves)
        return _FORWARD_SHARE * forward + (1 - _FORWARD_SHARE) * inverse, {
            "Losses/Curiosity Forward Loss": forward,
            "Losses/Curiosity Inverse Loss": inverse,
        }

    def forward_errors(self, before: Tensor, after: Tensor, moves: Moves) -> Tensor:
        """½ ‖f(φ(s), a) − φ(s')‖²"""
        predicted = self.forward_model(torch.cat([before, moves.actions(self.branches)], dim=1))
        return 0.5 * (predicted - after).square().sum(dim=1)

    def inverse_loss(self, before: Tensor, after: Tensor, moves: Moves) -> Tensor:
        guesses = self.inverse_model(torch.cat([before, after], dim=1))
        continuous, scores = guesses.split_with_sizes(self._action_sizes, dim=1)
        losses = (continuous - moves.continuous_actions.clamp(-1, 1)).square().sum(dim=1)
        if self.branches.sizes:
            none_forbidden = torch.zeros_like(scores, dtype=torch.bool)
            logs = self.branches.log_probabilities(scores, none_forbidden)
            losses = losses - self.branches.pick(logs, moves.discrete_actions).sum(dim=1)
        return losses.mean()

    def _embed(self, observations: list[Tensor]) -> Tensor:
        """Normalised, or the forward model could lower its loss by shrinking them."""
        features = self.features(self.encoder(observations))
        return functional.layer_norm(features, features.shape[1:])

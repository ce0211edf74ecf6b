"""Rewards for novelty: curiosity (arXiv:1705.05363) and RND (arXiv:1810.12894)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.models.encoders import Encoder
from unity_rl.models.layers import MLP
from unity_rl.models.policy import Branches
from unity_rl.rewards.base import Moves, Signal
from unity_rl.settings.algorithms import SignalSettings
from unity_rl.types import Spec

# The Intrinsic Curiosity Module (Pathak et al., 2017, arXiv:1705.05363).
#
# The reward is the error in predicting the next state's features φ. Those are learned by guessing
# the action between two states, so they leave out what the agent cannot affect.

_FORWARD_SHARE = 0.2  # the paper's β


class Curiosity(Signal):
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


# Random Network Distillation (Burda et al., 2018, arXiv:1810.12894).
#
# The reward is the error in imitating a fixed random network, which is large in unfamiliar states.


class RND(Signal):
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

    def rewards(self, moves: Moves) -> Tensor:
        """‖f(s') − f*(s')‖²"""
        features = self.encoder(moves.next_observations)
        return (self.predictor(features) - self.target(features)).square().sum(dim=1)

    def loss(self, moves: Moves) -> tuple[Tensor, dict[str, Tensor]]:
        loss = self.rewards(moves).mean()
        return loss, {"Losses/RND Loss": loss}

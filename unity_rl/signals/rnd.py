"""Random Network Distillation (Burda et al., 2018, arXiv:1810.12894).

The reward is the error in imitating a fixed random network, which is large in unfamiliar states.
"""

from torch import Tensor, nn

from unity_rl.networks.encoders import Encoder
from unity_rl.networks.layers import Mlp
from unity_rl.settings.parts import SignalSettings
from unity_rl.signals.base import Moves, Signal


class Rnd(Signal):
    is_novelty = True

    def __init__(self, encoder: Encoder, settings: SignalSettings) -> None:
        super().__init__()
        sizes = encoder.size, settings.hidden_sizes, settings.hidden_sizes[-1]
        self.encoder = encoder.requires_grad_(False)
        self.target = Mlp(*sizes, "relu").requires_grad_(False)
        self.predictor = Mlp(*sizes, "relu")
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

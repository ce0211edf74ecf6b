"""Observations to actions, for a whole batch. A policy owns its normaliser and knows no ids."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.networks.layers import Mlp
from unity_rl.networks.normalizers import ObservationNormalizer
from unity_rl.steps import Actions, Spec

LOG_DEVIATION_RANGE = (-10.0, 2.0)


class Policy(nn.Module):
    """A Gaussian squashed by tanh, so that actions lie in [-1, 1]."""

    def __init__(
        self, spec: Spec, hidden_sizes: Sequence[int], activation: str, normalize: bool
    ) -> None:
        super().__init__()
        self.feature_size = sum(sensor.size for sensor in spec.sensors)
        self.normalizer = ObservationNormalizer(self.feature_size, normalize)
        self.actor = Mlp(self.feature_size, hidden_sizes, 2 * spec.continuous_actions, activation)

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Reparameterised actions [batch, actions] and their log-probabilities [batch]."""
        unsquashed, noise, log_deviation = self._draw(features)
        # log π = log N(u) − log(1 − tanh² u), with 1 − tanh² u = 4 e^{−2u} / (1 + e^{−2u})²
        constant = 0.5 * math.log(2 * math.pi) + math.log(4)
        log_probabilities = (
            2 * (unsquashed + functional.softplus(-2 * unsquashed))
            - log_deviation
            - (0.5 * noise.square() + constant)
        )
        return unsquashed.tanh(), log_probabilities.sum(dim=1)

    @torch.inference_mode()
    def act(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, explore: bool
    ) -> Actions:
        device = self.normalizer.mean.device
        features = self.normalizer([torch.from_numpy(array).to(device) for array in observations])
        unsquashed = self._draw(features)[0] if explore else self.actor(features).chunk(2, dim=1)[0]
        return Actions(unsquashed.tanh().cpu().numpy(), np.zeros((len(features), 0), np.int64))

    def _draw(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_deviation = self.actor(features).chunk(2, dim=1)
        log_deviation = log_deviation.clamp(*LOG_DEVIATION_RANGE)
        noise = torch.randn_like(mean)
        return torch.addcmul(mean, log_deviation.exp(), noise), noise, log_deviation

"""The critics of the off-policy algorithms, with a head for each reward stream."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.buffers.sequences import Windows
from unity_rl.models.layers import ACTIVATIONS
from unity_rl.settings.algorithms import OffPolicySettings


class Observed(NamedTuple):
    """A batch of states, both as the sensors gave them and as the policy's body reads them."""

    features: Tensor
    observations: Sequence[Tensor]
    windows: Windows | None = None

    def detach(self) -> "Observed":
        return self._replace(features=self.features.detach())


class SignalHeads(nn.ModuleDict):
    """A last layer for each reward signal. Each starts at 0, and is loaded by its name, so a run
    may turn signals on and off."""

    def __init__(self, names: Iterable[str], make_head: Callable[[], nn.Module]) -> None:
        super().__init__({name: make_head() for name in names})
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
        for key, own in self.state_dict(prefix=prefix).items():
            state[key] = saved.get(key, torch.zeros_like(own))
        super()._load_from_state_dict(state, prefix, *rest)


class Critics(nn.Module):
    """Several independent networks over the policy's features, run as one batched product per
    layer. The last of ``layers`` is the head of the scene's rewards."""

    def __init__(
        self,
        count: int,
        sizes: Sequence[int],
        signals: Iterable[str],
        settings: OffPolicySettings,
    ) -> None:
        """``sizes`` are those of the input, each hidden layer and a head's output."""
        super().__init__()
        self._count = count
        self._activation = ACTIVATIONS[settings.activation]
        self._layer_norm = settings.layer_norm
        pairs = itertools.pairwise(sizes)
        self.layers = nn.ModuleList(_StackedLinear(count, *pair) for pair in pairs)
        self.signal_heads = SignalHeads(signals, lambda: _StackedLinear(count, *sizes[-2:]))

    @property
    def heads(self) -> list[nn.Module]:
        return [self.layers[-1], *self.signal_heads.values()]

    def shared_parameters(self) -> list[Tensor]:
        """All but those of the signals' heads."""
        return [each for key, each in self.named_parameters() if "signal_heads" not in key]

    def estimate(self, states: Observed, actions: Tensor | None = None) -> Tensor:
        """[count, streams, batch, outputs]"""
        if actions is None:
            return self(states.features)
        return self(torch.cat([states.features, actions], dim=1))

    def forward(self, values: Tensor) -> Tensor:
        values = values.expand(self._count, -1, -1)
        *hidden_layers, scene_head = self.layers
        for layer in hidden_layers:
            values = layer(values)
            if self._layer_norm:
                values = functional.layer_norm(values, values.shape[-1:])
            values = self._activation(values)
        if not self.signal_heads:
            return scene_head(values).unsqueeze(1)
        return torch.stack([head(values) for head in self.heads], dim=1)


class _StackedLinear(nn.Module):
    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, values: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, values, self.weight)

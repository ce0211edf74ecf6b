"""Dense networks, single and stacked."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.settings.algorithms import OffPolicySettings

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": torch.relu_,
    "tanh": torch.tanh,
}


class Mlp(nn.Module):
    def __init__(
        self,
        inputs: int,
        hidden_sizes: Sequence[int],
        outputs: int,
        activation: str,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.layer_norm = layer_norm
        sizes = [inputs, *hidden_sizes]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
        self.head = nn.Linear(sizes[-1], outputs)

    def forward(self, values: Tensor) -> Tensor:
        return self.head(self.body(values))

    def body(self, values: Tensor) -> Tensor:
        return _hidden(values, self.layers, ACTIVATIONS[self.activation], self.layer_norm)

    @torch.no_grad()
    def start_near_zero(self) -> None:
        """An untrained actor then has no preference."""
        self.head.weight *= 0.01
        self.head.bias.zero_()


class StackedMlp(nn.Module):
    """Several independent networks over one input, run as one batched product per layer."""

    def __init__(
        self,
        members: int,
        inputs: int,
        hidden_sizes: Sequence[int],
        outputs: int,
        activation: str,
        layer_norm: bool,
        bf16: bool = False,
    ) -> None:
        super().__init__()
        self._bf16 = bf16
        self._members = members
        self._activation = ACTIVATIONS[activation]
        self._layer_norm = layer_norm
        sizes = itertools.pairwise([inputs, *hidden_sizes, outputs])
        self.layers = nn.ModuleList(_StackedLinear(members, *pair) for pair in sizes)

    def forward(self, values: Tensor) -> Tensor:
        """[batch, inputs] to [members, batch, outputs]"""
        values = values.expand(self._members, -1, -1)
        *hidden_layers, output_layer = self.layers
        if self._bf16 and hidden_layers:
            # The output stays float32: 8 bits would be coarser than most TD errors.
            with torch.autocast(values.device.type, torch.bfloat16, cache_enabled=False):
                hidden = _hidden(values, hidden_layers, self._activation, self._layer_norm)
            return output_layer(hidden.float())
        return output_layer(_hidden(values, hidden_layers, self._activation, self._layer_norm))


def make_critics(
    count: int, inputs: int, outputs: int, settings: OffPolicySettings, bf16: bool
) -> StackedMlp:
    layers = settings.hidden_sizes, outputs, settings.activation, settings.layer_norm
    return StackedMlp(count, inputs, *layers, bf16)


def _hidden(
    values: Tensor,
    layers: Iterable[nn.Module],
    activation: Callable[[Tensor], Tensor],
    layer_norm: bool,
) -> Tensor:
    for layer in layers:
        values = layer(values)
        if layer_norm:
            values = functional.layer_norm(values, values.shape[-1:])
        values = activation(values)
    return values


class _StackedLinear(nn.Module):
    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, values: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, values, self.weight)

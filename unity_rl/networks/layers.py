"""Dense networks, single and stacked."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


ACTIVATIONS = {"silu": functional.silu, "relu": torch.relu_}


class Mlp(nn.Module):
    def __init__(
        self, inputs: int, hidden_sizes: Sequence[int], outputs: int, activation: str
    ) -> None:
        super().__init__()
        self._activation = ACTIVATIONS[activation]
        sizes = list(itertools.pairwise([inputs, *hidden_sizes, outputs]))
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in sizes)

    def forward(self, values: Tensor) -> Tensor:
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            values = self._activation(layer(values))
        return output_layer(values)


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
    ) -> None:
        super().__init__()
        self._members = members
        self._activation = ACTIVATIONS[activation]
        self._layer_norm = layer_norm
        sizes = itertools.pairwise([inputs, *hidden_sizes, outputs])
        self.layers = nn.ModuleList(_StackedLinear(members, *pair) for pair in sizes)

    def forward(self, values: Tensor) -> Tensor:
        """[batch, inputs] to [members, batch, outputs]"""
        values = values.expand(self._members, -1, -1)
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            values = layer(values)
            if self._layer_norm:
                values = functional.layer_norm(values, values.shape[-1:])
            values = self._activation(values)
        return output_layer(values)


class _StackedLinear(nn.Module):
    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, values: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, values, self.weight)

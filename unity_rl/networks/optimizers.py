"""Gradient steps and target updates."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class Adam:
    """Torch's fused Adam kernel, without ``torch.optim.Optimizer`` around it.

    That class imports the whole compiler on first use, which delays every start, and its
    bookkeeping costs as much as the step itself on small networks.
    """

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float) -> None:
        self._parameters = list(parameters)
        self._learning_rate = learning_rate
        self._state = {
            "means": [torch.zeros_like(parameter) for parameter in self._parameters],
            "squares": [torch.zeros_like(parameter) for parameter in self._parameters],
            "steps": [parameter.new_zeros(()) for parameter in self._parameters],
        }

    def minimize(self, loss: Tensor) -> None:
        """One step. Gradients are computed for these parameters alone, and are not kept."""
        gradients = torch.autograd.grad(loss, self._parameters)
        with torch.no_grad():
            adam(
                self._parameters,
                [gradient.contiguous() for gradient in gradients],  # the kernel ignores strides
                self._state["means"],
                self._state["squares"],
                [],
                self._state["steps"],
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self._learning_rate,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensors in self._state.items():
            for tensor, saved in zip(tensors, state[name], strict=True):
                tensor.copy_(saved)


class TargetUpdater:
    """Polyak averaging: target ← target + τ (source − target)"""

    def __init__(self, target: nn.Module, source: nn.Module, tau: float) -> None:
        self._targets: list[Tensor] = list(target.parameters())
        self._sources: list[Tensor] = list(source.parameters())
        self._tau = tau

    @torch.no_grad()
    def step(self) -> None:
        torch._foreach_lerp_(self._targets, self._sources, self._tau)

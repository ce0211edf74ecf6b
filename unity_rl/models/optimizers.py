"""Losses, gradient steps, target updates and averages of weights."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.radam import radam
from torch.optim.rmsprop import rmsprop

from unity_rl.settings.algorithms import LearningSettings, OffPolicySettings

Network = TypeVar("Network", bound=nn.Module)

# Each handles a list of tensors in one call. They are private, so each has a public stand-in below.
_KERNELS = "_foreach_norm", "_foreach_mul", "_foreach_lerp_", "_fused_adam_"
_HAS_KERNELS = all(hasattr(torch, name) for name in _KERNELS)
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


def regression_loss(errors: Tensor, kind: str, weights: Tensor | None = None) -> Tensor:
    """The mean over the last axis, the batch, of the squared or Huber loss."""
    if kind == "huber":
        losses = functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    else:
        losses = errors.square()
    return (losses if weights is None else weights * losses).mean(dim=-1)


class Optimizer:
    """Torch's optimiser kernels, fused for Adam, without ``torch.optim.Optimizer`` around them.

    That class imports the whole compiler on first use, which delays every start, and its
    bookkeeping costs as much as the step itself on small networks.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        settings: LearningSettings,
        learning_rate: float,
        weight_decay: float = 0.0,
    ) -> None:
        self.parameters = [each for each in parameters if each.requires_grad and each.numel()]
        self.learning_rate = self._first_learning_rate = learning_rate
        self._settings = settings
        self._options: dict[str, Any] = {"weight_decay": weight_decay, "eps": _EPSILON}
        device = self.parameters[0].device
        self._is_adam = settings.optimizer == "adam"
        # A tensor, so that a recorded step follows the schedule. A GPU's kernel wants a float32.
        precision = torch.float64 if device.type == "cpu" else torch.float32
        self._rate = torch.tensor(learning_rate, dtype=precision, device=device)
        count = torch.zeros((), device=device)  # the fused kernel only reads it, so one serves all
        self._state = {
            "means": [torch.zeros_like(parameter) for parameter in self.parameters],
            "squares": [torch.zeros_like(parameter) for parameter in self.parameters],
            "steps": [count if self._is_adam else torch.zeros(()) for _ in self.parameters],
        }

    def follow_schedule(self, progress: float) -> None:
        schedule, end = self._settings.learning_rate_schedule, self._settings.final_learning_rate
        self.set_learning_rate(scheduled(self._first_learning_rate, end, schedule, progress))

    def set_learning_rate(self, rate: float) -> None:
        self.learning_rate = rate
        self._rate.fill_(rate)

    def reset(self) -> None:
        """In place, so that a recorded step stays good."""
        for tensors in self._state.values():
            for tensor in tensors:
                tensor.zero_()

    def minimize(self, loss: Tensor) -> None:
        minimize(loss, [self])

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> None:
        gradients = [gradient.contiguous() for gradient in gradients]  # fused Adam ignores strides
        if limit := self._settings.max_gradient_norm:
            gradients = _clip_norm(gradients, limit)
        if self._is_adam:
            self._adam_step(gradients)
        else:
            self._other_step(gradients)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensors in self._state.items():
            for tensor, saved in zip(tensors, state[name], strict=True):
                tensor.copy_(saved)

    def _adam_step(self, gradients: list[Tensor]) -> None:
        means, squares, steps = self._state.values()
        state, count = (self.parameters, gradients, means, squares), steps[0].add_(1)
        if _HAS_KERNELS:
            options: dict[str, Any] = {"amsgrad": False, "maximize": False, **self._options}
            torch._fused_adam_(
                *state, [], steps, lr=self._rate, beta1=_BETA1, beta2=_BETA2, **options
            )
            return
        step_size, correction = self._rate / (1 - _BETA1**count), (1 - _BETA2**count).sqrt()
        for parameter, gradient, mean, square in zip(*state, strict=True):
            decayed = gradient + self._options["weight_decay"] * parameter
            mean.lerp_(decayed, 1 - _BETA1)
            square.lerp_(decayed.square(), 1 - _BETA2)
            parameter.sub_(step_size * mean / (square.sqrt() / correction + _EPSILON))

    def _other_step(self, gradients: list[Tensor]) -> None:
        """These take the rate as a Python number, so they cannot be on a tape."""
        means, squares, steps = self._state.values()
        state = self.parameters, gradients
        options = {**self._options, "lr": self.learning_rate, "foreach": _HAS_KERNELS}
        if self._settings.optimizer == "radam":
            radam(*state, means, squares, steps, beta1=_BETA1, beta2=_BETA2, **options)
        else:
            rmsprop(
                *state, squares, [], [], steps, alpha=0.99, momentum=0, centered=False, **options
            )


def _clip_norm(gradients: list[Tensor], limit: float) -> list[Tensor]:
    norms = torch._foreach_norm(gradients) if _HAS_KERNELS else [each.norm() for each in gradients]
    factor = limit / torch.stack(norms).norm().clamp(min=limit)
    if _HAS_KERNELS:
        return list(torch._foreach_mul(gradients, factor))
    return [each * factor for each in gradients]


def minimize(loss: Tensor, optimizers: Sequence[Optimizer]) -> None:
    """One backward pass, for these optimisers' parameters alone, and one step of each."""
    parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
    gradients = torch.autograd.grad(loss, parameters)
    for optimizer in optimizers:
        count = len(optimizer.parameters)
        optimizer.step(gradients[:count])
        gradients = gradients[count:]


def scheduled(start: float, end: float | None, schedule: str, progress: float) -> float:
    """A linear schedule reaches ``end``, or a hundredth of its start, at a ``progress`` of 1."""
    end = start / 100 if end is None else end
    return start + (end - start) * min(progress, 1.0) if schedule == "linear" else start


class Target(Generic[Network]):
    """A slow copy: every so many steps, target ← target + τ (source − target). τ = 1 is hard."""

    def __init__(
        self, source: Network, settings: OffPolicySettings, duplicate: Network | None = None
    ) -> None:
        self.network = copy.deepcopy(source) if duplicate is None else duplicate
        self.network.requires_grad_(False)
        self._targets: list[Tensor] = list(self.network.parameters())
        self._sources: list[Tensor] = list(source.parameters())
        self._settings = settings
        self._steps = 0

    @torch.no_grad()
    def step(self) -> None:
        self._steps += 1
        if self._steps % self._settings.target_update_interval:
            return
        if _HAS_KERNELS and self._targets:
            torch._foreach_lerp_(self._targets, self._sources, self._settings.tau)
        else:
            for target, source in zip(self._targets, self._sources, strict=True):
                target.lerp_(source, self._settings.tau)

    @torch.no_grad()
    def catch_up(self) -> None:
        for target, source in zip(self._targets, self._sources, strict=True):
            target.copy_(source)

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self._steps = state["steps"]


class WeightAverage:
    """In which the weights after update k count for k^(1/share) − (k − 1)^(1/share).

    Their mean age is about that share of all updates, however long the run is (Karras et al.,
    arXiv:2312.02696). Normalisers are not averaged.
    """

    def __init__(self, network: nn.Module, share: float) -> None:
        self._network, self._share = network, share
        self._weights = {name: each.detach() for name, each in network.named_parameters()}
        self._means: dict[str, Tensor] = {}
        self._updates = 0

    def follow(self, updates: int) -> None:
        """The network has now had so many."""
        if not self._share or updates == self._updates:
            return
        rate, self._updates = 1 - (self._updates / updates) ** (1 / self._share), updates
        if not self._means:
            self._means = {name: each.clone() for name, each in self._weights.items()}
        elif _HAS_KERNELS:
            torch._foreach_lerp_(list(self._means.values()), list(self._weights.values()), rate)
        else:
            for name, mean in self._means.items():
                mean.lerp_(self._weights[name], rate)

    def restart(self) -> None:
        self._means, self._updates = {}, 0

    def averaged_state(self) -> dict[str, Any]:
        """The network's state dict."""
        return self._network.state_dict() | self._means

    def last_weights(self) -> dict[str, Tensor]:
        """Those that ``averaged_state`` leaves out."""
        return {name: self._weights[name] for name in self._means}

    def resume(self, last_weights: dict[str, Tensor], updates: int) -> None:
        """Call once the network has loaded an ``averaged_state``."""
        self.restart()
        self.follow(updates)
        for name, weights in last_weights.items():
            self._weights[name].copy_(weights)

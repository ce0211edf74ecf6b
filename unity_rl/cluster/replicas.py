"""An actor's copy of a controller, and keeping it up to date."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from unity_rl.acceleration.repeating import Repeater
from unity_rl.experience.collector import Controller
from unity_rl.networks.policy import Policy


class Weights(NamedTuple):
    values: np.ndarray  # the policy's parameters and buffers, end to end
    noise: dict[str, Any]  # its level follows the whole run's episodes and steps


def replicate(controller: Controller, seed: list[int], share: float) -> Controller:
    """With random numbers of its own, and a ``share`` of the warm-up that is left."""
    policy = cast(Policy, controller.policy)
    tapes = policy.repeater.tapes
    policy = copy.deepcopy(policy, {id(policy.repeater): Repeater(tapes)}).cpu()
    warmup, noise = copy.copy(controller.warmup), copy.copy(controller.noise)
    if warmup:
        warmup.remaining = math.ceil(warmup.remaining * share)
        warmup.random = np.random.default_rng([*seed, 0])
    if noise:
        noise.random = np.random.default_rng([*seed, 1])
    return dataclasses.replace(controller, policy=policy, warmup=warmup, noise=noise)


def weights_of(controller: Controller) -> Weights:
    values = torch.cat([tensor.flatten() for tensor in _tensors(controller)])
    noise = vars(controller.noise) if controller.noise else {}
    levels = {name: value for name, value in noise.items() if isinstance(value, int | float)}
    return Weights(values.cpu().numpy(), levels)


def load_weights(replica: Controller, weights: Weights) -> None:
    """In place, so that its recorded operations stay good."""
    tensors = list(_tensors(replica))
    parts = torch.tensor(weights.values).split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view(tensor.shape))
    if replica.noise:
        vars(replica.noise).update(weights.noise)


def _tensors(controller: Controller) -> Iterator[Tensor]:
    policy = cast(Policy, controller.policy)
    tensors = itertools.chain(policy.parameters(), policy.buffers())
    return (tensor.detach() for tensor in tensors if tensor.is_floating_point())

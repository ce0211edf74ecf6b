"""An actor's copy of a controller, and keeping it up to date."""

import copy
import dataclasses
import math
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from unity_rl.experience.collector import Controller
from unity_rl.networks.policy import Policy


class Weights(NamedTuple):
    values: np.ndarray  # the policy's parameters and buffers, end to end
    noise: dict[str, Any]  # its level follows the whole run's episodes and steps


def replicate(controller: Controller, seed: list[int], share: float) -> Controller:
    """With random numbers of its own, and a ``share`` of the warm-up that is left."""
    policy = cast(Policy, controller.policy).replica().cpu()
    warmup, noise = copy.copy(controller.warmup), copy.copy(controller.noise)
    if warmup:
        warmup.remaining = math.ceil(warmup.remaining * share)
        warmup.random = np.random.default_rng([*seed, 0])
    if noise:
        noise.random = np.random.default_rng([*seed, 1])
    return dataclasses.replace(controller, policy=policy, warmup=warmup, noise=noise)


def weights_of(controller: Controller) -> Weights:
    noise = vars(controller.noise) if controller.noise else {}
    levels = {name: value for name, value in noise.items() if isinstance(value, int | float)}
    return Weights(cast(Policy, controller.policy).flat_weights().numpy(), levels)


def load_weights(replica: Controller, weights: Weights) -> None:
    cast(Policy, replica.policy).load_flat_weights(torch.tensor(weights.values))
    if replica.noise:
        vars(replica.noise).update(weights.noise)

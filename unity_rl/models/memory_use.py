"""Estimating the memory that a policy's networks and updates need, before any is run."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from unity_rl.buffers.capacity import Need, observation_bytes
from unity_rl.models.layers import are_long
from unity_rl.models.policy import Policy
from unity_rl.models.traced_encoder import TracedEncoder
from unity_rl.settings.algorithms import BuiltInSettings, LearningSettings, OffPolicySettings
from unity_rl.types import Spec

# An update's peak, over what its forward passes keep for the backward one. Recording a tape holds
# on to every intermediate result.
_EAGER_PEAK, _TAPE_PEAK = 2, 5
_HEADS_WITH_REPLAY = 3  # twin critics and their targets, which share the policy's encoder
_COPIES_OF_WEIGHTS = 8  # with Adam's two averages, gradients, and what a checkpoint copies
_COPIES_OF_OBSERVATIONS = 4  # before and after the step, as drawn and as gathered for teammates


def with_filled_slots(spec: Spec, lists: Sequence[int], seen: Sequence[np.ndarray]) -> Spec:
    """With lists as long as these are on average, or of one slot if none has been seen."""
    sensors = list(spec.sensors)
    for index in lists:
        slots = math.ceil(seen[index].any(axis=2).sum(axis=1).mean()) if seen else 1
        shape = max(slots, 1), sensors[index].shape[1]
        sensors[index] = dataclasses.replace(sensors[index], shape=shape)
    return dataclasses.replace(spec, sensors=tuple(sensors))


def network_needs(
    policy: Policy, spec: Spec, settings: LearningSettings, passes: int, tape: bool
) -> list[Need]:
    """``passes`` is how many networks of about the policy's size an update runs for each row."""
    kept, weights = 0.0, 0
    if policy.temperature.is_cpu:  # or both are in the GPU's memory
        rows = [torch.from_numpy(np.ones((2, *each.shape), each.dtype)) for each in spec.sensors]
        is_taped = tape and not are_long([rows[index] for index in policy.encoder.lists])
        features = torch.zeros(2, policy.feature_size)
        heads = _HEADS_WITH_REPLAY if isinstance(settings, OffPolicySettings) else 1
        kept = _kept_bytes(policy, lambda: policy.encode(rows))
        kept += heads * _kept_bytes(policy, lambda: policy(features))
        kept *= (_TAPE_PEAK if is_taped else _EAGER_PEAK) / len(features)
        if is_taped and isinstance(policy.encoder, TracedEncoder):  # frozen layers are recorded too
            kept = max(kept, features.element_size() * policy.encoder.module.values_per_agent)
        weights = sum(each.nbytes for each in policy.parameters())
    row = _COPIES_OF_OBSERVATIONS * observation_bytes(spec)
    networks, size = 2 + len(settings.signals), settings.batch_size
    needs = [
        Need("the networks", _COPIES_OF_WEIGHTS * networks * weights, "hidden_sizes"),
        Need("the updates", int(size * (row + passes * kept)), "batch_size", size),
    ]
    cloning = settings.cloning if isinstance(settings, BuiltInSettings) else None
    if cloning and (size := cloning.batch_size or 0) > settings.batch_size:
        needs.append(Need("cloning", int(size * (row + kept)), "cloning.batch_size", size))
    return needs


def _kept_bytes(policy: Policy, forward: Callable[[], object]) -> int:
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda each: each):
        forward()
    weights = {each.untyped_storage().data_ptr() for each in policy.parameters()}
    return sum(size for place, size in sizes.items() if place not in weights)

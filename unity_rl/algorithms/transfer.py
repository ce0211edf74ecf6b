"""Copying what still fits of trained networks into those of a changed scene or another algorithm.

Weights go where ``models.naming`` gives the same names. New inputs get a weight of zero, so that
they change nothing until they are learned from.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import Algorithm
from unity_rl.algorithms.registry import algorithm_type
from unity_rl.algorithms.softq import SoftQ
from unity_rl.models.naming import Axis, Layout, Name, Names, count_frames, count_rays
from unity_rl.models.normalizers import ObservationNormalizer
from unity_rl.models.optimizers import Target
from unity_rl.models.policy import Policy
from unity_rl.settings.algorithms import LearningSettings
from unity_rl.types import Spec

State = Mapping[str, Any]

_TANH_GAIN = 1.3  # tanh(1.3 u) stays within 0.14 of clip(u, ±1)
_DEVIATIONS = 0.1, 0.5  # the range in which another algorithm's policy starts to explore
_DEVIATION_OF_DETERMINISTIC = 0.2
# The usual lead of a branch's best choice: as a logit, and as an action value in scaled rewards.
_LOGIT_LEAD, _VALUE_LEAD = 8.0, 0.1
_SAMPLES = 64


@dataclass(frozen=True)
class Source:
    spec: Spec
    settings: LearningSettings
    state: State  # its algorithm's
    matches: Mapping[int, int]  # see match_sensors
    frames: tuple[int, int] | None = None  # Gymnasium's frame_stack, then and now


@dataclass
class Kept:
    """How many of the trained layers."""

    policy: int = 0
    policy_total: int = 0
    critic: int = 0
    critic_total: int = 0
    statistics: bool = False  # of any observation


@torch.no_grad()
def transfer(source: Source, algorithm: Algorithm) -> Kept:
    kind, state = algorithm_type(source.settings.name), source.state
    with torch.random.fork_rng(devices=[]):
        trained = kind.make_policy(source.spec, source.settings)
    trained.load_state_dict(state["policy"])
    copier, kept = _Copier(source, trained, algorithm), Kept()
    kept.policy = copier.copy_network("policy", algorithm.policy, state["policy"])
    kept.policy_total, kept.statistics = _count_layers(state["policy"]), copier.has_statistics
    for key, network in algorithm.networks.items() if type(algorithm) is kind else ():
        if key != "policy" and key in state and isinstance(network, nn.Module):
            kept.critic += copier.copy_network(key, network, state[key])
            kept.critic_total += _count_layers(state[key])
    if type(algorithm) is not kind and algorithm.policy.actor.head in copier.copied:
        _convert_head(source, trained, algorithm)
    if algorithm.policy.actor.head in copier.copied and not copier.shares_actions:
        kept.policy -= 1
    for network in algorithm.networks.values():
        if isinstance(network, Target):
            network.catch_up()
    # Critics' values are in the units of the rewards that they learned from.
    others = ["reward_scaler", "reward_history"] if type(algorithm) is kind else []
    if "signals" in state and source.spec.fits(algorithm.context.spec):
        others.append("signals")
    algorithm.load_weights(algorithm.state_dict() | {key: state[key] for key in others})
    return kept


class _Copier:
    def __init__(self, source: Source, trained: Policy, algorithm: Algorithm) -> None:
        old, new, matches = source.spec, algorithm.context.spec, source.matches
        now = {index: new.sensors[place] for place, index in matches.items()}
        old_keys = [i if i in now else f"old {i}" for i in range(len(old.sensors))]
        new_keys = [matches.get(i, f"new {i}") for i in range(len(new.sensors))]
        old_frames = [count_frames(each, now.get(i)) for i, each in enumerate(old.sensors)]
        new_frames = list(map(count_frames, new.sensors))
        if source.frames:
            old_frames = [source.frames[0]] * len(old_keys)
            new_frames = [source.frames[1]] * len(new_keys)
        rays: dict[Hashable, int] = {i: count_rays(old.sensors[i], now[i]) for i in now}
        self._old = Names(trained, old, old_keys, old_frames, rays)
        self._new = Names(algorithm.policy, new, new_keys, new_frames, rays)
        self._layout = Layout(self._old, self._new)
        self.copied: set[nn.Module] = set()
        self.has_statistics = False
        self.shares_actions = not set(self._old.outputs).isdisjoint(self._new.outputs)

    def copy_network(self, key: str, network: nn.Module, state: State) -> int:
        """Returns how many layers were kept."""
        before = len(self.copied)
        self._layout.add(key, network)
        self._copy(network, state, "")
        return len(self.copied) - before

    def _copy(self, module: nn.Module, state: State, prefix: str) -> None:
        if isinstance(module, ObservationNormalizer):
            self._copy_statistics(module, state, prefix)
        elif isinstance(getattr(module, "weight", None), Tensor):
            self._copy_layer(module, state, prefix)
        else:
            own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
            saved = module.state_dict().keys()  # only SoftQ's policy saves its temperature
            for key, tensor in own:
                if key in saved and (old := state.get(prefix + key)) is not None:
                    self._copy_tensor(tensor, old, {0: self._layout.outputs.get(module)})
        for name, child in module.named_children():
            self._copy(child, state, f"{prefix}{self._layout.old_places.get(child, name)}.")

    def _copy_layer(self, layer: nn.Module, state: State, prefix: str) -> None:
        inputs, outputs = self._layout.inputs.get(layer), self._layout.outputs.get(layer)
        weight, bias = layer.get_parameter("weight"), layer.bias
        rows = 0 if isinstance(layer, nn.Linear | nn.Conv2d) else 2  # or it is a stack of layers
        old, values = state.get(f"{prefix}weight"), torch.zeros_like(weight)
        if old is None and layer in self._layout.silent:
            weight.zero_()
        if old is None or not self._copy_tensor(values, old, {rows: outputs, 1: inputs}):
            return
        self.copied.add(layer)
        weight.copy_(values)
        if isinstance(bias, Tensor):
            self._copy_tensor(bias, state[f"{prefix}bias"], {rows: outputs})
        if isinstance(bias, Tensor) and outputs:
            for tensor in weight, bias:
                _average_new_choices(
                    tensor.movedim(rows, 0), outputs(self._old), outputs(self._new)
                )

    def _copy_tensor(self, new: Tensor, old: Tensor, axes: Mapping[int, Axis | None]) -> bool:
        """Only the entries that both have. Returns whether there is a fit."""
        if old.dim() != new.dim():
            return False
        places = []
        for dim, size in enumerate(new.shape):
            axis, own = axes.get(dim), torch.arange(size)
            if old.shape[dim] != (len(axis(self._old)) if axis else size):
                return False
            if axis:
                own, theirs = self._common(axis)
                old = old.index_select(dim, theirs)
            places.append(own.view(-1, *[1] * (new.dim() - dim - 1)))
        new[tuple(places)] = old.to(new.device)
        return True

    def _common(self, axis: Axis) -> tuple[Tensor, Tensor]:
        """The places of the names that both have: in the new networks, and in the old."""
        old = {name: place for place, name in enumerate(axis(self._old))}
        pairs = [(place, old[name]) for place, name in enumerate(axis(self._new)) if name in old]
        own, theirs = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T
        return own, theirs

    def _copy_statistics(self, normalizer: nn.Module, state: State, prefix: str) -> None:
        """A count of 0 marks an input as new, and its scale of 0 lasts until it has been seen."""
        if f"{prefix}mean" not in state:
            return
        own, theirs = self._common(self._layout.inputs[normalizer])
        size = len(normalizer.get_buffer("mean"))

        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: moved(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(moved, value))
            if not (isinstance(value, Tensor) and value.dim()):
                return value
            result = value.new_zeros(*value.shape[:-1], size)
            result[..., own] = value[..., theirs]
            return result

        if len(own):
            normalizer.load_state_dict(
                {k: moved(state[prefix + k]) for k in normalizer.state_dict()}
            )
            self.has_statistics |= bool(normalizer.enabled)


def _average_new_choices(rows: Tensor, old: Sequence[Name], new: Sequence[Name]) -> None:
    """A choice that joins a branch is then tried now and again, and is never the best at first."""
    known = set(old)
    for place, name in enumerate(new):
        if name[0] == "choice" and name not in known:
            others = [i for i, each in enumerate(new) if each[:2] == name[:2] and each in known]
            if others:
                rows[place] = rows[others].mean(dim=0)


def _convert_head(source: Source, trained: Policy, algorithm: Algorithm) -> None:
    """Make the last layer's outputs mean to the new algorithm what they meant to the old."""
    policy, spec = algorithm.policy, algorithm.context.spec
    head, count = policy.actor.head, spec.continuous_actions
    usual = trained(trained.encode(_likely_observations(trained, source.spec))[0])

    gains = {"clipped": 1.0, "squashed": _TANH_GAIN, "deterministic": _TANH_GAIN}
    gain = gains[policy.form] / gains[trained.form]
    for tensor in head.weight, head.bias:
        tensor[:count] *= gain * policy.action_scale / trained.action_scale
    if count and policy.form not in (trained.form, "deterministic"):
        logs = torch.full((count,), math.log(_DEVIATION_OF_DETERMINISTIC))
        if trained.form != "deterministic":
            learned = usual.log_deviations.expand_as(usual.means).mean(dim=0)[:count]
            logs[: len(learned)] = learned + math.log(gain)
        logs = logs.clamp(*map(math.log, _DEVIATIONS)) + math.log(policy.action_scale)
        constant = policy.log_deviations
        (head.bias[count : 2 * count] if constant is None else constant).copy_(logs)

    are_values, sizes = algorithm.settings.policy_is_critic, list(spec.discrete_branches)
    if isinstance(algorithm, SoftQ) and trained.form != "deterministic":  # so π stays as it is
        for tensor in head.weight, head.bias:
            tensor.mul_(policy.temperature)
    elif source.settings.name == "softq" and not are_values:
        for tensor in head.weight, head.bias:
            for rows in tensor[len(tensor) - sum(sizes) :].split(sizes):
                rows.sub_(rows.mean(dim=0)).div_(trained.temperature.item())
    elif sizes and are_values != source.settings.policy_is_critic:
        branches = usual.scores.split(trained.branches.sizes, dim=1) if usual.scores.numel() else ()
        leads = [-each.topk(2).values.diff().median() for each in branches if each.shape[1] > 1]
        lead = max(float(np.mean(leads or [1.0])), 1e-6)
        for tensor in head.weight, head.bias:
            for rows in tensor[-sum(sizes) :].split(sizes):
                rows.sub_(rows.mean(dim=0)).mul_(
                    (_VALUE_LEAD if are_values else _LOGIT_LEAD) / lead
                )


def _likely_observations(policy: Policy, spec: Spec) -> list[Tensor]:
    """Vectors are drawn as the normaliser knows them, and the rest is noise."""
    random, encoder = torch.Generator().manual_seed(0), policy.encoder
    observations = [torch.rand(_SAMPLES, *each.shape, generator=random) for each in spec.sensors]
    mean, scale = encoder.normalizer.mean, encoder.normalizer.scale
    noise = torch.randn(_SAMPLES, len(mean), generator=random)
    vectors = mean + torch.where(scale > 0, noise / scale, 0)
    sizes = [spec.sensors[index].size for index in encoder.vectors]
    for index, values in zip(encoder.vectors, vectors.split(sizes or [0], dim=1), strict=False):
        observations[index] = values.reshape(observations[index].shape)
    return [*observations, torch.zeros(_SAMPLES, policy.memory_size)]


def _count_layers(state: State) -> int:
    return sum(key.endswith("weight") for key in state)

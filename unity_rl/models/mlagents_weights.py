"""What the tensors in a checkpoint of mlagents-learn say of its settings and of its scene.

It stores neither. Its ``modules`` are a state dict for each network and optimiser.
"""

import dataclasses
import itertools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from unity_rl.errors import InputError
from unity_rl.models.encoders import convolutions
from unity_rl.models.mlagents import ATTENTION_SIZE
from unity_rl.types import Sensor, Spec

Modules = Mapping[str, Mapping[str, Any]]
Shape = tuple[int, ...]  # with _UNKNOWN for a size that no tensor shows

_UNKNOWN = -1
_MOST_TRIES = 2**16  # ways to pick some of a behaviour's sensors
_SENSOR = r"network_body\.observation_encoder\.processors\.(\d+)\."
_DENSE = r"network_body\._body_endoder\.(?:seq_)?layers\.(\d+)\."
_IMAGE_LAYERS = {  # one that only this visual encoder has, among those from here on
    "resnet": r"sequential\.0",
    "nature": r"conv_layers\.4",
    "small": r"conv_layers\.0",  # or match3
    "fully_connected": r"dense\.0",
}


def implied_settings(modules: Modules, spec: Spec | None = None) -> dict[str, Any]:
    """Keys of the ``algorithm`` section. ``memory`` is None, or holds only the size.

    Those that the trained ``spec`` has no use for are left out. Only it shows whether there were
    goals that no hypernetwork read.
    """
    weights = _Weights(modules)
    is_sac, is_poca = "Optimizer:q_network" in modules, "Optimizer:adam" in modules
    cells = weights.find(r"network_body\.lstm\.lstm\.weight_hh_l(0)")
    settings: dict[str, Any] = {
        "name": "sac" if is_sac else "poca" if is_poca else "ppo",
        "architecture": "mlagents",
        "hidden_sizes": weights.hidden_sizes,
        "memory": {"size": 2 * cells[0][1]} if cells else None,
    }
    if settings["name"] == "ppo":
        settings["shared_body"] = any(key.startswith("value_heads.") for key in modules["Policy"])
    if weights.vector_size:
        settings["normalize_observations"] = bool(weights.normalized)
    if weights.images:
        settings["visual_encoder"] = weights.visual_encoder
    if weights.lists:
        settings["entity_encoder"] = "attention"
    if weights.goal_size or (spec and any(each.role == "goal" for each in spec.sensors)):
        settings["goal_conditioning"] = "hyper" if weights.goal_size else "none"
    return settings


def trained_spec(
    modules: Modules, scene: Spec | None = None, shapes: Sequence[Sequence[int]] | None = None
) -> Spec:
    """The spec that the weights were trained on.

    The ``scene`` may have gained observations or actions since. ``shapes`` are those of the inputs
    ``obs_0``, ``obs_1`` and so on of the model that was written with the checkpoint. A sensor has
    the scene's name for it where that is certain, and otherwise its name in that model.
    """
    weights = _Weights(modules)
    present = scene.sensors if scene else ()
    outline: list[Shape] | None = [tuple(shape) for shape in shapes or ()]
    if not (outline and weights.fit(outline)):  # the model may be left from another run
        outline = [each.shape for each in present]
    if not (outline and weights.fit(outline)):
        outline = weights.outline(sum(len(each.shape) == 1 for each in present) == 1)
    is_unchanged = outline == [each.shape for each in present]
    sensors = present if is_unchanged else _named(outline or [], present)
    if not sensors or not weights.fit([each.shape for each in sensors]):
        problem = "were trained on others than this scene has" if scene else "do not show them"
        raise InputError(
            "A checkpoint of mlagents-learn does not record its sensors, and these weights "
            f"{problem}. Put the .onnx file that mlagents-learn wrote with the checkpoint beside "
            "it, under the same name. Or first resume the run for a moment in the build that "
            "trained it."
        )
    continuous = weights.find(r"action_model\._continuous_distribution\.mu\.bias()")
    branches = weights.find(r"action_model\._discrete_distribution\.branches\.(\d+)\.bias")
    return Spec(
        _with_goals(sensors, weights),
        sum(shape[0] for shape in continuous.values()),
        tuple(shape[0] for shape in branches.values()),
        scene.package_version if scene else "",
    )


class _Weights:
    """The sizes that the policy's tensors have. Each dict is by the index of a sensor."""

    def __init__(self, modules: Modules) -> None:
        self._shapes = {key: tuple(each.shape) for key, each in modules["Policy"].items()}
        self.hidden_sizes = [shape[0] for shape in self.find(_DENSE + "bias").values()]
        is_older = self.find(r"network_body\.processors\.(\d+)\..*") and not self.find(
            _SENSOR + ".*"
        )
        if is_older or not self.hidden_sizes:
            raise InputError(
                "These weights have layers that unity-rl does not know. It loads those of "
                "mlagents-learn's own ppo, poca and sac, as releases 0.28 to 1.1 lay them out. "
                "Train afresh with another --run-id."
            )
        width = self.hidden_sizes[0]
        self.normalized = self.find(_SENSOR + r"normalizer\.running_mean")
        self.images = self.find(_SENSOR + r"dense\.(?:0\.)?weight")
        self._kernels = self.find(_SENSOR + r"(?:conv_layers|sequential)\.0\.weight")
        kinds = (kind for kind, key in _IMAGE_LAYERS.items() if self.find(_SENSOR + key + ".bias"))
        self.visual_encoder = next(kinds, "small")
        if self.visual_encoder == "small" and any(k[2] == 3 for k in self._kernels.values()):
            self.visual_encoder = "match3"

        goals = self.find(_DENSE + r"hypernet\.0\.weight")
        self.goal_size = sum(shape[1] for shape in goals.values())
        if first := self.find(_DENSE + "weight").get(0):
            inputs = first[1]
        else:  # the hypernetwork is the only layer
            inputs = sum(each[0] for each in self.find(_DENSE + r"hypernet\.5\.bias").values())
            inputs //= width
        lists = self.find(_SENSOR + r"self_ent_encoder\.seq_layers\.0\.weight")
        inputs -= ATTENTION_SIZE * bool(lists)
        self.lists = {i: shape[1] - ATTENTION_SIZE * bool(inputs) for i, shape in lists.items()}
        self.vector_size = inputs - width * len(self.images)

    def find(self, pattern: str) -> dict[int, Shape]:
        """The shapes of the tensors with such keys, in the order of the number in each key."""
        found = ((re.fullmatch(pattern, key), shape) for key, shape in self._shapes.items())
        return dict(sorted((int(match[1] or 0), shape) for match, shape in found if match))

    def fit(self, shapes: Sequence[Shape]) -> bool:
        vectors, lists, images = (
            {index: shape for index, shape in enumerate(shapes) if len(shape) == rank}
            for rank in (1, 2, 3)
        )
        return (
            all(1 <= len(shape) <= 3 and _UNKNOWN not in shape for shape in shapes)
            and sum(size for (size,) in vectors.values()) == self.vector_size
            and self.normalized in ({}, vectors)
            and {index: shape[1] for index, shape in lists.items()} == self.lists
            and images.keys() == self.images.keys()
            and all(self._reads_image(index, shape) for index, shape in images.items())
        )

    def outline(self, has_one_vector: bool) -> list[Shape] | None:
        """Without normalisers, only the sum of the vectors' sizes is known."""
        known = {index: (_UNKNOWN, width) for index, width in self.lists.items()} | self.normalized
        known |= dict.fromkeys(self.images, (_UNKNOWN,) * 3)
        if self.vector_size and not self.normalized:
            if not has_one_vector:
                return None
            known[min(set(range(len(known) + 1)) - known.keys())] = (self.vector_size,)
        return [known.get(index, (0,)) for index in range(max(known, default=-1) + 1)]

    def _reads_image(self, index: int, shape: Shape) -> bool:
        with torch.device("meta"):  # which draws no random number
            _, flat = convolutions(Sensor("", shape), self.visual_encoder, nn.ReLU)
        kernel = self._kernels.get(index)
        return flat == self.images[index][1] and (kernel is None or kernel[1] == shape[0])


def _named(outline: Sequence[Shape], present: Sequence[Sensor]) -> list[Sensor]:
    """Unity sorts sensors by name, so the old ones are still in their order among new ones. Of the
    ways to pick them, those count in which the fewest have grown."""

    def changes(old: Shape, new: Shape) -> float:
        if len(old) != len(new) or any(map(operator.gt, old, new)):
            return math.inf
        return any(a not in (b, _UNKNOWN) for a, b in zip(old, new, strict=True))

    ways = itertools.islice(itertools.combinations(present, len(outline)), _MOST_TRIES)
    costs = {way: sum(map(changes, outline, (each.shape for each in way))) for way in ways}
    least = min(costs.values(), default=math.inf)
    best = [way for way, cost in costs.items() if cost == least < math.inf]
    sensors = []
    for index, shape in enumerate(outline):
        candidates = {way[index] for way in best}
        if len(candidates) == 1:
            sensor = candidates.pop()
            pairs = zip(shape, sensor.shape, strict=True)
            shape = tuple(new if old == _UNKNOWN else old for old, new in pairs)
        else:
            sensor = Sensor(f"obs_{index}" if present else "", shape)
        role = "entities" if len(shape) == 2 else sensor.role
        sensors.append(dataclasses.replace(sensor, shape=shape, role=role))
    return sensors


def _with_goals(sensors: Sequence[Sensor], weights: _Weights) -> tuple[Sensor, ...]:
    """The hypernetwork shows only how many features its goals have in all."""
    sizes = {
        index: weights.hidden_sizes[0] if each.is_image else each.size
        for index, each in enumerate(sensors)
        if each.role != "entities" and each.size
    }
    marked = sum(size for index, size in sizes.items() if sensors[index].role == "goal")
    if weights.goal_size in (0, marked):
        return tuple(sensors)
    ways = (way for count in range(len(sizes)) for way in itertools.combinations(sizes, count + 1))
    tried = itertools.islice(ways, _MOST_TRIES)
    fitting = [way for way in tried if sum(map(sizes.__getitem__, way)) == weights.goal_size]
    if len(fitting) != 1:
        raise InputError(
            "A checkpoint of mlagents-learn does not record which of its sensors are goals, and "
            "their sizes do not tell. First resume the run for a moment in the build that "
            "trained it."
        )
    roles = dict.fromkeys(sizes, "plain") | dict.fromkeys(fitting[0], "goal")
    return tuple(dataclasses.replace(s, role=roles.get(i, s.role)) for i, s in enumerate(sensors))

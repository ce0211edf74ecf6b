"""From a behaviour's sensors to one vector of features."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.errors import InputError
from unity_rl.models.keypoints import KeypointEncoder
from unity_rl.models.layers import (
    LARGEST_PIXEL,
    BoundedLeakyReLU,
    EntityEncoder,
    GoalGains,
    HyperLayer,
    are_long,
    trim_slots,
)
from unity_rl.models.normalizers import Background, ObservationNormalizer, Outlier
from unity_rl.settings.algorithms import LearningSettings, OffPolicySettings
from unity_rl.tape import FastStep, Inputs, Result, map_tensors
from unity_rl.types import Sensor, Spec

# Convolutions as (channels, kernel, stride, padding).
_STACKS = {
    "nature": [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)],  # Mnih et al., 2015
    "small": [(16, 8, 4, 0), (32, 4, 2, 0)],
    "small_for_grids": [(16, 3, 1, 1), (32, 3, 2, 1)],
    "match3": [(35, 3, 1, 0), (144, 3, 1, 0)],
}
_RESNET_CHANNELS = (16, 32, 32)  # Espeholt et al., 2018
_SMALLEST_SIDES = {"nature": 36, "resnet": 15, "match3": 5}
_SMALLEST_SIDE_FOR_STRIDES = 32
_ROWS_AT_ONCE = 1024
_IMAGES_AT_ONCE = 128  # so that what one layer writes is still in the cache for the next


class Residual(nn.Sequential):
    def __init__(self, channels: int, activation: Callable[[], nn.Module]) -> None:
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        super().__init__(activation(), first, activation(), second)

    def forward(self, values: Tensor) -> Tensor:
        return values + super().forward(values)


def convolutions(
    sensor: Sensor, kind: str, activation: Callable[..., nn.Module]
) -> tuple[list[nn.Module], int]:
    """The layers of a visual encoder before its dense one, and how many values they give."""
    channels, *sides = sensor.shape
    layers: list[nn.Module] = []
    if kind == "resnet":
        for outputs in _RESNET_CHANNELS:
            layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.MaxPool2d(3, 2)]
            layers += [Residual(outputs, activation), Residual(outputs, activation)]
            channels, sides = outputs, [(side - 3) // 2 + 1 for side in sides]
        layers.append(activation())
    for outputs, kernel, stride, padding in _STACKS.get(kind, ()):
        layers += [nn.Conv2d(channels, outputs, kernel, stride, padding), activation(inplace=True)]
        channels = outputs
        sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
    return layers, channels * sides[0] * sides[1]


class ImageEncoder(nn.Module):
    """Its dense layer reads what the convolutions make of an image, less what they make of the
    ``background``. The floor and the walls would otherwise drown out the few pixels that matter,
    and training would soon give all images nearly the same features."""

    background: Background | None
    is_normalized: Tensor  # 1 if it ends in a layer norm. This goes wherever the weights go.

    def __init__(self, sensor: Sensor, kind: str, size: int | None = None) -> None:
        super().__init__()
        sides = sensor.shape[1:]
        if min(sides) < _SMALLEST_SIDES.get(kind, 1):
            raise InputError(
                f"Sensor '{sensor.name}' is {sides[1]} wide and {sides[0]} high, but the visual "
                f"encoder '{kind}' needs {_SMALLEST_SIDES[kind]} or more each way. Make the sensor "
                "larger, or set algorithm.visual_encoder to small."
            )
        self.size = size or (512 if kind == "nature" else 128)
        self._build(sensor, kind)

    def _build(self, sensor: Sensor, kind: str) -> None:
        if kind == "small" and min(sensor.shape[1:]) < _SMALLEST_SIDE_FOR_STRIDES:
            kind = "small_for_grids"
        layers, flat = convolutions(sensor, kind, nn.ReLU)
        dense = nn.Linear(flat, self.size)
        self.layers = nn.Sequential(*layers, nn.Flatten(), dense, BoundedLeakyReLU())
        self.background = Background(sensor.shape)
        self.register_buffer("is_normalized", torch.zeros(()))
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                # Torch's default shrinks a sparse picture until only the biases are left.
                nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> Tensor:
        """[batch, channels, height, width], as bytes or floats, to [batch, size]"""
        dense = self.layers[-2]
        assert isinstance(dense, nn.Linear)
        parts = images.split(_IMAGES_AT_ONCE) if images.is_cpu else [images]
        maps = list(map(self._convolve, parts))
        if len(maps) == 1:
            return self._activate(dense(maps[0].flatten(1)))
        # For so many, it is quicker to put the weights in the order of the values than the reverse.
        maps = [each.permute(0, 2, 3, 1) for each in maps]
        height, width, channels = maps[0].shape[1:]
        weight = dense.weight.view(-1, channels, height, width).permute(0, 2, 3, 1).flatten(1)
        return self._activate(functional.linear(torch.cat(maps).flatten(1), weight, dense.bias))

    @torch.no_grad()
    def folded_layers(self) -> nn.Sequential:
        """Layers that give the same features alone, with the background in the dense one's bias."""
        layers = copy.deepcopy(self.layers)
        if self.background is not None:
            dense = layers[-2]
            assert isinstance(dense, nn.Linear)
            usual = self.background.is_used * layers[:-2](self.background.image[None])
            dense.bias.sub_(dense.weight @ usual[0])
            if self.is_normalized:
                layers[-1] = nn.LayerNorm(self.size, elementwise_affine=False)
        return layers

    def _activate(self, values: Tensor) -> Tensor:
        features = self.layers[-1](values)
        if self.background is None:
            return features
        # Not a branch: a tape would keep it after other weights were loaded.
        normalized = functional.layer_norm(values, values.shape[1:])
        return torch.lerp(features, normalized, self.is_normalized)

    def _convolve(self, images: Tensor) -> Tensor:
        """The background rides along as one more image, since each call has a large fixed cost."""
        *stack, _flatten, _dense, _last = self.layers
        # Convolutions are faster with channels last, and a stack is the quickest way there.
        values, white = torch.stack(images.unbind(1), dim=3), 255
        if values.is_floating_point():
            values, white = values.clamp(-LARGEST_PIXEL, LARGEST_PIXEL), 1
        if self.background is not None:
            usual = (white * self.background.image).permute(1, 2, 0).contiguous()
            values = torch.cat([values, usual[None]])
        values = values.permute(0, 3, 1, 2)
        if white != 1:
            values = values.float().mul_(1 / white)
        for layer in stack:
            values = layer(values)
        if self.background is None:
            return values
        values, usual = values.split_with_sizes([len(images), 1])
        return values - self.background.is_used * usual


AnyImageEncoder = ImageEncoder | KeypointEncoder


class Encoder(nn.Module):
    """Vectors are joined and normalised, each image goes through a CNN of its own, and entities
    through attention. A goal scales the images' features, and what it makes of all comes last."""

    def __init__(self, spec: Spec, settings: LearningSettings) -> None:
        super().__init__()
        sensors, attends = spec.sensors, settings.entity_encoder == "attention"
        self.images = [index for index, sensor in enumerate(sensors) if sensor.is_image]
        self.lists = [i for i, each in enumerate(sensors) if attends and each.role == "entities"]
        self.vectors = [i for i in range(len(sensors)) if i not in self.images + self.lists]
        self._slots = [sensors[index].shape[0] for index in self.lists]
        self._build(spec, settings)

    def _build(self, spec: Spec, settings: LearningSettings) -> None:
        sensors, normalize = spec.sensors, settings.normalize_observations
        sizes = [sensors[index].size for index in self.vectors]
        self.normalizer = ObservationNormalizer(sum(sizes), normalize)
        encoders = [_make_image_encoder(sensors[index], settings) for index in self.images]
        self.image_encoders = nn.ModuleList(encoders)
        sizes += [encoder.size for encoder in encoders]
        self.size = sum(sizes)

        self.entities = self.hyper = None
        if self.lists:
            widths = [sensors[index].shape[1] for index in self.lists]
            self.entities = EntityEncoder(widths, self.size, settings.attention_size, normalize)
            self.size += settings.attention_size
        ends = itertools.accumulate(sizes)
        self.goal_columns = [
            slice(end - size, end)
            for index, size, end in zip(self.vectors + self.images, sizes, ends, strict=True)
            if sensors[index].role == "goal"
        ]
        if self.goal_columns and settings.goal_conditioning == "hyper":
            goal_size = sum(each.stop - each.start for each in self.goal_columns)
            self.hyper = HyperLayer(self.size, goal_size)
            self.gains = nn.ModuleList(GoalGains(goal_size, each.size) for each in encoders)
            self.size += self.hyper.size

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        parts = [self.normalizer([observations[i] for i in self.vectors])] if self.vectors else []
        if self.images:
            for index, encoder in zip(self.images, self.image_encoders, strict=True):
                parts.append(encoder(observations[index]))
        if self.entities is not None:
            lists = [observations[index] for index in self.lists]
            parts.append(self.entities(lists, joined(parts) if parts else None))
        features = joined(parts)
        if self.hyper is None:
            return features
        goals = joined([features[:, columns] for columns in self.goal_columns])
        for index, gains in enumerate(self.gains, start=bool(self.vectors)):
            parts[index] = parts[index] * gains(goals)
        features = joined(parts) if self.gains else features
        return torch.cat([features, self.hyper(features, goals)], dim=1)

    def update_normalizers(self, observations: Sequence[np.ndarray]) -> dict[int, Outlier]:
        """Count one batch. Returns outliers by sensor, each with its column within that sensor."""
        self.update_backgrounds(observations)
        outliers = {}
        vectors = [observations[index] for index in self.vectors]
        if vectors and (found := self.normalizer.update(vectors)):
            columns = [(i, c) for i in self.vectors for c in range(observations[i][0].size)]
            sensor, column = columns[found.column]
            outliers[sensor] = Outlier(column, found.value)
        if self.entities is not None:
            of_lists = self.entities.update_normalizers([observations[i] for i in self.lists])
            outliers |= {i: each for i, each in zip(self.lists, of_lists, strict=True) if each}
        return outliers

    def update_backgrounds(self, observations: Sequence[np.ndarray]) -> None:
        for index, encoder in zip(self.images, self.image_encoders, strict=True):
            if isinstance(encoder.background, Background):
                encoder.background.update(observations[index])

    def run_step(
        self, fast_step: FastStep, function: Callable[[Inputs], Result], batch: Inputs
    ) -> Result:
        """Call a function that reads the batch with this encoder or a duplicate of it.

        A tape has fixed shapes, so the empty slots of lists are left out beforehand.
        """
        if not self.lists:
            return fast_step(function, batch)
        found = _observations_in(batch)
        trimmed: dict[int, Tensor] = {}
        for index, slots in zip(self.lists, self._slots, strict=True):
            lists = [observations[index] for observations in found]
            trimmed |= zip(map(id, lists), trim_slots(lists, slots), strict=True)
        batch = map_tensors(lambda tensor: trimmed.get(id(tensor), tensor), batch)
        if are_long([trimmed[id(found[0][index])] for index in self.lists]):
            return map_tensors(Tensor.detach, function(batch))
        return fast_step(function, batch)

    def rows_at_once(self, batch_size: int) -> int:
        """For a pass without gradients, which must not need more memory than an update does."""
        return min(batch_size, _ROWS_AT_ONCE) if self.images or self.lists else _ROWS_AT_ONCE

    def duplicate(self) -> "Encoder":
        """A copy with weights of its own, which shares whatever gradients do not change."""
        kinds = ObservationNormalizer, Background
        shared: list[object] = [each for each in self.modules() if isinstance(each, kinds)]
        shared += self.image_encoders.buffers()
        return copy.deepcopy(self, {id(each): each for each in shared})


def _make_image_encoder(sensor: Sensor, settings: LearningSettings) -> AnyImageEncoder:
    if settings.has_keypoints:
        return KeypointEncoder(sensor, reads_map=settings.visual_encoder == "keypoints_and_map")
    encoder = ImageEncoder(sensor, settings.visual_encoder)
    # SAC and DQN learn from a camera sooner with the norm.
    encoder.is_normalized.fill_(isinstance(settings, OffPolicySettings))
    return encoder


def _observations_in(batch: Any) -> list[list[Tensor]]:
    """A batch is a list that starts with its observations, or a tuple that holds such lists."""
    if isinstance(batch, tuple):
        return [each for field in batch for each in _observations_in(field)]
    return [batch] if isinstance(batch, list) and batch else []


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

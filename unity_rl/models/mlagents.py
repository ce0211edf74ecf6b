"""The network shapes of mlagents-learn, which ``architecture: mlagents`` selects.

Each part starts with the spread of weights that it has there, and its parameters have the same
scale, so that a learning rate means the same. ``load_mlagents(state, prefix)`` fills a part from
the entries under that prefix in one of mlagents-learn's state dicts.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.buffers.sequences import Windows
from unity_rl.errors import InputError
from unity_rl.models.encoders import Encoder, ImageEncoder, convolutions, joined
from unity_rl.models.layers import EntityEncoder, Recurrence, SetAttention, is_filled
from unity_rl.models.normalizers import LARGEST_INPUT, MLAgentsNormalizer, Outlier
from unity_rl.settings.algorithms import LearningSettings
from unity_rl.types import Sensor, Spec

State = Mapping[str, Tensor]

ACTION_SCALE = 3  # its PPO and POCA draw an action so many times larger, and then divide
ATTENTION_SIZE = 128
EMPTY_BELOW = 0.01  # a row's sum of squares
_SMALLEST_SIDE_OF_SMALL = 20
_GATES = (0, 3, 1, 2)  # where torch keeps the input, output and forget gates, and the new content


def make_linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    """With a ``gain`` of 1, its outputs start as large as its inputs."""
    return _normal_linear(inputs, outputs, gain / max(inputs, 1) ** 0.5)


def make_embedding(inputs: int, size: int, bias: bool = True) -> nn.Linear:
    """A layer before or within attention. SiLU follows one that embeds a set's members."""
    return _normal_linear(inputs, size, (8 * size) ** -0.5, bias)


def make_value_head(inputs: int, outputs: int = 1) -> nn.Linear:
    layer = make_linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    return layer


def _normal_linear(inputs: int, outputs: int, deviation: float, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=deviation)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def read(state: State, key: str, shape: Sequence[int]) -> Tensor:
    found = state.get(key)
    if not isinstance(found, Tensor) or found.shape != tuple(shape):
        problem = (
            f"has the shape {list(found.shape)}" if isinstance(found, Tensor) else "is missing"
        )
        raise InputError(
            f"The weights from mlagents-learn do not fit this network: '{key}' {problem}, and one "
            f"of the shape {list(shape)} is needed. Use the scene and the network_settings that "
            "they were trained with."
        )
    return found


@torch.no_grad()
def load_layer(layer: nn.Module, state: State, *names: str) -> None:
    """A dense layer or a convolution. Several of theirs, of equal size, are stacked into one."""
    for key, parameter in layer.named_parameters():
        for part, name in zip(parameter.chunk(len(names)), names, strict=True):
            part.copy_(read(state, f"{name}.{key}", part.shape))


class ImageLayers(ImageEncoder):
    def _build(self, sensor: Sensor, kind: str) -> None:
        self._is_resnet = kind == "resnet"
        smallest = _SMALLEST_SIDE_OF_SMALL if kind == "small" else 1
        if min(sensor.shape[1:]) < smallest:
            raise InputError(
                f"Sensor '{sensor.name}' is {sensor.shape[2]} wide and {sensor.shape[1]} high, but "
                f"with the architecture mlagents, the visual encoder 'small' needs {smallest} or "
                "more each way. Set algorithm.visual_encoder to match3 or fully_connected."
            )
        layers, flat = convolutions(sensor, kind, nn.SiLU if self._is_resnet else nn.LeakyReLU)
        last = nn.ReLU() if self._is_resnet else nn.LeakyReLU()
        self.layers = nn.Sequential(*layers, nn.Flatten(), make_linear(flat, self.size, 1.41), last)
        self.background = None

    def load_mlagents(self, state: State, prefix: str) -> None:
        *stack, _, dense, _ = self.layers
        for index, layer in enumerate(stack):
            name = f"{prefix}{'sequential' if self._is_resnet else 'conv_layers'}.{index}"
            load_layer(layer, state, f"{name}.layers" if isinstance(layer, nn.Sequential) else name)
        load_layer(dense, state, prefix + ("dense" if self._is_resnet else "dense.0"))


class Attention(SetAttention):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.scale = size**-0.5  # by the whole width, and not by a head's
        self.queries_keys_values = _normal_linear(size, 3 * size, (8 * size) ** -0.5)
        self.output = make_embedding(size, size)

    def load_mlagents(self, state: State, prefix: str) -> None:
        load_layer(self.queries_keys_values, state, *(f"{prefix}fc_{each}" for each in "qkv"))
        load_layer(self.output, state, f"{prefix}fc_out")


class EntityLayers(EntityEncoder):
    """Rows are not normalised. Each sensor's rows see the agent's other features in their own way:
    a member is SiLU(embeddings[i](row) + contexts[i](SiLU(context(features))))."""

    attention: Attention

    def __init__(self, widths: Sequence[int], context: int) -> None:
        nn.Module.__init__(self)
        size = ATTENTION_SIZE
        self.embeddings = nn.ModuleList(make_embedding(width, size) for width in widths)
        self.context = make_embedding(context, size) if context else None
        self.contexts = nn.ModuleList(make_embedding(size, size, False) for _ in widths if context)
        self.attention = Attention(size)

    def _attend(self, sensors: Sequence[Tensor], context: Tensor | None) -> Tensor:
        sensors = [rows.clamp(-LARGEST_INPUT, LARGEST_INPUT) for rows in sensors]
        embedded = [layer(rows) for layer, rows in zip(self.embeddings, sensors, strict=True)]
        if self.context is not None:
            own = functional.silu(self.context(context))[:, None]
            embedded = [x + layer(own) for x, layer in zip(embedded, self.contexts, strict=True)]
        present = joined([is_filled(rows, EMPTY_BELOW) for rows in sensors])
        return self.attention(functional.silu(joined(embedded)), present.float())

    def update_normalizers(self, sensors: Sequence[np.ndarray]) -> list[Outlier | None]:
        return [None] * len(sensors)

    @torch.no_grad()
    def load_mlagents(self, state: State, prefix: str, places: Sequence[int]) -> None:
        """``places`` are those of its sensors among all."""
        self.attention.load_mlagents(state, f"{prefix}rsa.")
        own = 0 if self.context is None else ATTENTION_SIZE
        if self.context is not None:
            load_layer(self.context, state, f"{prefix}x_self_encoder.seq_layers.0")
        for index, (place, layer) in enumerate(zip(places, self.embeddings, strict=True)):
            assert isinstance(layer, nn.Linear)
            name = f"{prefix}processors.{place}.self_ent_encoder.seq_layers.0"
            weight = read(state, f"{name}.weight", (ATTENTION_SIZE, own + layer.in_features))
            layer.weight.copy_(weight[:, own:])
            layer.bias.copy_(read(state, f"{name}.bias", layer.bias.shape))
            if own:
                self.contexts[index].load_state_dict({"weight": weight[:, :own]})


class SensorEncoder(Encoder):
    """The features of vectors and images lie in the order of their sensors, at ``columns``. Those
    of the attention over entities come last."""

    normalizer: MLAgentsNormalizer
    entities: EntityLayers | None

    def __init__(
        self, spec: Spec, settings: LearningSettings, shares: Encoder | None = None
    ) -> None:
        """It uses the normaliser of the encoder that it ``shares``, and leaves that as it is."""
        super().__init__(spec, settings)
        self._owns_normalizer = shares is None
        if shares is not None:
            assert isinstance(shares, SensorEncoder)
            self.normalizer = shares.normalizer

    def _build(self, spec: Spec, settings: LearningSettings) -> None:
        sensors, width = spec.sensors, settings.hidden_sizes[0]
        self.vector_sizes = [sensors[index].size for index in self.vectors]
        self.normalizer = MLAgentsNormalizer(
            sum(self.vector_sizes), settings.normalize_observations
        )
        self.image_encoders = nn.ModuleList(
            ImageLayers(sensors[index], settings.visual_encoder, width) for index in self.images
        )
        self.columns: dict[int, slice] = {}
        self.size = 0
        for index in sorted(self.vectors + self.images):
            size = width if index in self.images else sensors[index].size
            self.columns[index] = slice(self.size, self.size + size)
            self.size += size
        # Empty unless the dense layers after it end in a hypernetwork.
        self.goal_columns = [
            columns
            for index, columns in self.columns.items()
            if sensors[index].role == "goal" and columns.stop > columns.start
            if settings.goal_conditioning == "hyper"
        ]
        self.entities = self.hyper = None
        if self.lists:
            self.entities = EntityLayers([sensors[i].shape[1] for i in self.lists], self.size)
            self.size += ATTENTION_SIZE

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        parts = [self.normalizer([observations[i] for i in self.vectors])] if self.vectors else []
        if self.images:
            vectors = parts[0].split_with_sizes(self.vector_sizes, dim=1) if parts else ()
            by_sensor = dict(zip(self.vectors, vectors, strict=True))
            for index, encoder in zip(self.images, self.image_encoders, strict=True):
                by_sensor[index] = encoder(observations[index])
            parts = [by_sensor[index] for index in sorted(by_sensor)]
        if self.entities is not None:
            lists = [observations[index] for index in self.lists]
            parts.append(self.entities(lists, joined(parts) if parts else None))
        return joined(parts)

    def rows_at_once(self, batch_size: int) -> int:
        rows = super().rows_at_once(batch_size)
        return min(rows, batch_size) if self.goal_columns else rows  # each row has its own matrix

    def load_mlagents(self, state: State, prefix: str) -> None:
        if self.normalizer.enabled and self._owns_normalizer and self.vectors:
            moments = []
            for index, size in zip(self.vectors, self.vector_sizes, strict=True):
                name = f"{prefix}processors.{index}.normalizer."
                count = read(state, f"{name}normalization_steps", ()).expand(size)
                sums = [read(state, f"{name}running_{x}", (size,)) for x in ("mean", "variance")]
                moments.append(torch.stack([each.double() for each in (count, *sums)]))
            self.normalizer.start_from(torch.cat(moments, dim=1).cpu().numpy())
        for index, encoder in zip(self.images, self.image_encoders, strict=True):
            assert isinstance(encoder, ImageLayers)
            encoder.load_mlagents(state, f"{prefix}processors.{index}.")
        if self.entities is not None:
            self.entities.load_mlagents(state, prefix, self.lists)


class HyperNetwork(nn.Module):
    """A dense layer whose whole matrix, [inputs, outputs], is made from the goal."""

    def __init__(self, inputs: int, outputs: int, goal_size: int) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.code = DenseLayers(goal_size, [outputs, outputs])
        self.matrix = make_linear(outputs, inputs * outputs)
        bound = (inputs * outputs) ** -0.5
        nn.init.uniform_(self.matrix.weight, -bound, bound)

    def forward(self, values: Tensor, goals: Tensor) -> Tensor:
        code = functional.layer_norm(self.code(goals), (self.outputs,))
        matrices = self.matrix(code).view(-1, self.inputs, self.outputs)
        return torch.bmm(values[:, None], matrices).squeeze(1) + self.bias

    @torch.no_grad()
    def load_mlagents(self, state: State, prefix: str) -> None:
        for index, layer in zip((0, 2, 5), (*self.code.layers, self.matrix), strict=True):
            load_layer(layer, state, f"{prefix}hypernet.{index}")
        self.bias.copy_(read(state, f"{prefix}bias", self.bias.shape))


class DenseLayers(nn.Module):
    """SiLU follows each. If some columns of the input are goals, the last is a hypernetwork."""

    def __init__(
        self,
        inputs: int,
        sizes: Sequence[int],
        goal_columns: Sequence[slice] = (),
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.size, self.goal_columns = sizes[-1], list(goal_columns)
        pairs = list(itertools.pairwise([inputs, *sizes]))
        plain = pairs[:-1] if goal_columns else pairs
        self.layers = nn.ModuleList(make_linear(*pair, gain) for pair in plain)
        goal_size = sum(each.stop - each.start for each in goal_columns)
        self.hyper = HyperNetwork(*pairs[-1], goal_size) if goal_columns else None

    def forward(self, features: Tensor) -> Tensor:
        values = features
        for layer in self.layers:
            values = functional.silu(layer(values))
        if self.hyper is None:
            return values
        goals = joined([features[:, columns] for columns in self.goal_columns])
        return functional.silu(self.hyper(values, goals))

    def load_mlagents(self, state: State, prefix: str) -> None:
        prefix += "seq_layers." if self.hyper is None else "layers."
        for index, layer in enumerate(self.layers):  # theirs are numbered with the activations
            load_layer(layer, state, f"{prefix}{2 * index}")
        if self.hyper is not None:
            self.hyper.load_mlagents(state, f"{prefix}{2 * len(self.layers)}.")


class LSTM(Recurrence):
    """It has two biases that add up, as torch's has, so their sum learns twice as fast."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(size)
        self.from_input = make_linear(inputs, 4 * self.width)
        self.from_output = make_linear(self.width, 4 * self.width)
        with torch.no_grad():
            for layer in self.from_input, self.from_output:
                for gate in layer.weight.chunk(4):
                    nn.init.xavier_uniform_(gate)
                layer.bias.chunk(4)[2].fill_(1)  # the forget gate starts open

    def _gates(self, features: Tensor) -> Tensor:
        return self.from_input(features) + self.from_output.bias

    @torch.no_grad()
    def load_mlagents(self, state: State, prefix: str) -> None:
        for layer, source in (self.from_input, "ih"), (self.from_output, "hh"):
            for key, parameter in layer.named_parameters():
                gates = read(state, f"{prefix}lstm.{key}_{source}_l0", parameter.shape).chunk(4)
                parameter.copy_(torch.cat([gates[place] for place in _GATES]))


class Body(nn.Module):
    """Sensors, then dense layers, then an LSTM if the settings have memory."""

    def __init__(
        self,
        spec: Spec,
        settings: LearningSettings,
        extra_inputs: int = 0,
        shares: Encoder | None = None,
    ) -> None:
        """``extra_inputs``, such as an action, follow the sensors' features. A critic ``shares``
        the normaliser of the policy's encoder."""
        super().__init__()
        self.encoder = SensorEncoder(spec, settings, shares)
        inputs = self.encoder.size + extra_inputs
        self.dense = DenseLayers(inputs, settings.hidden_sizes, self.encoder.goal_columns)
        memory = settings.memory_settings
        self.memory = LSTM(self.dense.size, memory.size) if memory else None
        self.size = self.dense.size if self.memory is None else self.memory.width

    def forward(
        self,
        observations: Sequence[Tensor],
        states: Tensor | None = None,
        windows: Windows | None = None,
        extra: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """[batch, size] and, with memory, each row's state after its step, given that before it."""
        features = self.encoder(observations)
        hidden = self.dense(features if extra is None else torch.cat([features, extra], dim=1))
        if self.memory is None:
            return hidden, None
        after = self.memory(hidden, states, windows)
        return after[:, : self.size], after

    def load_mlagents(self, state: State, prefix: str = "network_body.") -> None:
        load_body(self.encoder, self.dense, self.memory, state, prefix)


def load_body(
    encoder: SensorEncoder, dense: DenseLayers, memory: LSTM | None, state: State, prefix: str
) -> None:
    encoder.load_mlagents(state, f"{prefix}observation_encoder.")
    dense.load_mlagents(state, f"{prefix}_body_endoder.")  # as they spell it
    if memory is not None:
        memory.load_mlagents(state, f"{prefix}lstm.")

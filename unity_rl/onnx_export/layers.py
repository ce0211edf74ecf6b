"""The ONNX form of each layer of a policy, from the model's inputs to the actor's body."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from unity_rl.models import mlagents
from unity_rl.models.encoders import Encoder, ImageEncoder, Residual
from unity_rl.models.keypoints import SHARPNESS, KeypointEncoder
from unity_rl.models.layers import (
    ABSENT_SCORE,
    ATTENTION_HEADS,
    EMPTY_BELOW,
    HYPER_CODES,
    HYPER_WIDTH,
    MLP,
    BoundedLeakyReLU,
    EntityEncoder,
    GoalGains,
    HyperLayer,
    Memory,
    Recurrence,
    SetAttention,
)
from unity_rl.models.normalizers import LINEAR_RANGE
from unity_rl.onnx_export.graph import EarlyBarracudaGraph, Graph
from unity_rl.onnx_export.packages import Package, input_sensors, is_table, joined_shape
from unity_rl.types import Sensor, Spec

_LAYER_NORM_EPSILON = 1e-5  # torch's


def dense(graph: Graph, layer: nn.Linear, value: str, rows: slice = slice(None)) -> str:
    weight = layer.weight[rows]
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias[rows]
    return graph.apply("Gemm", value, weight, bias, alpha=1.0, beta=1.0, transB=1)


def normalized(graph: Graph, normalizer: Any, value: str) -> str:
    clip = normalizer.clip.item()
    if normalizer.enabled:
        value = graph.apply("Mul", graph.apply("Sub", value, normalizer.mean), normalizer.scale)
    value = graph.apply("Clip", value, min=-clip, max=clip)
    if not normalizer.enabled or clip <= LINEAR_RANGE:
        return value
    # ln(|z| / 5) is ½ ln(z² / 25), which needs only operators that Unity's own models use.
    linear = graph.apply("Clip", value, min=-LINEAR_RANGE, max=LINEAR_RANGE)
    squares = graph.apply("Div", graph.apply("Mul", value, value), LINEAR_RANGE**2)
    logs = graph.apply("Log", graph.apply("Clip", squares, min=1.0, max=clip**2))
    return graph.apply("Mul", linear, graph.apply("Add", graph.apply("Mul", logs, 0.5), 1.0))


def silu(graph: Graph, value: str) -> str:
    return graph.apply("Mul", value, graph.apply("Sigmoid", value))


def layer_norm(graph: Graph, value: str, epsilon: float = _LAYER_NORM_EPSILON) -> str:
    """(x − mean) / √(variance + ε)"""
    centred = graph.apply("Sub", value, graph.apply("ReduceMean", value, axes=[1], keepdims=1))
    variance = graph.apply("ReduceMean", graph.apply("Mul", centred, centred), axes=[1], keepdims=1)
    deviation = graph.apply("Sqrt", graph.apply("Add", variance, epsilon))
    return graph.apply("Div", centred, deviation)


def mlp_body(graph: Graph, network: MLP, value: str) -> str:
    for layer in network.layers:
        assert isinstance(layer, nn.Linear)
        value = dense(graph, layer, value)
        if network.layer_norm:
            value = layer_norm(graph, value)
        if network.activation == "silu":
            value = silu(graph, value)
        else:
            value = graph.apply({"relu": "Relu", "tanh": "Tanh"}[network.activation], value)
    return value


def lstm_step(graph: Graph, memory: Recurrence, features: str) -> str:
    """Its output. The one step is spelled out in the operators that the other layers use."""
    width = memory.width
    state = graph.reshape(graph.input("recurrent_in", [1, memory.size]), memory.size)
    output = graph.columns(state, slice(0, width))
    cell = graph.columns(state, slice(width, 2 * width))
    if isinstance(memory, Memory):
        features = silu(graph, dense(graph, memory.embedding, features))
    gates = graph.apply(
        "Add", dense(graph, memory.from_input, features), dense(graph, memory.from_output, output)
    )
    input_gate, output_gate, forget_gate, candidate = (
        graph.apply(activation, graph.columns(gates, slice(index * width, (index + 1) * width)))
        for index, activation in enumerate(("Sigmoid", "Sigmoid", "Sigmoid", "Tanh"))
    )
    cell = graph.apply(
        "Add", graph.apply("Mul", forget_gate, cell), graph.apply("Mul", input_gate, candidate)
    )
    output = graph.apply("Mul", output_gate, graph.apply("Tanh", cell))
    state = graph.reshape(graph.join([output, cell]), 1, memory.size)
    graph.output("recurrent_out", state, [1, memory.size])
    return output


def read_sensors(graph: Graph, spec: Spec, package: Package) -> dict[int, str]:
    """The value of each sensor, by its index in the policy. An empty one may have none."""
    values = {}
    for name, indices in input_sensors(spec, package.model_format).items():
        shape = joined_shape([spec.sensors[index] for index in indices])
        value = graph.input(name, shape)
        if package.uses_barracuda and is_table(shape):
            # Barracuda stores [rows, columns] transposed, and the sensor fills that storage row
            # after row. So the graph is handed x.reshape(columns, rows).T, and must undo it.
            value = graph.reshape(graph.apply("Transpose", value, perm=[0, 2, 1]), *shape)
        start = 0
        for index in indices:
            end = start + spec.sensors[index].size
            values[index] = graph.columns(value, slice(start, end)) if indices[1:] else value
            start = end
    return values


def normalized_vectors(
    graph: Graph, encoder: Encoder, spec: Spec, inputs: Mapping[int, str]
) -> str | None:
    """All side by side, or None if they hold no values."""
    sensors = spec.sensors
    vectors = [
        inputs[i] if len(sensors[i].shape) == 1 else graph.reshape(inputs[i], sensors[i].size)
        for i in encoder.vectors
        if sensors[i].size
    ]
    return normalized(graph, encoder.normalizer, graph.join(vectors)) if vectors else None


def encode(graph: Graph, encoder: Encoder, spec: Spec, inputs: Mapping[int, str]) -> str:
    sensors, vectors = spec.sensors, normalized_vectors(graph, encoder, spec, inputs)
    parts = [vectors] if vectors else []
    for index, image_encoder in zip(encoder.images, encoder.image_encoders, strict=True):
        if isinstance(image_encoder, KeypointEncoder):
            parts.append(_keypoint_features(graph, image_encoder, inputs[index]))
            continue
        assert isinstance(image_encoder, ImageEncoder)
        parts.append(_image_features(graph, image_encoder.folded_layers(), inputs[index]))
    if isinstance(encoder, mlagents.SensorEncoder) and vectors and encoder.images:
        by_sensor, start = dict(zip(encoder.images, parts[1:], strict=True)), 0
        for index in filter(lambda index: sensors[index].size, encoder.vectors):
            by_sensor[index] = graph.columns(parts[0], slice(start, start + sensors[index].size))
            start += sensors[index].size
        parts = [by_sensor[index] for index in sorted(by_sensor)]
    if encoder.entities is not None:
        lists = [(inputs[index], sensors[index]) for index in encoder.lists]
        if isinstance(encoder.entities, mlagents.EntityLayers):
            parts.append(_mlagents_entity_features(graph, encoder.entities, lists, parts))
        else:
            parts.append(_entity_features(graph, encoder.entities, lists, parts))
    features = parts[0] if len(parts) == 1 else graph.join(parts)
    if encoder.hyper is None:
        return features
    goal = graph.join([graph.columns(features, each) for each in encoder.goal_columns])
    for index, gains in enumerate(encoder.gains, start=bool(vectors)):
        assert isinstance(gains, GoalGains)
        parts[index] = graph.apply("Mul", parts[index], _goal_gains(graph, gains, goal))
    features = graph.join(parts) if encoder.gains else features
    return graph.join([features, _goal_conditioning(graph, encoder.hyper, features, goal)])


def _image_features(graph: Graph, layers: nn.Sequential, value: str) -> str:
    """Unity feeds pixels from 0 to 1, as the encoder makes them from bytes."""
    for layer in layers:
        match layer:
            case nn.Conv2d(bias=bias) if bias is not None:
                value = graph.apply(
                    "Conv",
                    *(value, layer.weight, bias),
                    kernel_shape=layer.kernel_size,
                    strides=layer.stride,
                    pads=[*layer.padding, *layer.padding],
                    dilations=[1, 1],
                    group=1,
                )
            case nn.MaxPool2d():
                window = {"kernel_shape": [layer.kernel_size] * 2, "strides": [layer.stride] * 2}
                value = graph.apply("MaxPool", value, pads=[0] * 4, **window)
            case Residual():
                value = graph.apply("Add", value, _image_features(graph, layer, value))
            case nn.ReLU():
                value = graph.apply("Relu", value)
            case nn.LeakyReLU():
                value = graph.apply("LeakyRelu", value, alpha=layer.negative_slope)
                if isinstance(layer, BoundedLeakyReLU):
                    value = _bounded(graph, value, layer.bound)
            case nn.SiLU():
                value = silu(graph, value)
            case nn.Linear():
                value = dense(graph, layer, graph.reshape(value, layer.in_features))
            case nn.LayerNorm():
                value = layer_norm(graph, value)
            case nn.Flatten():
                pass  # done with the dense layer, which knows the width
            case _:
                raise NotImplementedError(f"{layer} has no ONNX form")
    return value


def _keypoint_features(graph: Graph, encoder: KeypointEncoder, value: str) -> str:
    """Barracuda keeps images channels last, so the map is reshaped only for a dense layer, as in
    Unity's own models. The softmax's sums over it are therefore such layers."""
    channels, coordinates = encoder.channels, encoder.coordinates.cpu().numpy()
    value = graph.apply("Sub", value, encoder.background.image[None])
    maps = _image_features(graph, nn.Sequential(encoder.patches, nn.ReLU(), encoder.mixing), value)
    scale = np.full(channels, SHARPNESS)
    # A standardised value is below the square root of the count, so this cannot overflow.
    logits = graph.apply(
        "InstanceNormalization", maps, scale, 0 * scale, epsilon=_LAYER_NORM_EPSILON
    )
    weights = graph.reshape(graph.apply("Exp", logits), channels * len(coordinates))
    sums, totals = (
        graph.product(np.kron(np.eye(channels), each.T), weights)
        for each in (coordinates, np.ones_like(coordinates))
    )
    places = graph.apply("Div", sums, totals)
    if encoder.map_layers is None:
        return places
    return graph.join([places, _image_features(graph, encoder.map_layers, maps)])


def _bounded(graph: Graph, value: str, bound: float) -> str:
    """x / √(1 + mean(x²) / bound²)"""
    square = graph.apply("ReduceMean", graph.apply("Mul", value, value), axes=[1], keepdims=1)
    divisor = graph.apply("Sqrt", graph.apply("Add", graph.apply("Mul", square, bound**-2), 1.0))
    return graph.apply("Div", value, divisor)


def _entity_features(
    graph: Graph, encoder: EntityEncoder, lists: Sequence[tuple[str, Sensor]], others: list[str]
) -> str:
    size, embedded, absent = encoder.attention.size, [], []
    layers = zip(lists, encoder.normalizers, encoder.embeddings, strict=True)
    for (value, sensor), normalizer, embedding in layers:
        assert isinstance(embedding, nn.Linear)
        count, width = sensor.shape
        rows = dense(graph, embedding, normalized(graph, normalizer, graph.reshape(value, width)))
        embedded.append(graph.reshape(rows, count, size))
        absent.append(_is_empty(graph, value, EMPTY_BELOW))
    entities = graph.join(embedded)
    if encoder.context is not None:
        context = dense(graph, encoder.context, graph.join(others))
        entities = graph.apply("Add", entities, graph.reshape(context, 1, size))
    count = sum(sensor.shape[0] for _, sensor in lists)
    return _attention(graph, encoder.attention, silu(graph, entities), graph.join(absent), count)


def _mlagents_entity_features(
    graph: Graph,
    encoder: mlagents.EntityLayers,
    lists: Sequence[tuple[str, Sensor]],
    others: list[str],
) -> str:
    size, embedded = encoder.attention.size, []
    if encoder.context is not None:
        own = silu(graph, dense(graph, encoder.context, graph.join(others)))
    for index, ((value, sensor), layer) in enumerate(zip(lists, encoder.embeddings, strict=True)):
        assert isinstance(layer, nn.Linear)
        count, width = sensor.shape
        rows = graph.reshape(dense(graph, layer, graph.reshape(value, width)), count, size)
        if encoder.context is not None:
            context = encoder.contexts[index]
            assert isinstance(context, nn.Linear)
            rows = graph.apply("Add", rows, graph.reshape(dense(graph, context, own), 1, size))
        embedded.append(rows)
    absent = graph.join([_is_empty(graph, value, mlagents.EMPTY_BELOW) for value, _ in lists])
    count = sum(sensor.shape[0] for _, sensor in lists)
    return _attention(graph, encoder.attention, silu(graph, graph.join(embedded)), absent, count)


def _is_empty(graph: Graph, rows: str, below: float) -> str:
    sizes = graph.apply("ReduceSum", graph.apply("Mul", rows, rows), axes=[2], keepdims=0)
    return graph.less(sizes, below)


def _attention(graph: Graph, block: SetAttention, entities: str, absent: str, count: int) -> str:
    size = block.size
    entities = layer_norm(graph, graph.reshape(entities, size))  # [batch × entities, size]

    def by_head(part: int) -> str:
        rows = slice(part * size, (part + 1) * size)
        values = dense(graph, block.queries_keys_values, entities, rows)
        values = graph.reshape(values, count, ATTENTION_HEADS, size // ATTENTION_HEADS)
        return graph.apply("Transpose", values, perm=[0, 2, 1, 3])

    # The keys and the penalties each get their shape in two steps. After a convolution, the
    # Barracuda of package 1.9 takes either single step for a change to channels last, and drops it.
    keys = graph.apply("Transpose", by_head(1), perm=[0, 1, 3, 2])
    penalties = graph.reshape(graph.apply("Mul", absent, ABSENT_SCORE), count, 1, 1)
    penalties = graph.apply("Transpose", penalties, perm=[0, 3, 2, 1])
    scores = graph.apply("Mul", graph.apply("MatMul", by_head(0), keys), block.scale)
    weights = graph.apply("Softmax", graph.apply("Add", scores, penalties), axis=3)
    mixed = graph.apply("MatMul", weights, by_head(2))
    mixed = graph.reshape(graph.apply("Transpose", mixed, perm=[0, 2, 1, 3]), size)
    entities = layer_norm(graph, graph.apply("Add", entities, dense(graph, block.output, mixed)))

    present = graph.apply("Sub", 1.0, absent)
    total = graph.apply("Add", graph.apply("ReduceSum", present, axes=[1], keepdims=1), 1e-7)
    shares = graph.reshape(graph.apply("Div", present, total), count, 1)
    weighted = graph.apply("Mul", graph.reshape(entities, count, size), shares)
    return graph.apply("ReduceSum", weighted, axes=[1], keepdims=0)


def _goal_gains(graph: Graph, layer: GoalGains, goal: str) -> str:
    gains = graph.apply("Add", graph.product(layer.weight.cpu().numpy(), goal), 1.0)
    squares = graph.apply("ReduceMean", graph.apply("Mul", gains, gains), axes=[1], keepdims=1)
    return graph.apply("Div", gains, graph.apply("Sqrt", squares))


def _goal_conditioning(graph: Graph, layer: HyperLayer, features: str, goal: str) -> str:
    outputs = dense(graph, layer.bases, silu(graph, dense(graph, layer.embedding, features)))
    # Repeating and summing are matrix products, since early Barracuda can drop no axis.
    repeat = np.eye(HYPER_CODES).repeat(HYPER_WIDTH, axis=0)
    total = np.tile(np.eye(HYPER_WIDTH), HYPER_CODES)
    codes = graph.product(repeat, dense(graph, layer.code, goal))
    return layer_norm(graph, graph.product(total, graph.apply("Mul", outputs, codes)))


def dense_layers(graph: Graph, layers: mlagents.DenseLayers, features: str) -> str:
    value = features
    for layer in layers.layers:
        assert isinstance(layer, nn.Linear)
        value = silu(graph, dense(graph, layer, value))
    if layers.hyper is None:
        return value
    goal = graph.join([graph.columns(features, each) for each in layers.goal_columns])
    return silu(graph, _hypernetwork(graph, layers.hyper, value, goal))


def _hypernetwork(graph: Graph, layer: mlagents.HyperNetwork, value: str, goal: str) -> str:
    code = layer_norm(graph, dense_layers(graph, layer.code, goal))
    if isinstance(graph, EarlyBarracudaGraph):
        # It has no product of batches of matrices, and can drop no axis. So each output is a sum
        # over the input times one column of the matrix.
        outputs, unit = [], np.eye(layer.outputs)
        for index in range(layer.outputs):
            column = dense(graph, layer.matrix, code, slice(index, None, layer.outputs))
            outputs.append(
                graph.product(np.ones((1, layer.inputs)), graph.apply("Mul", column, value))
            )
        return graph.apply("Gemm", graph.join(outputs), unit, layer.bias, transB=1)
    matrices = graph.reshape(dense(graph, layer.matrix, code), layer.inputs, layer.outputs)
    product = graph.apply("MatMul", graph.reshape(value, 1, layer.inputs), matrices)
    return graph.apply("Add", graph.reshape(product, layer.outputs), layer.bias)

"""The ONNX form of an ``Encoder``, from the model's inputs to its features."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import nn

from unity_rl.models.encoders import Encoder, ImageEncoder, Residual
from unity_rl.models.layers import (
    ABSENT_SCORE,
    ATTENTION_HEADS,
    EMPTY_BELOW,
    HYPER_CODES,
    HYPER_WIDTH,
    EntityEncoder,
    HyperLayer,
    SetAttention,
)
from unity_rl.onnx_export.graph import Graph, dense, layer_norm, normalized, silu
from unity_rl.onnx_export.packages import Package, input_sensors, is_table, joined_shape
from unity_rl.types import Sensor, Spec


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


def encode(graph: Graph, encoder: Encoder, spec: Spec, inputs: Mapping[int, str]) -> str:
    sensors = spec.sensors
    vectors = [
        inputs[i] if len(sensors[i].shape) == 1 else graph.reshape(inputs[i], sensors[i].size)
        for i in encoder.vectors
        if sensors[i].size
    ]
    parts = [normalized(graph, encoder.normalizer, graph.join(vectors))] if vectors else []
    for index, image_encoder in zip(encoder.images, encoder.image_encoders, strict=True):
        assert isinstance(image_encoder, ImageEncoder)
        parts.append(_image_features(graph, image_encoder.layers, inputs[index]))
    if encoder.entities is not None:
        lists = [(inputs[index], sensors[index]) for index in encoder.lists]
        parts.append(_entity_features(graph, encoder.entities, lists, parts))
    features = parts[0] if len(parts) == 1 else graph.join(parts)
    if encoder.hyper is None:
        return features
    goal = graph.join([graph.columns(features, each) for each in encoder.goal_columns])
    return graph.join([features, _conditioned(graph, encoder.hyper, features, goal)])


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
            case nn.Linear():
                value = dense(graph, layer, graph.reshape(value, layer.in_features))
            case nn.LayerNorm():
                value = layer_norm(graph, value)
            case nn.Flatten():
                pass  # done with the dense layer, which knows the width
            case _:
                raise NotImplementedError(f"{layer} has no ONNX form")
    return value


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
        sizes = graph.apply("ReduceSum", graph.apply("Mul", value, value), axes=[2], keepdims=0)
        absent.append(graph.apply("Cast", graph.apply("Less", sizes, EMPTY_BELOW), to=1))
    members = graph.join(embedded)
    if encoder.context is not None:
        context = dense(graph, encoder.context, graph.join(others))
        members = graph.apply("Add", members, graph.reshape(context, 1, size))
    count = sum(sensor.shape[0] for _, sensor in lists)
    return _attention(graph, encoder.attention, silu(graph, members), graph.join(absent), count)


def _attention(graph: Graph, block: SetAttention, members: str, absent: str, count: int) -> str:
    size = block.size
    members = layer_norm(graph, graph.reshape(members, size))  # [batch × members, size]

    def by_head(part: int) -> str:
        rows = slice(part * size, (part + 1) * size)
        values = dense(graph, block.queries_keys_values, members, rows)
        values = graph.reshape(values, count, ATTENTION_HEADS, size // ATTENTION_HEADS)
        return graph.apply("Transpose", values, perm=[0, 2, 1, 3])

    # The keys and the penalties each get their shape in two steps. After a convolution, the
    # Barracuda of package 1.9 takes either single step for a change to channels last, and drops it.
    keys = graph.apply("Transpose", by_head(1), perm=[0, 1, 3, 2])
    penalties = graph.reshape(graph.apply("Mul", absent, ABSENT_SCORE), count, 1, 1)
    penalties = graph.apply("Transpose", penalties, perm=[0, 3, 2, 1])
    scores = graph.apply(
        "Mul", graph.apply("MatMul", by_head(0), keys), (size // ATTENTION_HEADS) ** -0.5
    )
    weights = graph.apply("Softmax", graph.apply("Add", scores, penalties), axis=3)
    mixed = graph.apply("MatMul", weights, by_head(2))
    mixed = graph.reshape(graph.apply("Transpose", mixed, perm=[0, 2, 1, 3]), size)
    members = layer_norm(graph, graph.apply("Add", members, dense(graph, block.output, mixed)))

    present = graph.apply("Sub", 1.0, absent)
    total = graph.apply("Add", graph.apply("ReduceSum", present, axes=[1], keepdims=1), 1e-7)
    shares = graph.reshape(graph.apply("Div", present, total), count, 1)
    weighted = graph.apply("Mul", graph.reshape(members, count, size), shares)
    return graph.apply("ReduceSum", weighted, axes=[1], keepdims=0)


def _conditioned(graph: Graph, layer: HyperLayer, features: str, goal: str) -> str:
    outputs = dense(graph, layer.bases, silu(graph, dense(graph, layer.embedding, features)))
    # Repeating and summing are matrix products, since early Barracuda can drop no axis.
    repeat = np.eye(HYPER_CODES).repeat(HYPER_WIDTH, axis=0)
    total = np.tile(np.eye(HYPER_WIDTH), HYPER_CODES)
    codes = graph.product(repeat, dense(graph, layer.code, goal))
    return layer_norm(graph, graph.product(total, graph.apply("Mul", outputs, codes)))

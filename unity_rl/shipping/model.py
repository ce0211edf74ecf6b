"""A policy as the ONNX model that ML-Agents' Behavior Parameters load.

The graph is written out by hand. Torch's exporters no longer reach opset 9, and choose operators,
such as LayerNormalization, that Barracuda lacks.
"""

import onnx
from onnx import TensorProto
from torch import nn

from unity_rl.networks.encoders import Encoder, ImageEncoder, Residual
from unity_rl.networks.layers import Mlp
from unity_rl.networks.normalizers import CLIP
from unity_rl.networks.policy import LOG_DEVIATION_RANGE, Policy
from unity_rl.shipping.graph import Graph, Operand
from unity_rl.steps import Spec

MODEL_VERSION = 3
_FORBIDDEN_PENALTY = 1e30
_LAYER_NORM_EPSILON = 1e-5  # torch's


def build_model(policy: Policy, spec: Spec) -> onnx.ModelProto:
    graph = Graph()
    hidden = _body(graph, policy.actor, _features(graph, policy.encoder, spec))
    graph.constant_output("version_number", [MODEL_VERSION])
    graph.constant_output("memory_size", [0])
    if spec.continuous_actions:
        _continuous_actions(graph, policy, hidden, spec.continuous_actions)
    if spec.discrete_branches:
        _discrete_actions(graph, policy, hidden, spec)
    return graph.model()


def _features(graph: Graph, encoder: Encoder, spec: Spec) -> str:
    vectors, images = [], []
    for index, sensor in enumerate(spec.sensors):
        value = graph.input(f"obs_{index}", sensor.shape)
        if sensor.is_image:
            images.append(value)
        elif sensor.size:
            vectors.append(value if len(sensor.shape) == 1 else graph.flatten(value, sensor.size))

    parts = [graph.join(vectors)] if vectors else []
    if vectors and encoder.normalizer.enabled:
        centred = graph.apply("Sub", parts[0], encoder.normalizer.mean)
        scaled = graph.apply("Mul", centred, encoder.normalizer.scale)
        parts = [graph.apply("Clip", scaled, min=-CLIP, max=CLIP)]
    for value, image_encoder in zip(images, encoder.image_encoders, strict=True):
        assert isinstance(image_encoder, ImageEncoder)
        parts.append(_image_features(graph, image_encoder.layers, value))
    return parts[0] if len(parts) == 1 else graph.join(parts)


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
                value = _dense(graph, layer, graph.flatten(value, layer.in_features))
            case nn.LayerNorm():
                value = _layer_norm(graph, value)
            case nn.Flatten():
                pass  # done with the dense layer, which knows the width
            case _:
                raise NotImplementedError(f"{layer} has no ONNX form")
    return value


def _body(graph: Graph, network: Mlp, value: str) -> str:
    for layer in network.layers:
        assert isinstance(layer, nn.Linear)
        value = _dense(graph, layer, value)
        if network.layer_norm:
            value = _layer_norm(graph, value)
        if network.activation == "silu":
            value = graph.apply("Mul", value, graph.apply("Sigmoid", value))
        else:
            value = graph.apply({"relu": "Relu", "tanh": "Tanh"}[network.activation], value)
    return value


def _continuous_actions(graph: Graph, policy: Policy, hidden: str, count: int) -> None:
    def bounded(value: str) -> str:
        if policy.form == "clipped":
            return graph.apply("Clip", value, min=-1.0, max=1.0)
        return graph.apply("Tanh", value)

    low, high = LOG_DEVIATION_RANGE
    drawn = means = _dense(graph, policy.actor.head, hidden, slice(count))
    if policy.form != "deterministic":
        deviations: Operand
        if policy.log_deviations is None:
            logs = _dense(graph, policy.actor.head, hidden, slice(count, 2 * count))
            deviations = graph.apply("Exp", graph.apply("Clip", logs, min=low, max=high))
        else:
            deviations = policy.log_deviations.clamp(low, high).exp()
        noise = graph.apply("RandomNormalLike", means, dtype=TensorProto.FLOAT)
        drawn = graph.apply("Add", means, graph.apply("Mul", noise, deviations))
    graph.output("continuous_actions", bounded(drawn), count)
    graph.constant_output("continuous_action_output_shape", [count])
    graph.output("deterministic_continuous_actions", bounded(means), count)


def _discrete_actions(graph: Graph, policy: Policy, hidden: str, spec: Spec) -> None:
    sizes = spec.discrete_branches
    masks = graph.input("action_masks", [sum(sizes)])  # 1 allows, unlike on the wire
    first = policy.actor.head.out_features - sum(sizes)
    best, drawn = [], []
    for start, size in zip(spec.branch_starts, sizes, strict=True):
        scores = _dense(
            graph, policy.actor.head, hidden, slice(first + start, first + start + size)
        )
        allowed = graph.apply("Slice", masks, axes=[1], starts=[start], ends=[start + size])
        penalties = graph.apply("Mul", graph.apply("Sub", allowed, 1.0), _FORBIDDEN_PENALTY)
        scores = graph.apply("Add", graph.apply("Mul", scores, allowed), penalties)
        best.append(graph.apply("ArgMax", scores, axis=1, keepdims=1))
        if policy.form == "deterministic":  # these scores are action values, not logits
            drawn.append(best[-1])
        else:
            logs = graph.apply("Log", graph.apply("Softmax", scores, axis=1))
            drawn.append(graph.apply("Multinomial", logs, dtype=TensorProto.INT64, sample_size=1))
    graph.output("discrete_actions", graph.join(drawn), len(sizes), TensorProto.INT64)
    graph.constant_output("discrete_action_output_shape", [sizes])
    graph.output("deterministic_discrete_actions", graph.join(best), len(sizes), TensorProto.INT64)


def _dense(graph: Graph, layer: nn.Linear, value: str, rows: slice = slice(None)) -> str:
    weight, bias = layer.weight[rows], layer.bias[rows]
    return graph.apply("Gemm", value, weight, bias, alpha=1.0, beta=1.0, transB=1)


def _layer_norm(graph: Graph, value: str) -> str:
    """(x − mean) / √(variance + ε)"""
    centred = graph.apply("Sub", value, graph.apply("ReduceMean", value, axes=[1], keepdims=1))
    variance = graph.apply("ReduceMean", graph.apply("Mul", centred, centred), axes=[1], keepdims=1)
    deviation = graph.apply("Sqrt", graph.apply("Add", variance, _LAYER_NORM_EPSILON))
    return graph.apply("Div", centred, deviation)

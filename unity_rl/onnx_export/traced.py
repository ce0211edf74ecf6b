"""The ONNX form of a user's encoder, and which of its operations an old package cannot run.

It keeps to the operators that the built-in layers use, so others are spelled out in those.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from unity_rl.models.trace import BINARY, LARGEST_NUMBER, REDUCTIONS, UNARY, Operation
from unity_rl.models.traced_encoder import TracedEncoder
from unity_rl.onnx_export.graph import Graph, Operand
from unity_rl.onnx_export.layers import layer_norm, normalized_vectors, silu
from unity_rl.onnx_export.packages import FIRST_WITH_TABLES, FIRSTS, Package, parse_package
from unity_rl.types import Spec

_DIRECT = {
    **{name: name.title() for name in ("relu", "tanh", "sigmoid", "exp", "log", "sqrt")},
    **{name: name.title() for name in ("add", "sub", "mul", "div")},
    **{"maximum": "Max", "minimum": "Min", "matmul": "MatMul"},
}
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "max": "ReduceMax"}
# erfc z ≈ (a₁t + … + a₅t⁵) e^(−z²) within 1.5e-7, for t = 1 / (1 + pz) and z ≥ 0
# (Abramowitz and Stegun, 7.1.26)
_ERFC_P = 0.3275911
_ERFC_A = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429


@torch.no_grad()
def encode_traced(
    graph: Graph, encoder: TracedEncoder, spec: Spec, inputs: Mapping[int, str]
) -> str:
    sensors, operations = (
        _normalized_sensors(graph, encoder, spec, inputs),
        encoder.module.operations,
    )
    # What depends on weights alone is computed here, and stored as a constant.
    values: list[Operand] = [
        *encoder.module.values([torch.ones(1, *s.shape) for s in spec.sensors])
    ]
    for place, operation in enumerate(operations):
        if operation.name == "sensor":
            values[place] = sensors[operation.numbers[0]]
        elif operation.is_batched:
            operands = [values[each] for each in operation.inputs]
            values[place] = _write(graph, operation, operands)
    return str(values[-1])


def _normalized_sensors(
    graph: Graph, encoder: TracedEncoder, spec: Spec, inputs: Mapping[int, str]
) -> dict[int, str]:
    sensors = dict(inputs)
    if joined := normalized_vectors(graph, encoder, spec, inputs):
        vectors = {i: spec.sensors[i] for i in encoder.vectors if spec.sensors[i].size}
        for index, each in vectors.items():
            value = graph.columns(joined, encoder.columns[index]) if len(vectors) > 1 else joined
            sensors[index] = value if len(each.shape) == 1 else graph.reshape(value, *each.shape)
    return sensors


def _write(graph: Graph, operation: Operation, operands: list[Operand]) -> str:
    name, _, numbers, shape, _ = operation
    if name in _DIRECT:
        return graph.apply(_DIRECT[name], *operands)
    if name == "less":
        return graph.less(*operands)
    x = operands[0]
    assert isinstance(x, str)
    match name:
        case "linear":
            return graph.apply("Gemm", *operands, alpha=1.0, beta=1.0, transB=1)
        case "conv2d":
            assert isinstance(operands[1], Tensor)
            window = _window(operands[1].shape[2:], numbers[:2], numbers[2:4])
            return graph.apply(
                "Conv", *operands, dilations=numbers[4:6], group=numbers[6], **window
            )
        case "max_pool2d":
            return graph.apply("MaxPool", x, **_window(numbers[:2], numbers[2:4], numbers[4:]))
        case "avg_pool2d":  # a convolution of each channel by itself
            kernel, window = numbers[:2], _window(numbers[:2], numbers[2:4], numbers[4:])
            weight = np.full((shape[1], 1, *kernel), 1 / math.prod(kernel))
            bias = np.zeros(shape[1])
            return graph.apply("Conv", x, weight, bias, dilations=[1, 1], group=shape[1], **window)
        case _ if name in _REDUCTIONS:
            keeps = len(shape) == 2  # as in the built-in layers, which Barracuda has run
            value = graph.apply(_REDUCTIONS[name], x, axes=numbers, keepdims=int(keeps))
            return value if keeps else graph.reshape(value, *shape[1:])
        case "softmax":
            return graph.apply("Softmax", x, axis=1)
        case "layer_norm":
            return layer_norm(graph, x, *numbers)
        case "reshape":
            return graph.reshape(x, *shape[1:])
        case "expand":
            return graph.apply("Add", x, np.zeros((1, *shape[1:])))
        case "permute":
            return graph.apply("Transpose", x, perm=numbers)
        case "cat":
            return graph.apply("Concat", *operands, axis=numbers[0])
        case "slice":  # opset 9 has no steps
            axis, start, stop, step = numbers
            spans = [(start, stop)] if step == 1 else [(i, i + 1) for i in range(start, stop, step)]
            parts = [graph.apply("Slice", x, axes=[axis], starts=[a], ends=[b]) for a, b in spans]
            return graph.apply("Concat", *parts, axis=axis) if parts[1:] else parts[0]
    return _activation(graph, name, x, *numbers)


def _window(
    kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> dict[str, list[int]]:
    return {"kernel_shape": [*kernel], "strides": [*strides], "pads": [*pads, *pads]}


def _activation(graph: Graph, name: str, x: str, *numbers: float) -> str:
    apply = graph.apply
    match name:
        case "detach":
            return x
        case "silu":
            return silu(graph, x)
        case "leaky_relu":
            return apply("LeakyRelu", x, alpha=numbers[0])
        case "clamp":
            return apply("Clip", x, min=numbers[0], max=numbers[1])
        case "abs":
            return apply("Add", apply("Relu", x), apply("Relu", apply("Mul", x, -1.0)))
        case "elu":  # relu x + α (e^min(x, 0) − 1)
            below = apply("Sub", apply("Exp", apply("Clip", x, min=-LARGEST_NUMBER, max=0.0)), 1.0)
            return apply("Add", apply("Relu", x), apply("Mul", below, numbers[0]))
        case "softplus":  # relu x + ln(1 + e^−|x|)
            small = apply("Exp", apply("Mul", _activation(graph, "abs", x), -1.0))
            return apply("Add", apply("Relu", x), apply("Log", apply("Add", small, 1.0)))
        case "mish":
            return apply("Mul", x, apply("Tanh", _activation(graph, "softplus", x)))
        case "gelu":  # relu x − ½ |x| erfc(|x| / √2)
            size = _activation(graph, "abs", x)
            divisor = apply("Add", apply("Mul", size, _ERFC_P / math.sqrt(2)), 1.0)
            series = apply("Div", _ERFC_A[-1], divisor)
            for coefficient in _ERFC_A[-2::-1]:
                series = apply("Div", apply("Add", series, coefficient), divisor)
            erfc = apply("Mul", series, apply("Exp", apply("Mul", apply("Mul", x, x), -0.5)))
            return apply("Sub", apply("Relu", x), apply("Mul", apply("Mul", size, erfc), 0.5))
    raise NotImplementedError(f"{name} has no ONNX form")


def unsupported_operation(operations: Sequence[Operation], spec: Spec) -> str | None:
    """Why the spec's package cannot be trusted with the encoder, with the fix.

    Barracuda keeps every tensor with its channels last, and guesses where to reorder one. A wrong
    guess gives wrong actions and no error, so it gets only the forms of the built-in layers.
    """
    package = parse_package(spec.package_version)
    if package is None or not package.uses_barracuda:
        return None
    for place, operation in enumerate(operations):
        if not (operation.is_batched and operation.inputs):
            continue
        operands = [operations[each] for each in operation.inputs]
        readers = {each.name for each in operations if place in each.inputs}
        if not _suits_barracuda(operation, operands, readers, package):
            is_flattening = (operation.name, len(operands[0].shape)) == ("reshape", 4)
            fix = (
                "Flatten an image only right before a Linear" if is_flattening else "Do without it"
            )
            shapes = " and ".join(map(_shape_in_words, operands))
            return (
                f"ML-Agents package {spec.package_version} runs models in Barracuda, which may "
                f"misread the operator '{operation.name}' of your encoder, on {shapes}. {fix}, or "
                "update the package to 3.0 or later."
            )
    return None


def first_package(operations: Sequence[Operation], spec: Spec) -> str:
    """The version of the oldest package that can be trusted with the encoder."""
    specs = (dataclasses.replace(spec, package_version=f"{x.major}.{x.minor}") for x in FIRSTS)
    return next(x.package_version for x in specs if not unsupported_operation(operations, x))


def _suits_barracuda(
    operation: Operation, operands: list[Operation], readers: set[str], package: Package
) -> bool:
    name, _, numbers, shape, _ = operation
    rank, ranks = (
        len(shape),
        {len(each.shape) for each in (operation, *operands) if each.is_batched},
    )
    if name in UNARY or name == "linear":
        return True
    if name in ("permute", "matmul", "expand") or not ranks <= {2, 3, 4}:
        return False
    if name == "reshape" and 4 in ranks:
        return rank == 2 and shape[0] == 1 and readers == {"linear"}
    if 3 in ranks and package < FIRST_WITH_TABLES:
        return False
    if name in BINARY:
        may_broadcast = rank < 4 and not package.has_early_barracuda
        return all(
            (may_broadcast or each.shape == shape)
            if each.is_batched
            else rank == 2 or math.prod(each.shape) == 1
            for each in operands
        )
    if rank == 4:
        is_plain_convolution = name == "conv2d" and numbers[4:] == (1, 1, 1)
        is_plain_pool = name == "max_pool2d" and numbers[4:] == (0, 0)
        return is_plain_convolution or is_plain_pool
    if package.has_early_barracuda:
        return name in ("cat", "slice")
    if rank == 3 and name in (*REDUCTIONS, "cat", "slice"):
        return name in ("sum", "mean") or (name, numbers) == ("cat", (1,))
    return True


def _shape_in_words(operation: Operation) -> str:
    sizes = list(map(str, operation.shape))
    if operation.is_batched:
        sizes[0] = "batch" if sizes[0] == "1" else f"{sizes[0]} × batch"
    return f"[{', '.join(sizes)}]"

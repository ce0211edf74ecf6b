"""A small builder of ONNX graphs, in the dialect that Unity's runtimes read."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from unity_rl._version import __version__
from unity_rl.models.layers import MLP, Memory
from unity_rl.models.normalizers import LINEAR_RANGE

# As in Unity's own exports. Barracuda reads nothing much newer.
OPSET = 9
IR_VERSION = 4
BATCH = "batch"

Operand = str | float | np.ndarray | Tensor  # a value's name, or a constant


class Graph:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._numbers = itertools.count()

    def input(self, name: str, shape: Sequence[int]) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [BATCH, *shape]))
        return name

    def constant(self, array: np.ndarray) -> str:
        """Of the array's own type. ``apply`` makes floats of the arrays that it is given."""
        name = f"constant_{next(self._numbers)}"
        self._constants.append(numpy_helper.from_array(array, name))
        return name

    def apply(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        name = f"{operator}_{next(self._numbers)}"
        inputs = [self._name_of(operand) for operand in operands]
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def reshape(self, value: str, *sizes: int) -> str:
        """The first axis takes what ``sizes`` leave."""
        return self.apply("Reshape", value, self.constant(np.array([-1, *sizes], np.int64)))

    def columns(self, value: str, part: slice) -> str:
        return self.apply("Slice", value, axes=[1], starts=[part.start], ends=[part.stop])

    def join(self, values: Sequence[str]) -> str:
        return self.apply("Concat", *values, axis=1)

    def product(self, matrix: np.ndarray, value: str) -> str:
        """A dense layer with no bias."""
        return self.apply("Gemm", value, matrix, np.zeros(len(matrix)), transB=1)

    def output(
        self, name: str, value: str, shape: Sequence[int], kind: int = TensorProto.FLOAT
    ) -> None:
        self._output(name, value, [BATCH, *shape], kind)

    def constant_output(self, name: str, values: Sequence[Any]) -> None:
        array = np.array(values, np.float32)
        self._output(name, self.constant(array), array.shape, TensorProto.FLOAT)

    def model(self) -> onnx.ModelProto:
        graph = helper.make_graph(
            self._nodes, "policy", self._inputs, self._outputs, self._constants
        )
        model = helper.make_model(
            graph,
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="unity-rl",
            producer_version=__version__,
        )
        onnx.checker.check_model(model, full_check=True)
        return model

    def _output(self, name: str, value: str, shape: Sequence[int | str], kind: int) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name], name))
        self._outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def _name_of(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        values = operand.detach().numpy() if isinstance(operand, Tensor) else operand
        return self.constant(np.array(values, np.float32, ndmin=1))


class EarlyBarracudaGraph(Graph):
    """Avoids two faults of the Barracuda in packages before 1.7.

    Its importer miscounts columns after Slice and Concat. It then takes a dense layer's input for
    a flattened image, and reorders the weights. A sum has the count of its first term, so zeros of
    the right width are added first.

    Barracuda 0.7 also mixes up the agents when it broadcasts one column over many, so the result
    of a reduction is repeated by a matrix product.
    """

    def __init__(self) -> None:
        super().__init__()
        self._zero_column = ""
        self._widths: dict[Operand, int] = {}  # of the last dense layer before each value

    def input(self, name: str, shape: Sequence[int]) -> str:
        super().input(name, shape)
        if not self._zero_column:
            size = math.prod(shape)
            self._zero_column = self.product(np.zeros((1, size)), self.reshape(name, size))
        return name

    def apply(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        first, *others = operands
        width = self._widths.get(first, 0)
        if operator == "Gemm":
            assert isinstance(first, str) and isinstance(others[0], np.ndarray | Tensor)
            width, inputs = others[0].shape
            is_flattened = first.startswith("Reshape")
            if first != self._zero_column and not is_flattened:
                zeros = self.product(np.zeros((inputs, 1)), self._zero_column)
                first = self.apply("Add", zeros, first)
        name = super().apply(operator, first, *others, **attributes)
        self._widths[name] = width
        return self.product(np.ones((width, 1)), name) if operator.startswith("Reduce") else name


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


def layer_norm(graph: Graph, value: str) -> str:
    """(x − mean) / √(variance + ε)"""
    centred = graph.apply("Sub", value, graph.apply("ReduceMean", value, axes=[1], keepdims=1))
    variance = graph.apply("ReduceMean", graph.apply("Mul", centred, centred), axes=[1], keepdims=1)
    deviation = graph.apply("Sqrt", graph.apply("Add", variance, _LAYER_NORM_EPSILON))
    return graph.apply("Div", centred, deviation)


def body(graph: Graph, network: MLP, value: str) -> str:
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


def lstm_step(graph: Graph, memory: Memory, features: str) -> str:
    """Its output. The one step is spelled out in the operators that the other layers use."""
    width = memory.width
    state = graph.reshape(graph.input("recurrent_in", [1, memory.size]), memory.size)
    output, cell = (
        graph.columns(state, slice(0, width)),
        graph.columns(state, slice(width, 2 * width)),
    )
    embedded = silu(graph, dense(graph, memory.embedding, features))
    gates = graph.apply(
        "Add", dense(graph, memory.from_input, embedded), dense(graph, memory.from_output, output)
    )
    admit, show, keep, content = (
        graph.apply(activation, graph.columns(gates, slice(index * width, (index + 1) * width)))
        for index, activation in enumerate(("Sigmoid", "Sigmoid", "Sigmoid", "Tanh"))
    )
    cell = graph.apply("Add", graph.apply("Mul", keep, cell), graph.apply("Mul", admit, content))
    output = graph.apply("Mul", show, graph.apply("Tanh", cell))
    state = graph.reshape(graph.join([output, cell]), 1, memory.size)
    graph.output("recurrent_out", state, [1, memory.size])
    return output

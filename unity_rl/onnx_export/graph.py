"""A small builder of ONNX graphs, in the dialect that Unity's runtimes read."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from unity_rl._version import __version__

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

    def less(self, left: Operand, right: Operand) -> str:
        """1 or 0, as floats."""
        return self.apply("Cast", self.apply("Less", left, right), to=TensorProto.FLOAT)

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

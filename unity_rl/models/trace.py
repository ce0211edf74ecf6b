"""A user's encoder as plain data: a list of operations, each stored as one line of text.

A line such as ``v3 = linear(v0, v1, v2)`` names an operator of the table below, earlier values and
numbers. It is parsed and never evaluated. A run's files may be anyone's, so every shape is worked
out and bounded here before torch sees it.
"""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from unity_rl.errors import InputError
from unity_rl.settings.algorithms import MOST_OPERATIONS
from unity_rl.types import Spec

LARGEST_NUMBER = 3e38  # nearly that of a float32
MOST_VALUES = 2**27  # in all the weights, and all that is computed for one agent
_MOST_FEATURES = 2**16
_MOST_AXES = 5
_MOST_PARTS = 100  # that one operation joins
_MOST_STRIDED = 1024  # entries that a slice with a step takes, each of which is a node in ONNX
_LINE = re.compile(r"v(\d{1,4}) = (\w+)\((.*)\)", re.ASCII)
_MIXES_AGENTS = "it works across the first axis, and so would mix the agents of a batch"
_MISFIT = "its sizes do not fit each other"

Shape = tuple[int, ...]


class OperationError(Exception):
    """Its text is a clause that says why an operation cannot be used."""


class Operation(NamedTuple):
    name: str
    inputs: tuple[int, ...]  # the places of earlier operations
    numbers: tuple[Any, ...]
    shape: Shape  # of its result, in a batch of one agent
    is_batched: bool  # if not, it depends on weights alone


class Operator(NamedTuple):
    run: Callable[..., Tensor]  # of the inputs, and then the numbers
    shape: Callable[..., Shape]  # likewise, with the inputs' operations
    inputs: int | None = 1  # None is for any count
    numbers: tuple[type, ...] | None = ()  # None is for any count of whole numbers


def require(holds: object, reason: str = _MISFIT) -> None:
    if not holds:
        raise OperationError(reason)


def _same(x: Operation, *_: float) -> Shape:
    return x.shape


def _clamped(x: Operation, low: float, high: float) -> Shape:
    require(low <= high, "its lower bound is above its upper one")
    return x.shape


def _rows(x: Operation, *_: float) -> Shape:
    require(len(x.shape) == 2)
    return x.shape


def _broadcast(a: Operation, b: Operation) -> Shape:
    pairs = list(itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))
    require(all(1 in pair or pair[0] == pair[1] for pair in pairs))
    shape = tuple(map(max, reversed(pairs)))
    for x, other in (a, b), (b, a):
        if x.is_batched:
            require(len(x.shape) == len(shape) and x.shape[0] == shape[0], _MIXES_AGENTS)
            is_shared = len(other.shape) < len(shape) or other.shape[0] == 1
            require(other.is_batched or is_shared, _MIXES_AGENTS)
    return shape


def _resized(x: Operation, axis: int, size: int) -> Shape:
    require(0 <= axis < len(x.shape))
    require(axis or not x.is_batched, _MIXES_AGENTS)
    return *x.shape[:axis], size, *x.shape[axis + 1 :]


def _reduced(x: Operation, axis: int) -> Shape:
    return _resized(x, axis, 1)


def _sliced(x: Operation, axis: int, start: int, stop: int, step: int) -> Shape:
    require(step > 0)
    shape = _resized(x, axis, len(range(start, stop, step)))
    require(0 <= start < stop <= x.shape[axis])
    is_short = step == 1 or shape[axis] <= _MOST_STRIDED
    require(is_short, f"a slice with a step can take {_MOST_STRIDED} entries at most")
    return shape


def _joined(*arguments: Any) -> Shape:
    *parts, axis = arguments
    require(0 < len(parts) <= _MOST_PARTS, f"it can join {_MOST_PARTS} parts at most")
    require(len({(_resized(each, axis, 1), each.is_batched) for each in parts}) == 1)
    return _resized(parts[0], axis, sum(each.shape[axis] for each in parts))


def _reshaped(x: Operation, *shape: int) -> Shape:
    require(math.prod(shape) == math.prod(x.shape) and (shape or not x.is_batched))
    return shape


def _expanded(x: Operation, *sizes: int) -> Shape:
    require(len(x.shape) == len(sizes) + 1)
    require(all(old in (1, new) for old, new in zip(x.shape[1:], sizes, strict=True)))
    return x.shape[0], *sizes


def _permuted(x: Operation, *axes: int) -> Shape:
    require(sorted(axes) == list(range(len(x.shape))))
    require(not (x.is_batched and axes[0]), _MIXES_AGENTS)
    return tuple(x.shape[axis] for axis in axes)


def _layer(x: Operation, weight: Operation, bias: Operation, rank: int) -> None:
    require(not (weight.is_batched or bias.is_batched), "its weights come from the observations")
    require(len(x.shape) == len(weight.shape) == rank and bias.shape == weight.shape[:1])


def _linear(x: Operation, weight: Operation, bias: Operation) -> Shape:
    _layer(x, weight, bias, 2)
    require(x.shape[1] == weight.shape[1])
    return x.shape[0], weight.shape[0]


def _product(a: Operation, b: Operation) -> Shape:
    require(a.is_batched == b.is_batched, "its weights must be one matrix, on the right")
    require(len(a.shape) > 2 or not a.is_batched, _MIXES_AGENTS)
    require(len(a.shape) == len(b.shape) >= 2 and b.shape[:-1] == (*a.shape[:-2], a.shape[-1]))
    return *a.shape[:-1], b.shape[-1]


def _windows(
    x: Operation, kernel: Sequence[int], strides: Shape, pads: Shape, dilations: Shape = (1, 1)
) -> Shape:
    require(len(x.shape) == 4 and min(*kernel, *strides, *dilations) > 0)
    spans = [gap * (size - 1) + 1 for gap, size in zip(dilations, kernel, strict=True)]
    require(all(0 <= pad < span for pad, span in zip(pads, spans, strict=True)))
    sides = zip(x.shape[2:], spans, strides, pads, strict=True)
    counts = tuple((side + 2 * pad - span) // stride + 1 for side, span, stride, pad in sides)
    # Some kernels copy the padding, or every window, however small the result is.
    copied = math.prod(x.shape[:2]) * max(math.prod(spans), math.prod((*counts, *kernel)))
    require(copied <= MOST_VALUES, f"its windows exceed {MOST_VALUES:,} values")
    return counts


def _convolved(x: Operation, weight: Operation, bias: Operation, *numbers: int) -> Shape:
    """The numbers are two strides, two paddings, two dilations and the groups."""
    _layer(x, weight, bias, 4)
    (outputs, inputs, *kernel), groups = weight.shape, numbers[6]
    require(x.shape[1] == inputs * groups and outputs % groups == 0)
    return x.shape[0], outputs, *_windows(x, kernel, numbers[:2], numbers[2:4], numbers[4:6])


def _pooled(x: Operation, *numbers: int) -> Shape:
    """The numbers are two sides of the kernel, two strides and two paddings."""
    require(2 * numbers[4] <= numbers[0] and 2 * numbers[5] <= numbers[1])
    return *x.shape[:2], *_windows(x, numbers[:2], numbers[2:4], numbers[4:])


def _slice(x: Tensor, axis: int, start: int, stop: int, step: int) -> Tensor:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor, *n: int) -> Tensor:
    return functional.conv2d(x, weight, bias, n[:2], n[2:4], n[4:6], n[6])


def _pool(function: Callable[..., Tensor]) -> Operator:
    return Operator(lambda x, *n: function(x, n[:2], n[2:4], n[4:]), _pooled, 1, (int,) * 6)


def _reduction(function: Callable[..., Tensor]) -> Operator:
    return Operator(lambda x, axis: function(x, axis, True), _reduced, 1, (int,))


UNARY = {
    **{
        name: Operator(getattr(torch, name), _same)
        for name in ("relu", "tanh", "sigmoid", "exp", "log", "sqrt", "abs", "detach")
    },
    **{
        name: Operator(getattr(functional, name), _same)
        for name in ("silu", "gelu", "mish", "softplus")
    },
    "leaky_relu": Operator(functional.leaky_relu, _same, 1, (float,)),
    "elu": Operator(functional.elu, _same, 1, (float,)),
    "clamp": Operator(torch.clamp, _clamped, 1, (float, float)),
}
BINARY = {
    **{
        name: Operator(getattr(torch, name), _broadcast, 2)
        for name in ("add", "sub", "mul", "div", "maximum", "minimum")
    },
    "less": Operator(lambda a, b: (a < b).float(), _broadcast, 2),
}
REDUCTIONS = {name: _reduction(getattr(torch, name)) for name in ("sum", "mean", "amax")}
# Of equal values, max gives the gradient to the first, and amax shares it out.
REDUCTIONS["max"] = _reduction(lambda *given: torch.max(*given)[0])
OPERATORS = (
    UNARY
    | BINARY
    | REDUCTIONS
    | {
        "linear": Operator(functional.linear, _linear, 3),
        "matmul": Operator(torch.matmul, _product, 2),
        "conv2d": Operator(_conv2d, _convolved, 3, (int,) * 7),
        "max_pool2d": _pool(functional.max_pool2d),
        "avg_pool2d": _pool(functional.avg_pool2d),
        "softmax": Operator(lambda x: x.softmax(1), _rows),
        "layer_norm": Operator(
            lambda x, eps: functional.layer_norm(x, x.shape[1:], eps=eps), _rows, 1, (float,)
        ),
        "reshape": Operator(lambda x, *n: x.reshape((-1, *n[1:]) if n else ()), _reshaped, 1, None),
        "expand": Operator(lambda x, *sizes: x.expand(-1, *sizes), _expanded, 1, None),
        "permute": Operator(lambda x, *axes: x.permute(axes), _permuted, 1, None),
        "slice": Operator(_slice, _sliced, 1, (int,) * 4),
        "cat": Operator(lambda *given: torch.cat(given[:-1], given[-1]), _joined, None, (int,)),
    }
)
# These have no inputs. A weight is learned, and a constant is not. Both are in checkpoints.
_LEAVES: dict[str, tuple[type, ...] | None] = {
    "sensor": (int,),
    "number": (float,),
    "weight": None,
    "constant": None,
}


class Trace(list[Operation]):
    """The last operation gives the features."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec

    @classmethod
    def parse(cls, lines: Sequence[str], spec: Spec) -> "Trace":
        trace, line = cls(spec), ""
        try:
            for place, line in enumerate(lines):
                match = _LINE.fullmatch(line)
                if not match or int(match[1]) != place:
                    raise OperationError(f"it is not of the form v{place} = NAME(...)")
                words = match[3].split(", ") if match[3] else []
                inputs = [int(each[1:]) for each in words if each.startswith("v")]
                trace.add(match[2], inputs, *map(float, words[len(inputs) :]))
            trace.check_whole()
        except (OperationError, ValueError) as error:
            raise InputError(
                f"The run's stored encoder cannot be used at {line[:80]!r}: {error}. Put back the "
                "files that the run wrote, or train afresh."
            ) from error
        return trace

    def lines(self) -> tuple[str, ...]:
        words = ([*(f"v{i}" for i in each.inputs), *map(repr, each.numbers)] for each in self)
        return tuple(f"v{i} = {self[i].name}({', '.join(each)})" for i, each in enumerate(words))

    def add(self, name: str, inputs: Sequence[int], *numbers: Any) -> int:
        """Returns its place."""
        require(name in OPERATORS or name in _LEAVES, "there is no such operator")
        operator = OPERATORS.get(name)
        count, kinds = (operator.inputs, operator.numbers) if operator else (0, _LEAVES[name])
        kinds = (int,) * len(numbers) if kinds is None else kinds
        require(count in (None, len(inputs)) and len(kinds) == len(numbers), "it has other inputs")
        require(all(0 <= each < len(self) for each in inputs), "it reads no earlier value")
        for kind, number in zip(kinds, numbers, strict=True):
            reason = f"{number} must be a finite number within ±{LARGEST_NUMBER}, such as 1e9"
            require(abs(number) <= LARGEST_NUMBER, reason)
            require(kind is float or (number % 1 == 0 and abs(number) <= MOST_VALUES))
        numbers = tuple(kind(number) for kind, number in zip(kinds, numbers, strict=True))
        operands = [self[each] for each in inputs]
        if operator:
            shape = operator.shape(*operands, *numbers)
        elif name == "sensor":
            require(0 <= numbers[0] < len(self.spec.sensors), "there is no such sensor")
            shape = 1, *self.spec.sensors[numbers[0]].shape
        else:
            shape = () if name == "number" else numbers
        require(min(shape, default=1) > 0, "its result is empty")
        require(len(shape) <= _MOST_AXES, f"its result has more than {_MOST_AXES} axes")
        is_batched = name == "sensor" or any(each.is_batched for each in operands)
        self.append(Operation(name, tuple(inputs), numbers, shape, is_batched))
        return len(self) - 1

    def check_whole(self) -> None:
        require(len(self) <= MOST_OPERATIONS, f"it has more than {MOST_OPERATIONS} operations")
        total = sum(math.prod(each.shape) + self._exported_values(each) for each in self)
        require(total <= MOST_VALUES, f"its weights and results exceed {MOST_VALUES:,} values")
        *first, size = self[-1].shape or (0,)
        require(self[-1].is_batched and first == [1], "its result is not [batch, features]")
        require(size <= _MOST_FEATURES, f"it gives more than {_MOST_FEATURES:,} features")

    def _exported_values(self, operation: Operation) -> int:
        """An ONNX model holds a weight once for each use, and an average as a convolution."""
        if not operation.is_batched:
            return 0
        if operation.name == "avg_pool2d":
            return math.prod((operation.shape[1], *operation.numbers[:2]))
        return sum(math.prod(self[i].shape) for i in operation.inputs if not self[i].is_batched)

    def sources(self, place: int, with_gradient: bool = False) -> set[int]:
        """The operations that this one depends on, and itself."""
        found = {place}
        for index in range(place, -1, -1):
            if index in found and not (with_gradient and self[index].name in ("detach", "less")):
                found.update(self[index].inputs)
        return found

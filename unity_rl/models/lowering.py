"""The torch functions that a user's encoder may call, each written as operations of a trace.

Each takes torch's own arguments, with a ``Value`` for every tensor. Its result is afterwards given
the shape that torch gave, so none needs to add or drop an axis. A mask holds the floats 0 and 1.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from unity_rl.models.trace import LARGEST_NUMBER, OperationError, Shape, Trace, require

Sizes = int | Sequence[int]


class Value:
    def __init__(self, trace: Trace, place: int, is_mask: bool = False) -> None:
        """``is_mask`` marks an argument that holds booleans in torch."""
        self.trace, self.place, self.is_mask = trace, place, is_mask
        self.shape, self.is_batched = trace[place].shape, trace[place].is_batched

    def apply(self, name: str, *numbers: Any, others: Sequence["Value"] = ()) -> "Value":
        inputs = [each.place for each in (self, *others)]
        return Value(self.trace, self.trace.add(name, inputs, *numbers))

    def reshape(self, *shape: int) -> "Value":
        shape = tuple(math.prod(self.shape) // -math.prod(shape) if n < 0 else n for n in shape)
        own = self.trace[self.place]
        source = Value(self.trace, own.inputs[0]) if own.name == "reshape" else self
        return source if source.shape == shape else source.apply("reshape", *shape)

    def axis(self, dim: int) -> int:
        return dim % len(self.shape)


Operand = Value | float


def _binary(name: str, a: Operand, b: Operand) -> Value:
    trace = next(each.trace for each in (a, b) if isinstance(each, Value))
    a, b = (x if isinstance(x, Value) else Value(trace, trace.add("number", (), x)) for x in (a, b))
    return a.apply(name, others=[b])


_add, _sub, _mul, _div, _less = (
    functools.partial(_binary, name) for name in ("add", "sub", "mul", "div", "less")
)


def _unequal(a: Value, b: Operand) -> Value:
    return _add(_less(a, b), _less(b, a))


def _are_masks(*operands: Operand) -> bool:
    return all(x.is_mask if isinstance(x, Value) else isinstance(x, bool) for x in operands)


def _plus(a: Operand, b: Operand) -> Value:
    """In torch, True + True is True."""
    return _binary("maximum" if _are_masks(a, b) else "add", a, b)


def _logical(function: Callable[..., Value]) -> Callable[..., Value]:
    def checked(*operands: Operand) -> Value:
        require(_are_masks(*operands), "it takes masks, and not whole numbers")
        return function(*operands)

    return checked


def _nonzero(x: Value) -> Value:
    return x if x.is_mask else _unequal(x, 0)


def _where(mask: Value, a: Operand, b: Operand) -> Value:
    return _add(_mul(mask, a), _mul(_sub(1, mask), b))


def _power(x: Value, exponent: float) -> Value:
    """A GPU's own power of a negative number is NaN."""
    require(exponent in (0.5, 1, 2, 3, 4), "its exponent must be 0.5, 1, 2, 3 or 4")
    return x.apply("sqrt") if exponent == 0.5 else functools.reduce(_mul, [x] * int(exponent))


def _clamp(x: Value, min: float | None = None, max: float | None = None) -> Value:
    require(Value not in (type(min), type(max)), "its bounds must be plain numbers")
    low = -LARGEST_NUMBER if min is None else min
    return x.apply("clamp", low, LARGEST_NUMBER if max is None else max)


def _hardtanh(x: Value, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Value:
    """Unlike clamp, it gives no gradient at its bound, where an empty row often lies if it is 0."""
    return _clamp(x.apply("relu") if min_val == 0 else x, min_val, max_val)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return x.apply("gelu")
    inner = _mul(_add(x, _mul(_power(x, 3), 0.044715)), math.sqrt(2 / math.pi))
    return _mul(_mul(x, 0.5), _add(inner.apply("tanh"), 1))


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    require((beta, threshold) == (1, 20), "it must have the default beta and threshold")
    return x.apply("softplus")


def _dropout(x: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    require(not (training and p), "an agent would then act by another network than it learns with")
    return x


def _reduce(name: str, x: Value, dim: Sizes | None = None, keepdim: bool = False) -> Value:
    axes = range(len(x.shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    for axis in axes:
        x = x.apply(name, x.axis(axis))
    return x


def _least(x: Value, dim: Sizes | None = None, keepdim: bool = False) -> Value:
    return _mul(_reduce("amax", _mul(x, -1), dim), -1)


def _extreme(name: str, x: Value, dim: int | Value | None = None, keepdim: bool = False) -> Value:
    if isinstance(dim, Value):
        return _binary(name, x, dim)
    if name == "maximum":
        return _reduce("max", x, dim)
    return _mul(_reduce("max", _mul(x, -1), dim), -1)


def _permute(x: Value, *axes: Any, dims: Sequence[int] = ()) -> Value:
    axes = tuple(dims or (axes if isinstance(axes[0], int) else axes[0]))
    return x.apply("permute", *map(x.axis, axes))


def _transpose(x: Value, dim0: int = -2, dim1: int = -1) -> Value:
    axes = list(range(len(x.shape)))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return x if axes == sorted(axes) else x.apply("permute", *axes)


def _expand(batch: int, x: Value, *sizes: Any) -> Value:
    first, *rest = sizes if isinstance(sizes[0], int) else sizes[0]
    rows = x.shape[0] * (batch if x.is_batched else 1) if x.shape else 0
    require(first in (-1, rows), "it cannot widen the first axis, which broadcasting does anyway")
    require(len(rest) == len(x.shape) - 1, "it cannot add axes")
    return x.apply("expand", *map(max, rest, x.shape[1:]))


def _repeat(x: Value, *sizes: Any) -> Value:
    counts = sizes if isinstance(sizes[0], int) else sizes[0]
    require(len(counts) == len(x.shape), "it cannot add axes")
    for axis, count in enumerate(counts):
        x = _cat([x] * count, axis)
    return x


def _slice(x: Value, axis: int, part: slice) -> Value:
    if part == slice(None):
        return x
    entries = range(x.shape[axis])[part]
    is_whole = len(entries) == x.shape[axis] and (axis or not x.is_batched)
    return x if is_whole else x.apply("slice", axis, entries.start, entries.stop, entries.step)


def _index(x: Value, index: Any) -> Value:
    items = [each for each in (index if isinstance(index, tuple) else [index]) if each is not None]
    require(Value not in map(type, items), "it takes numbers, slices and a list, but no tensor")
    require(sum(isinstance(each, list) for each in items) < 2, "it takes one list at most")
    if ... in items:
        at = items.index(...)
        items[at : at + 1] = [slice(None)] * (len(x.shape) - len(items) + 1)
    for axis, item in enumerate(items):
        if isinstance(item, slice):
            x = _slice(x, axis, item)
        else:
            places = [each % x.shape[axis] for each in (item if isinstance(item, list) else [item])]
            x = _cat([_slice(x, axis, slice(each, each + 1)) for each in places], axis)
    return x


def _split(x: Value, split_size_or_sections: Sizes, dim: int = 0) -> list[Value]:
    axis, sizes = x.axis(dim), split_size_or_sections
    sizes = [sizes] * math.ceil(x.shape[axis] / sizes) if isinstance(sizes, int) else sizes
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_slice(x, axis, slice(*each)) for each in edges]


def _cat(tensors: Sequence[Value | None], dim: int = 0) -> Value:
    first, *others = filter(None, tensors)  # a sensor may have no values
    return first.apply("cat", first.axis(dim), others=others) if others else first


def _stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    shape = list(tensors[0].shape)
    shape.insert(dim % (len(shape) + 1), 1)
    return _cat([each.reshape(*shape) for each in tensors], dim)


def _bias(weight: Value, bias: Value | None) -> Value:
    return bias or Value(weight.trace, weight.trace.add("constant", (), weight.shape[0]))


def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    require(len(x.shape) > 1 or not x.is_batched, "it needs an axis of features after the batch")
    return x.reshape(-1, x.shape[-1]).apply("linear", others=[weight, _bias(weight, bias)])


def _matmul(a: Value, other: Value) -> Value:
    if len(other.shape) <= 2 and not other.is_batched:
        return _linear(a, _transpose(other.reshape(other.shape[0], -1)))
    return a.apply("matmul", others=[other])


def _as_image(x: Value, axes: int) -> Value:
    """A sequence, such as that of a sensor's rays, becomes an image of one row."""
    require(len(x.shape) == axes + 2, f"it needs {axes + 2} axes, with the batch and the channels")
    return x if axes == 2 else x.reshape(*x.shape[:2], 1, x.shape[2])


def _pair(sizes: Sizes, axes: int, for_one_row: int) -> Shape:
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return (given[0] if axes == 2 else for_one_row), given[-1]


def _convolve(
    axes: int,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    weight, gaps = _as_image(weight, axes), _pair(dilation, axes, 1)
    if isinstance(padding, str):
        kernel = zip(gaps, weight.shape[2:], strict=True)
        totals = [gap * (size - 1) * (padding == "same") for gap, size in kernel]
        require(not any(each % 2 for each in totals), "the padding 'same' needs an odd kernel")
        padding = [each // 2 for each in totals]
    numbers = *_pair(stride, axes, 1), *_pair(padding, axes, 0), *gaps, groups
    return _as_image(x, axes).apply("conv2d", *numbers, others=[weight, _bias(weight, bias)])


def _pool(
    name: str, axes: int, x: Value, kernel: Sizes, stride: Sizes | None = None, padding: Sizes = 0
) -> Value:
    numbers = *_pair(kernel, axes, 1), *_pair(stride or kernel, axes, 1), *_pair(padding, axes, 0)
    return _as_image(x, axes).apply(name, *numbers)


def _max_pool(
    axes: int,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    is_plain = _pair(dilation, axes, 1) == (1, 1) and not ceil_mode
    require(is_plain, "it must have the default dilation and ceil_mode")
    return _pool("max_pool2d", axes, x, kernel_size, stride, padding)


def _average_pool(
    axes: int,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    is_plain = count_include_pad and not (ceil_mode or divisor_override)
    require(is_plain, "it must have the default ceil_mode, count_include_pad and divisor_override")
    return _pool("avg_pool2d", axes, x, kernel_size, stride, padding)


def _adaptive_pool(
    name: str, axes: int, x: Value, output_size: Sizes, return_indices: bool = False
) -> Value:
    x = _as_image(x, axes)
    sizes = zip(x.shape[2:], _pair(output_size, axes, 1), strict=True)
    kernel = [side / (size or side) for side, size in sizes]
    require(not any(each % 1 for each in kernel), "its output's size must divide its input's")
    return _pool(name, 2, x, list(map(int, kernel)))


def _softmax(x: Value, dim: int, _stacklevel: int = 3, dtype: None = None) -> Value:
    x.apply("sum", x.axis(dim))  # which refuses the batch's axis
    moved = _transpose(x, dim)
    rows = moved.reshape(-1, moved.shape[-1]).apply("softmax")
    return _transpose(rows.reshape(*moved.shape), dim)


def _affine(x: Value, weight: Value | None, bias: Value | None, *shape: int) -> Value:
    x = _mul(x, weight.reshape(*shape)) if weight else x
    return _add(x, bias.reshape(*shape)) if bias else x


def _layer_norm(
    x: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    x.apply("sum", x.axis(-len(normalized_shape)))  # which refuses the batch's axis
    rows = x.reshape(-1, math.prod(normalized_shape))
    return _affine(rows.apply("layer_norm", eps), weight, bias, -1)


def _group_norm(
    x: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    rows = x.reshape(x.shape[0] * num_groups, -1).apply("layer_norm", eps)
    return _affine(rows.reshape(*x.shape), weight, bias, -1, *[1] * (len(x.shape) - 2))


def _batch_norm(
    x: Value,
    running_mean: Value,
    running_var: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    require(not training, "it would mix the agents of a batch. LayerNorm and GroupNorm do not")
    shape = -1, *[1] * (len(x.shape) - 2)
    deviation = _add(running_var, eps).apply("sqrt").reshape(*shape)
    return _affine(_div(_sub(x, running_mean.reshape(*shape)), deviation), weight, bias, *shape)


def _activation(name: str) -> Callable[..., Value]:
    return lambda x, inplace=False: x.apply(name)


def _arithmetic(name: str, function: Callable[..., Value]) -> dict[str, Callable[..., Value]]:
    """With the forms for ``x += 2`` and ``2 + x``."""
    forward = dict.fromkeys([name, f"i{name}"], lambda x, other: function(x, other))
    return forward | {f"r{name}": lambda x, other: function(other, x)}


CASTS = ("float", "to", "type", "type_as")
_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze")
_PLAIN = ("relu", "tanh", "sigmoid", "silu", "mish", "exp", "log", "sqrt", "abs", "detach")
# By the function's name, without underscores at either end.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        (*CASTS, *_RESHAPES, "unsqueeze", "contiguous", "clone"), lambda x, *_, **__: x
    ),
    **{name: _activation(name) for name in _PLAIN},
    **{name: functools.partial(_reduce, name) for name in ("sum", "mean", "amax")},
    **{f"conv{n}d": functools.partial(_convolve, n) for n in (1, 2)},
    **{f"max_pool{n}d": functools.partial(_max_pool, n) for n in (1, 2)},
    **{f"avg_pool{n}d": functools.partial(_average_pool, n) for n in (1, 2)},
    **{
        f"adaptive_{kind}_pool{n}d": functools.partial(_adaptive_pool, f"{kind}_pool2d", n)
        for kind, n in itertools.product(("avg", "max"), (1, 2))
    },
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d"), _dropout),
    **dict.fromkeys(("transpose", "t", "T", "mT"), _transpose),
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    "amin": _least,
    "all": lambda x, dim=None, keepdim=False: _least(_nonzero(x), dim),
    "any": lambda x, dim=None, keepdim=False: _reduce("amax", _nonzero(x), dim),
    "max": functools.partial(_extreme, "maximum"),
    "min": functools.partial(_extreme, "minimum"),
    "maximum": functools.partial(_binary, "maximum"),
    "minimum": functools.partial(_binary, "minimum"),
    "linear": _linear,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "softmax": _softmax,
    "gelu": _gelu,
    "softplus": _softplus,
    "elu": lambda x, alpha=1.0, inplace=False: x.apply("elu", alpha),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: x.apply(
        "leaky_relu", negative_slope
    ),
    "hardtanh": _hardtanh,
    "relu6": lambda x, inplace=False: _hardtanh(x, 0, 6),
    "neg": lambda x: _mul(x, -1),
    "square": lambda x: _power(x, 2),
    "pow": _power,
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "le": lambda a, b: _sub(1, _less(b, a)),
    "ge": lambda a, b: _sub(1, _less(a, b)),
    "ne": _unequal,
    "eq": lambda a, b: _sub(1, _unequal(a, b)),
    "invert": _logical(functools.partial(_sub, 1)),
    "and": _logical(_mul),
    "or": _logical(_plus),
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "permute": _permute,
    "expand": _expand,
    "repeat": _repeat,
    "getitem": _index,
    "stack": _stack,
    "split": _split,
    "chunk": lambda x, chunks, dim=0: _split(x, math.ceil(x.shape[dim] / chunks), dim),
    "unbind": lambda x, dim=0: _split(x, 1, dim),
}
_ARITHMETIC: dict[str, Callable[..., Value]] = {"add": _plus, "sub": _sub, "mul": _mul, "div": _div}
ALLOWED = sorted([*FUNCTIONS, *_ARITHMETIC], key=str.lower)
FUNCTIONS |= {key: each for pair in _ARITHMETIC.items() for key, each in _arithmetic(*pair).items()}


def lower(name: str, arguments: Sequence[Any], keywords: dict[str, Any], batch: int) -> list[Value]:
    """The values of the function's results."""
    function = FUNCTIONS[name]
    numpy_names = {"axis": "dim", "keepdims": "keepdim"}
    keywords = {numpy_names.get(key, key): each for key, each in keywords.items()}
    first: list[Any] = [batch] if function is _expand else []
    first += [keywords.pop("input")] if "input" in keywords else []
    try:
        result = function(*first, *arguments, **keywords)
    except (TypeError, AttributeError) as error:
        given = f", such as {', '.join(keywords)}" if keywords else ""
        raise OperationError(f"not all of its arguments can be exported{given}") from error
    return result if isinstance(result, list) else [result]

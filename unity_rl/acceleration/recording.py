"""Noting the tensor operations that one call runs: forward, backward and optimiser alike."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# What these return is up to the values in a tensor, so the call's Python may have been too.
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CONTAINERS = (dict, list, tuple)


class Operation(NamedTuple):
    kernel: Any  # such as torch.ops.aten.mm.default
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


class Recording(NamedTuple):
    operations: list[Operation]
    result: Any  # of the call

    @property
    def is_repeatable(self) -> bool:
        return not any(_DATA_DEPENDENT.intersection(each.kernel.tags) for each in self.operations)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operations.append(Operation(func, args, kwargs or {}, result))
        return result


def record(call: Callable[[], Any]) -> Recording:
    """The call really runs, with all its effects."""
    with _Recorder() as recorder:
        result = call()
    return Recording(recorder.operations, result)


@contextlib.contextmanager
def rehearsal(state: list[Tensor]) -> Iterator[None]:
    """Undo what is done to these tensors and to the random state, even by a call that fails."""
    before = [tensor.clone() for tensor in state]
    try:
        with torch.random.fork_rng(devices=list({each.device for each in state if each.is_cuda})):
            yield
    finally:
        for tensor, values in zip(state, before, strict=True):
            tensor.copy_(values)


def tensors_in(value: Any) -> list[Tensor]:
    if not isinstance(value, _CONTAINERS):
        return [value] if isinstance(value, Tensor) else []
    found = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, _CONTAINERS):
            found += tensors_in(item)
    return found


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(map_tensors(change, v) for v in value)
    return value

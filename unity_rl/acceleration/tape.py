"""Playing a recording back on the CPU: the kernels of eager mode, without what surrounds them.

Each operation writes into the tensor that it made when it was recorded. So little is allocated,
views never need to be taken again, and there is no autograd graph and no module to call. The
results are those of eager mode, bit for bit, and no compiler is needed.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unity_rl.acceleration.recording import Operation, Recording, map_tensors, rehearsal, tensors_in

Step = Callable[[], Any]

# A Python number would be made into a tensor, and converted, at every call of these.
_ARITHMETIC = {"add", "sub", "mul", "div", "ge", "gt", "le", "lt"}
_SHAPE_ONLY = {"ones_like", "zeros_like", "full_like", "empty_like"}


class Tape:
    def __init__(self, recording: Recording) -> None:
        operations, self._result = _share_memory(_needed(recording), recording)
        made = (each.untyped_storage() for step in operations for each in tensors_in(step.result))
        self.nbytes = sum({each.data_ptr(): each.nbytes() for each in made}.values())
        with rehearsal(tensors_in(list(map(_written, operations)))), torch.inference_mode():
            self._steps = list(map(_play_and_bind, operations))

    def play(self) -> Any:
        """The result is the same tensors every time, with new values."""
        with torch.inference_mode():
            for step in self._steps:
                step()
        return self._result


def _memory(value: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_in(value) if tensor.numel()}


def _read(operation: Operation) -> set[int]:
    is_shape_only = operation.kernel.overloadpacket.__name__ in _SHAPE_ONLY
    return set() if is_shape_only else _memory(operation[1:3])


def _written(operation: Operation) -> list[Any]:
    """Those arguments that it changes in place."""
    schema = operation.kernel._schema.arguments
    given = dict(zip((each.name for each in schema), operation.arguments, strict=False))
    given |= operation.keywords
    return [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]


def _changed(operation: Operation) -> set[int]:
    return _memory(_written(operation))


def _made(operation: Operation) -> set[int]:
    return _memory(operation.result) - _memory(operation[1:3])


def _is_random(operation: Operation) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.kernel.tags


def _needed(recording: Recording) -> list[Operation]:
    """Without views, what always gives the same values, and what nothing reads."""
    changed = set().union(*map(_changed, recording.operations))
    constant: set[int] = set()
    varying = []
    for operation in recording.operations:
        made = _made(operation)
        if _changed(operation) or made & changed or _is_random(operation):
            varying.append(operation)
        elif made and _read(operation) <= constant:
            constant |= made
        elif made:
            varying.append(operation)

    wanted, needed = _memory(recording.result), []
    for operation in reversed(varying):
        if _changed(operation) or _is_random(operation) or _made(operation) & wanted:
            wanted |= _read(operation)
            needed.append(operation)
    return needed[::-1]


def _share_memory(operations: list[Operation], recording: Recording) -> tuple[list[Operation], Any]:
    """Give each intermediate result memory that an earlier one is done with, to stay in cache."""
    last_read = {at: index for index, each in enumerate(operations) for at in _read(each)}
    last_read |= dict.fromkeys(_memory(recording.result), len(operations))
    moved: dict[int, torch.UntypedStorage] = {}
    free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)  # by size
    for index, operation in enumerate(operations):
        made = _made(operation)
        for storage in (tensor.untyped_storage() for tensor in tensors_in(operation.result)):
            if (at := storage.data_ptr()) in made and at not in moved:
                spare = free[storage.nbytes()]
                moved[at] = spare.pop() if spare else torch.UntypedStorage(storage.nbytes())
        for at in (_read(operation) | made) & moved.keys():
            if last_read.get(at, index) <= index:
                free[moved[at].nbytes()].append(moved[at])

    def move(tensor: Tensor) -> Tensor:
        storage = moved.get(tensor.untyped_storage().data_ptr())
        if storage is None:
            return tensor.detach()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(storage, *layout)

    return map_tensors(move, operations), map_tensors(move, recording.result)


def _play_and_bind(operation: Operation) -> Step:
    """Run it by the quickest way that torch accepts, and return that way.

    The functions in ``torch`` read their arguments faster than those in ``torch.ops`` do, but not
    every kernel has one. A ``TypeError`` comes from that reading, before anything has run.
    """
    kernel, arguments, keywords, result = operation
    name = kernel.overloadpacket.__name__
    if name in _ARITHMETIC and arguments[0].dtype == torch.float32:
        first, second, *rest = arguments
        second = second if isinstance(second, Tensor) else torch.tensor(second, dtype=first.dtype)
        quick_arguments = (first, second, *rest)
    else:
        quick_arguments = arguments
    homes = (torch._C._VariableFunctions, torch._C._nn, Tensor)
    functions = [getattr(home, name) for home in homes if hasattr(home, name)]

    in_place = bool(_changed(operation))
    outputs = [{}] if in_place else [{"out": result}, {"grad_input": result}]
    ways = [
        functools.partial(function, *quick_arguments, **keywords, **output)
        for function in functions
        for output in (outputs if in_place or isinstance(result, Tensor) else [])
    ]
    for way in ways:
        try:
            way()
        except TypeError:
            continue
        return way

    call = functools.partial(kernel, *arguments, **keywords)
    step = call if in_place else _into(operation) or functools.partial(_copy_from, call, result)
    step()
    return step


def _into(operation: Operation) -> Step | None:
    """Through the kernel's variant with one more argument, for its one result, if it has such."""
    kernel, arguments, keywords, result = operation
    signature = [(each.name, str(each.type)) for each in kernel._schema.arguments]
    for name in kernel.overloadpacket.overloads() if isinstance(result, Tensor) else ():
        variant = getattr(kernel.overloadpacket, name)
        *inputs, last = variant._schema.arguments or [None]
        if last and last.is_out and [(a.name, str(a.type)) for a in inputs] == signature:
            return functools.partial(variant, *arguments, **keywords, **{last.name: result})
    return None


def _copy_from(call: Step, result: Any) -> None:
    for kept, new in zip(tensors_in(result), tensors_in(call()), strict=True):
        kept.copy_(new)

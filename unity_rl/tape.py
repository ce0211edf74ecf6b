"""Speeding up small networks on a CPU: record a call's tensor operations once, then replay them.

A replay runs the same kernels without Python, modules or autograd around them, so its results are
those of the plain (eager) call, bit for bit. ``FastStep`` is the way in. Since no Python runs in a
replay, ``Guard`` checks before each one that the Python values which the call read still hold.
"""

import contextlib
import functools
import inspect
import logging
import numbers
import operator
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:  # torch may move it, and then every call is eager
    TorchDispatchMode = object  # type: ignore[assignment, misc]

logger = logging.getLogger(__name__)

Inputs = TypeVar("Inputs")
Result = TypeVar("Result")
Step = Callable[[], Any]

# Recording costs as much as some dozens of calls, so a shape must first show that it recurs.
CALLS_BEFORE_RECORDING = 8
_MOST_TAPES = 32
_MOST_RECORDED_BYTES = 2**27  # each tape keeps memory of its own, and lists come in many lengths
_MOST_COUNTED_SIGNATURES = 1000

_CONTAINERS = (dict, list, tuple)
_PLAIN = (type(None), int, float, str, numbers.Number, np.generic)
# What these return is up to the values in a tensor, so the call's Python may have been too.
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CONVERSIONS = {"numpy", "tolist"}  # these read a tensor's values without any operation
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}
# A Python number would be made into a tensor, and converted, at every call of these.
_ARITHMETIC = {"add", "sub", "mul", "div", "ge", "gt", "le", "lt"}
_SHAPE_ONLY = {"ones_like", "zeros_like", "full_like", "empty_like"}


class FastStep:
    """Calls a function: eagerly at first, and from a tape once the same call has recurred.

    Two calls are the same if their functions, their tensors' shapes and their other arguments are,
    those of a ``partial`` or a closure included. What a call returns is good until the next one.

    The function may change tensors in place. A number that moves, such as a scheduled rate, must
    be a tensor too. If the function is found to depend on any other state, it goes back to being
    called eagerly, with a warning: that costs speed, and never changes a result.
    """

    def __init__(self, tapes: bool = False) -> None:
        self.tapes = tapes
        self._recorded: dict[Hashable, _RecordedCall] = {}
        self._calls: Counter[Hashable] = Counter()
        self._first_constants: dict[Hashable, list[Any]] = {}

    def __call__(self, function: Callable[[Inputs], Result], inputs: Inputs) -> Result:
        if not self.tapes:
            return function(inputs)
        tensors: list[Tensor] = []
        parts: list[Any] = []
        _describe(inputs, parts, tensors)
        _describe(function, parts, None)
        signature = tuple(parts)
        if recorded := self._recorded.get(signature):
            if not (changed := recorded.guard.changed()):
                torch._foreach_copy_(recorded.inputs, tensors)
                return recorded.tape.play()
            self._stop(f"the code reads '{changed}', which changes and is not a tensor's value")
        elif self._is_due(signature):
            return self._record(function, map_tensors(Tensor.clone, inputs), signature)
        return map_tensors(Tensor.detach, function(inputs))

    def _is_due(self, signature: Hashable) -> bool:
        if TorchDispatchMode is object or not hasattr(torch, "_foreach_copy_"):
            self._stop(f"torch {torch.__version__} lacks a function that it needs")
            return False
        if len(self._calls) > _MOST_COUNTED_SIGNATURES:
            self._calls.clear()
            self._first_constants.clear()
        self._calls[signature] += 1
        return (
            self._calls[signature] >= CALLS_BEFORE_RECORDING
            and len(self._recorded) < _MOST_TAPES
            and sum(each.tape.nbytes for each in self._recorded.values()) <= _MOST_RECORDED_BYTES
        )

    def _record(self, function: Callable[[Any], Any], inputs: Any, signature: Hashable) -> Any:
        """Make this one call. The second recording becomes the tape, if it matches the first.

        The comparison finds numbers that no variable holds, such as a generator's or a clock's.
        """
        guard, is_first = Guard(), signature not in self._first_constants
        with contextlib.nullcontext() if is_first else guard.watching():
            recording = record(functools.partial(function, inputs))
        result = map_tensors(lambda tensor: tensor.detach().clone(), recording.result)
        try:
            if guard.saw_conversion or recording.reads_values:
                self._stop("the code turns tensors into Python values")
            elif is_first:
                self._first_constants[signature] = recording.constants()
            elif self._first_constants.pop(signature) != recording.constants():
                self._stop("the code uses a number that differs at each call and is not a tensor")
            else:
                tape = Tape(recording)
                self._recorded[signature] = _RecordedCall(function, tensors_in(inputs), tape, guard)
        except Exception as error:  # a tape rests on private parts of torch, which may change
            self._stop(f"it does not work with torch {torch.__version__} ({error!r:.200})")
        return result

    def _stop(self, reason: str) -> None:
        logger.warning(
            "The 'tape' speed-up is now off, because %s. The results are the same, only slower. "
            "Use --set tape=false to hide this warning.",
            reason,
        )
        self.tapes = False
        self._recorded.clear()


class _RecordedCall(NamedTuple):
    function: Callable[..., Any]  # kept alive, so that the ids in its signature are not reused
    inputs: list[Tensor]
    tape: "Tape"
    guard: "Guard"


def _describe(value: Any, parts: list[Any], tensors: list[Tensor] | None) -> None:
    """Add to a call's signature. Tensors are inputs only if there is a list to gather them in."""
    if isinstance(value, functools.partial):
        items: Any = value.func, *value.args, *value.keywords, *value.keywords.values()
    elif isinstance(value, MethodType):
        parts += value.__func__, id(value.__self__)
        return
    elif isinstance(value, dict):
        items = *value, *value.values()
    elif isinstance(value, _CONTAINERS):
        items = value
    elif isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
        items = (value.__wrapped__,)  # torch.no_grad() wraps it with a new object each time
    elif isinstance(value, FunctionType):
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        items = value.__code__, value.__defaults__, value.__kwdefaults__, *cells
    elif tensors is not None and isinstance(value, Tensor):
        items = (value,)
    else:
        parts.append(value if isinstance(value, _PLAIN) else id(value))
        return
    for item in items:
        if item is None:
            parts.append(None)
        elif tensors is not None and isinstance(item, Tensor):
            tensors.append(item)
            parts.append(item.shape)
        elif item is not value:
            _describe(item, parts, tensors)


class Guard:
    """The Python state that a call read, and whether it still holds.

    For each function that runs, it takes the names in its code, and follows them from its
    variables: ``self.schedule.rate`` leads to ``schedule`` and ``rate``. A tensor counts as changed
    only if another has taken its place, since a tape reads the values afresh.
    """

    def __init__(self) -> None:
        self.saw_conversion = False
        self._seen: set[Hashable] = set()
        self._visited: list[Any] = []  # so that no id in _seen is reused
        self._names: list[str] = []
        self._readers: list[Step] = []
        self._values: list[Any] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        profiler: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            if hasattr(profiler, "enable"):  # cProfile's, which setprofile cannot put back
                profiler.enable()
            else:
                sys.setprofile(profiler)
            self._seen.clear()
            self._visited.clear()

    def changed(self) -> str | None:
        """The name of a value that has changed, if any."""
        if _still_give(self._readers, self._values):
            return None
        entries = zip(self._names, self._readers, self._values, strict=True)
        return next(name for name, read, value in entries if not _still_give([read], [value]))

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call":
            if argument.__name__ in _CONVERSIONS and isinstance(argument.__self__, Tensor):
                self.saw_conversion = True
            return
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        is_library = module == __name__ or module.partition(".")[0] in _LIBRARIES
        # On entry, to see values before the function changes them. On return, for its variables.
        if event in ("call", "return") and (code.co_name == "forward" or not is_library):
            self._watch(frame.f_globals, code)
            for name, value in list(frame.f_locals.items()):
                if not isinstance(value, dict | list):  # those are the call's own, and may grow
                    self._follow(name, value, code)

    def _follow(self, name: str, value: Any, code: CodeType) -> None:
        if isinstance(value, (Tensor, bytes, *_PLAIN)) or (id(value), code) in self._seen:
            return
        self._seen.add((id(value), code))
        self._visited.append(value)
        if isinstance(value, np.ndarray):
            self._add(name, value.tobytes, id(value), code)
        elif isinstance(value, _CONTAINERS):
            for item in value.values() if isinstance(value, dict) else value:
                self._follow(name, item, code)
        else:
            attributes = getattr(value, "__dict__", {})
            self._watch(attributes, code)
            for each in type(value).__mro__:
                self._watch(vars(each), code)
            for slot in code.co_names:
                if inspect.ismemberdescriptor(vars(type(value)).get(slot)) and hasattr(value, slot):
                    self._add(slot, functools.partial(getattr, value, slot), id(value), code)
            if isinstance(value, nn.Module):  # its parameters, buffers and parts are in dicts
                for each in filter(lambda each: isinstance(each, dict), attributes.values()):
                    self._watch(each, code)

    def _watch(self, namespace: Mapping[str, Any], code: CodeType) -> None:
        for name in filter(namespace.__contains__, code.co_names):
            read = functools.partial(operator.getitem, namespace, name)
            self._add(name, read, id(namespace), code)

    def _add(self, name: str, read: Step, owner: int, code: CodeType) -> None:
        value = read()
        if isinstance(value, FunctionType):  # it may have variables of its own, in a closure
            for cell in value.__closure__ or ():
                if isinstance(cell.cell_contents, _PLAIN):
                    self._add(
                        name, functools.partial(getattr, cell, "cell_contents"), id(cell), code
                    )
        if inspect.isroutine(value) or inspect.isdatadescriptor(value):
            return
        if not isinstance(value, type | ModuleType) and (owner, name) not in self._seen:
            self._seen.add((owner, name))
            self._names.append(name)
            self._readers.append(read)
            is_mutable = isinstance(value, deque | set)  # map_tensors copies the other containers
            self._values.append(value.copy() if is_mutable else map_tensors(lambda t: t, value))
        self._follow(name, value, code)


def _still_give(readers: list[Step], values: list[Any]) -> bool:
    try:
        return list(map(operator.call, readers)) == values  # a list compares by identity first
    except (LookupError, AttributeError, RuntimeError, ValueError):  # gone, or another tensor
        return False


class Operation(NamedTuple):
    kernel: Any  # such as torch.ops.aten.mm.default
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


class Recording(NamedTuple):
    operations: list[Operation]
    result: Any  # of the call

    @property
    def reads_values(self) -> bool:
        return any(_DATA_DEPENDENT.intersection(each.kernel.tags) for each in self.operations)

    def constants(self) -> list[Any]:
        """What a tape would fix: each kernel, and the numbers that came to it from Python."""
        constants = []
        for kernel, arguments, keywords, _ in self.operations:
            is_literal = kernel is torch.ops.aten.lift_fresh.default  # from torch.tensor(...)
            shown = map_tensors(Tensor.tolist if is_literal else Tensor.size, (arguments, keywords))
            constants.append((kernel, repr(shown)))
        return constants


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


class Tape:
    """A recording, ready to replay. Each operation writes into the tensor that it made then.

    So little is allocated, and views never need to be taken again.
    """

    def __init__(self, recording: Recording) -> None:
        operations, self._result = _share_memory(_needed(recording), recording)
        made = (each.untyped_storage() for step in operations for each in tensors_in(step.result))
        self.nbytes = sum({each.data_ptr(): each.nbytes() for each in made}.values())
        with _undone(tensors_in(list(map(_written, operations)))), torch.inference_mode():
            self._steps = list(map(_play_and_bind, operations))

    def play(self) -> Any:
        """The result is the same tensors every time, with new values."""
        with torch.inference_mode():
            for step in self._steps:
                step()
        return self._result


@contextlib.contextmanager
def _undone(state: list[Tensor]) -> Iterator[None]:
    """Undo what is done to these tensors and to the random state, even by a call that fails."""
    before = [tensor.clone() for tensor in state]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for tensor, values in zip(state, before, strict=True):
            tensor.copy_(values)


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


def tensors_in(value: Any) -> list[Tensor]:
    if not isinstance(value, _CONTAINERS):
        return [value] if isinstance(value, Tensor) else []
    items = value.values() if isinstance(value, dict) else value
    return [tensor for item in items for tensor in tensors_in(item)]


def split_rows(batch: Inputs, size: int) -> Iterator[Inputs]:
    """In parts of at most so many rows. Every tensor of the batch must have one for each."""
    for start in range(0, len(tensors_in(batch)[0]), size):
        yield map_tensors(operator.itemgetter(slice(start, start + size)), batch)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(map_tensors(change, v) for v in value)
    return value

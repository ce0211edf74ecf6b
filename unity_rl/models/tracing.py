"""Running a user's encoder on made-up observations, to get its trace and its starting weights."""

import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unity_rl.errors import InputError
from unity_rl.models.lowering import ALLOWED, CASTS, FUNCTIONS, Value, lower
from unity_rl.models.trace import OperationError, Trace, require
from unity_rl.models.traced_encoder import TracedModule
from unity_rl.tape import map_tensors, tensors_in
from unity_rl.types import Spec

# Primes, so that no other axis passes for the batch in both traces.
_TRACED_BATCHES, _CHECKED_BATCH = (5, 7), 3
_TOLERANCE = 1e-3  # of an agent's largest feature, or of the largest gradient
_READS_NO_VALUES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "len", "stride", "dtype", "device"),
    *("is_floating_point", "is_contiguous", "is_cuda", "is_cpu", "requires_grad", "repr", "hash"),
}
_READS_VALUES = {
    *("__bool__", "__int__", "__float__", "__index__", "__array__"),
    *("item", "tolist", "numpy"),
}
_REFUSED_MODULES = {
    nn.RNNBase: "Set algorithm.memory to give the policy an LSTM",
    nn.RNNCellBase: "Set algorithm.memory to give the policy an LSTM",
    nn.MultiheadAttention: "Write the attention with Linear, matmul and softmax",
}
_NOT_REPEATABLE = (
    "Your encoder does not do the same at every call, so it cannot be exported. Its forward must "
    "not keep state, change a weight or a buffer, make a tensor with a row for each agent (as "
    "torch.zeros(len(x), 4) does), depend on the size of the batch, or run TorchScript or a "
    "custom autograd function."
)


class Traced(NamedTuple):
    trace: Trace
    weights: dict[str, Tensor]  # the state dict of its TracedModule


def trace_encoder(make: Callable[[Spec], Any], spec: Spec) -> Traced:
    """Raises ``InputError`` unless the trace gives the module's features and gradients."""
    module, random = _make_module(make, spec), torch.Generator().manual_seed(0)
    with torch.enable_grad():
        _call(module, _observations(spec, _CHECKED_BATCH, random), spec)  # lazy layers get sizes
        before = _state(module)
        (trace, tensors), (again, tensors_again) = (
            _Tracer(spec, batch).run(module, _observations(spec, batch, random))
            for batch in _TRACED_BATCHES
        )
        rebuilt = TracedModule(trace)
        weights = {
            key: tensors[key].detach().float().clone() if key in tensors else zeros  # no bias
            for key, zeros in rebuilt.state_dict().items()
        }
        if not all(each.isfinite().all() for each in weights.values()):
            raise InputError(
                "Your encoder has a weight or a constant that is NaN or infinite. Use a finite "
                "number, such as -1e9."
            )
        rebuilt.load_state_dict(weights)
        observations = _observations(spec, _CHECKED_BATCH, random)
        ours = _with_gradients(rebuilt(observations), list(rebuilt.parameters()))
        learned = [tensors[key] for key, _ in rebuilt.named_parameters()]
        features = _call(module, observations, spec)
        trains_others = _trains_others(features, module, learned)
        theirs = _with_gradients(features, learned)
        of_zeros = rebuilt(list(map(torch.zeros_like, observations)))
    if not all(each.isfinite().all() for each in (*ours, *theirs, of_zeros)):
        raise InputError(
            "Your encoder gives features or gradients that are NaN or infinite. Check that each "
            "division, log and sqrt is safe for negative values, zeros and an empty BufferSensor, "
            "even where a mask then drops its result."
        )
    # Exactly, since a change that is within the tolerance adds up over a run.
    is_repeated = trace == again and all(tensors[key].equal(x) for key, x in tensors_again.items())
    is_repeated &= before == _state(module)
    if trains_others or not (is_repeated and all(map(_are_close, ours, theirs))):
        raise InputError(_NOT_REPEATABLE)
    return Traced(trace, weights)


class _Tracer(TorchFunctionMode):
    """It follows what comes from observations or learned weights. All else is a constant."""

    def __init__(self, spec: Spec, batch: int) -> None:
        super().__init__()
        self._trace, self._batch = Trace(spec), batch
        # By id, with the tensor, so that no id is reused, and its count of changes in place.
        self._followed: dict[int, tuple[Value | None, Tensor, int]] = {}
        self._leaves: dict[int, Tensor] = {}  # by place

    def run(self, module: nn.Module, observations: list[Tensor]) -> tuple[Trace, dict[str, Tensor]]:
        """With the user's tensors, by their names in a ``TracedModule``."""
        for index, tensor in enumerate(observations):
            if tensor.numel():
                self._follow(tensor, Value(self._trace, self._trace.add("sensor", (), index)))
        with self:
            features = _call(module, observations, self._trace.spec)
        try:
            require(id(features) in self._followed, "its result does not come from torch functions")
            return self._pruned(self._followed_value(features).place)
        except OperationError as error:
            raise InputError(f"Your encoder cannot be exported: {error}.") from error

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        full_name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        name = full_name.strip("_").replace("truediv", "div")
        if name in _READS_NO_VALUES:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        try:
            if not any(id(each) in self._followed or each.requires_grad for each in tensors):
                state = torch.get_rng_state()
                result = func(*args, **kwargs)
                require(torch.equal(state, torch.get_rng_state()), "it draws random numbers")
                return result
            if full_name in _READS_VALUES:
                raise OperationError(
                    "it turns a tensor into a Python value, as an `if` on a tensor does, and a "
                    "model always takes the same steps. Use torch.where"
                )
            require(name in FUNCTIONS, f"an encoder can use only {', '.join(ALLOWED)}")
            arguments, keywords = map_tensors(self._value, (args, kwargs))
            if func is Tensor.where:  # x.where(mask, y) is torch.where(mask, x, y)
                arguments = [*arguments[1::-1], *arguments[2:]]
            values = lower(name, arguments, keywords, self._batch)
            versions = {id(each): each._version for each in tensors}
            result = func(*args, **kwargs)
            require(name not in CASTS or result.dtype == torch.float32, "it must give float32")
            for tensor, value in itertools.zip_longest(tensors_in(result), values):
                # x.float() may be x itself, which keeps its gradient even under no_grad.
                if versions.get(id(tensor)) != tensor._version or name == "detach":
                    self._follow(tensor, value and self._shaped(value, tensor))
        except OperationError as error:
            raise InputError(
                f"Your encoder cannot be exported for Unity, because of the operator '{name}'"
                f"{_where_called()}: {error}."
            ) from error
        return result

    def _follow(self, tensor: Tensor, value: Value | None) -> None:
        """The indices that max and min give have no value."""
        self._followed[id(tensor)] = value, tensor, tensor._version

    def _followed_value(self, tensor: Tensor) -> Value:
        value, _, version = self._followed[id(tensor)]
        reason = "it reads a tensor that was changed in place through a view. Write x = x + y"
        require(tensor._version == version, reason)
        if value is None:
            raise OperationError("it reads the indices of max or min, and only values are exported")
        return Value(self._trace, value.place, tensor.dtype == torch.bool)

    def _value(self, tensor: Tensor) -> Value | None:
        if not tensor.numel():
            return None
        if id(tensor) in self._followed:
            return self._followed_value(tensor)
        if tensor.grad_fn is not None:
            raise InputError(_NOT_REPEATABLE)
        kind = "weight" if tensor.requires_grad else "constant"
        value = Value(self._trace, self._trace.add(kind, (), *tensor.shape))
        self._leaves[value.place] = tensor if tensor.requires_grad else tensor.clone()
        self._follow(tensor, value)
        return self._followed_value(tensor)

    def _shaped(self, value: Value, tensor: Tensor) -> Value:
        shape = list(tensor.shape)
        if value.is_batched:
            reason = "the batch must stay on the first axis, or its agents would be mixed"
            require(shape and shape[0] % self._batch == 0, reason)
            shape[0] //= self._batch
        value = value.reshape(*shape)
        return value if torch.is_grad_enabled() else value.apply("detach")

    def _pruned(self, last: int) -> tuple[Trace, dict[str, Tensor]]:
        trace = Trace(self._trace.spec)
        places: dict[int, int] = {}
        for old in sorted(self._trace.sources(last)):
            name, inputs, numbers, _, _ = self._trace[old]
            places[old] = trace.add(name, [places[each] for each in inputs], *numbers)
        trace.check_whole()
        return trace, {f"v{places[old]}": x for old, x in self._leaves.items() if old in places}


def _where_called() -> str:
    """The innermost line that is neither torch's nor ours."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_code is trace_encoder.__code__:
            break
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "unity_rl"):
            return f" ({frame.f_code.co_filename}, line {line})"
    return ""


def _make_module(make: Callable[[Spec], Any], spec: Spec) -> nn.Module:
    if isinstance(make, nn.Module) or not callable(make):
        raise InputError(
            f"`encoder` is a {type(make).__name__}, but must be a class or a function that makes a "
            "module from a behaviour's spec. Write encoder=MyEncoder, without brackets."
        )
    try:
        module = make(spec)
    except Exception as error:
        raise InputError(f"`encoder(spec)` failed for {spec}: {error!r}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"`encoder(spec)` gave {module!r:.60}. It must give a torch.nn.Module.")
    for part in module.modules():
        for kind, advice in _REFUSED_MODULES.items():
            if isinstance(part, kind):
                raise InputError(
                    "Your encoder cannot be exported for Unity, because of the operator "
                    f"'{type(part).__name__}'. {advice}."
                )
    return module.cpu()


def _call(module: nn.Module, observations: list[Tensor], spec: Spec) -> Tensor:
    shapes = [list(each.shape) for each in observations]
    try:
        features = module(list(observations))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Your encoder failed on a list of tensors with the shapes {shapes}, one for each "
            f"sensor of a behaviour with {spec}: {error!r}"
        ) from error
    shape = list(features.shape) if isinstance(features, Tensor) else []
    if shape[:-1] != shapes[0][:1] or features.dtype != torch.float32:
        given = f"{shape} of {features.dtype}" if shape else f"a {type(features).__name__}"
        raise InputError(
            f"Your encoder gave {given} for a batch of {shapes[0][0]}. Its forward must return "
            "one float32 tensor of the shape [batch, features]."
        )
    return features


def _observations(spec: Spec, batch: int, random: torch.Generator) -> list[Tensor]:
    observations = []
    for sensor in spec.sensors:
        draw = torch.rand if sensor.is_image else torch.randn
        values = draw(batch, *sensor.shape, generator=random)
        if sensor.role == "entities":  # the first agent sees none, and the second half as many
            values[0], values[1, sensor.shape[0] // 2 :] = 0, 0
        observations.append(values)
    return observations


def _with_gradients(features: Tensor, weights: list[Tensor]) -> list[Tensor]:
    """The features, and the gradient of one sum of them."""
    if not (weights and features.requires_grad):
        return [features, torch.zeros(1)]
    total = (features * torch.arange(features.numel()).cos().view(features.shape)).sum()
    gradients = torch.autograd.grad(total, weights, materialize_grads=True)
    return [features, torch.cat([each.flatten() for each in gradients])]


def _trains_others(features: Tensor, module: nn.Module, learned: list[Tensor]) -> bool:
    """Whether torch gives a gradient to a weight that the trace would never change."""
    others = [each for each in set(module.parameters()) - set(learned) if each.requires_grad]
    if not (others and features.requires_grad):
        return False
    gradients = torch.autograd.grad(features.sum(), others, retain_graph=True, allow_unused=True)
    return any(each is not None and each.numel() for each in gradients)


def _state(module: nn.Module) -> dict[Tensor, int]:
    """Its tensors, which are told apart by identity, with their counts of changes in place."""
    return {each: each._version for each in (*module.parameters(), *module.buffers())}


def _are_close(ours: Tensor, theirs: Tensor) -> bool:
    # By row, since the -1e9 of an agent whose rows are all masked would hide every other error.
    allowed = _TOLERANCE * (theirs.abs().amax(dim=-1, keepdim=True) + 1e-3)
    return ours.shape == theirs.shape and bool(((ours - theirs).abs() <= allowed).all())

"""A recording as one graph for ``torch.compile``: forward, backward and optimiser together."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from unity_rl.acceleration.recording import Recording, map_tensors, rehearsal, tensors_in


class Compiled:
    def __init__(self, recording: Recording, backend: str = "inductor") -> None:
        """Torch keeps what it builds, so a later run with the same shapes starts sooner."""
        module, self._state = to_graph(recording)
        # The kernels of a small update are then called from C++, which costs less than Python.
        is_cpp = backend == "inductor" and not self._state[0].is_cuda
        self._function = torch.compile(
            module,
            fullgraph=True,
            dynamic=False,
            backend=backend,
            options={"cpp_wrapper": True} if is_cpp else None,
        )
        self._form = map_tensors(lambda tensor: torch.empty(0), recording.result)
        with rehearsal(self._state):  # compiles it now, when a failure can still be survived
            self.play()

    def play(self) -> Any:
        with torch.no_grad():
            results = iter(self._function(*self._state))
        return map_tensors(lambda _: next(results), self._form)


def to_graph(recording: Recording) -> tuple[fx.GraphModule, list[Tensor]]:
    """The graph, and its inputs: the tensors that the recorded call used but did not make."""
    graph, state = fx.Graph(), []
    nodes: dict[tuple[Any, ...], fx.Node] = {}

    def node_of(tensor: Tensor) -> fx.Node:
        if _identity(tensor) not in nodes:
            with graph.inserting_after(inputs[-1]) if inputs else graph.inserting_before():
                inputs.append(graph.placeholder(f"input_{len(inputs)}"))
            nodes[_identity(tensor)] = inputs[-1]
            state.append(tensor.detach())
        return nodes[_identity(tensor)]

    inputs: list[fx.Node] = []
    for kernel, arguments, keywords, result in recording.operations:
        if kernel.overloadpacket is torch.ops.aten._fused_adam_:
            kernel = _adam
        node = graph.call_function(kernel, *map_tensors(node_of, (arguments, keywords)))
        if isinstance(result, Tensor):
            nodes.setdefault(_identity(result), node)
        for index, part in enumerate(result if isinstance(result, list | tuple) else ()):
            if part is not None and _identity(part) not in nodes:
                nodes[_identity(part)] = graph.call_function(operator.getitem, (node, index))
    graph.output([node_of(tensor) for tensor in tensors_in(recording.result)])
    return fx.GraphModule(torch.nn.Module(), graph), state


def _adam(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    largest_squares: list[Tensor],
    steps: list[Tensor],
    *,
    lr: Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    **_: Any,
) -> None:
    """The compiler cannot take torch's fused kernel. Spelled out, it fuses it itself."""
    step_size, correction = lr.float() / (1 - beta1 ** steps[0]), (1 - beta2 ** steps[0]).rsqrt()
    for parameter, gradient, mean, square in zip(parameters, gradients, means, squares):  # noqa: B905
        gradient = gradient + weight_decay * parameter if weight_decay else gradient
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient * gradient, 1 - beta2)
        parameter.sub_(step_size * mean / (square.sqrt() * correction + eps))


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """Autograd hands a saved tensor back as another object, so ``id`` will not do."""
    place = tensor.untyped_storage().data_ptr(), tensor.storage_offset()
    return *place, tensor.shape, tensor.stride(), tensor.dtype

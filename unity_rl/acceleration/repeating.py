"""Calling a function of tensors over and over, by the quickest way that is on offer."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from unity_rl.acceleration.compiling import Compiled
from unity_rl.acceleration.cuda_graph import CudaGraph
from unity_rl.acceleration.recording import map_tensors, record, tensors_in
from unity_rl.acceleration.tape import Tape

Inputs = TypeVar("Inputs")
Result = TypeVar("Result")
Method = Literal["eager", "tape", "compile"]  # on CUDA, the tape is a CUDA graph

# Recording costs as much as some dozens of calls, so a shape must first show that it recurs.
CALLS_BEFORE_RECORDING = 8
_MOST_PROGRAMS = 32
_MOST_COUNTED_SHAPES = 1000

logger = logging.getLogger(__name__)


class Program(Protocol):
    def play(self) -> Any: ...


class Repeater:
    """The function must run the same operations whenever its key and its shapes are the same.

    So it may change tensors in place but no Python state, and a number that changes between calls
    must be a tensor. What it returns is good only until the next call.
    """

    def __init__(self, method: Method = "eager") -> None:
        self.method = method
        self._programs: dict[Hashable, tuple[list[Tensor], Program]] = {}
        self._calls: Counter[Hashable] = Counter()

    def __call__(
        self, function: Callable[[Inputs], Result], inputs: Inputs, key: Hashable = None
    ) -> Result:
        if self.method == "eager":
            return function(inputs)
        tensors = tensors_in(inputs)
        signature = (key, *[tensor.shape for tensor in tensors])
        if known := self._programs.get(signature):
            torch._foreach_copy_(known[0], tensors)
            return known[1].play()

        if len(self._calls) > _MOST_COUNTED_SHAPES:
            self._calls.clear()
        self._calls[signature] += 1
        # Compiled results differ in their last bits, so they start at a point that never varies.
        is_due = self.method == "compile" or self._calls[signature] > CALLS_BEFORE_RECORDING
        if not is_due or len(self._programs) >= _MOST_PROGRAMS:
            return function(inputs)
        return self._prepare(function, map_tensors(Tensor.clone, inputs), signature)

    def _prepare(
        self, function: Callable[[Inputs], Result], own: Inputs, signature: Hashable
    ) -> Result:
        """Makes this one call, and a program for the later ones. A failure costs only speed."""
        recording = record(lambda: function(own))
        result = map_tensors(lambda tensor: tensor.detach().clone(), recording.result)
        tensors = tensors_in(own)
        program: Program | None = None
        if self.method == "compile" and recording.is_repeatable:
            logger.info("Compiling an update. The first time, that takes about a minute.")
            try:
                program = Compiled(recording)
            except Exception as error:  # the compiler can fail in any way at all
                logger.warning(
                    "Going on without torch.compile, which failed: %s", _first_line(error)
                )
                self.method = "tape"
        try:
            if not recording.is_repeatable:
                raise ValueError("its operations depend on its values")
            if tensors[0].is_cuda:
                program = CudaGraph(program.play if program else lambda: function(own))
            self._programs[signature] = tensors, program or Tape(recording)
        except Exception as error:  # these rest on parts of torch that may change
            logger.warning("Going on in eager mode, since recording failed: %s", _first_line(error))
            self.method = "eager"
        return result


def _first_line(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip() and not line.endswith(":")]
    return lines[0][:300] if lines else type(error).__name__

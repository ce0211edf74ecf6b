"""Calling a function of tensors over and over, by the quickest way that is on offer."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from unity_rl.acceleration.compiling import Compiled
from unity_rl.acceleration.cuda_graph import CudaGraph
from unity_rl.acceleration.recording import map_tensors, record, tensors_in
from unity_rl.acceleration.tape import Tape

Inputs = TypeVar("Inputs")
Result = TypeVar("Result")

# Recording costs as much as some dozens of calls, so a shape must first show that it recurs.
CALLS_BEFORE_RECORDING = 8
_MOST_PROGRAMS = 32
_MOST_RECORDED_BYTES = 2**27  # each tape keeps memory of its own, and lists come in many lengths
_MOST_COUNTED_SHAPES = 1000

logger = logging.getLogger(__name__)


class Program(Protocol):
    def play(self) -> Any: ...


class Repeater:
    """The function must run the same operations whenever its key and its shapes are the same.

    So it may change tensors in place but no Python state, and a number that changes between calls
    must be a tensor. What it returns is good only until the next call.
    """

    def __init__(self, tapes: bool = False) -> None:
        """On CUDA, the tape is a CUDA graph."""
        self.tapes = tapes
        self.compiles = False
        self._programs: dict[Hashable, tuple[list[Tensor], Program]] = {}
        self._calls: Counter[Hashable] = Counter()
        self._recorded_bytes = 0

    def start_compiling(self) -> None:
        self.compiles = True
        self._programs.clear()

    def __call__(
        self, function: Callable[[Inputs], Result], inputs: Inputs, key: Hashable = None
    ) -> Result:
        if not (self.tapes or self.compiles):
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
        is_due = self.compiles or self._calls[signature] > CALLS_BEFORE_RECORDING
        is_full = self._recorded_bytes > _MOST_RECORDED_BYTES and not self.compiles
        if not is_due or is_full or len(self._programs) >= _MOST_PROGRAMS:
            return map_tensors(Tensor.detach, function(inputs))
        own = map_tensors(Tensor.clone, inputs)
        result, program = self._prepare(functools.partial(function, own), tensors[0].device)
        if program:
            self._programs[signature] = tensors_in(own), program
        return result

    def _prepare(self, call: Callable[[], Any], device: torch.device) -> tuple[Any, Program | None]:
        """Makes this one call, and a program for the later ones. A failure costs only speed."""
        recording = record(call)
        result = map_tensors(lambda tensor: tensor.detach().clone(), recording.result)
        if not recording.is_repeatable:
            logger.warning("Going on in eager mode, since the operations depend on their values.")
            self.tapes = self.compiles = False

        program: Program | None = None
        if self.compiles:
            logger.info("Compiling an update. The first time, that takes about a minute.")
            try:
                program = Compiled(recording)
            except Exception as error:  # the compiler can fail in any way at all
                logger.warning(
                    "Going on without torch.compile, which failed: %s", _first_line(error)
                )
                self.compiles = False
        try:
            if self.tapes and device.type == "cuda":
                del recording  # with its autograd graph
                program = CudaGraph(program.play if program else call, device)
            elif self.tapes and program is None:
                program = Tape(recording)
                self._recorded_bytes += program.nbytes
        except Exception as error:  # these rest on parts of torch that may change
            logger.warning(
                "Going on without a tape, since recording failed: %s", _first_line(error)
            )
            self.tapes = False
        return result, program


def _first_line(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip() and not line.endswith(":")]
    return lines[0][:300] if lines else type(error).__name__

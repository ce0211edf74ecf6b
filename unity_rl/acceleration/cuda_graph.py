"""Launching all of a call's GPU kernels at once."""

from collections.abc import Callable
from typing import Any

import torch

from unity_rl.acceleration.recording import map_tensors


class CudaGraph:
    def __init__(self, call: Callable[[], Any]) -> None:
        """Capturing runs nothing. The call must have run before, to set its libraries up."""
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._result = map_tensors(torch.Tensor.detach, call())

    def play(self) -> Any:
        self._graph.replay()
        return self._result

"""Launching all of a call's GPU kernels at once."""

from collections.abc import Callable
from typing import Any

import torch

from unity_rl.acceleration.recording import map_tensors


class CudaGraph:
    def __init__(self, call: Callable[[], Any], device: torch.device) -> None:
        """Capturing runs nothing. The call must have run before, to set its libraries up.

        No autograd graph of an earlier call may be alive: it would tie in another stream.
        """
        self._device = device
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream(device)
        with torch.cuda.device(device), torch.cuda.graph(self._graph, stream=stream):
            self._result = map_tensors(torch.Tensor.detach, call())

    def play(self) -> Any:
        with torch.cuda.device(self._device):
            self._graph.replay()
        return self._result

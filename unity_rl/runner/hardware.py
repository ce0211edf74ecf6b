"""Choosing torch's threads and matrix kernels, and whether updates are taped."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from unity_rl.settings.run import RunSettings
from unity_rl.types import Spec

logger = logging.getLogger(__name__)

# Waking another thread costs about as much as this many multiply-adds save.
_WORK_PER_THREAD = 4_000_000
# oneDNN takes longer than MKL to start each product, the small ones of an update too.
_WORK_FOR_ONEDNN = 4_000_000
_MOST_TAPED_IMAGE_VALUES = 250_000  # in a batch
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def choose_tape(settings: RunSettings, name: str, spec: Spec, device: torch.device) -> bool:
    """Whether this behaviour's updates are recorded once and then replayed: see ``tape.py``."""
    if device.type != "cpu":
        obstacle = f"it only speeds up training on a CPU, and 'device' is {device}"
    elif settings.for_behavior(name).algorithm.optimizer != "adam":
        obstacle = "it needs 'algorithm.optimizer' to be adam"  # the others read their counters
    elif settings.tape is None:
        # Large convolutions dwarf what a tape saves, and recording holds on to all their outputs.
        algorithm = settings.for_behavior(name).algorithm
        values = (algorithm.batch_size or 1) * sum(x.size for x in spec.sensors if x.is_image)
        return algorithm.has_keypoints or values <= _MOST_TAPED_IMAGE_VALUES
    else:
        return settings.tape
    if settings.tape:
        logger.warning("'tape' has no effect on '%s': %s.", name, obstacle)
    return False


@dataclasses.dataclass(frozen=True)
class UpdateKernels:
    """How torch computes during a behaviour's updates. By default, as it does between them."""

    threads: int = 1  # at least
    uses_onednn: bool = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.threads > (threads := torch.get_num_threads()):
                stack.callback(torch.set_num_threads, threads)
                torch.set_num_threads(self.threads)
            if self.uses_onednn:
                stack.enter_context(_products_by_onednn())
            yield


def choose_onednn(multiply_adds: int, has_memory: bool) -> bool:
    """An LSTM's steps are many small products."""
    return multiply_adds >= _WORK_FOR_ONEDNN and not has_memory and _onednn_is_faster()


@functools.cache
def _onednn_is_faster() -> bool:
    """Torch multiplies matrices with Intel's MKL, which leaves an AMD's AVX-512 unused."""
    cpu = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    if not (cpu.get("avx512_bf16") and "AMD" in cpu.get("cpu_name", "")):
        return False
    values = 1 + torch.arange(256.0 * 256).view(256, 256) / 2**23  # which need every bit
    with _products_by_onednn():
        return torch.equal(values @ torch.eye(256), values)


@contextlib.contextmanager
def _products_by_onednn() -> Iterator[None]:
    """Torch hands them over only if oneDNN may round to bfloat16. It does so only on a CPU with
    units for that, such as Intel's AMX, and ``_onednn_is_faster`` checks that it does not."""
    products: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        yield
    finally:
        products.fp32_precision = previous


def choose_threads(cores: int, players: int, multiply_adds: int) -> int:
    """The cores that the players leave, but no more than the largest layer can keep busy."""
    return max(1, min(cores - players, multiply_adds // _WORK_PER_THREAD))


def largest_product(policy: torch.nn.Module, spec: Spec) -> int:
    """Roughly, the multiply-adds of the costliest layer for one observation."""
    dense = max(weights.numel() for weights in policy.parameters())
    return max(dense, *(64 * sensor.size * sensor.is_image for sensor in spec.sensors))


def thread_limit() -> int:
    """The fewest that the user has asked for. Call it before a run sets torch's threads."""
    # OpenMP takes a list, whose first number is for the outermost level.
    texts = (os.environ.get(name, "").partition(",")[0].strip() for name in _THREAD_VARIABLES)
    asked = [int(text) for text in texts if text.isdecimal() and int(text)]
    return min([torch.get_num_threads(), *asked])


def usable_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # a container's limit, on Linux
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


@contextlib.contextmanager
def torch_configured(threads: int, seed: int) -> Iterator[None]:
    """Set torch's process-wide state for a run, and give a calling program its own back."""
    previous_threads = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        torch.set_num_threads(threads)
        # Adam's averages for dead units decay into denormals, which CPUs handle very slowly.
        torch.set_flush_denormal(True)
        try:
            yield
        finally:
            torch.set_flush_denormal(False)
            torch.set_num_threads(previous_threads)

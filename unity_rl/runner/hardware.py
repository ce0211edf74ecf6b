"""Choosing torch's device and threads, and whether updates are taped."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from unity_rl.errors import InputError
from unity_rl.settings.run import RunSettings
from unity_rl.types import Spec

logger = logging.getLogger(__name__)

# Waking another thread costs about as much as this many multiply-adds save.
_WORK_PER_THREAD = 8_000_000
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name != "cpu" and int(name.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise InputError(
            f"'device' is {name}, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA devices (NVIDIA GPUs). Use --set device=cpu, or "
            "install a CUDA build of torch."
        )
    return torch.device(name)


def choose_tape(settings: RunSettings, name: str, spec: Spec, device: torch.device) -> bool:
    """Whether this behaviour's updates are recorded once and then replayed: see ``tape.py``."""
    if device.type != "cpu":
        obstacle = f"it only speeds up training on a CPU, and 'device' is {device}"
    elif settings.for_behavior(name).algorithm.optimizer != "adam":
        obstacle = "it needs 'algorithm.optimizer' to be adam"  # the others read their counters
    elif settings.tape is None:
        # Convolutions dwarf what a tape saves, and recording holds on to all their outputs.
        return not any(sensor.is_image for sensor in spec.sensors)
    else:
        return settings.tape
    if settings.tape:
        logger.warning("'tape' has no effect on '%s': %s.", name, obstacle)
    return False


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
def torch_configured(threads: int, seed: int, device: torch.device) -> Iterator[None]:
    """Set torch's process-wide state for a run, and give a calling program its own back."""
    previous_threads = torch.get_num_threads()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        torch.set_num_threads(threads)
        # Adam's averages for dead units decay into denormals, which CPUs handle very slowly.
        torch.set_flush_denormal(True)
        try:
            yield
        finally:
            torch.set_flush_denormal(False)
            torch.set_num_threads(previous_threads)

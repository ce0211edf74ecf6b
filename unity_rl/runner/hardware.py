"""Choosing torch's device and threads, and how updates run."""

import contextlib
import itertools
import logging
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch

from unity_rl.errors import InputError
from unity_rl.settings.algorithms import LearningSettings, OffPolicySettings
from unity_rl.settings.run import RunSettings
from unity_rl.types import Spec

logger = logging.getLogger(__name__)

# Choosing how updates run. The choice follows from the settings and the hardware, never from a
# race, so that a seed gives the same run again.

# Below this many multiply-adds in a critic's largest layer, converting costs more than bf16 saves.
BF16_WORK = 7_000_000
# Compiling takes up to a minute, and saves about half a millisecond over the tape.
UPDATES_TO_REPAY = 120_000
COMPILE_AFTER = 60_000


def choose_tape(settings: RunSettings, name: str, spec: Spec, device: torch.device) -> bool:
    if settings.for_behavior(name).algorithm.optimizer != "adam":  # the others read their counters
        for key in filter(lambda key: getattr(settings, key), ("tape", "compile")):
            logger.warning("'%s' has no effect on '%s': it needs the optimizer adam.", key, name)
        return False
    if settings.tape is not None:
        return settings.tape
    # Convolutions dwarf what a tape saves, and recording holds on to all their outputs.
    return device.type == "cpu" and not any(sensor.is_image for sensor in spec.sensors)


def choose_compile_point(
    settings: RunSettings, name: str, tape: bool, device: torch.device, steps_done: int = 0
) -> int | None:
    """The first update to compile. Unasked, that is late enough for the wait to be small beside
    the time that has passed, however soon the run is then stopped."""
    own = settings.for_behavior(name)
    algorithm = own.algorithm
    if settings.compile is not None:
        return 0 if settings.compile and algorithm.optimizer == "adam" else None
    is_long = (
        isinstance(algorithm, OffPolicySettings)
        and own.max_steps / algorithm.steps_per_update
        >= max(COMPILE_AFTER, steps_done / algorithm.steps_per_update) + UPDATES_TO_REPAY
        and algorithm.layer_norm  # the gain is in fusing this with the activation
    )
    return COMPILE_AFTER if tape and device.type == "cpu" and is_long and has_compiler() else None


def choose_bf16(settings: RunSettings, name: str, device: torch.device) -> bool:
    algorithm = settings.for_behavior(name).algorithm
    if not _has_critics(algorithm):
        if settings.bf16:
            logger.warning(
                "'bf16' has no effect on '%s': it is for SAC, DDPG, TD3 and CACLA.", name
            )
        return False
    if settings.bf16 is not None:
        return settings.bf16
    work = algorithm.batch_size * _largest_layer(algorithm.hidden_sizes)
    return work >= BF16_WORK * (100 if device.type == "cuda" else 1) and has_native_bf16(device)


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def has_compiler() -> bool:
    usual = "cl" if sys.platform == "win32" else "g++"
    # On macOS the compiler is a stub until the developer tools are installed, and opens a dialog.
    return sys.platform != "darwin" and shutil.which(os.environ.get("CXX", usual)) is not None


def _has_critics(settings: LearningSettings) -> bool:
    return isinstance(settings, OffPolicySettings) and settings.name != "dqn"


def _largest_layer(sizes: Sequence[int]) -> int:
    return max((inputs * outputs for inputs, outputs in itertools.pairwise(sizes)), default=0)


# Waking another thread costs about as much as this many multiply-adds save.
_WORK_PER_THREAD = 8_000_000
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name != "cpu" and int(name.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise InputError(
            f"'device' is {name}, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA devices. Use --set device=cpu, or install a CUDA "
            "build of torch."
        )
    return torch.device(name)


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

"""Choosing how updates run. The choice follows from the settings and the hardware, never from a
race, so that a seed gives the same run again."""

import itertools
import logging
import os
import shutil
import sys
from collections.abc import Sequence

import torch

from unity_rl.settings.algorithms import LearningSettings, OffPolicySettings
from unity_rl.settings.run import RunSettings
from unity_rl.steps import Spec

# Below this many multiply-adds in a critic's largest layer, converting costs more than bf16 saves.
BF16_WORK = 7_000_000
# Compiling takes up to a minute, and saves about half a millisecond over the tape.
UPDATES_TO_REPAY = 120_000
COMPILE_AFTER = 60_000

logger = logging.getLogger(__name__)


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

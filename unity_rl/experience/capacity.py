"""How much replay a machine can hold."""

import contextlib
from pathlib import Path

import numpy as np
import psutil

from unity_rl.errors import InputError
from unity_rl.steps import Spec

DEFAULT_ROWS = 1_000_000
DEFAULT_BYTES = 2_400_000_000


def default_capacity(spec: Spec) -> int:
    return min(DEFAULT_ROWS, DEFAULT_BYTES // row_bytes(spec))


def row_bytes(spec: Spec) -> int:
    observations = sum(sensor.size * np.dtype(sensor.dtype).itemsize for sensor in spec.sensors)
    discrete = sum(spec.discrete_branches) + 12 * len(spec.discrete_branches)
    return observations + 4 * spec.continuous_actions + discrete + 46  # links, flags and priority


def refuse_if_too_large(spec: Spec, capacity: int, bytes_taken: int) -> None:
    """``bytes_taken`` is what the replays of other behaviours will grow to."""
    memory, size = psutil.virtual_memory().total, row_bytes(spec)
    with contextlib.suppress(OSError, ValueError):  # a container's limit, on Linux
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if capacity * size + bytes_taken > 0.8 * memory:
        others = f", of which other behaviours take {bytes_taken / 1e9:.1f}" if bytes_taken else ""
        raise InputError(
            f"A replay of {capacity:,} steps needs {capacity * size / 1e9:,.1f} GB, and this "
            f"machine has {memory / 1e9:.1f} GB{others}. Set algorithm.replay_size to "
            f"{memory // 2 // size // (1 + bool(bytes_taken))} or less."
        )

"""Reading what a scene reports through the statistics side channel."""

import contextlib
import struct
from typing import Final

from unity_rl.bridge.channels import STATISTICS_CHANNEL, split_frames
from unity_rl.steps import Statistic

_AGGREGATIONS: Final = ("mean", "latest", "sum", "histogram")


def read_statistics(frames: bytes) -> list[Statistic]:
    """Other channels and malformed messages are skipped."""
    statistics = []
    for payload in (each for key, each in split_frames(frames) if key == STATISTICS_CHANNEL):
        with contextlib.suppress(struct.error, IndexError):
            length = min(struct.unpack_from("<I", payload)[0], len(payload))
            name, value, kind = struct.unpack_from(f"<{length}sfI", payload, 4)
            if name:
                text = name.decode(errors="replace")
                statistics.append(Statistic(text, value, _AGGREGATIONS[kind]))
    return statistics

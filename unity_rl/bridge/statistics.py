"""Reading what a scene reports through the statistics side channel."""

import contextlib
import math
import struct
from typing import Final

from unity_rl.bridge.channels import STATISTICS_CHANNEL, split_frames
from unity_rl.steps import Statistic

MAX_NAME_BYTES = 256
_AGGREGATIONS: Final = ("mean", "latest", "sum", "histogram")


def read_statistics(frames: bytes) -> list[Statistic]:
    """Other channels, malformed messages and values that are not finite are skipped."""
    statistics = []
    for payload in (each for key, each in split_frames(frames) if key == STATISTICS_CHANNEL):
        with contextlib.suppress(struct.error, IndexError):
            length = min(struct.unpack_from("<I", payload)[0], len(payload))
            name, value, kind = struct.unpack_from(f"<{length}sfI", payload, 4)
            if name and math.isfinite(value):
                text = name[:MAX_NAME_BYTES].decode(errors="replace")
                statistics.append(Statistic(text, value, _AGGREGATIONS[kind]))
    return statistics

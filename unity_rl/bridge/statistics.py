"""Reading what a scene reports through the statistics side channel."""

import contextlib
import math
import struct
import uuid
from collections.abc import Iterator
from typing import Final

from unity_rl.steps import Statistic

MAX_NAME_BYTES = 256
_CHANNEL = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
_FRAME_HEADER = struct.Struct("<16sI")
_AGGREGATIONS: Final = ("mean", "latest", "sum", "histogram")


def read_statistics(frames: bytes) -> list[Statistic]:
    """Other channels, malformed messages and values that are not finite are skipped."""
    statistics = []
    for payload in _payloads(frames):
        with contextlib.suppress(struct.error, IndexError):
            length = min(struct.unpack_from("<I", payload)[0], len(payload))
            name, value, kind = struct.unpack_from(f"<{length}sfI", payload, 4)
            if name and math.isfinite(value):
                text = name[:MAX_NAME_BYTES].decode(errors="replace")
                statistics.append(Statistic(text, value, _AGGREGATIONS[kind]))
    return statistics


def _payloads(frames: bytes) -> Iterator[bytes]:
    position = 0
    while position + _FRAME_HEADER.size <= len(frames):
        channel, size = _FRAME_HEADER.unpack_from(frames, position)
        position += _FRAME_HEADER.size + size
        if channel == _CHANNEL:
            yield frames[position - size : position]

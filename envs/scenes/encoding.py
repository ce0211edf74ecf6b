"""A scene's entries as the bytes that Unity would send, joined from prepared pieces."""

import functools
import struct
import zlib
from collections import defaultdict

import numpy as np

from ..messages import OK
from ..settings import PICTURE_CHANNEL
from ..wire import field, varint
from .scene import Entries, ExampleScene
from .sensors import Sensor

_DIMENSION_PROPERTIES = {1: [1], 2: [4, 1], 3: [1, 2, 2]}  # 1 none, 2 spatial, 4 variable size
_HEADER = field(1, field(1, OK))
_REWARD, _GROUP_REWARD = (field(number, 0.0)[:1] for number in (7, 15))
_pack_float = struct.Struct("<f").pack
_number = functools.lru_cache(4096)(field)


class Encoder:
    def __init__(self, scene: ExampleScene) -> None:
        teams = sorted(set(scene.teams))
        self.behaviors = [f"{scene.name}?team={team}" for team in scene.teams] * scene.areas
        self._groups = [
            field(14, 1 + area * len(teams) + teams.index(team)) if scene.has_groups else b""
            for area in range(scene.areas)
            for team in scene.teams
        ]
        self._sensors = [_SensorEncoder(sensor, scene) for sensor in scene.sensors]

    def message(self, batches: list[Entries], side_channel: bytes = b"") -> bytes:
        """A UnityMessageProto. As in any protobuf, a field that is zero is left out."""
        lists: dict[str, list[bytes]] = defaultdict(list)
        for batch in batches:
            ending = b"\x40\x01" * batch.done + b"\x48\x01" * batch.interrupted
            masks = [b""] * len(batch.agents)
            if batch.forbidden is not None:
                masks = [_sized(11, row.tobytes()) for row in batch.forbidden.astype(bool)]
            numbers = batch.agents, batch.ids, batch.rewards, batch.group_rewards
            for agent, agent_id, reward, group_reward, mask, *observations in zip(
                *(column.tolist() for column in numbers),
                masks,
                *(
                    sensor.encode(values, batch.agents.tolist())
                    for sensor, values in zip(self._sensors, batch.observations, strict=True)
                ),
                strict=True,
            ):
                pieces = (
                    _REWARD + _pack_float(reward) if reward else b"",
                    ending,
                    _number(10, agent_id) if agent_id else b"",
                    mask,
                    *observations,
                    self._groups[agent],
                    _GROUP_REWARD + _pack_float(group_reward) if group_reward else b"",
                )
                entry = b"".join(pieces)
                lists[self.behaviors[agent]] += _prefix(1, len(entry)), entry
        output = b"".join(
            _sized(2, _sized(1, name.encode()) + _sized(2, b"".join(entries)))
            for name, entries in lists.items()
        )
        if side_channel:
            output += _sized(3, side_channel)
        return _HEADER + _sized(2, _sized(1, output))


def picture_message(pictures: list[np.ndarray], frame_rate: float) -> bytes:
    """For the side channel: the rate, the height and the width, and then each picture's bytes."""
    payload = struct.pack("<fii", frame_rate, *pictures[0].shape[:2]) + np.stack(pictures).tobytes()
    return PICTURE_CHANNEL.bytes_le + struct.pack("<i", len(payload)) + payload


class _SensorEncoder:
    def __init__(self, sensor: Sensor, scene: ExampleScene) -> None:
        self._is_picture = len(sensor.shape) == 3
        by_team = [self._around(sensor, name) for name in scene.team_names]
        self._by_agent = [by_team[team % len(by_team)] for team in scene.teams] * scene.areas

    def _around(self, sensor: Sensor, team: str) -> tuple[bytes, bytes]:
        """What comes before the values, and what comes after them."""
        shape = sensor.sent_shape
        before = field(1, b"".join(map(varint, shape)))
        after = field(6, bytes(_DIMENSION_PROPERTIES[len(shape)]))
        after += field(7, 1) * sensor.is_goal + field(8, sensor.sent_name.format(team=team))
        if self._is_picture:
            return before + field(2, 1), after
        size = 4 * int(np.prod(shape))
        blank = field(13, before + field(4, field(1, bytes(size))) + after)
        return blank[: -size - len(after)], after

    def encode(self, values: np.ndarray, agents: list[int]) -> list[bytes]:
        around = [self._by_agent[agent] for agent in agents]
        if self._is_picture:
            return [
                _sized(13, before + _sized(3, files) + after)
                for (before, after), files in zip(around, _pngs(values), strict=True)
            ]
        data = values.astype("<f4", copy=False).tobytes()
        size = len(data) // len(values)
        return [
            before + data[start : start + size] + after
            for (before, after), start in zip(around, range(0, len(data), size), strict=True)
        ]


def _pngs(pictures: np.ndarray) -> list[bytes]:
    """For each picture, one file for every three channels. Pillow takes several times as long."""
    count, channels, height, width = pictures.shape
    lines = np.zeros((count, -(-channels // 3), height, 1 + 3 * width), np.uint8)  # 0: no filter
    for channel in range(channels):
        lines[:, channel // 3, :, 1 + channel % 3 :: 3] = pictures[:, channel]
    start = b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR" + struct.pack(">IIBB3x", width, height, 8, 2))
    end = _chunk(b"IEND")
    return [
        b"".join(start + _chunk(b"IDAT" + zlib.compress(file, 1)) + end for file in files)
        for files in lines
    ]


def _chunk(content: bytes) -> bytes:
    return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))


def _sized(number: int, content: bytes) -> bytes:
    return _prefix(number, len(content)) + content


@functools.lru_cache(4096)
def _prefix(number: int, size: int) -> bytes:
    return varint(number << 3 | 2) + varint(size)

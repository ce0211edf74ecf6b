"""Protobuf's wire format by field number, where we lack the schema or the library is too slow."""

import struct
from collections import defaultdict

import numpy as np

_VARINT, _SIZED, _FLOAT = 0, 2, 5


def field(number: int, value: int | float | str | bytes) -> bytes:
    """A nested message, or a packed list, is given as its bytes."""
    if isinstance(value, float):
        return varint(number << 3 | _FLOAT) + struct.pack("<f", value)
    if isinstance(value, int):
        return varint(number << 3 | _VARINT) + varint(value % 2**64)
    content = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | _SIZED) + varint(len(content)) + content


def floats(values: np.ndarray) -> bytes:
    return values.astype("<f4").tobytes()


class Fields:
    """One message that has been read. A field that is absent has its default."""

    def __init__(self, data: bytes) -> None:
        self._values: dict[int, list] = defaultdict(list)
        position = 0
        while position < len(data):
            tag, position = _read_varint(data, position)
            size, position = (4, position) if tag & 7 == _FLOAT else _read_varint(data, position)
            if tag & 7 == _VARINT:
                self._values[tag >> 3].append(size)
            else:
                self._values[tag >> 3].append(data[position : position + size])
                position += size

    def __contains__(self, number: int) -> bool:
        return bool(self._values[number])

    def integer(self, number: int) -> int:
        return self._values[number][-1] if number in self else 0

    def content(self, number: int) -> bytes:
        return b"".join(self._values[number])

    def reals(self, number: int) -> np.ndarray:
        return np.frombuffer(self.content(number), "<f4")

    def message(self, number: int) -> "Fields":
        return Fields(self.content(number))

    def messages(self, number: int) -> list["Fields"]:
        return list(map(Fields, self._values[number]))


def varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[position] & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if data[position - 1] < 0x80:
            return value, position

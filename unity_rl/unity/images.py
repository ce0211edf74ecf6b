"""Cameras and grids, from the forms that Unity sends them in to [channels, height, width]."""

import functools
import io
import itertools
import re
import struct
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from unity_rl.types import Sensor

CHANNELS_FIRST, _CHANNELS_LAST = [1, 2, 2], [2, 2, 1]  # dimension properties
_PNG_SIGNATURE_BYTES = 8
_CHUNK_HEADER = struct.Struct(">I4s")  # length and type
_CHUNK_FRAME_BYTES = 12  # length, type and checksum
_MOST_PIXEL_VALUES = 2**26
_REMEMBERED_BYTES = 8 * 1024**2
_BYTES_PER_RECORD = 300  # that Python needs to remember one image, whatever its size


class BadImageError(Exception):
    pass


class _PngDecoder(threading.local):
    """FFmpeg's, one for each thread. On small images Pillow takes about four times as long.

    It remembers the latest files, since a stacked camera sends each frame several times, and many
    layers of a grid sensor are empty.
    """

    def __init__(self) -> None:
        self.codec: Any = None
        self._latest: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._latest_bytes = 0

    def planes(self, file: bytes, height: int, width: int) -> np.ndarray:
        """[3, height, width], which must not be changed."""
        planes = self._latest.get(file)
        if planes is None:
            planes = self._decode(file, height, width)
            self._remember(file, planes)
        else:
            self._latest.move_to_end(file)
            _check_size(planes.shape[1:], height, width)
        return planes

    def _remember(self, file: bytes, planes: np.ndarray) -> None:
        planes.flags.writeable = False
        self._latest[file] = planes
        self._latest_bytes += len(file) + planes.nbytes + _BYTES_PER_RECORD
        while self._latest_bytes > _REMEMBERED_BYTES:
            file, planes = self._latest.popitem(last=False)
            self._latest_bytes -= len(file) + planes.nbytes + _BYTES_PER_RECORD

    def _decode(self, file: bytes, height: int, width: int) -> np.ndarray:
        import av  # which a scene without images need not wait for

        if self.codec is None:
            self.codec = av.CodecContext.create("png", "r")
            self.codec.thread_count = 1  # more would hold frames back
            self.codec.options = {
                "max_pixels": str(_MOST_PIXEL_VALUES),
                "discard_damaged_percentage": "0",  # or missing rows would be an earlier image's
            }
        packet = av.Packet(file)
        packet.is_keyframe = True  # or it is read as a change to the image before it
        try:
            (frame,) = self.codec.decode(packet)
        except (av.FFmpegError, ValueError) as error:
            raise BadImageError("its data is not a readable PNG") from error
        _check_size((frame.height, frame.width), height, width)
        if frame.format.name != "rgb24":
            frame = frame.reformat(format="rgb24")
        pixels = frame.planes[0]  # on a small image, to_ndarray would take as long as the decoding
        strides = 1, pixels.line_size, 3
        return np.ndarray((3, height, width), np.uint8, pixels, 0, strides).copy()


def _check_size(found: tuple[int, ...], height: int, width: int) -> None:
    if found != (height, width):
        raise BadImageError(f"its PNG is {found[1]} wide and {found[0]} high")


_PNG_DECODER = _PngDecoder()


def image_shape(observation: Any, package_version: str) -> tuple[int, int, int]:
    """Packages from 3.0 on declare channels first and earlier ones last, under one protocol."""
    first, second, third = observation.shape
    if not 0 < first * second * third <= _MOST_PIXEL_VALUES:
        raise BadImageError(f"an image must hold 1 to {_MOST_PIXEL_VALUES:,} values")
    as_declared, reordered = (first, second, third), (third, first, second)
    if observation.compression_type:
        size = _open(observation.compressed_data, "PNG").size[::-1]
        if (size == as_declared[1:]) != (size == reordered[1:]):
            return as_declared if size == as_declared[1:] else reordered
    properties = list(observation.dimension_properties)
    if properties in (CHANNELS_FIRST, _CHANNELS_LAST):
        return as_declared if properties == CHANNELS_FIRST else reordered
    major = re.match(r"\d{1,9}", package_version)
    return as_declared if major and int(major[0]) >= 3 else reordered


def package_order(package_version: str) -> str:
    """The order in which a package writes an uncompressed image.

    From 3.0 to 4.0.0 it is height, width, channel, although the shape is declared channels first.
    """
    release = tuple(map(int, re.findall(r"\d{1,9}", package_version.partition("-")[0])))
    return "chw" if release >= (4, 0, 1) else "hwc"


def choose_order(setting: str, package_version: str) -> str:
    """``setting`` is ``float_image_order``."""
    return package_order(package_version) if setting == "auto" else setting


def order_matters(sensor: Sensor) -> bool:
    """Whether it is an uncompressed image, of several channels and several pixels."""
    return sensor.is_image and sensor.dtype == "float32" and 1 < sensor.shape[0] < sensor.size


def arrange_floats(values: np.ndarray, shape: Sequence[int], order: str) -> np.ndarray:
    """[entries, ...] in wire order to [entries, channels, height, width]."""
    channels, height, width = shape
    if order == "chw":
        return values.reshape(-1, channels, height, width)
    return np.ascontiguousarray(values.reshape(-1, height, width, channels).transpose(0, 3, 1, 2))


def decode_pngs(data: bytes, mapping: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """Joined RGB PNG files as bytes in [channels, height, width]. The result may be read-only."""
    channels, height, width = shape
    needed = len(mapping) or (3 if channels == 1 else channels)
    files = itertools.islice(_split_pngs(data), (needed + 2) // 3)
    decoded = [_PNG_DECODER.planes(file, height, width) for file in files]
    sources = _sources(tuple(mapping), channels, 3 * len(decoded))
    planes = decoded[0] if len(decoded) == 1 else np.concatenate(decoded)
    if sources is None:
        return planes[:channels]
    image = np.empty(shape, np.uint8)
    for channel, places in enumerate(sources):
        image[channel] = _mean([planes[place] for place in places])
    return image


@functools.lru_cache(maxsize=64)
def _sources(mapping: tuple[int, ...], channels: int, planes: int) -> list[list[int]] | None:
    """The decoded planes that each channel is the mean of, or None if it is simply its own."""
    targets = (mapping or ((0, 0, 0) if channels == 1 else range(channels)))[:planes]
    sources: list[list[int]] = [[] for _ in range(channels)]
    for place, target in enumerate(targets):
        if 0 <= target < channels:
            sources[target].append(place)
    if not all(sources):
        raise BadImageError(f"its {planes} PNG channels do not fill its {channels}")
    return None if sources == [[channel] for channel in range(channels)] else sources


def _mean(planes: list[np.ndarray]) -> np.ndarray:
    if len(planes) == 1:
        return planes[0]
    if len(planes) == 3:  # a grey camera. Adding 1 rounds a third to the nearest number.
        return (planes[0].astype(np.uint16) + planes[1] + planes[2] + 1) // 3
    return np.mean(planes, axis=0).round()


def decode_picture(file: bytes, shape: Sequence[int]) -> np.ndarray:
    """A legacy build's JPEG or PNG as bytes in [channels, height, width]."""
    image = _open(file, "JPEG", "PNG")
    if image.size != (shape[2], shape[1]):
        raise BadImageError(f"its picture is {image.width} wide and {image.height} high")
    try:
        pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except (OSError, SyntaxError, ValueError) as error:
        raise BadImageError(f"its {image.format} is damaged ({error})") from error
    planes = pixels.transpose(2, 0, 1)
    return planes if shape[0] == 3 else planes.mean(axis=0, keepdims=True).round().astype(np.uint8)


def _split_pngs(data: bytes) -> Iterator[bytes]:
    """Walks the chunks, since pixel data can happen to hold the bytes of a marker."""
    start, position = 0, _PNG_SIGNATURE_BYTES
    while position + _CHUNK_HEADER.size <= len(data):
        length, kind = _CHUNK_HEADER.unpack_from(data, position)
        position += length + _CHUNK_FRAME_BYTES
        if kind == b"IEND":
            yield data[start:position]
            start, position = position, position + _PNG_SIGNATURE_BYTES


def _open(file: bytes, *formats: str) -> Image.Image:
    try:
        return Image.open(io.BytesIO(file), formats=formats)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise BadImageError(f"its data is not a readable {' or '.join(formats)}") from error

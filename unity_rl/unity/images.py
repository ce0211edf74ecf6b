"""Cameras and grids, from the forms that Unity sends them in to [channels, height, width]."""

import io
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from unity_rl.types import Sensor

CHANNELS_FIRST, _CHANNELS_LAST = [1, 2, 2], [2, 2, 1]  # dimension properties
_PNG_SIGNATURE_BYTES = 8
_CHUNK_FRAME_BYTES = 12  # length, type and checksum
_MOST_PIXEL_VALUES = 2**26


class BadImageError(Exception):
    pass


class _PngDecoder(threading.local):
    """FFmpeg's, one for each thread. On small images Pillow takes about four times as long."""

    codec: Any = None

    def pixels(self, file: bytes, height: int, width: int) -> np.ndarray:
        """[height, width, 3]"""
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
        if (frame.height, frame.width) != (height, width):
            raise BadImageError(f"its PNG is {frame.width} wide and {frame.height} high")
        return frame.to_ndarray(format="rgb24")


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
    """Joined RGB PNG files as bytes in [channels, height, width]."""
    channels, height, width = shape
    if not mapping:
        mapping = [0, 0, 0] if channels == 1 else range(channels)
    planes: list[np.ndarray] = []
    for file in _split_pngs(data):
        planes.extend(_PNG_DECODER.pixels(file, height, width).transpose(2, 0, 1))
        if len(planes) >= len(mapping):
            break

    sources: list[list[np.ndarray]] = [[] for _ in range(channels)]
    for plane, target in zip(planes, mapping, strict=False):
        if 0 <= target < channels:
            sources[target].append(plane)
    if not all(sources):
        raise BadImageError(f"its {len(planes)} PNG channels do not fill its {channels}")
    means = [each[0] if len(each) == 1 else np.mean(each, axis=0).round() for each in sources]
    return np.array(means, np.uint8)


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
    while position < len(data):
        kind = data[position + 4 : position + 8]
        position += int.from_bytes(data[position : position + 4]) + _CHUNK_FRAME_BYTES
        if kind == b"IEND":
            yield data[start:position]
            start, position = position, position + _PNG_SIGNATURE_BYTES


def _open(file: bytes, *formats: str) -> Image.Image:
    try:
        return Image.open(io.BytesIO(file), formats=formats)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise BadImageError(f"its data is not a readable {' or '.join(formats)}") from error

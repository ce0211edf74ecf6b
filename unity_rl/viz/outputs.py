"""Where frames go: a video, PNG files or a window.

Each output imports its library only when it is asked for.
"""

import contextlib
import logging
import math
import os
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from unity_rl import windows
from unity_rl.errors import InputError, RunError, StoppedError
from unity_rl.storage.folder import replacing

logger = logging.getLogger(__name__)

_LONGEST_SIDE = 8192  # in pixels; H.264's highest level goes little further


class VideoFormat(NamedTuple):
    codec: str
    pixel_format: str
    fastest_rate: float


VIDEO_FORMATS = {
    ".mp4": VideoFormat("libx264", "yuv420p", 240),
    # A GIF counts in hundredths of a second, and browsers show a frame of one for ten.
    ".gif": VideoFormat("gif", "pal8", 50),
}


class Frame(NamedTuple):
    episode: int  # from 1
    step: int  # from 0
    pixels: np.ndarray  # [height, width, 3] bytes
    rate: float  # frames a second, at normal speed


class Output(Protocol):
    def add(self, frame: Frame) -> None: ...

    def close(self) -> None: ...


class Video:
    """Encoded as the frames come, so that a long one takes no memory."""

    def __init__(self, path: Path) -> None:
        import av

        self._av: Any = av
        self._path = path
        self._format = VIDEO_FORMATS[path.suffix.lower()]
        self._stream: Any = None
        self._given = self._written = 0
        self._files = contextlib.ExitStack()
        with _writing(path, InputError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = self._files.enter_context(replacing(path))
        # Given a file and not a name, FFmpeg cannot take a path for a network address.
        self._container: Any = av.open(file, "w", format=path.suffix.lower()[1:])

    def add(self, frame: Frame) -> None:
        rate = min(frame.rate, self._format.fastest_rate)
        self._given += 1
        if (self._given - 1) * rate < self._written * frame.rate:  # skipped, to keep normal speed
            return
        with self._encoding():
            self._stream = self._stream or self._add_stream(rate, frame.pixels.shape[:2])
            size = self._stream.codec_context.width, self._stream.codec_context.height
            image = Image.fromarray(frame.pixels).resize(size, Image.Resampling.NEAREST)
            picture = (
                self._with_palette(image)
                if self._format.codec == "gif"
                else self._av.VideoFrame.from_image(image)
            )
            self._container.mux(self._stream.encode(picture))
        self._written += 1

    def close(self) -> None:
        # An exception keeps ``replacing`` from putting an empty file in an earlier one's place.
        with contextlib.suppress(EOFError), self._encoding(), self._files, self._container:
            if not self._written:
                raise EOFError
            self._container.mux(self._stream.encode(None))
        if self._written:
            logger.info("Wrote %s", self._path)

    def _add_stream(self, rate: float, size: tuple[int, ...]) -> Any:
        fraction = Fraction(rate).limit_denominator(100)
        stream = self._container.add_stream(self._format.codec, rate=fraction)
        sides = (math.ceil(side / max(1, max(size) / _LONGEST_SIDE)) for side in size)
        codec = stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in sides)  # H.264 needs even sides
        codec.pix_fmt = self._format.pixel_format
        return stream

    @contextlib.contextmanager
    def _encoding(self) -> Iterator[None]:
        try:
            with _writing(self._path, RunError):
                yield
        except self._av.FFmpegError as error:
            raise RunError(
                f"Cannot encode {self._path}: {error}. Use --frames DIR to get the pictures."
            ) from error

    def _with_palette(self, image: Image.Image) -> Any:
        """FFmpeg's own palette is a fixed one, which turns flat colours into speckle."""
        indexed = image.quantize(255, Image.Quantize.FASTOCTREE)  # one is left for "unchanged"
        colours = np.array(indexed.getpalette(), np.uint8).reshape(-1, 3)[:255]
        palette = np.zeros((256, 4), np.uint8)  # alpha, red, green, blue
        palette[: len(colours), 0], palette[: len(colours), 1:] = 255, colours
        return self._av.VideoFrame.from_ndarray((np.asarray(indexed), palette), format="pal8")


class FrameFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0
        with _writing(folder, InputError):
            folder.mkdir(parents=True, exist_ok=True)

    def add(self, frame: Frame) -> None:
        path = self._folder / f"episode-{frame.episode:03d}" / f"step-{frame.step:05d}.png"
        with _writing(path, RunError):
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(frame.pixels).save(path, compress_level=1)
        self._count += 1

    def close(self) -> None:
        if self._count:
            logger.info("Wrote %d frames to %s", self._count, self._folder)


def write_picture(pixels: np.ndarray, path: Path) -> None:
    with _writing(path, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


class Window:
    """Paces the frames, and so the environment, at normal speed."""

    def __init__(self, title: str) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        import pygame

        self._pygame: Any = pygame
        self._title = title
        self._screen: Any = None
        self._clock = pygame.time.Clock()

    def add(self, frame: Frame) -> None:
        pygame, size = self._pygame, frame.pixels.shape[1::-1]
        if self._screen is None or self._screen.get_size() != size:
            try:
                pygame.display.init()
                self._screen = pygame.display.set_mode(size)
            except pygame.error as error:
                raise InputError(f"Cannot open a window: {error}. Use --video FILE.") from error
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise StoppedError("The window was closed.")
        pygame.display.set_caption(f"{self._title}: episode {frame.episode}, step {frame.step}")
        self._screen.blit(pygame.surfarray.make_surface(frame.pixels.swapaxes(0, 1)), (0, 0))
        pygame.display.flip()
        self._clock.tick(frame.rate)

    def close(self) -> None:
        self._pygame.display.quit()


@contextlib.contextmanager
def _writing(path: Path, kind: type[InputError | RunError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = windows.explained(error, "Choose another place.")
        raise kind(f"Cannot write {path}: {problem}") from error

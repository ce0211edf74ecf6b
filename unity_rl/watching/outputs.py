"""Where frames go. Each output imports its library only when it is asked for."""

import contextlib
import logging
import os
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from unity_rl.errors import InputError, RunError, StoppedError

VIDEO_CODECS = {".mp4": ("libx264", "yuv420p"), ".gif": ("gif", "pal8")}

logger = logging.getLogger(__name__)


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
        self._partial = path.with_name(f"{path.name}.partial")
        self._stream: Any = None
        with _writing(path, InputError):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._partial.open("wb")
        # Given a file and not a name, FFmpeg cannot take a path for a network address.
        self._container: Any = av.open(self._file, "w", format=path.suffix.lower()[1:])

    def add(self, frame: Frame) -> None:
        codec, pixel_format = VIDEO_CODECS[self._path.suffix.lower()]
        if self._stream is None:
            rate = Fraction(frame.rate).limit_denominator(100)
            self._stream = self._container.add_stream(codec, rate=rate)
            # H.264 needs even sides.
            self._stream.height, self._stream.width = (n + n % 2 for n in frame.pixels.shape[:2])
            self._stream.pix_fmt = pixel_format
        image = Image.fromarray(frame.pixels).resize(
            (self._stream.width, self._stream.height), Image.Resampling.NEAREST
        )
        with _writing(self._path, RunError):
            picture = (
                self._with_palette(image)
                if codec == "gif"
                else self._av.VideoFrame.from_image(image)
            )
            self._container.mux(self._stream.encode(picture))

    def close(self) -> None:
        try:
            with _writing(self._path, RunError):
                with self._file, self._container:
                    if self._stream is not None:
                        self._container.mux(self._stream.encode(None))
                if self._stream is not None:
                    self._partial.replace(self._path)
                    logger.info("Wrote %s", self._path)
        finally:
            self._partial.unlink(missing_ok=True)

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
        raise kind(f"Cannot write {path}: {error.strerror}. Choose another place.") from error

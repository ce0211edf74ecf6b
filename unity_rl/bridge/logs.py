"""Players' log files, which keep their start and their end and stay within a limit."""

import contextlib
import logging
import os
import sys
import threading
from pathlib import Path
from typing import BinaryIO

from unity_rl.bridge.builds import engine_version

MOST_BYTES = 5 * 1024**2
_START_BYTES = 1024**2
_END_BYTES = 2 * 1024**2  # what is left of the end just after a cut
_CUT = b"\n[unity-rl has cut the middle out of this log, to keep it from filling the disk.]\n"
_READ_BYTES = 64 * 1024
_WATCH_SECONDS = 0.1
_TAIL_LINES = 20
_TAIL_BYTES = 4096

logger = logging.getLogger(__name__)


def standard_output_argument(program: Path, platform: str = sys.platform) -> str | None:
    """The value of ``-logFile`` that sends this build's log to its standard output, if one does.

    A file that Unity holds open stays long: it writes on at its old position. Any other program,
    such as a script that starts the game, is given the file's path.
    """
    if (version := engine_version(program)) is None:
        return None
    if version >= 2019:  # since then, "-" means that on every system
        return "-"
    return None if platform == "win32" else "/dev/stdout"


def make_log_folder(folder: Path) -> None:
    """A run may have come from anyone, so a link in its place is replaced and not followed."""
    with contextlib.suppress(OSError):
        folder.readlink()  # which finds Windows' junctions too
        folder.unlink()
        logger.warning("%s was a link. It is now a folder, so that logs stay in the run.", folder)
    folder.mkdir(parents=True, exist_ok=True)


def create_log(path: Path) -> BinaryIO:
    """A new file, even where a link had that name."""
    path.unlink(missing_ok=True)
    return path.open("x+b", buffering=0)


def shorten(file: BinaryIO) -> None:
    """Cut the middle out of one that is too long, and go to its end."""
    if file.seek(0, os.SEEK_END) > MOST_BYTES:
        file.seek(-_END_BYTES, os.SEEK_END)
        _, gap, end = file.read().rpartition(b"\0")
        if gap:  # which a writer left by going on at its old position after the last cut
            file.seek(_START_BYTES + len(_CUT))
            end = (file.read(_END_BYTES).rstrip(b"\0") + end)[-_END_BYTES:]
        file.seek(_START_BYTES)
        file.write(_CUT + end)
        file.truncate()


class LogWriter:
    """Copies a stream to a log on a thread of its own, and closes both at the stream's end."""

    def __init__(self, source: BinaryIO, path: Path) -> None:
        self.path = path
        self._end = b""  # errors show it even when the disk is full
        self._file: BinaryIO | None = None
        try:
            self._file = create_log(path)
        except OSError as error:
            logger.warning("Cannot write %s: %s. The player runs without it.", path, error.strerror)
        self._thread = threading.Thread(target=self._copy, args=(source,), daemon=True)
        self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        self._thread.join(seconds)

    def tail(self) -> str:
        return _last_lines(self._end)

    def _copy(self, source: BinaryIO) -> None:
        with source, self._file or contextlib.nullcontext():
            while chunk := source.read(_READ_BYTES):
                self._end = (self._end + chunk)[-_TAIL_BYTES:]
                if self._file:
                    with contextlib.suppress(OSError):  # a player whose pipe is not read freezes
                        self._file.write(chunk)
                        shorten(self._file)


class LogTrimmer:
    """Cuts a log that the player writes itself. The gap that this leaves takes no room on the
    disk, and goes at ``close``. Windows would fill it in, so there the only cut is the last."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join()
        self._cut()

    def _watch(self) -> None:
        while sys.platform != "win32" and not self._is_closed.wait(_WATCH_SECONDS):
            with contextlib.suppress(OSError):
                if 512 * self._path.stat().st_blocks > MOST_BYTES:
                    self._cut()

    def _cut(self) -> None:
        with contextlib.suppress(OSError), self._path.open("r+b") as file:
            shorten(file)


def read_tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return _last_lines(file.read(_TAIL_BYTES))
    except OSError:
        return ""


def _last_lines(content: bytes) -> str:
    lines = content.replace(b"\0", b"").decode(errors="replace").splitlines()
    return "\n".join([f"    {line}" for line in lines if line.strip()][-_TAIL_LINES:])

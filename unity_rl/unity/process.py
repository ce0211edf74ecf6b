"""A player's operating-system process, and its log, which is kept to a few megabytes."""

import contextlib
import logging
import mmap
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, BinaryIO

import psutil

from unity_rl.errors import InputError
from unity_rl.unity.builds import engine_version
from unity_rl.unity.watchdog import Watchdog, detached, kill_tree

logger = logging.getLogger(__name__)

LOG_NAME = re.compile(r"Player-\d+(-failed)?\.(log|out)")
MAX_LOG_BYTES = 5 * 1024**2
_START_BYTES = 1024**2
_END_BYTES = 2 * 1024**2  # what is left of the end just after a cut
_CUT = b"\n[unity-rl has cut the middle out of this log, to keep it from filling the disk.]\n"
_READ_BYTES = 64 * 1024
_WATCH_SECONDS = 0.1
_TAIL_LINES = 20
_TAIL_BYTES = 4096
_LAST_OUTPUT_SECONDS = 2.0  # something that the player started may keep its output open


class PlayerProcess:
    def __init__(
        self,
        program: Sequence[str],
        user_arguments: Sequence[str],
        port: int,
        log: Path,
        watchdog: Watchdog,
        graphics: bool,
        variables: Mapping[str, str],
    ) -> None:
        """``variables`` are added to its environment."""
        self.has_graphics = graphics
        command = [*program]
        if not graphics:
            command += ["-nographics", "-batchmode"]
        command += ["--mlagents-port", str(port)]
        if not any(each.partition("=")[0] == "--port" for each in user_arguments):
            command += ["--port", str(port)]  # what builds up to API-10 look for
        lowered = [argument.lower() for argument in user_arguments]
        self._log = log = log.absolute()
        self._own_log: Path | None = None  # a file that the player writes itself
        if "-logfile" in lowered[:-1]:
            chosen = user_arguments[lowered.index("-logfile") + 1]
            self._own_log = None if chosen in ("-", "/dev/stdout") else Path(chosen)
        elif argument := standard_output_argument(Path(command[0])):
            command += ["-logFile", argument]
        else:
            log.unlink(missing_ok=True)  # it may be a link
            self._own_log = log
            command += ["-logFile", str(log)]
        command += user_arguments

        self._watchdog = watchdog
        try:
            self._process = psutil.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                env={**_environment(), **variables},
                **detached(),
            )
        except OSError as error:
            raise InputError(
                f"Cannot start {command[0]}: {error.strerror}. Check that it is a complete "
                "Unity build for this operating system and processor."
            ) from error
        watchdog.watch(self._process.pid)
        # The loader and the crash handler write to the console, before and after Unity's own log.
        console = log.with_suffix(".out") if self._own_log else log
        self._console = LogWriter(self._process.stdout, console)
        self._trimmer = LogTrimmer(log) if self._own_log == log else None

    def exit_description(self, wait: float = 0.0) -> str | None:
        """How the process ended, or None while it runs."""
        code = self._process.poll()
        if code is None and wait:
            with contextlib.suppress(psutil.TimeoutExpired):
                code = self._process.wait(wait)
        if code is None:
            return None
        if code < 0:
            names = {member.value: member.name for member in signal.Signals}
            return f"was killed by signal {-code} ({names.get(-code, 'unnamed')})"
        return f"exited with code {code}" + (f" (0x{code:X})" if code > 255 else "")

    def log_tail(self) -> str:
        if self._process.poll() is not None:
            self._console.wait(_LAST_OUTPUT_SECONDS)
        tails = []
        if self._own_log:
            with contextlib.suppress(OSError), self._own_log.open("rb") as file:
                tails.append((self._own_log, read_tail(file)))
        tails.append((self._console.path, self._console.tail()))
        shown = [f"The end of {path}:\n{tail}" for path, tail in tails if tail]
        return "\n".join(shown) or f"It wrote nothing to {self._own_log or self._log}."

    def set_log_aside(self) -> Path | None:
        """Keep a closed player's log from the next launch, which would overwrite it."""
        kept = self._log.with_stem(f"{self._log.stem}-failed")
        if self._own_log:
            with contextlib.suppress(OSError):
                self._console.path.replace(kept.with_suffix(".out"))
        try:
            if self._own_log and self._own_log != self._log:  # the user's file stays where it is
                LogWriter(self._own_log.open("rb"), kept).wait()
            else:
                self._log.replace(kept)
        except OSError:
            return None
        return kept

    def close(self) -> None:
        """Kills it, if it still runs."""
        kill_tree(self._process)
        self.exit_description(wait=5.0)
        self._watchdog.release(self._process.pid)
        self._console.wait(_LAST_OUTPUT_SECONDS)
        with contextlib.suppress(OSError):
            if self._own_log and self._console.path.stat().st_size == 0:
                self._console.path.unlink()
        if self._trimmer:
            self._trimmer.close()


def _environment() -> dict[str, str]:
    # gRPC honours http_proxy even for localhost, which would send the player astray.
    # Its older releases read only no_proxy.
    loopback = "localhost,127.0.0.1,::1"
    no_proxy = ",".join(filter(None, [os.environ.get("no_proxy"), loopback]))
    return os.environ | {"no_grpc_proxy": loopback, "no_proxy": no_proxy}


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


def shorten_log(file: BinaryIO) -> None:
    """Cut the middle out of a log that is too long, and go to its end."""
    if file.seek(0, os.SEEK_END) > MAX_LOG_BYTES:
        file.seek(-_END_BYTES, os.SEEK_END)
        end = file.read()
        # At once, since what a running player writes between these two calls is lost.
        file.truncate(_START_BYTES + len(_CUT) + _END_BYTES)
        _, gap, end = end.rpartition(b"\0")
        if gap:  # which a writer left by going on at its old position after the last cut
            file.seek(_START_BYTES + len(_CUT))
            end = file.read(_END_BYTES).rstrip(b"\0") + end
        file.seek(_START_BYTES)
        file.write(_CUT + end[-_END_BYTES:].rjust(_END_BYTES))


class LogWriter:
    """Copies a stream to a log on a thread of its own, and closes both at the stream's end."""

    def __init__(self, source: BinaryIO, path: Path) -> None:
        self.path = path
        self._end = b""  # errors show it even when the disk is full
        self._file: BinaryIO | None = None
        try:
            self._file = create_log(path)
        except OSError as error:
            logger.warning(
                "Cannot write %s: %s. The player runs with no log.", path, error.strerror
            )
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
                        shorten_log(self._file)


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
        if sys.platform == "win32":
            return
        while not self._is_closed.wait(_WATCH_SECONDS):
            with contextlib.suppress(OSError):
                if 512 * self._path.stat().st_blocks > MAX_LOG_BYTES and not self._punch_hole():
                    self._cut()

    def _punch_hole(self) -> bool:
        """Free the middle in place, where the system can. Unlike a cut, this leaves the end alone,
        so nothing that the player writes meanwhile is lost."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError, ValueError), self._path.open("r+b") as file:
                length = file.seek(0, os.SEEK_END) - _START_BYTES - _END_BYTES
                length -= length % mmap.PAGESIZE
                if length > 0:
                    with mmap.mmap(file.fileno(), length, offset=_START_BYTES) as middle:
                        middle.madvise(mmap.MADV_REMOVE)
                    file.seek(_START_BYTES)
                    file.write(_CUT)
                    return True
        return False

    def _cut(self) -> None:
        with contextlib.suppress(OSError), self._path.open("r+b") as file:
            shorten_log(file)


def read_tail(log: IO[bytes]) -> str:
    """Its last lines, indented for a message."""
    log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return _last_lines(log.read(_TAIL_BYTES))


def _last_lines(content: bytes) -> str:
    lines = content.replace(b"\0", b"").decode(errors="replace").splitlines()
    return "\n".join([f"    {line}" for line in lines if line.strip()][-_TAIL_LINES:])

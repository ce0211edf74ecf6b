"""Child processes that run one of our modules, and the pipes to them: Ray's driver and trials."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from queue import Empty, SimpleQueue
from typing import IO, Any

import psutil

from unity_rl.unity.process import read_tail
from unity_rl.unity.watchdog import detached, kill_tree

CLOSING_SECONDS = 15.0
POLL_SECONDS = 0.1


class ChildProcess:
    """It is detached, so a signal to our group leaves it running until it is told to stop."""

    def __init__(self, module: str, *arguments: str, **options: Any) -> None:
        """The options are those of ``Popen``."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        self._process = psutil.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            **detached(),
            **options,
        )
        self.stdin: IO[bytes] = self._process.stdin
        self.stdout: IO[bytes] = self._process.stdout

    def log_tail(self) -> str:
        return read_tail(self._log)

    def close(self, seconds: float) -> None:
        """Kills it, unless it exits within that time."""
        with contextlib.suppress(psutil.TimeoutExpired):
            self._process.wait(seconds)
        kill_tree(self._process)
        self._process.wait()
        self._log.close()


def take_pipes() -> tuple[int, int]:
    """In the child: descriptors for its input and output, in place of the standard ones.

    Its own children then do not inherit the pipes, and what a library prints goes to its log.
    """
    pipes = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return pipes


class MessagePipe:
    """Threads do the reading and writing, so a frozen process at the far end holds up nobody."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._received: SimpleQueue[Any] = SimpleQueue()
        self._unsent: SimpleQueue[Any] = SimpleQueue()
        self.reader = threading.Thread(target=self._read, args=(incoming,), daemon=True)
        self.reader.start()
        threading.Thread(target=self._write, args=(outgoing,), daemon=True).start()

    def send(self, message: Any) -> None:
        self._unsent.put(message)

    def receive(self, timeout: float | None = None) -> Any:
        """None if nothing comes in time. Raises ``EOFError`` once the far end has gone."""
        try:
            message = self._received.get(timeout=timeout)
        except Empty:
            return None
        if message is None:
            self.stop_receiving()  # for the next call
            raise EOFError
        return message

    def stop_receiving(self) -> None:
        self._received.put(None)

    def close(self) -> None:
        """Once what has been sent is written. It does not wait for that."""
        self._unsent.put(None)

    def _read(self, file: IO[bytes]) -> None:
        try:
            with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError), file:
                while True:
                    self._received.put(pickle.load(file))
        finally:
            self.stop_receiving()

    def _write(self, file: IO[bytes]) -> None:
        with contextlib.suppress(OSError), file:
            while (message := self._unsent.get()) is not None:
                pickle.dump(message, file, pickle.HIGHEST_PROTOCOL)
                file.flush()

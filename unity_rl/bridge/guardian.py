"""A small process that kills the players if the trainer dies without doing so itself.

It reads ``+PID`` and ``-PID`` lines from a pipe. The system closes that pipe however the trainer
ends, SIGKILL included, and it does so on Linux, macOS and Windows alike.
"""

import contextlib
import os
import signal
import subprocess
import sys
from typing import Any

import psutil


def detached() -> dict[str, Any]:
    """``Popen`` arguments that keep the terminal's Ctrl+C, meant for the trainer, from a child."""
    if sys.platform == "win32":
        # With a hidden console of its own, it also survives the closing of the trainer's window.
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    return {"start_new_session": True}


def kill_tree(process: psutil.Process) -> None:
    """Kill a detached process and what it started, such as the game under a launcher script."""
    members = [process]
    with contextlib.suppress(psutil.Error):
        members += process.children(recursive=True)
    # The group also holds children whose parent is gone. Its id is not reused while any lives.
    if sys.platform != "win32" and (process.is_running() or not psutil.pid_exists(process.pid)):
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    for member in members:
        with contextlib.suppress(psutil.Error):
            member.kill()


class Guardian:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            **detached(),
        )

    def watch(self, pid: int) -> None:
        self._write(f"+{pid}\n")

    def release(self, pid: int) -> None:
        self._write(f"-{pid}\n")

    def close(self) -> None:
        self._process.communicate()

    def _write(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # losing the guardian is no reason to lose the run
            self._process.stdin.write(line.encode())


def _stand_guard() -> None:
    watched = {}
    for line in sys.stdin:
        pid = int(line[1:])
        if line.startswith("+"):
            with contextlib.suppress(psutil.Error):
                watched[pid] = psutil.Process(pid)
        else:
            watched.pop(pid, None)
    for process in watched.values():
        kill_tree(process)


if __name__ == "__main__":
    _stand_guard()

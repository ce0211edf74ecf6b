"""A small process that kills the players if the trainer dies without doing so itself.

It reads ``+PID`` and ``-PID`` lines from a pipe. The system closes that pipe however the trainer
ends, SIGKILL included, and it does so on Linux, macOS and Windows alike. A forked child of the
trainer would keep the pipe open, so the trainer's process is watched too.

On Windows, people end a stuck trainer by ending every python.exe, this one included. There the
players are also in a job, whose processes the system kills once the trainer has gone.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import struct
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import psutil

_POLL_SECONDS = 0.5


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


def wait_for_parent(pid: int, reader: threading.Thread) -> None:
    """Until that process has died, or the thread that reads its pipe has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while reader.is_alive() and parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            reader.join(_POLL_SECONDS)
    reader.join(_POLL_SECONDS)  # for what is still in the pipe


if sys.platform == "win32":

    class _Job:
        """If Windows refuses any of this, the watchdog's process is still there."""

        _EXTENDED_LIMITS, _KILL_ON_CLOSE, _SET_QUOTA_AND_TERMINATE = 9, 0x2000, 0x101

        def __init__(self) -> None:
            self._api = ctypes.WinDLL("kernel32")
            self._api.CreateJobObjectW.restype = self._api.OpenProcess.restype = ctypes.c_void_p
            self._handle = ctypes.c_void_p(self._api.CreateJobObjectW(None, None))
            # JOBOBJECT_EXTENDED_LIMIT_INFORMATION has 144 bytes on 64 bits, and flags at 16.
            limits = struct.pack("16xI124x", self._KILL_ON_CLOSE)
            self._api.SetInformationJobObject(
                self._handle, self._EXTENDED_LIMITS, limits, len(limits)
            )

        def add(self, pid: int) -> None:
            process = ctypes.c_void_p(self._api.OpenProcess(self._SET_QUOTA_AND_TERMINATE, 0, pid))
            self._api.AssignProcessToJobObject(self._handle, process)
            self._api.CloseHandle(process)

        def close(self) -> None:
            self._api.CloseHandle(self._handle)
            self._handle = ctypes.c_void_p()


class Watchdog:
    def __init__(self, temporary_folder: Path | None = None) -> None:
        """As it ends, it removes that folder."""
        folders = [temporary_folder] if temporary_folder else []
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(os.getpid()), *folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            **detached(),
        )
        if sys.platform == "win32":
            self._job = _Job()

    def watch(self, pid: int) -> None:
        if sys.platform == "win32":
            self._job.add(pid)
        self._write(f"+{pid}\n")

    def release(self, pid: int) -> None:
        self._write(f"-{pid}\n")

    def close(self) -> None:
        self._process.communicate(b"end\n")
        if sys.platform == "win32":
            self._job.close()

    def _write(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # losing the watchdog is no reason to lose the run
            self._process.stdin.write(line.encode())


def _watch_trainer(trainer: int, folders: list[str]) -> None:
    watched = {}

    def read() -> None:
        for line in sys.stdin:
            if line.startswith("+"):
                with contextlib.suppress(psutil.Error):
                    watched[int(line[1:])] = psutil.Process(int(line[1:]))
            elif line.startswith("-"):
                watched.pop(int(line[1:]), None)
            else:
                return

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    wait_for_parent(trainer, reader)
    for process in list(watched.values()):
        kill_tree(process)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch_trainer(int(sys.argv[1]), sys.argv[2:])
    os._exit(0)  # the reader may still be waiting

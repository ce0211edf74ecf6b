"""A screen for players that must render their cameras."""

import os
import select
import shutil
import subprocess
import sys

import psutil

from unity_rl.bridge.guardian import Guardian, detached

_START_SECONDS = 20.0


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


class VirtualDisplay:
    """An Xvfb server. ``name`` is its ``DISPLAY``, or None if none could be started."""

    def __init__(self, guardian: Guardian) -> None:
        self.name: str | None = None
        self._guardian = guardian
        self._process: psutil.Popen | None = None
        if (program := shutil.which("Xvfb")) is None:
            return
        # -displayfd makes it pick a free number, and print that once it is ready.
        self._process = psutil.Popen(
            [program, "-displayfd", "1", "-screen", "0", "1280x1024x24", "-nolisten", "tcp"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            **detached(),
        )
        guardian.watch(self._process.pid)
        output = self._process.stdout
        if output and select.select([output], [], [], _START_SECONDS)[0]:
            number = output.readline().strip().decode(errors="replace")
            self.name = f":{number}" if number.isdecimal() else None

    def close(self) -> None:
        if self._process is None:
            return
        if self._process.poll() is None:
            self._process.terminate()  # lets it remove its socket
        try:
            self._process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.communicate()
        self._guardian.release(self._process.pid)

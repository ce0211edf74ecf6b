"""A screen for players that must render their cameras."""

import os
import secrets
import select
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from unity_rl.bridge.guardian import Guardian, detached

_START_SECONDS = 20.0
_ANY_HOST = 0xFFFF


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


class VirtualDisplay:
    """An Xvfb server. ``name`` is its ``DISPLAY``, or None if none could be started.

    It lets in only programs that can read its cookie, a secret in a file of the user's own.
    ``variables`` tell a player where both are.
    """

    def __init__(self) -> None:
        self.name: str | None = None
        self.variables: dict[str, str] = {}
        self._process: psutil.Popen | None = None
        if (program := shutil.which("Xvfb")) is None:
            return
        authority, cookie = (
            Path(tempfile.mkdtemp(prefix="unity-rl-"), "Xauthority"),
            secrets.token_bytes(16),
        )
        self._guardian = Guardian(authority.parent)
        authority.write_bytes(_authority_entry("", cookie))
        # -displayfd makes it pick a free number, and print that once it is ready.
        options = ["-displayfd", "1", "-screen", "0", "1280x1024x24", "-nolisten", "tcp"]
        self._process = psutil.Popen(
            [program, *options, "-auth", str(authority)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            **detached(),
        )
        self._guardian.watch(self._process.pid)
        output = self._process.stdout
        if output and select.select([output], [], [], _START_SECONDS)[0]:
            number = output.readline().strip().decode(errors="replace")
            if number.isdecimal():
                with authority.open("ab") as file:  # older clients look for their display's number
                    file.write(_authority_entry(number, cookie))
                self.name = f":{number}"
                self.variables = {"DISPLAY": self.name, "XAUTHORITY": str(authority)}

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
        self._guardian.close()


def _authority_entry(display_number: str, cookie: bytes) -> bytes:
    fields = b"", display_number.encode(), b"MIT-MAGIC-COOKIE-1", cookie  # the first is the host
    return struct.pack(">H", _ANY_HOST) + b"".join(struct.pack(">H", len(f)) + f for f in fields)

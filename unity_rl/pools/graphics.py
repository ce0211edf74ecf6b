"""Which of a build's players get graphics.

Players are faster without, so they start that way. But their cameras are then blank, and some
builds crash or freeze as soon as they render, before they have shown that they have a camera.
"""

import logging
import os
import secrets
import select
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

from unity_rl.errors import NoDisplayError
from unity_rl.pools.base import SharedState, reached_limit
from unity_rl.settings.run import EnvSettings
from unity_rl.unity.watchdog import Watchdog, detached

_START_SECONDS = 20.0
_ANY_HOST = 0xFFFF
# A relaunched player that fails within this time has probably failed for the same reason.
_SOON_SECONDS = 600.0
_NO_DISPLAY = (
    "there is no display, and the virtual display Xvfb is missing or did not start. Install xvfb"
)


class Graphics:
    def __init__(self, settings: EnvSettings, shared: SharedState, needs_pictures: bool) -> None:
        engine = settings.engine
        self._settings = settings
        self._shared = shared
        self._needs_pictures = needs_pictures
        self._is_build = settings.kind == "build"
        self._forbidden_by = ""
        if engine.graphics is False:
            self._forbidden_by = "--no-graphics (engine.graphics: false)"
        elif "-nographics" in map(str.lower, settings.env_args):
            self._forbidden_by = "-nographics in env_args"
        self._has_monitor = engine.monitor and not self._forbidden_by
        self._for_all = bool(engine.graphics) and not engine.monitor
        self._reason = ""  # why all were given graphics that were not asked for
        self._has_images = False
        self._trying_graphics: set[int] = set()  # players that kept failing without
        self._not_helped: set[int] = set()
        self._display: VirtualDisplay | None = None

    @property
    def display_variables(self) -> dict[str, str]:
        """Those that give a player an X display in place of the user's."""
        return self._display.variables if self._display else {}

    def start(self, workers: range) -> None:
        self._for_all |= self._shared.needs_graphics
        if any(map(self.is_on, workers)) and not self._find_display():
            self._shared.log_once(logging.WARNING, f"Graphics are asked for, but {_NO_DISPLAY}.")

    def is_on(self, worker: int) -> bool:
        """For that player's next launch."""
        is_monitor = self._has_monitor and worker == 0
        return self._is_build and (self._for_all or is_monitor or worker in self._trying_graphics)

    def can_turn_on(self) -> bool:
        """Starts a display, if one is needed."""
        return self._is_build and not self._forbidden_by and self._find_display()

    def turn_on_for_images(self, sensors: Sequence[str], workers: range) -> bool:
        """Take note of the image sensors so far. Returns whether all players now get graphics."""
        if self._reason:  # the build has played with them
            self._shared.needs_graphics = True
        if not (sensors and self._is_build):
            return False
        names = ", ".join(map(repr, sensors))
        if self._needs_pictures and not (self._forbidden_by or self._find_display()):
            raise NoDisplayError(
                f"The scene has the image sensors {names}, and cameras would send only blank "
                f"frames: {_NO_DISPLAY}, such as with 'sudo apt install xvfb'. If they are all "
                "grid sensors, which need no graphics, add --no-graphics (engine.graphics: false)."
            )
        if self._has_images or self._for_all:
            return False
        self._has_images = True
        if not self._needs_pictures:
            return False
        if self._has_monitor:
            if workers != range(1):
                message = (
                    "engine.monitor gives graphics only to player 0, so the other players' cameras "
                    "send blank frames. Turn it off, or set num_envs to 1."
                )
                self._shared.log_once(logging.WARNING, message)
        elif self._forbidden_by:
            self._warn_of_blank_frames(names)
        else:
            self._shared.needs_graphics = self._for_all = True
            self._reason = (
                f"the scene has the image sensors {names}. If they are all grid sensors, try "
                "--no-graphics."
            )
            self._shared.log_once(
                logging.INFO,
                f"The scene has the image sensors {names}, so it is launched again "
                f"{self._manner}. If they are all grid sensors, --no-graphics is faster.",
            )
        return self._for_all

    def turn_on_after_bad_start(self, failure: str) -> None:
        """For all players, since a headless one crashed or froze before its first decision."""
        self._for_all, self._reason = True, f"it had also failed without them: {failure}"
        self._shared.log_once(
            logging.WARNING,
            f"{failure}\nIt ran without graphics, which a build with cameras may not survive, so "
            f"the game is launched again {self._manner}. If that works, --set "
            "engine.graphics=true skips the failed launch next time.",
            topic="bad start",
        )

    def choose_for_restart(self, worker: int, had_graphics: bool, failures: Sequence[float]) -> str:
        """A camera may appear at any step, so a player that keeps failing tries graphics.

        ``failures`` holds their times, this one's too. Returns a sentence if it now tries them.
        """
        soon = _SOON_SECONDS + self._settings.timeout_wait
        is_soon = len(failures) > 1 and failures[-1] - failures[-2] < soon
        is_last_chance = reached_limit(self._settings, failures) is not None
        if had_graphics and not self._has_images:  # they are slow, and nothing shows a need
            self._trying_graphics.discard(worker)
            if is_soon:
                self._not_helped.add(worker)
        keeps_failing = (is_soon or is_last_chance) and worker not in self._not_helped
        if had_graphics or not (self._has_images or keeps_failing) or not self.can_turn_on():
            return ""
        self._trying_graphics.add(worker)
        return f" This time it runs {self._manner}, in case it fails for lack of them."

    def advice(self, worker: int, had_graphics: bool) -> str:
        """A line to add to the error of a player that crashed or froze, if graphics may matter."""
        if had_graphics:
            return self._reason and f"\nIt was launched with graphics because {self._reason}"
        if not self._is_build or worker in self._not_helped:
            return ""
        start = "\nIt ran without graphics, which can crash or freeze a build that has cameras."
        if self._forbidden_by:
            return f"{start} So a likely cause is {self._forbidden_by}: try without it."
        if self._display and not self._display.name:
            return f"{start} It cannot have them, since {_NO_DISPLAY}."
        return f"{start} To rule that out, add --set engine.graphics=true."

    def close(self) -> None:
        display, self._display = self._display, None
        if display:
            display.close()

    @property
    def _manner(self) -> str:
        return "with graphics on a virtual display (Xvfb)" if self._display else "with graphics"

    def _find_display(self) -> bool:
        if self._display is None and not has_display():
            self._display = VirtualDisplay()
        return self._display is None or self._display.name is not None

    def _warn_of_blank_frames(self, names: str) -> None:
        rule = "!" * 70
        self._shared.log_once(
            logging.WARNING,
            f"\n{rule}\nThe image sensors {names} run WITHOUT GRAPHICS. Cameras then send blank "
            "frames, and nothing can be learned from them; grid sensors are fine.\n"
            f"Remove {self._forbidden_by}, unless they are all grid sensors.\n{rule}",
        )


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
        authority = Path(tempfile.mkdtemp(prefix="unity-rl-"), "Xauthority")
        cookie = secrets.token_bytes(16)
        self._watchdog = Watchdog(authority.parent)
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
        self._watchdog.watch(self._process.pid)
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
        self._watchdog.release(self._process.pid)
        self._watchdog.close()


def _authority_entry(display_number: str, cookie: bytes) -> bytes:
    fields = b"", display_number.encode(), b"MIT-MAGIC-COOKIE-1", cookie  # the first is the host
    return struct.pack(">H", _ANY_HOST) + b"".join(struct.pack(">H", len(f)) + f for f in fields)

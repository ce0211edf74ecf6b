"""A player's operating-system process and its log."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from unity_rl.bridge.guardian import Guardian, detached, kill_tree
from unity_rl.bridge.logs import LogTrimmer, LogWriter, read_tail, standard_output_argument
from unity_rl.errors import InputError

_LAST_OUTPUT_SECONDS = 2.0  # something that the player started may keep its output open


@dataclass(frozen=True)
class Launch:
    """How to start a player."""

    program: Sequence[str]
    user_arguments: Sequence[str]
    graphics: bool
    variables: Mapping[str, str] = field(default_factory=dict)  # added to its environment


class PlayerProcess:
    def __init__(self, launch: Launch, port: int, log: Path, guardian: Guardian) -> None:
        self.has_graphics = launch.graphics
        command = [*launch.program]
        if not launch.graphics:
            command += ["-nographics", "-batchmode"]
        command += ["--mlagents-port", str(port)]
        if not any(each.partition("=")[0] == "--port" for each in launch.user_arguments):
            command += ["--port", str(port)]  # what builds up to API-10 look for
        lowered = [argument.lower() for argument in launch.user_arguments]
        self._log = log = log.absolute()
        self._own_log: Path | None = None  # a file that the player writes itself
        if "-logfile" in lowered[:-1]:
            chosen = launch.user_arguments[lowered.index("-logfile") + 1]
            self._own_log = None if chosen in ("-", "/dev/stdout") else Path(chosen)
        elif argument := standard_output_argument(Path(command[0])):
            command += ["-logFile", argument]
        else:
            log.unlink(missing_ok=True)  # it may be a link
            self._own_log = log
            command += ["-logFile", str(log)]
        command += launch.user_arguments

        self._guardian = guardian
        try:
            self._process = psutil.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                env=_environment(launch),
                **detached(),
            )
        except OSError as error:
            raise InputError(
                f"Cannot start {command[0]}: {error.strerror}. Check that it is a complete "
                "Unity build for this operating system and processor."
            ) from error
        guardian.watch(self._process.pid)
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
        tails = [(self._own_log, read_tail(self._own_log))] if self._own_log else []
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

    def close(self, grace: float) -> None:
        self.exit_description(wait=grace)
        kill_tree(self._process)
        self.exit_description(wait=5.0)
        self._guardian.release(self._process.pid)
        self._console.wait(_LAST_OUTPUT_SECONDS)
        with contextlib.suppress(OSError):
            if self._own_log and self._console.path.stat().st_size == 0:
                self._console.path.unlink()
        if self._trimmer:
            self._trimmer.close()


def _environment(launch: Launch) -> dict[str, str]:
    # gRPC honours http_proxy even for localhost, which would send the player astray.
    # Its older releases read only no_proxy.
    loopback = "localhost,127.0.0.1,::1"
    no_proxy = ",".join(filter(None, [os.environ.get("no_proxy"), loopback]))
    environment = os.environ | {"no_grpc_proxy": loopback, "no_proxy": no_proxy}
    return {**environment, **launch.variables}

"""The trainer's connection to Ray, which is a process of its own: see ``driver``."""

import importlib.util
import math
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from unity_rl.distributed.build_transfer import files_to_ship
from unity_rl.distributed.processes import CLOSING_SECONDS, POLL_SECONDS, ChildProcess, MessagePipe
from unity_rl.errors import InputError, RunError, UnityRLError, install_command
from unity_rl.files import absolute_path
from unity_rl.settings.run import RunSettings

LOCAL = "local"
_PROBE_SECONDS = 5.0
_JOIN_SECONDS = 60.0  # Ray would go on trying for many minutes


class Connection:
    """Calls the methods of a ``Driver``, in order. Creating it starts Ray or joins a cluster."""

    def __init__(self, address: str, local_cpus: int, check_stop: Callable[[], None]) -> None:
        address, runtime_env = _resolve(address)
        self._check_stop = check_stop
        self._is_connected = False
        self._process = ChildProcess(
            "unity_rl.distributed.driver", str(os.getpid()), env=_environment(address)
        )
        self._pipe = MessagePipe(self._process.stdout, self._process.stdin)
        try:
            self.send("use_paths", list(sys.path), sys.argv[0])
            if address == LOCAL:
                self.send("start", local_cpus)
            else:
                self.send("join", address, runtime_env)
            nodes = self.wait_for_reply(None if address == LOCAL else _JOIN_SECONDS)
            if nodes is None:
                raise cannot_join(address, f"no answer in {_JOIN_SECONDS:g} s")
        except BaseException:
            self.close()
            raise
        self.free_cpus, self.own_node = nodes
        self._is_connected = True

    def send(self, method: str, *arguments: Any) -> None:
        self._pipe.send((method, *arguments))

    def receive(self) -> Any:
        """None if nothing comes in time."""
        try:
            message = self._pipe.receive(POLL_SECONDS)
        except EOFError:
            message = self._disconnected()
        if isinstance(message, UnityRLError):
            self._check_stop()  # a job scheduler signals all processes at once, Ray's too
            raise message
        return message

    def wait_for_reply(self, seconds: float | None = None) -> Any:
        started = time.monotonic()
        while seconds is None or time.monotonic() - started < seconds:
            if (reply := self.receive()) is not None:
                return reply
            self._check_stop()
        return None

    def ship_build(self, settings: RunSettings) -> int:
        """If the settings ask for that. Returns the number of parts that it is sent in."""
        if not (settings.ray.ship_build and settings.kind == "build"):
            return 0
        self.send("ship", *files_to_ship(str(settings.env), absolute_path(settings.results_dir)))
        return self.wait_for_reply()

    def close(self) -> None:
        self.send("quit")
        self._pipe.close()
        self._process.close(2 * CLOSING_SECONDS if self._is_connected else 0)

    def _disconnected(self) -> RunError:
        if self._is_connected:
            return RunError(
                "The connection to Ray is lost: the cluster's head, or Ray on this machine, has "
                "stopped or cannot be reached. Check 'ray status' and the free memory, then add "
                "--resume."
            )
        output = self._process.log_tail()
        return RunError(f"Ray ended while it was starting. Its last output was:\n{output}")


def room_on_nodes(free_cpus: Mapping[str, float], cpus_each: float) -> dict[str, int]:
    """How many players or trials fit. The margin is for rounding: 11 // 1.1 is 9."""
    return {node: math.floor(cpus / cpus_each + 1e-6) for node, cpus in free_cpus.items()}


def cannot_join(address: str, cause: str) -> RunError:
    return RunError(
        f"Cannot join the Ray cluster at {address}: {cause}\nThis machine must be one of its "
        "nodes ('ray start --address ...'), with the same versions of Python and Ray."
    )


def _resolve(address: str) -> tuple[str, dict[str, Any] | None]:
    """A program that has connected already keeps its cluster and its runtime environment."""
    if "ray" not in sys.modules and importlib.util.find_spec("ray") is None:
        raise InputError(
            f"--ray needs Ray, which is not installed. Run: {install_command('ray cloudpickle')}"
        )
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        if ray.util.client.ray.is_connected():
            raise _not_a_node("This program is connected to Ray through a ray:// address")
        context = ray.get_runtime_context()
        return context.gcs_address, dict(context.runtime_env)
    source = "--ray"
    if address == "auto" and os.environ.get("RAY_ADDRESS"):
        source, address = "The variable RAY_ADDRESS", os.environ["RAY_ADDRESS"]
    if "://" in address:
        raise _not_a_node(f"{source} is '{address}'")
    if address not in (LOCAL, "auto"):
        _probe(address, source)
    return address, None


def _not_a_node(problem: str) -> InputError:
    return InputError(
        f"{problem}, but unity-rl cannot train through Ray Client or the dashboard. Run it on one "
        "of the cluster's nodes, with the head node's HOST:PORT, such as --ray 10.0.0.1:6379."
    )


def _probe(address: str, source: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise InputError(
            f"{source} takes local, auto or the head node's HOST:PORT, and not '{address}'."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _PROBE_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise RunError(
            f"Cannot reach a Ray cluster at {address}: {error}. Start one there with 'ray start "
            "--head', and check the address and the firewall. Or use --ray local."
        ) from error


def _environment(address: str) -> dict[str, str]:
    defaults = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under 'uv run', it uploads the working folder
    }
    own = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    if address != LOCAL:
        return defaults | own
    defaults["RAY_worker_niceness"] = "0"  # or any other program would starve the players
    private = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps Ray to loopback, on any system
        "RAY_AUTH_MODE": "token",  # and this keeps out the machine's other users
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    return defaults | own | private

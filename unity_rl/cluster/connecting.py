"""Starting Ray, or joining a cluster. Import this before Ray itself."""

import contextlib
import importlib.util
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

from unity_rl.errors import InputError, RunError

LOCAL = "local"
_PROBE_SECONDS = 5.0
_JOIN_SECONDS = 30.0
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextlib.contextmanager
def connected(address: str, local_cpus: int) -> Iterator[None]:
    """A program that has connected already keeps its own connection."""
    if "ray" not in sys.modules and importlib.util.find_spec("ray") is None:
        raise InputError(
            "--ray needs Ray, which is not installed. Run: pip install 'unity-rl[ray]'"
        )
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
    if address == LOCAL:
        # The first keeps Ray to loopback, on any system. Without the second, any other program
        # would starve the players.
        variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0"}
    with _environment(variables):
        import ray

        if ray.is_initialized():
            yield
            return
        with _our_signal_handlers():
            if address == LOCAL:
                _start(ray, local_cpus)
            else:
                _join(ray, address)
        try:
            yield
        finally:
            ray.shutdown()


def _start(ray: Any, cpus: int) -> None:
    """On this thread: on Linux, Ray's processes die with the thread that started them."""
    constants = ray._private.ray_constants
    # The program may have imported Ray before the variable was set.
    spans_machines, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", **_QUIET}
        ray.init(LOCAL, num_cpus=cpus, num_gpus=0, **options)
    except Exception as error:
        raise RunError(f"Ray did not start: {error}. Leave out --ray to train without.") from error
    finally:
        constants.ENABLE_RAY_CLUSTER = spans_machines


def _join(ray: Any, address: str) -> None:
    """On another thread, since Ray would go on trying for many minutes."""
    if address != "auto":
        _probe(address)
    failures: list[Exception] = []

    def join() -> None:
        try:
            ray.init(address, **_QUIET)
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=join, daemon=True)
    thread.start()
    thread.join(_JOIN_SECONDS)
    if failures or thread.is_alive():
        cause = str(failures[0]).strip() if failures else f"no answer in {_JOIN_SECONDS:g} s"
        raise RunError(
            f"Cannot join the Ray cluster at {address}: {cause}\nThis machine must be one of its "
            "nodes ('ray start --address ...'), with the same versions of Python and Ray."
        )


def _probe(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise InputError(
            f"--ray takes local, auto or the head node's HOST:PORT, and not '{address}'."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _PROBE_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise RunError(
            f"Cannot reach a Ray cluster at {address}: {error}. Start one there with 'ray start "
            "--head', and check the address and the firewall. Or use --ray local."
        ) from error


@contextlib.contextmanager
def _our_signal_handlers() -> Iterator[None]:
    """Ray puts in handlers of its own, which would exit without saving."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGBREAK") if hasattr(signal, name)]
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    added = variables.keys() - os.environ.keys()
    os.environ.update({name: variables[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)

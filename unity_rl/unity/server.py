"""The gRPC server that one player connects to."""

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from unity_rl.errors import InputError, RunError
from unity_rl.unity.codec import STATUS_CLOSE, Envelope

# gRPC reads these when it loads. Its fork handlers and its own log lines only add noise when a
# player is launched or a port is taken.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

MAX_MESSAGE_BYTES = 1024**3
_SERVICES = ("UnityToExternalProto", "UnityToExternal")  # the second until API-10
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # with it, two trainers could share a port and each other's players
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)
_FREE_PORT_ATTEMPTS = 20
_LONGEST_SENDING_SECONDS = 0.002
_CLOSE_REPLY = Envelope(header={"status": STATUS_CLOSE}).SerializeToString()

_open_servers: weakref.WeakSet["PlayerServer"] = weakref.WeakSet()
_serving_processes: list[int] = []  # the one that started gRPC's threads, once it has


class PlayerServer:
    """Hands each call's bytes to ``deliver`` and holds the call until ``reply``.

    It listens on both loopback addresses, because the player calls ``localhost`` and would
    otherwise reach whatever else holds the same port on the other one.
    """

    def __init__(self, port: int | None, deliver: Callable[[bytes], None]) -> None:
        refuse_forked_child()
        _serving_processes[:] = [os.getpid()]
        self._deliver = deliver
        self._replies: SimpleQueue[bytes] = SimpleQueue()
        self._lock = threading.Lock()
        self._sent = threading.Event()
        self._peer: str | None = None
        self._closing = False
        self._executor = ThreadPoolExecutor(2, "unity-rl-player")  # one refuses other callers
        self._server, self.port = self._listen_on(port) if port else self._listen_on_free_port()
        _open_servers.add(self)

    def reply(self, message: bytes) -> None:
        refuse_forked_child()
        self._sent.clear()
        self._replies.put(message)

    def wait_until_sent(self) -> None:
        """gRPC's thread needs the GIL to send it, which a busy caller would keep."""
        self._sent.wait(_LONGEST_SENDING_SECONDS)

    def tell_to_quit(self) -> None:
        """Answer the call that is held, and any later one, by telling the player to quit."""
        self._closing = True
        self._replies.put(_CLOSE_REPLY)

    def close(self) -> None:
        self.tell_to_quit()
        self._server.stop(grace=0.5).wait()
        self._executor.shutdown()

    def _exchange(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        if self._closing:
            return _CLOSE_REPLY
        if not self._is_our_player(request, context.peer()):
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "This port already has its player.")
        self._deliver(request)
        context.add_callback(self._sent.set)
        reply = self._replies.get()
        if self._closing:
            self._replies.put(reply)  # releases any other call that is held
        return reply

    def _is_our_player(self, request: bytes, peer: str) -> bool:
        """The first caller is ours. It may reconnect, but it never shakes hands twice."""
        with self._lock:
            if peer != self._peer and self._peer is not None:
                output = Envelope.FromString(request).unity_output
                if output.rl_initialization_output.communication_version:
                    return False
            self._peer = peer
            return True

    def _listen_on(self, port: int) -> tuple[grpc.Server, int]:
        bound = None if _has_listener(port) else self._bind(port)
        if bound is None:
            raise InputError(
                f"Port {port} is taken or not permitted. Close the program that holds it (often "
                "another trainer), or choose another with --set base_port=N. For builds, leave "
                "base_port unset and free ports are picked."
            )
        return bound

    def _listen_on_free_port(self) -> tuple[grpc.Server, int]:
        for _ in range(_FREE_PORT_ATTEMPTS):
            if bound := self._bind(0):
                return bound
        raise RunError(
            "Cannot open a port on this machine (127.0.0.1) for a player to connect to. Check that "
            "the firewall allows that, or lower num_envs."
        )

    def _bind(self, port: int) -> tuple[grpc.Server, int] | None:
        exchange = grpc.unary_unary_rpc_method_handler(self._exchange)
        handlers = [
            grpc.method_handlers_generic_handler(
                f"communicator_objects.{service}", {"Exchange": exchange}
            )
            for service in _SERVICES
        ]
        server = grpc.server(self._executor, handlers, options=_OPTIONS)
        try:
            port = server.add_insecure_port(f"127.0.0.1:{port}")
            if _has_ipv6_loopback():
                server.add_insecure_port(f"[::1]:{port}")
        except RuntimeError:
            server.start()  # gRPC releases a port only from a server that has run
            server.stop(grace=None).wait()
            return None
        server.start()
        return server, port


def refuse_forked_child() -> None:
    """A fork copies gRPC's state but not its threads, so the child would wait for ever."""
    if _serving_processes not in ([], [os.getpid()]):
        raise InputError(
            "This process was forked from one that had already opened a Unity environment, so it "
            "cannot talk to a player. Use UnityVectorEnv with num_envs. Or start your processes "
            "with the 'spawn' method, such as with context='spawn' in AsyncVectorEnv, and make "
            "each environment in the process that uses it."
        )


def _tell_all_to_quit() -> None:
    for server in list(_open_servers):
        server.tell_to_quit()


# Python joins its threads before it runs atexit, so a call still held would keep it from exiting.
threading._register_atexit(_tell_all_to_quit)  # type: ignore[attr-defined]


def _has_listener(port: int) -> bool:
    """Windows and macOS let a loopback bind shadow a listener on all interfaces, so ask first."""
    with socket.socket() as probe:
        probe.settimeout(0.2)
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _has_ipv6_loopback() -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6) as probe:
        probe.bind(("::1", 0))
        return True
    return False

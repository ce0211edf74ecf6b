"""The gRPC server that one player connects to: its port, its connections and its calls."""

import atexit
import contextlib
import errno
import functools
import selectors
import socket
import struct
import sys
import weakref
from collections import deque
from collections.abc import Callable

from google.protobuf.message import DecodeError

from unity_rl.errors import InputError, RunError
from unity_rl.unity.codec import STATUS_CLOSE, Envelope
from unity_rl.unity.event_loop import EventLoop
from unity_rl.unity.http2 import Connection, ProtocolError, Status

MAX_CONNECTIONS = 8
_FREE_PORT_ATTEMPTS = 20
_HANG_UP_SECONDS = 0.5
_CLOSE_REPLY = Envelope(header={"status": STATUS_CLOSE}).SerializeToString()

_open_servers: weakref.WeakSet["PlayerServer"] = weakref.WeakSet()


class _Client:
    """An accepted connection. It never blocks, and a fault closes it."""

    def __init__(
        self,
        sock: socket.socket,
        loop: EventLoop,
        on_request: Callable[["_Client", int, bytes], None],
    ) -> None:
        self.http2 = Connection()
        self.is_open = True
        self._socket = sock
        self._loop = loop
        self._on_request = on_request
        self._is_blocked = False  # the socket took only a part of the output
        loop.add(sock, self._on_ready)

    def reply(self, stream: int, message: bytes) -> None:
        if self.is_open:
            self.http2.reply(stream, message)
            self.flush()

    def flush(self) -> None:
        """While output is left nothing is read, so one that never reads cannot make it grow."""
        output = self.http2.output
        try:
            if output:
                del output[: self._socket.send(output)]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
        except BaseException:  # after Ctrl+C here, it is unknown how much was sent
            self.close()
            raise
        if self._is_blocked != bool(output):
            self._is_blocked = bool(output)
            events = selectors.EVENT_WRITE if output else selectors.EVENT_READ
            self._loop.watch(self._socket, events)

    def close(self) -> None:
        self.is_open = False
        self.http2 = Connection()  # which frees the buffers
        self._loop.discard(self._socket)

    def _on_ready(self) -> None:
        if not self._is_blocked and (request := self._read()):
            self._on_request(self, *request)
        self.flush()

    def _read(self) -> tuple[int, bytes] | None:
        buffer = self._loop.read_buffer
        try:
            if count := self._socket.recv_into(buffer):
                return self.http2.receive(buffer[:count])
        except BlockingIOError:
            return None
        except (OSError, ProtocolError):
            self.flush()  # the reason, if there is room for it
        except BaseException:  # after Ctrl+C here, it is unknown how much was read
            self.close()
            raise
        self.close()
        return None


class PlayerServer:
    """Hands each call's bytes to ``deliver`` and holds the call until ``reply``.

    It listens on both loopback addresses, because the player calls ``localhost`` and would
    otherwise reach whatever else holds the same port on the other one.
    """

    def __init__(self, loop: EventLoop, port: int | None, deliver: Callable[[bytes], None]) -> None:
        self._loop = loop
        self._deliver = deliver
        self._clients: list[_Client] = []  # the oldest first
        self._player: _Client | None = None
        # Each with its stream. The second is from a player that gave up on the first, and waits.
        self._calls: deque[tuple[_Client, int]] = deque()
        self._next_request = b""
        self._closing = False
        self._listeners = _listen_on(port) if port else _listen_on_free_port()
        self.port: int = self._listeners[0].getsockname()[1]
        with loop.lock:
            for listener in self._listeners:
                loop.add(listener, functools.partial(self._accept, listener))
        _open_servers.add(self)

    def reply(self, message: bytes) -> None:
        self._loop.refuse_forked_child()
        with self._loop.lock:
            if self._calls:
                client, stream = self._calls.popleft()
                client.reply(stream, message)
            if self._calls:
                request, self._next_request = self._next_request, b""
                self._deliver(request)

    def tell_to_quit(self) -> None:
        """Answer the call that is held, and any later one, by telling the player to quit."""
        with self._loop.lock:
            self._closing = True
            while self._calls:
                client, stream = self._calls.popleft()
                client.reply(stream, _CLOSE_REPLY)

    def close(self) -> None:
        """The player gets a moment to hang up first, or it might lose its last reply."""
        with self._loop.lock:
            try:
                self.tell_to_quit()
                for listener in self._listeners:
                    with contextlib.suppress(OSError):  # a child that is starting may hold a copy
                        listener.shutdown(socket.SHUT_RDWR)
                    self._loop.discard(listener)
                if (player := self._player) and player.is_open:
                    self._loop.run_until(lambda: False, 0)  # for a call that has just come
                    player.http2.go_away()
                    player.flush()
                    self._loop.run_until(lambda: not player.is_open, _HANG_UP_SECONDS)
            finally:
                while self._clients:
                    self._clients.pop().close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except OSError:  # the caller has left already, or this process has no files left
            return
        with contextlib.suppress(OSError):  # on macOS, if it has left since
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if sys.platform == "win32":
                # Closing leaves no TIME_WAIT, which would keep an exclusive port from a relaunch.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH", 1, 0))
        self._clients = [each for each in self._clients if each.is_open]
        if len(self._clients) >= MAX_CONNECTIONS:
            others = (each for each in self._clients if each is not self._player)
            min(others, key=lambda each: each.http2.calls_exchange).close()
        self._clients.append(_Client(sock, self._loop, self._on_request))

    def _on_request(self, client: _Client, stream: int, request: bytes) -> None:
        if self._closing:
            client.reply(stream, _CLOSE_REPLY)
        elif client is not self._player and not self._may_be_our_player(request):
            client.http2.refuse(Status.ALREADY_EXISTS, "This port already has its player.")
        elif self._calls:
            self._player, self._next_request = client, request
            self._calls = deque([self._calls[0], (client, stream)])
        else:
            self._player = client
            self._calls.append((client, stream))
            self._deliver(request)

    def _may_be_our_player(self, request: bytes) -> bool:
        """The first caller is ours. It may reconnect, but it never shakes hands twice, and never
        calls while it waits for a reply."""
        if self._player is None:
            return True
        if any(client.http2.awaits_reply(stream) for client, stream in self._calls):
            return False
        try:
            output = Envelope.FromString(request).unity_output
        except DecodeError:
            return False
        return not output.rl_initialization_output.communication_version


@atexit.register
def _tell_all_to_quit() -> None:
    for server in list(_open_servers):
        server.tell_to_quit()


def is_free(port: int) -> bool:
    listeners = _bind(port)
    for listener in listeners:
        listener.close()
    return bool(listeners)


def _listen_on(port: int) -> list[socket.socket]:
    listeners = _bind(port)
    if not listeners:
        raise InputError(
            f"Port {port} is taken or not permitted. Close the program that holds it (often "
            "another trainer), or choose another with --set base_port=N. For builds, leave "
            "base_port unset and free ports are picked."
        )
    return listeners


def _listen_on_free_port() -> list[socket.socket]:
    for _ in range(_FREE_PORT_ATTEMPTS):
        if listeners := _bind(0):
            return listeners
    raise RunError(
        "Cannot open a port on this machine (127.0.0.1) for a player to connect to. Check that "
        "the firewall allows that, or lower num_envs."
    )


def _bind(port: int) -> list[socket.socket]:
    """A listener on each loopback address, or none."""
    if port and _has_listener(port):
        return []
    addresses = [(socket.AF_INET, "127.0.0.1")]
    if _has_ipv6_loopback():
        addresses.append((socket.AF_INET6, "::1"))
    listeners = []
    try:
        for family, host in addresses:
            listeners.append(listener := socket.socket(family))
            if sys.platform == "win32":  # where SO_REUSEADDR would let two trainers share a port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
            else:  # so that the last run's connections do not keep the port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
            listener.listen()
            port = listener.getsockname()[1]
    except OSError as error:
        while listeners:
            listeners.pop().close()
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise RunError(
                f"Cannot open a port for a player: {error.strerror}. Lower num_envs, or close "
                "other programs."
            ) from error
    return listeners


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

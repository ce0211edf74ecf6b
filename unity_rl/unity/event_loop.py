"""Waits on the sockets of all of a pool's players, on the thread that asks for their calls.

Handing each call from one thread to another would cost more than all the rest of the transport.
"""

import contextlib
import os
import selectors
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable

from unity_rl.errors import InputError

# On Windows, select() takes no more. Other systems have selectors without a limit.
_SOCKETS_PER_SELECTOR = 512 if sys.platform == "win32" else sys.maxsize
_UNATTENDED_SECONDS = 0.1
_SHORTEST_PAUSE_SECONDS = 0.001
_READ_BYTES = 1024**2

_loops: weakref.WeakSet["EventLoop"] = weakref.WeakSet()


class EventLoop:
    """Calls each socket's handler when it is ready. Hold ``lock`` to use any of the sockets.

    When its owner has been away for a moment, a background thread does it. A current gRPC client
    gives up on a server that has not greeted it in 20 s, and Unity's has no time limit, so an
    Editor that is to be turned away would hang.
    """

    def __init__(self) -> None:
        # Reentrant, since a signal's handler or a finaliser may close the pool at any point.
        self.lock = threading.RLock()
        self.read_buffer = memoryview(bytearray(_READ_BYTES))  # for whichever handler is running
        self._selectors: list[selectors.BaseSelector] = []
        self._selector_of: dict[socket.socket, selectors.BaseSelector] = {}
        self._was_attended = self._is_inherited = False
        self._is_closed = threading.Event()
        _loops.add(self)
        threading.Thread(
            target=self._serve_unattended, name="unity-rl-sockets", daemon=True
        ).start()

    def add(self, sock: socket.socket, handler: Callable[[], None]) -> None:
        """It is watched for reading."""
        sock.setblocking(False)
        free = (each for each in self._selectors if len(each.get_map()) < _SOCKETS_PER_SELECTOR)
        if (selector := next(free, None)) is None:
            self._selectors.append(selector := selectors.DefaultSelector())
        selector.register(sock, selectors.EVENT_READ, handler)
        self._selector_of[sock] = selector

    def watch(self, sock: socket.socket, events: int) -> None:
        if selector := self._selector_of.get(sock):
            selector.modify(sock, events, selector.get_key(sock).data)

    def discard(self, sock: socket.socket) -> None:
        """This closes it too."""
        if selector := self._selector_of.pop(sock, None):
            selector.unregister(sock)
        sock.close()

    def run_until(self, is_done: Callable[[], object], seconds: float) -> None:
        """With no seconds, it still handles what is ready."""
        deadline = time.monotonic() + seconds
        while not is_done():
            with self.lock:
                self._was_attended = True
                if not is_done():  # the background thread may have been first
                    self._poll(seconds)
            if (seconds := deadline - time.monotonic()) <= 0:
                return

    def refuse_forked_child(self) -> None:
        if self._is_inherited:
            raise InputError(
                "This process was forked from the one that opened this Unity environment, so it "
                "cannot talk to its players. Make each environment in the process that uses it, "
                "or use UnityVectorEnv with num_envs."
            )

    def close(self) -> None:
        self._is_closed.set()
        with self.lock:
            for sock in list(self._selector_of):
                self.discard(sock)
            while self._selectors:
                self._selectors.pop().close()

    def _poll(self, seconds: float) -> bool:
        """Whether any socket was ready."""
        if len(self._selectors) == 1 and self._selector_of:
            ready = self._selectors[0].select(seconds)
        else:  # several cannot be waited on together, and Windows cannot wait on an empty one
            ready = [pair for each in self._selectors if each.get_map() for pair in each.select(0)]
            if seconds and not ready:
                time.sleep(_SHORTEST_PAUSE_SECONDS)
        for key, _ in ready:
            if key.fileobj in self._selector_of:  # an earlier handler may have discarded it
                key.data()
        return bool(ready)

    def _serve_unattended(self) -> None:
        is_busy = False
        while not self._is_closed.wait(_SHORTEST_PAUSE_SECONDS if is_busy else _UNATTENDED_SECONDS):
            is_busy, was_attended, self._was_attended = False, self._was_attended, False
            if not was_attended and self.lock.acquire(blocking=False):
                try:
                    is_busy = self._poll(0)
                finally:
                    self.lock.release()

    def _leave_to_parent(self) -> None:
        """A forked child's copies would keep the ports and connections open after the parent.

        The selectors are left alone, since on Linux the two processes share them.
        """
        self._is_inherited = True
        self.lock = threading.RLock()  # the thread that held it may not have come along
        for sock in self._selector_of:
            with contextlib.suppress(OSError):
                sock.close()
        self._selector_of.clear()


def _after_fork() -> None:
    for loop in _loops:
        loop._leave_to_parent()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)

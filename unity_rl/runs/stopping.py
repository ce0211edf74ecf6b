"""Ending a run at a safe point when the user asks."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from unity_rl.errors import StoppedError

_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
_HANG_SECONDS = 3.0


@contextlib.contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Yield a check that raises ``StoppedError`` once Ctrl+C or a like signal has come.

    Raising from the handler could cut an update or a save in half. Only a further Ctrl+C, when
    the check has not been reached for some seconds, does that: it is the way out of a hang.
    """
    received: list[tuple[int, float]] = []
    noticed = False

    def handle(number: int, frame: FrameType | None) -> None:
        received.append((number, time.monotonic()))
        if not noticed and received[-1][1] - received[0][1] > _HANG_SECONDS:
            raise KeyboardInterrupt

    def check() -> None:
        nonlocal noticed
        if received:
            noticed = True
            raise StoppedError(f"Received {signal.Signals(received[0][0]).name}.")

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for name in _SIGNAL_NAMES:
                number = getattr(signal, name, None)
                # Under nohup, SIGHUP is ignored so that the run outlives its terminal.
                if number and not (name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN):
                    restore.callback(signal.signal, number, signal.signal(number, handle) or 0)
        yield check

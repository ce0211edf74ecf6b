"""Ending a run at a safe point when the user asks."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from unity_rl.errors import StoppedError

_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")


@contextlib.contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Yield a check that raises ``StoppedError`` once Ctrl+C or a like signal has come.

    Raising from the handler could cut an update or a save in half. Only a third Ctrl+C does that,
    as the way out of an environment that hangs.
    """
    received: list[int] = []

    def handle(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if received.count(signal.SIGINT) >= 3:
            raise KeyboardInterrupt

    def check() -> None:
        if received:
            raise StoppedError(f"Received {signal.Signals(received[0]).name}.")

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for name in _SIGNAL_NAMES:
                number = getattr(signal, name, None)
                # Under nohup, SIGHUP is ignored so that the run outlives its terminal.
                if number and not (name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN):
                    restore.callback(signal.signal, number, signal.signal(number, handle) or 0)
        yield check

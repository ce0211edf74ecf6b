"""What the parts of a run share: its flags, its pool, its curriculum and its check for Ctrl+C."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from unity_rl.errors import IS_COMMAND_LINE, StoppedError
from unity_rl.files import user_path
from unity_rl.pools.base import EnvPool, Workers
from unity_rl.pools.opening import temporary_pool
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.runner.curriculum import Curriculum
from unity_rl.settings.run import EnvSettings, RunSettings
from unity_rl.storage.folder import RunFolder
from unity_rl.unity.demonstrations import names_recordings
from unity_rl.unity.side_channels import SideChannelRouter
from unity_rl.windows import delayed_closing

_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
_HANG_SECONDS = 3.0

logger = logging.getLogger(__name__)


class RunOptions(NamedTuple):
    """The arguments of ``train`` that are not settings, and so are not stored."""

    resume: bool
    force: bool
    inference: bool
    inference_steps: int | None  # None plays until it is stopped
    channels: SideChannelRouter
    show_progress: bool
    ray: str | None  # a cluster's address
    lesson: int | None  # in which every curriculum starts
    callbacks: Sequence[Any] = ()  # the user's
    encoder: Callable[..., Any] | None = None  # the user's


class RunContext(NamedTuple):
    settings: RunSettings
    options: RunOptions
    pool: Workers
    folder: RunFolder  # which is claimed
    recordings: Recordings
    curriculum: Curriculum
    game: str | None  # the fingerprint that tells one build from another
    check_stop: Callable[[], None]


@contextlib.contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Yield a check that raises ``StoppedError`` once Ctrl+C or a like signal has come.

    Raising from the handler could cut an update or a save in half. Only a further Ctrl+C, when
    the check has not been reached for some seconds, does that: it is the way out of a hang.

    A Python program gets the signal once all is saved, so that Ctrl+C ends its loop of runs too.
    """
    received: list[tuple[str, float]] = []
    numbers: list[int] = []
    noticed = False

    def note_closing() -> None:
        received.append(("The console is closing.", time.monotonic()))

    def handle(number: int, frame: FrameType | None) -> None:
        numbers.append(number)
        received.append((f"Received {signal.Signals(number).name}.", time.monotonic()))
        if not noticed and received[-1][1] - received[0][1] > _HANG_SECONDS:
            raise KeyboardInterrupt

    def check() -> None:
        nonlocal noticed
        if received:
            noticed = True
            raise StoppedError(received[0][0])

    def pass_on(_: object, error: BaseException | None, __: object) -> None:
        is_clean = error is None or isinstance(error, StoppedError)
        if numbers and is_clean and not IS_COMMAND_LINE.get():
            signal.raise_signal(numbers[0])
            if signal.getsignal(numbers[0]) is signal.SIG_IGN:  # as after a shell's &
                raise KeyboardInterrupt

    with contextlib.ExitStack() as restore:
        restore.push(pass_on)
        if threading.current_thread() is threading.main_thread():
            for name in _SIGNAL_NAMES:
                number = getattr(signal, name, None)
                # Under nohup, SIGHUP is ignored so that the run outlives its terminal.
                if number and not (name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN):
                    restore.callback(signal.signal, number, signal.signal(number, handle) or 0)
        restore.enter_context(delayed_closing(note_closing))
        yield check


@contextlib.contextmanager
def open_env(settings: EnvSettings, **options: Any) -> Iterator[tuple[EnvPool, Callable[[], None]]]:
    """Yield a pool, and the check for Ctrl+C. The options are those of ``open_pool``."""
    with (
        deferred_signals() as check_stop,
        temporary_pool(settings, check_stop=check_stop, **options) as pool,
    ):
        yield pool, check_stop


def load_demonstrations(settings: RunSettings, may_be_missing: bool) -> Recordings:
    recordings = Recordings(settings.float_image_order, settings.renamed_sensors)
    tables = settings.action_tables()
    for name in dict.fromkeys([*settings.recordings(), *tables]):
        is_table = name in tables and not names_recordings(name)
        if may_be_missing and not os.path.exists(user_path(name)):  # noqa: PTH110
            logger.warning(
                "The %s %s is missing.", "action table" if is_table else "recording", name
            )
        elif is_table:
            recordings.read_table(name)
        else:
            recordings.read(name)
    return recordings

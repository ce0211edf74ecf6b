"""What Windows does differently: files that are open, reserved names, long paths and consoles.

Each function can be called on any system, and changes nothing on the others.
"""

import contextlib
import ctypes
import errno
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

_T = TypeVar("_T")

IS_WINDOWS = sys.platform == "win32"
DEVICE_NAME = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[\d¹²³]) *(\..*)?", re.I)
LONGEST_PATH = 259  # characters, unless the system's setting LongPathsEnabled is on
_LONGEST_FOLDER = 247  # which leaves room for a name of 12
_RETRY_PAUSES = (0.02, 0.08, 0.2, 0.4, 0.8)  # seconds
_CTRL_CLOSE_EVENT = 2  # those above it are for logging off and shutting down

_IN_USE = (
    "Another program may have it open, such as the Unity Editor, TensorBoard, a spreadsheet or a "
    "virus scanner. Close that program, or else check that your account has access there."
)
TOO_LONG = (
    f"Windows allows a path only {LONGEST_PATH} characters. Use a folder with a shorter path, such "
    "as C:\\rl, or turn on Windows' setting LongPathsEnabled."
)


def retried(operation: Callable[..., _T], *arguments: Any) -> _T:
    """Windows will not replace or move a file that another program has open, and may not open it.
    A virus scanner, or the Editor as it imports a model, lets go within a moment."""
    for pause in _RETRY_PAUSES if IS_WINDOWS else ():
        with contextlib.suppress(PermissionError):
            return operation(*arguments)
        time.sleep(pause)
    return operation(*arguments)


def name_problem(path: str | Path) -> str | None:
    """Why Windows cannot give a new file or folder this path."""
    for name in PureWindowsPath(path).parts if IS_WINDOWS else ():
        if DEVICE_NAME.fullmatch(name):
            return f"Windows keeps the name '{name}' for a device"
        if name != ".." and name.endswith((".", " ")):
            return f"Windows allows no dot or space at the end of a name, as in '{name}'"
    return None


def refuse_reserved(path: Path) -> None:
    """Opening ``con.mp4`` would not fail: it would write to the console."""
    if problem := name_problem(path):
        raise OSError(errno.EINVAL, problem, str(path))


def explained(error: OSError, advice: str = "") -> str:
    """The cause of a failure and what to do, which is ``advice`` unless Windows is the cause."""
    cause, path = error.strerror or str(error), str(error.filename2 or error.filename or "")
    longest = max(len(str(each or "")) for each in (error.filename, error.filename2))
    if problem := name_problem(path):
        cause, advice = problem, "Choose another name."
    elif IS_WINDOWS and isinstance(error, PermissionError):
        is_folder = not error.filename2 and os.path.isdir(path)  # noqa: PTH112 (never raises)
        advice = advice if is_folder else _IN_USE
    elif IS_WINDOWS and isinstance(error, FileNotFoundError) and longest > _LONGEST_FOLDER:
        advice = TOO_LONG
    return f"{cause.rstrip('.')}. {advice}".strip()


@contextlib.contextmanager
def delayed_closing(on_close: Callable[[], None]) -> Iterator[None]:
    """If the console is closed, call that and keep the process alive until the body has ended.

    Windows ends a process as soon as its handlers return, which Python's own does at once, and in
    any case after 5 seconds. It calls the newest handler first, on a thread of its own.
    """
    has_ended = threading.Event()

    def handle(event: int) -> bool:
        if event >= _CTRL_CLOSE_EVENT:
            on_close()
            has_ended.wait()
        return False  # so Python gets Ctrl+C and Ctrl+Break as signals

    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(handle)
            ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, True)
            stack.callback(ctypes.windll.kernel32.SetConsoleCtrlHandler, handler, False)
        stack.callback(has_ended.set)  # first, since removing a handler waits for a running one
        yield

"""The entry point: logging, and exit statuses."""

import contextlib
import gc
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from unity_rl.cli.arguments import parse_arguments
from unity_rl.errors import InputError, StoppedError, UnityRLError
from unity_rl.files import printable

logger = logging.getLogger("unity_rl")


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a Windows pipe cannot encode every name
            stream.reconfigure(errors="backslashreplace")
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    with _logging_to_console():
        try:
            from unity_rl.cli.commands import COMMANDS

            _print(COMMANDS[arguments.command](arguments))
        except (StoppedError, KeyboardInterrupt):
            logger.info("Stopped.")
        except UnityRLError as error:
            logger.error("%s", error, exc_info=arguments.debug)
            return 2 if isinstance(error, InputError) else 1
    return 0


def run() -> NoReturn:
    """The program. Torch makes a million objects that never die, and sweeping them costs time."""
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()  # or the interpreter sweeps them all once more as it exits
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # the reader has gone, and Python's own last flush would exit with 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def _print(text: str) -> None:
    with contextlib.suppress(OSError):  # the reader has gone
        print(printable(text), flush=True)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return printable(label + super().format(record))


@contextlib.contextmanager
def _logging_to_console() -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)

"""The commands. Each calls the Python API, and prints its result.

What is slow to import is imported where it is used, so that ``--help`` answers at once.
"""

import contextlib
import gc
import io
import json
import logging
import logging.handlers
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from glob import glob
from inspect import signature
from pathlib import Path
from typing import Any, NoReturn

import unity_rl
from unity_rl.cli import text
from unity_rl.cli.arguments import mlagents_overrides, parse_arguments
from unity_rl.errors import IS_COMMAND_LINE, WITHOUT_RESUME, InputError, StoppedError, UnityRLError
from unity_rl.files import printable

_BELOW_MIN_RETURN = 3

logger = logging.getLogger("unity_rl")


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a Windows pipe cannot encode every name
            stream.reconfigure(errors="backslashreplace")
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    with _logging_to_console():
        try:
            arguments.overrides = _overrides(arguments)
            _print(COMMANDS[arguments.command](arguments))
        except (StoppedError, KeyboardInterrupt):
            logger.info("Stopped.")
        except UnityRLError as error:
            message = str(error)
            for advice, instead in WITHOUT_RESUME.items() if arguments.command != "train" else ():
                message = message.replace(advice, instead)
            logger.error("%s", message, exc_info=arguments.debug)
            return 2 if isinstance(error, InputError) else 1
    return getattr(arguments, "status", 0)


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


def _print(output: str) -> None:
    with contextlib.suppress(OSError):  # the reader has gone
        print(printable(output), flush=True)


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
    token = IS_COMMAND_LINE.set(True)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        IS_COMMAND_LINE.reset(token)


def train(arguments: Namespace) -> str:
    from unity_rl.settings.resuming import NO_CONFIG

    arguments.overrides |= mlagents_overrides(arguments)
    if arguments.seed == "-1":  # how mlagents-learn asks for a random one
        arguments.seed = arguments.overrides["seed"] = None
    arguments.config = arguments.config or NO_CONFIG
    arguments.resume = arguments.resume or getattr(arguments, "--load")
    return text.of_training(_call(unity_rl.train, arguments))


def evaluate(arguments: Namespace) -> str:
    if arguments.min_return is not None:  # a check that is stopped has not passed
        arguments.status = _BELOW_MIN_RETURN
    with contextlib.redirect_stdout(sys.stderr):  # environments print; the result stands alone
        result = _call(unity_rl.evaluate, arguments)
    if result.get("passed"):
        arguments.status = 0
    elif arguments.min_return is not None:
        logger.error("%s", text.of_failed_check(result, arguments.min_return))
    return _shown(result, arguments, text.episodes_csv if arguments.csv else text.of_evaluation)


def tournament(arguments: Namespace) -> str:
    result = _call(unity_rl.tournament, arguments, *_expanded(arguments.patterns))
    return _shown(result, arguments, text.of_tournament)


def runs(arguments: Namespace) -> str:
    result = _call(unity_rl.runs, arguments, *_expanded(arguments.patterns))
    return _shown(result, arguments, text.runs_csv if arguments.csv else text.of_runs)


def report(arguments: Namespace) -> str:
    return _call(unity_rl.report, arguments, *_expanded(arguments.patterns))["report"]


def tune(arguments: Namespace) -> str:
    return _shown(_call(unity_rl.tune, arguments), arguments, text.of_tuning)


def export(arguments: Namespace) -> str:
    return "\n".join(_call(unity_rl.export, arguments)["models"].values())


def plot(arguments: Namespace) -> str:
    return _call(unity_rl.plot, arguments, *_expanded(arguments.patterns))["plot"]


def check(arguments: Namespace) -> str:
    """The verdict is a comment, so that the output remains a config."""
    from unity_rl.settings.yaml_text import to_yaml

    warnings = logging.handlers.BufferingHandler(sys.maxsize)
    warnings.setLevel(logging.WARNING)
    logger.addHandler(warnings)
    try:
        settings = _call(unity_rl.check, arguments)
    finally:
        logger.removeHandler(warnings)
    count = len(warnings.buffer)
    remark = f", but it has {count} warning{'s' * (count > 1)}" if count else ""
    return (
        f"# This config is valid{remark}.\n# These are its settings, with the defaults filled in.\n"
        + to_yaml(settings, (sys.stdout.encoding or "utf-8").lower()).rstrip()
    )


def inspect(arguments: Namespace) -> str:
    with contextlib.redirect_stdout(sys.stderr):
        result = _call(unity_rl.inspect, arguments)
    return _shown(result, arguments, text.of_inspection)


def push(arguments: Namespace) -> str:
    by_id = arguments.run_id and Path("results", arguments.run_id)
    arguments.run = arguments.run or arguments.local_dir or by_id or "."
    arguments.repo_id = arguments.repo_id or arguments.repository
    return _call(unity_rl.push, arguments)["url"]


def pull(arguments: Namespace) -> str:
    if arguments.repo_id:  # the form of mlagents-load-from-hf, with its default
        arguments.results_dir = arguments.results_dir or "."
    arguments.repo_id = arguments.repo_id or arguments.repository
    return _call(unity_rl.pull, arguments)["run"]


def doctor(arguments: Namespace) -> str:
    from unity_rl.cli.doctor import describe_machine
    from unity_rl.pools.supervisor import EDITOR_PORT

    port = EDITOR_PORT if arguments.base_port is None else arguments.base_port
    if not 0 < port < 2**16:
        raise InputError(f"--base-port is {port}, but must be from 1 to 65535.")
    return describe_machine(arguments.results_dir, port)


def _expanded(patterns: Sequence[str]) -> list[str]:
    """Windows' shells leave results/* for the program to expand."""
    return [
        path
        for each in patterns
        for path in ([each] if os.path.exists(each) else sorted(glob(each)) or [each])  # noqa: PTH110, PTH207
    ]


def _shown(result: dict[str, Any], arguments: Namespace, describe: Callable[..., str]) -> str:
    return json.dumps(result, indent=2) if arguments.json else describe(result)


def _overrides(arguments: Namespace) -> dict[str, Any]:
    from unity_rl.settings.loading import parse_assignment
    from unity_rl.settings.yaml_text import dotted

    return dotted(map(parse_assignment, getattr(arguments, "set", None) or []))


def _call(function: Callable[..., Any], arguments: Namespace, *first: Any) -> dict[str, Any]:
    """Each flag that was given goes to the function's parameter of the same name."""
    given = {name: getattr(arguments, name, None) for name in signature(function).parameters}
    return function(*first, **{name: value for name, value in given.items() if value is not None})


COMMANDS: dict[str, Callable[[Namespace], str]] = {
    "train": train,
    "eval": evaluate,
    "tournament": tournament,
    "runs": runs,
    "report": report,
    "tune": tune,
    "export": export,
    "plot": plot,
    "check": check,
    "inspect": inspect,
    "push": push,
    "pull": pull,
    "doctor": doctor,
}

"""Expected failures. Each message names its cause and what to do about it.

Messages name the command's flags. A ``Caller`` rewords them for a program in Python.
"""

import contextlib
import functools
import importlib.util
import inspect
import logging
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from errno import ENOMEM
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")

IS_COMMAND_LINE = ContextVar("is_command_line", default=False)

_SWITCHES = {
    **{f"--{name}": f"{name}=True" for name in ("resume", "force", "inference", "render")},
    "--deterministic": "deterministic=True",
    "--sampled": "deterministic=False",
    "--no-graphics": 'overrides={"engine.graphics": False}',
}
_FLAGS = (
    *_SWITCHES,
    *("--env", "--env-args", "--num-envs", "--max-steps", "--seed", "--timeout-wait", "--set"),
    *("--run-id", "--results-dir", "--initialize-from", "--ray", "--checkpoint", "--opponent"),
    *("--lesson", "--video", "--frames", "--out", "--package-version"),
    *("--curriculum", "--sampler", "--min-return", "--seconds"),
    *("--budget", "--trial-time", "--parallel", "--search"),
)
# What a pool's errors advise in place of resuming, for a caller that has no run.
WITHOUT_RESUME = {
    "then add --resume": "then try again",
    "and add --resume, or start a new run": "and try again, or use a policy for the new scene",
    "Run the same command with --resume, which matches them by name": (
        "Start again, and check that they come in the order that the policy expects"
    ),
}
_WORDING = rf"""(?mx)
    ^[ \t]+\S.*                                    # kept: a line of the game's log,
  | (?<!\w)'.*?'(?!\w) | ".*?"                     # quoted text,
  | \bunity-rl\ (?:train|eval|export)\ .*?(?=[.,](?:\s|$)|$)  # and a whole command
  | (?P<debug>\ [A-Z][^.\n]*\ --debug\ [^.\n]*\.)  # a caller has the traceback already
  | (?<!\S)--env-args\ (?P<words>.*[^.\n])$
  | (?<![^\s(])(?:
        (?P<switch>{"|".join(_SWITCHES)})
      | (?P<flag>{"|".join(_FLAGS)})
        (?:\ (?P<value>"[^"]*"|'[^']*'|best|local|[A-Z]+\b|(?=\S*[\d:/=])\S*[^\s.,;)]))?
    )(?=[.,;:)]?(?:\s|$))
"""


class UnityRLError(Exception):
    """The base of every expected failure."""


class InputError(UnityRLError):
    """A setting, file or scene that cannot be used. The command exits with status 2."""


class RunError(UnityRLError):
    """A failure while running. The command exits with status 1."""


class PlayerError(RunError):
    """A player crashed, froze or left. A new launch of it may do better."""


class PlayerQuitError(PlayerError):
    """A player said goodbye, as it does when its window is closed."""


class DamagedError(InputError):
    """A stored file that cannot be used. An earlier one may serve."""


class NoDisplayError(InputError):
    """A scene has cameras, and the machine has nothing to draw on."""


class DivergedError(RunError):
    """A behaviour's networks are past saving."""

    def __init__(self, behavior: str, symptom: str) -> None:
        super().__init__(
            f"Learning of '{behavior}' has diverged: {symptom}. Its networks cannot recover from "
            "that, but earlier checkpoints are kept. Lower algorithm.learning_rate, and check the "
            "scene for huge rewards."
        )
        self.behavior = behavior
        self._symptom = symptom

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.behavior, self._symptom)  # so that it can come from an actor


class StoppedError(UnityRLError):
    """The user ended the run on purpose, with a signal or the Editor's Stop button."""


class PausedError(StoppedError):
    """The Editor has left Play mode, and its pool is ready for it to come back."""


def is_out_of_memory(error: BaseException) -> bool:
    """Torch reports it as a ``RuntimeError``, in words that depend on the system and the device."""
    words = "can't allocate memory", "not enough memory", "out of memory", "bad_alloc"
    is_from_torch = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return is_from_torch or isinstance(error, MemoryError) or getattr(error, "errno", 0) == ENOMEM


def install_command(packages: str) -> str:
    """It names this Python, since a bare ``pip`` is another's when ``run.py`` is used."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    if importlib.util.find_spec("pip"):
        is_quoted = sys.platform == "win32" and python != sys.executable
        return f"{python} -m pip install {packages}" + " (in PowerShell, put & first)" * is_quoted
    return f"uv pip install --python {python} {packages}"  # its environments have no pip


class Caller:
    """Inside ``with``, errors and log messages say ``resume=True`` for ``--resume``.

    ``given`` holds the caller's arguments, and ``phrases`` its own words for some advice.
    """

    def __init__(self, given: Any, phrases: Mapping[str, str]) -> None:
        _reword_log_records()
        self.texts = tuple(_texts_in(given))
        self.phrases = phrases

    def __enter__(self) -> None:
        _callers.append(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _callers.remove(self)
        if isinstance(error, UnityRLError):
            cause = "" if isinstance(error.__cause__, UnityRLError) else str(error.__cause__)
            error.args = (with_arguments(str(error), (*self.texts, cause), self.phrases),)


_callers: list[Caller] = []  # of the running calls. It is shared, since a run's threads log too.
_wordings: list[Callable[[str], str]] = []


@contextlib.contextmanager
def worded_by(wording: Callable[[str], str]) -> Iterator[None]:
    """Pass errors and log messages through ``wording``, before a ``Caller`` rewords them."""
    _reword_log_records()
    _wordings.append(wording)
    try:
        yield
    except UnityRLError as error:
        error.args = (wording(str(error)),)
        raise
    finally:
        _wordings.remove(wording)


def naming_arguments(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make each call of a public function a ``Caller``, unless the command makes it."""
    phrases = {} if "resume" in inspect.signature(function).parameters else WITHOUT_RESUME

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        if IS_COMMAND_LINE.get():
            return function(*arguments, **keywords)
        with Caller([arguments, keywords], phrases):
            return function(*arguments, **keywords)

    return call


def with_arguments(
    message: str, own_texts: tuple[str, ...] = (), phrases: Mapping[str, str] = {}
) -> str:
    """Put arguments in the place of flags, except within the user's own texts, such as paths."""
    # A game's own argument may be spelled as one of our flags. Messages show those in quotes.
    first = [re.escape(text) for text in own_texts if re.search(r"\s--", text)]
    first += (rf"(?<!\S){re.escape(phrase)}(?![\w-])" for phrase in phrases)
    pattern = _WORDING.replace("(?mx)", "(?mx)" + "".join(f"{each}|" for each in first))
    return re.sub(pattern, lambda match: phrases.get(match[0]) or _as_argument(match), message)


def _as_argument(match: re.Match[str]) -> str:
    if match["debug"]:
        return ""
    if match["switch"]:
        return f"`{_SWITCHES[match['switch']]}`"
    if match["words"]:
        try:
            return f"`env_args={shlex.split(match['words'])}`"
        except ValueError:  # an unmatched quote
            return f"`env_args` {match['words']}"
    if not match["flag"]:
        return match[0]
    name = "overrides" if match["flag"] == "--set" else match["flag"][2:].replace("-", "_")
    if not (value := (match["value"] or "").strip("\"'")):
        return f"`{name}`"
    if name == "overrides":
        key, _, value = value.partition("=")
        return f'`overrides={{"{key}": {_as_python(value)}}}`'
    return f"`{name}={value}`" if value.isalpha() and value.isupper() else f'`{name}="{value}"`'


def _as_python(value: str) -> str:
    """From the YAML of ``--set``. A word in capitals is a placeholder."""
    if value in ("true", "false", "null"):
        return "None" if value == "null" else value.capitalize()
    if value.startswith("{"):
        return re.sub(r"[^{},:\s][^{},:]*", lambda word: _as_python(word[0]), value)
    return value if re.fullmatch(r"[A-Z]+|-?[\d.]+", value) else f'"{value}"'


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(each)
    elif isinstance(value, str) or hasattr(value, "__fspath__"):
        yield str(value)


@functools.cache
def _reword_log_records() -> None:
    """A filter would miss the loggers of modules, and a handler would silence logging's default."""
    make_record = logging.getLogRecordFactory()

    def make_reworded(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if not f"{record.name}.".startswith("unity_rl."):
            return record
        for wording in _wordings[-1:]:
            if (reworded := wording(record.getMessage())) != record.getMessage():
                record.msg, record.args = reworded, ()
        if (callers := _callers.copy()) and "--" in record.getMessage():
            texts = tuple(text for caller in callers for text in caller.texts)
            record.msg = with_arguments(record.getMessage(), texts, callers[-1].phrases)
            record.args = ()
        return record

    logging.setLogRecordFactory(make_reworded)

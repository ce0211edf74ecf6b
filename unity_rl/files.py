"""Paths, text and files as users give them."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from unity_rl.errors import DamagedError, InputError
from unity_rl.windows import IS_WINDOWS

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

# Without a byte order mark, the first that fits. Older Windows programs save the second, and older
# Mac programs the last. Any bytes fit that one, so nothing is ever guessed.
_ENCODINGS = ["utf-8", "cp1252", "mac-roman"]
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_WEB_PAGES = (b"<!doctype html", b"<html")
_GIVE_THE_ONNX = "Give the .onnx file that it was made from, or export one from its run."
_ARCHIVE = "an archive", "Unpack it first."
_WORKBOOK = "a spreadsheet", "Save an action table as CSV."
_CONFIG = "a config", "'unity-rl train' and 'unity-rl check' take one."
# What each is, and what to do with it.
_BY_SUFFIX = {
    ".nn": (
        "a Barracuda model from the TensorFlow versions of ML-Agents",
        "Only Unity can play it. Train again to get an .onnx file.",
    ),
    ".sentis": ("a model in Sentis's own format", f"Only Unity can play it. {_GIVE_THE_ONNX}"),
    ".meta": ("Unity's import settings for an asset", "Give the asset itself, without .meta."),
    ".onnx": (
        "an ONNX model",
        "'unity-rl eval' plays it. To go on training, give the run's folder.",
    ),
    ".pt": ("a checkpoint", "Give its run's folder; eval and export also take --checkpoint."),
    ".demo": ("a recording", "'unity-rl inspect' describes it, and a config can learn from it."),
    **dict.fromkeys((".yaml", ".yml"), _CONFIG),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), _WORKBOOK),
    **dict.fromkeys((".zip", ".7z", ".rar", ".gz", ".tgz", ".tar"), _ARCHIVE),
}


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ``~`` expanded. ``Path.expanduser`` raises on a file whose name merely starts so."""
    if IS_WINDOWS and Path(path).parts[:1] != ("~",):  # it would take ~$a.demo for a user's folder
        return Path(path)
    return Path(os.path.expanduser(path))  # noqa: PTH111


def absolute_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(user_path(path)))  # noqa: PTH100 (keeps symlinks)


def printable(text: str) -> str:
    """Drop the control characters that a terminal would act on."""
    return _CONTROL_CHARACTERS.sub("", text)


def decode(content: bytes) -> str:
    """A text file, in whichever encoding an editor or a spreadsheet saved it."""
    with contextlib.suppress(UnicodeDecodeError):
        return content.decode("utf-8-sig").rstrip("\x1a")
    from bs4 import UnicodeDammit  # which every start would otherwise wait for

    return str(UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup).rstrip("\x1a")


def refuse_wrong_file(path: Path, wanted: str) -> None:
    """``wanted`` is in words, such as ``a checkpoint``. Any other fault is left to the reader."""
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        return
    kind, advice = _BY_SUFFIX.get(path.suffix.lower(), (wanted, ""))
    if kind != wanted:
        raise InputError(f"{path} is {kind}, not {wanted}. {advice}")
    refuse_placeholder(path)


def refuse_placeholder(path: Path) -> None:
    """What a clone or a download leaves under the name of the real file."""
    start = b""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(256).lstrip().lower()
    if start.startswith(_LFS_POINTER):
        raise InputError(
            f"{path} is a Git LFS pointer: a few lines that stand in for the real file. Install "
            "Git LFS, and run 'git lfs pull' in a clone of its repository."
        )
    if start.startswith(_WEB_PAGES):
        raise InputError(
            f"{path} is a web page that was saved under the file's name. Download the file "
            "itself, with the site's Raw or Download button."
        )


def read_first_intact(paths: Iterable[Path], read: Callable[[Path], _T]) -> tuple[Path, _T]:
    """Of a behaviour's checkpoints, latest first. A warning names the damaged ones before it."""
    problems = []
    for path in paths:
        try:
            checkpoint = read(path)
        except DamagedError as error:
            problems.append(str(error))
            continue
        if problems:
            logger.warning("%s Falling back to %s.", " ".join(problems), path.name)
        return path, checkpoint
    raise DamagedError(
        f"{' '.join(problems)} There is no other to fall back to. Restore one from a backup, or "
        "train afresh with another --run-id."
    )

"""The layout of a run's folder, and writing to it safely."""

import contextlib
import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from unity_rl.errors import InputError
from unity_rl.paths import user_path
from unity_rl.wrong_files import refuse_wrong_file

CONFIGURATION = "configuration.yaml"
SUMMARY = "summary.json"
LOGS = "run_logs"
EVALUATION_LOGS = f"{LOGS}/evaluation"
GIVEN_CONFIG = f"{LOGS}/given_config.json"
CHECKPOINT_PATTERN = "checkpoint-*.pt"
EVENTS_PREFIX = "events.out.tfevents."
REPLAY_PATTERN = "replay/rows-*.npz"
SHIPPED = "shipped.json"
INFERENCE = "inference"
DAMAGED = ".damaged"
_LOCK = ".lock"
_PARTIAL = ".partial"

_LOG_FILES = tuple(
    f"{folder}/Player-*.{kind}" for folder in (EVALUATION_LOGS, LOGS) for kind in ("log", "out")
)
_BEHAVIOR_FILES = (
    f"*/{REPLAY_PATTERN}",
    f"*/{CHECKPOINT_PATTERN}",
    f"*/{CHECKPOINT_PATTERN}{DAMAGED}",
    f"*/{SHIPPED}",
    f"*/{INFERENCE}/{EVENTS_PREFIX}*",
    f"*/{EVENTS_PREFIX}*",
)
_UNFINISHED_FILES = tuple(
    name + _PARTIAL
    for name in (f"*/{REPLAY_PATTERN}", f"*/{CHECKPOINT_PATTERN}", f"*/{SHIPPED}", "*.onnx")
)
_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


class RunFolder:
    def __init__(self, path: Path, resumed: bool = False) -> None:
        self.path = user_path(path).absolute()
        self.resumed = resumed
        self.logs = self.path / LOGS
        self.holds_earlier_run = False
        self._behavior_folders: dict[str, Path] = {}

    @contextlib.contextmanager
    def claim(self, force: bool) -> Iterator[None]:
        """Hold the folder for one trainer. An earlier run's results stay until ``begin``."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path / _LOCK, timeout=0))
                self.holds_earlier_run = self.resumed or self._holds_something()
                if self.holds_earlier_run and not (force or self.resumed):
                    raise InputError(
                        f"The run folder {self.path} already exists. Add --resume to carry on, "
                        "choose another --run-id, or add --force to overwrite that run."
                    )
                if not self.resumed:
                    self._remove(_LOG_FILES)
            except filelock.Timeout as error:
                raise InputError(
                    f"Another trainer is writing to {self.path}. Choose another --run-id."
                ) from error
            except OSError as error:
                raise InputError(
                    f"Cannot write to {self.path}: {error.strerror}. Choose another --results-dir."
                ) from error
            yield

    def begin(self, configuration: str, given_config: str, spared: Collection[Path] = ()) -> None:
        """Write this run's settings. Unless it is resumed, an earlier run's results go."""
        self._remove((SUMMARY, *_UNFINISHED_FILES))
        if not self.resumed:
            for checkpoint in list(self.path.glob(f"*/{CHECKPOINT_PATTERN}")):
                if checkpoint.parent not in spared:
                    model_path(checkpoint.parent).unlink(missing_ok=True)
            self._remove(_BEHAVIOR_FILES, spared)
        self.holds_earlier_run = False
        self.write_text(CONFIGURATION, configuration)
        self.logs.mkdir(exist_ok=True)
        self.write_text(GIVEN_CONFIG, given_config)

    def adopt(self, name: str, folder: Path) -> None:
        """Keep a resumed behaviour in the folder that it has."""
        self._behavior_folders[name] = folder

    def behavior(self, name: str) -> Path:
        if name not in self._behavior_folders:
            taken = [path.name for path in self._behavior_folders.values()]
            self._behavior_folders[name] = self.path / safe_name(name, taken)
            self._behavior_folders[name].mkdir(exist_ok=True)
        return self._behavior_folders[name]

    def write_text(self, name: str, text: str) -> None:
        with replacing(self.path / name) as file:
            file.write(text.encode("utf-8", errors="backslashreplace"))

    def _holds_something(self) -> bool:
        """A run that ended before it had anything to save does not block another attempt."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            summary = json.loads((self.path / SUMMARY).read_bytes())
            if summary["status"] in ("failed", "stopped") and not summary["behaviors"]:
                return any(self.path.glob(f"*/{CHECKPOINT_PATTERN}"))
        return any(entry.name not in (_LOCK, LOGS) for entry in self.path.iterdir())

    def _remove(self, patterns: tuple[str, ...], spared: Collection[Path] = ()) -> None:
        for pattern in patterns:
            for file in list(self.path.glob(pattern)):
                inner = [self.path / each for each in file.relative_to(self.path).parents[:-1]]
                if file.is_file() and not any(
                    folder.is_symlink() or folder in spared for folder in inner
                ):
                    file.unlink()
                    with contextlib.suppress(OSError):  # they stay while they hold other files
                        for folder in inner:
                            folder.rmdir()


def existing_run(run: str | os.PathLike[str]) -> Path:
    folder = user_path(run)
    refuse_wrong_file(folder, "a run's folder")
    if not os.path.isfile(folder / CONFIGURATION):  # noqa: PTH113 (never raises)
        raise InputError(
            f"{folder} is not a run folder: it has no {CONFIGURATION}. "
            "Give the folder that training made, such as results/reacher."
        )
    return folder


def safe_name(behavior: str, taken: Collection[str] = ()) -> str:
    """A behaviour's name comes from a player, so it is not trusted as a path."""
    safe = re.sub(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|]', "_", behavior)[:60].strip(". ")
    folded = safe.casefold()  # Windows and macOS ignore case
    if (
        safe != behavior
        or not safe
        or folded in {*map(str.casefold, taken), CONFIGURATION, SUMMARY, LOGS}
        or folded.endswith((".onnx", _PARTIAL))
        or _WINDOWS_DEVICES.fullmatch(safe)
    ):
        return f"{safe.replace('.', '_')}_{hashlib.sha256(behavior.encode()).hexdigest()[:8]}"
    return safe


def is_folder_of(behavior: str, folder: Path) -> bool:
    """Under its own name, or the one it gets when another has that. macOS decomposes accents."""
    names = safe_name(behavior), safe_name(behavior, taken=[behavior]), folder.name
    *own, found = (unicodedata.normalize("NFC", name).casefold() for name in names)
    return found in own


def model_path(behavior_folder: Path) -> Path:
    return behavior_folder.with_name(f"{behavior_folder.name}.onnx")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[Any]]:
    """Write a file so that it is either whole or untouched, whenever the process dies."""
    partial = path.with_name(path.name + _PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _sync_folder(folder: Path) -> None:
    """Make a new name outlast a power cut, before older files go. Windows cannot, nor needs to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

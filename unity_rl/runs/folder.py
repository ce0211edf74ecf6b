"""The layout of a run's folder, and writing to it safely."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from unity_rl.errors import InputError

CONFIGURATION = "configuration.yaml"
SUMMARY = "summary.json"
LOGS = "run_logs"
CHECKPOINT_PATTERN = "checkpoint-*.pt"
_LOCK = ".lock"
_PARTIAL = ".partial"

_LOG_FILES = (f"{LOGS}/Player-*.log", f"{LOGS}/Player-*.out")
_RESULT_FILES = (
    CONFIGURATION,
    SUMMARY,
    f"*/{CHECKPOINT_PATTERN}",
    f"*/{CHECKPOINT_PATTERN}{_PARTIAL}",
    "*/events.out.tfevents.*",
)
_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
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
                self.holds_earlier_run = self._holds_something()
                if self.holds_earlier_run and not force:
                    raise InputError(
                        f"The run folder {self.path} already exists. Choose another --run-id, "
                        "or add --force to overwrite that run."
                    )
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

    def begin(self, configuration: str) -> None:
        """Replace any earlier run's results with this run's configuration."""
        self._remove(_RESULT_FILES)
        self.holds_earlier_run = False
        self.write_text(CONFIGURATION, configuration)

    def behavior(self, name: str) -> Path:
        """A behaviour's folder. Its name comes from a player, so it is not trusted as a path."""
        if name not in self._behavior_folders:
            # Windows and macOS ignore case.
            taken = {path.name.casefold() for path in self._behavior_folders.values()}
            safe = re.sub(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|]', "_", name)[:60].strip(". ")
            if (
                safe != name
                or not safe
                or safe.casefold() in {*taken, CONFIGURATION, SUMMARY, LOGS}
                or _WINDOWS_DEVICES.fullmatch(safe)
            ):
                safe = f"{safe.replace('.', '_')}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
            self._behavior_folders[name] = self.path / safe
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
        return any(entry.name != _LOCK for entry in self.path.iterdir())

    def _remove(self, patterns: tuple[str, ...]) -> None:
        for pattern in patterns:
            for file in list(self.path.glob(pattern)):
                if file.parent == self.path:
                    file.unlink()
                elif not file.parent.is_symlink():
                    file.unlink()
                    with contextlib.suppress(OSError):  # stays while it holds other files
                        file.parent.rmdir()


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
    finally:
        partial.unlink(missing_ok=True)

"""Writing one behaviour's checkpoints and replay, on a thread, while training goes on."""

import contextlib
import errno
import logging
import re
import secrets
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from unity_rl.buffers.replay import ReplayBuffer
from unity_rl.errors import RunError
from unity_rl.files import refuse_placeholder
from unity_rl.settings.private import private_folder
from unity_rl.storage.checkpoints import Checkpoint, Parts, serialize
from unity_rl.storage.folder import (
    REPLAY_PATTERN,
    RunFolder,
    is_our_model,
    numbered_model_path,
    replacing,
    write_bytes,
)
from unity_rl.storage.ranking import (
    highest_scoring,
    prune_checkpoints,
    ranked,
    read_shipped,
    step_of,
)

logger = logging.getLogger(__name__)

# Replay is written as it grows, so that no checkpoint has more than this left to copy.
PART_BYTES = 16 * 1024**2
RETRY_SECONDS = 5.0  # also how often the latest checkpoint is looked for
GIVE_UP_SECONDS = 60.0

# Format 1 of the replay files holds rewards after reward_clip and reward_scale. Its checkpoint
# says what those were.
FORMAT_VERSION = 2
_NAME = re.compile(r"rows-(\d+)-(\d+)\.npz")


class ReplayFiles:
    """Replay on the disk: one file for each range of rows, which is never rewritten."""

    def __init__(self, behavior_folder: Path) -> None:
        self._folder = behavior_folder

    def write(self, rows: range, arrays: Mapping[str, np.ndarray]) -> None:
        path = self._folder / REPLAY_PATTERN.replace("*", f"{rows.start}-{rows.stop}")
        path.parent.mkdir(exist_ok=True)
        # Rendered pictures shrink severalfold at the fastest level. Floats are not worth the time.
        has_pictures = any(array.dtype == np.uint8 for array in arrays.values())
        method = zipfile.ZIP_DEFLATED if has_pictures else zipfile.ZIP_STORED
        with (
            replacing(path) as file,
            zipfile.ZipFile(file, "w", method, compresslevel=1) as archive,
        ):
            for name, array in {**arrays, "format_version": np.array(FORMAT_VERSION)}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

    def read(self, wanted: range) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """The files that hold any of these rows, oldest first. A damaged one is left out."""
        for rows, path in self._list():
            if rows.stop > wanted.start and rows.start < wanted.stop:
                refuse_placeholder(path)
                try:
                    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                        arrays = dict(archive)
                    version = int(arrays.pop("format_version"))
                except Exception:  # a damaged archive can raise nearly anything
                    continue
                if version <= FORMAT_VERSION:
                    yield rows.start, arrays

    def keep_only(self, wanted: range) -> None:
        for rows, path in self._list():
            if rows.stop <= wanted.start or rows.start >= wanted.stop:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _list(self) -> list[tuple[range, Path]]:
        names = ((_NAME.fullmatch(path.name), path) for path in self._folder.glob(REPLAY_PATTERN))
        files = [(range(int(match[1]), int(match[2])), path) for match, path in names if match]
        return sorted(files, key=lambda file: file[0].start)


class Saver:
    """The thread changes its members only between ``_submit`` and ``wait``."""

    def __init__(
        self, run: RunFolder, folder: Path, keep: int, spread: int, replay: ReplayBuffer | None
    ) -> None:
        """``replay`` is None if none is to be saved. What it already holds came from the folder."""
        self._run = run
        self._folder = folder
        self._keep, self._spread = keep, spread
        self._interim: set[Path] = set()
        self._comparable_since = 0
        resumed = ranked(folder) if run.resumed else []
        self._first_new_step = 1 + max(map(step_of, resumed), default=-1)
        self._latest = resumed[-1] if resumed else None
        shipped = read_shipped(folder) if resumed else None  # it stays until another beats it
        self._shipped = shipped.path_in(folder) if shipped else None
        self._replay = replay
        self._files = ReplayFiles(folder)
        # The rows of the last checkpoint, and of the one before, which is kept whole as a fallback.
        self._saved = self._saved_before = replay.held if replay else range(0)
        self._next_row = self._saved.stop  # the first that is not on the disk
        self._rows_wait = False  # for the next checkpoint, after a part could not be written
        self._has_warned_of_rows = False
        self._unwritten: tuple[Path, Parts, OSError] | None = None
        self._failing_since = self._checked_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1, "unity-rl-saver")
        self._jobs: list[Future[None]] = []
        if replay and run.resumed:  # a killed run leaves rows from after its last checkpoint
            self._files.keep_only(range(self._next_row))

    def keep_up(self) -> None:
        """Call after each exchange."""
        if self._jobs and self._jobs[-1].done():
            self.wait()
        replay = self._replay
        if replay and (replay.held.stop - self._next_row) * replay.row_bytes >= PART_BYTES:
            self._save_new_rows()

    def must_save_again(self) -> bool:
        """Whether the latest checkpoint failed, or has gone. Raises if that has lasted too long."""
        now = time.monotonic()
        if now - self._checked_at < RETRY_SECONDS or not all(job.done() for job in self._jobs):
            return False
        self._checked_at = now
        if self._unwritten and now - self._failing_since >= GIVE_UP_SECONDS:
            path, _, error = self._unwritten
            raise RunError(f"{self._run.explain(error, path)} Then go on with --resume.")
        return not self.is_on_disk(self._latest)

    def is_on_disk(self, checkpoint: Path | None) -> bool:
        try:
            self._run.check_in_place()
            return not self._unwritten and (checkpoint is None or checkpoint.exists())
        except OSError:
            return False

    def save(self, checkpoint: Checkpoint, name: str, is_interim: bool = False) -> Path:
        """Once ``wait`` has returned, ``is_on_disk`` says whether it was written."""
        contents, path = serialize(checkpoint), self._folder / name
        self.wait()
        self._comparable_since = checkpoint.scoring.get("since", 0)
        if is_interim:
            self._interim.add(path)
        try:
            if self._run.restore(self._folder):
                self._next_row = 0
        except OSError as error:
            self._note_failure(path, contents, error)
            return path
        is_first, self._rows_wait = self._run.is_replacing, False
        self._save_new_rows()
        held = self._replay.held if self._replay else range(0)
        self._submit(self._write_checkpoint, path, contents, held)
        if is_first:  # the earlier run's replay has the same names, so it had to go before this
            self.wait()
            self._save_new_rows()
        return path

    def once_written(self, checkpoint: Path, job: Callable[[], None]) -> None:
        """Run the job on the thread, unless that checkpoint could not be written."""
        self._submit(lambda: job() if self.is_on_disk(checkpoint) else None)

    def rescue(self) -> RunError:
        """Write the checkpoint that failed somewhere else, and return the error that says so."""
        if not self._unwritten:
            return RunError(f"Another program removes the checkpoints in {self._folder}. Stop it.")
        path, contents, error = self._unwritten
        problem = self._run.explain(error, path)
        for place in (private_folder(), Path(tempfile.gettempdir())):
            results = place / f"unity-rl-rescued-{secrets.token_hex(4)}"
            copy = results / path.relative_to(self._run.path.parent)
            with contextlib.suppress(OSError):
                copy.parent.mkdir(parents=True)
                write_bytes(copy, contents)
                advice = f"Move it to {self._folder}, and go on with --resume."
                if self._run.is_replacing or error.errno == errno.EEXIST:  # another run is there
                    advice = f'Go on from there with --resume --results-dir "{results}".'
                return RunError(f"{problem} The checkpoint was written to {copy} instead. {advice}")
        return RunError(f"{problem} Earlier checkpoints are kept, so --resume goes on from those.")

    def wait(self) -> None:
        while self._jobs:
            self._jobs.pop(0).result()

    def close(self) -> None:
        self._thread.shutdown()

    def _submit(self, job: Callable[..., None], *arguments: Any) -> None:
        self._jobs.append(self._thread.submit(job, *arguments))

    def _save_new_rows(self) -> None:
        replay = self._replay
        while replay and not self._run.is_replacing and self._next_row < replay.held.stop:
            self.wait()  # bounds the memory that a slow disk can tie up
            if self._rows_wait:
                return
            most = 1 + 2 * PART_BYTES // replay.row_bytes
            rows = range(max(self._next_row, replay.held.start), replay.held.stop)[:most]
            self._next_row = rows.stop
            self._submit(self._write_rows, rows, replay.copy_rows(rows))

    def _write_rows(self, rows: range, arrays: Mapping[str, np.ndarray]) -> None:
        try:
            self._run.check_in_place()
            self._files.write(rows, arrays)
        except OSError as error:  # the weights matter more, and may still fit
            self._next_row, self._rows_wait = rows.start, True
            if not (self._has_warned_of_rows or isinstance(error, FileNotFoundError)):
                self._has_warned_of_rows = True
                problem = self._run.explain(error, self._folder)
                logger.warning("Replay is not saved until the next checkpoint. %s", problem)

    def _write_checkpoint(self, path: Path, contents: Parts, rows: range) -> None:
        try:
            try:
                self._run.write_checkpoint(path, contents)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or self._run.is_replacing:
                    raise
                # No checkpoint on the disk needs the newest rows, so they make room.
                self._files.keep_only(range(self._saved.stop))
                self._next_row, self._rows_wait = min(self._next_row, self._saved.stop), True
                self._run.write_checkpoint(path, contents)
        except OSError as error:
            return self._note_failure(path, contents, error)
        if self._unwritten:
            logger.info("Checkpoints are being written again.")
        earlier, self._latest, self._unwritten = self._latest, path, None
        if earlier and earlier not in (path, self._shipped) and step_of(earlier) == step_of(path):
            with contextlib.suppress(OSError):  # or its name might rank it as the latest
                earlier.unlink()
        if rows != self._saved:
            self._saved_before, self._saved = self._saved, rows
        spared = [self._shipped] if self._shipped else []
        # A game can change between two launches in ways that its fingerprint does not show.
        for since in {self._comparable_since, max(self._comparable_since, self._first_new_step)}:
            spared += highest_scoring(self._folder, since)
        self._prune(spared)
        self._files.keep_only(range(self._saved_before.start, rows.stop))

    def _prune(self, spared: list[Path]) -> None:
        """A model goes with its checkpoint, unless the user has deleted that."""
        steps = set(map(step_of, ranked(self._folder)))
        prune_checkpoints(self._folder, self._keep, self._spread, self._interim, spared)
        for step in steps.difference(map(step_of, ranked(self._folder))):
            if is_our_model(model := numbered_model_path(self._folder, step)):
                with contextlib.suppress(OSError):
                    model.unlink()

    def _note_failure(self, path: Path, contents: Parts, error: OSError) -> None:
        self._checked_at = time.monotonic()
        if not self._unwritten:
            self._failing_since = self._checked_at
            logger.warning("%s The save will be tried again.", self._run.explain(error, path))
        self._unwritten = path, contents, error

"""``episodes.csv``, which has a row for every episode of one behaviour, and only numbers."""

import contextlib
import itertools
import logging
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from unity_rl.errors import InputError
from unity_rl.files import refuse_placeholder
from unity_rl.storage.folder import DAMAGED, EPISODES, WAITING_EPISODES, RunFolder, replacing

FORMAT_VERSION = 1
_HEADER = (
    b"step,seconds,worker,agent,episode,return,length,group_return,team,warmup,noise_free,"
    b"counts,completed,format_version\n"
)
_MOST_UNWRITTEN_ROWS = 1_000_000

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    step: int
    seconds: float
    worker: int
    agent: int
    episode: int
    total_reward: float
    length: int
    group_return: float | None
    team: int
    warmup: bool
    noise_free: bool
    counts: bool
    completed: int

    @property
    def key(self) -> tuple[int, int, int]:
        return self.worker, self.agent, self.episode

    def encode(self) -> bytes:
        of_group = b"" if self.group_return is None else b"%r" % self.group_return
        values = *self[:7], of_group, *self[8:], FORMAT_VERSION
        return b"%d,%.3f,%d,%d,%d,%r,%d,%b,%d,%d,%d,%d,%d,%d\n" % values

    @classmethod
    def decode(cls, line: bytes) -> "Row | None":
        """None for a line that is cut short or damaged, or of another format."""
        with contextlib.suppress(ValueError):
            step, seconds, worker, agent, episode, own, length, group, *rest = line.split(b",")
            team, warmup, noise_free, counts, completed, version = map(int, rest)
            if version == FORMAT_VERSION and math.isfinite(float(own) + float(group or 0)):
                return cls(
                    *(int(step), float(seconds), int(worker), int(agent), int(episode)),
                    *(float(own), int(length), float(group) if group else None, team),
                    *(bool(warmup), bool(noise_free), bool(counts), completed),
                )
        return None


class EpisodeLog:
    def __init__(
        self, run: RunFolder, folder: Path, step: int, numbers: Mapping[tuple[int, int], int]
    ) -> None:
        """``numbers`` are each agent's last episode at ``step``, where the run goes on from. Later
        rows, which a killed run left, are removed."""
        self._run, self._step = run, step
        self._path, self._waiting = folder / EPISODES, folder / WAITING_EPISODES
        self._numbers: Mapping[tuple[int, int], int] | None = dict(numbers)
        self._size: int | None = None  # of the file, as it was last left
        self._unwritten: list[bytes] = []
        self._is_failing = False
        with contextlib.suppress(OSError):
            rows = filter(None, _rows(self._waiting))
            self._unwritten = [row.encode() for row in rows if self._is_kept(row)]

    def add(self, rows: Iterable[Row]) -> None:
        if len(self._unwritten) < _MOST_UNWRITTEN_ROWS:
            self._unwritten += map(Row.encode, rows)

    def flush(self) -> bool:
        """Returns whether it could. What cannot be written now waits for the next call."""
        if self._run.is_replacing or (self._size is not None and not self._unwritten):
            return True
        try:
            self._run.check_in_place()
            if self._path.is_symlink():  # a downloaded run may hold one
                self._path.unlink()
            if self._path.exists() and self._path.stat().st_size != self._size:
                self._rewrite()
            self._numbers, self._size = None, self._size or 0
            if self._unwritten:
                self._append()
            self._waiting.unlink(missing_ok=True)
            self._is_failing = False
        except OSError as error:
            if not (self._is_failing or isinstance(error, FileNotFoundError)):
                problem = self._run.explain(error, self._path)
                logger.warning("Training goes on, and its episodes are written later. %s", problem)
            self._is_failing = True
        return not self._is_failing

    def save(self) -> None:
        """Windows locks a file that a spreadsheet has open, so its rows then go beside it."""
        if not self.flush() and self._unwritten:
            with contextlib.suppress(OSError):
                self._run.check_in_place()
                with replacing(self._waiting) as file:
                    file.writelines([_HEADER, *self._unwritten])

    def _append(self) -> None:
        with self._path.open("ab", buffering=0) as file:
            self._size = file.tell()
            data = memoryview(b"".join([b"" if self._size else _HEADER, *self._unwritten]))
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(self._size)
                raise
            self._size = file.tell()
        self._unwritten.clear()

    def _rewrite(self) -> None:
        """After a resume, or after another program has saved the file."""
        self._path.open("ab").close()  # a locked file is not worth reading
        waiting = {row.key for row in map(Row.decode, self._unwritten) if row}
        is_foreign = False
        with replacing(self._path) as file:
            file.write(_HEADER)
            for row in _rows(self._path):
                if row and self._is_kept(row):
                    file.write(b"" if row.key in waiting else row.encode())
                else:
                    is_foreign |= row is None or row.step < self._step
            if is_foreign:
                copy = self._path.with_name(EPISODES + DAMAGED)
                with replacing(copy) as kept, self._path.open("rb") as source:
                    shutil.copyfileobj(source, kept)
                logger.warning(
                    "%s has rows that this run cannot go on from. They are kept in %s.",
                    *(self._path, copy.name),
                )
        self._size = self._path.stat().st_size

    def _is_kept(self, row: Row) -> bool:
        return self._numbers is None or row.episode <= self._numbers.get(row.key[:2], 0)


def read_episodes(folder: Path) -> list[Row]:
    return list({row.key: row for row in _sound_rows(episode_files(folder))}.values())


def episode_files(folder: Path) -> list[Path]:
    return list(filter(Path.is_file, (folder / EPISODES, folder / WAITING_EPISODES)))


def copy_episodes(files: Iterable[Path], copy: Path) -> None:
    """Only their numbers: a spreadsheet could take any other text for a formula."""
    with replacing(copy) as file:
        file.writelines(itertools.chain([_HEADER], map(Row.encode, _sound_rows(files))))


def _sound_rows(files: Iterable[Path]) -> Iterator[Row]:
    for path in files:
        refuse_placeholder(path)
        for row in _rows(path):
            if row is None:
                raise InputError(
                    f"{path} has a row that is not of format {FORMAT_VERSION}. If a spreadsheet "
                    "saved it, save it with its own columns, commas between them and decimal "
                    "points. If a later unity-rl wrote it, upgrade."
                )
            yield row


def _rows(path: Path) -> Iterator[Row | None]:
    """None stands for a damaged row. A last one that a kill has cut short is left out."""
    with path.open("rb") as file:
        for line in itertools.islice(file, 1, None):
            if (row := Row.decode(line)) or (line.endswith(b"\n") and line.strip(b", \r\n")):
                yield row

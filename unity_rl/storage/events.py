"""TensorBoard's event files.

They are written here, not by ``SummaryWriter``, whose thread dies on a full disk and then blocks
its caller for ever.
"""

import contextlib
import logging
import shutil
import struct
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import make_histogram, text

from unity_rl.storage.folder import EVENTS_PREFIX, PARTIAL, RunFolder

RETURN_TAG = "Environment/Cumulative Reward"
GROUP_RETURN_TAG = "Environment/Group Cumulative Reward"
LENGTH_TAG = "Environment/Episode Length"
EVALUATION_TAG = "Evaluation/Mean Return"
ELO_TAG = "Self-play/ELO"
LESSON_PREFIX = "Environment/Lesson Number/"
SECONDS_TAG = "Time/Seconds"

_HISTOGRAM_BINS = 30
_MOST_UNWRITTEN_BYTES = 64 * 2**20
# A record is its length, that length's checksum, an event, and the event's checksum.
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")

logger = logging.getLogger(__name__)


class Point(NamedTuple):
    step: int
    value: float
    wall_time: float


class EventLog:
    def __init__(self, run: RunFolder, folder: Path, first_step: int) -> None:
        """Points from ``first_step`` on in earlier files, which a killed run left, are voided."""
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._run = run
        # While the name ends so, TensorBoard shows it and the earlier run's plot does not.
        suffix = PARTIAL if run.is_replacing else ""
        self._path = folder / f"{EVENTS_PREFIX}{seconds}.{nanoseconds:09d}{suffix}"
        self._header = _record(file_version="brain.Event:2") + _record(
            step=first_step, session_log=SessionLog(status=SessionLog.START)
        )
        self._size = 0  # of the whole records in the file
        self._unwritten = bytearray()
        self._is_failing = False
        self.flush()

    def write(
        self, step: int, scalars: Mapping[str, float], histograms: Mapping[str, np.ndarray] = {}
    ) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        for tag, samples in histograms.items():
            with contextlib.suppress(ValueError):  # none, or some that are not finite
                histogram = make_histogram(samples.astype(np.float64), _HISTOGRAM_BINS)
                values.append(Summary.Value(tag=tag, histo=histogram))
        self._append(step=step, summary=Summary(value=values))

    def write_text(self, step: int, tag: str, markdown: str) -> None:
        self._append(step=step, summary=text(tag, markdown))

    def flush(self) -> None:
        """What cannot be written now waits for the next call."""
        try:
            self._run.check_in_place()
            with self._path.open("ab") as file:
                if file.tell() != self._size:  # it was deleted, or a write was cut short
                    self._size = file.truncate(self._size if file.tell() > self._size else 0)
                size = file.write((b"" if self._size else self._header) + self._unwritten)
            self._size += size
            self._unwritten.clear()
            if self._path.suffix == PARTIAL and not self._run.is_replacing:
                # Windows cannot rename a file that TensorBoard has open.
                partial = self._path
                self._path = shutil.copyfile(partial, partial.with_suffix(""))
                with contextlib.suppress(OSError):
                    partial.unlink()
            self._is_failing = False
        except OSError as error:
            if not (self._is_failing or isinstance(error, FileNotFoundError)):
                problem = self._run.explain(error, self._path)
                logger.warning("TensorBoard's points wait in memory. %s", problem)
            self._is_failing = True

    def close(self) -> None:
        if not self._run.is_replacing:
            return self.flush()
        with contextlib.suppress(OSError):  # the earlier run stays, and these points are not its
            self._path.unlink()
            self._path.parent.rmdir()

    def _append(self, **fields: Any) -> None:
        if len(self._unwritten) < _MOST_UNWRITTEN_BYTES:
            self._unwritten += _record(**fields)
        self.flush()


def _record(**fields: Any) -> bytes:
    return _framed(Event(wall_time=time.time(), **fields))


def _framed(event: Any) -> bytes:
    data = event.SerializeToString()
    parts = _LENGTH.pack(len(data)), data
    return b"".join(part + _CHECKSUM.pack(masked_crc32c(part)) for part in parts)


def read_scalars(folder: Path) -> dict[str, list[Point]]:
    """By tag, in order of step, over all the launches of a run."""
    scalars: dict[str, list[Point]] = defaultdict(list)
    paths = sorted(folder.glob(f"{EVENTS_PREFIX}*"))
    for path in [path for path in paths if path.suffix != PARTIAL] or paths:
        for event in read_events(path):
            if event.session_log.status == SessionLog.START:
                for points in scalars.values():
                    _void_from(points, event.step)
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    _void_from(scalars[value.tag], event.step)
                    scalars[value.tag].append(
                        Point(event.step, value.simple_value, event.wall_time)
                    )
    return {tag: points for tag, points in scalars.items() if points}


def copy_curves(path: Path, copy: Path) -> None:
    """Without the file's texts, which list settings, and so may hold paths."""
    with copy.open("wb") as file:
        for event in read_events(path):
            values = event.summary.value
            if all(each.HasField("simple_value") or each.HasField("histo") for each in values):
                file.write(_framed(event))


def read_events(path: Path) -> Iterator[Any]:
    """Up to the first record that is cut short or damaged."""
    data, position = path.read_bytes(), 0
    with contextlib.suppress(struct.error, DecodeError):
        while True:
            (size,) = _LENGTH.unpack_from(data, position)
            start = position + _LENGTH.size + _CHECKSUM.size
            position = start + size + _CHECKSUM.size
            if position > len(data):
                return
            yield Event.FromString(data[start : start + size])


def _void_from(points: list[Point], step: int) -> None:
    while points and points[-1].step >= step:
        points.pop()

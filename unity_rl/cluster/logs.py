"""Carrying players' logs from a node to the run's folder, as they grow."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from unity_rl.bridge.logs import MOST_BYTES, create_log

_NAME = re.compile(r"Player-\d+(-failed)?\.(log|out)")
_MOST_BYTES_AT_ONCE = 1024**2  # of one file, in one report
_COMPARED_BYTES = 4096


class LogPiece(NamedTuple):
    name: str
    offset: int  # the file ends where this piece does
    content: bytes


class LogReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ends: dict[str, tuple[int, bytes]] = {}  # how far each is read, and its last bytes

    def read(self, whole: bool = False) -> list[LogPiece]:
        pieces = []
        for path in filter(lambda path: _NAME.fullmatch(path.name), self._folder.glob("*")):
            with contextlib.suppress(OSError), path.open("rb") as file:
                offset, last = self._ends.get(path.name, (0, b""))
                file.seek(offset - len(last))
                if is_new := file.read(len(last)) != last:  # a new launch has written it afresh
                    offset, last = file.seek(0), b""
                room = max(0, MOST_BYTES - offset)  # the rest comes once the log has been cut
                content = file.read(room if whole else min(room, _MOST_BYTES_AT_ONCE))
                if content or is_new:
                    pieces.append(LogPiece(path.name, offset, content))
                    self._ends[path.name] = (
                        offset + len(content),
                        (last + content)[-_COMPARED_BYTES:],
                    )
        return pieces


def write_pieces(folder: Path, pieces: Iterable[LogPiece]) -> None:
    for name, offset, content in pieces:
        if _NAME.fullmatch(name):
            path = folder / name
            with contextlib.suppress(OSError):
                is_new = not offset or path.is_symlink()
                with create_log(path) if is_new else path.open("ab") as file:
                    file.truncate(offset)
                    file.seek(offset)
                    file.write(content)


def set_aside(folder: Path, workers: range) -> None:
    for worker in workers:
        with contextlib.suppress(OSError):
            (folder / f"Player-{worker}.log").replace(folder / f"Player-{worker}-failed.log")

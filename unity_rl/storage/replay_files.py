"""Replay on disk, as files of consecutive rows. Each row is written once, and never changed."""

import contextlib
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from unity_rl.storage.folder import REPLAY_PATTERN, replacing
from unity_rl.wrong_files import refuse_placeholder

# Format 1 holds rewards after reward_clip and reward_scale. Its checkpoint says what those were.
FORMAT_VERSION = 2
_NAME = re.compile(r"rows-(\d+)-(\d+)\.npz")


class ReplayFiles:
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

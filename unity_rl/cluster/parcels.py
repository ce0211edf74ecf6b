"""Shipping a build through Ray's object store, and unpacking it once on each node."""

import os
import secrets
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import ray
from ray.exceptions import RayError

from unity_rl.bridge.builds import find_executable
from unity_rl.errors import InputError, RunError

MOST_BYTES = 8 * 1024**3
_PART_BYTES = 32 * 1024**2


class Parcel(NamedTuple):
    name: str  # of its folder on a node
    program: str  # within that
    parts: list[Any]  # references to the bytes of an archive

    def unpack(self) -> Path:
        """The program's path. The first actor on a node does the work, and the others wait."""
        home = self._home
        try:
            home.mkdir(mode=0o700, exist_ok=True)
            with filelock.FileLock(home / "lock"):
                if not (home / "whole").exists():
                    self._extract(home / "build")
                    (home / "whole").touch()
        except (OSError, tarfile.TarError) as error:
            raise RunError(f"Cannot unpack the build in {home}: {error}.") from error
        return home / "build" / self.program

    def discard(self) -> None:
        shutil.rmtree(self._home, ignore_errors=True)

    @property
    def _home(self) -> Path:
        return Path(tempfile.gettempdir(), self.name)

    def _extract(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryFile() as file:
            for part in self.parts:
                file.write(ray.get(part))
            file.seek(0)
            with tarfile.open(fileobj=file) as archive:
                # It keeps the execute bit. The first releases of Python 3.11 lack it.
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(folder)


def pack(build: str, results: Path) -> Parcel:
    """The folder that holds the program, or its bundle, but for any results in there."""
    program = find_executable(build)
    folder = next((each for each in program.parents if each.suffix == ".app"), program.parent)
    try:
        files, size = [], 0
        for place, folders, names in os.walk(folder, followlinks=True):
            folders[:] = [name for name in folders if Path(place, name) != results]
            found = [path for path in (Path(place, name) for name in names) if path.is_file()]
            files += found
            size += sum(path.stat().st_size for path in found)
            if size > MOST_BYTES:
                raise InputError(
                    f"{folder} holds over {MOST_BYTES // 1024**3} GiB, too much to ship. Give the "
                    "build a folder of its own, or put it at one path on every node."
                )
        with tempfile.TemporaryFile() as file:
            with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
                for path in files:
                    archive.add(path, path.relative_to(folder.parent).as_posix())
            file.seek(0)
            parts = list(map(ray.put, iter(lambda: file.read(_PART_BYTES), b"")))
    except (OSError, RayError) as error:
        raise InputError(f"Cannot pack the build in {folder}: {error}.") from error
    inside = program.relative_to(folder.parent).as_posix()
    return Parcel(f"unity-rl-build-{secrets.token_hex(8)}", inside, parts)

"""Shipping a build through Ray's object store, and unpacking it once on each node."""

import secrets
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import ray
from ray.exceptions import RayError

from unity_rl.errors import InputError, RunError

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


def pack(files: dict[str, Path], program: str) -> Parcel:
    """``files`` are by their names on a node, and ``program`` is one of those names."""
    try:
        with tempfile.TemporaryFile() as file:
            with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
                for name, path in files.items():
                    archive.add(path, name)
            file.seek(0)
            parts = list(map(ray.put, iter(lambda: file.read(_PART_BYTES), b"")))
    except (OSError, RayError) as error:
        raise InputError(f"Cannot pack the build {files[program]}: {error}.") from error
    return Parcel(f"unity-rl-build-{secrets.token_hex(8)}", program, parts)

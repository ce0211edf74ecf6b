"""Shipping a build through Ray's object store, and unpacking it once on each node."""

import logging
import os
import re
import secrets
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from unity_rl.errors import InputError, RunError
from unity_rl.unity.builds import data_folder, find_executable

logger = logging.getLogger(__name__)

MAX_BUILD_BYTES = 8 * 1024**3
# What Unity puts beside a program and its data: libraries, the Mono runtime and a crash reporter.
_ENGINE_FILES = re.compile(
    r".+\.(dll|dylib|so(\.\d+)*)|Mono(BleedingEdge)?|D3D12|UnityCrashHandler\d*\.exe"
)
_MOST_NAMED = 5
_PART_BYTES = 32 * 1024**2


def files_to_ship(build: str, results: Path) -> tuple[dict[str, Path], str]:
    """The files by their names on a node, and the program's name among those."""
    program = find_executable(build)
    bundle = next((each for each in program.parents if each.suffix == ".app"), None)
    folder = (bundle or program).parent
    files, size = {}, 0
    try:
        for part in [bundle] if bundle else _parts(program):
            for path in _files_under(part, results):
                files[path.relative_to(folder).as_posix()] = path
                size += path.stat().st_size
                if size > MAX_BUILD_BYTES:
                    raise InputError(
                        f"The build in {folder} holds over {MAX_BUILD_BYTES // 1024**3} GiB, too "
                        "much for ray.ship_build. Turn that off, and put the build at the same "
                        "path on every node."
                    )
    except OSError as error:
        raise InputError(f"Cannot pack the build in {folder}: {error}.") from error
    return files, program.relative_to(folder).as_posix()


def _parts(program: Path) -> list[Path]:
    beside = sorted(program.parent.iterdir())
    games = [program]
    if not data_folder(program).is_dir():  # it is a script that starts a game beside it
        programs = (each for each in beside if each.suffix in ("", ".x86_64", ".x86", ".exe"))
        games = [each for each in programs if each.is_file() and data_folder(each).is_dir()]
    engine = [each for each in beside if games and _ENGINE_FILES.fullmatch(each.name)]
    parts = list(dict.fromkeys([program, *games, *map(data_folder, games), *engine]))
    if others := [each.name for each in beside if each not in parts]:
        logger.info(
            "ray.ship_build leaves out what lies beside the build: %s%s. If the game reads any of "
            "that, move it into the build's StreamingAssets folder.",
            *(", ".join(others[:_MOST_NAMED]), " and more" * (len(others) > _MOST_NAMED)),
        )
    return parts


def _files_under(part: Path, results: Path) -> Iterator[Path]:
    if part.is_file():
        yield part
    for place, folders, names in os.walk(part, followlinks=True):
        folders[:] = [name for name in folders if Path(place, name) != results]
        yield from filter(Path.is_file, (Path(place, name) for name in names))


class BuildArchive(NamedTuple):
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
        import ray

        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryFile() as file:
            for part in self.parts:
                file.write(ray.get(part))
            file.seek(0)
            with tarfile.open(fileobj=file) as archive:
                # It keeps the execute bit. The first releases of Python 3.11 lack it.
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(folder)


def pack(files: dict[str, Path], program: str) -> BuildArchive:
    """``files`` are by their names on a node, and ``program`` is one of those names."""
    import ray  # not at the top: the trainer imports this module, and may not have Ray

    try:
        with tempfile.TemporaryFile() as file:
            with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
                for name, path in files.items():
                    archive.add(path, name)
            file.seek(0)
            parts = list(map(ray.put, iter(lambda: file.read(_PART_BYTES), b"")))
    except (OSError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot pack the build {files[program]}: {error}.") from error
    return BuildArchive(f"unity-rl-build-{secrets.token_hex(8)}", program, parts)

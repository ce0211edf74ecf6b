"""A hash that tells one game from another, and a build from the next build of it."""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path

from unity_rl.errors import InputError
from unity_rl.settings.private import keyed_digest
from unity_rl.settings.run import EnvSettings
from unity_rl.unity.builds import built_files, find_executable

_MOST_BYTES_READ = 64 * 2**20
_SAMPLES_PER_LARGE_FILE = 8
_HEX_DIGITS = 12


def game_fingerprint(settings: EnvSettings) -> str | None:
    """Equal for two launches of one game, and different once it is rebuilt or set up otherwise.

    Seeds, ports, the number of players, engine settings and environment parameters play no part.
    It is None for the Editor, and for a game whose files cannot be read.
    """
    if settings.env is None or settings.kind == "editor":
        return None
    files: Mapping[str, Path] = {}
    try:
        if settings.kind == "build":
            files = built_files(find_executable(settings.env))
        elif settings.kind == "gym" and (module := settings.env[4:].rpartition(":")[0]):
            files = _source_files(module)
        arguments = _game_arguments(settings.env_args)
        if arguments and settings.kind == "build":  # they may hold a secret that can be guessed
            arguments = [keyed_digest(arguments)]
        facts = [
            "build" if settings.kind == "build" else settings.env,
            settings.frame_stack if settings.kind == "gym" else arguments,
            settings.max_episode_steps,
        ]
        digest = hashlib.sha256(json.dumps(facts).encode())
        for part in _sample(files):
            digest.update(part)
    except (InputError, OSError, ImportError, ValueError):
        return None
    return digest.hexdigest()[:_HEX_DIGITS]


def _game_arguments(arguments: Sequence[str]) -> list[str]:
    """Without ``-logFile PATH`` and ``--port NUMBER``, which leave the game as it is."""
    kept, words = [], iter(arguments)
    for word in words:
        if word.lower() in ("-logfile", "--port"):
            next(words, None)
        elif not word.startswith("--port="):
            kept.append(word)
    return kept


def _sample(files: Mapping[str, Path]) -> Iterator[bytes]:
    """Each file's name, size and bytes: all of a small file, and even samples of a large one."""
    budget = _MOST_BYTES_READ
    by_size = sorted((path.stat().st_size, name) for name, path in files.items())
    for done, (size, name) in enumerate(by_size):
        share = min(size, budget // (len(by_size) - done))
        budget -= share
        yield json.dumps([name, size]).encode()
        count = 1 if share == size else _SAMPLES_PER_LARGE_FILE
        length = share // count
        with files[name].open("rb") as file:
            for sample in range(count):
                file.seek((size - length) * sample // max(1, count - 1))
                yield file.read(length)


def _source_files(module: str) -> dict[str, Path]:
    """The module's file, or all those of a package. Finding them imports nothing."""
    spec, parts = None, module.split(".")
    for depth in range(1, len(parts) + 1):
        folders = list(spec.submodule_search_locations or ()) if spec else None
        spec = _find_module(".".join(parts[:depth]), folders)
    assert spec
    if packages := list(map(Path, spec.submodule_search_locations or ())):
        return {
            path.relative_to(package).as_posix(): path
            for package in packages
            for path in package.rglob("[!.]*.py")
        }
    return {"module": Path(spec.origin or "")}


def _find_module(name: str, folders: list[str] | None) -> ModuleSpec:
    # As when the environment is made, the working folder is searched last.
    for search in [None, [str(Path.cwd())]] if folders is None else [folders]:
        for finder in sys.meta_path:
            if spec := finder.find_spec(name, search):
                return spec
    raise ModuleNotFoundError(name)

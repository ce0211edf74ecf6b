"""From the ``env`` setting to a pool, and to a fingerprint that tells games apart."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from unity_rl.errors import InputError, RunError, install_command
from unity_rl.pools.base import EnvPool, SharedState, shared_state
from unity_rl.settings.private import keyed_digest
from unity_rl.settings.run import EnvSettings
from unity_rl.unity.builds import built_files, find_executable
from unity_rl.unity.side_channels import SideChannelRouter

logger = logging.getLogger(__name__)

_GAMES = ("recall", "crowd", "switch", "gate", "nim", "maze", "racer")
_CAMERAS = ("camera", "overhead", "firstperson", "pellets")
STANDINS = {"reacher": "reacher", "3dball": "ball"} | {name: name for name in _CAMERAS + _GAMES}
# Unity's example scenes, by their modules in envs/scenes.
SCENES = [
    "dungeonescape",
    "foodcollector",
    "gridworld",
    "gridworldcolab",
    "hallway",
    "pushblock",
    "pushblockcollab",
    "pyramids",
    "soccertwos",
    "sorter",
]
STANDINS |= {name: f"scenes.{name}" for name in SCENES}
_MOST_BYTES_READ = 64 * 2**20
_SAMPLES_PER_LARGE_FILE = 8
_HEX_DIGITS = 12


def is_example_scene(settings: EnvSettings) -> bool:
    return settings.kind == "standin" and str(settings.env).removeprefix("standin:") in SCENES


def player_program(settings: EnvSettings) -> list[str] | None:
    """The command that starts a player, or None for an environment that is not launched."""
    if settings.env is None:
        raise InputError(
            "No environment is set. Add --env with the path of a build, editor, gym:ID "
            "or standin:NAME, such as --env standin:reacher."
        )
    if settings.kind == "build":
        return [str(find_executable(settings.env))]
    if settings.kind == "standin":
        name = settings.env.removeprefix("standin:")
        if name not in STANDINS:
            raise InputError(f"There is no stand-in '{name}'. Choose from: {', '.join(STANDINS)}.")
        if name in SCENES and importlib.util.find_spec("numba") is None:
            raise InputError(
                f"{settings.env} needs numba, which compiles its physics. Run: "
                + install_command("numba")
            )
        # -P: a stray numpy.py or grpc.py in the user's folder must not be imported.
        return [sys.executable, "-P", "-m", f"unity_rl.envs.{STANDINS[name]}"]
    return None


def open_pool(
    settings: EnvSettings,
    log_folder: Path,
    check_stop: Callable[[], None] = lambda: None,
    *,
    needs_pictures: bool = True,
    draws: bool = False,
    wait_for_play: bool = False,
    channels: SideChannelRouter | None = None,
    first_worker: int = 0,
) -> EnvPool:
    """``needs_pictures`` is for a build's cameras, and ``draws`` for a game that is watched."""
    # Each kind imports only its own libraries, which shortens start-up.
    program = player_program(settings)
    if settings.kind == "gym":
        if channels:
            logger.warning("side_channels have no effect on a Gymnasium environment.")
        from unity_rl.pools.gym import GymPool, import_game, make_environment

        env_id = str(settings.env).removeprefix("gym:")
        import_game(env_id)
        make = functools.partial(make_environment, env_id, settings.max_episode_steps, draws)
        return GymPool(
            env_id.rpartition(":")[2],
            make,
            settings.worker_count,
            settings.seed or 0,
            settings.frame_stack,
            first_worker,
            settings.gym_image_layout,
        )

    from unity_rl.pools.graphics import Graphics
    from unity_rl.pools.supervisor import PlayerSupervisor
    from unity_rl.pools.unity import UnityPool
    from unity_rl.unity.protocol import PlayerConfig

    if program and draws and is_example_scene(settings):
        program.append("--pictures")
    shared = SharedState() if channels is None else shared_state(channels)
    graphics = Graphics(settings, shared, needs_pictures)
    config = PlayerConfig(settings, channels or SideChannelRouter())
    supervisor = PlayerSupervisor(
        config, program, graphics, log_folder, check_stop, wait_for_play, first_worker
    )
    return UnityPool(supervisor, shared)


@contextlib.contextmanager
def temporary_pool(settings: EnvSettings, **options: Any) -> Iterator[EnvPool]:
    """A pool outside any run folder. Its players' logs are kept only if one fails."""
    logs = Path(tempfile.mkdtemp(prefix="unity-rl-"))
    keep_logs, owner = False, os.getpid()
    try:
        with contextlib.closing(open_pool(settings, logs, **options)) as pool:
            yield pool
            keep_logs = pool.restarts > 0 or any(logs.glob("*-failed.log"))
    except RunError:
        keep_logs = any(logs.iterdir())
        raise
    finally:
        if not keep_logs and os.getpid() == owner:  # and not a forked child
            shutil.rmtree(logs, ignore_errors=True)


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

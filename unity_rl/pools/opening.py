"""From the ``env`` setting to a pool."""

import contextlib
import functools
import importlib.util
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from unity_rl.errors import InputError, RunError, install_command
from unity_rl.pools.base import EnvPool, SharedState, shared_state
from unity_rl.settings.run import EnvSettings
from unity_rl.unity.builds import find_executable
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

"""From ``--ray`` to a crew of actors."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path

from unity_rl.bridge.channels import Switchboard
from unity_rl.cluster.connecting import LOCAL, Connection
from unity_rl.errors import InputError
from unity_rl.pools.base import Workers
from unity_rl.pools.opening import player_program
from unity_rl.settings.run import RunSettings


@contextlib.contextmanager
def open_crew(
    address: str,
    settings: RunSettings,
    log_folder: Path,
    check_stop: Callable[[], None],
    channels: Switchboard,
) -> Iterator[Workers]:
    if settings.kind == "editor":
        raise InputError("Ray launches players, so it cannot serve the Editor. Give --env a build.")
    if settings.env is None or settings.kind != "build" or address == LOCAL:
        player_program(settings)  # otherwise the build need only be on the nodes
    # One machine takes any number of players, as it does without Ray.
    cpus = math.ceil(settings.worker_count * settings.ray.cpus_per_player)
    with contextlib.closing(Connection(address, cpus, check_stop)) as connection:
        from unity_rl.cluster.crew import Crew

        crew = Crew(connection, settings, log_folder, check_stop, channels)
        with contextlib.closing(crew):
            yield crew

"""Dividing the players among nodes and actors."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from unity_rl.errors import InputError
from unity_rl.settings.run import RaySettings


class Placement(NamedTuple):
    node: str
    workers: range


def place(players: int, free_cpus: Mapping[str, float], settings: RaySettings) -> list[Placement]:
    """Each player goes to the node that has the most room left."""
    each = settings.cpus_per_player
    room = {node: math.floor(cpus / each + 1e-6) for node, cpus in free_cpus.items()}
    if sum(room.values()) < players:
        raise InputError(
            f"{players} players need {players * each:g} CPUs, and the cluster has "
            f"{sum(free_cpus.values()):g} free. Add nodes, lower --num-envs, or share CPUs with "
            f"--set ray.cpus_per_player={each / 2:g}."
        )
    counts = dict.fromkeys(room, 0)
    for _ in range(players):
        counts[max(room, key=lambda node: room[node] - counts[node])] += 1

    placements, first = [], 0
    for node, count in counts.items():
        actors = math.ceil(count / settings.players_per_actor)
        for number in range(actors):
            size = len(range(number, count, actors))
            placements.append(Placement(node, range(first, first + size)))
            first += size
    return placements

"""Unity's Sorter example."""

import math
import sys
from collections.abc import Sequence

import numpy as np

from ..messages import ProtocolError
from .actions import three_branches
from .physics import compiled
from .player import main
from .scene import ExampleScene
from .sensors import Sensor, rigid_body_sensor, vector_sensor
from .world import World

AGENT = 0
MOST_TILES = 20
TILES = slice(1, MOST_TILES + 1)  # a tile's body has the number that it shows
_MOVES = three_branches(push=2, sideways=2, turn=4)
_WALL_RADIUS, _WALL_PIECES, _TILE_RADIUS = 19.99, 60, 20.5
_TABLE = MOST_TILES, MOST_TILES + 3  # a row has a one-hot number, x, z and whether it was touched
_SCALE = 20  # divides the positions that are observed


class Sorter(ExampleScene):
    """Touch the numbered tiles on a round wall in ascending order."""

    name = "Sorter"
    default_areas = 8
    decision_period = 5
    max_step = 5000
    branches = (3, 3, 3)
    parameter_names = ("num_tiles",)

    def build(self) -> Sequence[Sensor]:
        world = self.world = World(self.areas, gravity_scale=2.5)
        world.add("agent", (1, 1, 1), yaw=180, mass=10, drag=4)
        for _ in range(MOST_TILES):
            world.add("tile", (3.5, 4.2, 1.52))
        width = 2 * (_WALL_RADIUS + 1) * np.tan(np.pi / _WALL_PIECES)
        for yaw in np.arange(_WALL_PIECES) * 360 / _WALL_PIECES:
            x, z = _on_circle(_WALL_RADIUS + 0.5, yaw)
            world.add("wall", (width, 3, 1), x, z, yaw=yaw)
        self._left: list[list[int]] = [[] for _ in range(self.areas)]  # the numbers yet to touch
        bodies, visited = world.bodies, world.tag("visitedTile")
        return [
            Sensor("BufferSensor", _TABLE, lambda areas: _read_tiles(bodies[areas], visited)),
            rigid_body_sensor(world, "RBSensor", agents=1, velocity_first=False),
            vector_sensor(4, lambda areas: _read_poses(bodies[areas]), stack=2),
        ]

    def reset(self, area: int) -> None:
        most = self.parameter("num_tiles", MOST_TILES)
        if not 1 <= most < MOST_TILES + 1:
            raise ProtocolError(f"num_tiles must be from 1 to {MOST_TILES}, but it is {most:g}")
        count = self.random.integers(1, int(most) + 1)
        numbers = 1 + np.sort(self.random.permutation(MOST_TILES)[:count])
        yaws = self.random.permutation(MOST_TILES)[:count] * 360 / MOST_TILES
        x, z = _on_circle(_TILE_RADIUS, yaws)
        self._left[area] = numbers.tolist()

        bodies = self.world.bodies[area]
        bodies["on"][TILES], bodies["tag"][TILES] = False, self.world.tag("tile")
        for field, values in {"on": True, "x": x, "z": z, "yaw": yaws}.items():
            bodies[field][numbers] = values
        self.world.place(area, AGENT, 0, 0, y=1.2)

    def act(self) -> None:
        self.world.drive(_MOVES[*self.discrete.transpose(2, 0, 1)])
        self.rewards -= 1 / self.max_step

    def react(self) -> None:
        for area, _, number in self.world.entered("agent", "tile"):
            left = self._left[area]
            is_next = number == left[0]
            self.rewards[area] += 1 if is_next else -1
            if is_next:
                self.world.bodies["tag"][area, left.pop(0)] = self.world.tag("visitedTile")
            if not (is_next and left):
                self.end_episode(area)


@compiled
def _read_tiles(bodies: np.ndarray, visited: int) -> np.ndarray:
    tables = np.zeros((len(bodies), *_TABLE), np.float32)
    for area in range(len(bodies)):
        agent, row = bodies[area, AGENT], 0
        for number in range(1, MOST_TILES + 1):
            tile = bodies[area, number]
            if tile.on:
                # As in Unity, column 0 is never set, and x overwrites the mark of tile 20.
                tables[area, row, number] = 1
                tables[area, row, -3] = (tile.x - agent.x) / _SCALE
                tables[area, row, -2] = (tile.z - agent.z) / _SCALE
                tables[area, row, -1] = tile.tag == visited
                row += 1
    return tables


@compiled
def _read_poses(bodies: np.ndarray) -> np.ndarray:
    poses = np.zeros((len(bodies), 4), np.float32)
    for area in range(len(bodies)):
        agent = bodies[area, AGENT]
        poses[area, 0], poses[area, 1] = agent.x / _SCALE, agent.z / _SCALE
        yaw = math.radians(agent.yaw)
        poses[area, 2], poses[area, 3] = math.sin(yaw), math.cos(yaw)
    return poses


def _on_circle(radius: float, yaw: np.ndarray) -> np.ndarray:
    """x and z."""
    return radius * np.array([np.sin(np.radians(yaw)), np.cos(np.radians(yaw))])


if __name__ == "__main__":
    sys.exit(main(Sorter))

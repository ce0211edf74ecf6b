"""Unity's Pyramids example."""

import sys
from collections.abc import Sequence
from itertools import product

import numpy as np

from .actions import seven_actions
from .player import main
from .scene import ExampleScene
from .sensors import Sensor, ray_sensor, vector_sensor
from .world import World

AGENT, SWITCH, GOAL = 0, 1, 27
BRICKS = slice(2, GOAL + 1)  # and the goal on top of them
STONES = slice(GOAL + 1, GOAL + 1 + 6 * 25)
_MOVES = seven_actions(push=2, turn=4)
_TAGS = "block", "wall", "goal", "switchOff", "switchOn", "stone"
_ZONES = np.array(list(product((-30, 0, 30), repeat=2)))
_DROP = 2  # the height from which things fall into place


def _ring(y: float, xs: Sequence[float], zs: Sequence[float]) -> list[tuple[float, float, float]]:
    """The cubes around the edge of a grid."""
    edges = (xs[0], xs[-1]), (zs[0], zs[-1])
    return [(x, y, z) for x, z in product(xs, zs) if x in edges[0] or z in edges[1]]


# [cubes, 3] from a pyramid's spawn point. The lowest come first, since they must land first.
_BASE = (-1.34, -0.213, 1.087, 2.2), (-1.06, 0.101, 1.451, 2.62)
_BRICK_PYRAMID = np.array(
    [
        *_ring(0.151, *_BASE),
        *_ring(1.601, (-0.803, 0.387, 1.687), (-0.473, 0.771, 2.121)),
        *_ring(3.111, (-0.143, 1.047), (0.131, 1.375)),
        (0.52, 4.29, 0.8),
        (0.45, 6.0, 0.8),
    ]
)
# These start at rest. Dropping them would take a third of an episode's computing.
_STONE_PYRAMID = np.array(
    [
        *_ring(0.5, *_BASE),
        *_ring(1.5, (-0.82, 0.37, 1.67), (-0.473, 0.771, 2.121)),
        *_ring(2.5, (-0.27, 0.92), (0.131, 1.375)),
        (0.34, 3.5, 0.8),
    ]
)


class Pyramids(ExampleScene):
    """Press a switch, knock over the pyramid that then appears, and touch the cube from its top."""

    name = "Pyramids"
    default_areas = 16
    decision_period = 5
    max_step = 5000
    branches = (5,)

    def build(self) -> Sequence[Sensor]:
        world = self.world = World(self.areas)
        world.add("agent", (1, 1, 1), mass=25, drag=2)
        world.add("switchOff", (4, 4, 4), mass=1, slides=False, spins=True, sleeps=True)
        for tag, count, side, mass in ("block", 25, 1, 2), ("goal", 1, 2, 2), ("stone", 150, 1, 50):
            for _ in range(count):
                world.add(tag, (side, side, side), mass=mass, spins=True, sleeps=True)
        for side, z in (-1, -50.1), (1, 49.6):
            world.add("wall", (1, 5, 101), x=50 * side)
            world.add("wall", (101, 5, 1), z=z)
        for x, z in product((-1, 1), repeat=2):
            world.add("wall", (15.15, 4.52, 1), 16.55 * x, 16.55 * z)
            world.add("wall", (1, 4.52, 15), 16.55 * x, 16.55 * z)
            world.add("wall", (14.5, 4.52, 1), 42.25 * x, 16.5 * z)
            world.add("wall", (1, 4.52, 14.5), 16.5 * x, 42.25 * z)
        self._brick_spots = np.zeros((self.areas, 3))
        fans = ("", 70, 0), ("1", 65, 5), ("2", 75, 10)
        return [
            *(
                ray_sensor(world, f"RayPerceptionSensor{n}", [_TAGS], 3, fan, 35, offsets=(0, rise))
                for n, fan, rise in fans
            ),
            vector_sensor(4, self._switch_and_velocity),
        ]

    def reset(self, area: int) -> None:
        world, random = self.world, self.random
        spots = random.permutation(_ZONES) + random.uniform(-25 / 2.1, 25 / 2.1, _ZONES.shape)
        x, z = spots.T
        world.place(area, AGENT, x[0], z[0], y=_DROP, yaw=int(random.integers(360)))
        world.place(area, SWITCH, x[1], z[1], y=_DROP + 2, yaw=0)  # its origin is at its foot
        world.bodies["tag"][area, SWITCH] = world.tag("switchOff")
        world.bodies["on"][area, BRICKS] = False
        points = np.insert(spots, 1, 0, axis=1)
        self._brick_spots[area] = points[2] + (0, _DROP, 0)
        self._place_cubes(area, STONES, points[3:, None] + _STONE_PYRAMID)

    def act(self) -> None:
        self.world.drive(_MOVES[self.discrete[..., 0]])
        self.rewards -= 1 / self.max_step

    def react(self) -> None:
        world = self.world
        for area, _, other in world.entered("agent", "switchOff", "goal"):
            if other == SWITCH:
                world.bodies["tag"][area, SWITCH] = world.tag("switchOn")
                self._place_cubes(area, BRICKS, self._brick_spots[area] + _BRICK_PYRAMID)
            else:
                self.rewards[area] = 2
                self.end_episode(area)

    def _place_cubes(self, area: int, cubes: slice, points: np.ndarray) -> None:
        x, y, z = points.reshape(-1, 3).T
        self.world.place(area, cubes, x, z, y, yaw=0)

    def _switch_and_velocity(self, areas: slice) -> np.ndarray:
        is_on = self.world.bodies["on"][areas, GOAL]
        return np.column_stack([is_on, self.world.local_velocities(areas)[:, 0]]).astype(np.float32)


if __name__ == "__main__":
    sys.exit(main(Pyramids))

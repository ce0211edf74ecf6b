"""Unity's Hallway example."""

import sys
from collections.abc import Sequence

import numpy as np

from .actions import seven_actions
from .player import main
from .scene import ExampleScene
from .sensors import Sensor, ray_sensor, vector_sensor
from .world import World

AGENT, CUE = range(2)
GOALS = slice(2, 6)  # O's pad and sign, then X's
_MOVES = seven_actions(push=1.5, turn=3)
_GOAL_TAGS, _CUE_TAGS = ("symbol_O_Goal", "symbol_X_Goal"), ("symbol_O", "symbol_X")


class Hallway(ExampleScene):
    """Pass a symbol in a hallway, and then walk to the goal that bears the same one."""

    name = "Hallway"
    default_areas = 16
    decision_period = 6
    max_step = 3000
    branches = (5,)

    def build(self) -> Sequence[Sensor]:
        world = self.world = World(self.areas, gravity_scale=2)
        world.add("agent", (1, 1, 1), mass=25, drag=2, spins=True)
        world.add("symbol_O", (4, 4, 1))
        for tag in _GOAL_TAGS:
            world.add(tag, (4, 0.05, 4), z=22.29)
            world.add(tag, (4.08, 4.01, 1.15), z=24.79)
        world.add_walls(9.5, 24.75, height=4)
        tags = [(*_GOAL_TAGS, *_CUE_TAGS, "wall")]
        return [
            ray_sensor(world, "RayPerceptionSensor", tags, 2, 70, 12, stack=3),
            vector_sensor(1, self._elapsed, stack=3),
        ]

    def reset(self, area: int) -> None:
        world, uniform = self.world, self.random.uniform
        cue, swapped = self.random.integers(2, size=2)
        world.bodies[area, CUE]["tag"] = world.tag(_CUE_TAGS[cue])
        world.place(area, CUE, 0 if cue else uniform(-3, 3), uniform(-5, 5))
        world.place(area, AGENT, uniform(-3, 3), uniform(-20, -10), y=1, yaw=uniform(0, 360))
        world.bodies["x"][area, GOALS] = (-7, -7, 7, 7) if swapped else (7, 7, -7, -7)

    def act(self) -> None:
        self.world.drive(_MOVES[self.discrete[..., 0]])
        self.rewards -= 1 / self.max_step

    def react(self) -> None:
        world = self.world
        # By area, since a pad and its sign can be touched at once.
        reached = {area: goal for area, _, goal in world.entered("agent", *_GOAL_TAGS)}
        for area, goal in reached.items():
            cue, chosen = (world.tags[world.bodies[area, body]["tag"]] for body in (CUE, goal))
            self.rewards[area] = 1 if chosen.startswith(cue) else -0.1
            self.end_episode(area)

    def _elapsed(self, areas: slice) -> np.ndarray:
        return self.steps[areas] / self.max_step


if __name__ == "__main__":
    sys.exit(main(Hallway))

"""Unity's PushBlockCollab example."""

import sys
from collections.abc import Sequence

from .actions import seven_actions
from .player import main
from .scene import ExampleScene
from .sensors import Sensor, grid_sensor, rigid_body_sensor
from .world import World

AGENTS = 3
# By a block's side, which is also its reward.
_TAGS = {1: "blockSmall", 2: "blockLarge", 3: "blockVeryLarge"}
_MASSES = {1: 10, 2: 100, 3: 150}
SIDES = (2, 3, 3, 1, 1, 2)  # of the bodies after the agents, in the order that Unity places them
BLOCKS = slice(AGENTS, AGENTS + len(SIDES))
_MOVES = seven_actions(push=3, turn=4)


class PushBlockCollab(ExampleScene):
    """Three agents push six blocks into the goal. The heavy ones take two or three of them."""

    name = "PushBlockCollab"
    default_areas = 4
    decision_period = 5
    max_step = 5000
    branches = (7,)
    teams = (0,) * AGENTS
    has_groups = True

    def build(self) -> Sequence[Sensor]:
        world = self.world = World(self.areas, gravity_scale=1.5)
        for x in (0, 5, -5):
            world.add("agent", (1, 1, 1), x, 9.21, mass=10, drag=4)
        for side in SIDES:
            world.add(_TAGS[side], (side, 0.75, side), mass=_MASSES[side], drag=0.5, spins=True)
        world.add("goal", (25, 2.47, 4.3), z=-10.5, trigger=True)
        world.add_walls(12.5, 12.5, height=4.5, thickness=0.5)
        tags = "wall", "agent", "goal", *_TAGS.values()
        return [
            grid_sensor(world, "GridSensor-OneHot", tags, AGENTS, 20, ahead=10, half_height=0.5),
            rigid_body_sensor(world, "RBSensor", AGENTS, velocity_first=True),
        ]

    def reset(self, area: int) -> None:
        # Unity also turns the whole area, which nothing in it can observe.
        for body in range(BLOCKS.stop):
            spot = self.world.clear_spot(area, self.random, within=6.25, side=3, y=1)
            self.world.place(area, body, *spot, y=1, yaw=self.random.uniform(0, 360))

    def act(self) -> None:
        self.world.drive(_MOVES[self.discrete[..., 0]])
        self.group_rewards -= 0.5 / self.max_step

    def react(self) -> None:
        on = self.world.bodies["on"]
        for area, _, block in self.world.entered("goal", *_TAGS.values()):
            on[area, block] = False
            self.group_rewards[area] += SIDES[block - AGENTS]
            if not on[area, BLOCKS].any():
                self.end_episode(area)


if __name__ == "__main__":
    sys.exit(main(PushBlockCollab))

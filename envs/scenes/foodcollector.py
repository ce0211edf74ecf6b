"""Unity's FoodCollector example."""

import sys
from collections.abc import Sequence

import numpy as np

from .physics import NO_BODY, SPHERE
from .player import main
from .scene import ExampleScene
from .sensors import Sensor, grid_sensor
from .world import World

AGENTS = 5
FOOD = slice(AGENTS, AGENTS + 50)  # the first half is good
_RANGE = 45
_MOVES = np.array([2, 2, -6])  # at an action of 1: the push ahead and right, and the turn
_FROZEN_TICKS = 200
# Rolling holds 2/7 of a solid ball's inertia, and the angular drag of 0.05 acts on that part.
_ROLLING_SHARE = 2 / 7


class FoodCollector(ExampleScene):
    """Five agents compete for good food, avoid bad food, and can freeze one another by laser."""

    name = "GridFoodCollector"
    default_areas = 4
    decision_period = 5
    max_step = 5000
    continuous_actions = 3
    branches = (2,)
    teams = (0,) * AGENTS
    parameter_names = ("agent_scale",)

    def build(self) -> Sequence[Sensor]:
        world = self.world = World(self.areas)
        for _ in range(AGENTS):
            world.add("agent", (1, 1, 1), mass=10, drag=0.5)
        for tag in ["food"] * 25 + ["badFood"] * 25:
            world.add(tag, (1.5,) * 3, form=SPHERE, mass=5, drag=0.05 * _ROLLING_SHARE, sleeps=True)
        world.bodies["floor_friction"][:, FOOD] = 0
        world.add_walls(50, 50, height=2.5)
        self.frozen_ticks = np.zeros((self.areas, AGENTS), int)  # that are left
        tags = "food", "agent", "wall", "badFood", "frozenAgent"
        return [grid_sensor(world, "GridSensor-OneHot", tags, AGENTS, side=40)]

    def restart(self) -> None:
        """Only the trainer's reset replaces the food."""
        for area in range(self.areas):
            self.world.place(area, FOOD, *self._spots(FOOD.stop - FOOD.start))
        super().restart()

    def reset(self, area: int) -> None:
        yaws = self.random.integers(360, size=AGENTS)
        self.world.place(area, slice(AGENTS), *self._spots(AGENTS), y=1.5, yaw=yaws)
        agents = self.world.bodies[area, :AGENTS]
        for agent in agents:
            agent["half_x"] = agent["half_y"] = agent["half_z"] = (
                self.parameter("agent_scale", 1) / 2
            )
        agents["tag"], self.frozen_ticks[area] = self.world.tag("agent"), 0

    def act(self) -> None:
        world = self.world
        agents, tags = world.bodies[:, :AGENTS], world.bodies["tag"]
        free = self.frozen_ticks == 0
        self.frozen_ticks -= ~free
        agents["tag"][free] = world.tag("agent")
        shooting = free & (self.discrete[..., 0] > 0)
        moves = self.continuous.clip(-1, 1) * _MOVES * free[..., None]
        moves[shooting, :2] *= 0.5
        # These act on the velocity from before the push, which Unity adds in its physics.
        kept = np.where(shooting, 0.75, 1)
        speeds = kept * np.sqrt(agents["vx"] ** 2 + agents["vy"] ** 2 + agents["vz"] ** 2)
        kept[speeds > 5] *= 0.95
        for name in ("vx", "vy", "vz"):
            agents[name] *= kept
        world.drive(moves)
        for area, agent in np.argwhere(shooting).tolist():
            hit = world.cast(area, agent, length=25, radius=2)
            if hit != NO_BODY and tags[area, hit] == world.tag("agent"):
                tags[area, hit] = world.tag("frozenAgent")
                self.frozen_ticks[area, hit] = _FROZEN_TICKS

    def react(self) -> None:
        for tag, reward in (("food", 1), ("badFood", -1)):
            for area, index, agent in self.world.entered(tag, "agent", "frozenAgent"):
                self.rewards[area, agent] += reward
                # It keeps the speed that the touch gave it, less what it takes to start rolling.
                food = self.world.bodies[area, index]
                vx, vz = (1 - _ROLLING_SHARE) * food["vx"], (1 - _ROLLING_SHARE) * food["vz"]
                self.world.place(area, slice(index, index + 1), *self._spots(1), y=2.5)
                food["vx"], food["vz"] = vx, vz

    def _spots(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        x, z = self.random.uniform(-_RANGE, _RANGE, (2, count))
        return x, z


if __name__ == "__main__":
    sys.exit(main(FoodCollector))

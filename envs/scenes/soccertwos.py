"""Unity's SoccerTwos example."""

import math
import sys
from collections.abc import Sequence

import numpy as np

from .actions import three_branches
from .physics import SPHERE, TICK
from .player import main
from .scene import ExampleScene
from .sensors import Sensor, ray_sensor
from .world import World

AGENTS, BALL = slice(0, 4), 4
_MOVES = three_branches(push=2, sideways=0.6, turn=2)
_FORWARD = 1  # in the first branch
_BALL_RADIUS, _BALL_MASS, _KICK_FORCE = 0.624, 3, 2000
_HEIGHT = 0.5  # of every centre, so the ball dips below the floor
_AGENT_TAGS, _GOAL_TAGS = ("blueAgent", "purpleAgent"), ("blueGoal", "purpleGoal")
_SIDES = np.array([-1, -1, 1, 1])  # the sign of x at each agent's own goal


class SoccerTwos(ExampleScene):
    """Two teams of two each try to get a ball into the other's goal."""

    name = "SoccerTwos"
    default_areas = 8
    decision_period = 5
    max_step = 5000
    branches = (3, 3, 3)
    teams = (0, 0, 1, 1)
    team_names = ("Blue", "Purple")
    has_groups = True
    parameter_names = ("ball_touch",)

    def build(self) -> Sequence[Sensor]:
        world = self.world = World(self.areas)
        for team in self.teams:
            world.add(_AGENT_TAGS[team], (1, 1, 1), form=SPHERE, falls=False, mass=50, drag=3)
        world.add(
            "ball",
            [2 * _BALL_RADIUS] * 3,
            y=_HEIGHT,
            form=SPHERE,
            falls=False,
            spins=True,
            mass=_BALL_MASS,
            drag=1,
            angular_drag=1,
            restitution=0.8,
        )
        self._add_pitch()
        self._touch_rewards = np.zeros(self.rewards.shape)

        tags = [("ball", *_GOAL_TAGS[::order], "wall", *_AGENT_TAGS[::order]) for order in -_SIDES]
        name, raised = "{team}RayPerceptionSensor", (0.5, 0.5)
        return [
            ray_sensor(world, name, tags, 5, 60, 20, offsets=raised, stack=3),
            ray_sensor(world, f"{name}Reverse", tags, 1, 45, 20, offsets=raised, yaw=180, stack=3),
        ]

    def _add_pitch(self) -> None:
        add = self.world.add
        # The ball meets the edge of a goal's floor where it is narrower than at its middle.
        # Contacts are found as seen from above, so that floor lies back by the difference.
        setback = _BALL_RADIUS - math.sqrt(_BALL_RADIUS**2 - _HEIGHT**2)
        for sign, tag in zip((-1, 1), _GOAL_TAGS, strict=True):
            add("wall", (31, 4, 0.461), z=sign * 7.738)
            add(tag, (2, 0.5, 8.5), x=sign * (16.5 + setback), y=-0.25)
            add(tag, (0.1, 3.84, 8.3), x=sign * 17.45)
            for side in (-1, 1):
                add("wall", (4.8, 4, 0.461), sign * 14.46, side * 6.41, yaw=sign * side * 60)
                add(tag, (2, 3.84, 0.1), sign * 16.5, side * 4.2)

    def reset(self, area: int) -> None:
        uniform = self.random.uniform
        x, yaw = 8.19 * _SIDES + uniform(-5, 5, 4), -_SIDES * uniform(80, 100, 4)
        self.world.place(area, AGENTS, x, np.array([1.2, -1.2, 1.2, -1.2]), yaw=yaw)
        self.world.place(area, BALL, *uniform(-2.5, 2.5, 2))
        self._touch_rewards[area] = [0.2 * self.parameter("ball_touch", 0) for _ in self.teams]

    def act(self) -> None:
        self.world.drive(_MOVES[*self.discrete.transpose(2, 0, 1)])

    def react(self) -> None:
        world = self.world
        for area, _, agent in world.entered("ball", *_AGENT_TAGS):
            self.rewards[area, agent] += self._touch_rewards[area, agent]
            if self.discrete[area, agent, 0] == _FORWARD:
                ball, kicker = world.bodies[area, BALL], world.bodies[area, agent]
                angle = math.atan2(ball["x"] - kicker["x"], ball["z"] - kicker["z"])
                ball["vx"] += _KICK_FORCE / _BALL_MASS * TICK * math.sin(angle)
                ball["vz"] += _KICK_FORCE / _BALL_MASS * TICK * math.cos(angle)
        # Once for each area, since a goal's floor and its net can be touched together.
        for area in sorted({area for area, _, _ in world.entered("ball", *_GOAL_TAGS)}):
            conceded = _SIDES * world.bodies[area, BALL]["x"] > 0
            self.group_rewards[area] += np.where(conceded, -1, 1 - self.steps[area] / self.max_step)
            self.end_episode(area)


if __name__ == "__main__":
    sys.exit(main(SoccerTwos))

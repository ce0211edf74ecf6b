"""The stand-in Reacher. Run it with ``python -m unity_rl.envs.reacher --mlagents-port N``."""

import sys

import numpy as np

from .arms import HAND_RADIUS, Arms, Engine
from .player import main
from .scene import Behavior
from .settings import Parameters

MAX_TORQUE = 150.0
GOAL_ORBIT = 8.0
GOAL_SIZE = 5.0  # diameter
REWARD_PER_TICK = 0.01


class Reacher:
    """Two-joint arms, each rewarded for keeping its hand in a circling goal."""

    behavior = Behavior(
        name="Reacher?team=0",
        continuous_actions=4,
        decision_period=4,
        max_step=4000,
        parameters=("goal_size", "goal_speed", "deviation", "deviation_freq"),
    )

    def __init__(
        self,
        agents: int,
        random: np.random.Generator,
        parameters: Parameters,
        engine: Engine | None = None,
    ) -> None:
        self._random = random
        self._parameters = parameters
        self.arms = Arms(agents, engine)
        self.goal_angle = np.zeros(agents)  # degrees
        self.goal_speed = np.zeros(agents)  # degrees per tick
        self._reach = np.zeros(agents)  # distance between centres at which hand and goal touch
        self._deviation = np.zeros(agents)
        self._deviation_frequency = np.zeros(agents)

    def reset(self, agents: np.ndarray) -> None:
        count, draw = len(agents), self._parameters.draw
        self.arms.reset(agents)
        self.goal_angle[agents] = self._random.integers(360, size=count)
        self.goal_speed[agents] = self._random.uniform(-1, 1, count) * draw("goal_speed", 1, count)
        self._reach[agents] = HAND_RADIUS + np.abs(draw("goal_size", GOAL_SIZE, count)) / 2
        self._deviation[agents] = draw("deviation", 0, count)
        self._deviation_frequency[agents] = draw("deviation_freq", 0, count)

    def observe(self) -> list[np.ndarray]:
        observations = np.empty((len(self.goal_angle), 33))
        observations[:, :26] = self.arms.observe()
        observations[:, 26:29] = self._goal_positions()
        # Unity reports the hand's position relative to the lower link, which never changes.
        observations[:, 29:32] = (0.0, 1.0, 0.0)
        observations[:, 32] = self.goal_speed
        return [observations]

    def act(self, actions: np.ndarray) -> None:
        self.goal_angle += self.goal_speed
        # Torque about world x and z on the upper link, then on the lower.
        self.arms.torque[:, :, ::2] = MAX_TORQUE * actions.clip(-1.0, 1.0).reshape(-1, 2, 2)

    def simulate(self) -> np.ndarray:
        # PhysX finds overlaps before it moves the bodies.
        offset = self.arms.hand_positions() - self._goal_positions()
        self.arms.step()
        return REWARD_PER_TICK * (np.vecdot(offset, offset) <= self._reach**2)

    def _goal_positions(self) -> np.ndarray:
        angle = np.radians(self.goal_angle)
        positions = np.empty((len(angle), 3))
        positions[:, 0] = GOAL_ORBIT * np.sin(angle)
        positions[:, 1] = self._deviation * np.cos(self._deviation_frequency * angle)
        positions[:, 2] = GOAL_ORBIT * np.cos(angle)
        return positions


if __name__ == "__main__":
    sys.exit(main(Reacher, default_agents=20))

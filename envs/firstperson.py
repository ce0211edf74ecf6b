"""A room through the agent's eyes. Run it with ``python -m unity_rl.envs.firstperson``."""

import sys

import numpy as np

from .player import main
from .scene import Behavior, Outcome
from .settings import Parameters

SIDE = 48  # pixels
HALF_WIDTH = 5.0  # of the square room, in metres
SPEED, TURN = 0.5, np.radians(20)  # in one step
RADIUS, REACH, LEAST_GAP = 0.4, 0.9, 2.5
TRAP, GOAL, WALKER = range(3)
# Of the two pillars, the walls that run north, those that run east, the sky and the floor.
COLOURS = np.array(
    [(220, 60, 50), (60, 210, 80), (170, 160, 140), (140, 130, 115), (150, 190, 235), (80, 80, 85)],
    np.uint8,
)
SKY, FLOOR = 4, 5
_SCREEN = (np.arange(SIDE) + 0.5) / (SIDE / 2) - 1  # a field of view of 90°


class FirstPerson:
    """The agent must look for a green pillar and walk to it, and keep away from a red one."""

    behavior = Behavior(
        name="FirstPerson?team=0",
        continuous_actions=0,
        decision_period=1,
        max_step=60,
        parameters=(),
        discrete_branches=(3, 3),  # stay, forward or back; straight on, left or right
    )

    def __init__(self, agents: int, random: np.random.Generator, parameters: Parameters) -> None:
        self._random = random
        self.places = np.zeros((agents, 3), complex)  # east + north i
        self.headings = np.ones(agents, complex)

    def reset(self, agents: np.ndarray) -> None:
        self.headings[agents] = np.exp(2j * np.pi * self._random.random(len(agents)))
        while len(agents):
            drawn = self._random.uniform(1 - HALF_WIDTH, HALF_WIDTH - 1, (len(agents), 3, 2))
            places = self.places[agents] = drawn @ (1, 1j)
            agents = agents[np.abs(places - np.roll(places, 1, axis=1)).min(axis=1) < LEAST_GAP]

    def observe(self) -> list[np.ndarray]:
        """One ray for each column of pixels. Everything is 2 m tall, and the eyes are halfway."""
        eyes = self.places[:, WALKER, None]
        rays = self.headings[:, None] * (1 - 1j * _SCREEN)  # [agents, columns], of depth 1
        depths = []
        for pillar in TRAP, GOAL:
            centres = (self.places[:, pillar, None] - eyes) / rays
            is_hit = (centres.real > 0) & (np.abs(centres.imag * rays) < RADIUS)
            depths.append(np.where(is_hit, centres.real, np.inf))
        for starts, slopes in (eyes.real, rays.real), (eyes.imag, rays.imag):
            depths.append((HALF_WIDTH - np.sign(slopes) * starts) / np.abs(slopes).clip(1e-9))
        heights = _SCREEN[:, None] * np.min(depths, axis=0)[:, None]  # [agents, rows, columns]
        nearest = np.argmin(depths, axis=0)[:, None]
        seen = np.select([heights < -1, heights > 1], [SKY, FLOOR], nearest)
        return [COLOURS[seen].transpose(0, 3, 1, 2)]

    def act(self, actions: np.ndarray) -> Outcome:
        moves, turns = np.array([0, 1, -1])[actions.astype(int)].T
        self.headings *= np.exp(1j * TURN * turns)
        moved, limit = self.places[:, WALKER] + SPEED * moves * self.headings, HALF_WIDTH - RADIUS
        east, north = np.clip([moved.real, moved.imag], -limit, limit)
        self.places[:, WALKER] = east + 1j * north
        near = np.abs(self.places - self.places[:, WALKER, None]) < REACH
        rewards = np.select([near[:, GOAL], near[:, TRAP]], [1.0, -1.0], -0.01)
        return Outcome(rewards, near[:, GOAL] | near[:, TRAP])

    def simulate(self) -> np.ndarray:
        return np.zeros(len(self.places))


if __name__ == "__main__":
    sys.exit(main(FirstPerson, default_agents=16))

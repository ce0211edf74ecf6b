"""A few small objects, seen from above. Run it with ``python -m unity_rl.envs.overhead``."""

import sys

import numpy as np

from .player import main
from .scene import Behavior, Outcome
from .settings import Parameters

SIDE = 48  # pixels, which are also the unit of length
SPEED, REACH, LEAST_GAP = 3.0, 4.0, 10.0
MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])  # as (row, column)
TRAP, GOAL, WALKER = range(3)
COLOURS = np.array([(220, 60, 50), (60, 210, 80), (70, 110, 240)], np.uint8)


class Overhead:
    """A blue dot must reach a green one and avoid a red one. Each covers 9 pixels of 2,304."""

    behavior = Behavior(
        name="Overhead?team=0",
        continuous_actions=0,
        decision_period=1,
        max_step=50,
        parameters=(),
        discrete_branches=(len(MOVES),),
    )

    def __init__(self, agents: int, random: np.random.Generator, parameters: Parameters) -> None:
        self._random = random
        self.places = np.zeros((agents, 3, 2))  # of the trap, the goal and the walker
        tiles = np.indices((SIDE, SIDE)) // 8
        self._floor = np.repeat(110 + 25 * (tiles.sum(axis=0)[None] % 2), 3, axis=0)

    def reset(self, agents: np.ndarray) -> None:
        while len(agents):
            places = self.places[agents] = self._random.uniform(1, SIDE - 2, (len(agents), 3, 2))
            gaps = np.linalg.norm(places - np.roll(places, 1, axis=1), axis=2)
            agents = agents[gaps.min(axis=1) < LEAST_GAP]

    def observe(self) -> list[np.ndarray]:
        pictures = np.repeat(self._floor[None].astype(np.uint8), len(self.places), axis=0)
        agents, near = np.arange(len(self.places))[:, None, None], np.arange(-1, 2)
        for colour, places in zip(COLOURS, self.places.swapaxes(0, 1), strict=True):
            rows, columns = places.round().astype(int).T[:, :, None, None]
            pictures[agents, :, rows + near[:, None], columns + near] = colour
        return [pictures]

    def act(self, actions: np.ndarray) -> Outcome:
        moved = self.places[:, WALKER] + SPEED * MOVES[actions[:, 0].astype(int)]
        self.places[:, WALKER] = moved.clip(1, SIDE - 2)
        near = np.linalg.norm(self.places - self.places[:, WALKER, None], axis=2) < REACH
        rewards = np.select([near[:, GOAL], near[:, TRAP]], [1.0, -1.0], -0.01)
        return Outcome(rewards, near[:, GOAL] | near[:, TRAP])

    def simulate(self) -> np.ndarray:
        return np.zeros(len(self.places))


if __name__ == "__main__":
    sys.exit(main(Overhead, default_agents=16))

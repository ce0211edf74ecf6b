"""Dozens of objects that look alike. Run it with ``python -m unity_rl.envs.pellets``."""

import sys

import numpy as np

from .player import main
from .scene import Behavior, Outcome
from .settings import Parameters

CELLS, CELL_PIXELS = 12, 4  # each way
EMPTY, GOOD, BAD, CATCHER = range(4)
CHANCES = 0.7, 0.15, 0.15  # of the first three, in each new cell
REWARDS = np.array([0.0, 0.1, -0.1])
COLOURS = np.array([(30, 30, 45), (60, 210, 80), (220, 60, 50), (240, 240, 240)], np.uint8)


class Pellets:
    """About 40 pellets fall, a row at each step. The catcher at the bottom wants the green ones."""

    behavior = Behavior(
        name="Pellets?team=0",
        continuous_actions=0,
        decision_period=1,
        max_step=50,
        parameters=(),
        discrete_branches=(3,),  # stay, left or right
    )

    def __init__(self, agents: int, random: np.random.Generator, parameters: Parameters) -> None:
        self._random = random
        self.cells = np.zeros((agents, CELLS - 1, CELLS), int)  # the rows above the catcher's
        self.columns = np.zeros(agents, int)

    def reset(self, agents: np.ndarray) -> None:
        self.cells[agents] = self._random.choice(3, self.cells[agents].shape, p=CHANCES)
        self.columns[agents] = self._random.integers(CELLS, size=len(agents))

    def observe(self) -> list[np.ndarray]:
        bottom = CATCHER * (np.arange(CELLS) == self.columns[:, None, None])
        cells = np.concatenate([self.cells, bottom], axis=1)
        pixels = cells.repeat(CELL_PIXELS, axis=1).repeat(CELL_PIXELS, axis=2)
        pixels[:, ::CELL_PIXELS] = pixels[:, :, ::CELL_PIXELS] = EMPTY
        return [COLOURS[pixels].transpose(0, 3, 1, 2)]

    def act(self, actions: np.ndarray) -> Outcome:
        moves = np.array([0, -1, 1])[actions[:, 0].astype(int)]
        self.columns = (self.columns + moves).clip(0, CELLS - 1)
        caught = self.cells[np.arange(len(moves)), -1, self.columns]
        self.cells = np.roll(self.cells, 1, axis=1)
        self.cells[:, 0] = self._random.choice(3, (len(moves), CELLS), p=CHANCES)
        return Outcome(REWARDS[caught], np.zeros(len(moves), bool))

    def simulate(self) -> np.ndarray:
        return np.zeros(len(self.cells))


if __name__ == "__main__":
    sys.exit(main(Pellets, default_agents=16))

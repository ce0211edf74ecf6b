"""A stand-in with a camera and masks. Run it with ``python -m unity_rl.envs.camera``."""

import sys

import numpy as np

from .player import main
from .scene import Behavior, Outcome
from .settings import Parameters

SIDE = 5  # cells
CELL_PIXELS = 8
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])  # up, down, left, right, as (row, column)
PIT, GOAL, WALKER = range(3)  # and their colour channels


class Camera:
    """A blue walker, seen only through a camera, must reach the green cell and avoid the red."""

    behavior = Behavior(
        name="Camera?team=0",
        continuous_actions=0,
        decision_period=1,
        max_step=30,
        parameters=(),
        discrete_branches=(len(MOVES),),
    )

    def __init__(self, agents: int, random: np.random.Generator, parameters: Parameters) -> None:
        self._random = random
        self.cells = np.zeros((agents, 3, 2), dtype=int)  # the pit, the goal and the walker

    def reset(self, agents: np.ndarray) -> None:
        distinct = self._random.random((len(agents), SIDE * SIDE)).argsort(axis=1)[:, :3]
        self.cells[agents] = np.stack(np.divmod(distinct, SIDE), axis=2)

    def observe(self) -> list[np.ndarray]:
        agents = len(self.cells)
        picture = np.zeros((agents, 3, SIDE, SIDE), np.uint8)
        rows, columns = self.cells.transpose(2, 0, 1)
        picture[np.arange(agents)[:, None], np.arange(3), rows, columns] = 255
        return [picture.repeat(CELL_PIXELS, axis=2).repeat(CELL_PIXELS, axis=3)]

    def forbidden(self) -> np.ndarray:
        """Moves off the board."""
        destinations = self.cells[:, WALKER, None] + MOVES
        return ((destinations < 0) | (destinations >= SIDE)).any(axis=2)

    def act(self, actions: np.ndarray) -> Outcome:
        moved = self.cells[:, WALKER] + MOVES[actions[:, 0].astype(int)]
        self.cells[:, WALKER] = moved.clip(0, SIDE - 1)
        on = (self.cells == self.cells[:, WALKER, None]).all(axis=2)
        rewards = np.select([on[:, GOAL], on[:, PIT]], [1.0, -1.0], -0.01)
        return Outcome(rewards, on[:, GOAL] | on[:, PIT])

    def simulate(self) -> np.ndarray:
        return np.zeros(len(self.cells))


if __name__ == "__main__":
    sys.exit(main(Camera, default_agents=16))

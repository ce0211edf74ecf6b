"""A game with a goal sensor. Run it with ``python -m unity_rl.envs.switch``."""

import sys

import numpy as np

from .game import Agent, Area, Entry, Episode, Sensor, Side
from .game_player import main

LAMPS = 400
SIDE = Side("Switch?team=0", (Sensor("Lamps", (LAMPS,)), Sensor("Goal", (1,), is_goal=True)), 2)


def switch(random: np.random.Generator) -> Area:
    """Of 400 lamps only the first matters, and the goal says whether to copy it or invert it."""
    agent = Agent(SIDE)

    def episode() -> Episode:
        *lamps, goal = random.integers(2, size=LAMPS + 1).tolist()
        (choice,) = yield [Entry(agent, [lamps, [goal]])]
        return [Entry(agent, [lamps, [goal]], reward=float(choice == lamps[0] ^ goal), done=True)]

    return episode


if __name__ == "__main__":
    sys.exit(main(switch))

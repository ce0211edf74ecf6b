"""A game with a goal sensor. Run it with ``python -m unity_rl.envs.compass``."""

import sys

import numpy as np

from .game import Agent, Area, Entry, Episode, Sensor, Side
from .game_player import main

DIALS = 16
SIDE = Side("Compass?team=0", (Sensor("Dials", (DIALS,)), Sensor("Goal", (DIALS,), True)), 2)


def compass(random: np.random.Generator) -> Area:
    """The goal is a direction in 16 dimensions. Say whether the dials point along it or away."""
    agent = Agent(SIDE)

    def episode() -> Episode:
        dials, goal = random.normal(size=(2, DIALS))
        seen = [dials.tolist(), goal.tolist()]
        (choice,) = yield [Entry(agent, seen)]
        return [Entry(agent, seen, reward=float(choice == (dials @ goal > 0)), done=True)]

    return episode


if __name__ == "__main__":
    sys.exit(main(compass))

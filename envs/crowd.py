"""A game with a BufferSensor. Run it with ``python -m unity_rl.envs.crowd``."""

import sys

import numpy as np

from .game import Agent, Area, Entry, Episode, Sensor, Side
from .game_player import main

MOST, COLOURS = 12, 4
SIDE = Side("Crowd?team=0", (Sensor("BufferSensor", (MOST, 1 + COLOURS)),), COLOURS)


def crowd(random: np.random.Generator) -> Area:
    """Of 2 to 12 people, each with a height and a colour, name the colour of the tallest."""
    agent = Agent(SIDE)

    def episode() -> Episode:
        count = random.integers(2, MOST + 1)
        heights, colours = random.permutation(MOST)[:count], random.integers(COLOURS, size=count)
        rows = np.zeros((MOST, 1 + COLOURS))
        rows[:count, 0], rows[np.arange(count), 1 + colours] = (heights + 1) / MOST, 1
        seen = [rows.ravel().tolist()]
        (choice,) = yield [Entry(agent, seen)]
        return [Entry(agent, seen, reward=float(choice == colours[heights.argmax()]), done=True)]

    return episode


if __name__ == "__main__":
    sys.exit(main(crowd))

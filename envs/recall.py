"""A game that needs memory. Run it with ``python -m unity_rl.envs.recall``."""

import sys

import numpy as np

from .game import Agent, Area, Entry, Episode, Sensor, Side, one_hot
from .game_player import main

DOORS = 4
CORRIDOR = range(4, 11)  # decisions between the sign and the doors
SIDE = Side("Recall?team=0", (Sensor("SignAndDoors", (DOORS + 1,)),), DOORS)


def recall(random: np.random.Generator) -> Area:
    """A sign names one of four doors, and is out of sight by the time they are reached."""
    agent = Agent(SIDE)

    def episode() -> Episode:
        door, nothing = int(random.integers(DOORS)), [one_hot(None, DOORS + 1)]
        yield [Entry(agent, [one_hot(door, DOORS + 1)])]
        for _ in range(random.integers(CORRIDOR.start, CORRIDOR.stop)):
            yield [Entry(agent, nothing)]
        (choice,) = yield [Entry(agent, [one_hot(DOORS, DOORS + 1)])]
        return [Entry(agent, nothing, reward=float(choice == door), done=True)]

    return episode


if __name__ == "__main__":
    sys.exit(main(recall))

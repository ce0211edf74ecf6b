"""A game whose one reward is far away. Run it with ``python -m unity_rl.envs.maze``."""

import sys
from pathlib import Path

import numpy as np

from .game import Agent, Area, Entry, Episode, Sensor, Side, one_hot
from .game_player import game_parser, play
from .recorder import record

WIDTH, HEIGHT = 9, 5
LIMIT = 60
UP, DOWN, LEFT, RIGHT = range(4)
MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]
GOAL = HEIGHT - 1, WIDTH - 1
SIDE = Side("Maze?team=0", (Sensor("Row", (HEIGHT,)), Sensor("Column", (WIDTH,))), len(MOVES))


def maze(random: np.random.Generator) -> Area:
    """One winding corridor of 45 cells, with a reward of 1 at its end and 60 steps to get there."""
    agent = Agent(SIDE)

    def episode() -> Episode:
        row = column = 0

        def entry() -> Entry:
            return Entry(agent, [one_hot(row, HEIGHT), one_hot(column, WIDTH)])

        for _ in range(LIMIT):
            (choice,) = yield [entry()]
            down, right = MOVES[choice]
            if right or _has_gap_below(min(row, row + down), column):
                row, column = row + down, min(max(column + right, 0), WIDTH - 1)
            if (row, column) == GOAL:
                return [entry()._replace(reward=1.0, done=True)]
        return [entry()._replace(done=True, truncated=True)]

    return episode


def expert(entry: Entry) -> int:
    row, column = (int(np.argmax(sensor)) for sensor in entry.observations)
    return DOWN if _has_gap_below(row, column) else (RIGHT, LEFT)[row % 2]


def _has_gap_below(row: int, column: int) -> bool:
    return 0 <= row < HEIGHT - 1 and column == (WIDTH - 1, 0)[row % 2]


if __name__ == "__main__":
    parser = game_parser(maze.__doc__)
    parser.add_argument("--record", type=Path, metavar="FILE.demo", help="record an expert instead")
    given = parser.parse_args()
    if given.record is None:
        sys.exit(play(maze, parser, given))
    try:
        given.record.write_bytes(record(maze(np.random.default_rng(0)), expert, episodes=10))
    except OSError as error:
        parser.error(f"cannot write the recording: {error}")

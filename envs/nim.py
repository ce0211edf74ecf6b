"""A game of turns for two teams. Run it with ``python -m unity_rl.envs.nim``."""

import functools
import sys

import numpy as np

from .game import Agent, Area, Entry, Episode, Sensor, Side, one_hot
from .game_player import game_parser, play

MOST_STONES, MOST_TAKEN = 23, 3
# Whoever leaves a multiple of 4 can win, so the first to move can win each of these.
PILES = [pile for pile in range(13, MOST_STONES + 1) if pile % (MOST_TAKEN + 1)]
SENSORS = (Sensor("Pile", (MOST_STONES + 1,)),)


def nim(random: np.random.Generator, opponent: str = "trainer", asymmetric: bool = False) -> Area:
    """Two teams take one to three stones in turn, and the last stone wins."""
    names = ("First", "Second") if asymmetric else ("Nim", "Nim")
    teams = [Agent(Side(f"{name}?team={n}", SENSORS, MOST_TAKEN)) for n, name in enumerate(names)]
    agents = teams if opponent == "trainer" else teams[:1]

    def episode() -> Episode:
        pile = PILES[random.integers(len(PILES))]
        mover = int(random.integers(2)) if opponent == "trainer" else 0
        while True:
            if mover < len(agents):
                (choice,) = yield [Entry(agents[mover], [one_hot(pile, MOST_STONES + 1)])]
                taken = choice + 1
            else:
                best = pile % (MOST_TAKEN + 1) if opponent == "perfect" else 0
                taken = best or int(random.integers(MOST_TAKEN)) + 1
            pile = max(pile - taken, 0)
            if not pile:
                seen = [one_hot(0, MOST_STONES + 1)]
                return [
                    Entry(agent, seen, reward=1.0 if team == mover else -1.0, done=True)
                    for team, agent in enumerate(agents)
                ]
            mover = 1 - mover

    return episode


if __name__ == "__main__":
    parser = game_parser(nim.__doc__)
    parser.add_argument(
        "--opponent",
        choices=["trainer", "random", "perfect"],
        default="trainer",
        help="who plays team 1; against a script, team 0 moves first",
    )
    parser.add_argument("--asymmetric", action="store_true", help="a behaviour for each team")
    given = parser.parse_args()
    game = functools.partial(nim, opponent=given.opponent, asymmetric=given.asymmetric)
    sys.exit(play(game, parser, given))

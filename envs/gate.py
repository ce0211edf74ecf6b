"""A game for a group. Run it with ``python -m unity_rl.envs.gate``."""

import sys

import numpy as np

from .game import Agent, Area, Entry, Episode, Sensor, Side
from .game_player import main

REACH = 4  # the cells are −4 to 4
LIMIT = 20
PRICE = -0.1
SIDE = Side("Gate?team=0", (Sensor("RoleAndWay", (4,)),), 3)


def gate(random: np.random.Generator) -> Area:
    """Two runners can leave once their keeper has stepped into a pit, which opens the gate. That
    costs the keeper 0.1 and takes it out of the game. The group gets 1 when both are out."""
    runners = [Agent(SIDE, group=1) for _ in range(2)]

    def episode() -> Episode:
        keeper = Agent(SIDE, group=1)
        places = dict.fromkeys([keeper, *runners], 0)
        targets = dict(zip(places, (REACH * random.choice([-1, 1], 3)).tolist(), strict=True))

        def entry(agent: Agent) -> Entry:
            way = places[agent] / REACH, targets[agent] / REACH
            return Entry(agent, [[float(agent is keeper), float(keeper not in places), *way]])

        leaving: list[Entry] = []
        for _ in range(LIMIT):
            choices = yield [*leaving, *map(entry, places)]
            is_open, leaving = keeper not in places, []
            for agent, choice in zip(places, choices, strict=True):
                places[agent] = min(max(places[agent] + choice - 1, -REACH), REACH)
            if is_open and all(places[agent] == targets[agent] for agent in runners):
                return [entry(agent)._replace(group_reward=1.0, done=True) for agent in runners]
            if not is_open and places[keeper] == targets[keeper]:
                leaving = [entry(keeper)._replace(reward=PRICE, done=True)]
                del places[keeper]
        return leaving + [entry(agent)._replace(done=True, truncated=True) for agent in places]

    return episode


if __name__ == "__main__":
    sys.exit(main(gate))

"""A game for a group. Run it with ``python -m unity_rl.envs.gate``."""

import sys

import numpy as np

from .game import Agent, Area, Entry, Episode, Sensor, Side
from .game_player import main

REACH = 3  # the cells are −3 to 3
LIMIT = 20
PRICE = -0.1
SIDE = Side("Gate?team=0", (Sensor("RoleAndWay", (4,)),), 3)


def gate(random: np.random.Generator) -> Area:
    """Two runners can leave once their keeper has stepped into a pit, which opens the gate. That
    costs the keeper 0.1 and takes it out of the game. The group gets 0.5 for each that gets out."""

    def episode() -> Episode:
        keeper, *_ = agents = [Agent(SIDE, group=1) for _ in range(3)]
        places = dict.fromkeys(agents, 0)
        targets = dict(zip(agents, (REACH * random.choice([-1, 1], 3)).tolist(), strict=True))
        is_open, earned = False, 0.0

        def entry(agent: Agent) -> Entry:
            way = places[agent] / REACH, targets[agent] / REACH
            return Entry(agent, [[float(agent is keeper), float(is_open), *way]], 0.0, earned)

        endings: list[Entry] = []
        for _ in range(LIMIT):
            choices = yield [*endings, *map(entry, agents)]
            for agent, choice in zip(agents, choices, strict=True):
                places[agent] = min(max(places[agent] + choice - 1, -REACH), REACH)
            leaving = [a for a in agents if places[a] == targets[a] and (is_open or a is keeper)]
            earned, is_open = 0.5 * len(leaving) * is_open, is_open or keeper in leaving
            endings = [entry(a)._replace(reward=PRICE * (a is keeper), done=True) for a in leaving]
            agents = [agent for agent in agents if agent not in leaving]
            if not agents:
                break
        return endings + [entry(agent)._replace(done=True, truncated=True) for agent in agents]

    return episode


if __name__ == "__main__":
    sys.exit(main(gate))

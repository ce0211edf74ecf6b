"""A stand-in game that keeps the score, as ``timed_player.py`` does for a scene.

    timed_game.py GAME SCORE_FILE [the arguments of a Unity build]

A game of Nim scores 1 if whoever moves first, and so can win, makes no mistake.
"""

import json
import sys
import time

from unity_rl.envs import game_player
from unity_rl.envs.gate import gate
from unity_rl.envs.nim import MOST_TAKEN, nim
from unity_rl.envs.recall import recall

GAMES = {"Recall": recall, "Gate": gate, "Nim": nim}


def score(moves, endings):
    if name != "Nim":
        ticks = [*(entries for entries, _ in moves), endings]
        return sum(max(max(each.reward, each.group_reward) for each in tick) for tick in ticks)
    left = (entry.observations[0].index(1) - choices[0] - 1 for (entry,), choices in moves[::2])
    return float(all(pile <= 0 or pile % (MOST_TAKEN + 1) == 0 for pile in left))


class TimedPlayer(game_player.GamePlayer):
    steps = 0

    def _exchange(self, entries):
        self.steps += sum(not entry.done for own in entries for entry in own)
        print(json.dumps([time.time(), self.steps, results]), file=scores, flush=True)
        results.clear()
        return super()._exchange(entries)


def watched(random):
    area = GAMES[name](random)

    def episode():
        inner, moves = area(), []
        entries = next(inner)
        while True:
            moves.append((entries, (yield entries)))
            try:
                entries = inner.send(moves[-1][1])
            except StopIteration as end:
                results.append(score(moves, end.value))
                return end.value

    return episode


name, results = sys.argv.pop(1), []
with open(sys.argv.pop(1), "a") as scores:  # noqa: PTH123
    game_player.GamePlayer = TimedPlayer
    sys.exit(game_player.main(watched))

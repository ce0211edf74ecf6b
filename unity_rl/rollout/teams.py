"""For self-play, parting a behaviour's agents into the team that learns and its opponents."""

from collections.abc import Callable, Mapping

import numpy as np

from unity_rl.pools.base import Workers
from unity_rl.types import Actions, Steps, key_streams

_OPPONENTS = "?opponents"


def opponents_of(behavior: str) -> str:
    """To a collector, they are a behaviour of their own, with its own controller."""
    return behavior + _OPPONENTS


def behavior_of(side: str) -> str:
    return side.removesuffix(_OPPONENTS)


class TeamSplitter:
    def __init__(self, workers: Workers, plays_itself: Callable[[str], bool]) -> None:
        self.plays_itself = plays_itself
        self.chosen_team: int | None = None
        self._workers = workers
        self._learning_decisions: dict[str, np.ndarray] = {}  # of the last split

    @property
    def learning_team(self) -> int | None:
        """Until one is chosen, the lowest that has appeared."""
        if self.chosen_team is None:
            self.chosen_team = min(self.teams, default=None)
        return self.chosen_team

    @property
    def teams(self) -> list[int]:
        names = filter(self.plays_itself, self._workers.teams)
        return sorted({team for name in names for team in self.teams_of(name)})

    def teams_of(self, behavior: str) -> set[int]:
        return set(self._workers.teams.get(behavior, {}).values())

    def rests(self, behavior: str) -> bool:
        """Whether all its agents are opponents for now."""
        return self.plays_itself(behavior) and self.learning_team not in self.teams_of(behavior)

    def split(self, batches: Mapping[str, Steps]) -> dict[str, Steps]:
        sides, self._learning_decisions = {}, {}
        for name, steps in batches.items():
            if not self.plays_itself(name):
                sides[name] = steps
                continue
            teams = map(self._workers.teams[name].get, key_streams(steps.keys).tolist())
            learns = np.fromiter(teams, np.int64) == self.learning_team
            self._learning_decisions[name] = learns[~steps.ended]
            for side, rows in ((name, learns), (opponents_of(name), ~learns)):
                if rows.any():
                    sides[side] = steps[rows]
        return sides

    def merge(self, actions: Mapping[str, Actions]) -> dict[str, Actions]:
        """Those of each side of the last ``split``, back in the order of their entries."""
        merged = dict(actions)
        for name, learns in self._learning_decisions.items():
            whole = Actions.zeros(len(learns), self._workers.specs[name])
            for side, rows in ((name, learns), (opponents_of(name), ~learns)):
                if side in merged:
                    whole[rows] = merged.pop(side)
            merged[name] = whole
        return merged

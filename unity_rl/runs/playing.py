"""Playing episodes to score them."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from unity_rl.experience.collector import Collector, Controller, Experience
from unity_rl.experience.idle import IdlePolicy
from unity_rl.experience.transitions import Episode, group_returns
from unity_rl.pools.base import EnvPool
from unity_rl.steps import Spec

# A behaviour that has left the scene must not keep a run or an evaluation going for ever.
ABSENT_EXCHANGES = 5000
# Nor must one agent whose episode never ends.
_MOST_EPISODES_PER_COUNTED = 200

# From a behaviour in the scene, to the name of the policy that plays it and how; or None for idle.
Casting = Callable[[str, Spec], tuple[str, Controller] | None]


class Trial:
    """Scores the first episodes to start, from each team alike. The first to finish would favour
    the short ones."""

    def __init__(
        self, pool: EnvPool, cast: Casting, counts: Mapping[str, int], max_episode_steps: int | None
    ) -> None:
        """``counts`` holds the episodes wanted of each policy."""
        self.collector = Collector(pool, self._add_behavior, max_episode_steps)
        self._pool = pool
        self._cast = cast
        self._counts = counts
        self._policy_of: dict[str, str] = {}  # by the scene's name for the behaviour
        self._finished: dict[str, list[Episode]] = defaultdict(list)

    def exchanges(self) -> Iterator[dict[str, Experience]]:
        """Play until there are enough episodes, yielding after each exchange."""
        self.collector.reset()
        last_heard: dict[str, int] = {}  # by policy; those yet to appear are awaited for a while
        for exchange in itertools.count():
            collected = self.collector.collect()
            self.collector.take_statistics()  # on a shared pool, they would pass for training's
            for name in collected.keys() & self._policy_of.keys():
                if self._policy_of[name] in self._counts:
                    self._finished[name] += collected[name].episodes
                    last_heard[self._policy_of[name]] = exchange
            yield collected
            done = {self._policy_of[name] for name in self._finished if self._has_enough(name)}
            if all(
                policy in done or exchange - last_heard.get(policy, 0) >= ABSENT_EXCHANGES
                for policy in self._counts
            ):
                return

    def episodes(self) -> dict[str, list[Episode]]:
        """So far, by the scene's names. Behaviours with none are left out."""
        chosen = {}
        for name in filter(self._finished.get, self._finished):
            in_turn = itertools.chain.from_iterable(itertools.zip_longest(*self._by_team(name)))
            chosen[name] = list(filter(None, in_turn))[: self._count(name)]
        return chosen

    def _by_team(self, name: str) -> list[list[Episode]]:
        """Each team's finished episodes, in order of starting."""
        team_of = self._pool.teams.get(name, {})
        teams: dict[int, list[Episode]] = {team: [] for team in sorted(team_of.values())}
        for episode in sorted(self._finished[name], key=lambda episode: episode.number):
            teams.setdefault(team_of.get(episode.stream, 0), []).append(episode)
        return list(teams.values())

    def _add_behavior(self, name: str, spec: Spec) -> Controller:
        chosen = self._cast(name, spec)
        if chosen is None:
            return Controller(IdlePolicy(spec), explore=False)
        self._policy_of[name], controller = chosen
        return controller

    def _count(self, name: str) -> int:
        return self._counts[self._policy_of[name]]

    def _has_enough(self, name: str) -> bool:
        finished, count = self._finished[name], self._count(name)
        if len(finished) < count:
            return False
        oldest = self.collector.trackers[name].oldest_open_episode()
        if oldest is None or len(finished) >= _MOST_EPISODES_PER_COUNTED * count:
            return True
        settled = [sum(each.number < oldest for each in team) for team in self._by_team(name)]
        return min(settled) * len(settled) >= count


def describe(episodes: list[Episode]) -> dict[str, Any]:
    returns = [episode.total_reward for episode in episodes]
    of_groups = group_returns(episodes)
    return {
        "episodes": len(episodes),
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.pstdev(returns),
        "min_return": min(returns),
        "max_return": max(returns),
        "mean_length": statistics.fmean(episode.length for episode in episodes),
    } | ({"mean_group_return": statistics.fmean(of_groups)} if of_groups else {})

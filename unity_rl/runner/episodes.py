"""Playing episodes to score them, for every kind of evaluation."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from unity_rl.pools.base import EnvPool
from unity_rl.rollout.collector import Collector, Controller, Experience, TeamSplitter, behavior_of
from unity_rl.rollout.exploration import IdlePolicy
from unity_rl.rollout.transitions import Episode
from unity_rl.runner.scores import SceneStatistics, Score
from unity_rl.settings.run import GYM_COPIES, RunSettings
from unity_rl.types import Spec

# A behaviour that has left the scene must not keep a run or an evaluation going for ever.
ABSENT_EXCHANGES = 10_000
# Unity ends the episode of an agent that leaves, so one in mid-episode gets so many times longer.
_MID_EPISODE = 5
# Nor must a team that has left.
_MOST_EPISODES_PER_COUNTED = 200


class PresenceMonitor:
    """Tells a behaviour that has left the scene from one that seldom decides."""

    def __init__(self, scale: int = 1) -> None:
        """``scale`` is how many exchanges it takes to hear from every player."""
        self.patience = ABSENT_EXCHANGES * scale
        self._exchange = 0.0
        self._last_heard: dict[str, float] = {}
        self._longest_silence: dict[str, float] = defaultdict(float)
        self._is_mid_episode: dict[str, bool] = {}

    def note(self, collected: Mapping[str, Experience], exchange: float) -> None:
        self._exchange = exchange
        for side, experience in collected.items():
            name = behavior_of(side)
            silence = exchange - self._last_heard.get(name, exchange)
            self._longest_silence[name] = max(self._longest_silence[name], silence)
            self._last_heard[name] = exchange
            self._is_mid_episode[name] = experience.open_episodes > 0

    def __contains__(self, name: str) -> bool:
        """One that has yet to appear is awaited for a while."""
        patience = self.patience * (_MID_EPISODE if self._is_mid_episode.get(name) else 1)
        return self.silence(name) < max(patience, 4 * self._longest_silence[name])

    def silence(self, name: str) -> float:
        return self._exchange - self._last_heard.get(name, 0)


@dataclass
class EpisodeRunner:
    """Scores the first episodes to start, from each team alike. The first to finish would favour
    the short ones."""

    pool: EnvPool
    make_controller: Callable[[str, Spec], Controller | None]  # None leaves its agents idle
    counts: Mapping[str, int]  # the episodes wanted of each behaviour
    episode_limit: int | None
    splitter: TeamSplitter | None = None  # with one, only its chosen team is scored

    def __post_init__(self) -> None:
        self.collector = Collector(
            self.pool, self._add_behavior, self.episode_limit, splitter=self.splitter
        )
        self.statistics = SceneStatistics()
        self._agents: dict[str, int] = defaultdict(int)
        self._first: dict[str, Experience] | None = None
        self._scored: dict[str, dict[int, list[Episode]]] = defaultdict(lambda: defaultdict(list))

    def start(self) -> dict[str, Experience]:
        """The first exchange, which waits for the players' launch."""
        if self._first is None:
            self.collector.reset()
            self._first = self.collector.collect()
        return self._first

    def exchanges(self) -> Iterator[dict[str, Experience]]:
        """Play until there are enough episodes, yielding after each exchange."""
        presence = PresenceMonitor(self.pool.process_count or 1)
        for exchange in itertools.count():
            collected = self.collector.collect() if exchange else self.start()
            self.statistics.add(self.collector.take_statistics())
            presence.note(collected, exchange)
            for name in collected.keys() & self.counts.keys():
                team_of = self.pool.teams.get(name, {})
                self._agents[name] = max(self._agents[name], collected[name].open_episodes)
                for episode in collected[name].scored:
                    self._scored[name][team_of.get(episode.stream, 0)].append(episode)
            yield collected
            if all(self._has_enough(name) or name not in presence for name in self.counts):
                return

    def episodes(self) -> dict[str, list[Episode]]:
        """So far. Behaviours with none are left out."""
        chosen = {}
        for name in filter(self._scored.get, self._scored):
            share, span = self._share_and_span(name)
            teams = {
                team: _evenly_spaced(each[:span], share)
                for team, each in self._scored[name].items()
            }
            is_even = min(map(len, teams.values())) >= share
            chosen[name] = interleave(teams if is_even else self._scored[name], self.counts[name])
        return chosen

    def teams(self, name: str) -> set[int]:
        """Those of the behaviour that are scored."""
        if self.splitter:
            return {self.splitter.chosen_team or 0}
        return set(self.pool.teams.get(name, {}).values()) or {0}

    def _add_behavior(self, name: str, spec: Spec) -> Controller:
        return self.make_controller(name, spec) or Controller(IdlePolicy(spec), explore=False)

    def _share_and_span(self, name: str) -> tuple[int, int]:
        """How many of each team's episodes count, and from how many they are taken.

        In a game of turns the first to start are those that move first, so they are taken from
        at least one episode of every agent.
        """
        teams = len(self.teams(name))
        share = math.ceil(self.counts[name] / teams)
        in_scene = {team for each in self.pool.teams.values() for team in each.values()}
        has_opponents = len(in_scene) > 1
        return share, max(share, has_opponents * self._agents[name] // teams)

    def _has_enough(self, name: str) -> bool:
        sizes = [len(self._scored[name].get(team, ())) for team in self.teams(name)]
        _, span = self._share_and_span(name)
        return min(sizes) >= span or sum(sizes) >= _MOST_EPISODES_PER_COUNTED * span


def beside_training(settings: RunSettings, episodes: int, seed: int) -> RunSettings:
    """The settings of one more player, or of some more Gymnasium copies, to evaluate in."""
    changes = {
        "num_envs": min(episodes, GYM_COPIES) if settings.kind == "gym" else 1,
        "base_port": settings.base_port and settings.base_port + settings.worker_count,
        "seed": seed,
    }
    return settings.model_copy(update=changes)


def _evenly_spaced(episodes: list[Episode], count: int) -> list[Episode]:
    count = min(count, len(episodes))
    return [episodes[number * len(episodes) // count] for number in range(count)]


def interleave(teams: Mapping[int, list[Episode]], count: int) -> list[Episode]:
    """So many, taking one from each team in turn."""
    rows = itertools.zip_longest(*(teams[team] for team in sorted(teams)))
    return list(filter(None, itertools.chain.from_iterable(rows)))[:count]


def describe(episodes: list[Episode]) -> dict[str, Any]:
    returns = [episode.total_reward for episode in episodes]
    of_groups = list(_group_returns(episodes).values())
    return {
        "episodes": len(episodes),
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.pstdev(returns),
        "min_return": min(returns),
        "max_return": max(returns),
        "mean_length": statistics.fmean(episode.length for episode in episodes),
    } | ({"mean_group_return": statistics.fmean(of_groups)} if of_groups else {})


def score_of(episodes: list[Episode]) -> Score:
    return Score.of(whole_returns(episodes), [each.game for each in episodes])


def whole_returns(episodes: list[Episode]) -> list[float]:
    """Each one's own and its part of its group's, so that their mean weighs all games alike.

    An agent that left early saw only some of its group's return, so it gets the mean.
    """
    of_groups, games = _group_returns(episodes), _games(episodes)
    shared = statistics.fmean(of_groups.values() or [0])
    members = len(episodes) / max(len(of_groups), 1)
    gains = {game: (each - shared) * members / len(games[game]) for game, each in of_groups.items()}
    return [each.total_reward + shared + gains.get(each.game, 0) for each in episodes]


def count_results(episodes: list[Episode]) -> dict[str, int]:
    """Of games. The sign of the last reward tells a win from a loss. A time limit is a draw."""
    games = _games(episodes).values()
    results = [sum(e.final_reward for e in members if not e.truncated) for members in games]
    wins, losses = sum(each > 0 for each in results), sum(each < 0 for each in results)
    return {"wins": wins, "draws": len(results) - wins - losses, "losses": losses}


def _games(episodes: list[Episode]) -> dict[tuple[int, int], list[Episode]]:
    """Those who stayed to the end of each. Counted singly, they would favour the games that more
    of a group survive."""
    games = defaultdict(list)
    for each in episodes:
        if not each.left_early:
            games[each.game].append(each)
    return games


def _group_returns(episodes: list[Episode]) -> dict[tuple[int, int], float]:
    return {
        game: statistics.fmean(each.total_group_reward for each in members)
        for game, members in _games(episodes).items()
        if members[0].in_group
    }

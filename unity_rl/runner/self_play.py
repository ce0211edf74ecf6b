"""Self-play: each behaviour's past selves and their Elo ratings, and which team learns."""

import logging
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from unity_rl.models.policy import Policy
from unity_rl.pools.base import Workers
from unity_rl.rollout.collector import Controller, Experience, TeamSplitter, behavior_of
from unity_rl.rollout.transitions import Episode
from unity_rl.runner.fixed_opponents import MixedOpponent
from unity_rl.settings.run import SelfPlaySettings
from unity_rl.types import Spec

# In a game of turns, the second team is heard from only once the first has moved.
EXCHANGES_TO_FIND_TEAMS = 500
# A game that has not ended in this many exchanges is taken to have no end.
LONGEST_GAME = 20_000

logger = logging.getLogger(__name__)


@dataclass
class Snapshot:
    weights: Tensor  # empty for a fixed opponent
    elo: float


class OpponentPool:
    """One behaviour's snapshots, the one that it now plays against, and their Elo ratings."""

    def __init__(
        self, policy: Policy, spec: Spec, settings: SelfPlaySettings, seed: list[int]
    ) -> None:
        self.settings = settings
        self.elo = settings.initial_elo
        self.snapshots = deque([Snapshot(policy.flat_weights(), self.elo)], maxlen=settings.window)
        self.turn: dict[str, int] = {}  # that of SelfPlay, which is saved with every behaviour
        self.steps_in_turn = 0
        # Games change the ratings even of a behaviour that takes no steps of its own.
        self.has_unsaved_games = False
        self._policy = policy
        self._opponent = policy.replica().requires_grad_(False)
        self._playing: Snapshot | None = None  # or it is the latest weights
        self._random = np.random.default_rng(seed)
        self._steps_since_snapshot = self._steps_since_swap = 0
        paths = settings.fixed_opponents
        self.fixed = [Snapshot(Tensor(), self.elo) for _ in paths]
        self._mixed = MixedOpponent(self._opponent, paths, spec, seed[0]) if paths else None

    def controller(self) -> Controller:
        """For the agents of every team but the one that learns."""
        return Controller(self._mixed or self._opponent, self._opponent.form != "deterministic")

    @property
    def plays_latest(self) -> bool:
        return self._playing is None

    @property
    def opponent_elo(self) -> float:
        return self._playing.elo if self._playing else self.elo

    def change_opponent_elo(self, change: float) -> None:
        if self._playing:
            self._playing.elo += change
        else:
            self.elo += change

    def count_own_steps(self, steps: int) -> None:
        self.steps_in_turn += steps
        self._steps_since_snapshot += steps
        if self._steps_since_snapshot >= self.settings.save_steps:
            self._steps_since_snapshot %= self.settings.save_steps
            self.snapshots.append(Snapshot(self._policy.flat_weights(), self.elo))

    def count_opponent_steps(self, steps: int) -> None:
        self._steps_since_swap += steps
        if self._steps_since_swap >= self.settings.swap_steps:
            self.swap()

    def swap(self) -> None:
        self._steps_since_swap, self._playing = 0, None
        if self._mixed:
            self._mixed.choice = -1
            if self._random.random() < self.settings.fixed_opponent_ratio:
                self._mixed.choice = int(self._random.integers(len(self.fixed)))
                self._playing = self.fixed[self._mixed.choice]
                return
        if self._random.random() >= self.settings.play_against_latest_model_ratio:
            self._playing = self.snapshots[self._random.integers(len(self.snapshots))]
        weights = self._playing.weights if self._playing else self._policy.flat_weights()
        self._opponent.load_flat_weights(weights)

    def state_dict(self) -> dict[str, Any]:
        return {
            "elo": self.elo,
            "snapshots": [{"weights": each.weights, "elo": each.elo} for each in self.snapshots],
            "turn": self.turn,
            "steps_in_turn": self.steps_in_turn,
            "steps_since_snapshot": self._steps_since_snapshot,
        } | (
            {"fixed": {name: each.elo for name, each in self._named_fixed()}} if self.fixed else {}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.elo = state["elo"]
        self.turn, self.steps_in_turn = state["turn"], state["steps_in_turn"]
        self._steps_since_snapshot = state["steps_since_snapshot"]
        self.snapshots.clear()
        self.snapshots.extend(Snapshot(**each) for each in state["snapshots"])
        for name, each in self._named_fixed():
            each.elo = state.get("fixed", {}).get(name, self.elo)
        self.swap()

    def _named_fixed(self) -> Iterable[tuple[str, Snapshot]]:
        """Not by whole paths, which are private. The models of two runs have the same name."""
        counts: Counter[str] = Counter()
        for path, snapshot in zip(self.settings.fixed_opponents, self.fixed, strict=True):
            counts[name := PureWindowsPath(path).name] += 1
            yield name if counts[name] == 1 else f"{name} ({counts[name]})", snapshot


def elo_change(rating: float, opponent: float, final_reward: float) -> float:
    """The result less its expectation, so K is 1. The reward's sign tells a win, draw or loss."""
    expected = 1 / (1 + 10 ** min((opponent - rating) / 400, 100))
    return float(np.sign(final_reward) + 1) / 2 - expected


class Participant(Protocol):
    """What self-play needs to know of a behaviour's trainer."""

    opponents: OpponentPool | None

    @property
    def finished(self) -> bool: ...


@dataclass
class SelfPlay:
    """Rates the games, and decides which team learns."""

    splitter: TeamSplitter
    workers: Workers
    trainers: Mapping[str, Participant]
    noise_free_worker: int | None = None  # whose games are not rated

    def __post_init__(self) -> None:
        self._turns = 0
        self._has_postponed = False
        self._exchange = self._turn_began = 0.0
        self._next_warning: float = EXCHANGES_TO_FIND_TEAMS
        self._last_heard: dict[int, float] = defaultdict(float)  # by team
        self._longest_silence: dict[int, float] = defaultdict(float)
        self._games: Counter[str] = Counter()  # that each behaviour has finished in this turn
        self._agents: dict[str, int] = {}

    def load(self, states: Iterable[dict[str, Any]]) -> None:
        """Behaviours save at different times, so the latest turn is taken."""
        turns = filter(None, (state.get("turn") for state in states))
        if turn := max(turns, key=lambda each: each["number"], default=None):
            self._turns, self.splitter.chosen_team = turn["number"], turn["team"]

    def record_games(
        self, collected: Mapping[str, Experience], exchange: float
    ) -> dict[str, Experience]:
        """Returns what is to be learned from, which is nothing of the opponents."""
        pools, self._exchange = self._opponent_pools(), exchange
        self._warn_while_alone()
        for side, experience in collected.items():
            name = behavior_of(side)
            if name in pools:
                self._note_teams(name, are_opponents=side != name)
            if side != name:
                pools[name].count_opponent_steps(experience.steps)
            elif name in pools and not self.trainers[name].finished:
                self._rate(pools[name], experience.episodes)
                pools[name].count_own_steps(experience.steps)
                self._games[name] += len(experience.scored)
                self._agents[name] = experience.open_episodes
        return {name: each for name, each in collected.items() if name == behavior_of(name)}

    def change_team_if_due(self) -> bool:
        """If it returns true, the players must be reset: no episode may span two turns."""
        pools, splitter = self._opponent_pools(), self.splitter
        current = splitter.learning_team or 0
        unfinished = [name for name in pools if not self.trainers[name].finished]
        learning = {name: pools[name] for name in unfinished if not splitter.is_opponent_only(name)}
        if self._has_left(current):
            learning = {}
        is_due = (each.steps_in_turn >= each.settings.steps_per_turn for each in learning.values())
        if learning and not any(is_due):
            return False
        teams = {team for name in unfinished for team in splitter.teams_of(name)} - {current}
        waiting = [team for team in teams if not self._has_left(team)]
        if not waiting or self._would_cut_every_game(learning):
            return False
        team = splitter.chosen_team = min(waiting, key=lambda team: (team < current, team))
        self._games.clear()
        self._turn_began = self._exchange
        self._turns += 1
        for pool in pools.values():
            pool.turn, pool.steps_in_turn = {"number": self._turns, "team": team}, 0
            pool.swap()
        logger.info("Self-play: team %d learns now.", team)
        return True

    def unmet(self) -> list[str]:
        """For a run that has ended, a sentence if there never was an opponent."""
        has_had_time = any(self._games.values()) or self._exchange >= EXCHANGES_TO_FIND_TEAMS
        return [self._describe_one_team()] if has_had_time and len(self.splitter.teams) == 1 else []

    def _note_teams(self, name: str, are_opponents: bool) -> None:
        for team in self.splitter.teams_of(name):
            if are_opponents == (team != self.splitter.learning_team):
                silence = self._exchange - self._last_heard[team]
                self._longest_silence[team] = max(self._longest_silence[team], silence)
                self._last_heard[team] = self._exchange

    def _has_left(self, team: int) -> bool:
        """Such a team gets no turn, and gives up the one that it has."""
        patience = max(EXCHANGES_TO_FIND_TEAMS, 4 * self._longest_silence[team])
        return self._exchange - self._last_heard[team] > patience

    def _warn_while_alone(self) -> None:
        if self._exchange >= self._next_warning and len(self.splitter.teams) == 1:
            self._next_warning = 10 * self._exchange
            logger.warning("%s", self._describe_one_team())

    def _opponent_pools(self) -> dict[str, OpponentPool]:
        return {name: each.opponents for name, each in self.trainers.items() if each.opponents}

    def _would_cut_every_game(self, learning: Iterable[str]) -> bool:
        """A change resets the players, so each agent first gets to see one game through."""
        if self._exchange - self._turn_began > LONGEST_GAME:
            return False
        if all(self._games[name] >= self._agents.get(name, 0) for name in learning):
            return False
        if not self._has_postponed:
            self._has_postponed = True
            logger.info(
                "Self-play: self_play.team_change has passed, and the first games are not over. "
                "Each team learns until its agents have finished a game."
            )
        return True

    def _rate(self, learning: OpponentPool, episodes: list[Episode]) -> None:
        games = [each for each in episodes if not (each.truncated or each.left_early)]
        games = [each for each in games if each.worker != self.noise_free_worker]
        if not games:
            return
        own_team, teams_of = {self.splitter.learning_team}, self.splitter.teams_of
        opposing = {
            name: each for name, each in self._opponent_pools().items() if teams_of(name) - own_team
        }
        # A win over its own present weights is a loss for them too, so it rates nothing.
        opponents = [
            each
            for name, each in opposing.items()
            if self.splitter.is_opponent_only(name) or not each.plays_latest
        ]
        for each in opposing.values():
            each.has_unsaved_games = True
        for game in games if opponents else ():
            theirs = statistics.fmean(each.opponent_elo for each in opposing.values())
            change = elo_change(learning.elo, theirs, game.final_reward)
            learning.elo += change
            for opponent in opponents:
                opponent.change_opponent_elo(-change / len(opponents))

    def _describe_one_team(self) -> str:
        found = ", ".join(
            f"'{name}' on team {' and '.join(map(str, sorted(self.splitter.teams_of(name))))}"
            for name in self.workers.specs
        )
        return (
            f"self_play has met only team {self.splitter.teams[0]}, which learns without playing "
            f"its earlier policies, so its Elo does not move. The scene has {found}. Give the "
            "opponents another Team Id in their Behavior Parameters, and self_play if they are "
            "another behaviour; or remove self_play."
        )

"""Scores with their errors, the scene's statistics, and a behaviour's recent returns."""

import bisect
import math
import random
import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from unity_rl.rollout.transitions import Episode, group_returns, mean_without_outlier
from unity_rl.types import Statistic

if TYPE_CHECKING:
    from unity_rl.storage.checkpoints import Checkpoint

RECENT_EPISODES = 100  # at most
IN_TRAINING = "its last training episodes"  # as the source of a score
# A short run's last 100 episodes reach back to its first. These say what counts as recent.
_RECENT_SHARE = 0.1  # of its steps
_LEAST_RECENT_EPISODES = 10
# A difference is clear at this many standard errors, and this share of the score.
_CLEAR_ERRORS = 2.0
_CLEAR_SHARE = 0.01

T = TypeVar("T")


class Score(NamedTuple):
    mean: float
    error: float = 0.0  # the standard error of that mean

    @classmethod
    def of(cls, returns: Sequence[float], games: Iterable[Hashable] = ()) -> "Score":
        """Only games are independent, and by default each return is of its own. For n returns of
        G games, error² = G / (G − 1) · Σ_games (Σ (return − mean) / n)²."""
        mean = statistics.fmean(returns)
        parts: dict[Hashable, float] = defaultdict(float)
        for game, each in zip(games or range(len(returns)), returns, strict=True):
            parts[game] += (each - mean) / len(returns)
        if (count := len(parts)) == 1:
            return cls(mean, abs(mean))
        return cls(mean, math.hypot(*parts.values()) * math.sqrt(count / (count - 1)))

    def is_clearly_above(self, other: "Score") -> bool:
        noise = _CLEAR_ERRORS * math.hypot(self.error, other.error)
        return self.mean - other.mean > max(noise, _CLEAR_SHARE * abs(other.mean))


def confidence_interval(score: Score, games: int) -> list[float] | None:
    """That holds the true mean in 95% of evaluations, by Student's t. Equal results give none.

    With n degrees of freedom and t = √n · tan θ, the density of θ goes as cos^(n − 1) θ.
    """
    if (freedom := games - 1) < 1 or not score.error:
        return None
    edges = np.linspace(0, min(np.pi / 2, 10 / freedom**0.5), 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    margin = score.error * freedom**0.5 * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
    return [score.mean - margin, score.mean + margin]


def aggregate(aggregation: str, total: float, count: float, latest: float) -> float:
    """What a scene's statistic comes to, from the sum, the count and the last of its values."""
    return {"latest": latest, "sum": total}.get(aggregation, total / count)


class SceneStatistics:
    """One value for each name that a scene gives to StatsRecorder, in the way that it asks for."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[float, int, Statistic]] = {}  # sum, count and the latest

    def add(self, reported: Iterable[Statistic]) -> None:
        for each in (each for each in reported if math.isfinite(each.value)):
            total, count, _ = self._totals.get(each.name, (0.0, 0, each))
            self._totals[each.name] = total + each.value, count + 1, each

    def merge(self, later: "SceneStatistics") -> None:
        for name, (total, count, last) in later._totals.items():
            before = self._totals.get(name, (0.0, 0))
            self._totals[name] = before[0] + total, before[1] + count, last

    def values(self) -> dict[str, float]:
        return {
            name: aggregate(last.aggregation, total, count, last.value)
            for name, (total, count, last) in self._totals.items()
        }


def sample_of(returns: list[T], most: int) -> list[T]:
    """When more are scored at once than a mean takes. The last of them would be those of the
    agents whose episodes are shortest."""
    return random.Random(0).sample(returns, most) if len(returns) > most else returns


class Returns:
    """The last 100, or a longer target's window, each with its game and the step that scored it."""

    def __init__(self, window: int = RECENT_EPISODES) -> None:
        self._size = max(window, RECENT_EPISODES)
        self.values = deque[float](maxlen=self._size)
        self.steps = deque[int](maxlen=self._size)
        self.games = deque[Hashable](maxlen=self._size)

    def __len__(self) -> int:
        return len(self.values)

    def add(self, episodes: list[Episode], step: int, of_groups: bool = False) -> None:
        for each in sample_of(episodes, self._size):
            self.values.append(each.total_group_reward if of_groups else each.total_reward)
            self.steps.append(step)
            self.games.append(each.game)

    @property
    def recent(self) -> Score | None:
        if not self.values:
            return None
        enough = self.steps[-min(_LEAST_RECENT_EPISODES, len(self))]
        first = bisect.bisect_left(self.steps, min((1 - _RECENT_SHARE) * self.steps[-1], enough))
        return self._score_from(first)

    def after(self, step: int) -> Score | None:
        first = bisect.bisect_right(self.steps, step)
        return self._score_from(first) if len(self) - first >= _LEAST_RECENT_EPISODES else None

    def _score_from(self, first: int) -> Score:
        first = max(first, len(self) - RECENT_EPISODES)
        return Score.of(list(self.values)[first:], list(self.games)[first:])


class Scores:
    """One behaviour's recent returns and evaluations, in the present game and lesson."""

    def __init__(self, window: int = RECENT_EPISODES) -> None:
        self.window = window  # of the target, in episodes
        self.ends_episodes = False  # whether the game has been seen to end one by itself
        self.longest_episode = 0  # in decisions
        self._all_evaluations: list[float] = []
        self.restart(0)

    def restart(self, step: int) -> None:
        """From this step on, the game or the lesson is another, so earlier scores say nothing."""
        self.rank_from(step)
        self.own, self.groups, self.noise_free = (Returns(self.window) for _ in range(3))
        self._is_warmup = False
        self._reached: float | None = None  # the highest target that is met, as a cache

    def rank_from(self, step: int) -> None:
        """Earlier checkpoints and evaluations cannot be compared with those from this step on."""
        self.since = step
        self._earlier_evaluations = len(self._all_evaluations)
        self.evaluation_error = 0.0  # of the latest

    def add(self, episodes: list[Episode], noise_free: list[Episode], step: int) -> None:
        """Those of warm-up serve only until the policy has played one of its own."""
        self.ends_episodes = self.ends_episodes or any(not each.was_cut for each in episodes)
        self.longest_episode = max([self.longest_episode, *(each.length for each in episodes)])
        self.noise_free.add([each for each in noise_free if not each.is_of_earlier_lesson], step)
        episodes = [each for each in episodes if not each.is_of_earlier_lesson]
        trained = [each for each in episodes if not each.in_warmup]
        if trained and self._is_warmup:
            self.own, self.groups = Returns(self.window), Returns(self.window)
        if trained or (self.own and not self._is_warmup):
            episodes = trained
        if episodes:
            self._reached = None
            self._is_warmup = not trained
            self.own.add(episodes, step)
            self.groups.add([e for e in episodes if group_returns([e])], step, of_groups=True)

    def add_evaluation(self, score: Score) -> None:
        self._all_evaluations.append(score.mean)
        self.evaluation_error = score.error

    @property
    def evaluations(self) -> list[float]:
        return self._all_evaluations[self._earlier_evaluations :]

    @property
    def evaluation(self) -> Score | None:
        """The latest."""
        return Score(self.evaluations[-1], self.evaluation_error) if self.evaluations else None

    @property
    def training(self) -> Score | None:
        """The recent return, with that of the agents' groups."""
        return _together(self.own.recent, self.groups.recent)

    def training_after(self, step: int) -> Score | None:
        return _together(self.own.after(step), self.groups.after(step))

    @property
    def mean_of_all(self) -> float | None:
        """Over the target's window, with their groups' returns."""
        if not self.own:
            return None
        of_groups = mean_without_outlier(list(self.groups.values)[-self.window :] or [0])
        return mean_without_outlier(list(self.own.values)[-self.window :]) + of_groups

    def has_reached(self, target: float) -> bool:
        """Over the window, and over the recent ones too, in case it has just got worse."""
        if len(self.own) < self.window or self._is_warmup:
            return False
        if self._reached is None:
            mean, recent = self.mean_of_all, self.training
            assert mean is not None
            assert recent is not None
            self._reached = min(mean, recent.mean)
        return self._reached >= target

    def summary(self) -> dict[str, Any]:
        own = self.own.recent
        summary = {"mean_return": own.mean if own else None}
        others = {"mean_group_return": self.groups, "noise_free_return": self.noise_free}
        summary |= {key: each.recent.mean for key, each in others.items() if each.recent}
        if evaluations := self.evaluations:
            summary["evaluation_return"] = evaluations[-1]
            summary["best_evaluation_return"] = max(evaluations)
        return summary

    def checkpoint_fields(self) -> dict[str, Any]:
        returns = self._returns()
        return {name: list(each.values) for name, each in returns.items()} | {
            "evaluations": list(self._all_evaluations),
            "scoring": {
                "since": self.since,
                "steps": {name: list(each.steps) for name, each in returns.items()},
                "games": {name: list(each.games) for name, each in returns.items()},
                "earlier_evaluations": self._earlier_evaluations,
                "evaluation_error": self.evaluation_error,
                "is_warmup": self._is_warmup,
                "ends_episodes": self.ends_episodes,
                "longest_episode": self.longest_episode,
            },
        }

    @classmethod
    def of(cls, checkpoint: "Checkpoint", window: int = RECENT_EPISODES) -> "Scores":
        """The defaults are for format 4, which kept only the values."""
        scores, stored = cls(window), checkpoint.scoring
        for name, returns in scores._returns().items():
            values = getattr(checkpoint, name)
            returns.values += values
            returns.steps += stored.get("steps", {}).get(name, [checkpoint.steps] * len(values))
            returns.games += stored.get("games", {}).get(name, range(len(values)))
        scores._all_evaluations += checkpoint.evaluations
        scores.since = stored.get("since", 0)
        scores._earlier_evaluations = stored.get("earlier_evaluations", 0)
        scores.evaluation_error = stored.get("evaluation_error", 0.0)
        scores._is_warmup = stored.get("is_warmup", False)
        scores.ends_episodes = stored.get("ends_episodes", False)
        scores.longest_episode = stored.get("longest_episode", 0)
        return scores

    def _returns(self) -> dict[str, Returns]:
        return {
            "recent_returns": self.own,
            "group_returns": self.groups,
            "noise_free_returns": self.noise_free,
        }


def _together(own: Score | None, of_groups: Score | None) -> Score | None:
    if not (own and of_groups):
        return own
    return Score(own.mean + of_groups.mean, math.hypot(own.error, of_groups.error))

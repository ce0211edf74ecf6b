"""Telling that learning goes wrong, by comparing the latest play with the start of the run."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unity_rl.rollout.transitions import Episode, Transitions
from unity_rl.runner.scores import Score
from unity_rl.settings.algorithms import LearningSettings, OnPolicySettings
from unity_rl.types import Spec

CHUNK_STEPS = 2048  # the checks run once for so many
TREND_KINDS = ("ends_early", "does_nothing", "stuck_action", "entropy_collapse")
_FIRST_DECISIONS = 64  # of each agent
_PERIOD_STEPS, _PERIOD_EPISODES, _PERIODS = 4000, 10, 4
_DWARFS = 10  # times
_NEARLY_ALWAYS = 0.95
_AT_LIMIT = 0.8  # on average, since exploration pulls an action back from ±1
_COLLAPSED_ENTROPY = 0.05  # of the largest
_COLLAPSED_DEVIATION = 0.05

# What makes an algorithm explore more, by a setting that only such algorithms have.
_EXPLORATION = {
    "entropy_weight": "entropy_weight",
    "temperature": "target_entropy_per_action or target_entropy_fraction",
    "advantage_weight": "target_entropy_fraction",
    "noise": "noise.sigma",
    "exploration": "exploration.end",
}

Key = tuple[str, str]  # a finding's kind, and its sensor or action


class Rows(NamedTuple):
    """The small arrays of some transitions."""

    rewards: np.ndarray
    continuous: np.ndarray
    discrete: np.ndarray
    log_probabilities: np.ndarray
    forbidden: np.ndarray


class Period:
    """Sums over some steps, and the episodes that ended in them."""

    def __init__(self, spec: Spec) -> None:
        self.steps = 0
        self.episodes: list[Episode] = []
        self.gains = self.penalties = self._squares = 0.0
        self.entropy = self.largest_entropy = 0.0  # −Σ log π(a|s), and that of an even choice
        self._spec = spec
        self._moments = np.zeros((2, spec.continuous_actions))
        self._choices = np.zeros(sum(spec.discrete_branches))
        # Over a sample of steps, for each input: how far it moved, how often, and the count.
        self._motion = np.zeros((3, 1))

    def add(self, rows: Rows, episodes: list[Episode], moves: np.ndarray) -> None:
        if moves.size:
            self._motion = self._motion + [f.sum(axis=0) for f in (moves, moves > 0, moves >= 0)]
        rewards, actions = rows.rewards.astype(np.float64), rows.continuous.clip(-1, 1)
        self.steps += len(rewards)
        self.episodes += episodes
        self.gains += rewards.clip(min=0).sum()
        self.penalties -= rewards.clip(max=0).sum()
        self._squares += float(rewards @ rewards)
        self.entropy -= float(rows.log_probabilities.sum())
        self._moments += [actions.sum(axis=0), np.square(actions).sum(axis=0)]
        if starts := self._spec.branch_starts:
            chosen = (rows.discrete + starts).ravel()
            self._choices += np.bincount(chosen, minlength=len(self._choices))
            allowed = np.add.reduceat(~rows.forbidden, starts, axis=1, dtype=np.int32)
            self.largest_entropy += np.log(allowed.clip(min=1)).sum()

    @property
    def reward(self) -> Score:
        """Of one step."""
        mean = (self.gains - self.penalties) / self.steps
        return Score(mean, math.sqrt(max(self._squares / self.steps - mean**2, 0) / self.steps))

    def is_stiller_than(self, other: "Period") -> bool:
        """Whether an input that moved in most steps then, such as a speed, moves much less."""
        if not (self._motion[2].all() and other._motion[2].all()):
            return False
        (far, often), now = other._motion[:2] / other._motion[2], self._motion[0] / self._motion[2]
        return bool(((often > 0.5) & (now < far / 2)).any())

    @property
    def endings(self) -> float:
        """The share of episodes that the game ended, without a reward for it."""
        return statistics.fmean(not e.truncated and e.final_reward <= 0 for e in self.episodes)

    @property
    def length(self) -> float:
        return statistics.fmean(each.length for each in self.episodes)

    @property
    def failures(self) -> float:
        """The share of episodes that the game ended with a penalty beyond those of any step."""
        usual = self.penalties / self.steps
        return statistics.fmean(
            not each.truncated and each.final_reward < -1.01 * usual for each in self.episodes
        )

    @property
    def limits(self) -> np.ndarray:
        """For each continuous action, the limit at which it nearly always was, or else 0."""
        means = self._moments[0] / self.steps
        return np.sign(means).astype(int) * (abs(means) >= _AT_LIMIT)

    @property
    def is_uniform(self) -> bool:
        """Whether the agents did nearly the same, whatever they saw."""
        mean, square = self._moments / self.steps
        is_still = (square - mean**2 < _COLLAPSED_DEVIATION**2) | (abs(mean) >= _NEARLY_ALWAYS)
        usual = np.count_nonzero(self._choices >= _NEARLY_ALWAYS * self.steps)
        return bool(is_still.all() and usual == len(self._spec.discrete_branches))


def _score(periods: Sequence[Period]) -> Score:
    episodes = [each for period in periods for each in period.episodes]
    return Score.of([each.score for each in episodes])


class Trends:
    """Compares the latest play with that of the untrained policy, so it needs a fresh start."""

    def __init__(self, spec: Spec, algorithm: LearningSettings) -> None:
        self.findings: dict[Key, str] = {}
        self._spec = spec
        self._knows_probabilities = isinstance(algorithm, OnPolicySettings)
        key = next((each for each in _EXPLORATION if hasattr(algorithm, each)), None)
        self._remedy = f"raise algorithm.{_EXPLORATION[key]}" if key else "explore more"
        self._vectors = [index for index, each in enumerate(spec.sensors) if len(each.shape) == 1]
        self._start, self._open = Period(spec), Period(spec)
        self._first: Period | None = None
        self._latest = deque[Period](maxlen=_PERIODS)
        self._scores: list[Score] = []  # of the latest periods, as each one ended
        self._longest = 0.0  # of any period's mean lengths
        self._score_when_found = Score(math.inf)

    def vectors_of(self, batch: Transitions) -> tuple[tuple[np.ndarray, ...], ...]:
        """Before and after each step."""
        pair = batch.observations, batch.next_observations
        return tuple(tuple(each[index] for index in self._vectors) for each in pair)

    def add(self, rows: Rows, episodes: list[Episode], sample: list[Any], agents: int) -> None:
        """``sample`` is of ``vectors_of``."""
        moves = np.zeros(0)
        if sample and self._vectors:
            before, after = (
                np.hstack([np.concatenate(each) for each in zip(*side, strict=True)])
                for side in zip(*sample, strict=True)
            )
            moves = abs(after - before)
        if self._start.steps < _FIRST_DECISIONS * agents:
            self._start.add(rows, episodes, moves)
        period = self._open
        period.add(rows, episodes, moves)
        # The first episodes to end are the shortest, so each agent should have had one.
        has_enough = len(period.episodes) >= max(_PERIOD_EPISODES, agents)
        if not has_enough or period.steps < (_PERIOD_STEPS if self._first else CHUNK_STEPS):
            return
        self._open, self._longest = Period(self._spec), max(self._longest, period.length)
        if not self._first:
            self._first = period
            return
        self._latest.append(period)
        if len(self._latest) < _PERIODS:
            return
        self._scores.append(score := _score(self._latest))
        earns_more = period.gains / period.steps > 2 * self._start.gains / self._start.steps
        if found := dict(self._find(self._first)):
            self.findings, self._score_when_found = found, score
        elif earns_more and score.is_clearly_above(self._score_when_found):
            self.findings = {}

    def _find(self, first: Period) -> Iterator[tuple[Key, str]]:
        start, latest, last = self._start, list(self._latest), self._latest[-1]
        span = f"{sum(each.steps for each in latest):,} steps"
        score = self._scores[-1]
        gain, penalty = start.gains / start.steps, start.penalties / start.steps
        gain_now = statistics.fmean(each.gains / each.steps for each in latest)
        is_dwarfed = penalty >= _DWARFS * gain
        has_gained = score.is_clearly_above(_score([first]))

        always_fails = all(each.failures >= _NEARLY_ALWAYS for each in latest)
        # Without a penalty at the end, a crash looks like reaching a goal. But random play seldom
        # reaches goals, and where that is all that counts, no small reward lies under the penalty.
        hides_reward = (
            gain > 0 or 0.001 < start.reward.error * start.steps**0.5 / (penalty or 1) < 0.2
        )
        is_easy_to_end = hides_reward and all(e.endings >= 0.9 for e in (first, *latest))
        is_shorter = all(2 * each.length <= self._longest for each in latest)
        ends_early = is_shorter and (always_fails or is_easy_to_end)
        if is_dwarfed and has_gained and ends_early and gain_now <= 2 * gain:
            beside = f"beside rewards of {gain:.3g}" if gain else "and hid any reward"
            yield (
                ("ends_early", ""),
                "has learned to end its episodes as soon as it can. They have shrunk from "
                f"{self._longest:,.0f} to {last.length:,.0f} decisions, and its return rose to "
                f"{score.mean:.3g} because that cuts its penalties short: they were {penalty:.3g} "
                f"a step, {beside}. If ending is failing, lower the penalty for each step, or make "
                "failing cost more than a whole episode of it.",
            )
            return
        avoids_penalties = all(each.penalties / each.steps <= penalty / 3 for each in latest)
        is_idle = last.is_uniform or last.is_stiller_than(start)
        if is_dwarfed and avoids_penalties and is_idle and gain_now < gain:
            yield (
                ("does_nothing", ""),
                "has learned to do nothing. At first its penalties were "
                f"{penalty / gain:,.0f} times its rewards. It now avoids most of them, and earns "
                f"{gain_now / gain:.0%} of the rewards that random play did. Make "
                "the penalty smaller than the reward for a good try, or add it in a later lesson.",
            )
            return

        # A policy that has mastered its game is level too, and may hold an action at its limit.
        halfway = self._scores[max(len(self._scores) // 2 - _PERIODS // 2, 0)]
        is_level = len(self._scores) > _PERIODS and not score.is_clearly_above(halfway)
        has_gained |= last.reward.is_clearly_above(start.reward)
        is_failing = always_fails and last.length <= 2 * first.length
        is_uniform = all(each.is_uniform for each in latest)
        if not is_level or (has_gained and not is_failing):
            return
        level = f"for {span}, and its return has stayed near {score.mean:.3g}"
        limits = np.array([each.limits for each in latest])
        for number in np.flatnonzero(abs(limits.sum(axis=0)) == _PERIODS):
            yield (
                ("stuck_action", str(number)),
                f"has held continuous action {number} near its limit of {limits[0, number]} "
                f"{level}. If the agent needs more than that, multiply the action by a larger "
                "number in OnActionReceived, where it runs from -1 to 1. Otherwise see that no "
                "reward pays for the action itself, and lower algorithm.learning_rate.",
            )
        if not limits.any() and (is_uniform or all(map(self._is_certain, latest))):
            yield (
                ("entropy_collapse", ""),
                "has stopped exploring. Its entropy, which is how much its actions vary, has been "
                f"nearly 0 {level}. See that the actions can do what the task needs. Then "
                f"{self._remedy}, or lower algorithm.learning_rate.",
            )

    def _is_certain(self, period: Period) -> bool:
        """A Gaussian's entropy is ln σ + ½ ln 2πe."""
        of_each = math.log(_COLLAPSED_DEVIATION) + 0.5 * math.log(2 * math.pi * math.e)
        least = _COLLAPSED_ENTROPY * period.largest_entropy
        least += of_each * self._spec.continuous_actions * period.steps
        return self._knows_probabilities and period.entropy < least

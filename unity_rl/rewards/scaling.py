"""From the scene's rewards to those that are learned from.

Replay, rollouts and statistics hold the scene's own numbers. The limit and the factors apply only
as rewards are read, so a change of any of them applies to everything that is stored.
"""

import dataclasses
import math
from collections import deque
from typing import Any

import numpy as np

from unity_rl.models.normalizers import FIRST_BATCHES, Outlier, RecurringRange
from unity_rl.rollout.transitions import LARGEST_GOAL, Membership, Transitions
from unity_rl.settings.algorithms import LearningSettings

_LIMIT_OVER_RECURRING = 10.0
# A reward that a designer might give for a goal counts in full from the first time, since the agent
# may not find it again otherwise. If it does not recur within so many steps, it is limited too.
_TRIAL_STEPS = 10_000
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_SMALLEST_SIZE = 1e-30
_PERIODS = 8
_LEAST_ROUNDS, _MOST_ROUNDS = 64, 5000
_LEAST_STEPS, _LEAST_REWARDS = 1000, 10


class RewardScaler:
    """A critic learns from (clip(r, ±``limit``) · ``factor`` + reward signals) · ``scale``.

    ``scale`` divides by the size of rewards so far, so that one set of settings suits any scene.
    They are never shifted: a shift would change whether ending early is worth it.
    """

    def __init__(self, settings: LearningSettings) -> None:
        self.factor = settings.reward_scale
        self._enabled = settings.normalize_rewards
        self._clip = settings.reward_clip
        self._signal_size = math.hypot(*(each.strength for each in settings.signals.values()))
        # Unit rewards of random sign sum to a return of this size.
        self._horizon = 1 / math.sqrt(1 - min(settings.gamma, 0.999) ** 2)
        self._range = RecurringRange(1)
        self.count = 0
        self._sum_of_squares = 0.0
        self._goal, self._goal_seen_at = 0.0, 0  # the size of one that has yet to recur

    @property
    def limit(self) -> float:
        """A reward far beyond any that recurs is clipped, until it has recurred itself."""
        limit = max(_LIMIT_OVER_RECURRING * (self._recurring or 1), self._goal)
        return min(limit, self._clip or math.inf, _LARGEST_FLOAT)

    @property
    def scale(self) -> float:
        goal = min(self._goal, self.limit) if self._recurring else 0  # or it has been counted
        own_size = math.sqrt((self._sum_of_squares + goal**2) / max(self.count, 1))
        size = math.hypot(self.factor * own_size, self._signal_size)
        return 1 / max(self._horizon * size, _SMALLEST_SIZE) if self._enabled and size else 1.0

    def shape(self, transitions: Transitions) -> Transitions:
        """With the limit and the factor applied."""

        def shaped(rewards: np.ndarray) -> np.ndarray:
            return rewards.clip(-self.limit, self.limit) * self.factor

        if membership := transitions.membership:
            given = Membership(*membership)
            membership = given._replace(own_rewards=shaped(given.own_rewards))
        return dataclasses.replace(
            transitions,
            rewards=shaped(transitions.rewards),
            branch_rewards=shaped(transitions.branch_rewards),
            membership=membership,
        )

    def update_limit(self, rewards: np.ndarray) -> Outlier | None:
        """With the rewards of one round of decisions."""
        had_none = not self._recurring
        outlier = self._range.update(rewards.reshape(-1, 1))
        recurring, largest = self._recurring, float(np.abs(rewards).max())
        if had_none and recurring:  # the few that were counted had nothing to be judged by
            most = FIRST_BATCHES * rewards.size * recurring**2
            self._sum_of_squares = min(self._sum_of_squares, most)
        usual = _LIMIT_OVER_RECURRING * recurring
        if usual < largest <= LARGEST_GOAL:
            self._goal, self._goal_seen_at = max(self._goal, largest), self.count
        elif self._goal <= usual or (recurring and self.count > self._goal_seen_at + _TRIAL_STEPS):
            self._goal = 0.0
        return outlier

    def update(self, rewards: np.ndarray, agents: int = 1) -> None:
        """Count rewards toward ``scale``. Each may be the sum of so many agents'."""
        largest = agents * min(self._recurring or math.inf, self.limit)
        sizes = np.minimum(np.abs(rewards).ravel(), largest, dtype=np.float64)
        self.count += len(sizes)
        self._sum_of_squares += float(sizes @ sizes)

    def change_units(self, earlier: dict[str, Any], ratio: float) -> None:
        """Take an earlier state's statistics, as if its rewards had been ``ratio`` times larger."""
        self.count, self._sum_of_squares = earlier["count"], earlier["sum_of_squares"] * ratio**2
        self._range.multiply(min(ratio, 1))  # it grows by itself
        self._goal = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "sum_of_squares": self._sum_of_squares,
            "range": self._range.state_dict(),
            "goal": [self._goal, self._goal_seen_at],
            "enabled": self._enabled,
            "factor": self.factor,
            "clip": self._clip,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._range.load_state_dict(state["range"])
        self._goal, self._goal_seen_at = state["goal"]
        if state["clip"] == self._clip:  # or they were of other numbers, and start again
            self.count, self._sum_of_squares = state["count"], state["sum_of_squares"]

    def ratio_to(self, state: dict[str, Any]) -> float:
        """How many times larger a critic's values are with these settings than that state's."""
        own_size = math.sqrt(state["sum_of_squares"] / max(state["count"], 1))
        now, then = (
            1 / self._horizon if enabled else math.hypot(factor * own_size, self._signal_size)
            for enabled, factor in (
                (self._enabled, self.factor),
                (state["enabled"], state["factor"]),
            )
        )
        return now / then if now and then else 1.0

    @property
    def _recurring(self) -> float:
        return float(self._range.largest[0]) if self._range.is_known else 0.0


class RewardHistory:
    """Notices that a scene's rewards have changed their units since a checkpoint was saved.

    A loaded policy plays as it did, so its rewards should be about as large as they were. Only
    those that are not 0 are compared, so it does not matter how often the agents succeed.
    """

    def __init__(self) -> None:
        self._periods: deque[list[float]] = deque(maxlen=_PERIODS)
        self._period = _Period()
        self._loaded: list[list[float]] = []  # the periods that have yet to be compared with
        self._since_loading = _Period()

    def add(self, sizes: np.ndarray, endings: int) -> float | None:
        """Returns the ratio, once, if rewards have grown or shrunk since ``load_state_dict``."""
        if measures := self._period.add(sizes, endings):
            self._periods.append(measures)
            self._period = _Period()
        if not self._loaded or not (measures := self._since_loading.add(sizes, endings)):
            return None
        changes, self._loaded = np.subtract(measures, self._loaded), []  # [periods, measures]
        # New units move both measures beyond all that came before. A short past proves less.
        margin = math.log(1 + 6 / len(changes))
        if changes.min() < margin and changes.max() > -margin:
            return None
        self._periods.clear()
        self._period = _Period()
        steadier = changes.std(axis=0).argmin()
        return math.exp(changes[-2:, steadier].mean())

    def state_dict(self) -> dict[str, Any]:
        """Until the comparison is made, the past stays as it was loaded, for the next resume."""
        periods = self._loaded or list(self._periods)
        return {"periods": periods, "period": dataclasses.asdict(self._period)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._periods = deque(state["periods"], maxlen=_PERIODS)
        self._period = _Period(**state["period"])
        self._loaded, self._since_loading = list(self._periods), _Period()


@dataclasses.dataclass
class _Period:
    """Long enough for every agent to play an episode, whose start may earn less than its end.

    The names of its fields are keys in checkpoints.
    """

    exchanges: int = 0  # rounds of decisions
    steps: int = 0
    endings: int = 0
    agents: int = 0
    rewards: int = 0
    logs: float = 0.0
    squares: float = 0.0

    def add(self, sizes: np.ndarray, endings: int) -> list[float] | None:
        """Once it is over, the logarithms of the geometric mean and of the root mean square."""
        nonzero = sizes[sizes > 0]
        self.exchanges += 1
        self.steps += len(sizes)
        self.endings += endings
        self.agents = max(self.agents, len(sizes))
        self.rewards += len(nonzero)
        self.logs += float(np.log(nonzero).sum())
        self.squares += float(nonzero @ nonzero)
        is_long = self.exchanges >= _LEAST_ROUNDS and self.steps >= _LEAST_STEPS
        is_whole = self.endings >= self.agents or self.exchanges >= _MOST_ROUNDS
        if not (is_long and is_whole and self.rewards >= _LEAST_REWARDS):
            return None
        return [self.logs / self.rewards, math.log(self.squares / self.rewards) / 2]

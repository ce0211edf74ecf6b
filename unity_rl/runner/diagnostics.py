"""Telling from a behaviour's experience why it does not learn.

A false alarm is worse than none, so each check waits for more evidence than a working game gives.
docs/not-learning.md has the same rules in words, and benchmarks/diagnostics.py tests them.
"""

import logging
import math
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unity_rl.rollout.action_effects import ENOUGH_STEPS, ActionEffects, row_hashes
from unity_rl.rollout.collector import Experience
from unity_rl.rollout.transitions import Episode, Transitions
from unity_rl.runner.scores import Score, Scores
from unity_rl.settings.algorithms import OnPolicySettings
from unity_rl.settings.run import RunSettings
from unity_rl.types import Sensor, Spec

CHUNK_STEPS = 2048  # the checks run once for so many
# Steps, and decisions of each agent, before each warning.
_UNPAID = 50_000, 1000
_UNPAID_WITHOUT_OUTCOMES = 100_000, 2000  # where only time limits end episodes
_UNCHANGED = 5000, 500
_UNCHANGED_IF_SELDOM_USED = 200_000, 5000  # a few flags, or a list, beside sensors that do change
_LONGEST_EPISODE = 5000  # decisions: the largest Max Step of Unity's examples, at a period of 1
_FEW_VALUES = 4
_FEW_STATES, _RARELY = 2000, 0.02  # the latter of the mean number of visits
_DARKEST = 3  # of 255
_EFFECTS_EVERY = 32  # chunks, once that test has had enough steps
_RARE_BONUS = 5  # times the size of all but a hundredth of the rewards
_UNUSED_WITHOUT_OUTCOMES = 100_000
_MOTION_EVERY = 16  # rounds of decisions

# How learning goes is judged by the latest periods, beside the start of the run.
_FIRST_DECISIONS = 64  # of each agent
_PERIOD_STEPS, _PERIOD_EPISODES, _PERIODS = 4000, 10, 4
_DWARFS = 10  # times
_NEARLY_ALWAYS = 0.95
_AT_LIMIT = 0.8  # on average, since exploration pulls an action back from ±1
_COLLAPSED_ENTROPY = 0.05  # of the largest
_COLLAPSED_DEVIATION = 0.05

_OF_LEARNING = ("ends_early", "does_nothing", "stuck_action", "entropy_collapse")
_EXPLORATION = {  # by a setting that only such algorithms have
    "entropy_weight": "entropy_weight",
    "temperature": "target_entropy_per_action or target_entropy_fraction",
    "advantage_weight": "target_entropy_fraction",
    "noise": "noise.sigma",
    "exploration": "exploration.end",
}

logger = logging.getLogger(__name__)


Key = tuple[str, str]  # a finding's kind, and its sensor or action


class Finding(NamedTuple):
    behavior: str
    kind: str
    message: str


class Rows(NamedTuple):
    """The small arrays of some transitions."""

    rewards: np.ndarray
    continuous: np.ndarray
    discrete: np.ndarray
    log_probabilities: np.ndarray
    forbidden: np.ndarray


class Diagnostics:
    """``findings`` are those that stand now. Each is logged once."""

    def __init__(
        self,
        name: str,
        spec: Spec,
        *,
        needs_rewards: bool = True,
        needs_endings: bool = True,
        sees_images: bool = True,
        logs: bool = True,
        trends: "Trends | None" = None,
        earlier: Mapping[Key, str] = {},
        has_improved: Callable[[], bool] = lambda: False,
    ) -> None:
        """``earlier`` stood when the run was resumed, and do until they are disproved."""
        self.steps = 0
        self.trends = trends
        self._name = name
        self._spec = spec
        self._logs = logs
        self._is_unpaid, self._is_endless = needs_rewards, needs_endings
        self._has_outcomes = False  # whether the game has ended an episode before its time
        is_countable = all(len(each.shape) == 1 for each in spec.sensors)
        self._visits = Counter[float]() if needs_rewards and is_countable else None  # by state
        self._agents = 1
        self._agents_by_worker: dict[int, int] = {}  # under Ray, a batch has only some workers
        self._episodes = 0
        # The sensors that have not changed, with their first values.
        self._unchanged: dict[int, np.ndarray | None] = {
            index: None
            for index, sensor in enumerate(spec.sensors)
            if sensor.size and (sees_images or not sensor.is_image)
        }
        self._effects = ActionEffects(spec)
        self._next_check = CHUNK_STEPS
        self._rows: list[tuple[np.ndarray, ...]] = []
        self._batches: list[Transitions] = []
        self._ended: list[Episode] = []
        self._has_rare_bonus = False
        self._rounds = self._chunks = 0
        self._motion: list[tuple[tuple[np.ndarray, ...], ...]] = []
        self._earlier, self._has_improved = dict(earlier), has_improved
        self.standing = dict(earlier)
        self._said = set(earlier)

    @property
    def findings(self) -> list[Finding]:
        return [Finding(self._name, kind, text) for (kind, _), text in self.standing.items()]

    @property
    def doubts(self) -> list[str]:
        """What has looked wrong so far, but not yet for long enough."""
        return [text for key, text in self._open_questions().items() if key not in self.standing]

    def add(self, experience: Experience) -> None:
        """This runs in every round of decisions, so it only keeps what the next check needs."""
        batch = experience.transitions
        if not (count := len(batch.rewards)):
            return
        self.steps += count
        self._agents_by_worker.update(experience.agents)
        self._ended += experience.episodes
        self._rows.append(
            (
                *(batch.rewards, batch.continuous_actions, batch.discrete_actions),
                *(batch.log_probabilities, batch.forbidden),
            )
        )
        if self._seeks_effects or self._visits is not None:
            self._batches.append(batch)
        self._rounds += 1
        if self.trends and not self._rounds % _MOTION_EVERY:
            self._motion.append(self.trends.vectors_of(batch))
        if self._unchanged:
            self._watch_sensors(batch)
        if self.steps >= self._next_check:
            self.check()

    def check(self) -> None:
        if not self._rows:
            return
        rows = Rows(*map(np.concatenate, zip(*self._rows, strict=True)))
        self._agents = max(1, sum(self._agents_by_worker.values()))
        self._is_unpaid &= not rows.rewards.any()
        self._is_endless &= not self._ended
        self._episodes += len(self._ended)
        self._has_outcomes = self._has_outcomes or any(not each.truncated for each in self._ended)
        if self._batches and self.steps >= self._next_check:
            batch = Transitions.concatenate(self._batches)
            self._count_visits(batch)
            if self._seeks_effects:
                self._effects.add(batch)
        if self._effects.is_open:
            usual = np.quantile(abs(rows.rewards), 0.99)
            self._has_rare_bonus |= bool(rows.rewards.max() > _RARE_BONUS * usual)
        if self.trends:
            self.trends.add(rows, self._ended, self._motion, self._agents)
        self._rows, self._batches, self._ended, self._motion = [], [], [], []
        self._chunks += 1
        self._next_check = self.steps + CHUNK_STEPS

        found = dict(self._faults_of_the_game())
        if self.trends and not found:  # a fault of the game would explain the rest
            found = self.trends.findings
        still_open, has_improved = self._open_questions(), self._earlier and self._has_improved()
        self._earlier = {
            key: text
            for key, text in self._earlier.items()
            if key in still_open or (key[0] in _OF_LEARNING and not has_improved)
        }
        found = self._earlier | {key: f"'{self._name}' {text}" for key, text in found.items()}
        before, self.standing = self.standing, found
        for key in before.keys() - found.keys() if self._logs else ():
            logger.info("This earlier warning no longer holds: %s.", before[key].split(". ")[0])
        for key in (key for key in found if key not in self._said and self._logs):
            self._said.add(key)
            logger.warning("%s", self.standing[key])

    @property
    def _seeks_effects(self) -> bool:
        is_due = self._effects.steps < ENOUGH_STEPS or not self._chunks % _EFFECTS_EVERY
        return self._effects.is_open and is_due

    def _open_questions(self) -> dict[Key, str]:
        questions = {
            self._sensor_key(index): f"'{self._spec.sensors[index].name}' changes"
            for index in self._unchanged
        }
        if self._is_unpaid:
            questions["no_reward", ""] = "there is any reward"
        if self._is_endless:
            questions["no_ending", ""] = "episodes end"
        for action in self._effects.unproven:
            questions["no_effect", str(action)] = f"{action} has an effect"
        return questions

    @property
    def _has_seen_every_use(self) -> bool:
        """Beside actions that move the agent, one may serve only rarely, as to grab or to hit."""
        if not self._effects.has_found_any:
            return True
        has_waited = self._has_outcomes or self.steps >= _UNUSED_WITHOUT_OUTCOMES
        return has_waited and not (self._is_unpaid or self._has_rare_bonus)

    def _watch_sensors(self, batch: Transitions) -> None:
        for index, first in list(self._unchanged.items()):
            values = batch.next_observations[index]
            if first is None:
                first = self._unchanged[index] = batch.observations[index][0].copy()
            is_black = values.dtype == np.uint8 and max(values.max(), first.max()) <= _DARKEST
            if not is_black and (values != first).any():
                del self._unchanged[index]

    def _count_visits(self, batch: Transitions) -> None:
        if self._visits is None or not self._is_unpaid or len(self._visits) > _FEW_STATES:
            self._visits = None
            return
        seen = np.hstack(batch.observations[: len(self._spec.sensors)])
        self._visits.update(row_hashes(seen).round(9).tolist())

    @property
    def _should_have_paid(self) -> bool:
        """In a maze that is still being explored, the reward may lie just beyond."""
        visits = self._visits.values() if self._visits else [1]
        is_explored = min(visits) >= _RARELY * statistics.fmean(visits)
        return is_explored and self._has_seen(
            *(_UNPAID if self._has_outcomes else _UNPAID_WITHOUT_OUTCOMES)
        )

    def _has_seen(self, steps: int, decisions: int) -> bool:
        """With short episodes, a few of each agent show as much as many decisions."""
        has_played = self.steps >= decisions * self._agents or self._episodes >= 20 * self._agents
        return self.steps >= steps and has_played

    def _sensor_key(self, index: int) -> Key:
        kind = "blank_camera" if self._spec.sensors[index].is_image else "constant_sensor"
        return kind, str(index)

    def _faults_of_the_game(self) -> Iterator[tuple[Key, str]]:
        so_far = f"{self.steps:,} steps"
        if self._is_unpaid and self._should_have_paid:
            yield (
                ("no_reward", ""),
                f"has had a reward of exactly 0 in each of {so_far} and {self._episodes:,} "
                "episodes, so it has nothing to learn from. Check that AddReward is really called: "
                "put a Debug.Log beside it, and look at the tags, layers and Is Trigger of the "
                "colliders. If the goal is too far to reach by chance, reward progress toward it.",
            )
        is_blind = len(self._unchanged) == sum(bool(each.size) for each in self._spec.sensors)
        lacks_sight = False
        for index, first in self._unchanged.items():
            sensor = self._spec.sensors[index]
            is_seldom_used = sensor.size <= _FEW_VALUES or sensor.role != "plain"
            wait = _UNCHANGED_IF_SELDOM_USED if is_seldom_used and not is_blind else _UNCHANGED
            lacks_sight |= not is_seldom_used or (is_blind and self._has_seen(*wait))
            if first is not None and self._has_seen(*wait):
                yield self._sensor_key(index), _describe_sensor(sensor, first, so_far)
        if self._is_endless and (decisions := self.steps // self._agents) > _LONGEST_EPISODE:
            yield (
                ("no_ending", ""),
                f"has not ended one episode in {so_far}, which is {decisions:,} decisions of each "
                "agent. So there is no score, and an agent that is stuck stays stuck. Set Max Step "
                "in the agent's Inspector, or call EndEpisode when it wins or fails.",
            )
        can_judge = self._has_seen_every_use and not lacks_sight
        for action in self._effects.useless if can_judge else ():
            values = "ContinuousActions" if action.is_continuous else "DiscreteActions"
            yield (
                ("no_effect", str(action)),
                f"has an action that does nothing: in {self._effects.steps:,} steps, {action} made "
                "no difference to any observation or reward that followed. Check that "
                f"OnActionReceived uses {values}[{action.number}], and that no constraint of the "
                "Rigidbody undoes it. If it matters only in rare moments, it may work after all.",
            )


def diagnostics_for(
    name: str, spec: Spec, run: RunSettings, scores: Scores, is_untrained: bool, earlier: list[Any]
) -> Diagnostics:
    """With the checks that suit a behaviour's training. ``scores`` and the ``earlier`` findings, as
    rows of ``standing``, are from the launch before."""
    own = run.for_behavior(name)
    algorithm, has_paid = own.algorithm, any([*scores.own.values, *scores.groups.values])
    imitates = bool(algorithm.recordings.keys() & {"gail", "cloning"})
    trends, then = None, scores.training
    # Under self-play the return is level by design.
    if is_untrained and algorithm.reward_scale and not (imitates or own.self_play):
        key = next(filter(lambda each: hasattr(algorithm, each), _EXPLORATION), None)
        remedy = f"raise algorithm.{_EXPLORATION[key]}" if key else "explore more"
        trends = Trends(spec, isinstance(algorithm, OnPolicySettings), remedy)
    return Diagnostics(
        name,
        spec,
        needs_rewards=bool(algorithm.reward_scale) and not (imitates or has_paid),
        needs_endings=not (run.max_episode_steps or scores.ends_episodes),
        trends=trends,
        earlier={(kind, subject): text for kind, subject, text in earlier},
        has_improved=lambda: bool(
            then and scores.training and scores.training.is_clearly_above(then)
        ),
    )


def _describe_sensor(sensor: Sensor, values: np.ndarray, so_far: str) -> str:
    name = f"'{sensor.name}'" if sensor.name else f"of the shape {list(sensor.shape)}"
    if sensor.is_image:
        is_black = values.max() <= (_DARKEST if values.dtype == np.uint8 else 0)
        return (
            f"sees nothing through its sensor {name}, which gave "
            f"{'a black' if is_black else 'the same'} picture in all of {so_far}. For a camera, "
            "train without --no-graphics, and check its Culling Mask, its clipping planes and the "
            "scene's lights. For a grid, check its Detectable Tags and Collider Mask."
        )
    advice = (
        "For rays, check Detectable Tags, Ray Length, Ray Layer Mask and their height, and that "
        "what they should hit has a collider. Otherwise check what CollectObservations adds."
    )
    if sensor.role == "entities":
        advice = "Check that AppendObservation is called for each thing that the agent should see."
    return (
        f"learns nothing from its sensor {name}: none of its {sensor.size:,} values changed in "
        f"{so_far}. {advice}"
    )


class Period:
    """Sums over some steps, and the episodes that ended in them."""

    def __init__(self, spec: Spec) -> None:
        self.steps = 0
        self.episodes: list[Episode] = []
        self.gains = self.penalties = self._squares = 0.0
        self.surprise = self.largest_entropy = 0.0  # −Σ log π(a|s), and that of an even choice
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
        self.surprise -= float(rows.log_probabilities.sum())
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
    return Score.of([each.total_reward + each.total_group_reward for each in episodes])


class Trends:
    """Compares the latest play with that of the untrained policy, so it needs a fresh start."""

    def __init__(self, spec: Spec, knows_probabilities: bool, remedy: str) -> None:
        """``remedy`` names the setting that makes this algorithm explore more."""
        self.findings: dict[Key, str] = {}
        self._spec = spec
        self._knows_probabilities = knows_probabilities
        self._remedy = remedy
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
        return self._knows_probabilities and period.surprise < least

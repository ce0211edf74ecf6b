"""Telling from a behaviour's experience why it does not learn: the faults of a game are found here,
and those of learning in ``trends.py``.

A false alarm is worse than none, so each check waits for more evidence than a working game gives.
docs/not-learning.md has the same rules in words, and benchmarks/diagnostics.py tests them.
"""

import logging
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from unity_rl.rollout.action_effects import ENOUGH_STEPS, ActionEffects, row_hashes
from unity_rl.rollout.collector import Experience
from unity_rl.rollout.transitions import Episode, Transitions
from unity_rl.runner.scores import Scores
from unity_rl.runner.trends import CHUNK_STEPS, TREND_KINDS, Key, Rows, Trends
from unity_rl.settings.run import RunSettings
from unity_rl.types import Sensor, Spec

# Steps, and decisions of each agent, before each warning.
_NO_REWARD = 50_000, 1000
_NO_REWARD_WITHOUT_OUTCOMES = 100_000, 2000  # where only time limits end episodes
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

logger = logging.getLogger(__name__)


class Finding(NamedTuple):
    behavior: str
    kind: str
    message: str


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
        trends: Trends | None = None,
        earlier: Mapping[Key, str] = {},
        has_improved: Callable[[], bool] = lambda: False,
    ) -> None:
        """``earlier`` stood when the run was resumed, and do until they are disproved."""
        self.steps = 0
        self.trends = trends
        self._name = name
        self._spec = spec
        self._logs = logs
        self._is_unrewarded, self._is_endless = needs_rewards, needs_endings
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
        self._is_unrewarded &= not rows.rewards.any()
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
            if key in still_open or (key[0] in TREND_KINDS and not has_improved)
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
        if self._is_unrewarded:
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
        return has_waited and not (self._is_unrewarded or self._has_rare_bonus)

    def _watch_sensors(self, batch: Transitions) -> None:
        for index, first in list(self._unchanged.items()):
            values = batch.next_observations[index]
            if first is None:
                first = self._unchanged[index] = batch.observations[index][0].copy()
            is_black = values.dtype == np.uint8 and max(values.max(), first.max()) <= _DARKEST
            if not is_black and (values != first).any():
                del self._unchanged[index]

    def _count_visits(self, batch: Transitions) -> None:
        if self._visits is None or not self._is_unrewarded or len(self._visits) > _FEW_STATES:
            self._visits = None
            return
        seen = np.hstack(batch.observations[: len(self._spec.sensors)])
        self._visits.update(row_hashes(seen).round(9).tolist())

    @property
    def _is_reward_overdue(self) -> bool:
        """In a maze that is still being explored, the reward may lie just beyond."""
        visits = self._visits.values() if self._visits else [1]
        is_explored = min(visits) >= _RARELY * statistics.fmean(visits)
        return is_explored and self._has_seen(
            *(_NO_REWARD if self._has_outcomes else _NO_REWARD_WITHOUT_OUTCOMES)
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
        if self._is_unrewarded and self._is_reward_overdue:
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
    algorithm, has_rewards = own.algorithm, any([*scores.own.values, *scores.groups.values])
    imitates = bool(algorithm.recordings.keys() & {"gail", "cloning"})
    trends, then = None, scores.training
    # Under self-play the return is level by design.
    if is_untrained and algorithm.reward_scale and not (imitates or own.self_play):
        trends = Trends(spec, algorithm)
    return Diagnostics(
        name,
        spec,
        needs_rewards=bool(algorithm.reward_scale) and not (imitates or has_rewards),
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

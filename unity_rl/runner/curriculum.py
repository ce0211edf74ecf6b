"""Which lesson each environment parameter is at, and when it moves on."""

import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from unity_rl.rollout.transitions import mean_without_outlier
from unity_rl.runner.scores import aggregate, sample_of
from unity_rl.settings.explaining import nearest
from unity_rl.settings.parameters import (
    CompletionCriteria,
    Lesson,
    Parameter,
    Sampler,
    samplers_at,
)
from unity_rl.types import Statistic

_WEIGHT_OF_THE_PAST = 0.25
_EPISODES_BEFORE_WARNING = 20
_MOST_NAMES = 200  # of the scene's statistics, to look among for a misspelt one
_MEASURES = {
    "reward": "mean reward",
    "group_reward": "mean group reward",
    "progress": "progress",
    "elo": "Elo",
}

logger = logging.getLogger(__name__)


class TrainerState(Protocol):
    """What a curriculum needs to know of a behaviour's trainer."""

    @property
    def is_frozen(self) -> bool: ...

    @property
    def progress(self) -> float: ...

    @property
    def elo(self) -> float | None: ...


class RecentStatistic:
    """What the scene reported under one name, during a behaviour's last few episodes.

    A scene may report at every frame or once an episode, so the window counts episodes.
    """

    def __init__(self, window: int) -> None:
        self._window = window
        self._aggregation, self._latest = "mean", 0.0
        self._parts = deque([np.zeros(3)])  # each is [sum, count, episodes], and the last is open
        self._total = np.zeros(3)
        self._has_endings = self._is_of_earlier_lesson = False

    @property
    def value(self) -> float | None:
        total, count, _ = self._total.tolist()
        if not count or self._is_of_earlier_lesson:
            return None
        return aggregate(self._aggregation, total, count, self._latest)

    @property
    def episodes(self) -> int:
        return int(self._total[2])

    def add(self, reported: Statistic) -> None:
        _, self._latest, self._aggregation = reported
        self._add([reported.value, 1, 0])

    def end_episodes(self, count: int) -> None:
        self._has_endings = True
        if self._is_of_earlier_lesson:
            self.clear()
            self._is_of_earlier_lesson = False
            return
        self._add([0, 0, count])
        self._parts.append(np.zeros(3))
        while self.episodes - self._parts[0][2] >= self._window:
            self._total -= self._parts.popleft()
        # Subtracting a huge value would not bring back the small ones that it had rounded away.
        self._total[0] = math.fsum(each[0] for each in self._parts)

    def clear(self) -> None:
        """Episodes of the earlier lesson go on reporting, until one of the new lesson is scored."""
        self._parts, self._total = deque([np.zeros(3)]), np.zeros(3)
        self._is_of_earlier_lesson = self._has_endings

    def _add(self, amounts: list[float]) -> None:
        self._parts[-1] += amounts
        self._total += amounts


class Curriculum:
    def __init__(self, parameters: Mapping[str, Parameter], lesson: int | None = None) -> None:
        """``lesson`` is the one to start in, whatever a checkpoint says."""
        self.lessons = dict.fromkeys(parameters, 0)
        self._first_lesson = lesson
        self._parameters = parameters
        self._smoothed = dict.fromkeys(parameters, 0.0)
        criteria = [each for parameter in parameters.values() for each in parameter.criteria]
        lengths: dict[str, int] = defaultdict(lambda: 1)
        for each in criteria:
            lengths[each.behavior] = max(lengths[each.behavior], each.min_lesson_length)
        # These hold what has come since the last change of any lesson.
        self._returns = {name: deque[float](maxlen=length) for name, length in lengths.items()}
        self._group_returns = {name: deque[float](maxlen=each) for name, each in lengths.items()}
        self._statistics = {
            (each.behavior, each.statistic): RecentStatistic(lengths[each.behavior])
            for each in criteria
            if each.statistic
        }
        self._means: dict[tuple[str, str], float] = {}  # by behaviour and measure
        self._episodes: Counter[str] = Counter()  # in this launch and lesson
        self._best_returns: dict[str, float] = defaultdict(lambda: -math.inf)
        self._reported: set[str] = set()  # the names of the scene's statistics
        self._warned: set[tuple[str, int]] = set()

    @property
    def samplers(self) -> dict[str, Sampler]:
        return samplers_at(self._parameters, self.lessons)

    @property
    def watched(self) -> list[str]:
        """The behaviours whose results count."""
        return list(self._returns)

    @property
    def pending(self) -> dict[str, CompletionCriteria]:
        """What ends the lesson of each parameter that is not yet in its last."""
        earlier = {name: each.lessons[:-1] for name, each in self._parameters.items()}
        return {
            name: criteria
            for name, number in self.lessons.items()
            if number < len(earlier[name])
            and (criteria := earlier[name][number].completion_criteria)
        }

    def add_parameters(self, parameters: Mapping[str, Parameter]) -> None:
        """New ones, or new values. None of them has a curriculum."""
        self._parameters = {**self._parameters, **parameters}
        self.lessons |= dict.fromkeys(parameters, 0)
        self._smoothed |= dict.fromkeys(parameters, 0.0)

    def describe(self) -> str:
        """The present lessons, for the progress line. Empty without a curriculum."""
        names = [name for name, each in self._parameters.items() if each.curriculum]
        if len(names) == 1:
            return self._title(names[0])
        return ", ".join(f"{name} in lesson {self.lessons[name]}" for name in names)

    def may_advance(self, behavior: str, best_score: float) -> bool:
        """Whether some lesson can still end, if this behaviour gets no better."""
        return any(
            each.measure != "reward" or each.behavior != behavior or best_score > each.threshold
            for each in self.pending.values()
        )

    def add_returns(
        self, behavior: str, returns: list[float], of_groups: list[float] | None = None
    ) -> None:
        if behavior not in self._returns or not returns:
            return
        for measure, recent, new in (
            ("reward", self._returns[behavior], returns),
            ("group_reward", self._group_returns[behavior], of_groups),
        ):
            if new:
                recent.extend(sample_of(new, recent.maxlen or 1))
                self._means[behavior, measure] = mean_without_outlier(recent)
        for (owner, _), statistic in self._statistics.items():
            if owner == behavior:
                statistic.end_episodes(len(returns))
        self._episodes[behavior] += len(returns)
        self._best_returns[behavior] = max(self._best_returns[behavior], *returns)

    def add_statistics(self, reported: Iterable[Statistic]) -> None:
        for each in reported if self._statistics else ():
            if len(self._reported) < _MOST_NAMES:
                self._reported.add(each.name)
            for (_, name), statistic in self._statistics.items():
                if name == each.name and math.isfinite(each.value):
                    self._reported.add(name)
                    statistic.add(each)

    def advance(self, trainers: Mapping[str, TrainerState]) -> list[CompletionCriteria]:
        """Call after each exchange. Returns the criteria that were met."""
        met = []
        for name, criteria in self.pending.items():
            if self._is_met(name, criteria, trainers):
                met.append(criteria)
                self.lessons[name] += 1
                self._announce(name)
            elif self._episodes[criteria.behavior] >= _EPISODES_BEFORE_WARNING:
                self._warn_if_out_of_reach(name, criteria)
        if met:
            self.forget_returns()
        return met

    def forget_returns(self) -> None:
        for by_behavior in (self._means, self._episodes, self._best_returns):
            by_behavior.clear()
        for returns in (*self._returns.values(), *self._group_returns.values()):
            returns.clear()
        for statistic in self._statistics.values():
            statistic.clear()

    def unmet(self, trainers: Mapping[str, TrainerState]) -> list[str]:
        """For a run that has ended, a sentence on each curriculum that it did not complete."""
        sentences = []
        for name, criteria in self.pending.items():
            behavior, count = criteria.behavior, self._length(criteria)
            measure = _MEASURES.get(criteria.measure, f"statistic '{criteria.statistic}'")
            if behavior not in trainers:
                cause = f"It waits for '{behavior}', which never appeared"
            elif trainers[behavior].is_frozen:
                cause = f"It waits for '{behavior}', which is frozen"
            elif (value := self._measure(criteria, trainers)) is not None:
                cause = f"The {measure} of '{behavior}' was {value:.4g}"
            else:
                cause = f"'{behavior}' has no {measure.removeprefix('mean ')} yet in this lesson"
            cause += f", and the threshold is {criteria.threshold:g}"
            if count < criteria.min_lesson_length:
                cause += (
                    f". It had played {count} episodes, and min_lesson_length asks for "
                    f"{criteria.min_lesson_length}"
                )
            last = len(self._parameters[name].lessons) - 1
            sentences.append(
                f"The run ended with '{name}' in {self._title(name)}, and the last is lesson "
                f"{last}. {cause}."
            )
        return sentences

    def state_dict(self) -> dict[str, Any]:
        returns = {name: list(each) for name, each in self._returns.items()}
        state = describe_lessons(self._parameters, self.lessons)
        return state | {"smoothed": dict(self._smoothed), "returns": returns}

    def load(self, states: Iterable[dict[str, Any]]) -> None:
        state = furthest(states)
        self.lessons = find_lessons(self._parameters, state)
        for name, parameter in self._parameters.items():
            if self._first_lesson is not None:
                self.lessons[name] = min(self._first_lesson, len(parameter.lessons) - 1)
            self._smoothed[name] = state.get("smoothed", {}).get(name, 0.0)
            if parameter.curriculum:
                self._announce(name)
        if self.state_dict()["values"] == state.get("values"):
            for behavior, returns in state["returns"].items():
                self.add_returns(behavior, returns)
        self._episodes.clear()
        for statistic in self._statistics.values():  # a checkpoint holds only agents' own returns
            statistic.clear()

    def _measure(
        self, criteria: CompletionCriteria, trainers: Mapping[str, TrainerState]
    ) -> float | None:
        behavior = criteria.behavior
        if behavior in trainers and trainers[behavior].is_frozen:
            return None
        if criteria.statistic:
            return self._statistics[behavior, criteria.statistic].value
        if behavior in trainers and criteria.measure == "progress":
            return trainers[behavior].progress
        if behavior in trainers and criteria.measure == "elo":
            return trainers[behavior].elo
        return self._means.get((behavior, criteria.measure))

    def _length(self, criteria: CompletionCriteria) -> int:
        """The episodes that count toward ``min_lesson_length``."""
        if criteria.statistic:
            return self._statistics[criteria.behavior, criteria.statistic].episodes
        recent = self._group_returns if criteria.measure == "group_reward" else self._returns
        return len(recent[criteria.behavior])

    def _is_met(
        self, name: str, criteria: CompletionCriteria, trainers: Mapping[str, TrainerState]
    ) -> bool:
        measure = self._measure(criteria, trainers)
        if measure is None or self._length(criteria) < criteria.min_lesson_length:
            return False
        if criteria.signal_smoothing and criteria.measure not in ("progress", "elo"):
            self._smoothed[name] = measure + _WEIGHT_OF_THE_PAST * (self._smoothed[name] - measure)
            # What lingers of an earlier lesson, or of the 0 that it starts at, must end none.
            measure = min(measure, self._smoothed[name])
        return measure > criteria.threshold

    def _warn_if_out_of_reach(self, name: str, criteria: CompletionCriteria) -> None:
        if (name, self.lessons[name]) in self._warned:
            return
        behavior, best = criteria.behavior, self._best_returns[criteria.behavior]
        of_groups, is_unrewarded = self._group_returns[behavior], best <= min(criteria.threshold, 0)
        if criteria.measure == "reward" and is_unrewarded and any(of_groups):
            cause = (
                f"the agents of '{behavior}' get only group reward, as they have so far. The "
                f"measure 'reward' counts their own rewards alone, which were at most {best:g}, "
                f"and its threshold is {criteria.threshold:g}. Set the measure to group_reward, "
                "or reward the agents with AddReward too"
            )
        elif criteria.measure == "group_reward" and not of_groups:
            cause = (
                f"the agents of '{behavior}' are in no group, as they have been so far. Register "
                "them with a SimpleMultiAgentGroup, or set the measure to reward"
            )
        elif criteria.statistic and criteria.statistic not in self._reported:
            cause = f"the scene gives StatsRecorder no '{criteria.statistic}'. It has given none"
            if self._reported:
                cause += f", but it has given '{nearest(criteria.statistic, self._reported)[:200]}'"
        else:
            return
        self._warned.add((name, self.lessons[name]))
        logger.warning("'%s' can never advance past %s if %s.", name, self._title(name), cause)

    def _title(self, name: str) -> str:
        return lesson_title(self._parameters[name], self.lessons[name])

    def _announce(self, name: str) -> None:
        value = self.samplers[name].model_dump(mode="json")
        logger.info("Parameter '%s' is in %s: %s.", name, self._title(name), value)


def lesson_title(parameter: Parameter, number: int) -> str:
    name = parameter.lessons[number].name
    return f"lesson {number}" + (f" ('{name}')" if name else "")


def describe_lessons(
    parameters: Mapping[str, Parameter], lessons: Mapping[str, int]
) -> dict[str, Any]:
    """Each parameter's lesson by number, name and value. The number alone would not outlast an
    edit of the curriculum."""
    numbers = {n: min(lessons.get(n, 0), len(each.lessons) - 1) for n, each in parameters.items()}
    current = {name: parameters[name].lessons[number] for name, number in numbers.items()}
    return {
        "lessons": numbers,
        "names": {name: lesson.name for name, lesson in current.items()},
        "values": {name: _value(lesson) for name, lesson in current.items()},
    }


def find_lessons(parameters: Mapping[str, Parameter], state: Mapping[str, Any]) -> dict[str, int]:
    """Where the lessons of ``describe_lessons`` are now, by name and value, or else by number."""
    found = dict.fromkeys(parameters, 0)
    for name in parameters.keys() & state.get("lessons", {}).keys():
        number, title, value = (state[key].get(name) for key in ("lessons", "names", "values"))
        # A name may follow the numbering, as Lesson2 does, so the value tells more.
        likeness = [
            (_value(lesson) == value, bool(title) and lesson.name == title, -abs(place - number))
            for place, lesson in enumerate(parameters[name].lessons)
        ]
        namesakes = [place for place, each in enumerate(likeness) if each[1]]
        is_own_name = len(namesakes) == 1 and not title[-1].isdigit()
        found[name] = namesakes[0] if is_own_name else likeness.index(max(likeness))
    return found


def furthest(states: Iterable[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Behaviours save at different times, so their checkpoints can be in different lessons."""
    return max(filter(None, states), key=lambda each: sum(each["lessons"].values()), default={})


def _value(lesson: Lesson) -> Any:
    return lesson.value.model_dump(mode="json")

"""Which lesson each environment parameter is at, and when it moves on."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from unity_rl.runner.scores import mean_without_outlier, sample_of
from unity_rl.settings.parameters import (
    CompletionCriteria,
    Lesson,
    Parameter,
    Sampler,
    samplers_at,
)

_WEIGHT_OF_THE_PAST = 0.25
_EPISODES_BEFORE_WARNING = 20

logger = logging.getLogger(__name__)


class Curriculum:
    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self.lessons = dict.fromkeys(parameters, 0)
        self._parameters = parameters
        self._smoothed = dict.fromkeys(parameters, 0.0)
        lengths: dict[str, int] = defaultdict(lambda: 1)
        for parameter in parameters.values():
            for each in filter(None, (lesson.completion_criteria for lesson in parameter.lessons)):
                lengths[each.behavior] = max(lengths[each.behavior], each.min_lesson_length)
        # The returns since the last change of any lesson.
        self._returns = {name: deque[float](maxlen=length) for name, length in lengths.items()}
        self._means: dict[str, float] = {}
        # Of agents whose groups are rewarded: their episodes in this lesson, and best own return.
        self._in_groups: dict[str, tuple[int, float]] = {}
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

    def describe(self) -> str:
        """The present lessons, for the progress line. Empty without a curriculum."""
        names = [name for name, each in self._parameters.items() if each.curriculum]
        if len(names) == 1:
            return self._title(names[0])
        return ", ".join(f"{name} in lesson {self.lessons[name]}" for name in names)

    def may_advance(self, behavior: str, best_score: float) -> bool:
        """Whether some lesson can still end, if this behaviour gets no better."""
        return any(
            each.measure == "progress" or each.behavior != behavior or best_score > each.threshold
            for each in self.pending.values()
        )

    def add_returns(
        self, behavior: str, returns: list[float], of_groups: Iterable[float] = ()
    ) -> None:
        if behavior not in self._returns or not returns:
            return
        self._returns[behavior].extend(sample_of(returns, self._returns[behavior].maxlen or 1))
        self._means[behavior] = mean_without_outlier(self._returns[behavior])
        if behavior in self._in_groups or any(of_groups):
            count, best = self._in_groups.get(behavior, (0, max(self._returns[behavior])))
            self._in_groups[behavior] = count + len(returns), max(best, *returns)
            self._warn_of_group_rewards(behavior)

    def advance(self, progress: Mapping[str, float]) -> list[CompletionCriteria]:
        """Call after each exchange, with each behaviour's share of its steps. Returns those met."""
        met = []
        for name, criteria in self.pending.items():
            if self._is_met(name, criteria, progress):
                met.append(criteria)
                self.lessons[name] += 1
                self._announce(name)
        if met:
            self.forget_returns()
        return met

    def forget_returns(self) -> None:
        self._means.clear()
        self._in_groups.clear()
        for returns in self._returns.values():
            returns.clear()

    def unmet(self, progress: Mapping[str, float]) -> list[str]:
        """For a run that has ended, a sentence on each curriculum that it did not complete."""
        sentences = []
        for name, criteria in self.pending.items():
            behavior, count = criteria.behavior, len(self._returns[criteria.behavior])
            if behavior not in progress:
                cause = f"It waits for '{behavior}', which never appeared"
            elif criteria.measure == "progress":
                cause = f"The progress of '{behavior}' was {progress[behavior]:.3g}"
            elif count:
                cause = f"The mean reward of '{behavior}' was {self._means[behavior]:.4g}"
            else:
                cause = f"'{behavior}' has no reward yet in this lesson"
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
            self._smoothed[name] = state.get("smoothed", {}).get(name, 0.0)
            if parameter.curriculum:
                self._announce(name)
        if self.state_dict()["values"] == state.get("values"):
            for behavior, returns in state["returns"].items():
                self.add_returns(behavior, returns)

    def _is_met(
        self, name: str, criteria: CompletionCriteria, progress: Mapping[str, float]
    ) -> bool:
        behavior = criteria.behavior
        if len(self._returns[behavior]) < criteria.min_lesson_length:
            return False
        if criteria.measure == "progress":
            return progress.get(behavior, 0) > criteria.threshold
        if (measure := self._means.get(behavior)) is None:
            return False
        if criteria.signal_smoothing:
            self._smoothed[name] = measure + _WEIGHT_OF_THE_PAST * (self._smoothed[name] - measure)
            # What lingers of an earlier lesson, or of the 0 that it starts at, must end none.
            measure = min(measure, self._smoothed[name])
        return measure > criteria.threshold

    def _warn_of_group_rewards(self, behavior: str) -> None:
        count, best = self._in_groups[behavior]
        if count < _EPISODES_BEFORE_WARNING:
            return
        for name, criteria in self.pending.items():
            is_watched = criteria.behavior == behavior and criteria.measure == "reward"
            is_out_of_reach = best <= min(criteria.threshold, 0)
            if is_watched and is_out_of_reach and (name, self.lessons[name]) not in self._warned:
                self._warned.add((name, self.lessons[name]))
                logger.warning(
                    "'%s' can never advance past %s if the agents of '%s' get only group reward, "
                    "as they have so far. The measure 'reward' counts their own rewards alone, "
                    "which were at most %g, and its threshold is %g. Reward the agents with "
                    "AddReward too, or set the measure to progress.",
                    *(name, self._title(name), behavior, best, criteria.threshold),
                )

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

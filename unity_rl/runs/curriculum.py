"""Which lesson each environment parameter is at, and when it moves on."""

import logging
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from unity_rl.settings.parameters import CompletionCriteria, Parameter, Sampler, samplers_at

_WEIGHT_OF_THE_PAST = 0.25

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

    @property
    def samplers(self) -> dict[str, Sampler]:
        return samplers_at(self._parameters, self.lessons)

    @property
    def watched(self) -> list[str]:
        """The behaviours whose results count."""
        return list(self._returns)

    def add_returns(self, behavior: str, returns: list[float]) -> None:
        if behavior in self._returns and returns:
            self._returns[behavior].extend(returns)
            self._means[behavior] = statistics.fmean(self._returns[behavior])

    def advance(self, progress: Mapping[str, float]) -> list[CompletionCriteria]:
        """Call after each exchange, with each behaviour's share of its steps. Returns those met."""
        met = []
        for name, number in self.lessons.items():
            earlier = (self._parameters[name].curriculum or ())[:-1]
            criteria = earlier[number].completion_criteria if number < len(earlier) else None
            if criteria and self._is_met(name, criteria, progress):
                met.append(criteria)
                self.lessons[name] += 1
                self._announce(name)
        if met:
            self._means.clear()
            for returns in self._returns.values():
                returns.clear()
        return met

    def state_dict(self) -> dict[str, Any]:
        returns = {name: list(each) for name, each in self._returns.items()}
        return {"lessons": dict(self.lessons), "smoothed": dict(self._smoothed), "returns": returns}

    def load(self, states: Iterable[dict[str, Any]]) -> None:
        """Behaviours save at different times, so the state that has got furthest is taken."""
        state = max(
            filter(None, states), key=lambda each: sum(each["lessons"].values()), default={}
        )
        for name, parameter in self._parameters.items():
            if name in state.get("lessons", ()):
                self.lessons[name] = min(state["lessons"][name], len(parameter.lessons) - 1)
                self._smoothed[name] = state["smoothed"][name]
            if parameter.curriculum:
                self._announce(name)
        for behavior, returns in state.get("returns", {}).items():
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
            measure += _WEIGHT_OF_THE_PAST * (self._smoothed[name] - measure)
            self._smoothed[name] = measure
        return measure > criteria.threshold

    def _announce(self, name: str) -> None:
        number = self.lessons[name]
        lesson = self._parameters[name].lessons[number]
        title = f" ('{lesson.name}')" if lesson.name else ""
        value = lesson.value.model_dump(mode="json")
        logger.info("Parameter '%s' is in lesson %d%s: %s.", name, number, title, value)

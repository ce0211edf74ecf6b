"""Environment parameters: constants, samplers and curricula, written as ML-Agents writes them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_serializer, model_validator

from unity_rl.settings.fields import Count, Integer, Scope, Section, When, setting
from unity_rl.settings.yaml_text import section_at

Real = Annotated[float, Field(ge=-3.4e38, le=3.4e38)]  # a float32 on the wire

_KEYS_OF_SAMPLER = {
    "constant": ("value", "seed"),
    "uniform": ("min_value", "max_value", "seed"),
    "gaussian": ("mean", "st_dev", "seed"),
    "multirangeuniform": ("intervals", "seed"),
}


def _can_appear(scope: Scope) -> bool:
    is_limited = getattr(scope.run, "listed_behaviors_only", False)
    return not is_limited or scope.section.behavior in scope.run.per_behavior


class SamplerParameters(Section):
    value: Real = setting(0.0, "For `constant`: the value.")
    min_value: Real = setting(0.0, "For `uniform`: the lowest value.")
    max_value: Real = setting(1.0, "For `uniform`: the highest value.")
    mean: Real = setting(1.0, "For `gaussian`: the mean.")
    st_dev: Annotated[Real, Field(ge=0)] = setting(1.0, "For `gaussian`: the standard deviation.")
    intervals: Annotated[tuple[tuple[Real, Real], ...], Field(min_length=1)] = setting(
        ((0.0, 1.0),),
        "For `multirangeuniform`: the ranges to draw from, each as its lowest and its highest "
        "value.",
    )
    seed: Annotated[Integer, Field(ge=-1, lt=2**31)] = setting(
        -1,
        "The seed of the draws. With −1 it is the player's seed plus the parameter's place in the "
        "list, so that players draw differently.",
    )


class Sampler(Section):
    """A plain number stands for a constant."""

    sampler_type: Literal["constant", "uniform", "gaussian", "multirangeuniform"] = setting(
        "constant",
        "How the player draws the value, which it does anew at every read. Varying a parameter "
        "gives a policy that copes with all its values.",
    )
    sampler_parameters: SamplerParameters = setting(
        SamplerParameters(), "The numbers that this kind of sampler takes."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, data: Any) -> Any:
        is_section = isinstance(data, Mapping | Sampler)
        return data if is_section else {"sampler_parameters": {"value": data}}

    @model_validator(mode="after")
    def _parameters_suit_the_type(self) -> Self:
        given, keys = self.sampler_parameters, _KEYS_OF_SAMPLER[self.sampler_type]
        for key in sorted(given.model_fields_set - set(keys)):
            raise ValueError(
                f"the sampler_type {self.sampler_type} takes {', '.join(keys)}, and not {key}"
            )
        if any(low > high for low, high in [(given.min_value, given.max_value), *given.intervals]):
            raise ValueError("a range must be given from its lower end to its higher")
        return self

    @model_serializer
    def _shortest_form(self) -> Any:
        if self.sampler_type == "constant":
            return self.sampler_parameters.value
        keys = set(_KEYS_OF_SAMPLER[self.sampler_type])
        given = self.sampler_parameters.model_dump(mode="json", include=keys)
        return {"sampler_type": self.sampler_type, "sampler_parameters": given}


class CompletionCriteria(Section):
    behavior: str = setting(
        ...,
        "The behaviour whose results count. A misspelt name stops the run.",
        When(
            "the config lists that behaviour, or other behaviours are allowed "
            "(`listed_behaviors_only` is false)",
            _can_appear,
            hint=lambda s: f"The config lists {', '.join(map(repr, s.run.per_behavior))}",
        ),
    )
    measure: Literal["reward", "progress", "group_reward", "elo", "statistic"] = setting(
        "reward",
        "`reward` is the mean of the agents' own recent returns, and `group_reward` that of their "
        "groups'. `progress` is the behaviour's steps as a share of `max_steps`. `elo` is its "
        "rating in self-play. `statistic` is a number that your scene reports.",
    )
    statistic: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)] | None = setting(
        None,
        "For the measure `statistic`: the name under which the scene gives that number to "
        "`StatsRecorder`.",
    )
    threshold: float = setting(0.0, "The lesson ends once the measure exceeds this.")
    min_lesson_length: Count = setting(
        0,
        "How many episodes must end first. The behaviour's largest is also how many returns are "
        "averaged, so raise it if lessons are passed by luck.",
        usual="20 to 200",
    )
    signal_smoothing: bool = setting(
        True,
        "Smooth a reward or a statistic, by keeping a quarter of its previous value at each round "
        "of decisions. The plain value must pass too.",
    )
    require_reset: bool = setting(
        False,
        "Reset the players when the lesson ends. Use it if the scene cannot take a new value in "
        "the middle of an episode.",
    )

    @model_validator(mode="after")
    def _progress_is_a_fraction(self) -> Self:
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            raise ValueError("progress is a share of max_steps: use a threshold from 0 to 1")
        return self

    @model_validator(mode="after")
    def _a_statistic_has_a_name(self) -> Self:
        if (self.measure == "statistic") != (self.statistic is not None):
            raise ValueError(
                "to go by a number that the scene gives to StatsRecorder, set measure to "
                "statistic, and also set statistic to that number's name"
            )
        return self

    @model_serializer
    def _shortest_form(self) -> Any:
        return {key: value for key, value in self if value is not None}


class Lesson(Section):
    name: Annotated[str, Field(coerce_numbers_to_str=True)] = setting(
        "",
        "A name for the log. A resumed run also finds its lesson by it, if you have edited the "
        "curriculum.",
    )
    value: Sampler = setting(..., "The parameter's value in this lesson, as a number or a sampler.")
    completion_criteria: CompletionCriteria | None = setting(
        None,
        "When to go on to the next lesson. Every lesson but the last needs it.",
        When("another lesson follows", lambda s: s.section is not s.parent.curriculum[-1]),
    )


class Parameter(Sampler):
    curriculum: Annotated[tuple[Lesson, ...], Field(min_length=1)] | None = setting(
        None,
        "A list of lessons, in place of a sampler. Use it to begin with an easy task and make it "
        "harder as agents succeed.",
    )

    @property
    def lessons(self) -> tuple[Lesson, ...]:
        return self.curriculum or (Lesson(value=self),)

    @property
    def criteria(self) -> list[CompletionCriteria]:
        return [each.completion_criteria for each in self.lessons if each.completion_criteria]

    @model_validator(mode="after")
    def _every_lesson_can_be_reached(self) -> Self:
        if self.curriculum and self.model_fields_set != {"curriculum"}:
            raise ValueError("give either a sampler or a curriculum, whose lessons hold samplers")
        for number, lesson in enumerate((self.curriculum or ())[:-1]):
            if lesson.completion_criteria is None:
                raise ValueError(
                    f"lesson {number} is not the last, so it needs completion_criteria"
                )
        return self

    @model_serializer
    def _shortest_form(self) -> Any:
        if self.curriculum:
            return {"curriculum": [lesson.model_dump(mode="json") for lesson in self.curriculum]}
        return Sampler._shortest_form(self)


def samplers_at(
    parameters: Mapping[str, Parameter], lessons: Mapping[str, int]
) -> dict[str, Sampler]:
    """``lessons`` counts from 0. A number past a curriculum's end means its last lesson."""
    return {
        name: each.lessons[min(lessons.get(name, 0), len(each.lessons) - 1)].value
        for name, each in parameters.items()
    }


def form_of(parameter: Any) -> str:
    """Of a parameter as it is written: ``curriculum``, or the type of its sampler."""
    written = section_at(parameter, ())
    if written.get("curriculum"):
        return "curriculum"
    return str(written.get("sampler_type", "constant")).lower()


def kept_in_form(parameter: Any, form: str) -> Any:
    """What is left of a written parameter that is to take this form."""
    if form_of(parameter) == form:
        return parameter
    numbers = section_at(parameter, ["sampler_parameters"])
    kept = {key: numbers[key] for key in _KEYS_OF_SAMPLER.get(form, ()) if key in numbers}
    return {"sampler_parameters": kept} if kept else {}

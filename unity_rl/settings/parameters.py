"""Environment parameters: constants, samplers and curricula, written as ML-Agents writes them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_serializer, model_validator

from unity_rl.settings.fields import Count, Integer, Section

Real = Annotated[float, Field(ge=-3.4e38, le=3.4e38)]  # a float32 on the wire

_KEYS_OF_SAMPLER = {
    "constant": ("value", "seed"),
    "uniform": ("min_value", "max_value", "seed"),
    "gaussian": ("mean", "st_dev", "seed"),
    "multirangeuniform": ("intervals", "seed"),
}


class SamplerParameters(Section):
    value: Real = 0.0
    min_value: Real = 0.0
    max_value: Real = 1.0
    mean: Real = 1.0
    st_dev: Annotated[Real, Field(ge=0)] = 1.0
    intervals: Annotated[tuple[tuple[Real, Real], ...], Field(min_length=1)] = ((0.0, 1.0),)
    seed: Annotated[Integer, Field(ge=-1, lt=2**31)] = -1  # -1 follows the player's


class Sampler(Section):
    """A plain number stands for a constant."""

    sampler_type: Literal["constant", "uniform", "gaussian", "multirangeuniform"] = "constant"
    sampler_parameters: SamplerParameters = SamplerParameters()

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
    behavior: str
    measure: Literal["reward", "progress"] = "reward"
    threshold: float = 0.0
    min_lesson_length: Count = 0
    signal_smoothing: bool = True
    require_reset: bool = False

    @model_validator(mode="after")
    def _progress_is_a_fraction(self) -> Self:
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            raise ValueError("progress is a share of max_steps: use a threshold from 0 to 1")
        return self


class Lesson(Section):
    name: Annotated[str, Field(coerce_numbers_to_str=True)] = ""
    value: Sampler
    completion_criteria: CompletionCriteria | None = None


class Parameter(Sampler):
    curriculum: Annotated[tuple[Lesson, ...], Field(min_length=1)] | None = None

    @property
    def lessons(self) -> tuple[Lesson, ...]:
        return self.curriculum or (Lesson(value=self),)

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

    def unused(self) -> dict[str, str]:
        if self.lessons[-1].completion_criteria is None:
            return {}
        key = f"curriculum.{len(self.lessons) - 1}.completion_criteria"
        return {key: "no lesson follows the last"}


def samplers_at(
    parameters: Mapping[str, Parameter], lessons: Mapping[str, int]
) -> dict[str, Sampler]:
    """``lessons`` counts from 0. A number past a curriculum's end means its last lesson."""
    return {
        name: each.lessons[min(lessons.get(name, 0), len(each.lessons) - 1)].value
        for name, each in parameters.items()
    }

"""How a setting is declared: its type, its meaning, and the conditions under which it applies.

The warnings that a setting has no effect come from these declarations, and so does
docs/reference.md. After changing one, run ``python docs/make_reference.py``.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator


def whole_number(value: Any) -> int:
    """Read 100000, 100_000, 1e5 and 1.0e+5 alike, and exactly."""
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        number = Decimal("NaN")
    if not number.is_finite() or number.adjusted() > 17 or number != int(number):
        raise ValueError("must be a whole number of at most 18 digits, such as 100000 or 1e5")
    return int(number)


Integer = Annotated[int, BeforeValidator(whole_number)]
Count = Annotated[Integer, Field(ge=0)]
PositiveCount = Annotated[Integer, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Layers = Annotated[tuple[Annotated[PositiveCount, Field(le=8192)], ...], Field(max_length=16)]


@dataclass(frozen=True)
class Scope:
    """What a condition can look at."""

    section: Any  # the one that holds the setting
    parent: Any = None  # the section around that
    behavior: Any = None  # the BehaviorSettings in force
    run: Any = None  # the RunSettings, or the EnvSettings where nothing trains
    spec: Any = None  # the behaviour's sensors and actions, once the scene has shown them


@dataclass(frozen=True)
class When:
    """A condition under which a setting has an effect."""

    text: str  # completes "It applies only when ..."
    holds: Callable[[Scope], Any]
    in_scene: bool = False  # it reads the spec, so it is checked as each behaviour appears
    exempt: tuple[str, ...] = ()  # of a whole section's condition, the keys that apply anyway
    hint: Callable[[Scope], str] | None = None  # a sentence more for the warning


@dataclass(frozen=True)
class Declaration:
    meaning: str
    conditions: tuple[When, ...]
    usual: str  # a range of values, as guidance
    unset: str  # what a default of None amounts to


def setting(default: Any, meaning: str, *conditions: When, usual: str = "", unset: str = "") -> Any:
    """Declare a setting. A ``default`` of ``...`` makes it required.

    A subclass may give it another default with a plain assignment, and keeps this declaration.
    """
    field = Field(default)
    field.metadata.append(Declaration(meaning, conditions, usual, unset))
    return field


class Section(BaseModel):
    """A group of settings, which is one mapping of a config file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    conditions: ClassVar[tuple[When, ...]] = ()  # those that all its settings share

    @field_validator("*", mode="before")
    @classmethod
    def _a_choice_has_any_letter_case(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        kind = cls.model_fields[str(info.field_name)].annotation
        kinds = (each for each in (kind, *get_args(kind)) if get_origin(each) is Literal)
        return value.lower() if any(value.lower() in get_args(each) for each in kinds) else value

    @classmethod
    def declaration(cls, name: str) -> Declaration:
        for owner in cls.__mro__:
            if issubclass(owner, Section) and name in owner.model_fields:
                for each in owner.model_fields[name].metadata:
                    if isinstance(each, Declaration):
                        return each
        raise TypeError(f"Declare {cls.__name__}.{name} with setting().")

    def changed(self, *names: str) -> list[str]:
        """Those of the named settings that differ from their defaults."""
        fields = type(self).model_fields
        return [name for name in names if getattr(self, name) != fields[name].default]


def unused_settings(scope: Scope) -> dict[str, str]:
    """The changed settings that can have no effect, by dotted key, each with the reason.

    With a spec, only the conditions on the scene are checked, and without one only the others.
    """
    unused, section = {}, scope.section
    for name, value in section:
        conditions = (*section.conditions, *section.declaration(name).conditions)
        for condition in conditions if section.changed(name) else ():
            is_due = condition.in_scene == (scope.spec is not None) and name not in condition.exempt
            if is_due and not condition.holds(scope):
                hint = f". {condition.hint(scope)}" if condition.hint else ""
                unused[name] = f"it applies only when {condition.text}{hint}".replace("`", "")
                break
        if name not in ("per_behavior", "auto_choices"):  # each behaviour has a scope of its own
            for key, inner in _sections_in(name, value):
                found = unused_settings(replace(scope, section=inner, parent=section))
                unused |= {f"{key}.{each}": reason for each, reason in found.items()}
    return unused


def _sections_in(key: str, value: Any) -> Iterator[tuple[str, Section]]:
    if isinstance(value, Section):
        yield key, value
    elif isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{key}.{name}", each) for name, each in items if isinstance(each, Section))

"""Turning a failed validation into a message that says where, what and how to fix it."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from unity_rl.settings.algorithms import REGISTERED, SETTINGS_OF, CustomSettings
from unity_rl.settings.run import BehaviorSettings
from unity_rl.settings.yaml_text import KeyPath

MOST_PROBLEMS = 10
_SECTIONS = SETTINGS_OF | {"custom": CustomSettings}


def setting_paths(
    model: type[BaseModel], algorithms: Iterable[str] = tuple(SETTINGS_OF)
) -> Iterator[KeyPath]:
    """The path of every section and setting, with those of the named algorithms."""
    for name, field in model.model_fields.items():
        yield (name,)
        if name == "algorithm":
            sections: list[type[BaseModel]] = [_SECTIONS[each] for each in algorithms]
        else:
            kind = _without_none(field.annotation)
            is_section = get_origin(kind) is None and issubclass(kind, BaseModel)
            sections = [kind] if is_section else []
        for section in sections:
            yield from ((name, *path) for path in setting_paths(section))


def keys_beside(model: type[BaseModel], path: KeyPath) -> list[str]:
    """The valid keys of the section that holds the last of ``path``."""
    kind: Any = model
    for key in path[:-1]:
        kind = _without_none(kind)
        if get_origin(kind) in (dict, tuple):
            kind = get_args(kind)[get_origin(kind) is dict]
        else:
            kind = kind.model_fields[key].annotation
    return list(_without_none(kind).model_fields)


def _without_none(kind: Any) -> Any:
    while get_origin(kind) not in (None, dict, tuple, Literal):  # optional, or annotated
        kind = get_args(kind)[0]
    return kind


def nearest(word: str, choices: Iterable[str]) -> str:
    return max(choices, key=lambda choice: _likeness(word, choice))


def explain(error: ValidationError, model: type[BaseModel], where: Callable[[KeyPath], str]) -> str:
    """One line per problem. ``where`` names the origin of a key, such as a file and line."""
    lines = []
    for problem in _without_inherited(error.errors())[:MOST_PROBLEMS]:
        parts = list(map(str, problem["loc"]))
        if problem["loc"] and isinstance(problem["loc"][-1], int):  # a value in a list
            parts.pop()
        # Pydantic puts the algorithm's name into the location, after the key.
        index = parts.index("algorithm") + 1 if "algorithm" in parts[:-1] else None
        algorithm = parts.pop(index) if index and parts[index] in _SECTIONS else None
        path = tuple(parts)
        if problem["type"] == "extra_forbidden":
            lines.append(where(path) + _describe_unknown(path, model, algorithm))
        else:
            lines.append(where(path) + describe_value(problem, ".".join(path)))
    return "\n".join(lines)


def _without_inherited(problems: list[ErrorDetails]) -> list[ErrorDetails]:
    """Every behaviour repeats a fault in the run's own settings."""

    def fault(problem: ErrorDetails) -> tuple[Any, ...]:
        return problem["loc"][-1:], problem["msg"]

    shared = {fault(each) for each in problems if each["loc"][:1] != ("per_behavior",)}
    return [
        each
        for each in problems
        if each["loc"][:1] != ("per_behavior",) or fault(each) not in shared
    ]


def _describe_unknown(path: KeyPath, model: type[BaseModel], algorithm: str | None) -> str:
    key = ".".join(path)[:100]
    if path[0] == "environment_parameters" and len(path) > 1:
        sibling = nearest(path[-1], keys_beside(model, path))
        return f"unknown setting '{key}'. Did you mean '{sibling}'?"
    prefix: KeyPath = ()
    if path[0] == "per_behavior" and len(path) > 2:
        prefix, path, model = path[:2], path[2:], BehaviorSettings
    if owners := [name for name in SETTINGS_OF if path in setting_paths(model, [name])]:
        return f"'{key}' is no setting of {algorithm}, only of {', '.join(owners)}. Remove it."
    # The last name decides, so a key in the wrong section finds its home; near ties go to the
    # section that it was written in.
    match = max(
        setting_paths(model, [algorithm] if algorithm else SETTINGS_OF),
        key=lambda known: _likeness(path[-1], known[-1]) + 0.1 * (known[:-1] == path[:-1]),
    )
    return f"unknown setting '{key}'. Did you mean '{'.'.join(prefix + match)}'?"


def describe_value(problem: ErrorDetails, key: str) -> str:
    if problem["type"] == "union_tag_invalid":
        name, names = problem["ctx"]["tag"][:100], [*SETTINGS_OF, *REGISTERED]
        if problem["input"].get("name") is None:
            return f"'{key}.name' is empty. The algorithms are: {', '.join(names)}."
        return (
            f"there is no algorithm '{name}'. Did you mean '{nearest(name, names)}'? "
            f"The algorithms are: {', '.join(names)}."
        )
    reason = {
        "model_type": "must be a section with settings under it",
        "dict_type": "must be a section with settings under it",
        "tuple_type": "must be a list, written as [a, b]",
    }.get(problem["type"], problem["msg"])
    reason = reason.removeprefix("Value error, ").replace("Input should", "must")
    if problem["type"] == "missing":
        return f"'{key}' is missing. Add it."
    if problem["type"] == "value_error" and isinstance(problem["input"], dict):
        return f"{key}: {reason}." if key else f"{reason}."
    value = "empty" if problem["input"] is None else repr(problem["input"])[:100]
    return f"'{key}' is {value}, but {reason}."


def _likeness(word: str, choice: str) -> float:
    return difflib.SequenceMatcher(None, word[:100].lower(), choice.lower()).ratio()


def is_typo(typed: str, name: str) -> bool:
    """Whether it differs by letter case, separators, or one letter wrong, left out or moved.

    ``Enemy1`` and ``Enemy2``, or ``offset_x`` and ``offset_y``, are names of their own.
    """
    first, second = (re.sub(r"[\W_]", "", each).casefold() for each in (typed, name))
    labels = (re.findall(r"\d+|(?:(?<![A-Z])[A-Z]|(?<=[\W_])\w)$", each) for each in (typed, name))
    matched = sum(
        size for *_, size in difflib.SequenceMatcher(None, first, second).get_matching_blocks()
    )
    is_close = len(first) + len(second) - 2 * matched <= 2 <= matched
    return first == second or (is_close and next(labels) == next(labels))

"""Turning a failed validation into a message that says where, what and how to fix it."""

import difflib
from collections.abc import Callable, Iterable, Iterator

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from unity_rl.settings.algorithms import SETTINGS_OF
from unity_rl.settings.run import BehaviorSettings
from unity_rl.settings.yaml_text import KeyPath

_MOST_PROBLEMS = 10


def setting_paths(
    model: type[BaseModel], algorithms: Iterable[str] = tuple(SETTINGS_OF)
) -> Iterator[KeyPath]:
    """The path of every section and setting, with those of the named algorithms."""
    for name, field in model.model_fields.items():
        yield (name,)
        if name == "algorithm":
            sections: list[type[BaseModel]] = [SETTINGS_OF[each] for each in algorithms]
        else:
            sections = [type(field.default)] if isinstance(field.default, BaseModel) else []
        for section in sections:
            yield from ((name, *path) for path in setting_paths(section))


def nearest(word: str, choices: Iterable[str]) -> str:
    return max(choices, key=lambda choice: _likeness(word, choice))


def explain(error: ValidationError, model: type[BaseModel], where: Callable[[KeyPath], str]) -> str:
    """One line per problem. ``where`` names the origin of a key, such as a file and line."""
    lines = []
    for problem in error.errors()[:_MOST_PROBLEMS]:
        parts = [part for part in problem["loc"] if isinstance(part, str)]
        # Pydantic puts the algorithm's name into the location, after the key.
        index = parts.index("algorithm") + 1 if "algorithm" in parts[:-1] else None
        algorithm = parts.pop(index) if index and parts[index] in SETTINGS_OF else None
        path = tuple(parts)
        if problem["type"] == "extra_forbidden":
            lines.append(where(path) + _describe_unknown(path, model, algorithm))
        else:
            lines.append(where(path) + _describe_value(problem, ".".join(path)))
    return "\n".join(lines)


def _describe_unknown(path: KeyPath, model: type[BaseModel], algorithm: str | None) -> str:
    key = ".".join(path)[:100]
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


def _describe_value(problem: ErrorDetails, key: str) -> str:
    if problem["type"] == "union_tag_invalid":
        name = problem["ctx"]["tag"][:100]
        return (
            f"there is no algorithm '{name}'. Did you mean '{nearest(name, SETTINGS_OF)}'? "
            f"The algorithms are: {', '.join(SETTINGS_OF)}."
        )
    reason = {
        "model_type": "must be a section with settings under it",
        "dict_type": "must be a section with settings under it",
        "tuple_type": "must be a list, written as [a, b]",
    }.get(problem["type"], problem["msg"])
    reason = reason.removeprefix("Value error, ").replace("Input should", "must")
    if problem["type"] == "value_error" and isinstance(problem["input"], dict):
        return f"{key}: {reason}." if key else f"{reason}."
    value = "empty" if problem["input"] is None else repr(problem["input"])[:100]
    return f"'{key}' is {value}, but {reason}."


def _likeness(word: str, choice: str) -> float:
    return difflib.SequenceMatcher(None, word[:100].lower(), choice.lower()).ratio()

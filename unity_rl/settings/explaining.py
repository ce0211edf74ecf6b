"""Turning a failed validation into a message that says where, what and how to fix it."""

import difflib
from collections.abc import Callable, Iterable, Iterator

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from unity_rl.settings.yaml_text import KeyPath

_MOST_PROBLEMS = 10


def setting_paths(model: type[BaseModel], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    """The path of every section and setting."""
    for name, field in model.model_fields.items():
        yield (*prefix, name)
        if isinstance(field.default, BaseModel):
            yield from setting_paths(type(field.default), (*prefix, name))


def nearest(word: str, choices: Iterable[str]) -> str:
    return max(choices, key=lambda choice: _likeness(word, choice))


def explain(error: ValidationError, model: type[BaseModel], where: Callable[[KeyPath], str]) -> str:
    """One line per problem. ``where`` names the origin of a key, such as a file and line."""
    lines = []
    for problem in error.errors()[:_MOST_PROBLEMS]:
        path = tuple(part for part in problem["loc"] if isinstance(part, str))
        lines.append(where(path) + _describe(problem, path, model))
    return "\n".join(lines)


def _describe(problem: ErrorDetails, path: KeyPath, model: type[BaseModel]) -> str:
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        # The last name decides, so a key in the wrong section finds its home; near ties go to
        # the section that it was written in.
        match = max(
            setting_paths(model),
            key=lambda known: _likeness(path[-1], known[-1]) + 0.1 * (known[:-1] == path[:-1]),
        )
        return f"unknown setting '{key[:100]}'. Did you mean '{'.'.join(match)}'?"
    reason = {
        "model_type": "must be a section with settings under it",
        "tuple_type": "must be a list, written as [a, b]",
    }.get(problem["type"], problem["msg"])
    reason = reason.removeprefix("Value error, ").replace("Input should", "must")
    if problem["type"] == "value_error" and isinstance(problem["input"], dict):
        return f"{key}: {reason}." if key else f"{reason}."
    value = "empty" if problem["input"] is None else repr(problem["input"])[:100]
    return f"'{key}' is {value}, but {reason}."


def _likeness(word: str, choice: str) -> float:
    return difflib.SequenceMatcher(None, word[:100].lower(), choice.lower()).ratio()

"""Turning a failed validation into a message that says where, what and how to fix it."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from unity_rl.settings.algorithms import REGISTERED, SETTINGS_OF, CustomSettings, algorithm_name
from unity_rl.settings.migration import migrate
from unity_rl.settings.mlagents.names import FOLLOWERS, OUR_NAMES, THEIR_NAMES
from unity_rl.settings.run import BehaviorSettings, RunSettings
from unity_rl.settings.yaml_text import Document, KeyPath, section_at

MOST_PROBLEMS = 10
_SECTIONS = SETTINGS_OF | {"custom": CustomSettings}


@dataclass(frozen=True)
class Origin:
    """Where the validated data came from."""

    source: str  # what to call the config
    document: Document
    overrides: Mapping[str, Any]
    their_wording: Callable[[str], str] | None = None  # for a file of mlagents-learn's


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


def explain(error: ValidationError, model: type[BaseModel], origin: Origin) -> str:
    """One line per problem, which opens with the line or the override that caused it."""
    lines, of_the_config = [], _faults_of(model, origin.document.data)
    for problem in _without_inherited(error.errors())[:MOST_PROBLEMS]:
        parts = list(map(str, problem["loc"]))
        if problem["loc"] and isinstance(problem["loc"][-1], int):  # a value in a list
            parts.pop()
        # Pydantic puts the algorithm's name into the location, after the key.
        index = parts.index("algorithm") + 1 if "algorithm" in parts[:-1] else None
        algorithm = parts.pop(index) if index and parts[index] in _SECTIONS else None
        path = tuple(parts)
        where = _blame(origin, path, problem, _fault(problem) in of_the_config)
        if problem["type"] == "extra_forbidden":
            lines.append(where + _describe_unknown(path, model, algorithm, origin))
        else:
            reword = origin.their_wording or str
            lines.append(where + reword(describe_value(problem, ".".join(path))))
    return "\n".join(dict.fromkeys(lines))


def _blame(origin: Origin, path: KeyPath, problem: ErrorDetails, is_in_config: bool) -> str:
    """``is_in_config`` says that the config has this problem without the overrides too."""
    key = ".".join(path)
    if not path or any(_is_within(key, each) for each in origin.overrides):
        return ""  # the problem's own words name the override
    is_unknown = problem["type"] == "extra_forbidden" and not path[1:]
    if is_unknown and any(_is_within(each, key) for each in origin.overrides):
        return ""
    # An override that names no behaviour reaches them all.
    sections = [key, ".".join(path[2:])] if path[0] == "per_behavior" else [key]
    suspects = [
        each
        for each in origin.overrides
        if any(not section or _is_within(each, section) for section in sections)
    ]
    if not suspects and problem["type"] == "extra_forbidden" and "algorithm" in path:
        suspects = [each for each in origin.overrides if each.endswith("algorithm.name")]
    if is_in_config or not suspects:
        line = origin.document.line_of(path)
        return f"{origin.source}, line {line}: " if line else ""
    named = [each for each in suspects if each.rpartition(".")[2] in problem["msg"]]
    flags = " ".join(
        f"--set {each}={_as_typed(origin.overrides[each])}" for each in named or suspects
    )
    config = "the config" if origin.source in ("", "config") else origin.source
    return f"{flags} (with {config}): "


def _is_within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _as_typed(value: Any) -> str:
    return "null" if value is None else str(value)[:100]


def _fault(problem: ErrorDetails) -> tuple[Any, ...]:
    """What makes two problems the same one, whichever behaviour has them."""
    return problem["loc"][-1:], problem["msg"]


def _faults_of(model: type[BaseModel], config: Mapping[str, Any]) -> set[tuple[Any, ...]]:
    try:
        model.model_validate(migrate(config))
    except ValidationError as error:
        return set(map(_fault, error.errors()))
    return set()


def _without_inherited(problems: list[ErrorDetails]) -> list[ErrorDetails]:
    """Every behaviour repeats a fault in the run's own settings."""
    shared = {_fault(each) for each in problems if each["loc"][:1] != ("per_behavior",)}
    return [
        each
        for each in problems
        if each["loc"][:1] != ("per_behavior",) or _fault(each) not in shared
    ]


def _describe_unknown(
    path: KeyPath, model: type[BaseModel], algorithm: str | None, origin: Origin
) -> str:
    key = ".".join(path)[:100]
    if path[0] == "environment_parameters" and len(path) > 1:
        sibling = nearest(path[-1], keys_beside(model, path))
        return f"unknown setting '{key}'. Did you mean '{sibling}'?"
    data, theirs = origin.document.data, origin.their_wording is not None
    typed = next((each for each in origin.overrides if _is_within(each, ".".join(path))), None)
    key, owner, inner = typed[:100] if typed else key, None, path
    if path[0] == "per_behavior" and len(path) > 2:
        owner, inner, model = path[1], path[2:], BehaviorSettings
        key = key.replace("per_behavior", "behaviors", 1) if theirs and not typed else key
    if owners := [name for name in SETTINGS_OF if inner in setting_paths(model, [name])]:
        advice, chosen = "Remove it.", algorithm if algorithm in SETTINGS_OF else "this algorithm"
        if "algorithm.name" in origin.overrides and algorithm in SETTINGS_OF:
            advice = f"Remove it, or start from the preset '{algorithm}'."
        if algorithm == "auto":
            advice = (
                "Remove it, or name one of those. To change what auto chose for a run, resume with "
                f"--set auto_choices.BEHAVIOR.{'.'.join(inner)}=VALUE."
            )
        shown = ".".join(path)[:100].replace("per_behavior", "behaviors", theirs)
        return f"'{shown}' is not a setting of {chosen}, only of {', '.join(owners)}. {advice}"

    listed = section_at(data, ["per_behavior"])
    sections = [section_at(each, ["algorithm"]) for each in (data, *listed.values())]
    names = {algorithm_name(each) for each in sections if "name" in each} & SETTINGS_OF.keys()
    algorithms = [algorithm] if algorithm else sorted(names) or list(SETTINGS_OF)
    if typed and typed != ".".join(path):  # the rest of the key may tell more than its start
        rest = typed.split(".")
        if owner is None:  # as in behaviors.NAME.max_steps, against a config of ours
            owner = next((each for each in listed if f".{each}." in f".{typed}"), None)
            owner = owner or (rest[1] if rest[0] == "behaviors" and rest[2:] else None)
        inner = tuple(f".{typed}".partition(f".{owner}.")[2].split(".") if owner else rest)
    meant = key_meant(inner, algorithms, theirs, owner is not None, model)
    prefix = "" if owner is None else f"{'behaviors' if theirs else 'per_behavior'}.{owner}."
    return f"unknown setting '{key}'. Did you mean '{prefix}{meant}'?"


def key_meant(
    path: KeyPath,
    algorithms: Iterable[str],
    theirs: bool,
    of_a_behavior: bool,
    model: type[BaseModel] = RunSettings,
) -> str:
    """The nearest key in either tool's names, as a file of ours or of ``theirs`` calls it."""
    paths = setting_paths(BehaviorSettings if of_a_behavior else model, algorithms)
    ours = dict.fromkeys(map(".".join, paths))
    names = {
        key: THEIR_NAMES.get(key, key) if theirs and key not in FOLLOWERS else key for key in ours
    }
    for key, row in OUR_NAMES.items():
        if twin := next((each for each in row if each in ours), None):
            names.setdefault(key, key if theirs else twin)
    if (twin := "algorithm.temperature") in ours:  # the nearest that SAC has
        names.setdefault("hyperparameters.beta", names[twin])
    if "algorithm" in ours and not theirs:
        names |= dict.fromkeys(("hyperparameters", "network_settings"), "algorithm")

    def likeness(key: str) -> float:
        """The last name decides, so a key in the wrong section finds its home."""
        *section, name = key.split(".")
        same = 0.1 * (tuple(section) == path[:-1]) + 0.02 * len({*section} & {*path[:-1]})
        return _likeness(path[-1], name) + same - 0.001 * len(section)

    return names[max(names, key=likeness)]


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

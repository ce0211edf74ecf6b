"""Laying flags and ``--set`` over a config, by their dotted keys."""

import difflib
import logging
from collections.abc import Collection, Mapping
from typing import Any

from unity_rl.errors import InputError
from unity_rl.settings.algorithms import SETTINGS_OF, algorithm_name
from unity_rl.settings.explaining import is_typo, setting_paths
from unity_rl.settings.parameters import Parameter, SamplerParameters
from unity_rl.settings.run import OFF_BY_DEFAULT, BehaviorSettings, RunSettings
from unity_rl.settings.yaml_text import KeyPath, assign, section_at

logger = logging.getLogger(__name__)


def key_path(key: str) -> KeyPath:
    """The name of a behaviour, a parameter or a sensor may hold dots of its own."""
    section, _, rest = key.partition(".")
    if rest and section == "renamed_sensors":
        return section, rest
    if rest and section in ("environment_parameters", "per_behavior"):
        parts = rest.split(".")
        end = (_end_of_behavior if section == "per_behavior" else _end_of_parameter)(parts)
        return section, ".".join(parts[:end]), *parts[end:]
    return tuple(key.split("."))


def apply_overrides(data: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Each beats the config for every behaviour, unless another override names that behaviour."""
    values = {_path_in(data, key): value for key, value in overrides.items()}
    given = [path[1] for path in values if path[0] == "environment_parameters" and path[1:]]
    _refuse_misspelt_parameters(given, section_at(data, ["environment_parameters"]))
    for path, value in values.items():
        assign(data, path, value)
    for name, own in section_at(data, ["per_behavior"]).items():
        named = [path[2:] for path in values if path[:2] == ("per_behavior", name) and path[2:]]
        # The algorithm comes first, since it decides which other settings there are.
        for path in sorted(values, key=lambda each: each != ("algorithm", "name")):
            is_shadowed = any(path[: len(each)] == each[: len(path)] for each in named)
            is_shared = path[0] in BehaviorSettings.model_fields and isinstance(own, dict)
            if is_shared and not is_shadowed and _must_assign(data, name, path):
                assign(own, path, values[path])


def _must_assign(data: dict[str, Any], name: str, path: KeyPath) -> bool:
    """Whether this behaviour has the setting, and would not inherit the run's value of it."""
    own = data["per_behavior"][name]
    if path == ("initialize_from",):  # a behaviour's own picks what the other run cannot give it
        if own.get("initialize_from") and data["initialize_from"]:
            logger.info("'%s' keeps its own initialize_from, %s.", name, own["initialize_from"])
        return False
    if path[-1] in section_at(own, path[:-1]):
        return True
    section = section_at(own, ["algorithm"])
    algorithm = algorithm_name(section)
    inherits = "name" not in section or algorithm == algorithm_name(section_at(data, ["algorithm"]))
    if path[0] != "algorithm" or inherits:
        return False
    has_setting = path in setting_paths(
        BehaviorSettings, [algorithm if algorithm in SETTINGS_OF else "custom"]
    )
    is_off = len(path) > 2 and path[1] in OFF_BY_DEFAULT and section.get(path[1]) is None
    if is_off or not has_setting:
        logger.warning(
            "'%s' has no effect on '%s': its algorithm, %s, has no %s.",
            *(".".join(path), name, algorithm, path[1]),
        )
    return has_setting and not is_off


def _path_in(data: dict[str, Any], key: str) -> KeyPath:
    path = key_path(key)
    for end in range(1, len(path) - 1):  # a key that the config has, such as an algorithm's option
        if (rest := ".".join(path[end:])) in section_at(data, path[:end]):
            return (*path[:end], rest)
    return path


def _refuse_misspelt_parameters(given: Collection[str], known: Collection[str]) -> None:
    """A scene ignores a parameter that it does not read, so nothing else would catch the slip."""
    others = {str(name).casefold(): name for name in known if name not in given}
    for name in (each for each in given if each not in known):
        close = [
            others[each] for each in difflib.get_close_matches(name.casefold(), others, 3, 0.7)
        ]
        meant = next((each for each in close if is_typo(name, each)), None)
        parameter, _, key = name.rpartition(".")
        if parameter in others.values() and key in SamplerParameters.model_fields:
            meant = f"{parameter}.sampler_parameters.{key}"
        if meant:
            raise InputError(
                f"The config has no parameter '{name}'. Did you mean '{meant}'? If the scene "
                "really reads both, set both, or list the new one in the config."
            )
        if close:
            logger.warning("'%s' is a new parameter. Did you mean '%s'?", name, close[0])


def _end_of_parameter(parts: list[str]) -> int:
    ends = (end for end in range(1, len(parts)) if parts[end] in Parameter.model_fields)
    return next(ends, len(parts))


def _end_of_behavior(parts: list[str]) -> int:
    """At a behaviour's first setting, or else at what looks like a misspelt or misplaced one."""
    for end in range(1, len(parts)):
        if parts[end] in BehaviorSettings.model_fields:
            return end
    words = {path[-1] for path in setting_paths(RunSettings)}
    ends = (
        end for end in range(1, len(parts)) if difflib.get_close_matches(parts[end], words, 1, 0.8)
    )
    return next(ends, len(parts))

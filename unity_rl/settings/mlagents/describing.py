"""Our settings as a file of ``mlagents-learn``, which gives the same settings when it is read."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from unity_rl.errors import InputError
from unity_rl.settings.algorithms import MLAGENTS_TRAINERS
from unity_rl.settings.loading import LoadedConfig, load_settings, read_quietly
from unity_rl.settings.mlagents import schema
from unity_rl.settings.mlagents.names import (
    FOLLOWERS,
    OF_A_BEHAVIOR,
    OF_THE_RUN,
    THEIR_NAMES,
    VISUAL_ENCODERS,
)
from unity_rl.settings.run import BehaviorSettings, RunSettings
from unity_rl.settings.yaml_text import KeyPath, assign, dotted, parse_yaml, section_at, to_yaml

PARTS = ("memory", "curiosity", "rnd", "gail", "behavioral_cloning", "self_play")
_ENCODERS = {ours: theirs for theirs, ours in VISUAL_ENCODERS.items()}
_NOT_FOR_TOOLS = ("_path", "save_replay_buffer")  # paths are private, and only its SAC has that key
_NO_LIMIT = ("seed", "max_lifetime_restarts", "restarts_rate_limit_n")  # which they write as -1

logger = logging.getLogger(__name__)


def suits_mlagents(settings: RunSettings) -> bool:
    """Whether they are like those of that tool's files, as ``as_mlagents_file`` needs."""
    names = (each.algorithm.name for each in settings.every_behavior)
    return settings.mlagents_logs and all(name in MLAGENTS_TRAINERS for name in names)


def as_mlagents_file(settings: RunSettings) -> dict[str, Any]:
    """What their keys cannot say is added in our names."""
    data = settings.model_dump(mode="json")
    file: dict[str, Any] = {}
    if not settings.listed_behaviors_only:
        file["default_settings"] = _behavior(data, data)
    file["behaviors"] = {name: _behavior(own, data) for name, own in data["per_behavior"].items()}
    file |= _renamed(data, OF_THE_RUN)
    if settings.kind == "editor":  # whose port is not the file's base_port
        file["env_settings"] |= {"env_path": None, "base_port": None}
    file["environment_parameters"] = data["environment_parameters"]

    def read_back() -> dict[str, Any]:
        return load_settings(read_quietly(file)).model_dump(mode="json")

    for path, value in differences(read_back(), data | {"per_behavior": {}}):
        if path[0] not in (*BehaviorSettings.model_fields, "per_behavior"):
            _add(file, path, value)
        elif path[0] != "per_behavior" and "default_settings" in file:
            _add(file["default_settings"], path, value)
    for path, value in differences(read_back()["per_behavior"], data["per_behavior"]):
        _add(file["behaviors"][path[0]], path[1:], value)
    return file


def behaviors_section(settings: RunSettings, names: Iterable[str]) -> dict[str, Any]:
    """For ML-Agents' tools: of any algorithm, the settings that mlagents-learn has a key for."""
    keys = {key: ours for key, ours in OF_A_BEHAVIOR.items() if not key.endswith(_NOT_FOR_TOOLS)}
    own = {name: settings.for_behavior(name).model_dump(mode="json") for name in sorted(names)}
    return {"behaviors": {name: _renamed(each, keys) for name, each in own.items()}}


def warn_of_edited_description(config: LoadedConfig) -> None:
    """Users of mlagents-learn expect a run's ``behaviors`` to be its settings."""
    if not (config.path and isinstance(config.description, dict)):
        return
    try:
        true = behaviors_section(load_settings(config), map(str, config.description))
    except InputError:  # which is reported when the config is used
        return
    used = dotted(parse_yaml(to_yaml(true), config.source).data.items())  # as it would be read
    for key, value in dotted([("behaviors", config.description)]).items():
        if value != used.get(key):
            inner = next((each for each in OF_A_BEHAVIOR if key.endswith(f".{each}")), "")
            logger.warning(
                "%s: '%s: %s' has no effect, since 'behaviors' there only describes the run. The "
                "settings are above it%s.",
                *(config.source, key, value),
                f", where this one is '{OF_A_BEHAVIOR[inner][0]}'" if inner else "",
            )


def differences(old: Any, new: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The values of ``new`` that ``old`` lacks, by path. Another algorithm comes whole."""
    if isinstance(old, dict) and isinstance(new, dict) and old.get("name") == new.get("name"):
        for key, value in new.items():
            yield from differences(old.get(key), value, (*path, key))
    elif old != new:
        yield path, new


def _behavior(own: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    kind = own["algorithm"]["name"]
    behavior = _renamed(own, OF_A_BEHAVIOR)
    known = schema.HYPERPARAMETERS[kind].model_fields
    given = behavior["hyperparameters"]
    behavior["hyperparameters"] = {key: given[key] for key in given if key in known}
    if own["initialize_from"] == run["initialize_from"]:
        behavior.pop("init_path", None)
    return behavior


def _renamed(data: dict[str, Any], names: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    theirs: dict[str, Any] = {}
    for key, row in names.items():
        paths = (each.split(".") for each in row)
        found = [
            section_at(data, x[:-1])[x[-1]] for x in paths if x[-1] in section_at(data, x[:-1])
        ]
        name = key.rpartition(".")[2]
        if not found or name in ("encoding_size", "even_checkpoints"):
            continue
        value = _their_value(name, found[0])
        if value is not None or name in PARTS:  # or it would inherit that part
            assign(theirs, key, {} if isinstance(value, dict) and name != "self_play" else value)
    return theirs


def _their_value(name: str, value: Any) -> Any:
    if name in ("hidden_units", "num_layers"):
        return (value[0] if name == "hidden_units" else len(value)) if value else None
    if name == "self_play" and value:  # it has no fixed opponents, and their paths are private
        return {key: each for key, each in value.items() if not key.startswith("fixed_")}
    if name == "no_graphics":
        return value is False
    if name == "vis_encode_type":
        return _ENCODERS.get(value, value)
    if name == "gamma" and value == "shared":
        return None
    return -1 if value is None and name in _NO_LIMIT else value


def _add(section: dict[str, Any], path: KeyPath, value: Any) -> None:
    """In place of their key for it, which could not hold this value."""
    if (key := ".".join(path)) not in FOLLOWERS:
        *parents, name = THEIR_NAMES.get(key, key).split(".")
        for each in (name, "num_layers") if name == "hidden_units" else (name,):
            section_at(section, parents).pop(each, None)
    assign(section, path, value)

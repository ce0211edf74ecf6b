"""Bringing the files of ML-Agents 0.18 and earlier to the present layout. Keys keep their lines."""

from collections.abc import Mapping
from typing import Any

from unity_rl.errors import InputError
from unity_rl.settings.explaining import nearest
from unity_rl.settings.mlagents import schema
from unity_rl.settings.mlagents.schema import Reader
from unity_rl.settings.parameters import Lesson
from unity_rl.settings.yaml_text import Document, KeyPath

_HYPERPARAMETERS = {key for each in schema.HYPERPARAMETERS.values() for key in each.model_fields}
_PLACE_OF_FLAT_KEY: dict[str, KeyPath] = {
    **{key: (key,) for key in schema.Behavior.model_fields},
    **{key: ("hyperparameters", key) for key in _HYPERPARAMETERS},
    **{key: ("network_settings", key) for key in schema.Network.model_fields},
    "trainer": ("trainer_type",),
    "gamma": ("reward_signals", "extrinsic", "gamma"),
    "pretraining": ("behavioral_cloning",),
}
# A switch, the section that it turns on, and the flat keys that go there.
_SWITCHES: dict[str, tuple[KeyPath, dict[str, str]]] = {
    "use_recurrent": (
        ("network_settings", "memory"),
        {"sequence_length": "sequence_length", "memory_size": "memory_size"},
    ),
    "use_curiosity": (
        ("reward_signals", "curiosity"),
        {"curiosity_strength": "strength", "curiosity_enc_size": "encoding_size"},
    ),
}
_SWITCHED_KEYS = [key for switch, (_, keys) in _SWITCHES.items() for key in (switch, *keys)]
_CURRICULUM_KEYS = ("measure", "thresholds", "min_lesson_length", "signal_smoothing", "parameters")


def is_flat(data: Mapping[str, Any]) -> bool:
    """Before 0.17, behaviours stood at the top of the file, beside one named ``default``."""
    sections = {name: each for name, each in data.items() if isinstance(each, Mapping)}
    return "default" in sections or any(
        "trainer" in each for name, each in sections.items() if name != "behaviors"
    )


def modernize(reader: Reader) -> Document:
    old = reader.document
    if is_flat(old.data):
        return _from_flat(reader)
    new = Document(dict(old.data), dict(old.lines))
    parameters = new.data.get("environment_parameters")
    if isinstance(parameters, Mapping):
        new.data["environment_parameters"] = {
            name: _without_lesson_headings(each) for name, each in parameters.items()
        }
    for key, convert in (("parameter_randomization", _add_samplers), ("curriculum", _add_lessons)):
        if sections := new.data.pop(key, None):
            convert(reader, _section(reader, sections, (key,)), new)
    return new


def _from_flat(reader: Reader) -> Document:
    old, new = reader.document, Document({}, {})
    sections = {name: _section(reader, each or {}, (name,)) for name, each in old.data.items()}
    for name, own in sections.items():
        # One level deep, so a behaviour's reward_signals replace the default ones whole.
        flat = {**sections.get("default", {}), **own}
        origins = {key: (name if key in own else "default", key) for key in flat}
        top = ("default_settings",) if name == "default" else ("behaviors", name)
        _put(new, top, {}, old, (name,))
        # Only reward_signals can take the scene's reward away. use_curiosity adds to it.
        _put(new, (*top, "reward_signals", "extrinsic"), {}, old, (name,))
        kind = str(flat.get("trainer", "ppo")).lower()
        known = schema.HYPERPARAMETERS.get(kind, schema.PPO).model_fields
        if "gamma" not in own and _has_gamma(flat.get("reward_signals")):
            flat.pop("gamma", None)
        for key, value in sorted(flat.items(), key=lambda item: item[0] == "gamma"):
            if key in _HYPERPARAMETERS and key not in known:
                if key in own:
                    reader.warn(origins[key], f"'{key}' has no effect on this trainer.")
            elif key in _PLACE_OF_FLAT_KEY:
                _put(new, top + _PLACE_OF_FLAT_KEY[key], value, old, origins[key])
            elif key not in _SWITCHED_KEYS:
                match = nearest(key, [*_PLACE_OF_FLAT_KEY, *_SWITCHED_KEYS])
                reader.warn(origins[key], f"unknown setting '{key}'. The nearest is '{match}'.")
        for switch, (place, keys) in _SWITCHES.items():
            if str(flat.get(switch)).lower() in ("true", "yes", "on", "1"):
                section = {renamed: flat[key] for key, renamed in keys.items() if key in flat}
                _put(new, top + place, section, old, origins[switch])
    return new


def _has_gamma(signals: Any) -> bool:
    extrinsic = signals.get("extrinsic") if isinstance(signals, Mapping) else None
    return isinstance(extrinsic, Mapping) and "gamma" in extrinsic


def _add_samplers(reader: Reader, samplers: Mapping[str, Any], new: Document) -> None:
    for name, sampler in samplers.items():
        origin = ("parameter_randomization", name)
        if name == "resampling-interval":
            reader.warn(origin, f"'{name}' has no effect: the scene draws at every read.")
            continue
        given = dict(_section(reader, sampler, origin))
        if "sampler-type" in given:
            kind = str(given.pop("sampler-type")).replace("_", "")
            given = {"sampler_type": kind, "sampler_parameters": given}
        _put(new, ("environment_parameters", name), given, reader.document, origin)


def _add_lessons(reader: Reader, curricula: Mapping[str, Any], new: Document) -> None:
    for behavior, curriculum in curricula.items():
        origin: KeyPath = ("curriculum", behavior)
        given = _section(reader, curriculum, origin)
        for key in given.keys() - set(_CURRICULUM_KEYS):
            match = nearest(key, _CURRICULUM_KEYS)
            reader.warn((*origin, key), f"unknown setting '{key}'. The nearest is '{match}'.")
        thresholds = given.get("thresholds") or []
        criteria = {
            "behavior": behavior,
            "measure": given.get("measure", "reward"),
            "min_lesson_length": given.get("min_lesson_length", 1),
            "signal_smoothing": given.get("signal_smoothing", False),
        }
        origin = (*origin, "parameters")
        for name, values in _section(reader, given.get("parameters"), origin).items():
            are_lists = isinstance(values, list) and isinstance(thresholds, list)
            if not are_lists or len(values) != len(thresholds) + 1:
                raise InputError(
                    f"{reader.where((*origin, name))}'{name}' must be a list with one value more "
                    "than there are thresholds."
                )
            lessons = [{"name": f"Lesson{n}", "value": value} for n, value in enumerate(values)]
            for lesson, threshold in zip(lessons, thresholds, strict=False):
                lesson["completion_criteria"] = criteria | {"threshold": threshold}
            place = ("environment_parameters", name)
            _put(new, place, {"curriculum": lessons}, reader.document, (*origin, name))


def _without_lesson_headings(parameter: Any) -> Any:
    """Unity's own converter writes each lesson under a key, ``Lesson0`` and so on."""
    lessons = parameter.get("curriculum") if isinstance(parameter, Mapping) else None
    if not isinstance(lessons, list):
        return parameter

    def unwrapped(lesson: Any) -> Any:
        is_heading = isinstance(lesson, Mapping) and len(lesson) == 1
        has_heading = is_heading and not lesson.keys() & Lesson.model_fields.keys()
        return next(iter(lesson.values())) if has_heading else lesson

    return {**parameter, "curriculum": list(map(unwrapped, lessons))}


def _section(reader: Reader, value: Any, path: KeyPath) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        key = ".".join(path)
        raise InputError(f"{reader.where(path)}'{key}' must be a section with settings under it.")
    return value


def _put(new: Document, place: KeyPath, value: Any, old: Document, origin: KeyPath) -> None:
    section = new.data
    for key in place[:-1]:
        inner = section.get(key)  # copied, since behaviours share what they inherit
        section[key] = section = dict(inner) if isinstance(inner, Mapping) else {}
    section[place[-1]] = value
    for path, line in old.lines.items() if isinstance(value, Mapping) and value else ():
        if path[: len(origin)] == origin:
            new.lines[place + path[len(origin) :]] = line
    if origin in old.lines:
        new.lines[place] = old.lines[origin]

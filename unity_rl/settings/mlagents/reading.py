"""Reading an ``mlagents-learn`` file, in its own names.

A file of ML-Agents 0.18 or earlier is brought to the present layout, and its keys keep their lines.
"""

import copy
import functools
import itertools
import logging
import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from unity_rl.errors import InputError
from unity_rl.settings.explaining import (
    MOST_PROBLEMS,
    describe_value,
    keys_beside,
    nearest,
    setting_paths,
)
from unity_rl.settings.mlagents import schema
from unity_rl.settings.mlagents.names import THEIR_NAMES
from unity_rl.settings.parameters import Lesson
from unity_rl.settings.run import BehaviorSettings, RunSettings
from unity_rl.settings.yaml_text import Document, KeyPath, section_at

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=BaseModel)

DEFAULTS: KeyPath = ("default_settings",)
# Settings of our own, which may be written in their file.
OURS_IN_A_BEHAVIOR = BehaviorSettings.model_fields.keys() - schema.Behavior.model_fields.keys()
_OURS_AT_THE_TOP = RunSettings.model_fields.keys() - {
    *("environment_parameters", "per_behavior", "format_version")
}
# No config of ours has any of these.
_MLAGENTS_SECTIONS = schema.File.model_fields.keys() - {"environment_parameters", "debug"}
# Where mlagents-learn passes over a key that it does not know.
_LENIENT = (
    *("network_settings", "memory", "self_play", "behavioral_cloning"),
    *("torch_settings", "completion_criteria"),
)
_HYPERPARAMETERS = {key for each in schema.HYPERPARAMETERS.values() for key in each.model_fields}
PLACE_OF_FLAT_KEY: dict[str, KeyPath] = {
    **{key: (key,) for key in (*schema.Behavior.model_fields, *sorted(OURS_IN_A_BEHAVIOR))},
    **{key: ("hyperparameters", key) for key in _HYPERPARAMETERS},
    **{key: ("network_settings", key) for key in schema.Network.model_fields},
    "trainer": ("trainer_type",),
    "gamma": ("reward_signals", "extrinsic", "gamma"),
    "pretraining": ("behavioral_cloning",),
}
# A switch, the section that it turns on, and the flat keys that go there.
_FLAT_SWITCHES: dict[str, tuple[KeyPath, dict[str, str]]] = {
    "use_recurrent": (
        ("network_settings", "memory"),
        {"sequence_length": "sequence_length", "memory_size": "memory_size"},
    ),
    "use_curiosity": (
        ("reward_signals", "curiosity"),
        {"curiosity_strength": "strength", "curiosity_enc_size": "encoding_size"},
    ),
}
SWITCHED_KEYS = [key for switch, (_, keys) in _FLAT_SWITCHES.items() for key in (switch, *keys)]
_OLD_SWITCHES = {
    "load_model": "is read as 'resume', its newer name",
    "train_model": "is not needed, since training is the default",
}
_CURRICULUM_KEYS = ("measure", "thresholds", "min_lesson_length", "signal_smoothing", "parameters")


class Switches(NamedTuple):
    """How a run is to start. They are arguments of ``train``, but their files can hold them."""

    resume: bool = False
    force: bool = False
    inference: bool = False


class Reader:
    """Checks parts of one file against the schema, and reports on them by line."""

    def __init__(self, document: Document, source: str, quiet: bool = False) -> None:
        self.document = document
        self.edits: dict[KeyPath, str] = {}  # the keys that --set has changed, and its words
        self.old_names: dict[KeyPath, str] = {}  # of keys that the present layout has moved
        self._source = source
        self._quiet = quiet
        self._said: set[str] = set()

    def where(self, path: KeyPath) -> str:
        lines = self.document.lines
        inherited = ("default_settings", *path[2:])
        is_in_behavior = len(path) > 2 and path[0] == "behaviors"
        if is_in_behavior and path not in lines and inherited in lines:
            path = inherited
        for edited, words in self.edits.items():
            is_new = path not in lines and path[:-1] == edited[: len(path) - 1]
            if edited == path[: len(edited)] or (is_new and path[:-1] not in lines):
                return f"{words}: "
        line = self.document.line_of(path)
        return f"{self._source}, line {line}: " if line else f"{self._source}: "

    def warn(self, path: KeyPath, text: str) -> None:
        self.say(logging.WARNING, self.where(path) + text)

    def say(self, level: int, message: str) -> None:
        """Once, though every behaviour may inherit a key, and a file be translated again."""
        if message not in self._said and not self._quiet:
            logger.log(level, "%s", message)
        self._said.add(message)

    def speak_up(self) -> None:
        """From now on, say what has not come up before."""
        self._quiet = False

    def warn_of_repeats(self) -> None:
        for line, key in self.document.repeats:
            text = f"'{key}' is set twice, and this line is the one used."
            self.say(logging.WARNING, f"{self._source}, line {line}: {text}")

    def read(self, model: type[Model], data: Any, place: KeyPath) -> Model:
        try:
            return model.model_validate(data)
        except ValidationError as error:
            problems = error.errors()
        data, refusals = copy.deepcopy(data), []
        for problem in problems:
            inner = tuple(map(str, problem["loc"]))
            path = place + inner
            if problem["type"] != "extra_forbidden":
                key = self.old_names.get(path, ".".join(path))
                refusals.append(self.where(path) + describe_value(problem, key))
                continue
            ours = {schema.File: _OURS_AT_THE_TOP, schema.Behavior: OURS_IN_A_BEHAVIOR}.get(model)
            siblings = keys_beside(model, inner) + sorted(ours if ours and not inner[1:] else ())
            unknown = _describe_unknown(path[-1], siblings)
            section = functools.reduce(operator.getitem, problem["loc"][:-1], data)
            if _is_lenient(path, section):
                self.warn(path, f"{unknown} It is left out, as mlagents-learn leaves it out.")
                del section[problem["loc"][-1]]
            else:
                refusals.append(self.where(path) + unknown)
        if len(refusals) == len(problems):  # or some may have followed from the keys now gone
            raise InputError("\n".join([*dict.fromkeys(refusals)][:MOST_PROBLEMS]))
        return self.read(model, data, place)


@dataclass(frozen=True)
class MLAgentsFile:
    """Its behaviours are still plain data, so that overrides can edit them."""

    reader: Reader
    sections: schema.File
    switches: Switches
    behaviors: dict[str, dict[str, Any]]
    inherited: dict[str, Any] | None  # what those fall back on
    unlisted: dict[str, Any]  # the behaviour that gives the run's own settings
    unlisted_place: KeyPath
    ours: dict[KeyPath, dict[str, Any]]  # settings in our names, by the place that holds them
    written: Document  # in the layout of its own release

    @property
    def is_flat(self) -> bool:
        return _is_flat(self.written.data)

    def trainers(self, place: KeyPath | None = None) -> list[str]:
        """Those of the behaviour at this place, or else of all."""
        named = self.behaviors.get(place[1]) if place and place[1:] else None
        behaviors = [self.unlisted, *self.behaviors.values()] if named is None else [named]
        kinds = {trainer_of((self.inherited or {}) | each) for each in behaviors}
        return [each for each in schema.HYPERPARAMETERS if each in kinds] or ["ppo"]


def trainer_of(behavior: Mapping[str, Any]) -> str:
    return str(behavior.get("trainer_type", "ppo")).lower()


def without_team(name: str) -> str:
    return re.sub(r"\?team=-?\d+$", "", name)


def is_written(section: Any, path: KeyPath) -> bool:
    """Whether the section has this key, or turns off the part that would hold it."""
    if not path or not isinstance(section, Mapping):
        return True
    return path[0] in section and is_written(section[path[0]], path[1:])


def is_written_by_us(data: Mapping[str, Any]) -> bool:
    """A run's configuration.yaml, whose ``behaviors`` only describe it to ML-Agents' tools."""
    return {"format_version", "per_behavior"} <= data.keys()


def is_mlagents_file(data: Mapping[str, Any]) -> bool:
    if is_written_by_us(data):
        return False
    if _MLAGENTS_SECTIONS & data.keys() or _is_flat(data):
        return True
    if (data.keys() - schema.File.model_fields.keys()) & RunSettings.model_fields.keys():
        return False
    return any(  # 'behaviors' is misspelt, or left out
        isinstance(inner, Mapping) and {"trainer_type", "hyperparameters"} & inner.keys()
        for section in data.values()
        if isinstance(section, Mapping)
        for inner in (section, *section.values())
    )


def read_mlagents_file(document: Document, source: str, quiet: bool = False) -> MLAgentsFile:
    reader = Reader(document, source, quiet)
    reader.warn_of_repeats()
    reader.document = in_present_layout(reader)
    return read_sections(reader, document)


def read_sections(reader: Reader, written: Document) -> MLAgentsFile:
    """From the reader's document, which has the present layout."""
    ours: dict[KeyPath, dict[str, Any]] = {}

    def theirs(place: KeyPath, section: dict[str, Any] | None) -> dict[str, Any]:
        names = OURS_IN_A_BEHAVIOR if place else _OURS_AT_THE_TOP
        ours[place] = {key: each for key, each in (section or {}).items() if key in names}
        return {key: each for key, each in (section or {}).items() if key not in names}

    sections = reader.read(schema.File, theirs((), reader.document.data), ())
    unlisted = theirs(DEFAULTS, sections.default_settings)
    behaviors = {name: theirs(("behaviors", name), x) for name, x in sections.behaviors.items()}
    # In the flat layout, each behaviour has already taken what it inherits.
    inherited = None if _is_flat(written.data) or sections.default_settings is None else unlisted
    place = DEFAULTS
    if sections.default_settings is None and behaviors:
        first = next(iter(behaviors))
        place, unlisted = ("behaviors", first), behaviors[first] | {"init_path": None}
    switches = _switches(reader, sections)
    return MLAgentsFile(
        reader, sections, switches, behaviors, inherited, unlisted, place, ours, written
    )


def _switches(reader: Reader, file: schema.File) -> Switches:
    given = file.checkpoint_settings
    for key, text in _OLD_SWITCHES.items():
        if getattr(given, key):
            reader.warn(("checkpoint_settings", key), f"'{key}' {text}.")
    if file.debug:
        reader.warn(("debug",), "'debug' has no effect in a file. Add --debug to the command.")
    resume = given.resume or given.load_model
    return Switches(resume, given.force and not resume, given.inference)


def _describe_unknown(key: str, siblings: list[str]) -> str:
    if key == "per_behavior":
        return "in this file, write the settings of each behaviour under 'behaviors'."
    homes = list(dict.fromkeys(_homes(key)))
    if not homes and (name := THEIR_NAMES.get(f"algorithm.{key}")):
        return f"unknown setting '{key}'. In this file, that is '{name}'."
    homes = homes or [
        f"under {path[0]}" for path in sorted({*setting_paths(RunSettings)}) if path[1:] == (key,)
    ]
    elsewhere = f" It belongs {' or '.join(homes)}." if homes else ""
    return (
        f"unknown setting '{key[:100]}'.{elsewhere} The nearest here is '{nearest(key, siblings)}'."
    )


def _homes(key: str) -> Iterator[str]:
    for name, model in schema.HYPERPARAMETERS.items():
        if key in model.model_fields and name != "poca":
            yield f"under the hyperparameters of {name}"
    for top, model_of_top in (("a behaviour", schema.Behavior), ("the file's top", schema.File)):
        for path in setting_paths(model_of_top):
            if path[-1] == key and len(path) <= 3 and "network_settings" not in path[1:-1]:
                yield f"under {'.'.join(path[:-1]) or top}"


def _is_lenient(path: KeyPath, section: dict[str, Any]) -> bool:
    beside_a_sampler = path[0] == "environment_parameters" and (
        len(path) == 3 or path[-2] == "value"
    )
    if beside_a_sampler:
        return "curriculum" in section or {"sampler_type", "sampler_parameters"} <= section.keys()
    return len(path) > 1 and path[-2] in _LENIENT


def _is_flat(data: Mapping[str, Any]) -> bool:
    """Before 0.17, behaviours stood at the top of the file, beside one named ``default``."""
    names = data.keys() - RunSettings.model_fields.keys() - {"behaviors"}
    return any(
        name == "default" or "trainer" in data[name]
        for name in names
        if isinstance(data[name], Mapping)
    )


def in_present_layout(reader: Reader) -> Document:
    old = reader.document
    if _is_flat(old.data):
        return _from_flat(reader)
    new = Document(dict(old.data), dict(old.lines))
    parameters = new.data.get("environment_parameters")
    if isinstance(parameters, Mapping):
        new.data["environment_parameters"] = {
            name: _without_lesson_headings(each) for name, each in parameters.items()
        }
    for key, convert in (("parameter_randomization", add_samplers), ("curriculum", add_lessons)):
        if sections := new.data.pop(key, None):
            convert(reader, _section(reader, sections, (key,)), new)
    return new


def _from_flat(reader: Reader) -> Document:
    old, new = reader.document, Document({}, {})
    sections = {}
    for name, each in old.data.items():
        if name in RunSettings.model_fields:
            _put(new, (name,), each, old, (name,))
        else:
            sections[name] = _section(reader, each or {}, (name,))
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
            elif key in PLACE_OF_FLAT_KEY:
                _put(new, top + PLACE_OF_FLAT_KEY[key], value, old, origins[key])
            elif key not in SWITCHED_KEYS:
                match = nearest(key, [*PLACE_OF_FLAT_KEY, *SWITCHED_KEYS])
                reader.warn(origins[key], f"unknown setting '{key}'. The nearest is '{match}'.")
        for switch, (place, keys) in _FLAT_SWITCHES.items():
            if str(flat.get(switch)).lower() in ("true", "yes", "on", "1"):
                section = {renamed: flat[key] for key, renamed in keys.items() if key in flat}
                _put(new, top + place, section, old, origins[switch])
    return new


def _has_gamma(signals: Any) -> bool:
    extrinsic = signals.get("extrinsic") if isinstance(signals, Mapping) else None
    return isinstance(extrinsic, Mapping) and "gamma" in extrinsic


def add_samplers(reader: Reader, samplers: Mapping[str, Any], new: Document) -> None:
    for name, sampler in samplers.items():
        origin = ("parameter_randomization", name)
        if name == "resampling-interval":
            reader.warn(origin, f"'{name}' has no effect: each read by the scene gets a new value.")
            continue
        given = dict(_section(reader, sampler, origin))
        if not {"sampler-type", "sampler_type"} & given.keys():
            raise InputError(
                f"{reader.where(origin)}'{name}' needs a sampler-type: uniform, gaussian or "
                "multirange_uniform."
            )
        if "sampler-type" in given:
            kind = str(given.pop("sampler-type") or "").replace("_", "")
            reader.old_names["environment_parameters", name, "sampler_type"] = "sampler-type"
            given = {"sampler_type": kind, "sampler_parameters": given}
        _put(new, ("environment_parameters", name), given, reader.document, origin)


def add_lessons(
    reader: Reader, curricula: Mapping[str, Any], new: Document, own_file: bool = False
) -> None:
    """Releases that had a file for curricula needed every key, and reset the scene at a change."""
    for behavior, curriculum in curricula.items():
        origin: KeyPath = ("curriculum", behavior)
        given = _section(reader, curriculum, origin)
        for key in given.keys() - set(_CURRICULUM_KEYS):
            match = nearest(key, _CURRICULUM_KEYS)
            reader.warn((*origin, key), f"unknown setting '{key}'. The nearest is '{match}'.")
        for key in (each for each in _CURRICULUM_KEYS if own_file and each not in given):
            raise InputError(f"{reader.where(origin)}'{key}' of '{behavior}' is missing. Add it.")
        thresholds = given.get("thresholds") or []
        criteria = {
            "behavior": without_team(behavior),
            "measure": given.get("measure", "reward"),
            "min_lesson_length": given.get("min_lesson_length", 1),
            "signal_smoothing": given.get("signal_smoothing", False),
            "require_reset": own_file,
        }
        lines, top = reader.document.lines, origin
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
            if section_at(new.data, place).get("curriculum"):
                reader.warn((*origin, name), f"two curricula set '{name}', and this one is used.")
            _put(new, place, {"curriculum": lessons}, reader.document, (*origin, name))
            for number, key in itertools.product(range(len(thresholds)), (*criteria, "threshold")):
                old = "thresholds" if key == "threshold" else key
                moved = (*place, "curriculum", str(number), "completion_criteria", key)
                reader.old_names[moved] = old
                if line := lines.get((*top, old)):
                    new.lines[moved] = line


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

"""Overrides in the names of ``mlagents-learn``. Each acts as an edit of its file."""

import copy
import difflib
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from unity_rl.errors import InputError
from unity_rl.settings.explaining import is_typo, key_meant, setting_paths
from unity_rl.settings.mlagents import schema
from unity_rl.settings.mlagents.names import OUR_NAMES
from unity_rl.settings.mlagents.reading import (
    DEFAULTS,
    OURS_IN_A_BEHAVIOR,
    PLACE_OF_FLAT_KEY,
    SWITCHED_KEYS,
    MLAgentsFile,
    in_present_layout,
    is_written,
    read_sections,
    trainer_of,
    without_team,
)
from unity_rl.settings.run import BehaviorSettings, RunSettings
from unity_rl.settings.yaml_text import Document, KeyPath, assign, copied, section_at

_SECTIONS = ("env_settings", "engine_settings", "checkpoint_settings", "torch_settings")
_OF_A_BEHAVIOR = {
    *setting_paths(schema.Behavior),
    *(("hyperparameters", key) for x in schema.HYPERPARAMETERS.values() for key in x.model_fields),
}
_FLAT_KEYS = {*PLACE_OF_FLAT_KEY, *SWITCHED_KEYS}


class Edit(NamedTuple):
    # A behaviour, the defaults, () for the file's top, or None for all behaviours.
    place: KeyPath | None
    path: KeyPath  # within that place


def parse_edit(file: MLAgentsFile, key: str) -> Edit | None:
    """None for a key in our names. One that both formats have, such as max_steps, is ours."""
    first, _, rest = key.partition(".")
    firsts = {*schema.Behavior.model_fields, *(_FLAT_KEYS if file.is_flat else ())}
    place: KeyPath | None
    if first in RunSettings.model_fields:
        return None
    if first in _SECTIONS or key == "behaviors":
        return Edit((), tuple(key.split(".")))
    if first == "default_settings" or (file.is_flat and first == "default"):
        place = DEFAULTS
    elif first in firsts:
        place, rest = None, key
    elif first == "behaviors" or (file.is_flat and rest and not _is_misspelt_section(file, first)):
        parts = (rest if first == "behaviors" else key).split(".")
        end = _end_of_name(file, parts, firsts | OURS_IN_A_BEHAVIOR)
        place, rest = ("behaviors", _as_listed(file, ".".join(parts[:end]))), ".".join(parts[end:])
    else:
        return None
    path = tuple(filter(None, rest.split(".")))
    if file.is_flat and path:
        path = PLACE_OF_FLAT_KEY.get(path[0], path[:1]) + path[1:]
    return Edit(place, path)


def edit_file(
    file: MLAgentsFile, overrides: Mapping[str, Any]
) -> tuple[MLAgentsFile, dict[str, Any]]:
    """The edited file, and the overrides that are left, which are in our names."""
    edits = {key: edit for key in overrides if (edit := parse_edit(file, key))}
    ours = {key: value for key, value in overrides.items() if key not in edits}
    if not edits:
        return file, ours
    reader = copy.copy(file.reader)
    for key, edit in edits.items():
        _check(file, key, edit)
    switched = {key: each for key, each in edits.items() if {*each.path[:1]} & {*SWITCHED_KEYS}}
    if switched:  # several such keys make one section, so the flat file itself is edited
        reader.document = replace(file.written, data=copied(file.written.data))
        for key, (place, path) in switched.items():
            names = ["default", *file.behaviors] if place is None else place[1:] or ["default"]
            for name in names:
                assign(reader.document.data, (name, *path), overrides[key])
        reader.document = in_present_layout(reader)
    reader.document = Document(copied(reader.document.data), dict(reader.document.lines))
    reader.edits, data = {}, reader.document.data

    def order(key: str) -> tuple[bool, ...]:
        """The trainer decides which hyperparameters there are, and a name beats a short form."""
        place, path = edits[key]
        is_named = bool(place and place[1:])
        return path != ("trainer_type",), is_named, place is None

    for place, _ in edits.values():
        if place and place[1:] and not section_at(data, place):
            assign(data, place, copied(section_at(data, DEFAULTS)) if file.is_flat else {})
    for key in sorted(
        edits.keys() - switched, key=lambda each: (order(each), [*edits].index(each))
    ):
        path, value = edits[key].path, overrides[key]
        for place in _places(file, data, key, edits[key]):
            if path[:1] == ("reward_signals",):
                _keep_the_scenes_reward(data, place)
            if value != {} or not section_at(data, place + path):
                assign(data, place + path, value)
            reader.document.lines[place + path] = 0
            reader.edits[place + path] = f"--set {key}={'null' if value is None else value}"[:200]
            twin = OUR_NAMES.get(".".join(path), (".".join(path),))[0]
            if edits[key].place and place[1:] and twin in ours and twin == ".".join(path):
                ours[f"per_behavior.{without_team(place[1])}.{twin}"] = value  # beats that flag
    return read_sections(reader, file.written), ours


def _is_misspelt_section(file: MLAgentsFile, name: str) -> bool:
    sections = (*schema.File.model_fields, *RunSettings.model_fields, *schema.Behavior.model_fields)
    return name not in file.behaviors and any(is_typo(name, each) for each in sections)


def _end_of_name(file: MLAgentsFile, parts: list[str], keys: set[str]) -> int:
    """A name may hold dots. It ends before a behaviour's key, or what looks like a mistaken one."""
    ends = range(1, len(parts) + 1)
    listed = [end for end in ends if _as_listed(file, ".".join(parts[:end])) in file.behaviors]
    keyed = [end for end in ends[:-1] if parts[end] in keys]
    words = keys | {path[-1] for path in _OF_A_BEHAVIOR}
    close = [end for end in ends[:-1] if difflib.get_close_matches(parts[end], words, 1, 0.8)]
    whole = [end for end in listed if end in keyed or end == len(parts)]
    misspelt = [end for end in listed if end in close]
    return [*whole[::-1], *misspelt, *keyed, *listed[::-1], *close, len(parts)][0]


def _as_listed(file: MLAgentsFile, name: str) -> str:
    return {without_team(each): each for each in file.behaviors}.get(without_team(name), name)


def _check(file: MLAgentsFile, key: str, edit: Edit) -> None:
    place, path = edit
    if place == ():
        is_known = path in setting_paths(schema.File)
        if is_known and path[0] == "checkpoint_settings" and path[1:] and key not in OUR_NAMES:
            raise InputError(f"--set cannot change '{key}'. Use --resume, --force or --inference.")
    elif path and path[0] in OURS_IN_A_BEHAVIOR:
        is_known = path in setting_paths(BehaviorSettings)
    else:
        is_known = not path or path in _OF_A_BEHAVIOR or (file.is_flat and path[0] in SWITCHED_KEYS)
    if not is_known:
        owner = f"{'.'.join(place)}." if place else ""
        meant = key_meant(path, file.trainers(place), theirs=True, of_a_behavior=bool(place))
        of_the_run = key_meant(path, file.trainers(), theirs=True, of_a_behavior=False)
        is_misplaced = of_the_run.endswith(path[-1]) and not meant.endswith(path[-1])
        meant = of_the_run if is_misplaced else owner + meant
        raise InputError(f"unknown setting '{key[:100]}'. Did you mean '{meant}'?")
    if place and place[1:] and (name := place[1]) not in file.behaviors:
        for listed in (each for each in file.behaviors if is_typo(name, each)):
            raise InputError(
                f"'{key[:100]}' names '{name}', which the file does not list. Did you mean "
                f"'{listed}'? If these are two behaviours, list both in the file."
            )
        if file.behaviors and file.sections.default_settings is None:
            file.reader.say(
                logging.WARNING,
                f"The file does not list '{name}', only {', '.join(map(repr, file.behaviors))}. So "
                "that behaviour starts from the defaults of mlagents-learn.",
            )


def _places(file: MLAgentsFile, data: dict[str, Any], key: str, edit: Edit) -> list[KeyPath]:
    """The sections to write it in."""
    place, path = edit
    listed: list[KeyPath] = [("behaviors", name) for name in section_at(data, ["behaviors"])]
    if place == DEFAULTS and path:
        own = [each for each in listed if _sets_its_own(file, each, path)]
        if own:
            file.reader.say(
                logging.WARNING,
                f"'{key}' does not reach {_names(own)}, where the file has another line for it. To "
                f"change every behaviour, use --set {'.'.join(path)}=VALUE.",
            )
        # In a flat file, behaviours have already taken what they inherit.
        heirs = [each for each in listed if each not in own and _has(data, each, path)]
        return [place, *heirs * file.is_flat]
    if place is not None:
        return [place]
    every = [DEFAULTS] * (data.get("default_settings") is not None or not listed) + listed
    reached = [each for each in every if _has(data, each, path)] or every  # which is then refused
    if others := [each for each in listed if each not in reached]:
        message = f"'{key}' has no effect on {_names(others)}, whose trainer has no such key."
        file.reader.say(logging.WARNING, message)
    return reached


def _sets_its_own(file: MLAgentsFile, place: KeyPath, path: KeyPath) -> bool:
    if not file.is_flat:
        return is_written(section_at(file.reader.document.data, place), path)
    places = (
        PLACE_OF_FLAT_KEY.get(key, (key,)) for key in section_at(file.written.data, place[1:])
    )
    return any(each == path[: len(each)] for each in places)


def _has(data: dict[str, Any], place: KeyPath, path: KeyPath) -> bool:
    if path[0] != "hyperparameters" or not path[1:]:
        return True
    kind = trainer_of(section_at(data, DEFAULTS) | section_at(data, place))
    return path[1] in schema.HYPERPARAMETERS.get(kind, schema.PPO).model_fields


def _keep_the_scenes_reward(data: dict[str, Any], place: KeyPath) -> None:
    """A behaviour that lists no signal has it, and would lose it by listing only another."""
    if not any(section_at(data, (*each, "reward_signals")) for each in (place, DEFAULTS)):
        assign(data, (*place, "reward_signals", "extrinsic"), {})


def _names(places: list[KeyPath]) -> str:
    return ", ".join(repr(name) for _, name in places)

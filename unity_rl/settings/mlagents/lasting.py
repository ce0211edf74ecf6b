"""Overrides in the names of ``mlagents-learn``, at a resume.

They act as edits of the file, so they last until that key is set again or edited in the file. If
the command names no file, they edit the one that the run recorded.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from unity_rl.errors import InputError, worded_by
from unity_rl.settings.loading import PRESET, LoadedConfig, load_settings, read_quietly, wording_for
from unity_rl.settings.mlagents.curricula import PARAMETER_FILES
from unity_rl.settings.mlagents.describing import (
    PARTS,
    as_mlagents_file,
    differences,
    suits_mlagents,
)
from unity_rl.settings.mlagents.editing import Edit, edit_file, parse_edit
from unity_rl.settings.mlagents.names import OUR_NAMES, THEIR_NAMES
from unity_rl.settings.mlagents.reading import (
    DEFAULTS,
    MLAgentsFile,
    is_mlagents_file,
    is_written,
    without_team,
)
from unity_rl.settings.private import LAUNCH_KEYS, is_concealed, without_network_paths
from unity_rl.settings.resuming import (
    Record,
    in_force,
    is_no_config,
    record_of,
    resumed_settings,
    with_earlier_preset,
)
from unity_rl.settings.run import BehaviorSettings, RunSettings
from unity_rl.settings.yaml_text import KeyPath, assign, dotted, section_at

# A run's folder may be a stranger's, so it never chooses what is launched, or where results go.
_NEVER_KEPT = ("env_settings.env_path", "env_settings.env_args", "checkpoint_settings")

logger = logging.getLogger(__name__)


def locating_overrides(given: LoadedConfig, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Those to find the run by. Without its file, the others need the run's own settings."""
    keys = dotted(overrides.items())
    is_place = {key: key.endswith(("run_id", "results_dir")) for key in keys}
    needs_run = {
        key: is_no_config(given) or key.startswith(("algorithm.", "auto_choices.")) for key in keys
    }
    return {key: keys[key] for key in keys if is_place[key] or not needs_run[key]}


def resumed_with_edits(
    stored: LoadedConfig, record: Record | None, given: LoadedConfig, overrides: Mapping[str, Any]
) -> tuple[RunSettings, Record]:
    """``resumed_settings``, for overrides in either tool's names."""
    overrides = with_earlier_preset(record, dotted(overrides.items()))
    has_file = given.mlagents_file is not None and not is_no_config(given)
    names_no_file = is_no_config(given) or given.as_stored == stored.as_stored
    old = load_settings(stored)
    if not has_file and not (names_no_file and suits_mlagents(old)):
        return resumed_settings(stored, record, given, overrides)

    if has_file:
        config = given
    elif record and _holds_their_file(record):
        config = read_quietly(without_network_paths(record["config"]))
    else:
        config = read_quietly(as_mlagents_file(old))
    file = config.mlagents_file
    assert file
    edits = {key: value for key, value in overrides.items() if parse_edit(file, key)}
    kept = _kept(file, record, overrides) if record else {}
    if edits:
        flags = {} if "env_settings.env_path" in edits else {"env": overrides.get("env", old.env)}
        flags |= {key: overrides[key] for key in overrides if has_file and key not in edits}
        flags |= {key: overrides[key] for key in overrides.keys() & {PRESET}}
        data = _edited(old, config, kept | flags, edits, has_file)
        stored = replace(stored, document=replace(stored.document, data=data))
    if has_file:
        if kept:
            words = (key if key in PARAMETER_FILES else f"--set {key}={kept[key]}" for key in kept)
            logger.info("The run keeps what it was given earlier: %s.", ", ".join(words))
        return resumed_settings(stored, record, given, kept | overrides)

    ours = {key: value for key, value in overrides.items() if key not in edits}
    for key in LAUNCH_KEYS:
        if THEIR_NAMES[key] in edits:
            ours.setdefault(key, stored.document.data[key])
    with worded_by(wording_for(file, ours)):
        settings, new_record = resumed_settings(stored, record, given, ours)
    if record:
        lasting = {key: each for key, each in overrides.items() if _lasts(file, key)}
        flags = {k: v for k, v in record["flags"].items() if k in kept or not _lasts(file, k)}
        new_record = new_record | {"flags": record_of(config, flags | lasting)["flags"]}
    return settings, new_record


def wording_of_run(
    settings: RunSettings, record: Record, given: LoadedConfig, overrides: Mapping[str, Any]
) -> Callable[[str], str]:
    """For its messages, which use the names of the file that it came from."""
    file = given.mlagents_file if settings.mlagents_logs or given.path else None
    if _holds_their_file(record):
        with contextlib.suppress(InputError):
            file = read_quietly(record["config"]).mlagents_file
    return wording_for(file, [*dotted(overrides.items()), *record["flags"]]) if file else str


def _holds_their_file(record: Record) -> bool:
    return is_mlagents_file(record["config"] or {})


def _lasts(file: MLAgentsFile, key: str) -> bool:
    return key in PARAMETER_FILES or bool(parse_edit(file, key) and not key.startswith(_NEVER_KEPT))


def _kept(file: MLAgentsFile, record: Record, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The earlier edits that neither an override nor a change of the file replaces."""
    now = dotted(file.written.data.items())
    before = dotted(record["config"].items()) if _holds_their_file(record) else now
    changed = [key for key in before | now if str(before.get(key)) != str(now.get(key))]
    in_file, flags, old_keys, new_keys = (
        [edit for key in keys if (edit := _as_edit(file, key))]
        for keys in (changed, overrides, before, now)
    )

    def is_replaced(edit: Edit) -> bool:
        if _has_its_part(old_keys, edit) and not _has_its_part(new_keys, edit):
            return True
        return any(
            new.path == edit.path[: len(new.path)] and new.place in (None, edit.place)
            for new in flags
        ) or any(new.path == edit.path and edit.place in (None, new.place) for new in in_file)

    kept = {}
    for key, value in without_network_paths(record["flags"]).items():
        if key in PARAMETER_FILES and key not in overrides:
            edited = [f"{each}." for each in changed if each.startswith("environment_parameters.")]
            kept[key] = [
                [name, parameter]
                for name, parameter in value
                if not any(each.startswith(f"environment_parameters.{name}.") for each in edited)
            ]
        elif _lasts(file, key) and (edit := parse_edit(file, key)) and not is_replaced(edit):
            kept[key] = value
    return {key: value for key, value in kept.items() if not is_concealed(value)}


def _has_its_part(keys: list[Edit], edit: Edit) -> bool:
    """Whether a file with these keys has the behaviour, and the optional part, that it edits."""
    ends = [number + 1 for number, key in enumerate(edit.path) if key in PARTS]
    part = edit.path[: max(ends, default=0)]
    return any(each.path[: len(part)] == part and edit.place in (None, each.place) for each in keys)


def _as_edit(file: MLAgentsFile, key: str) -> Edit | None:
    """What a key in either tool's names bears on."""
    owner, inner = "", key
    for name in map(without_team, file.behaviors):
        if key.startswith(f"per_behavior.{name}."):
            owner, inner = f"behaviors.{name}.", key.removeprefix(f"per_behavior.{name}.")
    theirs = THEIR_NAMES.get(inner, inner)
    if not owner and theirs.partition(".")[0] in BehaviorSettings.model_fields:
        return Edit(None, tuple(theirs.split(".")))
    return parse_edit(file, owner + theirs)


def _edited(
    old: RunSettings,
    config: LoadedConfig,
    flags: dict[str, Any],
    edits: dict[str, Any],
    has_file: bool,
) -> dict[str, Any]:
    """The run's settings, with those that the edits name and those that follow from them."""
    assert config.mlagents_file
    # With the file, resuming itself finds what follows.
    before = load_settings(config, flags | edits if has_file else flags)
    config.mlagents_file.reader.speak_up()
    file, _ = edit_file(config.mlagents_file, edits)
    after = load_settings(config, flags | edits)
    data = old.model_dump(mode="json")
    for name in (None, *{**old.per_behavior, **after.per_behavior}):
        was, now, own = (in_force(each, name) for each in (before, after, old))
        named = [
            (path, section_at(now, path[:-1])[path[-1]])
            for path in _named(file, name)
            if path[-1] in section_at(now, path[:-1])
        ]
        for path, value in (*named, *differences(was, now)):
            assign(own, path, value)
        if name is None:
            data |= own
        else:
            data["per_behavior"][name] = own
    return data


def _named(file: MLAgentsFile, name: str | None) -> Iterator[KeyPath]:
    """The settings that edits give this behaviour. A flag may have changed them since the file."""
    listed = {without_team(each): ("behaviors", each) for each in file.behaviors}
    place = file.unlisted_place if name is None else listed.get(name, DEFAULTS)
    section = section_at(file.reader.document.data, place)
    for path in file.reader.edits:
        if path[: len(place)] == place:
            key = ".".join(path[len(place) :])
        elif path[0] == "default_settings" and not is_written(section, path[1:]):
            key = ".".join(path[1:])
        elif name is None and path[0] not in ("behaviors", "default_settings"):
            key = ".".join(path)
        else:
            continue
        yield from (tuple(each.split(".")) for each in OUR_NAMES.get(key, (key,)) if each)

"""The settings of a resumed run: those it had, and whatever the user has changed since."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unity_rl.errors import InputError
from unity_rl.paths import user_path
from unity_rl.settings.algorithms import SETTINGS_OF
from unity_rl.settings.fields import Section
from unity_rl.settings.loading import (
    Given,
    dotted,
    load_settings,
    read_stored_config,
    validate,
)
from unity_rl.settings.run import BehaviorSettings, RunSettings
from unity_rl.settings.yaml_text import Document

FORMAT_VERSION = 1
# Where the folder is and what it is called are not changes to the run.
_PLACE = ("run_id", "results_dir")
_HOLDERS_OF_PARTS: list[type[Section]] = [BehaviorSettings, *SETTINGS_OF.values()]
# A section such as self_play or memory turns its part on, so taking it out must leave none of it.
_OFF_BY_DEFAULT = {
    name
    for model in _HOLDERS_OF_PARTS
    for name, field in model.model_fields.items()
    if field.default is None
}


def record_of(data: Any) -> str:
    """What a config said, before any flag. The next resume finds the user's edits by it."""
    record = {"format_version": FORMAT_VERSION, "config": data}
    return json.dumps(record, default=str, indent=2) + "\n"


def folder_to_resume(given: Given, overrides: Mapping[str, Any], configuration: str) -> Path:
    """Only the place is read here: other flags may be valid only with the run's own settings."""
    if given.switches is not None:
        settings = load_settings(given, overrides)
    else:
        place = {key: given.document.data[key] for key in _PLACE if key in given.document.data}
        if given.path and given.path.name == configuration:
            own = given.path.absolute().parent  # the run may have been copied or moved
            place = {"results_dir": own.parent, "run_id": own.name}
        flags = {key: overrides[key] for key in _PLACE if key in overrides}
        settings = load_settings({}, place | flags)
    folder = Path(settings.results_dir, settings.run_id or given.default_run_id)
    if not (user_path(folder) / configuration).is_file():
        raise InputError(
            f"There is no run to resume in {folder}. Check --run-id and --results-dir, or leave "
            "out --resume to start one."
        )
    return user_path(folder)


def resumed_settings(
    configuration: Path, record: Path, given: Given, overrides: Mapping[str, Any]
) -> tuple[RunSettings, str]:
    """The settings, and the record to keep. Earlier flags hold until something replaces them.

    With a file of mlagents-learn's they do not, as with that tool. Only the seed is kept.
    """
    earlier = read_stored_config(configuration)
    old, new_record = load_settings(earlier), record_of(given.document.data)
    if given.switches is not None:
        settings = load_settings(given, overrides)
        seed = old.seed if settings.seed is None else settings.seed
        return settings.model_copy(update={"seed": seed}), new_record

    stored, trained = earlier.document.data, old.algorithm.name
    before, now = {}, json.loads(new_record)["config"]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        before = dict(json.loads(record.read_bytes())["config"])
    if now == stored:  # the run's own configuration.yaml was given
        now, new_record = before, record_of(before)
    edited = _with_edits(stored, before, now)

    wanted = (dotted(edited.items()) | dotted(overrides.items())).get("algorithm.name", "sac")
    if wanted != trained:
        raise InputError(
            f"The run in {configuration.parent} was trained with {trained}, so it cannot resume "
            f"with {wanted}. Give its own config, or choose another --run-id."
        )
    place = {"results_dir": configuration.parent.parent, "run_id": configuration.parent.name}
    return validate(RunSettings, Document(edited, {}), {**overrides, **place}), new_record


def describe_changes(old: RunSettings, new: RunSettings) -> dict[str, str]:
    """In words, by key."""
    before, after = (dotted(each.to_dict().items()) for each in (old, new))
    return {
        key: f"{key} from {before.get(key)} to {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key) and key not in (*_PLACE, "per_behavior")
    }


def _with_edits(stored: Any, before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    result = dict(stored) if isinstance(stored, dict) else {}
    for key in before | now:
        if key in before and key in now and before[key] == now[key]:
            continue
        old, new = before.get(key, {}), now.get(key, {})
        is_turned_off = key in _OFF_BY_DEFAULT and key not in now
        if isinstance(old, dict) and isinstance(new, dict) and not is_turned_off:
            result[key] = _with_edits(result.get(key), old, new)
        elif key in now:
            result[key] = new
        else:
            result.pop(key, None)
    return result

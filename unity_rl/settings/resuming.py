"""The settings of a resumed run: those it had, and whatever the user has changed since.

A new release may change a preset, a default or the translation of mlagents-learn's files. None of
those is a change by the user, so none reaches a run that has begun.
"""

import contextlib
import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from unity_rl.errors import InputError
from unity_rl.paths import user_path
from unity_rl.settings.algorithms import algorithm_name
from unity_rl.settings.fields import Section
from unity_rl.settings.loading import (
    Given,
    dotted,
    load_settings,
    newer_format,
    read_stored_config,
    validate,
)
from unity_rl.settings.migration import migrate
from unity_rl.settings.mlagents.behaviors import NOT_FROM_THE_FILE
from unity_rl.settings.mlagents.translating import TheirFile, is_theirs
from unity_rl.settings.run import OFF_BY_DEFAULT, BehaviorSettings, RunSettings
from unity_rl.settings.yaml_text import Document, read_yaml

# Of the record. Format 1 held the translation of a file of mlagents-learn's, and no flags.
FORMAT_VERSION = 2
# Where the folder is and what it is called are not changes to the run.
_PLACE = ("run_id", "results_dir")
# A file of mlagents-learn's gives these anew at each resume. They are not translated, and a run
# stores paths in full, which no longer hold once its project has moved.
_GIVEN_ANEW = (*_PLACE, "env", "initialize_from", "path", "table", "environment_parameters")
# Such a file cannot say how a policy reads its sensors, so these outlast the flag that set them.
_SENSOR_SETTINGS = ("float_image_order", "gym_image_layout", "renamed_sensors")

logger = logging.getLogger(__name__)


def record_of(given: Given, overrides: Mapping[str, Any]) -> str:
    """The config as it was written, and the flags. The next resume finds the user's edits by it."""
    flags = dotted(overrides.items())
    return _to_json(
        {"format_version": FORMAT_VERSION, "config": given.document.data, "flags": flags}
    )


def folder_to_resume(given: Given, overrides: Mapping[str, Any], configuration: str) -> Path:
    """Only the place is read here: other flags may be valid only with the run's own settings."""
    if given.theirs:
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
    configuration: Path, record_path: Path, given: Given, overrides: Mapping[str, Any]
) -> tuple[RunSettings, str]:
    """The settings, and the record to keep. Earlier flags hold until something replaces them.

    With a file of mlagents-learn's they do not, as with that tool.
    """
    earlier = read_stored_config(configuration)
    old, record = load_settings(earlier), _read_record(record_path)
    new_record = record_of(given, overrides)
    if given.theirs:
        return _with_their_edits(old, record, given, overrides), new_record

    written = json.loads(new_record)["config"]
    is_own_configuration = written == read_yaml(configuration).data
    before = {} if is_theirs(record["config"]) else _comparable(record["config"])
    now = _comparable(written, warn=not is_own_configuration)
    edited = earlier.document.data
    if not is_own_configuration:
        edited = _with_edits(edited, before, now)

    name = (dotted(edited.items()) | dotted(overrides.items())).get("algorithm.name", "sac")
    wanted, trained = algorithm_name({"name": name}), old.algorithm.name
    if trained not in (wanted, name):
        raise InputError(
            f"The run in {configuration.parent} was trained with {trained}, so it cannot resume "
            f"with {wanted}. Give its own config, or choose another --run-id."
        )
    if given.is_preset and now != before:
        logger.info(
            "The preset '%s' differs from the config that this run had. The run keeps its own "
            "settings: use --set to change one.",
            given.default_run_id,
        )
    if given.is_preset or is_own_configuration:
        edited, new_record = earlier.document.data, _to_json(record)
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


def _to_json(record: dict[str, Any]) -> str:
    return json.dumps(record, default=str, indent=2) + "\n"


def _read_record(path: Path) -> dict[str, Any]:
    """If it is lost or damaged, everything that the config now says counts as an edit."""
    config, flags = {}, {}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(path.read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise newer_format(str(path), record["format_version"], FORMAT_VERSION)
        config, flags = dict(record["config"]), dict(record.get("flags", {}))
    return {"format_version": FORMAT_VERSION, "config": config, "flags": flags}


def _comparable(config: dict[str, Any], warn: bool = False) -> dict[str, Any]:
    """With today's names and no key added, so that a change of format is no edit."""
    return migrate({key: config[key] for key in config if key != "format_version"}, warn)


def _with_edits(stored: Any, before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    result = dict(stored) if isinstance(stored, dict) else {}
    for key in before | now:
        if key in before and key in now and before[key] == now[key]:
            continue
        old, new = before.get(key, {}), now.get(key, {})
        # A section such as self_play turns its part on, so taking it out must leave none of it.
        is_turned_off = key in OFF_BY_DEFAULT and key not in now
        if isinstance(old, dict) and isinstance(new, dict) and not is_turned_off:
            result[key] = _with_edits(result.get(key), old, new)
        elif key in now:
            result[key] = new
        else:
            result.pop(key, None)
    return result


def _with_their_edits(
    old: RunSettings, record: dict[str, Any], given: Given, overrides: Mapping[str, Any]
) -> RunSettings:
    """Translate the recorded file and the given one alike. Where they agree, nothing was edited."""
    now, before = load_settings(given, overrides), _translate_again(record)
    flags = dotted(overrides.items())

    def merge(name: str | None) -> dict[str, Any]:
        def dump(settings: RunSettings) -> dict[str, Any]:
            if name is None:
                return settings.model_dump(mode="json", exclude={"per_behavior"})
            keys = set(BehaviorSettings.model_fields)
            return settings.for_behavior(name).model_dump(mode="json", include=keys)

        algorithm = (now if name is None else now.for_behavior(name)).algorithm
        same = dump(before) if before else {"algorithm": _not_from_the_file(algorithm)}
        own_flags = {key.removeprefix(f"per_behavior.{name}.") for key in flags}
        return _keep_unedited(dump(old), same, dump(now), own_flags)

    data = merge(None) | {"per_behavior": {name: merge(name) for name in now.per_behavior}}
    data["seed"] = old.seed if now.seed is None else now.seed
    for key in _SENSOR_SETTINGS:
        data[key] = getattr(now if key in now.model_fields_set else old, key)
    return validate(RunSettings, Document(data, {}), {})


def _translate_again(record: dict[str, Any]) -> RunSettings | None:
    """What the recorded file and flags mean today, if the record holds such a file."""
    if is_theirs(record["config"]):
        document = Document(record["config"], {})
        with contextlib.suppress(InputError):
            file = TheirFile(document, "", quiet=True)
            return load_settings(Given("", document, theirs=file), record["flags"])
    return None


def _not_from_the_file(section: Section) -> dict[str, Any]:
    """With no file to compare, these are the values that no edit can have changed."""
    values = section.model_dump(mode="json")
    return {
        key: _not_from_the_file(value) if isinstance(value, Section) else values[key]
        for key, value in section
        if isinstance(value, Section)
        or key in NOT_FROM_THE_FILE
        or key not in section.model_fields_set
    }


def _keep_unedited(
    stored: dict[str, Any], before: dict[str, Any], now: dict[str, Any], flags: Collection[str]
) -> dict[str, Any]:
    if stored.get("name") != now.get("name"):  # another algorithm
        return now
    result = dict(now)
    for key in (stored.keys() & before.keys() & now.keys()) - {*flags, *_GIVEN_ANEW}:
        if all(isinstance(each[key], dict) for each in (stored, before, now)):
            inner = [flag.removeprefix(f"{key}.") for flag in flags if flag.startswith(f"{key}.")]
            result[key] = _keep_unedited(stored[key], before[key], now[key], inner)
        elif before[key] == now[key]:
            result[key] = stored[key]
    return result

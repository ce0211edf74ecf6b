"""The settings of a resumed run: those it had, and whatever the user has changed since.

A new release may change a preset, a default or the translation of mlagents-learn's files. None of
those is a change by the user, so none reaches a run that has begun.
"""

import contextlib
import json
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from unity_rl.errors import InputError
from unity_rl.files import absolute_path, user_path
from unity_rl.settings.algorithms import algorithm_name
from unity_rl.settings.fields import Section
from unity_rl.settings.loading import (
    PRESET,
    LoadedConfig,
    load_settings,
    newer_format,
    read_quietly,
    settings_from,
    with_preset,
)
from unity_rl.settings.migration import with_present_names
from unity_rl.settings.mlagents.reading import is_mlagents_file
from unity_rl.settings.mlagents.translating import NOT_FROM_THE_FILE, read_anew
from unity_rl.settings.parameters import form_of
from unity_rl.settings.private import LAUNCH_KEYS, is_concealed, reveal, trusted_launch
from unity_rl.settings.run import OFF_BY_DEFAULT, BehaviorSettings, RunSettings
from unity_rl.settings.yaml_text import KeyPath, copied, dotted, merged, section_at

# Of the record. Format 1 held the translation of a file of mlagents-learn's, and no flags.
FORMAT_VERSION = 2
# Where the folder is and what it is called are not changes to the run.
_PLACE = ("run_id", "results_dir")
# A file of mlagents-learn's gives these anew at each resume. They are not translated, and a run
# stores paths in full, which no longer hold once its project has moved.
_GIVEN_ANEW = (*_PLACE, *LAUNCH_KEYS, "initialize_from", "path", "table", "environment_parameters")
# Such a file cannot say how a policy reads its sensors, so these outlast the flag that set them.
_SENSOR_SETTINGS = ("float_image_order", "gym_image_layout", "renamed_sensors")
# The config of a command that names none.
NO_CONFIG: Mapping[str, Any] = {"default_settings": {}}

Record = dict[str, Any]  # given_config.json
NO_RECORD: Record = {"format_version": FORMAT_VERSION, "config": None, "flags": {}}

logger = logging.getLogger(__name__)


def is_no_config(given: LoadedConfig) -> bool:
    return not given.path and given.document.data == NO_CONFIG


def record_of(given: LoadedConfig, overrides: Mapping[str, Any]) -> Record:
    """The config as it was written, and the flags. The next resume finds the user's edits by it."""
    flags = dotted(overrides.items())
    record = {"format_version": FORMAT_VERSION, "config": given.document.data, "flags": flags}
    return json.loads(json.dumps(record, default=str))


def parse_record(text: str | bytes, source: str) -> Record | None:
    """None if it is damaged."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        record = json.loads(text)
        if record["format_version"] > FORMAT_VERSION:
            raise newer_format(source, record["format_version"], FORMAT_VERSION)
        # Flags are judged by their keys, so a whole section must not hide any.
        config, flags = dict(record["config"]), dotted(dict(record.get("flags", {})).items())
        return reveal({"format_version": FORMAT_VERSION, "config": config, "flags": flags})
    return None


def folder_to_resume(given: LoadedConfig, overrides: Mapping[str, Any], configuration: str) -> Path:
    """Only the place is read here: other flags may be valid only with the run's own settings."""
    if given.mlagents_file:
        settings = load_settings(given, overrides)
    else:
        place = {key: given.document.data[key] for key in _PLACE if key in given.document.data}
        if given.path and given.path.name == configuration:
            own = given.path.absolute().parent  # the run may have been copied or moved
            place = {"results_dir": own.parent, "run_id": own.name}
        flags = {key: overrides[key] for key in _PLACE if key in overrides}
        settings = load_settings({}, place | flags)
    results = "results" if is_concealed(settings.results_dir) else settings.results_dir
    return user_path(Path(results, settings.run_id or given.default_run_id))


def resumed_settings(
    earlier: LoadedConfig, record: Record | None, given: LoadedConfig, overrides: Mapping[str, Any]
) -> tuple[RunSettings, Record]:
    """The settings, and the record to keep. Earlier flags hold until something replaces them.

    With a file of mlagents-learn's they do not, as with that tool.
    """
    old, new_record = load_settings(earlier), record_of(given, overrides)
    # Only for its warnings, about settings that no longer exist.
    with_present_names(earlier.as_stored | new_record["config"], warn=True)
    if given.mlagents_file and not is_no_config(given):
        settings = _with_mlagents_edits(old, record, given, overrides)
    else:
        settings, new_record = _with_our_edits(earlier, old, record, new_record, given, overrides)
        chosen = {
            key: getattr(settings, key)
            for key in LAUNCH_KEYS
            if key in overrides or _is_from(given, key, settings, old)
        }
        settings = settings.model_copy(update=trusted_launch(earlier.as_stored, chosen))
    stated = dotted(given.document.data.items()) | dotted(overrides.items())
    for name in "keep_checkpoints", "keep_spread":
        if not any(key.endswith(name) for key in stated):
            settings = _keeping_checkpoints(settings, old, name)
    return settings, new_record


def _is_from(given: LoadedConfig, key: str, settings: RunSettings, old: RunSettings) -> bool:
    """Whether the config that the user named gives this value, and not the run folder alone."""
    value, named = getattr(settings, key), given.document.data.get(key)
    if is_concealed(value):
        return False
    if value != getattr(old, key):
        return True
    if key == "env_args":
        return bool(named) and list(map(str, named)) == list(value)
    return _is_same_path(value, named)


def _is_same_path(stored: Any, named: Any) -> bool:
    """A run stores its paths in full."""
    is_path = isinstance(named, str | os.PathLike)
    return is_path and stored in (named, str(absolute_path(named)))


def _keeping_checkpoints(settings: RunSettings, old: RunSettings, key: str) -> RunSettings:
    """A default must not delete what the run was told to keep. A keep_checkpoints of 0 is all."""

    def most(own: BehaviorSettings, before: BehaviorSettings) -> dict[str, int]:
        counts = getattr(own, key), getattr(before, key)
        return {key: 0 if key == "keep_checkpoints" and 0 in counts else max(counts)}

    behaviors = {
        name: each.model_copy(update=most(each, old.for_behavior(name)))
        for name, each in settings.per_behavior.items()
    }
    shared = most(settings, old)
    for name in old.per_behavior.keys() - behaviors.keys():
        shared = most(settings.model_copy(update=shared), old.per_behavior[name])
    return settings.model_copy(update={**shared, "per_behavior": behaviors})


def _with_our_edits(
    earlier: LoadedConfig,
    old: RunSettings,
    record: Record | None,
    new_record: Record,
    given: LoadedConfig,
    overrides: Mapping[str, Any],
) -> tuple[RunSettings, Record]:
    assert earlier.path
    run = earlier.path.parent
    is_own_configuration = given.as_stored == earlier.as_stored
    adds_nothing = is_own_configuration or given.mlagents_file is not None
    recorded = record["config"] if record else {}
    preset = new_record["flags"].get(PRESET)
    before = {} if is_mlagents_file(recorded) else _comparable(recorded, preset)
    now = before if adds_nothing else _comparable(new_record["config"], preset)
    edited = _with_edits(earlier.document.data, before, now)

    name = (dotted(edited.items()) | dotted(overrides.items())).get("algorithm.name", "sac")
    wanted, trained = algorithm_name({"name": name}), old.algorithm.name
    if trained not in (wanted, name):
        raise InputError(
            f"The run in {run} was trained with {trained}, so it cannot resume "
            f"with {wanted}. Give its own config, or choose another --run-id."
        )
    if given.is_preset and now != before:
        logger.info(
            "The preset '%s' differs from the config that this run had. The run keeps its own "
            "settings: use --set to change one.",
            given.default_run_id,
        )
    place = {"results_dir": run.parent, "run_id": run.name}

    def settings_of(data: dict[str, Any]) -> RunSettings:
        return settings_from(RunSettings, data, {**overrides, **place})

    if given.is_preset or adds_nothing:
        return settings_of(earlier.document.data), record or NO_RECORD
    if record:
        return settings_of(edited), new_record
    # Nothing tells an edit of the config from a flag that once replaced its value.
    kept, stated = settings_of(earlier.document.data), dotted(now.items())
    values = dotted(kept.to_dict().items())
    supplied = {key: stated[key] for key in values if key in stated and is_concealed(values[key])}
    differences = [
        key
        for key in changed_keys(kept, settings_of(edited))
        if key not in supplied and not _is_same_path(values.get(key), stated.get(key))
    ]
    if differences:
        logger.warning(
            "The run's given_config.json is lost, so your edits cannot be told from earlier flags. "
            "The run keeps its own value of %s, though %s has another. Use --set to change one.",
            *(", ".join(sorted(differences)), given.source),
        )
    overrides = {**supplied, **overrides}
    return settings_of(earlier.document.data), new_record


def changed_keys(old: RunSettings, new: RunSettings) -> list[str]:
    """The dotted keys whose values differ, but for those that a behaviour only inherits."""
    before, after = (dotted(each.model_dump(mode="json").items()) for each in (old, new))
    written = dotted(old.to_dict().items()) | dotted(new.to_dict().items())
    return [
        key
        for key in written
        if before.get(key) != after.get(key) and key not in (*_PLACE, "per_behavior")
    ]


def log_changes(old: RunSettings, new: RunSettings) -> None:
    """Tell the user what this resume changes, a line for each change."""
    keys = changed_keys(old, new)
    # A behaviour that now follows a change of the run's setting needs no line of its own.
    follow = {f"per_behavior.{name}.{key}" for name in old.per_behavior for key in keys}
    follow -= dotted(new.to_dict().items()).keys()
    listed = [key for key in keys if key not in follow]
    if new.listed_behaviors_only:  # the run's own settings then serve only those behaviours
        shared = [key for key in keys if key.partition(".")[0] in BehaviorSettings.model_fields]
        listed = [key for key in keys if key not in shared]
        listed += (f"per_behavior.{name}.{key}" for name in new.per_behavior for key in shared)
    lines = [
        line
        for key, line in _describe_changes(_compared(old, new), _compared(new, old))
        if any(f"{each}.".startswith(f"{key}.") or key.startswith(f"{each}.") for each in listed)
    ]
    if len(lines) == 1:
        logger.info("Resuming with changes: %s.", lines[0])
    elif lines:
        logger.info("Resuming with changes:\n  %s", "\n  ".join(lines))
    has_source = any(each.initialize_from for each in new.every_behavior)
    if has_source and any(key.endswith("initialize_from") for key in keys):
        logger.warning("initialize_from has no effect on a behaviour that has a checkpoint.")
    for key in keys:
        if key.endswith("replay_recording.path"):
            logger.warning(
                "'%s' has no effect if the run saved its replay buffer, since a recording is only "
                "put into an empty one.",
                key,
            )


def _compared(settings: RunSettings, other: RunSettings) -> dict[str, Any]:
    """As plain data, with the settings in force for each behaviour that either of them lists."""
    names = settings.per_behavior | other.per_behavior
    behaviors = {name: in_force(settings, name) for name in names}
    return settings.model_dump(mode="json") | {"per_behavior": behaviors}


def in_force(settings: RunSettings, behavior: str | None) -> dict[str, Any]:
    """As plain data, those of that behaviour, or else the run's own."""
    if behavior is None:
        return settings.model_dump(mode="json", exclude={"per_behavior"})
    keys = set(BehaviorSettings.model_fields)
    return settings.per_behavior.get(behavior, settings).model_dump(mode="json", include=keys)


def _describe_changes(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each key with its change in words. A whole section that comes or goes takes one line."""
    if old == new:
        return
    are_sections = isinstance(old, dict) and isinstance(new, dict)
    if are_sections and old.get("sampler_type") == new.get("sampler_type"):
        for name in old | new:
            yield from _describe_changes(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif key.endswith(".curriculum") and isinstance(old, list) and isinstance(new, list):
        yield from _describe_changes(dict(enumerate(old)), dict(enumerate(new)), key)
    elif old is None and isinstance(new, dict):
        yield key, f"{key} is added"
    elif new is None and isinstance(old, dict):
        yield key, f"{key} is removed"
    else:
        yield key, f"{key} from {_in_words(old)} to {_in_words(new)}"


def _in_words(value: Any) -> str:
    if is_concealed(value):
        return "a value that was not recorded for this user"
    if isinstance(value, dict):
        if "sampler_type" in value:
            return f"a {value['sampler_type']} sampler"
        return "a curriculum" if "curriculum" in value else "a section"
    if isinstance(value, list):
        return f"[{', '.join(map(_in_words, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "unset" if value is None else str(value)


def _comparable(config: dict[str, Any], preset: str | None) -> dict[str, Any]:
    """So that a change of format is no edit, and nor is one to what a preset replaces."""
    data = with_present_names(config)
    data = with_preset(data, preset) if preset else data
    return {key: each for key, each in data.items() if key != "format_version"}


def with_earlier_preset(record: Record | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides of a resume. A run's preset holds for good, since its weights depend on it."""
    earlier, given = record and record["flags"].get(PRESET), overrides.get(PRESET)
    if record and given and str(given).lower() != str(earlier).lower():
        began = f"with --preset {earlier}" if earlier else "without --preset"
        raise InputError(
            f"This run began {began}, so it cannot resume with --preset {given}. Leave that out, "
            "or start a new run from its weights with --initialize-from and another --run-id."
        )
    return {**overrides, PRESET: earlier} if earlier else dict(overrides)


def _with_edits(
    stored: dict[str, Any], before: dict[str, Any], now: dict[str, Any]
) -> dict[str, Any]:
    """The ``stored`` settings, with what the user changed between two versions of their config."""
    stored, before = copied(stored), copied(before)
    for *section, key in list(_replaced_whole(stored, before, now)):
        for each in stored, before:
            section_at(each, section).pop(key, None)
    return _with_edited_keys(stored, before, now)


def _replaced_whole(
    stored: dict[str, Any], before: dict[str, Any], now: dict[str, Any]
) -> Iterator[KeyPath]:
    """A run stores a section's defaults too, which suit only that sampler or that algorithm."""
    kept, old, new = (section_at(x, ["environment_parameters"]) for x in (stored, before, now))
    for name in old | new:
        forms = {form_of(each.get(name)) for each in (kept, old, new)}
        if old.get(name) != new.get(name) and (name not in new or len(forms) > 1):
            yield "environment_parameters", name

    inherited = section_at(stored, ["algorithm"]).get("name", "sac")
    for behavior in section_at(stored, ["per_behavior"]):
        path = "per_behavior", behavior, "algorithm"
        names = (section_at(each, path).get("name", inherited) for each in (before, now))
        if len({algorithm_name({"name": name}) for name in names}) > 1:
            yield path


def _with_edited_keys(stored: Any, before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    result = dict(stored) if isinstance(stored, dict) else {}
    for key in before | now:
        if key in before and key in now and before[key] == now[key]:
            continue
        old, new = before.get(key, {}), now.get(key, {})
        # A section such as self_play turns its part on, so taking it out must leave none of it.
        is_turned_off = key in OFF_BY_DEFAULT and key not in now
        if isinstance(old, dict) and isinstance(new, dict) and not is_turned_off:
            result[key] = _with_edited_keys(result.get(key), old, new)
            if not result[key] and key not in now:
                del result[key]
        elif key in now:
            result[key] = new
        else:
            result.pop(key, None)
    return result


def _with_mlagents_edits(
    old: RunSettings, record: Record | None, given: LoadedConfig, overrides: Mapping[str, Any]
) -> RunSettings:
    """Translate the recorded file and the given one alike. Where they agree, nothing was edited."""
    flags = dotted(overrides.items())
    of_choices = {key: flags.pop(key) for key in list(flags) if key.startswith("auto_choices.")}
    now, before = load_settings(given, flags), _translate_again(record)

    def merge(name: str | None) -> dict[str, Any]:
        algorithm = (now if name is None else now.for_behavior(name)).algorithm
        if before:
            same = in_force(before, name)
        else:
            anew = read_anew((old if name is None else old.for_behavior(name)).algorithm, algorithm)
            same = {"algorithm": merged(_not_from_the_file(algorithm), anew)}
        own_flags = {key.removeprefix(f"per_behavior.{name}.") for key in flags}
        stored = in_force(old, name)
        result = _keep_unedited(stored, same, in_force(now, name), own_flags)
        # A behaviour that has yet to save a checkpoint still needs its source.
        source = stored["initialize_from"]
        if not (
            result["initialize_from"] or "initialize_from" in own_flags or is_concealed(source)
        ):
            result["initialize_from"] = source
        return result

    # A run also lists a behaviour whose network follows the weights that it started from.
    names = [name for name in old.per_behavior if before and name not in before.per_behavior]
    data = merge(None) | {"per_behavior": {n: merge(n) for n in (*now.per_behavior, *names)}}
    data["auto_choices"] = old.to_dict()["auto_choices"]
    data["device_choices"] = old.device_choices | now.device_choices
    data["encoders"] = old.encoders
    if before:  # those that neither the file nor a flag gave came from a callback
        stored = old.to_dict()["environment_parameters"]
        added = {
            name: stored[name] for name in stored.keys() - before.environment_parameters.keys()
        }
        data["environment_parameters"] = added | data["environment_parameters"]
    data["seed"] = old.seed if now.seed is None else now.seed
    for key in _SENSOR_SETTINGS:
        data[key] = getattr(now if key in now.model_fields_set else old, key)
    return settings_from(RunSettings, data, of_choices)


def _translate_again(record: Record | None) -> RunSettings | None:
    """What the recorded file and flags mean today, if the record holds such a file."""
    if record and is_mlagents_file(record["config"]):
        flags = {k: v for k, v in record["flags"].items() if not k.startswith("auto_choices.")}
        with contextlib.suppress(InputError):
            return load_settings(read_quietly(record["config"]), flags)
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

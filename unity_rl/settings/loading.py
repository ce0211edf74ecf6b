"""From a preset, a file or a mapping, plus overrides, to validated settings.

``load_settings`` holds the whole way. An override is a flag, a ``--set`` or an argument of a Python
function, and goes by its dotted key. What depends on the scene comes later, in resolving.py.
"""

import difflib
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from unity_rl.errors import InputError
from unity_rl.files import user_path
from unity_rl.settings.algorithms import (
    SETTINGS_OF,
    OffPolicySettings,
    OnPolicySettings,
    algorithm_name,
)
from unity_rl.settings.explaining import Origin, explain, is_typo, nearest, setting_paths
from unity_rl.settings.migration import migrate, stated_version, with_present_names
from unity_rl.settings.mlagents.curricula import PARAMETER_FILES
from unity_rl.settings.mlagents.editing import edit_file
from unity_rl.settings.mlagents.extending import own_keys, with_our_settings
from unity_rl.settings.mlagents.names import THEIR_NAMES, Wording
from unity_rl.settings.mlagents.reading import (
    MLAgentsFile,
    Switches,
    is_mlagents_file,
    is_written_by_us,
    read_mlagents_file,
)
from unity_rl.settings.mlagents.translating import (
    as_mlagents_flags,
    override_in_file,
    translate,
)
from unity_rl.settings.parameters import Parameter, SamplerParameters, form_of, kept_in_form
from unity_rl.settings.private import reveal, without_network_paths
from unity_rl.settings.run import (
    FORMAT_VERSION,
    NOT_IN_A_FOLDER_NAME,
    OFF_BY_DEFAULT,
    BehaviorSettings,
    EnvSettings,
    RunSettings,
)
from unity_rl.settings.yaml_text import (
    Document,
    KeyPath,
    assign,
    copied,
    dotted,
    parse_yaml,
    read_yaml,
    section_at,
)

logger = logging.getLogger(__name__)

PRESET = "preset"  # the override that replaces a config's learning settings with a preset's
# What a scene rewards, and what its agents are shown and remember, are not such settings.
_KEPT_BESIDE_PRESET = (
    *("memory", "cloning", "replay_recording", "gail", "curiosity", "rnd"),
    *("reward_scale", "reward_clip"),
)
_REPLACED_IN_THEIR_FILE = ("trainer_type", "hyperparameters", "network_settings", "time_horizon")

Config = str | os.PathLike[str] | Mapping[str, Any]
Settings = TypeVar("Settings", bound=EnvSettings)


@dataclass(frozen=True)
class LoadedConfig:
    """A config that has been read, as it was written."""

    source: str  # what to call it in messages
    document: Document
    path: Path | None = None
    mlagents_file: MLAgentsFile | None = None  # if it was written for mlagents-learn
    is_preset: bool = False  # given by its name
    as_stored: Mapping[str, Any] = field(default_factory=dict)  # with its private references
    description: Any = None  # the ``behaviors`` of a run's configuration, which are no settings

    @property
    def switches(self) -> Switches | None:
        return self.mlagents_file.switches if self.mlagents_file else None

    @property
    def default_run_id(self) -> str:
        stem = self.path.stem if self.path else ""
        return NOT_IN_A_FOLDER_NAME.sub("_", stem)[:50].strip(". ") or "run"


def load_settings(
    config: Config | LoadedConfig, overrides: Mapping[str, Any] | None = None
) -> RunSettings:
    """``overrides`` maps dotted keys to values, and beats the config."""
    overrides = dotted((overrides or {}).items())
    preset = overrides.pop(PRESET, None)

    # 1. Read. An old file of mlagents-learn's gets that tool's present layout here.
    config = config if isinstance(config, LoadedConfig) else read_config(config)

    if (file := config.mlagents_file) is None:
        # 2. Migrate the names of an earlier format of ours.
        data = with_present_names(config.document.data, warn=True)
        data = with_preset(data, preset) if preset else data
        origin = Origin(config.source, replace(config.document, data=data), overrides)
    else:
        # 3. Override in the file's own names, so that all that follows from such a key changes too.
        file, overrides = edit_file(file, overrides)
        edited = override_in_file(file, {_key_path(key): each for key, each in overrides.items()})
        # 4. Translate, and add the settings that the file has in our names.
        try:
            document = translate(edited)
        except InputError:
            # If the file is at fault, this says so. If an override is, validation will, in the
            # words that the user typed.
            document, edited = translate(file), file
        if preset:
            _refuse_replaced_edits(file, preset)
            document = replace(document, data=with_preset(document.data, preset, is_theirs=True))
        wording = wording_for(file, [*overrides, *[PRESET] * bool(preset)])
        document = with_our_settings(edited, document)
        if "base_port" in file.ours[()]:  # unlike theirs, it is for the Editor too
            overrides.setdefault("base_port", file.ours[()]["base_port"])
        overrides = as_mlagents_flags(file, document.data, overrides)
        origin = Origin(config.source, document, overrides, wording)

    # 5. Override in our names.
    data = _overridden(origin.document.data, overrides)

    # 6. Validate.
    settings = _validate(RunSettings, data, origin)
    if settings.format_version > FORMAT_VERSION:
        raise newer_format(config.source, settings.format_version)
    return settings


def wording_for(file: MLAgentsFile, overrides: Collection[str]) -> Wording:
    """What the user wrote in our names keeps them, and so does what can be given in no other."""
    typed = [*own_keys(file), *overrides]
    if PRESET in overrides:
        typed += [ours for ours, key in THEIR_NAMES.items() if _is_replaced(key.split("."))]
    return Wording(typed, file.trainers() == ["sac"], file.is_flat)


def settings_from(
    model: type[Settings], data: dict[str, Any], overrides: Mapping[str, Any]
) -> Settings:
    """The last two steps of ``load_settings``, for data that comes from other settings."""
    overrides = dotted(overrides.items())
    if model is RunSettings:  # those of a run, which has had its preset
        overrides.pop(PRESET, None)
    return _validate(model, _overridden(data, overrides), Origin("", Document(data, {}), overrides))


def read_config(config: Config) -> LoadedConfig:
    if isinstance(config, Mapping):
        return _loaded("config", Document(dict(config), {}), None)
    path = user_path(config)
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on names that are too long)
        return _loaded(str(path), read_yaml(path), path)
    path = _find_preset(os.fspath(config))
    document = replace(read_yaml(path), lines={})  # the user cannot edit a preset's lines
    return replace(_loaded(f"the preset '{path.stem}'", document, path), is_preset=True)


def read_quietly(data: dict[str, Any]) -> LoadedConfig:
    """A file of mlagents-learn's that the user did not just give, and so gets no warnings."""
    document, source = Document(data, {}), "the run's config"
    return LoadedConfig(source, document, None, read_mlagents_file(document, source, quiet=True))


def read_stored_config(path: Path, text: str | None = None) -> LoadedConfig:
    """A run folder's own, or the ``text`` of a copy. One of mlagents-learn's is refused.

    Its ``env`` and ``env_args`` must go through ``trusted_launch`` before they are used.
    """
    document = read_yaml(path) if text is None else parse_yaml(text, str(path))
    if isinstance(document.data, dict) and is_mlagents_file(document.data):
        raise InputError(
            f"{path} is a config for mlagents-learn, and not the settings of a run. Name it in the "
            "command, or train under another --run-id."
        )
    config = _loaded(str(path), document, path)
    data = migrate(reveal(without_network_paths(config.as_stored)))
    return replace(config, document=replace(document, data=data))


def presets() -> dict[str, Path]:
    folder = Path(str(resources.files("unity_rl.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Split the ``KEY=VALUE`` of ``--set``."""
    key, equals, value = (part.strip() for part in assignment.partition("="))
    if not key or not equals:
        raise InputError(
            f"--set takes KEY=VALUE, such as algorithm.gamma=0.98, not '{assignment}'."
        )
    # Anything else is literal, so that a path may hold '#' or ': '.
    if value.startswith(("[", "{", "'", '"')) or value in ("", "null", "~"):
        document = parse_yaml(value, f"--set {key}")
        document.refuse_repeats(f"--set {key}")
        return key, document.data
    return key, value


def warn_of_unused(settings: EnvSettings) -> None:
    for key, reason in settings.unused().items():
        logger.warning("'%s' has no effect: %s.", key, reason)
    if isinstance(settings, RunSettings):
        _warn_if_nothing_is_learned(settings)


def newer_format(source: str, version: int, newest: int = FORMAT_VERSION) -> InputError:
    return InputError(
        f"{source} has format_version {version}, and this unity-rl reads up to {newest}. "
        "Upgrade unity-rl."
    )


def _warn_if_nothing_is_learned(settings: RunSettings) -> None:
    behaviors = {f"Behaviour '{name}'": own for name, own in settings.per_behavior.items()}
    if not settings.listed_behaviors_only:
        behaviors["A behaviour that the config does not list"] = settings
    causes = [_why_nothing_is_learned(each) for each in behaviors.values()]
    subjects = ["This run"] if len(set(causes)) == 1 else behaviors
    for subject, cause in zip(subjects, causes, strict=False):
        if cause:
            logger.warning("%s will learn nothing, because %s", subject, cause)


def _why_nothing_is_learned(behavior: BehaviorSettings) -> str | None:
    if behavior.is_frozen:
        return None
    algorithm = behavior.algorithm
    cloning = getattr(algorithm, "cloning", None)
    if not (algorithm.reward_scale or algorithm.signals or cloning):
        return (
            "algorithm.reward_scale is 0, which turns the scene's rewards off. Raise it, or add a "
            "reward signal or cloning to learn from."
        )
    if cloning and cloning.initial_updates:  # those come before the first step
        return None
    if isinstance(algorithm, OnPolicySettings):
        steps, key = algorithm.rollout_size, "algorithm.rollout_size"
    elif isinstance(algorithm, OffPolicySettings) and algorithm.warmup.steps_per_update is None:
        steps, key = algorithm.warmup.steps, "algorithm.warmup.steps"
    else:
        return None
    if behavior.max_steps > steps:
        return None
    return (
        f"the run ends at {behavior.max_steps:,} steps, and learning begins only after {steps:,}. "
        f"Raise max_steps, or lower {key}."
    )


def _find_preset(name: str) -> Path:
    known = presets()
    if name.lower() in known:
        return known[name.lower()]
    raise InputError(
        f"'{name}' is neither a config file nor a preset. Did you mean "
        f"'{nearest(Path(name).stem, known)}'? The presets are: {', '.join(known)}."
    )


def with_preset(config: dict[str, Any], name: str, is_theirs: bool = False) -> dict[str, Any]:
    """With that preset's ``algorithm`` for every behaviour."""
    if (path := presets().get(str(name).lower())) is None:
        raise InputError(
            f"There is no preset '{name}'. Did you mean '{nearest(str(name), presets())}'? The "
            f"presets are: {', '.join(presets())}."
        )
    data, algorithm = copied(config), read_yaml(path).data["algorithm"]
    if is_theirs and algorithm["name"] == "auto":  # the file says whether there is self-play
        algorithm["teams_compete"] = False
    fields = SETTINGS_OF[algorithm["name"]].model_fields
    shared = section_at(data, ["algorithm"])
    for own in (data, *section_at(data, ["per_behavior"]).values()):
        if isinstance(own, dict):
            old = section_at(own, ["algorithm"])
            if "name" in old and algorithm_name(old) != algorithm_name(shared):  # inherits nothing
                old = {key: fields[key].default for key in shared if key in fields} | old
            kept = {k: old[k] for k in _KEPT_BESIDE_PRESET if k in old and (old[k] or k in fields)}
            own["algorithm"] = copied(algorithm) | kept
    return data


def _is_replaced(key: Sequence[Any]) -> bool:
    """Whether a preset replaces this key of a behaviour in a file of mlagents-learn's."""
    in_section = bool(key) and key[0] in _REPLACED_IN_THEIR_FILE and "memory" not in key
    return in_section or tuple(key[-2:]) == ("extrinsic", "gamma")


def _refuse_replaced_edits(file: MLAgentsFile, preset: str) -> None:
    for path, flag in file.reader.edits.items():
        if _is_replaced(path[2:] if path[0] == "behaviors" else path[1:]):
            raise InputError(
                f"{flag} changes a learning setting of the file, which --preset {preset} replaces. "
                "Give it in our names instead, such as --set algorithm.learning_rate=0.001."
            )


def _loaded(source: str, document: Document, path: Path | None) -> LoadedConfig:
    if not isinstance(document.data, dict):
        raise InputError(
            f"{source} holds no settings. Write them as 'key: value' lines; "
            "'unity-rl check sac' prints a complete example."
        )
    as_stored = dict(document.data)
    description = as_stored.pop("behaviors", None) if is_written_by_us(as_stored) else None
    document = replace(document, data=reveal(as_stored))
    if is_mlagents_file(document.data):
        return LoadedConfig(source, document, path, read_mlagents_file(document, source))
    document.refuse_repeats(source)
    # Checked ahead of the keys, because a newer format is likely to have unknown ones.
    if (version := stated_version(document.data) or 0) > FORMAT_VERSION:
        raise newer_format(source, version)
    return LoadedConfig(source, document, path, as_stored=as_stored, description=description)


def _validate(model: type[Settings], data: dict[str, Any], origin: Origin) -> Settings:
    # What an earlier format lacks depends on the algorithm and on env, which overrides can change.
    # So it is filled in only now.
    try:
        return model.model_validate(migrate(data, warn=True))
    except ValidationError as error:
        raise InputError(explain(error, model, origin)) from error


def _overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Each beats the config for every behaviour, unless another override names that behaviour."""
    data = copied(config)
    for name, parameter in (each for flag in PARAMETER_FILES for each in overrides.get(flag, ())):
        assign(data, ("environment_parameters", name), copied(parameter))
    values = {
        _path_in(data, key): overrides[key] for key in overrides if key not in PARAMETER_FILES
    }
    given = [path[1] for path in values if path[0] == "environment_parameters" and path[1:]]
    parameters = section_at(data, ["environment_parameters"])
    _refuse_misspelt_parameters(given, parameters)
    for name in parameters:  # no override could take out the keys of its earlier form
        for key in "sampler_type", "curriculum":
            if value := values.get(("environment_parameters", name, key)):
                parameters[name] = kept_in_form(parameters[name], form_of({key: value}))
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
    return data


def _must_assign(data: dict[str, Any], name: str, path: KeyPath) -> bool:
    """Whether this behaviour has the setting, and would not inherit the run's value of it."""
    own = data["per_behavior"][name]
    if path == ("initialize_from",):  # a behaviour's own picks what the other run cannot give it
        if own.get("initialize_from") and data["initialize_from"]:
            logger.info("'%s' keeps its own initialize_from, %s.", name, own["initialize_from"])
        return False
    if path == ("max_steps",) and str(own.get("max_steps")) == "0":  # it stays frozen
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
    path = _key_path(key)
    for end in range(1, len(path) - 1):  # a key that the config has, such as an algorithm's option
        if (rest := ".".join(path[end:])) in section_at(data, path[:end]):
            return (*path[:end], rest)
    return path


def _key_path(key: str) -> KeyPath:
    """The name of a behaviour, a parameter or a sensor may hold dots of its own."""
    section, _, rest = key.partition(".")
    if rest and section in ("renamed_sensors", "device_choices", "encoders"):
        return section, rest
    if rest and section in ("environment_parameters", "per_behavior", "auto_choices"):
        parts = rest.split(".")
        is_parameter = section == "environment_parameters"
        end = (_end_of_parameter if is_parameter else _end_of_behavior)(parts)
        return section, ".".join(parts[:end]), *parts[end:]
    return tuple(key.split("."))


def _end_of_parameter(parts: list[str]) -> int:
    ends = (end for end in range(1, len(parts)) if parts[end] in Parameter.model_fields)
    return next(ends, len(parts))


def _end_of_behavior(parts: list[str]) -> int:
    """At a behaviour's first setting, or else at what looks like a misspelt or misplaced one."""
    for end in range(1, len(parts)):
        if parts[end] in BehaviorSettings.model_fields:
            return end
    words = {path[-1] for path in setting_paths(RunSettings)}
    for end in range(1, len(parts)):
        if difflib.get_close_matches(parts[end], words, 1, 0.8):
            return end
    return len(parts)


def _refuse_misspelt_parameters(given: Collection[str], known: Collection[str]) -> None:
    """A scene ignores a parameter that it does not read, so nothing else would catch the typo."""
    others = {str(name).casefold(): name for name in known if name not in given}
    for name in (each for each in given if each not in known):
        matches = difflib.get_close_matches(name.casefold(), others, 3, 0.7)
        close = [others[each] for each in matches]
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

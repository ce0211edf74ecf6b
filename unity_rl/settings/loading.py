"""From a preset, a file or a mapping, plus overrides, to validated settings."""

import inspect
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from unity_rl.errors import InputError
from unity_rl.files import user_path
from unity_rl.settings.algorithms import REGISTERED, SETTINGS_OF, CustomSettings
from unity_rl.settings.explaining import describe_value, explain, nearest
from unity_rl.settings.migration import migrate, stated_version
from unity_rl.settings.mlagents.translating import Switches, TheirFile, is_theirs
from unity_rl.settings.overrides import apply_overrides
from unity_rl.settings.private import reveal, without_network_paths
from unity_rl.settings.run import FORMAT_VERSION, EnvSettings, RunSettings
from unity_rl.settings.yaml_text import Document, KeyPath, parse_yaml, read_yaml

logger = logging.getLogger(__name__)

_METHODS = ("learn", "state_dict", "load_state_dict")
_KINDS: dict[type, Any] = {bool: bool, int: int | float, float: float}


def register(name: str, algorithm: type) -> None:
    if not isinstance(name, str) or not name or name in SETTINGS_OF:
        raise InputError(f"An algorithm needs a name of its own, and {name!r} is none.")
    if missing := [each for each in _METHODS if not callable(getattr(algorithm, each, None))]:
        raise InputError(f"The algorithm '{name}' needs the methods {', '.join(missing)}.")
    REGISTERED[name] = algorithm


def registered_with_options(settings: CustomSettings) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Values from a file are text, so each is given the type of its argument's default."""
    if settings.name not in REGISTERED:
        raise InputError(
            f"There is no algorithm '{settings.name}'. To train with one of your own, call "
            "unity_rl.register_algorithm before unity_rl.train."
        )
    algorithm = REGISTERED[settings.name]
    signature = inspect.signature(algorithm)
    try:
        signature.bind("policy", **settings.options)
    except TypeError as error:
        names = ", ".join(list(signature.parameters)[1:]) or "none"
        raise InputError(f"algorithm.options: {error}. There are: {names}.") from error
    options: dict[str, Any] = dict(settings.options)
    for name in options.keys() & signature.parameters.keys():
        kind = _KINDS.get(type(signature.parameters[name].default))
        try:
            if kind and isinstance(options[name], str):
                options[name] = TypeAdapter(kind).validate_python(options[name])
        except ValidationError as error:
            key = f"algorithm.options.{name}"
            raise InputError(describe_value(error.errors()[-1], key)) from error
    return algorithm, options


Config = str | os.PathLike[str] | Mapping[str, Any]
Settings = TypeVar("Settings", bound=EnvSettings)


@dataclass(frozen=True)
class LoadedConfig:
    """A config that has been read, as it was written."""

    source: str  # what to call it in messages
    document: Document
    path: Path | None = None
    theirs: TheirFile | None = None  # if it was written for mlagents-learn
    is_preset: bool = False  # given by its name
    as_stored: Mapping[str, Any] = field(default_factory=dict)  # with its private references

    @property
    def switches(self) -> Switches | None:
        return self.theirs.switches if self.theirs else None

    @property
    def default_run_id(self) -> str:
        stem = self.path.stem if self.path else ""
        return re.sub(r'[\x00-\x1f\\:*?"<>|]', "_", stem)[:50].strip(". ") or "run"


def presets() -> dict[str, Path]:
    folder = Path(str(resources.files("unity_rl.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_settings(
    config: Config | LoadedConfig, overrides: Mapping[str, Any] | None = None
) -> RunSettings:
    """``overrides`` maps dotted keys to values, and beats the config."""
    given = config if isinstance(config, LoadedConfig) else read_config(config)
    document, changes = given.document, dotted((overrides or {}).items())
    if given.theirs:
        document, changes = given.theirs.translate(changes)
    settings = validate(RunSettings, document, changes, given.source)
    if settings.format_version > FORMAT_VERSION:
        raise newer_format(given.source, settings.format_version)
    return settings


def read_config(config: Config) -> LoadedConfig:
    if isinstance(config, Mapping):
        return _as_given("config", Document(dict(config), {}), None)
    path = user_path(config)
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on names that are too long)
        return _as_given(str(path), read_yaml(path), path)
    path = _find_preset(os.fspath(config))
    return replace(_as_given(str(path), read_yaml(path), path), is_preset=True)


def read_stored_config(path: Path, text: str | None = None) -> LoadedConfig:
    """A run folder's own, or the ``text`` of a copy. One of mlagents-learn's is refused.

    Its ``env`` and ``env_args`` must go through ``trusted_launch`` before they are used.
    """
    document = read_yaml(path) if text is None else parse_yaml(text, str(path))
    if isinstance(document.data, dict) and is_theirs(document.data):
        raise InputError(
            f"{path.parent} was made by mlagents-learn, whose checkpoints unity-rl cannot load. "
            "Train under another --run-id. 'unity-rl eval' can play the .onnx files there."
        )
    given = _as_given(str(path), document, path)
    data = migrate(reveal(without_network_paths(document.data)))
    return replace(given, document=replace(document, data=data))


def dotted(overrides: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Spell out sections key by key, so that setting one leaves the others in its section."""
    flat: dict[str, Any] = {}
    for key, value in overrides:
        if isinstance(value, Mapping) and value:
            flat |= dotted((f"{key}.{inner}", item) for inner, item in value.items())
        else:
            flat[key] = value
    return flat


def validate(
    model: type[Settings], document: Document, overrides: Mapping[str, Any], source: str = ""
) -> Settings:
    data = _copied(document.data)
    apply_overrides(data, dotted(overrides.items()))

    def where(path: KeyPath) -> str:
        overridden = any(f"{'.'.join(path)}.".startswith(f"{key}.") for key in overrides)
        line = None if overridden else document.line_of(path)
        return f"{source}, line {line}: " if line else ""

    try:
        return model.model_validate(migrate(data, warn=True))
    except ValidationError as error:
        raise InputError(explain(error, model, where)) from error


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


def to_yaml(settings: Mapping[str, Any], encoding: str = "utf-8") -> str:
    """For any other encoding it keeps to ASCII, with escapes that YAML reads back."""
    return yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=encoding == "utf-8")


def newer_format(source: str, version: int, newest: int = FORMAT_VERSION) -> InputError:
    return InputError(
        f"{source} has format_version {version}, and this unity-rl reads up to {newest}. "
        "Upgrade unity-rl."
    )


def _copied(data: Any) -> Any:
    """Unlike ``deepcopy``, it parts sections that are one object, so that each can be changed."""
    return {key: _copied(each) for key, each in data.items()} if isinstance(data, Mapping) else data


def _find_preset(name: str) -> Path:
    known = presets()
    if name.lower() in known:
        return known[name.lower()]
    raise InputError(
        f"'{name}' is neither a config file nor a preset. Did you mean "
        f"'{nearest(Path(name).stem, known)}'? The presets are: {', '.join(known)}."
    )


def _as_given(source: str, document: Document, path: Path | None) -> LoadedConfig:
    if not isinstance(document.data, dict):
        raise InputError(
            f"{source} holds no settings. Write them as 'key: value' lines; "
            "'unity-rl check sac' prints a complete example."
        )
    as_stored, document = document.data, replace(document, data=reveal(document.data))
    if is_theirs(document.data):
        return LoadedConfig(source, document, path, TheirFile(document, source))
    document.refuse_repeats(source)
    # Checked ahead of the keys, because a newer format is likely to have unknown ones.
    if (version := stated_version(document.data) or 0) > FORMAT_VERSION:
        raise newer_format(source, version)
    return LoadedConfig(source, document, path, as_stored=as_stored)

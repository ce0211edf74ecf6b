"""From a preset, a file or a mapping, plus overrides, to validated settings."""

import copy
import logging
import os
import re
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from unity_rl.errors import InputError
from unity_rl.settings.explaining import explain, nearest
from unity_rl.settings.run import FORMAT_VERSION, EnvSettings, RunSettings
from unity_rl.settings.yaml_text import Document, KeyPath, parse_yaml, read_yaml

Config = str | os.PathLike[str] | Mapping[str, Any]
Settings = TypeVar("Settings", bound=EnvSettings)

logger = logging.getLogger(__name__)


def presets() -> dict[str, Path]:
    folder = Path(str(resources.files("unity_rl.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_settings(config: Config, overrides: Mapping[str, Any] | None = None) -> RunSettings:
    """``overrides`` maps dotted keys to values, and beats the config."""
    source, document = read_config(config)
    settings = validate(RunSettings, document, overrides or {}, source)
    if settings.format_version > FORMAT_VERSION:
        raise _newer_format(source, settings.format_version)
    return settings


def read_config(config: Config) -> tuple[str, Document]:
    """What to call it in messages, and what it says."""
    if isinstance(config, Mapping):
        return "config", Document(dict(config), {})
    path = _find_config(os.fspath(config))
    document = read_yaml(path)
    _check_document(document, str(path))
    return str(path), document


def default_run_id(config: Config) -> str:
    stem = "" if isinstance(config, Mapping) else Path(config).stem
    return re.sub(r'[\x00-\x1f\\:*?"<>|]', "_", stem)[:50].strip(". ") or "run"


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
    data = copy.deepcopy(document.data)
    for key, value in dotted(overrides.items()).items():
        _assign(data, tuple(key.split(".")), value)

    def where(path: KeyPath) -> str:
        overridden = any(f"{'.'.join(path)}.".startswith(f"{key}.") for key in overrides)
        if overridden or path not in document.lines:
            return ""
        return f"{source}, line {document.lines[path]}: "

    try:
        return model.model_validate(data)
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
        return key, parse_yaml(value, f"--set {key}").data
    return key, value


def warn_of_unused(settings: EnvSettings) -> None:
    for key, reason in settings.unused().items():
        logger.warning("'%s' has no effect: %s.", key, reason)


def to_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)


def _find_config(name: str) -> Path:
    path = Path(name).expanduser()
    known = presets()
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on names that are too long)
        return path
    if name in known:
        return known[name]
    raise InputError(
        f"'{name}' is neither a config file nor a preset. Did you mean "
        f"'{nearest(path.stem, known)}'? The presets are: {', '.join(known)}."
    )


def _check_document(document: Document, source: str) -> None:
    if not isinstance(document.data, dict):
        raise InputError(
            f"{source} holds no settings. Write them as 'key: value' lines; "
            "'unity-rl check sac' prints a complete example."
        )
    if {"behaviors", "default_settings"} & document.data.keys():
        raise InputError(
            f"{source} is an mlagents-learn config, which unity-rl does not read. "
            "Start from the output of 'unity-rl check sac' instead."
        )
    # Checked ahead of the keys, because a newer format is likely to have unknown ones.
    version = str(document.data.get("format_version"))
    if version.isdecimal() and len(version) < 10 and int(version) > FORMAT_VERSION:
        raise _newer_format(source, int(version))


def _newer_format(source: str, version: int) -> InputError:
    return InputError(
        f"{source} has format_version {version}, and this unity-rl reads up to {FORMAT_VERSION}. "
        "Upgrade unity-rl."
    )


def _assign(data: dict[str, Any], path: KeyPath, value: Any) -> None:
    for section in path[:-1]:
        if not isinstance(data.get(section), dict):
            data[section] = {}
        data = data[section]
    data[path[-1]] = os.fspath(value) if isinstance(value, os.PathLike) else value

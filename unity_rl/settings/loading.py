"""From a preset, a file or a mapping, plus overrides, to validated settings."""

import copy
import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from unity_rl.errors import InputError
from unity_rl.paths import user_path
from unity_rl.settings.explaining import explain, nearest
from unity_rl.settings.mlagents.translating import Switches, beside_flags, is_theirs, translate
from unity_rl.settings.run import FORMAT_VERSION, EnvSettings, RunSettings
from unity_rl.settings.yaml_text import Document, KeyPath, assign, parse_yaml, read_yaml

Config = str | os.PathLike[str] | Mapping[str, Any]
Settings = TypeVar("Settings", bound=EnvSettings)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Given:
    """A config that has been read, in our own terms."""

    source: str  # what to call it in messages
    document: Document
    path: Path | None = None
    switches: Switches | None = None  # if it was written for mlagents-learn

    @property
    def default_run_id(self) -> str:
        stem = self.path.stem if self.path else ""
        return re.sub(r'[\x00-\x1f\\:*?"<>|]', "_", stem)[:50].strip(". ") or "run"


def presets() -> dict[str, Path]:
    folder = Path(str(resources.files("unity_rl.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_settings(
    config: Config | Given, overrides: Mapping[str, Any] | None = None
) -> RunSettings:
    """``overrides`` maps dotted keys to values, and beats the config."""
    given = config if isinstance(config, Given) else read_config(config)
    document, changes = given.document, dotted((overrides or {}).items())
    if given.switches is not None:
        document, changes = beside_flags(document, changes)
    settings = validate(RunSettings, document, changes, given.source)
    if settings.format_version > FORMAT_VERSION:
        raise _newer_format(given.source, settings.format_version)
    return settings


def read_config(config: Config) -> Given:
    if isinstance(config, Mapping):
        return _in_our_terms("config", Document(dict(config), {}), None)
    path = _find_config(os.fspath(config))
    return _in_our_terms(str(path), read_yaml(path), path)


def read_stored_config(path: Path) -> Given:
    """A run folder's own. One that mlagents-learn made must not be mistaken for ours."""
    document = read_yaml(path)
    if isinstance(document.data, dict) and is_theirs(document.data):
        raise InputError(
            f"{path.parent} was made by mlagents-learn, whose checkpoints unity-rl cannot load. "
            "Train under another --run-id. 'unity-rl eval' can play the .onnx files there."
        )
    return _in_our_terms(str(path), document, path)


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
        assign(data, key, value)

    def where(path: KeyPath) -> str:
        overridden = any(f"{'.'.join(path)}.".startswith(f"{key}.") for key in overrides)
        line = None if overridden else document.line_of(path)
        return f"{source}, line {line}: " if line else ""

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
        document = parse_yaml(value, f"--set {key}")
        document.refuse_repeats(f"--set {key}")
        return key, document.data
    return key, value


def warn_of_unused(settings: EnvSettings) -> None:
    for key, reason in settings.unused().items():
        logger.warning("'%s' has no effect: %s.", key, reason)


def to_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)


def _find_config(name: str) -> Path:
    path = user_path(name)
    known = presets()
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on names that are too long)
        return path
    if name in known:
        return known[name]
    raise InputError(
        f"'{name}' is neither a config file nor a preset. Did you mean "
        f"'{nearest(path.stem, known)}'? The presets are: {', '.join(known)}."
    )


def _in_our_terms(source: str, document: Document, path: Path | None) -> Given:
    if not isinstance(document.data, dict):
        raise InputError(
            f"{source} holds no settings. Write them as 'key: value' lines; "
            "'unity-rl check sac' prints a complete example."
        )
    if is_theirs(document.data):
        translation, switches = translate(document, source)
        return Given(source, translation, path, switches)
    document.refuse_repeats(source)
    # Checked ahead of the keys, because a newer format is likely to have unknown ones.
    version = str(document.data.get("format_version"))
    if version.isdecimal() and len(version) < 10 and int(version) > FORMAT_VERSION:
        raise _newer_format(source, int(version))
    return Given(source, document, path)


def _newer_format(source: str, version: int) -> InputError:
    return InputError(
        f"{source} has format_version {version}, and this unity-rl reads up to {FORMAT_VERSION}. "
        "Upgrade unity-rl."
    )

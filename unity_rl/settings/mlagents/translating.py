"""A whole ``mlagents-learn`` file, and the flags beside it, as our settings."""

import contextlib
import copy
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from unity_rl.errors import InputError
from unity_rl.settings.mlagents import old_formats, schema
from unity_rl.settings.mlagents.behaviors import translate_behavior, with_defaults
from unity_rl.settings.mlagents.schema import Reader
from unity_rl.settings.overrides import key_path
from unity_rl.settings.run import BehaviorSettings, RunSettings, without_completion
from unity_rl.settings.yaml_text import Document, KeyPath, assign

_THEIR_SECTIONS = schema.File.model_fields.keys() - {"environment_parameters", "debug"}
_RENAMED = {"env_path": "env", "restarts_rate_limit_n": "max_restarts"}
_THEIR_RESTART_RATE = {"max_restarts": 1, "restart_period": 60}
_THEIR_BASE_PORT = "5005"
# Keys of theirs that bear on several of our settings, by the setting that stands for each.
# Overriding that setting edits the file, so that the others follow.
_THEIR_KEYS = {
    "max_steps": "max_steps",
    "keep_checkpoints": "keep_checkpoints",
    "algorithm.name": "trainer_type",
    "algorithm.learning_rate": "hyperparameters.learning_rate",
    "algorithm.learning_rate_schedule": "hyperparameters.learning_rate_schedule",
    "algorithm.clip_schedule": "hyperparameters.epsilon_schedule",
    "algorithm.entropy_schedule": "hyperparameters.beta_schedule",
    "algorithm.actor_epochs": "hyperparameters.num_epoch",
    "algorithm.batch_size": "hyperparameters.batch_size",
    "algorithm.rollout_size": "hyperparameters.buffer_size",
    "algorithm.warmup.steps": "hyperparameters.buffer_init_steps",
    "algorithm.reward_scale": "reward_signals.extrinsic.strength",
    "algorithm.memory": "network_settings.memory",  # these two limit batch_size
    "algorithm.memory.sequence_length": "network_settings.memory.sequence_length",
}


class Switches(NamedTuple):
    """How a run is to start. They are arguments of ``train``, but their files can hold them."""

    resume: bool = False
    force: bool = False
    inference: bool = False


def is_theirs(data: Mapping[str, Any]) -> bool:
    if _THEIR_SECTIONS & data.keys():
        return True
    if (data.keys() - schema.File.model_fields.keys()) & RunSettings.model_fields.keys():
        return False
    return old_formats.is_flat(data) or any(  # 'behaviors' is misspelt, or left out
        isinstance(inner, Mapping) and {"trainer_type", "hyperparameters"} & inner.keys()
        for section in data.values()
        if isinstance(section, Mapping)
        for inner in (section, *section.values())
    )


class TheirFile:
    def __init__(self, document: Document, source: str, quiet: bool = False) -> None:
        self._reader = reader = Reader(document, source, quiet)
        for line, key in document.repeats:
            message = f"{source}, line {line}: '{key}' is set twice. This one counts."
            reader.say(logging.WARNING, message)
        self._was_flat = old_formats.is_flat(document.data)
        reader.document = old_formats.modernize(reader)
        self._file = reader.read(schema.File, reader.document.data, ())
        self.switches = _switches(reader, self._file)

    def translate(self, overrides: Mapping[str, Any]) -> tuple[Document, dict[str, Any]]:
        """The file in our terms, and the overrides to lay over it. Their keys are dotted."""
        data = None
        with contextlib.suppress(InputError):
            data = self._settings(overrides)
        # If the fault is the file's, this reports it. If it is an override's, validation will, in
        # the words that the user typed.
        data = data or self._settings({})
        fitted = _fit_flags(self._reader, data, overrides)
        return Document(data, _lines(self._reader.document)), fitted

    def _settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        reader, file = self._reader, self._file
        needless: dict[str, str] = {}
        behaviors = {}
        for name, own in self._behaviors(overrides).items():
            if (plain := _without_team(name)) != name:
                message = f"teams share one policy, so this serves '{plain}'."
                reader.warn(("behaviors", name), message)
            if plain in behaviors:
                message = f"'{plain}' is listed twice, and its teams share one policy. This counts."
                reader.warn(("behaviors", name), message)
            own = _edited(_edited(own, overrides), overrides, f"per_behavior.{plain}.")
            own = with_defaults(None if self._was_flat else file.default_settings, own)
            behaviors[plain] = translate_behavior(reader, own, ("behaviors", name), needless)
        place, defaults = self._defaults()
        shared = translate_behavior(reader, _edited(defaults, overrides), place, needless)
        if needless:
            reasons = (f"{key} ({reason})" for key, reason in needless.items())
            reader.say(logging.INFO, f"Not needed here: {'; '.join(reasons)}.")

        checkpoints = file.checkpoint_settings
        for own in behaviors.values():  # so that they follow --initialize-from
            if own["initialize_from"] is None:
                del own["initialize_from"]
        return (shared | _environment(reader, file)) | {
            "run_id": checkpoints.run_id,
            "results_dir": checkpoints.results_dir,
            "initialize_from": shared["initialize_from"] or checkpoints.initialize_from,
            "device": file.torch_settings.device or "auto",
            "mlagents_logs": True,
            "listed_behaviors_only": file.default_settings is None,
            "per_behavior": behaviors,
        }

    def _defaults(self) -> tuple[KeyPath, dict[str, Any]]:
        """The section that gives the run's own settings, and its place in the file."""
        if self._file.default_settings is None:
            for name, first in self._file.behaviors.items():
                return ("behaviors", name), (first or {}) | {"init_path": None}
        return ("default_settings",), self._file.default_settings or {}

    def _behaviors(self, overrides: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Those of the file, and any that only an override names."""
        behaviors = {name: own or {} for name, own in self._file.behaviors.items()}
        for path in map(key_path, overrides):
            is_their_key = path[0] == "per_behavior" and ".".join(path[2:]) in _THEIR_KEYS
            if is_their_key and path[1] not in map(_without_team, behaviors):
                behaviors[path[1]] = self._defaults()[1]
        return behaviors


def _without_team(name: str) -> str:
    return re.sub(r"\?team=-?\d+$", "", name)


def _edited(
    behavior: dict[str, Any], overrides: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    behavior = copy.deepcopy(behavior)
    for ours, theirs in _THEIR_KEYS.items():
        if prefix + ours in overrides:
            assign(behavior, theirs, overrides[prefix + ours])
    return behavior


def _fit_flags(
    reader: Reader, data: dict[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Give flags the meaning that they have beside such a file, whose translation is ``data``."""
    fitted = dict(overrides)
    now = {**data, **overrides}
    if _THEIR_RESTART_RATE.keys() & now.keys():
        fitted |= {key: now.get(key, value) for key, value in _THEIR_RESTART_RATE.items()}
    if now["env"] == "editor" and "base_port" in data and "base_port" not in overrides:
        fitted["base_port"] = None
        if str(data["base_port"]) != _THEIR_BASE_PORT:
            message = "base_port is for builds. For the Editor, use --set base_port=N."
            reader.say(logging.WARNING, message)

    source, results = now.get("initialize_from"), Path(now["results_dir"] or "results")
    if source and os.path.isdir(results / source):  # noqa: PTH112 (never raises)
        fitted["initialize_from"] = str(results / source)
    *folders, name = re.split(r"[/\\]", without_completion(str(now["run_id"])))
    if folders and all(folder.strip(". ") and ":" not in folder for folder in folders):
        fitted |= {"results_dir": str(results.joinpath(*folders)), "run_id": name}

    # Each behaviour has every part, if only as None, so a flag must turn a part on in each.
    for key, value in overrides.items():
        if key.partition(".")[0] in BehaviorSettings.model_fields.keys() - {"initialize_from"}:
            for behavior in data["per_behavior"].values():
                assign(behavior, key, value)
    return fitted


def _environment(reader: Reader, file: schema.File) -> dict[str, Any]:
    given, engine = file.env_settings, file.engine_settings
    data: dict[str, Any] = {
        "env": given.env_path or "editor",
        "env_args": list(given.env_args or ()),
        "num_envs": given.num_envs,
        "num_areas": given.num_areas,
        "seed": _unless_negative(given.seed),
        "timeout_wait": given.timeout_wait,
        "max_lifetime_restarts": _unless_negative(given.max_lifetime_restarts),
        "environment_parameters": {
            name: each.model_dump(mode="json") for name, each in file.environment_parameters.items()
        },
    }
    if given.base_port is not None:
        data["base_port"] = given.base_port
    if any(key.startswith("restarts_rate_limit") for key in given.model_fields_set):
        data["max_restarts"] = _unless_negative(given.restarts_rate_limit_n)
        data["restart_period"] = given.restarts_rate_limit_period_s
    if engine.time_scale < 1:
        reader.warn(("engine_settings", "time_scale"), "Unity raises a time_scale below 1 to 1.")
    data["engine"] = engine.model_dump(exclude={"no_graphics", "no_graphics_monitor"}) | {
        "time_scale": max(engine.time_scale, 1),
        "graphics": False if engine.no_graphics else None,
        "monitor": engine.no_graphics_monitor,
    }
    return data


def _switches(reader: Reader, file: schema.File) -> Switches:
    given = file.checkpoint_settings
    if given.load_model:
        reader.warn(("checkpoint_settings", "load_model"), "load_model is taken as resume.")
    if given.train_model:
        reader.warn(("checkpoint_settings", "train_model"), "train_model is not needed.")
    if file.debug:
        reader.warn(("debug",), "'debug' has no effect in a file. Add --debug to the command.")
    resume = given.resume or given.load_model
    return Switches(resume, given.force and not resume, given.inference)


def _unless_negative(limit: int) -> int | None:
    return None if limit < 0 else limit


def _lines(document: Document) -> dict[KeyPath, int]:
    """For the values that are checked only as our settings."""
    lines: dict[KeyPath, int] = {}
    for (section, *rest), line in document.lines.items():
        if section in ("env_settings", "checkpoint_settings", "torch_settings") and rest:
            lines[_RENAMED.get(rest[0], rest[0]),] = line
        elif section in ("engine_settings", "environment_parameters"):
            lines[section.removesuffix("_settings"), *rest] = line
    return lines

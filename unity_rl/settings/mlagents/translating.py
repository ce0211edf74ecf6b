"""Turning an ``mlagents-learn`` file into a config of ours that trains in the same way."""

import copy
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from unity_rl.errors import InputError
from unity_rl.settings.algorithms import SIGNAL_SENSOR_KEYS, LearningSettings
from unity_rl.settings.mlagents import schema
from unity_rl.settings.mlagents.names import OF_THE_RUN, THEIR_NAMES, VISUAL_ENCODERS
from unity_rl.settings.mlagents.reading import MLAgentsFile, Reader, trainer_of, without_team
from unity_rl.settings.run import BehaviorSettings, without_completion
from unity_rl.settings.yaml_text import Document, KeyPath, assign, merged

_MLAGENTS_RESTART_RATE = {"max_restarts": 1, "restart_period": 60}
_MLAGENTS_BASE_PORT = "5005"
# The file's keys that bear on several of our settings, by the setting that stands for each.
# Overriding that setting edits the file, so that the others follow.
_FILE_KEYS = {
    ours: THEIR_NAMES[ours]
    for ours in (
        *("max_steps", "keep_checkpoints", "algorithm.name", "algorithm.learning_rate"),
        *("algorithm.learning_rate_schedule", "algorithm.clip_schedule"),
        *("algorithm.entropy_schedule", "algorithm.actor_epochs", "algorithm.batch_size"),
        *("algorithm.rollout_size", "algorithm.warmup.steps", "algorithm.reward_scale"),
        *("algorithm.memory", "algorithm.memory.sequence_length"),  # these two limit batch_size
    )
}
# Where their linear schedules end.
_FINAL_LEARNING_RATE, _FINAL_BETA, _FINAL_EPSILON = 1e-10, 1e-5, 0.1
_DEVIATION = 1 / 3  # theirs starts at 1, and its actions are divided by 3
_ATTENTION_SIZE = 128
# The translation sets these keys of an algorithm, and no line of a file bears on them.
NOT_FROM_THE_FILE = (
    *("activation", "attention_size", "action_ratios", "initial_deviation"),
    *("formula", "schedule"),
)


def override_in_file(file: MLAgentsFile, overrides: Mapping[KeyPath, Any]) -> MLAgentsFile:
    """Write into the file those overrides that stand for one of its own keys."""
    behaviors = dict(file.behaviors)
    for path in overrides:  # one may name a behaviour that the file does not
        is_file_key = path[0] == "per_behavior" and ".".join(path[2:]) in _FILE_KEYS
        if is_file_key and path[1] not in map(without_team, behaviors):
            behaviors[path[1]] = file.unlisted

    def edited(behavior: dict[str, Any], *prefixes: KeyPath) -> dict[str, Any]:
        behavior = copy.deepcopy(behavior)
        for prefix in ((), *prefixes):
            for ours, theirs in _FILE_KEYS.items():
                stays_frozen = not prefix and ours == "max_steps" and _is_zero(behavior.get(ours))
                if (path := (*prefix, *ours.split("."))) in overrides and not stays_frozen:
                    assign(behavior, theirs, overrides[path])
        return behavior

    behaviors = {
        name: edited(own, ("per_behavior", without_team(name))) for name, own in behaviors.items()
    }
    return replace(file, behaviors=behaviors, unlisted=edited(file.unlisted))


def translate(file: MLAgentsFile) -> Document:
    """The file as a config of ours."""
    reader, sections = file.reader, file.sections
    needless: dict[str, str] = {}
    behaviors = {}
    for name, own in file.behaviors.items():
        place = ("behaviors", name)
        if (plain := without_team(name)) != name:
            reader.warn(place, f"all teams share one policy, so this section serves '{plain}'.")
        if plain in behaviors:
            message = (
                f"'{plain}' is listed twice, but has one policy. This section is the one used."
            )
            reader.warn(place, message)
        behaviors[plain] = _behavior(reader, _with_defaults(file.inherited, own), place, needless)
    shared = _behavior(reader, file.unlisted, file.unlisted_place, needless)
    if needless:
        reasons = (f"{key} ({reason})" for key, reason in needless.items())
        reader.say(logging.INFO, f"These keys are not needed with unity-rl: {'; '.join(reasons)}.")

    checkpoints = sections.checkpoint_settings
    for own in behaviors.values():  # so that they follow --initialize-from
        if own["initialize_from"] is None:
            del own["initialize_from"]
    data = (shared | _environment(reader, sections)) | {
        "run_id": checkpoints.run_id,
        "results_dir": checkpoints.results_dir,
        "initialize_from": shared["initialize_from"] or checkpoints.initialize_from,
        "device": sections.torch_settings.device or "auto",
        "mlagents_logs": True,
        "listed_behaviors_only": sections.default_settings is None,
        "per_behavior": behaviors,
    }
    return Document(data, _lines(reader.document))


def as_mlagents_flags(
    file: MLAgentsFile, data: dict[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The overrides with the meaning that the flags of mlagents-learn have.

    ``data`` is the file's translation, and each of its behaviours is given the shared overrides.
    """
    fitted = dict(overrides)
    now = {**data, **overrides}
    if _MLAGENTS_RESTART_RATE.keys() & now.keys():
        fitted |= {key: now.get(key, value) for key, value in _MLAGENTS_RESTART_RATE.items()}
    if now["env"] == "editor" and "base_port" in data and "base_port" not in overrides:
        fitted["base_port"] = None
        if str(data["base_port"]) != _MLAGENTS_BASE_PORT:
            message = (
                "The file's base_port is only for builds. For the Editor, add --set base_port=N."
            )
            file.reader.say(logging.WARNING, message)

    # A value that is no path is left for validation to refuse.
    source, folder = (
        each if isinstance(each := now.get(key), str | os.PathLike) else None
        for key in ("initialize_from", "results_dir")
    )
    results = Path(folder or "results")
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


def read_anew(old: LearningSettings, new: LearningSettings) -> dict[str, Any]:
    """The values in ``new`` that differ for no edit, if the run began when a signal's gamma and
    network_settings were left unread. With no extrinsic signal, its gamma was then the scene's."""
    values = {
        name: own.model_dump(include={"gamma", *SIGNAL_SENSOR_KEYS})
        for name, own in new.signals.items()
        if name in old.signals and old.signals[name].gamma == "shared"
    }
    return values | {"gamma": new.gamma} if values and not new.reward_scale else values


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


def _unless_negative(limit: int) -> int | None:
    return None if limit < 0 else limit


def _lines(document: Document) -> dict[KeyPath, int]:
    """For the values that are checked only as our settings."""
    lines: dict[KeyPath, int] = {}
    for path, line in document.lines.items():
        if row := OF_THE_RUN.get(".".join(path)):
            lines[*row[0].split(".")] = line
        elif path[0] == "environment_parameters":
            lines[path] = line
    return lines


def _with_defaults(defaults: Mapping[str, Any] | None, own: Mapping[str, Any]) -> dict[str, Any]:
    """Another trainer inherits only the hyperparameters that it has."""
    if defaults is None:
        return dict(own)
    if not defaults.get("reward_signals"):  # they are filled out first, so this is inherited too
        defaults = {**defaults, "reward_signals": {"extrinsic": {}}}
    kind, shared = trainer_of({**defaults, **own}), defaults.get("hyperparameters")
    is_other = kind != trainer_of(defaults) and kind in schema.HYPERPARAMETERS
    if is_other and isinstance(shared, Mapping):
        known = schema.HYPERPARAMETERS[kind].model_fields
        defaults = {**defaults, "hyperparameters": {k: v for k, v in shared.items() if k in known}}
    return merged(defaults, own)


def _behavior(
    reader: Reader, data: Mapping[str, Any], place: KeyPath, needless: dict[str, str]
) -> dict[str, Any]:
    """Keys that have no work to do here are added to ``needless``, each with the reason."""
    kind = trainer_of(data)
    if kind not in schema.HYPERPARAMETERS:
        name = str(data["trainer_type"] or "")[:100]
        problem = f"there is no trainer type '{name}'" if name else "trainer_type is empty"
        raise InputError(
            f"{reader.where((*place, 'trainer_type'))}{problem}. Use ppo, sac or poca: the "
            "plugins of mlagents-learn do not run here."
        )
    data, is_frozen = _without_freezing(data)
    behavior = reader.read(schema.Behavior, data, place)
    given = reader.read(
        schema.HYPERPARAMETERS[kind], behavior.hyperparameters, (*place, "hyperparameters")
    )
    if behavior.framework:
        reader.warn((*place, "framework"), "'framework' has no effect: it is always torch.")
    needless |= _needless_keys(behavior, given)

    network, parts = behavior.network_settings, _optional_parts(reader, behavior, place)
    algorithm = {
        "name": kind,
        "hidden_sizes": [network.hidden_units] * max(network.num_layers, 1),
        "activation": "silu",
        "visual_encoder": VISUAL_ENCODERS.get(network.vis_encode_type, network.vis_encode_type),
        "normalize_observations": network.normalize,
        "attention_size": _ATTENTION_SIZE,
        "goal_conditioning": network.goal_conditioning_type,
        **parts,
        # SAC weighs its temperature against rewards as they are. PPO standardises advantages.
        "normalize_rewards": kind != "sac" and parts["reward_scale"] in (0, 1),
        "learning_rate": given.learning_rate,
        **_schedule("learning_rate", given.learning_rate_schedule, _FINAL_LEARNING_RATE),
    }
    buffer = (*place, "hyperparameters", "buffer_size")
    if isinstance(given, schema.SAC):
        algorithm |= _sac(reader, given, buffer)
        interval = given.reward_signal_steps_per_update if behavior.reward_signals.learned else None
        algorithm["steps_per_signal_update"] = interval
    else:
        algorithm |= _ppo(reader, given, buffer) | {"horizon": behavior.time_horizon}
        if kind == "poca" and algorithm.pop("shared_body"):
            reader.warn((*buffer[:-1], "shared_critic"), "'shared_critic' has no effect on poca.")
    if network.memory and network.memory.sequence_length > algorithm["batch_size"]:
        raise InputError(
            f"{reader.where((*place, 'network_settings', 'memory'))}sequence_length "
            f"({network.memory.sequence_length}) must be at most batch_size "
            f"({algorithm['batch_size']})."
        )

    keep = max(behavior.keep_checkpoints, 0)
    is_even = behavior.even_checkpoints and keep
    interval = max(behavior.max_steps // keep, 1) if is_even else behavior.checkpoint_interval
    return {
        "max_steps": behavior.max_steps,
        "frozen": is_frozen,
        "log_interval": behavior.summary_freq,
        "checkpoint_interval": interval,
        "keep_checkpoints": keep,
        "save_replay": getattr(given, "save_replay_buffer", None) is not False,
        "deterministic": network.deterministic,
        "initialize_from": behavior.init_path,
        "self_play": behavior.self_play and behavior.self_play.model_dump(),
        "algorithm": algorithm,
    }


def _without_freezing(behavior: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """The section less any 0 that keeps it from learning, and whether there was one."""
    data, is_frozen = copy.deepcopy(dict(behavior)), False
    rates = data.get("hyperparameters")
    for section, key in (data, "max_steps"), (rates, "learning_rate"), (rates, "num_epoch"):
        if isinstance(section, dict) and _is_zero(section.get(key)):
            del section[key]
            is_frozen = True
    return data, is_frozen


def _is_zero(value: Any) -> bool:
    return bool(re.fullmatch(r"0+(\.0*)?(e[+-]?\d+)?", str(value).lower()))


def _ppo(reader: Reader, given: schema.PPO, buffer: KeyPath) -> dict[str, Any]:
    if given.buffer_size < given.batch_size:
        reader.warn(buffer, "buffer_size is below batch_size, so each batch is the whole buffer.")
    schedule = given.learning_rate_schedule
    return {
        "critic_learning_rate": given.learning_rate,
        "batch_size": min(given.batch_size, given.buffer_size),
        "rollout_size": given.buffer_size,
        "actor_epochs": given.num_epoch,
        "critic_epochs": given.num_epoch,
        "gae_lambda": given.lambd,
        "action_ratios": "separate",
        "clip": given.epsilon,
        **_schedule("clip", given.epsilon_schedule or schedule, _FINAL_EPSILON),
        "entropy_weight": given.beta,
        **_schedule("entropy", given.beta_schedule or schedule, _FINAL_BETA, "entropy_weight"),
        "initial_deviation": _DEVIATION,
        "shared_body": given.shared_critic,
    }


def _sac(reader: Reader, given: schema.SAC, buffer: KeyPath) -> dict[str, Any]:
    if given.buffer_size < 2 * given.batch_size:
        reader.warn(buffer, "buffer_size is raised to twice batch_size, the least that SAC needs.")
    waits = given.buffer_init_steps
    return {
        "batch_size": given.batch_size,
        "replay_size": max(given.buffer_size, 2 * given.batch_size),
        "steps_per_update": given.steps_per_update,
        "tau": given.tau,
        "temperature": given.init_entcoef,
        "warmup": {"steps": waits, "distribution": "policy" if waits else "uniform"},
    }


def _schedule(name: str, schedule: str, final: float, final_name: str = "") -> dict[str, Any]:
    end = final if schedule == "linear" else None
    return {f"{name}_schedule": schedule, f"final_{final_name or name}": end}


def _optional_parts(reader: Reader, behavior: schema.Behavior, place: KeyPath) -> dict[str, Any]:
    """Every part is given, if only as None, so that none is inherited from another behaviour."""
    signals, memory = behavior.reward_signals, behavior.network_settings.memory
    learned = signals.learned
    # A file that lists only other signals has no reward from the scene.
    has_extrinsic = not learned or "extrinsic" in signals.model_fields_set
    return {
        "gamma": signals.extrinsic.gamma,
        "reward_scale": signals.extrinsic.strength * has_extrinsic,
        "memory": memory
        and {"size": memory.memory_size, "sequence_length": memory.sequence_length},
        "cloning": behavior.behavioral_cloning and _cloning(behavior.behavioral_cloning),
        **dict.fromkeys(("curiosity", "rnd", "gail")),
        **{
            name: _signal(reader, each, (*place, "reward_signals", name))
            for name, each in learned.items()
        },
    }


def _signal(reader: Reader, given: schema.Curiosity, place: KeyPath) -> dict[str, Any]:
    network = given.network_settings
    for key in network.changed("memory", "deterministic"):
        reader.warn(
            (*place, "network_settings", key),
            f"'{key}' has no effect on a reward signal, here or in mlagents-learn.",
        )
    units = network.hidden_units
    if given.encoding_size and "network_settings" in given.model_fields_set:
        reader.warn(
            (*place, "encoding_size"),
            "'encoding_size' has no effect, since network_settings is given.",
        )
    elif given.encoding_size:
        units = given.encoding_size
    signal: dict[str, Any] = {
        "strength": given.strength,
        "gamma": given.gamma,
        "hidden_sizes": [units] * max(network.num_layers, 1),
        "learning_rate": given.learning_rate,
        "formula": "mlagents",
        "normalize_observations": network.normalize,
        "visual_encoder": VISUAL_ENCODERS.get(network.vis_encode_type, network.vis_encode_type),
        "goal_conditioning": network.goal_conditioning_type,
    }
    if isinstance(given, schema.GAIL):
        signal |= {"path": given.demo_path} | given.model_dump(include={"use_actions", "use_vail"})
    return signal


def _cloning(given: schema.Cloning) -> dict[str, Any]:
    return {
        "path": given.demo_path,
        "strength": given.strength,
        "steps": given.steps or None,
        "initial_updates": 0,
        "batch_size": given.batch_size or None,
        "epochs": given.num_epoch or 3,
        "samples_per_epoch": given.samples_per_update or None,
        "schedule": "mlagents",
    }


def _needless_keys(behavior: schema.Behavior, given: schema.PPO | schema.SAC) -> dict[str, str]:
    needless = {}
    if "threaded" in behavior.model_fields_set:
        needless["threaded"] = "the game always runs on while the policy learns"
    if "network_settings" in behavior.reward_signals.extrinsic.model_fields_set:
        needless["extrinsic.network_settings"] = "that signal has no network"
    if isinstance(given, schema.SAC):
        if "time_horizon" in behavior.model_fields_set:
            needless["time_horizon"] = "SAC stores each step at once"
        if given.reward_signal_steps_per_update and not behavior.reward_signals.learned:
            needless["reward_signal_steps_per_update"] = "no reward signal is learned"
    return needless

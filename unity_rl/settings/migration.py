"""Bringing settings of an earlier format to the present one, before validation.

To add, rename or remove a setting after a release, raise ``FORMAT_VERSION`` and put a line under
that number in ``CHANGES``. That serves configs, runs and checkpoints alike. A name that has been
renamed or removed must not be used again, since a config need not say which format it has.
"""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from unity_rl.settings.algorithms import SETTINGS_OF, algorithm_name
from unity_rl.settings.fields import whole_number
from unity_rl.settings.run import (
    FORMAT_VERSION,
    OFF_BY_DEFAULT,
    AutoChoice,
    BehaviorSettings,
    as_inherited,
    env_kind,
)
from unity_rl.settings.yaml_text import assign, section_at

logger = logging.getLogger(__name__)

_OFF = ("none", "false", "no", "off", "0")  # a file's values are still text here


@dataclass(frozen=True)
class Added:
    key: str
    old_value: Any  # the one that does what was done before there was such a setting
    algorithms: tuple[str, ...] = ()  # those that it concerns, if not all


@dataclass(frozen=True)
class Renamed:
    key: str
    new_key: str
    algorithms: tuple[str, ...] = ()


@dataclass(frozen=True)
class Removed:
    """It is dropped from a config of any format, with a warning only if it was turned on."""

    key: str
    algorithms: tuple[str, ...] = ()


# A function edits a whole config in place, for what the three above cannot say.
Change = Added | Renamed | Removed | Callable[[dict[str, Any]], None]


def _forget_image_order_of_gym(config: dict[str, Any]) -> None:
    """It never had an effect there, and the old default would now be taken for a choice."""
    if env_kind(config.get("env")) == "gym" and config.get("float_image_order") == "hwc":
        del config["float_image_order"]


def _keep_image_layout_of_gym(config: dict[str, Any]) -> None:
    """A run's weights fit only the sensors that it began with."""
    is_gym = env_kind(config.get("env")) == "gym"
    config.setdefault("gym_image_layout", "legacy" if is_gym else "auto")


def _keep_one_cloned_batch_with_replay(config: dict[str, Any]) -> None:
    """``cloning.epochs`` counted only for PPO and POCA."""
    key = "algorithm.cloning.epochs"
    for section, effective in list(_sections(config, key)):
        if epochs := section_at(effective, ["algorithm", "cloning"]).get("epochs"):
            assign(section, key, epochs if _algorithm_of(effective) in ("ppo", "poca") else None)


def _rename_own_algorithms(config: dict[str, Any]) -> None:
    """A user could register these names, until they became ours."""
    for section, _ in _sections(config, "algorithm.name"):
        algorithm = section_at(section, ["algorithm"])
        if algorithm.get("name") in ("auto", "softq") and "options" in algorithm:
            algorithm["name"] = f"my_{algorithm['name']}"


_FIRST_SIGNALS = {
    "gamma": "shared",
    "formula": "standard",
    "normalize_observations": False,
    "visual_encoder": "small",
    "goal_conditioning": "hyper",
}

# By the format that brought them. A new default needs no line, since a run stores every setting.
CHANGES: dict[int, list[Change]] = {
    2: [
        _rename_own_algorithms,
        Added("algorithm.action_ratios", "joint", ("ppo", "poca")),
        *(
            Added(f"algorithm.{name}.{key}", value)
            for name in ("curiosity", "rnd", "gail")
            for key, value in _FIRST_SIGNALS.items()
        ),
        Added("algorithm.cloning.schedule", "standard"),
        Added("algorithm.architecture", "standard"),
        Added("algorithm.actor_layer_norm", False),
        Added("algorithm.critic_warmup_steps", 0, tuple(SETTINGS_OF)),
        Added("algorithm.gamma_warmup_steps", 0, ("sac", "ddpg", "td3", "dqn", "cacla")),
        Added("algorithm.group_credit", False, ("sac",)),
        Added("algorithm.weight_averaging", 0.02, tuple(SETTINGS_OF)),  # training is the same
        Added("algorithm.weight_averaging", 0.0),  # for a user's own algorithm
        Added("auto_choices", {}),
        Added("device_choices", {}),
        Added("encoders", {}),
        Added("algorithm.encoder", []),
        Added("frozen", False),
        Added("keep_spread", 5),  # older runs gain it too
        Added("self_play.fixed_opponents", []),
        Added("self_play.fixed_opponent_ratio", 0.25),
        Added("target_window", 100),
        Added("average_over_agents", False),
        Added("renamed_sensors", {}),
        Added("final_evaluation_seconds", None),  # older runs gain the final evaluation too
        _forget_image_order_of_gym,
        _keep_image_layout_of_gym,
        _keep_one_cloned_batch_with_replay,
        Removed("compile"),
        Removed("bf16"),
    ],
}


def migrate(config: Mapping[str, Any], warn: bool = False) -> dict[str, Any]:
    """A config in the present format. ``warn`` tells the user of removed settings.

    One with no ``format_version`` may use old names, but what it leaves out has today's default.
    """
    data, version = copy.deepcopy(dict(config)), stated_version(config)
    for change in _changes_since(version):
        if callable(change):
            change(data)
            continue
        for section, effective in _sections(data, change.key):
            if not change.algorithms or _algorithm_of(effective) in change.algorithms:
                _apply(change, section, effective, warn)
    if version is not None and version < FORMAT_VERSION:
        data["format_version"] = FORMAT_VERSION
    return data


def with_present_names(config: Mapping[str, Any], warn: bool = False) -> dict[str, Any]:
    """Only the renaming and removing of ``migrate``. No key is added, and the version stays."""
    version = {key: config[key] for key in config if key == "format_version"}
    return migrate({key: config[key] for key in config if key not in version}, warn) | version


def migrate_algorithm(section: dict[str, Any], version: int) -> dict[str, Any]:
    """The ``algorithm`` section alone, as a checkpoint stores it."""
    return migrate({"format_version": version, "algorithm": section})["algorithm"]


def stated_version(config: Mapping[str, Any]) -> int | None:
    """None also for a bad value, which validation reports."""
    try:
        version = whole_number(config.get("format_version"))
    except ValueError:
        return None
    return version if version > 0 else None


def _changes_since(version: int | None) -> list[Change]:
    changes = [
        each
        for since in sorted(CHANGES)
        for each in CHANGES[since]
        if since > (version or 0) or isinstance(each, Removed)
    ]
    return changes if version else [each for each in changes if isinstance(each, Renamed | Removed)]


def _apply(
    change: Added | Renamed | Removed,
    section: dict[str, Any],
    effective: dict[str, Any],
    warn: bool,
) -> None:
    *parents, name = change.key.split(".")
    if isinstance(change, Added):
        if _lacks(effective, parents, name):
            assign(section, change.key, copy.deepcopy(change.old_value))
    elif name in (holder := section_at(section, parents)):
        value = holder.pop(name)
        if isinstance(change, Renamed):
            *parents, name = change.new_key.split(".")
            if name not in section_at(section, parents):
                assign(section, change.new_key, value)
        elif warn and str(value).lower() not in _OFF:
            logger.warning(
                "'%s' is no longer a setting, so training goes on without it.", change.key
            )


def _sections(data: dict[str, Any], key: str) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each section that can hold the key: as it is written, and with what it inherits."""
    yield data, data
    if key.partition(".")[0] in BehaviorSettings.model_fields:
        for own in section_at(data, ["per_behavior"]).values():
            if isinstance(own, dict):
                yield own, as_inherited(data, own)
    if key.partition(".")[0] in AutoChoice.model_fields:
        choices = section_at(data, ["auto_choices"]).values()
        yield from ((each, each) for each in choices if isinstance(each, dict))


def _algorithm_of(section: dict[str, Any]) -> str:
    return algorithm_name(section_at(section, ["algorithm"]))


def _lacks(data: Any, parents: list[str], name: str) -> bool:
    """A part that is off lacks nothing: giving it a key would turn it on."""
    for key in parents:
        data = data.get(key, None if key in OFF_BY_DEFAULT else {})
        if not isinstance(data, dict):
            return False
    return name not in data

"""The settings of a behaviour that starts from trained weights, where the user has chosen none.

A preset's or a default network would not fit those weights, so it gives way to theirs.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from unity_rl.settings.algorithms import LearningSettings, OffPolicySettings, OnPolicySettings
from unity_rl.settings.loading import PRESET, presets, read_config
from unity_rl.settings.run import BehaviorSettings
from unity_rl.settings.yaml_text import dotted, merged
from unity_rl.types import Spec

CRITIC_KEYS = ("shared_body", "value_network", "twin_critics")
# The last word of a key of ours or of mlagents-learn's, where it is not that of the setting.
_SETTING_OF = {
    **dict.fromkeys(("hidden_units", "num_layers"), "hidden_sizes"),
    **dict.fromkeys(("size", "memory_size", "use_recurrent"), "memory"),
    "normalize": "normalize_observations",
    "vis_encode_type": "visual_encoder",
    "goal_conditioning_type": "goal_conditioning",
    "shared_critic": "shared_body",
}
_SIGNALS = {"reward_signals", "curiosity", "rnd", "gail"}
_WARMUP_ROLLOUTS, _WARMUP_UPDATES = 2.5, 1000
_MOST_WARMUP = 0.25  # of max_steps
_EPSILON = 0.1


def chosen_settings(record: Mapping[str, Any], behavior: str, own: LearningSettings) -> set[str]:
    """The last words of the keys that the user's own config and flags give this behaviour."""
    config = record["config"] or {}  # None if the record was lost
    is_preset = any(read_config(name).document.data == config for name in presets())
    stated = dotted(({} if is_preset else config).items())
    if PRESET in record["flags"]:  # which has replaced the config's own
        stated = {key: each for key, each in stated.items() if "memory" in key}
    chosen = set()
    for key in (stated.keys() - _filled_in(stated, own)) | dotted(record["flags"].items()).keys():
        section, _, rest = key.partition(".")
        if section in ("per_behavior", "behaviors"):
            if not rest.startswith((f"{behavior}.", f"{behavior}?team=")):
                continue
            key = rest.removeprefix(behavior)
        *parents, last = key.split(".")
        if _SIGNALS.isdisjoint(parents) and section != "environment_parameters":
            chosen.add(_SETTING_OF.get(last, last))
        if parents[-1:] == ["memory"]:
            chosen.add("has_memory")
    return chosen


def _filled_in(stated: Mapping[str, Any], own: LearningSettings) -> set[str]:
    """The defaults in a config that lists most settings, as those of ``check`` and of a run do."""
    values, defaults = (dotted([("algorithm", each.model_dump())]) for each in (own, type(own)()))
    if len(defaults.keys() & stated.keys()) <= len(defaults) / 2:
        return set()
    copies = {key for key in stated if key.startswith("behaviors.")}  # for ML-Agents' tools
    return copies | {key for key, value in defaults.items() if values.get(key) == value}


def following(
    own: BehaviorSettings, spec: Spec, trained: LearningSettings, then: Spec, chosen: set[str]
) -> LearningSettings:
    """``then`` is the spec that the weights were trained with."""
    algorithm = own.algorithm
    wanted = _network(algorithm, spec, trained, then)
    if "has_memory" in chosen and not wanted["memory"]:
        del wanted["memory"]
    if has_other_critic(algorithm, trained, chosen):
        most = own.max_steps * _MOST_WARMUP or float("inf")
        wanted["critic_warmup_steps"] = int(min(_warmup_steps(algorithm), most))
    exploration = getattr(algorithm, "exploration", None)
    if exploration and exploration.kind == "epsilon" and "start" not in chosen:
        wanted["exploration"] = {"start": min(exploration.start, max(exploration.end, _EPSILON))}
    if getattr(algorithm, "gamma_warmup_steps", 0):  # a low discount would undo far-sighted play
        wanted["gamma_warmup_steps"] = 0
    for key, value in wanted.items():
        if key not in chosen:
            with contextlib.suppress(ValidationError):  # this algorithm has no such network
                algorithm = type(algorithm)(**merged(algorithm.model_dump(), {key: value}))
    return algorithm


def has_other_critic(own: LearningSettings, trained: LearningSettings, chosen: set[str]) -> bool:
    if own.name != trained.name:
        return True
    return any(getattr(own, k, None) != getattr(trained, k, None) for k in chosen & {*CRITIC_KEYS})


def normalizes_actor(settings: LearningSettings) -> bool:
    return bool(getattr(settings, actor_norm_key(settings)))


def actor_norm_key(settings: LearningSettings) -> str:
    return "layer_norm" if settings.policy_is_critic else "actor_layer_norm"


def _network(
    own: LearningSettings, spec: Spec, trained: LearningSettings, then: Spec
) -> dict[str, Any]:
    is_standard = trained.architecture == "standard"
    keys = ["hidden_sizes", "architecture", "normalize_observations"]
    keys += ["activation"] * is_standard
    before, now = ({"image" if s.is_image else s.role for s in x.sensors} for x in (then, spec))
    keys[:0] = ["visual_encoder"] * ("image" in before & now)  # an architecture may depend on it
    keys += ["goal_conditioning"] * any(each.role == "goal" for each in then.sensors)
    keys += ["entity_encoder"] * ("entities" in before & now)
    if is_standard and ("entities" in before & now or own.name == trained.name == "poca"):
        keys.append("attention_size")
    if own.name == trained.name:
        keys += [key for key in (*CRITIC_KEYS, "layer_norm") if hasattr(trained, key)]
    wanted = {key: getattr(trained, key) for key in keys}
    wanted[actor_norm_key(own)] = normalizes_actor(trained)
    if not is_standard and "goal" in now - before:  # it would take the place of a trained layer
        wanted["goal_conditioning"] = "none"
    wanted["memory"] = None
    if memory := trained.memory_settings:
        length = min((own.memory_settings or memory).sequence_length, own.batch_size)
        wanted["memory"] = {"size": memory.size, "sequence_length": length}
    return wanted


def _warmup_steps(settings: LearningSettings) -> float:
    if isinstance(settings, OnPolicySettings):
        return _WARMUP_ROLLOUTS * settings.rollout_size
    if isinstance(settings, OffPolicySettings):
        return settings.warmup.steps + _WARMUP_UPDATES * settings.steps_per_update
    return 0

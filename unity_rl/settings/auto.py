"""The rules by which ``auto`` chooses a behaviour's learning settings from what its scene is like.

docs/auto.md gives the same rules in words.
"""

import math
from dataclasses import dataclass
from typing import Any

from unity_rl.settings.algorithms import AutoSettings, LearningSettings
from unity_rl.settings.run import AutoChoice
from unity_rl.types import Spec

MANY_OBJECTS = 12
_MANY_JOINTS = 6  # continuous actions
_TUNED = ("softq", "sac", "ppo", "poca")
# An update's time on one core of a recent desktop: a fixed part, and so many passes through a
# network of the policy's size for each step of the batch.
_UPDATE_COSTS = {"softq": (0.6e-3, 4), "sac": (1.2e-3, 12)}
_MULTIPLY_ADDS_PER_SECOND = 25e9
_LEAST_STEPS_PER_UPDATE = 2


@dataclass(frozen=True)
class Survey:
    """What a behaviour showed under random actions. The defaults serve one that was not there."""

    steps: int = 0
    seconds_per_step: float = 0.0
    has_groups: bool = False
    has_rivals: bool = False  # the scene has several teams
    found_reward: bool = True
    objects: float = MANY_OBJECTS  # that typically stand out in its busiest image


def choose(
    spec: Spec,
    survey: Survey,
    given: AutoSettings,
    trained: LearningSettings | None = None,
    has_own_encoder: bool = False,
) -> tuple[AutoChoice, list[str]]:
    """With the reasons, as clauses. ``trained`` is what its starting weights were trained with."""
    name, reason = _choose_algorithm(spec, survey, given, trained)
    reasons, sensors = [reason], spec.sensors
    reasons += ["its agents share rewards in groups"] * survey.has_groups
    has_images = any(sensor.is_image for sensor in sensors)
    values = sum(sensor.size for sensor in sensors)
    width = 256 if spec.continuous_actions >= 10 else 64 if values <= 16 else 128
    algorithm: dict[str, Any] = {"name": name, "hidden_sizes": [width, width]}
    if has_images and not has_own_encoder:
        is_busy = survey.objects >= MANY_OBJECTS
        algorithm["visual_encoder"] = "keypoints_and_map" if is_busy else "keypoints"
        reasons.append(f"its images show {'many' if is_busy else 'few'} objects")
    if any(sensor.role == "entities" for sensor in sensors) and not has_own_encoder:
        algorithm["attention_size"] = 32

    if name in ("ppo", "poca"):
        algorithm |= {"activation": "relu", "actor_epochs": 3, "critic_epochs": 3}
        algorithm["entropy_weight"] = 0.01 if spec.discrete_branches else 0.003
        if not survey.found_reward and needs_reward(given, trained):
            algorithm["curiosity"] = {}
    else:
        algorithm["batch_size"] = 32 if has_images else 128
        # With a low discount a body learns to lunge forward, and then keeps that gait.
        if not _is_body(spec):
            algorithm["gamma_warmup_steps"] = 600_000 if has_images else 150_000
        if name == "sac":
            algorithm |= {"tau": 0.06, "group_credit": survey.has_groups}
        if given.memory:
            algorithm["batch_size"] = max(2 * algorithm["batch_size"], given.memory.sequence_length)
        rate = _steps_per_update(spec, survey, algorithm, given)
        algorithm["steps_per_update"] = rate
        if survey.seconds_per_step:
            reasons.append(f"the game makes about {_rounded(1 / survey.seconds_per_step)} steps/s")
    if given.memory and given.memory.sequence_length > algorithm.get("batch_size", 256):
        algorithm["batch_size"] = given.memory.sequence_length
    if name in ("ppo", "poca"):
        algorithm["rollout_size"] = max(2048, given.batch_size or algorithm.get("batch_size", 0))

    plays_itself = survey.has_rivals and given.teams_compete
    reasons += ["the scene has several teams"] * plays_itself
    choice = {"algorithm": algorithm, "self_play": {} if plays_itself else None}
    return AutoChoice.model_validate(choice), reasons


def needs_reward(given: AutoSettings, trained: LearningSettings | None) -> bool:
    """Whether the choice depends on random play finding a reward, which can take a while."""
    return not (given.signals or given.cloning or trained)


def describe(settings: LearningSettings, plays_itself: bool) -> str:
    """Such as: softq, with layers of 128 and 128, and an update every 16 steps"""
    layers = " and ".join(map(str, settings.hidden_sizes))
    parts = [f"layers of {layers}" if layers else "no hidden layers"]
    parts += [f"the encoder {settings.visual_encoder}"] * (settings.visual_encoder != "small")
    parts += [*settings.signals, *["self-play"] * plays_itself]
    if rate := getattr(settings, "steps_per_update", None):
        last = f"an update every {rate:g} steps"
    else:
        last = f"a round of learning every {getattr(settings, 'rollout_size', 0):,} steps"
    return f"{settings.name}, with {', '.join(parts)}, and {last}"


def _choose_algorithm(
    spec: Spec, survey: Survey, given: AutoSettings, trained: LearningSettings | None
) -> tuple[str, str]:
    name = trained.name if trained else None
    if name in _TUNED and not (name == "softq" and (spec.continuous_actions or given.cloning)):
        return str(name), f"its starting weights were trained with {name}"
    on_policy = "poca" if survey.has_groups else "ppo"
    if given.cloning or given.gail:
        return on_policy, "it learns from demonstrations"
    if given.signals:
        return on_policy, "it has a reward for exploring"
    if not (survey.found_reward or trained):
        return on_policy, f"random play found no reward in {survey.steps:,} steps"
    if spec.continuous_actions:
        return "sac", "it has continuous actions"
    return "softq", "its actions are all discrete"


def _is_body(spec: Spec) -> bool:
    has_images = any(sensor.is_image for sensor in spec.sensors)
    return spec.continuous_actions >= _MANY_JOINTS and not has_images


def _steps_per_update(
    spec: Spec, survey: Survey, algorithm: dict[str, Any], given: AutoSettings
) -> int:
    """Updates take about as long as the game does, since the two run side by side. A fast game
    waits all the same, because fewer updates would need more than proportionally more steps."""
    width, attention = algorithm["hidden_sizes"][0], algorithm.get("attention_size", 0)
    multiply_adds = width**2
    for sensor in spec.sensors:
        if sensor.is_image:
            multiply_adds += 16 * sensor.size + 400_000  # the patches, and the 3×3 convolution
        elif sensor.role == "entities":
            multiply_adds += sensor.shape[0] * 6 * attention**2
        else:
            multiply_adds += sensor.size * width
    fixed, passes = _UPDATE_COSTS[algorithm["name"]]
    batch_size = given.batch_size or algorithm["batch_size"]
    seconds = fixed + passes * batch_size * multiply_adds / _MULTIPLY_ADDS_PER_SECOND
    most = 8 if any(each.is_image for each in spec.sensors) else 4 if _is_body(spec) else 16
    if given.memory:  # each step of a sequence is a few more operations
        seconds, most = seconds + 0.1e-3 * given.memory.sequence_length, 4 * most
    rate = seconds / max(survey.seconds_per_step, 1e-9)
    return 2 ** round(math.log2(min(max(rate, _LEAST_STEPS_PER_UPDATE), most)))


def _rounded(number: float) -> str:
    return f"{float(f'{number:.2g}'):,.10g}"

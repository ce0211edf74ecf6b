"""Settings that turn out to have no effect once a scene's behaviours are known."""

import logging
from collections.abc import Collection

from unity_rl.errors import InputError
from unity_rl.settings.algorithms import LearningSettings, OffPolicySettings
from unity_rl.settings.explaining import is_slip
from unity_rl.steps import Spec

_IF_THERE_ARE_TWO = (
    " If these are two behaviours, list both under per_behavior (or under behaviors, in a file "
    "for mlagents-learn)."
)

logger = logging.getLogger(__name__)


def refuse_misspelt_behavior(
    name: str, known: Collection[str], listed: Collection[str], watched: Collection[str]
) -> None:
    """Stop if the config has a name that is nearly this behaviour's, and is no known one's.

    ``listed`` are those under ``per_behavior``, and ``watched`` those that a curriculum waits for.
    Any other name may be that of a behaviour which has yet to appear.
    """
    for subject, names in (("The config lists", listed), ("A curriculum waits for", watched)):
        for typed in (each for each in names if each not in known):
            plain = typed.partition("?team=")[0]
            is_same, is_close = plain.casefold() == name.casefold(), is_slip(plain, name)
            if is_same or (is_close and not (typed in listed and name in listed)):
                advice = "" if is_same else _IF_THERE_ARE_TWO
                raise InputError(
                    f"{subject} '{typed}', but the scene's behaviour is '{name}'. Write the name "
                    f"as the scene does, letter case included.{advice}"
                )
            if is_close:
                logger.warning(
                    "%s '%s', which has not appeared. Is '%s' meant?", subject, typed, name
                )


def unused_in_scene(settings: LearningSettings, spec: Spec) -> dict[str, str]:
    def idle(condition: bool, reason: str, *names: str) -> dict[str, str]:
        known = [name for name in names if name in type(settings).model_fields]
        return settings.idle(condition, reason, *known)

    images = [sensor.is_image for sensor in spec.sensors]
    roles = {sensor.role for sensor in spec.sensors}
    attends = "entities" in roles and settings.entity_encoder == "attention"
    discrete_only = not spec.continuous_actions, "it has no continuous actions"
    unused = (
        idle(not any(images), "it has no image sensors", "visual_encoder")
        | idle("entities" not in roles, "it has no BufferSensor", "entity_encoder")
        | idle(not attends and settings.name != "poca", "it uses no attention", "attention_size")
        | idle("goal" not in roles, "it has no goal sensors", "goal_conditioning")
        | idle(all(images), "it has only image sensors", "normalize_observations")
        | idle(*discrete_only, "initial_deviation", "target_entropy_per_action")
        | idle(not spec.discrete_branches, "it has no discrete actions", "target_entropy_fraction")
    )
    if isinstance(settings, OffPolicySettings):
        is_random = settings.warmup.distribution != "policy"
        warmup = settings.warmup.idle(*discrete_only, "ou_sigma", *["distribution"] * is_random)
        unused |= {f"warmup.{key}": reason for key, reason in warmup.items()}
    return unused

"""Settings that turn out to have no effect once a behaviour's sensors and actions are known."""

from unity_rl.settings.algorithms import LearningSettings, OffPolicySettings
from unity_rl.steps import Spec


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

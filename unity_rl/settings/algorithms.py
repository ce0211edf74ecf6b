"""The settings under ``algorithm``. They live apart from the algorithms so as not to need torch.

The defaults of each class are that algorithm's general preset.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, JsonValue, Tag, model_validator

from unity_rl.settings.exploration import (
    ChoiceSettings,
    NoiseSettings,
    StepsPerUpdate,
    WarmupSettings,
)
from unity_rl.settings.fields import Count, Fraction, NonNegative, Positive, PositiveCount, Section

Layers = Annotated[tuple[Annotated[PositiveCount, Field(le=8192)], ...], Field(max_length=16)]
Schedule = Literal["constant", "linear"]
Tau = Annotated[float, Field(gt=0, le=1)]
NStep = Annotated[PositiveCount, Field(le=100)]
_CONSTANT = "its schedule is constant"


class LearningSettings(Section):
    """What every algorithm has."""

    name: str
    hidden_sizes: Layers = (128, 128)
    activation: Literal["silu", "relu", "tanh"] = "silu"
    visual_encoder: Literal["small", "nature", "resnet", "match3", "fully_connected"] = "small"
    normalize_observations: bool = True
    normalize_rewards: bool = True
    reward_clip: Positive | None = None
    reward_scale: NonNegative = 1.0
    gamma: Fraction = 0.99
    batch_size: PositiveCount = 256
    optimizer: Literal["adam", "radam", "rmsprop"] = "adam"
    learning_rate: Positive = 2e-3
    learning_rate_schedule: Schedule = "constant"
    final_learning_rate: NonNegative | None = None
    max_gradient_norm: Positive | None = None
    loss: Literal["squared", "huber"] = "squared"

    def unused(self) -> dict[str, str]:
        is_constant = self.learning_rate_schedule == "constant"
        return (
            super().unused()
            | self.idle(is_constant, _CONSTANT, "final_learning_rate")
            | self.idle(self.normalize_rewards, "normalize_rewards undoes it", "reward_scale")
        )


class PrioritySettings(Section):
    enabled: bool = False
    alpha: Fraction = 0.6
    beta: Fraction = 0.4
    final_beta: Fraction = 1.0

    def unused(self) -> dict[str, str]:
        return self.idle(not self.enabled, "enabled is false", "alpha", "beta", "final_beta")


class OffPolicySettings(LearningSettings):
    """What every algorithm that learns from replay has."""

    layer_norm: bool = True
    replay_size: PositiveCount | None = None
    steps_per_update: StepsPerUpdate = 10.0
    n_step: NStep = 3
    tau: Tau = 0.02
    target_update_interval: PositiveCount = 1
    prioritized_replay: PrioritySettings = PrioritySettings()
    warmup: WarmupSettings = WarmupSettings()

    @model_validator(mode="after")
    def _replay_holds_a_batch(self) -> Self:
        # A one-step episode takes two rows of replay: its first observation and its last.
        if self.replay_size is not None and self.replay_size < 2 * self.batch_size:
            raise ValueError(
                f"replay_size ({self.replay_size}) must be at least twice "
                f"batch_size ({self.batch_size})"
            )
        return self


class SacSettings(OffPolicySettings):
    name: Literal["sac"] = "sac"
    temperature: Positive = 0.03
    learn_temperature: bool = True
    target_entropy_per_action: Annotated[float, Field(le=0.69)] = -1.0
    target_entropy_fraction: Fraction = 0.15
    value_network: bool = False

    def unused(self) -> dict[str, str]:
        targets = "target_entropy_per_action", "target_entropy_fraction"
        fixed = self.idle(not self.learn_temperature, "learn_temperature is false", *targets)
        return super().unused() | fixed


class DdpgSettings(OffPolicySettings):
    name: Literal["ddpg", "td3"] = "ddpg"
    learning_rate: Positive = 1e-3
    critic_learning_rate: Positive = 2e-3
    critic_weight_decay: NonNegative = 0.0
    saturation_penalty: NonNegative = 1e-3
    noise: NoiseSettings = NoiseSettings()
    twin_critics: bool = False
    target_noise: NonNegative = 0.0
    target_noise_clip: NonNegative = 0.5
    actor_interval: PositiveCount = 1

    def unused(self) -> dict[str, str]:
        return super().unused() | self.idle(
            self.target_noise == 0, "target_noise is 0", "target_noise_clip"
        )


class Td3Settings(DdpgSettings):
    name: Literal["td3"] = "td3"
    learning_rate: Positive = 2e-3
    tau: Tau = 0.04
    twin_critics: bool = True
    target_noise: NonNegative = 0.2
    actor_interval: PositiveCount = 2


class CaclaSettings(OffPolicySettings):
    name: Literal["cacla"] = "cacla"
    learning_rate: Positive = 1e-3
    critic_learning_rate: Positive = 2e-3
    # The critic values the policy that filled replay, so replay must stay recent.
    replay_size: PositiveCount | None = 10_000
    noise: NoiseSettings = NoiseSettings(sigma=0.5)


class DqnSettings(OffPolicySettings):
    name: Literal["dqn"] = "dqn"
    learning_rate: Positive = 1e-3
    batch_size: PositiveCount = 128
    double: bool = True
    exploration: ChoiceSettings = ChoiceSettings()
    frozen_heads: tuple[Count, ...] = ()

    @model_validator(mode="after")
    def _levels_suit_their_kind(self) -> Self:
        levels = self.exploration.start, self.exploration.end
        if self.exploration.kind == "epsilon" and max(levels) > 1:
            raise ValueError("exploration.start and end are probabilities: use 0 to 1")
        if self.exploration.kind == "softmax" and min(levels) == 0:
            raise ValueError("exploration.start and end are temperatures: use more than 0")
        return self


class PpoSettings(LearningSettings):
    name: Literal["ppo"] = "ppo"
    learning_rate: Positive = 1e-3
    critic_learning_rate: Positive = 2e-3
    max_gradient_norm: Positive | None = 0.5
    rollout_size: PositiveCount = 2048
    actor_epochs: PositiveCount = 6
    critic_epochs: PositiveCount = 6
    gae_lambda: Fraction = 0.95
    horizon: PositiveCount | None = None
    clip: Positive = 0.2
    clip_schedule: Schedule = "constant"
    final_clip: NonNegative | None = None
    entropy_weight: NonNegative = 0.003
    entropy_schedule: Schedule = "constant"
    final_entropy_weight: NonNegative | None = None
    initial_deviation: Annotated[float, Field(ge=0.001, le=5)] = 0.6
    shared_body: bool = False
    value_weight: Positive = 0.5

    @model_validator(mode="after")
    def _rollout_holds_a_batch(self) -> Self:
        if self.rollout_size < self.batch_size:
            raise ValueError(
                f"rollout_size ({self.rollout_size}) must be at least "
                f"batch_size ({self.batch_size})"
            )
        return self

    def unused(self) -> dict[str, str]:
        return (
            super().unused()
            | self.idle(not self.shared_body, "shared_body is false", "value_weight")
            | self.idle(self.clip_schedule == "constant", _CONSTANT, "final_clip")
            | self.idle(self.entropy_schedule == "constant", _CONSTANT, "final_entropy_weight")
        )


class CustomSettings(LearningSettings):
    """Those of a user's own algorithm. We make its policy, and it does the rest."""

    options: dict[str, JsonValue] = Field(default={})

    def unused(self) -> dict[str, str]:
        ours = {"hidden_sizes", "activation", "visual_encoder", "normalize_observations"}
        ours |= {"name", "options", "reward_clip", "reward_scale"}
        others = [name for name in type(self).model_fields if name not in ours]
        return self.idle(True, "a registered algorithm gets only its options", *others)


REGISTERED: dict[str, Callable[..., Any]] = {}

SETTINGS_OF: dict[str, type[LearningSettings]] = {
    "sac": SacSettings,
    "ppo": PpoSettings,
    "ddpg": DdpgSettings,
    "td3": Td3Settings,
    "dqn": DqnSettings,
    "cacla": CaclaSettings,
}


def _name_of(section: Any) -> str:
    if isinstance(section, Mapping):
        name = str(section.get("name", "sac"))
        # Stored settings always have options, so a run opens without the code that trained it.
        is_custom = name in REGISTERED or ("options" in section and name not in SETTINGS_OF)
        return "custom" if is_custom else name
    return "custom" if isinstance(section, CustomSettings) else getattr(section, "name", "sac")


AlgorithmSettings = Annotated[
    Annotated[SacSettings, Tag("sac")]
    | Annotated[PpoSettings, Tag("ppo")]
    | Annotated[DdpgSettings, Tag("ddpg")]
    | Annotated[Td3Settings, Tag("td3")]
    | Annotated[DqnSettings, Tag("dqn")]
    | Annotated[CaclaSettings, Tag("cacla")]
    | Annotated[CustomSettings, Tag("custom")],
    Discriminator(_name_of),
]

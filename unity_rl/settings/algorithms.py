"""The settings under ``algorithm``. They live apart from the algorithms so as not to need torch.

The defaults of each class are that algorithm's general preset.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, JsonValue, Tag, model_validator

from unity_rl.settings.fields import (
    Count,
    Fraction,
    Layers,
    NonNegative,
    Positive,
    PositiveCount,
    Section,
)

StepsPerUpdate = Annotated[float, Field(ge=0.001)]


class WarmupSettings(Section):
    steps: Count = 1000
    distribution: Literal["uniform", "gaussian", "policy"] = "uniform"
    gaussian_sigma: NonNegative = 1.0
    table: Annotated[str, Field(min_length=1)] | None = None
    table_columns: tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...] = ()
    ou_sigma: NonNegative = 0.0
    ou_theta: Fraction = 0.15
    steps_per_update: StepsPerUpdate | None = None

    def unused(self) -> dict[str, str]:
        others = [name for name in type(self).model_fields if name != "steps"]
        return (
            super().unused()
            | self.idle(
                self.distribution != "gaussian", "distribution is not gaussian", "gaussian_sigma"
            )
            | self.idle(self.ou_sigma == 0, "ou_sigma is 0", "ou_theta")
            | self.idle(self.table is None, "no table is set", "table_columns")
            | self.idle(self.distribution == "policy", "the policy acts", "table", "ou_sigma")
            | self.idle(self.steps == 0, "steps is 0", *others)
        )


class NoiseSettings(Section):
    """Noise added to continuous actions."""

    kind: Literal["gaussian", "ou"] = "gaussian"
    sigma: NonNegative = 0.3
    theta: Fraction = 0.15
    decay: Fraction = 1.0
    floor: NonNegative = 0.05

    def unused(self) -> dict[str, str]:
        return self.idle(self.kind != "ou", "kind is gaussian", "theta") | self.idle(
            self.decay == 1, "decay is 1", "floor"
        )


class ExplorationSettings(Section):
    """How DQN strays from its best action. The level is ε, or the softmax's temperature."""

    kind: Literal["epsilon", "softmax"] = "epsilon"
    start: NonNegative = 1.0
    end: NonNegative = 0.03
    steps: PositiveCount = 20_000
    evaluation_epsilon: Fraction = 0.0


class MemorySettings(Section):
    size: Annotated[PositiveCount, Field(le=8192, multiple_of=2)] = 128
    sequence_length: Annotated[PositiveCount, Field(le=1024)] = 16


class RecordingSettings(Section):
    path: Annotated[str, Field(min_length=1)]
    action_record: Literal["auto", "same", "next"] = "auto"


class CloningSettings(RecordingSettings):
    strength: NonNegative = 1.0
    steps: PositiveCount | None = None
    initial_updates: Count = 500
    batch_size: PositiveCount | None = None
    epochs: PositiveCount | None = None
    samples_per_epoch: PositiveCount | None = None

    def unused(self) -> dict[str, str]:
        return self.idle(self.epochs is None, "epochs is not set", "samples_per_epoch")


class SignalSettings(Section):
    strength: NonNegative = 0.02
    hidden_sizes: Annotated[Layers, Field(min_length=1)] = (64, 64)
    learning_rate: Positive = 1e-3


class GAILSettings(SignalSettings, RecordingSettings):
    use_actions: bool = False
    use_vail: bool = False


class SelfPlaySettings(Section):
    save_steps: PositiveCount = 20_000
    team_change: PositiveCount | None = None
    swap_steps: PositiveCount = 2000
    window: Annotated[PositiveCount, Field(le=1000)] = 10
    play_against_latest_model_ratio: Fraction = 0.5
    initial_elo: float = 1200.0

    @property
    def steps_per_turn(self) -> int:
        return self.team_change or 5 * self.save_steps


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
    entity_encoder: Literal["attention", "flat"] = "attention"
    attention_size: Annotated[PositiveCount, Field(le=4096, multiple_of=4)] = 64
    goal_conditioning: Literal["hyper", "none"] = "hyper"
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

    @property
    def memory_settings(self) -> MemorySettings | None:
        return getattr(self, "memory", None)

    @property
    def signals(self) -> dict[str, SignalSettings]:
        return {name: part for name, part in self if isinstance(part, SignalSettings)}

    @property
    def recordings(self) -> dict[str, RecordingSettings]:
        return {name: part for name, part in self if isinstance(part, RecordingSettings)}

    @model_validator(mode="after")
    def _a_batch_holds_a_sequence(self) -> Self:
        if self.memory_settings and self.memory_settings.sequence_length > self.batch_size:
            raise ValueError(
                f"memory.sequence_length ({self.memory_settings.sequence_length}) must be at most "
                f"batch_size ({self.batch_size})"
            )
        return self

    def unused(self) -> dict[str, str]:
        is_constant = self.learning_rate_schedule == "constant"
        is_undone = self.normalize_rewards and not self.signals and self.reward_scale != 0
        return (
            super().unused()
            | self.idle(is_constant, _CONSTANT, "final_learning_rate")
            | self.idle(is_undone, "normalize_rewards undoes it", "reward_scale")
        )


class BuiltInSettings(LearningSettings):
    """What a user's own algorithm lacks."""

    curiosity: SignalSettings | None = None
    rnd: SignalSettings | None = None
    gail: GAILSettings | None = None
    cloning: CloningSettings | None = None

    def unused(self) -> dict[str, str]:
        parts = {**self.signals, "cloning": self.cloning}
        weak = [name for name, part in parts.items() if part and not part.strength]
        return super().unused() | dict.fromkeys(weak, "its strength is 0")


class PrioritySettings(Section):
    enabled: bool = False
    alpha: Fraction = 0.6
    beta: Fraction = 0.4
    final_beta: Fraction = 1.0

    def unused(self) -> dict[str, str]:
        return self.idle(not self.enabled, "enabled is false", "alpha", "beta", "final_beta")


class OffPolicySettings(BuiltInSettings):
    """What every algorithm that learns from replay has."""

    layer_norm: bool = True
    replay_size: PositiveCount | None = None
    steps_per_update: StepsPerUpdate = 10.0
    n_step: NStep = 3
    tau: Tau = 0.02
    target_update_interval: PositiveCount = 1
    prioritized_replay: PrioritySettings = PrioritySettings()
    warmup: WarmupSettings = WarmupSettings()
    replay_recording: RecordingSettings | None = None
    steps_per_signal_update: StepsPerUpdate | None = None

    def unused(self) -> dict[str, str]:
        unused = self.idle(not self.signals, "there is no reward signal", "steps_per_signal_update")
        if self.cloning:
            reason = "one batch is cloned with each update"
            keys = self.cloning.idle(True, reason, "epochs", "samples_per_epoch")
            unused |= {f"cloning.{key}": reason for key in keys}
        return super().unused() | unused

    @model_validator(mode="after")
    def _replay_holds_a_batch(self) -> Self:
        # A one-step episode takes two rows of replay: its first observation and its last.
        if self.replay_size is not None and self.replay_size < 2 * self.batch_size:
            raise ValueError(
                f"replay_size ({self.replay_size}) must be at least twice "
                f"batch_size ({self.batch_size})"
            )
        return self


class SACSettings(OffPolicySettings):
    name: Literal["sac"] = "sac"
    temperature: Positive = 0.03
    learn_temperature: bool = True
    target_entropy_per_action: Annotated[float, Field(le=0.69)] = -1.0
    target_entropy_fraction: Fraction = 0.15
    value_network: bool = False
    memory: MemorySettings | None = None

    @model_validator(mode="after")
    def _sequences_have_no_priorities(self) -> Self:
        if self.memory and self.prioritized_replay.enabled:
            raise ValueError("memory does not work with prioritized_replay: turn one of them off")
        return self

    def unused(self) -> dict[str, str]:
        targets = "target_entropy_per_action", "target_entropy_fraction"
        fixed = self.idle(not self.learn_temperature, "learn_temperature is false", *targets)
        return super().unused() | fixed


class DDPGSettings(OffPolicySettings):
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


class TD3Settings(DDPGSettings):
    name: Literal["td3"] = "td3"
    learning_rate: Positive = 2e-3
    tau: Tau = 0.04
    twin_critics: bool = True
    target_noise: NonNegative = 0.2
    actor_interval: PositiveCount = 2


class CACLASettings(OffPolicySettings):
    name: Literal["cacla"] = "cacla"
    learning_rate: Positive = 1e-3
    critic_learning_rate: Positive = 2e-3
    # The critic values the policy that filled replay, so replay must stay recent.
    replay_size: PositiveCount | None = 10_000
    noise: NoiseSettings = NoiseSettings(sigma=0.5)


class DQNSettings(OffPolicySettings):
    name: Literal["dqn"] = "dqn"
    learning_rate: Positive = 1e-3
    batch_size: PositiveCount = 128
    double: bool = True
    exploration: ExplorationSettings = ExplorationSettings()
    frozen_heads: tuple[Count, ...] = ()

    @model_validator(mode="after")
    def _levels_suit_their_kind(self) -> Self:
        levels = self.exploration.start, self.exploration.end
        if self.exploration.kind == "epsilon" and max(levels) > 1:
            raise ValueError("exploration.start and end are probabilities: use 0 to 1")
        if self.exploration.kind == "softmax" and min(levels) == 0:
            raise ValueError("exploration.start and end are temperatures: use more than 0")
        return self

    @model_validator(mode="after")
    def _values_are_not_cloned(self) -> Self:
        if self.cloning:
            raise ValueError("dqn has no actor for cloning to train: use replay_recording, or sac")
        return self


class OnPolicySettings(BuiltInSettings):
    """What every algorithm that learns from rollouts has."""

    learning_rate: Positive = 1e-3
    critic_learning_rate: Positive = 2e-3
    max_gradient_norm: Positive | None = 0.5
    rollout_size: PositiveCount = 2048
    actor_epochs: PositiveCount = 6
    critic_epochs: PositiveCount = 6
    gae_lambda: Fraction = 0.95
    horizon: PositiveCount | None = None
    action_ratios: Literal["joint", "separate"] = "joint"
    clip: Positive = 0.2
    clip_schedule: Schedule = "constant"
    final_clip: NonNegative | None = None
    entropy_weight: NonNegative = 0.003
    entropy_schedule: Schedule = "constant"
    final_entropy_weight: NonNegative | None = None
    initial_deviation: Annotated[float, Field(ge=0.001, le=5)] = 0.6
    memory: MemorySettings | None = None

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
            | self.idle(self.clip_schedule == "constant", _CONSTANT, "final_clip")
            | self.idle(self.entropy_schedule == "constant", _CONSTANT, "final_entropy_weight")
        )


class PPOSettings(OnPolicySettings):
    name: Literal["ppo"] = "ppo"
    shared_body: bool = False
    value_weight: Positive = 0.5

    def unused(self) -> dict[str, str]:
        apart = self.idle(not self.shared_body, "shared_body is false", "value_weight")
        return super().unused() | apart


class POCASettings(OnPolicySettings):
    name: Literal["poca"] = "poca"


class CustomSettings(LearningSettings):
    """Those of a user's own algorithm. We make its policy, and it does the rest."""

    options: dict[str, JsonValue] = Field(default={})

    def unused(self) -> dict[str, str]:
        ours = {"hidden_sizes", "activation", "visual_encoder", "normalize_observations"}
        ours |= {"entity_encoder", "attention_size", "goal_conditioning"}
        ours |= {"name", "options", "reward_clip", "reward_scale"}
        others = [name for name in type(self).model_fields if name not in ours]
        return self.idle(True, "a registered algorithm gets only its options", *others)


REGISTERED: dict[str, Callable[..., Any]] = {}

SETTINGS_OF: dict[str, type[LearningSettings]] = {
    "sac": SACSettings,
    "ppo": PPOSettings,
    "poca": POCASettings,
    "ddpg": DDPGSettings,
    "td3": TD3Settings,
    "dqn": DQNSettings,
    "cacla": CACLASettings,
}


def algorithm_name(section: Mapping[str, Any]) -> str:
    """Ours may be written in any letter case. A user's own must be written as it was registered."""
    name = str(section.get("name", "sac"))
    is_ours = name.lower() in SETTINGS_OF and name not in REGISTERED and "options" not in section
    return name.lower() if is_ours else name


def _name_of(section: Any) -> str:
    if isinstance(section, Mapping):
        name = algorithm_name(section)
        # Stored settings always have options, so a run opens without the code that trained it.
        is_custom = name in REGISTERED or ("options" in section and name not in SETTINGS_OF)
        return "custom" if is_custom else name
    return "custom" if isinstance(section, CustomSettings) else getattr(section, "name", "sac")


AlgorithmSettings = Annotated[
    Annotated[SACSettings, Tag("sac")]
    | Annotated[PPOSettings, Tag("ppo")]
    | Annotated[POCASettings, Tag("poca")]
    | Annotated[DDPGSettings, Tag("ddpg")]
    | Annotated[TD3Settings, Tag("td3")]
    | Annotated[DQNSettings, Tag("dqn")]
    | Annotated[CACLASettings, Tag("cacla")]
    | Annotated[CustomSettings, Tag("custom")],
    Discriminator(_name_of),
]

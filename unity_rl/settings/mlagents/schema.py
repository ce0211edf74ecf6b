"""The keys of an ``mlagents-learn`` 1.1.0 file, with that tool's defaults."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from unity_rl.settings.algorithms import Schedule, StepsPerUpdate, Tau
from unity_rl.settings.fields import (
    Count,
    Fraction,
    Integer,
    NonNegative,
    Positive,
    PositiveCount,
    Section,
)
from unity_rl.settings.parameters import Parameter
from unity_rl.settings.run import SelfPlaySettings

Limit = Annotated[Integer, Field(ge=-1)]  # -1 is none
Text = Annotated[str, Field(coerce_numbers_to_str=True)]
Units = Annotated[PositiveCount, Field(le=8192)]


class _Section(Section):
    @model_validator(mode="before")
    @classmethod
    def _an_empty_section_has_its_defaults(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        sections = {
            name
            for name, field in cls.model_fields.items()
            if isinstance(field.default, BaseModel | dict)
        }
        return {key: each for key, each in data.items() if each is not None or key not in sections}


class PPO(_Section):
    batch_size: PositiveCount = 1024
    buffer_size: PositiveCount = 10_240
    learning_rate: Positive = 3e-4
    learning_rate_schedule: Schedule = "linear"
    beta: NonNegative = 5e-3
    beta_schedule: Schedule | None = None
    epsilon: Positive = 0.2
    epsilon_schedule: Schedule | None = None
    lambd: Fraction = 0.95
    num_epoch: PositiveCount = 3
    shared_critic: bool = False


class SAC(_Section):
    batch_size: PositiveCount = 128
    buffer_size: PositiveCount = 50_000
    learning_rate: Positive = 3e-4
    learning_rate_schedule: Schedule = "constant"
    buffer_init_steps: Count = 0
    steps_per_update: StepsPerUpdate = 1.0
    reward_signal_steps_per_update: Positive | None = None
    tau: Tau = 0.005
    init_entcoef: Positive = 1.0
    save_replay_buffer: bool | None = None


HYPERPARAMETERS: dict[str, type[PPO | SAC]] = {"ppo": PPO, "sac": SAC, "poca": PPO}


class Memory(_Section):
    sequence_length: Annotated[PositiveCount, Field(le=1024)] = 64
    memory_size: Annotated[Units, Field(multiple_of=2)] = 128


class Network(_Section):
    normalize: bool = False
    hidden_units: Units = 128
    num_layers: Annotated[Count, Field(le=16)] = 2
    vis_encode_type: Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"] = (
        "simple"
    )
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    deterministic: bool = False
    memory: Memory | None = None


class Extrinsic(_Section):
    gamma: Fraction = 0.99
    strength: NonNegative = 1.0
    network_settings: Network = Network()


class Curiosity(Extrinsic):
    learning_rate: Positive = 3e-4
    encoding_size: Units | None = None


class RND(Curiosity):
    learning_rate: Positive = 1e-4


class GAIL(Curiosity):
    demo_path: Annotated[Text, Field(min_length=1)]
    use_actions: bool = False
    use_vail: bool = False


class RewardSignals(_Section):
    extrinsic: Extrinsic = Extrinsic()
    curiosity: Curiosity | None = None
    rnd: RND | None = None
    gail: GAIL | None = None

    @property
    def learned(self) -> dict[str, Curiosity]:
        return {name: each for name, each in self if isinstance(each, Curiosity)}

    @model_validator(mode="before")
    @classmethod
    def _an_empty_section_has_its_defaults(cls, data: Any) -> Any:
        """It stays, since the scene's reward is on only where it is listed."""
        is_empty = isinstance(data, Mapping) and data.get("extrinsic", {}) is None
        return {**data, "extrinsic": {}} if is_empty else data


class Cloning(_Section):
    demo_path: Annotated[Text, Field(min_length=1)]
    strength: NonNegative = 1.0
    steps: Count = 0
    samples_per_update: Count = 0
    batch_size: Count | None = None
    num_epoch: Count | None = None


class Behavior(_Section):
    trainer_type: Literal["ppo", "sac", "poca"] = "ppo"
    hyperparameters: dict[str, Any] = Field(default={})  # which there are depends on the type
    network_settings: Network = Network()
    reward_signals: RewardSignals = RewardSignals()
    max_steps: PositiveCount = 500_000
    time_horizon: PositiveCount = 64
    summary_freq: PositiveCount = 50_000
    checkpoint_interval: PositiveCount = 500_000
    keep_checkpoints: Integer = 5
    even_checkpoints: bool = False
    init_path: Text | None = None
    threaded: bool = False
    framework: Text | None = None
    self_play: SelfPlaySettings | None = None
    behavioral_cloning: Cloning | None = None


class Environment(_Section):
    env_path: Text | None = None
    env_args: tuple[Text, ...] | None = None
    base_port: Integer | None = None
    num_envs: Integer | None = None
    num_areas: Integer = 1
    seed: Limit = -1
    timeout_wait: float = 60.0
    max_lifetime_restarts: Limit = -1
    restarts_rate_limit_n: Limit = 1
    restarts_rate_limit_period_s: Positive = 60.0


class Engine(_Section):
    width: Integer = 84
    height: Integer = 84
    quality_level: Integer = 5
    time_scale: float = 20.0
    target_frame_rate: Integer = -1
    capture_frame_rate: Integer = 60
    no_graphics: bool = False
    no_graphics_monitor: bool = False


class Checkpoints(_Section):
    run_id: Text = "ppo"
    results_dir: Text = "results"
    initialize_from: Text | None = None
    resume: bool = False
    force: bool = False
    inference: bool = False
    load_model: bool = False
    train_model: bool = False


class Torch(_Section):
    device: Text | None = None


class File(_Section):
    behaviors: dict[Text, dict[str, Any] | None] = Field(default={})
    default_settings: dict[str, Any] | None = None
    environment_parameters: dict[Text, Parameter] = Field(default={})
    env_settings: Environment = Environment()
    engine_settings: Engine = Engine()
    checkpoint_settings: Checkpoints = Checkpoints()
    torch_settings: Torch = Torch()
    debug: bool = False

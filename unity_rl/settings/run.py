"""The settings of a run and of the environment it plays in."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from unity_rl.settings.algorithms import (
    SETTINGS_OF,
    AlgorithmSettings,
    OffPolicySettings,
    OnPolicySettings,
    SACSettings,
    SelfPlaySettings,
    algorithm_name,
)
from unity_rl.settings.fields import Count, Integer, NonNegative, Positive, PositiveCount, Section
from unity_rl.settings.parameters import Parameter
from unity_rl.settings.yaml_text import merged

FORMAT_VERSION = 2  # see migration.py
GYM_COPIES = 20
NOISE_FREE_WORKER = 0
RESTART_SETTINGS = ("max_restarts", "restart_period", "max_lifetime_restarts")
# Those that a game is unlikely to have too.
_OUR_FLAGS = (
    *("--resume", "--force", "--run-id", "--results-dir", "--initialize-from", "--inference"),
    *("--num-envs", "--max-steps", "--no-graphics", "--set", "--render", "--video"),
)

EnvKind = Literal["build", "editor", "gym", "standin"]
_Int32 = Annotated[Count, Field(lt=2**31)]


class EngineSettings(Section):
    graphics: bool | None = None
    monitor: bool = False
    time_scale: Annotated[float, Field(ge=1, le=1e6)] = 20.0
    width: Annotated[_Int32, Field(gt=0)] = 84
    height: Annotated[_Int32, Field(gt=0)] = 84
    quality_level: _Int32 = 5
    target_frame_rate: Annotated[Integer, Field(ge=-1, lt=2**31)] = -1
    capture_frame_rate: _Int32 = 60

    def unused(self) -> dict[str, str]:
        return self.idle(self.graphics is False, "graphics is false", "monitor")


class EnvSettings(Section):
    """What it takes to open a pool."""

    env: Annotated[str, Field(min_length=1)] | None = None
    env_args: tuple[str, ...] = ()
    num_envs: Annotated[PositiveCount, Field(le=4096)] | None = None
    num_areas: Annotated[_Int32, Field(gt=0)] = 1
    seed: _Int32 | None = None
    base_port: Annotated[PositiveCount, Field(le=65535)] | None = None
    timeout_wait: Positive = 60.0
    max_restarts: Count | None = 10
    restart_period: Positive = 3600.0
    max_lifetime_restarts: Count | None = None
    lockstep: bool = True
    max_episode_steps: PositiveCount | None = None
    frame_stack: Annotated[PositiveCount, Field(le=64)] = 1
    float_image_order: Literal["auto", "hwc", "chw"] = "auto"
    gym_image_layout: Literal["auto", "hwc", "chw", "legacy"] = "auto"
    renamed_sensors: dict[str, str] = Field(default={})
    engine: EngineSettings = EngineSettings()
    environment_parameters: dict[str, Parameter] = Field(default={})

    @property
    def kind(self) -> EnvKind:
        env = self.env or ""
        if env == "editor":
            return "editor"
        if env.startswith("gym:"):
            return "gym"
        return "standin" if env.startswith("standin:") else "build"

    @property
    def worker_count(self) -> int:
        return self.num_envs or (GYM_COPIES if self.kind == "gym" else 1)

    @field_validator("environment_parameters")
    @classmethod
    def _names_are_ascii(cls, parameters: dict[str, Parameter]) -> dict[str, Parameter]:
        for name in parameters:
            if not name.isascii():
                raise ValueError(f"Unity reads only ASCII names here, so rename '{name}'")
        return parameters

    @model_validator(mode="after")
    def _workers_can_be_served(self) -> Self:
        if self.kind == "editor" and self.worker_count > 1:
            raise ValueError("the Editor is a single player: set num_envs to 1, or use a build")
        if self.base_port and self.base_port + self.worker_count > 65536:
            raise ValueError("base_port plus num_envs passes port 65535: lower base_port")
        if "--mlagents-port" in self.env_args:
            raise ValueError("env_args must not hold --mlagents-port: set base_port instead")
        if self.worker_count > 1 and "-logfile" in map(str.lower, self.env_args):
            raise ValueError(
                "with -logFile in env_args all players would write one file: remove it, "
                "and each gets its own log in run_logs"
            )
        return self

    def unused(self) -> dict[str, str]:
        gym, standin, editor = (self.kind == kind for kind in ("gym", "standin", "editor"))
        no_player = "a Gymnasium environment has no player process"
        not_launched = "the Editor is not launched by the trainer"
        no_engine = no_player if gym else "a stand-in has no engine and always runs at full speed"
        engine = self.engine.idle(gym or standin, no_engine, *EngineSettings.model_fields)
        engine |= self.engine.idle(editor, not_launched, "graphics", "monitor")
        return (
            super().unused()
            | {f"engine.{key}": reason for key, reason in engine.items()}
            | self.idle(
                gym, no_player, "env_args", "base_port", "timeout_wait", "float_image_order"
            )
            | {
                f"environment_parameters.{name}.{key}": reason
                for name, parameter in self.environment_parameters.items()
                for key, reason in parameter.unused().items()
            }
            | self.idle(gym, no_player, "lockstep", "environment_parameters", "num_areas")
            | self.idle(gym, no_player, *RESTART_SETTINGS)
            | self.idle(editor, not_launched, "env_args", *RESTART_SETTINGS)
            | self.idle(self.max_restarts is None, "max_restarts is null", "restart_period")
            | {
                flag: "it follows --env-args, so it goes to the game. Put it before --env-args"
                for flag in _OUR_FLAGS
                if any(each.partition("=")[0] == flag for each in self.env_args)
            }
            | self.idle(
                not gym, "Unity stacks observations in the sensor's Inspector", "frame_stack"
            )
            | self.idle(not gym, "a Unity sensor declares its own layout", "gym_image_layout")
        )


class EvaluationSettings(Section):
    """Playing without exploration, every so often during training."""

    interval: PositiveCount | None = None
    episodes: PositiveCount = 10
    max_episode_steps: PositiveCount = 10_000
    target_return: float | None = None
    patience: PositiveCount | None = None
    min_improvement: NonNegative = 0.0

    def unused(self) -> dict[str, str]:
        off = self.idle(self.interval is None, "interval is not set", *type(self).model_fields)
        return self.idle(self.patience is None, "patience is not set", "min_improvement") | off


class RaySettings(Section):
    cpus_per_player: Annotated[float, Field(ge=0.001, le=1024)] = 1.0
    players_per_actor: PositiveCount = 4
    batch_exchanges: Annotated[PositiveCount, Field(le=10_000)] = 16
    max_staleness: PositiveCount = 500
    ship_build: bool = False


class BehaviorSettings(Section):
    """What can differ between the behaviours of one scene."""

    max_steps: PositiveCount = 1_000_000
    target_return: float | None = None
    initialize_from: Annotated[str, Field(min_length=1)] | None = None
    deterministic: bool = False
    log_interval: PositiveCount = 2000
    checkpoint_interval: PositiveCount = 50_000
    keep_checkpoints: Count = 3
    save_replay: bool = True
    evaluation: EvaluationSettings = EvaluationSettings()
    self_play: SelfPlaySettings | None = None
    algorithm: AlgorithmSettings = SACSettings()

    @field_validator("initialize_from")
    @classmethod
    def _a_run_id_may_end_in_a_slash(cls, source: str | None) -> str | None:
        """Tab completion adds one."""
        match = re.fullmatch(r"([^/\\:]+)[/\\]+", source or "")
        return match[1] if match else source

    @model_validator(mode="after")
    def _scores_can_improve(self) -> Self:
        if self.self_play and self.evaluation.patience:
            raise ValueError(
                "a policy's score against itself does not rise, so evaluation.patience would end "
                "self_play at once: remove it"
            )
        return self

    def unused(self) -> dict[str, str]:
        algorithm, unused = self.algorithm, super().unused()
        if (self.evaluation.interval or 0) > self.max_steps:
            unused["evaluation"] = "max_steps ends the run before its interval has passed"
        if isinstance(algorithm, OnPolicySettings) and self.max_steps <= algorithm.rollout_size:
            unused["algorithm"] = "max_steps ends the run before its first rollout is full"
        if isinstance(algorithm, OffPolicySettings):
            warmup = algorithm.warmup
            if self.max_steps <= warmup.steps and warmup.steps_per_update is None:
                unused["algorithm"] = "max_steps ends the run during warm-up, before any update"
            copied = bool(self.initialize_from), "the policy from initialize_from acts in warm-up"
            keys = warmup.idle(*copied, "table", "gaussian_sigma", "ou_sigma")
            unused |= {f"algorithm.warmup.{key}": reason for key, reason in keys.items()}
            noises = type(algorithm).model_fields.keys() & {"noise", "exploration"}
            keys = algorithm.idle(self.deterministic, "deterministic is true", *noises)
            unused |= {f"algorithm.{key}": reason for key, reason in keys.items()}
        cloning = getattr(algorithm, "cloning", None)
        if cloning and cloning.initial_updates:
            unused.pop("algorithm", None)  # those come first
        if not (algorithm.reward_scale or algorithm.signals or cloning):
            unused["algorithm"] = "reward_scale is 0, and there is nothing else to learn from"
        return unused


# The settings that are None until they are given. Among them is every part, such as self_play.
OFF_BY_DEFAULT = frozenset(
    name
    for fields in (BehaviorSettings.model_fields, *(x.model_fields for x in SETTINGS_OF.values()))
    for name, field in fields.items()
    if field.default is None
)


class RunSettings(BehaviorSettings, EnvSettings):
    format_version: PositiveCount = FORMAT_VERSION
    run_id: str | None = None
    results_dir: Annotated[str, Field(min_length=1)] = "results"
    noise_free_worker: bool = False
    checkpoint_seconds: Positive = 300.0
    final_evaluation_seconds: NonNegative | None = None
    mlagents_logs: bool = False
    histograms: bool = False
    wait_for_play: bool = False
    device: str = "auto"
    tape: bool | None = None
    threads: Annotated[PositiveCount, Field(le=1024)] | None = None
    ray: RaySettings = RaySettings()
    listed_behaviors_only: bool = False
    per_behavior: dict[str, BehaviorSettings] = Field(default_factory=dict)

    def for_behavior(self, name: str) -> BehaviorSettings:
        return self.per_behavior.get(name, self)

    def to_dict(self) -> dict[str, Any]:
        """Everything, but for what behaviours inherit, so that an override still reaches them."""
        data = self.model_dump(mode="json")
        own = {name: _differences(data, each) for name, each in data["per_behavior"].items()}
        return data | {"per_behavior": own}

    @field_validator("per_behavior")
    @classmethod
    def _names_have_no_team(cls, behaviors: dict[str, Any]) -> dict[str, Any]:
        for name in behaviors:
            if "?team=" in name:
                raise ValueError(f"teams share one policy, so write '{name}' without its ?team=")
        return behaviors

    @property
    def noise_free_index(self) -> int | None:
        """The number of the worker that never explores, if there is one."""
        return NOISE_FREE_WORKER if self.noise_free_worker else None

    @property
    def every_behavior(self) -> list[BehaviorSettings]:
        return [self, *self.per_behavior.values()]

    def plays_itself(self, behavior: str) -> bool:
        return self.for_behavior(behavior).self_play is not None

    @property
    def has_self_play(self) -> bool:
        return any(each.self_play for each in self.every_behavior)

    def without_self_play(self) -> Self:
        off = {"self_play": None}
        own = {name: each.model_copy(update=off) for name, each in self.per_behavior.items()}
        return self.model_copy(update={**off, "per_behavior": own})

    def recordings(self) -> list[str]:
        """The ``.demo`` files and folders that any behaviour learns from."""
        parts = (
            part for each in self.every_behavior for part in each.algorithm.recordings.values()
        )
        return list(dict.fromkeys(part.path for part in parts))

    def action_tables(self) -> list[str]:
        algorithms = [each.algorithm for each in self.every_behavior]
        warmups = [each.warmup for each in algorithms if isinstance(each, OffPolicySettings)]
        return [warmup.table for warmup in warmups if warmup.table and warmup.steps]

    @model_validator(mode="before")
    @classmethod
    def _behaviors_inherit(cls, data: Any) -> Any:
        if not isinstance(data, Mapping) or not isinstance(data.get("per_behavior"), Mapping):
            return data
        return {
            **data,
            "per_behavior": {
                name: as_inherited(data, own) for name, own in data["per_behavior"].items()
            },
        }

    @model_validator(mode="after")
    def _some_worker_explores(self) -> Self:
        if self.noise_free_worker and self.worker_count < 2:
            raise ValueError("noise_free_worker leaves no worker to explore: raise num_envs")
        return self

    @model_validator(mode="after")
    def _self_play_can_have_teams(self) -> Self:
        if self.has_self_play and self.kind == "gym":
            raise ValueError("self_play needs two teams, and Gymnasium has none: remove it")
        return self

    @model_validator(mode="after")
    def _evaluation_can_have_a_player(self) -> Self:
        evaluates = any(each.evaluation.interval for each in self.every_behavior)
        if evaluates and self.kind in ("build", "standin"):
            if self.base_port and self.base_port + self.worker_count > 65535:
                raise ValueError("evaluation's player would pass port 65535: lower base_port")
            if "-logfile" in map(str.lower, self.env_args):
                raise ValueError(
                    "evaluation has a player of its own: remove -logFile from env_args"
                )
        return self

    @field_validator("run_id")
    @classmethod
    def _is_one_folder_name(cls, run_id: str | None) -> str | None:
        run_id = run_id and without_completion(run_id)
        if run_id is not None and (
            not run_id.strip(". ")
            or len(run_id.encode(errors="replace")) > 200
            or any(character in '/\\:*?"<>|' or character < " " for character in run_id)
        ):
            raise ValueError(
                'must be a plain folder name, without / \\ : * ? " < > |; '
                "use results_dir to choose where it goes"
            )
        return run_id

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, device: str) -> str:
        device = device.lower()
        if device not in ("auto", "cpu", "cuda") and not (
            device.startswith("cuda:") and device[5:].isdecimal()
        ):
            raise ValueError("must be auto, cpu, cuda or cuda:N")
        return device

    def unused(self) -> dict[str, str]:
        unused = self.idle(self.kind != "editor", "env is not editor", "wait_for_play")
        for name, parameter in self.environment_parameters.items():
            for criteria in filter(None, (each.completion_criteria for each in parameter.lessons)):
                if self.listed_behaviors_only and criteria.behavior not in self.per_behavior:
                    unused[f"environment_parameters.{name}.curriculum"] = (
                        f"it waits for '{criteria.behavior}', and the behaviours are "
                        + ", ".join(map(repr, self.per_behavior))
                    )
        shipping = self.ray.idle(self.kind != "build", "env is not a build", "ship_build")
        unused |= {f"ray.{key}": reason for key, reason in shipping.items()}
        inherited = super().unused()
        return (
            inherited
            | unused
            | {
                f"per_behavior.{name}.{key}": reason
                for name, behavior in self.per_behavior.items()
                for key, reason in behavior.unused().items()
                if inherited.get(key) != reason
            }
        )


def without_completion(run_id: str) -> str:
    r"""Tab completion turns a folder's name into ``first/``, or in PowerShell ``.\first\``."""
    return re.sub(r"^\.[/\\]", "", run_id).rstrip("/\\")


def evaluation_seed(seed: int | None) -> int:
    """Far from the run's, so that evaluation plays episodes that training did not."""
    return ((seed or 0) + 1_000_003) % 2**31


def _differences(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The inverse of ``as_inherited``."""
    if own.get("name") != shared.get("name") or not own.keys() <= shared.keys():
        return own
    return {
        key: _differences(shared[key], value)
        if isinstance(value, dict) and isinstance(shared[key], dict)
        else value
        for key, value in own.items()
        if value != shared[key]
    }


def as_inherited(config: Mapping[str, Any], own: Any) -> Any:
    """A behaviour starts from the run's settings, but not from another algorithm's."""
    shared = {key: config[key] for key in BehaviorSettings.model_fields if key in config}
    ours, theirs = shared.get("algorithm"), isinstance(own, Mapping) and own.get("algorithm")
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        is_other = "name" in theirs and algorithm_name(theirs) != algorithm_name(ours)
        shared["algorithm"] = {} if is_other else ours
    return merged(shared, own)

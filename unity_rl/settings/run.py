"""The settings of a run and of the environment it plays in."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from unity_rl.settings.algorithms import SacSettings
from unity_rl.settings.fields import Count, Integer, Positive, PositiveCount, Section

FORMAT_VERSION = 1

EnvKind = Literal["build", "editor", "gym", "standin"]
_Int32 = Annotated[Count, Field(lt=2**31)]


class EngineSettings(Section):
    graphics: bool | None = None
    time_scale: Annotated[float, Field(ge=1, le=1e6)] = 20.0
    width: Annotated[_Int32, Field(gt=0)] = 84
    height: Annotated[_Int32, Field(gt=0)] = 84
    quality_level: _Int32 = 5
    target_frame_rate: Annotated[Integer, Field(ge=-1, lt=2**31)] = -1
    capture_frame_rate: _Int32 = 60


class EnvSettings(Section):
    """What it takes to open a pool."""

    env: Annotated[str, Field(min_length=1)] | None = None
    env_args: tuple[str, ...] = ()
    num_envs: Annotated[PositiveCount, Field(le=4096)] | None = None
    seed: _Int32 | None = None
    base_port: Annotated[PositiveCount, Field(le=65535)] | None = None
    timeout_wait: Positive = 60.0
    engine: EngineSettings = EngineSettings()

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
        return self.num_envs or (20 if self.kind == "gym" else 1)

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
        """Settings that were changed but can have no effect, each with the reason."""
        engine = [f"engine.{key}" for key in self.engine.changed(*EngineSettings.model_fields)]
        if self.kind == "gym":
            keys = [*self.changed("env_args", "base_port", "timeout_wait"), *engine]
            return dict.fromkeys(keys, "a Gymnasium environment has no player process")
        if self.kind == "standin":
            return dict.fromkeys(engine, "a stand-in has no engine and always runs at full speed")
        if self.kind == "editor":
            keys = self.changed("env_args") + [key for key in engine if key == "engine.graphics"]
            return dict.fromkeys(keys, "the Editor is not launched by the trainer")
        return {}


class RunSettings(EnvSettings):
    format_version: PositiveCount = FORMAT_VERSION
    run_id: str | None = None
    results_dir: Annotated[str, Field(min_length=1)] = "results"
    max_steps: PositiveCount = 1_000_000
    target_return: float | None = None
    log_interval: PositiveCount = 2000
    checkpoint_interval: PositiveCount = 50_000
    keep_checkpoints: PositiveCount = 3
    device: str = "auto"
    threads: Annotated[PositiveCount, Field(le=1024)] | None = None
    algorithm: SacSettings = SacSettings()

    @field_validator("run_id")
    @classmethod
    def _is_one_folder_name(cls, run_id: str | None) -> str | None:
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
        if device not in ("auto", "cpu", "cuda") and not (
            device.startswith("cuda:") and device[5:].isdecimal()
        ):
            raise ValueError("must be auto, cpu, cuda or cuda:N")
        return device

    def unused(self) -> dict[str, str]:
        algorithm = {f"algorithm.{key}": reason for key, reason in self.algorithm.unused().items()}
        warmup = self.algorithm.warmup
        if self.max_steps <= warmup.steps and warmup.steps_per_update is None:
            algorithm["algorithm"] = "max_steps ends the run during warm-up, before any update"
        return super().unused() | algorithm

"""The settings of the parts that a run can add. Each is off until its section is there."""

from typing import Annotated, Literal

from pydantic import Field

from unity_rl.settings.fields import (
    Count,
    Fraction,
    Layers,
    NonNegative,
    Positive,
    PositiveCount,
    Section,
)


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


class GailSettings(SignalSettings, RecordingSettings):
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

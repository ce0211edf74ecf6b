"""The settings under ``algorithm``. They live apart from the algorithms so as not to need torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from unity_rl.settings.fields import Count, Fraction, NonNegative, Positive, PositiveCount, Section

StepsPerUpdate = Annotated[float, Field(ge=0.001)]


class WarmupSettings(Section):
    steps: Count = 1000
    distribution: Literal["uniform", "gaussian"] = "uniform"
    gaussian_sigma: NonNegative = 1.0
    ou_sigma: NonNegative = 0.0
    ou_theta: Fraction = 0.15
    steps_per_update: StepsPerUpdate | None = None

    def unused(self) -> dict[str, str]:
        """Settings that were changed but can have no effect, each with the reason."""
        if self.steps == 0:
            return dict.fromkeys(self.changed(*list(type(self).model_fields)[1:]), "steps is 0")
        unused: dict[str, str] = {}
        if self.distribution != "gaussian":
            unused |= dict.fromkeys(self.changed("gaussian_sigma"), "distribution is not gaussian")
        if self.ou_sigma == 0:
            unused |= dict.fromkeys(self.changed("ou_theta"), "ou_sigma is 0")
        return unused


class SacSettings(Section):
    name: Literal["sac"] = "sac"
    hidden_sizes: Annotated[
        tuple[Annotated[PositiveCount, Field(le=8192)], ...], Field(max_length=16)
    ] = (128, 128)
    activation: Literal["silu", "relu"] = "silu"
    layer_norm: bool = True
    normalize_observations: bool = True
    normalize_rewards: bool = True
    learning_rate: Positive = 2e-3
    batch_size: PositiveCount = 256
    replay_size: PositiveCount = 1_000_000
    steps_per_update: StepsPerUpdate = 10.0
    gamma: Fraction = 0.99
    n_step: Annotated[PositiveCount, Field(le=100)] = 3
    tau: Annotated[float, Field(gt=0, le=1)] = 0.02
    temperature: Positive = 0.03
    learn_temperature: bool = True
    target_entropy_per_action: Annotated[float, Field(le=0.69)] = -1.0
    value_network: bool = False
    warmup: WarmupSettings = WarmupSettings()

    @model_validator(mode="after")
    def _replay_holds_a_batch(self) -> Self:
        # A one-step episode takes two rows of replay: its first observation and its last.
        if self.replay_size < 2 * self.batch_size:
            raise ValueError(
                f"replay_size ({self.replay_size}) must be at least twice "
                f"batch_size ({self.batch_size})"
            )
        return self

    def unused(self) -> dict[str, str]:
        unused = {f"warmup.{key}": reason for key, reason in self.warmup.unused().items()}
        if not self.learn_temperature:
            changed = self.changed("target_entropy_per_action")
            unused |= dict.fromkeys(changed, "learn_temperature is false")
        return unused

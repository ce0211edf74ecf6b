"""The settings of warm-up and of exploration noise."""

from typing import Annotated, Literal

from pydantic import Field

from unity_rl.settings.fields import Count, Fraction, NonNegative, PositiveCount, Section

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


class ChoiceSettings(Section):
    """How DQN strays from its best action. The level is ε, or the softmax's temperature."""

    kind: Literal["epsilon", "softmax"] = "epsilon"
    start: NonNegative = 1.0
    end: NonNegative = 0.03
    steps: PositiveCount = 20_000
    evaluation_epsilon: Fraction = 0.0

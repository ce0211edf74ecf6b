"""What each version of Unity's ML-Agents package asks of a model."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from unity_rl.errors import InputError
from unity_rl.types import Sensor, Spec

# One digit for the major version, so that "21" (a release) and "2022.3" (an Editor) are no match.
_VERSION = re.compile(r"([1-9])(?:\.(\d{1,4})(?:\.\d{1,4})?)?(?:-[a-z0-9.]{1,40})?", re.ASCII)
_UPGRADE = "Update the ML-Agents package to {0} or later, and export with --package-version {0}."


class Package(NamedTuple):
    major: int
    minor: int

    @property
    def model_format(self) -> int:
        """The model's ``version_number``."""
        return 2 if self.major == 1 else 3

    @property
    def uses_barracuda(self) -> bool:
        """Later packages run their models in Sentis."""
        return self.major < 3

    @property
    def has_early_barracuda(self) -> bool:
        """One from before its version 1.2."""
        return self < Package(1, 7)


DEFAULT_PACKAGE = Package(3, 0)
FIRST_WITH_HYBRID_ACTIONS = Package(1, 7)
FIRST_WITH_TABLES = Package(1, 9)
# From each of these on, a package runs other models than the one before it.
FIRSTS = Package(1, 0), FIRST_WITH_HYBRID_ACTIONS, FIRST_WITH_TABLES, Package(2, 0), DEFAULT_PACKAGE


class Layout(NamedTuple):
    """What decides which packages can run a model."""

    model_format: int
    has_memory: bool
    has_single_action_output: bool  # ``action``, which every 1.x package reads
    tables_for_barracuda: bool
    tables_for_sentis: bool
    first_for_encoder: Package | None = None  # that can be trusted with a user's encoder

    def problem_with(self, package: Package) -> str | None:
        """What that package does wrong with the model."""
        if self.model_format > package.model_format:
            return f"rejects models of format {self.model_format}"
        if self.model_format < package.model_format and self.has_memory:
            return "rejects models of format 2 that have memory"
        if package < FIRST_WITH_HYBRID_ACTIONS and not self.has_single_action_output:
            return "does not know this model's action outputs"
        if package < FIRST_WITH_TABLES and (self.tables_for_barracuda or self.tables_for_sentis):
            return "cannot feed a model a BufferSensor"
        if self.first_for_encoder and package < self.first_for_encoder:
            return "may misread the operators of this model's encoder"
        if self.tables_for_sentis if package.uses_barracuda else self.tables_for_barracuda:
            return "hands a model the values of a BufferSensor in another order than this one reads"
        return None

    def compatible_packages(self) -> str:
        compatible = [each for each in FIRSTS if not self.problem_with(each)]
        if not compatible:
            return "none"
        last = "and later" if compatible[-1] == DEFAULT_PACKAGE else f"to {compatible[-1].major}.x"
        return f"{compatible[0].major}.{compatible[0].minor} {last}"


def parse_package(version: str) -> Package | None:
    """None if it is empty, junk, or from before 1.0."""
    match = _VERSION.fullmatch(version)
    return Package(int(match[1]), int(match[2] or 0)) if match else None


def check_package_version(text: str) -> str:
    """The value of ``--package-version``, as a player would announce it."""
    version = text.strip().lower().removeprefix("v")
    if parse_package(version) is None:
        raise InputError(
            f"'{text}' is not a version of the ML-Agents package from 1.0 on. Give the number "
            "that Unity's Package Manager shows for ML Agents, such as 2.0.1 or 3.0.0. That is "
            "not the version of Unity, of the Python package, or of a numbered release."
        )
    return version


def is_table(shape: Sequence[int]) -> bool:
    """Whether a sensor has rows and columns, as a BufferSensor does, whose order can be misread."""
    return len(shape) == 2 and min(shape) > 1


def in_player_order(spec: Spec) -> list[int]:
    """The indices of the policy's sensors, in the order that the player sends them."""
    places = spec.sensor_places or range(len(spec.sensors))
    return sorted(range(len(spec.sensors)), key=places.__getitem__)


def input_sensors(spec: Spec, model_format: int) -> dict[str, list[int]]:
    """For each input that Unity fills, the indices of the policy's sensors that it joins there."""
    inputs: dict[str, list[int]] = {}
    images = 0
    for place, index in enumerate(in_player_order(spec)):
        sensor = spec.sensors[index]
        if model_format == 3 or len(sensor.shape) == 2:
            inputs[f"obs_{place}"] = [index]
        elif sensor.is_image:
            inputs[f"visual_observation_{images}"] = [index]
            images += 1
        elif sensor.size:
            inputs.setdefault("vector_observation", []).append(index)
    return inputs


def joined_shape(sensors: Sequence[Sensor]) -> tuple[int, ...]:
    return sensors[0].shape if len(sensors) == 1 else (sum(each.size for each in sensors),)


def unsupported(spec: Spec, has_memory: bool) -> str | None:
    """Why no model of such a policy can be written for the spec's package, with the fix."""
    package = parse_package(spec.package_version)
    if package is None or package.model_format == 3:
        return None
    name = f"ML-Agents package {spec.package_version}"
    if has_memory:
        return (
            f"{name} cannot run a policy that has memory, since it does not pass the memory "
            f"from one step to the next. {_UPGRADE.format('2.0')} Or train without memory."
        )
    if spec.continuous_actions and spec.discrete_branches and package < FIRST_WITH_HYBRID_ACTIONS:
        return (
            f"{name} cannot run a model with both continuous and discrete actions. "
            f"{_UPGRADE.format('1.7')}"
        )
    for sensor in spec.sensors:
        if len(sensor.shape) == 2 and package < FIRST_WITH_TABLES:
            return (
                f"{name} cannot pass the BufferSensor '{sensor.name}' to a model. "
                f"{_UPGRADE.format('1.9')}"
            )
    if spec.discrete_branches and any(first for first, _ in spec.action_bounds):
        return (
            f"{name} counts discrete actions from 0, and this Gymnasium space does not. "
            "Export without --package-version."
        )
    return None


def unknown_package_note(spec: Spec, deterministic: bool) -> str | None:
    """What to say of an export for an unknown package, if one of them would silently misread it."""
    tables = [sensor.name for sensor in spec.sensors if is_table(sensor.shape)]
    if not tables or spec.action_bounds or parse_package(spec.package_version):
        return None
    return (
        "This run does not record the version of its ML-Agents package, so the model is written "
        f"for 3.0 and later. An older package would scramble the sensor '{tables[0]}'. If Unity's "
        "Package Manager shows an older one, export again with its number, as in "
        f"--package-version 2.0.1{' --deterministic' * deterministic}."
    )

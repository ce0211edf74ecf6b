"""``unity_rl.load``: a run's policy as a function, and its curves as arrays."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unity_rl.errors import InputError
from unity_rl.pools.gym_spaces import in_box_units
from unity_rl.runner.converting import for_scene
from unity_rl.runner.exporting import spec_with_bounds
from unity_rl.runner.selection import Selection, load_policy, select_checkpoints
from unity_rl.storage.events import read_scalars
from unity_rl.storage.folder import CONFIGURATION
from unity_rl.storage.ranking import ActionChoice
from unity_rl.storage.run_settings import stored_settings
from unity_rl.types import Sensor

_GYM_ADVICE = (
    " Training turned a Discrete, Dict or Tuple into one vector, as gymnasium.spaces.flatten does, "
    "with a sensor apart for each image. Under frame_stack it also joined frames, oldest first."
)


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class TrainedPolicy:
    """Call it with observations. docs/python.md says in which forms."""

    def __init__(self, selection: Selection, run: Path) -> None:
        checkpoint = for_scene(selection.path, selection.checkpoint, None)
        self.behavior, self.step = checkpoint.behavior, checkpoint.steps
        self.spec = spec_with_bounds(checkpoint, run)
        self._is_gym = bool(self.spec.action_bounds)
        # No shape tells whether such an image has had its channels moved, as they were in training.
        self._has_unclear_image = False
        if self._is_gym and any(s.is_image and len(set(s.shape)) == 1 for s in self.spec.sensors):
            trained = stored_settings(run, checkpoint.settings_files.get(CONFIGURATION))
            self._has_unclear_image = not trained or trained.gym_image_layout != "chw"
        self._folder = selection.path.parent
        self._draws = selection.actions == "sampled"
        self._policy = load_policy(checkpoint)
        self._memory: np.ndarray | None = None

    @functools.cached_property
    def curves(self) -> dict[str, Curve]:
        """By their tags in TensorBoard."""
        return {
            tag: Curve(np.array([p.step for p in points]), np.array([p.value for p in points]))
            for tag, points in read_scalars(self._folder).items()
        }

    def reset(self, agents: Any = None) -> None:
        """Clear the memory of these rows, whose episodes have ended, or of all."""
        if agents is None:
            self._memory = None
        elif self._memory is not None:
            self._memory[agents] = 0

    def __call__(self, observations: Any, forbidden: Any = None) -> Any:
        seen, is_single = self._read(observations)
        count, spec = len(seen[0]), self.spec
        mask = np.zeros((count, sum(spec.discrete_branches)), bool)
        if forbidden is not None:
            if np.size(forbidden) != mask.size:
                raise InputError(f"forbidden must have the shape {list(mask.shape[is_single:])}.")
            mask = np.array(forbidden, bool).reshape(mask.shape)
        if size := self._policy.memory_size:
            if self._memory is None:
                self._memory = np.zeros((count, size), np.float32)
            if len(self._memory) != count:
                raise InputError(
                    f"This policy remembers {len(self._memory)} agents by their rows, and now has "
                    f"{count}. Give the same agents each time, or call reset first."
                )
            seen.append(self._memory)
        actions = self._policy.act(tuple(seen), mask, self._draws)
        self._memory = actions.memory
        continuous, discrete = actions.continuous.clip(-1, 1), actions.discrete
        if spec.action_bounds and spec.continuous_actions:
            continuous = in_box_units(actions, spec)
        elif spec.action_bounds:
            discrete = discrete + np.array([first for first, _ in spec.action_bounds], np.int64)
        kinds = {"continuous": continuous} if spec.continuous_actions else {}
        if branches := len(spec.discrete_branches):
            kinds["discrete"] = discrete[:, 0] if branches == 1 else discrete
        kinds = {kind: each[0] if is_single else each for kind, each in kinds.items()}
        return kinds if len(kinds) > 1 else next(iter(kinds.values()))

    def _read(self, given: Any) -> tuple[list[np.ndarray], bool]:
        """A batch for each sensor, and whether they were one agent's."""
        sensors, places = self.spec.sensors, self.spec.sensor_places
        if self._has_unclear_image and not isinstance(given, list):
            raise InputError(
                f"The policy of '{self.behavior}' reads an image with as many channels as rows and "
                "columns, so its shape does not tell where they are. Give a list with an array for "
                "each sensor, and the channels first, as in [np.moveaxis(image, -1, -3)]."
            )
        try:
            parts = self._by_sensor(given)
            parts = [parts[place] for place in places] if places else parts
            arrays = [self._as_read_by(*pair) for pair in zip(sensors, parts, strict=True)]
            is_single = arrays[0].ndim == len(sensors[0].shape)
            arrays = [each[None] if is_single else each for each in arrays]
            pairs = zip(arrays, sensors, strict=True)
            if any(array.shape != (len(arrays[0]), *sensor.shape) for array, sensor in pairs):
                raise ValueError
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(
                f"The policy of '{self.behavior}' has {self.spec}. Give it a list with an array "
                "for each sensor, of that shape or with a row for each agent."
                + _GYM_ADVICE
                * self._is_gym
            ) from error
        if not all(np.isfinite(each).all() for each in arrays):
            raise InputError("An observation is NaN or infinite.")
        return arrays, is_single

    def _by_sensor(self, given: Any) -> list[Any]:
        """The adapters join all sensors but the images into one vector."""
        sensors = list(self.spec.sensors)
        for sensor, place in zip(self.spec.sensors, self.spec.sensor_places, strict=False):
            sensors[place] = sensor
        if isinstance(given, list | tuple) and all(np.ndim(each) for each in given):
            return list(given)
        if not isinstance(given, Mapping):
            if len(sensors) == 1 and np.shape(given)[-len(sensors[0].shape) :] == sensors[0].shape:
                return [given]
            given = {"vector": given, "image_0": given}
        parts, images, start = [], 0, 0
        for sensor in sensors:
            if sensor.is_image:
                parts.append(given[f"image_{images}"])
                images += 1
            else:
                values = np.asarray(given["vector"])[..., start : start + sensor.size]
                parts.append(values.reshape(*values.shape[:-1], *sensor.shape))
                start += sensor.size
        if start and start != np.shape(given["vector"])[-1]:
            raise ValueError
        return parts

    def _as_read_by(self, sensor: Sensor, values: Any) -> np.ndarray:
        """A picture may run from 0 to 255 or to 1, and may have its channels last."""
        given = np.asarray(values)
        array = np.array(given, np.float32)
        if not sensor.is_image:
            return array
        if sensor.dtype == "uint8":
            is_bytes = given.dtype.kind in "iu" or bool((array >= 2).any())
        else:  # Unity's uncompressed camera, or a Gymnasium board whose numbers are not scaled
            is_bytes = given.dtype == np.uint8 and not self._is_gym
        if array.shape[-3:] != sensor.shape:
            array = np.moveaxis(array, -1, -3)
        return np.ascontiguousarray(array / 255 if is_bytes else array)


def load_trained(
    run: Path, choice: str | None, behavior: str | None, actions: ActionChoice | None
) -> TrainedPolicy:
    found = {each.checkpoint.behavior: each for each in select_checkpoints(run, choice)}
    if behavior is None and len(found) == 1:
        (behavior,) = found
    if behavior not in found:
        raise InputError(
            f"{run} has policies for {', '.join(map(repr, found))}. Choose one with behavior=."
        )
    return TrainedPolicy(found[behavior].acting(actions), run)

"""Playing an ML-Agents ONNX model, ours or one from ``mlagents-learn``, as Unity would."""

import logging
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from unity_rl.errors import InputError, RunError
from unity_rl.experience.noise import best_allowed
from unity_rl.steps import Actions, Spec

MAX_MODEL_BYTES = 2**31 - 1  # protobuf's limit
_INPUTS = re.compile(r"(obs|visual_observation)_\d+|vector_observation|action_masks|recurrent_in")

logger = logging.getLogger(__name__)


class OnnxModel:
    """Version 3 has an input per sensor and gives choices. Version 2 joins the vectors, and gives
    log-probabilities."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.stat().st_size > MAX_MODEL_BYTES:
                raise ValueError("it is over 2 GiB")
            self._session = _open(path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        except Exception as error:  # neither library has a base class for its errors
            raise InputError(f"{path} is damaged, or is not an ONNX model: {error}") from error
        self._shapes = {each.name: each.shape[1:] for each in self._session.get_inputs()}
        self._outputs = [each.name for each in self._session.get_outputs()]
        try:
            self._read_constants()
        except Exception as error:
            raise InputError(
                f"{path} is not a model for ML-Agents ({type(error).__name__}: {error}). Give one "
                "that unity-rl or mlagents-learn exported."
            ) from error

    def __str__(self) -> str:
        observations = [self._shapes[name] for name in self._sensor_inputs]
        discrete = self._branches if self._version == 3 else f"of {self._choices} actions in all"
        return (
            f"observations {observations}, {self._continuous} continuous actions, "
            f"discrete branches {discrete}"
        )

    def fits(self, spec: Spec) -> bool:
        blank = tuple(np.zeros((1, *sensor.shape), np.float32) for sensor in spec.sensors)
        shapes = {name: list(each.shape[1:]) for name, each in self._feed(blank).items()}
        return (
            shapes == {name: self._shapes[name] for name in self._sensor_inputs}
            and spec.continuous_actions == self._continuous
            and sum(spec.discrete_branches) == self._choices
            and (self._version == 2 or list(spec.discrete_branches) == self._branches)
        )

    def run(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, memory: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Continuous actions, a score for every discrete action, and the new memory."""
        count = len(forbidden)
        if self._version == 2 and self.memory_size and count > 1:  # it takes a batch for a sequence
            singly = [
                self.run(
                    tuple(sensor[[row]] for sensor in observations), forbidden[[row]], memory[[row]]
                )
                for row in range(count)
            ]
            continuous, scores, memory = map(np.concatenate, zip(*singly, strict=True))
            return continuous, scores, memory
        feed = self._feed(observations) | {
            "action_masks": (~forbidden).astype(np.float32),
            "recurrent_in": memory[:, None],
        }
        wanted = [name for name in self._wanted if name]
        try:
            values = iter(self._session.run(wanted, {name: feed[name] for name in self._shapes}))
        except Exception as error:
            raise RunError(f"The policy in {self.path} failed to run: {error}") from error
        continuous, discrete, memory = (
            next(values).reshape(count, -1) if name else np.zeros((count, 0), np.float32)
            for name in self._wanted
        )
        if not np.isfinite(continuous).all() or np.isnan(discrete).any():
            raise RunError(
                f"The policy in {self.path} gave an action that is not finite, so its weights "
                "have diverged. Export an earlier checkpoint."
            )
        if self._version == 3 and self._branches:
            branches = zip(self._branches, discrete.T, strict=True)
            discrete = np.hstack([np.arange(size) == each[:, None] for size, each in branches])
        return continuous, discrete, memory

    def _read_constants(self) -> None:
        """As Unity does, from one run on zeros."""
        for name in self._shapes:
            if not _INPUTS.fullmatch(name):
                raise ValueError(f"it has the unknown input '{name}'")
        feed = {name: np.zeros([1, *shape], np.float32) for name, shape in self._shapes.items()}
        values = dict(zip(self._outputs, self._session.run(None, feed), strict=True))

        def constant(name: str) -> list[int]:
            return [int(value) for value in np.ravel(values.get(name, []))]

        if constant("version_number") not in ([2], [3]):
            raise ValueError(f"its version_number is {constant('version_number')}, not 2 or 3")
        (self._version,), self.memory_size = (
            constant("version_number"),
            sum(constant("memory_size")),
        )
        self._sensor_inputs = [name for name in self._shapes if "obs" in name]
        self._continuous = sum(constant("continuous_action_output_shape"))
        self._branches = [size for size in constant("discrete_action_output_shape") if size]
        names = "continuous_actions", "discrete_actions"
        if not values.keys() & names:  # from before hybrid actions
            size, names = sum(constant("action_output_shape")), ("action", "action")
            is_continuous = any(constant("is_continuous_control"))
            self._continuous, self._branches = (size, []) if is_continuous else (0, [size])
        self._choices = sum(self._branches)

        self._wanted = []
        for name, size in zip(names, (self._continuous, self._choices), strict=True):
            best = f"deterministic_{name}"
            self._wanted.append("" if not size else best if best in values else name)
        self._wanted.append("recurrent_out" if self.memory_size else "")
        if not any(self._wanted[:2]) or not set(filter(None, self._wanted)) <= values.keys():
            raise ValueError("it lacks an output for its actions or its memory")
        draws = [names[0], names[1] if self._version == 3 else None]
        if any(name in self._wanted for name in draws):
            logger.warning("%s predates deterministic outputs, so it may explore.", self.path.name)

    def _feed(self, observations: tuple[np.ndarray, ...]) -> dict[str, np.ndarray]:
        floats = [
            sensor * np.float32(1 / 255) if sensor.dtype == np.uint8 else sensor
            for sensor in observations
        ]
        if self._version == 3:
            return {
                f"obs_{index}": sensor
                for index, sensor in enumerate(floats)
                if sensor.size or f"obs_{index}" in self._shapes
            }
        images = [sensor for sensor in floats if sensor.ndim == 4]
        feed = {f"visual_observation_{index}": image for index, image in enumerate(images)}
        feed |= {f"obs_{index}": sensor for index, sensor in enumerate(floats) if sensor.ndim == 3}
        if vectors := [sensor for sensor in floats if sensor.ndim == 2 and sensor.size]:
            feed["vector_observation"] = np.hstack(vectors)
        return feed


class OnnxPolicy:
    def __init__(self, model: OnnxModel, spec: Spec) -> None:
        self._model = model
        self._spec = spec
        self.memory_size = model.memory_size

    def act(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, explore: bool
    ) -> Actions:
        seen = observations[: len(self._spec.sensors)]
        memory = observations[-1] if self.memory_size else np.zeros((len(forbidden), 0))
        continuous, scores, memory = self._model.run(seen, forbidden, memory)
        # Not every model honours its mask, and an allowed action may have the score −∞.
        scores = scores.astype(np.float64).clip(min=np.finfo(np.float32).min)
        discrete = best_allowed(scores, forbidden, self._spec.discrete_branches)
        return Actions(continuous, discrete, memory=memory if self.memory_size else None)


def _open(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Unity's files declare some shapes wrongly; errors are raised
    # Through onnx, which takes weights from a file beside the model and from nowhere else.
    contents = onnx.load(path, format="protobuf").SerializeToString()
    return onnxruntime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])

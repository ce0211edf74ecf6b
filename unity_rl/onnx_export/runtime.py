"""Playing an ML-Agents ONNX model, ours or one from ``mlagents-learn``, as Unity would."""

import functools
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import Message
from onnx import TensorProto, helper

from unity_rl import windows
from unity_rl.errors import InputError, RunError
from unity_rl.files import refuse_wrong_file
from unity_rl.onnx_export import packages
from unity_rl.rollout.exploration import best_allowed
from unity_rl.types import Actions, Sensor, Spec

_RANDOM_OPERATORS = {
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
MAX_MODEL_BYTES = 2**31 - 1  # protobuf's limit
_INPUTS = re.compile(r"(obs|visual_observation)_\d+|vector_observation|action_masks|recurrent_in")
_BATCHED = re.compile(r"(actions?|recurrent_out)$")

# unity_rl/__init__.py sets the variable that turns telemetry off. This is for Windows builds that
# do not read it, and for a program that imported onnxruntime before unity_rl.
onnxruntime.disable_telemetry_events()


def set_seed(seed: int) -> None:
    """Of the draws inside the models that are opened after this."""
    onnxruntime.set_seed(seed)


class OnnxModel:
    """A model's file, checked and opened.

    Format 3 has an input per sensor and gives choices. Format 2 joins the vectors, and gives
    log-probabilities.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        refuse_wrong_file(path, "an ONNX model")
        try:
            if path.stat().st_size > MAX_MODEL_BYTES:
                raise ValueError("it is over 2 GiB")
            self._model = onnx.load(path, format="protobuf", load_external_data=False)
            if _has_external_data(self._model):
                raise InputError(
                    f"{path} keeps its weights in other files, and a model is not allowed to read "
                    "files. If you trust it, join them in Python with "
                    f"onnx.save(onnx.load({str(path)!r}), 'joined.onnx')."
                )
            self._session = _open(self._model)
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"Cannot read {path}: {windows.explained(error)}") from error
        except Exception as error:  # neither library has a base class for its errors
            raise InputError(f"{path} is damaged, or is not an ONNX model: {error}") from error
        self.metadata = {each.key: each.value for each in self._model.metadata_props}
        self._shapes = {each.name: each.shape[1:] for each in self._session.get_inputs()}
        self._sensor_inputs = [name for name in self._shapes if "obs" in name]
        try:
            self._read_constants()
            self.sensor_names = tuple(map(str, json.loads(self.metadata.get("sensors", "[]"))))
        except Exception as error:
            raise InputError(
                f"{path} is not a model for ML-Agents ({type(error).__name__}: {error}). Give one "
                "that unity-rl or mlagents-learn exported."
            ) from error
        graph = self._model.graph
        tables = [name for name in self._sensor_inputs if packages.is_table(self._shapes[name])]
        self._for_barracuda = {name for name in tables if undoes_barracuda_order(graph, name)}
        self._layout = packages.Layout(
            self.format_version,
            has_memory=bool(self.memory_size),
            has_single_action_output="action" in self._output_shapes
            and not (self._continuous and self._choices),
            tables_for_barracuda=bool(self._for_barracuda),
            tables_for_sentis=len(tables) > len(self._for_barracuda),
            first_for_encoder=packages.parse_package(self.metadata.get("encoder_needs", "")),
        )
        unity_samples = self.format_version == 2 and self._choices
        is_stochastic = is_random(graph, self._default_outputs) or (
            unity_samples and self.metadata.get("actions") != "deterministic"
        )
        self.actions = "sampled" if is_stochastic else "deterministic"

    def __str__(self) -> str:
        sensors = tuple(Sensor(name, tuple(self._shapes[name])) for name in self._sensor_inputs)
        text = str(Spec(sensors, self._continuous, tuple(self._branches)))
        joins_branches = self.format_version == 2 and self._choices
        return f"{text}, counting all its branches as one" if joins_branches else text

    def describe(self) -> dict[str, Any]:
        return {
            "format_version": self.format_version,
            "producer": f"{self._model.producer_name} {self._model.producer_version}".strip(),
            "packages": self._layout.compatible_packages(),
            "inputs": {name: ["batch", *shape] for name, shape in self._shapes.items()},
            "outputs": self._output_shapes,
            "memory_size": self.memory_size,
            "actions": self.actions,
            "metadata": dict(self.metadata),
        }

    def fits(self, spec: Spec) -> bool:
        shapes = {
            name: list(packages.joined_shape([spec.sensors[index] for index in indices]))
            for name, indices in self._inputs_for(spec).items()
        }
        return (
            shapes == {name: self._shapes[name] for name in self._sensor_inputs}
            and spec.continuous_actions == self._continuous
            and sum(spec.discrete_branches) == self._choices
            and (self.format_version == 2 or list(spec.discrete_branches) == self._branches)
        )

    def mismatch(self, spec: Spec) -> str | None:
        """How the spec's package would misread or reject this file, with the fix."""
        package = packages.parse_package(spec.package_version)
        if package is None or not (problem := self._layout.problem_with(package)):
            return None
        return (
            f"This build has ML-Agents package {spec.package_version}, which {problem}, so "
            f"{self.path.name} will not play in Unity as it does here. Write it again with "
            f"unity-rl export RUN --package-version {spec.package_version}, or with the "
            "mlagents-learn that belongs to that package."
        )

    def check_actions(self, actions: str | None) -> str:
        """The way of acting that will be played, when ``actions`` is asked for."""
        if actions == "sampled" and self.actions == "deterministic":
            raise InputError(
                f"{self.path} holds only the best action, so it cannot be played with --sampled. "
                "Leave that flag out, or evaluate the run that the model came from."
            )
        if actions == "deterministic" and self.actions == "sampled" and self._best is None:
            raise InputError(
                f"{self.path} has no deterministic outputs, and the randomness in its actions "
                "cannot be turned off. Leave out --deterministic, or export the model again with "
                "a newer trainer."
            )
        return actions or self.actions

    def feed(self, spec: Spec, observations: tuple[np.ndarray, ...]) -> dict[str, np.ndarray]:
        """The sensors as the package that this file was written for hands them to it."""
        floats = [
            sensor * np.float32(1 / 255) if sensor.dtype == np.uint8 else sensor
            for sensor in observations
        ]
        feed = {
            name: np.hstack([floats[index] for index in indices])
            for name, indices in self._inputs_for(spec).items()
        }
        for name in self._for_barracuda:
            count, rows, columns = feed[name].shape
            feed[name] = feed[name].reshape(count, columns, rows).transpose(0, 2, 1).copy()
        return feed

    def run(
        self, feed: dict[str, np.ndarray], forbidden: np.ndarray, memory: np.ndarray, actions: str
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Continuous actions, discrete choices or log-probabilities, and the new memory."""
        count = len(forbidden)
        if self.format_version == 2 and self.memory_size and count > 1:
            # Such a model would take a batch of agents for one agent's sequence of steps.
            singly = [
                self.run({n: x[[i]] for n, x in feed.items()}, forbidden[[i]], memory[[i]], actions)
                for i in range(count)
            ]
            continuous, discrete, memory = map(np.concatenate, zip(*singly, strict=True))
            return continuous, discrete, memory
        session, outputs = self._session, self._default_outputs
        if actions != self.actions and self._best:
            session, outputs = self._best
        outputs = [*outputs, "recurrent_out" if self.memory_size else ""]
        feed = feed | {
            "action_masks": (~forbidden).astype(np.float32),
            "recurrent_in": memory[:, None],
        }
        try:
            wanted = [name for name in outputs if name]
            values = iter(session.run(wanted, {name: feed[name] for name in self._shapes}))
            continuous, discrete, memory = (
                next(values).reshape(count, -1) if name else np.zeros((count, 0), np.float32)
                for name in outputs
            )
        except Exception as error:
            raise RunError(f"The policy in {self.path} failed to run: {error}") from error
        if not np.isfinite(continuous).all() or np.isnan(discrete).any():
            raise RunError(
                f"The policy in {self.path} gave an action that is not finite (NaN or infinity), "
                "so its training had diverged. Export an earlier checkpoint."
            )
        return continuous, discrete, memory

    @functools.cached_property
    def _best(self) -> tuple[onnxruntime.InferenceSession, list[str]] | None:
        """Where a model that draws has its best continuous and discrete actions, if anywhere."""
        best = [
            f"deterministic_{name}" if f"deterministic_{name}" in self._output_shapes else name
            for name in self._default_outputs
        ]
        if not is_random(self._model.graph, best):
            return self._session, best
        rewired = without_sampling(self._model)
        return None if is_random(rewired.graph, best) else (_open(rewired), best)

    def _read_constants(self) -> None:
        """As Unity does, from one run on zeros."""
        for name in self._shapes:
            if not _INPUTS.fullmatch(name):
                raise ValueError(f"it has the unknown input '{name}'")
        feed = {name: np.zeros([1, *shape], np.float32) for name, shape in self._shapes.items()}
        outputs = [each.name for each in self._session.get_outputs()]
        values = dict(zip(outputs, self._session.run(None, feed), strict=True))
        # Not the declared shapes, which are often wrong in Unity's files.
        self._output_shapes = {
            name: ["batch", *value.shape[1:]] if _BATCHED.search(name) else list(value.shape)
            for name, value in values.items()
        }

        def constant(name: str) -> list[int]:
            return [int(value) for value in np.ravel(values.get(name, []))]

        if constant("version_number") not in ([2], [3]):
            raise ValueError(f"its version_number is {constant('version_number')}, not 2 or 3")
        (self.format_version,) = constant("version_number")
        self.memory_size = sum(constant("memory_size"))
        self._continuous = sum(constant("continuous_action_output_shape"))
        self._branches = [size for size in constant("discrete_action_output_shape") if size]
        names = "continuous_actions", "discrete_actions"
        if not values.keys() & names:  # from before hybrid actions
            size, names = sum(constant("action_output_shape")), ("action", "action")
            is_continuous = any(constant("is_continuous_control"))
            self._continuous, self._branches = (size, []) if is_continuous else (0, [size])
        self._choices = sum(self._branches)

        self._default_outputs = [
            names[0] if self._continuous else "",
            names[1] if self._choices else "",
        ]
        needed = {*self._default_outputs, "recurrent_out" if self.memory_size else ""} - {""}
        if not any(self._default_outputs) or not needed <= values.keys():
            raise ValueError("it lacks an output for its actions or its memory")

    def _inputs_for(self, spec: Spec) -> dict[str, list[int]]:
        """Without those of empty sensors that the file leaves out."""
        return {
            name: indices
            for name, indices in packages.input_sensors(spec, self.format_version).items()
            if spec.sensors[indices[0]].size or name in self._shapes
        }


class OnnxPolicy:
    """Acts as Unity does by default, unless ``actions`` is ``sampled`` or ``deterministic``."""

    def __init__(
        self, model: OnnxModel, spec: Spec, actions: str | None = None, seed: int = 0
    ) -> None:
        self.memory_size = model.memory_size
        self._model = model
        self._spec = spec
        self._actions = model.check_actions(actions)
        self._random = np.random.default_rng(seed)
        # The environment's own bounds, so that it is handed just what the file gave.
        self._bounds = spec.action_bounds if "action_bounds" in model.metadata else ()

    def act(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, explore: bool
    ) -> Actions:
        feed = self._model.feed(self._spec, observations[: len(self._spec.sensors)])
        memory = observations[-1] if self.memory_size else np.zeros((len(forbidden), 0))
        continuous, discrete, memory = self._model.run(feed, forbidden, memory, self._actions)
        if self._bounds and self._spec.continuous_actions:
            continuous = _from_box_units(continuous, np.array(self._bounds, np.float64))
        # Not every model honours its mask.
        discrete = best_allowed(self._scores(discrete), forbidden, self._spec.discrete_branches)
        return Actions(continuous, discrete, memory=memory if self.memory_size else None)

    def _scores(self, discrete: np.ndarray) -> np.ndarray:
        """[agents, sum of branches], highest for the action to play."""
        if not discrete.size:
            return discrete
        if self._model.format_version == 3:
            choices = discrete - np.array([first for first, _ in self._bounds] or 0)
            branches = zip(self._spec.discrete_branches, choices.T, strict=True)
            return np.hstack([np.arange(size) == each[:, None] for size, each in branches])
        logs = discrete.astype(np.float64).clip(min=np.finfo(np.float32).min)  # −∞ may be allowed
        # The largest of log-probabilities plus Gumbel noise is a draw from them.
        return logs + self._random.gumbel(size=logs.shape) if self._actions == "sampled" else logs


def is_random(graph: onnx.GraphProto, outputs: Collection[str]) -> bool:
    """Whether any of these outputs depends on a random number."""
    random: set[str] = set()
    for node in graph.node:  # ONNX lists a node after those that it reads
        if node.op_type in _RANDOM_OPERATORS or not random.isdisjoint(node.input):
            random.update(node.output)
    return not random.isdisjoint(outputs)


def without_sampling(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which Gaussian noise is zero, and a drawn choice is the likeliest one."""
    nodes = []
    for node in model.graph.node:
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "RandomNormalLike" and not given.get("mean"):
            nodes.append(helper.make_node("Sub", [node.input[0]] * 2, node.output))
        elif node.op_type == "Multinomial" and given.get("sample_size", 1) == 1:
            best, kind = f"{node.output[0]}/best", given.get("dtype", TensorProto.INT32)
            nodes.append(helper.make_node("ArgMax", node.input, [best], axis=1, keepdims=1))
            nodes.append(helper.make_node("Cast", [best], node.output, to=kind))
        else:
            nodes.append(node)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.node[:]
    copy.graph.node.extend(nodes)
    return copy


def undoes_barracuda_order(graph: onnx.GraphProto, name: str) -> bool:
    """Whether this input is only ever read through Transpose (0, 2, 1) and then Reshape."""

    def readers(value: str) -> list[onnx.NodeProto]:
        return [node for node in graph.node if value in node.input and node.op_type != "Shape"]

    return bool(readers(name)) and all(
        node.op_type == "Transpose"
        and [list(each.ints) for each in node.attribute] == [[0, 2, 1]]
        and {each.op_type for each in readers(node.output[0])} == {"Reshape"}
        for node in readers(name)
    )


def _from_box_units(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Back into [−1, 1], which the pool maps onto its Box. A missing bound is NaN."""
    low, high = bounds.T
    has_low, has_high, tiny = ~np.isnan(low), ~np.isnan(high), np.finfo(np.float32).tiny
    above, below = np.fmax(values - low, tiny), np.fmax(high - values, tiny)
    free = np.select([has_low, has_high], [np.log(above), -np.log(below)], values)
    unit = np.where(has_low & has_high, (above - below) / (above + below), np.tanh(free))
    return unit.astype(np.float32)


def _has_external_data(message: Message) -> bool:
    """A tensor can lie in a graph, an attribute, a function or a sparse tensor, at any depth."""
    if isinstance(message, onnx.TensorProto):
        return message.data_location == onnx.TensorProto.EXTERNAL
    return any(
        _has_external_data(each)
        for field, value in message.ListFields()
        if field.message_type
        for each in ([value] if isinstance(value, Message) else value)
    )


def _open(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Unity's files declare some shapes wrongly; errors are raised
    options.add_session_config_entry("session.load_model_format", "ONNX")  # the one we checked
    contents = model.SerializeToString()
    return onnxruntime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])

"""A policy as the ONNX model that ML-Agents' Behavior Parameters load.

The graph is written out by hand. Torch's exporters no longer reach opset 9, and choose operators,
such as LayerNormalization, that Barracuda lacks.
"""

import json
import math
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto

from unity_rl.errors import InputError
from unity_rl.models.policy import Policy
from unity_rl.models.traced_encoder import TracedEncoder
from unity_rl.onnx_export.graph import EarlyBarracudaGraph, Graph, Operand
from unity_rl.onnx_export.layers import (
    dense,
    dense_layers,
    encode,
    lstm_step,
    mlp_body,
    read_sensors,
)
from unity_rl.onnx_export.packages import (
    DEFAULT_PACKAGE,
    in_player_order,
    parse_package,
    unsupported,
)
from unity_rl.onnx_export.traced import encode_traced, first_package, unsupported_operation
from unity_rl.types import Spec

_FORBIDDEN_PENALTY = 1e30
_IMPOSSIBLE_LOG = -1e4  # its exponential is 0
_SMALLEST_GAP = 1e-6  # between an action and ±1, where its space has no bound


def continuous_actions(
    graph: Graph, policy: Policy, hidden: str, spec: Spec, stochastic: bool
) -> tuple[str, str]:
    """The actions that are played by default, and the best ones."""

    def bounded(value: str) -> str:
        if policy.form == "clipped":
            value = graph.apply("Clip", value, min=-1.0, max=1.0)
        else:
            value = graph.apply("Tanh", value)
        return _in_box_units(graph, value, spec) if spec.action_bounds else value

    count, (low, high) = spec.continuous_actions, policy.log_deviation_range
    means = dense(graph, policy.actor.head, hidden, slice(count))
    if policy.action_scale != 1:
        means = graph.apply("Div", means, float(policy.action_scale))
    best = bounded(means)
    if not stochastic:
        return best, best
    deviations: Operand
    if policy.log_deviations is None:
        logs = dense(graph, policy.actor.head, hidden, slice(count, 2 * count))
        deviations = graph.apply("Exp", graph.apply("Clip", logs, min=low, max=high))
    else:
        deviations = (policy.log_deviations - math.log(policy.action_scale)).clamp(low, high).exp()
    noise = graph.apply("RandomNormalLike", means, dtype=TensorProto.FLOAT)
    return bounded(graph.apply("Add", means, graph.apply("Mul", noise, deviations))), best


def masked_scores(graph: Graph, policy: Policy, hidden: str, spec: Spec) -> list[str]:
    """Each branch's logits or action values, with those of forbidden actions far below."""
    sizes = spec.discrete_branches
    masks = graph.input("action_masks", [sum(sizes)])  # 1 allows, unlike on the wire
    first = policy.actor.head.out_features - sum(sizes)
    branches = []
    for start, size in zip(spec.branch_starts, sizes, strict=True):
        scores = dense(graph, policy.actor.head, hidden, slice(first + start, first + start + size))
        if policy.form != "deterministic" and policy.temperature != 1:  # action values to logits
            scores = graph.apply("Div", scores, policy.temperature)
        allowed = graph.columns(masks, slice(start, start + size))
        penalties = graph.apply("Mul", graph.apply("Sub", allowed, 1.0), _FORBIDDEN_PENALTY)
        branches.append(graph.apply("Add", graph.apply("Mul", scores, allowed), penalties))
    return branches


def discrete_actions(
    graph: Graph, branches: list[str], spec: Spec, stochastic: bool
) -> tuple[str, str]:
    """For format 3: the choice in each branch that is played by default, and the best one."""

    def joined(values: list[str]) -> str:
        starts = np.array([first for first, _ in spec.action_bounds], np.int64)
        value = graph.join(values)
        return graph.apply("Add", value, graph.constant(starts)) if starts.any() else value

    best = joined([graph.apply("ArgMax", scores, axis=1, keepdims=1) for scores in branches])
    if not stochastic:
        return best, best
    logs = [_log_softmax(graph, scores) for scores in branches]
    sampled = [graph.apply("Multinomial", x, dtype=TensorProto.INT64, sample_size=1) for x in logs]
    return joined(sampled), best


def log_probabilities(graph: Graph, branches: list[str], stochastic: bool) -> str:
    """For format 2, where Unity always samples from these: the best action is made certain."""
    if stochastic:
        return graph.join([_log_softmax(graph, scores) for scores in branches])
    logs = []
    for scores in branches:  # the Barracuda of packages before 1.7 has no ArgMax
        best = graph.apply("ReduceMax", scores, axes=[1], keepdims=1)
        logs.append(graph.apply("Mul", graph.less(scores, best), _IMPOSSIBLE_LOG))
    return graph.join(logs)


def _log_softmax(graph: Graph, scores: str) -> str:
    return graph.apply("Log", graph.apply("Softmax", scores, axis=1))


def _in_box_units(graph: Graph, unit: str, spec: Spec) -> str:
    """From [−1, 1] onto a Gymnasium Box, as ``ActionWriter`` does it in training."""
    bounds = np.array(spec.action_bounds, np.float64).T  # NaN where there is none
    (has_low, has_high), (low, high) = ~np.isnan(bounds), np.nan_to_num(bounds)
    both = has_low & has_high
    value = graph.apply("Mul", unit, np.where(both, (high - low) / 2, 0))
    value = graph.apply("Add", value, (low + high) / np.where(both, 2, 1))
    if not both.all():
        above, below = (
            graph.apply("Clip", graph.apply(operator, 1.0, unit), min=_SMALLEST_GAP, max=2.0)
            for operator in ("Add", "Sub")
        )
        growth = graph.apply("Sqrt", graph.apply("Div", above, below))  # e^artanh(unit)
        for term, applies in (
            (growth, has_low & ~has_high),
            (graph.apply("Div", -1.0, growth), has_high & ~has_low),
            (graph.apply("Log", growth), ~has_low & ~has_high),
        ):
            value = graph.apply("Add", value, graph.apply("Mul", term, applies))
    # Rounding must not leave the space, which some environments assert.
    value = graph.apply("Max", value, _rounded_up(np.where(has_low, low, -np.inf)))
    return graph.apply("Min", value, -_rounded_up(np.where(has_high, -high, -np.inf)))


def _rounded_up(values: np.ndarray) -> np.ndarray:
    rounded = values.astype(np.float32)
    return np.where(rounded < values, np.nextafter(rounded, np.float32(np.inf)), rounded)


def build_model(
    policy: Policy, spec: Spec, *, deterministic: bool = False, metadata: Mapping[str, str] = {}
) -> onnx.ModelProto:
    """For the package that ``spec`` names. ``deterministic`` puts the best action in the outputs
    that Unity reads by default."""
    if reason := unsupported(spec, policy.memory is not None):
        raise InputError(reason)
    package = parse_package(spec.package_version) or DEFAULT_PACKAGE
    stochastic = not deterministic and policy.form != "deterministic"

    graph = EarlyBarracudaGraph() if package.has_early_barracuda else Graph()
    inputs = read_sensors(graph, spec, package)
    if isinstance(policy.encoder, TracedEncoder):
        operations = policy.encoder.module.operations
        if reason := unsupported_operation(operations, spec):
            raise InputError(reason)
        metadata = {**metadata, "encoder_needs": first_package(operations, spec)}
        features = encode_traced(graph, policy.encoder, spec, inputs)
    else:
        features = encode(graph, policy.encoder, spec, inputs)
    if policy.dense is not None:
        features = dense_layers(graph, policy.dense, features)
    if policy.memory is not None:
        outputs = lstm_step(graph, policy.memory, features)
        features = graph.join([features, outputs]) if policy.dense is None else outputs
    hidden = mlp_body(graph, policy.actor, features)
    graph.constant_output("version_number", [package.model_format])
    graph.constant_output("memory_size", [policy.memory_size])
    write_outputs = _format_3_outputs if package.model_format == 3 else _format_2_outputs
    write_outputs(graph, policy, hidden, spec, stochastic)

    model = graph.model()
    # A folder's name need not be valid Unicode, which protobuf's text must be.
    metadata = {k: text.encode(errors="backslashreplace").decode() for k, text in metadata.items()}
    onnx.helper.set_model_props(model, {**metadata, **_metadata(spec, stochastic)})
    return model


def _format_3_outputs(
    graph: Graph, policy: Policy, hidden: str, spec: Spec, stochastic: bool
) -> None:
    if count := spec.continuous_actions:
        played, best = continuous_actions(graph, policy, hidden, spec, stochastic)
        graph.output("continuous_actions", played, [count])
        graph.constant_output("continuous_action_output_shape", [count])
        graph.output("deterministic_continuous_actions", best, [count])
    if sizes := spec.discrete_branches:
        scores = masked_scores(graph, policy, hidden, spec)
        played, best = discrete_actions(graph, scores, spec, stochastic)
        graph.output("discrete_actions", played, [len(sizes)], TensorProto.INT64)
        graph.constant_output("discrete_action_output_shape", [sizes])
        graph.output("deterministic_discrete_actions", best, [len(sizes)], TensorProto.INT64)


def _format_2_outputs(
    graph: Graph, policy: Policy, hidden: str, spec: Spec, stochastic: bool
) -> None:
    outputs = {}
    if count := spec.continuous_actions:
        played, _ = continuous_actions(graph, policy, hidden, spec, stochastic)
        outputs["continuous"] = played, count
    if count := sum(spec.discrete_branches):
        scores = masked_scores(graph, policy, hidden, spec)
        outputs["discrete"] = log_probabilities(graph, scores, stochastic), count
    for kind, (value, width) in outputs.items():
        if len(outputs) == 1:  # the names that every 1.x package reads
            graph.output("action", value, [width])
            graph.constant_output("is_continuous_control", [kind == "continuous"])
            graph.constant_output("action_output_shape", [width])
        else:
            graph.output(f"{kind}_actions", value, [width])
            graph.constant_output(f"{kind}_action_output_shape", [width])


def _metadata(spec: Spec, stochastic: bool) -> dict[str, str]:
    metadata = {
        "actions": "sampled" if stochastic else "deterministic",
        "sensors": json.dumps([spec.sensors[index].name for index in in_player_order(spec)]),
    }
    if parse_package(spec.package_version):
        metadata["package_version"] = spec.package_version
    if spec.action_bounds:
        metadata["action_bounds"] = json.dumps(spec.action_bounds)
    return metadata

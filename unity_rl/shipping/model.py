"""A policy as the ONNX model that ML-Agents' Behavior Parameters load.

The graph is written out by hand. Torch's exporters no longer reach opset 9, and choose operators,
such as LayerNormalization, that Barracuda lacks.
"""

import onnx
from onnx import TensorProto

from unity_rl.networks.policy import LOG_DEVIATION_RANGE, Policy
from unity_rl.shipping.encoders import encode
from unity_rl.shipping.graph import Graph, Operand
from unity_rl.shipping.layers import body, dense, lstm_step
from unity_rl.steps import Spec

MODEL_VERSION = 3
_FORBIDDEN_PENALTY = 1e30


def build_model(policy: Policy, spec: Spec) -> onnx.ModelProto:
    graph = Graph()
    features = encode(graph, policy.encoder, spec)
    if policy.memory is not None:
        features = graph.join([features, lstm_step(graph, policy.memory, features)])
    hidden = body(graph, policy.actor, features)
    graph.constant_output("version_number", [MODEL_VERSION])
    graph.constant_output("memory_size", [policy.memory_size])
    if spec.continuous_actions:
        _continuous_actions(graph, policy, hidden, spec.continuous_actions)
    if spec.discrete_branches:
        _discrete_actions(graph, policy, hidden, spec)
    return graph.model()


def _continuous_actions(graph: Graph, policy: Policy, hidden: str, count: int) -> None:
    def bounded(value: str) -> str:
        if policy.form == "clipped":
            return graph.apply("Clip", value, min=-1.0, max=1.0)
        return graph.apply("Tanh", value)

    low, high = LOG_DEVIATION_RANGE
    drawn = means = dense(graph, policy.actor.head, hidden, slice(count))
    if policy.form != "deterministic":
        deviations: Operand
        if policy.log_deviations is None:
            logs = dense(graph, policy.actor.head, hidden, slice(count, 2 * count))
            deviations = graph.apply("Exp", graph.apply("Clip", logs, min=low, max=high))
        else:
            deviations = policy.log_deviations.clamp(low, high).exp()
        noise = graph.apply("RandomNormalLike", means, dtype=TensorProto.FLOAT)
        drawn = graph.apply("Add", means, graph.apply("Mul", noise, deviations))
    graph.output("continuous_actions", bounded(drawn), [count])
    graph.constant_output("continuous_action_output_shape", [count])
    graph.output("deterministic_continuous_actions", bounded(means), [count])


def _discrete_actions(graph: Graph, policy: Policy, hidden: str, spec: Spec) -> None:
    sizes = spec.discrete_branches
    masks = graph.input("action_masks", [sum(sizes)])  # 1 allows, unlike on the wire
    first = policy.actor.head.out_features - sum(sizes)
    best, drawn = [], []
    for start, size in zip(spec.branch_starts, sizes, strict=True):
        scores = dense(graph, policy.actor.head, hidden, slice(first + start, first + start + size))
        allowed = graph.columns(masks, slice(start, start + size))
        penalties = graph.apply("Mul", graph.apply("Sub", allowed, 1.0), _FORBIDDEN_PENALTY)
        scores = graph.apply("Add", graph.apply("Mul", scores, allowed), penalties)
        best.append(graph.apply("ArgMax", scores, axis=1, keepdims=1))
        if policy.form == "deterministic":  # these scores are action values, not logits
            drawn.append(best[-1])
        else:
            logs = graph.apply("Log", graph.apply("Softmax", scores, axis=1))
            drawn.append(graph.apply("Multinomial", logs, dtype=TensorProto.INT64, sample_size=1))
    graph.output("discrete_actions", graph.join(drawn), [len(sizes)], TensorProto.INT64)
    graph.constant_output("discrete_action_output_shape", [sizes])
    graph.output(
        "deterministic_discrete_actions", graph.join(best), [len(sizes)], TensorProto.INT64
    )

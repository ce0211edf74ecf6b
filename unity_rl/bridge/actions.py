"""Writing a batch of actions in wire format."""

import numpy as np
from mlagents_envs.communicator_objects.agent_action_pb2 import AgentActionProto
from mlagents_envs.communicator_objects.unity_rl_input_pb2 import UnityRLInputProto

from unity_rl.steps import Actions, Spec

_LARGEST_ONE_BYTE_VARINT = 127


class ActionEncoder:
    """Fills the values into copies of one agent's serialised action.

    Actions go out twice: protocols before 1.3 read only one list of floats, continuous first.
    """

    def __init__(self, spec: Spec) -> None:
        self._fixed_size = max(spec.discrete_branches, default=0) <= _LARGEST_ONE_BYTE_VARINT + 1
        sizes = spec.continuous_actions, len(spec.discrete_branches)
        # Two copies whose values differ in every byte show where the values go.
        self._template = _one_action(*sizes, real=0.0, integer=0)
        is_value = self._template != _one_action(*sizes, 0.1, 1)
        # One run of bytes for each field that is not empty.
        edges = np.flatnonzero(np.diff(is_value, prepend=False, append=False)).tolist()
        self._runs = [slice(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)]

    def encode(self, actions: Actions) -> bytes:
        """The bytes of a ``ListAgentActionProto``. Continuous values are clipped to [-1, 1]."""
        continuous = np.minimum(np.maximum(actions.continuous, -1), 1).astype("<f4", copy=False)
        if not self._fixed_size:
            return _encode_with_library(continuous, actions.discrete)
        reals = np.concatenate([continuous, actions.discrete], axis=1, dtype="<f4")
        reals = np.ascontiguousarray(reals).view(np.uint8)
        fields = reals, reals[:, : 4 * continuous.shape[1]], actions.discrete
        rows = np.empty((len(actions), len(self._template)), np.uint8)
        rows[:] = self._template
        for run, values in zip(self._runs, (each for each in fields if each.shape[1]), strict=True):
            rows[:, run] = values
        return rows.tobytes()


def _one_action(continuous: int, branches: int, real: float, integer: int) -> np.ndarray:
    action = AgentActionProto(
        vector_actions_deprecated=[real] * (continuous + branches),
        continuous_actions=[real] * continuous,
        discrete_actions=[integer] * branches,
    )
    encoded = UnityRLInputProto.ListAgentActionProto(value=[action]).SerializeToString()
    return np.frombuffer(encoded, np.uint8)


def _encode_with_library(continuous: np.ndarray, discrete: np.ndarray) -> bytes:
    encoded = UnityRLInputProto.ListAgentActionProto()
    for reals, integers in zip(continuous.tolist(), discrete.tolist(), strict=True):
        encoded.value.add(
            vector_actions_deprecated=reals + integers,
            continuous_actions=reals,
            discrete_actions=integers,
        )
    return encoded.SerializeToString()

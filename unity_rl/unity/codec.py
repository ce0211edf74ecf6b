"""One player's messages to arrays, and arrays to replies."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from mlagents_envs.communicator_objects.agent_action_pb2 import AgentActionProto
from mlagents_envs.communicator_objects.unity_rl_input_pb2 import UnityRLInputProto

from unity_rl.errors import RunError
from unity_rl.types import Actions, Spec, Steps, agent_keys
from unity_rl.unity import messages
from unity_rl.unity.entries import (
    EntryGatherer,
    MalformedEntryError,
    UnusualLayoutError,
    check_actions,
    decode_entries,
    read_spec,
)
from unity_rl.unity.images import arrange_floats, choose_order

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


STREAMS_PER_LAUNCH = 1024
_TEAM = re.compile(r"\?team=(-?\d{1,18})$")
_NOT_IN_A_VERSION = re.compile(r"[^0-9A-Za-z.+_-]")  # it is shown, and stored in files


def behavior_name(wire_name: str) -> str:
    """``Walker?team=1`` is ``Walker``."""
    return _TEAM.sub("", wire_name)


def team_of(wire_name: str) -> int:
    return int(match[1]) if (match := _TEAM.search(wire_name)) else 0


class _Stream:
    """One team of one behaviour."""

    def __init__(self, number: int, spec: Spec, first_entry: bytes, image_order: str) -> None:
        self.number = number
        self.spec = spec
        self.encoder = ActionEncoder(spec)
        self._image_order = choose_order(image_order, spec.package_version)
        self._float_images = {
            index: sensor.shape
            for index, sensor in enumerate(spec.sensors)
            if sensor.is_image and sensor.dtype == "float32"
        }
        has_pngs = any(sensor.dtype == "uint8" for sensor in spec.sensors)  # their sizes vary
        self._gatherer = None if has_pngs else EntryGatherer(spec, first_entry)

    def decode(self, entries: Sequence[bytes], worker: int) -> Steps:
        steps = None
        if self._gatherer:
            with contextlib.suppress(UnusualLayoutError):
                steps = self._gatherer.gather(entries)
        if steps is None:
            steps = decode_entries(entries, self.spec)
        if steps.forbidden.size:
            steps.forbidden[steps.ended] = False  # an ending's mask is left over from before
        steps.keys[:] = agent_keys(worker, self.number, steps.keys)
        if not self._float_images:
            return steps
        observations = list(steps.observations)
        for index, shape in self._float_images.items():
            observations[index] = arrange_floats(observations[index], shape, self._image_order)
        return dataclasses.replace(steps, observations=tuple(observations))


class Codec:
    """Learns a player's behaviours as they appear. Names here keep their team suffix."""

    def __init__(self, worker: int, launch: int = 0, image_order: str = "auto") -> None:
        self._worker = worker
        self._first_stream = launch * STREAMS_PER_LAUNCH
        self._image_order = image_order
        self._package_version = ""
        self._parameters: dict[str, Any] = {}
        self._streams: dict[str, _Stream] = {}

    def spec(self, name: str) -> Spec:
        return self._streams[name].spec

    def decode(self, output: Any) -> dict[str, Steps]:
        """Read the ``unity_output`` of an envelope. Behaviours with no entries are left out."""
        initialization = output.rl_initialization_output
        if not self._package_version and initialization.package_version:
            self._package_version = _NOT_IN_A_VERSION.sub("", initialization.package_version)[:32]
        for parameters in initialization.brain_parameters:
            self._parameters[parameters.brain_name] = parameters
        decoded = {}
        lists = output.rl_output.agentInfos
        for name in sorted(lists):  # the order of a protobuf map varies between processes
            entries = lists[name].value[:]
            if not entries:
                continue
            try:
                stream = self._streams.get(name) or self._open_stream(name, entries[0])
                decoded[name] = stream.decode(entries, self._worker)
            except (MalformedEntryError, DecodeError) as error:
                raise RunError(
                    f"Player {self._worker}, behaviour '{name}': {error}. Give all the agents of "
                    "a behaviour the same sensors and actions, and rebuild."
                ) from error
        return decoded

    def encode(self, actions: Mapping[str, Actions], side_channel: bytes = b"") -> bytes:
        lists = {name: self._streams[name].encoder.encode(each) for name, each in actions.items()}
        return messages.step_reply(lists, side_channel)

    def _open_stream(self, name: str, first_entry: bytes) -> _Stream:
        if name not in self._parameters:
            raise MalformedEntryError("it sent agents without announcing their actions")
        spec = read_spec(self._parameters[name], first_entry, self._package_version)
        check_actions(behavior_name(name), spec)
        number = self._first_stream + len(self._streams)
        self._streams[name] = _Stream(number, spec, first_entry, self._image_order)
        return self._streams[name]

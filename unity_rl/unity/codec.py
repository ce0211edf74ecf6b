"""A player's messages to arrays, and arrays of actions to replies.

A message holds an *entry* for each agent that asks for a decision or has ended its episode.
``EntryGatherer`` reads them all at once with NumPy, and ``decode_entries`` with the protobuf
library, which is slower but takes any layout.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from mlagents_envs.communicator_objects import space_type_pb2, unity_message_pb2
from mlagents_envs.communicator_objects.agent_action_pb2 import AgentActionProto
from mlagents_envs.communicator_objects.agent_info_pb2 import AgentInfoProto
from mlagents_envs.communicator_objects.unity_rl_input_pb2 import UnityRLInputProto

from unity_rl.errors import InputError, RunError
from unity_rl.types import Actions, Sensor, Spec, Steps, agent_keys
from unity_rl.unity.images import (
    BadImageError,
    arrange_floats,
    choose_order,
    decode_pngs,
    image_shape,
)

STATUS_CONTINUE, STATUS_CLOSE = 200, 400
STREAMS_PER_LAUNCH = 1024  # see agent_keys
_TEAM = re.compile(r"\?team=(-?\d{1,18})$")
_NOT_IN_A_VERSION = re.compile(r"[^0-9A-Za-z.+_-]")  # it is shown, and stored in files
_ROWS_OF_VARYING_COUNT = [4, 1]  # dimension properties
_GOAL_SIGNAL = 1
# The tags of an entry's fields: (field number << 3) | wire type.
_REWARD, _DONE, _MAX_STEP, _ID, _MASK = 0x3D, 0x40, 0x48, 0x50, 0x5A
_GROUP_ID, _GROUP_REWARD = 0x70, 0x7D
_LONGEST_VARINT, _LONGEST_SCALARS = 10, 64  # bytes
_LARGEST_ONE_BYTE_VARINT = 127


class MalformedEntryError(Exception):
    """An entry that contradicts what its behaviour announced."""


class UnusualLayoutError(Exception):
    """The entries may well be valid, but they are not laid out as Unity lays them out."""


def _build_envelope_class() -> Any:
    """``UnityMessageProto``, with the per-agent parts left as bytes for NumPy to read and write.

    A nested message and a bytes field are the same on the wire, so only the schema changes.
    """
    pool = descriptor_pool.DescriptorPool()
    as_bytes = (".AgentInfoProto", ".ListAgentActionProto")

    @functools.cache
    def add(file: Any) -> None:
        for dependency in file.dependencies:
            add(dependency)
        schema = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        for message in schema.message_type:
            for field in (field for nested in message.nested_type for field in nested.field):
                if field.type_name.endswith(as_bytes):
                    field.type = field.TYPE_BYTES
                    field.ClearField("type_name")
        pool.Add(schema)

    add(unity_message_pb2.DESCRIPTOR)
    name = unity_message_pb2.UnityMessageProto.DESCRIPTOR.full_name
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


Envelope = _build_envelope_class()


def behavior_name(wire_name: str) -> str:
    """``Walker?team=1`` is ``Walker``."""
    return _TEAM.sub("", wire_name)


def team_of(wire_name: str) -> int:
    return int(match[1]) if (match := _TEAM.search(wire_name)) else 0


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
        """The whole reply."""
        message = Envelope()
        message.header.status = STATUS_CONTINUE
        rl_input = message.unity_input.rl_input
        rl_input.SetInParent()  # the player drops the trainer if this is absent
        if side_channel:
            rl_input.side_channel = side_channel
        for name, batch in actions.items():
            rl_input.agent_actions[name] = self._streams[name].encoder.encode(batch)
        return message.SerializeToString()

    def _open_stream(self, name: str, first_entry: bytes) -> "_Stream":
        if name not in self._parameters:
            raise MalformedEntryError("it sent agents without announcing their actions")
        spec = read_spec(self._parameters[name], first_entry, self._package_version)
        check_actions(behavior_name(name), spec)
        number = self._first_stream + len(self._streams)
        self._streams[name] = _Stream(number, spec, first_entry, self._image_order)
        return self._streams[name]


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


def read_spec(parameters: Any, first_entry: bytes, package_version: str) -> Spec:
    """Actions come from a behaviour's brain parameters, and sensors from its first entry."""
    sensors = []
    for observation in AgentInfoProto.FromString(first_entry).observations:
        shape = tuple(observation.shape)
        try:
            if len(shape) == 3:
                shape = image_shape(observation, package_version)
            elif observation.compression_type:
                raise BadImageError("only an image can be compressed")
        except BadImageError as error:
            raise _bad_sensor(observation, error) from error
        dtype = "uint8" if observation.compression_type else "float32"
        sensors.append(Sensor(observation.name, shape, dtype, _role(observation)))
        _read_observation(observation, sensors[-1])

    continuous_actions = parameters.action_spec.num_continuous_actions
    branches = tuple(parameters.action_spec.discrete_branch_sizes)
    if not continuous_actions and not branches:  # protocols before 1.3
        sizes = tuple(parameters.vector_action_size_deprecated)
        if parameters.vector_action_space_type_deprecated == space_type_pb2.continuous:
            continuous_actions = sum(sizes)
        else:
            branches = sizes
    return Spec(tuple(sensors), continuous_actions, branches, package_version)


def check_actions(name: str, spec: Spec) -> None:
    """Unity's Inspector accepts sizes that no policy can choose from."""
    if spec.continuous_actions < 0 or min(spec.discrete_branches, default=1) < 1:
        raise InputError(
            f"Behaviour '{name}' has {spec.continuous_actions} continuous actions and discrete "
            f"branches of the sizes {list(spec.discrete_branches)}. In its Behavior Parameters, "
            "give every branch a size of 1 or more, or lower Discrete Branches to remove those "
            "that it does not use. Then rebuild."
        )


def decode_entries(entries: Sequence[bytes], spec: Spec) -> Steps:
    """The keys of the result are Unity's bare ids, and floats are in their wire order."""
    agents = [AgentInfoProto.FromString(entry) for entry in entries]
    observations = tuple(np.empty((len(agents), *s.shape), s.dtype) for s in spec.sensors)
    forbidden = np.zeros((len(agents), sum(spec.discrete_branches)), bool)
    checked_shapes = None
    for row, agent in enumerate(agents):
        sent = agent.observations[:]
        shapes = [observation.shape[:] for observation in sent]
        if shapes != checked_shapes:
            _check_shapes(agent, spec)
            checked_shapes = shapes
        for values, observation, sensor in zip(observations, sent, spec.sensors, strict=True):
            values[row] = _read_observation(observation, sensor)
        mask = agent.action_mask[:]
        if mask and len(mask) == forbidden.shape[1]:
            forbidden[row] = mask
        elif mask and spec.discrete_branches and not agent.done:
            raise MalformedEntryError(
                f"agent {agent.id} sent a mask of {len(mask)} actions, but the behaviour has {spec}"
            )
    return Steps(
        keys=np.array([agent.id for agent in agents], np.int64),
        observations=observations,
        rewards=np.array([agent.reward for agent in agents], np.float32),
        ended=np.array([agent.done for agent in agents], bool),
        truncated=np.array([agent.done and agent.max_step_reached for agent in agents], bool),
        forbidden=forbidden,
        group_ids=np.array([agent.group_id for agent in agents], np.int32),
        group_rewards=np.array([agent.group_reward for agent in agents], np.float32),
    )


def _check_shapes(agent: Any, spec: Spec) -> None:
    """An image's axes may come in either order."""
    shapes = [sorted(observation.shape) for observation in agent.observations]
    if shapes != [sorted(sensor.shape) for sensor in spec.sensors]:
        sent = ", ".join(str(Sensor(o.name, tuple(o.shape))) for o in agent.observations)
        raise MalformedEntryError(
            f"agent {agent.id} sent {sent or 'no observations'}, but the behaviour has {spec}"
        )


def _role(observation: Any) -> str:
    if 0 in observation.shape:
        return "plain"
    if len(observation.shape) == 2 and observation.dimension_properties == _ROWS_OF_VARYING_COUNT:
        return "entities"
    return "goal" if observation.observation_type == _GOAL_SIGNAL else "plain"


def _read_observation(observation: Any, sensor: Sensor) -> np.ndarray:
    if sensor.dtype == "uint8":
        mapping = observation.compressed_channel_mapping[:]
        try:
            return decode_pngs(observation.compressed_data, mapping, sensor.shape)
        except BadImageError as error:
            raise _bad_sensor(observation, error) from error
    values = observation.float_data.data
    if len(values) != sensor.size or min(sensor.shape, default=0) < 0:
        raise _bad_sensor(observation, f"it sent {len(values)} values")
    return np.array(values, np.float32).reshape(sensor.shape)


def _bad_sensor(observation: Any, problem: object) -> MalformedEntryError:
    return MalformedEntryError(
        f"sensor '{observation.name}' has the shape {list(observation.shape)}, but {problem}"
    )


class EntryGatherer:
    """Reads all the entries of a behaviour at once.

    Unity writes an entry's fields in order and leaves out the zeros:

        [reward] [done] [max_step_reached] [id] [action_mask] observations [group_id] [group_reward]

    and the observations differ between entries only in their floats. So one cursor per entry can
    walk the fields in step. Every byte is either read or compared with what it must be.

    With a few dozen agents NumPy's cost is per call, so checks go through ``bytes`` where they can.
    """

    def __init__(self, spec: Spec, first_entry: bytes) -> None:
        self._shapes = [sensor.shape for sensor in spec.sensors]
        self._mask_size = sum(spec.discrete_branches)
        empty_mask = AgentInfoProto(action_mask=[False] * self._mask_size).SerializeToString()
        self._mask_header = np.frombuffer(empty_mask[: len(empty_mask) - self._mask_size], np.uint8)

        # Two copies whose floats differ in every byte show where the floats are.
        block, other = (_observation_block(first_entry, value) for value in (0.0, 0.1))
        self._block_size = len(block)
        self._fixed_columns = np.flatnonzero(block == other)
        self._fixed_bytes = block[self._fixed_columns].tobytes()
        float_columns = np.flatnonzero(block != other)
        self._float_slices = []
        for sensor in spec.sensors:
            start = int(float_columns[0]) if sensor.size else 0
            self._float_slices.append(slice(start, start + 4 * sensor.size))
            float_columns = float_columns[4 * sensor.size :]
        self._padding = bytes(len(block) + len(empty_mask) + _LONGEST_SCALARS)

    def gather(self, entries: Sequence[bytes]) -> Steps:
        """Give what ``decode_entries`` gives, or raise ``UnusualLayoutError``."""
        count = len(entries)
        cursors = _Cursors(entries, self._padding)
        rewards = cursors.read_floats(_REWARD)
        if cursors.any_at(_DONE, _MAX_STEP):
            ended = cursors.read_flags(_DONE)
            truncated = ended & cursors.read_flags(_MAX_STEP)
        else:
            ended, truncated = np.zeros(count, bool), np.zeros(count, bool)
        ids = cursors.read_integers(_ID)
        forbidden = self._read_masks(cursors, count)

        blocks = cursors.read_bytes(self._block_size)
        if blocks.take(self._fixed_columns, axis=1).tobytes() != self._fixed_bytes * count:
            raise UnusualLayoutError
        observations = tuple(
            blocks[:, columns].copy().view("<f4").reshape(count, *shape)
            for columns, shape in zip(self._float_slices, self._shapes, strict=True)
        )

        if cursors.finished():
            group_ids, group_rewards = np.zeros(count, np.int32), np.zeros(count, np.float32)
        else:
            group_ids = cursors.read_integers(_GROUP_ID)
            group_rewards = cursors.read_floats(_GROUP_REWARD)
            if not cursors.finished():
                raise UnusualLayoutError
        return Steps(
            keys=ids.astype(np.int64),
            observations=observations,
            rewards=rewards,
            ended=ended,
            truncated=truncated,
            forbidden=forbidden,
            group_ids=group_ids,
            group_rewards=group_rewards,
        )

    def _read_masks(self, cursors: "_Cursors", count: int) -> np.ndarray:
        forbidden = np.zeros((count, self._mask_size), bool)
        if self._mask_size:
            present = cursors.at(_MASK)
            if not np.count_nonzero(present):
                return forbidden
            header_size = len(self._mask_header)
            fields = cursors.read_bytes(header_size + self._mask_size, present)
            headers, values = fields[:, :header_size], fields[:, header_size:]
            if (headers != self._mask_header).any() or (values > 1).any():
                raise UnusualLayoutError
            forbidden[present] = values
        return forbidden


def _observation_block(entry: bytes, value: float) -> np.ndarray:
    """The bytes of an entry's observations, with every float set to ``value``."""
    agent = AgentInfoProto(observations=AgentInfoProto.FromString(entry).observations)
    for observation in agent.observations:
        if observation.float_data.data:
            observation.float_data.data[:] = [value] * len(observation.float_data.data)
    return np.frombuffer(agent.SerializeToString(), np.uint8)


class _Cursors:
    """One read position per entry. Each ``read`` moves only the entries that have the field.

    Positions only advance, so one that strays into the next entry fails ``finished``.
    """

    def __init__(self, entries: Sequence[bytes], padding: bytes) -> None:
        self._data = b"".join([*entries, padding])
        self._bytes = np.frombuffer(self._data, np.uint8)
        lengths = np.fromiter(map(len, entries), np.int64, len(entries))
        self._ends = lengths.cumsum()
        self._positions = self._ends - lengths

    def finished(self) -> bool:
        return self._positions.tobytes() == self._ends.tobytes()

    def at(self, tag: int) -> np.ndarray:
        return self._bytes[self._positions] == tag

    def any_at(self, *tags: int) -> bool:
        return any(map(self._bytes[self._positions].tobytes().__contains__, tags))

    def read_floats(self, tag: int) -> np.ndarray:
        present = self.at(tag)
        count = np.count_nonzero(present)
        if not count:
            return np.zeros(len(present), np.float32)
        values = self._at_every_offset("<f4", 1)[self._positions]
        if count == len(present):
            self._positions += 5
            return values
        self._positions += 5 * present
        return np.where(present, values, np.float32(0))

    def read_flags(self, tag: int) -> np.ndarray:
        present = self._at_every_offset("<u2")[self._positions] == (tag | 1 << 8)
        self._positions += 2 * present
        return present

    def read_integers(self, tag: int) -> np.ndarray:
        present = self.at(tag)
        byte = self._bytes[1:][self._positions] * present
        self._positions += 2 * present
        values = byte.astype(np.int64)
        for shift in range(7, 7 * _LONGEST_VARINT + 1, 7):
            if byte.tobytes().isascii():  # none has the bit that says another follows
                return values.astype(np.int32)
            unfinished = byte > 0x7F
            byte = self._bytes[self._positions] * unfinished
            values += (byte.astype(np.int64) - unfinished) << shift  # less that bit, of the last
            self._positions += unfinished
        raise UnusualLayoutError

    def read_bytes(self, size: int, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        windows = np.ndarray((len(self._data) - size, size), np.uint8, self._data, 0, (1, 1))
        values = windows[self._positions[rows]]  # [rows, size]
        self._positions[rows] += size
        return values

    def _at_every_offset(self, dtype: str, skipped: int = 0) -> np.ndarray:
        return np.ndarray((len(self._data) - 4,), dtype, self._data, skipped, (1,))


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

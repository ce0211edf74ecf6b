"""Reading agents' entries: with the protobuf library, or all at once with NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mlagents_envs.communicator_objects.agent_info_pb2 import AgentInfoProto
from mlagents_envs.communicator_objects.space_type_pb2 import continuous

from unity_rl.errors import InputError
from unity_rl.types import Sensor, Spec, Steps
from unity_rl.unity.images import BadImageError, decode_pngs, image_shape

_ROWS_OF_VARYING_COUNT = [4, 1]  # dimension properties
_GOAL_SIGNAL = 1


class MalformedEntryError(Exception):
    """An entry that contradicts what its behaviour announced."""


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
        if parameters.vector_action_space_type_deprecated == continuous:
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
    for row, agent in enumerate(agents):
        shapes = [list(observation.shape) for observation in agent.observations]
        if list(map(sorted, shapes)) != [sorted(sensor.shape) for sensor in spec.sensors]:
            raise MalformedEntryError(
                f"agent {agent.id} sent observations {shapes}, but the behaviour has {spec}"
            )
        for index, observation in enumerate(agent.observations):
            observations[index][row] = _read_observation(observation, spec.sensors[index])
        if len(agent.action_mask) == forbidden.shape[1]:
            forbidden[row] = agent.action_mask
        elif agent.action_mask and spec.discrete_branches and not agent.done:
            raise MalformedEntryError(
                f"agent {agent.id} sent a mask of {len(agent.action_mask)} actions, "
                f"but the behaviour has {spec}"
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


# Reading all the entries of a behaviour at once, with NumPy.
#
# Unity writes an entry's fields in order and leaves out the zeros:
#
#     [reward] [done] [max_step_reached] [id] [action_mask] observations [group_id] [group_reward]
#
# and the observations differ between entries only in their floats. So one cursor per entry can walk
# the fields in step. Every byte is either read or compared with what it must be; when anything
# differs, the caller falls back to the protobuf library.
#
# With a few dozen agents NumPy's cost is per call, so tests go through ``bytes`` where they can.

# A tag is (field number << 3) | wire type.
_REWARD, _DONE, _MAX_STEP, _ID, _MASK = 0x3D, 0x40, 0x48, 0x50, 0x5A
_GROUP_ID, _GROUP_REWARD = 0x70, 0x7D
_LONGEST_VARINT = 10
_LONGEST_SCALARS = 64


class UnusualLayoutError(Exception):
    """The entries may well be valid, but they are not laid out as Unity lays them out."""


class EntryGatherer:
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
        ended, truncated = np.zeros((2, count), bool)
        if cursors.any_at(_DONE, _MAX_STEP):
            ended = cursors.read_flags(_DONE)
            truncated = ended & cursors.read_flags(_MAX_STEP)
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
        values = np.where(present, self._at_every_offset("<f4")[self._positions + 1], np.float32(0))
        self._positions += 5 * present
        return values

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

    def _at_every_offset(self, dtype: str) -> np.ndarray:
        return np.ndarray((len(self._data) - 4,), dtype, self._data, 0, (1,))

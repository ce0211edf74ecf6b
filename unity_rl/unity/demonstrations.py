"""Reading the ``.demo`` files of Unity's Demonstration Recorder.

Each record is a varint length and a protobuf message: the metadata, then from byte 33 the brain's
parameters, and then an entry and an action for each step.
"""

import itertools
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto
from mlagents_envs.communicator_objects.observation_pb2 import ObservationProto

from unity_rl import windows
from unity_rl.errors import InputError
from unity_rl.files import refuse_wrong_file, user_path
from unity_rl.limits import size_text, tightest_limit
from unity_rl.types import Actions, Spec, Steps
from unity_rl.unity.codec import MalformedEntryError, behavior_name, decode_entries, read_spec
from unity_rl.unity.images import CHANNELS_FIRST, arrange_floats, decode_pngs, order_matters

MAX_BYTES = 2 * 1024**3
_PARAMETERS_START = 33
_PATTERN = "[!.]*.[dD][eE][mM][oO]"  # not the ._ files that macOS leaves beside copies
_VERSIONS = (0, 1)
_LONGEST_VARINT = 5
_SHORTEST_RECORD = 8  # bytes, without its floats
_RECORDS_AT_ONCE, _VALUES_AT_ONCE = 256, 2**17
_MEMORY_OVER_SIZE = 2


@dataclass(frozen=True)
class Demonstration:
    behavior: str
    spec: Spec
    # One entry for each record. A compressed image stays so, as one bytes object in each row.
    steps: Steps
    actions: Actions  # as recorded, with zeros where a record has none
    action_record: str  # which seems to hold the answer to an observation: its own, or the next
    endings_begin_episodes: bool  # in old releases, an ending shows the new episode's first state
    # The uncompressed images that package 3.0 or later recorded. Their order depends on its
    # version, which the file does not give, so in ``steps`` they are still as they were written.
    unordered_images: tuple[int, ...]

    def observations(self, index: int, rows: np.ndarray | slice) -> np.ndarray:
        """Those of one sensor, decoded."""
        values, sensor = self.steps.observations[index][rows], self.spec.sensors[index]
        if values.dtype != object:
            return values
        images = np.empty((len(values), *sensor.shape), np.uint8)
        for row, image in enumerate(map(ObservationProto.FromString, values)):
            mapping = image.compressed_channel_mapping[:]
            images[row] = decode_pngs(image.compressed_data, mapping, sensor.shape)
        return images


class _Records:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file = file
        self._size = size

    @property
    def bytes_left(self) -> int:
        return self._size - self.file.tell()

    def read(self, kind: Any) -> Any:
        size = 0
        for place in range(_LONGEST_VARINT):
            if not (byte := self.file.read(1)):
                break
            size |= (byte[0] & 0x7F) << 7 * place
            if byte[0] < 0x80:
                if size <= self._size and len(data := self.file.read(size)) == size:
                    return kind.FromString(data)
                break
        raise MalformedEntryError("it is cut short")


def names_recordings(name: str) -> bool:
    """Whether it is a ``.demo`` file, or a folder, which can only be one of those."""
    return name.lower().endswith(".demo") or os.path.isdir(user_path(name))  # noqa: PTH112


def holds_recordings(path: Path) -> bool:
    """Whether it is a ``.demo`` file, or a folder with any in it."""
    return any(path.glob(_PATTERN)) if os.path.isdir(path) else names_recordings(str(path))  # noqa: PTH112


def find_recordings(path: Path) -> list[Path]:
    """The file itself, or those in the folder."""
    if not os.path.isdir(path):  # noqa: PTH112 (never raises)
        return [path]
    found = sorted(filter(Path.is_file, path.glob(_PATTERN)))
    if not found:
        raise InputError(f"The folder {path} holds no .demo file. Give one that does, or a file.")
    return found


def read_demonstration(path: Path) -> Demonstration:
    refuse_wrong_file(path, "a recording")
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES // 1024**3} GiB. Record it in parts.")
        if _MEMORY_OVER_SIZE * size > (limit := tightest_limit()).free:
            raise InputError(
                f"The recording {path} needs about {size_text(_MEMORY_OVER_SIZE * size)} of "
                f"memory, and {limit}. Use fewer or shorter recordings."
            )
        with path.open("rb") as file:
            return _read(_Records(file, size))
    except OSError as error:
        raise InputError(f"Cannot read the recording {path}: {windows.explained(error)}") from error
    except (MalformedEntryError, DecodeError) as error:
        reason = error if isinstance(error, MalformedEntryError) else "a step in it is unreadable"
        raise InputError(
            f"Cannot read the recording {path}: {reason}. It is damaged, or from ML-Agents "
            "0.9 or earlier. Record it again, and leave Play mode before copying it."
        ) from error


def _read(records: _Records) -> Demonstration:
    metadata = records.read(DemonstrationMetaProto)
    if metadata.api_version not in _VERSIONS:
        raise MalformedEntryError(f"its format has the unknown version {metadata.api_version}")
    # Not to the end of the file: the recorder leaves a stray copy of the metadata there.
    if (count := metadata.number_steps) < 1:
        raise MalformedEntryError("it has no steps")
    records.file.seek(_PARAMETERS_START)
    parameters = records.read(BrainParametersProto)
    first = records.read(AgentInfoActionPairProto)
    spec = read_spec(parameters, first.agent_info.SerializeToString(), package_version="")
    if not spec.sensors:
        raise MalformedEntryError("it has no observations")
    floats = sum(sensor.size for sensor in spec.sensors if sensor.dtype == "float32")
    if (count - 1) * (4 * floats + _SHORTEST_RECORD) > records.bytes_left:
        raise MalformedEntryError("it is cut short")
    rest = (records.read(AgentInfoActionPairProto) for _ in range(count - 1))
    images = [index for index, sensor in enumerate(spec.sensors) if order_matters(sensor)]
    unordered = [
        index
        for index in images
        if first.agent_info.observations[index].dimension_properties == CHANNELS_FIRST
    ]
    pairs, channels_last = itertools.chain([first], rest), set(images) - set(unordered)
    steps, actions = _read_steps(pairs, count, spec, channels_last)
    name = behavior_name(parameters.brain_name)
    return Demonstration(
        name,
        spec,
        steps,
        actions,
        # Unity's recorder, which leaves that copy, stores the action that led to a record.
        action_record="next" if records.bytes_left else "same",
        endings_begin_episodes=name == parameters.brain_name,  # they also predate teams
        unordered_images=tuple(unordered),
    )


def _read_steps(
    pairs: Iterator[Any], count: int, spec: Spec, channels_last: Collection[int]
) -> tuple[Steps, Actions]:
    """A few records at a time: parsed, they take many times the memory of their numbers."""
    values = sum(sensor.size for sensor in spec.sensors) + sum(spec.discrete_branches)
    values += spec.continuous_actions
    at_once = min(max(_VALUES_AT_ONCE // max(values, 1), 1), _RECORDS_AT_ONCE)
    columns: list[np.ndarray] = []
    has_actions = False
    for start in range(0, count, at_once):
        some = list(itertools.islice(pairs, at_once))
        has_actions = has_actions or any(_action_values(pair.action_info) for pair in some)
        parts = _decode(some, spec, channels_last)
        columns = columns or [np.zeros((count, *part.shape[1:]), part.dtype) for part in parts]
        for column, part in zip(columns, parts, strict=True):
            if part.any():  # zeros take no memory until they are written, and most masks are zeros
                column[start : start + len(part)] = part
    if not has_actions:
        raise MalformedEntryError(f"its actions do not match a behaviour with {spec}")
    continuous, discrete, rewards, ended, truncated, forbidden, group_rewards, *sensors = columns
    no_keys, no_groups = np.zeros(count, np.int64), np.zeros(count, np.int32)
    outcomes = rewards, ended, truncated, forbidden, no_groups, group_rewards
    return Steps(no_keys, tuple(sensors), *outcomes), Actions(continuous, discrete)


def _decode(pairs: list[Any], spec: Spec, channels_last: Collection[int]) -> list[np.ndarray]:
    actions = _read_actions([pair.action_info for pair in pairs], spec)
    steps = decode_entries([pair.agent_info.SerializeToString() for pair in pairs], spec)
    numbers = steps.rewards, steps.group_rewards, *steps.observations
    if not all(np.isfinite(each).all() for each in numbers):
        raise MalformedEntryError("it holds NaN or infinity")
    sensors = list(steps.observations)
    for index, sensor in enumerate(spec.sensors):
        if index in channels_last:
            sensors[index] = arrange_floats(sensors[index], sensor.shape, "hwc")
        elif sensor.dtype == "uint8":  # it was decoded only to find any damage now
            images = (pair.agent_info.observations[index] for pair in pairs)
            sensors[index] = np.array([each.SerializeToString() for each in images], object)
    outcomes = steps.rewards, steps.ended, steps.truncated, steps.forbidden, steps.group_rewards
    return [actions.continuous, actions.discrete, *outcomes, *sensors]


def _action_values(action: Any) -> list[float]:
    values = [*action.continuous_actions, *action.discrete_actions]
    return values or [*action.vector_actions_deprecated]


def _read_actions(recorded: list[Any], spec: Spec) -> Actions:
    count, size = spec.continuous_actions, spec.continuous_actions + len(spec.discrete_branches)
    rows = list(map(_action_values, recorded))
    if count < 0 or {len(row) for row in rows} - {0, size}:
        raise MalformedEntryError(f"its actions do not match a behaviour with {spec}")
    values = np.array([row or [0] * size for row in rows], np.float64)
    # A heuristic can write any number, and real recordings hold choices outside their branches.
    if not (np.abs(values) < 2**31).all():
        raise MalformedEntryError("an action is not a finite number")
    return Actions(values[:, :count].astype(np.float32), values[:, count:].astype(np.int64))

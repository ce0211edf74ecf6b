"""Reading the ``.demo`` files of Unity's Demonstration Recorder.

Each record is a varint length and a protobuf message: the metadata, then from byte 33 the brain's
parameters, and then an entry and an action for each step.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

from unity_rl.bridge.codec import behavior_name
from unity_rl.bridge.entries import MalformedEntryError, decode_entries, read_spec
from unity_rl.bridge.images import CHANNELS_FIRST, arrange_floats, order_matters
from unity_rl.errors import InputError
from unity_rl.paths import user_path
from unity_rl.steps import Actions, Spec, Steps
from unity_rl.wrong_files import refuse_wrong_file

MAX_BYTES = 2 * 1024**3
_PARAMETERS_START = 33
_PATTERN = "[!.]*.[dD][eE][mM][oO]"  # not the ._ files that macOS leaves beside copies
_VERSIONS = (0, 1)
_LONGEST_VARINT = 5


@dataclass(frozen=True)
class Demonstration:
    behavior: str
    spec: Spec
    steps: Steps  # one entry for each record
    actions: Actions  # as recorded, with zeros where a record has none
    action_record: str  # which seems to hold the answer to an observation: its own, or the next
    endings_begin_episodes: bool  # in old releases, an ending shows the new episode's first state
    # The uncompressed images that package 3.0 or later recorded. Their order depends on its
    # version, which the file does not give, so in ``steps`` they are still as they were written.
    unordered_images: tuple[int, ...]


class _Records:
    def __init__(self, data: bytes) -> None:
        self.position = 0
        self._data = data

    @property
    def is_at_end(self) -> bool:
        return self.position == len(self._data)

    def read(self, kind: Any) -> Any:
        size = 0
        for place, byte in enumerate(self._data[self.position : self.position + _LONGEST_VARINT]):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                start = self.position + place + 1
                self.position = start + size
                if self.position <= len(self._data):
                    return kind.FromString(self._data[start : self.position])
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
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES // 1024**3} GiB. Record it in parts.")
        return _read(_Records(path.read_bytes()))
    except OSError as error:
        raise InputError(f"Cannot read the recording {path}: {error.strerror}.") from error
    except (MalformedEntryError, DecodeError) as error:
        reason = error if isinstance(error, MalformedEntryError) else "a record makes no sense"
        raise InputError(
            f"Cannot read the recording {path}: {reason}. It is damaged, or from a release as "
            "old as 0.9. Record it again, and leave Play mode before copying it."
        ) from error


def _read(records: _Records) -> Demonstration:
    metadata = records.read(DemonstrationMetaProto)
    if metadata.api_version not in _VERSIONS:
        raise MalformedEntryError(f"its format has the unknown version {metadata.api_version}")
    if metadata.number_steps < 1:
        raise MalformedEntryError("it has no steps")
    records.position = _PARAMETERS_START
    parameters = records.read(BrainParametersProto)
    # Not to the end of the file: the recorder leaves a stray copy of the metadata there.
    pairs = [records.read(AgentInfoActionPairProto) for _ in range(metadata.number_steps)]
    entries = [pair.agent_info.SerializeToString() for pair in pairs]
    spec = read_spec(parameters, entries[0], package_version="")
    if not spec.sensors:
        raise MalformedEntryError("it has no observations")
    actions = _read_actions([pair.action_info for pair in pairs], spec)
    steps = decode_entries(entries, spec)
    unordered = []
    for index, sensor in enumerate(spec.sensors):
        if not order_matters(sensor):
            continue
        if pairs[0].agent_info.observations[index].dimension_properties == CHANNELS_FIRST:
            unordered.append(index)
        else:
            values = steps.observations[index]
            values[:] = arrange_floats(values, sensor.shape, "hwc")
    numbers = steps.rewards, steps.group_rewards, *steps.observations
    if not all(np.isfinite(each).all() for each in numbers):
        raise MalformedEntryError("it holds NaN or infinity")
    name = behavior_name(parameters.brain_name)
    return Demonstration(
        *(name, spec, steps, actions),
        # Unity's recorder, which leaves that copy, stores the action that led to a record.
        action_record="same" if records.is_at_end else "next",
        endings_begin_episodes=name == parameters.brain_name,  # they also predate teams
        unordered_images=tuple(unordered),
    )


def _read_actions(recorded: list[Any], spec: Spec) -> Actions:
    count, size = spec.continuous_actions, spec.continuous_actions + len(spec.discrete_branches)
    rows = [
        [*each.continuous_actions, *each.discrete_actions] or each.vector_actions_deprecated[:]
        for each in recorded
    ]
    if count < 0 or {len(row) for row in rows} - {0} != {size}:
        raise MalformedEntryError(f"its actions do not match its {spec}")
    values = np.array([row or [0] * size for row in rows], np.float64)
    # A heuristic can write any number, and real recordings hold choices outside their branches.
    if not (np.abs(values) < 2**31).all():
        raise MalformedEntryError("an action is not a finite number")
    return Actions(values[:, :count].astype(np.float32), values[:, count:].astype(np.int64))

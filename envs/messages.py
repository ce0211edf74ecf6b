"""Build the messages that a player sends, with the fields that Unity's C# SDK fills."""

import functools
import io
from collections.abc import Iterable, Sequence

import numpy as np
from mlagents_envs.communicator_objects.agent_info_pb2 import AgentInfoProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from .game import Entry, Side
from .scene import Behavior

OK = 200
COMMUNICATION_VERSION = "1.5.0"
PACKAGE_VERSION = "4.0.0"

_NO_DIMENSION_PROPERTY = 1
_SPATIAL = 2
_VARIABLE_SIZE = 4
_PNG = 1
_GOAL = 1


class ProtocolError(Exception):
    """The trainer sent something that a Unity player would not accept."""


def status_only(status: int) -> UnityMessageProto:
    message = UnityMessageProto()
    message.header.status = status
    return message


def greeting() -> UnityMessageProto:
    message = status_only(OK)
    output = message.unity_output.rl_initialization_output
    output.name = "AcademySingleton"
    output.communication_version = COMMUNICATION_VERSION
    output.package_version = PACKAGE_VERSION
    for capability in output.capabilities.DESCRIPTOR.fields:
        setattr(output.capabilities, capability.name, True)
    return message


def add_brain_parameters(
    message: UnityMessageProto, name: str, continuous: int, branches: Sequence[int]
) -> None:
    brains = message.unity_output.rl_initialization_output.brain_parameters
    brain = brains.add(brain_name=name, is_training=True)
    brain.action_spec.num_continuous_actions = continuous
    brain.action_spec.num_discrete_actions = len(branches)
    brain.action_spec.discrete_branch_sizes.extend(branches)


def add_entries(
    message: UnityMessageProto,
    behavior: Behavior,
    agents: Iterable[int],
    observations: Sequence[np.ndarray],
    rewards: np.ndarray,
    forbidden: np.ndarray | None,
    done: bool,
    truncated: bool,
) -> None:
    """Append one entry for each of `agents`, which index the arrays and serve as ids."""
    entries = message.unity_output.rl_output.agentInfos[behavior.name].value
    # Copying a prepared entry costs less than setting its fields for each agent.
    blank = entries.add(done=done, max_step_reached=truncated)
    for sensor in observations:
        observation = blank.observations.add(shape=sensor.shape[1:])
        if sensor.dtype == np.uint8:
            observation.name, observation.compression_type = "CameraSensor", _PNG
            observation.dimension_properties.extend([_NO_DIMENSION_PROPERTY, _SPATIAL, _SPATIAL])
        else:
            observation.name = f"VectorSensor_size{sensor.shape[1]}"
            observation.dimension_properties.append(_NO_DIMENSION_PROPERTY)
    entries.pop()
    agent_rewards = rewards.tolist()
    for agent in agents:
        entry = entries.add()
        entry.CopyFrom(blank)
        entry.id = agent
        entry.reward = agent_rewards[agent]
        if forbidden is not None:
            entry.action_mask.extend(forbidden[agent].tolist())
        for index, sensor in enumerate(observations):
            if sensor.dtype == np.uint8:
                entry.observations[index].compressed_data = picture(sensor[agent], "PNG")
            else:
                entry.observations[index].float_data.data.extend(sensor[agent].tolist())


def fill_entry(info: AgentInfoProto, entry: Entry, agent_id: int, group_id: int) -> None:
    info.CopyFrom(_blank_entry(entry.agent.side))
    info.id, info.reward, info.done = agent_id, entry.reward, entry.done
    info.max_step_reached = entry.truncated
    info.group_id, info.group_reward = group_id, entry.group_reward
    for observation, values in zip(info.observations, entry.observations, strict=True):
        observation.float_data.data.extend(values)


@functools.cache
def _blank_entry(side: Side) -> AgentInfoProto:
    info = AgentInfoProto()
    for sensor in side.sensors:
        info.observations.add(
            name=sensor.name,
            shape=sensor.shape,
            dimension_properties=[_VARIABLE_SIZE, _NO_DIMENSION_PROPERTY][-len(sensor.shape) :],
            observation_type=_GOAL * sensor.is_goal,
        )
    return info


def picture(pixels: np.ndarray, kind: str) -> bytes:
    from PIL import Image  # only scenes with a camera pay for loading it

    file = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).save(file, kind, compress_level=1)
    return file.getvalue()

"""Build the messages that a player sends, with the fields that Unity's C# SDK fills."""

from collections.abc import Iterable, Sequence

import numpy as np
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from .scene import Behavior

OK = 200
CLOSING = 400
COMMUNICATION_VERSION = "1.5.0"
PACKAGE_VERSION = "4.0.0"

_NO_DIMENSION_PROPERTY = 1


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


def add_brain_parameters(message: UnityMessageProto, behavior: Behavior) -> None:
    brains = message.unity_output.rl_initialization_output.brain_parameters
    brain = brains.add(brain_name=behavior.name, is_training=True)
    brain.action_spec.num_continuous_actions = behavior.continuous_actions


def add_entries(
    message: UnityMessageProto,
    behavior: Behavior,
    agents: Iterable[int],
    observations: Sequence[np.ndarray],
    rewards: np.ndarray,
    truncated: bool = False,
) -> None:
    """Append one entry for each of `agents`, which index the arrays and serve as ids."""
    entries = message.unity_output.rl_output.agentInfos[behavior.name].value
    # Copying a prepared entry costs less than setting its fields for each agent.
    blank = entries.add(done=truncated, max_step_reached=truncated)
    for sensor in observations:
        blank.observations.add(
            shape=sensor.shape[1:],
            dimension_properties=[_NO_DIMENSION_PROPERTY],
            name=f"VectorSensor_size{sensor.shape[1]}",
        )
    entries.pop()
    sensor_rows = [sensor.tolist() for sensor in observations]
    agent_rewards = rewards.tolist()
    for agent in agents:
        entry = entries.add()
        entry.CopyFrom(blank)
        entry.id = agent
        entry.reward = agent_rewards[agent]
        for index, rows in enumerate(sensor_rows):
            entry.observations[index].float_data.data.extend(rows[agent])

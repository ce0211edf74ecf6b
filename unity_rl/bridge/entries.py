"""Reading agents' entries with the protobuf library: always right, and slow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mlagents_envs.communicator_objects.agent_info_pb2 import AgentInfoProto
from mlagents_envs.communicator_objects.space_type_pb2 import continuous

from unity_rl.bridge.images import BadImageError, decode_pngs, image_shape
from unity_rl.errors import InputError
from unity_rl.steps import Sensor, Spec, Steps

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

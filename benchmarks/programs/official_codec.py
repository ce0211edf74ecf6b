"""Print the seconds that the official client takes to read a message and to answer it."""

import statistics
import sys
import timeit
from pathlib import Path

import numpy as np
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager

opening, request = (Path(name).read_bytes() for name in sys.argv[1:])
client = UnityEnvironment.__new__(UnityEnvironment)  # without the server that it would start
vars(client).update(_env_specs={}, _env_state={}, _side_channel_manager=SideChannelManager([]))
client._update_behavior_specs(UnityMessageProto.FromString(opening).unity_output)
((name, spec),) = client._env_specs.items()
agents = len(UnityMessageProto.FromString(request).unity_output.rl_output.agentInfos[name].value)
actions = ActionTuple(np.full((agents, spec.action_spec.continuous_size), 0.5, np.float32))


def exchange():
    client._update_state(UnityMessageProto.FromString(request).unity_output.rl_output)
    reply = UnityMessageProto()
    reply.header.status = 200
    reply.unity_input.CopyFrom(client._generate_step_input({name: actions}))
    return reply.SerializeToString()


print(statistics.median(timeit.repeat(exchange, number=10, repeat=20)) / 10)

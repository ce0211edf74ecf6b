"""Drives the stand-in Reacher with the real unityagents 0.4.0, and prints what that saw.

It runs in a process of its own, since that package needs patches to import at all today.
"""

import json
import subprocess
import sys

import grpc
import numpy as np
from support import loopback_servers

from unity_rl.unity import schemas

schemas._PACKAGE = "communicator_objects."
np.float_ = np.float64
port = int(sys.argv[1])


def launch():
    command = [sys.executable, "-m", "unity_rl.envs.reacher", "--port", str(port)]
    subprocess.Popen([*command, "--agents", "3"], stdout=subprocess.DEVNULL)


def play(env):
    """Written as the scripts of Udacity's course are."""
    name = env.brain_names[0]
    brain = env.brains[name]
    info = env.reset(train_mode=True, config={"goal_size": 20})[name]
    scores, steps = np.zeros(len(info.agents)), 0
    while not np.any(info.local_done):
        info = env.step((info.vector_observations[:, 26:30] / 8).clip(-1, 1))[name]
        scores, steps = scores + info.rewards, steps + 1
    env.close()
    return {
        "brain": [name, brain.vector_observation_space_size, brain.vector_action_space_size],
        "type": brain.vector_action_space_type,
        "agents": info.agents,
        "steps": steps,
        "scores": scores.tolist(),
        "max_reached": info.max_reached,
        "last": info.vector_observations.tolist(),
    }


if sys.argv[2] == "theirs":
    grpc.server = loopback_servers(port, launch)
    from unityagents import UnityEnvironment

    env = UnityEnvironment(base_port=port, seed=4)
    env.reset()  # ours has reset once by now, to find the brains
else:
    schemas._PACKAGE = "mlagents_envs.communicator_objects."
    from unity_rl.adapters import UnityEnvironment

    env = UnityEnvironment("standin:reacher", seed=4, env_args=["--legacy", "--agents", "3"])
print(json.dumps(play(env)))

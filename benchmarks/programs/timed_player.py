"""A stand-in that keeps the score, so that every trainer is timed in the same way.

    timed_player.py SCENE SCORE_FILE [the arguments of a Unity build]

It writes lines of JSON: the time, its steps so far, and the returns of episodes that have ended.
"""

import json
import sys
import time

import numpy as np

from unity_rl.envs import player
from unity_rl.envs.ball import Ball3D
from unity_rl.envs.camera import Camera
from unity_rl.envs.reacher import Reacher
from unity_rl.envs.scene import Behavior

REPORT_SECONDS = 0.1


class Light:
    """Reacher's sensors and actions with no physics, so that the trainer is what takes the time."""

    behavior = Behavior("Light?team=0", 4, decision_period=1, max_step=200, parameters=())

    def __init__(self, agents, random, parameters):
        self._random, self._agents = random, agents

    def reset(self, agents):
        pass

    def observe(self):
        return [self._random.random((self._agents, 33))]

    def act(self, actions):
        self._rewards = -np.abs(actions[:, 0])

    def simulate(self):
        return self._rewards


class TimedPlayer(player.Player):
    def __init__(self, scene_type, agents, exchange):
        super().__init__(scene_type, agents, exchange)
        self._steps, self._next_report = 0, 0.0
        self._returns = np.zeros(agents)

    def _queue_entries(self, agents, done=False, truncated=False):
        self._returns[agents] += self._rewards[agents]
        super()._queue_entries(agents, done, truncated)
        self._steps += 0 if done else len(agents)
        if done or time.time() >= self._next_report:
            self._next_report = time.time() + REPORT_SECONDS
            ended = self._returns[agents].tolist() if done else []
            print(json.dumps([time.time(), self._steps, ended]), file=scores, flush=True)
        if done:
            self._returns[agents] = 0


SCENES = {
    "3DBall": (Ball3D, 12),
    "Reacher": (Reacher, 20),
    "Camera": (Camera, 16),
    "Light": (Light, 20),
}

scene = SCENES[sys.argv.pop(1)]
with open(sys.argv.pop(1), "a") as scores:  # noqa: PTH123
    player.Player = TimedPlayer
    sys.exit(player.main(*scene))

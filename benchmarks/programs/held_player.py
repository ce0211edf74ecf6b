"""A stand-in that is held to the speed of a real build, and counts the steps that it is given.

held_player.py STEPS_PER_SECOND COUNT_FILE MODULE [the arguments of a Unity build]
"""

import runpy
import sys
import time
from pathlib import Path

from unity_rl.envs.connection import Connection

rate, count_file, module = (sys.argv.pop(1) for _ in range(3))
step, steps, due = Connection.step, 0, 0.0


def held_step(self, message):
    global steps, due
    time.sleep(max(due - time.perf_counter(), 0))
    reply = step(self, message)
    actions = sum(len(each.value) for each in reply.agent_actions.values())
    steps, due = steps + actions, time.perf_counter() + actions / float(rate)
    return reply


Connection.step = held_step
try:
    runpy.run_module(module, run_name="__main__")
finally:
    Path(count_file).write_text(str(steps))

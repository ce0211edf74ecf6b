"""A user's program that forks while it has players. It prints a line for each thing that works."""

import multiprocessing
import os
import sys
import time

import numpy as np

from unity_rl import InputError
from unity_rl.adapters import UnityVectorEnv

build, port, ending = sys.argv[1:]
env = UnityVectorEnv(build, overrides={"base_port": int(port), "max_restarts": 0})
env.reset()

if not os.fork():
    try:
        env.step(np.zeros((4, 2)))
    except InputError as error:
        print("refused" if "forked" in str(error) else error, flush=True)
    own = UnityVectorEnv(build)
    own.reset()
    own.step(np.zeros((4, 2)))
    own.close()
    print("opened", flush=True)
    sys.exit()  # which runs the exit handlers that it has inherited
print("child", os.wait()[1], flush=True)
env.step(np.zeros((4, 2)))
print("stepped", flush=True)

with multiprocessing.get_context("fork").Pool(1):
    env.reset(seed=1)
    print("reset", flush=True)

if not (child := os.fork()):
    os.closerange(0, 3)
    time.sleep(600)
    os._exit(0)
print(child, flush=True)
if ending == "killed":
    time.sleep(600)

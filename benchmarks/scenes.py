"""The speed of the stand-ins for Unity's example scenes, under a trainer that acts at random.

The figure is agent steps per second of the player's own CPU time, gRPC included.
"""

import argparse

import numpy as np
import psutil
from measuring import describe_machine

from unity_rl.pools.base import EnvPool
from unity_rl.pools.opening import SCENES, temporary_pool
from unity_rl.settings.run import EnvSettings
from unity_rl.types import Actions


def play(pool: EnvPool, steps: int) -> int:
    random, taken = np.random.default_rng(0), 0
    while taken < steps:
        actions = {}
        for name, entries in pool.recv().items():
            spec, forbidden = pool.specs[name], entries.forbidden[~entries.ended]
            scores = np.where(forbidden, -1, random.random(forbidden.shape))
            branches = np.split(scores, np.cumsum(spec.discrete_branches)[:-1], axis=1)
            continuous = random.uniform(-1, 1, (len(scores), spec.continuous_actions))
            discrete = np.stack([branch.argmax(axis=1) for branch in branches], axis=1)
            actions[name] = Actions(continuous.astype(np.float32), discrete)
            taken += len(scores)
        pool.send(actions)
    return taken


def steps_per_second(scene: str, steps: int) -> float:
    with temporary_pool(EnvSettings(env=f"standin:{scene}", num_envs=1, seed=0)) as pool:
        pool.reset()
        play(pool, steps // 10)  # the first steps load or compile the physics
        children = psutil.Process().children(recursive=True)
        (player,) = (each for each in children if each.cmdline()[3:4] == [_module(scene)])
        before = sum(player.cpu_times()[:2])
        return play(pool, steps) / (sum(player.cpu_times()[:2]) - before)


def _module(scene: str) -> str:
    return f"unity_rl.envs.scenes.{scene}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", default=SCENES, help="default: all")
    parser.add_argument("--steps", type=int, default=30_000, help="default: %(default)s")
    arguments = parser.parse_args()
    print(describe_machine())
    for scene in arguments.scenes:
        print(f"{scene}: {steps_per_second(scene, arguments.steps):,.0f} steps a second")

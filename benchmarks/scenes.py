"""The speed of the stand-ins for Unity's example scenes, under a trainer that acts at random.

The figure is agent steps per second of the player's own CPU time, gRPC included.
"""

import functools

import psutil
from measuring import argument_parser, describe_machine

from unity_rl.pools.base import EnvPool
from unity_rl.pools.opening import SCENES, temporary_pool
from unity_rl.rollout.exploration import RandomPolicy
from unity_rl.settings.run import EnvSettings


def play(pool: EnvPool, steps: int) -> int:
    policy_of, taken = functools.cache(lambda name: RandomPolicy(pool.specs[name], seed=0)), 0
    while taken < steps:
        masks = {name: entries.forbidden[~entries.ended] for name, entries in pool.recv().items()}
        pool.send({name: policy_of(name).act((), each, True) for name, each in masks.items()})
        taken += sum(map(len, masks.values()))
    return taken


def steps_per_second(scene: str, steps: int) -> float:
    with temporary_pool(EnvSettings(env=f"standin:{scene}", num_envs=1, seed=0)) as pool:
        pool.reset()
        play(pool, steps // 10)  # the first steps load or compile the physics
        children = psutil.Process().children()
        (player,) = (each for each in children if "--mlagents-port" in each.cmdline())
        before = sum(player.cpu_times()[:2])
        return play(pool, steps) / (sum(player.cpu_times()[:2]) - before)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("scenes", nargs="*", default=SCENES, help="default: all")
    parser.add_argument("--steps", type=int, default=30_000, help="default: %(default)s")
    arguments = parser.parse_args()
    print(describe_machine())
    for scene in arguments.scenes:
        print(f"{scene}: {steps_per_second(scene, arguments.steps):,.0f} steps a second")

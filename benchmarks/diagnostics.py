"""Train on the broken racers and on every healthy stand-in, and list the warnings of each run.

python benchmarks/diagnostics.py broken     when each fault is first warned of
python benchmarks/diagnostics.py healthy    false alarms, of which there must be none
python benchmarks/diagnostics.py cost       the share of a run's time that the checks take
"""

import logging
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from measuring import argument_parser, spread

import unity_rl
from unity_rl.envs.racer import FAULTS
from unity_rl.pools.opening import STANDINS
from unity_rl.runner.diagnostics import Diagnostics

GYM = [
    *("Pendulum-v1", "CartPole-v1", "Acrobot-v1", "MountainCar-v0", "FrozenLake8x8-v1"),
    *("Taxi-v4", "unity_rl.envs.couriers:Couriers-v0"),
]
CHEAP_SCENES = ["standin:3dball", "standin:racer", "gym:Pendulum-v1", "standin:soccertwos"]


def run(preset: str, env: str, words: list[str], seed: int, steps: int, seconds: float) -> dict:
    """The step of each kind's first warning, and the checks' share of the time of training.

    A broken game, which has ``words``, ends at its first warning.
    """
    logging.disable()
    first, clock, add = {}, {"checks": 0.0}, Diagnostics.add

    def timed(self, experience):
        started = time.perf_counter()
        add(self, experience)
        clock["last"] = time.perf_counter()
        clock["checks"] += clock["last"] - started
        clock["steps"] = self.steps
        first.update({each.kind: self.steps for each in self.findings if each.kind not in first})
        if started - clock.setdefault("first", started) > seconds or (first and words):
            raise unity_rl.errors.StoppedError

    Diagnostics.add = timed
    quick = {"final_evaluation_seconds": 0, "save_replay": False, "threads": 1}
    try:
        with tempfile.TemporaryDirectory() as results:
            game = {"env": env, "env_args": words, "seed": seed, "max_steps": steps}
            unity_rl.train(preset, results_dir=results, overrides=quick, progress=False, **game)
    finally:
        Diagnostics.add = add
    share = clock["checks"] / (clock["last"] - clock["first"])
    return {"first": first, "share": share, "steps": clock["steps"]}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("part", choices=["broken", "healthy", "cost"])
    parser.add_argument("--only", nargs="+", help="parts of the names of games")
    parser.add_argument("--presets", nargs="+", default=["auto", "ppo"])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seconds", type=float, default=60, help="for each run, at most")
    given = parser.parse_args()
    healthy = [f"standin:{name}" for name in STANDINS] + [f"gym:{name}" for name in GYM]
    games = {
        "broken": {name: ("standin:racer", ["--fault", name]) for name in FAULTS},
        "healthy": {env: (env, []) for env in healthy},
        "cost": {env: (env, []) for env in CHEAP_SCENES},
    }[given.part]
    with ProcessPoolExecutor(1 if given.part == "cost" else 2, get_context("spawn")) as pool:
        jobs = {
            (name, preset): [
                pool.submit(run, preset, *game, seed, given.steps, given.seconds)
                for seed in given.seeds
            ]
            for name, game in games.items()
            for preset in given.presets
            if not given.only or any(part in name for part in given.only)
        }
        print("| Game | Preset | Steps | Warnings, and their first steps | Percent of the time |")
        for (name, preset), seeds in jobs.items():
            runs = [each.result() for each in seeds]
            kinds = {kind: [] for each in runs for kind in each["first"]}
            for kind, steps in kinds.items():
                steps += (each["first"][kind] for each in runs if kind in each["first"])
            found = [f"{kind} in {len(at)}: {spread(at)}" for kind, at in kinds.items()]
            steps, shares = ([each[key] for each in runs] for key in ("steps", "share"))
            cells = spread(steps), "; ".join(found) or "none", spread([100 * s for s in shares], 2)
            print(f"| {name} | {preset} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

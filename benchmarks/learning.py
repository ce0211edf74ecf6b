"""Train each row on several seeds, evaluate each result, and print a table of medians and ranges.

    python benchmarks/learning.py "^reacher" Pendulum

A row with a target stops once 100 training episodes average that. The last rows need the
`benchmark` extra, which brings Box2D and MuJoCo.
"""

import json
import math
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import SEEDS, UNITY_RL, argument_parser, describe_machine, evaluate, measure, spread

HERE = Path(__file__).parent


def rows(names: str, env: str, target: float | None, max_steps: int) -> list[str]:
    options = f"--env {env} --max-steps {max_steps}"
    options += "" if target is None else f" --set target_return={target}"
    return [f"{name} {options}" for name in names.split()]


ROWS = [
    "reacher",
    "reacher --num-envs 2",
    "3dball",
    *rows("sac td3 ddpg ppo", "gym:Pendulum-v1", -200, 300_000),
    *rows("cacla", "gym:Pendulum-v1", None, 60_000),
    *rows("ppo dqn sac", "gym:CartPole-v1", 475, 200_000),
    *(f"tuned/{path.name}" for path in sorted(HERE.glob("tuned/*.yaml"))),
    *rows("ppo", "gym:LunarLander-v3", None, 1_000_000),
    *rows("auto sac", "gym:Hopper-v5", None, 1_000_000),
    *rows("auto sac", "gym:HalfCheetah-v5", None, 1_000_000),
]


def train_and_evaluate(row: str, seed: int, is_last: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as results:
        run = Path(results, "run")
        options = ["--seed", seed, "--results-dir", results, "--run-id", run.name]
        options += ["--set", "final_evaluation_seconds=0"] * is_last
        flags = ["--checkpoint", "latest", "--deterministic"] * is_last
        words = [HERE / word if word.startswith("tuned/") else word for word in row.split()]
        measured = measure([*UNITY_RL, "train", *words, *options])
        summary = json.loads((run / "summary.json").read_text())
        (behavior,) = summary["behaviors"].values()
        return {
            "solved": summary["status"] == "solved",
            "steps": behavior["steps"],
            "training": math.nan if behavior["mean_return"] is None else behavior["mean_return"],
            "return": evaluate(run, 20, *flags),
            "seconds": measured.seconds,
            "gigabytes": measured.peak_gigabytes,
        }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], help="choose rows (default: all)")
    parser.add_argument(
        "--jobs", type=int, default=1, help="runs at once; over 1, nothing is timed"
    )
    parser.add_argument(
        "--last",
        action="store_true",
        help="score the last policy's best actions, not the shipped one",
    )
    parser.add_argument("--row", action="append", help="a row of your own: the words after train")
    parser.add_argument("--seeds", type=int, default=len(SEEDS), help="default: %(default)s")
    arguments = parser.parse_args()
    chosen = [row for pattern in arguments.patterns for row in ROWS if re.search(pattern, row)]
    if not (chosen := arguments.row or chosen):
        parser.error("no row matches. They are:\n" + "\n".join(ROWS))
    digits = {"steps": 0, "training": 2, "return": 2} | (
        {"seconds": 0, "gigabytes": 2} if arguments.jobs == 1 else {}
    )

    print(describe_machine())
    print(f"| train | reached the target | {' | '.join(digits)} |")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        pending = {
            row: [
                pool.submit(train_and_evaluate, row, seed, arguments.last)
                for seed in range(arguments.seeds)
            ]
            for row in dict.fromkeys(chosen)
        }
        for row, futures in pending.items():
            results = [future.result() for future in futures]
            cells = [spread([each[key] for each in results], digits[key]) for key in digits]
            solved = sum(each["solved"] for each in results)
            print(f"| {row} | {solved} of {len(results)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Train a config on several seeds, evaluate each result, and print medians and ranges.

    python benchmarks/learning.py reacher --num-envs 2

Arguments other than those below go to 'unity-rl train'.
"""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import UNITY_RL, describe_machine, evaluate, measure, spread


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--episodes", type=int, default=20, help="of evaluation")
    arguments, training = parser.parse_known_args()

    print(f"{' '.join(training)} on {describe_machine()}")
    rows = []
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as results:
            run = Path(results, "run")
            options = ["--seed", seed, "--results-dir", results, "--run-id", run.name]
            measured = measure([*UNITY_RL, "train", *options, *training])
            summary = json.loads((run / "summary.json").read_text())
            (behavior,) = summary["behaviors"].values()
            rows.append(
                {
                    "steps": behavior["steps"],
                    "seconds": round(measured.seconds, 1),
                    "peak GB": round(measured.peak_gigabytes, 2),
                    "evaluation return": round(evaluate(run, arguments.episodes), 2),
                }
            )
        print(f"seed {seed}, {summary['status']}: {rows[-1]}", flush=True)
    for column, digits in zip(rows[0], (0, 0, 2, 1), strict=True):
        print(f"{column}: {spread([row[column] for row in rows], digits)}")


if __name__ == "__main__":
    main()

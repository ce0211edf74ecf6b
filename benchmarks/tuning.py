"""Let ``tune`` rescue two badly set files, and compare each winner with its file on fresh seeds.

    python benchmarks/tuning.py

Both scores are of `eval`, after the same few seconds of training.
"""

import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import SEEDS, argument_parser, describe_machine, spread

import unity_rl

FILES = {
    "3dball": """\
behaviors:
  3DBall:
    trainer_type: ppo
    hyperparameters: {batch_size: 2048, buffer_size: 40960, learning_rate: 1.0e-5, beta: 0.2}
    network_settings: {hidden_units: 512, num_layers: 3, normalize: false}
    reward_signals: {extrinsic: {gamma: 0.5, strength: 1.0}}
    max_steps: 5000000
""",
    "racer": """\
algorithm: {name: sac, learning_rate: 0.00001, gamma: 0.3, batch_size: 2048, steps_per_update: 500}
""",
}


def search(scene: str, seed: int, budget: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"{scene}.yaml")).write_text(FILES[scene])
        game = {"env": f"standin:{scene}", "results_dir": folder, "seed": seed}
        return unity_rl.tune(path, budget=budget, parallel=1, overrides={"threads": 1}, **game)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--budget", default="2m")
    parser.add_argument("--only", nargs="+", choices=FILES, default=list(FILES))
    arguments = parser.parse_args()
    print(f"{describe_machine()}\n| Scene | Trials | The file | Tuned |\n|---|---|---|---|")
    with ThreadPoolExecutor(2) as pool:
        jobs = {
            name: [pool.submit(search, name, seed, arguments.budget) for seed in SEEDS]
            for name in arguments.only
        }
        for scene, searches in jobs.items():
            results = [each.result() for each in searches]
            cells = [spread([len(each["trials"]) for each in results])]
            for key in "original", "tuned":
                cells.append(spread([statistics.median(e["checked"][key]) for e in results], 1))
            print(f"| {scene} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

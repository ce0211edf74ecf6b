"""Train each stand-in game with the feature that it needs and without, and print what they score.

    python benchmarks/features.py --jobs 2 [PATTERN]...

Every run gets a fixed number of steps, and its last policy is evaluated. Nothing is timed.
"""

import multiprocessing
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from measuring import SEEDS, argument_parser, describe_machine, spread

import unity_rl

GAMES = Path(__file__).with_name("games")
RECORDING = "the expert's recording"
EPISODES = 200
SOLVED = 0.9


class Row(NamedTuple):
    feature: str
    config: Any
    game: str
    steps: int
    on: dict[str, Any]  # overrides, under algorithm unless they are a run's own
    off: dict[str, Any]
    evaluation_args: tuple[str, ...] | None = None  # the stand-in's arguments for evaluation


def maze(feature: str, config: str, steps: int, gamma: float, **on: Any) -> Row:
    return Row(feature, config, "maze", steps, on | {"gamma": gamma}, {"gamma": gamma})


NIM = GAMES / "nim.yaml", "nim", 40_000, {}
PERFECT = ("--opponent", "perfect")
ROWS = [
    Row("Memory, PPO", GAMES / "recall.yaml", "recall", 20_000, {}, {"memory": None}),
    Row("Memory, SAC", "sac", "recall", 6000, {"memory": {}}, {}),
    Row("Attention", "ppo", "crowd", 10_000, {}, {"entity_encoder": "flat"}),
    Row("Goal conditioning", "ppo", "switch", 12_500, {}, {"goal_conditioning": "none"}),
    Row("POCA", "poca", "gate", 25_000, {"gamma": 0.9}, {"gamma": 0.9, "name": "ppo"}),
    Row("Self-play", *NIM, {"self_play": None, "env_args": ["--opponent", "random"]}, PERFECT),
    Row("Self-play, or one policy for both", *NIM, {"self_play": None}, PERFECT),
    maze("Curiosity", "ppo", 200_000, 0.95, curiosity={}),
    maze("RND", "ppo", 100_000, 0.95, rnd={}),
    maze("GAIL", "ppo", 100_000, 0.9, gail={"path": RECORDING, "use_actions": True}),
    maze("Cloning", "ppo", 5000, 0.95, cloning={"path": RECORDING}),
    maze("Recording in replay", "sac", 10_000, 0.95, replay_recording={"path": RECORDING}),
]


def score(row: Row, changes: dict[str, Any], seed: int, recording: Path) -> float:
    overrides: dict[str, Any] = {"device": "cpu", "threads": 1}
    for key, value in changes.items():
        if isinstance(value, dict) and "path" in value:
            value = value | {"path": str(recording)}
        overrides[key if key in ("self_play", "env_args") else f"algorithm.{key}"] = value
    config = overrides.pop("algorithm.name", row.config)
    with tempfile.TemporaryDirectory() as results:
        summary = unity_rl.train(
            config,
            env=f"standin:{row.game}",
            max_steps=row.steps,
            seed=seed,
            results_dir=results,
            overrides=overrides | {"final_evaluation_seconds": 0},
            progress=False,
        )
        result = unity_rl.evaluate(
            summary["run"],
            env_args=row.evaluation_args,
            episodes=EPISODES,
            checkpoint="latest",
            deterministic=True,
        )
    (scores,) = result["behaviors"].values()
    return scores.get("mean_group_return", scores["mean_return"])


def describe(scores: list[float]) -> str:
    solved = sum(each >= SOLVED for each in scores)
    return f"{spread(scores, 2).replace('-', '−')}; {solved} of {len(scores)}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], help="choose rows (default: all)")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if any(re.search(p, row.feature) for p in arguments.patterns)]
    if not rows:
        parser.error("no row matches. They are:\n" + "\n".join(row.feature for row in ROWS))
    print(describe_machine())
    print("| Feature | Game | Steps | With it | Without it |\n|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool,
    ):
        recording = Path(folder, "maze.demo")
        subprocess.run(
            [sys.executable, "-m", "unity_rl.envs.maze", "--record", recording], check=True
        )
        started: dict[str, list[Any]] = {}

        def start(row: Row, changes: dict[str, Any]) -> list[Any]:
            key = repr((row.config, row.game, row.steps, changes))  # rows may share a side
            if key not in started:
                started[key] = [pool.submit(score, row, changes, n, recording) for n in SEEDS]
            return started[key]

        for row, *sides in [(row, start(row, row.on), start(row, row.off)) for row in rows]:
            cells = (describe([future.result() for future in side]) for side in sides)
            print(
                f"| {row.feature} | `{row.game}` | {row.steps:,} | {' | '.join(cells)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Whole trainers on whole players: time to a score."""

import math
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from measuring import SEEDS, spread

from contests.judging import Record, Runner, judge, mlagents, ours
from contests.peers import Peers
from contests.recipes import GAME_RECIPES, PUBLISHED

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 5.2  # the peer gets this many times our median, a little more than any target


def race_3dball(peers: Peers) -> list[list[str]]:
    return _race_published(peers, "3DBall", "3dball", 90)


def race_reacher(peers: Peers) -> list[list[str]]:
    return _race_published(peers, "Reacher", "reacher", 30)


def race_memory(peers: Peers) -> list[list[str]]:
    return _race_game(peers, "Recall", "recall", 0.9)


def race_poca(peers: Peers) -> list[list[str]]:
    return _race_game(peers, "Gate", "gate", 0.9)


def race_self_play(peers: Peers) -> list[list[str]]:
    return _race_game(peers, "Nim", "nim", 0.8)


def _race_published(peers: Peers, scene: str, preset: str, target: float) -> list[list[str]]:
    recipes = {each.algorithm.upper(): each for each in PUBLISHED[scene]}
    records = _race(peers, scene, preset, target, recipes)
    _plot(records, scene, target, ROOT / "docs" / "images" / f"{preset}-race.png")
    return _table(records, target, goal=5)


def _race_game(peers: Peers, scene: str, name: str, target: float) -> list[list[str]]:
    config = str(ROOT / "benchmarks" / "games" / f"{name}.yaml")
    return _table(_race(peers, scene, config, target, GAME_RECIPES[scene]), target, goal=3)


def _race(
    peers: Peers, scene: str, config: str, target: float, recipes: dict[str, Any]
) -> dict[str, list[Record]]:
    def run(trainer: Runner, limit: float) -> Record:
        def is_over(record: Record, seconds: float) -> bool:
            return seconds > limit or math.isfinite(record.seconds_to(target))

        record = judge(trainer, scene, is_over)
        print(scene, f"{record.seconds_to(target):.0f} s, {record.step_count:,} steps", flush=True)
        return record

    endless = "--set", "target_return=null", "--max-steps", "2e6"
    records = {"unity-rl": [run(ours(config, seed, *endless), 3600) for seed in SEEDS]}
    median = statistics.median(record.seconds_to(target) for record in records["unity-rl"])
    limit = PATIENCE * median

    # All of the peer's settings get the first seed, and the best gets the rest.
    configs = {f"mlagents-learn, {name}": each for name, each in recipes.items()}

    def run_peer(name: str, seed: int) -> Record:
        return run(mlagents(peers.mlagents, configs[name].for_mlagents(scene), seed), limit)

    def rank(name: str) -> tuple[float, float]:
        return records[name][0].seconds_to(target), -records[name][0].scores[-1][1]

    records |= {name: [run_peer(name, SEEDS[0])] for name in configs}
    better = min(configs, key=rank)
    records[better] += [run_peer(better, seed) for seed in SEEDS[1:]]
    return records


def _table(records: dict[str, list[Record]], target: float, goal: int) -> list[list[str]]:
    median = statistics.median(record.seconds_to(target) for record in records["unity-rl"])
    digits = 1 if target > 1 else 2
    rows = [["Runner", "Reached it", "Seconds", "Episodes", "Last score", "Ratio", "Target"]]
    for name, runs in records.items():
        seconds = [record.seconds_to(target) for record in runs]
        ratio = statistics.median(seconds) / median
        played = statistics.median(record.steps[-1][0] for record in runs)
        shown = f"{ratio:.1f}" if math.isfinite(ratio) else f"Over {played / median:.1f}"
        rows.append(
            [
                name,
                f"{sum(map(math.isfinite, seconds))} of {len(runs)}",
                spread(seconds, digits - 1).replace("inf", "not")
                if any(map(math.isfinite, seconds))
                else f"Not in {played:.0f}",
                spread([len(record.returns) for record in runs]),
                spread([record.scores[-1][1] for record in runs], digits),
                *(("", "") if name == "unity-rl" else (shown, str(goal))),
            ]
        )
    return rows


def _plot(records: dict[str, list[Record]], scene: str, target: float, path: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(
        title=f"The stand-in {scene}",
        xlabel="Seconds from launch",
        ylabel="Mean of the last 100 returns",
    )
    for colour, (name, runs) in enumerate(records.items()):
        for number, record in enumerate(runs):
            label = None if number else name
            axes.plot(*zip(*record.scores, strict=True), f"C{colour}", linewidth=1.2, label=label)
    axes.axhline(target, color="grey", linestyle=":")
    axes.set_xlim(left=0)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)

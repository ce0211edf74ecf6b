"""Whole trainers on whole players: time to a score, and steps a second."""

import math
import statistics
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from measuring import SEEDS, spread

import unity_rl
from contests.judging import Record, Trainer, idle, judge, make_build, mlagents, ours
from contests.peers import PROGRAMS, Peers
from contests.recipes import PUBLISHED

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 5.2  # the peer gets this many times our median, a little more than the target


def race_3dball(peers: Peers) -> list[list[str]]:
    return _race(peers, "3DBall", "3dball", 90)


def race_reacher(peers: Peers) -> list[list[str]]:
    return _race(peers, "Reacher", "reacher", 30)


def throughput(peers: Peers) -> list[list[str]]:
    def rate(trainer: Trainer, scene: str, first: int, count: int) -> tuple[float, Record]:
        record = judge(trainer, scene, lambda so_far, _: _steps(so_far) >= first + count)
        return record.steps_per_second(first, count), record

    columns = "Steps a second", "Seconds to the first step", "Peak memory (GB)"
    rows = [["Work", *columns, "Ratio", "Target", "Share of a trainer that does nothing"]]
    ppo, sac = PUBLISHED["Reacher"]
    (camera,) = PUBLISHED["Camera"]
    # A threaded peer may put off the updates of 100 trajectories, so each window starts after that.
    # It holds whole cycles. The peer's end with episodes: 24,000 steps on Light, 40,000 on Reacher.
    for scene, recipe, first, count, our_count in [
        ("Light", ppo, 30_000, 48_000, 4 * 20_480),
        ("Light", sac, 26_000, 12_000, 24_000),
        ("Reacher", ppo, 10_000, 40_000, 2 * 20_480),
        ("Camera", camera, 1000, 4096, 8192),
    ]:
        configs = [recipe._replace(other=recipe.other | {"threaded": t}) for t in (False, True)]
        tried = [
            rate(mlagents(peers.mlagents, each.for_mlagents(scene), 0), scene, first, count)
            for each in configs
        ]
        theirs = max(tried, key=lambda each: each[0])
        mine = rate(ours(recipe.for_us(), 0), scene, first, our_count)
        most, _ = rate(idle, scene, first, count)
        cells = [
            f"{mine[0]:,.0f} against {theirs[0]:,.0f}",
            f"{mine[1].steps[0][0]:.1f} against {theirs[1].steps[0][0]:.1f}",
            f"{mine[1].peak_gigabytes:.2f} against {theirs[1].peak_gigabytes:.2f}",
            f"{mine[0] / theirs[0]:.1f}",
            "4" if scene == "Light" else "",
            f"{mine[0] / most:.0%}",
        ]
        rows.append([f"{recipe.algorithm.upper()} on {scene}", *cells])
        print(rows[-1], flush=True)
    return rows


def exchange(peers: Peers) -> list[list[str]]:
    """Where the milliseconds of an exchange go, beside those of a trainer that does nothing."""
    parts = "players", "bridge", "policy", "learning"
    rows = [["Work", "Exchange", *map(str.capitalize, parts), "A trainer that does nothing"]]
    (reacher, _), (camera,) = PUBLISHED["Reacher"], PUBLISHED["Camera"]
    for label, scene, agents, config, steps in [
        ("`3dball`", "3DBall", 12, "3dball", 36_000),
        ("PPO on Light", "Light", 20, reacher.for_us(), 4 * 20_480 + 100),
        ("PPO on Camera", "Camera", 16, camera.for_us(), 8192),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            player = [PROGRAMS / "timed_player.py", scene, Path(folder, "scores")]
            summary = unity_rl.train(
                config,
                env=make_build(Path(folder), player),
                max_steps=steps,
                seed=0,
                results_dir=folder,
                overrides={"device": "cpu", "engine.graphics": False},
                progress=False,
            )
        record = judge(idle, scene, lambda so_far, _, steps=steps: _steps(so_far) >= steps)
        floor = agents / record.steps_per_second(steps // 4, steps // 2)
        seconds = [summary["time"][part] * agents / steps for part in parts]
        rows.append([label, *(f"{1000 * each:.2f}" for each in (sum(seconds), *seconds, floor))])
    return rows


def sleeping_players(peers: Peers) -> list[list[str]]:
    def rate(players: int, lockstep: bool, *options: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            summary = unity_rl.train(
                "ppo",
                env=make_build(Path(folder), [ROOT / "tests" / "fake_player.py"]),
                env_args=["--sleep", "0.05", *options],
                num_envs=players,
                max_steps=4 * players * 200,
                results_dir=folder,
                overrides={"lockstep": lockstep, "algorithm.rollout_size": 512, "device": "cpu"},
                progress=False,
            )
        return summary["behaviors"]["Fake"]["steps"] / sum(summary["time"].values())

    alone = rate(1, True)
    rows = [["Eight players", "Lockstep", "First ready", "Target"]]
    for label, options, target in [
        ("All alike", [], "7"),
        ("One three times as slow", ["--slow-worker", "0"], ""),
    ]:
        ratios = [f"{rate(8, lockstep, *options) / alone:.1f}" for lockstep in (True, False)]
        rows.append([label, *ratios, target])
    return rows


def _steps(record: Record) -> int:
    return record.steps[-1][1] if record.steps else 0


def _race(peers: Peers, scene: str, preset: str, target: float) -> list[list[str]]:
    def run(trainer: Trainer, limit: float) -> Record:
        def is_over(record: Record, seconds: float) -> bool:
            return seconds > limit or math.isfinite(record.seconds_to(target))

        record = judge(trainer, scene, is_over)
        print(scene, f"{record.seconds_to(target):.0f} s, {_steps(record):,} steps", flush=True)
        return record

    endless = "--set", "target_return=null", "--max-steps", "2e6"
    records = {"unity-rl": [run(ours(preset, seed, *endless), 3600) for seed in SEEDS]}
    median = statistics.median(record.seconds_to(target) for record in records["unity-rl"])
    limit = PATIENCE * median

    # Both of the peer's algorithms get the first seed, and the better one gets the rest.
    configs = {f"mlagents-learn {each.algorithm.upper()}": each for each in PUBLISHED[scene]}

    def run_peer(name: str, seed: int) -> Record:
        return run(mlagents(peers.mlagents, configs[name].for_mlagents(scene), seed), limit)

    def rank(name: str) -> tuple[float, float]:
        return records[name][0].seconds_to(target), -records[name][0].scores[-1][1]

    records |= {name: [run_peer(name, SEEDS[0])] for name in configs}
    better = min(configs, key=rank)
    records[better] += [run_peer(better, seed) for seed in SEEDS[1:]]
    _plot(records, scene, target, ROOT / "docs" / "images" / f"{preset}-race.png")

    rows = [["Trainer", "Reached it", "Seconds", "Episodes", "Last score", "Ratio", "Target"]]
    for name, runs in records.items():
        seconds = [record.seconds_to(target) for record in runs]
        ratio = statistics.median(seconds) / median
        played = statistics.median(record.steps[-1][0] for record in runs)
        shown = f"{ratio:.1f}" if math.isfinite(ratio) else f"Over {played / median:.1f}"
        rows.append(
            [
                name,
                f"{sum(map(math.isfinite, seconds))} of {len(runs)}",
                spread(seconds).replace("inf", "not")
                if any(map(math.isfinite, seconds))
                else f"Not in {played:.0f}",
                spread([len(record.returns) for record in runs]),
                spread([record.scores[-1][1] for record in runs], 1),
                *(("", "") if name == "unity-rl" else (shown, "5")),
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

"""Time to a score, against mlagents-learn on stand-ins and against others on Pendulum."""

import math
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from measuring import SEEDS, measure, spread

from comparisons.configs import GAME_CONFIGS, PUBLISHED
from comparisons.harness import PROGRAMS, ROOT, Command, Peers, RunLog, mlagents, ours, run_timed

PENDULUM_SETTINGS = {"zoo": ("RL Zoo's", "10"), "ours": ("Ours, with 20 copies", "2")}
PEER_TIME_LIMIT = 5.2  # the peer gets this many times our median, a little more than any target


def ball(peers: Peers) -> list[list[str]]:
    return _compare_on_scene(peers, "3DBall", "3dball", 90)


def reacher(peers: Peers) -> list[list[str]]:
    return _compare_on_scene(peers, "Reacher", "reacher", 30)


def memory(peers: Peers) -> list[list[str]]:
    return _compare_on_game(peers, "Recall", "recall", 0.9)


def poca(peers: Peers) -> list[list[str]]:
    return _compare_on_game(peers, "Gate", "gate", 0.9)


def self_play(peers: Peers) -> list[list[str]]:
    return _compare_on_game(peers, "Nim", "nim", 0.8)


def pendulum(peers: Peers) -> list[list[str]]:
    """To an evaluation mean of -200, against Stable-Baselines3 and SBX."""

    def peer(library: str, settings: str, seed: int, threads: int = 1, cache: str = "") -> float:
        command = [peers.baselines, PROGRAMS / "baselines.py", "pendulum", library, settings]
        caching = {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        environment = os.environ | (caching if cache else {})
        return float(measure([*command, seed, threads], environment).output)

    def row(name: str, settings: str, seconds: list[float]) -> list[str]:
        print(name, settings, seconds, flush=True)
        ratio = statistics.median(seconds) / statistics.median(own)
        return [
            name,
            PENDULUM_SETTINGS[settings][0],
            spread(seconds, 1),
            f"{ratio:.1f}",
            PENDULUM_SETTINGS[settings][1],
        ]

    own = [float(measure([sys.executable, PROGRAMS / "our_pendulum.py", s]).output) for s in SEEDS]
    rows = [["Trainer", "Settings", "Seconds", "Ratio", "Target"]]
    rows.append(["unity-rl", "`pendulum`", spread(own, 1), "", ""])
    for settings in PENDULUM_SETTINGS:
        first = {threads: peer("sb3", settings, 0, threads) for threads in (1, 2)}
        threads = min(first, key=first.__getitem__)
        seconds = [first[threads], *(peer("sb3", settings, seed, threads) for seed in SEEDS[1:])]
        rows.append(
            row(f"Stable-Baselines3, {threads} thread{'s' * (threads > 1)}", settings, seconds)
        )
        rows.append(row("SBX, cold", settings, [peer("sbx", settings, seed) for seed in SEEDS]))
        with tempfile.TemporaryDirectory() as cache:
            peer("sbx", settings, 0, cache=cache)
            seconds = [peer("sbx", settings, seed, cache=cache) for seed in SEEDS]
        rows.append(row("SBX, compiled already", settings, seconds))
    return rows


def _compare_on_scene(peers: Peers, scene: str, preset: str, target: float) -> list[list[str]]:
    peer_configs = {each.algorithm.upper(): each for each in PUBLISHED[scene]}
    logs = _compare(peers, scene, preset, target, peer_configs)
    _plot(logs, scene, target, ROOT / "docs" / "images" / f"{preset}-race.png")
    return _table(logs, target, goal=5)


def _compare_on_game(peers: Peers, scene: str, name: str, target: float) -> list[list[str]]:
    config = str(ROOT / "benchmarks" / "games" / f"{name}.yaml")
    return _table(_compare(peers, scene, config, target, GAME_CONFIGS[scene]), target, goal=3)


def _compare(
    peers: Peers, scene: str, config: str, target: float, peer_configs: dict[str, Any]
) -> dict[str, list[RunLog]]:
    def run(trainer: Command, limit: float) -> RunLog:
        def is_over(log: RunLog, seconds: float) -> bool:
            return seconds > limit or math.isfinite(log.seconds_to(target))

        log = run_timed(trainer, scene, is_over)
        print(scene, f"{log.seconds_to(target):.0f} s, {log.step_count:,} steps", flush=True)
        return log

    endless = "--set", "target_return=null", "--max-steps", "2e6"
    logs = {"unity-rl": [run(ours(config, seed, *endless), 3600) for seed in SEEDS]}
    median = statistics.median(log.seconds_to(target) for log in logs["unity-rl"])
    limit = PEER_TIME_LIMIT * median

    # All of the peer's settings get the first seed, and the best gets the rest.
    configs = {f"mlagents-learn, {name}": each for name, each in peer_configs.items()}

    def run_peer(name: str, seed: int) -> RunLog:
        return run(mlagents(peers.mlagents, configs[name].for_mlagents(scene), seed), limit)

    def rank(name: str) -> tuple[float, float]:
        return logs[name][0].seconds_to(target), -logs[name][0].scores[-1][1]

    logs |= {name: [run_peer(name, SEEDS[0])] for name in configs}
    better = min(configs, key=rank)
    logs[better] += [run_peer(better, seed) for seed in SEEDS[1:]]
    return logs


def _table(logs: dict[str, list[RunLog]], target: float, goal: int) -> list[list[str]]:
    median = statistics.median(log.seconds_to(target) for log in logs["unity-rl"])
    digits = 1 if target > 1 else 2
    rows = [["Trainer", "Reached it", "Seconds", "Episodes", "Last score", "Ratio", "Target"]]
    for name, runs in logs.items():
        seconds = [log.seconds_to(target) for log in runs]
        ratio = statistics.median(seconds) / median
        played = statistics.median(log.steps[-1][0] for log in runs)
        shown = f"{ratio:.1f}" if math.isfinite(ratio) else f"Over {played / median:.1f}"
        rows.append(
            [
                name,
                f"{sum(map(math.isfinite, seconds))} of {len(runs)}",
                spread(seconds, digits - 1)
                if any(map(math.isfinite, seconds))
                else f"Not in {played:.0f}",
                spread([len(log.returns) for log in runs]),
                spread([log.scores[-1][1] for log in runs], digits),
                *(("", "") if name == "unity-rl" else (shown, str(goal))),
            ]
        )
    return rows


def _plot(logs: dict[str, list[RunLog]], scene: str, target: float, path: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(
        title=f"The stand-in {scene}",
        xlabel="Seconds from launch",
        ylabel="Mean of the last 100 returns",
    )
    for colour, (name, runs) in enumerate(logs.items()):
        for number, log in enumerate(runs):
            label = None if number else name
            axes.plot(*zip(*log.scores, strict=True), f"C{colour}", linewidth=1.2, label=label)
    axes.axhline(target, color="grey", linestyle=":")
    axes.set_xlim(left=0)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)

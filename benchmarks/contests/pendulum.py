"""Time to an evaluation mean of -200 on Pendulum, against Stable-Baselines3 and SBX."""

import os
import statistics
import sys
import tempfile

from measuring import SEEDS, measure, spread

from contests.peers import PROGRAMS, Peers

RECIPES = {"zoo": ("RL Zoo's", "10"), "ours": ("Ours, with 20 copies", "2")}


def race(peers: Peers) -> list[list[str]]:
    def peer(library: str, recipe: str, seed: int, threads: int = 1, cache: str = "") -> float:
        command = [peers.baselines, PROGRAMS / "baselines.py", "pendulum", library, recipe]
        caching = {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        environment = os.environ | (caching if cache else {})
        return float(measure([*command, seed, threads], environment).output)

    def row(name: str, recipe: str, seconds: list[float]) -> list[str]:
        print(name, recipe, seconds, flush=True)
        ratio = statistics.median(seconds) / statistics.median(ours)
        return [name, RECIPES[recipe][0], spread(seconds, 1), f"{ratio:.1f}", RECIPES[recipe][1]]

    ours = [float(measure([sys.executable, PROGRAMS / "our_pendulum.py", s]).output) for s in SEEDS]
    rows = [["Runner", "Settings", "Seconds", "Ratio", "Target"]]
    rows.append(["unity-rl", "`pendulum`", spread(ours, 1), "", ""])
    for recipe in RECIPES:
        first = {threads: peer("sb3", recipe, 0, threads) for threads in (1, 2)}
        threads = min(first, key=first.__getitem__)
        seconds = [first[threads], *(peer("sb3", recipe, seed, threads) for seed in SEEDS[1:])]
        rows.append(
            row(f"Stable-Baselines3, {threads} thread{'s' * (threads > 1)}", recipe, seconds)
        )
        rows.append(row("SBX, cold", recipe, [peer("sbx", recipe, seed) for seed in SEEDS]))
        with tempfile.TemporaryDirectory() as cache:
            peer("sbx", recipe, 0, cache=cache)
            seconds = [peer("sbx", recipe, seed, cache=cache) for seed in SEEDS]
        rows.append(row("SBX, compiled already", recipe, seconds))
    return rows

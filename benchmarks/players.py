"""How throughput grows with the number of players, when each sleeps to stand for simulation."""

import argparse
import shlex
import sys
import tempfile
import time
from pathlib import Path

import torch

from unity_rl.algorithms.sac import Sac
from unity_rl.experience.collector import Collector, Controller
from unity_rl.pools.opening import open_pool
from unity_rl.settings.algorithms import SacSettings
from unity_rl.settings.run import EnvSettings

FAKE_PLAYER = Path(__file__).resolve().parents[1] / "tests" / "fake_player.py"
EXCHANGES = 200


def steps_per_second(folder: Path, players: int, sleep: float) -> float:
    """Collecting with the default policy, without updates."""
    build = folder / "Sleeper"
    build.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(FAKE_PLAYER)])} "$@"\n')
    build.chmod(0o755)
    settings = EnvSettings(env=str(build), num_envs=players, env_args=("--sleep", str(sleep)))
    pool = open_pool(settings, folder)
    try:
        collector = Collector(
            pool, lambda _, spec: Controller(Sac.make_policy(spec, SacSettings()), True)
        )
        collector.reset()
        collector.collect()
        started = time.perf_counter()
        steps = sum(collector.collect()["Fake"].steps for _ in range(EXCHANGES))
        return steps / (time.perf_counter() - started)
    finally:
        pool.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sleep", type=float, default=0.02, help="seconds per step")
    sleep = parser.parse_args().sleep
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        rates = {count: steps_per_second(Path(folder), count, sleep) for count in (1, 2, 4, 8)}
    for count, rate in rates.items():
        print(f"{count} players: {rate:,.0f} steps/s, {rate / rates[1]:.1f} times one player")


if __name__ == "__main__":
    main()

"""How long saving holds up training, against writing the whole of replay at once.

python benchmarks/saving.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from measuring import argument_parser, describe_machine

from unity_rl.algorithms.base import Context
from unity_rl.algorithms.sac import SAC
from unity_rl.rollout.tracker import Tracker
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.loading import load_settings
from unity_rl.storage.folder import RunFolder, replacing
from unity_rl.types import Actions, Sensor, Spec, Steps

# The sensor, the steps that replay holds, and the steps a second at which they come.
ROWS = [
    (Sensor("vector", (256,)), 1_000_000, 20_000),
    (Sensor("camera", (3, 84, 84), "uint8"), 100_000, 1000),
]
AGENTS = 100


def observe(sensor: Sensor, random: np.random.Generator) -> np.ndarray:
    if not sensor.is_image:
        return random.random((AGENTS, *sensor.shape), np.float32)
    blocks = random.integers(256, size=(AGENTS, 3, 21, 21), dtype=np.uint8)
    return blocks.repeat(4, axis=2).repeat(4, axis=3)


def measure_saving(sensor: Sensor, size: int, rate: int, folder: Path) -> tuple[float, float]:
    spec, random = Spec((sensor,), 4), np.random.default_rng(0)
    settings = load_settings("sac", {"algorithm.replay_size": size})
    algorithm = SAC(Context(spec, torch.device("cpu"), size, 0, 0, 0), settings.algorithm)
    trainer, tracker = BehaviorTrainer("A", algorithm, settings, RunFolder(folder)), Tracker(spec)
    zeros, no = np.zeros(AGENTS, np.float32), np.zeros(AGENTS, bool)
    longest = 0.0
    for _ in range(size // AGENTS):
        observations = (observe(sensor, random),)
        masks = np.zeros((AGENTS, 0), bool)
        steps = Steps(np.arange(AGENTS), observations, zeros, no, no, masks, zeros, zeros)
        batch, _ = tracker.record(steps, tracker.match(steps), Actions.zeros(AGENTS, spec))
        algorithm.replay.add(batch)
        trainer.steps += AGENTS
        started = time.perf_counter()
        trainer.saver.keep_up()
        if trainer.steps % settings.checkpoint_interval == 0:
            trainer.save()
        longest = max(longest, time.perf_counter() - started)
        time.sleep(AGENTS / rate)
    trainer.saver.wait()

    started = time.perf_counter()
    with replacing(folder / "whole.npz") as file:
        np.savez(file, **algorithm.replay.copy_rows(algorithm.replay.held))
    return longest, time.perf_counter() - started


def main() -> None:
    argument_parser(__doc__).parse_args()
    torch.set_num_threads(1)
    print(describe_machine())
    print("| replay | longest pause (s) | whole replay at once (s) | ratio |")
    for sensor, size, rate in ROWS:
        with tempfile.TemporaryDirectory() as folder:
            longest, whole = measure_saving(sensor, size, rate, Path(folder))
        label = f"{size:,} of {list(sensor.shape)}"
        print(f"| {label} | {longest:.3f} | {whole:.1f} | {whole / longest:.0f} |", flush=True)


if __name__ == "__main__":
    main()

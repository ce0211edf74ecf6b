"""Time one gradient step, and then short runs, on the CPU and on a GPU.

    python benchmarks/gpu.py

A step includes drawing or selecting its batch. For it, the CPU has one thread, or eight for the
large rows. A run chooses its own threads, and is timed from its launch to its exit.
"""

import tempfile
import time

import numpy as np
import torch
from measuring import UNITY_RL, argument_parser, describe_machine, measure

import unity_rl
from unity_rl.algorithms.base import Context
from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.rollout.tracker import Tracker
from unity_rl.runner.devices import gpu_configured
from unity_rl.runner.hardware import torch_configured
from unity_rl.settings.loading import load_settings
from unity_rl.types import Sensor, Spec, Steps

AGENTS = 256
SECONDS = 3.0
VECTOR = Spec((Sensor("vector", (33,)),), 4)
CAMERA = Spec((Sensor("camera", (3, 84, 84), "uint8"),), 4)
ROWS = [
    ("`sac`", "sac", VECTOR, {}, 1),
    ("`ppo`", "ppo", VECTOR, {}, 1),
    ("`ppo` with memory", "ppo", VECTOR, {"algorithm.memory": {}}, 1),
    ("`poca`, groups of 4", "poca", VECTOR, {}, 1),
    ("`sac_gpu`", "sac_gpu", VECTOR, {"algorithm.warmup.steps": 0}, 8),
    ("`sac` on 84×84×3", "sac", CAMERA, {"algorithm.replay_size": 10_000}, 8),
]
RUNS = [
    "3dball --max-steps 20000",
    "ppo --env standin:pushblock --max-steps 50000",
    "ppo --env standin:camera --max-steps 20000",
    "sac --env standin:camera --max-steps 10000",
]
DEVICES = "cpu", "cuda"


def milliseconds(preset: str, spec: Spec, changes: dict, device: str) -> float:
    settings, (sensor,) = load_settings(preset, changes).algorithm, spec.sensors
    tape = device == "cpu" and not sensor.is_image
    algorithm = ALGORITHMS[settings.name](
        Context(spec, torch.device(device), 10**9, 0, 0, 0, tape=tape), settings
    )
    policy, random = algorithm.policy, np.random.default_rng(0)
    tracker = Tracker(spec, policy.memory_size, algorithm.controller().tracks_groups)
    keys, no, first, seconds = np.arange(AGENTS), np.zeros(AGENTS, bool), None, 0.0
    while seconds < SECONDS:
        seen = (255 * random.random((AGENTS, *sensor.shape), np.float32)).astype(sensor.dtype)
        rewards, masks = random.random(AGENTS, np.float32), np.zeros((AGENTS, 0), bool)
        steps = Steps(keys, (seen,), rewards, no, no, masks, 1 + keys // 4, rewards)
        slots = tracker.match(steps)
        steps = tracker.with_memory(steps, slots) if policy.memory_size else steps
        actions = policy.act(steps.observations, masks, explore=True)
        algorithm.observe(tracker.record(steps, slots, actions)[0])
        if first is None and algorithm.updates > 20:  # it is recorded by now
            first = algorithm.updates
        started = time.perf_counter()
        algorithm.update()
        torch.cuda.synchronize()
        seconds += (time.perf_counter() - started) * (first is not None)
    return 1000 * seconds / (algorithm.updates - first)


def run_seconds(words: str, device: str) -> float:
    with tempfile.TemporaryDirectory() as results:
        options = ["--seed", 0, "--results-dir", results, "--set", f"device={device}"]
        options += ["--set", "final_evaluation_seconds=0"]
        return measure([*UNITY_RL, "train", *words.split(), *options]).seconds


def print_row(label: str, cpu: float, cuda: float) -> None:
    print(f"| {label} | {cpu:.1f} | {cuda:.1f} | {cpu / cuda:.1f} |", flush=True)


def main() -> None:
    argument_parser(__doc__).parse_args()
    print(f"{describe_machine()}, {torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("| Milliseconds for one update | CPU | GPU | Ratio |\n|---|---|---|---|")
    for label, preset, spec, changes, threads in ROWS:
        with torch_configured(threads, 0), gpu_configured(torch.device("cuda"), 0):
            print_row(label, *(milliseconds(preset, spec, changes, each) for each in DEVICES))
    print("\n| Seconds for `unity-rl train` | CPU | GPU | Ratio |\n|---|---|---|---|")
    unity_rl.inspect("standin:pushblock")  # its first launch compiles it
    for words in RUNS:
        print_row(f"`{words}`", *(run_seconds(words, each) for each in DEVICES))


if __name__ == "__main__":
    main()

"""Time to an evaluation mean of -200 on Pendulum: the pendulum preset against Stable-Baselines3.

Needs the benchmark extra. Both clocks run from launch, with imports and without evaluation. Ours
runs until the command exits; the peer's stops at its first passing evaluation.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measuring import UNITY_RL, describe_machine, evaluate, measure, spread

TARGET = -200
EPISODES = 100
PEER_EVALUATION_INTERVAL = 250
PEER_MAX_STEPS = 20_000


def run_peer(seed: int, threads: int, launched: float) -> None:
    """Print the seconds that SAC takes with RL Zoo's Pendulum settings: defaults, at rate 1e-3."""
    import numpy as np
    import torch
    from stable_baselines3 import SAC
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(threads)
    model = SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=seed, device="cpu")
    evaluating = 0.0
    while model.num_timesteps < PEER_MAX_STEPS:
        model.learn(PEER_EVALUATION_INTERVAL, reset_num_timesteps=False)
        paused = time.time()
        copies = make_vec_env("Pendulum-v1", EPISODES, seed=10_000 + seed)
        observations, returns = copies.reset(), np.zeros(EPISODES)
        for _ in range(200):
            actions, _ = model.predict(observations, deterministic=True)
            observations, rewards, _, _ = copies.step(actions)
            returns += rewards
        if returns.mean() >= TARGET:
            print(paused - launched - evaluating)
            return
        evaluating += time.time() - paused
    print("inf")


def time_peer(seed: int, threads: int) -> float:
    command = [sys.executable, __file__, "--peer", seed, threads, time.time()]
    return float(measure(command).output)


def time_ours(seed: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as results:
        options = ["--seed", seed, "--results-dir", results, "--set", "device=cpu"]
        seconds = measure([*UNITY_RL, "train", "pendulum", *options]).seconds
        score = evaluate(Path(results, "pendulum"), EPISODES)
    return (seconds if score >= TARGET else float("inf")), score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer", nargs=3, type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        seed, threads, launched = arguments.peer
        run_peer(int(seed), int(threads), launched)
        return

    print(describe_machine())
    first = {threads: time_peer(0, threads) for threads in (1, 2)}
    threads = min(first, key=first.__getitem__)
    print(f"The peer's seconds by torch threads: {first}. It gets {threads}.")
    ours, theirs = [], []
    for seed in range(arguments.seeds):
        theirs.append(time_peer(seed, threads) if seed else first[threads])
        seconds, score = time_ours(seed)
        ours.append(seconds)
        print(f"seed {seed}: unity-rl {seconds:.1f} s to {score:.0f}, peer {theirs[-1]:.1f} s")
    print(f"unity-rl: {spread(ours, 1)} s")
    print(f"Stable-Baselines3: {spread(theirs, 1)} s")
    print(f"Ratio of the medians: {statistics.median(theirs) / statistics.median(ours):.1f}")


if __name__ == "__main__":
    main()

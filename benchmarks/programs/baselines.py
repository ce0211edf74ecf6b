"""Stable-Baselines3 and SBX. Each command prints its seconds.

baselines.py update THREADS BATCH SIZE SIZE
baselines.py half_cheetah THREADS
baselines.py pendulum sb3|sbx zoo|ours SEED THREADS
"""

import statistics
import sys
import time
import timeit

import gymnasium
import numpy as np
import stable_baselines3
import torch
import torch._dynamo  # its first optimiser would import this, on the clock
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

TARGET, EPISODES = -200, 100


class Noise(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (33,))
    action_space = gymnasium.spaces.Box(-1, 1, (4,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), False, False, {}


def update(threads, batch, *sizes):
    torch.set_num_threads(int(threads))
    layers = {"net_arch": list(map(int, sizes))}
    model = stable_baselines3.SAC(
        "MlpPolicy", Noise(), learning_starts=2000, policy_kwargs=layers, device="cpu"
    ).learn(2000)
    model.set_logger(Logger(None, []))
    return (
        statistics.median(timeit.repeat(lambda: model.train(10, int(batch)), number=1, repeat=8))
        / 10
    )


def half_cheetah(threads):
    """For one step, once learning has begun, with RL Zoo's settings."""
    torch.set_num_threads(int(threads))
    model = stable_baselines3.SAC(
        "MlpPolicy", "HalfCheetah-v5", learning_starts=10_000, device="cpu"
    ).learn(10_100)
    return timeit.timeit(lambda: model.learn(3000, reset_num_timesteps=False), number=1) / 3000


def pendulum(library, recipe, seed, threads):
    """From after the imports to the first evaluation that passes, without the evaluations."""
    torch.set_num_threads(int(threads))
    algorithm = __import__({"sb3": "stable_baselines3", "sbx": "sbx"}[library]).SAC
    seed, started = int(seed), time.perf_counter()
    if recipe == "zoo":
        interval, limit = 250, 20_000
        model = algorithm("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=seed, device="cpu")
    else:  # the pendulum preset, as nearly as these libraries can express it
        interval, limit = 1200, 200_000
        model = algorithm(
            "MlpPolicy",
            VecNormalize(make_vec_env("Pendulum-v1", 20, seed=seed), gamma=0.98),
            policy_kwargs={"net_arch": [64, 64]},
            learning_starts=1000,
            batch_size=128,
            learning_rate=0.01,
            train_freq=3,
            gradient_steps=2,
            gamma=0.98,
            tau=0.15,
            n_steps=3,
            ent_coef="auto_0.03",
            seed=seed,
            device="cpu",
        )
    while model.num_timesteps < limit:
        model.learn(interval, reset_num_timesteps=False)
        paused = time.perf_counter()
        if evaluate(model, 10_000 + seed) >= TARGET:
            return paused - started
        started += time.perf_counter() - paused
    return float("inf")


def evaluate(model, seed):
    copies = gymnasium.make_vec("Pendulum-v1", EPISODES)
    (observations, _), returns = copies.reset(seed=seed), np.zeros(EPISODES)
    normalizer = model.get_vec_normalize_env()
    for _ in range(200):
        seen = normalizer.normalize_obs(observations) if normalizer else observations
        observations, rewards, *_ = copies.step(model.predict(seen, deterministic=True)[0])
        returns += rewards
    return returns.mean()


commands = {"update": update, "half_cheetah": half_cheetah, "pendulum": pendulum}
print(commands[sys.argv[1]](*sys.argv[2:]))

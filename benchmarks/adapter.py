"""Stable-Baselines3's PPO on the stand-in 3DBall, through our adapter, until it averages 90."""

import numpy as np
import torch
from measuring import SEEDS, argument_parser, spread
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from unity_rl.adapters import UnityVecEnv

MOST_STEPS = 300_000


def steps_to_target(seed: int) -> float:
    env = VecNormalize(VecMonitor(UnityVecEnv("standin:3dball")))
    model = PPO("MlpPolicy", env, n_steps=128, batch_size=256, seed=seed, device="cpu")

    def goes_on(*_: object) -> bool:
        returns = [episode["r"] for episode in model.ep_info_buffer]
        return len(returns) < 100 or np.mean(returns) < 90

    model.learn(MOST_STEPS, callback=goes_on)
    env.close()
    return float("inf") if goes_on() else model.num_timesteps


if __name__ == "__main__":
    argument_parser(__doc__).parse_args()
    torch.set_num_threads(1)
    print("Steps:", spread([steps_to_target(seed) for seed in SEEDS]))

"""Environments whose values are known, and a short loop that trains on them."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from unity_rl.algorithms.sac import Sac
from unity_rl.experience.collector import Collector, Controller
from unity_rl.experience.warmup import Warmup
from unity_rl.pools.gym import GymPool
from unity_rl.settings.algorithms import SacSettings


class Probe(gymnasium.Env):
    """``rule(state, action)`` gives the next state, the reward, terminated and truncated."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, rule, starts=(0,), action_space=None):
        self.rule = rule
        self.starts = starts
        self.action_space = action_space or spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.choice(self.starts)
        return np.float32([self.state]), {}

    def step(self, action):
        self.state, *outcome = self.rule(self.state, action)
        return np.float32([self.state]), *outcome, {}


def train_on_probe(rule, starts=(0,), exchanges=400, seed=0, device="cpu", **settings):
    torch.manual_seed(seed)
    pool = GymPool("Probe", lambda: Probe(rule, starts), copies=4, seed=seed)
    defaults = {
        "hidden_sizes": [32],
        "batch_size": 64,
        "replay_size": 10_000,
        "learning_rate": 5e-3,
        "steps_per_update": 4,
        "tau": 0.2,
        "gamma": 0.8,
        "n_step": 1,
        "temperature": 1e-6,  # leaves the soft value equal to the plain one
        "learn_temperature": False,
        "normalize_rewards": False,
        "warmup": {"steps": 100},
    }
    settings = SacSettings(**defaults | settings)
    algorithm = Sac(pool.specs["Probe"], settings, torch.device(device), seed)
    controller = Controller(algorithm.policy, True, Warmup(settings.warmup, seed))
    collector = Collector(pool, lambda name, spec: controller)
    collector.reset()
    for _ in range(exchanges):
        algorithm.observe(collector.collect()["Probe"].transitions)
        algorithm.update()
    return algorithm


def best_action(algorithm, state):
    actions = algorithm.policy.act((np.float32([[state]]),), np.zeros((1, 0), bool), explore=False)
    return actions.continuous.item()


def value(algorithm, state):
    """Both critics' estimates for the policy's action, in the environment's units."""
    device = algorithm.log_temperature.device
    features = algorithm.policy.normalizer([torch.tensor([[float(state)]], device=device)])
    action = torch.tensor([[best_action(algorithm, state)]], device=device)
    estimates = algorithm.critics(torch.cat([features, action], dim=1))
    return (estimates.flatten() / algorithm.reward_scaler.scale).tolist()

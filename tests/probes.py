"""Environments whose values are known, and a short loop that trains any algorithm on them."""

from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from unity_rl.algorithms.base import Context
from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.buffers.replay import ReplayBatch
from unity_rl.envs.game import Agent, Entry, Sensor, Side
from unity_rl.envs.recorder import record
from unity_rl.pools.gym import GymPool
from unity_rl.rollout.collector import Collector
from unity_rl.settings.algorithms import SETTINGS_OF

QUICK = {
    "hidden_sizes": [32],
    "batch_size": 64,
    "replay_size": 2000,
    "learning_rate": 5e-3,
    "critic_learning_rate": 5e-3,
    "steps_per_update": 4,
    "rollout_size": 64,
    "tau": 0.2,
    "gamma": 0.8,
    "gamma_warmup_steps": 0,
    "n_step": 1,
    "temperature": 1e-6,  # leaves the soft value equal to the plain one
    "learn_temperature": False,
    "normalize_rewards": False,
    "warmup": {"steps": 100},
    "exploration": {"steps": 500, "end": 0.2},
}


class Probe(gymnasium.Env):
    """``rule(state, action)`` gives the next state, the reward, terminated and truncated."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, rule, starts=(0,), action_space=None, info=lambda state: {}):
        self.rule = rule
        self.starts = starts
        self.action_space = action_space or spaces.Box(-1, 1, (1,))
        self.info = info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.choice(self.starts)
        return np.float32([self.state]), self.info(self.state)

    def step(self, action):
        self.state, *outcome = self.rule(self.state, action)
        return np.float32([self.state]), *outcome, self.info(self.state)


def make_algorithm(name, spec, seed=0, device="cpu", max_steps=10_000, logs=False, **settings):
    model = SETTINGS_OF[name]
    quick = {key: value for key, value in QUICK.items() if key in model.model_fields}
    context = Context(spec, torch.device(device), max_steps, seed, seed + 1, seed + 2, None, logs)
    return ALGORITHMS[name](context, model(**quick | settings))


def train_on_probe(name, rule, starts=(0,), rounds=400, seed=0, probe=None, kind=Probe, **settings):
    """``name`` is an algorithm's, with ``-discrete`` added for a choice of three actions."""
    torch.manual_seed(seed)
    name, _, discrete = name.partition("-")
    options = {"action_space": spaces.Discrete(3)} if discrete or name in ("dqn", "softq") else {}
    pool = GymPool("Probe", lambda: kind(rule, starts, **options | (probe or {})), 4, seed)
    if name == "ppo":  # its standardised advantages keep it moving, even at the optimum
        settings = {"learning_rate_schedule": "linear", "max_steps": 4 * rounds} | settings
    algorithm = make_algorithm(name, pool.specs["Probe"], seed, **settings)
    collector = Collector(pool, lambda name, spec: algorithm.controller())
    collector.reset()
    for _ in range(rounds):
        algorithm.observe(collector.collect()["Probe"].transitions)
        algorithm.update()
    return algorithm


def best_actions(algorithm, state):
    allowed = np.zeros((1, sum(algorithm.context.spec.discrete_branches)), bool)
    return algorithm.policy.act((np.float32([[state]]),), allowed, explore=False)


def best_action(algorithm, state):
    actions = best_actions(algorithm, state)
    return (actions.continuous if actions.continuous.size else actions.discrete).item()


@torch.no_grad()
def value(algorithm, state):
    """The critic's estimate for the policy's best action, in the environment's units."""
    observations = [torch.tensor([[float(state)]])]
    features = algorithm.policy.encoder(observations)
    actions = best_actions(algorithm, state)
    name = algorithm.settings.name
    if name == "softq":  # which is that of its own draws
        return algorithm.estimate_values([np.float32([[state]])], np.zeros((1, 3), bool)).item()
    if name == "ppo":
        estimates = algorithm.state_values(observations, None)
    elif name == "cacla":
        estimates = algorithm.value(features)
    elif name == "dqn":
        estimates = algorithm.policy.actor(features)
    else:
        estimates = algorithm.critics(torch.cat([features, torch.tensor(actions.continuous)], 1))
    if actions.discrete.size and name != "ppo":
        estimates = algorithm.policy.branches.pick(estimates, torch.tensor(actions.discrete))
    return estimates.mean().item() / algorithm.reward_scaler.scale


@torch.no_grad()
def set_linear(layer, weights, biases):
    layer.weight.copy_(torch.tensor(weights).reshape(layer.weight.shape))
    layer.bias.copy_(torch.tensor(biases).reshape(layer.bias.shape))


def two_transitions(branches=(), **changes):
    """From s = 1 and 2, with a = 0 and 1 and r = 1 and 2, to s' = 4. The second is an ending."""
    continuous = torch.zeros(2, 0) if branches else torch.tensor([[0.0], [1.0]])
    allowed = torch.zeros(2, sum(branches), dtype=torch.bool)
    batch = ReplayBatch(
        observations=[torch.tensor([[1.0], [2.0]])],
        forbidden=allowed,
        continuous_actions=continuous,
        discrete_actions=torch.tensor([[0], [1]]).expand(2, len(branches)),
        rewards=torch.tensor([1.0, 2.0]),
        steps=torch.tensor([1, 1]),
        terminated=torch.tensor([False, True]),
        next_observations=[torch.tensor([[4.0], [4.0]])],
        next_forbidden=allowed,
        rows=torch.arange(2),
    )
    return batch._replace(**changes)


def write_recording(name, lengths, first=0, size=1, choices=3, expert=None):
    """Episode e counts up from first + 10 e, each step gives 1, and an expert picks count mod 3."""
    agent, episodes = Agent(Side("A?team=0", (Sensor("count", (size,)),), choices)), []

    def episode():
        start, length = first + 10 * len(episodes), lengths[len(episodes)]
        episodes.append(start)
        for count in range(start, start + length):
            yield [Entry(agent, [np.full(size, count, np.float32)], reward=float(count > start))]
        return [Entry(agent, [np.full(size, start + length, np.float32)], reward=1.0, done=True)]

    def count_mod_3(entry):
        return int(entry.observations[0][0]) % min(choices, 3)

    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(record(episode, expert or count_mod_3, len(lengths)))
    return name

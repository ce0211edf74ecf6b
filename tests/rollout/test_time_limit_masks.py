"""The target of a step that a time limit ends counts only on actions that are allowed."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import Probe, make_algorithm

from unity_rl.pools.gym import GymPool
from unity_rl.rollout.collector import Collector, Controller
from unity_rl.rollout.exploration import IdlePolicy

VALUES = [1.0, 2.0, 100.0]  # of the three actions, in any state
FIRST_MASK = [1, 0, 0]


class Cut(Probe):
    """One step that pays nothing. Its mask is one array, which it edits as games often do."""

    def __init__(self, final_mask, truncates=True):
        super().__init__(lambda s, a: (1, 0.0, False, truncates), action_space=spaces.Discrete(3))
        self.final_mask, self.mask = final_mask, np.zeros(3)

    def action_masks(self):
        self.mask[:] = self.final_mask() if self.state else FIRST_MASK
        return self.mask


class LikeUnity(GymPool):
    def recv(self):
        steps = super().recv()["A"]
        steps.forbidden[steps.ended] = False
        return {"A": dataclasses.replace(steps, has_final_mask=None)}


@torch.no_grad()
def target(name, pool, limit=None):
    algorithm = make_algorithm(name, pool.specs["A"], gamma=0.5)
    collector = Collector(pool, lambda _, spec: Controller(IdlePolicy(spec), False), limit)
    collector.reset()
    collector.collect()
    transitions = collector.collect()["A"].transitions
    assert transitions.truncated.all()
    algorithm.observe(transitions)
    batch = algorithm.replay.sample(1, n_step=1, gamma=0.5)
    if name == "dqn":
        for head in algorithm.value_layers():
            head.weight.zero_()
            head.bias.copy_(torch.tensor(VALUES))
        return algorithm.targets(batch).item()
    algorithm.policy.actor.head.weight.zero_()  # so it is uniform over what is allowed
    algorithm.policy.actor.head.bias.zero_()
    for layer in algorithm.value_layers():
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor(VALUES).expand_as(layer.bias))
    return (
        VALUES[0] - algorithm.critic_errors(algorithm.read(batch.observations), batch).mean().item()
    )


# With γ = 0.5, DQN takes the best of the allowed values 1 and 2, and SAC their mean.
@pytest.mark.parametrize(("name", "expected"), [("dqn", 1.0), ("sac", 0.75)])
def test_a_true_final_mask_is_used(name, expected):
    pool = GymPool("A", lambda: Cut(lambda: [1, 1, 0]), 1, 0)
    assert target(name, pool) == pytest.approx(expected, abs=1e-4)
    endless = LikeUnity("A", lambda: Cut(lambda: [1, 1, 0], truncates=False), 1, 0)
    assert target(name, endless, limit=1) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["dqn", "sac"])
@pytest.mark.parametrize(
    ("kind", "final_mask"),
    [(LikeUnity, lambda: [1, 1, 1]), (GymPool, lambda: [0, 0, 0]), (GymPool, lambda: [][0])],
    ids=["Unity", "nothing allowed", "no answer"],
)
def test_without_a_final_mask_the_last_one_holds(name, kind, final_mask):
    assert target(name, kind("A", lambda: Cut(final_mask), 1, 0)) == pytest.approx(0.5, abs=1e-4)

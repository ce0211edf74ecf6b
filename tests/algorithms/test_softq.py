"""SoftQ's maths against hand calculations, its exploration, and the discount's warm-up."""

import math

import numpy as np
import pytest
import torch
from onnx_contract import open_session, run_model
from probes import make_algorithm, set_linear, train_on_probe, two_transitions
from pytest import approx
from support import track, vector_spec

from unity_rl.algorithms.off_policy import warmed_up_gamma
from unity_rl.onnx_export.model import build_model
from unity_rl.rollout.exploration import HeldActions
from unity_rl.rollout.tracker import Tracker
from unity_rl.settings.algorithms import SACSettings
from unity_rl.types import Actions

LOG_3 = math.log(3)


def linear(branches, values, target_values, **settings):
    """Its values do not depend on the state, and its temperature is 1."""
    settings = {"gamma": 0.5, "loss": "squared", "normalize_observations": False} | settings
    algorithm = make_algorithm("softq", vector_spec(1, 0, branches), hidden_sizes=[], **settings)
    set_linear(algorithm.policy.actor.head, [0.0] * len(values), values)
    set_linear(algorithm.target.network.actor.head, [0.0] * len(values), target_values)
    algorithm.policy.temperature.fill_(1)
    return algorithm


def test_the_target_is_an_expectation_over_allowed_actions_plus_a_share_of_the_advantage():
    algorithm = linear((3,), [0, LOG_3, 99], [4 + LOG_3, 4, 99], advantage_weight=0.5)
    forbidden = torch.tensor([[False, False, True]] * 2)
    _, errors = algorithm.learn(
        two_transitions((3,), forbidden=forbidden, next_forbidden=forbidden)
    )
    # π = (1/4, 3/4) now, and (3/4, 1/4) by the target network.
    value, next_value = 0.75 * LOG_3, 4 + 0.75 * LOG_3
    targets = [1 + 0.5 * next_value + 0.5 * (0 - value), 2 + 0.5 * (LOG_3 - value)]
    assert errors[0].tolist() == approx([0 - targets[0], LOG_3 - targets[1]])


def test_the_values_of_branches_add_up():
    algorithm = linear((2, 2), [1.0, 1, 2, 2], [3.0, 3, 5, 5], advantage_weight=0.5)
    _, errors = algorithm.learn(two_transitions((2, 2)))
    assert errors[0].tolist() == approx([3 - (1 + 0.5 * 8), 3 - 2])


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 0.02])
def test_gaps_widen_by_the_stated_factor_and_the_entropy_settles_in_any_units(unit):
    algorithm = train_on_probe(
        "softq",
        lambda state, action: (0, unit * (action == 1), True, False),
        rounds=900,
        advantage_weight=0.75,
        target_entropy_fraction=0.5,
        learning_rate=2e-3,
        learning_rate_schedule="linear",
        max_steps=3600,
    )
    policy, allowed = algorithm.policy, torch.zeros(1, 3, dtype=torch.bool)
    with torch.no_grad():
        values = policy.actor(policy.encoder([torch.zeros(1, 1)]))
        logs = algorithm.log_probabilities(values, allowed)
        value = algorithm.state_values([torch.zeros(1, 1)], allowed).item()
    assert (values[0, 1] - values[0, 0]).item() == approx(4 * unit, rel=0.1)
    assert -(logs.exp() * logs).sum().item() == approx(0.5 * LOG_3, abs=0.05)
    assert value == approx(unit * logs[0, 1].exp().item(), rel=0.1)  # which the widening leaves


def test_an_export_draws_actions_as_training_does():
    algorithm = linear((2,), [0, 0.1 * LOG_3], [0.0, 0])
    algorithm.policy.temperature.fill_(0.1)
    spec, count = algorithm.context.spec, 4000
    saved = algorithm.make_policy(spec, algorithm.settings)
    saved.load_state_dict(algorithm.policy.state_dict())
    feed = {"obs_0": np.zeros((count, 1), np.float32), "action_masks": np.ones((count, 2), "f")}
    exported = run_model(open_session(build_model(saved, spec)), feed)["discrete_actions"]
    drawn = algorithm.policy.act((feed["obs_0"],), np.zeros((count, 2), bool), explore=True)
    assert [exported.mean(), drawn.discrete.mean()] == approx([0.75, 0.75], abs=0.04)


def test_a_held_action_lasts_as_the_power_law_says_and_gives_way_to_a_mask():
    count, noise = 20_000, HeldActions(vector_spec(1, 0, (3,)), 1.0, seed=0)
    state, slots = np.zeros((count, 2), np.float32), np.arange(count)

    def step(forbidden):
        actions = Actions(np.zeros((count, 0), np.float32), np.full((count, 1), -1))
        noise.perturb(actions, np.tile(forbidden, (count, 1)), state, slots)
        return actions.discrete[:, 0]

    first = step([True, False, False])
    assert set(first) == {1, 2}
    noise.epsilon = 0
    second, third = step([False, False, False]), step([False, True, False])
    is_held = second != -1
    assert is_held.mean() == approx(1 - 6 / math.pi**2, abs=0.01)
    assert (second[is_held] == first[is_held]).all()
    assert set(third) == {-1, 2}
    for _ in range(27):
        last = step([False] * 3)
    assert (last != -1).any()
    assert (step([False] * 3) == -1).all()


def test_the_horizon_grows_with_the_square_root_of_the_steps():
    settings = SACSettings(gamma=0.99, gamma_warmup_steps=10_000)
    gammas = [warmed_up_gamma(settings, steps) for steps in (0, 100, 2500, 10_000, 10**6)]
    assert gammas == approx([0.8, 0.9, 0.98, 0.99, 0.99])
    assert warmed_up_gamma(SACSettings(gamma=0.5, gamma_warmup_steps=100), 1) == 0.5
    assert warmed_up_gamma(SACSettings(gamma=1, gamma_warmup_steps=100), 100) == 1


def test_returns_and_bootstrapping_have_the_same_warming_discount():
    algorithm = make_algorithm("sac", vector_spec(), gamma=0.99, gamma_warmup_steps=10**4, n_step=2)
    tracker = Tracker(vector_spec())
    for step in range(101):
        algorithm.observe(track(tracker, [(0, step, 1, None)])[0])
    batch = algorithm.sample()
    whole = batch.steps == 2
    assert batch.rewards[whole].numpy() == approx(1.9)
    assert algorithm.discounts(batch)[0, whole].numpy() == approx(0.81)

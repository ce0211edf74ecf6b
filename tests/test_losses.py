"""Targets and losses against hand calculations, through the code that trains.

Networks have no hidden layers here, so each is a known linear function.
"""

import dataclasses
import math

import numpy as np
import pytest
import torch
from probes import make_algorithm, set_linear, two_transitions
from pytest import approx
from reference_tracker import irregular_batches
from support import track, vector_spec

from unity_rl import InputError
from unity_rl.algorithms import sac
from unity_rl.algorithms.on_policy import Minibatch
from unity_rl.experience.chains import cut_chains, discounted_sums, successor_rows
from unity_rl.experience.tracker import Tracker
from unity_rl.experience.transitions import Transitions


def linear(name, actions=1, branches=(), **settings):
    spec = vector_spec(1, actions, branches)
    return make_algorithm(name, spec, hidden_sizes=[], normalize_observations=False, **settings)


def reported(algorithm, batch):
    result = algorithm.learn(batch)
    metrics = result if isinstance(result, dict) else result[0]
    return {tag.partition("/")[2]: value.item() for tag, value in metrics.items()}


@pytest.fixture
def fixed_draws(monkeypatch):
    """SAC's continuous action is always 0.5, at log π = −2."""

    def draw(outputs):
        zero = 0 * (outputs.means + outputs.log_deviations)
        return zero + 0.5, zero.sum(dim=1) - 2

    monkeypatch.setattr(sac, "sample_squashed", draw)


def test_sac(fixed_draws):
    algorithm = linear("sac", temperature=0.1, learning_rate=1e-9)
    set_linear(algorithm.critics.layers[0], [[1.0, 1], [2, 1]], [0.0, 0])  # s + a, 2s + a
    set_linear(algorithm.target.network.layers[0], [[0.0, 0], [0, 0]], [3.0, 4])
    # Targets: 1 + 0.5 (3 + 0.1 × 2) = 2.6, and 2. Estimates: (1, 3) and (2, 5).
    metrics = reported(algorithm, two_transitions())
    assert metrics["Q1 Loss"] == approx((1.6**2 + 1) / 2)
    assert metrics["Q2 Loss"] == approx((0.6**2 + 9) / 2)
    assert metrics["Policy Loss"] == approx(-(1.7 + 2.7) / 2)
    assert metrics["Entropy"] == 2


def test_sac_with_a_value_network_and_importance_weights(fixed_draws):
    algorithm = linear("sac", temperature=0.1, learning_rate=1e-9, value_network=True)
    set_linear(algorithm.critics.layers[0], [[1.0, 1], [2, 1]], [0.0, 0])
    set_linear(algorithm.target.network.layers[0], [0.0], [3.0])
    set_linear(algorithm.value.layers[0], [1.0], [1.0])
    # Targets: 1 + 0.5 × 3 = 2.5, and 2. V is (2, 3), against the soft values (1.7, 2.7).
    metrics = reported(algorithm, two_transitions(weights=torch.tensor([1.0, 0.5])))
    assert metrics["Q1 Loss"] == approx((1.5**2 + 0.5) / 2)
    assert metrics["Value Loss"] == approx(0.75 * 0.3**2)


@pytest.mark.parametrize("learned", [False, True])
def test_only_a_learned_temperature_moves(learned, fixed_draws):
    algorithm = linear("sac", temperature=0.1, learn_temperature=learned, learning_rate=0.01)
    algorithm.learn(two_transitions())
    expected = math.log(0.1) - (0.01 if learned else 0)  # Adam's first step is the rate
    assert algorithm.log_temperatures["Continuous"].item() == approx(expected)


def test_hybrid_sac_takes_the_expectation_over_allowed_actions(fixed_draws):
    algorithm = linear("sac", 1, (3,), temperature=0.1, learning_rate=1e-9)
    set_linear(algorithm.policy.actor.head, [0.0] * 5, [0.0] * 5)  # uniform
    set_linear(algorithm.critics.layers[0], [0.0] * 12, [[1.0, 2, 3]] * 2)
    set_linear(algorithm.target.network.layers[0], [0.0] * 12, [[2.0, 4, 99], [1, 7, 99]])
    batch = two_transitions(
        (3,),
        continuous_actions=torch.zeros(2, 1),
        next_forbidden=torch.tensor([[False, False, True]] * 2),
    )
    target = 1 + 0.5 * (3 + 0.1 * (2 + math.log(2)))
    metrics = reported(algorithm, batch)
    assert metrics["Q1 Loss"] == approx((1 - target) ** 2 / 2)
    assert metrics["Policy Loss"] == approx(-(2 + 0.1 * (2 + math.log(3))))


def test_ddpg():
    algorithm = linear("ddpg", critic_learning_rate=1e-9, saturation_penalty=0.1)
    set_linear(algorithm.critics.layers[0], [1.0, 1], [0.0])
    set_linear(algorithm.target_critics.network.layers[0], [1.0, 2], [0.0])
    set_linear(algorithm.target_actor.network.head, [0.0], [math.atanh(0.5)])
    set_linear(algorithm.policy.actor.head, [0.0], [2.0])
    # Targets: 1 + 0.5 (4 + 2 × 0.5) = 3.5, and 2. Estimates: 1 and 3.
    metrics = reported(algorithm, two_transitions())
    assert metrics["Value Loss"] == approx((2.5**2 + 1) / 2)
    assert metrics["Policy Loss"] == approx(0.1 * 4 - 1.5 - math.tanh(2))


def test_td3_smooths_takes_the_lower_critic_and_delays_the_actor():
    algorithm = linear("td3", target_noise=1e6, target_noise_clip=0.75)
    set_linear(algorithm.target_critics.network.layers[0], [[2.0, 2], [1, 2]], [0.0, 0])
    set_linear(algorithm.target_actor.network.head, [0.0], [math.atanh(0.5)])
    # The action is 0.5 − 0.75, or 0.5 + 0.75 clipped to 1.
    targets = {round(algorithm.targets(two_transitions())[0].item(), 4) for _ in range(30)}
    assert targets == {1 + 0.5 * (4 - 0.5), 1 + 0.5 * (4 + 2)}

    stepped = []
    for algorithm.updates in range(4):
        before = algorithm.target_critics.network.layers[0].bias.clone()
        stepped.append("Policy Loss" in reported(algorithm, two_transitions()))
        algorithm.update_targets()
        assert torch.equal(before, algorithm.target_critics.network.layers[0].bias) != stepped[-1]
    assert stepped == [True, False, True, False]


def test_cacla_moves_only_toward_actions_that_did_better():
    algorithm = linear("cacla")
    set_linear(algorithm.value.layers[0], [2.0], [-1.0])  # 1 and 3
    set_linear(algorithm.target.network.layers[0], [1.0], [0.0])
    set_linear(algorithm.policy.actor.head, [0.0], [math.atanh(0.25)])
    # δ = 1 + 0.5 × 4 − 1 = 2, and 2 − 3 = −1.
    metrics = reported(algorithm, two_transitions())
    assert metrics["Value Loss"] == approx((4 + 1) / 2)
    assert metrics["Policy Loss"] == approx(0.25**2)
    assert algorithm.policy.actor.head.bias.item() < math.atanh(0.25)


@pytest.mark.parametrize(("double", "next_value"), [(False, 6), (True, 4)])
def test_dqn(double, next_value):
    algorithm = linear("dqn", 0, (3,), double=double, loss="huber")
    set_linear(algorithm.policy.actor.head, [0.0] * 3, [2.5, 1.5, 99])
    set_linear(algorithm.target_heads.network.head, [0.0] * 3, [4.0, 6, 99])
    batch = two_transitions(
        (3,),
        rewards=torch.tensor([[2.0], [2.0]]),
        next_forbidden=torch.tensor([[False, False, True]] * 2),
    )
    error = 2 + 0.5 * next_value - 2.5
    assert reported(algorithm, batch)["Value Loss"] == approx((error - 0.5 + 0.5 * 0.5**2) / 2)


def test_each_dqn_head_learns_from_its_own_reward_unless_frozen():
    algorithm = linear("dqn", 0, (2, 2, 2), frozen_heads=[1], learning_rate=0.1)
    for head in (algorithm.policy.actor.head, algorithm.target_heads.network.head):
        set_linear(head, [0.0] * 6, [0.0] * 6)
    algorithm.learn(two_transitions((2, 2, 2), rewards=torch.tensor([[1.0, 1, -1]] * 2)))
    assert algorithm.policy.actor.head.bias.tolist() == approx([0.1, 0.1, 0, 0, -0.1, -0.1])
    with pytest.raises(InputError, match=r"frozen_heads is \[3\]"):
        linear("dqn", 0, (2, 2), frozen_heads=[3])


@pytest.mark.parametrize(("kind", "halfway"), [("epsilon", 0.52), ("softmax", 0.2)])
def test_dqn_exploration_decays_over_the_stated_steps(kind, halfway):
    algorithm = linear("dqn", 0, (2,), exploration={"kind": kind, "end": 0.04, "steps": 100})
    levels = []
    for algorithm.transitions in (0, 50, 100, 900):
        algorithm.follow_schedules()
        levels.append(
            algorithm.noise.epsilon if kind == "epsilon" else algorithm.policy.temperature.item()
        )
    assert levels == approx([1, halfway, 0.04, 0.04])


def test_rewards_are_clipped_before_replay():
    algorithm, tracker = linear("ddpg", reward_clip=1), Tracker(vector_spec())
    for reward in (0, 9, -9, 0.5):
        algorithm.observe(track(tracker, [(0, 0, reward, None)])[0])
    assert set(algorithm.replay.sample(50, 1, 0.9).rewards.tolist()) == {1, -1, 0.5}


def test_ppo():
    algorithm = linear("ppo", 0, (2,), clip=0.2)
    set_linear(algorithm.policy.actor.head, [0.0, 0], [0.0, 0])
    set_linear(algorithm.critic[1].head, [1.0], [0.0])
    ratios = torch.tensor([2.0, 2, 0.5, 0.5])
    batch = Minibatch(
        observations=[torch.ones(4, 1)],
        forbidden=torch.zeros(4, 2, dtype=torch.bool),
        continuous_actions=torch.zeros(4, 0),
        discrete_actions=torch.zeros(4, 1, dtype=torch.int64),
        log_probabilities=(0.5 / ratios).log(),
        advantages=torch.tensor([1.0, -1, 1, -1]),
        returns=torch.tensor([1.0, 1, 1, 3]),
    )
    metrics = reported(algorithm, batch)
    assert metrics["Policy Loss"] == approx(-(1.2 - 2 + 0.5 - 0.8) / 4)
    assert metrics["Value Loss"] == approx(1)
    assert metrics["Entropy"] == approx(math.log(2))


def test_gae_by_hand_covers_both_endings_and_an_open_episode():
    algorithm = linear("ppo", gamma=0.5, gae_lambda=0.5)
    set_linear(algorithm.critic[1].head, [1.0], [0.0])  # V(s) = s
    tracker, endings = Tracker(vector_spec()), ["terminal", "truncated", None]
    rollout = Transitions.concatenate(
        [
            track(tracker, [(key, state, 1, end and endings[key]) for key in range(3)])[0]
            for state, end in [(1, None), (2, None), (8, True)]
        ]
    )
    # δ₀ = 1 + 0.5 × 2 − 1 = 1. δ₁ = 1 − 2 = −1 at a true ending, and 1 + 0.5 × 8 − 2 = 3 otherwise.
    expected = [1 + 0.75, 1 + 1.75, 1 + 1.75, 2 - 1, 2 + 3, 2 + 3]
    assert algorithm.prepare(rollout).returns.tolist() == approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_gae_over_irregular_agents_equals_a_plain_loop(seed):
    tracker = Tracker(vector_spec())
    parts = [track(tracker, entries)[0] for entries in irregular_batches(seed, 40)]
    rollout = Transitions.concatenate(parts[10:])  # some links lead into the rollout before
    expected, later = np.zeros(len(rollout)), {}
    for row in reversed(range(len(rollout))):
        expected[row] = rollout.rewards[row] + 0.9 * later.get(rollout.numbers[row], 0)
        later[rollout.previous[row]] = expected[row]
    actual = discounted_sums(rollout.rewards, successor_rows(rollout), 0.9)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("shared_body", [False, True])
def test_ppo_gives_actor_and_critic_their_own_epochs_and_schedules(shared_body):
    settings = {"actor_epochs": 2, "critic_epochs": 5, "learning_rate_schedule": "linear"}
    algorithm = make_algorithm(
        "ppo",
        vector_spec(),
        max_steps=256,
        shared_body=shared_body,
        critic_learning_rate=1,
        **settings,
    )
    tracker = Tracker(vector_spec())
    for _ in range(2):
        transitions = track(tracker, [(key, key / 128, 1, None) for key in range(128)])[0]
    algorithm.observe(dataclasses.replace(transitions, log_probabilities=-np.ones(128, np.float32)))
    algorithm.update()
    optimizers = algorithm.actor_optimizer, algorithm.critic_optimizer
    assert [each.state_dict()["steps"][0].item() for each in optimizers] == [4, 10]
    assert [each.learning_rate for each in optimizers] == approx([0.505 * 5e-3, 0.505])


def test_a_horizon_cuts_each_episode_after_every_so_many_steps():
    successors = np.array([2, 3, 4, -1, 5, 6, -1])  # the episodes 0 2 4 5 6, and 1 3
    assert cut_chains(successors, 2).tolist() == [2, 3, -1, -1, 5, -1, -1]
    assert cut_chains(successors, 5).tolist() == successors.tolist()

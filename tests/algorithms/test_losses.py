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
from unity_rl.buffers.rollout import RolloutBatch
from unity_rl.buffers.sequences import cut_chains, discounted_sums, successor_rows
from unity_rl.rollout.tracker import Tracker
from unity_rl.rollout.transitions import Transitions


def linear(name, actions=1, branches=(), **settings):
    spec, settings = vector_spec(1, actions, branches), {"gamma": 0.5} | settings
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
    targets = {round(algorithm.targets(two_transitions())[0, 0].item(), 4) for _ in range(30)}
    assert targets == {1 + 0.5 * (4 - 0.5), 1 + 0.5 * (4 + 2)}

    stepped, algorithm.sample, algorithm.schedule.take = [], two_transitions, lambda: 1
    for _ in range(4):
        before = algorithm.target_critics.network.layers[0].bias.clone()
        algorithm.update()
        stepped.append("Losses/Policy Loss" in algorithm.metrics())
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


@pytest.mark.parametrize("memory", [None, {"size": 2, "sequence_length": 4}])
def test_a_target_is_discounted_by_its_steps_unless_it_terminated(memory):
    batch = two_transitions(steps=torch.tensor([1, 3, 2]), terminated=torch.tensor([0, 0, 1]) > 0)
    assert linear("sac", n_step=3, memory=memory).discounts(batch).tolist() == [[0.5, 0.125, 0]]


def test_rewards_are_clipped_for_learning():
    algorithm, tracker = linear("ddpg", reward_clip=1), Tracker(vector_spec())
    for reward in (0, 9, -9, 0.5):
        algorithm.observe(track(tracker, [(0, 0, reward, None)])[0])
    assert set(algorithm.sample().rewards.tolist()) == {1, -1, 0.5}


def test_ppo():
    algorithm = linear("ppo", 0, (2,), clip=0.2)
    set_linear(algorithm.policy.actor.head, [0.0, 0], [0.0, 0])
    set_linear(algorithm.critic[1].head, [1.0], [0.0])
    ratios = torch.tensor([2.0, 2, 0.5, 0.5])
    batch = RolloutBatch(
        observations=[torch.ones(4, 1)],
        forbidden=torch.zeros(4, 2, dtype=torch.bool),
        continuous_actions=torch.zeros(4, 0),
        discrete_actions=torch.zeros(4, 1, dtype=torch.int64),
        log_probabilities=(0.5 / ratios).log(),
        advantages=torch.tensor([1.0, -1, 1, -1]),
        returns=torch.tensor([[1.0], [1], [1], [3]]),
    )
    metrics = reported(algorithm, batch)
    assert metrics["Policy Loss"] == approx(-(1.2 - 2 + 0.5 - 0.8) / 4)
    assert metrics["Value Loss"] == approx(1)
    assert metrics["Entropy"] == approx(math.log(2))


def hybrid_batch(ratios, advantages):
    """Two continuous actions at 0 and a choice of 0, with these ratios under ``even_policy``."""
    now = torch.tensor([-0.5 * math.log(2 * math.pi)] * 2 + [math.log(0.5)])
    count = len(advantages)
    return RolloutBatch(
        observations=[torch.ones(count, 1)],
        forbidden=torch.zeros(count, 2, dtype=torch.bool),
        continuous_actions=torch.zeros(count, 2),
        discrete_actions=torch.zeros(count, 1, dtype=torch.int64),
        log_probabilities=now - torch.tensor(ratios).log(),
        advantages=torch.tensor(advantages),
        returns=torch.zeros(count, 1),
    )


def even_policy(name, **settings):
    algorithm = linear(name, 2, (2,), **{"initial_deviation": 1} | settings)
    set_linear(algorithm.policy.actor.head, [0.0] * 4, [0.0] * 4)
    return algorithm


@pytest.mark.parametrize("name", ["ppo", "poca"])
def test_separate_ratios_are_each_clipped_and_then_averaged(name):
    algorithm = even_policy(name, action_ratios="separate", clip=0.2, entropy_weight=0.1)
    batch = hybrid_batch([[2.0, 1.1, 0.5], [2.0, 1.1, 0.5]], [1.0, -2.0])
    loss, metrics = algorithm.actor_loss(algorithm.policy(torch.ones(2, 1)), batch)
    policy_loss = -((1.2 + 1.1 + 0.5) - 2 * (2 + 1.1 + 0.8)) / 6
    entropy = 1.41894 + math.log(2)  # the mean of two unit Gaussians', and the branch's
    assert metrics["Losses/Policy Loss"].item() == approx(policy_loss)
    assert loss.item() == approx(policy_loss - 0.1 * entropy, abs=1e-5)
    assert algorithm.learn(batch, critic=False)["Losses/Policy Loss"].item() == approx(policy_loss)


@pytest.mark.parametrize("lag", [0, 0.3])
def test_separate_ratios_start_from_the_policy_that_acted(lag):
    algorithm, tracker = even_policy("ppo", action_ratios="separate"), Tracker(vector_spec())
    for _ in range(2):
        steps = track(tracker, [(0, 1, 0, None), (1, 1, 1, None)])[0]
    terms = np.float32([[-0.91894, -2.91894, -0.69315], [-1.41894, -0.91894, 0]])
    rollout = dataclasses.replace(
        steps,
        continuous_actions=np.float32([[0, 2], [1, 0]]),
        discrete_actions=np.int64([[0], [1]]),
        forbidden=np.array([[False, False], [True, False]]),
        log_probabilities=terms.sum(axis=1) - np.float32(lag),
    )
    prepared = algorithm.prepare(rollout).log_probabilities
    np.testing.assert_allclose(prepared, terms - lag / 3, atol=1e-5)


@pytest.mark.parametrize("ratios", ["joint", "separate"])
def test_ppo_logs_in_the_units_of_mlagents(ratios):
    settings = {"initial_deviation": 1 / 3, "normalize_rewards": True, "logs": True, "gamma": 0.8}
    algorithm = even_policy("ppo", action_ratios=ratios, **settings)
    set_linear(algorithm.critic[1].head, [0.0], [1.0])
    algorithm.reward_scaler.update(np.float32([6]))  # the critic's unit is 6 / √(1 − 0.8²) = 10
    batch = hybrid_batch([[1.0] * 3], [1.0])
    if ratios == "joint":
        batch = batch._replace(log_probabilities=batch.log_probabilities.sum(dim=1))
    algorithm.averages.add(algorithm.learn(batch))
    metrics = algorithm.metrics()
    assert metrics["Policy/Entropy"] == approx(1.41894 + math.log(2), abs=1e-5)
    assert metrics["Losses/Value Loss"] == approx(100)


def test_sac_logs_in_the_units_of_mlagents():
    logged = []
    for logs in (False, True):
        torch.manual_seed(0)
        algorithm = linear("sac", logs=logs)
        set_linear(algorithm.policy.actor.head, [0.0, 0], [3.0, -1])
        algorithm.averages.add(algorithm.learn(two_transitions())[0])
        logged.append(algorithm.metrics())
    ours, theirs = logged
    assert theirs["Policy/Entropy"] == approx(1.41894 - 1, abs=1e-5)  # whatever tanh makes of it
    assert theirs["Losses/Q1 Loss"] == approx(ours["Losses/Q1 Loss"] / 2)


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
    assert algorithm.prepare(rollout).returns[:, 0].tolist() == approx(expected)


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
    optimizers = algorithm.actor_optimizer, algorithm.optimizers["critic_optimizer"]
    assert [each.state_dict()["steps"][0].item() for each in optimizers] == [4, 10]
    assert [each.learning_rate for each in optimizers] == approx([0.505 * 5e-3, 0.505])


def test_a_horizon_cuts_each_episode_after_every_so_many_steps():
    successors = np.array([2, 3, 4, -1, 5, 6, -1])  # the episodes 0 2 4 5 6, and 1 3
    assert cut_chains(successors, 2).tolist() == [2, 3, -1, -1, 5, -1, -1]
    assert cut_chains(successors, 5).tolist() == successors.tolist()

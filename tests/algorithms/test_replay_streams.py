"""A head and a discount for each reward stream, in the algorithms that learn from replay."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from algorithms.test_losses import reported
from probes import make_algorithm, set_linear, two_transitions, write_recording
from pytest import approx
from support import track, vector_spec

from unity_rl.algorithms import sac
from unity_rl.rollout.tracker import Tracker
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.loading import load_settings
from unity_rl.settings.migration import migrate

SMALL = {"hidden_sizes": [2]}
REWARDS = torch.tensor([[1.0, 2], [3, 5]])  # the scene's and the signal's


def make(name, **settings):
    spec = vector_spec(1, 0, (3,)) if name == "dqn" else vector_spec(1, 1)
    plain = {"hidden_sizes": [], "normalize_observations": False, "gamma": 0.5}
    return make_algorithm(name, spec, **plain | settings)


def linear(name, **settings):
    return make(name, rnd=SMALL | {"gamma": 0.25}, learning_rate=1e-9, **settings)


def set_heads(critics, *values):
    """Each stream's values, one for each critic, whatever the input."""
    for head, value in zip(critics.heads, values, strict=True):
        set_linear(head, [0.0] * head.weight.numel(), value)


def one_episode(actions, branches):
    """1 → 2 → 4 → 8, in which the scene gives 10 a step."""
    tracker = Tracker(vector_spec())
    entries = [(0, state, 10, "terminal" if state == 8 else None) for state in (1, 2, 4, 8)]
    allowed = np.zeros((3, sum(branches)), bool)
    return dataclasses.replace(
        Transitions.concatenate([track(tracker, [each])[0] for each in entries]),
        continuous_actions=np.zeros((3, actions), np.float32),
        discrete_actions=np.zeros((3, len(branches)), np.int64),
        branch_rewards=np.full((3, len(branches)), 10, np.float32),
        forbidden=allowed,
        next_forbidden=allowed,
    )


@pytest.mark.parametrize("memory", [None, {"size": 2, "sequence_length": 4}])
def test_each_stream_has_its_own_returns_and_only_novelty_outlasts_an_ending(memory):
    gail = SMALL | {"path": write_recording("a.demo", [3]), "gamma": 0.75}
    signals = {"curiosity": SMALL | {"gamma": "shared"}, "rnd": SMALL | {"gamma": 0.25}}
    spec = vector_spec(1, 0, (3,))
    algorithm = make_algorithm(
        "sac", spec, gamma=0.5, n_step=2, memory=memory, gail=gail, **signals
    )
    algorithm.signals.compute_rewards = lambda batch: {
        name: batch.next_observations[0][:, 0].numpy() for name in algorithm.signals.signals
    }
    algorithm.signals.learn = lambda batch: {"Loss": torch.zeros(())}
    algorithm.replay.add(one_episode(0, (3,)).with_blank_memory(algorithm.policy.memory_size))
    batch = algorithm.sample()
    columns = [batch.observations[0].T, batch.rewards, algorithm.discounts(batch)]
    assert set(map(tuple, torch.cat(columns).T.tolist()[:-2])) == {  # the last run may be cut
        (1, 12 + 7, 2 + 1, 2 + 3, 0.25, 0.0625, 0.5625),
        (2, 14 + 9, 4 + 2, 4 + 6, 0, 0.0625, 0),
        (4, 18, 8, 8, 0, 0.25, 0),
    }


def test_sac_takes_the_lower_critic_in_each_stream_and_follows_their_mean(monkeypatch):
    def draw(outputs):
        zero = 0 * (outputs.means + outputs.log_deviations)
        return zero, zero.sum(dim=1) - 2

    monkeypatch.setattr(sac, "sample_squashed", draw)
    algorithm = linear("sac", temperature=0.5)
    set_heads(algorithm.critics, [1.0, 2], [4.0, 3])
    set_heads(algorithm.target.network, [3.0, 9], [9.0, 7])
    # The entropy bonus is 1. Targets: (1 + 0.5 × 4, 2), and (3 + 0.25 × 8, 5 + 0.25 × 8).
    metrics = reported(algorithm, two_transitions(rewards=REWARDS))
    assert metrics["Q1 Loss"] == approx((4 + 1 + 1 + 9) / 4)
    assert (metrics["Extrinsic Value"], metrics["Rnd Value"]) == approx((2, 4))
    assert metrics["Policy Loss"] == approx(-3)


@pytest.mark.parametrize(("reward_scale", "loss", "value"), [(1, 25 / 4, 2.5), (0, 10, 4)])
def test_ddpg_leaves_out_a_scene_whose_rewards_do_not_count(reward_scale, loss, value):
    rates = {"critic_learning_rate": 1e-9, "saturation_penalty": 0}
    algorithm = linear("ddpg", reward_scale=reward_scale, **rates)
    set_heads(algorithm.critics, [1.0], [4.0])
    set_heads(algorithm.target_critics.network, [4.0], [12.0])
    # Targets: (1 + 0.5 × 4, 2), and (3 + 0.25 × 12, 5 + 0.25 × 12).
    metrics = reported(algorithm, two_transitions(rewards=REWARDS))
    assert metrics["Value Loss"] == approx(loss)
    assert metrics["Policy Loss"] == approx(-value)
    assert ("Extrinsic Value" in metrics) == bool(reward_scale)


def test_cacla_judges_an_action_by_all_streams():
    algorithm = linear("cacla")
    set_heads(algorithm.value, [0.0], [6.0])
    set_heads(algorithm.target.network, [2.0], [0.0])
    # δ is (2, 2) for the scene, and (−3, −1) for the signal.
    metrics = reported(algorithm, two_transitions(rewards=REWARDS))
    assert metrics["Value Loss"] == approx((4 + 4 + 9 + 1) / 4)
    assert metrics["Positive TD Share"] == 0.5


def test_dqn_chooses_by_the_sum_of_its_streams():
    algorithm = linear("dqn", double=False)
    set_linear(algorithm.target_heads.network.head, [0.0] * 3, [8.0, 10, 0])
    set_linear(algorithm.target_signal_heads.network["rnd"], [0.0] * 3, [0.0, 8, 9])
    targets = algorithm.targets(two_transitions((3,), rewards=REWARDS[:, :, None]))
    assert targets.squeeze(2).tolist() == [[1 + 0.5 * 2, 2], [3 + 0.25 * 8, 5 + 0.25 * 8]]


@pytest.mark.parametrize("name", ["sac", "td3", "cacla", "dqn"])
def test_heads_learn_and_are_loaded_by_name(name):
    more = {"value_network": True} if name == "sac" else {}
    settings = {"batch_size": 2, "steps_per_update": 1, "warmup": {"steps": 0}, **more}
    first = make(name, rnd=SMALL, **settings)
    spec = first.context.spec
    first.observe(one_episode(spec.continuous_actions, spec.discrete_branches))
    first.update()
    assert "Policy/Rnd Value" in first.metrics()

    def of_signal(algorithm, signal):
        found = {
            (key, inner): tensor
            for key, part in algorithm.networks.items()
            for inner, tensor in getattr(part, "network", part).state_dict().items()
            if signal in inner
        }
        return found | {k: x.state_dict() for k, x in algorithm.optimizers.items() if signal in k}

    learned = copy.deepcopy(of_signal(first, "rnd"))
    assert all(each.any() for each in learned.values() if torch.is_tensor(each))
    both = make(name, curiosity=SMALL, rnd=SMALL, **settings)
    both.load_state_dict(first.state_dict())
    torch.testing.assert_close(of_signal(both, "rnd"), learned)
    assert not any(x.any() for x in of_signal(both, "curiosity").values() if torch.is_tensor(x))

    none = make(name, **settings)
    none.load_state_dict(both.state_dict())
    again = make(name, rnd=SMALL, **settings)
    again.load_weights(none.state_dict())
    states = [np.float32([[3]])], np.zeros((1, sum(spec.discrete_branches)), bool)
    assert again.estimate_values(*states) == approx(none.estimate_values(*states))


@pytest.mark.parametrize(("epochs", "steps"), [(None, 1), (3, 3 * 2)])
def test_cloning_after_each_update(epochs, steps):
    cloning = {"path": write_recording("a.demo", [5]), "epochs": epochs}
    settings = {"batch_size": 2, "steps_per_update": 1, "warmup": {"steps": 0}}
    algorithm = make_algorithm("sac", vector_spec(1, 0, (3,)), cloning=cloning, **settings)
    algorithm.observe(one_episode(0, (3,)))
    algorithm.update()
    assert algorithm.updates == 3
    assert algorithm.cloning.state_dict()["steps"][0] == 3 * steps


def test_their_files_clone_whole_rounds_and_stored_runs_do_not():
    theirs = {"trainer_type": "sac", "behavioral_cloning": {"demo_path": "a.demo"}}
    assert (
        load_settings({"behaviors": {"A": theirs}}).for_behavior("A").algorithm.cloning.epochs == 3
    )
    stored = {
        "format_version": 1,
        "algorithm": {"name": "sac", "cloning": {"path": "a.demo", "epochs": 2}},
        "per_behavior": {
            "B": {"algorithm": {"name": "ppo", "cloning": {"path": "b", "epochs": 4}}}
        },
    }
    migrated = migrate(stored)
    assert migrated["algorithm"]["cloning"]["epochs"] is None
    assert migrated["per_behavior"]["B"]["algorithm"]["cloning"]["epochs"] == 4

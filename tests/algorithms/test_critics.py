"""PPO's and POCA's heads for reward streams, and the critics that mlagents-learn trained."""

import gymnasium
import numpy as np
import pytest
import torch
from models.test_mlagents import model_shapes, read
from peer import STORED
from probes import Probe, make_algorithm, set_linear, write_recording
from pytest import approx
from reference_tracker import irregular_batches
from support import track, vector_spec

from unity_rl import InputError
from unity_rl.buffers.sequences import Unroller
from unity_rl.models.mlagents_weights import implied_settings, trained_spec
from unity_rl.pools.gym import GymPool
from unity_rl.rollout.collector import Collector
from unity_rl.rollout.tracker import Tracker
from unity_rl.rollout.transitions import Transitions
from unity_rl.tape import FastStep

SIGNAL = {"hidden_sizes": [4]}
TINY = {"hidden_sizes": [4], "batch_size": 8, "rollout_size": 16, "attention_size": 4}
TINY |= {"actor_epochs": 2, "critic_epochs": 2}
BALL = "ppo_ball/3DBall"


def train(algorithm, rounds, make=lambda: Probe(lambda s, a: (s - 1, 1.0, s == 1, False), (3, 7))):
    collector = Collector(GymPool("A", make, 4, 0), lambda *_: algorithm.controller())
    collector.reset()
    for _ in range(rounds):
        algorithm.observe(collector.collect()["A"].transitions)
        algorithm.update()
    return algorithm


def test_each_stream_has_its_own_gamma_and_rule_for_endings():
    write_recording("a.demo", [3])
    signals = {"rnd": SIGNAL | {"gamma": 0.25}, "gail": SIGNAL | {"path": "a.demo", "gamma": 1}}
    plain = {"hidden_sizes": [], "normalize_observations": False, "gamma": 0.5, "gae_lambda": 0.5}
    algorithm = make_algorithm("ppo", vector_spec(1, 0, (3,)), **plain | signals)
    for (head,), slope in zip(algorithm.heads, (1.0, 2.0, -1.0), strict=True):
        set_linear(head, [slope], [0.0])  # V(s) = s, 2s and −s
    tracker, endings = Tracker(vector_spec()), ["terminal", "truncated"]
    rollout = Transitions.concatenate(
        [
            track(tracker, [(key, state, 1, end and endings[key]) for key in range(2)])[0]
            for state, end in [(1, None), (2, None), (8, True)]
        ]
    )
    whole = algorithm.prepare(rollout, [np.float32([2] * 4), np.float32([3] * 4)])
    # Its rows are both agents' first steps, then the true ending, and then the time limit.
    advantages = np.array(
        [
            [1 - 0.25, 1 + 0.75, -1, 3],  # δ₀ = 1 + 0.5 × 2 − 1, and δ₁ = 1 (+ 0.5 × 8) − 2
            [1.25, 1.25, 2, 2],  # δ₀ = 2 + 0.25 × 4 − 2, and δ₁ = 2 + 0.25 × 16 − 4 at either
            [2 + 2.5, 2 - 1.5, 5, -3],  # δ₀ = 3 − 2 + 1, and δ₁ = 3 (− 8) + 2
        ]
    )
    values = np.outer([1, 2, -1], [1, 1, 2, 2])
    np.testing.assert_allclose(whole.returns.T, advantages + values)
    mean = advantages.mean(axis=0)
    np.testing.assert_allclose(whole.advantages, (mean - mean.mean()) / mean.std(), rtol=1e-5)
    assert algorithm.critic_loss(whole, None)[0].item() == approx(np.square(advantages).mean())
    metrics = algorithm.metrics()
    tags = [f"Policy/{name} Value Estimate" for name in ("Extrinsic", "Rnd", "Gail")]
    assert [metrics[tag] for tag in tags] == approx([1.5, 3, -1.5])


@pytest.mark.slow
@pytest.mark.parametrize("load", ["load_state_dict", "load_weights"])
@pytest.mark.parametrize(
    ("name", "own"), [("ppo", {}), ("ppo", {"shared_body": True}), ("poca", {})]
)
def test_heads_are_matched_by_name_and_a_new_one_starts_at_zero(name, own, load):
    def make(*signals):
        return make_algorithm(name, vector_spec(), **TINY | own | dict.fromkeys(signals, SIGNAL))

    old, new, without = train(make("rnd"), 6), make("curiosity", "rnd"), make()
    for each in new, without:
        getattr(each, load)(old.state_dict())
        torch.testing.assert_close(each.heads[0].state_dict(), old.heads[0].state_dict())
    torch.testing.assert_close(new.heads[2].state_dict(), old.heads[1].state_dict())
    assert all(each.any() for each in new.heads[2].parameters())
    assert not any(each.any() for each in new.heads[1].parameters())
    assert all(each.any() for each in train(new, 6).heads[1].parameters())


@pytest.mark.parametrize("seed", range(3))
def test_a_critics_state_follows_each_episode_from_one_rollout_to_the_next(seed):
    tracker, unroll = Tracker(vector_spec()), Unroller(lambda x, state: x + 0.5 * state, 1)
    parts = [track(tracker, entries)[0] for entries in irregular_batches(seed, 40)]
    states, carried = {-1: 0}, 0
    for rollout in map(Transitions.concatenate, (parts[:25], parts[25:])):
        carried = np.isin(rollout.previous, list(states)[1:]).sum()
        for number, previous in zip(rollout.numbers, rollout.previous, strict=True):
            states[number] = number + 0.5 * states[previous]
        before, after = unroll(torch.tensor(rollout.numbers[:, None]).double(), rollout)
        assert before[:, 0].tolist() == [states[each] for each in rollout.previous]
        assert after[:, 0].tolist() == [states[each] for each in rollout.numbers]
    assert carried


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "poca"])
def test_a_critic_with_its_own_lstm_learns_the_same_on_a_tape(name, caplog):
    settings = TINY | {"architecture": "mlagents", "memory": {"size": 4, "sequence_length": 4}}
    states = []
    for tape in False, True:
        torch.manual_seed(0)
        algorithm = make_algorithm(name, vector_spec(), rnd=SIGNAL, **settings)
        algorithm.fast_step, first = (
            FastStep(tape),
            algorithm.critic.memory.from_output.weight.clone(),
        )
        train(algorithm, 22)
        assert not torch.equal(first, algorithm.critic.memory.from_output.weight)
        states.append([algorithm.policy.flat_weights(), *algorithm.critic.parameters()])
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert not caplog.records


def loaded(run, **settings):
    """Through a checkpoint of ours, as a resume takes it."""
    modules = read(run)
    settings = implied_settings(modules) | settings
    first, second = (make_algorithm(spec=trained_spec(modules), **settings) for _ in range(2))
    first.load_mlagents(modules)
    second.load_state_dict(first.state_dict())
    return second


class Ball(gymnasium.Env):
    """It has the sensor and the actions of 3DBall, and its rewards are large."""

    observation_space = gymnasium.spaces.Box(-1, 1, (8,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, **options):
        return np.zeros(8, np.float32), {}

    def step(self, action):
        return np.zeros(8, np.float32), 30.0, False, False, {}


def test_a_loaded_critic_keeps_its_values_once_rewards_are_scaled():
    still = {"learning_rate": 1e-12, "critic_learning_rate": 1e-12}
    algorithm = loaded(BALL, **TINY | still | {"hidden_sizes": [32, 32]}, normalize_rewards=True)
    seen = (np.zeros((1, 8), np.float32),), np.zeros((1, 0), bool)
    before = algorithm.estimate_values(*seen)
    assert 5 < before < 11  # its agents earn 0.1 for ever, with a gamma of 0.99
    train(algorithm, 10, Ball)
    assert algorithm.reward_scaler.scale == approx(0.6 / 30)
    assert algorithm.estimate_values(*seen) == approx(before, rel=0.01)
    assert algorithm.metrics()["Policy/Extrinsic Value Estimate"] == approx(before[0], rel=0.01)


@pytest.mark.parametrize("run", [BALL, "ppo_recall/Recall", "poca_gate/Gate"])
def test_the_policys_adam_goes_on(run):
    modules = read(run)
    spec = trained_spec(modules, shapes=model_shapes(STORED / f"{run}.onnx"))
    algorithm = make_algorithm(spec=spec, **implied_settings(modules))
    algorithm.load_mlagents(modules)
    ours = algorithm.actor_optimizer.state_dict()
    adam = modules.get("Optimizer:adam") or modules["Optimizer:value_optimizer"]
    theirs = [adam["state"][index] for index in sorted(adam["state"])][: len(ours["means"])]
    assert ours["steps"][0] == theirs[0]["step"]
    for name, key in ("means", "exp_avg"), ("squares", "exp_avg_sq"):
        assert torch.equal(ours[name][-1], theirs[-1][key])  # the last layer's bias
        found = ours[name], [each[key] for each in theirs]
        assert torch.equal(*(torch.cat([x.flatten() for x in each]).sort()[0] for each in found))


def test_a_width_that_attention_cannot_split_is_refused():
    with pytest.raises(InputError, match="a multiple of 4, and 6 is not"):
        make_algorithm("poca", vector_spec(), architecture="mlagents", hidden_sizes=[6])

"""Curiosity, RND and GAIL: their terms by hand, and the way of their rewards to an update."""

import copy
import math

import numpy as np
import pytest
import torch
from probes import make_algorithm, set_linear, write_recording
from pytest import approx
from support import vector_spec

import unity_rl
from unity_rl.buffers.rollout import RolloutBatch
from unity_rl.rewards.mixing import Standardizer

CHOICES = vector_spec(1, 0, (3,))


def make_signals(spec=CHOICES, **settings):
    torch.manual_seed(0)
    if "gail" in settings:  # its expert picks 0, 1 and 2 in the states 0, 1 and 2
        settings["gail"] |= {"path": write_recording("a.demo", [3])}
    return make_algorithm("ppo", spec, normalize_observations=False, **settings).signals


def batch_of(before, after=None, choices=None, continuous=None):
    def column(values):
        return torch.as_tensor(values, dtype=torch.float32)[:, None]

    count = len(before)
    return RolloutBatch(
        [column(before)],
        torch.zeros(count, 0, dtype=torch.bool),
        torch.zeros(count, 0) if continuous is None else column(continuous),
        column([0] * count if choices is None else choices).long(),
        [column(before if after is None else after)],
    )


def give_only(layer, biases):
    set_linear(layer, [0.0] * layer.weight.numel(), biases)


def test_curiosity_by_hand():
    signals = make_signals(vector_spec(1, 1, (2,)), curiosity={"hidden_sizes": [2]})
    curiosity = signals.signals["curiosity"]
    set_linear(curiosity.features.head, [100.0, -100], [0.0, 0])  # φ = ±(1, −1), once normalised
    give_only(curiosity.inverse_model.head, [0.5, 0, math.log(3)])
    given = batch_of([1, 1], [1, -1], [0, 1], continuous=[7, 0.5])  # the scene got 1, and not 7
    give_only(curiosity.forward_model.head, [1.0, 0])
    assert curiosity.rewards(given).tolist() == approx([0.5, 2.5])

    loss, metrics = curiosity.loss(given)
    inverse = (0.5**2 - math.log(0.25) - math.log(0.75)) / 2
    assert loss.item() == approx(0.2 * 1.5 + 0.8 * inverse)
    metrics["Losses/Curiosity Forward Loss"].backward()
    assert curiosity.features.head.weight.grad is not None  # both losses shape φ, as in the paper


def test_rnd_by_hand():
    rnd = make_signals(rnd={"hidden_sizes": [2]}).signals["rnd"]
    set_linear(rnd.target.layers[0], [1.0, 1], [0.0, 0])
    set_linear(rnd.target.head, [[1.0, 0], [0, 2]], [0.0, 0])
    give_only(rnd.predictor.head, [1.0, 0])
    assert rnd.rewards(batch_of([9, 9], [1, 2])).tolist() == [0 + 4, 1 + 16]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["curiosity", "rnd"])
def test_novelty_falls_where_an_agent_has_been(name):
    signals = make_signals(**{name: {"hidden_sizes": [16, 16], "learning_rate": 0.01}})
    signal, states, choices = signals.signals[name], torch.rand(64), torch.arange(64) % 3
    seen = batch_of(states, states + (choices - 1) / 4, choices)
    unseen = batch_of(states, -2 - states, choices)
    before = signal.rewards(seen).mean()
    fixed = copy.deepcopy(signal.target.state_dict()) if name == "rnd" else None
    for _ in range(150):
        signals.learn(seen)
    assert 10 * signal.rewards(seen).mean() < min(before, signal.rewards(unseen).mean())
    if fixed:
        torch.testing.assert_close(signal.target.state_dict(), fixed, rtol=0, atol=0)


def test_gail_by_hand():
    signals = make_signals(gail={"strength": 0.5, "hidden_sizes": [1]})
    gail = signals.signals["gail"]
    gail.discriminator = torch.nn.Linear(1, 1)
    set_linear(gail.discriminator, [2.0], [0.0])
    given = batch_of([0, math.log(3) / 2])  # D is 0.5 and 0.75
    assert signals.compute_rewards(given)["gail"] == approx([0.5 * math.log(2), 0.5 * math.log(4)])
    loss, metrics = gail.loss(given, expert=batch_of([1, 1]))
    cross_entropy = (math.log(2) + math.log(4)) / 2 + math.log(1 + math.exp(-2))
    assert metrics["Losses/GAIL Loss"].item() == approx(cross_entropy)
    assert loss.item() == approx(cross_entropy + 2**2)


@pytest.mark.parametrize(("mean", "beta"), [(0.0, 0), (3.0, 5e-4 * (4.5 - 0.5))])
def test_vails_bottleneck_tightens_only_past_its_limit(mean, beta):
    gail = make_signals(gail={"hidden_sizes": [1], "use_vail": True}).signals["gail"]
    give_only(gail.discriminator.head, [mean, 0])
    _, metrics = gail.loss(batch_of([0, 1]), gail.sample_expert(2))
    assert metrics["Losses/GAIL KL Loss"].item() == approx(mean**2 / 2)
    assert gail.beta.item() == approx(beta)


@pytest.mark.slow
@pytest.mark.parametrize("use_vail", [False, True])
@pytest.mark.parametrize("use_actions", [False, True])
def test_gail_rewards_what_is_like_the_recording(use_actions, use_vail):
    settings = {"use_actions": use_actions, "use_vail": use_vail, "learning_rate": 0.01}
    signals = make_signals(gail=settings | {"hidden_sizes": [16]})
    for _ in range(100):
        signals.learn(batch_of(torch.randint(-3, 3, (64,)), choices=torch.randint(3, (64,))))
    rewards = signals.compute_rewards(batch_of([0, 0, -3], choices=[0, 2, 0]))
    like, other_action, elsewhere = rewards["gail"]
    assert like > 1.2 * elsewhere
    assert like > other_action if use_actions else like == approx(other_action)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_novelty_is_measured_in_deviations_from_its_recent_mean(scale):
    standardize = Standardizer()
    assert standardize(np.float32([1, 5]) * scale) == approx([-1, 1], rel=1e-5)
    for _ in range(3):  # once little is new, rewards are small
        faded = standardize(np.tile(np.float32([1, 1.001]), 2048) * scale)
    assert 0 < faded[1] == approx(-faded[0], rel=0.01)
    assert faded[1] < 0.05
    assert standardize(np.float32([100]) * scale) == 5
    assert not Standardizer()(np.full(3, scale, np.float32)).round(3).any()


@pytest.mark.parametrize(
    ("gamma", "expected"), [("shared", [[0, 2, 6]]), (0.9, [[-1, -1, -1], [1, 3, 7]])]
)
def test_a_signals_rewards_go_to_its_own_stream_unless_it_is_shared(gamma, expected):
    algorithm = make_algorithm(
        "ppo", vector_spec(), rnd={"gamma": gamma}, curiosity={"gamma": "shared"}
    )
    algorithm.signals.compute_rewards = lambda batch: {
        "curiosity": -np.ones(3, np.float32),
        "rnd": batch.next_observations[0][:, 0].numpy() - 1,
    }
    assert algorithm.stream_rewards(batch_of([1, 2, 4], [2, 4, 8])).tolist() == expected
    assert algorithm.metrics()["Policy/Curiosity Reward"] == 1  # its size


def test_signals_go_on_from_a_checkpoint_unless_their_networks_changed(caplog):
    settings, given = {"curiosity": {}, "rnd": {}, "gail": {}}, batch_of([0, 1, 2], [1, 2, 0])
    original, restored = make_signals(**settings), make_signals(**settings)
    original.learn(given)
    original.compute_rewards(batch_of([5, 9]))
    restored.load_state_dict(copy.deepcopy(original.state_dict()))
    for signals in (original, restored):
        torch.manual_seed(1)
        signals.learn(given)
    rewards = original.compute_rewards(given)
    assert rewards.keys() == settings.keys()
    np.testing.assert_equal(restored.compute_rewards(given), rewards)
    assert not caplog.text
    make_signals(rnd={"hidden_sizes": [3]}).load_state_dict(original.state_dict())
    assert "reward signal 'rnd'" in caplog.text


@pytest.mark.parametrize(
    ("algorithm", "warning"),
    [
        (
            {"rnd": {"strength": 0}},
            "'algorithm.rnd' has no effect: it applies only when its strength is above 0",
        ),
        ({"reward_scale": 0}, "This run will learn nothing, because algorithm.reward_scale is 0"),
    ],
)
def test_settings_that_leave_nothing_to_learn_are_pointed_out(algorithm, warning, caplog):
    unity_rl.check({"algorithm": algorithm})
    assert warning in caplog.text

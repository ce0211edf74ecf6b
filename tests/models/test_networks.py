import copy

import numpy as np
import pytest
import torch
from probes import set_linear
from support import vector_spec
from torch import distributions, nn

from unity_rl.models.critics import Critics
from unity_rl.models.encoders import ImageEncoder
from unity_rl.models.optimizers import Optimizer, Target
from unity_rl.models.policy import Policy, sample_squashed
from unity_rl.settings.algorithms import PPOSettings, SACSettings
from unity_rl.types import Sensor


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_images_read_in_parts_give_what_the_plain_layers_give(channels, dtype):
    torch.manual_seed(0)
    encoder = ImageEncoder(Sensor("camera", (channels, 5, 7)), "small")
    pixels, weights = torch.randint(256, (300, channels, 5, 7)), torch.randn(300, encoder.size)
    given = (pixels if dtype == torch.uint8 else pixels / 255).to(dtype)
    untouched = given.clone()
    results = [
        (each, torch.autograd.grad((each * weights).mean(), list(encoder.parameters())))
        for each in (encoder(given), encoder.layers(pixels / 255))
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert torch.equal(given, untouched)


def test_log_probabilities_are_those_of_a_squashed_gaussian():
    torch.manual_seed(0)
    policy = Policy(vector_spec(3, 2), SACSettings(), "squashed").double()
    features = torch.randn(100, 3).double()
    actions, log_probabilities = sample_squashed(policy(features))
    mean, log_deviation, _ = policy(features)
    squashed = distributions.TransformedDistribution(
        distributions.Normal(mean, log_deviation.exp()), [distributions.TanhTransform()]
    )
    torch.testing.assert_close(log_probabilities, squashed.log_prob(actions).sum(dim=1))


def test_saturated_actions_stay_in_range_with_finite_log_probabilities():
    policy = Policy(vector_spec(3, 2), SACSettings(), "squashed")
    actions, log_probabilities = sample_squashed(policy(1e4 * torch.randn(100, 3)))
    assert actions.abs().max() == 1
    assert log_probabilities.isfinite().all()


@pytest.mark.parametrize("layer_norm", [False, True])
def test_stacked_networks_equal_separate_ones(layer_norm):
    settings = SACSettings(hidden_sizes=[5], activation="relu", layer_norm=layer_norm)
    stacked, inputs = Critics(2, [3, 5, 1], [], settings), torch.randn(7, 3)
    first, second = stacked.layers
    for member in range(2):
        hidden = inputs @ first.weight[member] + first.bias[member]
        hidden = nn.LayerNorm(5)(hidden) if layer_norm else hidden
        expected = hidden.relu() @ second.weight[member] + second.bias[member]
        torch.testing.assert_close(stacked(inputs)[member, 0], expected)


def test_hybrid_draws_follow_their_distribution_and_report_their_probability():
    torch.manual_seed(0)
    policy = Policy(vector_spec(1, 1, (3, 2)), PPOSettings(hidden_sizes=[]), "clipped")
    set_linear(policy.actor.head, [0.0] * 6, [0.5, 0, np.log(3), 99, 0, 0])
    nn.init.constant_(policy.log_deviations, np.log(2))
    forbidden = np.tile([False, False, True, False, False], (20_000, 1))
    actions = policy.act((np.zeros((20_000, 1), np.float32),), forbidden, explore=True)
    assert np.bincount(actions.discrete[:, 0]) / 20_000 == pytest.approx([0.25, 0.75], abs=0.01)
    assert (actions.continuous.mean(), actions.continuous.std()) == pytest.approx(
        (0.5, 2), abs=0.04
    )

    normal = distributions.Normal(0.5, 2.0)
    continuous, discrete = torch.tensor(actions.continuous), torch.tensor(actions.discrete)
    expected = normal.log_prob(continuous[:, 0]) + (0.5 * (0.25 + 0.5 * discrete[:, 0])).log()
    np.testing.assert_allclose(actions.log_probabilities, expected, atol=1e-5)
    outputs = policy(torch.zeros(20_000, 1))
    entropies = policy.judge(outputs, torch.tensor(forbidden), continuous, discrete)[1]
    choices = -0.25 * np.log(0.25) - 0.75 * np.log(0.75) + np.log(2)
    assert entropies[0].item() == pytest.approx(normal.entropy().item() + choices)


@pytest.mark.parametrize("kind", ["Adam", "RAdam", "RMSprop"])
@pytest.mark.parametrize(("limit", "decay"), [(None, 0), (0.01, 0.1)])
def test_optimisers_equal_torchs_own(kind, limit, decay):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(4, 3), Critics(2, [3, 5, 1], [], SACSettings(activation="relu")))
    theirs = copy.deepcopy(ours)
    settings = SACSettings(optimizer=kind.lower(), max_gradient_norm=limit)
    optimizer = Optimizer(ours.parameters(), settings, 0.01, decay)
    reference = getattr(torch.optim, kind)(theirs.parameters(), 0.01, weight_decay=decay)
    for inputs in torch.randn(8, 7, 4):
        optimizer.minimize(ours(inputs).square().mean())
        reference.zero_grad()
        theirs(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), limit or np.inf)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(("tau", "interval", "expected"), [(0.25, 1, [1.5, 1.875]), (1, 2, [1, 3])])
def test_soft_and_hard_target_updates(tau, interval, expected):
    source = nn.Linear(1, 1)
    nn.init.constant_(source.weight, 1)
    target = Target(source, SACSettings(tau=tau, target_update_interval=interval))
    nn.init.constant_(source.weight, 3)
    for weight in expected:
        target.step()
        assert target.network.weight.item() == weight

import copy

import numpy as np
import pytest
import torch
from support import vector_spec
from torch import distributions, nn

from unity_rl.networks.layers import StackedMlp
from unity_rl.networks.normalizers import CLIP, ObservationNormalizer, RewardScaler
from unity_rl.networks.optimizers import Adam, TargetUpdater
from unity_rl.networks.policy import Policy


def normalized(values, probe=None):
    normalizer = ObservationNormalizer(values.shape[1], enabled=True)
    for batch in np.split(values, [0, 1, 8, 500]):
        normalizer.update([batch])
    return normalizer([torch.from_numpy(values if probe is None else probe)]).numpy()


@pytest.mark.parametrize(
    ("offset", "scale"), [(0, 1), (1e6, 10), (-1e4, 0.1), (0, 1e-12), (1e-9, 1e-12), (1e30, 1e28)]
)
def test_observations_are_standardised_at_any_offset_and_scale(offset, scale):
    unit = np.random.default_rng(0).normal(size=(2000, 3))
    result = normalized((offset + scale * unit).astype(np.float32))
    np.testing.assert_allclose(result, (unit - unit.mean(axis=0)) / unit.std(axis=0), atol=0.02)


def test_one_wild_value_does_not_flatten_a_feature_but_a_real_change_is_followed():
    values = np.random.default_rng(0).normal(size=(4000, 2)).astype(np.float32)
    values[1000, 0] = 3e38
    values[2000:, 1] *= 1e6
    normalizer = ObservationNormalizer(2, enabled=True)
    for batch in np.split(values, 400):
        normalizer.update([batch])
    assert (1 / normalizer.scale).tolist() == pytest.approx([1.1, 0.707e6], rel=0.1)


def test_a_constant_is_zero_and_a_surprise_is_bounded():
    constants = np.tile(np.float32([0, 0.1, -3e38]), (1000, 1))
    assert (normalized(constants) == 0).all()
    assert normalized(constants, np.float32([[1, -1, 3e38]])).tolist() == [[CLIP, -CLIP, CLIP]]


def test_a_disabled_normaliser_only_joins_the_sensors():
    normalizer = ObservationNormalizer(5, enabled=False)
    sensors = [np.float32([[100]]), np.float32([[[1, 2], [3, 4]]])]
    normalizer.update(sensors)
    assert normalizer(list(map(torch.from_numpy, sensors))).tolist() == [[100, 1, 2, 3, 4]]


@pytest.mark.parametrize("size", [1e-9, 1, 1e25])
def test_scaled_rewards_do_not_depend_on_their_unit(size):
    scaler = RewardScaler(gamma=0.8, enabled=True)
    assert scaler.scale == 1
    scaler.update(np.float32([3, -4, 0, 0]) * np.float32(size))
    assert scaler.scale * size == pytest.approx(0.6 / 2.5, rel=1e-5)  # √(1 − γ²) / RMS


def test_log_probabilities_are_those_of_a_squashed_gaussian():
    torch.manual_seed(0)
    policy = Policy(vector_spec(3, 2), [8], "silu", normalize=False).double()
    features = torch.randn(100, 3).double()
    actions, log_probabilities = policy.sample(features)
    mean, log_deviation = policy.actor(features).chunk(2, dim=1)
    squashed = distributions.TransformedDistribution(
        distributions.Normal(mean, log_deviation.exp()), [distributions.TanhTransform()]
    )
    torch.testing.assert_close(log_probabilities, squashed.log_prob(actions).sum(dim=1))


def test_saturated_actions_stay_in_range_with_finite_log_probabilities():
    policy = Policy(vector_spec(3, 2), [8], "silu", normalize=False)
    actions, log_probabilities = policy.sample(1e4 * torch.randn(100, 3))
    assert actions.abs().max() == 1
    assert log_probabilities.isfinite().all()


@pytest.mark.parametrize("layer_norm", [False, True])
def test_stacked_networks_equal_separate_ones(layer_norm):
    stacked, inputs = StackedMlp(2, 3, [5], 1, "relu", layer_norm), torch.randn(7, 3)
    first, second = stacked.layers
    for member in range(2):
        hidden = inputs @ first.weight[member] + first.bias[member]
        hidden = nn.LayerNorm(5)(hidden) if layer_norm else hidden
        expected = hidden.relu() @ second.weight[member] + second.bias[member]
        torch.testing.assert_close(stacked(inputs)[member], expected)


def test_adam_equals_torchs_own():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(4, 3), StackedMlp(2, 3, [5], 1, "relu", layer_norm=True))
    theirs = copy.deepcopy(ours)
    optimizer = Adam(ours.parameters(), 0.01)
    reference = torch.optim.Adam(theirs.parameters(), 0.01)
    for inputs in torch.randn(5, 7, 4):
        optimizer.minimize(ours(inputs).square().mean())
        reference.zero_grad()
        theirs(inputs).square().mean().backward()
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_polyak_averaging():
    target, source = nn.Linear(1, 1), nn.Linear(1, 1)
    nn.init.constant_(target.weight, 1)
    nn.init.constant_(source.weight, 3)
    TargetUpdater(target, source, tau=0.25).step()
    assert (target.weight.item(), source.weight.item()) == (1.5, 3)

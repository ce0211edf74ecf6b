"""Attention over a BufferSensor's rows, and goal conditioning."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from unity_rl.models.encoders import Encoder
from unity_rl.models.layers import ATTENTION_HEADS, SetAttention
from unity_rl.settings.algorithms import PPOSettings
from unity_rl.types import Sensor, Spec

OWN, GOAL = Sensor("own", (3,)), Sensor("goal", (2,), role="goal")
ROWS = Sensor("rows", (6, 2), role="entities")


def make_encoder(*sensors, **settings):
    torch.manual_seed(0)
    return Encoder(Spec(sensors, 1), PPOSettings(attention_size=8, **settings))


@pytest.mark.parametrize("count", [5, 40])
@torch.no_grad()
def test_attention_equals_torchs_own_over_the_members_that_are_present(count):
    torch.manual_seed(0)
    ours, theirs = SetAttention(12), nn.MultiheadAttention(12, ATTENTION_HEADS)
    theirs.in_proj_weight, theirs.in_proj_bias = ours.queries_keys_values.parameters()
    theirs.out_proj.load_state_dict(ours.output.state_dict())
    members, present = torch.randn(20, count, 12), torch.rand(20, count) < 0.6
    present[:, 2] = True
    for result, each, kept in zip(ours(members, present.float()), members, present, strict=True):
        normed = functional.layer_norm(each[kept], (12,))
        expected = functional.layer_norm(normed + theirs(normed, normed, normed)[0], (12,))
        torch.testing.assert_close(result, expected.mean(dim=0))


def test_neither_the_order_of_rows_nor_their_padding_matters():
    encoder, own, rows = make_encoder(OWN, ROWS), torch.randn(4, 3), torch.randn(4, 6, 2) + 3
    rows[:, 3:] = 0
    encoder.update_normalizers([own.numpy(), rows.numpy()])
    features = encoder([own, rows])
    torch.testing.assert_close(encoder([own, rows[:, [4, 2, 5, 0, 3, 1]]]), features)
    torch.testing.assert_close(encoder([own, rows[:, :3]]), features)
    for changed in ([own, rows[:, :2]], [own + 1, rows]):  # each row sees the agent's own state
        assert not torch.allclose(encoder(changed)[:, 3:], features[:, 3:], atol=1e-3)


def test_an_empty_set_gives_zeros_and_finite_gradients():
    encoder, rows = make_encoder(ROWS), torch.zeros(2, 6, 2)
    encoder.update_normalizers([rows.numpy()])
    rows[1, 0, 0] = 1e-9
    features = encoder([rows])
    assert features.any(dim=1).tolist() == [False, True]
    features.square().sum().backward()
    assert all(each.grad.isfinite().all() for each in encoder.parameters())


def test_rows_are_normalised_without_their_padding_and_alike_in_a_twin():
    encoder, rows = make_encoder(ROWS), np.zeros((2, 6, 2), np.float32)
    duplicate = encoder.duplicate()
    rows[0, 0], rows[1, 4] = (1, 0), (5, 2)
    encoder.update_normalizers([rows])
    (normalizer,) = duplicate.entities.normalizers
    assert (normalizer.mean.tolist(), normalizer.scale.tolist()) == ([3, 1], [0.5, 1])
    assert not set(duplicate.parameters()) & set(encoder.parameters())


@pytest.mark.parametrize("goal", [GOAL, Sensor("map", (1, 5, 5), role="goal")])
def test_only_the_goals_features_make_the_hypernetworks_weights(goal):
    sensors = Sensor("grid", (1, 4, 4)), goal, ROWS, OWN
    encoder, codes = make_encoder(*sensors), []
    encoder.hyper.code.register_forward_hook(lambda layer, inputs, output: codes.append(output))
    seen = [torch.randn(3, *sensor.shape) for sensor in sensors]
    assert encoder(seen).shape == (3, encoder.size)
    for index in range(4):
        encoder([*seen[:index], torch.randn_like(seen[index]), *seen[index + 1 :]])
    assert [torch.equal(each, codes[0]) for each in codes[1:]] == [True, False, True, True]


@torch.no_grad()
def test_a_goal_scales_the_features_of_images_and_no_others():
    encoder = make_encoder(OWN, Sensor("grid", (1, 4, 4)), GOAL, normalize_observations=False)
    own, grid, goals = torch.randn(1, 3).expand(3, -1), torch.rand(1, 1, 4, 4), torch.eye(3, 2)
    grids = grid.expand(3, -1, -1, -1)  # a batch of another size would round differently
    features = encoder([own, grids, goals])
    assert torch.equal(features[:, :5], torch.cat([own, goals], dim=1))
    first, second, of_no_goal = features[:, 5:133] / encoder.image_encoders[0](grids)
    torch.testing.assert_close(of_no_goal, torch.ones(128))
    # Both keep the size of the features, and have little to do with each other.
    assert [first.square().mean(), second.square().mean()] == pytest.approx([1, 1], abs=1e-4)
    assert abs((first * second).mean()) < 0.3


def test_both_can_be_turned_off():
    encoder = make_encoder(ROWS, GOAL, entity_encoder="flat", goal_conditioning="none")
    assert (encoder.size, list(encoder.parameters())) == (14, [])

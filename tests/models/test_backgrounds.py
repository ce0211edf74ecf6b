"""Images are read against the mean of a sensor's first ones."""

import numpy as np
import pytest
import torch
from probes import make_algorithm

from unity_rl.algorithms.transfer import Source, transfer
from unity_rl.models.encoders import BoundedLeakyReLU, Encoder, ImageEncoder
from unity_rl.models.normalizers import BACKGROUND_BATCHES, Background
from unity_rl.settings.algorithms import PPOSettings
from unity_rl.storage.migration import _migrate_images
from unity_rl.types import Sensor, Spec

CAMERA, GRID = Sensor("camera", (3, 40, 40), "uint8"), Sensor("grid", (2, 5, 5))
GOAL, ROWS = Sensor("goal", (2,), role="goal"), Sensor("rows", (5, 3), role="entities")


def pictures(count):
    """A small white square, somewhere on a patterned floor."""
    random = np.random.default_rng(0)
    images = random.integers(60, 140, CAMERA.shape, np.uint8)[None].repeat(count, axis=0)
    for image, (row, column) in zip(images, random.integers(36, size=(count, 2)), strict=True):
        image[:, row : row + 4, column : column + 4] = 255
    return images


def share_that_differs(features):
    return features.var(dim=0).mean() / features.square().mean()


def test_it_is_the_mean_of_the_first_batches_and_then_stays():
    background = Background((1, 1, 1))
    for value in [0, 102] * (BACKGROUND_BATCHES // 2) + [255] * 100:
        background.update(np.full((40, 1, 1, 1), value, np.uint8))
    assert background.image.item() == pytest.approx(0.2)


def test_neither_a_stray_value_nor_an_empty_batch_spoils_it():
    background = Background((1, 1, 1))
    for values in [1e30], [], [0.0], [0.5], [0.5]:
        background.update(np.array(values, np.float32).reshape(-1, 1, 1, 1))
    assert background.image.item() == pytest.approx(0.5)


@pytest.mark.parametrize("kind", ["small", "nature", "resnet", "fully_connected"])
@torch.no_grad()
def test_features_tell_small_things_apart_and_fold_into_plain_layers(kind):
    torch.manual_seed(0)
    encoder, images = ImageEncoder(CAMERA, kind), torch.from_numpy(pictures(200))
    assert share_that_differs(encoder(images)) < 0.2
    encoder.background.update(images.numpy())
    features = encoder(images)
    assert share_that_differs(features) > 0.5
    torch.testing.assert_close(encoder(images[:5]), features[:5], atol=1e-3, rtol=0)
    torch.testing.assert_close(encoder.folded_layers()(images / 255), features, atol=1e-3, rtol=0)


@torch.no_grad()
def test_the_less_an_image_shows_the_smaller_are_its_features():
    torch.manual_seed(0)
    encoder, images = ImageEncoder(GRID, "small"), torch.zeros(3, *GRID.shape)
    images[1, 0, 2, 2], images[2] = 1, 1
    empty, sparse, full = encoder(images).norm(dim=1)
    assert empty == 0 < sparse < full / 3


def test_the_last_layer_leaves_ordinary_features_and_bounds_huge_ones():
    values = torch.tensor([[0.1, -0.1], [3, 3], [1e12, 1e12]])
    expected = torch.tensor([[0.1, -0.001], [2.4, 2.4], [4, 4]])
    torch.testing.assert_close(BoundedLeakyReLU()(values), expected, atol=0, rtol=1e-3)


@pytest.mark.parametrize("old", ["ppo", "sac"])
@pytest.mark.parametrize("new", ["ppo", "sac", "dqn"])
@torch.no_grad()
def test_new_off_policy_networks_end_in_a_norm_and_carried_ones_as_they_did(old, new):
    spec, images = Spec((GRID,), 0, (3,)), [torch.rand(3, *GRID.shape)]
    trained, algorithm = make_algorithm(old, spec), make_algorithm(new, spec)
    encoder = algorithm.policy.encoder
    assert (encoder(images).mean(dim=1).abs() < 1e-5).all() == (new != "ppo")

    duplicate = encoder.duplicate()  # as a critic or a target has
    transfer(Source(spec, trained.settings, trained.state_dict(), {0: 0}), algorithm)
    for own, source in zip(duplicate.parameters(), encoder.parameters(), strict=True):
        own.copy_(source)
    expected = trained.policy.encoder(images)
    for features in encoder(images), duplicate(images):
        torch.testing.assert_close(features, expected)
    torch.testing.assert_close(encoder.image_encoders[0].folded_layers()(*images), expected)


def test_a_duplicate_follows_its_original():
    encoder = Encoder(Spec((GRID,), 1), PPOSettings())
    duplicate = encoder.duplicate()
    encoder.update_normalizers([np.full((2, *GRID.shape), 0.5, np.float32)])
    assert (duplicate.image_encoders[0].background.image == 0.5).all()


@pytest.mark.parametrize(("shape", "expected"), [((3, 5, 5), [0.5, 0.5, 1]), ((2, 6, 6), [1, 1])])
def test_only_what_a_changed_sensor_has_gained_is_counted_afresh(shape, expected):
    old, new = (make_algorithm("ppo", Spec((each,), 1)) for each in (GRID, Sensor("grid", shape)))
    for _ in range(BACKGROUND_BATCHES):
        old.update_normalizers([np.full((1, *GRID.shape), 0.5, np.float32)])
    transfer(Source(old.context.spec, old.settings, old.state_dict(), {0: 0}), new)
    new.update_normalizers([np.ones((1, *shape), np.float32)])
    assert new.policy.encoder.image_encoders[0].background.image[:, 0, 0].tolist() == expected


@pytest.mark.parametrize("sensors", [(GRID,), (GRID, GOAL, ROWS, CAMERA)])
@torch.no_grad()
def test_released_weights_and_snapshots_keep_their_norm_and_get_no_background_or_gains(sensors):
    def is_new(key):
        return "background" in key or "gains" in key or "is_normalized" in key

    spec = Spec(sensors, 2)
    algorithm = make_algorithm("ppo", spec, memory={"size": 4})
    policy = algorithm.policy
    policy.load_flat_weights(torch.arange(1.0, len(policy.flat_weights()) + 1))
    for key, tensor in policy.state_dict().items():
        if is_new(key):
            tensor.fill_(-1 if "is_normalized" in key else 0)
    expected = policy.flat_weights()
    state = algorithm.state_dict()
    for name in "policy", "critic":
        state[name] = {key: each for key, each in state[name].items() if not is_new(key)}
    snapshot, expected = {"weights": expected[expected > 0]}, expected.abs()
    _migrate_images(
        {"spec": spec.to_dict(), "algorithm": state, "self_play": {"snapshots": [snapshot]}}
    )

    assert torch.equal(snapshot["weights"], expected)
    resumed = make_algorithm("ppo", spec, memory={"size": 4})
    resumed.load_state_dict(state)
    assert not any(each.weight.any() for each in getattr(resumed.critic[0], "gains", ()))
    resumed.policy.temperature.copy_(policy.temperature)  # only a snapshot holds it
    assert torch.equal(resumed.policy.flat_weights(), expected)
    encoder, images = resumed.critic[0].image_encoders[0], torch.rand(3, *GRID.shape)
    encoder.background.update(images.numpy())
    released = torch.nn.functional.layer_norm(encoder.layers[:-1](images), [encoder.size])
    for layers in encoder, encoder.folded_layers():
        torch.testing.assert_close(layers(images), released, atol=1e-4, rtol=0)

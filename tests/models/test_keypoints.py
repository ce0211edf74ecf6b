import numpy as np
import pytest
import torch

from unity_rl.envs.overhead import Overhead
from unity_rl.models.keypoints import KeypointEncoder
from unity_rl.types import Sensor


def encoder_for(shape, reads_map=False, seed=0):
    torch.manual_seed(seed)
    return KeypointEncoder(Sensor("", shape), reads_map).requires_grad_(False)


@pytest.mark.parametrize("brightness", [0.05, 1])
def test_a_lone_spot_gives_its_cell_however_faint(brightness):
    image = torch.zeros(1, 1, 48, 48)
    image[0, 0, 0:4, 44:48] = brightness
    assert encoder_for((1, 48, 48))(image)[0, :2].tolist() == pytest.approx([-2, 2], abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_every_object_is_located_before_any_learning(seed):
    scene = Overhead(300, np.random.default_rng(0), None)
    scene.reset(np.arange(300))
    (images,), places = scene.observe(), scene.places.reshape(-1, 6)
    encoder = encoder_for((3, 48, 48), seed=seed)
    for image in images:
        encoder.background.update(image[None])
    features = np.column_stack([encoder(torch.from_numpy(images)), np.ones(300)])
    weights = np.linalg.lstsq(features[:200], places[:200], rcond=1e-3)[0]
    assert np.sqrt(np.square(features[200:] @ weights - places[200:]).mean(axis=0)).max() < 2


@pytest.mark.parametrize("shape", [(3, 64, 84), (1, 1, 1), (2, 1, 300), (9, 20, 20), (40, 37, 50)])
def test_any_shape_is_read_to_its_edges_and_alike_as_bytes_or_floats(shape):
    encoder, random = encoder_for(shape, reads_map=True), np.random.default_rng(0)
    images = torch.from_numpy(random.integers(200, size=(1, *shape), dtype=np.uint8))
    encoder.background.update(random.random((2, *shape)))
    features = encoder(images)
    assert features.shape == (1, encoder.size)
    torch.testing.assert_close(encoder(images / 255), features, atol=1e-3, rtol=0)
    for corner in 0, -1:
        changed = images.clone()
        changed[0, 0, corner, corner] = 255
        assert not torch.equal(encoder(changed), features)


def test_a_stray_value_leaves_the_features_bounded():
    image = torch.rand(1, 3, 24, 24)
    image[0, 1, 5, 5] = 1e30
    assert encoder_for((3, 24, 24), reads_map=True)(image).abs().max() < 40

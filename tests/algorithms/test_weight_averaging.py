"""The average of the weights: its maths, and that it is what ships while training goes on."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
from probes import make_algorithm, set_linear, train_on_probe
from pytest import approx

import unity_rl
from unity_rl.models.optimizers import WeightAverage
from unity_rl.runner.selection import load_latest, load_policy


def averaged(share, weights_by_update):
    layer = torch.nn.Linear(1, 1)
    average = WeightAverage(layer, share)
    for update, weight in weights_by_update.items():
        set_linear(layer, [float(weight)], [0.0])
        average.follow(update)
    return average.averaged_state()["weight"].item()


def test_later_weights_count_by_a_power_of_their_update():
    weights = {1: 10, 2: 20, 3: 60}
    assert averaged(1, weights) == approx(30)
    assert averaged(0.5, weights) == approx((1 * 10 + 3 * 20 + 5 * 60) / 9)
    assert averaged(0.5, {1: 10, 3: 60}) == approx((1 * 10 + 8 * 60) / 9)
    assert averaged(0, weights) == 60


def test_their_mean_age_is_the_share():
    assert averaged(0.02, {n: n for n in range(1, 2001)}) == approx(2000 * 0.98, abs=2)


def trained(share):
    return train_on_probe(
        "sac", lambda state, action: (0, action[0], True, False), rounds=60, weight_averaging=share
    )


def test_training_is_the_same_with_it_and_a_resume_gets_both_sets_of_weights():
    plain, algorithm = trained(0), trained(0.5)
    last, mean = plain.policy.flat_weights(), algorithm.averaged_policy().flat_weights()
    assert torch.equal(algorithm.policy.flat_weights(), last) and not torch.equal(mean, last)

    state = copy.deepcopy(algorithm.state_dict())
    for load, share, expected in [
        ("load_state_dict", 0.5, (last, mean)),
        ("load_state_dict", 0, (last, last)),
        ("load_weights", 0.5, (mean, mean)),
    ]:
        other = make_algorithm("sac", algorithm.context.spec, weight_averaging=share)
        getattr(other, load)(state)
        weights = other.policy.flat_weights(), other.averaged_policy().flat_weights()
        assert all(map(torch.equal, weights, expected))


@pytest.mark.slow
def test_the_exported_model_has_the_average(tmp_path):
    changes = {"algorithm.weight_averaging": 1, "final_evaluation_seconds": 0}
    unity_rl.train("pendulum", max_steps=3000, run_id="r", results_dir=tmp_path, overrides=changes)
    (checkpoint,) = load_latest(tmp_path / "r").values()
    session = onnxruntime.InferenceSession(next((tmp_path / "r").glob("*.onnx")))
    seen = np.array([[0.9, 0.1, -0.2]], np.float32)
    (exported,) = session.run(["deterministic_continuous_actions"], {"obs_0": seen})

    policy = load_policy(checkpoint)

    def torque():  # which in Pendulum goes up to 2
        return 2 * policy.act((seen,), np.zeros((1, 0), bool), False).continuous

    assert torque() == approx(exported, abs=1e-5)
    policy.load_state_dict(checkpoint.algorithm["policy"] | checkpoint.algorithm["last_weights"])
    assert torque() != approx(exported, abs=1e-2)

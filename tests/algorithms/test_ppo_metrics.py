"""The clip fraction, the explained variance and the schedules, against hand calculations."""

import numpy as np
import pytest
import torch
from algorithms.test_losses import even_policy, hybrid_batch
from probes import make_algorithm
from support import track, vector_spec

from unity_rl.rollout.tracker import Tracker


@pytest.mark.parametrize("name", ["ppo", "poca"])
@pytest.mark.parametrize(("ratios", "share"), [("separate", 3 / 6), ("joint", 1 / 2)])
def test_the_clip_fraction_counts_ratios_on_both_sides(name, ratios, share):
    algorithm = even_policy(name, action_ratios=ratios, clip=0.2)
    batch = hybrid_batch([[2.0, 1.1, 0.5], [0.7, 0.9, 1.0]], [1.0, -2.0])  # jointly 1.1 and 0.63
    if ratios == "joint":
        batch = batch._replace(log_probabilities=batch.log_probabilities.sum(dim=1))
    assert algorithm.learn(batch, critic=False)["Policy/Clip Fraction"].item() == share
    algorithm.clip.fill_(0.05)
    tighter = algorithm.learn(batch, critic=False)["Policy/Clip Fraction"].item()
    assert tighter == pytest.approx(1 if ratios == "joint" else 5 / 6)


@pytest.mark.parametrize("name", ["ppo", "poca"])
@pytest.mark.parametrize(
    ("values", "returns", "explained"),
    [
        ([5, 7, 9], [0, 2, 4], 1),
        ([0, 1, 2], [0, 2, 4], 0.75),
        ([3, 3, 3], [0, 2, 4], 0),
        ([4, 2, 0], [0, 2, 4], -3),
        ([0, 1, 2], [1, 1, 1], None),
    ],
)
def test_explained_variance(name, values, returns, explained):
    algorithm, tracker = make_algorithm(name, vector_spec()), Tracker(vector_spec(), 0, True)
    algorithm._value = lambda seen: seen[0]  # each critic's value is the observation
    algorithm.evaluate_groups = lambda groups: (groups.observations[0], torch.zeros(3, 1))
    track(tracker, [(key, value, 0, None) for key, value in enumerate(values)])
    steps, _ = track(tracker, [(key, 0, each, "terminal") for key, each in enumerate(returns)])
    np.testing.assert_allclose(algorithm.prepare(steps).returns[:, 0], returns, atol=1e-5)
    assert algorithm.metrics().get("Policy/Explained Variance") == pytest.approx(explained)


def test_the_schedules_are_reported_where_they_stand_after_a_resume():
    linear = {"clip_schedule": "linear", "entropy_schedule": "linear", "max_steps": 100}
    linear |= {"clip": 0.2, "final_clip": 0.1, "entropy_weight": 0.04, "final_entropy_weight": 0}
    algorithm = make_algorithm("ppo", vector_spec(), **linear)
    algorithm.load_state_dict(algorithm.state_dict() | {"transitions": 75})
    metrics = algorithm.metrics()
    assert [metrics["Policy/Epsilon"], metrics["Policy/Beta"]] == pytest.approx([0.125, 0.01])

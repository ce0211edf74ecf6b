"""Trained weights in the networks of a changed scene, or of another algorithm."""

import dataclasses

import numpy as np
import pytest
import torch

from unity_rl.algorithms.base import Context
from unity_rl.algorithms.critic_warmup import CriticWarmup
from unity_rl.algorithms.registry import algorithm_type
from unity_rl.algorithms.transfer import Source, transfer
from unity_rl.errors import InputError
from unity_rl.models.naming import match_sensors, may_be_scrambled
from unity_rl.settings.algorithms import SETTINGS_OF
from unity_rl.types import Sensor, Spec

ROWS = 6
OLD = Spec(
    (
        Sensor("Camera", (2, 5, 5)),
        Sensor("Enemies", (3, 2), role="entities"),
        Sensor("Goal", (2,), role="goal"),
        Sensor("Gone", (7,)),
        Sensor("StackingSensor_size2_VectorSensor_size3", (6,)),
    ),
    2,
    (3, 2),
)
NEW = Spec(
    (
        Sensor("Aerial", (1, 6, 6)),
        Sensor("Aim", (1,), role="goal"),
        Sensor("Bell", (4,)),
        Sensor("Camera", (3, 5, 5)),
        Sensor("Enemies", (3, 4), role="entities"),
        Sensor("Goal", (3,), role="goal"),
        Sensor("Gone", (7,)),
        Sensor("StackingSensor_size3_VectorSensor_size4", (12,)),
    ),
    3,
    (4, 2, 2),
)


def make(name, spec, **settings):
    settings = {"hidden_sizes": [8, 8], "batch_size": 16, "attention_size": 8} | settings
    if name not in ("ppo", "poca"):
        settings["replay_size"] = 32
    context = Context(spec, torch.device("cpu"), 100, 0, 0, 0)
    return algorithm_type(name)(context, SETTINGS_OF[name](**settings))


def observe(spec, seed=0):
    random = np.random.default_rng(seed)
    return [random.normal(3, 2, (ROWS, *each.shape)).astype(np.float32) for each in spec.sensors]


@torch.no_grad()
def trained(name, spec, **settings):
    torch.manual_seed(0)
    algorithm = make(name, spec, **settings)
    for optimizer in algorithm.optimizers.values():
        for parameter in optimizer.parameters:
            parameter.add_(0.1 * torch.randn_like(parameter))
    for seed in range(6):
        algorithm.update_normalizers(observe(spec, seed))
    return algorithm


def moved(old, name, spec, **settings):
    new, matches = make(name, spec, **settings), match_sensors(old.context.spec, spec, {})
    kept = transfer(Source(old.context.spec, old.settings, old.state_dict(), matches), new)
    return new, kept


def tensors(algorithm, observations):
    memory = torch.linspace(-1, 1, algorithm.policy.memory_size).expand(ROWS, -1)
    return [*map(torch.from_numpy, observations), *[memory] * bool(algorithm.policy.memory)]


def outputs(algorithm, observations):
    return algorithm.policy(algorithm.policy.encode(tensors(algorithm, observations))[0])


def with_old_values(old):
    """Observations of NEW, whose further values are noise."""
    new = observe(NEW, seed=99)
    new[3][:, :2], new[4][:, :, :2], new[5][:, :2], new[6] = old[:4]
    new[7].reshape(ROWS, 3, 4)[:, 1:, :3] = old[4].reshape(ROWS, 2, 3)
    return new


MLAGENTS = {"architecture": "mlagents", "visual_encoder": "match3"}
MEMORY = {"memory": {"size": 4}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ppo", MEMORY),
        (
            "ppo",
            {"hidden_sizes": [], "entity_encoder": "flat", "visual_encoder": "fully_connected"},
        ),
        ("ppo", MLAGENTS | MEMORY),
        ("ppo", MLAGENTS | {"hidden_sizes": [8]}),
        ("sac", MEMORY | {"value_network": True}),
        ("sac", MLAGENTS),
        ("poca", {}),
        ("poca", MLAGENTS),
    ],
)
def test_added_observations_and_actions_change_nothing_at_first(name, settings):
    old = trained(name, OLD, **settings)
    new, kept = moved(old, name, NEW, **settings)
    assert (kept.policy, kept.critic) == (kept.policy_total, kept.critic_total)
    for seed in range(6):  # the same again for the old inputs, and the first sight of the new
        old.update_normalizers(observe(OLD, seed))
        new.update_normalizers(with_old_values(observe(OLD, seed)))
    seen = observe(OLD, seed=7)
    before, after = outputs(old, seen), outputs(new, with_old_values(seen))
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(after.means[:, :2], before.means, **close)
    torch.testing.assert_close(after.log_deviations[..., :2], before.log_deviations, **close)
    torch.testing.assert_close(after.scores[:, [0, 1, 2, 4, 5]], before.scores, **close)
    assert (after.scores[:, :4].argmax(dim=1) < 3).all()

    pairs = (old, seen), (new, with_old_values(seen))
    if name == "ppo" and "memory" not in settings:
        values = [each.state_values(tensors(each, x), None) for each, x in pairs]
        torch.testing.assert_close(*values, **close)

    inputs = [each.requires_grad_() for each in tensors(new, with_old_values(seen))[:8]]
    inputs += tensors(new, seen)[5:]

    def means():
        return new.policy(new.policy.encode(inputs)[0]).means.sum()

    means().backward()
    assert not any(inputs[index].grad.any() for index in range(3))
    with torch.no_grad():
        for parameter in new.policy.parameters():
            parameter -= 0 if parameter.grad is None else 0.01 * parameter.grad
    assert all(each.any() for each in torch.autograd.grad(means(), inputs[:3]))


@pytest.mark.parametrize("settings", [{}, MLAGENTS], ids=["standard", "mlagents"])
@pytest.mark.parametrize("first", [0, 1], ids=["a vector joins a list", "a list joins a vector"])
def test_the_first_sensor_of_a_kind_changes_nothing(first, settings):
    both = Spec((Sensor("Enemies", (3, 2), role="entities"), Sensor("Eyes", (2,))), 1)
    old = trained("ppo", Spec((both.sensors[first],), 1), **settings)
    new, seen = moved(old, "ppo", both, **settings)[0], observe(both)
    torch.testing.assert_close(outputs(new, seen).means, outputs(old, [seen[first]]).means)


def test_a_ray_sensor_may_gain_a_tag():
    name = "StackingSensor_size2_RayPerceptionSensor"
    specs = [named((name, 2 * rays * (tags + 2))) for rays, tags in ((5, 1), (5, 2), (7, 1))]
    old, (seen,) = trained("ppo", specs[0]), observe(specs[0])
    tagged = np.insert(seen.reshape(ROWS, 2, 5, 3), 1, 9, axis=3).reshape(ROWS, -1)
    after = outputs(moved(old, "ppo", specs[1])[0], [tagged])
    torch.testing.assert_close(after.means, outputs(old, [seen]).means)
    sensors = [each.sensors[0] for each in specs]
    assert [may_be_scrambled(sensors[0], each) for each in sensors] == [False, False, True]
    assert may_be_scrambled(Sensor("Gray", (15,)), Sensor("Gray", (20,)))
    assert not may_be_scrambled(Sensor("obs_0", (3,)), Sensor("VectorSensor_size4", (4,)))


def test_a_head_for_other_actions_does_not_count_as_kept():
    spec = named(("A", 2))
    kept = moved(trained("ppo", spec), "ppo", Spec(spec.sensors, 0, (3,)))[1]
    assert (kept.policy, kept.policy_total) == (2, 3)


@pytest.mark.parametrize(("change", "kept"), [(-1, -1), (1, 0)])
def test_only_a_fall_of_the_discrete_temperature_outlasts_warm_up(change, kept):
    sac = make("sac", Spec((Sensor("A", (2,)),), 1, (2,)), critic_warmup_steps=9, temperature=1)

    def update():
        sac.updates += 1
        for each in sac.log_temperatures.values():
            each.data += change

    sac.update = update
    CriticWarmup(sac).update()
    found = {kind: each.item() for kind, each in sac.log_temperatures.items()}
    assert found == {"Continuous": 0, "Discrete": kept}


def test_what_was_removed_leaves_the_rest():
    spec = Spec((Sensor("A", (2,)), Sensor("B", (3,))), 2, (3,))
    old = trained("sac", spec)
    new, _ = moved(old, "sac", Spec(spec.sensors[1:], 1, (2,)))
    seen = observe(spec)
    seen[0][:] = old.policy.encoder.normalizer.mean[:2]
    before, after = outputs(old, seen), outputs(new, seen[1:])
    torch.testing.assert_close(after.means, before.means[:, :1])
    torch.testing.assert_close(after.scores, before.scores[:, :2])
    weights = [each.layers[0].weight for each in (old.critics, new.critics, new.target.network)]
    assert all(torch.equal(each, weights[0][:, 2:6]) for each in weights[1:])


def test_a_layer_of_another_width_starts_afresh():
    spec = Spec((Sensor("A", (2,)),), 1)
    old = trained("ppo", spec)
    new, kept = moved(old, "ppo", spec, hidden_sizes=[8, 4])
    assert (kept.policy, kept.policy_total) == (1, 3)
    assert torch.equal(new.policy.actor.layers[0].weight, old.policy.actor.layers[0].weight)
    assert new.policy.actor.layers[1].weight.all()


@pytest.mark.parametrize(
    ("source", "name", "settings"),
    [
        ("ppo", "sac", {}),
        ("sac", "ppo", {}),
        ("ppo", "sac", MLAGENTS),
        ("sac", "poca", MLAGENTS),
        ("ppo", "td3", {}),
        ("ppo", "dqn", {"layer_norm": False}),
        ("dqn", "ppo", {"actor_layer_norm": True}),
        ("dqn", "softq", {"activation": "silu"}),
        ("softq", "dqn", {"activation": "relu"}),
    ],
)
def test_another_algorithm_acts_alike(source, name, settings):
    spec = Spec((Sensor("A", (3,)),), 2, (3,) * (name != "td3"))
    spec = dataclasses.replace(spec, continuous_actions=0) if "dqn" in (source, name) else spec
    old = trained(source, spec, **(MLAGENTS if settings is MLAGENTS else {}))
    with torch.no_grad():
        old.policy.actor.head.weight *= 5
    new, _ = moved(old, name, spec, **settings)
    allowed = np.zeros((ROWS, sum(spec.discrete_branches)), bool)
    before, after = (each.policy.act(observe(spec), allowed, False) for each in (old, new))
    assert (before.discrete == after.discrete).all()
    actions = before.continuous.clip(-1, 1), after.continuous.clip(-1, 1)
    np.testing.assert_allclose(*actions, atol=0.14)


@pytest.mark.parametrize(
    ("source", "name", "settings"),
    [
        ("softq", "ppo", {"actor_layer_norm": True, "activation": "relu"}),
        ("ppo", "softq", {"layer_norm": False, "activation": "silu"}),
        ("softq", "softq", {}),
    ],
)
def test_softq_and_other_policies_draw_alike(source, name, settings):
    def logs(algorithm):
        policy = algorithm.policy
        scores = policy(policy.encoder(list(map(torch.from_numpy, observe(spec))))).scores
        return policy.branches.log_probabilities(scores / policy.temperature, scores.isnan())

    spec = Spec((Sensor("A", (3,)),), 0, (3, 2))
    old = trained(source, spec)
    old.policy.temperature.fill_(0.3 if source == "softq" else 1)
    new, _ = moved(old, name, spec, **settings)
    torch.testing.assert_close(logs(new), logs(old), atol=1e-4, rtol=0)
    assert name == "softq" or new.policy.temperature == 1


def named(*sensors):
    return Spec(tuple(Sensor(name, (size,)) for name, size in sensors), 1)


def test_sensors_are_matched_by_name_and_then_by_shape():
    old = named(("Left", 2), ("Right", 2), ("VectorSensor_size4", 4))
    new = named(("Nose", 4), ("Port", 2), ("Right", 2), ("VectorSensor_size6", 6))
    assert match_sensors(old, new, {}) == {1: 0, 2: 1, 3: 2}
    assert match_sensors(old, new, {"Left": "Nose"}) == {0: 0, 2: 1, 3: 2}
    assert match_sensors(named(("", 3)), named(("Eyes", 5)), {}) == {0: 0}
    with pytest.raises(InputError, match="renamed_sensors"):
        match_sensors(named(("Left", 2)), named(("Port", 2), ("Stern", 2)), {})

"""Every algorithm, on environments whose values are known."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import best_action, best_actions, make_algorithm, train_on_probe, value

from unity_rl.storage.checkpoints import Checkpoint, load_checkpoint, serialize
from unity_rl.tape import map_tensors, tensors_in

CONTINUOUS = ["sac", "ppo", "ddpg", "td3", "cacla"]
DISCRETE = ["sac-discrete", "ppo-discrete", "dqn", "softq"]
VARIANTS = [
    ("sac", {"value_network": True}),
    (
        "ppo",
        {"shared_body": True, "actor_epochs": 8, "critic_epochs": 10, "initial_deviation": 0.3},
    ),
    ("ddpg", {"prioritized_replay": {"enabled": True}, "optimizer": "radam", "loss": "huber"}),
    ("dqn", {"double": False, "tau": 1, "target_update_interval": 10, "n_step": 3}),
]
everything = pytest.mark.parametrize(
    ("name", "settings"), [(name, {}) for name in CONTINUOUS + DISCRETE] + VARIANTS
)


def match_the_state(state, action):
    """The best action is state / 2, or the choice state + 1."""
    miss = action[0] - state / 2 if np.ndim(action) else float(action != state + 1)
    return 0, -(miss**2), True, False


@pytest.mark.slow
@everything
def test_rewards_that_are_delayed_and_depend_on_the_observation(name, settings):
    def rule(state, action):  # 1 → 2 → 3 gives 1 at the end, and −1 gives −1 at once
        return state + 1, {3: 1.0, -1: -1.0}.get(state, 0.0), state in (3, -1), False

    algorithm = train_on_probe(name, rule, (-1, 1), **settings)
    values = [value(algorithm, state) for state in (-1, 1, 2, 3)]
    assert values == pytest.approx([-1, 0.64, 0.8, 1], abs=0.12)


@pytest.mark.slow
@everything
def test_a_reward_that_depends_on_the_action(name, settings):
    algorithm = train_on_probe(name, match_the_state, (-1, 1), **settings)
    expected = [-0.5, 0.5] if name in CONTINUOUS else [0, 2]
    assert [best_action(algorithm, state) for state in (-1, 1)] == pytest.approx(expected, abs=0.17)


@pytest.mark.slow
@everything
def test_a_time_limit_bootstraps_from_the_final_observation(name, settings):
    # State 0 is cut off on reaching 1, which is worth 2. Treating that as an ending would give 0,
    # as would the observation before it, and the next episode's first would give about 1.3.
    def rule(state, action):
        return (1, 0.0, False, True) if state == 0 else (0, 2.0, True, False)

    assert value(train_on_probe(name, rule, (0, 1), **settings), 0) == pytest.approx(1.6, abs=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "ppo", "dqn"])
@pytest.mark.parametrize(("truncated", "expected"), [(True, 5), (False, 1)])
def test_a_constant_reward_with_and_without_a_true_ending(name, truncated, expected):
    algorithm = train_on_probe(
        name, lambda state, action: (0, 1.0, not truncated, truncated), rounds=600
    )
    assert value(algorithm, 0) == pytest.approx(expected, abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "ppo"])
@pytest.mark.parametrize(("offset", "scale", "unit"), [(1e5, 1, 1e4), (0, 1e-7, 1e-6)])
def test_learning_does_not_depend_on_units(name, offset, scale, unit):
    def rule(state, action):
        return offset, unit * match_the_state((state - offset) / scale, action)[1], True, False

    starts = (offset - scale, offset + scale)
    algorithm = train_on_probe(name, rule, starts, normalize_rewards=True)
    actions = [best_action(algorithm, state) for state in starts]
    assert actions == pytest.approx([-0.5, 0.5], abs=0.17)


@pytest.mark.slow
@pytest.mark.parametrize("name", DISCRETE)
def test_several_branches(name):
    def rule(state, action):
        return 0, float((action == [state + 1, 1 - state, state > 0]).sum()), True, False

    probe = {"action_space": spaces.MultiDiscrete([3, 3, 2])}
    warm = {"temperature": 0.05} if name.startswith("sac") else {}
    algorithm = train_on_probe(name, rule, (-1, 1), probe=probe, **warm)
    chosen = [best_actions(algorithm, state).discrete[0].tolist() for state in (-1, 1)]
    assert chosen == [[0, 2, 0], [2, 0, 1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in DISCRETE), ("dqn", {"exploration": {"kind": "softmax"}})],
)
def test_a_forbidden_action_is_never_taken_nor_counted_on(name, settings):
    # Action 2 gives 5 in state 0. It is forbidden in state 1, where the others give 1.
    def rule(state, action):
        assert (state, action) != (1, 2)
        if state == -1:
            return 1, 0.0, False, False
        return 0, 1.0 if state == 1 else 5.0 * (action == 2), True, False

    probe = {"info": lambda state: {"action_mask": np.int8([1, 1, state != 1])}}
    algorithm = train_on_probe(name, rule, (-1, 0), 600, probe=probe, **settings)
    assert value(algorithm, -1) == pytest.approx(0.8, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "setting", "target"),
    [
        ("sac", {"target_entropy_per_action": 0}, 0),
        ("sac-discrete", {"target_entropy_fraction": 0.5}, 0.5 * np.log(3)),
    ],
)
def test_a_learned_temperature_brings_the_entropy_to_its_target(name, setting, target):
    settings = {"temperature": 0.1, "learn_temperature": True} | setting
    algorithm = train_on_probe(name, match_the_state, (-1, 1), 900, **settings)
    algorithm.metrics()
    for _ in range(20):
        algorithm.schedule.add(4, can_update=True)
        algorithm.update()
    assert algorithm.metrics()["Policy/Entropy"] == pytest.approx(target, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CONTINUOUS, "dqn"])
def test_one_seed_gives_the_same_weights_and_another_does_not(name):
    def weights(seed):
        algorithm = train_on_probe(name, match_the_state, (-1, 1), rounds=50, seed=seed)
        return torch.cat([parameter.flatten() for parameter in algorithm.policy.parameters()])

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def next_batch(algorithm):
    if algorithm.on_policy:
        rollout = algorithm.rollout.transitions()
        return algorithm.prepare(rollout)
    return algorithm.sample()


@pytest.mark.slow
@everything
def test_a_checkpoint_gives_an_identical_next_update(name, settings, tmp_path):
    settings = settings | {"normalize_rewards": True, "learning_rate_schedule": "linear"}
    if name.startswith("sac"):
        settings["learn_temperature"] = True
    original = train_on_probe(name, match_the_state, (-1, 1), 54, **settings)
    batch = next_batch(original)
    state, spec = original.state_dict(), original.context.spec
    checkpoint = Checkpoint("Probe", spec, original.settings, 200, 0, [], state)
    (tmp_path / "saved.pt").write_bytes(b"".join(serialize(checkpoint)))
    loaded = load_checkpoint(tmp_path / "saved.pt")
    assert loaded.settings == original.settings
    restored = type(original)(original.context, loaded.settings)
    restored.load_state_dict(loaded.algorithm)

    before = copy.deepcopy(original.policy.state_dict())
    for algorithm in (original, restored):
        for _ in range(2):
            torch.manual_seed(0)
            algorithm.learn(batch)
    torch.testing.assert_close(restored.state_dict(), original.state_dict(), rtol=0, atol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(before, original.policy.state_dict())


@pytest.mark.slow
@everything
def test_every_tensor_of_an_update_is_on_the_chosen_device(name, settings, monkeypatch):
    # The meta device computes nothing, but like CUDA it refuses to mix with CPU tensors.
    source = train_on_probe(name, match_the_state, (-1, 1), 30, **settings)
    algorithm = make_algorithm(source.settings.name, source.context.spec, device="meta", **settings)
    stepped = []
    monkeypatch.setattr(
        "unity_rl.models.optimizers.Optimizer.step",
        lambda self, gradients: stepped.extend([*self.parameters, *gradients]),
    )
    algorithm.learn(map_tensors(lambda tensor: tensor.to("meta"), next_batch(source)))
    assert {tensor.device.type for tensor in stepped} == {"meta"}
    if not algorithm.on_policy:
        held = source.replay.held
        algorithm.replay.restore(held, [(held.start, source.replay.copy_rows(held))], None)
        assert all(each.is_meta for each in tensors_in(algorithm.sample()._replace(rows=None)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@everything
def test_it_learns_on_cuda(name, settings):
    algorithm = train_on_probe(name, match_the_state, (-1, 1), device="cuda", **settings)
    assert best_action(algorithm, 1) == pytest.approx(0.5 if name in CONTINUOUS else 2, abs=0.17)

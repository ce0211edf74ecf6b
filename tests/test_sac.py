import copy
import math

import pytest
import torch
from probes import best_action, train_on_probe, value
from support import vector_spec

from unity_rl.algorithms.sac import Batch, Sac
from unity_rl.runs.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from unity_rl.settings.algorithms import SacSettings

both_forms = pytest.mark.parametrize("value_network", [False, True])


def near(expected, tolerance=0.1):
    return pytest.approx([expected] * 2, abs=tolerance)


def match_the_state(state, action):
    return 0, -((action[0] - state / 2) ** 2), True, False


@both_forms
def test_a_reward_that_depends_on_the_observation(value_network):
    algorithm = train_on_probe(
        lambda state, action: (0, 1 + state, True, False), (-1, 1), value_network=value_network
    )
    assert (value(algorithm, -1), value(algorithm, 1)) == (near(0), near(2))


@pytest.mark.parametrize("n_step", [1, 2, 5])
def test_a_delayed_reward_is_discounted(n_step):
    def rule(state, action):
        return state + 1, float(state == 2), state == 2, False

    algorithm = train_on_probe(rule, n_step=n_step)
    assert [value(algorithm, state) for state in range(3)] == [
        near(expected, 0.05) for expected in (0.64, 0.8, 1)
    ]


@both_forms
def test_a_reward_that_depends_on_the_action(value_network):
    algorithm = train_on_probe(match_the_state, (-1, 1), value_network=value_network)
    actions = [best_action(algorithm, -1), best_action(algorithm, 1)]
    assert actions == pytest.approx([-0.5, 0.5], abs=0.15)


@both_forms
@pytest.mark.parametrize(("truncated", "expected"), [(True, 5), (False, 1)])
def test_a_time_limit_bootstraps_and_a_true_ending_does_not(truncated, expected, value_network):
    def rule(state, action):
        return 0, 1.0, not truncated, truncated

    algorithm = train_on_probe(rule, value_network=value_network, n_step=3)
    assert value(algorithm, 0) == near(expected, 0.2)


def test_a_time_limit_bootstraps_from_the_final_observation():
    # State 0 is cut off on reaching 1, which is worth 2. Bootstrapping from the observation
    # before would give 0, and from the next episode's first about 1.
    def rule(state, action):
        return (1, 0.0, False, True) if state == 0 else (0, 2.0, True, False)

    assert value(train_on_probe(rule, (0, 1)), 0) == near(1.6)


@pytest.mark.parametrize(("offset", "scale", "unit"), [(1e5, 1, 1e4), (0, 1e-7, 1e-6)])
def test_learning_does_not_depend_on_units(offset, scale, unit):
    def rule(state, action):
        return offset, unit * match_the_state((state - offset) / scale, action)[1], True, False

    starts = (offset - scale, offset + scale)
    algorithm = train_on_probe(rule, starts, normalize_rewards=True, temperature=0.01)
    actions = [best_action(algorithm, state) for state in starts]
    assert actions == pytest.approx([-0.5, 0.5], abs=0.15)


@pytest.mark.parametrize("target", [-1.0, 0.0])
def test_a_learned_temperature_brings_the_entropy_to_its_target(target):
    settings = {"temperature": 0.05, "learn_temperature": True, "target_entropy_per_action": target}
    algorithm = train_on_probe(match_the_state, (-1, 1), exchanges=900, **settings)
    with torch.no_grad():
        features = algorithm.policy.normalizer([torch.tensor([[-1.0], [1.0]] * 1000)])
        entropy = -algorithm.policy.sample(features)[1].mean().item()
    assert entropy == pytest.approx(target, abs=0.3)


def linear_sac(**settings):
    """Critics are s + a and 2s + a, their targets 3 and 4, and the policy gives 0.5 at log π −2."""
    settings = SacSettings(hidden_sizes=[], temperature=0.1, replay_size=1000, **settings)
    algorithm = Sac(vector_spec(), settings, torch.device("cpu"), seed=0)
    with torch.no_grad():
        algorithm.critics.layers[0].weight[:, :, 0] = torch.tensor([[1.0, 1.0], [2.0, 1.0]])
        algorithm.critics.layers[0].bias.zero_()
        target = algorithm.target.layers[0]
        target.weight.zero_()
        target.bias[:, 0, 0] = torch.tensor([3.0, 4.0])[: len(target.bias)]
    output = algorithm.policy.actor
    algorithm.policy.sample = lambda features: (
        0.5 + 0 * output(features)[:, :1],
        torch.full([len(features)], -2.0),
    )
    batch = Batch(
        *map(torch.tensor, ([[1.0], [2]], [[0.0], [1]], [1.0, 2], [0.5, 0], [[9.0], [9]]))
    )
    return algorithm, batch


def test_losses_by_hand():
    algorithm, batch = linear_sac()
    # Targets: 1 + 0.5 (3 + 0.1 × 2) = 2.6, and 2. Estimates: (1, 3) and (2, 5).
    expected = [(1.6**2 + 1) / 2, (0.6**2 + 9) / 2]
    assert algorithm.critic_losses(batch).tolist() == pytest.approx(expected)
    soft_values, _ = algorithm.soft_values(algorithm.critics, batch.features)
    assert soft_values.tolist() == pytest.approx([1.7, 2.7])
    assert algorithm.temperature_loss(torch.tensor(2.0)).item() == pytest.approx(3 * math.log(0.1))


def test_value_network_losses_by_hand():
    algorithm, batch = linear_sac(value_network=True)
    # Targets: 1 + 0.5 × 3 = 2.5, and 2.
    expected = [(1.5**2 + 1) / 2, (0.5**2 + 9) / 2]
    assert algorithm.critic_losses(batch).tolist() == pytest.approx(expected)
    for parameter in algorithm.value.parameters():
        torch.nn.init.ones_(parameter)
    loss = algorithm.value_loss(batch.features, torch.tensor([1.7, 2.7]))
    assert loss.item() == pytest.approx(0.3**2)


@pytest.mark.parametrize("learned", [False, True])
def test_only_a_learned_temperature_moves(learned):
    algorithm, batch = linear_sac(learn_temperature=learned, learning_rate=0.01)
    algorithm.learn(batch)
    expected = math.log(0.1) - (0.01 if learned else 0)  # Adam's first step is the rate
    assert algorithm.log_temperature.item() == pytest.approx(expected)


def test_one_seed_gives_the_same_weights_and_another_does_not():
    def weights(seed):
        algorithm = train_on_probe(match_the_state, (-1, 1), exchanges=50, seed=seed)
        return torch.cat([parameter.flatten() for parameter in algorithm.policy.parameters()])

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


@both_forms
def test_a_checkpoint_gives_an_identical_next_update(value_network, tmp_path):
    settings = {"value_network": value_network, "learn_temperature": True}
    original = train_on_probe(match_the_state, (-1, 1), 50, normalize_rewards=True, **settings)
    state = original.state_dict()
    checkpoint = Checkpoint("Probe", vector_spec(), original.settings, 200, 0, [], state)
    loaded = load_checkpoint(save_checkpoint(checkpoint, tmp_path, score=None))
    restored = Sac(loaded.spec, loaded.settings, torch.device("cpu"), seed=5)
    restored.load_state_dict(loaded.algorithm)

    before, batch = copy.deepcopy(state), original.sample_batch()
    for algorithm in (original, restored):
        torch.manual_seed(0)
        algorithm.learn(batch)
    torch.testing.assert_close(restored.state_dict(), original.state_dict(), rtol=0, atol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(before["critics"], original.state_dict()["critics"])


@both_forms
def test_every_tensor_of_an_update_is_on_the_chosen_device(value_network, monkeypatch):
    # The meta device computes nothing, but like CUDA it refuses to mix with CPU tensors.
    source = train_on_probe(match_the_state, (-1, 1), 30, value_network=value_network)
    algorithm = Sac(vector_spec(), source.settings, torch.device("meta"), seed=0)
    algorithm.replay = source.replay
    stepped = []
    monkeypatch.setattr(
        "unity_rl.networks.optimizers.adam",
        lambda *lists, **_: stepped.extend(tensor for each in lists for tensor in each),
    )
    metrics = algorithm.learn(algorithm.sample_batch())
    assert {tensor.device.type for tensor in [*metrics.values(), *stepped]} == {"meta"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_it_learns_on_cuda():
    algorithm = train_on_probe(match_the_state, (-1, 1), device="cuda")
    assert best_action(algorithm, 1) == pytest.approx(0.5, abs=0.15)

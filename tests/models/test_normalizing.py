"""Observations and rewards: constants, rare values, stray ones, and a change of units."""

import copy
import dataclasses
import itertools
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx_contract import open_session, run_model
from probes import best_action, make_algorithm, set_linear, train_on_probe
from pytest import approx
from scripted_pool import Behavior, config
from shared_files import ROOT
from support import track, vector_spec

import unity_rl
from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.models.normalizers import ObservationNormalizer
from unity_rl.onnx_export.model import build_model
from unity_rl.rewards.scaling import RewardScaler
from unity_rl.rollout.tracker import Tracker
from unity_rl.runner.selection import load_policy
from unity_rl.settings.algorithms import SACSettings
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.storage.saving import ReplayFiles
from unity_rl.types import Sensor, Spec

STORED = ROOT / "tests" / "stored" / "format_4"
AGENTS = 16


def fitted(values, enabled=True, rows=10):
    values = np.float32(values).reshape(len(values), -1)
    normalizer = ObservationNormalizer(values.shape[1], enabled)
    for batch in np.split(values, range(0, len(values), rows)):  # the first is empty
        normalizer.update([batch])
    return normalizer


def read(normalizer, values):
    return normalizer([torch.tensor(np.float32(values)).reshape(len(values), -1)]).numpy()


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def feed(algorithm, rewards, tracker=None):
    """``rewards`` is [rounds, agents]. Episodes last 8 steps."""
    tracker = tracker or Tracker(vector_spec())
    for step, earned in enumerate(rewards):
        keys = step // 8 * len(earned) + np.arange(len(earned))
        entries = [(key, step % 8, r, None) for key, r in zip(keys, earned, strict=True)]
        if step and step % 8 == 0:
            entries += [
                (k - len(earned), 8, r, "terminal") for k, r in zip(keys, earned, strict=True)
            ]
        algorithm.observe(track(tracker, entries)[0])
    return algorithm


def resumed(source, **changes):
    settings = source.settings.model_copy(update=changes)
    algorithm = type(source)(source.context, settings)
    algorithm.load_state_dict(copy.deepcopy(source.state_dict()))
    algorithm.load_experience(
        source.experience_state(), lambda rows: [(rows.start, source.replay.copy_rows(rows))]
    )
    return algorithm


def learned_rewards(algorithm):
    return algorithm.sample().rewards.numpy()


@pytest.mark.parametrize(
    ("offset", "scale"), [(0, 1), (1e6, 10), (-1e4, 0.1), (0, 1e-12), (1e-9, 1e-12), (1e30, 1e28)]
)
def test_observations_are_standardised_at_any_offset_and_scale(offset, scale):
    unit = noise(2000, 3)
    values = offset + scale * unit
    expected = (unit - unit.mean(axis=0)) / unit.std(axis=0)
    np.testing.assert_allclose(read(fitted(values, rows=100), values), expected, 0.02, 0.02)


def test_an_input_that_never_varied_is_ignored():
    values = np.tile([0, 0.1, -3e38, 1, 0], (1000, 1))
    values[::2, 3:] += [2**-23, 2**-24]  # rounding, around 1 and around 0
    probes = [[1e-6, 0.1 + 1e-6, 3e38, 1 + 1e-6, 1e-6], [1, -1, 0, 0, 1]]
    assert (read(fitted(values), probes) == 0).all()


def test_an_input_that_starts_to_vary_late_soon_has_unit_scale():
    values = np.append(np.zeros(20_000), noise(1000))
    assert read(fitted(values, rows=50), [-1, 1])[:, 0] == approx([-1, 1], abs=0.15)


@pytest.mark.parametrize("every", [100, 1000])
def test_rare_readings_stay_apart(every):
    values = np.zeros(20 * every)
    values[::every], values[every // 2 :: every] = 0.7, 1
    low, high = read(fitted(values, rows=50), [0.7, 1])[:, 0]
    assert high - low == approx(5 * math.log(1 / 0.7), abs=0.1)


def test_values_are_linear_to_five_deviations_and_logarithmic_to_the_clip():
    normalizer, values = ObservationNormalizer(1, True), [2, -5, 5 * math.e, -100, 3e38]
    top = 5 + 5 * math.log(20)
    assert read(normalizer, values)[:, 0] == approx([2, -5, 10, -top, top])
    normalizer.clip.fill_(5)
    assert read(normalizer, values)[:, 0].tolist() == [2, -5, 5, -5, 5]


@pytest.mark.parametrize("rows", [1, 10])
@pytest.mark.parametrize("batch", [0, 1, 4, 5, 100])
@pytest.mark.parametrize("stray", [1e4, -1e9, 3e38])
def test_one_stray_batch_leaves_an_input_as_it_was(stray, batch, rows):
    values = noise(300 * rows)
    values[batch * rows : (batch + 1) * rows] = stray
    assert read(fitted(values, rows=rows), [-1, 1])[:, 0] == approx([-1, 1], abs=0.25)


def test_huge_values_are_not_believed_for_coming_back_but_a_lasting_change_is():
    values = noise(4000, 2)
    values[100::100, 0] = 1e9
    values[2000:, 1] *= 1e9
    assert (1 / fitted(values).scale).tolist() == approx([1, 0.6e9], rel=0.15)


def test_a_disabled_normaliser_joins_the_sensors_and_clips_only_far_beyond_their_values():
    normalizer = ObservationNormalizer(5, enabled=False)
    sensors = [np.float32([[700]]), np.float32([[[1, 2], [3, 4]]])]
    for first in (1e9, 700, 700, 700, 700, 1e9):
        normalizer.update([np.float32([[first]]), sensors[1]])
    assert normalizer(list(map(torch.from_numpy, sensors))).tolist() == [[700, 1, 2, 3, 4]]
    assert read(normalizer, [[-1e9, 0, 0, 0, 3000]]).tolist() == [[-7000, 0, 0, 0, 3000]]


@pytest.mark.parametrize("saved_at", [2, 20])
def test_a_loaded_normaliser_goes_on_as_the_saved_one_does(saved_at):
    values = np.float32(noise(40, 3, 2) * [1, 0])
    saved, loaded = fitted(values[:saved_at].reshape(-1, 2), rows=3), ObservationNormalizer(2, True)
    loaded.load_state_dict(saved.state_dict())
    for batch in values[saved_at:]:
        saved.update([batch])
        loaded.update([batch])
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("enabled", "clip"), [(True, 100), (True, 5), (False, 100)])
def test_the_exported_graph_normalises_alike(enabled, clip):
    settings = {"hidden_sizes": [], "normalize_observations": enabled}
    policy = make_algorithm("ppo", vector_spec(), **settings).policy
    policy.encoder.normalizer.clip.fill_(clip)
    set_linear(policy.actor.head, [0.01], [0.0])
    seen = np.float32([0, 3, -5, 5.5, -20, 99, 1e9, -3e38])[:, None]
    session = open_session(build_model(policy, vector_spec()))
    exported = run_model(session, {"obs_0": seen})["deterministic_continuous_actions"]
    expected = policy.act((seen,), np.zeros((8, 0), bool), explore=False).continuous
    np.testing.assert_allclose(exported, expected, atol=1e-6)


def test_a_stray_pixel_gives_a_finite_action():
    policy = make_algorithm("ppo", Spec((Sensor("grid", (1, 4, 4)),), 1)).policy
    seen = np.full((1, 1, 4, 4), 3e38, np.float32)
    assert abs(policy.act((seen,), np.zeros((1, 0), bool), explore=False).continuous) < 1


@pytest.mark.parametrize("name", ["sac", "ppo"])
def test_a_warning_names_the_behaviour_the_sensor_and_the_value(name, caplog):
    sensors = Sensor("speed", (2,)), Sensor("rays", (3,)), Sensor("rows", (2, 2), role="entities")
    plain = make_algorithm(name, Spec(sensors, 1))
    algorithm = type(plain)(dataclasses.replace(plain.context, behavior="Car"), plain.settings)
    for step in range(9):
        seen = [np.ones((4, *sensor.shape), np.float32) for sensor in sensors]
        seen[1][2, 1] = 1e9 if step == 0 else 50 * (step == 7)  # the 50 is merely rare
        seen[2][0, 1, 1] = -2e5 if step == 8 else 1
        algorithm.update_normalizers(seen)
    assert [line.partition(", far")[0] for line in caplog.messages] == [
        "Behaviour 'Car': observation 1 ('rays') is 1e+09 at index 1",
        "Behaviour 'Car': observation 2 ('rows') is -200000 at index 1",
    ]


def test_a_stray_observation_in_a_later_rollout_is_told_from_the_rest(caplog):
    def rule(state, action):
        return 1e9 if next(clock) == 200 else np.sin(state + 1 + action[0]), 0, False, False

    clock = iter(range(1000))
    normalizer = train_on_probe("ppo", rule, rounds=70).policy.encoder.normalizer
    assert 1 < normalizer.scale.item() < 10
    assert "is 1e+09 at index 0" in caplog.text


@pytest.mark.parametrize("size", [1e-9, 1, 1e25])
def test_scaled_rewards_do_not_depend_on_their_unit(size):
    scaler, rewards = RewardScaler(SACSettings(gamma=0.8)), np.float32([3, -4, 0, 0]) * size
    assert scaler.scale == 1
    for _ in range(5):
        scaler.update_limit(rewards)
    scaler.update(rewards)
    assert scaler.scale * size == approx(0.6 / 2.5, rel=1e-5)  # √(1 − γ²) / RMS


@pytest.mark.parametrize("when", [1, 30])
@pytest.mark.parametrize(("usual", "stray"), [(1, 1e9), (1, -3e38), (1, 1e4), (1e-4, 1e4)])
def test_one_stray_reward_changes_neither_the_scale_nor_a_target_much(usual, stray, when, caplog):
    rewards = np.full((60, AGENTS), usual, float)
    rewards[when, 3] = stray
    algorithm = feed(make_algorithm("sac", vector_spec(), normalize_rewards=True), rewards)
    assert algorithm.reward_scaler.scale * usual == approx(0.6, rel=0.05)
    largest = max(np.abs(learned_rewards(algorithm)).max() for _ in range(100))
    assert largest == approx(6, rel=0.05)
    assert f"a reward is {stray:g}" in caplog.text


def test_a_goal_counts_in_full_at_once_and_for_as_long_as_it_may_yet_recur():
    rewards = np.full((13, 1000), 0.01)
    rewards[7, 0] = 100
    scaler, limits, scales = RewardScaler(SACSettings(gamma=0.8)), [], []
    for earned in [*rewards, *rewards[:7]]:
        assert scaler.update_limit(earned) is None
        scaler.update(earned)
        limits.append(scaler.limit)
        scales.append(scaler.scale)
    assert limits[6:] == approx([0.1] + [100] * 11 + [0.1] * 2)
    assert (scales[9], scales[-1]) == approx((0.6, 60), rel=1e-3)  # √(1 − γ²) / RMS


def test_a_large_reward_that_recurs_counts_in_full_and_so_do_its_first_occurrences():
    rewards = np.full((60, 2), 0.01)
    rewards[[10, 30, 50], 0] = 9000, 8000, 7000
    algorithm = feed(make_algorithm("sac", vector_spec()), rewards)
    drawn = np.concatenate([learned_rewards(algorithm) for _ in range(20)])
    assert np.unique(drawn) == approx([0.01, 7000, 8000, 9000])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "ppo"])
def test_learning_survives_a_stray_reward_and_a_stray_observation(name):
    def rule(state, action):
        step = next(clock)
        return 1e9 if step == 150 else 0, 1e9 if step == 120 else -abs(action[0] - 0.5), False, True

    clock = iter(range(10_000))
    settings = {"normalize_rewards": True, "normalize_observations": False, "gamma": 0.3}
    algorithm = train_on_probe(name, rule, rounds=300, **settings)
    assert best_action(algorithm, 0) == approx(0.5, abs=0.2)


@pytest.mark.parametrize(("every", "status"), [(1000, "finished"), (2, "solved")])
def test_a_huge_reward_reaches_a_target_only_if_it_recurs(every, status, scene, caplog):
    episodes = itertools.count(-20)
    scene["A"] = Behavior(reward=lambda turn: 0.1 if next(episodes) % every else 1e5)
    assert unity_rl.train(config(max_steps=600, target_return=5))["status"] == status
    assert "Behaviour 'A': a reward is 100000" in caplog.text


@pytest.mark.parametrize("name", sorted(ALGORITHMS.keys() - {"poca"}))
def test_a_critic_follows_a_changed_reward_scale(name):
    spec = vector_spec(1, 0, (2,)) if name in ("dqn", "softq") else vector_spec()
    source = make_algorithm(name, spec, reward_scale=2, temperature=1e-9) if name == "sac" else None
    source = source or make_algorithm(name, spec, reward_scale=2)
    source.reward_scaler.update(np.float32([1]))
    algorithm = type(source)(
        source.context, source.settings.model_copy(update={"reward_scale": 20})
    )
    algorithm.load_weights(source.state_dict())
    seen = [np.float32([[1], [-2]])], np.zeros((2, sum(spec.discrete_branches)), bool)
    assert algorithm.estimate_values(*seen) == approx(10 * source.estimate_values(*seen), abs=1e-4)


@pytest.mark.parametrize(
    ("before", "after", "rewards", "values"),
    [
        ({}, {"reward_scale": 10}, [10, 70], 10),
        ({"reward_scale": 0}, {"reward_scale": 1}, [1, 7], 1),
        ({"reward_clip": 1}, {"reward_clip": None}, [1, 7], 1),
        ({}, {"normalize_rewards": True}, [0.12, 0.84], 0.12),  # √(1 − γ²) / RMS
        ({"normalize_rewards": True}, {"reward_scale": 10}, [0.12, 0.84], 1),
        ({"normalize_rewards": True}, {"reward_clip": 1}, [0.6], 1),
    ],
)
def test_changed_reward_settings_apply_to_all_of_replay(before, after, rewards, values):
    source = feed(make_algorithm("ddpg", vector_spec(), **before), np.tile([1, 7], (20, 1)))
    algorithm = resumed(source, **after)
    assert np.unique(learned_rewards(algorithm)) == approx(rewards)
    for critics in (lambda each: each.critics, lambda each: each.target_critics.network):
        old, new = (critics(each)(torch.ones(1, 2)).item() for each in (source, algorithm))
        assert new == approx(values * old, abs=1e-5)


@pytest.mark.parametrize(("scale", "steps"), [(1, 1), (0.01, 0)])
def test_optimisers_forget_gradients_in_other_units(scale, steps):
    source = feed(make_algorithm("ddpg", vector_spec()), np.tile([1, 7], (20, 1)))
    source.learn(source.sample())
    state = resumed(source, reward_scale=scale).optimizers["critic_optimizer"].state_dict()
    assert (state["steps"][0].item(), state["squares"][0].any().item()) == (steps, bool(steps))


@pytest.fixture(scope="module")
def earned():
    return np.random.default_rng(0).uniform(0.5, 1.5, (200, AGENTS))


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_a_game_with_rewards_in_other_units_is_noticed_on_resume(earned, unit, normalize, caplog):
    settings = {"normalize_rewards": normalize, "replay_size": 10_000}
    source = feed(make_algorithm("ddpg", vector_spec(), **settings), earned)
    algorithm = feed(resumed(source), unit * earned[:80])
    old, new = learned_rewards(source), learned_rewards(algorithm)
    ratio = 1 if normalize else unit
    assert new.mean() / old.mean() == approx(ratio, rel=0.15)
    assert new.max() / new.min() < 3
    old, new = (each.critics(torch.ones(1, 2)).item() for each in (source, algorithm))
    assert new / old == approx(ratio, rel=0.05)
    assert algorithm.replay.transition_count == AGENTS * (79 + 199 * (unit == 1))
    assert ("times as large" in caplog.text) == (unit != 1)
    assert resumed(algorithm).replay.transition_count == algorithm.replay.transition_count


def test_more_successes_are_not_taken_for_other_units(earned, caplog):
    source = feed(make_algorithm("ppo", vector_spec()), earned * (earned > 1.48))
    feed(resumed(source), earned[:80])
    assert not caplog.records


def test_released_weights_keep_their_clip_and_ignore_a_constant_input():
    policy = load_policy(load_checkpoint(STORED / "sac_reacher/Reacher/checkpoint-100.pt"))
    normalizer = policy.encoder.normalizer
    shifted = read(normalizer, [normalizer.mean.numpy() + 1e4])[0]
    assert shifted.tolist() == [0 if column in (27, 29, 30, 31) else 5 for column in range(33)]


@pytest.mark.parametrize(
    ("changes", "is_kept"), [({"reward_scale": 1}, True), ({"reward_clip": None}, False)]
)
def test_released_replay_is_converted_or_left_out(changes, is_kept):
    folder = Path(shutil.copytree(STORED / "sac_reacher/Reacher", "Reacher"))
    checkpoint = load_checkpoint(folder / "checkpoint-100.pt")
    files, experience = ReplayFiles(folder), checkpoint.experience
    context = make_algorithm("sac", checkpoint.spec).context
    # The run got no reward, so one step gets its reward_clip of 0.03 times its scale of 10.
    ((_, rows),) = files.read(range(*experience["rows"]))
    rows["rewards"][-1] = 0.3
    files.write(range(*experience["rows"]), rows)
    for _ in range(2):  # the second resume reads the same files
        algorithm = ALGORITHMS["sac"](context, checkpoint.settings.model_copy(update=changes))
        algorithm.load_state_dict(checkpoint.algorithm)
        assert algorithm.load_experience(experience, files.read) == 0
        assert algorithm.replay.rewards.max(initial=0) == approx(0.03 * is_kept)
        experience = algorithm.experience_state()

from collections import Counter

import numpy as np
import pytest
from reference_tracker import as_rows, irregular_batches
from support import track, vector_spec

from unity_rl.buffers.replay import ReplayBuffer, SumTree
from unity_rl.rollout.tracker import Tracker
from unity_rl.tape import map_tensors
from unity_rl.types import Sensor, Spec


def filled(batches, capacity=100, **options):
    tracker, replay = (
        Tracker(vector_spec()),
        ReplayBuffer(vector_spec(), capacity, seed=0, **options),
    )
    for entries in batches:
        replay.add(track(tracker, entries)[0])
    return replay


def as_arrays(batch):
    return map_tensors(lambda tensor: tensor.numpy(), batch)


def sampled(replay, n_step, gamma, count=200):
    sample = replay.sample(count, n_step, gamma)
    columns = (
        sample.observations[0][:, 0],
        sample.continuous_actions[:, 0],
        sample.rewards,
        gamma**sample.steps * ~sample.terminated,
        sample.next_observations[0][:, 0],
    )
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("terminal", {(1, -1, 2, 0.25, 3), (2, -2, 4, 0, 4), (3, -3, 4, 0, 4)}),
        ("truncated", {(1, -1, 2, 0.25, 3), (2, -2, 4, 0.25, 4), (3, -3, 4, 0.5, 4)}),
        (None, {(1, -1, 2, 0.25, 3), (2, -2, 4, 0.25, 4), (3, -3, 4, 0.5, 4)}),
    ],
)
def test_two_step_returns_by_hand(ending, expected):
    entries = [(0, 1, 0, None), (0, 2, 1, None), (0, 3, 2, None), (0, 4, 4, ending)]
    assert set(sampled(filled([entry] for entry in entries), n_step=2, gamma=0.5)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [2, 17, 200, 100_000])
@pytest.mark.parametrize(("seed", "exponent"), [(0, None), (1, None), (2, 0.6), (3, 1.0)])
def test_samples_follow_one_episode_however_often_the_ring_wraps(seed, exponent, capacity):
    tracker, replay = Tracker(vector_spec()), ReplayBuffer(vector_spec(), capacity, seed, exponent)
    outcome = {}
    for entries in irregular_batches(seed, batches=60):
        transitions = track(tracker, entries)[0]
        replay.add(transitions)
        for _, _, (before,), _, reward, (after,), terminated, _ in as_rows(transitions):
            outcome[before] = (reward, after, terminated)
        if not outcome:
            continue
        for start, action, rewards, discount, end in sampled(replay, 3, 0.5, count=20):
            assert action == -start
            # A chain is cut short only where the ring has had to store a link's start anew.
            possible, total, weight, at = [], 0, 1, start
            while at in outcome and len(possible) < 3:
                reward, at, terminated = outcome[at]
                total, weight = total + weight * reward, weight * 0.5
                possible.append((total, 0 if terminated else weight, at))
            assert (rewards, discount, end) in possible[-1 if capacity == 100_000 else 0 :]
    assert 0 < replay.transition_count <= min(capacity, len(outcome))


def numbered_episodes(seed, rounds):
    """Five agents. An observation, and the reward for reaching it, is 100 × episode + step."""
    random, states = np.random.default_rng(seed), np.arange(5) * 100
    for _ in range(rounds):
        entries = []
        for key in np.flatnonzero(random.random(5) < 0.8):
            states[key] += 1
            if states[key] % 100 > 60 or random.random() < 0.05:
                ending = ("terminal", "truncated")[states[key] % 2]
                entries.append((key, states[key], states[key], ending))
                states[key] = (states.max() // 100 + 1) * 100
            entries.append((key, states[key], states[key], None))
        if entries:
            yield entries


@pytest.mark.slow
@pytest.mark.parametrize("n_step", [1, 3, 20])
def test_sequences_are_consecutive_steps_of_one_episode_however_often_the_ring_wraps(n_step):
    tracker, replay = Tracker(vector_spec()), ReplayBuffer(vector_spec(), 1010, seed=0)
    terminal, lengths = set(), set()
    for index, entries in enumerate(numbered_episodes(n_step, 1000)):
        replay.add(track(tracker, entries)[0])
        terminal |= {state for _, state, _, ending in entries if ending == "terminal"}
        if index % 20 != 5:
            continue
        sample = as_arrays(replay.sample_sequences(64, 16, n_step, 0.5))
        begins = sample.windows.starts.flatten()[sample.windows.places]
        states = sample.observations[0][:, 0]
        assert (len(states), begins[0]) == (64, True)
        assert np.array_equal(sample.continuous_actions[:, 0], -states)
        expected = []
        for run in np.split(states.astype(int), np.flatnonzero(begins)[1:]):
            assert (np.diff(run) == 1).all()
            lengths.add(len(run))
            for state in run:
                span = min(n_step, run[-1] + 1 - state)
                total = sum(0.5**k * (state + k + 1) for k in range(span))
                expected.append((span, total, state + span in terminal))
        actual = np.column_stack([sample.steps, sample.rewards, sample.terminated])
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
        assert np.array_equal(sample.next_observations[0][:, 0], states + sample.steps)
    assert (min(lengths), max(lengths), replay.held.start > 3000) == (1, 16, True)


def test_sequences_do_not_neglect_an_episodes_first_steps():
    replay = filled([(0, value, 0, None)] for value in range(21))
    counts = np.bincount(replay.sample_sequences(40_000, 8, 1, 0.9).rows)
    weights = np.array([*range(8, 16), *[8] * 12])
    assert counts == pytest.approx(40_000 * weights / weights.sum(), rel=0.12)


@pytest.mark.parametrize("n_step", [1, 4])
@pytest.mark.parametrize("in_sequences", [False, True])
def test_the_steps_within_a_return_are_those_that_it_sums(in_sequences, n_step):
    replay = filled(numbered_episodes(0, 100), capacity=200)
    if in_sequences:
        sample = replay.sample_sequences(300, 6, n_step, 0.5)
    else:
        sample = replay.sample(300, n_step, 0.5)
    steps, counted = replay.steps_within(sample, n_step)
    steps = as_arrays(steps)
    before, after = (each[0][:, 0] for each in (steps.observations, steps.next_observations))
    assert np.array_equal(after, before + 1)
    assert np.array_equal(steps.continuous_actions[:, 0], -before)
    spans = zip(sample.observations[0][:, 0], sample.next_observations[0][:, 0], strict=True)
    for column, (first, last) in enumerate(spans):
        states = before.reshape(n_step, -1)[counted[:, column], column]
        assert states.tolist() == list(range(int(first), int(last)))
    assert set(counted.sum(axis=0)) == set(range(1, n_step + 1))


def test_sampling_is_uniform_over_transitions():
    long_episode = [[(0, value, 0, None)] for value in range(6)]
    short_episodes = [[(1, value, 0, None), (1, -1, 0, "terminal")] for value in range(10, 15)]
    replay = filled(long_episode + short_episodes)
    counts = Counter(row[0] for row in sampled(replay, 1, 0.9, count=20_000))
    assert len(counts) == replay.transition_count == 10
    assert all(1850 < count < 2150 for count in counts.values())


def test_prioritised_sampling_and_its_weights():
    replay = filled(([(0, value, 0, None)] for value in range(4)), priority_exponent=0.5)
    replay.prioritize(np.arange(3), np.float32([1, -4, 25]))
    counts = np.bincount(replay.sample(8000, 1, 0.9).rows)
    assert counts.tolist() == pytest.approx([1000, 2000, 5000], abs=3)
    weights = replay.importance_weights(np.arange(3), beta=0.5)
    assert weights.tolist() == pytest.approx([1, 2**-0.5, 5**-0.5], rel=1e-3)


def test_a_new_transition_gets_the_highest_priority_so_far():
    tracker, replay = (
        Tracker(vector_spec()),
        ReplayBuffer(vector_spec(), 100, 0, priority_exponent=1),
    )
    for value in range(4):
        if value == 3:
            replay.prioritize(np.arange(2), np.float32([9, 2]))
        replay.add(track(tracker, [(0, value, 0, None)])[0])
    counts = np.bincount(replay.sample(2000, 1, 0.9).rows)
    assert counts.tolist() == pytest.approx([900, 200, 900], abs=3)


@pytest.mark.parametrize("capacity", [1, 16, 17, 5000])
def test_a_sum_tree_draws_in_proportion_and_never_a_zero(capacity):
    random = np.random.default_rng(capacity)
    tree, priorities = SumTree(capacity), np.zeros(capacity)
    for _ in range(30):
        rows = np.unique(random.integers(capacity, size=40))
        values = 10 ** random.uniform(-9, 9, len(rows)) * (random.random(len(rows)) < 0.7)
        values[0] += 1e-9
        tree[rows] = priorities[rows] = values
        counts = np.bincount(tree.draw(500, random), minlength=capacity)
        assert not counts[priorities == 0].any()
        assert np.abs(counts - 500 * priorities / priorities.sum()).max() < 2


def test_each_observation_takes_one_row_and_the_oldest_go_first():
    replay = filled(([(0, value, 0, None)] for value in range(50)), capacity=10)
    assert {row[0] for row in sampled(replay, 1, 0.9)} == set(range(40, 49))


def test_a_batch_with_no_transitions_adds_nothing():
    assert filled([[(0, np.float32(1), 0, None)]]).transition_count == 0


@pytest.mark.parametrize(("before", "now"), [("uint8", "float32"), ("float32", "uint8")])
def test_replay_follows_a_camera_whose_compression_is_changed(before, now):
    pixels = {"uint8": [0, 51, 255], "float32": [0, 0.2, 1]}
    old, new = (
        ReplayBuffer(Spec((Sensor("Eye", (1, 1, 3), each),), 1), 8, 0) for each in (before, now)
    )
    part = old.copy_rows(range(1))
    part["sensor_0"][:] = pixels[before]
    assert new.restore(range(1), [(0, part)], None) == 0
    np.testing.assert_allclose(new.observations[0][0].ravel(), pixels[now], rtol=1e-6)

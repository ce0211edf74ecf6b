import numpy as np
import pytest
from reference_tracker import ReferenceTracker, as_rows, irregular_batches
from support import make_steps, track, vector_spec

from unity_rl.rollout.tracker import Tracker


@pytest.fixture
def tracker():
    return Tracker(vector_spec())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_irregular_agents_give_the_reference_transitions(seed, tracker):
    reference = ReferenceTracker()
    for entries in irregular_batches(seed):
        transitions, episodes = track(tracker, entries)
        actions = [[-observation[0]] for _, observation, _, ending in entries if not ending]
        expected, expected_episodes = reference.feed(entries, actions)
        assert as_rows(transitions) == expected
        assert [(episode.total_reward, episode.length) for episode in episodes] == expected_episodes
    assert tracker.slots.capacity - len(tracker.slots.free) == len(reference.open)


def test_an_ending_and_a_decision_in_one_message(tracker):
    track(tracker, [(5, 1, 99, None)])  # a first entry's reward is not the policy's
    transitions, (episode,) = track(tracker, [(5, 2, 0.5, "truncated"), (5, 3, 99, None)])
    assert as_rows(transitions) == [(0, -1, [1], [-1], 0.5, [2], False, True)]
    assert (episode.total_reward, episode.length) == (0.5, 1)
    transitions, _ = track(tracker, [(5, 4, 0.25, "terminal")])
    assert as_rows(transitions) == [(1, -1, [3], [-3], 0.25, [4], True, False)]


def test_the_ending_of_an_unknown_agent_is_no_episode(tracker):
    transitions, episodes = track(tracker, [(9, 1, 1, "terminal")])
    assert (len(transitions), episodes) == (0, [])


@pytest.mark.slow
def test_state_stays_bounded_when_ids_change_every_episode(tracker):
    for key in range(3000):
        track(tracker, [(key - 1, 0, 0, "terminal"), (key, 0, 0, None)])
    assert tracker.slots.capacity == 32


@pytest.mark.slow
def test_agents_that_vanish_are_forgotten_and_slow_ones_are_kept(tracker, monkeypatch):
    monkeypatch.setattr("unity_rl.rollout.tracker.MAX_SILENT_BATCHES", 100)
    slow_transitions = 0
    for batch in range(1500):
        vanishing = [(10 * batch + agent + 1, 0, 0, None) for agent in range(10)]
        slow = [(0, 0, 0, None)] if batch % 60 == 0 else []
        slow_transitions += len(track(tracker, vanishing + slow)[0])
    assert tracker.slots.capacity <= 4096  # of 15,000 ids
    assert slow_transitions == 24


def test_a_small_scene_never_forgets_an_agent(tracker, monkeypatch):
    monkeypatch.setattr("unity_rl.rollout.tracker.MAX_SILENT_BATCHES", 10)
    track(tracker, [(1, 7, 0, None)])
    for _ in range(200):
        track(tracker, [(2, 0, 0, None)])
    transitions, _ = track(tracker, [(1, 8, 1, "terminal")])
    assert transitions.observations[0].tolist() == [[7]]


def test_a_fault_drops_the_rest_of_that_episode_alone(tracker):
    track(tracker, [(1, 1, 0, None), (2, 10, 0, None)])
    seen, episodes = [], []
    for entries, faulty in [
        ([(1, np.nan, 1, None), (2, 11, 1, None)], [True, False]),
        ([(1, 3, 1, None), (2, 12, 1, None)], [False, False]),
        ([(1, 4, 1, "terminal"), (1, 5, 0, None), (2, 13, 1, "terminal")], [False] * 3),
        ([(1, 6, 2, "terminal")], [False]),
    ]:
        transitions, finished = track(tracker, entries, np.array(faulty))
        seen += transitions.next_observations[0].ravel().tolist()
        episodes += finished
    assert seen == [11, 12, 13, 6]
    assert [episode.total_reward for episode in episodes] == [3, 2]


def test_an_endless_episode_is_learned_from_again_after_a_fault(tracker, monkeypatch):
    monkeypatch.setattr("unity_rl.rollout.tracker.SKIPPED_ENTRIES", 3)
    track(tracker, [(1, np.inf, 0, None)], np.array([True]))
    batches = [track(tracker, [(1, value, 0, None)])[0] for value in range(5)]
    assert [len(batch) for batch in batches] == [0, 0, 0, 1, 1]
    assert as_rows(batches[3])[0][:3] == (0, -1, [2])


def test_noise_follows_the_agent_and_is_cleared_by_its_ending(tracker):
    entries = [(1, 0, 0, None), (2, 0, 0, None)]
    track(tracker, entries)
    tracker.slots.noise[tracker.match(make_steps(entries)), 0] = [10, 20]
    slots = tracker.match(make_steps([(2, 0, 0, None), (1, 0, 0, "terminal"), (1, 0, 0, None)]))
    assert tracker.slots.noise[slots[[0, 2]], 0].tolist() == [20, 0]

"""NaN and infinity from a player or from the policy."""

import numpy as np
import pytest
import torch
from support import make_steps, player_notes, read_summary, vector_spec

import unity_rl
from unity_rl.rollout.collector import FaultMonitor
from unity_rl.storage.checkpoints import load_checkpoint

SCENE = "--observations 47 --actions 4 --reward 1"


def assert_all_finite(observed, run):
    for batch in observed:
        for array in (*batch.observations, *batch.next_observations, batch.rewards):
            assert np.isfinite(array).all()
    assert np.isfinite([line["actions"] for line in player_notes(run)[1]]).all()
    (path,) = run.glob("Fake/*.pt")
    policy = load_checkpoint(path).algorithm["policy"]
    assert all(value.isfinite().all() for value in policy.values() if torch.is_tensor(value))


@pytest.mark.parametrize(
    ("failure", "fault"),
    [
        ("nan", "observation 0 ('Eyes') is NaN at index 5"),
        ("inf", "observation 0 ('Eyes') is infinite at index 5"),
        ("nan-reward", "the reward is NaN"),
    ],
)
def test_one_bad_value_costs_one_episode(failure, fault, train_fake, run, observed, caplog):
    summary = train_fake(f"{SCENE} --fail {failure} --at 303", max_steps=4 * 401)
    assert f"Behaviour 'Fake', agent 2 of player 0: {fault}" in caplog.text
    assert summary["behaviors"]["Fake"]["episodes"] == 4 * 40 - 1
    assert summary["behaviors"]["Fake"]["mean_return"] == 10
    assert sum(map(len, observed)) == 4 * 400 - 8
    assert_all_finite(observed, run)


def test_bad_values_that_keep_coming_save_and_stop(train_fake, run, observed):
    with pytest.raises(unity_rl.RunError, match=r"agent 2.*index 5.*keep coming"):
        train_fake(f"{SCENE} --fail nan --at 30 --every 1", max_steps=10**6)
    assert read_summary(run)["status"] == "failed"
    assert_all_finite(observed, run)


@pytest.mark.slow
def test_a_value_that_stays_bad_until_its_episode_ends_is_one_fault():
    monitor = FaultMonitor("A", vector_spec())
    good, bad = make_steps([(0, 0, 0, None)]), make_steps([(0, 0, 0, None), (1, np.nan, 0, None)])
    for _ in range(4):  # two in any window
        for step in range(900):
            assert monitor.check(bad, np.array([False, step > 0]).copy).tolist() == [False, True]
        assert all(monitor.check(good, np.array([False]).copy) is None for _ in range(9000))


@pytest.mark.parametrize(("new_episodes", "batches"), [(True, 20), (False, 2000)])
def test_frequent_or_endless_faults_stop_the_run(new_episodes, batches):
    monitor, bad = FaultMonitor("A", vector_spec()), make_steps([(1, 0, np.inf, None)])
    for _ in range(batches - 1):
        monitor.check(bad, np.array([not new_episodes]).copy)
    with pytest.raises(unity_rl.RunError, match="the reward is infinite"):
        monitor.check(bad, np.array([not new_episodes]).copy)


def test_a_diverged_policy_is_blamed_and_nothing_bad_is_sent_or_saved(train_fake, run):
    with pytest.raises(unity_rl.RunError, match=r"algorithm\.learning_rate"):
        train_fake(overrides={"algorithm.learning_rate": 1e30, "checkpoint_interval": 40})
    assert np.isfinite([line["actions"] for line in player_notes(run)[1]]).all()
    assert [path.name for path in run.glob("Fake/*.pt")] == ["checkpoint-40.pt"]
    assert_all_finite([], run)

"""An agent that leaves its group is credited with what the group earns later."""

import dataclasses

import numpy as np
import pytest
from probes import make_algorithm
from support import make_steps, vector_spec

import unity_rl
from unity_rl.rollout.group_credit import GroupCredit
from unity_rl.rollout.tracker import Tracker
from unity_rl.rollout.transitions import Transitions
from unity_rl.types import Actions

END = "terminal"


def play(*exchanges, groups={}):  # noqa: B006
    """Each entry is (agent, group reward, ending), and observes its exchange's number."""
    tracker = Tracker(vector_spec(), tracks_groups=True)
    for number, entries in enumerate(exchanges):
        steps = make_steps([(agent, 10 * agent + number, 0, end) for agent, _, end in entries])
        steps = dataclasses.replace(
            steps,
            group_ids=np.int32([groups.get(agent, 1) for agent, _, _ in entries]),
            group_rewards=np.float32([reward for _, reward, _ in entries]),
        )
        actions = Actions.zeros(steps.decision_count, vector_spec())
        yield tracker.record(steps, tracker.match(steps), actions, None)[0]


def last_rewards(batches):
    """By final observation."""
    credit = GroupCredit()
    stored = Transitions.concatenate([part for each in batches for part in credit.add(each, 0.5)])
    assert len(set(stored.numbers)) == len(stored)
    ends = stored[stored.terminated]
    return dict(zip(ends.next_observations[0][:, 0].tolist(), ends.rewards.tolist(), strict=True))


def deciding(*agents, reward=0):
    return [(agent, reward, None) for agent in agents]


SACRIFICE = [
    deciding(1, 2, 3),
    [(1, 1, END)],  # between decisions, and with a reward that the others report later
    deciding(2, 3, reward=3),
    deciding(2, 3, reward=4),
    [(2, 8, END), (3, 8, END), *deciding(1, 2, 3)],
    deciding(1, 2, 3, reward=100),
]


@pytest.mark.parametrize("is_one_batch", [False, True])
def test_later_rewards_count_once_with_their_discount_until_the_episode_ends(is_one_batch):
    batches = list(play(*SACRIFICE))
    rewards = last_rewards([Transitions.concatenate(batches)] if is_one_batch else batches)
    assert rewards == {11: 3 + 4 / 2 + 8 / 4, 24: 8, 34: 8}


def test_other_groups_and_agents_in_none_play_no_part():
    exchanges = [
        deciding(1, 2, 3),
        [(1, 1, END), (3, 2, END), *deciding(1, 2, 3)],
        deciding(1, 2, 3, reward=5),
    ]
    assert last_rewards(play(*exchanges, groups={2: 2, 3: 0})) == {11: 1, 31: 2}


def test_an_agent_that_comes_back_among_endless_teammates_is_not_held_for_ever():
    exchanges = [deciding(1, 2), [(1, 0, END), *deciding(1, 2)], *[deciding(1, 2, reward=1)] * 8]
    assert last_rewards(play(*exchanges)) == {11: pytest.approx(1, abs=0.02)}


@pytest.mark.parametrize(
    ("teammate", "silence", "expected"),
    [([(2, 8, END)], 16, {11: 8 / 2, 22: 8}), ([], 16, {}), ([], 2000, {11: 0})],
)
def test_a_group_that_never_comes_back_is_not_waited_for(teammate, silence, expected):
    exchanges = [deciding(1, 2, 3), [(1, 0, END), *deciding(2, 3)], teammate + deciding(3)]
    exchanges += [deciding(3)] * silence
    assert last_rewards(play(*exchanges, groups={3: 2})) == expected


@pytest.mark.parametrize("is_one_batch", [False, True])
def test_replay_links_a_late_ending_to_its_episode(is_one_batch):
    algorithm = make_algorithm("sac", vector_spec(), group_credit=True, gamma=0.5, n_step=9)
    assert algorithm.controller().tracks_groups
    batches = list(play(*SACRIFICE))
    for batch in [Transitions.concatenate(batches)] if is_one_batch else batches:
        algorithm.observe(batch)
    batch = algorithm.replay.sample(200, 9, 0.5)
    returns = dict(zip(batch.observations[0][:, 0].tolist(), batch.rewards.tolist(), strict=True))
    assert [returns[start] for start in (10, 20, 30, 22, 24)] == [7, 7, 7, 8, 100]


@pytest.mark.slow
def test_softq_learns_a_sacrifice_with_it_and_not_without():
    def score(is_on):
        changes = {"algorithm.group_credit": is_on, "algorithm.hidden_sizes": [32]}
        unity_rl.train(
            "softq", env="standin:gate", max_steps=12_000, seed=0, overrides=changes, force=True
        )
        result = unity_rl.evaluate("results/softq", deterministic=True)
        return result["behaviors"]["Gate"]["score"]

    assert score(True) > score(False) + 0.5

"""Who an agent's teammates are, what its rewards are, and what the group's critic may know."""

import dataclasses

import numpy as np
import pytest
import torch
from probes import make_algorithm
from reference_tracker import irregular_batches
from support import make_steps, vector_spec
from unity.test_wire import RESET, exchanges, recorded_actions

from unity_rl.buffers.sequences import find_teammates, successor_rows
from unity_rl.models.value_networks import GroupCritic
from unity_rl.rollout.tracker import Tracker
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import POCASettings
from unity_rl.tape import FastStep
from unity_rl.types import Actions, Sensor, Spec
from unity_rl.unity import codec

END, CUT = "terminal", "truncated"


def group_steps(entries, group_of=lambda key: 1):
    """From (key, observation, own reward, the group's reward, ending)."""
    return dataclasses.replace(
        make_steps([(key, seen, own, ending) for key, seen, own, _, ending in entries]),
        group_ids=np.int32([group_of(entry[0]) for entry in entries]),
        group_rewards=np.float32([entry[3] for entry in entries]),
    )


def rollout_of(batches, **options):
    tracker, parts = Tracker(vector_spec(), tracks_groups=True), []
    for entries in batches:
        steps = group_steps(entries, **options)
        actions = Actions.zeros(steps.decision_count, vector_spec())
        parts.append(tracker.record(steps, tracker.match(steps), actions)[0])
    return Transitions.concatenate(parts)


def returns(batches, gamma, gae_lambda=1):
    """By observation, under a critic whose V is the sum of its members' observations."""
    settings = {"gamma": gamma, "gae_lambda": gae_lambda}
    algorithm, rollout = make_algorithm("poca", vector_spec(), **settings), rollout_of(batches)

    def evaluate_groups(groups):
        values = (groups.observations[0].view(groups.present.shape) * groups.present).sum(dim=1)
        return values[:, None], values[:, None]

    algorithm.evaluate_groups = evaluate_groups
    found = algorithm.prepare(rollout).returns[:, 0].tolist()
    return dict(zip(rollout.observations[0][:, 0].tolist(), found, strict=True))


def assert_equals_a_plain_loop(rollout):
    groups, decided, heard, own = rollout.membership
    found = find_teammates(rollout)

    def was_in_force(row, other):
        same = row == other or groups[row] == groups[other] != 0
        return same and decided[row] <= decided[other] < max(heard[row], decided[row] + 1)

    for row, (itself, *mates) in enumerate(found.rows.tolist()):
        others = [other for other in range(len(rollout)) if other != row]
        assert itself == row
        assert sorted(each for each in mates if each >= 0) == [
            other for other in others if was_in_force(other, row)
        ]
        theirs = sum(own[other] for other in others if was_in_force(row, other))
        assert found.rewards[row] == pytest.approx(rollout.rewards[row] + theirs, abs=1e-5)

    ended = rollout.terminated | rollout.truncated
    assert (found.outcome_rows == np.arange(len(rollout)))[~ended].all()
    assert (found.rows == found.outcome_rows[:, None]).any(axis=1).all()
    following = successor_rows(rollout)[found.outcome_rows]
    # Time passes on the way to the teammate's next step, so no chain can run in a circle.
    inherited = ended & (following >= 0)
    assert (decided[following] > decided)[inherited].all()
    return found


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_teammates_of_ragged_decisions_equal_a_plain_loop(seed):
    batches = [
        [(key, seen, own, 0.5, ending) for key, seen, own, ending in entries]
        for entries in irregular_batches(seed, 10)
    ]
    assert_equals_a_plain_loop(rollout_of(batches, group_of=lambda key: key % 4))


@pytest.mark.slow
def test_teammates_in_unitys_own_traffic():
    reader, name, tracker, parts = codec.Codec(worker=0), "Team?team=0", None, []
    for request, reply, _ in exchanges("group"):
        if steps := reader.decode(request.unity_output).get(name):
            tracker = tracker or Tracker(reader.spec(name), tracks_groups=True)
            actions = recorded_actions(reply, name, reader.spec(name), steps.decision_count)
            parts.append(tracker.record(steps, tracker.match(steps), actions)[0])
        if tracker and reply.unity_input.rl_input.command == RESET:
            tracker.clear()
    rollout = Transitions.concatenate(parts)
    found = assert_equals_a_plain_loop(rollout)
    # One member is disabled for a while, and may come back before the others next decide.
    assert set((found.rows >= 0).sum(axis=1)) == {1, 2, 3}
    ended = rollout.terminated | rollout.truncated
    leavers = np.flatnonzero(ended & ~ended[found.outcome_rows])
    assert len(leavers) > 3
    assert rollout.terminated[leavers].all()
    assert (rollout.observations[1][leavers, 1] == 2).all()  # its number within its team


def test_a_leaver_gets_what_its_group_earns_later():
    batches = [
        [(0, 10, 0, 0, None), (1, 20, 0, 0, None)],
        [(0, 11, -1, 0, END)],
        [(1, 21, 0, 2, None)],
        [(1, 22, 0, 0, None)],
        [(1, 23, 0, 8, END)],
    ]
    assert returns(batches, gamma=0.5) == {10: -1 + 2 + 2, 20: -1 + 2 + 2, 21: 4, 22: 8}


def test_a_leaver_in_the_last_message_shares_the_groups_ending():
    batches = [
        [(0, 10, 0, 0, None), (1, 20, 0, 0, None)],
        [(0, 11, 0, 0, END), (1, 21, 0, 8, END)],
    ]
    assert returns(batches, gamma=0.5) == {10: 8, 20: 8}


@pytest.mark.parametrize(("ending", "value"), [(END, 0), (CUT, 21 + 31), (None, 21 + 31)])
def test_only_the_survivors_of_a_time_limit_or_an_open_episode_are_valued(ending, value):
    batches = [
        [(0, 10, 0, 0, None), (1, 20, 0, 0, None), (2, 30, 0, 0, None)],
        [(0, 11, 0, 0, END), (1, 21, 0, 1, ending), (2, 31, 0, 1, ending)],
    ]
    assert returns(batches, gamma=0.5) == dict.fromkeys([10, 20, 30], 1 + 0.5 * value)


@pytest.mark.parametrize("order", [1, -1])
def test_agents_that_take_turns_get_each_reward_once(order):
    batches = [
        [(0, 10, 0, 0, None)],
        [(1, 20, 0, 0, None)],
        [(0, 11, 1, 0, None)],
        [(1, 21, 2, 0, None)],
        [(0, 12, 4, 16, END), (1, 22, 8, 16, END)][::order],
    ]
    expected = {10: 1 + 2 + 4 + 8 + 16, 20: 2 + 4 + 8 + 16, 11: 4 + 8 + 16, 21: 8 + 16}
    assert returns(batches, gamma=1) == expected


def test_two_decisions_in_one_message_do_not_lead_to_each_other():
    batches = [[(0, 10, 0, 0, None), (0, 11, 0, 1, None), (0, 12, 0, 2, END)]]
    assert returns(batches, gamma=0.5) == {10: 1 + 1, 11: 2}


def test_a_leaver_between_its_teammates_decisions_gets_the_later_reward_too():
    batches = [
        [(1, 20, 0, 0, None)],
        [(0, 10, 0, 0, None)],
        [(1, 21, 0, 0, None)],
        [(0, 11, -1, 0, END)],
        [(1, 22, 0, 8, END)],
    ]
    assert returns(batches, gamma=1) == {10: 7, 20: 7, 21: 8}


def test_agents_without_a_group_are_on_their_own():
    batches = [[(key, key, key, 0, ending) for key in (1, 2)] for ending in (None, END)]
    found = find_teammates(rollout_of(batches, group_of=lambda key: 0))
    assert [each.tolist() for each in found] == [[[0], [1]], [1, 2], [0, 1]]


def test_a_saved_rollout_is_not_mixed_with_the_groups_of_the_resumed_run():
    rollout = rollout_of([[(key, 0, 1, 0, None) for key in range(2)]] * 3)
    original, resumed = (make_algorithm("poca", vector_spec()) for _ in range(2))
    original.observe(rollout)
    resumed.load_experience(original.experience_state(), read_rows=None)
    resumed.observe(rollout)
    found = find_teammates(resumed.rollout.transitions())
    assert found.rows.tolist() == [[row, row ^ 1] for row in range(8)]


def test_the_baseline_knows_every_action_but_the_agents_own():
    torch.manual_seed(0)
    critic, present = GroupCritic(3, 2, POCASettings()), torch.tensor([[1.0, 1, 0, 1]])
    given = torch.randn(1, 4, 3, requires_grad=True), torch.randn(1, 4, 2, requires_grad=True)

    def members_read(estimate):
        slopes = torch.autograd.grad(estimate.sum(), given, retain_graph=True)
        return [each[0].any(dim=1).int().tolist() for each in slopes]

    value, baseline = critic(*given, present)
    assert members_read(value) == [[1, 1, 0, 1], [0, 0, 0, 0]]
    assert members_read(baseline) == [[1, 1, 0, 1], [0, 1, 0, 1]]


def test_the_order_of_teammates_does_not_matter_but_their_number_does():
    torch.manual_seed(0)
    critic = GroupCritic(3, 2, POCASettings())
    given = torch.randn(5, 4, 3), torch.randn(5, 4, 2), torch.ones(5, 4)

    def judged(*order):
        return critic(*(each[:, order] for each in given))

    torch.testing.assert_close(judged(0, 3, 1, 2), judged(0, 1, 2, 3))
    torch.testing.assert_close(judged(2, 0, 3, 1)[0], judged(0, 1, 2, 3)[0])
    assert not torch.allclose(judged(2, 0, 3, 1)[1], judged(0, 1, 2, 3)[1], atol=1e-5)
    assert not torch.allclose(judged(0, 0)[0], judged(0)[0], atol=1e-3)


@pytest.mark.parametrize("architecture", ["standard", "mlagents"])
def test_teammates_share_a_batch_and_each_image_is_read_once(architecture):
    torch.manual_seed(0)
    spec = Spec((Sensor("grid", (2, 20, 20)),), 1, ())
    algorithm = make_algorithm("poca", spec, batch_size=6, architecture=architecture)
    entries = [(key, 0, 0, 0, None) for key in range(6)]
    steps = rollout_of([entries] * 5, group_of=lambda key: 1 + key % 2)
    images = (np.random.default_rng(0).random((24, 2, 20, 20), np.float32),)
    steps = dataclasses.replace(steps, observations=images, next_observations=images)
    drawn = []
    for batch in algorithm.minibatches(steps, algorithm.prepare(steps)):
        groups = batch.teammates
        (seen,) = groups.observations
        assert len(seen) == 6
        repeated = groups._replace(observations=[seen[groups.places]], places=None)
        assert torch.equal(repeated.observations[0][::3], batch.observations[0])
        torch.testing.assert_close(*map(algorithm.evaluate_groups, (groups, repeated)))
        drawn += batch.observations[0][:, 0, 0, 0].tolist()
    assert sorted(drawn) == sorted(images[0][:, 0, 0, 0]) and drawn != sorted(drawn)


def train_to_sacrifice(episodes, tape):
    """Agent 0 leaves at a price, and its choice decides what its group earns a step later."""
    torch.manual_seed(0)
    spec = vector_spec(1, 0, (2,))
    algorithm = make_algorithm("poca", spec, attention_size=8, actor_epochs=3, critic_epochs=3)
    algorithm.fast_step, tracker = FastStep(tape), Tracker(spec, tracks_groups=True)

    def play_round(entries):
        steps = group_steps(entries, group_of=lambda key: 1 + key // 2)
        steps = dataclasses.replace(steps, forbidden=np.zeros((len(steps), 2), bool))
        deciding = steps[~steps.ended]
        actions = algorithm.policy.act(deciding.observations, deciding.forbidden, explore=True)
        algorithm.observe(tracker.record(steps, tracker.match(steps), actions)[0])
        return actions.discrete[:, 0]

    leavers = range(0, 44, 2)
    for _ in range(episodes):
        chosen = play_round([(key, key % 2, 0, 0, None) for key in range(44)])
        left = [(key, 0, -0.3 * chosen[key], 0, END) for key in leavers]
        play_round(left + [(key + 1, 2, 0, 0, None) for key in leavers])
        play_round([(key + 1, 3, 0, chosen[key], END) for key in leavers])
        algorithm.update()
    return algorithm


@pytest.mark.slow
def test_an_agent_learns_to_give_itself_up_for_its_group_and_alike_on_tape():
    eager, taped = (train_to_sacrifice(15, tape) for tape in (False, True))
    torch.testing.assert_close(taped.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert taped.fast_step.tapes and taped.fast_step._recorded
    seen, allowed = (np.zeros((500, 1), np.float32),), np.zeros((500, 2), bool)
    assert eager.policy.act(seen, allowed, explore=True).discrete.mean() > 0.9

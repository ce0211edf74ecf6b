"""The LSTM, the windows that it is trained on, and the way of a state from acting to learning."""

import copy

import numpy as np
import pytest
import torch
from probes import Probe, make_algorithm, train_on_probe
from reference_tracker import irregular_batches
from support import track, vector_spec
from torch import nn
from torch.nn import functional

from unity_rl.buffers.rollout import shuffled_rows
from unity_rl.buffers.sequences import pack
from unity_rl.models.layers import Memory
from unity_rl.pools.gym import GymPool
from unity_rl.rollout.collector import Collector
from unity_rl.rollout.tracker import Tracker
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import MemorySettings

CPU = torch.device("cpu")
MEMORY = {"size": 8, "sequence_length": 8}


def random_begins(random, length):
    sizes = random.integers(1, length + 1, size=random.integers(1, 30))
    return np.concatenate([np.arange(size) == 0 for size in sizes])


def played(name, rounds=60, **settings):
    """Episodes of 3 and 19 steps, which count down to 0, without a gradient step."""
    torch.manual_seed(0)
    pool = GymPool("A", lambda: Probe(lambda s, a: (s - 1, 1.0, s == 1, False), (3, 19)), 3, 0)
    algorithm = make_algorithm(name, pool.specs["A"], memory=MEMORY, **settings)
    algorithm.policy.actor.head.reset_parameters()  # near zero, it would ignore its memory
    collector = Collector(pool, lambda *_: algorithm.controller())
    collector.reset()
    parts = [collector.collect()["A"].transitions for _ in range(rounds)]
    return algorithm, Transitions.concatenate(parts)


@torch.no_grad()
def test_a_step_equals_torchs_own():
    torch.manual_seed(0)
    ours, theirs = Memory(3, 10), nn.LSTMCell(5, 5)
    order = torch.arange(20).view(4, 5)[[0, 2, 3, 1]].flatten()
    theirs.weight_ih.copy_(ours.from_input.weight[order])
    theirs.bias_ih.copy_(ours.from_input.bias[order])
    theirs.weight_hh.copy_(ours.from_output.weight[order])
    theirs.bias_hh.zero_()
    state, pair = torch.zeros(4, 10), None
    for features in torch.randn(6, 4, 3):
        state = ours(features, state)
        pair = theirs(functional.silu(ours.embedding(features)), pair)
        torch.testing.assert_close(state, torch.cat(pair, dim=1))


@pytest.mark.slow
def test_packing_keeps_each_run_whole_in_a_shape_that_depends_only_on_the_count():
    random = np.random.default_rng(0)
    for length in random.integers(1, 12, size=300):
        begins = random_begins(random, length)
        rows, starts, places = (each.numpy() for each in pack(begins, length, CPU))
        assert rows.shape == starts.shape == pack(np.ones_like(begins), length, CPU).rows.shape
        assert rows.flatten()[places].tolist() == list(range(len(begins)))
        assert np.array_equal(starts.flatten()[places], begins)
        assert (np.diff(places)[~begins[1:]] == rows.shape[1]).all()
        assert np.delete(starts, places).all()


@pytest.mark.parametrize("length", [1, 2, 5, 8])
def test_windows_give_the_states_and_gradients_of_a_plain_loop(length):
    torch.manual_seed(length)
    memory, begins = Memory(3, 4).double(), random_begins(np.random.default_rng(length), length)
    features = torch.randn(len(begins), 3).double().requires_grad_()
    stored, weights = torch.randn(2, len(begins), 4).double()
    looped = []
    for row, is_first in enumerate(begins):
        looped.append(memory(features[[row]], stored[[row]] if is_first else looped[-1]))
    results = [
        (states, torch.autograd.grad((states * weights).sum(), [features, *memory.parameters()]))
        for states in (
            memory(features, stored, pack(begins, length, CPU)),
            torch.cat(looped),
        )
    ]
    torch.testing.assert_close(*results)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_an_epoch_draws_each_row_once_in_runs_of_one_episode(seed):
    tracker = Tracker(vector_spec())
    parts = [track(tracker, entries)[0] for entries in irregular_batches(seed, 40)]
    rollout, drawn, longest = Transitions.concatenate(parts[5:]), [], 0
    for rows, windows in shuffled_rows(rollout, 16, MemorySettings(sequence_length=4), CPU):
        batch, begins = rollout[rows.numpy()], windows.starts.flatten()[windows.places].numpy()
        assert (len(batch), begins[0]) == (16, True)
        assert (batch.previous[1:] == batch.numbers[:-1])[~begins[1:]].all()
        longest = max(longest, np.diff(np.flatnonzero(begins), append=16).max())
        drawn += rows.tolist()
    assert (len(drawn), len(set(drawn)), longest) == (len(rollout) // 16 * 16, len(drawn), 4)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_each_agent_carries_its_own_state_until_its_episode_ends(name):
    algorithm, rollout = played(name)  # SAC's first steps are those of its warm-up
    before, after = rollout.observations[-1], rollout.next_observations[-1]
    is_first = rollout.previous < 0
    assert is_first.sum() > 10
    assert not before[is_first].any()
    assert np.array_equal(before[~is_first], after[rollout.previous[~is_first]])
    _, expected = algorithm.policy.encode(list(map(torch.from_numpy, rollout.observations)))
    np.testing.assert_allclose(after, expected.detach(), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "poca"])
def test_recomputed_probabilities_are_the_recorded_ones_and_empty_places_add_nothing(name):
    algorithm, rollout = played(name, horizon=32, batch_size=32)
    policy, whole = algorithm.policy, algorithm.prepare(rollout)
    for batch in algorithm.minibatches(rollout, whole):
        windows = batch.windows
        batch.observations[-1][~windows.starts.flatten()[windows.places]] = 9  # not to be read
        outputs = policy(policy.encode(batch.observations, windows)[0])
        actions = batch.continuous_actions, batch.discrete_actions
        logs, _ = policy.judge(outputs, batch.forbidden, *actions)
        torch.testing.assert_close(logs, batch.log_probabilities, rtol=0, atol=1e-5)

    filled = torch.full_like(windows.rows, 31)
    filled.view(-1)[windows.places] = torch.arange(32)
    assert not torch.equal(filled, windows.rows)
    before, outcomes = copy.deepcopy(algorithm.state_dict()), []
    for each in (windows, windows._replace(rows=filled)):
        algorithm.load_state_dict(before)
        metrics = algorithm.learn(batch._replace(windows=each))
        outcomes.append((metrics, copy.deepcopy(algorithm.state_dict())))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.slow
def test_sac_bootstraps_from_the_state_that_the_present_lstm_reaches():
    algorithm, rollout = played("sac", n_step=3, learning_rate=1e-12)
    algorithm.replay.add(rollout)
    batch = algorithm.sample()
    torch.manual_seed(0)
    expected = algorithm.critic_errors(algorithm.read(batch.observations), batch)[:, 0]
    batch.next_observations[-1].fill_(9)
    torch.manual_seed(0)
    torch.testing.assert_close(algorithm.learn(batch)[1], expected)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_cue_is_recalled_after_it_has_gone(name):
    class Recall(Probe):
        def step(self, action):
            if self.state in self.starts:
                self.cue, self.state = self.state, 0
                return np.float32([0]), 0.0, False, False, {}
            return np.float32([0]), -((action[0] - self.cue / 2) ** 2), True, False, {}

    policy = train_on_probe(name, None, (-1, 1), 500, kind=Recall, memory=MEMORY).policy
    cue, allowed = np.float32([[-1], [1]]), np.zeros((2, 0), bool)
    memory = policy.act((cue, np.zeros((2, 8), np.float32)), allowed, explore=False).memory
    answers = policy.act((0 * cue, memory), allowed, explore=False).continuous
    assert answers[:, 0] == pytest.approx([-0.5, 0.5], abs=0.2)

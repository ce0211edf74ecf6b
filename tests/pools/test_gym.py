import numpy as np
import pytest
from gymnasium import spaces
from probes import Probe

import unity_rl
from unity_rl.pools.gym import GymPool
from unity_rl.pools.gym_spaces import ActionWriter, ObservationReader
from unity_rl.types import Actions


def written(space, continuous=((),), discrete=((),)):
    return ActionWriter(space).write(Actions(np.float32(continuous), np.int64(discrete)))


def test_actions_span_any_bounded_range():
    space = spaces.Box(np.float32([[0, -100], [5, 0.1]]), np.float32([[1, 300], [5, 0.3]]))
    low, middle, high = written(space, [[-1] * 4, [0] * 4, [1] * 4])
    assert (low.tolist(), high.tolist()) == (space.low.tolist(), space.high.tolist())
    np.testing.assert_allclose(middle, [[0.5, 100], [5, 0.2]], rtol=1e-6)
    assert middle in space


def test_actions_reach_into_unbounded_ranges():
    space = spaces.Box(np.float32([-np.inf, 2, -np.inf, 0]), np.float32([np.inf, np.inf, 3, 1]))
    actions = written(space, [[value] * 4 for value in (-1, 0, np.tanh(1), 1)])
    np.testing.assert_allclose(actions[1], [0, 3, 2, 0.5])
    assert actions[2, 0] == pytest.approx(1)
    assert np.isfinite(actions).all()
    assert (np.diff(actions, axis=0) > 0).all()
    assert all(action in space for action in actions)


def test_discrete_actions_honour_their_start():
    assert written(spaces.Discrete(3, start=-1), discrete=[[0], [2]]).tolist() == [-1, 1]


def test_composite_observations_are_flattened():
    reader = ObservationReader(spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1, (1,))))
    assert reader.read({"a": 1, "b": np.float32([0.5])})[0].tolist() == [0, 1, 0, 0.5]


def test_an_ending_carries_the_final_observation_and_termination_beats_truncation():
    def rule(state, action):
        return state + 1, 0.5, bool(action[0] > 0), True

    pool = GymPool("Probe", lambda: Probe(rule, starts=(7,)), copies=2, seed=0)
    pool.reset()
    first = pool.recv()["Probe"]
    pool.send({"Probe": Actions(np.float32([[1], [-1]]), np.zeros((2, 0), np.int64))})
    steps = pool.recv()["Probe"]
    assert steps.keys.tolist() == np.repeat(first.keys, 2).tolist()
    assert steps.observations[0].ravel().tolist() == [8, 7, 8, 7]
    assert steps.ended.tolist() == [True, False, True, False]
    assert steps.truncated.tolist() == [False, False, True, False]


def test_the_copies_of_a_game_that_is_refused_are_closed():
    closed = []

    def make():
        game = Probe(None, starts=(7,))
        game.action_space, game.close = spaces.Text(3), lambda: closed.append(game)
        return game

    with pytest.raises(unity_rl.InputError, match="is not supported"):
        GymPool("Probe", make, copies=2, seed=0)
    assert len(closed) == 2


def test_an_unknown_environment_is_bad_input():
    with pytest.raises(unity_rl.InputError, match="Pendulum"):
        unity_rl.train("sac", env="gym:Pendulm-v1")


@pytest.mark.slow
def test_the_pendulum_preset_learns_and_stops_at_its_target(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    summary = unity_rl.train("pendulum", seed=0)
    assert summary["status"] == "solved"
    assert summary["behaviors"]["Pendulum-v1"]["mean_return"] >= -200
    result = unity_rl.evaluate(summary["run"], episodes=100)["behaviors"]["Pendulum-v1"]
    assert result["mean_return"] >= -200

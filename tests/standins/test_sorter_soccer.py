"""Sorter and SoccerTwos: their rules, and Unity's models."""

import math

import numpy as np
import pytest
from example_scenes import RandomPolicy, UnityModel, make_scene, mean_return, play, step
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from unity_rl.envs.messages import ProtocolError
from unity_rl.envs.scenes.encoding import Encoder
from unity_rl.envs.scenes.soccertwos import BALL, SoccerTwos
from unity_rl.envs.scenes.sorter import AGENT, TILES, Sorter

FORWARD, STILL = (1, 0, 0), (0, 0, 0)


def sorter_with(count):
    """A scene of one area with this many tiles, their numbers, and its first entries."""
    scene = make_scene(Sorter)
    while scene.world.bodies["on"][0, TILES].sum() != count:
        scene.restart()
    return scene, 1 + np.flatnonzero(scene.world.bodies["on"][0, TILES]), scene.advance()[0]


def touch(scene, number):
    tile = scene.world.bodies[0, number]
    share = 19.1 / 20.5
    scene.world.place(0, AGENT, share * tile["x"], share * tile["z"], y=0.5, yaw=tile["yaw"])
    return step(scene, FORWARD)[0]


def test_sorter_lists_its_tiles_as_unity_does():
    scene, _, _ = sorter_with(20)
    scene.world.place(0, AGENT, 4, -2, y=0.5, yaw=90)
    tiles, body, poses = (each[0] for each in step(scene, STILL)[0].observations)
    assert (tiles[:, :20] == np.eye(20, k=1)).all()  # tile 20 has no mark
    x, z = 20 * tiles[:, 20] + 4, 20 * tiles[:, 21] - 2
    assert np.hypot(x, z) == pytest.approx(20.5)
    assert sorted(np.degrees(np.arctan2(x, z)).round() % 360) == list(range(0, 360, 18))
    assert body.tolist() == [0, 0, 0, 0, 0, 0, 1, 0, 0, 0]
    assert poses == pytest.approx([0, 0, 0, -1, 0.2, -0.1, 1, 0], abs=1e-6)


def test_sorter_pays_once_for_each_tile_in_order():
    scene, (first, second), entries = sorter_with(2)
    assert not entries.observations[0][0, 2:].any()
    entries = touch(scene, first)
    assert entries.rewards[0] == pytest.approx(1 - 5 / 5000)
    assert entries.observations[0][0, :2, 22].tolist() == [1, 0]
    scene.world.place(0, AGENT, 0, 0)
    step(scene, STILL)
    assert touch(scene, first).rewards[0] == pytest.approx(-5 / 5000)
    entries = touch(scene, second)
    assert (entries.done, entries.interrupted) == (True, False)
    assert entries.rewards[0] == pytest.approx(1, abs=1e-3)


def test_sorter_ends_at_a_wrong_tile():
    scene, numbers, _ = sorter_with(3)
    entries = touch(scene, numbers[1])
    assert entries.done
    assert entries.rewards[0] == pytest.approx(-1, abs=1e-3)


def test_sorters_wall_is_round():
    scene = make_scene(Sorter, 8)
    scene.world.bodies["on"][:, TILES] = False
    scene.world.bodies["yaw"][:, AGENT] = np.arange(8) * 47
    scene.advance()
    for _ in range(25):
        step(scene, FORWARD)
    agents = scene.world.bodies[:, AGENT]
    assert np.hypot(agents["x"], agents["z"]) == pytest.approx(19.99 - 0.5, abs=0.05)


def test_num_tiles_is_the_most_that_sorter_shows():
    shown = make_scene(Sorter, 64, num_tiles=4).world.bodies["on"][:, TILES]
    assert set(shown.sum(axis=1)) == {1, 2, 3, 4}
    for value in (0, 21, math.nan):
        with pytest.raises(ProtocolError, match="num_tiles must be from 1 to 20"):
            make_scene(Sorter, num_tiles=value)


def pitch(ball, **parameters):
    """The agents stand still along a side wall."""
    scene = make_scene(SoccerTwos, **parameters)
    scene.world.place(0, slice(0, 4), np.array([-6, -3, 3, 6]), 6.5)
    scene.world.place(0, BALL, *ball)
    scene.advance()
    return scene, scene.world.bodies[0]


def test_soccer_starts_each_team_in_its_own_half():
    bodies = make_scene(SoccerTwos, 64).world.bodies
    for agents, side in ((bodies[:, :2], -1), (bodies[:, 2:4], 1)):
        assert 4.5 < abs(side * agents["x"] - 8.19).max() <= 5
        assert 9 < abs(side * agents["yaw"] + 90).max() <= 10
        assert (agents["z"] == [1.2, -1.2]).all()


@pytest.mark.parametrize(("side", "teammate"), [(-1, 1), (1, 3)])
def test_both_teams_see_the_pitch_alike(side, teammate):
    scene, _ = pitch(ball=(side * 5, 0))
    agent = teammate - 1
    scene.world.place(0, agent, side * 10, 0, yaw=-side * 90)
    scene.world.place(0, teammate, side * (10 - 4 * 0.5), side * 4 * math.sqrt(0.75))  # 60° right
    ahead, behind = (each[agent] for each in step(scene, STILL)[0].observations)
    ahead, behind = ahead.reshape(3, 11, 8)[-1], behind.reshape(3, 3, 8)[-1]
    # The tags are ball, own goal, other goal, wall, teammate and opponent.
    assert [ray[:7].argmax() for ray in (ahead[0], behind[0], behind[1], ahead[9])] == [0, 1, 3, 4]
    distances = 20 * ahead[0, 7], 20 * behind[0, 7], 20 * ahead[9, 7]
    assert distances == pytest.approx((5 - 1.01, 7.4 - 0.5, 4 - 0.87), abs=0.01)


def test_each_team_is_a_group_with_sensors_of_its_own_name():
    scene = make_scene(SoccerTwos, 2)
    message = UnityMessageProto.FromString(Encoder(scene).message(scene.advance()))
    sent = message.unity_output.rl_output.agentInfos
    for team, colour, groups in ((0, "Blue", [1, 1, 3, 3]), (1, "Purple", [2, 2, 4, 4])):
        agents = sent[f"SoccerTwos?team={team}"].value
        assert [agent.group_id for agent in agents] == groups
        name = f"StackingSensor_size3_{colour}RayPerceptionSensor"
        assert [each.name for each in agents[-1].observations] == [name, f"{name}Reverse"]


def test_only_a_forward_touch_kicks_the_ball():
    speeds = []
    for first_branch, yaw in ((1, 90), (2, -90)):  # the same push, facing the ball or away from it
        scene, bodies = pitch(ball=(0, 0), ball_touch=0.5)
        scene.world.place(0, 0, -1.13, 0, yaw=yaw)
        scene.discrete[0, 0, 0] = first_branch
        scene.act()
        scene.world.simulate()
        scene.react()
        assert scene.rewards[0] == pytest.approx([0.1, 0, 0, 0])
        speeds.append(bodies[BALL]["vx"])
    assert speeds[0] - speeds[1] == pytest.approx(13.33, abs=0.01)
    assert 0 < speeds[1] < 2


def test_the_ball_bounces_off_a_wall():
    scene, bodies = pitch(ball=(0, -6.5))
    bodies[BALL]["vz"] = -10
    step(scene, STILL)
    assert bodies[BALL]["vz"] == pytest.approx(0.8 * 10 * 0.98**5)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_goal_pays_more_the_sooner_it_comes(side):
    scene, bodies = pitch(ball=(side * 15.05, 0))
    scene.steps[0] = 995
    assert not step(scene, STILL)[0].done
    bodies[BALL]["vx"] = side * 5
    entries = step(scene, STILL)[0]
    assert (entries.done, entries.interrupted) == (True, False)
    assert entries.group_rewards == pytest.approx([0.8, 0.8, -1, -1][::side])
    assert not entries.rewards.any()


def test_a_game_without_a_goal_is_interrupted_unpaid():
    scene, _ = pitch(ball=(0, 0))
    scene.steps[0] = 4998
    entries = step(scene, STILL)[0]
    assert entries.interrupted
    assert entries.group_rewards.tolist() == [0, 0, 0, 0]


@pytest.mark.slow
def test_unitys_sorter_model_scores_well_and_random_play_does_not():
    assert mean_return(Sorter, "Sorter", areas=24) > 7
    assert mean_return(Sorter, areas=8) < 0


@pytest.mark.parametrize("team", [0, 1])
def test_unitys_soccer_model_beats_random_play(team):
    scene = make_scene(SoccerTwos, 16)
    policies = [RandomPolicy(scene)]
    policies.insert(team, UnityModel(scene, "SoccerTwos"))
    episodes = play(scene, policies, 1)
    assert np.mean([each.group_reward > 0 for each in episodes if each.team == team]) >= 0.75

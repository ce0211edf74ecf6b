"""Pyramids: its rules, the physics that only it needs, and Unity's model."""

import math

import numpy as np
import pytest
from example_scenes import make_scene, mean_return, step

from unity_rl.envs.scenes.pyramids import AGENT, BRICKS, GOAL, STONES, SWITCH, Pyramids
from unity_rl.envs.scenes.world import World

NOTHING, FORWARD = range(2)
WALL, SWITCH_OFF, SWITCH_ON, MISS, DISTANCE = 1, 3, 4, 6, 7


def without_stones(x, z):
    """The agent faces +z from here. The switch is in a corner, and the bricks belong at 0, 0."""
    scene = make_scene(Pyramids)
    scene.world.bodies["on"][0, STONES] = False
    scene.world.place(0, AGENT, x, z, y=0.5, yaw=0)
    scene.world.place(0, SWITCH, 30, 30, y=2)
    scene._brick_spots[0, ::2] = 0
    return scene


def repeat(scene, action, decisions):
    return [step(scene, action) for _ in range(decisions)][-1][-1]


def with_bricks():
    scene = without_stones(30, 27)
    scene.advance()
    repeat(scene, FORWARD, 2)
    scene.world.place(0, AGENT, 0.45, -30)
    repeat(scene, NOTHING, 15)
    return scene


def test_everything_starts_in_a_zone_of_its_own():
    scene = make_scene(Pyramids, 8)
    for bodies, (x, _, z) in zip(scene.world.bodies, scene._brick_spots, strict=True):
        places = np.stack([bodies["x"], bodies["z"]], axis=1)
        stones = places[STONES][24::25] - (0.34, 0.8)
        spots = np.vstack([places[[AGENT, SWITCH]], (x, z), stones])
        zones = 30 * np.round(spots / 30)
        assert len(np.unique(zones, axis=0)) == 9
        assert abs(spots - zones).max() < 11.91
        assert not bodies["on"][BRICKS].any()


def test_the_agent_reaches_its_top_speed():
    scene = without_stones(0, -45)
    scene.advance()
    assert repeat(scene, FORWARD, 22).observations[3][0] == pytest.approx([0, 0, 0, 42], abs=0.3)


@pytest.mark.parametrize(("gap", "seen"), [(10, [1, 1, 1]), (25, [1, 1, 0]), (35.4, [1, 0, 0])])
def test_sloping_rays_pass_over_a_distant_wall(gap, seen):
    rays = without_stones(0, 49.1 - gap).advance()[0].observations[:3]
    assert [each[0, WALL] for each in rays] == seen
    assert [1 - each[0, MISS] for each in rays] == seen
    assert 35 * rays[0][0, DISTANCE] == pytest.approx(gap - 0.5, abs=1e-3)


def test_the_switch_pays_nothing_and_makes_the_brick_pyramid():
    scene = without_stones(30, 27)
    before = scene.advance()[0].observations
    assert (before[0][0, SWITCH_OFF], before[3][0, 0]) == (1, 0)
    assert repeat(scene, FORWARD, 2).rewards[0] == pytest.approx(-5 / 5000)
    scene.world.place(0, AGENT, 30, 20)
    after = repeat(scene, NOTHING, 15).observations
    assert (after[0][0, SWITCH_ON], after[3][0, 0]) == (1, 1)
    bricks = scene.world.bodies[0, BRICKS]
    assert bricks["y"].tolist() == pytest.approx([0.5] * 12 + [1.5] * 8 + [2.5] * 4 + [3.5, 5])
    assert not bricks["awake"].any()


def test_the_agent_goes_through_the_switch():
    scene = without_stones(30, 5)
    scene.advance()
    repeat(scene, FORWARD, 12)
    agent, switch = scene.world.bodies[0, :2]
    assert agent["z"] > 33
    assert (switch["x"], switch["z"]) == (30, 30)


def test_a_frozen_body_takes_its_share_of_the_speed_in_every_tick():
    world = World(1)
    world.add("agent", (1, 1, 1), z=-2.5, mass=25, falls=False)
    world.add("switch", (4, 4, 4), mass=1, slides=False, falls=False)
    world.bodies["vz"][0, 0] = 20
    for _ in range(3):
        world.simulate()
    assert world.bodies["vz"][0].tolist() == pytest.approx([20 * (25 / 26) ** 3, 0])


@pytest.mark.parametrize(
    ("supports", "height"),
    [([(0.4, 0.4)], 1.5), ([(0.6, 0.6)], 0.5), ([(0.6, 0.6), (-0.6, -0.6)], 1.5)],
)
def test_a_cube_falls_with_less_than_a_quarter_of_its_base_supported(supports, height):
    world = World(1)
    for x, z in supports:
        world.add("support", (1, 1, 1), x, z)
    cube = world.add("cube", (1, 1, 1), y=1.5, mass=2, sleeps=True)
    for _ in range(50):
        world.simulate()
    assert world.bodies["y"][0, cube] == pytest.approx(height)


def test_the_goal_comes_down_with_the_bricks_and_pays_2():
    scene = with_bricks()
    agent, goal = scene.world.bodies[0, AGENT], scene.world.bodies[0, GOAL]
    for decision in range(400):
        if decision % 10 == 0:  # another run at the goal, from another side
            x, z = goal["x"] - 10 * math.sin(decision), goal["z"] - 10 * math.cos(decision)
            scene.world.place(0, AGENT, x, z, yaw=math.degrees(decision))
        height, entries = goal["y"], step(scene, FORWARD)[0]
        if entries.done:
            break
    assert (entries.done, entries.interrupted, entries.rewards[0]) == (True, False, 2)
    assert height < 2.5
    assert not goal["on"]
    assert agent["vz"] == 0


@pytest.mark.slow
def test_unitys_model_scores_well_and_random_play_does_not():
    assert mean_return(Pyramids, "Pyramids", areas=16) > 1.4
    assert mean_return(Pyramids, areas=4) == pytest.approx(-1)

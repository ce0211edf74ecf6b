"""PushBlockCollab, DungeonEscape and FoodCollector: their rules, and Unity's models in them."""

import numpy as np
import pytest
from example_scenes import make_scene, mean_return, step

from unity_rl.envs.scenes.dungeonescape import DRAGON, KEY, TOMBSTONE, DungeonEscape
from unity_rl.envs.scenes.encoding import Encoder
from unity_rl.envs.scenes.foodcollector import FOOD, FoodCollector
from unity_rl.envs.scenes.pushblockcollab import BLOCKS, SIDES, PushBlockCollab
from unity_rl.unity.images import decode_pngs

# isort: split
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

FORWARD = 1


def arrange(scene_type, *agents, **values):
    """One area, with its agents standing at these x, z and yaw, and without blocks or food."""
    scene = make_scene(scene_type, **values)
    scene.advance()
    for agent, (x, z, yaw) in enumerate(agents):
        scene.world.place(0, agent, x, z, y=scene.world.bodies["half_y"][0, agent], yaw=yaw)
    if loose := {PushBlockCollab: BLOCKS, FoodCollector: FOOD}.get(scene_type):
        scene.world.bodies["on"][0, loose] = False
    return scene


def put_block(scene, side, x, z):
    block = BLOCKS.start + SIDES.index(side)
    scene.world.place(0, block, x, z, y=0.375, yaw=0)
    return scene.world.bodies[0, block]


def endings(batches):
    return [(b.agents.tolist(), b.group_rewards.tolist()) for b in batches if b.done]


def sent_entry(scene, batches):
    message = UnityMessageProto.FromString(Encoder(scene).message(batches))
    return message.unity_output.rl_output.agentInfos[f"{scene.name}?team=0"].value[0]


def sent_grid(scene, batches):
    """The first agent's, as the trainer decodes it."""
    grid = sent_entry(scene, batches).observations[0]
    return decode_pngs(grid.compressed_data, grid.compressed_channel_mapping, grid.shape)


@pytest.mark.parametrize(
    ("scene_type", "group", "sensors"),
    [
        (PushBlockCollab, 1, [("GridSensor-OneHot", [6, 20, 20], 1), ("RBSensor", [10], 0)]),
        (
            DungeonEscape,
            1,
            [
                ("RBSensor", [10], 0),
                ("StackingSensor_size3_RayPerceptionSensor", [360], 0),
                ("VectorSensor_size1", [1], 0),
            ],
        ),
        (FoodCollector, 0, [("GridSensor-OneHot", [5, 40, 40], 1)]),
    ],
)
def test_sensors_and_groups_are_unitys(scene_type, group, sensors):
    scene = make_scene(scene_type)
    entry = sent_entry(scene, scene.advance())
    assert [(o.name, o.shape, o.compression_type) for o in entry.observations] == sensors
    assert entry.group_id == group


@pytest.mark.parametrize("side", [1, 2, 3])
def test_a_block_takes_as_many_agents_as_its_side(side):
    def distance_pushed(pushers):
        places = [(1.01 * (n - (pushers - 1) / 2), side / 2 - 3.5, 0) for n in range(pushers)]
        scene = arrange(PushBlockCollab, *places, *[(9, 9, 0), (-9, 9, 0), (9, 0, 0)][pushers:])
        block = put_block(scene, side, 0, side - 3)
        for _ in range(20):
            step(scene, [[FORWARD * (agent < pushers)] for agent in range(3)])
        return block["z"] - (side - 3)

    assert distance_pushed(side) > 2
    assert abs(distance_pushed(side - 1)) < 0.05


def test_a_block_in_the_goal_pays_the_group_and_the_last_ends_the_episode():
    scene = arrange(PushBlockCollab, (0, -10, 0), (5, 5, 0), (-5, 5, 0))
    large = put_block(scene, 2, 8, -7.4)
    put_block(scene, 3, -8, -6.8)  # its edge is 0.05 short of the goal
    (batch,) = step(scene, 0)
    assert batch.group_rewards.tolist() == pytest.approx([2 - 5 * 0.0001] * 3)
    assert not batch.rewards.any()
    assert not large["on"]
    put_block(scene, 3, -8, -6.9)
    assert endings(step(scene, 0)) == [([0, 1, 2], pytest.approx([3 - 0.0001] * 3))]
    assert scene.world.bodies["on"].all()


def test_the_grid_reaches_the_trainer_with_the_agents_right_at_the_top():
    scene = arrange(PushBlockCollab, (0.2, 0, 90), (3.7, -2.5, 0), (-5, 0, 0))
    put_block(scene, 1, 6.7, 4.5)
    scene.world.bodies["half_x"][0, 1:9] = scene.world.bodies["half_z"][0, 1:9] = 0.45
    wall, agents, goal, small, *others = sent_grid(scene, step(scene, 0))
    assert np.argwhere(agents).tolist() == [[7, 3]]  # 2.5 to the right, and 3.5 ahead
    assert np.argwhere(small).tolist() == [[14, 6]]
    assert wall[2:].nonzero()[1].tolist() == [12] * 18
    assert goal[:, :12].all(axis=1).tolist() == [True] * 2 + [False] * 18
    assert not np.any(others)


def test_a_shared_cell_goes_to_the_body_that_is_nearer_within_that_cell():
    scene = arrange(PushBlockCollab, (0, 0, 180), (5.9, -10.5, 0), (-6.1, -10.5, 0))
    _, agents, goal, *_ = sent_grid(scene, step(scene, 0))
    # Both stand in the goal. One fills the inner side of its cell, and the other the outer side.
    assert agents[[16, 4], 10].tolist() == [255, 0]
    assert goal[[16, 4], 10].tolist() == [0, 255]


def dungeon(*agents):
    scene = arrange(DungeonEscape, *agents)
    scene.world.place(0, DRAGON, 0, 8)
    scene.dragon_speeds[:] = 1
    return scene


def until_an_ending(scene, actions, most=20):
    for _ in range(most):
        if ended := endings(step(scene, actions)):
            return ended
    return []


def test_one_agent_slays_the_dragon_and_another_takes_its_key_to_the_door():
    scene = dungeon((0, 4, 0), (-9, 0, 0), (0, 11, 0))
    bodies = scene.world.bodies[0]
    # On its way the first agent passes through the key, and the third is at the door without one.
    assert until_an_ending(scene, [[FORWARD], [0], [FORWARD]]) == [([0], [0])]
    assert not scene.has_key.any()
    assert bodies["on"][[0, DRAGON, KEY, TOMBSTONE.start]].tolist() == [False, False, True, True]
    scene.world.place(0, 2, -9, -9)
    scene.world.place(0, 1, bodies["x"][KEY], bodies["z"][KEY] + 0.3)
    (batch,) = step(scene, 0)
    assert (batch.agents.tolist(), batch.observations[2].tolist()) == ([1, 2], [[1], [0]])
    assert until_an_ending(scene, [[FORWARD], [0]]) == [([1, 2], [1, 1])]
    assert scene.present.all()
    assert bodies["on"][[0, DRAGON, KEY, TOMBSTONE.start]].tolist() == [True, True, True, False]


@pytest.mark.parametrize(("has_key", "ended"), [(False, [0]), (True, [0, 1, 2])])
def test_the_portal_takes_an_agent_or_ends_the_episode_if_it_has_the_key(has_key, ended):
    scene = dungeon((8, -8, 135), (-9, 0, 0), (-9, 9, 0))
    scene.has_key[0, 0] = has_key
    assert until_an_ending(scene, [[FORWARD], [0], [0]]) == [(ended, [0] * len(ended))]


def test_the_dragon_starts_at_any_wall_and_holds_its_key_towards_the_centre():
    bodies = make_scene(DungeonEscape, areas=200).world.bodies
    dragons, keys = (np.c_[bodies["x"][:, body], bodies["z"][:, body]] for body in (DRAGON, KEY))
    starts, counts = np.unique(dragons, axis=0, return_counts=True)
    assert starts.tolist() == [[-8, 0], [0, -8], [0, 8], [8, 0]]
    assert counts.min() > 30
    assert (keys * dragons / 8).sum(axis=1) == pytest.approx(8 - 0.94)


@pytest.mark.parametrize(
    ("start", "distance"), [((0, 8), 21.2), ((8, 0), 10.3), ((0, -8), 10.3), ((-8, 0), 21.2)]
)
def test_the_dragon_walks_to_the_portal_and_ends_the_episode_unpaid(start, distance):
    scene = dungeon((-9, -9, 0), (9, 9, 0), (-9, 9, 0))
    scene.world.place(0, DRAGON, *start)
    scene.dragon_speeds[:] = 7  # which is 0.7 a decision
    assert not until_an_ending(scene, 0, most=int(distance / 0.7) - 1)
    assert until_an_ending(scene, 0, most=3) == [([0, 1, 2], [0, 0, 0])]


def test_an_agent_that_is_slain_before_its_first_decision_sends_no_ending():
    scene = dungeon((-9, -9, 0), (-9, 0, 0), (-9, 9, 0))
    scene.end_episode(0)
    scene.world.place(0, DRAGON, 0, 8)
    scene.world.place(0, 0, 0, 7)
    assert [(b.agents.tolist(), b.done) for b in step(scene, 0)] == [
        ([0, 1, 2], True),
        ([1, 2], False),
    ]


def field(*agents, **values):
    others = [(-40, 10 * n, 0) for n in range(len(agents), 5)]
    return arrange(FoodCollector, *agents, *others, **values)


def first_agent(*actions):
    return [actions, *[[0] * 4] * 4]


@pytest.mark.parametrize(("laser", "push", "kept"), [(0, 2, 0.95), (1, 1, 0.75)])
def test_top_speed_with_the_laser_and_without(laser, push, kept):
    scene = field((-45, -45, 90))
    for _ in range(20):
        step(scene, first_agent(3, 0, 0, laser))
    expected = (push - 2 * 0.6 * 9.81 * 0.02) * 0.99 / (1 - 0.99 * kept)
    assert scene.world.bodies["vx"][0, 0] == pytest.approx(expected, rel=0.01)


def test_the_second_action_goes_right_and_the_third_turns_left():
    scene = field((0, 0, 0))
    step(scene, first_agent(0, 1, 0, 0))
    step(scene, first_agent(0, 0, 0.5, 0))
    agent = scene.world.bodies[0, 0]
    assert (agent["x"] > 0.5, agent["z"], agent["yaw"]) == (True, 0, -15)


@pytest.mark.parametrize(("index", "reward"), [(FOOD.start, 1), (FOOD.stop - 1, -1)])
def test_food_pays_once_and_falls_somewhere_else(index, reward):
    scene = field((0, 0, 0))
    scene.world.place(0, index, 0, 1.5)
    (batch,) = step(scene, first_agent(1, 0, 0, 0))
    assert batch.rewards.tolist() == [reward, 0, 0, 0, 0]
    food = scene.world.bodies[0, index]
    assert food["y"] > 2.4
    assert np.hypot(food["x"], food["z"]) > 3


def test_the_laser_freezes_an_agent_for_four_seconds_unless_food_is_in_the_way():
    scene = field((0, 0, 0), (2.2, 15, 0))
    scene.world.place(0, FOOD.start, -2, 8)
    food, agents, _, _, frozen = sent_grid(scene, step(scene, first_agent(0, 0, 0, 1)))
    assert (food.any(), agents.any(), frozen.any()) == (True, True, False)
    scene.world.bodies["on"][0, FOOD] = False
    _, agents, _, _, frozen = sent_grid(scene, step(scene, first_agent(0, 0, 0, 1)))
    assert (agents.any(), frozen.any()) == (False, True)
    for decision in range(41):
        step(scene, [[0] * 4, [1, 0, 0, 0], *[[0] * 4] * 3])
        assert (scene.world.bodies["z"][0, 1] > 15) == (decision >= 39)


def test_the_time_limit_moves_the_agents_and_leaves_the_food():
    scene = field((0, 0, 0))
    before = scene.world.bodies["x"][0].copy()
    scene.steps[:] = 4998
    assert step(scene, 0)[0].interrupted
    assert np.flatnonzero(scene.world.bodies["x"][0] != before).tolist() == [0, 1, 2, 3, 4]


def test_a_smaller_agent_has_a_finer_grid():
    scene = field((0, 0, 0), (0, 5, 0), agent_scale=0.5)
    rows, columns = sent_grid(scene, step(scene, 0))[1].nonzero()
    assert (rows.mean(), columns.mean()) == (19.5, 29.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scene_type", "areas", "score"),
    # In DungeonEscape the mean is at most 2/3, since the agent that slays the dragon is not paid.
    [(PushBlockCollab, 3, 2), (DungeonEscape, 16, 0.5), (FoodCollector, 1, 4)],
)
def test_unitys_model_beats_random_play_in_short_episodes(scene_type, areas, score):
    short = type("Short", (scene_type,), {"max_step": 500})
    assert mean_return(short, scene_type.name, areas) > score
    assert mean_return(short, areas=areas) < score / 2

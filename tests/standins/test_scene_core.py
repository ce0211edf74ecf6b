"""The physics, sensors and player that the stand-ins for Unity's example scenes share."""

import importlib.util
import io
import math

import numpy as np
import pytest
from example_scenes import make_scene, step
from PIL import Image

from unity_rl.envs import messages
from unity_rl.envs.connection import Closed
from unity_rl.envs.scenes import player
from unity_rl.envs.scenes.actions import seven_actions, three_branches
from unity_rl.envs.scenes.encoding import Encoder
from unity_rl.envs.scenes.physics import BOX, CYLINDER, SPHERE
from unity_rl.envs.scenes.scene import ExampleScene
from unity_rl.envs.scenes.sensors import (
    Sensor,
    grid_sensor,
    ray_sensor,
    rigid_body_sensor,
    vector_sensor,
)
from unity_rl.envs.scenes.world import World
from unity_rl.errors import InputError
from unity_rl.pools.opening import player_program
from unity_rl.settings.run import EnvSettings

# isort: split
from mlagents_envs.communicator_objects.command_pb2 import QUIT, RESET
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

CUBE, AREA = (1, 1, 1), slice(0, 1)


def run(world, ticks, *moves):
    for _ in range(ticks):
        world.drive(np.array(moves, float).reshape(1, -1, 3))
        world.simulate()
    return world.bodies[0]


def test_top_speed_is_that_of_the_measured_rule():
    world = World(1)
    world.add("agent", CUBE, mass=25, drag=2, yaw=90)
    (agent,) = run(world, 400, (2, 0, 0))
    assert agent["vx"] == pytest.approx((2 - 2 * 0.6 * 9.81 * 0.02) * 0.96 / 0.04, abs=1e-3)
    assert agent["z"] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("form", [BOX, SPHERE])
def test_no_speed_takes_a_body_through_a_wall(form):
    world, random = World(16), np.random.default_rng(0)
    world.add("agent", CUBE, mass=25, drag=2, form=form)
    world.add_walls(20, 20, height=2)
    for _ in range(100):
        moves = np.array([2, 0, 4.0]) * random.choice([-1, 0, 1, 1], (16, 1, 3))
        for _ in range(10):
            world.drive(moves)
            world.simulate()
            agents = world.bodies[:, 0]
            assert max(abs(agents["x"]).max(), abs(agents["z"]).max()) < 19.65


@pytest.mark.parametrize(("pushers", "moves"), [(1, False), (2, True)])
def test_a_heavy_block_takes_two_to_push(pushers, moves):
    world = World(1, gravity_scale=1.5)
    for x in (-0.55, 0.55):
        world.add("agent", CUBE, x, -1.5, mass=10, drag=4)
    world.add("block", (2, 0.75, 2), mass=100, drag=0.5)
    block = run(world, 100, *[(3, 0, 0)] * pushers)[2]
    assert block["z"] > 3 if moves else abs(block["z"]) < 0.05


@pytest.mark.parametrize(("speed", "after"), [(10, -8), (1.5, 0)])
def test_a_ball_bounces_unless_it_is_slow(speed, after):
    world = World(1)
    world.add("ball", CUBE, form=SPHERE, mass=3, restitution=0.8, falls=False)
    world.add("wall", (9, 2, 1), z=2)
    world.bodies["vz"][0, 0] = speed
    assert run(world, 50)[0]["vz"] == pytest.approx(after, abs=1e-6)


def test_a_blow_off_centre_keeps_momentum_and_angular_momentum():
    world = World(1)
    world.add("ball", CUBE, 0.8, -3, form=SPHERE, mass=2, friction=0, falls=False)
    world.add("block", (2, 1, 2), mass=5, spins=True, angular_drag=0, friction=0, falls=False)
    world.bodies["vz"][0, 0] = 5
    bodies = run(world, 40)
    masses = 1 / bodies["inverse_mass"]
    assert [masses @ bodies["vx"], masses @ bodies["vz"]] == pytest.approx([0, 10], abs=1e-9)
    assert bodies[1]["spin"] < -0.3  # struck on its right, it turns left
    orbit = masses @ (bodies["z"] * bodies["vx"] - bodies["x"] * bodies["vz"])
    assert orbit + bodies[1]["spin"] * 5 * 8 / 12 == pytest.approx(-0.8 * 10, rel=0.02)


def test_a_stack_sleeps_and_falls_when_its_base_is_knocked_out():
    world = World(1)
    world.add("agent", (1, 0.9, 1), z=-9, mass=25, drag=2)
    for level in range(3):
        world.add("cube", CUBE, y=2.5 + level, mass=2, sleeps=True)
    cubes = run(world, 60)[1:]
    assert cubes["y"].tolist() == pytest.approx([0.5, 1.5, 2.5])
    assert not cubes["awake"].any()
    run(world, 100, (2, 0, 0))
    assert cubes["y"].tolist() == pytest.approx([0.5, 0.5, 1.5])


def test_a_trigger_is_entered_once_and_stops_nothing():
    world = World(1)
    world.add("agent", CUBE, mass=1, falls=False)
    world.add("key", (1, 1, 0.2), z=3, trigger=True)
    world.bodies["vz"][0, 0] = 10
    events, touches = [], 0
    for _ in range(30):
        world.simulate()
        events += world.entered("key", "agent")
        touches += world.touching(0, 1)[0]
    assert events == [(0, 1, 0)]
    assert touches >= 5
    assert world.bodies["z"][0, 0] == pytest.approx(6)


def test_action_sets():
    assert seven_actions(4, 2)[[1, 3, 5]].tolist() == [[4, 0, 0], [0, 0, 2], [0, -3, 0]]
    moves = three_branches(2, 0.6, 3)
    assert [moves[2, 0, 1].tolist(), moves[1, 1, 2].tolist()] == [[-2, 0, -3], [0, 0.6, 3]]


@pytest.mark.parametrize(
    ("body", "offsets", "distance"),
    [
        ({"size": (4, 2, 2)}, (0, 0), 8.5),
        ({"size": (2, 2, 2), "yaw": 45}, (0, 0), 9.5 - math.sqrt(2)),
        ({"size": (4, 0.05, 4)}, (0, 0), 8 - math.sqrt(0.25 - 0.45**2)),
        ({"size": CUBE, "form": SPHERE}, (0.5, 0.5), 10 - math.sqrt(0.75)),
        ({"size": (2, 3, 2), "form": CYLINDER, "x": 0.9}, (0, 0), 10 - 1.2),
        ({"size": (4, 9, 2)}, (0, 15), 9 - 0.5 * 1.25),  # a sloping ray's sphere is larger
        ({"size": (4, 2, 2)}, (0, 15), None),  # and passes over what is low
        ({"size": (4, 2, 19.5)}, (0, 0), None),  # it overlaps the sphere at its start
    ],
)
def test_a_ray_is_a_swept_sphere(body, offsets, distance):
    world = World(1)
    world.add("agent", CUBE)
    world.add("thing", z=10, **body)
    sensor = ray_sensor(world, "Rays", [["thing"]], 1, 90, 20, offsets=offsets)
    expected = [0, 1, 1] if distance is None else [1, 0, distance / 20]
    assert sensor.read(AREA)[0, 0, 0].tolist() == pytest.approx(expected, abs=1e-4)


def test_rays_go_ahead_right_then_left_with_each_agents_own_tags():
    world = World(1)
    world.add("blue", CUBE, yaw=90)
    world.add("purple", CUBE, z=-5, yaw=90)
    world.add("unlisted", CUBE, x=3)
    sensor = ray_sensor(world, "Rays", [["blue", "purple"], ["purple", "blue"]], 1, 90, 10)
    miss, opponent = [0, 0, 1, 1], [0, 1, 0, 0.4]
    expected = [[[0, 0, 0, 0.2], opponent, miss], [miss, miss, opponent]]
    np.testing.assert_allclose(sensor.read(AREA)[0], expected, atol=1e-4)


def test_a_grid_turns_with_its_agent_and_shows_the_nearest_body():
    world = World(1)
    world.add("near", CUBE, yaw=90)
    world.add("far", (0.9, 1, 1.9), x=3.5, z=-1)  # 3.5 ahead, and 1 to the right
    world.add("near", (0.2, 1, 0.2), x=3.5, z=-1.8)
    world.add("near", (0.2, 1, 0.2), x=0.5, z=1.5, y=3)
    grid = grid_sensor(world, "Grid", ["near", "far"], 1, side=4, ahead=2).read(AREA)[0, 0]
    assert np.argwhere(grid).tolist() == [[1, 0, 3], [1, 1, 3]]
    world.bodies["on"][0, 1] = False
    grid = grid_sensor(world, "Grid", ["near", "far"], 1, side=4, ahead=2).read(AREA)[0, 0]
    assert np.argwhere(grid).tolist() == [[0, 0, 3]]


def test_the_rigid_body_sensor_gives_velocity_in_the_agents_frame():
    world = World(1)
    world.add("agent", CUBE, yaw=90)
    world.bodies["vx"], world.bodies["vz"] = 3, 1
    first, last = (rigid_body_sensor(world, "RB", 1, order).read(AREA) for order in (True, False))
    assert first.ravel().tolist() == [-1, 0, 3, 0, 0, 0, 0, 0, 0, 1]
    assert last.ravel().tolist() == [0, 0, 0, 0, 0, 0, 1, -1, 0, 3]


class Teams(ExampleScene):
    """Every tick pays the continuous action. Choice 1 leaves, and choice 2 is masked."""

    name, default_areas, decision_period, max_step = "Teams", 2, 4, 10
    continuous_actions, branches, teams, has_groups = 1, (3,), (0, 1), True
    picture = np.arange(4 * 2 * 3, dtype=np.uint8).reshape(4, 2, 3)

    def build(self):
        self.world = World(self.areas)
        for x in (0, 2):
            self.world.add("agent", CUBE, x)

        def same(values):
            return lambda areas: np.array([values] * self.present[areas].size)

        return [
            vector_sensor(1, lambda areas: self.steps[areas].repeat(2), stack=2),
            Sensor("Goal", (2,), same([0, 1]), is_goal=True),
            Sensor("Buffer", (2, 1), same([[5], [0]])),
            Sensor("Grid", (4, 2, 3), same(self.picture)),
        ]

    def reset(self, area):
        self.world.bodies["on"][area] = True

    def act(self):
        self.rewards += self.continuous[..., 0]
        self.group_rewards += 0.25
        for area, agent in np.argwhere(self.discrete[..., 0] == 1).tolist():
            self.leave(area, agent)

    def forbidden(self):
        return np.tile([False, False, True], (self.areas, 2, 1))


def test_an_ending_between_decisions_is_followed_by_action_zero():
    scene = make_scene(Teams)
    assert scene.advance()[0].observations[0][0].tolist() == [0, 1]
    batches = [batch for _ in range(3) for batch in step(scene, [1, 0])]
    assert [(b.observations[0][0].tolist(), b.rewards[0], b.interrupted) for b in batches] == [
        ([1, 5], 4, False),
        ([5, 9], 4, False),
        ([9, 10], 2, True),
        ([0, 3], 0, False),
    ]


def test_an_agent_that_leaves_comes_back_with_a_new_id():
    scene = make_scene(Teams)
    scene.advance()
    batches = step(scene, [[0, 1], [0, 0]]) + step(scene, 0) + step(scene, 0)
    assert [(b.ids.tolist(), b.done, b.group_rewards.tolist()) for b in batches] == [
        ([0], True, [0.25]),
        ([1], False, [1]),
        ([1], False, [1]),
        ([1], True, [0.5]),
        ([2, 1], False, [0.5, 0.5]),
    ]


def test_a_message_has_protobufs_own_bytes():
    scene = make_scene(Teams, areas=2)
    scene.advance()
    data = Encoder(scene).message(step(scene, [0.5, 0]))
    lists = UnityMessageProto.FromString(data).unity_output.rl_output.agentInfos
    entries = [*lists["Teams?team=0"].value, *lists["Teams?team=1"].value]
    assert all(entry.SerializeToString() in data for entry in entries)
    assert [(entry.id, entry.group_id) for entry in entries] == [(0, 1), (2, 3), (1, 2), (3, 4)]
    entry = entries[3]
    assert (entry.reward, entry.group_reward, entry.action_mask) == (2, 1, [False, False, True])
    assert [
        (o.name, o.shape, o.dimension_properties, o.observation_type, o.float_data.data)
        for o in entry.observations
    ] == [
        ("StackingSensor_size2_VectorSensor_size1", [2], [1], 0, [1, 5]),
        ("Goal", [2], [1], 1, [0, 1]),
        ("Buffer", [2, 1], [4, 1], 0, [5, 0]),
        ("Grid", [4, 2, 3], [1, 2, 2], 0, []),
    ]
    files = entry.observations[3].compressed_data.split(b"\x89PNG")[1:]
    pixels = np.dstack([Image.open(io.BytesIO(b"\x89PNG" + file)) for file in files])
    assert pixels.transpose(2, 0, 1).tolist() == [*Teams.picture.tolist(), *[[[0] * 3] * 2] * 2]


def exchange_with(*answers):
    """Each answer is a command, or actions by behaviour. Returns what the player sent."""
    sent, answers = [], iter([None, RESET, *answers, QUIT])

    def exchange(message):
        sent.append(UnityMessageProto.FromString(message) if type(message) is bytes else message)
        reply, answer = messages.status_only(messages.OK), next(answers)
        if answer is None:
            reply.unity_input.rl_initialization_input.seed = 1
        elif isinstance(answer, int):
            reply.unity_input.rl_input.command = answer
        else:
            for name, actions in answer.items():
                for amount, choice in actions:
                    values = reply.unity_input.rl_input.agent_actions[name].value
                    values.add(continuous_actions=[amount], discrete_actions=[choice])
        return reply

    with pytest.raises(Closed):
        player.play(Teams, 2, exchange)
    return [message.unity_output for message in sent[2:]]


def test_each_team_gets_its_own_actions_and_a_reset_ends_no_episode():
    first, second, third = exchange_with({"Teams?team=1": [(1, 0), (2, 0)]}, RESET)
    brains = first.rl_initialization_output.brain_parameters
    assert [brain.brain_name for brain in brains] == ["Teams?team=0", "Teams?team=1"]
    lists = second.rl_output.agentInfos
    assert [[e.reward for e in lists[brain.brain_name].value] for brain in brains] == [
        [0, 0],
        [4, 8],
    ]
    for entry in third.rl_output.agentInfos["Teams?team=1"].value:
        assert (entry.done, entry.reward, entry.observations[0].float_data.data) == (0, 0, [0, 1])


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        ({"Teams?team=2": [(0, 0)]}, "there are only"),
        ({"Teams?team=0": [(0, 0)]}, "expected 2 actions"),
        ({"Teams?team=0": [(0, 0), (math.nan, 0)]}, "not a number"),
        ({"Teams?team=0": [(0, 0), (0, 3)]}, "out of range"),
        ({"Teams?team=0": [(0, 0), (0, 2)]}, "mask forbids"),
    ],
)
def test_a_bad_reply_is_refused(answer, complaint):
    with pytest.raises(messages.ProtocolError, match=complaint):
        exchange_with(answer)


def test_a_missing_numba_is_named_before_any_launch(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install (--python .+ )?numba"):
        player_program(EnvSettings(env="standin:pushblock"))
    assert player_program(EnvSettings(env="standin:reacher"))

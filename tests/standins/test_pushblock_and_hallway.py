"""PushBlock and Hallway: their rules, Unity's recordings, and Unity's models."""

import numpy as np
import pytest
from example_scenes import UnityModel, make_scene, mean_return, step
from shared_files import shared_file

from unity_rl.envs.scenes import pushblock
from unity_rl.envs.scenes.hallway import CUE, Hallway
from unity_rl.envs.scenes.pushblock import AGENT, BLOCK, PushBlock
from unity_rl.envs.scenes.world import World
from unity_rl.unity.demonstrations import read_demonstration


def recording(scene):
    return read_demonstration(shared_file(f"unity/demos/Expert{scene.name}.demo"))


def replay(scene, sensor, records):
    """Ours and Unity's newest frames of one sensor, [records, values], under the same actions."""
    demo, ours = recording(scene), []
    assert [each.shape for each in demo.spec.sensors] == [s.sent_shape for s in scene.sensors]
    entries = scene.advance()[-1]
    for record in records:
        ours.append(entries.observations[sensor][0])
        entries = step(scene, demo.actions.discrete[record + 1])[0]
    size = scene.sensors[sensor].shape[0]
    return np.array(ours)[:, -size:], demo.steps.observations[sensor][records, -size:], entries


@pytest.mark.parametrize(
    ("records", "agent", "yaw", "block"),
    [
        (range(19), (4.234, -0.379), 180, (-1.812, -4.378)),
        (range(70, 93), (5.297, 2.516), 220, (-4.946, 5.481)),
    ],
)
def test_pushblock_replays_a_recorded_episode(monkeypatch, records, agent, yaw, block):
    # The recording was made without the scene's stronger gravity: its agent falls for 0.4 s.
    monkeypatch.setattr(pushblock, "World", lambda areas, **_: World(areas, floor_friction=0))
    scene = make_scene(PushBlock)
    # Where they started is not recorded. These places fit the first six records.
    scene.world.place(0, AGENT, *agent, yaw=yaw)
    scene.world.place(0, BLOCK, *block)
    ours, theirs, last = replay(scene, 1, records)
    ours, theirs = ours.reshape(-1, 5), theirs.reshape(-1, 5)
    assert (ours[:, :4] == theirs[:, :4]).all(axis=1).mean() > 0.98
    assert 12 * abs(ours[:, 4] - theirs[:, 4]).mean() < 0.03
    assert last.done
    assert last.rewards[0] == pytest.approx(4.999, abs=1e-3)


def test_hallway_replays_a_recorded_episode():
    scene = make_scene(Hallway)
    scene.world.place(0, AGENT, -1.436, -12.139, yaw=196.236)  # fits the first 16 records
    scene.world.bodies["on"][0, CUE] = False  # its place is not recorded
    ours, theirs, _ = replay(scene, 0, range(39))
    walls = theirs.reshape(-1, 7)[:, 4] == 1
    ours, theirs = ours.reshape(-1, 7)[walls], theirs.reshape(-1, 7)[walls]
    assert ours[:, 4].mean() > 0.98
    assert 12 * abs(ours[:, 6] - theirs[:, 6]).mean() < 0.1


def test_pushblock_reads_its_parameters_and_starts_clear_of_the_goal():
    scene = make_scene(PushBlock, 64, block_scale=3, block_drag=2, dynamic_friction=0.4)
    agents, blocks = scene.world.bodies[:, AGENT], scene.world.bodies[:, BLOCK]
    assert blocks[["half_x", "half_z", "drag", "floor_friction"]][0].tolist() == (1.5, 1.5, 2, 0.5)
    assert min(agents["z"].min(), blocks["z"].min()) >= -8.35 + 2.5
    assert np.maximum(*(abs(agents[axis] - blocks[axis]) for axis in "xz")).min() >= 3.5


def test_pushblocks_upper_rays_see_only_walls():
    scene = make_scene(PushBlock)
    scene.world.place(0, AGENT, 0, -3, y=0.5, yaw=180)
    scene.world.place(0, BLOCK, 0, -6, y=0.375)
    upper, lower = (each[0, -35:-30] for each in scene.advance()[0].observations)
    assert upper.tolist() == pytest.approx([0, 0, 1, 0, 9.5 / 12], abs=1e-4)
    assert lower.tolist() == pytest.approx([1, 0, 0, 0, 1.5 / 12], abs=1e-4)


def test_pushblocks_upper_rays_see_nothing_until_the_agent_lands_as_in_the_recording(monkeypatch):
    monkeypatch.setattr(pushblock, "World", lambda areas, **_: World(areas, floor_friction=0))
    scene = make_scene(PushBlock)
    scene.world.place(0, AGENT, 4.234, -0.379)  # it keeps the heading that the scene gave it
    scene.world.place(0, BLOCK, -1.812, -4.378)
    ours, theirs, _ = replay(scene, 0, range(19))
    ours, theirs = (frames[:, 2::5] for frames in (ours, theirs))  # whether a wall is seen
    assert not ours[:5].any()
    assert not theirs[:5].any()
    assert ours[theirs == 1].mean() > 0.95  # not the reverse: a grazing sphere sometimes misses


def test_hallway_pays_for_the_goal_that_matches_the_cue():
    scene = make_scene(Hallway, 16)
    world, expected = scene.world, {}
    for area, bodies in enumerate(world.bodies):
        world.place(area, AGENT, 7, 19.7, y=0.5, yaw=0)
        goal = bodies[(bodies["x"] == 7) & (bodies["z"] == 22.29)][0]
        matches = world.tags[goal["tag"]] == world.tags[bodies[CUE]["tag"]] + "_Goal"
        expected[area] = 1 if matches else -0.1
    scene.advance()
    assert {b.agents[0]: b.rewards[0] for b in step(scene, 1) if b.done} == expected
    assert set(expected.values()) == {1, -0.1}


@pytest.mark.parametrize(("scene", "score"), [(PushBlock, 4.5), (Hallway, 0.6)])
@pytest.mark.slow
def test_unitys_model_scores_well_and_random_play_does_not(scene, score):
    assert mean_return(scene, scene.name, areas=16) > score
    assert mean_return(scene, areas=16) < score / 2


@pytest.mark.parametrize(
    ("scene_type", "ticks", "episodes"), [(PushBlock, 906, 323), (Hallway, 1472, 124)]
)
@pytest.mark.slow
def test_unitys_model_finishes_as_many_episodes_as_in_unity(scene_type, ticks, episodes):
    """The counts are from timer files that Unity's editor wrote."""
    scene = make_scene(scene_type, scene_type.default_areas)
    model, finished = UnityModel(scene, scene.name), 0
    while ticks > 0:
        for entries in scene.advance():
            if entries.done:
                finished += len(entries.agents)
                model.forget(entries.agents)
            else:
                scene.decide(entries.agents, model(entries))
                ticks -= scene.decision_period
    assert finished == pytest.approx(episodes, rel=0.12)

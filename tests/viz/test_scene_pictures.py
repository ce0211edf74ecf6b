"""Watching the stand-ins for Unity's example scenes."""

import importlib
from pathlib import Path

import av
import numpy as np
import pytest
from example_scenes import make_scene, step
from PIL import Image
from shared_files import shared_file

import unity_rl
from unity_rl.envs.scenes.drawing import TopView
from unity_rl.envs.scenes.dungeonescape import DungeonEscape
from unity_rl.envs.scenes.sorter import Sorter
from unity_rl.envs.scenes.world import World
from unity_rl.pools.opening import SCENES

BLUE, ORANGE, YELLOW = (62, 175, 255), (245, 150, 70), (245, 205, 80)
GREEN_PLUS, BLUE_SQUARE = (140, 238, 151), (62, 195, 255)


def pixels_of(picture, colour):
    """Their rows and columns, above the legend."""
    return np.argwhere((np.asarray(picture)[:-20] == colour).all(axis=2))


def test_bodies_are_drawn_where_they_are_and_an_arrow_points_ahead():
    world = World(2)
    world.add("agent", (4, 1, 4), x=-5, yaw=90, mass=1)
    world.add("block", (1, 1, 6), x=5, z=4, yaw=45, mass=1)
    world.add("key", (1, 1, 1))
    world.add_walls(11, 11, height=1)  # so that a unit is 24 pixels
    world.bodies["on"][0, 2] = False
    picture = TopView(world, agents=1).draw({})

    block = pixels_of(picture, ORANGE)
    assert block.mean(axis=0) == pytest.approx((300 - 4 * 24, 300 + 5 * 24), abs=1)
    assert np.corrcoef(block.T)[0, 1] < -0.9  # it runs up and to the right
    assert not len(pixels_of(picture, YELLOW))
    arrow = (picture[256:344, 136:224] != BLUE).any(axis=2)
    assert arrow[:, 70].sum() < arrow[:, 50].sum() < arrow[:, 30].sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENES)
def test_every_scene_is_drawn_as_it_moves(name):
    module = importlib.import_module(f"unity_rl.envs.scenes.{name}")
    scene = make_scene(next(each for key, each in vars(module).items() if key.lower() == name))
    draw, _ = scene.top_view()
    scene.advance()
    pictures = [draw()]
    for action in (1, 0 if scene.continuous_actions else 2):
        step(scene, action)
        pictures.append(draw())
    assert len(np.unique(np.stack(pictures).sum(axis=(2, 3)), axis=0)) > 1


def test_tiles_show_their_numbers():
    scene = make_scene(Sorter)
    draw, _ = scene.top_view()
    pictures = set()
    for number in (1, 2, 12):
        scene.world.bodies["on"][0, 1:21] = False
        scene.world.place(0, number, 10, 0, yaw=0)
        pictures.add(draw().tobytes())
    assert len(pictures) == 3


def test_the_holder_of_the_key_has_its_colour():
    scene = make_scene(DungeonEscape)
    draw, _ = scene.top_view()
    before = len(pixels_of(draw(), BLUE))
    scene.has_key[0, 1] = True
    assert len(pixels_of(draw(), BLUE)) == pytest.approx(before * 2 / 3, rel=0.1)


@pytest.mark.slow
def test_frames_follow_one_area_to_the_end_of_each_episode():
    model, env = shared_file("unity/onnx/GridWorldColab.onnx"), "standin:gridworldcolab"
    unity_rl.evaluate(model, env=env, episodes=18, seed=1, frames="out", video="a.gif")
    for episode in ("001", "002"):
        pictures = [Image.open(path) for path in sorted(Path(f"out/episode-{episode}").iterdir())]
        goals, agents = (
            np.array([pixels_of(each, colour).mean(axis=0) for each in pictures]) / (6 * 12.8)
            for colour in (GREEN_PLUS, BLUE_SQUARE)
        )
        assert np.ptp(goals, axis=0).max() < 0.1
        assert np.abs(np.diff(agents, axis=0)).sum(axis=1) == pytest.approx(1, abs=0.15)
        assert agents[-1] == pytest.approx(goals[-1], abs=0.1)
    with av.open("a.gif") as video:
        packet = next(video.demux())
        assert packet.duration * packet.time_base == pytest.approx(0.15)
    with pytest.raises(unity_rl.InputError, match="Only one player"):
        unity_rl.evaluate(model, env=env, video="a.gif", overrides={"num_envs": 2})

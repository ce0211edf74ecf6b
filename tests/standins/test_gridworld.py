"""The stand-ins for GridWorld and GridWorldColab."""

import numpy as np
import pytest
from example_scenes import make_scene, mean_return, step
from shared_files import shared_file

from unity_rl.envs.messages import ProtocolError
from unity_rl.envs.scenes.gridworld import CROSS, PLUS, GridWorld
from unity_rl.envs.scenes.gridworldcolab import GridWorldColab
from unity_rl.unity.demonstrations import read_demonstration

STAY, UP, DOWN, LEFT, RIGHT = range(5)
BLUE, GREEN, RED = (62, 195, 255), (140, 238, 151), (238, 92, 75)


def arranged(scene_type, agent, plus, cross, wanted=PLUS):
    scene = make_scene(scene_type)
    scene.cells[0], scene.goals[0], scene.wanted[0] = agent, {plus: PLUS, cross: CROSS}, wanted
    return scene, scene.advance()[0]


def covered(picture, colour):
    return (np.abs(picture.transpose(1, 2, 0) - colour) < 25).all(axis=2)  # allows for shading


def cell_of(picture, colour):
    row, column = np.argwhere(covered(picture, colour)).mean(axis=0)
    return int((column - 10) / 12.8), 4 - int(row / 12.8)


def test_pictures_masks_and_rewards_are_those_of_unitys_recording():
    demo = read_demonstration(shared_file("unity/demos/ExpertGridWorld.demo"))
    pictures, steps = (255 * demo.observations(0, slice(None))).round(), demo.steps
    for row, theirs in enumerate(pictures):
        if row == 0 or steps.ended[row - 1]:
            cells = (cell_of(theirs, colour) for colour in (BLUE, GREEN, RED))
            scene, ours = arranged(GridWorld, *cells)
        else:
            # Two episodes of a single move are recorded without it.
            ours = step(scene, {22: UP, 38: LEFT}.get(row, demo.actions.discrete[row]))[0]
        assert (ours.done, ours.rewards[0]) == (steps.ended[row], pytest.approx(steps.rewards[row]))
        # The recording, from an older script, never masks a move up or down.
        assert ours.done or (ours.forbidden[0] == steps.forbidden[row])[LEFT:].all()
        picture = ours.observations[0][0]
        for colour in (BLUE, GREEN, RED):
            assert (covered(picture, colour) == covered(theirs, colour)).all()
        assert np.abs(picture - theirs).max() <= 12  # faint shading


@pytest.mark.parametrize(
    ("wanted", "action", "reward"),
    [(PLUS, UP, 1), (PLUS, RIGHT, -1), (CROSS, UP, -1), (CROSS, RIGHT, 1)],
)
def test_the_goal_signal_says_which_goal_pays(wanted, action, reward):
    scene, first = arranged(GridWorld, (0, 0), (0, 1), (1, 0), wanted)
    assert first.observations[1].tolist() == [[wanted == PLUS, wanted == CROSS]]
    assert first.forbidden.tolist() == [[False, False, True, True, False]]
    ending = step(scene, action)[0]
    assert (ending.done, ending.interrupted, ending.rewards[0]) == (True, False, reward)


def test_colab_has_no_mask_and_a_move_off_its_grid_only_takes_time():
    scene, first = arranged(GridWorldColab, (0, 4), (2, 2), (3, 3))
    assert (first.forbidden, len(first.observations)) == (None, 1)
    entries = [step(scene, action)[0] for action in [LEFT, UP] * 50]
    assert [each.interrupted for each in entries] == [False] * 99 + [True]
    assert sum(each.rewards[0] for each in entries) == pytest.approx(-1)
    assert (entries[-1].observations[0] == first.observations[0]).all()


def test_parameters_set_the_grid_and_its_goals():
    scene = make_scene(GridWorld, 200, gridSize=3, numPlusGoals=5, numExGoals=3)
    for agent, goals in zip(scene.cells, scene.goals, strict=True):
        assert {agent, *goals} == set(np.ndindex(3, 3))
        assert sorted(goals.values()) == [PLUS] * 5 + [CROSS] * 3
    assert 0.4 < scene.wanted.mean() < 0.6
    with pytest.raises(ProtocolError, match="no room for the agent and 4 goals"):
        make_scene(GridWorld, gridSize=2, numPlusGoals=3)


def test_unitys_model_finds_the_plus_and_random_play_does_not():
    assert mean_return(GridWorldColab, "GridWorldColab", episodes=4) > 0.8
    assert mean_return(GridWorldColab, episodes=8) < 0.1
    assert mean_return(GridWorld, episodes=8) < 0.1

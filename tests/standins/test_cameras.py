"""The three kinds of camera scene. Each must be solvable from its picture alone."""

import numpy as np
import pytest

import unity_rl
from unity_rl.envs import firstperson, overhead, pellets


def where(picture, colour):
    return np.argwhere((picture.transpose(1, 2, 0) == colour).all(axis=2))


def play_overhead(picture):
    trap, goal, walker = (where(picture, colour).mean(axis=0) for colour in overhead.COLOURS)
    places = walker + overhead.SPEED * overhead.MOVES[1:]
    is_unsafe = np.linalg.norm(places - trap, axis=1) < overhead.REACH + 1
    return [1 + np.argmin(np.linalg.norm(places - goal, axis=1) + 100 * is_unsafe)]


def play_first_person(picture):
    goal = where(picture, firstperson.COLOURS[firstperson.GOAL])
    if not len(goal):
        return [0, 1]
    offset = goal[:, 1].mean() - 23.5
    return [1, (offset < -5) + 2 * (offset > 5)]


def play_pellets(picture):
    """Looks one row ahead."""
    centres = picture[:, 2::4, 2::4].transpose(1, 2, 0)
    cells = (centres[:, :, None] == pellets.COLOURS).all(axis=3).argmax(axis=2)
    columns = (cells[-1].argmax() + np.array([0, -1, 1])).clip(0, pellets.CELLS - 1)
    return [pellets.REWARDS[cells[-2, columns]].argmax()]


def mean_return(scene_type, policy, agents=100):
    scene = scene_type(agents, np.random.default_rng(0), None)
    scene.reset(np.arange(agents))
    returns, is_playing = np.zeros(agents), np.ones(agents, bool)
    actions = np.zeros((agents, len(scene.behavior.discrete_branches)))
    for _ in range(scene.behavior.max_step):
        (pictures,) = scene.observe()
        for agent in np.flatnonzero(is_playing):
            actions[agent] = policy(pictures[agent])
        rewards, ended = scene.act(actions)
        returns += rewards * is_playing
        is_playing &= ~ended
    return returns.mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scene_type", "expert", "score"),
    [
        (overhead.Overhead, play_overhead, 0.8),
        (firstperson.FirstPerson, play_first_person, 0.7),
        (pellets.Pellets, play_pellets, 1.6),
    ],
)
def test_a_player_that_sees_only_the_picture_scores_and_chance_does_not(scene_type, expert, score):
    random = np.random.default_rng(0)
    branches = scene_type.behavior.discrete_branches
    assert mean_return(scene_type, expert) > score
    assert mean_return(scene_type, lambda _: random.integers(branches)) < 0.2


def test_a_pillar_to_the_left_is_seen_on_the_left_and_grows_as_it_nears():
    scene = firstperson.FirstPerson(2, np.random.default_rng(0), None)
    scene.places[:] = [(-3, 4 + 2j, 0), (-3, 2 + 1j, 0)]  # both agents face east
    far, near = (where(each, firstperson.COLOURS[firstperson.GOAL]) for each in scene.observe()[0])
    assert far[:, 1].mean() == pytest.approx(11.5, abs=0.6)
    assert (np.ptp(far[:, 0]) + 1, np.ptp(near[:, 0]) + 1) == pytest.approx((12, 24), rel=0.1)
    assert not len(where(scene.observe()[0][0], firstperson.COLOURS[firstperson.TRAP]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["overhead", "firstperson", "pellets"])
def test_each_launches_and_sends_a_camera(name):
    (behavior,) = unity_rl.inspect(f"standin:{name}")["behaviors"].values()
    assert [sensor["shape"] for sensor in behavior["sensors"]] == [[3, 48, 48]]

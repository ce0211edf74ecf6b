"""The stand-in Reacher's dynamics, against mechanics and against Unity's recording."""

import numpy as np
import pytest
import reacher_recording as recording
from shared_files import shared_file

from unity_rl.envs.arms import INERTIA, MASS_CENTRE, Arms, Engine
from unity_rl.envs.reacher import Reacher
from unity_rl.envs.rotations import matrices
from unity_rl.envs.settings import Parameters

GRAVITY = 9.81
SHOULDER = np.array([0.0, 0.02, 0.0])


def make_scene(agents, **constants):
    parameters = Parameters(Reacher.behavior.parameters)
    for name, value in constants.items():
        parameters.set(name, lambda value=value: value, "")
    scene = Reacher(agents, np.random.default_rng(0), parameters)
    scene.reset(np.arange(agents))
    return scene


def arm_at(upper, lower, engine=None):
    """One still arm, its links swung by these angles from straight down towards −z."""
    state = np.zeros((2, 13))
    directions = [np.array([0, -np.cos(angle), -np.sin(angle)]) for angle in (upper, lower)]
    state[0, :3] = SHOULDER + 4.02 * directions[0]
    state[1, :3] = SHOULDER + 7.02 * directions[0] + 3 * directions[1]
    for link, angle in enumerate((upper, lower)):
        state[link, 3:7] = np.cos(angle / 2), 0, 0, -np.sin(angle / 2)
    arms = Arms(1, engine)
    arms.restore(state.reshape(1, 26))
    return arms


def test_mass_properties_match_a_numerical_integral():
    radius, height = np.meshgrid(np.arange(0.002, 1, 0.004), np.arange(-2.998, 4, 0.004))
    capsule = np.hypot(radius, np.maximum(np.abs(height) - 2.5, 0)) < 0.5
    hand = np.hypot(radius, height - 3) < 1
    for link, density in enumerate((1.0 * capsule, 1.0 * capsule + hand)):
        mass = density * radius
        centre = np.average(height, weights=mass)
        along = np.average(radius**2, weights=mass)
        across = np.average(radius**2 / 2 + (height - centre) ** 2, weights=mass)
        assert MASS_CENTRE[link] == pytest.approx(centre, abs=2e-3)
        assert INERTIA[link] == pytest.approx([across, along, across], rel=2e-3)


def test_torques_that_balance_gravity_hold_the_arm_level():
    arms = arm_at(np.pi / 2, np.pi / 2)
    # The upper link carries its own weight at 4.02 and the lower link's at the elbow.
    arms.torque[0, :, 0] = GRAVITY * np.array([4.02 + 7.02, 3 + MASS_CENTRE[1]])
    for _ in range(50):
        arms.step()
    np.testing.assert_allclose(arms.hand_positions()[0], [0, 0.02, -13.02], atol=0.1)


def test_small_swings_have_the_period_of_a_double_pendulum():
    upper, elbow, lower = 4.02, 7.02, 3 + MASS_CENTRE[1]
    mass = np.array([[upper**2 + elbow**2, elbow * lower], [elbow * lower, lower**2]])
    mass += np.diag(INERTIA[:, 0])
    stiffness = GRAVITY * np.diag([upper + elbow, lower])
    squared_rates, modes = np.linalg.eig(np.linalg.solve(mass, stiffness))
    slow = squared_rates.argmin()

    arms = arm_at(*0.02 * modes[:, slow], Engine(angular_drag=0.0))
    start, swing = arms.hand_positions()[0, 2], []
    for _ in range(400):
        arms.step()
        swing.append(arms.hand_positions()[0, 2])
    times = 0.02 * (np.arange(1, 401) + 0.5)  # semi-implicit Euler runs half a tick ahead
    expected = start * np.cos(np.sqrt(squared_rates[slow]) * times)
    np.testing.assert_allclose(swing, expected, atol=0.01 * abs(start))


@pytest.mark.slow
def test_arms_hold_together_for_an_episode_of_saturated_actions():
    holds = np.repeat([4, 16, 64, 256, 4000], 4)  # ticks between changes of action, per arm
    scene, random = make_scene(len(holds)), np.random.default_rng(0)
    actions, states = np.zeros((len(holds), 4)), []
    for tick in range(4000):
        changing = tick % holds == 0
        actions[changing] = random.choice([-np.inf, np.inf], (changing.sum(), 4))
        scene.act(actions)
        scene.simulate()
        states.append(scene.arms.observe())

    links = np.reshape(states, (-1, 2, 13))
    centres, directions = links[..., :3], matrices(links[..., 3:7])[..., 1]
    shoulder_gap = centres[:, 0] - 4.02 * directions[:, 0] - SHOULDER
    elbow_gap = centres[:, 0] + 3 * directions.sum(axis=1) - centres[:, 1]
    assert np.linalg.norm([shoulder_gap, elbow_gap], axis=2).max() < 0.25
    assert 10 < np.abs(links[..., 7:]).max() < 100
    np.testing.assert_allclose(np.linalg.norm(links[..., 3:7], axis=2), 1.0)


@pytest.mark.parametrize(("margin", "reward"), [(0.01, 0.01), (-0.01, 0.0)])
def test_the_goal_pays_when_it_touches_the_hand(margin, reward):
    # The hand, of radius 1, hangs 13 below the centre of an orbit of radius 8.
    scene = make_scene(1, goal_size=2 * (np.hypot(13, 8) - 1 + margin))
    assert scene.simulate() == [reward]


def test_goal_parameters():
    (observations,) = make_scene(200, goal_speed=3.0, deviation=2.0, deviation_freq=2.0).observe()
    x, height, z = observations[:, 26:29].T
    np.testing.assert_allclose(np.hypot(x, z), 8.0)
    np.testing.assert_allclose(height, 2 * np.cos(2 * np.arctan2(x, z)), atol=1e-9)
    speeds = observations[:, 32]
    assert (speeds.min(), speeds.max()) == pytest.approx((-3, 3), abs=0.2)


@pytest.mark.slow
def test_held_out_episodes_of_the_recording_are_predicted():
    path = shared_file("unity/demos/ExpertReacher.demo")
    held_out = recording.read_episodes(path)[1:]

    (hanging,) = make_scene(1).observe()
    np.testing.assert_allclose(hanging[0, :26], held_out[0].observations[0, :26], atol=1e-6)

    step = recording.replay(held_out, 1)
    assert len(step.recorded) == 2496
    assert np.percentile(np.abs(step.predicted - step.recorded), 90, axis=0).max() < 0.01
    np.testing.assert_allclose(step.predicted_reward, step.recorded_reward, atol=1e-6)

    errors = recording.hand_errors(recording.replay(held_out[-1:], 12), 12)
    assert np.median(errors["stand-in"]) < 0.01 * np.median(errors["hand stays still"])

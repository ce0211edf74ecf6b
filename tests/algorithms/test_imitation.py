"""From recordings to transitions, and what cloning, replay and the warm-up make of those."""

import dataclasses
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from probes import make_algorithm, set_linear, write_recording
from shared_files import shared_file
from support import TINY, vector_spec

import unity_rl
from unity_rl import InputError
from unity_rl.buffers.rollout import RolloutBatch
from unity_rl.envs import maze
from unity_rl.envs.game import Agent, Entry, Sensor, Side
from unity_rl.envs.recorder import record
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.rollout.exploration import Warmup
from unity_rl.settings.algorithms import RecordingSettings, WarmupSettings
from unity_rl.unity.demonstrations import read_demonstration

COUNTING = vector_spec(1, 0, (3,))


def transitions_of(path, spec=None, **settings):
    spec = spec or read_demonstration(Path(path)).spec
    recording = Recordings().load(RecordingSettings(path=str(path), **settings), spec)
    return recording[np.arange(len(recording))]


def real(name, **settings):
    return transitions_of(shared_file(f"unity/demos/{name}.demo"), **settings)


def test_a_recording_by_hand():
    steps = transitions_of(write_recording("a.demo", [3, 2]))
    assert steps.observations[0][:, 0].tolist() == [0, 1, 2, 10, 11]
    assert steps.next_observations[0][:, 0].tolist() == [1, 2, 3, 11, 12]
    assert steps.discrete_actions[:, 0].tolist() == [0, 1, 2, 1, 2]
    assert steps.rewards.tolist() == [1] * 5
    assert steps.terminated.tolist() == [False, False, True, False, True]
    assert (steps.previous == steps.numbers - 1).tolist() == [False, True, True, False, True]
    same = transitions_of("a.demo", action_record="same")
    assert same.discrete_actions[:, 0].tolist() == [0, 0, 1, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "wrong"), [("test", "same"), ("Expert3DBall", "next")])
def test_an_action_is_paired_with_the_tilt_that_it_causes(name, wrong):
    def correlation(steps):
        steps = steps[~steps.truncated]
        tilts = (steps.next_observations[0] - steps.observations[0])[:, 0]
        return np.corrcoef(tilts, steps.continuous_actions[:, 0])[0, 1]

    assert correlation(real(name)) > 0.98
    assert correlation(real(name, action_record=wrong)) < 0.5


@pytest.mark.parametrize(
    ("name", "wrong"), [("ExpertGridWorld", "same"), ("ExpertGrid_empty_obs", "next")]
)
def test_an_expert_keeps_to_the_masks_of_its_observation(name, wrong):
    recorded = read_demonstration(shared_file(f"unity/demos/{name}.demo")).steps
    masked = recorded.forbidden[:-1][~recorded.ended[:-1]].sum()
    assert real(name).forbidden.sum() == masked > 0
    # A mask gives way to a recorded action, whose cross-entropy would otherwise be infinite.
    shifted = real(name, action_record=wrong)
    assert shifted.forbidden.sum() < masked
    assert not np.take_along_axis(shifted.forbidden, shifted.discrete_actions, axis=1).any()


@pytest.mark.slow
def test_an_old_ending_is_also_the_next_episodes_first_decision():
    steps = real("ExpertBasic")
    assert (len(steps), steps.terminated.sum()) == (72, 10)
    assert np.array_equal(steps.previous[1:] == -1, steps.terminated[:-1])
    assert set(steps.observations[0][steps.previous == -1].argmax(axis=1)) == {10}
    # Its final observation is lost, so the step into a time limit is left out.
    steps = real("ExpertReacher")
    assert (len(steps), steps.truncated.sum(), (steps.previous == -1).sum()) == (3497, 0, 4)


def test_choices_that_a_branch_lacks_are_left_out(caplog):
    path = write_recording("a.demo", [4], expert=lambda entry: [0, 3, 1, 2][int(entry[1][0][0])])
    steps = transitions_of(path)
    assert steps.observations[0][:, 0].tolist() == [0, 2, 3]
    assert (steps.previous == -1).tolist() == [True, True, False]
    assert "1 steps of a.demo choose an action that their branch lacks" in caplog.text
    with pytest.raises(InputError, match=r"b\.demo holds no step to learn from"):
        transitions_of(write_recording("b.demo", [2], expert=lambda entry: -1))


def test_a_users_recording_with_such_choices_can_be_used(caplog):
    steps = real("user_Colony")
    assert 0 < len(steps) < 81
    assert (steps.discrete_actions < [7, 4]).all()
    assert f"{81 - len(steps)} steps of" in caplog.text


@pytest.mark.parametrize("name", ["ExpertGridWorld", "testhybridvis"])  # floats, and PNG
def test_an_image_is_stored_as_the_scene_sends_it(name):
    path = shared_file(f"unity/demos/{name}.demo")
    spec = read_demonstration(path).spec
    images = {}
    for dtype in ("uint8", "float32"):
        sensors = (dataclasses.replace(spec.sensors[0], dtype=dtype), *spec.sensors[1:])
        scene = dataclasses.replace(spec, sensors=sensors)
        images[dtype] = transitions_of(path, scene).observations[0]
        assert images[dtype].dtype == dtype
    np.testing.assert_allclose(images["float32"], images["uint8"] / 255, atol=0.002)


def test_a_folder_fills_replay_with_each_files_own_episodes():
    write_recording("demos/1.demo", [3, 2])
    write_recording("demos/2.DEMO", [4], first=50)
    for other in ("._1.demo", "1.demo.meta"):
        Path("demos", other).write_text("not a recording")
    algorithm = make_algorithm("dqn", COUNTING, replay_recording={"path": "demos"})
    for _ in range(2):  # as when it resumes with its replay
        algorithm.learn_from_recordings()
    assert (algorithm.replay.transition_count, algorithm.transitions) == (9, 0)
    sample = algorithm.replay.sample(300, 9, 1)
    seen, last = (each[0][:, 0].numpy() for each in (sample.observations, sample.next_observations))
    assert set(zip(seen, last, strict=True)) == {
        (count, end) for start, end in [(0, 3), (10, 12), (50, 54)] for count in range(start, end)
    }
    assert np.array_equal(sample.rewards[:, 0], last - seen)
    assert np.array_equal(sample.discrete_actions[:, 0], seen % 3)


def test_a_folder_that_is_empty_or_mixed_is_refused():
    Path("demos").mkdir()
    with pytest.raises(InputError, match=r"demos holds no \.demo file"):
        transitions_of("demos", COUNTING)
    write_recording("demos/1.demo", [3])
    write_recording("demos/2.demo", [3], size=2)
    with pytest.raises(InputError, match=r"2\.demo was recorded with 1 sensor \(.*2 values"):
        transitions_of("demos", COUNTING)


@pytest.mark.parametrize("part", ["gail", "cloning"])
@pytest.mark.parametrize(
    ("recorded", "shapes"),
    [
        ({"size": 8, "choices": 6}, ["8 values", "10 values"]),
        ({"size": 10, "choices": 1}, ["(1 choice)", "(6 choices)"]),
    ],
)
def test_a_recording_of_another_shape_is_refused_before_training(
    part, recorded, shapes, train_fake, observed
):
    overrides = {f"algorithm.{part}.path": write_recording("other.demo", [3], **recorded)}
    with pytest.raises(InputError) as refusal:
        train_fake("--observations 10 --actions 0 --branches 6", overrides)
    assert all(each in str(refusal.value) for each in ["other.demo", *shapes])
    assert not observed


def test_a_warm_up_draws_a_recordings_actions():
    path = write_recording("a.demo", [4], expert=lambda entry: 2 * (entry[1][0][0] > 0).item())
    warmup = Warmup(COUNTING, WarmupSettings(steps=4000, table=path), seed=0)
    actions = warmup.act(np.zeros((4000, 3), bool), np.zeros((4000, 0)), np.arange(4000))
    assert np.bincount(actions.discrete[:, 0]) / 4000 == pytest.approx([0.25, 0, 0.75], abs=0.03)


@pytest.mark.parametrize(("name", "mean"), [("ppo", 2), ("sac", math.tanh(2))])
def test_the_cloning_loss_by_hand(name, mean):
    cloning = {"path": write_recording("a.demo", [3])}
    cloning = make_algorithm(name, COUNTING, cloning=cloning).cloning
    cloning._policy = make_algorithm(name, vector_spec(1, 1, (3,)), hidden_sizes=[]).policy
    biases = [2.0, *[0.0] * (name == "sac"), 0, math.log(3), 99]
    set_linear(cloning._policy.actor.head, [0.0] * len(biases), biases)
    forbidden = torch.tensor([[False, False, True]] * 2)
    batch = RolloutBatch([], forbidden, torch.tensor([[0.0], [1.0]]), torch.tensor([[0], [1]]))
    expected = (mean**2 + (mean - 1) ** 2 - math.log(0.25) - math.log(0.75)) / 2
    assert cloning.loss(torch.zeros(2, 1), batch).item() == pytest.approx(expected)


def test_cloning_fades_out_over_its_steps():
    path, moves = write_recording("a.demo", [3]), []
    for steps in (0, 75, 100, 500):
        settings = {"path": path, "steps": 100, "strength": 0.5}
        algorithm = make_algorithm("ppo", COUNTING, cloning=settings, learning_rate=0.1)
        algorithm.transitions, before = steps, algorithm.policy.flat_weights()
        algorithm.run_cloning(1)  # Adam's first step is the rate
        moves.append((algorithm.policy.flat_weights() - before).abs().max().item())
        assert ("Losses/Pretraining Loss" in algorithm.metrics()) == (steps < 100)
    assert moves == pytest.approx([0.05, 0.0125, 0, 0], abs=1e-5)


@pytest.mark.parametrize("load", ["load_weights", "load_state_dict"])
@pytest.mark.parametrize(
    ("name", "part"),
    [("ppo", "cloning"), ("sac", "cloning"), ("ppo", "gail"), ("dqn", "replay_recording")],
)
def test_recordings_leave_loaded_weights_as_they_are(name, part, load):
    source = make_algorithm(name, COUNTING)
    source.policy.encoder.update_normalizers([np.float32([[-3], [5]])])
    algorithm = make_algorithm(name, COUNTING, **{part: {"path": write_recording("a.demo", [9])}})
    getattr(algorithm, load)(source.state_dict())
    algorithm.learn_from_recordings()
    assert torch.equal(algorithm.policy.flat_weights(), source.policy.flat_weights())
    if name == "ppo":  # nor does its normaliser move during the first rollout
        algorithm.observe(transitions_of("a.demo"))
        assert torch.equal(algorithm.policy.flat_weights(), source.policy.flat_weights())
    if part == "replay_recording":
        assert algorithm.replay.transition_count == 9


def test_the_background_comes_from_the_recording_so_that_play_leaves_a_clone_as_it_is():
    agent = Agent(Side("A?team=0", (Sensor("grid", (1, 4, 4)),), 3))
    entry = Entry(agent, [np.full(16, 0.25, np.float32)])

    def episode():
        yield [entry]
        return [entry._replace(done=True)]

    Path("a.demo").write_bytes(record(episode, lambda entry: 0, episodes=3))
    algorithm = make_algorithm(
        "ppo", read_demonstration(Path("a.demo")).spec, cloning={"path": "a.demo"}
    )
    algorithm.learn_from_recordings()
    algorithm.update_normalizers([np.ones((2, 1, 4, 4), np.float32)])
    assert (algorithm.policy.encoder.image_encoders[0].background.image == 0.25).all()


@pytest.mark.slow
def test_a_clone_with_memory_counts_past_the_length_of_its_windows():
    torch.manual_seed(0)
    agent = Agent(Side("A?team=0", (Sensor("blank", (1,)),), 3))
    entry, answers = Entry(agent, [np.zeros(1, np.float32)]), [0, 0, 0, 0, 1, 2]

    def episode():
        for _ in answers:
            yield [entry]
        return [entry._replace(done=True)]

    given = iter(answers * 4)
    Path("a.demo").write_bytes(record(episode, lambda entry: next(given), episodes=4))
    settings = {"memory": {"size": 16, "sequence_length": 3}, "learning_rate": 0.02}
    cloning = {"path": "a.demo", "initial_updates": 200}
    algorithm = make_algorithm("ppo", COUNTING, cloning=cloning, **settings)
    algorithm.learn_from_recordings()
    blank, memory, chosen = np.zeros((1, 1), np.float32), np.zeros((1, 16), np.float32), []
    for _ in answers:
        actions = algorithm.policy.act((blank, memory), np.zeros((1, 3), bool), explore=False)
        memory = actions.memory
        chosen.append(actions.discrete.item())
    assert chosen == answers


@pytest.mark.slow
def test_the_maze_records_an_expert_whose_clone_finds_the_way(run):
    subprocess.run([sys.executable, "-m", maze.__name__, "--record", "maze.demo"], check=True)
    steps = transitions_of("maze.demo")
    assert (len(steps), steps.terminated.sum(), steps.rewards.sum()) == (440, 10, 10)
    overrides = TINY | {"algorithm.cloning.path": "maze.demo", "algorithm.learning_rate": 0.01}
    unity_rl.train("sac", env="standin:maze", max_steps=30, seed=0, overrides=overrides)
    assert unity_rl.evaluate(run, episodes=2)["behaviors"]["Maze"]["mean_return"] == 1


@pytest.mark.slow
def test_cloning_unitys_expert_alone_balances_the_stand_in():
    """Random actions drop the ball within about 25 steps, for a return under 2."""
    path = shared_file("unity/demos/Expert3DBall.demo")
    overrides = {"algorithm.cloning.path": path, "max_episode_steps": 200}
    summary = unity_rl.train("ppo", env="standin:3dball", max_steps=12, seed=0, overrides=overrides)
    assert summary["behaviors"]["3DBall"]["updates"] == 0
    assert unity_rl.evaluate(summary["run"], episodes=12)["behaviors"]["3DBall"]["mean_return"] > 6


def test_a_name_that_starts_with_a_tilde_is_a_file_and_not_a_user():
    write_recording("~$maze.demo", [3], size=4, choices=2)
    (described,) = unity_rl.inspect("~$maze.demo")["behaviors"].values()
    assert described["episodes"] == 1

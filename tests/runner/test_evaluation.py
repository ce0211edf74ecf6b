"""What eval plays and says, and the model that export writes for a build."""

import json
from pathlib import Path

import onnx
import pytest
from scripted_pool import Behavior, config, curriculum

import unity_rl
from unity_rl import InputError

RUN = Path("results/x")


@pytest.fixture
def in_lesson_1(scene):
    """Of three, with a checkpoint from lesson 0. The reward is the parameter."""
    scene["A"] = Behavior(reward=lambda turn: turn.parameters["level"])
    lessons = curriculum(3, 2, 1, threshold=2.5, min_lesson_length=30)
    unity_rl.train(config(max_steps=300, checkpoint_interval=100, environment_parameters=lessons))


@pytest.mark.slow
def test_every_policy_of_a_run_plays_in_the_lesson_that_it_reached(in_lesson_1, cli):
    (first,) = RUN.glob("A/checkpoint-100_*")
    for arguments in ([RUN], [RUN / "A.onnx"], [RUN, "--checkpoint", first.name]):
        status, output, _ = cli("eval", *arguments)
        assert (status, output[:19]) == (0, "A: mean return 2.00")
        assert "Parameter 'level' was 2.0, in lesson 1 ('Level C')." in output
    assert f"played by {first} (step 100), with sampled actions" in output

    result = json.loads(cli("eval", RUN, "--json")[1])
    assert result["lessons"] == {"level": {"number": 1, "name": "Level C"}}
    assert (result["parameters"], result["complete"]) == ({"level": 2}, True)
    status, output, _ = cli("inspect", RUN / "A.onnx")
    for line in ('lessons: {"level": 1}', "step: 300", "input: obs_0 [batch, 1]", "score: 2"):
        assert f"  {line}\n" in output


@pytest.mark.slow
def test_another_lesson_can_be_chosen(in_lesson_1):
    for lesson, value in [(0, 3), ("last", 1), ("level d", 3), ({"level": 2}, 1), ("level=0", 3)]:
        assert unity_rl.evaluate(RUN, lesson=lesson)["behaviors"]["A"]["mean_return"] == value
    for lesson in (3, -1, "Hard", "levle=0", ""):
        with pytest.raises(InputError, match=r"There is no lesson .* lesson 2 \('Level B'\)"):
            unity_rl.evaluate(RUN, lesson=lesson)


@pytest.mark.slow
def test_a_misspelt_parameter_is_caught(in_lesson_1, caplog):
    for name in ("levle", "Level"):
        with pytest.raises(InputError, match="Did you mean 'level'"):
            unity_rl.evaluate(RUN, overrides={f"environment_parameters.{name}": 7})
    result = unity_rl.evaluate(RUN, overrides={"environment_parameters.level": 7})
    assert (result["behaviors"]["A"]["mean_return"], result["lessons"]) == (7, {})
    unity_rl.evaluate(RUN, overrides={"environment_parameters.wind": 7})
    assert "never set the parameter 'wind'" in caplog.text
    with pytest.raises(InputError, match=r"no parameter 'lvel'\. Did you mean 'level'"):
        unity_rl.train("ppo", run_id="x", resume=True, overrides={"environment_parameters.lvel": 1})


@pytest.mark.slow
def test_whole_episodes_are_scored_whatever_cut_them_in_training(scene, final_evaluation):
    scene["A"] = Behavior(length=lambda agent: 10, reward=lambda turn: 1)
    settings = config(max_steps=200, max_episode_steps=4, evaluation={"interval": 200})
    result = unity_rl.train(settings)["behaviors"]["A"]
    assert (result["evaluation_return"], result["shipped"]["score"]) == (1, 1)
    scores = unity_rl.evaluate(RUN)["behaviors"]["A"]
    assert (scores["mean_return"], scores["mean_length"]) == (1, 10)
    assert unity_rl.evaluate(RUN, overrides={"max_episode_steps": 5})["behaviors"]["A"][
        "mean_length"
    ] == pytest.approx(5)


@pytest.mark.slow
def test_an_endless_scene_is_cut_as_in_training(scene, monkeypatch):
    monkeypatch.setattr("unity_rl.runner.evaluation.OVERDUE_DECISIONS", 150)
    scene["A"] = Behavior(length=lambda agent: 10**9 if agent else 4)
    unity_rl.train(config(max_steps=100, max_episode_steps=4))
    assert unity_rl.evaluate(RUN)["behaviors"]["A"]["mean_length"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval results/x --opponent random", "needs a scene with two teams"),
        ("eval results/x --opponent nobody", "does not exist"),
        ("eval results/x --lesson 1", "needs a curriculum"),
        ("eval results/x --sampled", "always takes its best action"),
        ("eval results/x --sampled --deterministic", "not allowed with"),
        ("export results/x --sampled", "always takes its best action"),
        ("export results/x --package-version 21", "not a version"),
        ("export results/x --out model.txt", "End its name with .onnx"),
        ("inspect results/x/missing.onnx", "Cannot read"),
    ],
)
def test_bad_arguments(arguments, message, scene, cli):
    unity_rl.train(config(max_steps=20, algorithm={"name": "dqn", "hidden_sizes": [4]}))
    status, _, errors = cli(*arguments.split())
    assert (status, message in errors) == (2, True)


def test_a_model_waits_for_its_own_behaviour(train_fake, run):
    train_fake("--late-behavior 30")
    (run / "Late.onnx").rename(run / "Best so far.onnx")
    assert list(unity_rl.evaluate(run / "Best so far.onnx", lesson=None)["behaviors"]) == ["Late"]


def test_a_crash_fails_the_evaluation_unless_restarts_are_asked_for(train_fake, run, cli):
    train_fake(progress=False)
    crash = ["--env-args", "--fail", "exit", "--at", 15, "--launches", 1]
    status, output, errors = cli("eval", run, "--json", *crash)
    assert (status, output, "the last words" in errors) == (1, "", True)
    status, output, _ = cli("eval", run, "--json", "--set", "max_restarts=1", *crash)
    result = json.loads(output)
    assert (status, result["restarts"], result["dropped_episodes"]) == (0, 1, 4)


def test_the_model_is_written_for_the_announced_package(train_fake, run, cli):
    def inputs(path):
        return [each.name for each in onnx.load(path).graph.input]

    train_fake("--package-version 1.0.8", progress=False)
    assert inputs(run / "Fake.onnx") == ["vector_observation"]
    status, output, _ = cli("export", run, "--package-version", "3.0.0", "--out", "é x/New.onnx")
    assert (status, inputs(output.strip())) == (0, ["obs_0"])
    assert unity_rl.inspect("é x/New.onnx")["model"]["metadata"]["package_version"] == "3.0.0"
    assert inputs(run / "Fake.onnx") == ["vector_observation"]
    assert "rejects models of format 3" in cli("eval", run, "--checkpoint", "é x/New.onnx")[2]


@pytest.mark.extended
def test_a_renamed_sensor_never_swaps_the_inputs(train_fake, run, caplog):
    def score(*arguments, **options):
        return unity_rl.evaluate(*arguments, **options)["behaviors"]["Fake"]["mean_return"]

    fast = {"algorithm.learning_rate": 0.01, "algorithm.gamma": 0, "algorithm.steps_per_update": 4}
    before, after = (
        "--sensors Aim Noise --observations 1",
        "--sensors Target Noise --observations 1",
    )
    train_fake(f"{before} --agents 20", fast, max_steps=2000)
    unity_rl.export(run, deterministic=True)
    assert score(run) > 8.5  # of 10; always answering 0 gets 6
    with pytest.raises(InputError, match="would swap the model's inputs"):
        score(run, env_args=after.split())
    assert score(run, env_args=after.split(), deterministic=True) > 8.5

    train_fake(after, fast, max_steps=2040, resume=True)
    unity_rl.export(run, deterministic=True)
    assert score(run / "Fake.onnx") > 8.5

    both = "--sensors Zed Other --observations 1"
    with pytest.raises(InputError, match="renamed_sensors"):
        train_fake(both, fast, run_id="y", initialize_from="sac")
    renamed = fast | {"renamed_sensors": {"Target": "Zed"}}
    train_fake(both, renamed, run_id="y", initialize_from="sac", max_steps=4, force=True)
    assert score(run.with_name("y"), deterministic=True) > 8.5

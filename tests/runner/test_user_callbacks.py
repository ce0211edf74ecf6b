"""A program's own callbacks, Ctrl+C in a program, and the examples of docs/python.md."""

import re
import signal
from pathlib import Path

import pytest
import yaml
from scripted_pool import STILL, Behavior, config, curriculum
from shared_files import ROOT
from support import TINY, read_summary, train_pendulum

import unity_rl
from unity_rl import InputError
from unity_rl.runner.selection import load_latest
from unity_rl.storage.ranking import latest_step

PAGE = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")


def example(word):
    (code,) = [each for each in re.findall(r"(?s)```python\n(.*?)```", PAGE) if word in each]
    return code


class At(unity_rl.Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step(self, trainers):
        if any(each.steps == self.step for each in trainers.values()):
            self.act(self.run)


def test_a_callback_stops_a_run_with_a_normal_save(run):
    summary = train_pendulum(callbacks=[At(60, lambda run: run.stop())], max_steps=1000)
    assert (summary["status"], latest_step(run / "Pendulum-v1")) == ("stopped", 60)
    assert Path(summary["models"]["Pendulum-v1"]).exists()
    assert train_pendulum(resume=True, max_steps=80)["behaviors"]["Pendulum-v1"]["steps"] == 80


@pytest.mark.parametrize("hook", ["on_metrics", "on_save", "on_step", "on_training_end"])
def test_a_failing_callback_loses_nothing_and_its_own_error_is_raised(hook, run):
    def fail(*_):
        raise FileNotFoundError("mine")

    callback = type("Failing", (unity_rl.Callback,), {hook: fail})()
    with pytest.raises(FileNotFoundError, match="mine"):
        train_pendulum(callbacks=[callback], overrides=TINY | {"log_interval": 60})
    summary = read_summary(run)
    assert summary["status"] == "failed" and (run / "Pendulum-v1.onnx").exists()
    assert latest_step(run / "Pendulum-v1") == summary["behaviors"]["Pendulum-v1"]["steps"] > 0


@pytest.mark.parametrize(
    "given", [{"algorithm": STILL}, {"behaviors": {"A": {"trainer_type": "ppo"}}}]
)
def test_parameters_of_a_callback_reach_the_game_and_outlast_the_run(given, scene):
    scene["A"] = Behavior(reward=lambda turn: turn.parameters.get("size", 0))
    callback = At(200, lambda run: run.set_parameters({"size": 7}))
    summary = unity_rl.train(given, env="standin:nim", max_steps=600, callbacks=[callback])
    assert summary["behaviors"]["A"]["mean_return"] == 7
    assert unity_rl.evaluate(summary["run"], episodes=4)["behaviors"]["A"]["mean_return"] == 7
    unity_rl.train(given, env="standin:nim", max_steps=700, resume=True)
    assert scene.pools[-1].parameters == {"size": 7}


def test_parameters_of_a_callback_are_in_the_next_checkpoint_and_keep_the_behaviors_section(scene):
    callback = At(200, lambda run: run.set_parameters({"size": 7}))
    run = Path(unity_rl.train(config(max_steps=400), callbacks=[callback])["run"])
    (checkpoint,) = load_latest(run).values()
    text = (run / "configuration.yaml").read_text()
    assert list(yaml.safe_load(text)["behaviors"]) == ["A"]
    assert "size" in yaml.safe_load(text)["environment_parameters"]
    assert checkpoint.settings_files["configuration.yaml"] == text


def test_parameters_that_are_set_after_the_last_save_are_stored_too(scene):
    class Late(unity_rl.Callback):
        def on_save(self, trainer):
            self.run.set_parameters({"size": 7})

    unity_rl.train(config(max_steps=40), callbacks=[Late()])
    unity_rl.train(config(), max_steps=80, resume=True)
    assert scene.pools[-1].parameters == {"size": 7}


def test_parameters_that_are_set_in_the_round_of_a_stop_are_those_of_the_resume(scene):
    callbacks = [At(200, lambda run: run.set_parameters({"size": 7})), At(200, lambda r: r.stop())]
    summary = unity_rl.train(config(max_steps=400), callbacks=callbacks)
    assert summary["status"] == "stopped" and summary["models"]
    unity_rl.train(config(max_steps=400), resume=True)
    assert scene.pools[-1].parameters == {"size": 7}


def test_what_a_callback_cannot_do_is_refused(scene):
    lessons = curriculum(1, 2, measure="progress", threshold=0.9)
    callback = At(40, lambda run: run.set_parameters({"level": 7}))
    with pytest.raises(InputError, match="follows a curriculum"):
        unity_rl.train(config(environment_parameters=lessons), callbacks=[callback])
    with pytest.raises(InputError, match=r"subclass of unity_rl\.Callback"):
        train_pendulum(callbacks=[At])
    with pytest.raises(InputError, match="on_metric would never be called"):
        train_pendulum(callbacks=[type("Typo", (unity_rl.Callback,), {"on_metric": print})()])


@pytest.mark.parametrize("step", [60, 100])  # the last is after the last check for a signal
def test_ctrl_c_saves_and_then_ends_a_loop_of_runs(step, tmp_path):
    interrupt = At(step, lambda run: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        for seed in range(2):
            train_pendulum(seed=seed, run_id=f"r{seed}", callbacks=[interrupt])
    (run,) = (tmp_path / "results").iterdir()
    assert latest_step(run / "Pendulum-v1") == step and (run / "Pendulum-v1.onnx").exists()


def test_a_keyboard_interrupt_that_a_callback_raises_is_raised_again(run):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_pendulum(callbacks=[At(60, interrupt)])
    assert (read_summary(run)["status"], latest_step(run / "Pendulum-v1")) == ("stopped", 60)


@pytest.mark.slow
def test_the_example_of_a_callback_runs():
    names = {}
    exec(example("class Harder"), names)
    assert names["summary"]["status"] == "stopped"
    assert unity_rl.evaluate(names["summary"]["run"], episodes=1)["parameters"] == {"mass": 3}


@pytest.mark.slow
def test_the_example_of_load_runs():
    names = {}
    exec(example("unity_rl.load("), names)
    assert names["total"] > -1200 and len(names["returns"]) > 1

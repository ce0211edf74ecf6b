"""The interface between the training loop and its callbacks."""

import itertools

import pytest
from scripted_pool import Behavior, config
from support import TINY, logged_scalars, train_pendulum

import unity_rl
from unity_rl import RunError
from unity_rl.algorithms.base import Algorithm
from unity_rl.runner.metrics import Stopwatch
from unity_rl.runner.trainer import Callback


@pytest.fixture
def heard(monkeypatch):
    """Each event that reaches a run's last callback, with its arguments."""
    events, listener = [], Callback()
    for name in (name for name in dir(Callback) if name.startswith("on_")):
        setattr(listener, name, lambda *given, name=name: events.append((name, *given)))
    monkeypatch.setattr("unity_rl.runner.loop.ProgressCallback", lambda _: listener)
    return events


def test_a_callback_hears_the_whole_run_and_gets_the_metrics_of_tensorboard(heard, run):
    train_pendulum(overrides=TINY | {"log_interval": 80})
    names = [name.removeprefix("on_") for name, _ in itertools.groupby(e[0] for e in heard)]
    assert names == [
        *("training_start", "behavior_start", "step", "metrics", "step", "metrics", "save"),
        *("step", "training_end", "behavior_end", "run_end"),
    ]
    periodic, at_the_save = (event[2] for event in heard if event[0] == "on_metrics")
    assert (periodic.step, periodic.is_periodic, at_the_save.is_periodic) == (80, True, False)
    logged = {tag: each[80] for tag, each in logged_scalars(run / "Pendulum-v1").items()}
    assert "Losses/Q1 Loss" in logged
    assert periodic.scalars == pytest.approx(logged)


def test_callbacks_see_a_divergence_and_still_get_to_clean_up(heard, monkeypatch):
    monkeypatch.setattr(Algorithm, "metrics", lambda _: {"Loss": float("nan")})
    with pytest.raises(RunError, match="diverged: 'Loss'"):
        train_pendulum(overrides=TINY | {"log_interval": 10})
    assert [event[0] for event in heard[-4:-1]] == [
        "on_metrics",
        "on_training_end",
        "on_behavior_end",
    ]


def test_inference_opens_no_second_game_for_evaluations_that_never_come(scene):
    unity_rl.train(config(evaluation={"interval": 20}), inference=True, max_steps=40)
    assert len(scene.pools) == 1


def test_the_tip_on_speed_is_for_the_algorithms_that_learned(scene, monkeypatch, caplog):
    def mostly_learning(self, seconds):
        self.seconds |= {"policy": 1, "learning": 1e6}

    monkeypatch.setattr(Stopwatch, "add", mostly_learning)
    caplog.set_level("INFO")
    scene["B"] = Behavior()
    own = {"A": {"algorithm": {"name": "sac"}}, "B": {"frozen": True}}
    unity_rl.train(config(max_steps=40, algorithm={"name": "ppo"}, per_behavior=own))
    assert (
        "faster, raise algorithm.steps_per_update or lower algorithm.hidden_sizes." in caplog.text
    )

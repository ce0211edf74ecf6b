"""Behaviours that play without learning while others train."""

import logging
from pathlib import Path

import pytest
import torch
from scripted_pool import Behavior, config, curriculum

import unity_rl
from unity_rl.errors import InputError
from unity_rl.runner.selection import load_latest
from unity_rl.settings.loading import load_settings

PPO = {"name": "ppo", "hidden_sizes": [4], "rollout_size": 64, "batch_size": 64, "actor_epochs": 1}
SAC = {"name": "sac", "hidden_sizes": [4], "batch_size": 8, "warmup": {"steps": 20}}


def latest(run="x"):
    return {each.behavior: each for each in load_latest(Path("results", run)).values()}


def is_same_policy(first, second):
    policies = [each.algorithm["policy"] for each in (first, second)]
    moments = [each["encoder.normalizer._extra_state"]["moments"] for each in policies]
    return torch.equal(*moments) and all(
        torch.equal(value, policies[1][key])
        for key, value in policies[0].items()
        if isinstance(value, torch.Tensor)
    )


@pytest.fixture
def hunt(scene):
    scene.clear()
    scene.update(Hunter=Behavior(), Runner=Behavior())
    return scene


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [PPO, SAC], ids=["ppo", "sac"])
def test_max_steps_of_0_plays_on_unchanged_and_can_be_undone(algorithm, hunt, caplog):
    settings = config(algorithm=algorithm, max_steps=100)
    unity_rl.train(settings, run_id="first")
    first = latest("first")
    caplog.clear()
    own = {"Hunter": {"max_steps": 0}}
    summary = unity_rl.train(settings | {"per_behavior": own}, initialize_from="first")
    assert summary["status"] == "finished" and summary["behaviors"]["Hunter"]["frozen"]
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert Path(summary["models"]["Hunter"]).is_file()
    assert not is_same_policy(latest()["Runner"], first["Runner"])

    unity_rl.train(settings | {"per_behavior": own}, resume=True, max_steps=150)
    assert latest()["Runner"].steps >= 150
    assert is_same_policy(latest()["Hunter"], first["Hunter"])

    unity_rl.train(settings, resume=True)
    assert latest()["Hunter"].steps >= 100
    assert not is_same_policy(latest()["Hunter"], first["Hunter"])


def test_a_frozen_team_is_an_opponent_and_never_gets_a_turn(hunt):
    hunt["Runner"] = Behavior(team=1, reward=lambda turn: 1)
    own, self_play = {"Hunter": {"frozen": True}}, {"team_change": 40}
    settings = config(algorithm=PPO, max_steps=200, self_play=self_play, per_behavior=own)
    behaviors = unity_rl.train(settings)["behaviors"]
    assert behaviors["Runner"]["elo"] > 1200
    assert behaviors["Runner"]["updates"] and not behaviors["Hunter"]["updates"]


def test_lessons_that_go_by_a_frozen_behaviour_wait(hunt):
    lessons = curriculum(0, 1, behavior="Hunter", measure="progress", min_lesson_length=0)
    own = {"Hunter": {"frozen": True}}
    summary = unity_rl.train(config(max_steps=20, per_behavior=own, environment_parameters=lessons))
    assert hunt.pools[0].parameters == {"level": 0}
    assert "'Hunter', which is frozen" in summary["unmet"][0]


def test_the_run_waits_for_a_behaviour_that_learns(hunt, monkeypatch):
    monkeypatch.setattr("unity_rl.runner.episodes.ABSENT_EXCHANGES", 20)
    hunt["Runner"] = Behavior(arrives=10)
    settings = config(max_steps=20, per_behavior={"Hunter": {"frozen": True}})
    assert unity_rl.train(settings)["behaviors"]["Runner"]["steps"] >= 20
    del hunt["Runner"]
    with pytest.raises(InputError, match=r"appeared \('Hunter'\) is frozen"):
        unity_rl.train(settings, run_id="y")
    with pytest.raises(InputError, match="Every behaviour is frozen"):
        unity_rl.train(settings, run_id="z", max_steps=0)


@pytest.mark.parametrize(
    "section",
    [
        {"max_steps": "0"},
        {"frozen": "true"},
        {"hyperparameters": {"learning_rate": "0.0"}},
        {"hyperparameters": {"num_epoch": 0}},
    ],
)
def test_the_ways_of_mlagents_learn_freeze(section):
    file = {"behaviors": {"Hunter": section, "Runner": {"max_steps": 2000}}}
    for flags in ({}, {"max_steps": 50}):
        behaviors = load_settings(file, flags).per_behavior
        assert behaviors["Hunter"].is_frozen and not behaviors["Runner"].is_frozen

"""Runs that start from the weights of another scene or another algorithm."""

import dataclasses
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from scripted_pool import SPEC, STILL, Behavior, ScriptedPool, config
from support import TINY

import unity_rl
from unity_rl.errors import InputError
from unity_rl.runner.selection import load_latest, load_policy
from unity_rl.settings.loading import load_settings
from unity_rl.types import Sensor, Spec

pytestmark = pytest.mark.slow


def latest(run):
    return {each.behavior: each for each in load_latest(Path("results", run)).values()}


def first_layer(checkpoint):
    return checkpoint.algorithm["policy"]["actor.layers.0.bias"]


@pytest.fixture
def runner(scene, caplog):
    """The first layer of a run 'old', whose only behaviour is Runner."""
    scene.clear()
    scene["Runner"] = Behavior()
    unity_rl.train(config(run_id="old", max_steps=4, seed=5))
    caplog.set_level(logging.INFO)
    scene.clear()
    return first_layer(latest("old")["Runner"])


@pytest.mark.parametrize("arrives", [0, 3])
def test_a_new_behaviour_starts_afresh_though_it_comes_first(arrives, runner, scene, caplog):
    scene.update(Hunter=Behavior(), Runner=Behavior(arrives=arrives))
    unity_rl.train(config(max_steps=24), initialize_from="old")
    assert torch.equal(first_layer(latest("x")["Runner"]), runner)
    assert not torch.equal(first_layer(latest("x")["Hunter"]), runner)
    assert "'Hunter' starts afresh" in caplog.text


def test_a_new_behaviour_may_have_other_observations(scene, monkeypatch, caplog):
    sizes, recv = {"Runner": 4, "Hunter": 7}, ScriptedPool.recv

    def with_sizes(self):
        batches = recv(self)
        for name, steps in batches.items():
            sensor = Sensor(f"VectorSensor_size{sizes[name]}", (sizes[name],))
            self.specs[name] = Spec((sensor,), 0, (2,))
            seen = np.ones((len(steps), sensor.size), np.float32)
            batches[name] = dataclasses.replace(steps, observations=(seen,))
        return batches

    monkeypatch.setattr(ScriptedPool, "recv", with_sizes)
    caplog.set_level(logging.INFO)
    scene["Runner"] = scene.pop("A")
    unity_rl.train(config(run_id="old", max_steps=4, seed=5))
    scene["Hunter"] = Behavior()
    unity_rl.train(config(max_steps=4), initialize_from="old")
    assert torch.equal(*(first_layer(latest(run)["Runner"]) for run in ("old", "x")))
    assert "Everything is kept" in caplog.text and "'Hunter' starts afresh" in caplog.text


def test_a_renamed_behaviour_keeps_its_weights_and_a_source_of_no_use_is_refused(runner, scene):
    scene.update(Sprinter=Behavior(), Jogger=Behavior())
    unity_rl.train(config(max_steps=4), initialize_from="old")
    assert all(torch.equal(first_layer(each), runner) for each in latest("x").values())
    del scene["Jogger"]
    unity_rl.train(config(max_steps=4, run_id="lost"), initialize_from="x")
    assert torch.equal(first_layer(latest("lost")["Sprinter"]), runner)
    scene["Walker"] = scene.pop("Sprinter")
    for _ in range(2):  # the first attempt does not take up the folder
        with pytest.raises(InputError, match=r"No behaviour.*none for 'Walker'"):
            unity_rl.train(config(max_steps=4, run_id="y"), initialize_from="x")


def test_another_name_with_other_shapes_needs_a_source_of_its_own(
    runner, scene, monkeypatch, caplog
):
    scene["Racer"] = Behavior()
    monkeypatch.setattr("scripted_pool.SPEC", dataclasses.replace(SPEC, continuous_actions=1))
    with pytest.raises(InputError, match="sensors or actions differ"):
        unity_rl.train(config(max_steps=4), initialize_from="old")
    unity_rl.train(config(max_steps=4, per_behavior={"Racer": {"initialize_from": "old"}}))
    assert torch.equal(first_layer(latest("x")["Racer"]), runner)
    assert "the source you meant" in caplog.text


def test_defaults_that_were_filled_in_are_not_choices(runner, scene, caplog):
    scene["Runner"] = Behavior()
    full = load_settings(config(max_steps=40, algorithm={"name": "sac", "tau": 0.5})).to_dict()
    unity_rl.train(full, initialize_from="old")
    found = latest("x")["Runner"]
    assert torch.equal(first_layer(found), runner)
    assert (found.settings.critic_warmup_steps, found.settings.tau) == (10, 0.5)
    wider = STILL | {"hidden_sizes": [128, 128], "normalize_observations": False}
    unity_rl.train(config(max_steps=4, run_id="y", algorithm=wider), initialize_from="old")
    assert "now have [128, 128]" in caplog.text


def test_a_file_of_mlagents_learn_resumes_with_the_source_that_it_still_needs(runner, scene):
    scene["Hunter"] = Behavior()
    file = Path("theirs.yaml")
    file.write_text(yaml.safe_dump({"default_settings": {"trainer_type": "ppo"}}))
    given = {"env": "standin:nim", "run_id": "x"}
    scene["Runner"] = Behavior()
    unity_rl.train(file, initialize_from="old", max_steps=4, **given)
    shutil.rmtree("results/x/Runner")  # as if it had been killed before it saved
    Path("results/x/Runner.onnx").unlink()
    Path("results/old").rename("results/moved")
    with pytest.raises(InputError, match="still needs it"):
        unity_rl.train(file, resume=True, max_steps=8, **given)
    Path("results/moved").rename("results/old")
    unity_rl.train(file, resume=True, max_steps=8, **given)
    assert torch.equal(first_layer(latest("x")["Runner"]), runner)


def test_more_observations_change_no_action(train_fake, caplog):
    caplog.set_level(logging.INFO)
    train_fake("--observations 4", max_steps=100)
    train_fake("--observations 6", max_steps=4, run_id="x", initialize_from="sac")
    assert "Kept: the policy, the critic, the normaliser. Afresh: 2 values" in caplog.text
    old, new = (load_policy(latest(run)["Fake"]) for run in ("sac", "x"))
    seen = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)
    seen[:, 4:] *= 1000
    allowed = np.zeros((5, sum(old.branches.sizes)), bool)
    before = old.act((seen[:, :4].copy(),), allowed, False).continuous
    np.testing.assert_allclose(new.act((seen,), allowed, False).continuous, before, atol=1e-6)
    with pytest.raises(InputError, match="what still fits, with `initialize_from`"):
        train_fake("--observations 6", resume=True)


def test_a_second_buffer_sensor_changes_no_action(scene, monkeypatch):
    lists = tuple(Sensor(name, (3, 2), role="entities") for name in ("Coins", "Enemies"))
    random, steps = np.random.default_rng(0), ScriptedPool.steps

    def with_lists(self, name, behavior):
        entries = steps(self, name, behavior)
        seen = random.normal(size=(len(self.specs[name].sensors), len(entries), 3, 2))
        return dataclasses.replace(entries, observations=tuple(seen.astype(np.float32)))

    monkeypatch.setattr(ScriptedPool, "steps", with_lists)
    for run, sensors, source in ("old", lists[1:], None), ("x", lists, "old"):
        monkeypatch.setattr("scripted_pool.SPEC", Spec(sensors, 0, (2,)))
        assert unity_rl.train(config(run_id=run, max_steps=24), initialize_from=source)["models"]
    old, new = (load_policy(latest(run)["A"]) for run in ("old", "x"))
    seen = list(torch.randn(2, 5, 3, 2))
    torch.testing.assert_close(new(new.encode(seen)[0]).scores, old(old.encode(seen[1:])[0]).scores)


def test_a_preset_follows_the_weights_and_the_policy_waits_for_its_critic(runner, scene):
    scene.update(Runner=Behavior(), Hunter=Behavior())
    flags = {key: value for key, value in TINY.items() if "hidden" not in key}
    flags["per_behavior.Runner.algorithm.critic_warmup_steps"] = 100
    arguments = {"env": "standin:nim", "run_id": "x", "overrides": flags, "seed": 0}
    unity_rl.train("sac", initialize_from="old", max_steps=80, **arguments)
    found = latest("x")
    assert found["Runner"].algorithm["updates"] and torch.equal(
        first_layer(found["Runner"]), runner
    )
    assert found["Hunter"].settings.hidden_sizes == (128, 128)
    unity_rl.train("sac", resume=True, run_id="x", max_steps=160)
    assert first_layer(latest("x")["Runner"]).shape == runner.shape
    assert not torch.equal(first_layer(latest("x")["Runner"]), runner)

    chosen = config(run_id="y", max_steps=4, algorithm=STILL | {"hidden_sizes": [4, 6]})
    unity_rl.train(chosen, initialize_from="old")
    assert latest("y")["Runner"].settings.hidden_sizes == (4, 6)
    assert torch.equal(first_layer(latest("y")["Runner"]), runner)

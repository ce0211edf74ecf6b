"""Runs that mlagents-learn wrote, resumed, played and exported here."""

import dataclasses
import json
import logging
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import peer
import pytest
import scripted_pool
import torch
import yaml
from scripted_pool import Behavior, ScriptedPool
from support import logged_scalars

import unity_rl
from unity_rl import InputError
from unity_rl.runner.selection import load_latest
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.storage.events import RETURN_TAG, EventLog
from unity_rl.storage.folder import RunFolder
from unity_rl.tape import tensors_in
from unity_rl.types import Actions, Sensor, Spec

RUN = Path("results/x")
ENV = "standin:nim"  # which is never launched
OPTIMIZER = "actor_optimizer"
BALL = Spec((Sensor("Vector", (8,)),), 2)
RECALL = Spec((Sensor("SignAndDoors", (5,)),), 0, (4,))
SCENES = {
    "nim": ("Nim", Spec((Sensor("Pile", (24,)),), 0, (3,))),
    "poca_gate": ("Gate", Spec((Sensor("RoleAndWay", (4,)),), 0, (3,))),
    "ppo_ball": ("3DBall", BALL),
    "ppo_recall": ("Recall", RECALL),
    "sac_recall": ("Recall", RECALL),
}


@pytest.fixture
def theirs(scene, monkeypatch, caplog):
    """Copy a stored run to RUN, give ``scene`` its shapes, and return its config."""
    caplog.set_level(logging.INFO)
    steps, send = ScriptedPool.steps, ScriptedPool.send

    def shaped(self, name, behavior):
        plain, spec = steps(self, name, behavior), scripted_pool.SPEC
        count = len(plain.keys)
        return dataclasses.replace(
            plain,
            observations=tuple(np.zeros((count, *s.shape), np.float32) for s in spec.sensors),
            forbidden=np.zeros((count, sum(spec.discrete_branches)), bool),
        )

    def send_zeros(self, actions):
        send(self, {n: Actions.zeros(len(each), RECALL) for n, each in actions.items()})

    monkeypatch.setattr(ScriptedPool, "steps", shaped)
    monkeypatch.setattr(ScriptedPool, "send", send_zeros)

    def copy(run):
        name, spec = SCENES[run]
        scene.clear()
        scene[name] = Behavior()
        monkeypatch.setattr(scripted_pool, "SPEC", spec)
        shutil.copytree(peer.STORED / run, RUN)
        (RUN / "run_logs" / "Player-0.log").write_text("their log")
        return peer.STORED / f"{run}.yaml"

    return copy


def resume(config, max_steps, **arguments):
    arguments = {"env": ENV, "run_id": "x", "resume": True} | arguments
    return unity_rl.train(config, max_steps=max_steps, **arguments)["behaviors"]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def latest(run=RUN):
    (checkpoint,) = load_latest(run).values()
    return checkpoint


def rewrite(path, change, to=None):
    modules = torch.load(path, weights_only=True)
    change(modules)
    torch.save(modules, to or path)


def train_on(step):
    """As mlagents-learn leaves the folder when it resumes ppo_ball."""
    path = RUN / "3DBall" / "checkpoint.pt"
    rewrite(path, lambda modules: next(iter(modules["global_step"].values())).fill_(step))
    shutil.copy(path, path.with_name(f"3DBall-{step}.pt"))
    shutil.copy(peer.STORED / "ppo_ball" / "configuration.yaml", RUN)
    os.utime(path, (2**32 - 1, 2**32 - 1))


def best_actions(model):
    session = onnxruntime.InferenceSession(model)
    observations = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)
    return session.run(["deterministic_continuous_actions"], {"obs_0": observations})[0]


def test_a_resume_takes_the_step_lesson_and_weights_and_loses_no_file(theirs, caplog):
    config, copies = theirs("ppo_ball"), RUN / "mlagents-learn-50001"
    before = contents(RUN)
    keep_one = {"keep_checkpoints": 1, "checkpoint_interval": 20}
    assert resume(config, 50_041, overrides=keep_one)["3DBall"]["steps"] == 50_041
    assert (latest().algorithm["transitions"] > 50_001, latest().curriculum["lessons"]) == (
        True,
        {"mass": 1},
    )
    assert str(copies) in caplog.text
    assert "no effect" not in caplog.text
    expected = best_actions(copies / "3DBall.onnx")
    np.testing.assert_allclose(best_actions(RUN / "3DBall.onnx"), expected, atol=1e-5)

    assert resume(config, 50_081, overrides=keep_one)["3DBall"]["steps"] == 50_081
    assert "Resuming '3DBall' from checkpoint-50041" in caplog.text
    assert latest().settings.architecture == "mlagents"
    assert yaml.safe_load((RUN / "configuration.yaml").read_text())["float_image_order"] == "chw"
    kept = contents(copies)
    assert {path.name for path in kept} == {
        *("configuration.yaml", "3DBall.onnx", "training_status.json", "Player-0.log")
    }
    assert (contents(RUN) | kept).items() >= before.items()


@pytest.mark.extended
@pytest.mark.parametrize("run", ["ppo_recall", "sac_recall"])
def test_a_resumed_policy_with_memory_learns_on(theirs, run):
    config, step = theirs(run), 60_023 if run == "ppo_recall" else 6023
    small = {"algorithm.rollout_size": 128} if run == "ppo_recall" else {"algorithm.batch_size": 16}
    updates = resume(config, step)["Recall"]["updates"]
    assert resume(config, step + 800, overrides=small)["Recall"]["updates"] > updates > 0


def test_a_resume_takes_the_elo_and_the_critic(theirs):
    summary = resume(theirs("nim"), 12_027, overrides={"hyperparameters.beta": 0.02})
    assert (summary["Nim"]["elo"], latest().settings.entropy_weight) == (
        pytest.approx(1386.4317),
        0.02,
    )
    critic = torch.load(RUN / "Nim" / "checkpoint.pt", weights_only=True)["Optimizer:critic"]
    layer = critic["network_body._body_endoder.seq_layers.2.weight"]
    assert any(map(layer.equal, tensors_in(latest().algorithm)))


def test_a_behaviour_that_appears_only_at_a_later_resume_still_goes_on(theirs, scene):
    config = {
        "default_settings": yaml.safe_load(theirs("ppo_ball").read_text())["behaviors"]["3DBall"]
    }
    (RUN / "Late").mkdir()
    shutil.copy(RUN / "3DBall" / "3DBall-49937.pt", RUN / "Late" / "checkpoint.pt")
    assert resume(config, 49_000)["Late"]["steps"] == 49_937
    scene["Late"] = Behavior()
    steps = {name: each["steps"] for name, each in resume(config, 50_005).items()}
    assert steps == {"3DBall": 50_005, "Late": 50_005}
    assert all(each.settings.architecture == "mlagents" for each in load_latest(RUN).values())


@pytest.mark.slow
@pytest.mark.parametrize("source", ["x", RUN / "3DBall", RUN / "3DBall" / "checkpoint.pt", None])
def test_a_new_run_starts_from_their_policy(theirs, source, caplog):
    config = yaml.safe_load(theirs("ppo_ball").read_text())
    if source is None:
        config["behaviors"]["3DBall"]["init_path"] = str(RUN / "3DBall" / "3DBall-50001.pt")
    before = contents(RUN)
    resume(config, 4, run_id="y", resume=False, initialize_from=source)
    expected = best_actions(RUN / "3DBall.onnx")
    np.testing.assert_allclose(best_actions("results/y/3DBall.onnx"), expected, atol=1e-5)
    assert (resume(config, 8, run_id="y")["3DBall"]["steps"], contents(RUN)) == (8, before)
    assert caplog.text.count("no update, so it keeps its starting weights") == 2
    assert not any(each.any() for each in latest(Path("results/y")).algorithm[OPTIMIZER]["means"])


def test_a_new_run_keeps_all_of_their_poca_run(theirs, caplog):
    resume(theirs("poca_gate"), 4, run_id="y", resume=False, initialize_from="x")
    assert "Everything is kept" in caplog.text


def test_a_missing_source_is_called_by_the_users_key(theirs):
    config = yaml.safe_load(theirs("ppo_ball").read_text())
    config["behaviors"]["3DBall"]["init_path"] = "checkpoint.pt"
    with pytest.raises(InputError, match=r"behaviors\.3DBall\.init_path is .* does not exist"):
        resume(config, 4, run_id="y", resume=False)


def test_an_algorithm_without_their_networks_says_so(theirs):
    theirs("nim")
    with pytest.raises(InputError, match="DQN has no such networks"):
        resume("dqn", 4, run_id="y", resume=False, initialize_from="x")


def test_mlagents_learn_is_not_led_to_prune_our_checkpoints(theirs):
    resume(theirs("ppo_ball"), 50_005)
    status = json.loads((RUN / "run_logs" / "training_status.json").read_text())
    assert [each["auxillary_file_paths"] for each in status["3DBall"]["checkpoints"]] == [[]]


def test_with_no_file_it_resumes_by_their_configuration_but_launches_nothing_on_its_word(
    theirs, cli, scene
):
    theirs("ppo_ball")
    status, _, errors = cli("train", "--run-id", "x", "--resume")
    assert (status, "--env ball.x86_64" in errors, scene.pools) == (2, True, [])
    assert cli("train", "--run-id", "x", "--resume", "--env", ENV, "--max-steps", 50_021)[0] == 0
    assert (latest().settings.rollout_size, latest().curriculum["lessons"]) == (1024, {"mass": 1})


def test_a_kill_before_our_first_save_loses_nothing(theirs, monkeypatch):
    config = theirs("ppo_ball")
    with monkeypatch.context() as patch:
        patch.setattr(BehaviorTrainer, "save_last", lambda self: None)
        patch.setattr(BehaviorTrainer, "learn", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            resume(config, 50_021)
    assert (load_latest(RUN), "format_version" in (RUN / "configuration.yaml").read_text()) == (
        {},
        True,
    )
    (RUN / "run_logs" / "training_status.json").write_text('{"unity_rl_version": "1"}')
    assert resume(config, 50_021)["3DBall"]["steps"] == 50_021
    assert latest().curriculum["lessons"] == {"mass": 1}


@pytest.mark.slow
@pytest.mark.parametrize("status", [None, "{", '{"Nim": {"elo": 1250, "final_checkpoint": 3}}'])
def test_after_a_kill_of_theirs_the_curves_tell_the_elo_and_lesson(theirs, cli, status):
    config = yaml.safe_load(theirs("nim").read_text())
    config["environment_parameters"] = scripted_pool.curriculum(1, 2, 3, behavior="Nim")
    (RUN / "configuration.yaml").unlink()
    path = RUN / "run_logs" / "training_status.json"
    path.write_text(status) if status else path.unlink()
    log = EventLog(RunFolder(RUN), RUN / "Nim", 0)
    log.write(12_000, {"Self-play/ELO": 1300, "Environment/Lesson Number/level": 1})
    log.write(15_000, {"Self-play/ELO": 1400, "Environment/Lesson Number/level": 2})
    status, _, errors = cli("train", "--run-id", "x", "--resume", "--env", ENV)
    assert (status, "Name the config file" in errors) == (2, True)
    assert resume(config, 12_027)["Nim"]["elo"] == 1300
    assert latest().curriculum["lessons"] == {"level": 1}


@pytest.mark.slow
def test_the_trainer_that_has_gone_further_is_followed(theirs, caplog):
    config = theirs("ppo_ball")
    resume(config, 50_041)
    train_on(50_020)
    resume(config, 50_061)
    assert "from checkpoint-50041" in caplog.text
    assert "but at no later step" in caplog.text
    train_on(60_000)
    assert unity_rl.evaluate(RUN, env=ENV, episodes=1)["behaviors"]["3DBall"]["step"] == 60_000
    resume(config, 60_020)
    assert "which mlagents-learn saved at step 60,000" in caplog.text
    assert len(list(RUN.glob("mlagents-learn-*/configuration.yaml"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cut short", "NaN", "code"])
def test_a_bad_checkpoint_gives_way_to_an_earlier_one(theirs, fault):
    class Program:
        def __reduce__(self):
            return os.mkdir, ("it ran",)

    def spoil(name):
        path = RUN / "3DBall" / name
        if fault == "cut short":
            path.write_bytes(path.read_bytes()[:5000])
        elif fault == "NaN":
            rewrite(path, lambda each: list(each["Policy"].values())[-1].fill_(np.nan))
        else:
            rewrite(path, lambda each: each.update(more=Program()))

    def played():
        return unity_rl.evaluate(RUN, env=ENV, episodes=1)["behaviors"]["3DBall"]["step"]

    theirs("ppo_ball")
    spoil("checkpoint.pt"), spoil("3DBall-50001.pt")
    assert played() == 49_937
    spoil("3DBall-49937.pt"), spoil("3DBall-24937.pt")
    with pytest.raises(InputError, match="no other to fall back to"):
        played()
    assert not Path("it ran").exists()


def test_tensorflow_checkpoints_are_refused(theirs):
    config = theirs("nim")
    for path in RUN.glob("*/*.pt"):
        path.replace(path.with_name("Nim-12007.ckpt.index"))
    for command in lambda: resume(config, 1), lambda: unity_rl.export(RUN):
        with pytest.raises(InputError, match="TensorFlow checkpoints"):
            command()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithm.hidden_sizes": [64]}, r"hidden_sizes \[32, 32\]"),
        ({"algorithm.name": "poca"}, "algorithm.name ppo"),
        ({"algorithm.architecture": "standard"}, "architecture mlagents"),
        ({}, "8 values.*but '3DBall' in this scene"),
    ],
)
def test_a_resume_that_cannot_take_the_weights_replaces_nothing(
    theirs, monkeypatch, change, message
):
    config = theirs("ppo_ball")
    monkeypatch.setattr(scripted_pool, "SPEC", Spec((Sensor("Vector", (9,)),), 2))
    before = contents(RUN)
    with pytest.raises(InputError, match=message):
        resume(config, 50_021, overrides=change)
    assert contents(RUN).items() >= before.items()


def test_sensors_keep_the_order_that_their_weights_expect(theirs, monkeypatch):
    """The two have been renamed since, which only the model beside the checkpoint shows."""
    config, sensors = theirs("nim"), (Sensor("A", (4,)), Sensor("B", (20,)))
    monkeypatch.setattr("unity_rl.runner.converting._input_shapes", lambda _: [[20], [4]])
    monkeypatch.setattr(scripted_pool, "SPEC", Spec(sensors, 0, (3,)))
    resume(config, 12_027)
    assert (latest().spec.sensors, latest().spec.sensor_places) == (sensors[::-1], (1, 0))


def test_inference_plays_their_run_and_replaces_nothing(theirs, scene):
    config = theirs("ppo_ball")
    before = contents(RUN)
    assert resume(config, 20, inference=True)["3DBall"]["steps"] == 20
    assert scene.pools[0].parameters == {"mass": 1.5}
    assert contents(RUN).items() >= before.items()


def test_force_moves_their_run_aside(theirs):
    config = theirs("ppo_ball")
    before = contents(RUN)
    resume(config, 20, resume=False, force=True)
    assert contents(RUN / "mlagents-learn-50001") == before
    assert resume(config, 40)["3DBall"]["steps"] == 40


SOURCES = [
    (RUN, None, 50_001),
    (RUN, "3DBall-24937.pt", 24_937),
    (RUN / "3DBall", None, 50_001),
    (RUN / "3DBall" / "checkpoint.pt", None, 50_001),
    (RUN / "3DBall" / "3DBall-49937.pt", None, 49_937),
]


@pytest.mark.slow
@pytest.mark.parametrize(("source", "checkpoint", "step"), SOURCES)
def test_eval_and_export_take_any_part_of_their_run(theirs, source, checkpoint, step):
    theirs("ppo_ball")
    result = unity_rl.evaluate(source, env=ENV, checkpoint=checkpoint, episodes=1)
    assert (result["behaviors"]["3DBall"]["step"], result["parameters"]) == (step, {"mass": 1.5})
    original = (RUN / "3DBall.onnx").read_bytes()
    for _ in range(2):
        models = unity_rl.export(source, checkpoint=checkpoint, package_version="2.0.1")["models"]
    assert Path(models["3DBall"]).samefile(RUN / "3DBall.onnx")
    expected = best_actions(RUN / "3DBall" / f"3DBall-{step}.onnx")
    np.testing.assert_allclose(best_actions(models["3DBall"]), expected, atol=1e-5)
    assert [path.read_bytes() for path in RUN.glob("mlagents-learn-*/*.onnx")] == [original]


def test_a_checkpoint_works_apart_from_its_run(theirs):
    theirs("ppo_ball")
    Path("my café").mkdir()
    alone = shutil.copy(RUN / "3DBall" / "3DBall-50001.pt", "my café")
    assert unity_rl.evaluate(alone, env=ENV, episodes=1)["behaviors"]["3DBall"]["step"] == 50_001
    unity_rl.export(alone)
    expected = best_actions(RUN / "3DBall.onnx")
    np.testing.assert_allclose(best_actions("my café/3DBall.onnx"), expected, atol=1e-5)


def test_a_renamed_behaviour_resumes_and_a_backup_is_no_behaviour(theirs, scene):
    config = yaml.safe_load(theirs("nim").read_text())
    scene["Game"], config["behaviors"] = scene.pop("Nim"), {"Game": config["behaviors"]["Nim"]}
    shutil.copytree(RUN / "Nim", RUN / "backup")
    assert list(unity_rl.export(RUN, out=".")["models"]) == ["Nim"]
    shutil.rmtree(RUN / "backup")
    (RUN / "Nim").rename(RUN / "Game")
    assert resume(config, 12_027)["Game"]["steps"] == 12_027


@pytest.mark.extended
def test_a_name_that_we_would_not_give_a_folder_resumes_twice(theirs, scene, caplog):
    config, name = yaml.safe_load(theirs("nim").read_text()), "Nim" * 21
    scene[name], config["behaviors"] = scene.pop("Nim"), {name: config["behaviors"]["Nim"]}
    (RUN / "Nim").rename(RUN / name)
    resume(config, 12_027), resume(config, 12_047)
    assert "from checkpoint-12027" in caplog.text


@pytest.mark.mlagents
def test_a_run_that_needs_memory_is_stopped_halfway_and_finished_here(cli):
    config = yaml.safe_load((peer.STORED / "ppo_recall.yaml").read_text())
    config["behaviors"]["Recall"] |= {"summary_freq": 2000, "max_steps": 32_000}
    arguments = [peer.write_config(config), "--env", peer.make_build("recall"), "--run-id", "x"]
    arguments += ["--seed", "1"]
    with subprocess.Popen(
        peer.learn_command(*arguments),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        for line in process.stdout:
            if re.search(r"Step: 16000\b", line):
                process.send_signal(signal.SIGINT)
    status = json.loads((RUN / "run_logs" / "training_status.json").read_text())
    stop = status["Recall"]["final_checkpoint"]["steps"]
    before, checkpoints = logged_scalars(RUN / "Recall")[RETURN_TAG], contents(RUN / "Recall")
    assert 14_000 < stop < 22_000
    assert before[16_000] > 0.8  # 0.25 without memory

    assert cli("train", *arguments, "--resume")[0] == 0
    after = logged_scalars(RUN / "Recall")[RETURN_TAG]
    assert all(step in after for step in range(2000, 32_001, 2000) if not 0 < step - stop < 100)
    assert all(after[step] == score for step, score in before.items() if step < stop)
    assert min(score for step, score in after.items() if step > stop) > before[16_000] - 0.1
    assert contents(RUN / "Recall").items() >= checkpoints.items()
    played = unity_rl.evaluate(RUN, episodes=100)["behaviors"]["Recall"]
    assert (played["step"] > stop, played["mean_return"] > 0.9) == (True, True)


@pytest.mark.mlagents
def test_weights_that_read_no_vector_leave_normalize_as_it_is(caplog):
    network = {"hidden_units": 8, "num_layers": 1, "normalize": False}
    config = peer.write_config(
        {"behaviors": {"Crowd": {"network_settings": network, "max_steps": 40}}}
    )
    build = peer.make_build("crowd")
    peer.mlagents_learn(config, "--env", build, "--run-id", "theirs")
    resume(config, 40, env=str(build), resume=False, initialize_from="theirs")
    assert not latest().settings.normalize_observations
    assert "not play as before" not in caplog.text

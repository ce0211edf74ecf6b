"""Training with the files and flags of mlagents-learn."""

import re
import signal
import sys
from pathlib import Path
from random import Random

import pytest
import torch
from support import free_port, logged_scalars, player_notes, read_summary, start_command, wait_until

import unity_rl
from unity_rl import InputError
from unity_rl.runner.selection import load_latest, load_policy
from unity_rl.settings.run import EngineSettings
from unity_rl.storage.events import read_events
from unity_rl.unity import protocol

RUN = Path("results/x")
SIZES = "batch_size: 16, buffer_size: 64"


def write(name="Fake", trainer="ppo", more="", top=""):
    Path("their.yaml").write_text(
        f"behaviors:\n  {name}:\n    trainer_type: {trainer}\n    hyperparameters: {{{SIZES}}}\n"
        "    network_settings: {hidden_units: 8}\n    max_steps: 300\n    summary_freq: 90\n"
        f"    {more}\n{top}"
    )
    return "their.yaml"


def checkpoint(run):
    (only,) = load_latest(run).values()
    return only


def files(run):
    paths = (path for path in run.rglob("*") if path.is_file())
    return {p: p.read_bytes() for p in paths if not {"run_logs", "inference"} & set(p.parts)}


def test_every_flag_has_its_effect(cli, build):
    flags = """--run=x --num-envs 2 --num-areas 3 --seed 7 --timeout-wait 30 --width 20 --height 30
        --quality-level 1 --time-scale 4 --target-frame-rate -1 --capture-frame-rate 50
        --no-graphics --max-lifetime-restarts -1 --restarts-rate-limit-n 2 --torch-device cpu
        --deterministic --train --torch --tensorflow --debug --force --env-a --agents 3"""
    status, _, errors = cli("train", write(), "--env", build, *flags.split())
    assert status == 0, errors
    assert errors.count("is obsolete") == 3
    facts, actions = player_notes(RUN, 1)
    engine = EngineSettings(
        width=20, height=30, quality_level=1, time_scale=4, capture_frame_rate=50
    )
    assert facts["side_channel"] == protocol.engine_side_channel(engine).hex()
    assert (facts["seed"], facts["num_areas"], len(actions[0]["actions"])) == (8, 3, 3)
    assert max(abs(value) for row in actions[0]["actions"] for value in row) < 0.02  # the mean
    stored = unity_rl.check(RUN / "configuration.yaml")
    assert (stored["max_restarts"], stored["restart_period"]) == (2, 60)
    assert (RUN / "Fake.onnx").exists()


@pytest.mark.parametrize(
    ("trainer", "tags"),
    [
        ("ppo", ["Policy/Epsilon", "Policy/Beta", "Policy/Extrinsic Value Estimate"]),
        ("sac", ["Losses/Q1 Loss", "Policy/Continuous Entropy Coeff", "Policy/Extrinsic Value"]),
    ],
)
def test_their_tags_and_console_line(trainer, tags, cli, build):
    config = write(trainer=trainer, top="environment_parameters: {mass: 2}")
    _, output, _ = cli(
        "train", config, "--env", build, "--run-id", "x", "--env-args", "--reward", 1
    )
    line = r"\[INFO\] Fake\. Step: 180\. Time Elapsed: \d+\.\d{3} s\. Mean Reward: 10\.000\. "
    assert re.search(line + r"Std of Reward: 0\.000\. Training\. Time Left: \d", output)
    assert "steps/s" not in output
    scalars = logged_scalars(RUN / "Fake")
    shared = "Policy/Entropy", "Policy/Learning Rate", "Losses/Policy Loss", "Losses/Value Loss"
    for tag in (*tags, *shared, "Environment/Lesson Number/mass"):
        assert list(scalars[tag]) == [90, 180, 270], tag
    assert scalars["Environment/Cumulative Reward"][180] == 10
    assert scalars["Policy/Extrinsic Reward"][180] == 10
    assert scalars["Environment/Episode Length"][180] == 9
    if trainer == "ppo":  # its last update was at 256 of 300 steps
        assert scalars["Policy/Epsilon"][270] == pytest.approx(0.2 - 0.1 * 256 / 300)
    (path,) = (RUN / "Fake").glob("events*")
    seen = {value.tag for event in read_events(path) for value in event.summary.value}
    assert {"Environment/Cumulative Reward_hist", "Hyperparameters/text_summary"} <= seen


def test_a_behaviour_without_settings_stops_the_run(cli, build):
    arguments = "--env", build, "--run-id", "x", "--env-args", "--behavior", "Walker"
    status, _, errors = cli("train", write("Waker"), *arguments)
    assert status == 2
    assert "scene has 'Walker', and the config lists 'Waker'. Is 'Waker' meant to be" in errors
    assert not list(RUN.glob("*/*.pt"))

    status, _, errors = cli(
        "train", write("Boss", top="default_settings: {max_steps: 40}"), *arguments
    )
    assert (status, read_summary(RUN)["behaviors"]["Walker"]["steps"]) == (0, 40)
    assert "warning: The config lists 'Boss', which never appeared" in errors


def test_an_unlisted_second_behaviour_leaves_no_run_behind(build):
    with pytest.raises(InputError, match="no settings for the behaviour 'Late'"):
        unity_rl.train(write(), env=build, run_id="x", env_args=["--late-behavior", "0"])
    assert not list(RUN.glob("*/*.pt"))


def test_timed_saves_do_not_push_out_the_even_checkpoints(build):
    config = write(more="keep_checkpoints: 3\n    even_checkpoints: true")
    unity_rl.train(config, env=build, run_id="x", overrides={"checkpoint_seconds": 1e-6})
    steps = {int(re.search(r"\d+", path.name)[0]) for path in RUN.glob("Fake/*.pt")}
    assert {100, 200, 300} <= steps
    assert len(steps) <= 5  # with the one before the last, and the best


def test_a_resume_takes_its_settings_from_the_file_and_keeps_the_seed(build):
    unity_rl.train(write(), env=build, run_id="x", max_steps=100, overrides={"engine.width": 5})
    before = unity_rl.check(RUN / "configuration.yaml")
    config = write(top="checkpoint_settings: {run_id: x, resume: true, force: true}")
    assert unity_rl.train(config, env=build)["behaviors"]["Fake"]["steps"] == 300
    after = unity_rl.check(RUN / "configuration.yaml")
    assert (after["seed"], after["engine"]["width"]) == (before["seed"], 84)
    assert len(list(RUN.glob("Fake/*.pt"))) == 2


def test_inference_plays_the_trained_weights_and_changes_nothing(build):
    unity_rl.train(write(), env=build, run_id="x")
    before, played = files(RUN), []
    for start in ({"run_id": "x", "resume": True}, {"run_id": "y", "initialize_from": "x"}):
        options = {"max_steps": 400, "seed": 1, "overrides": {"deterministic": True}}
        summary = unity_rl.train("their.yaml", env=build, inference=True, **start, **options)
        assert [summary["behaviors"]["Fake"][key] for key in ("steps", "updates")] == [400, 0]
        played.append(player_notes(Path(summary["run"])))
    with pytest.raises(InputError, match="inference never overwrites"):
        unity_rl.train("their.yaml", env=build, run_id="x", inference=True, force=True)
    assert files(RUN) == before
    assert not list(Path("results/y").rglob("*.pt"))

    policy = load_policy(checkpoint(RUN))
    for facts, actions in played:
        random = Random(facts["seed"])
        seen = torch.tensor([[random.uniform(-0.8, 0.8) for _ in range(3)]])
        expected = policy(policy.encoder([seen])).means[0].tolist()
        assert actions[0]["actions"][0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_inference_ignores_the_files_max_steps_until_it_is_stopped(build):
    with start_command("train", write(), "--env", build, "--run-id", "x", "--inference") as trainer:
        wait_until(lambda: len(player_notes(RUN)[1]) > 200)
        trainer.send_signal(signal.SIGINT)
        assert "plays untrained" in trainer.communicate()[1]
    assert (trainer.returncode, read_summary(RUN)["status"]) == (0, "stopped")


@pytest.mark.parametrize(
    ("init_path", "source"),
    [("results/x/Fake/checkpoint.pt", None), ("Fake-300.pt", "x"), ("null", "x")],
)
def test_starting_weights_by_their_names(init_path, source, build):
    unity_rl.train(write(), env=build, run_id="x")
    config = write(more=f"init_path: {init_path}")
    unity_rl.train(config, env=build, run_id="y", initialize_from=source, max_steps=8)
    old, new = (load_policy(checkpoint(run)).actor.state_dict() for run in (RUN, Path("results/y")))
    torch.testing.assert_close(new, old)


def test_with_no_env_it_waits_for_the_editor(cli):
    port = free_port()
    status, _, errors = cli("train", write(), "--timeout-wait", 0.2, "--set", f"base_port={port}")
    assert status == 1
    assert f"Listening on port {port}. Press Play" in errors


def test_only_the_monitor_draws(build, monkeypatch):
    monkeypatch.setenv("DISPLAY", ":77")
    unity_rl.train(write(), env=build, run_id="x", num_envs=2, overrides={"engine.monitor": True})
    launches = [(RUN / f"run_logs/Player-{n}.launches").read_text().split()[0] for n in (0, 1)]
    assert launches == ["graphics", "headless"]


def test_the_lifetime_quota_ends_a_run(cli, build):
    flags = "--max-lifetime-restarts", 1, "--env-args", "--fail", "exit", "--at", 3
    status, _, errors = cli("train", write(), "--env", build, "--run-id", "x", *flags)
    assert (status, read_summary(RUN)["restarts"]) == (1, 1)
    assert "all that max_lifetime_restarts allows" in errors

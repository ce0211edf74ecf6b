"""Real processes over real gRPC: launching, failing and closing."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from conftest import FAKE_PLAYER
from support import (
    IS_WINE,
    TINY_FLAGS,
    UNITY_RL,
    free_port,
    is_listening,
    is_running,
    player_notes,
    read_summary,
    start_command,
    wait_until,
)

import unity_rl
from unity_rl.errors import PausedError
from unity_rl.pools.opening import open_pool
from unity_rl.rollout.collector import Collector, Controller
from unity_rl.settings.run import EngineSettings, EnvSettings
from unity_rl.types import Actions
from unity_rl.unity import protocol

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
NO_RESTARTS = {"max_restarts": 0}


def assert_nothing_is_left(run, workers):
    for worker in range(workers):
        facts, _ = player_notes(run, worker)
        assert not is_running(facts["pid"])
        assert not is_listening(facts["port"])
        if facts["child"]:
            wait_until(lambda pid=facts["child"]: not is_running(pid), 10)


def test_each_player_gets_its_own_port_seed_and_log(train_fake, run):
    summary = train_fake("--agents 3", {"engine.time_scale": 7}, num_envs=3, seed=40)
    facts, actions = zip(*(player_notes(run, worker) for worker in range(3)), strict=True)
    assert [each["seed"] for each in facts] == [40, 41, 42]
    assert len({each["port"] for each in facts}) == 3
    for worker, each in enumerate(facts):
        assert f"seed {40 + worker}" in (run / "run_logs" / f"Player-{worker}.log").read_text()
        expected = ["--mlagents-port", str(each["port"]), "--port", str(each["port"])]
        expected += ["-logFile", str(run / "run_logs" / f"Player-{worker}.log"), "--agents", "3"]
        assert each["arguments"] == ["-nographics", "-batchmode", *expected]
        engine = protocol.engine_side_channel(EngineSettings(time_scale=7))
        assert each["side_channel"] == engine.hex()
        assert each["closed"] == 400
    assert np.abs([line["actions"] for lines in actions for line in lines]).max() <= 1
    assert summary["behaviors"]["Fake"]["steps"] == 207  # 23 exchanges of 9 agents
    assert_nothing_is_left(run, 3)


def test_graphics_and_ports_can_be_asked_for(train_fake, run):
    port = free_port()
    train_fake(overrides={"engine.graphics": True, "base_port": port})
    assert player_notes(run)[0]["arguments"][:2] == ["--mlagents-port", str(port)]


@pytest.mark.parametrize("protocol", ["1.0.0", "1.2.0", "1.3.0"])
def test_older_protocols_train(protocol, train_fake, run):
    assert train_fake(f"--protocol {protocol}")["status"] == "finished"
    assert np.shape(player_notes(run)[1][0]["actions"]) == (4, 2)


def test_an_unknown_protocol_is_refused_and_its_player_killed(train_fake, run):
    with pytest.raises(unity_rl.InputError, match=r"protocol '2\.0\.0'"):
        train_fake("--protocol 2.0.0 --ignore-close 0")
    assert_nothing_is_left(run, 1)


@pytest.mark.parametrize("options", ["--branches 3 0", "--branches 0 --protocol 1.0.0"])
def test_a_branch_without_actions_is_refused(options, train_fake):
    with pytest.raises(unity_rl.InputError, match=r"'Fake' has .* sizes \[.*0\].*Behavior Param"):
        train_fake(options)


def test_one_policy_call_serves_all_workers_and_each_agent_gets_its_own_action(build, tmp_path):
    batch_sizes = []

    class Echo:
        memory_size = 0

        def act(self, observations, forbidden, explore):
            batch_sizes.append(len(forbidden))
            return Actions(observations[0][:, :2].copy(), np.zeros((len(forbidden), 0), np.int64))

    settings = EnvSettings(env=str(build), num_envs=8, env_args=["--sleep", "0.02"])
    pool = open_pool(settings, tmp_path)
    try:
        collector = Collector(pool, lambda name, spec: Controller(Echo(), explore=False))
        collector.reset()
        batches = [collector.collect()["Fake"].transitions for _ in range(12)]
        collector.reset()
        assert len(collector.collect()["Fake"].transitions) == 0  # nothing spans a reset
    finally:
        pool.close()
    assert batch_sizes == [32] * 13
    rewards = np.concatenate([batch.rewards for batch in batches])
    assert rewards.tolist() == pytest.approx([1.0] * 32 * 11)  # paid for echoing its own target


@pytest.mark.parametrize(
    ("failure", "step", "expected"),
    [
        pytest.param("abort", -1, "SIGABRT.* before it connected", marks=posix_only),
        pytest.param("abort", 10, "SIGABRT.* while connected", marks=posix_only),
        ("exit", 10, "exited with code 3"),
    ],
)
def test_a_player_that_dies_shows_how_and_its_log(failure, step, expected, train_fake, run):
    # With this timeout, only noticing the death can end the test.
    with pytest.raises(unity_rl.RunError, match=f"(?s){expected}.*the last words"):
        train_fake(f"--fail {failure} --at={step}", NO_RESTARTS, timeout_wait=1e6)
    assert read_summary(run)["status"] == "failed"
    assert len(list(run.glob("Fake/*.pt"))) == (step > 0)


def test_a_player_that_quits_is_a_failure(train_fake):
    with pytest.raises(unity_rl.RunError, match="closed the connection and exited with code 0"):
        train_fake("--fail quit --at 5", NO_RESTARTS)


@pytest.mark.parametrize(
    ("options", "stage"),
    [
        ("--fail freeze --at=-1", "never connected"),
        ("--fail freeze --at 0", "connected, but no agent asked for a decision"),
        ("--fail only-endings", "connected, but no agent asked for a decision"),
        ("--fail freeze --at 5", "stopped answering"),
    ],
)
def test_a_timeout_names_its_stage(options, stage, train_fake, run):
    with pytest.raises(unity_rl.RunError, match=f"Player 0 {stage}.*`timeout_wait`"):
        train_fake(options, NO_RESTARTS | {"engine.graphics": False}, timeout_wait=3)
    assert_nothing_is_left(run, 1)


@pytest.mark.parametrize(("max_steps", "status"), [(50 * 12, 0), (10**6, 1)])
def test_everything_is_reaped_when_one_exits_and_one_will_not(max_steps, status, cli, build, run):
    options = ["--child", "--fail", "exit", "--at", "51", "--worker", "0", "--ignore-close", "1"]
    command = ["train", "sac", "--env", build, "--num-envs", 3, "--max-steps", max_steps]
    assert (
        cli(*command, *TINY_FLAGS, "--set", "max_restarts=0", "--env-args", *options)[0] == status
    )
    assert_nothing_is_left(run, 3)


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_no_player_outlives_the_trainer(name, build, run):
    trainer = start_command(
        *("train", "sac", "--env", build, "--num-envs", 2, *TINY_FLAGS),
        *("--env-args", "--child", "--ignore-close", 1),
        start_new_session=True,
    )
    try:
        wait_until(lambda: len(player_notes(run, 1)[1]) > 30)
    finally:
        os.killpg(trainer.pid, getattr(signal, name))  # the whole group, as a terminal does
    _, errors = trainer.communicate(timeout=60)
    if name == "SIGKILL":
        wait_until(lambda: not any(is_running(player_notes(run, n)[0]["pid"]) for n in (0, 1)), 10)
    else:
        assert (trainer.returncode, read_summary(run)["status"]) == (0, "stopped")
        assert "Traceback" not in errors
        assert unity_rl.evaluate(run / "Fake.onnx", episodes=1, env_args=[])["behaviors"]
        assert unity_rl.evaluate(run, episodes=1, env_args=[])["behaviors"]["Fake"]["episodes"] == 1
    assert_nothing_is_left(run, 2)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on open sockets")
@pytest.mark.parametrize("may_be_raised", [True, False])
def test_150_players_under_the_limit_of_256_files_that_macos_sets(may_be_raised, tmp_path):
    (game := tmp_path / "Game").write_text("#!/bin/sh\nexec sleep 60\n")
    game.chmod(0o755)
    limit = f'ulimit {"-S" * may_be_raised} -n 256; exec "$@"'
    words = "train", "sac", "--env", game, "--num-envs", "150", "--timeout-wait", "0.2"
    command = ["sh", "-c", limit, "sh", *UNITY_RL, *words, "--no-graphics"]
    errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    if may_be_raised:
        assert "never connected" in errors
    else:
        assert "With 150 players, the trainer needs 7" in errors and "ulimit -Hn" in errors
    assert "firewall" not in errors and "Too many open files" not in errors


@posix_only
@pytest.mark.parametrize("ending", ["exits", "killed"])
def test_forked_children_neither_hold_up_players_nor_close_them(ending, build):
    script = FAKE_PLAYER.with_name("forking_program.py")
    port = free_port()
    command = [sys.executable, script, build, str(port), ending]
    program, started = psutil.Popen(command, stdout=subprocess.PIPE, text=True), []
    watchdog = threading.Timer(90, program.kill)
    watchdog.start()
    try:
        *said, child = (program.stdout.readline().strip() for _ in range(6))
        assert said == ["refused", "opened", "child 0", "stepped", "reset"]
        started = [psutil.Process(int(child))]
        if ending == "killed":
            others = [each for each in program.children() if each.pid != int(child)]
            assert len(others) == 2  # the player and its watchdog
            program.kill()
            wait_until(lambda: not any(is_running(each.pid) for each in others), 20)
        assert program.wait(30) == (0 if ending == "exits" else -signal.SIGKILL)
        assert is_running(int(child))
        assert not is_listening(port)
    finally:
        watchdog.cancel()
        program.stdout.close()
        for process in (program, *started):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.extended
def test_two_runs_started_together_never_hear_each_other(build, tmp_path):
    trainers = {
        name: start_command(
            *("train", "sac", "--env", build, "--num-envs", 2, "--run-id", name, *TINY_FLAGS),
            *("--max-steps", 800, "--env-args", "--behavior", name, "--reward", reward),
        )
        for name, reward in [("One", 1), ("Two", 2)]
    }
    for (name, trainer), expected in zip(trainers.items(), [10, 20], strict=True):
        trainer.communicate(timeout=120)
        behaviors = read_summary(tmp_path / "results" / name)["behaviors"]
        assert {key: each["mean_return"] for key, each in behaviors.items()} == {name: expected}


@pytest.mark.parametrize("holder", ["socket", "trainer"])
def test_a_taken_port_says_what_to_do(holder, train_fake, run):
    if holder == "socket":
        other = socket.create_server(("127.0.0.1", 0))
        port = other.getsockname()[1]
    else:
        port = free_port()
        other = open_pool(EnvSettings(env="editor", base_port=port), run.parent)
    try:
        with pytest.raises(unity_rl.InputError, match=f"Port {port} is taken.*base_port"):
            train_fake(overrides={"base_port": port})
    finally:
        other.close()
    assert not run.exists()


def test_a_proxy_in_the_environment_does_not_divert_players(train_fake, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    assert train_fake()["status"] == "finished"


def test_the_editor_is_awaited_and_its_stop_button_saves(train_fake, run, tmp_path):
    port = free_port()

    def press_play_then_stop():
        wait_until(lambda: is_listening(port))
        options = ["--mlagents-port", str(port), "-logFile", "Editor-0.log"]
        failure = ["--fail", "quit", "--at", "20"]
        subprocess.run([sys.executable, FAKE_PLAYER, *options, *failure], check=True, timeout=60)

    editor = threading.Thread(target=press_play_then_stop)
    editor.start()
    summary = train_fake(env="editor", overrides={"base_port": port})
    editor.join()
    assert (summary["status"], summary["behaviors"]["Fake"]["steps"]) == ("stopped", 80)
    assert list(run.glob("Fake/checkpoint-80_*.pt"))
    assert (run / "Fake.onnx").is_file()


def test_with_wait_for_play_the_editor_can_stop_and_play_again(train_fake, run, observed):
    port = free_port()

    def play_twice():
        options = ["--mlagents-port", str(port), "-logFile", "Editor-0.log"]
        for failure in (["--fail", "quit", "--at", "15"], []):
            wait_until(lambda: is_listening(port))
            subprocess.run(
                [sys.executable, FAKE_PLAYER, *options, *failure], check=True, timeout=60
            )
            wait_until((run / "Fake.onnx").is_file)

    editor = threading.Thread(target=play_twice)
    editor.start()
    settings = {"base_port": port, "wait_for_play": True, "evaluation.interval": 180}
    summary = train_fake(env="editor", overrides=settings)
    editor.join()
    assert (summary["status"], summary["restarts"]) == ("finished", 0)
    assert summary["behaviors"]["Fake"]["steps"] == 200
    assert list(run.glob("Fake/checkpoint-60_*.pt"))  # saved at the Stop
    assert list(run.glob("Fake/checkpoint-180_eval*.pt"))
    # The first exchange, the one after Play and the one after evaluation close no decision.
    assert sum(map(len, observed)) == 200 - 3 * 4


def test_an_editor_that_never_plays_is_told_what_to_do(train_fake):
    with pytest.raises(unity_rl.RunError, match=r"never connected.*Press Play"):
        train_fake(env="editor", overrides={"base_port": free_port()}, timeout_wait=0.3)


def test_first_ready_does_not_wait_for_a_frozen_player(train_fake, observed):
    options = "--fail freeze --at 3 --worker 0"
    train_fake(options, {"lockstep": False}, num_envs=3, max_steps=600, timeout_wait=1e6)
    workers = np.concatenate([batch.workers for batch in observed])
    assert np.count_nonzero(workers == 0) == 4 * 2
    assert len(workers) >= 600 - 3 * 4


def test_first_ready_gives_each_agent_its_own_action_and_restarts_the_frozen(train_fake, observed):
    options = "--sleep 0.01 --fail freeze --at 3 --worker 0 --launches 1"
    wait = 10 if IS_WINE else 3  # which must be enough for a player to start
    summary = train_fake(
        options, {"lockstep": False}, num_envs=2, max_steps=800 * wait, timeout_wait=wait
    )
    assert summary["restarts"] == 1
    for batch in observed:
        paid = 1 - np.abs(batch.continuous_actions[:, 0] - batch.observations[0][:, 0])
        assert batch.rewards == pytest.approx(paid, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("renamed", "is_refused"), [("Z B", True), ("Z Y", True), ("A Z", False)])
def test_the_editor_may_not_come_back_with_its_sensors_moved(renamed, is_refused, tmp_path):
    port, editors = free_port(), []
    pool = open_pool(EnvSettings(env="editor", base_port=port), tmp_path, wait_for_play=True)

    def play(sensors):
        options = f"--mlagents-port {port} -logFile Editor-0.log --fail quit --at 1 --sensors"
        command = [sys.executable, FAKE_PLAYER, *options.split(), *sensors.split()]
        editors.append(subprocess.Popen(command))
        return pool.recv()

    try:
        pool.reset()
        play("A B")
        pool.send({"Fake": Actions.zeros(4, pool.specs["Fake"])})
        with pytest.raises(PausedError):
            pool.recv()
        if is_refused:
            with pytest.raises(unity_rl.InputError, match=r"'A', 'B'.*'[BY]', 'Z'.*--resume"):
                play(renamed)
        else:
            assert len(play(renamed)["Fake"]) == 4
    finally:
        pool.close()
        for editor in editors:
            editor.wait(30)


@pytest.mark.parametrize(("other_team", "warns"), [("C D", False), ("B C", True)])
def test_teams_with_other_sensor_names_share_a_policy(other_team, warns, train_fake, caplog):
    summary = train_fake(f"--sensors A B --other-team {other_team}", max_steps=16)
    assert summary["behaviors"]["Fake"]["steps"] == 16
    assert ("sort alike" in caplog.text) == warns

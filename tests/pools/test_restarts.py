"""Players that crash or freeze are replaced, and the run goes on."""

import subprocess
import sys

import numpy as np
import pytest
from conftest import FAKE_PLAYER
from shared_files import ROOT
from support import TINY_FLAGS, free_port, is_running, player_notes, read_summary

import unity_rl
from unity_rl.rollout.transitions import Transitions


def launches(run, worker=0):
    return len((run / "run_logs" / f"Player-{worker}.launches").read_text().splitlines())


@pytest.mark.parametrize("failure", ["exit", "freeze", "quit"])
def test_only_the_failed_player_restarts_and_its_episodes_get_no_ending(
    failure, train_fake, run, observed, monkeypatch
):
    def is_back(trainer):
        return sum(np.count_nonzero(batch.workers == 1) for batch in observed) >= 4 * (14 + 20)

    monkeypatch.setattr("unity_rl.runner.trainer.BehaviorTrainer.finished", property(is_back))
    options = f"--fail {failure} --at 15 --worker 1 --launches 1 --reward 1 --sleep 0.005"
    summary = train_fake(options, num_envs=2, timeout_wait=4, seed=7, max_steps=10**6)
    assert (summary["status"], summary["restarts"]) == ("finished", 1)
    assert (launches(run, 0), launches(run, 1)) == (1, 2)
    assert summary["behaviors"]["Fake"]["mean_return"] == 10  # no short episode is reported
    assert player_notes(run, 1)[0]["seed"] not in (7, 8)
    assert (run / "run_logs" / "Player-1-failed.log").is_file()

    batch = Transitions.concatenate(observed)
    assert not batch.terminated.any()
    lengths = np.ones(len(batch), int)
    for row in np.flatnonzero(batch.previous >= 0):
        lengths[row] += lengths[batch.previous[row]]
    assert np.array_equal(batch.truncated, lengths == 10)
    steady, restarted = (np.count_nonzero(batch.workers == worker) for worker in (0, 1))
    assert steady == 4 * (len(observed) - 1)  # it lost nothing
    assert steady > restarted + 4 * 5  # and did not wait for the other to start


@pytest.mark.parametrize("step", [-1, 0])
def test_a_build_that_fails_before_its_first_decision_is_not_restarted(step, train_fake, run):
    with pytest.raises(unity_rl.RunError, match="the last words"):
        train_fake(f"--fail exit --at={step}", {"engine.graphics": False})
    assert launches(run) == 1


def test_past_the_quota_the_run_saves_and_fails_with_the_log(cli, build, run):
    settings = ["--set", "max_restarts=2", "--set", f"base_port={free_port()}", *TINY_FLAGS]
    options = ["--env-args", "--fail", "exit", "--at", 20]
    status, _, errors = cli("train", "sac", "--env", build, *settings, *options)
    summary = read_summary(run)
    assert (status, summary["status"], summary["restarts"], launches(run)) == (1, "failed", 2, 3)
    assert "the last words" in errors
    assert "max_restarts" in errors
    assert list(run.glob("Fake/checkpoint-240_*.pt"))
    assert (run / "Fake.onnx").is_file()
    assert not is_running(player_notes(run)[0]["pid"])


def test_old_failures_leave_the_quota(train_fake):
    quota = {"max_restarts": 1, "restart_period": 0.001}
    assert train_fake("--fail exit --at 20", quota)["restarts"] == 2


@pytest.mark.skipif(sys.platform == "win32", reason="the script ends the run with SIGTERM")
@pytest.mark.extended
def test_a_short_soak():
    script = ROOT / "benchmarks" / "soak.py"
    options = "--players 2 --player-faults 2 --trainer-kills 2 --steps 30000"
    result = subprocess.run(
        [sys.executable, script, *options.split()], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1 of them during a save" in result.stdout or "2 of them during" in result.stdout


def test_a_bad_launch_of_evaluations_player_costs_one_evaluation(
    train_fake, build, program, run, caplog, tmp_path
):
    (script := tmp_path / "game.py").write_text(
        "import os, runpy, sys\n"
        "if f'evaluation{os.sep}Player' in ' '.join(sys.argv) and not os.path.exists('once'):\n"
        "    os.mkdir('once')\n"
        "    sys.exit(3)\n"
        f"runpy.run_path({str(FAKE_PLAYER)!r}, run_name='__main__')\n",
        "utf-8",
    )
    program(build.with_suffix(""), script)
    settings = {"evaluation.interval": 100, "engine.graphics": False}
    assert train_fake(overrides=settings)["status"] == "finished"
    assert "This evaluation is skipped" in caplog.text
    assert [path.name[:19] for path in run.glob("Fake/*eval*")] == ["checkpoint-200_eval"]

"""Runs stored by an earlier format version must open, whole. Never regenerate these files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import unity_rl
from unity_rl.algorithms.base import Context
from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.storage.checkpoints import load_checkpoint

STORED = Path(__file__).with_name("stored")
RETURNS = {
    "sac": -1714.9,
    "ppo": -1778.9,
    "ddpg": -1779.2,
    "td3": -1789.9,
    "dqn": 9.0,
    "cacla": -1782.6,
}


@pytest.mark.parametrize("name", RETURNS)
def test_a_format_1_run_opens_and_plays_as_it_did(name):
    run = STORED / "format_1" / name
    assert unity_rl.check(run / "configuration.yaml")["algorithm"]["hidden_sizes"] == [4]
    (scores,) = unity_rl.evaluate(run, episodes=1)["behaviors"].values()
    assert scores["mean_return"] == pytest.approx(RETURNS[name], rel=0.01)

    (checkpoint,) = map(load_checkpoint, run.glob("*/*.pt"))
    context = Context(checkpoint.spec, torch.device("cpu"), 210, 0, 0, 0)
    algorithm = ALGORITHMS[name](context, checkpoint.settings)
    algorithm.load_state_dict(checkpoint.algorithm)
    torch.testing.assert_close(algorithm.state_dict(), checkpoint.algorithm, rtol=0, atol=0)


@pytest.mark.parametrize("name", RETURNS)
def test_a_format_1_run_resumes_exports_and_lends_its_weights(name, tmp_path):
    run = Path(shutil.copytree(STORED / "format_1" / name, tmp_path / name))
    (model,) = unity_rl.export(run)["models"].values()
    (scores,) = unity_rl.evaluate(model, episodes=1)["behaviors"].values()
    assert scores["mean_return"] == pytest.approx(RETURNS[name], rel=0.01)

    config, place = run / "configuration.yaml", {"results_dir": tmp_path, "max_steps": 400}
    assert unity_rl.train(config, run_id="new", initialize_from=run, **place)["models"]
    (before,) = map(load_checkpoint, run.glob("*/*.pt"))
    (after,) = unity_rl.train(config, run_id=name, resume=True, **place)["behaviors"].values()
    assert after["steps"] == 400
    assert after["updates"] > before.algorithm["updates"]


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_format_2_run_resumes_with_all_its_experience(name, tmp_path, caplog):
    run = Path(shutil.copytree(STORED / "format_2" / name, tmp_path / name))
    (folder,) = {path.parent for path in run.glob("*/*.pt")}
    (before,) = map(load_checkpoint, folder.glob("*.pt"))
    assert unity_rl.plot(run)
    summary = unity_rl.train(name, results_dir=tmp_path, resume=True, max_steps=132)
    assert not caplog.records
    # Twelve steps are too few for either to update from new experience alone.
    assert summary["behaviors"]["CartPole-v1"]["updates"] > before.algorithm["updates"]
    assert summary["behaviors"]["CartPole-v1"]["evaluation_return"] == before.evaluations[-1]


def test_a_format_3_run_resumes_in_its_lesson(tmp_path):
    run = Path(shutil.copytree(STORED / "format_3" / "ppo", tmp_path / "ppo"))
    unity_rl.train(run / "configuration.yaml", resume=True, max_steps=240)
    log = (run / "run_logs" / "Player-0.log").read_text()
    assert "parameter scale: uniform, 1 to 2" in log
    assert "parameter scale: 0.5" not in log


def test_a_format_4_run_resumes_with_its_ladder_memory_and_signal(tmp_path, caplog):
    run = Path(shutil.copytree(STORED / "format_4" / "ppo", tmp_path / "ppo"))
    before = load_checkpoint(run / "Nim" / "checkpoint-152.pt")
    seen = np.eye(24, dtype=np.float32)[[13]], np.full((1, 4), 0.5, np.float32)
    memory = before.policy().act(seen, np.zeros((1, 3), bool), explore=False).memory
    assert memory[0] == pytest.approx([0.18562, 0.15513, 0.51341, 0.42261], abs=1e-4)
    # A snapshot is a row of numbers, so the order of a policy's weights is part of the format.
    opponent = before.policy()
    opponent.load_flat_weights(before.self_play["snapshots"][-1]["weights"])
    torch.testing.assert_close(opponent.state_dict(), before.policy().state_dict(), rtol=0, atol=0)

    summary = unity_rl.train(run / "configuration.yaml", resume=True, max_steps=208)
    assert not caplog.records
    # Those steps fill a rollout only with the stored ones.
    assert summary["behaviors"]["Nim"]["updates"] > before.algorithm["updates"]
    (after,) = (load_checkpoint(path).self_play for path in run.glob("Nim/checkpoint-2*.pt"))
    assert after["turn"] == {"number": 2, "team": 0}
    weights = [[each["weights"] for each in s["snapshots"][:3]] for s in (before.self_play, after)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

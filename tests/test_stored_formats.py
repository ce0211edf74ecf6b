"""Runs stored by an earlier format version must open, whole. Never regenerate these files."""

from pathlib import Path

import pytest
import torch

import unity_rl
from unity_rl.algorithms.base import Context
from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.runs.checkpoints import load_checkpoint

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

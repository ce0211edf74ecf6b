"""Whole runs on a GPU. The stored runs' configs have every kind of network between them."""

import shutil

import numpy as np
import pytest
import torch
from test_stored_formats import RUNS, STORED, config_of

import unity_rl
from unity_rl.runner.selection import load_policy
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.storage.checkpoints import load_checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
CAMERA = {"env": "standin:camera", "max_steps": 600}
CONFIGS = {name: config_of(name) for name in RUNS if name not in ("ddpg", "registered")} | {
    "sac_camera": CAMERA | {"algorithm": {"name": "sac", "warmup": {"steps": 100}}},
    "ppo_resnet": CAMERA
    | {"algorithm": {"name": "ppo", "rollout_size": 256, "visual_encoder": "resnet", "memory": {}}},
    # Torch chooses other kernels for networks and batches of a real size.
    **{
        f"{name}_{scene}": {
            "env": f"standin:{scene}",
            "max_steps": 2500,
            "algorithm": {"name": name, **more},
        }
        for name, scene, more in [
            ("ppo", "sorter", {"rollout_size": 1024}),
            ("poca", "pushblockcollab", {"rollout_size": 1024}),
            ("poca", "dungeonescape", {"rollout_size": 1024, "memory": {}}),
            ("sac", "hallway", {"warmup": {"steps": 1000}, "memory": {}}),
        ]
    },
}


@pytest.fixture(params=CONFIGS)
def train(request):
    shutil.copy(STORED / "maze.demo", ".")

    def train(device, run_id="run", **arguments):
        config, overrides = CONFIGS[request.param], {"device": device}
        return unity_rl.train(config, run_id=run_id, seed=0, overrides=overrides, **arguments)

    return train


@pytest.fixture
def trainers(monkeypatch):
    """The newest of each behaviour."""
    made, make = {}, BehaviorTrainer.__init__

    def noting(self, *arguments, **keywords):
        make(self, *arguments, **keywords)
        made[self.name] = self

    monkeypatch.setattr(BehaviorTrainer, "__init__", noting)
    return made


def test_a_run_moves_between_the_gpu_and_the_cpu(train, trainers):
    before = train("cuda")["behaviors"]
    steps = max(each["steps"] for each in before.values())
    for times, device in enumerate(["cpu", "cuda"], start=2):
        after = train(device, resume=True, max_steps=times * steps)["behaviors"]
        for name, trainer in trainers.items():
            assert trainer.algorithm.policy.temperature.device.type == device
            assert after[name]["updates"] > before[name]["updates"]
        before = after


def test_a_seeded_run_repeats_exactly(train, trainers):
    weights = []
    for run_id in "first", "second":
        train("cuda", run_id)
        weights.append([each.algorithm.policy.flat_weights() for each in trainers.values()])
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_saved_policy_acts_on_a_cpu_as_it_did_on_the_gpu(train, trainers, observed, tmp_path):
    train("cuda")
    for name, trainer in trainers.items():
        (path,) = tmp_path.glob(f"results/run/{name}/checkpoint-{trainer.steps}[_.]*")
        seen = observed[-1].observations[: len(trainer.algorithm.context.spec.sensors)]
        outputs = []
        for policy in trainer.algorithm.policy, load_policy(load_checkpoint(path)):
            inputs = [*seen, np.zeros((len(seen[0]), policy.memory_size), np.float32)]
            inputs = [torch.from_numpy(each).to(policy.temperature.device) for each in inputs]
            outputs.append(policy.actor(policy.encode(inputs)[0]))
        torch.testing.assert_close(*outputs, check_device=False, rtol=1e-4, atol=1e-5)

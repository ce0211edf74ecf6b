"""Choosing between the CPU and a GPU, with no GPU at hand."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchgen
import yaml
from shared_files import ROOT
from support import TINY, make_steps, train_pendulum, vector_spec
from test_stored_formats import RUNS, STORED, config_of

import unity_rl
from unity_rl import InputError
from unity_rl.algorithms.base import Algorithm
from unity_rl.runner import devices
from unity_rl.settings.loading import load_settings
from unity_rl.storage.checkpoints import load_checkpoint

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


@pytest.fixture
def gpu(monkeypatch):
    """A second name for the CPU, whose trials really run and then report ``seconds``."""

    class GPU:
        device = torch.device("cpu", 1)
        seconds, problem = 0.5, None

    def trial(settings, device, *rest):
        state.trials.append(device)
        assert 0 < measure(settings, device, *rest) < 1
        if device == state.device and isinstance(state.seconds, Exception):
            raise state.seconds
        return state.seconds if device == state.device else 1.0

    def note_device(self, transitions):
        state.used = self.context.device
        observe(self, transitions)

    state, measure, observe = GPU(), devices.seconds_per_step, Algorithm.observe
    state.trials = []
    monkeypatch.setattr(devices, "GPU", state.device)
    monkeypatch.setattr(devices, "device_problem", lambda _: state.problem)
    monkeypatch.setattr(devices, "gpu_configured", lambda *_: torch.random.fork_rng([]))
    monkeypatch.setattr(devices, "seconds_per_step", trial)
    monkeypatch.setattr(devices, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(Algorithm, "observe", note_device)
    return state


def stored_choices(run):
    return yaml.safe_load((run / "configuration.yaml").read_text("utf-8"))["device_choices"]


@pytest.mark.parametrize(("seconds", "choice"), [(0.5, "cuda"), (0.9, "cpu"), (2, "cpu")])
def test_the_clearly_faster_device_is_stored_and_not_tried_again(seconds, choice, gpu, run, caplog):
    caplog.set_level(logging.INFO)
    gpu.seconds, expected = seconds, gpu.device if choice == "cuda" else devices.CPU
    train_pendulum()
    assert (gpu.used, stored_choices(run)) == (expected, {"Pendulum-v1": choice})
    assert f"the GPU was {1 / seconds:.1f} times as fast" in caplog.text

    gpu.seconds, gpu.trials = 1 / seconds, []
    train_pendulum(resume=True, max_steps=150)
    assert gpu.used == expected
    unity_rl.train(run / "configuration.yaml", run_id="repeat")
    assert (gpu.used, gpu.trials) == (expected, [])


def test_the_choice_survives_resuming_with_a_file_of_mlagents(gpu, scene, tmp_path):
    sizes = {"batch_size": 16, "buffer_size": 32}
    config = {"behaviors": {"A": {"trainer_type": "ppo", "hyperparameters": sizes}}}
    for steps in 64, 128:
        unity_rl.train(config, env="editor", run_id="x", max_steps=steps, resume=steps > 64)
    assert gpu.trials == [gpu.device, devices.CPU]
    assert stored_choices(tmp_path / "results" / "x") == {"A": "cuda"}


def test_a_trial_leaves_the_run_as_it_would_have_been(gpu, tmp_path):
    gpu.seconds, weights = 2, []
    for device in "auto", "cpu":
        train_pendulum(run_id=device, seed=3, overrides=TINY | {"device": device})
        (path,) = tmp_path.glob(f"results/{device}/*/checkpoint-*")
        weights.append(load_checkpoint(path).algorithm["last_weights"])
    assert len(gpu.trials) == 2 and weights[0]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_gpu_that_fails_its_trial_costs_one_line(gpu, run, caplog):
    caplog.set_level(logging.INFO)
    gpu.seconds = RuntimeError("CUDA error: no kernel image is available\nFor debugging consider")
    assert train_pendulum()["status"] == "finished"
    assert (gpu.used, stored_choices(run)) == (devices.CPU, {"Pendulum-v1": "cpu"})
    assert [line for line in caplog.messages if "GPU" in line] == [
        "'Pendulum-v1' uses the CPU, because its trial on the GPU failed: CUDA error: no kernel "
        "image is available."
    ]


def test_a_run_that_chose_the_gpu_resumes_where_there_is_none(gpu, run, caplog):
    caplog.set_level(logging.INFO)
    train_pendulum()
    gpu.problem = "it has gone."
    train_pendulum(resume=True, max_steps=150)
    assert (gpu.used, stored_choices(run)) == (devices.CPU, {"Pendulum-v1": "cuda"})
    assert "Training uses the CPU, because it has gone." in caplog.messages


@without_gpu
def test_an_idle_nvidia_card_is_named_with_the_way_to_use_it(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(devices, "nvidia_cards", lambda: [])
    train_pendulum(run_id="no card")
    monkeypatch.setattr(devices, "nvidia_cards", lambda: ["NVIDIA GeForce RTX 3060"])
    train_pendulum(run_id="asked for the cpu", overrides=TINY | {"device": "cpu"})
    assert "CUDA" not in caplog.text
    train_pendulum()
    (line,) = (each for each in caplog.messages if "CUDA" in each)
    assert "built for the CPU alone, and cannot use your NVIDIA GeForce RTX 3060" in line
    assert "pytorch.org/get-started" in line


def test_cards_are_read_from_the_drivers_program(program, monkeypatch, tmp_path):
    Path("smi.py").write_text("print('NVIDIA T4\\nNVIDIA T4\\nNVIDIA A2')")
    program(tmp_path / "bin" / "nvidia-smi", tmp_path / "smi.py")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    assert devices.nvidia_cards.__wrapped__() == ["NVIDIA T4", "NVIDIA A2"]


def test_a_gpu_that_cannot_run_this_torch_is_found_out(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nmore")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail)
    assert devices.device_problem(devices.GPU).endswith(
        ": CUDA error: no kernel image is available."
    )


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine has one")
def test_mps_is_refused_before_anything_is_written_where_there_is_none(run):
    with pytest.raises(InputError, match=r"'device' is mps, but torch finds no Apple GPU"):
        train_pendulum(overrides={"device": "MPS"})
    assert not run.exists()


def test_a_trial_keeps_the_scenes_groups_apart_in_its_copies():
    steps = make_steps([(key, key, 0, None) for key in range(4)] + [(9, 9, 0, "terminal")])
    steps.group_ids[:] = 7, 7, 0, 3, 3
    many = devices._repeated(devices._trial_steps(vector_spec(), steps), 2)
    assert many.observations[0].ravel().tolist() == [0, 1, 2, 3] * 2
    assert len(set(many.keys)) == 8
    groups = [np.flatnonzero(many.group_ids == each).tolist() for each in set(many.group_ids) - {0}]
    assert sorted(groups) == [[0, 1], [3], [4, 5], [7]]


def test_an_update_of_a_trial_does_the_work_of_one_of_the_run():
    rates = {"steps_per_update": 2, "steps_per_signal_update": 6}
    given = {"name": "sac", "curiosity": {}, "cloning": {"path": "a.demo", "epochs": 3}, **rates}
    trial = devices._for_trial(load_settings({"algorithm": given}).algorithm, 8, 32)
    assert (trial.steps_per_update, trial.steps_per_signal_update) == (32, 96)
    assert trial.cloning.epochs is None


def has_mps_kernel(operator, table):
    """By the table from which torch generates its dispatcher."""
    entry = table[operator]
    keys = {key.strip() for keys in entry.get("dispatch", {}) for key in keys.split(",")}
    if "MPS" in keys or any(key.startswith("Composite") and "Nested" not in key for key in keys):
        return True
    if delegate := entry.get("structured_delegate"):
        return has_mps_kernel(delegate, table)
    return not keys


@pytest.mark.extended
@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch takes no device from Python")
def test_every_network_trains_by_the_rules_of_apples_gpu_with_operators_that_it_has():
    camera = {"env": "standin:camera", "max_steps": 200}
    replay = {"warmup": {"steps": 100}, "batch_size": 16}
    rollout = {"rollout_size": 64, "batch_size": 32}
    stored = {name: str(config_of(name)) for name in RUNS if name not in ("ddpg", "registered")}
    configs = stored | {
        "ddpg": {
            "env": "gym:Pendulum-v1",
            "max_steps": 200,
            "algorithm": {"name": "ddpg", **replay},
        },
        "keypoints": camera
        | {"algorithm": {"name": "softq", "visual_encoder": "keypoints", **replay}},
        "resnet": camera | {"algorithm": {"name": "ppo", "visual_encoder": "resnet", **rollout}},
        "theirs": camera | {"algorithm": {"name": "sac", "architecture": "mlagents", **replay}},
        "their_lists": {"env": "standin:crowd", "max_steps": 200}
        | {"algorithm": {"name": "poca", "architecture": "mlagents", "memory": {}, **rollout}},
    }
    shutil.copy(STORED / "maze.demo", ".")
    Path("configs.json").write_text(json.dumps(configs))
    command = [sys.executable, ROOT / "tests" / "simulated_gpu.py", "configs.json", "report.json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-6000:]
    report = json.loads(Path("report.json").read_text())
    assert report["updates"].keys() == configs.keys() and all(report["updates"].values())
    assert all(set(stored_choices(Path("results", name)).values()) == {"cuda"} for name in configs)

    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text("utf-8"), yaml.CSafeLoader)
    table = {entry["func"].partition("(")[0]: entry for entry in entries}
    assert not has_mps_kernel("mkldnn_rnn_layer", table)
    assert {"convolution_backward", "_fused_adam_.tensor_lr"} <= set(report["operators"])
    assert [each for each in report["operators"] if not has_mps_kernel(each, table)] == []

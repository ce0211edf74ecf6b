"""Runs that a release stored must play as they did and resume whole. Never regenerate these files.

``stored/format_4`` holds the runs of the first release, each beside the config that started it.
``inputs`` there holds observations that each policy was trained on, as its model takes them.
"""

import copy
import json
import logging
import math
import os
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from shared_files import ROOT

import unity_rl
from unity_rl.runner.selection import load_policy
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.algorithms import REGISTERED
from unity_rl.storage.checkpoints import load_checkpoint

STORED = ROOT / "tests" / "stored" / "format_4"
RUNS = [
    "cacla_lessons",  # in the second of three lessons
    "ddpg",  # from the preset, with evaluation and a noise-free worker
    "dqn_crowd",  # a BufferSensor, and replay in two files
    "mlagents",  # from a file of mlagents-learn's, in its second lesson
    "poca_gate",
    "ppo_camera",  # a PNG camera, and a shared body
    "ppo_maze",  # memory, curiosity, RND, GAIL and cloning
    "ppo_switch",  # a goal
    "registered",
    "sac_maze",  # memory, curiosity, GAIL, cloning and replay_recording
    "sac_reacher",  # constant inputs, a value network, priorities, reward_scale and reward_clip
    "td3_tiles",  # an image of floats and one of bytes
    "two_sides",  # self-play between two behaviours with different algorithms
]
# The release wrote a Gymnasium policy's actions in [-1, 1], whatever its task takes.
ACTION_BOUNDS = {"Pendulum-v1": (-2, 2), "Tiles-v0": (0, 3)}


class Greedy:
    """The algorithm that trained the run ``registered``."""

    def __init__(self, policy, rate=1e-3):
        self.policy = policy
        self.optimizer = torch.optim.Adam(policy.parameters(), rate)

    def learn(self, transitions):
        self.optimizer.zero_grad()
        rewards = torch.tensor(transitions.rewards, device=self.policy.device)
        (-self.policy.judge(transitions)[0] * rewards).mean().backward()
        self.optimizer.step()
        return {}

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


@pytest.fixture
def greedy():
    unity_rl.register_algorithm("greedy", Greedy)
    yield
    REGISTERED.clear()


@pytest.fixture
def started(monkeypatch):
    """By behaviour, what its trainer holds before the first step."""
    states, make = {}, BehaviorTrainer.__init__

    def noting(self, *arguments, **keywords):
        make(self, *arguments, **keywords)
        algorithm, replay = self.algorithm, getattr(self.algorithm, "replay", None)
        state = {
            "steps": self.steps,
            "episodes": self.episodes,
            "algorithm": algorithm.state_dict(),
            "experience": algorithm.experience_state(),
            "self_play": self.opponents.state_dict() if self.opponents else {},
            "replay": replay and replay.copy_rows(replay.held),
        }
        states[self.name] = copy.deepcopy(state)

    monkeypatch.setattr(BehaviorTrainer, "__init__", noting)
    return states


def unpack(name):
    """Put a run where it was trained: in ``results``, under the folder that holds its recording."""
    run = Path(shutil.copytree(STORED / name, Path("results", name)))
    shutil.copy(STORED / "maze.demo", ".")
    configuration = run / "configuration.yaml"
    text = configuration.read_text().replace("/project/", f"{Path.cwd()}{os.sep}")
    configuration.write_text(text, encoding="utf-8")
    return run


def config_of(name):
    """What the user gave to start it."""
    file = STORED / f"{name}.yaml"
    return file if file.exists() else name


def summary_of(name):
    return json.loads((STORED / name / "summary.json").read_text())["behaviors"]


def best_actions(model, inputs):
    """Those of two decisions in a row, so that the second reads a memory that is not blank."""
    session = onnxruntime.InferenceSession(model)
    names = [each.name for each in session.get_outputs()]
    names = [name for name in names if name.startswith(("deterministic_", "recurrent_"))]
    feed = dict(inputs)
    for each in session.get_inputs():
        if each.name == "recurrent_in":
            feed[each.name] = np.zeros((len(feed["obs_0"]), *each.shape[1:]), np.float32)
            (feed[each.name],) = session.run(["recurrent_out"], feed)
    return dict(zip(names, session.run(names, feed), strict=True))


def assert_holds(now, stored, path="state"):
    """Everything that was stored is there, unchanged. More may have been added since."""
    if isinstance(stored, dict):
        for key in stored:
            assert key in now, f"{path}.{key} is lost"
            assert_holds(now[key], stored[key], f"{path}.{key}")
    elif isinstance(stored, list | tuple):
        for number, pair in enumerate(zip(now, stored, strict=True)):
            assert_holds(*pair, f"{path}.{number}")
    elif isinstance(stored, torch.Tensor | np.ndarray):
        np.testing.assert_array_equal(now.cpu() if torch.is_tensor(now) else now, stored, path)
    else:
        assert now == stored, path


def expect_present_normalizers(state):
    """Their moments have moved, and a constant input, which only ever read as 0, has no scale."""
    for key, part in list(state.items()):
        if isinstance(part, dict) and "squared_distances" in part:
            count, squares = part["count"], part["squared_distances"]
            is_constant = (squares == 0) & (count > 0)
            counts = torch.where(is_constant, min(count, 25), count)
            state[key] = {"moments": torch.stack([counts, part["mean"], squares])}
            state[key.replace("_extra_state", "scale")][is_constant] = 0
        elif isinstance(part, dict):
            expect_present_normalizers(part)
    return state


def pop_reward_size(stored):
    """The root mean square that a release scaled rewards by."""
    scaler = stored["algorithm"].pop("reward_scaler")
    return math.sqrt(scaler["sum_of_squares"] / max(scaler["count"], 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_exports_the_same_policy(name):
    run = unpack(name)
    for model in run.glob("*.onnx"):
        model.unlink()
    models = unity_rl.export(run, checkpoint="latest")["models"]
    assert models.keys() == summary_of(name).keys()
    for behavior, model in models.items():
        with np.load(STORED / "inputs" / f"{name}-{behavior}.npz") as inputs:
            released = best_actions(STORED / name / f"{behavior}.onnx", inputs)
            now = best_actions(model, inputs)
        assert released
        assert now.keys() == released.keys()
        for output, values in released.items():
            low, high = ACTION_BOUNDS.get(behavior, (-1, 1))
            if "continuous" in output and not np.allclose(now[output], values, atol=1e-5):
                values = low + (values + 1) / 2 * (high - low)
            np.testing.assert_allclose(now[output], values, atol=1e-5, err_msg=output)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_resumes_whole(name, greedy, started, caplog):
    run, before = unpack(name), summary_of(name)
    steps = max(each["steps"] for each in before.values())
    with caplog.at_level(logging.INFO, "unity_rl"):
        after = unity_rl.train(config_of(name), run_id=name, resume=True, max_steps=steps + 60)
    warnings = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert not [line for line in warnings if not line.startswith("The run ended")]  # mid-lesson
    changes = [each.message for each in caplog.records if "with changes" in each.message]
    assert len(changes) == 1
    change = rf"(behaviors\.3DBall\.)?max_steps from \d+ to {steps + 60}"
    assert re.fullmatch(rf"Resuming with changes: {change}\.", changes[0])

    for behavior, result in after["behaviors"].items():
        assert result["steps"] >= steps + 60
        assert result["updates"] > before[behavior]["updates"]
        folder, state = STORED / name / behavior, started[behavior]
        (path,) = folder.glob(f"checkpoint-{before[behavior]['steps']}[_.]*")
        stored = torch.load(path, weights_only=True)
        for key in ("numbers", "previous", "membership"):  # these count from the new start
            stored["experience"].pop(key, None)
        expect_present_normalizers(stored["algorithm"])
        for snapshot in stored["self_play"].get("snapshots", ()):  # its normaliser's clip is new
            snapshot["weights"] = torch.cat([snapshot["weights"], torch.tensor([5.0])])
        # Rewards were stored and counted with their factor, and are now in the scene's units.
        settings, scaler = stored["settings"], state["algorithm"]["reward_scaler"]
        factor, size = settings["reward_scale"], pop_reward_size(stored)
        signals = filter(None, map(settings.get, ("curiosity", "rnd", "gail")))
        signal_size = math.hypot(*(each["strength"] for each in signals))
        own_size = factor * math.sqrt(scaler["sum_of_squares"] / max(scaler["count"], 1))
        assert math.hypot(own_size, signal_size) == pytest.approx(max(size, signal_size))
        keys = "steps", "episodes", "algorithm", "experience", "self_play"
        assert_holds(state, {key: stored[key] for key in keys})

        for file in folder.glob("replay/*.npz"):
            rows = slice(*map(int, file.stem.split("-")[1:]))
            with np.load(file) as archive:
                arrays = {key: archive[key] for key in archive.keys() - {"format_version"}}
            arrays["rewards"] /= factor
            is_step = arrays["rows_back"] > 0  # an episode's first row has no action before it
            for key, array in arrays.items():
                kept = is_step if key.endswith(("actions", "rewards")) else slice(None)
                assert_holds(state["replay"][key][rows][kept], array[kept], key)

    for lesson in {"cacla_lessons": ["uniform, 1 to 2"], "mlagents": ["1.5"]}.get(name, ()):
        log = (run / "run_logs" / "Player-0.log").read_text()
        assert f"parameter scale: {lesson}" in log
        assert "parameter scale: 0.5" not in log


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddpg", "td3_tiles"])
def test_a_released_run_is_played_plotted_and_lends_its_weights(name, started):
    run, (behavior,) = unpack(name), summary_of(name)
    for env in {"td3_tiles": ["gym:stored.tiles:Tiles-v0", None]}.get(name, [None]):  # asked once
        assert unity_rl.evaluate(run, env=env, episodes=1)["behaviors"][behavior]["episodes"] == 1
    assert Path(unity_rl.plot(run)["plot"]).is_file()
    unity_rl.train(run / "configuration.yaml", run_id="new", initialize_from=run, max_steps=4)
    (path,) = run.glob(f"*/checkpoint-{summary_of(name)[behavior]['steps']}_*")
    stored = torch.load(path, weights_only=True)["algorithm"]["policy"]
    assert_holds(started[behavior]["algorithm"]["policy"], expect_present_normalizers(stored))


@pytest.mark.slow
def test_a_format_4_run_resumes_with_its_snapshots_memory_and_signal(caplog):
    run = unpack("ppo")
    before = load_checkpoint(run / "Nim" / "checkpoint-152.pt")
    seen = np.eye(24, dtype=np.float32)[[13]], np.full((1, 4), 0.5, np.float32)
    memory = load_policy(before).act(seen, np.zeros((1, 3), bool), explore=False).memory
    assert memory[0] == pytest.approx([0.18562, 0.15513, 0.51341, 0.42261], abs=1e-4)
    # A snapshot is a row of numbers, so the order of a policy's weights is part of the format.
    opponent = load_policy(before)
    opponent.load_flat_weights(before.self_play["snapshots"][-1]["weights"])
    opponent.encoder.normalizer.scale[0] = 0  # no agent ever saw an empty pile
    torch.testing.assert_close(
        opponent.state_dict(), load_policy(before).state_dict(), rtol=0, atol=0
    )

    summary = unity_rl.train(run / "configuration.yaml", resume=True, max_steps=208)
    assert not caplog.records
    # Those steps fill a rollout only with the stored ones.
    assert summary["behaviors"]["Nim"]["updates"] > before.algorithm["updates"]
    (after,) = (load_checkpoint(path).self_play for path in run.glob("Nim/checkpoint-2*.pt"))
    assert after["turn"] == {"number": 2, "team": 0}
    weights = [[each["weights"] for each in s["snapshots"][:3]] for s in (before.self_play, after)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_a_released_run_keeps_its_lesson_in_an_edited_curriculum():
    run = unpack("cacla_lessons")
    config = yaml.safe_load(config_of("cacla_lessons").read_text())
    lessons = config["environment_parameters"]["scale"]["curriculum"]
    lessons.insert(0, lessons[0] | {"name": "Inserted", "value": 0.25})
    Path("edited.yaml").write_text(yaml.safe_dump(config))
    for steps in (120, 132):  # the first has nothing to train, so it saves no checkpoint
        unity_rl.train("edited.yaml", run_id=run.name, resume=True, max_steps=steps)
        assert "scale: uniform, 1 to 2" in (run / "run_logs" / "Player-0.log").read_text()

import io
import shlex
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from scripted_pool import Behavior, ScriptedPool
from support import TINY

import unity_rl
from unity_rl.algorithms.base import Algorithm
from unity_rl.cli.main import main
from unity_rl.runner.trainer import BehaviorTrainer

FAKE_PLAYER = Path(__file__).with_name("fake_player.py")

torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "build" in item.fixturenames:  # it starts a player
            item.add_marker("slow")


@pytest.fixture(autouse=True, scope="session")
def _keep_private_records_apart(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNITY_RL_PRIVATE_DIR", str(tmp_path_factory.mktemp("private")))
        yield


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _skip_the_final_evaluation(request, monkeypatch):
    """It launches players, which would double most tests' time."""
    if "final_evaluation" not in request.fixturenames:
        monkeypatch.setattr("unity_rl.runner.final_evaluation.LEAST_SECONDS", 0)
        monkeypatch.setattr("unity_rl.runner.final_evaluation.SHARE_OF_THE_RUN", 0)


@pytest.fixture(autouse=True)
def _inspect_briefly(monkeypatch):
    monkeypatch.setattr("unity_rl.runner.inspection.USUAL_SECONDS", 0)
    monkeypatch.setattr("unity_rl.runner.inspection.MOST_SECONDS", 0)


@pytest.fixture
def final_evaluation(monkeypatch):
    """With time enough on any machine."""
    monkeypatch.setattr("unity_rl.runner.final_evaluation.LEAST_SECONDS", 600)
    monkeypatch.setattr("unity_rl.runner.final_evaluation._LEAST_STEPS", 600)


@pytest.fixture
def program():
    """Make a program of this system that runs a Python script, and return its path."""

    def make(path, script):
        path.parent.mkdir(exist_ok=True)
        if sys.platform != "win32":
            path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(script)])} "$@"\n')
            path.chmod(0o755)
            return path
        # As pip makes a command: its launcher, the Python to start, and an archive to run.
        from pip._vendor import distlib

        launcher = Path(distlib.__file__).with_name("t64.exe").read_bytes()
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
            code = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
            files.writestr("__main__.py", code)
        path = path.with_name(f"{path.name}.exe")
        path.write_bytes(launcher + f'#!"{sys.executable}"\n'.encode() + archive.getvalue())
        return path

    return make


@pytest.fixture
def build(tmp_path, program):
    """A build that runs the fake player, at a path with a space and an accent."""
    return program(tmp_path / "my café builds" / "Game", FAKE_PLAYER)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "results" / "sac"


@pytest.fixture
def train_fake(build):
    """Train a tiny SAC on the fake player, whose options are given as one string."""

    def train(options="", overrides=None, **arguments):
        defaults = {"env": build, "env_args": options.split(), "max_steps": 200, "seed": 0}
        return unity_rl.train("sac", overrides=TINY | (overrides or {}), **defaults | arguments)

    return train


@pytest.fixture
def scene(monkeypatch):
    """The behaviours that every pool then has, in place of a player. ``pools`` lists those."""

    class Scene(dict):
        pools: list

    def open_pool(settings, *_, **__):
        scene.pools.append(ScriptedPool(scene, settings))
        return scene.pools[-1]

    scene = Scene(A=Behavior())
    scene.pools = []
    for module in (
        "runner.launch",
        "runner.callbacks",
        "runner.final_evaluation",
        "pools.opening",
    ):
        monkeypatch.setattr(f"unity_rl.{module}.open_pool", open_pool)
    return scene


@pytest.fixture
def chances(monkeypatch):
    """From each step on, the chance that a policy of ``scene`` takes action 1."""
    schedule, learn = {}, BehaviorTrainer.learn

    def learn_the_schedule(self, experience):
        learn(self, experience)
        for step in sorted(step for step in schedule if step <= self.steps)[-1:]:
            head, logit = self.algorithm.policy.actor.head, torch.tensor(schedule[step]).logit(1e-9)
            with torch.no_grad():
                head.weight.zero_()
                head.bias.copy_(torch.tensor([0, logit.clamp(max=20)]))

    monkeypatch.setattr(BehaviorTrainer, "learn", learn_the_schedule)
    return schedule


@pytest.fixture
def observed(monkeypatch):
    """Every batch of transitions that reaches an algorithm."""
    batches, observe = [], Algorithm.observe

    def recording(self, transitions):
        batches.append(transitions)
        observe(self, transitions)

    monkeypatch.setattr(Algorithm, "observe", recording)
    return batches


@pytest.fixture
def cli(capsys):
    """Run the command in this process, and return its status, output and errors."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run

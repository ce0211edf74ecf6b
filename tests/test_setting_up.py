"""What run.py installs, and what doctor reports."""

import importlib.util
import socket
import sys
from pathlib import Path

import pytest
import torch
from shared_files import ROOT
from support import train_pendulum
from tensorboard_client import served_tags

from unity_rl.cli import doctor


@pytest.fixture
def script(tmp_path):
    """run.py, with a Python that does nothing. ``installed`` lists what pip was asked for."""
    spec = importlib.util.spec_from_file_location("run", ROOT / "run.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.ENVIRONMENT, module.PYTHON, module.installed = tmp_path, Path(sys.executable), []
    module._python = lambda *words: (
        module.installed.extend(words[-1:] * ("--editable" in words)) or 1
    )
    return module


@pytest.mark.parametrize(
    ("words", "extras"),
    [
        ("train reacher", set()),
        ("train auto --env standin:3dball", set()),
        ("train auto --env=standin:pushblock", {"scenes"}),
        ("train game.yaml --ray=local", {"scenes", "ray"}),
        ("train plain.YAML --env standin:pushblock", {"scenes"}),
        ("eval results/x", {"scenes"}),
        ("tune game.yaml", {"scenes", "tune"}),
        ("pull ada/x", {"hub"}),
        ("test -k ray", {"test"}),
        ("", set()),
    ],
)
def test_a_command_needs_only_its_own_extras(words, extras, script):
    Path("results/x").mkdir(parents=True)
    for name in "game.yaml", "results/x/configuration.yaml":
        Path(name).write_text("env: standin:hallway # café\n", "utf-8")
    Path("plain.YAML").write_text("seed: 1", "utf-8")
    assert script.extras_for(words.split()) == extras


def test_each_extra_is_installed_once(script, capsys):
    for extras in set(), set(), {"ray"}, {"hub"}, {"ray"}, set():
        script.set_up(extras)
    assert script.installed == [".", ".[ray]", ".[hub]"]
    output, progress = capsys.readouterr()
    assert not output and "Step 3 of 3" in progress


@pytest.mark.slow
def test_tensorboard_is_installed_and_shows_a_run(run):
    train_pendulum(max_steps=500)
    tags = served_tags([sys.executable, "-m", "tensorboard.main"], run.parent)
    assert "Environment/Cumulative Reward" in tags


def test_doctor_reports_the_machine_and_a_taken_port(cli):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        status, output, _ = cli("doctor", "--base-port", port, "--results-dir", "not/made/yet")
    facts = dict(line.split(": ", 1) for line in output.splitlines())
    assert status == 0 and facts[f"Port {port}"].startswith("taken")
    assert f"torch {torch.__version__.partition('+')[0]}" in facts["Packages"]
    assert "B free" in facts["Memory"] and "B free" in facts["Disk"] and facts["GPU"]
    assert str(Path.home()) not in output and not Path("not").exists()
    assert f"Port {port}: free" in cli("doctor", "--base-port", port)[1]
    assert cli("doctor", "--base-port", 70000)[0] == 2


def test_doctor_works_when_torch_does_not_load(cli, monkeypatch):
    def load(name):
        if name == "torch":
            raise OSError(f"Error loading {Path.home() / 'c10.dll'}")

    monkeypatch.setattr(doctor, "import_module", load)
    status, output, _ = cli("doctor", "--base-port", 65001)
    assert status == 0 and "Cannot load torch: OSError: Error loading ~" in output

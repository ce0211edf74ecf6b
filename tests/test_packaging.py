"""The package as a user gets it, outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from shared_files import ROOT

import unity_rl
from unity_rl import adapters


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_a_wheel_holds_presets_and_stand_ins_but_no_builds_and_trains(tmp_path):
    source = tmp_path / "source"
    for name in ("unity_rl", "configs", "envs"):
        shutil.copytree(ROOT / name, source / name, ignore=_all_but_source)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    (source / "envs" / "Game.x86_64").touch()
    python("-c", "from setuptools import build_meta; build_meta.build_wheel('..')", cwd=source)
    shutil.rmtree(source)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert not any("Game" in name for name in wheel.namelist())
        assert "unity_rl/envs/scenes/pushblock.py" in wheel.namelist()
        assert "unity_rl/viz/report.html" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = python("-c", "import unity_rl.envs as e; print(e.__file__)", env=environment)
    assert Path(where.strip()).is_relative_to(tmp_path / "site")
    assert "train" in python("-m", "unity_rl", "--help", env=environment)
    output = python("-m", "unity_rl", "train", "reacher", "--max-steps", 100, env=environment)
    assert "Reacher: 100 steps" in output


def _all_but_source(folder, names):
    def is_source(path):
        return path.suffix in (".py", ".yaml", ".html") or (path / "__init__.py").exists()

    return [name for name in names if not is_source(Path(folder, name))]


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13", "3.14"])
@pytest.mark.extended
def test_every_dependency_has_a_wheel(version, tmp_path):
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    # Torch has wheels for all of these, and resolving it here would download gigabytes.
    requirements = [each for each in requirements if not each.startswith("torch")]
    options = [
        "--dry-run",
        "--only-binary=:all:",
        "--python-version",
        version,
        "--target",
        tmp_path,
    ]
    assert "numpy-2." in python("-m", "pip", "install", *options, *requirements)


@pytest.mark.slow
def test_mlagents_envs_imports_on_the_installed_protobuf_with_no_switch():
    code = (
        "import unity_rl, mlagents_envs.environment, sys\n"
        "from google.protobuf.internal import api_implementation\n"
        "print(api_implementation.Type(), 'torch' in sys.modules)"
    )
    assert python("-c", code).split() == ["upb", "False"]


def test_the_public_api_is_documented():
    for module, page in [(unity_rl, "python.md"), (adapters, "adapters.md")]:
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        for name in module.__all__:
            assert callable(getattr(module, name))
            assert f"`{name}" in text

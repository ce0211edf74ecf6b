"""A file of the wrong kind is named for what it is, wherever it is given."""

import shutil
from pathlib import Path

import pytest
from shared_files import ROOT

from unity_rl import InputError
from unity_rl.storage.saving import ReplayFiles
from unity_rl.unity.builds import find_executable

STORED = ROOT / "tests" / "stored" / "format_4" / "ppo_maze"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
PAGE = "\n\n<!DOCTYPE html>\n<html lang='en'>"
TABLE = "check sac --set algorithm.warmup.table="


@pytest.mark.slow
@pytest.mark.parametrize(("content", "cause"), [(POINTER, "git lfs pull"), (PAGE, "a web page")])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("eval ", "a.onnx"),
        ("inspect ", "a.onnx"),
        ("inspect ", "a.demo"),
        ("inspect ", "Game"),
        ("check ", "a.yaml"),
        (TABLE, "a.csv"),
        (TABLE, "a.npy"),
        ("export run --checkpoint ", "a.pt"),
    ],
)
def test_a_file_that_only_stands_in_for_the_real_one(command, name, content, cause, cli):
    shutil.copytree(STORED, "run")
    Path("Game.exe" if name == "Game" else name).write_text(content)
    Path(name).write_text(content)
    status, _, errors = cli(*(command + name).split())
    assert (status, cause in errors) == (2, True), errors


@pytest.mark.parametrize("command", ["eval", "inspect", "export", "plot", "eval run --opponent"])
@pytest.mark.parametrize(("name", "kind"), [("a.nn", "Barracuda"), ("a.SENTIS", "Sentis's own")])
def test_models_that_only_unity_reads(command, name, kind, cli):
    shutil.copytree(STORED, "run")
    Path(name).write_bytes(bytes(100))
    status, _, errors = cli(*command.split(), name)
    assert (status, kind in errors, ".onnx" in errors) == (2, True, True), errors


@pytest.mark.parametrize(
    ("command", "name", "message"),
    [
        ("eval ", "a.onnx.meta", "without .meta"),
        ("eval ", "run.zip", "an archive, not a run's folder"),
        ("eval ", "a.pt", "a checkpoint, not a run's folder"),
        ("check ", "a.onnx", "an ONNX model, not a config"),
        ("inspect ", "a.yaml", "a config, not a Unity build"),
        (TABLE, "a.xlsx", "as CSV"),
    ],
)
def test_a_file_of_another_kind(command, name, message, cli):
    Path(name).write_bytes(bytes(100))
    assert message in cli(*(command + name).split())[2]


def test_a_run_that_was_cloned_without_its_large_files(cli, tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    for path in (*run.rglob("*.pt"), *run.glob("*.onnx"), run / "Maze" / "events.out.tfevents.1"):
        path.write_text(POINTER)
    for command in ("eval", "export", "plot"):
        assert "git lfs pull" in cli(command, run)[2]
    (run / "replay").mkdir()
    (run / "replay" / "rows-0-5.npz").write_text(POINTER)
    with pytest.raises(InputError, match="git lfs pull"):
        list(ReplayFiles(run).read(range(5)))


def test_a_build_whose_engine_is_a_pointer(tmp_path):
    (tmp_path / "Game_Data" / "StreamingAssets").mkdir(parents=True)
    (tmp_path / "Game_Data" / "StreamingAssets" / "help.html").write_text(PAGE)
    (tmp_path / "Game.exe").write_bytes(b"MZ")
    assert find_executable("Game", "win32") == tmp_path / "Game.exe"
    (tmp_path / "UnityPlayer.dll").write_text(POINTER)
    with pytest.raises(InputError, match=r"UnityPlayer\.dll is a Git LFS pointer"):
        find_executable("Game", "win32")

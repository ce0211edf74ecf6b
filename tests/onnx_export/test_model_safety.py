"""Playing a model sends nothing anywhere, and reads no other file."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from shared_files import ROOT
from support import IS_WINE

import unity_rl
from unity_rl import InputError

MODEL = ROOT / "tests" / "stored" / "format_4" / "ppo_maze" / "Maze.onnx"
# It exits ahead of the import, so that even a failing test reports nothing.
GUARD = """
import os, sys
def guard(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        if os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
            sys.exit("telemetry is on")
        print("telemetry is off")
sys.addaudithook(guard)
"""


def run_python(code):
    """With nothing in its environment that would turn telemetry off for us, such as CI."""
    kept = {name: os.environ[name] for name in ("PYTHONPATH", "SYSTEMROOT") if name in os.environ}
    home = dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA", "TMPDIR"), str(Path.cwd()))
    command = [sys.executable, "-c", GUARD + code, str(MODEL)]
    result = subprocess.run(command, env=kept | home, capture_output=True, text=True, check=False)
    lines = (result.stdout + result.stderr).splitlines()
    return [line for line in lines if not (IS_WINE and "DXGI" in line)]  # it has no display


@pytest.mark.slow
def test_telemetry_is_off_before_onnxruntime_is_imported():
    assert run_python("import onnxruntime") == ["telemetry is on"]
    assert run_python("import unity_rl; unity_rl.inspect(sys.argv[1])") == ["telemetry is off"]
    assert not list(Path.cwd().iterdir())  # where the device id would be


@pytest.mark.slow
def test_a_program_that_imports_onnxruntime_itself_has_no_telemetry_either():
    code = """
import unity_rl, onnxruntime
onnxruntime.disable_telemetry_events = lambda: print("and so are its events")
unity_rl.inspect(sys.argv[1])
"""
    assert run_python(code) == ["telemetry is off", "and so are its events"]


@pytest.mark.parametrize("place", ["weights", "constant", "subgraph", "sparse", "function"])
def test_a_model_cannot_read_the_file_beside_it(place):
    Path("private.txt").write_bytes(b"mine")
    tensor = numpy_helper.from_array(np.zeros(1, np.float32), "taken")
    onnx.external_data_helper.set_external_data(tensor, "private.txt")
    tensor.ClearField("raw_data")
    constant = helper.make_node("Constant", [], ["taken"], value=tensor)
    model = onnx.load(MODEL)
    if place == "weights":
        model.graph.initializer.append(tensor)
    elif place == "constant":
        model.graph.node.append(constant)
    elif place == "subgraph":
        branch = helper.make_graph([constant], "branch", [], [])
        model.graph.node.append(helper.make_node("If", [], [], then_branch=branch))
    elif place == "sparse":
        indices = numpy_helper.from_array(np.zeros(1, np.int64))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(tensor, indices, [1]))
    else:
        model.functions.append(helper.make_function("own", "f", [], ["taken"], [constant], []))
    Path("theirs.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="keeps its weights in other files"):
        unity_rl.inspect("theirs.onnx")


def test_a_model_plays_once_its_weights_are_joined_as_the_message_says():
    onnx.save(onnx.load(MODEL), "split.onnx", save_as_external_data=True, size_threshold=100)
    with pytest.raises(InputError, match=r"onnx.save\(onnx.load\('split.onnx'\), 'joined.onnx'\)"):
        unity_rl.inspect("split.onnx")
    onnx.save(onnx.load("split.onnx"), "joined.onnx")
    joined, whole = (unity_rl.inspect(each)["model"] for each in ("joined.onnx", MODEL))
    assert joined["outputs"] == whole["outputs"]

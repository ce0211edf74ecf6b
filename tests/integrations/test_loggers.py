"""The loggers, against the real libraries in their offline and local modes."""

import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from shared_files import ROOT
from support import TINY, logged_scalars

import unity_rl

pytestmark = pytest.mark.slow

TAG = "Losses/Q1 Loss"


@pytest.fixture(autouse=True)
def _stay_on_this_machine(monkeypatch, tmp_path):
    for name in "CONFIG", "CACHE", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for name, value in (variables | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)


def wandb_records(folder):
    """Its log is LevelDB's: blocks of 32 KiB, in which each fragment has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, whole = next(Path(folder).glob("wandb/offline-run-*/*.wandb")).read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (room := -place % 32768) and room < 7:
            place += room
            continue
        _, size, kind = struct.unpack_from("<IHB", data, place)
        whole, place = whole + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def test_wandb_gets_the_curves_and_settings_but_no_path(train_fake, build, run, tmp_path):
    wandb = pytest.importorskip("wandb")
    logger = unity_rl.WandbCallback(project="tests", dir=tmp_path)
    train_fake(overrides={"log_interval": 80}, callbacks=[logger])
    wandb.teardown()
    records = list(wandb_records(tmp_path))
    rows = [
        {item.key or item.nested_key[0]: float(item.value_json) for item in each.history.item}
        for each in records
        if each.HasField("history")
    ]
    sent = {row["Fake/Step"]: row[f"Fake/{TAG}"] for row in rows if f"Fake/{TAG}" in row}
    assert sent == pytest.approx(logged_scalars(run / "Fake")[TAG]) and len(sent) > 1
    config = {item.key: item.value_json for each in records for item in each.config.update}
    assert config["algorithm.batch_size"] == "16"
    assert [each.exit.exit_code for each in records if each.HasField("exit")] == [0]
    assert not any("builds" in str(each) for each in records)


def test_mlflow_gets_the_curves_and_settings_but_no_path(train_fake, run, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    uri = f"sqlite:///{tmp_path.as_posix()}/mlflow.db"
    logger = unity_rl.MLflowCallback("tests", uri)

    class Harder(unity_rl.Callback):
        def on_step(self, trainers):
            self.run.set_parameters({"size": 2})

    settings = {"log_interval": 80, "environment_parameters.size": 1}
    train_fake("--behavior ../a:b", settings, callbacks=[logger, Harder()])
    client = mlflow.MlflowClient(uri)
    (logged,) = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    points = client.get_metric_history(logged.info.run_id, f"_/a_b/{TAG}")
    (folder,) = (each.parent for each in run.glob("*/episodes.csv"))
    assert {each.step: each.value for each in points} == pytest.approx(logged_scalars(folder)[TAG])
    assert (logged.info.status, logged.data.params["algorithm.batch_size"]) == ("FINISHED", "16")
    assert "builds" not in str(logged.data.params)
    (size,) = (value for key, value in logged.data.params.items() if "parameters.size" in key)
    assert float(size) == 2


def test_a_logger_that_fails_later_does_not_end_the_run(tmp_path, monkeypatch, caplog):
    mlflow = pytest.importorskip("mlflow")
    original = mlflow.MlflowClient.log_batch

    def log_batch(self, run_id, metrics=(), **more):
        assert not metrics, "the server is gone"
        return original(self, run_id, **more)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", log_batch)
    logger = unity_rl.MLflowCallback(tracking_uri=f"sqlite:///{tmp_path.as_posix()}/mlflow.db")
    options = {"overrides": TINY | {"log_interval": 20}, "max_steps": 200, "callbacks": [logger]}
    assert unity_rl.train("pendulum", **options)["status"] == "finished"
    assert caplog.text.count("training goes on: the server is gone") == 1


def test_the_example_runs_and_turns_telemetry_off():
    pytest.importorskip("wandb"), pytest.importorskip("mlflow")
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    (code,) = [each for each in re.findall(r"(?s)```python\n(.*?)```", page) if "Wandb" in each]
    # It exits ahead of either import, so that even a failing test reports nothing.
    guard = """
import os, sys
def guard(event, arguments):
    names = {"wandb": "WANDB_ERROR_REPORTING", "mlflow": "MLFLOW_DISABLE_TELEMETRY"}
    if event == "import" and names.get(arguments[0].partition(".")[0], "PATH") not in os.environ:
        os._exit(9)
sys.addaudithook(guard)
"""
    own = {k: v for k, v in os.environ.items() if not k.endswith(("_REPORTING", "_TELEMETRY"))}
    done = subprocess.run([sys.executable, "-c", guard + code], env=own, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert Path("mlflow.db").exists() and any(Path("wandb").glob("offline-run-*"))

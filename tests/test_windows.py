"""Open files, names, long paths and consoles. Most of these need Windows, or Wine."""

import contextlib
import errno
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from support import (
    IS_WINE,
    TINY_FLAGS,
    UNITY_RL,
    is_running,
    logged_scalars,
    player_notes,
    read_summary,
    start_command,
    train_pendulum,
    wait_until,
)

import unity_rl
from unity_rl import InputError, RunError, windows
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.yaml_text import parse_yaml, to_yaml
from unity_rl.storage.folder import write_bytes

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows, or Wine")
MODEL = "Pendulum-v1.onnx"


@pytest.fixture
def as_on_windows(monkeypatch):
    monkeypatch.setattr(windows, "IS_WINDOWS", True)


@contextlib.contextmanager
def held_open(path):
    """As by a program that lets others only read it."""
    import _winapi

    handle = _winapi.CreateFile(str(path), _winapi.GENERIC_READ, 1, 0, _winapi.OPEN_EXISTING, 0, 0)
    try:
        yield
    finally:
        _winapi.CloseHandle(handle)


@pytest.mark.parametrize("name", ["con", "NUL", "aux.1", "Com3", "lpt¹", "prn .x", "try.", "try "])
def test_a_name_that_windows_reserves_is_blamed_on_the_right_flag(name, as_on_windows, tmp_path):
    with pytest.raises(InputError, match=rf"Windows .*'{name}'.* another `run_id`"):
        train_pendulum(run_id=name)
    with pytest.raises(InputError, match=rf"Windows .*'{name}'.* another `results_dir`"):
        train_pendulum(results_dir=f"{name}/runs")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["console", "icon.png", "com10", r"..\a", r"C:\.x\y", "./a"])
def test_other_names_are_allowed(path, as_on_windows):
    assert windows.name_problem(path) is None


def test_an_output_is_never_written_to_a_device(as_on_windows, run):
    train_pendulum()
    with pytest.raises(RunError, match=r"keeps the name 'nul\.onnx' for a device"):
        unity_rl.export(run, out="nul.onnx")
    with pytest.raises(InputError, match=r"keeps the name 'con\.png' for a device"):
        unity_rl.plot(run, out="con.png")


def deep_folder(tmp_path, length):
    path = tmp_path / ("d" * 40)
    return path / ("e" * (length - len(str(path)) - 1))


@pytest.mark.parametrize("length", [190, 225])
def test_paths_that_would_grow_too_long_are_refused_before_training(
    length, as_on_windows, monkeypatch, tmp_path, observed
):
    def touch(path, *arguments, **options):
        if len(str(path)) > 259:  # as Windows does, unless long paths are turned on
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        real(path, *arguments, **options)

    real = Path.touch
    monkeypatch.setattr(Path, "touch", touch)
    with pytest.raises(InputError, match=r"paths of 2\d\d characters.*LongPathsEnabled"):
        train_pendulum(results_dir=deep_folder(tmp_path, length))
    assert not observed


def test_paths_past_260_characters_work_where_the_system_allows_them(
    as_on_windows, tmp_path, monkeypatch
):
    if IS_WINE:  # whose GetFinalPathNameByHandle has room for only 260 characters
        monkeypatch.setattr(os.path, "realpath", lambda path, **_: str(Path(path).absolute()))
    results = deep_folder(tmp_path, 280)
    try:
        results.mkdir(parents=True)
    except OSError:
        pytest.skip("long paths are turned off")
    train_pendulum(results_dir=results)
    assert train_pendulum(results_dir=results, resume=True, max_steps=150)["models"]
    assert unity_rl.evaluate(results / "sac", episodes=1)["behaviors"]


@pytest.mark.parametrize(
    "line",
    [
        r'env: "Builds\new game"',
        r'env: "C:/Builds\new game"',
        r'env_path: "Builds\x64"',
        r'env: "\\nas\builds\new game"',
        r'results_dir: "D:\runs"',
        r'demo_path: "Demos\best.demo"',
        r'env_args: [-level, "C:\temp"]',
        r'env: "Builds\Game"',
        r'env: "Builds\"',
    ],
)
def test_a_path_in_double_quotes_gets_the_hint_about_quotes(line):
    with pytest.raises(InputError, match=r"line \d.*Put Windows paths in 'single quotes'"):
        parse_yaml(f"seed: 1\n{line}\n", "game.yaml")


@pytest.mark.parametrize("path", [r"C:\new\tab", "C:\\José\xa0\\n", "/a\nb", "Builds/My\xa0café"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_path_that_we_wrote_is_read_back(path, encoding):
    assert parse_yaml(to_yaml({"env": path}, encoding), "").data == {"env": path}


@pytest.mark.slow
def test_a_cp1252_console_shows_any_name_somehow(build, tmp_path):
    def say(*arguments):
        environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONUTF8": "0"}
        done = subprocess.run([*UNITY_RL, *arguments], capture_output=True, env=environment)
        assert done.returncode == 0 and b"Traceback" not in done.stderr, done.stderr
        return done.stdout.decode("cp1252")

    game = "--env-args", "--behavior", "敵é"
    flags = "--env", build, "--max-steps", "100", "--run-id", "走る", *TINY_FLAGS
    assert "\\u6575é: 100 steps" in say("train", "sac", *flags, *game)
    result = json.loads(say("eval", "results/走る", "--episodes", "1", "--json", *game))
    assert list(result["behaviors"]) == ["敵é"]
    assert "走る" in parse_yaml(say("check", "sac", "--set", "run_id=走る"), "").data.values()
    assert all("usage" in say(each, "--help") for each in ("train", "eval", "plot"))


@on_windows
def test_a_file_that_is_open_for_a_moment_is_waited_for(tmp_path):
    (path := tmp_path / "a.onnx").write_bytes(b"old")
    scanner = contextlib.ExitStack()
    scanner.enter_context(held_open(path))
    threading.Timer(0.3, scanner.close).start()
    write_bytes(path, b"new")
    assert path.read_bytes() == b"new"


@on_windows
def test_a_model_that_stays_open_is_named_and_the_run_is_saved(run):
    train_pendulum()
    with held_open(run / MODEL):
        named = rf"{MODEL}: .*Another program may have it open, such as the Unity Editor"
        with pytest.raises(RunError, match=named):
            train_pendulum(resume=True, max_steps=200)
        with pytest.raises(RunError, match=named):
            unity_rl.export(run)
    assert not list(run.rglob("*.partial"))
    unity_rl.export(run, checkpoint="latest")
    assert unity_rl.inspect(run / MODEL)["model"]["metadata"]["step"] == "200"


@on_windows
def test_an_open_events_file_is_named_and_loses_no_points(run, monkeypatch, caplog):
    holder, learn = contextlib.ExitStack(), BehaviorTrainer.learn

    def hold_for_a_while(self, experience):
        if self.steps == 100:
            holder.enter_context(held_open(next(self.folder.glob("events.*"))))
        elif self.steps == 300:
            holder.close()
        learn(self, experience)

    monkeypatch.setattr(BehaviorTrainer, "learn", hold_for_a_while)
    with holder:
        train_pendulum(max_steps=400, overrides={"log_interval": 50})
    (warning,) = (each for each in caplog.messages if "events.out" in each)
    assert "Another program may have it open" in warning and "space" not in warning
    assert set(range(50, 401, 50)) <= logged_scalars(run / "Pendulum-v1")["Time/Seconds"].keys()


@on_windows
def test_force_leaves_a_run_whole_while_one_of_its_files_is_open(run):
    train_pendulum()
    before = {path: path.read_bytes() for path in run.glob("*/checkpoint-*")}
    with held_open(run / MODEL), pytest.raises(InputError, match=rf"{MODEL}.*has it open"):
        train_pendulum(force=True)
    assert before and all(path.read_bytes() == before[path] for path in before)


# Windows tells a process of its console by running CtrlRoutine on a new thread of that process.
# When the console is closing, it ends the process as soon as that has returned.
TRAINER_WITH_A_CONSOLE = """
import ctypes, os, sys, threading, time
from unity_rl.cli.main import run

def tell(event):
    while not os.path.exists("now"):
        time.sleep(0.05)
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # the test's parent may ignore Ctrl+C
    ctypes.WinDLL("kernelbase").CtrlRoutine(ctypes.c_void_p(event))
    if event == 2:
        os._exit(0)

threading.Thread(target=tell, args=(int(sys.argv.pop(1)),), daemon=True).start()
run()
"""


def training(build):
    players = "--env-args", "--child", "--ignore-close", "1"
    return ["train", "sac", "--env", str(build), "--num-envs", "2", *TINY_FLAGS, *players]


def wait_for_training(run):
    wait_until(lambda: len(player_notes(run, 1)[1]) > 30, 180)


def wait_for_players_to_end(run):
    pids = [player_notes(run, worker)[0][key] for worker in (0, 1) for key in ("pid", "child")]
    wait_until(lambda: not any(map(is_running, pids)), 20)


@on_windows
@pytest.mark.parametrize("event", [0, 1, 2], ids=["ctrl+c", "ctrl+break", "closed"])
def test_the_consoles_events_save_a_run_that_resumes_and_ships(event, build, run):
    command = [sys.executable, "-c", TRAINER_WITH_A_CONSOLE, str(event), *training(build)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as trainer:
        try:
            wait_for_training(run)
            Path("now").touch()
            assert b"Traceback" not in trainer.communicate(timeout=120)[1]
        finally:
            trainer.kill()
    summary = read_summary(run)
    assert summary["status"] == "stopped" and (run / "Fake.onnx").exists()
    wait_for_players_to_end(run)

    steps = summary["behaviors"]["Fake"]["steps"] + 80
    resumed = unity_rl.train("sac", resume=True, max_steps=steps, env_args=[])
    assert resumed["behaviors"]["Fake"]["steps"] == steps
    (model,) = unity_rl.export(run, out="my café model.onnx")["models"].values()
    assert unity_rl.evaluate(model, env=build, episodes=1)["behaviors"]["Fake"]["episodes"] == 1


@on_windows
@pytest.mark.parametrize("watchdog_too", [False, True])
def test_no_player_outlives_a_killed_trainer(watchdog_too, build, run):
    with start_command(*training(build), stdout=subprocess.DEVNULL, stderr=None) as trainer:
        try:
            wait_for_training(run)
        finally:
            family = [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children(True)]
            lines = {each: " ".join(each.cmdline()) for each in family}
            watchdogs = [each for each in family if "watchdog.py" in lines[each]]
            for each in watchdogs * watchdog_too + [x for x in family if "-m unity_rl" in lines[x]]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
    assert watchdogs
    wait_for_players_to_end(run)

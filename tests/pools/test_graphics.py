"""Builds that crash or freeze without graphics play all the same, and broken ones still fail."""

import contextlib
import json
import shutil
import socket
import struct
import sys
from pathlib import Path

import psutil
import pytest

import unity_rl
from unity_rl.adapters import UnityVectorEnv
from unity_rl.pools.base import SharedState
from unity_rl.pools.graphics import Graphics, VirtualDisplay
from unity_rl.pools.opening import open_pool
from unity_rl.settings.run import EnvSettings
from unity_rl.types import Actions

CRASHES = "--only-headless --fail exit"
HEADLESS, GRAPHICS = "headless", "graphics"


@pytest.fixture(autouse=True)
def _with_a_display(monkeypatch):
    monkeypatch.setenv("DISPLAY", ":77")


def launches(logs=Path(), worker=0):
    return (logs / f"Player-{worker}.launches").read_text().split()[::2]


def play(build, options, exchanges=1, **settings):
    settings = EnvSettings(env=str(build), env_args=options.split(), **settings)
    with contextlib.closing(open_pool(settings, Path())) as pool:
        pool.reset()
        for _ in range(exchanges):
            batches = pool.recv().items()
            pool.send({n: Actions.zeros(s.decision_count, pool.specs[n]) for n, s in batches})
    return pool


def test_a_camera_build_that_crashes_headless_trains_and_is_evaluated(train_fake, run, caplog):
    settings = {"max_restarts": 0, "evaluation.interval": 40, "evaluation.episodes": 1}
    summary = train_fake(f"--camera {CRASHES}", settings, max_steps=40, num_envs=2)
    assert (summary["status"], summary["restarts"]) == ("finished", 0)
    logs = run / "run_logs"
    assert launches(logs, 0)[-1] == launches(logs, 1)[-1] == GRAPHICS
    assert set(launches(logs / "evaluation")) == {GRAPHICS}
    assert caplog.text.count("exited with code 3") == 1
    assert "the last words" in next(logs.glob("*-failed.log")).read_text()
    played = unity_rl.evaluate(run, episodes=1, overrides={"max_restarts": 0})
    assert played["behaviors"]["Fake"]["episodes"] == 1


@pytest.mark.parametrize("failure", ["exit --at=-1", "freeze"])
def test_so_does_one_that_never_connects_or_freezes(failure, build):
    assert play(build, f"--only-headless --fail {failure}", timeout_wait=3).restarts == 0
    assert launches() == [HEADLESS, GRAPHICS]


def test_inspect_and_the_adapters_need_no_flag_either(build, caplog):
    options = f"--camera {CRASHES}".split()
    assert unity_rl.inspect(build, env_args=options)["behaviors"]["Fake"]["agents"] == 4
    caplog.clear()
    with contextlib.closing(UnityVectorEnv(build, num_envs=2, env_args=options)) as env:
        assert env.num_envs == 8
    assert caplog.text.count("launched again") == 1


def test_beside_a_monitor_the_other_players_get_graphics_too(build):
    play(build, f"--camera {CRASHES}", num_envs=2, engine={"monitor": True})
    assert launches(worker=1) == [HEADLESS, GRAPHICS]


@pytest.mark.parametrize(("quota", "restarts"), [(10, 2), (1, 1)])
def test_a_crash_whenever_a_camera_agent_appears(quota, restarts, build):
    pool = play(build, f"--camera-at 3 {CRASHES} --at 3", exchanges=15, max_restarts=quota)
    assert (pool.restarts, list(pool.specs)) == (restarts, ["Fake", "Seeing"])
    assert launches() == [HEADLESS] * restarts + [GRAPHICS]


def test_those_crashes_leave_the_restarts_for_others(build):
    settings = EnvSettings(env=str(build), env_args=f"--camera-at 3 {CRASHES} --at 3".split())
    pool = open_pool(settings.model_copy(update={"max_restarts": 1}), Path())

    def play_until(restarts):
        while pool.restarts < restarts or "Seeing" not in pool.specs:
            batches = pool.recv().items()
            pool.send({n: Actions.zeros(s.decision_count, pool.specs[n]) for n, s in batches})
        notes = map(json.loads, Path("Player-0.jsonl").read_text().splitlines())
        psutil.Process(next(notes)["pid"]).kill()

    with contextlib.closing(pool):
        pool.reset()
        play_until(1)
        play_until(2)
        with pytest.raises(unity_rl.RunError, match="restarted 1 times"):
            play_until(3)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("Xvfb"), reason="needs Xvfb")
def test_the_virtual_display_lets_in_only_those_with_its_cookie():
    def is_let_in(method=b"", cookie=b""):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(f"/tmp/.X11-unix/X{display.name[1:]}")
            greeting = struct.pack("<cxHHHHxx", b"l", 11, 0, len(method), len(cookie))
            client.sendall(greeting + method + bytes(-len(method) % 4) + cookie)
            return client.recv(1) == b"\1"

    with contextlib.closing(VirtualDisplay()) as display:
        authority = Path(display.variables["XAUTHORITY"])
        assert not authority.parent.stat().st_mode & 0o077
        assert not is_let_in()
        assert is_let_in(b"MIT-MAGIC-COOKIE-1", authority.read_bytes()[-16:])
    assert not authority.parent.exists()


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([0, 5000, 10_000], [False, False, False]),  # rare crashes
        ([0, 10, 20, 30, 40], [False, True, False, False, False]),  # graphics are no help
        ([0, 10, 5000, 5010], [False, True, False, True]),  # they are, but for a rare crash
    ],
)
def test_a_scene_without_cameras_does_not_keep_graphics_for_nothing(times, expected):
    graphics, chosen = Graphics(EnvSettings(env="Game"), SharedState(), needs_pictures=True), []
    for count in range(1, len(times) + 1):
        graphics.choose_for_restart(0, graphics.is_on(0), times[:count])
        chosen.append(graphics.is_on(0))
    assert chosen == expected


def test_a_broken_build_fails_at_its_second_launch_with_both_logs(build):
    expected = r"(?s)Player 0 exited with code 3.*the last words.*also failed.*Player-0-failed\.log"
    with pytest.raises(unity_rl.RunError, match=expected):
        play(build, "--fail exit", timeout_wait=1e6)
    assert launches() == [HEADLESS, GRAPHICS]


@pytest.mark.parametrize("step", [0, 1])
def test_with_no_graphics_the_error_names_that_flag(step, build):
    settings = {"engine": {"graphics": False}, "max_restarts": 1}
    with pytest.raises(unity_rl.RunError, match=r"(?s)last words.*likely cause is .*graphics"):
        play(build, f"{CRASHES} --at {step}", exchanges=5, **settings)
    assert set(launches()) == {HEADLESS}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_with_no_display_the_error_says_to_install_one(build, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(unity_rl.RunError, match=r"(?s)the last words.*Install xvfb"):
        play(build, CRASHES)
    assert launches() == [HEADLESS]

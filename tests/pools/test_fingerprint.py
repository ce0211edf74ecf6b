"""Telling one game from another. Builds are imitated with small files."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from unity_rl.pools import fingerprint
from unity_rl.settings.run import EnvSettings
from unity_rl.unity.builds import find_executable

DATA = ["level0", "sharedassets0.assets.resS", "Managed/Assembly-CSharp.dll", "StreamingAssets/a/b"]
# The program, its data folder, its IL2CPP code, and the folder that the running game writes to.
LAYOUTS = {
    "linux": ("G.x86_64", "G_Data", "GameAssembly.so", "G_Data"),
    "win32": ("G.exe", "G_Data", "GameAssembly.dll", "G_Data"),
    "darwin": (
        "G.app/Contents/MacOS/G",
        "G.app/Contents/Resources/Data",
        "G.app/Contents/Frameworks/GameAssembly.dylib",
        "G.app/Contents",
    ),
}


def game(env, **settings):
    return fingerprint.game_fingerprint(EnvSettings(env=env, **settings))


def write(name, content="first"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)
    Path(name).chmod(0o755)


@pytest.mark.parametrize("platform", LAYOUTS)
def test_a_build_is_known_by_what_unity_wrote(platform, monkeypatch):
    monkeypatch.setattr(fingerprint, "find_executable", lambda env: find_executable(env, platform))
    program, data, code, written = LAYOUTS[platform]
    built = [program, code, *(f"{data}/{name}" for name in DATA)]
    for name in built:
        write(f"A/{name}")
    first = game("A")
    shutil.copytree("A", "B")
    os.utime(f"B/{program}", (0, 0))
    for name in ["ML-Agents/Timers/Scene_timers.json", "Demonstrations/a.demo", "levels.csv"]:
        write(f"B/{written}/{name}")
    write("B/results/summary.json")
    assert game("B") == first

    seen = {first}
    for name in built:
        write(f"B/{name}", "other")
        seen.add(game("B"))
    assert len(seen - {None}) == 1 + len(built)


def test_a_huge_file_is_only_sampled(build, monkeypatch):
    monkeypatch.setattr(fingerprint, "_MOST_BYTES_READ", 4000)
    level, seen = build.with_name("Game_Data") / "level0", []
    for content in ["a" * 10**6, "a" * 2000 + "b" + "a" * (10**6 - 2001), "a" * (10**6 - 1) + "b"]:
        write(level, content)
        seen.append(game(str(build)))
    assert seen[0] == seen[1] != seen[2]


def test_only_settings_that_change_the_game_count():
    ball, pole = "standin:3dball", "gym:CartPole-v1"
    same = {"seed": 3, "num_envs": 2, "base_port": 6000, "engine": {"time_scale": 2}}
    assert game(ball) == game(ball, **same) == game(ball, env_args=["-logFile", "a.log"])
    others = [
        *(game(ball), game("standin:reacher"), game(ball, env_args=["--agents", "2"])),
        *(game(ball, max_episode_steps=9), game(pole), game(pole, frame_stack=2)),
    ]
    assert len(set(others) - {None}) == len(others)


@pytest.mark.parametrize(
    ("module", "file"),
    [("mine", "mine.py"), ("ours", "ours/game.py"), ("ours.game", "ours/game.py")],
)
def test_a_gymnasium_module_is_read_and_not_run(module, file):
    write("ours/__init__.py", "raise SystemExit")
    write(file, "raise SystemExit(1)")
    first = game(f"gym:{module}:Mine-v0")
    write(file, "raise SystemExit(2)")
    assert None is not first != game(f"gym:{module}:Mine-v0")
    assert module not in sys.modules


@pytest.mark.parametrize("env", [None, "editor", "Nowhere", "a\0b", "gym:absent:A", "gym:.:A"])
def test_what_cannot_be_known_is_none(env):
    assert game(env) is None

"""A player's log stays small, and stays in its folder."""

import contextlib
import errno
import functools
import io
import sys
from pathlib import Path

import pytest
from support import wait_until

import unity_rl
from unity_rl.pools.opening import open_pool
from unity_rl.settings.run import EnvSettings
from unity_rl.types import Actions
from unity_rl.unity import process

CHATTY = "--chatter 1000000 --fail exit --at 12 --launches 1"


def play(build, options, folder=Path("logs"), exchanges=15):
    """Returns the largest size that a log had on the way."""
    settings, sizes = EnvSettings(env=str(build), env_args=options.split(), seed=7), []
    with contextlib.closing(open_pool(settings, folder)) as pool:
        pool.reset()
        for _ in range(exchanges):
            batches = pool.recv().items()
            sizes += [path.stat().st_size for path in folder.glob("*.log")]
            pool.send({n: Actions.zeros(s.decision_count, pool.specs[n]) for n, s in batches})
    return max(sizes)


def assert_keeps_both_ends(path):
    text = path.read_text()
    assert len(text) <= process.MAX_LOG_BYTES
    assert text.startswith("seed 7\nreset\n")
    assert text.count("has cut the middle") == 1
    assert text.endswith("Debug.Log\nNullReferenceException: the last words\n")


def test_what_a_player_writes_during_a_cut_is_kept():
    path = Path("Player.log")

    class Interrupted(io.FileIO):
        def write(self, data):
            player.write(b"NullReferenceException: the last words\n")
            return super().write(data)

    with path.open("wb", buffering=0) as player:
        player.write(b"seed 7\nreset\n" + b"Debug.Log\n" * (process.MAX_LOG_BYTES // 10))
        with Interrupted(path, "r+") as file:
            process.shorten_log(file)
    with path.open("r+b") as file:
        process.shorten_log(file)
    assert_keeps_both_ends(path)


@pytest.fixture
def unity_build(build):
    (data := build.with_name("Game_Data")).mkdir()
    (data / "globalgamemanagers").write_bytes(bytes(48) + b"2022.3.1f1" + bytes(200))
    return build


def test_a_log_keeps_its_start_and_its_end_and_follows_no_link(unity_build):
    Path("logs").mkdir()
    Path("precious").write_text("mine")
    Path("logs/Player-0.log").symlink_to("../precious")
    Path("logs/Player-0-failed.log").hardlink_to("precious")
    assert play(unity_build, CHATTY) < 1.02 * process.MAX_LOG_BYTES
    assert_keeps_both_ends(Path("logs/Player-0-failed.log"))
    assert Path("precious").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="there the only cut is the last")
@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_a_log_that_its_writer_holds_open_takes_little_room(mode):
    path, lines = Path("Player-0.log"), [b"%07d\n" % number for number in range(1_600_001)]
    with contextlib.closing(process.LogTrimmer(path)), path.open(mode, buffering=0) as file:
        for start in range(0, len(lines), 800_000):
            file.write(b"".join(lines[start : start + 800_000]))
            wait_until(lambda: 512 * path.stat().st_blocks <= process.MAX_LOG_BYTES)
    start, end = path.read_bytes().split(process._CUT)
    assert start == b"".join(lines[: 2**17])
    assert (end[-8:], len(end) >= 2**21, b"\0" in end) == (lines[-1], True, False)
    assert path.stat().st_size <= process.MAX_LOG_BYTES


@pytest.mark.skipif(sys.platform != "linux", reason="only there is a hole made in place")
@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_last_words_that_come_just_before_room_is_freed_are_kept(mode, monkeypatch):
    path = Path("Player-0.log")

    class Interrupted(io.FileIO):
        def truncate(self, size):
            write_last_words()
            return super().truncate(size)

    with path.open(mode, buffering=0) as player:
        write_last_words = functools.cache(
            lambda: player.write(b"NullReferenceException: the last words\n")
        )
        player.write(b"seed 7\nreset\n" + b"Debug.Log\n" * (process.MAX_LOG_BYTES // 5))
        with monkeypatch.context() as patch:
            patch.setattr(type(path), "open", lambda self, mode: Interrupted(self, mode))
            with contextlib.closing(process.LogTrimmer(path)):
                wait_until(lambda: 512 * path.stat().st_blocks <= process.MAX_LOG_BYTES)
                write_last_words()
    assert_keeps_both_ends(path)


def test_a_launcher_is_given_the_logs_path_and_has_it_cut(build):
    Path("elsewhere").mkdir()
    Path("logs").symlink_to("elsewhere")
    play(build, CHATTY)
    assert_keeps_both_ends(Path("logs/Player-0-failed.log"))
    assert not list(Path("elsewhere").iterdir())


def test_a_log_that_the_user_names_is_left_whole_and_its_copy_is_cut(build):
    play(build, f"{CHATTY} -logFile Mine-0.log", exchanges=20)
    assert_keeps_both_ends(Path("logs/Player-0-failed.log"))
    assert Path("Mine-0.log").stat().st_size > 8_000_000


def test_on_a_full_disk_a_player_goes_on_and_its_last_words_are_shown(unity_build, monkeypatch):
    class Full(io.BytesIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(process, "create_log", lambda path: Full())
    settings = EnvSettings(env=str(unity_build), env_args=CHATTY.split(), max_restarts=0)
    with contextlib.closing(open_pool(settings, Path("logs"))) as pool:
        pool.reset()
        for _ in range(12):
            pool.recv()
            pool.send({"Fake": Actions.zeros(4, pool.specs["Fake"])})
        with pytest.raises(unity_rl.RunError, match="the last words"):
            pool.recv()


@pytest.mark.parametrize(
    ("file", "version", "on_windows", "elsewhere"),
    [
        ("Game_Data/globalgamemanagers", b"2017.4.1f1", None, "/dev/stdout"),
        ("Game_Data/data.unity3d", b"5.x.x\x002018.4.35f1", None, "/dev/stdout"),
        ("Game_Data/globalgamemanagers", b"2019.1.0b3", "-", "-"),
        ("Game_Data/data.unity3d", b"5.x.x\x006000.0.40f1", "-", "-"),
        ("Game_Data/other", b"", None, None),
    ],
)
def test_each_engine_is_told_in_its_own_way(file, version, on_windows, elsewhere):
    Path(file).parent.mkdir()
    Path(file).write_bytes(bytes(48) + version + bytes(200))
    assert process.standard_output_argument(Path("Game.exe"), "win32") == on_windows
    assert process.standard_output_argument(Path("Game.x86_64"), "linux") == elsewhere

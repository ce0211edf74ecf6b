"""A player's log stays small, and stays in its folder."""

import contextlib
import errno
import io
from pathlib import Path

import pytest

import unity_rl
from unity_rl.bridge import logs
from unity_rl.pools.opening import open_pool
from unity_rl.settings.run import EnvSettings
from unity_rl.steps import Actions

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
    assert len(text) <= logs.MOST_BYTES
    assert text.startswith("seed 7\nreset\n")
    assert text.count("has cut the middle") == 1
    assert text.endswith("Debug.Log\nNullReferenceException: the last words\n")


def test_a_log_keeps_its_start_and_its_end_and_follows_no_link(build):
    Path("logs").mkdir()
    Path("precious").write_text("mine")
    Path("logs/Player-0.log").symlink_to("../precious")
    Path("logs/Player-0-failed.log").hardlink_to("precious")
    assert play(build, CHATTY) < 1.02 * logs.MOST_BYTES
    assert_keeps_both_ends(Path("logs/Player-0-failed.log"))
    assert Path("precious").read_text() == "mine"


def test_a_build_that_must_write_its_own_log_has_it_cut_when_it_ends(build, monkeypatch):
    monkeypatch.setattr("unity_rl.bridge.process.standard_output_argument", lambda program: None)
    Path("elsewhere").mkdir()
    Path("logs").symlink_to("elsewhere")
    play(build, CHATTY)
    assert_keeps_both_ends(Path("logs/Player-0-failed.log"))
    assert not list(Path("elsewhere").iterdir())


def test_a_log_that_the_user_names_is_left_whole_and_its_copy_is_cut(build):
    play(build, f"{CHATTY} -logFile Mine-0.log", exchanges=20)
    assert_keeps_both_ends(Path("logs/Player-0-failed.log"))
    assert Path("Mine-0.log").stat().st_size > 8_000_000


def test_on_a_full_disk_a_player_goes_on_and_its_last_words_are_shown(build, monkeypatch):
    class Full(io.BytesIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(logs, "create_log", lambda path: Full())
    settings = EnvSettings(env=str(build), env_args=CHATTY.split(), max_restarts=0)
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
        ("Game_Data/other", b"", "-", "/dev/stdout"),
    ],
)
def test_each_engine_is_told_in_its_own_way(file, version, on_windows, elsewhere):
    Path(file).parent.mkdir()
    Path(file).write_bytes(bytes(48) + version + bytes(200))
    assert logs.standard_output_argument(Path("Game.exe"), "win32") == on_windows
    assert logs.standard_output_argument(Path("Game.x86_64"), "linux") == elsewhere

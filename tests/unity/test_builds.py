"""Finding builds. The macOS and Windows layouts are imitated with empty files."""

import plistlib
import sys

import pytest

import unity_rl
from unity_rl import InputError
from unity_rl.unity.builds import find_executable

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file modes")

LAYOUTS = {
    "linux": ["Out/My Game.v2.x86_64", "Out/UnityPlayer.so", "Out/My Game.v2_Data/level0"],
    "win32": ["Out/My Game.v2.exe", "Out/UnityCrashHandler64.exe"],
    "darwin": [
        "Out/My Game.v2.app/Contents/MacOS/Product",
        "Out/My Game.v2.app/Contents/MacOS/.DS_Store",
    ],
}


def lay_out(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch(mode=0o755)
    return root / names[0]


@pytest.mark.parametrize("platform", LAYOUTS)
@pytest.mark.parametrize(
    "given",
    ["Out", "Out/", "Out/My Game.v2", "Out/My Game.v2.exe", "Out/My Game.v2.app", "program"],
)
def test_a_build_is_found_however_it_is_named(platform, given, tmp_path):
    program = lay_out(tmp_path, *LAYOUTS[platform])
    assert find_executable(str(program) if given == "program" else given, platform) == program


@pytest.mark.parametrize("form", [plistlib.FMT_XML, plistlib.FMT_BINARY])
def test_a_bundle_starts_the_program_that_its_plist_names(form, tmp_path):
    folder = "Game.app/Contents"
    program = lay_out(tmp_path, *(f"{folder}/MacOS/{name}" for name in ("Zoë", "Game", "Helper")))
    plist = tmp_path / folder / "Info.plist"
    plist.write_bytes(plistlib.dumps({"CFBundleExecutable": "Zoë"}, fmt=form))
    assert find_executable("Game.app", "darwin") == program
    plist.write_bytes(plist.read_bytes()[:60])
    assert find_executable("Game.app", "darwin") == program.with_name("Game")


def test_a_missing_build_says_what_env_takes():
    with pytest.raises(InputError, match=r"no Unity build at .*Nowhere.*\.x86_64.*gym:ID"):
        find_executable("Nowhere", "linux")


def test_a_build_for_another_system_is_named_as_such(tmp_path):
    lay_out(tmp_path, *LAYOUTS["win32"])
    with pytest.raises(InputError, match=r"a build for Windows\. Build the game for Linux"):
        find_executable("Out", "linux")


def test_a_folder_of_several_builds_is_not_guessed_at(tmp_path):
    lay_out(tmp_path, "Out/A.exe", "Out/B.exe")
    with pytest.raises(InputError, match=r"several programs.*A\.exe.*B\.exe"):
        find_executable("Out", "win32")


@posix_only
def test_a_build_that_is_not_executable(cli, build, run):
    build.chmod(0o644)
    status, _, errors = cli("train", "sac", "--env", build)
    assert status == 2
    assert f"chmod +x '{build}'" in errors
    assert not run.exists()


@posix_only
def test_a_file_that_is_no_program(build):
    build.write_bytes(b"\x00not a program")
    with pytest.raises(InputError, match=r"Cannot start .*Game"):
        unity_rl.inspect(build)


@posix_only
@pytest.mark.parametrize(("flags", "refused"), [("0083", True), ("00c3", False)])
def test_quarantine_on_macos(flags, refused, tmp_path, monkeypatch):
    program = lay_out(tmp_path, *LAYOUTS["darwin"])
    xattr = lay_out(tmp_path, "tools/xattr")
    xattr.write_text(f"#!/bin/sh\necho '{flags};5f000000;Safari;'\n")
    monkeypatch.setenv("PATH", str(xattr.parent))
    if refused:
        with pytest.raises(InputError, match=r"xattr -dr com.apple.quarantine '.*v2\.app'"):
            find_executable("Out", "darwin")
    else:
        assert find_executable("Out", "darwin") == program

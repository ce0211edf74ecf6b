"""Set up a private environment in ``.venv``, then run unity-rl or its tests in it.

    python run.py train reacher     any unity-rl command
    python run.py tensorboard --logdir results
    python run.py test              the tests; further arguments go to pytest

It needs nothing but Python. A call installs what its command needs, unless an earlier one has.
"""

import contextlib
import hashlib
import os
import re
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
# Many tests wait for a player, so three keep two cores busy.
_SEVERAL_FILES_AT_ONCE = ["--numprocesses=3", "--dist=loadfile"]
TESTED_TORCH = "torch==2.13.0"


def extras_for(arguments: "list[str]") -> "set[str]":
    """The optional parts of pyproject.toml that this command needs."""
    if arguments[:1] == ["test"]:
        return {"test"}
    text = " ".join(arguments) + " "
    for argument in arguments:  # a config or a run can name its game
        for path in Path(argument), Path(argument, "configuration.yaml"):
            with contextlib.suppress(OSError):
                if path.suffix.lower() in (".yaml", ".yml"):
                    text += path.read_text("latin-1") + " "
    scenes = (ROOT / "envs/scenes" / f"{name}.py" for name in re.findall(r"standin:(\w+)", text))
    needs = {
        "hub": arguments[:1] in (["push"], ["pull"]),
        "ray": any(each.partition("=")[0] == "--ray" for each in arguments),
        "tune": arguments[:1] == ["tune"],
        "scenes": any(scene.exists() for scene in scenes),
    }
    return {extra for extra, is_needed in needs.items() if is_needed}


def set_up(extras: "set[str]") -> None:
    marker = ENVIRONMENT / "installed.txt"  # the recipe's fingerprint, and then its extras
    recipe = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "setup.py"))
    fingerprint = hashlib.sha256(recipe + bytes(ROOT)).hexdigest()
    done = set(marker.read_text().split()) if PYTHON.exists() and marker.exists() else set()
    done = done if fingerprint in done else set()
    if done and extras <= done:
        return

    _say(f"Installing into {ENVIRONMENT}. This happens once, and can take minutes.")
    _say("Step 1 of 3: a Python environment")
    if not PYTHON.exists() or not _python("-m", "pip", "--version"):
        try:
            venv.create(ENVIRONMENT, with_pip=True, clear=True, symlinks=sys.platform != "win32")
        except (subprocess.CalledProcessError, OSError) as error:
            sys.exit(
                f"Cannot create {ENVIRONMENT}: {error}\n"
                "On Debian or Ubuntu, run: sudo apt install python3-venv"
            )
    _install("--quiet", "pip>=25.1")  # an older one is silent while it unpacks, but works
    _say("Step 2 of 3: torch, which is the largest part")
    # Where the tested release has no build, the next step picks another that is supported.
    if not _python("-c", "import importlib.util as u; exit(not u.find_spec('torch'))"):
        _install(TESTED_TORCH)
    names = ",".join(sorted(extras))
    _say("Step 3 of 3: unity-rl" + (f", with its parts for: {names}" if names else ""))
    if not _install("--editable", f".[{names}]" if names else "."):
        sys.exit("The installation failed; pip's reason is above. Fix it and run this again.")
    marker.write_text(" ".join(sorted({fingerprint, *done, *extras})))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _install(*arguments: str) -> bool:
    # Python compiles what is imported, which is a small part of it all.
    options = "--no-compile", "--disable-pip-version-check", "--no-warn-script-location"
    return _python("-m", "pip", "install", *options, *arguments)


def _python(*arguments: str) -> bool:
    # To standard error, so that the output of --json stands alone on a first run too.
    command = [str(PYTHON), *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False).returncode == 0


def main(arguments: "list[str]") -> int:
    set_up(extras_for(arguments))
    if arguments[:1] == ["test"]:
        return subprocess.call(
            [str(PYTHON), "-m", "pytest", *_SEVERAL_FILES_AT_ONCE, *arguments[1:]], cwd=ROOT
        )
    command = [str(PYTHON), "-P", "-m", "unity_rl", *(arguments or ["--help"])]
    if arguments[:1] == ["tensorboard"]:
        command = [str(PYTHON), "-P", "-m", "tensorboard.main", *arguments[1:]]
    if sys.platform != "win32":
        os.execv(command[0], command)
    else:  # Windows has no exec. These keys reach the trainer too, and it needs time to save.
        for number in signal.SIGINT, signal.SIGBREAK:
            signal.signal(number, lambda *_: None)
    return subprocess.call(command)


if __name__ == "__main__":
    if not (3, 11) <= sys.version_info[:2] <= (3, 14):  # it is run by whatever Python is at hand
        command = "py -3.14" if sys.platform == "win32" else "python3.14"
        sys.exit(
            f"unity-rl needs Python 3.11 to 3.14, and this is {sys.version.split()[0]}. Get 3.14 "
            f"from https://www.python.org, and run: {command} run.py"
        )
    sys.exit(main(sys.argv[1:]))

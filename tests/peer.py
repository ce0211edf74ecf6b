"""Running the real mlagents-learn 1.1.0, which .ci/mlagents installs in a Python of its own."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import yaml
from shared_files import ROOT
from support import free_port

STORED = ROOT / "tests" / "stored" / "mlagents"
PYTHON = os.environ.get("MLAGENTS_PYTHON", str(ROOT / ".peers" / "mlagents" / "bin" / "python"))
# It differs from the real command only in listening on loopback.
LEARN = [PYTHON, str(ROOT / "benchmarks" / "programs" / "mlagents_learn.py")]


def make_build(module, *arguments, name="Game"):
    """In the working folder, a build of that module of ``unity_rl.envs`` for either trainer."""
    program = [sys.executable, "-m", f"unity_rl.envs.{module}", *arguments]
    build = Path(f"{name}.x86_64")
    build.write_text(f'#!/bin/sh\nexec {shlex.join(program)} "$@"\n')
    build.chmod(0o755)
    return build


def write_config(config, name="config.yaml"):
    Path(name).write_text(yaml.safe_dump(config, sort_keys=False))
    return Path(name)


def learn_command(*arguments):
    return [*LEARN, *map(str, arguments), "--base-port", str(free_port())]


def mlagents_learn(*arguments):
    """Train to the end in the working folder, and return what it printed."""
    return _run(learn_command(*arguments))


def run_in_peer(program, *arguments):
    """Run a Python file where ``mlagents`` can be imported, and return what it printed."""
    return _run([PYTHON, str(program), *map(str, arguments)])


def _run(command):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    )
    assert done.returncode == 0, done.stdout
    return done.stdout

"""Installing other trainers, and running any trainer on a stand-in that records its returns."""

import contextlib
import importlib.metadata
import json
import platform
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import yaml
from measuring import UNITY_RL, resident_bytes

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "benchmarks" / "programs"
SCORE_EPISODES = 100
GAMES = ("Recall", "Gate", "Nim")

Command = Callable[[Path], list[Any]]  # from a build, to the command that trains on it


class Peers:
    """The trainers that we compare with, each in a Python environment of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def mlagents(self) -> Path:
        """Its Python. It needs 3.10.12 at the newest."""
        home = self._folder / "mlagents"
        python = home / "bin" / "python"
        if not (home / "installed").exists():
            conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            if conda is None:
                sys.exit("mlagents-learn needs an old Python. Install micromamba, mamba or conda.")
            # The torch that its users get from pip multiplies with MKL, on Intel and AMD.
            build = "cpu_mkl*" if platform.machine() == "x86_64" else "cpu*"
            packages = ["python=3.10.12", f"pytorch=2.1.2={build}", "numpy=1.23.5"]
            packages += ["setuptools<70", "pip"]
            channel = "--override-channels", "-c", "conda-forge"
            _run(conda, "create", "--yes", "--quiet", "-p", home, *channel, *packages)
            _run(python, "-m", "pip", "install", "--quiet", "mlagents==1.1.0")
            (home / "installed").touch()
        return python

    @property
    def baselines(self) -> Path:
        """The Python of Stable-Baselines3 and SBX, with the same release of torch as ours."""
        home = self._folder / "baselines"
        python = home / "bin" / "python"
        if not (home / "installed").exists():
            torch = importlib.metadata.version("torch").partition("+")[0]
            _run(sys.executable, "-m", "venv", home)
            _run(python, "-m", "pip", "install", "--quiet", f"torch=={torch}")
            packages = "stable-baselines3==2.9.2", "sbx-rl==0.28.0", "gymnasium[mujoco]"
            _run(python, "-m", "pip", "install", "--quiet", *packages)
            (home / "installed").touch()
        return python


@dataclass
class RunLog:
    """Times are seconds from the trainer's launch."""

    steps: list[tuple[float, int]] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    scores: list[tuple[float, float]] = field(default_factory=list)  # of the last 100 episodes
    peak_gigabytes: float = 0.0

    @property
    def step_count(self) -> int:
        return self.steps[-1][1] if self.steps else 0

    def seconds_to(self, target: float) -> float:
        counted = self.scores[SCORE_EPISODES - 1 :]
        return next((seconds for seconds, score in counted if score >= target), float("inf"))

    def steps_per_second(self, first: int, count: int) -> float:
        seconds, steps = zip(*self.steps, strict=True)
        start, end = np.interp([first, first + count], steps, seconds)
        return count / (end - start)


def ours(config: str | dict[str, Any], seed: int, *flags: Any) -> Command:
    def command(build: Path) -> list[Any]:
        name = config if isinstance(config, str) else _write(config, build)
        place = ["--env", build, "--results-dir", build.parent / "results", "--seed", seed]
        # A further player would add its episodes to the scores.
        settings = ["--set", "device=cpu", "--set", "final_evaluation_seconds=0"]
        return [*UNITY_RL, "train", name, *place, "--no-graphics", *settings, *flags]

    return command


def mlagents(python: Path, config: dict[str, Any], seed: int) -> Command:
    def command(build: Path) -> list[Any]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        place = ["--env", build, "--results-dir", build.parent / "results", "--base-port", port]
        program = [python, PROGRAMS / "mlagents_learn.py", _write(config, build)]
        return [*program, *place, "--seed", seed, "--no-graphics", "--torch-device", "cpu"]

    return command


def idle(build: Path) -> list[Any]:
    return [sys.executable, PROGRAMS / "idle_trainer.py", build]


def make_build(folder: Path, program: Sequence[Any]) -> Path:
    build = folder / "Scene.x86_64"
    build.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, [sys.executable, *program]))} "$@"\n')
    build.chmod(0o755)
    return build


def run_timed(trainer: Command, scene: str, is_over: Callable[[RunLog, float], bool]) -> RunLog:
    """Until ``is_over`` says so, given the record and the seconds, or the trainer finishes."""
    record = RunLog()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        scores, log = folder / "scores.jsonl", folder / "trainer.log"
        scores.touch()
        player = PROGRAMS / ("timed_game.py" if scene in GAMES else "timed_player.py")
        command = trainer(make_build(folder, [player, scene, scores]))
        launched = time.time()
        with log.open("w") as output, scores.open() as lines:
            process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT)
            try:
                while process.poll() is None and not is_over(record, time.time() - launched):
                    time.sleep(0.5)
                    _read(lines.readlines(), launched, record)
                    record.peak_gigabytes = max(
                        record.peak_gigabytes, resident_bytes(process) / 1e9
                    )
                if process.poll():
                    sys.exit(f"{command} failed:\n{log.read_text()[-3000:]}")
            finally:
                end(process)
    return record


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def _read(lines: list[str], launched: float, record: RunLog) -> None:
    for moment, steps, returns in map(json.loads, lines):
        record.steps.append((moment - launched, steps))
        for value in returns:
            record.returns.append(value)
            score = statistics.fmean(record.returns[-SCORE_EPISODES:])
            record.scores.append((moment - launched, score))


def end(process: psutil.Popen) -> None:
    processes = [process]
    with contextlib.suppress(psutil.Error):
        processes += process.children(recursive=True)
    for each in processes:
        with contextlib.suppress(psutil.Error):
            each.kill()
    process.wait()


def _write(config: dict[str, Any], build: Path) -> Path:
    path = build.with_name("config.yaml")
    path.write_text(yaml.safe_dump(config))
    return path

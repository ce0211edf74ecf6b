"""What the benchmarks share: running a process against the clock, and summing up seeds."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

UNITY_RL = [sys.executable, "-m", "unity_rl"]
SEEDS = range(5)


@dataclass(frozen=True)
class Measured:
    output: str
    seconds: float  # from launch to exit
    peak_gigabytes: float  # resident, summed over the process and its children


def measure(command: Sequence[Any], environment: Mapping[str, str] | None = None) -> Measured:
    started = time.perf_counter()
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    )
    peak = 0
    while True:
        try:
            output, errors = process.communicate(timeout=1)
            break
        except subprocess.TimeoutExpired:
            peak = max(peak, resident_bytes(process))
    if process.returncode:
        sys.exit(f"{command} failed:\n{errors.decode()}")
    return Measured(output.decode(), time.perf_counter() - started, peak / 1e9)


def evaluate(run: os.PathLike[str], episodes: int, *flags: str) -> float:
    output = measure([*UNITY_RL, "eval", run, "--episodes", episodes, "--json", *flags]).output
    (scores,) = json.loads(output)["behaviors"].values()
    return scores["mean_return"]


def spread(values: Sequence[float], digits: int = 0) -> str:
    """The median, and the range."""
    middle, low, high = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def write_section(page: Path, name: str, section: str) -> None:
    """Between the page's marks of that name, or at its end if it has none yet."""
    marked = f"<!-- {name} -->\n{section}\n<!-- end -->"
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    text, count = re.subn(
        f"<!-- {name} -->.*?<!-- end -->", lambda _: marked, text, flags=re.DOTALL
    )
    page.write_text(text if count else f"{text}\n{marked}\n", encoding="utf-8")


def describe_machine() -> str:
    return f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}"


def resident_bytes(process: psutil.Process) -> int:
    try:
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    except psutil.Error:
        return 0

"""What the benchmarks share: their command lines, timed processes, and tables of seeds."""

import argparse
import json
import math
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


def argument_parser(docstring: str) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=docstring, formatter_class=formatter)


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
    """The median, and the range. A run that did not reach its target is infinitely slow."""
    middle, low, high = (
        "never" if math.isinf(value) else f"{value:,.{digits}f}"
        for value in (statistics.median(values), min(values), max(values))
    )
    return middle if low == high else f"{middle} ({low} to {high})"


def to_markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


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

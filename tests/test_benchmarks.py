"""The scripts in benchmarks/ must still start. None of them measures anything here."""

import importlib
import math
import runpy
import signal
import sys

import pytest
from measuring import spread
from shared_files import ROOT

SCRIPTS = sorted(
    path.name for path in ROOT.glob("benchmarks/*.py") if b"__main__" in path.read_bytes()
)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_imports_and_gives_its_help(name, monkeypatch, capsys):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / "benchmarks" / name), run_name="__main__")
    assert stop.value.code == 0 and capsys.readouterr().out.startswith("usage:")


@pytest.mark.parametrize("name", ["features", "learning", "memory", "race", "race_auto", "speed"])
def test_a_mistyped_choice_is_refused(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "nonsense"])
    with pytest.raises(SystemExit) as stop:
        importlib.import_module(name).main()
    assert stop.value.code == 2 and " no " in capsys.readouterr().err.partition("error:")[2]


def test_a_spread_counts_a_miss_as_the_slowest_seed():
    assert spread([3000, math.inf, 1.5], 1) == "3,000.0 (1.5 to never)"
    assert spread([2.1, 1.9]) == "2"

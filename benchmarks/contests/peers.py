"""The peers, each in an environment of its own."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parents[1] / "programs"


class Peers:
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
            packages = ["python=3.10.12", "pytorch-cpu=2.1", "numpy=1.23.5", "setuptools<70", "pip"]
            _run(conda, "create", "--yes", "--quiet", "-p", home, "-c", "conda-forge", *packages)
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
            _run(
                python,
                "-m",
                "pip",
                "install",
                "--quiet",
                "stable-baselines3==2.9.2",
                "sbx-rl==0.28.0",
            )
            (home / "installed").touch()
        return python


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)

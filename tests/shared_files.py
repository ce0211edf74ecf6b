"""Recordings of real Unity traffic, which are kept beside the checkout and not in it."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"


def shared_file(name):
    if not SHARED.is_dir():
        pytest.skip("needs the Unity recordings in ../shared, which are not distributed")
    return SHARED / name

"""Recordings of real Unity traffic, which are kept beside the checkout and not in it."""

from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared_file(name):
    if not SHARED.is_dir():
        pytest.skip("needs the Unity recordings in ../shared, which are not distributed")
    return SHARED / name

"""Paths as users write them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ``~`` expanded. ``Path.expanduser`` raises on a file whose name merely starts so."""
    return Path(os.path.expanduser(path))  # noqa: PTH111

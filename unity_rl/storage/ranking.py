"""Checkpoints' names, and what they tell without being opened: which is latest, and which best."""

import contextlib
import math
import os
import re
from collections.abc import Collection
from pathlib import Path

from unity_rl.storage.folder import CHECKPOINT_PATTERN, DAMAGED

_NAME = re.compile(
    r"checkpoint-(?P<step>\d+)(_(?P<kind>return|eval|elo)(?P<score>-?\d+(\.\d+)?(e[+-]\d+)?))?\.pt"
)


def checkpoint_name(steps: int, score: float | None, kind: str) -> str:
    """``kind`` is return, eval or elo."""
    suffix = "" if score is None else f"_{kind}{score:.5g}"
    return f"checkpoint-{steps}{suffix}.pt"


def ranked(folder: Path, by_score: bool = False) -> list[Path]:
    """From oldest to latest, or from worst to best. Any evaluated one beats all that were not.

    Once a run plays itself, its returns say nothing of strength, and the latest is the best.
    """
    ranks, kinds = {}, {}
    for path in folder.glob(CHECKPOINT_PATTERN):
        if match := _NAME.fullmatch(path.name):
            score = match["kind"] == "eval", float(match["score"] or -math.inf)
            ranks[path], kinds[path] = (int(match["step"]), *score), match["kind"]
    paths = sorted(ranks, key=ranks.__getitem__)
    if by_score and paths and kinds[paths[-1]] != "elo":
        paths.sort(key=lambda path: (kinds[path] != "elo", *ranks[path][1:]))
    return paths


def by_their_name(path: Path) -> Path:
    """Ours, for the name that mlagents-learn would have given it. Any other path is unchanged."""
    step = re.search(r"-(\d+)\.pt$", path.name)
    if os.path.exists(path) or not (step or path.name == "checkpoint.pt"):  # noqa: PTH110
        return path
    wanted = re.compile(rf"checkpoint-{step[1] if step else '[0-9]+'}[_.]")
    return next((each for each in reversed(ranked(path.parent)) if wanted.match(each.name)), path)


def latest_step(run: Path) -> int:
    names = (_NAME.fullmatch(path.name) for path in run.glob(f"*/{CHECKPOINT_PATTERN}"))
    return max((int(match["step"]) for match in names if match), default=0)


def prune_checkpoints(folder: Path, keep: int, interim: Collection[Path] = ()) -> None:
    """Keep the latest few, and the best. 0 keeps them all.

    Those in ``interim`` only guard against a crash. They do not count, and soon go.
    """
    paths = ranked(folder)
    surplus = [path for path in paths if path not in interim][:-keep]
    surplus += (path for path in paths[:-2] if path in interim)
    for path in set(surplus) - set(ranked(folder, by_score=True)[-1:]):
        with contextlib.suppress(OSError):  # Windows refuses while an evaluation has it open
            path.unlink()


def set_aside_later_than(sound: Path) -> None:
    """A run that falls back past damaged checkpoints must not meet them again as its latest."""
    paths = ranked(sound.parent)
    for path in paths[paths.index(sound) + 1 :]:
        path.replace(path.with_name(path.name + DAMAGED))

"""Checkpoints' names and scores, and the record of which one ships."""

import contextlib
import logging
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Literal, TypeGuard

from pydantic import BaseModel, ValidationError

from unity_rl import windows
from unity_rl.settings.loading import newer_format
from unity_rl.storage.folder import (
    CHECKPOINT_NAME,
    CHECKPOINT_PATTERN,
    DAMAGED,
    SHIPPED,
    write_bytes,
)

FORMAT_VERSION = 1  # of shipped.json

ActionChoice = Literal["deterministic", "sampled"]  # its best action, or one drawn by chance

logger = logging.getLogger(__name__)


class Played(BaseModel):
    """One policy's result in a final evaluation."""

    checkpoint: str  # its file's name
    actions: ActionChoice
    score: float
    error: float  # the standard error of that mean
    episodes: int
    cut_at: int | None = None  # decisions, if any episode had not ended by then


class Shipped(BaseModel):
    """``shipped.json``: which checkpoint a behaviour's model was exported from, and why."""

    format_version: int = FORMAT_VERSION
    checkpoint: str
    actions: ActionChoice
    reason: str
    last_step: int  # of the run at the time. Once there are later checkpoints, it is out of date.
    spec: dict[str, Any]  # as the player last announced it
    curriculum: dict[str, Any]  # the lessons in which the policies were played
    played: list[Played]
    is_final: bool = False  # whether the final evaluation played all that it meant to

    def path_in(self, folder: Path) -> Path | None:
        return next((path for path in ranked(folder) if path.name == self.checkpoint), None)


class _Version(BaseModel):
    format_version: int


def result_of(played: Iterable[Played], checkpoint: str, actions: ActionChoice) -> Played | None:
    return next((e for e in played if (e.checkpoint, e.actions) == (checkpoint, actions)), None)


def checkpoint_name(steps: int, score: float | None, kind: str) -> str:
    """``kind`` is return, eval or elo."""
    suffix = "" if score is None else f"_{kind}{score:.5g}"
    return f"checkpoint-{steps}{suffix}.pt"


def step_of(path: Path) -> int:
    return int(_parts(path)["step"])


def evaluation_score(path: Path) -> float | None:
    parts = CHECKPOINT_NAME.fullmatch(path.name)  # a user's copy may have any name
    return float(parts["score"]) if parts and parts["kind"] == "eval" else None


def ranked(folder: Path) -> list[Path]:
    """From oldest to latest."""
    paths = [
        path for path in folder.glob(CHECKPOINT_PATTERN) if CHECKPOINT_NAME.fullmatch(path.name)
    ]
    return sorted(paths, key=lambda path: (step_of(path), _parts(path)["kind"] == "eval", path))


def highest_scoring(folder: Path, since: int) -> list[Path]:
    """From that step on, the best by evaluation and then the best by training's return.

    The two measures cannot be compared with each other. An Elo rating ranks nothing.
    """
    paths = [path for path in reversed(ranked(folder)) if step_of(path) >= since]
    by_kind = ([p for p in paths if _parts(p)["kind"] == kind] for kind in ("eval", "return"))
    return [max(each, key=lambda path: float(_parts(path)["score"])) for each in by_kind if each]


def from_mlagents_name(path: Path) -> Path:
    """The checkpoint that mlagents-learn would have named so. Any other path is unchanged."""
    step = re.search(r"-(\d+)\.pt$", path.name)
    if os.path.exists(path) or not (step or path.name == "checkpoint.pt"):  # noqa: PTH110
        return path
    wanted = re.compile(rf"checkpoint-{step[1] if step else '[0-9]+'}[_.]")
    return next((each for each in reversed(ranked(path.parent)) if wanted.match(each.name)), path)


def behavior_folders(run: Path) -> list[Path]:
    """Those that hold checkpoints."""
    return list(filter(ranked, sorted(run.glob("*/"))))


def latest_step(folder: Path) -> int:
    return max(map(step_of, ranked(folder)), default=0)


def prune_checkpoints(
    folder: Path,
    keep: int,
    spread: int = 0,
    interim: Collection[Path] = (),
    spared: Collection[Path] = (),
) -> None:
    """Keep the latest few, a ``spread`` of earlier ones, and the ``spared``. 0 keeps them all.

    Those in ``interim`` only guard against a crash. They do not count, and soon go.
    """
    paths = ranked(folder)
    lasting = [path for path in paths if path not in interim]
    surplus = _thinned_out(lasting[:-keep], lasting[-keep], spread) if lasting[:-keep] else []
    surplus += (path for path in paths[:-2] if path in interim)
    for path in set(surplus) - set(spared):
        with contextlib.suppress(OSError):  # Windows refuses while an evaluation has it open
            path.unlink()


def _thinned_out(paths: list[Path], following: Path, count: int) -> list[Path]:
    """Those to remove so that ``count`` are left: each time the one that leaves the smallest gap.

    Gaps are measured in the square root of the step, since a policy changes fastest at first.
    """
    kept, removed = list(paths), []
    while len(kept) > count:
        places = [0.0, *(step_of(path) ** 0.5 for path in (*kept, following))]
        removed.append(kept.pop(min(range(len(kept)), key=lambda i: places[i + 2] - places[i])))
    return removed


def set_aside_later_than(sound: Path) -> None:
    """A run that falls back past damaged checkpoints must not meet them again as its latest."""
    paths = ranked(sound.parent)
    for path in paths[paths.index(sound) + 1 :]:
        windows.retried(path.replace, path.with_name(path.name + DAMAGED))


def is_current(shipped: Shipped | None, last_step: int) -> TypeGuard[Shipped]:
    """Whether there is a record, and the behaviour has not trained since it was written."""
    return shipped is not None and shipped.last_step == last_step


def write_shipped(folder: Path, shipped: Shipped) -> None:
    write_bytes(folder / SHIPPED, shipped.model_dump_json(indent=2).encode() + b"\n")


def read_shipped(folder: Path) -> Shipped | None:
    path = folder / SHIPPED
    try:
        contents = path.read_bytes()
        if (version := _Version.model_validate_json(contents).format_version) > FORMAT_VERSION:
            raise newer_format(str(path), version, FORMAT_VERSION)
        return Shipped.model_validate_json(contents)
    except FileNotFoundError:
        return None
    except (OSError, ValidationError):
        logger.warning(
            "%s is damaged, so the policy is chosen by the scores in the checkpoints.", path
        )
        return None


def _parts(path: Path) -> re.Match[str]:
    match = CHECKPOINT_NAME.fullmatch(path.name)
    assert match, path
    return match

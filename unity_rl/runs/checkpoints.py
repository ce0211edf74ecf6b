"""Saving and finding checkpoints. They hold tensors and plain data, so loading runs no code."""

import contextlib
import io
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from unity_rl.errors import DivergedError, InputError, RunError
from unity_rl.runs.folder import CHECKPOINT_PATTERN, replacing
from unity_rl.settings.algorithms import AlgorithmSettings, LearningSettings
from unity_rl.steps import Spec

FORMAT_VERSION = 1
_NAME = re.compile(r"checkpoint-(?P<step>\d+)(_return(?P<score>-?\d+(\.\d+)?(e[+-]\d+)?))?\.pt")


@dataclass(frozen=True)
class Checkpoint:
    behavior: str
    spec: Spec
    settings: LearningSettings
    steps: int
    episodes: int
    recent_returns: list[float]
    algorithm: dict[str, Any]  # its state_dict


def save_checkpoint(checkpoint: Checkpoint, folder: Path, score: float | None) -> Path:
    if not _is_finite(checkpoint.algorithm):
        raise DivergedError(checkpoint.behavior, "its weights are not finite")
    contents = vars(checkpoint) | {
        "format_version": FORMAT_VERSION,
        "spec": checkpoint.spec.to_dict(),
        "settings": checkpoint.settings.model_dump(mode="json"),
    }
    # Through memory, because torch reports a full disk as an unreadable internal error.
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    suffix = "" if score is None else f"_return{score:.5g}"
    path = folder / f"checkpoint-{checkpoint.steps}{suffix}.pt"
    try:
        with replacing(path) as file:
            file.write(buffer.getbuffer())
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from error
    return path


def load_checkpoint(path: Path) -> Checkpoint:
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        version = contents.pop("format_version")
        if version <= FORMAT_VERSION:
            contents["spec"] = Spec.from_dict(contents["spec"])
            contents["settings"] = TypeAdapter(AlgorithmSettings).validate_python(
                contents["settings"]
            )
            return Checkpoint(**contents)
    except OSError as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error.strerror}.") from error
    except Exception as error:  # a damaged archive can raise nearly anything
        raise InputError(
            f"{path} is damaged, or is not a unity-rl checkpoint. Choose another with --checkpoint."
        ) from error
    raise InputError(
        f"{path} has format version {version}, and this unity-rl reads up to {FORMAT_VERSION}. "
        "Upgrade unity-rl."
    )


def find_checkpoints(run: Path, choice: str) -> list[Path]:
    """One per behaviour. A named file stands for its own, and any others use their latest."""
    ranked = (_ranked(folder, choice == "best") for folder in sorted(run.glob("*/")))
    paths = [each[-1] for each in ranked if each]
    if choice in ("best", "latest"):
        if not paths:
            raise InputError(f"{run} holds no checkpoint. Its summary.json says how it ended.")
        return paths
    for named in (Path(choice).expanduser(), run / choice, *(p.parent / choice for p in paths)):
        if named.is_file():
            others = [path for path in paths if not path.parent.samefile(named.parent)]
            return [*others, named] if len(paths) > 1 else [named]
    raise InputError(f"There is no checkpoint '{choice}'. Use best, latest or a file's path.")


def prune_checkpoints(folder: Path, keep: int) -> None:
    """Keep the latest few, and the best."""
    for path in set(_ranked(folder, by_score=False)[:-keep]) - {_ranked(folder, by_score=True)[-1]}:
        with contextlib.suppress(OSError):  # Windows refuses while an evaluation has it open
            path.unlink()


def _ranked(folder: Path, by_score: bool) -> list[Path]:
    """From worst to best, or from oldest to latest."""
    ranks = {}
    for path in folder.glob(CHECKPOINT_PATTERN):
        if match := _NAME.fullmatch(path.name):
            ranks[path] = float(match["score"] or -math.inf) if by_score else 0, int(match["step"])
    return sorted(ranks, key=ranks.__getitem__)


def _is_finite(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_finite, value.values()))
    if isinstance(value, list):
        return all(map(_is_finite, value))
    return not isinstance(value, torch.Tensor) or bool(value.isfinite().all())

"""The curves of training, from runs' TensorBoard files."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from unity_rl.bridge.builds import absolute_path
from unity_rl.errors import InputError
from unity_rl.settings.loading import load_settings, read_stored_config
from unity_rl.settings.run import RunSettings
from unity_rl.storage.events import SECONDS_TAG, Point, read_scalars
from unity_rl.storage.folder import CONFIGURATION, EVENTS_PREFIX, SUMMARY
from unity_rl.storage.ranking import ranked
from unity_rl.wrong_files import refuse_placeholder, refuse_wrong_file

Curve = tuple[np.ndarray, np.ndarray]  # x and y
_SHARED_POINTS = 500


@dataclass(frozen=True)
class RunCurves:
    path: Path
    settings: str | None  # all but the seed and the run's own place; None if they are not ours
    game: str | None  # what tells its game from others with these settings, if that is known
    has_ended: bool  # at its max_steps or its target
    behaviors: dict[str, dict[str, Curve]]  # by behaviour, then by tag


def read_run(run: Path, against: str) -> RunCurves:
    refuse_wrong_file(run, "a run's folder")
    files = list(run.glob(f"*/{EVENTS_PREFIX}*"))
    for path in files:
        refuse_placeholder(path)
    folders = sorted({path.parent for path in files})
    try:
        logged = {folder.name: read_scalars(folder) for folder in folders}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not any(logged.values()):
        raise InputError(
            f"{run} holds no TensorBoard points. Give the folder of a run that has trained, such "
            "as results/reacher."
        )
    behaviors = {name: _curves(scalars, against) for name, scalars in logged.items() if scalars}
    path, summary = absolute_path(str(run)), _summary(run)
    has_ended = summary.get("status") in ("finished", "solved")
    try:
        settings = load_settings(read_stored_config(run / CONFIGURATION))
    except InputError:
        return RunCurves(path, None, None, has_ended, behaviors)
    shared = settings.model_dump_json(exclude={"seed", "run_id", "results_dir", "base_port"})
    return RunCurves(path, shared, _game(settings, summary, folders), has_ended, behaviors)


def group_seeds(runs: Sequence[RunCurves]) -> list[list[RunCurves]]:
    """Runs share a group only if they are known to differ in nothing but the seed."""
    groups: dict[object, list[RunCurves]] = {}
    for run in {run.path.resolve(): run for run in runs}.values():
        key = run.path if run.game is None else (run.settings, run.game)
        groups.setdefault(key, []).append(run)
    return list(groups.values())


def smoothed(values: np.ndarray, weight: float) -> np.ndarray:
    """s_t = Σ w^|k| y_{t+k} / Σ w^|k|, over as many points after t as before it.

    An average of earlier points alone would lag. This one ends at the last value.
    """
    places = np.arange(len(values))
    reach = np.minimum(places, places[::-1])

    def both_sides(series: np.ndarray) -> np.ndarray:
        return sum_behind(series) + sum_behind(series[::-1])[::-1] - series

    def sum_behind(series: np.ndarray) -> np.ndarray:
        """Σ w^k y_{t−k}, for k from 0 to t's reach."""
        running = np.array(list(accumulate(series, lambda s, y: weight * s + y, initial=0.0)))
        return running[1:] - weight ** (reach + 1) * running[places - reach]

    return both_sides(values) / both_sides(np.ones(len(values)))


def across_seeds(
    curves: Sequence[Curve], have_ended: Sequence[bool]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """x, and the lowest, median and highest of the curves there.

    A run that has ended keeps its last value, or only the slowest seeds would be left to count.
    """
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    grid = grid[:: -max(1, len(grid) // _SHARED_POINTS)][::-1]
    values = [
        np.interp(grid, x, y, left=np.nan, right=y[-1] if has_ended else np.nan)
        for (x, y), has_ended in zip(curves, have_ended, strict=True)
    ]
    return grid, np.nanmin(values, axis=0), np.nanmedian(values, axis=0), np.nanmax(values, axis=0)


def _curves(scalars: dict[str, list[Point]], against: str) -> dict[str, Curve]:
    # Our clock stands still between a stop and a resume. mlagents-learn has only the wall's.
    clock = {point.step: point.value for point in scalars.get(SECONDS_TAG, [])}
    start = min(points[0].wall_time for points in scalars.values())
    curves = {}
    for tag, points in scalars.items():
        if finite := [point for point in points if np.isfinite(point.value)]:
            x = [
                point.step if against == "steps" else clock.get(point.step, point.wall_time - start)
                for point in finite
            ]
            curves[tag] = np.array(x, float), np.array([point.value for point in finite])
    return curves


def _summary(run: Path) -> dict[str, Any]:
    """A run that is under way, or was killed, has none."""
    try:
        return dict(json.loads((run / SUMMARY).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _game(settings: RunSettings, summary: dict[str, Any], folders: list[Path]) -> str | None:
    """The fingerprint that the run recorded. Today's files may be those of a later build."""
    if settings.kind in ("gym", "standin") and str(settings.env).count(":") == 1:
        return settings.env  # it has no files of the user's
    if summary:
        return str(game) if (game := summary.get("game")) else None
    from unity_rl.storage.checkpoints import load_checkpoint  # this loads torch

    for path in (path for folder in folders for path in ranked(folder)[-1:]):
        with contextlib.suppress(InputError):
            return load_checkpoint(path).game
    return None

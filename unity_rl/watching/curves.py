"""The curves of training, from runs' TensorBoard files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unity_rl.bridge.builds import absolute_path
from unity_rl.errors import InputError
from unity_rl.settings.loading import load_settings, read_stored_config
from unity_rl.storage.events import SECONDS_TAG, Point, read_scalars
from unity_rl.storage.folder import CONFIGURATION, EVENTS_PREFIX

Curve = tuple[np.ndarray, np.ndarray]  # x and y
_SHARED_POINTS = 500


@dataclass(frozen=True)
class RunCurves:
    label: str
    recipe: str  # equal for runs that differ only in their seeds
    behaviors: dict[str, dict[str, Curve]]  # by behaviour, then by tag


def read_run(run: Path, against: str) -> RunCurves:
    folders = sorted({path.parent for path in run.glob(f"*/{EVENTS_PREFIX}*")})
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
    return RunCurves(absolute_path(str(run)).name, _recipe(run), behaviors)


def smoothed(values: np.ndarray, weight: float) -> np.ndarray:
    """s_t = Σ w^k y_{t−k} / Σ w^k, so that the first points are not drawn toward zero."""
    result, total, norm = np.empty(len(values)), 0.0, 0.0
    for index, value in enumerate(values):
        total, norm = weight * total + value, weight * norm + 1
        result[index] = total / norm
    return result


def across_seeds(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """x, and the lowest, median and highest of those curves that reach it."""
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    grid = grid[:: -max(1, len(grid) // _SHARED_POINTS)][::-1]
    values = np.array([np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in curves])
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


def _recipe(run: Path) -> str:
    try:
        settings = load_settings(read_stored_config(run / CONFIGURATION))
    except InputError:
        return str(run.absolute())
    return settings.model_dump_json(exclude={"seed", "run_id", "results_dir", "base_port"})

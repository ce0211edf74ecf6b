"""The facts by which runs are compared, from the folders of either trainer."""

import contextlib
import json
import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from unity_rl import windows
from unity_rl.errors import InputError
from unity_rl.files import refuse_wrong_file
from unity_rl.settings.mlagents.describing import (
    as_mlagents_file,
    behaviors_section,
    suits_mlagents,
)
from unity_rl.settings.private import conceal
from unity_rl.settings.run import BehaviorSettings, RunSettings
from unity_rl.storage import mlagents
from unity_rl.storage.events import (
    ELO_TAG,
    GROUP_RETURN_TAG,
    LESSON_PREFIX,
    RETURN_TAG,
    SECONDS_TAG,
    Point,
    read_events,
    read_scalars,
)
from unity_rl.storage.folder import CONFIGURATION, EVENTS_PREFIX, SUMMARY, is_folder_of
from unity_rl.storage.ranking import behavior_folders, latest_step, ranked
from unity_rl.storage.run_settings import settings_to_show

# These say where a run is kept, or are shown as each behaviour's own.
_NOT_COMPARED = {
    *("run_id", "results_dir", "base_port", "format_version", "per_behavior", "auto_choices"),
    *("device_choices", "encoders", "behaviors", "default_settings", "checkpoint_settings"),
}
_PARAMETERS = "environment_parameters"

logger = logging.getLogger(__name__)


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """Each is a run's folder, or a folder of runs such as ``results``."""
    found = []
    for path in paths:
        refuse_wrong_file(path, "a run's folder")
        inside = [] if _looks_like_run(path) else filter(_behavior_folders, sorted(path.glob("*/")))
        found += list(inside) or [path]
    return list({path.resolve(): path for path in found}.values())


def _behavior_folders(run: Path) -> list[Path]:
    """A run that was passed on may have kept only its curves, or only its checkpoints."""
    with_curves = {path.parent for path in run.glob(f"*/{EVENTS_PREFIX}*")}
    return sorted({*with_curves, *behavior_folders(run), *mlagents.trained_folders(run)})


def _looks_like_run(path: Path) -> bool:
    return os.path.exists(path / CONFIGURATION) or bool(_behavior_folders(path))  # noqa: PTH110


def read_summary(run: Path) -> dict[str, Any]:
    """A run that is under way, or was killed, has none."""
    try:
        return dict(json.loads((run / SUMMARY).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def list_runs(runs: Sequence[Path], hides_paths: bool = False) -> list[dict[str, Any]]:
    """A row for each behaviour of each run. Its ``settings`` are all of them, by dotted key."""
    found: list[tuple[dict[str, Any], RunSettings | None]] = []
    for run in runs:
        try:
            settings = settings_to_show(run)
            found += [(row, settings) for row in _rows(run, settings)]
        except OSError as error:
            logger.warning("%s is left out. %s", run, windows.explained(error))
        except (InputError, AttributeError, KeyError, TypeError, ValueError) as error:
            logger.warning("%s is left out, since its files are damaged: %s", run, error)
    if not found:
        raise InputError(
            f"There is no run that has trained in {', '.join(map(str, runs))}. Give the folder "
            "that holds your runs, such as results, or a run's own folder."
        )
    uses_their_names = all(suits_mlagents(own) for _, own in found if own)
    for row, own in found:
        data = _settings_of(own, row["behavior"], uses_their_names) if own else {}
        if own and hides_paths:
            data = conceal(data, own.env, keeps_record=False)
        row["settings"] = _flattened(data)
    return [row for row, _ in found]


def differing_keys(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """A setting that another algorithm lacks is no difference, but a missing parameter is."""
    known = [row["settings"] for row in rows if row["settings"]]
    return [
        key
        for key in dict.fromkeys(key for settings in known for key in settings)
        if len({repr(each.get(key)) for each in known if key in each or _PARAMETERS in key}) > 1
    ]


def _rows(run: Path, settings: RunSettings | None) -> Iterable[dict[str, Any]]:
    summary, status = read_summary(run), mlagents.read_status(run)
    names = [*summary.get("behaviors", ()), *(settings.per_behavior if settings else ())]
    for folder in _behavior_folders(run):
        name = next((each for each in names if is_folder_of(each, folder)), folder.name)
        scalars = read_scalars(folder)
        last = {tag: points[-1].value for tag, points in scalars.items()}
        logs = sorted(folder.glob(f"{EVENTS_PREFIX}*"))
        is_theirs = mlagents.is_from_mlagents(logs[-1]) if logs else not ranked(folder)
        final = status.get(name, {}).get("final_checkpoint") or {}
        steps = [latest_step(folder), final.get("steps", 0)]
        steps += (points[-1].step for points in scalars.values())
        own = {} if is_theirs else summary.get("behaviors", {}).get(name, {})
        score = own.get("mean_return", last.get(RETURN_TAG, final.get("reward")))
        of_groups = own.get("mean_group_return", last.get(GROUP_RETURN_TAG, 0))
        yield {
            "run": str(run),
            "trainer": "mlagents-learn" if is_theirs else "unity-rl",
            "behavior": name,
            "status": None if is_theirs else str(summary.get("status", "unfinished")),
            "score": _finite(None if score is None else score + of_groups),
            "elo": _finite(own.get("elo", last.get(ELO_TAG))),
            "steps": int(own.get("steps", max(steps))),
            "seconds": _finite(last.get(SECONDS_TAG)) or _seconds_of_launches(logs),
            "lessons": _lessons(scalars, settings),
            "warnings": [
                str(each["message"])
                for each in (summary.get("warnings", ()) if own else ())
                if each["behavior"] == name
            ],
        }


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _seconds_of_launches(files: list[Path]) -> float | None:
    """mlagents-learn logs no clock, but starts a file at each launch."""
    times = ([event.wall_time for event in read_events(path)] for path in files)
    return sum(max(each) - min(each) for each in times if each) or None


def _lessons(scalars: Mapping[str, list[Point]], settings: RunSettings | None) -> dict[str, int]:
    """Both trainers log lesson 0 for a parameter that has no curriculum."""
    parameters = settings.environment_parameters if settings else {}
    lessons = {}
    for tag in (tag for tag in scalars if tag.startswith(LESSON_PREFIX)):
        name = tag.removeprefix(LESSON_PREFIX)
        with contextlib.suppress(ValueError, OverflowError):
            lesson = round(scalars[tag][-1].value)
            if lesson or (name in parameters and parameters[name].curriculum):
                lessons[name] = lesson
    return lessons


def _settings_of(settings: RunSettings, name: str, in_their_names: bool) -> dict[str, Any]:
    if in_their_names:
        data = behaviors_section(settings, [name])["behaviors"][name] | as_mlagents_file(settings)
    else:
        own = settings.for_behavior(name)
        data = settings.to_dict()
        data |= own.model_dump(mode="json", include=set(BehaviorSettings.model_fields))
    data.get("env_settings", {}).pop("base_port", None)
    return {key: value for key, value in data.items() if key not in _NOT_COMPARED}


def _flattened(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A section counts as a setting too, which differs where another run has turned it off."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, Mapping) and prefix != f"{_PARAMETERS}.":
            flat |= {f"{prefix}{key}": "on"} | _flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat

"""``eval --checkpoint all``: playing each kept checkpoint of a run, and ranking them.

The game is launched again for each. A player takes its seed only at launch, so after a mere reset
each checkpoint would meet other episodes.
"""

import contextlib
import itertools
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unity_rl.errors import InputError, StoppedError, UnityRLError
from unity_rl.runner.evaluation import EvalSource, is_model
from unity_rl.storage import mlagents
from unity_rl.storage.folder import EVENTS_PREFIX, is_folder_of
from unity_rl.storage.ranking import ranked, step_of
from unity_rl.storage.run_settings import is_behavior_folder

logger = logging.getLogger(__name__)


def rank_checkpoints(
    given: Path, source: EvalSource, play: Callable[[EvalSource], dict[str, Any]]
) -> dict[str, Any]:
    """``given`` is the run's folder, or one behaviour's. ``play`` evaluates one policy."""
    kept = kept_policies(given, source.folder)
    tables: dict[str, list[dict[str, Any]]] = {}
    results, failures = [], []
    for number, (step, path) in enumerate(kept, 1):
        logger.info("Playing %s (%d of %d).", path.name, number, len(kept))
        model, checkpoint = (path, None) if is_model(path) else (None, str(path.absolute()))
        try:
            result = play(source._replace(model=model, checkpoint=checkpoint))
            name, scores = _own_scores(result["behaviors"], path)
            results.append(result)
            facts = {"step": step, "seconds": training_seconds(path.parent, step)}
            tables.setdefault(name, []).append(scores | facts)
        except (StoppedError, KeyboardInterrupt):
            if not tables:
                raise
            logger.warning("Stopped. The ranking covers only the checkpoints that had played.")
            break
        except UnityRLError as error:
            if not tables and path.name not in str(error):  # the fault is not this file's
                raise
            failures.append(error)
            logger.warning("%s is left out. %s", path.name, error)
    if not tables:
        raise failures[0]
    for rows in tables.values():
        rows.sort(key=lambda row: (row["score"], row["step"]), reverse=True)
    return results[0] | {
        "behaviors": {name: rows[0] for name, rows in tables.items()},
        "checkpoints": tables,
        "complete": sum(each["complete"] for each in results) == len(kept),
        **{key: sum(each[key] for each in results) for key in ("restarts", "dropped_episodes")},
    }


def kept_policies(given: Path, run: Path) -> list[tuple[int, Path]]:
    """Of a run's folder or one behaviour's, each with its step."""
    folders = [given.resolve()] if is_behavior_folder(given) else sorted(run.glob("*/"))
    kept = [(step, path) for folder in folders for step, path in saved_policies(folder).items()]
    if not kept:
        raise InputError(
            f"{given} has no checkpoints to rank. Give a run that has saved some, as "
            "<Behavior>/<Behavior>-<step>.onnx."
        )
    return kept


def saved_policies(folder: Path) -> dict[int, Path]:
    """A behaviour's, by step and latest first. A checkpoint stands in for a missing model."""
    found = {step_of(path): path for path in ranked(folder)}
    for suffix in ("pt", "onnx"):
        name = re.compile(rf"{re.escape(folder.name)}-(\d+)\.{suffix}", re.IGNORECASE)
        found |= {int(m[1]): path for path in folder.glob("*") if (m := name.fullmatch(path.name))}
    return dict(sorted(found.items(), reverse=True))


def training_seconds(folder: Path, step: int) -> float | None:
    """Up to that checkpoint, without the pauses between launches. None if it is not recorded."""
    for path in (path for path in ranked(folder) if step_of(path) == step):
        from unity_rl.storage.checkpoints import load_checkpoint

        with contextlib.suppress(InputError):
            return load_checkpoint(path).seconds
    # mlagents-learn lists when it saved, and names an event file for the time of each launch.
    logs = filter(mlagents.is_from_mlagents, folder.glob(f"{EVENTS_PREFIX}*"))
    launches = sorted(int(path.name.removeprefix(EVENTS_PREFIX).split(".")[0]) for path in logs)
    with contextlib.suppress(KeyError, TypeError, ValueError):
        listed = mlagents.read_status(folder.parent)[folder.name]["checkpoints"]
        saves = {each["steps"]: float(each["creation_time"]) for each in listed}
        if not (earlier := [each for each in launches if each <= saves[step]]):
            return None
        seconds = saves[step] - earlier[-1]
        for start, end in itertools.pairwise(earlier):  # it saves as it exits
            seconds += max(each for each in saves.values() if start <= each < end) - start
        return seconds
    return None


def _own_scores(behaviors: dict[str, dict[str, Any]], path: Path) -> tuple[str, dict[str, Any]]:
    """Beside a checkpoint, though not beside a model, the other behaviours are scored too."""
    for name, scores in behaviors.items():
        if is_model(path) or len(behaviors) == 1 or is_folder_of(name, path.parent):
            return name, scores
    raise InputError(f"No episode of the behaviour of {path} finished.")

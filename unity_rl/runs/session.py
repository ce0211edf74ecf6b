"""A training run from start to end: its folder, its pool and its summary."""

import contextlib
import json
import logging
import os
import secrets
import time
from pathlib import Path
from typing import Any

from unity_rl import __version__
from unity_rl.errors import RunError, StoppedError
from unity_rl.experience.action_table import read_action_table
from unity_rl.pools.opening import open_pool
from unity_rl.runs.folder import SUMMARY, RunFolder
from unity_rl.runs.stopping import deferred_signals
from unity_rl.settings.loading import load_settings
from unity_rl.settings.run import RunSettings

SUMMARY_FORMAT_VERSION = 1

logger = logging.getLogger(__name__)


def run_training(settings: RunSettings, force: bool, show_progress: bool) -> dict[str, Any]:
    started = time.monotonic()
    settings = _pin_down(settings)
    for table in settings.action_tables():  # a bad one is refused before any player starts
        read_action_table(table)
    folder = RunFolder(Path(settings.results_dir, str(settings.run_id)))
    with contextlib.ExitStack() as stack:
        check_stop = stack.enter_context(deferred_signals())
        # Torch is slow to load, so a bad path or a taken port is reported first.
        pool = stack.enter_context(contextlib.closing(open_pool(settings, folder.logs, check_stop)))
        from unity_rl.runs.training import Trainer

        trainer = Trainer(settings, pool, folder)
        try:
            check_stop()
        except StoppedError:
            return _summary(folder, "stopped", started, {})
        stack.enter_context(folder.claim(force))
        stack.callback(pool.close)  # the players write to the folder until they are gone

        status = "failed"
        try:
            status = trainer.run(check_stop, show_progress)
        except (StoppedError, KeyboardInterrupt) as stop:
            logger.info("%s", str(stop) or "Interrupted.")
            status = "stopped"
        except OSError as error:
            raise RunError(f"{error}. Check the free space in {folder.path}.") from error
        finally:
            summary = _summary(folder, status, started, trainer.summaries())
            try:
                if not folder.holds_earlier_run:
                    folder.write_text(SUMMARY, json.dumps(summary, indent=2) + "\n")
            except OSError as error:
                logger.warning("Cannot write %s: %s.", folder.path / SUMMARY, error.strerror)
    return summary


def _pin_down(settings: RunSettings) -> RunSettings:
    """Make the stored settings repeat this run, from any working folder."""
    data = settings.to_dict()
    if settings.seed is None:
        data["seed"] = secrets.randbelow(1_000_000)
    if settings.env and settings.kind == "build":
        data["env"] = _absolute(settings.env)
    for behavior in (data, *data["per_behavior"].values()):
        warmup = behavior.get("algorithm", {}).get("warmup", {})
        if warmup.get("table"):
            warmup["table"] = _absolute(warmup["table"])
    return load_settings(data)


def _absolute(path: str) -> str:
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100 (keeps symlinks)


def _summary(
    folder: RunFolder, status: str, started: float, behaviors: dict[str, Any]
) -> dict[str, Any]:
    return {
        "format_version": SUMMARY_FORMAT_VERSION,
        "unity_rl_version": __version__,
        "run": str(folder.path),
        "status": status,
        "seconds": round(time.monotonic() - started, 3),
        "restarts": 0,
        "behaviors": behaviors,
    }

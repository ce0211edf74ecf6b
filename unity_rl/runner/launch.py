"""A training run from start to end: its folder, its pool and its summary."""

import contextlib
import errno
import json
import logging
import os
import secrets
import time
from pathlib import Path
from typing import Any

from unity_rl._version import __version__
from unity_rl.distributed.actor_group import open_actor_group
from unity_rl.errors import InputError, RunError, StoppedError, is_out_of_memory
from unity_rl.pools.base import Workers
from unity_rl.pools.opening import open_pool
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.runner.console import describe_time
from unity_rl.runner.context import RunContext, deferred_signals, load_demonstrations
from unity_rl.settings.loading import load_settings
from unity_rl.settings.private import is_concealed
from unity_rl.settings.resuming import Record, log_changes
from unity_rl.settings.run import RunSettings
from unity_rl.storage.folder import SUMMARY, RunFolder, holds_checkpoints
from unity_rl.storage.ranking import by_their_name, latest_step
from unity_rl.storage.run_settings import settings_files
from unity_rl.unity.builds import absolute_path

SUMMARY_FORMAT_VERSION = 2
_SEEDS_PER_STEP = 4099  # more than there can be workers
_OF_WRITING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_OUT_OF_MEMORY = (
    "The trainer ran out of memory. Close other programs, or lower num_envs, algorithm.batch_size "
    "and algorithm.rollout_size or algorithm.replay_size. Then go on from the last checkpoint with "
    "--resume."
)

logger = logging.getLogger(__name__)


def run_training(
    settings: RunSettings, record: Record, earlier: RunSettings | None, occasion: RunContext
) -> dict[str, Any]:
    """``earlier`` are the settings that a resumed run had."""
    started, resume = time.monotonic(), occasion.resume
    settings = _pin_down(settings)
    # Of several behaviours that a config lists, the scene may lack the one whose file is missing.
    may_be_missing = len(settings.per_behavior) > 1
    recordings = (
        Recordings() if occasion.inference else load_demonstrations(settings, may_be_missing)
    )
    folder = RunFolder(Path(settings.results_dir, str(settings.run_id)), resume)
    if occasion.inference and not resume and holds_checkpoints(folder.path):
        raise InputError(
            f"{folder.path} holds a trained run, which inference never overwrites. Add --resume "
            "to play it, or choose another --run-id."
        )
    if earlier:
        log_changes(earlier, settings)

    with contextlib.ExitStack() as stack:
        check_stop = stack.enter_context(deferred_signals())
        playing = settings.without_self_play() if occasion.inference else settings
        place = _with_new_episodes(playing, folder), folder.logs, check_stop
        pool: Workers
        if occasion.ray is None:
            pool = open_pool(
                *place, wait_for_play=settings.wait_for_play, channels=occasion.channels
            )
            stack.callback(pool.close)
        else:
            pool = stack.enter_context(open_actor_group(occasion.ray, *place, occasion.channels))
        if settings.device not in ("auto", "cpu"):  # refused before there is a folder
            from unity_rl.runner.hardware import choose_device

            choose_device(settings.device)
        stack.enter_context(folder.claim(occasion.force))
        stack.callback(pool.close)  # the players write to the folder until they are gone
        # Torch and a Unity player each take seconds to load, so they do that side by side, unless
        # there are checkpoints that may yet be refused.
        if not (resume or any(each.initialize_from for each in settings.every_behavior)):
            try:
                pool.start()
            except OSError as error:
                raise RunError(folder.explain(error)) from error
        from unity_rl.runner.loop import Runner

        files = settings_files(settings, record)
        trainer = Runner(playing, pool, folder, files, check_stop, occasion, recordings)

        def summarize(status: str) -> dict[str, Any]:
            return {
                "format_version": SUMMARY_FORMAT_VERSION,
                "unity_rl_version": __version__,
                "run": str(folder.path),
                "status": status,
                "seconds": round(time.monotonic() - started, 3),
                "time": {part: round(each, 3) for part, each in trainer.stopwatch.seconds.items()},
                "restarts": trainer.restarts,
                "game": trainer.game,
                "unmet": trainer.unmet,
                "models": trainer.exporter.models,
                "behaviors": trainer.summaries(),
            }

        status = "failed"
        try:
            check_stop()
            status = trainer.run()
        except (StoppedError, KeyboardInterrupt) as stop:
            logger.info("%s", str(stop) or "Interrupted.")
            status = "stopped"
        except Exception as error:
            if is_out_of_memory(error):
                raise RunError(_OUT_OF_MEMORY) from error
            if isinstance(error, OSError):
                is_ours = error.errno in _OF_WRITING or str(folder.path) in str(error.filename)
                raise RunError(folder.explain(error) if is_ours else f"{error}.") from error
            raise
        finally:
            summary = summarize(status)
            try:
                if not (folder.holds_earlier_run or folder.is_replacing):
                    folder.check_in_place()
                    folder.write_text(SUMMARY, json.dumps(_without_paths(summary), indent=2) + "\n")
            except OSError as error:
                logger.warning("%s", folder.explain(error, folder.path / SUMMARY))
    if trainer.stopwatch.seconds["policy"]:  # there was more than the first exchange
        logger.info("%s", describe_time(trainer.stopwatch.seconds, settings, bool(occasion.ray)))
    return summary


def _without_paths(summary: dict[str, Any]) -> dict[str, Any]:
    models = {name: Path(model).name for name, model in summary["models"].items()}
    return summary | {"run": Path(summary["run"]).name, "models": models}


def _pin_down(settings: RunSettings) -> RunSettings:
    """Make the stored settings repeat this run, from any working folder."""
    data = settings.to_dict()
    if settings.seed is None:
        data["seed"] = secrets.randbelow(1_000_000)
    if settings.env and settings.kind == "build":
        data["env"] = str(absolute_path(settings.env))
    for name, behavior in [("", data), *data["per_behavior"].items()]:
        for section in behavior.get("algorithm", {}).items():
            _pin_files(*section)
        if (source := behavior.get("initialize_from")) and not is_concealed(source):
            by_id = absolute_path(settings.results_dir) / source
            is_id = Path(source).name == source and os.path.isdir(by_id)  # noqa: PTH112
            path = by_id if is_id else absolute_path(source)
            is_bare_file = Path(source).name == source and source.endswith(".pt")
            if name and is_bare_file and data["initialize_from"] and not os.path.exists(path):  # noqa: PTH110
                path = Path(data["initialize_from"], name, source)  # as mlagents-learn finds it
            behavior["initialize_from"] = str(by_their_name(path))
    return load_settings(data)


def _pin_files(name: str, section: Any) -> None:
    key = "table" if name == "warmup" else "path"
    if name != "options" and isinstance(section, dict) and section.get(key):
        section[key] = str(absolute_path(section[key]))


def _with_new_episodes(settings: RunSettings, folder: RunFolder) -> RunSettings:
    """With the run's own seed, resumed workers would play its first episodes over again."""
    shift = _SEEDS_PER_STEP * latest_step(folder.path) if folder.resumed else 0
    return settings.model_copy(update={"seed": ((settings.seed or 0) + shift) % 2**31})

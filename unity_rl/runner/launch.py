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
from unity_rl.errors import IS_COMMAND_LINE, InputError, RunError, StoppedError, is_out_of_memory
from unity_rl.files import absolute_path
from unity_rl.pools.base import Workers
from unity_rl.pools.fingerprint import game_fingerprint
from unity_rl.pools.opening import open_pool
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.runner.context import RunContext, RunOptions, deferred_signals, load_demonstrations
from unity_rl.runner.curriculum import Curriculum
from unity_rl.settings.loading import load_settings
from unity_rl.settings.private import is_concealed
from unity_rl.settings.resuming import Record, log_changes
from unity_rl.settings.run import RunSettings
from unity_rl.storage.folder import SUMMARY, RunFolder, holds_checkpoints
from unity_rl.storage.ranking import behavior_folders, from_mlagents_name, latest_step
from unity_rl.storage.run_settings import settings_files

SUMMARY_FORMAT_VERSION = 2
_SEEDS_PER_STEP = 4099  # more than there can be workers
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_OUT_OF_MEMORY = (
    "The trainer ran out of memory. Close other programs, or lower num_envs, algorithm.batch_size "
    "and algorithm.rollout_size or algorithm.replay_size. Then go on from the last checkpoint with "
    "--resume."
)

logger = logging.getLogger(__name__)


def run_training(
    settings: RunSettings, record: Record, earlier: RunSettings | None, options: RunOptions
) -> dict[str, Any]:
    """``earlier`` are the settings that a resumed run had."""
    started, resume = time.monotonic(), options.resume
    settings = _made_repeatable(settings)
    # Of several behaviours that a config lists, the scene may lack the one whose file is missing.
    may_be_missing = len(settings.per_behavior) > 1
    recordings = (
        Recordings() if options.inference else load_demonstrations(settings, may_be_missing)
    )
    folder = RunFolder(Path(settings.results_dir, str(settings.run_id)), resume)
    if options.inference and not resume and holds_checkpoints(folder.path):
        raise InputError(
            f"{folder.path} holds a trained run, which inference never overwrites. Add --resume "
            "to play it, or choose another --run-id."
        )
    if earlier:
        log_changes(earlier, settings)

    with contextlib.ExitStack() as stack:
        check_stop = stack.enter_context(deferred_signals())
        playing = settings.without_self_play() if options.inference else settings
        place = _with_new_episodes(playing, folder), folder.logs, check_stop
        pool: Workers
        if options.ray is None:
            pool = open_pool(
                *place, wait_for_play=settings.wait_for_play, channels=options.channels
            )
            stack.callback(pool.close)
        else:
            pool = stack.enter_context(open_actor_group(options.ray, *place, options.channels))
        if settings.device not in ("auto", "cpu"):  # refused before there is a folder
            from unity_rl.runner.devices import refuse_unusable

            refuse_unusable(settings.device)
        stack.enter_context(folder.claim(options.force))
        stack.callback(pool.close)  # the players write to the folder until they are gone
        # Torch and a Unity player each take seconds to load, so they do that side by side, unless
        # there are checkpoints that may yet be refused, or Ray's actors need auto's choices.
        has_checkpoints = resume or any(each.initialize_from for each in settings.every_behavior)
        if not (has_checkpoints or (options.ray is not None and settings.has_auto)):
            try:
                pool.start()
            except OSError as error:
                raise RunError(folder.explain(error)) from error
        from unity_rl.runner.loop import Runner
        from unity_rl.runner.metrics import Stopwatch, describe_time

        folder.settings_files = settings_files(settings, record)
        curriculum = Curriculum(settings.environment_parameters, options.lesson)
        game = game_fingerprint(playing)
        context = RunContext(
            playing, options, pool, folder, recordings, curriculum, game, check_stop
        )
        stopwatch, runner, status = Stopwatch(), None, "failed"
        try:
            check_stop()
            runner = Runner(context, stopwatch)
            status = runner.run()
        except (StoppedError, KeyboardInterrupt) as stop:
            logger.info("%s", str(stop) or "Interrupted.")
            status = "stopped"
            if isinstance(stop, KeyboardInterrupt) and not IS_COMMAND_LINE.get():
                raise
        except Exception as error:
            if is_out_of_memory(error):
                raise RunError(_OUT_OF_MEMORY) from error
            if isinstance(error, OSError):
                is_ours = error.errno in _WRITE_ERRORS or str(folder.path) in str(error.filename)
                raise RunError(folder.explain(error) if is_ours else f"{error}.") from error
            raise
        finally:
            summary: dict[str, Any] = {
                "format_version": SUMMARY_FORMAT_VERSION,
                "unity_rl_version": __version__,
                "run": str(folder.path),
                "status": status,
                "seconds": round(time.monotonic() - started, 3),
                "time": {part: round(each, 3) for part, each in stopwatch.seconds.items()},
                "restarts": 0,
                "game": game,
                "unmet": [],
                "warnings": [],
                "models": {},
                "behaviors": {},
            } | (runner.summary() if runner else {})
            if runner and runner.failure:
                summary["status"] = "failed"
            _write_summary(summary, folder)
            if runner:
                runner.announce_end(summary)
        if runner and runner.failure:
            raise runner.failure
    # Speed is known after the first round of decisions, and no help to a run that cannot learn.
    if stopwatch.seconds["policy"] and not summary["warnings"]:
        learners = [name for name, each in summary["behaviors"].items() if not each.get("frozen")]
        logger.info("%s", describe_time(stopwatch.seconds, settings, bool(options.ray), learners))
    return summary


def _write_summary(summary: dict[str, Any], folder: RunFolder) -> None:
    """The file holds no paths, since a run's folder may be moved or shared."""
    if folder.holds_earlier_run or folder.is_replacing:
        return
    models = {name: Path(model).name for name, model in summary["models"].items()}
    stored = summary | {"run": folder.path.name, "models": models}
    try:
        folder.check_in_place()
        folder.write_text(SUMMARY, json.dumps(stored, indent=2) + "\n")
    except OSError as error:
        logger.warning("%s", folder.explain(error, folder.path / SUMMARY))


def run_by_id(settings: RunSettings, source: str) -> Path | None:
    """The folder that a value of ``initialize_from`` means, if that is a run's ID."""
    folder = absolute_path(settings.results_dir) / source
    return folder if Path(source).name == source and os.path.isdir(folder) else None  # noqa: PTH112


def _made_repeatable(settings: RunSettings) -> RunSettings:
    """Make the stored settings repeat this run, from any working folder."""
    data = settings.to_dict()
    if settings.seed is None:
        data["seed"] = secrets.randbelow(1_000_000)
    if settings.env and settings.kind == "build":
        data["env"] = str(absolute_path(settings.env))
    for name, behavior in [("", data), *data["per_behavior"].items()]:
        for part, section in behavior.get("algorithm", {}).items():
            key = "table" if part == "warmup" else "path"
            if part != "options" and isinstance(section, dict) and section.get(key):
                section[key] = str(absolute_path(section[key]))
        if (self_play := behavior.get("self_play")) and "fixed_opponents" in self_play:
            self_play["fixed_opponents"] = [
                *map(str, map(absolute_path, self_play["fixed_opponents"]))
            ]
        if (source := behavior.get("initialize_from")) and not is_concealed(source):
            path = run_by_id(settings, source) or absolute_path(source)
            is_bare_file = Path(source).name == source and source.endswith(".pt")
            if name and is_bare_file and data["initialize_from"] and not os.path.exists(path):  # noqa: PTH110
                path = Path(data["initialize_from"], name, source)  # as mlagents-learn finds it
            behavior["initialize_from"] = str(from_mlagents_name(path))
    return load_settings(data)


def _with_new_episodes(settings: RunSettings, folder: RunFolder) -> RunSettings:
    """With the run's own seed, resumed workers would play its first episodes over again."""
    folders = behavior_folders(folder.path) if folder.resumed else []
    shift = _SEEDS_PER_STEP * max(map(latest_step, folders), default=0)
    return settings.model_copy(update={"seed": ((settings.seed or 0) + shift) % 2**31})

"""A run's settings on disk. Each checkpoint holds a copy, in case the files are lost."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unity_rl.errors import InputError
from unity_rl.files import absolute_path
from unity_rl.settings.loading import LoadedConfig, load_settings, read_stored_config
from unity_rl.settings.mlagents.describing import warn_of_edited_description
from unity_rl.settings.mlagents.lasting import resumed_with_edits
from unity_rl.settings.mlagents.reading import read_mlagents_file
from unity_rl.settings.private import LAUNCH_KEYS, conceal, remember_launch, without_network_paths
from unity_rl.settings.resuming import NO_RECORD, Record, is_no_config, parse_record
from unity_rl.settings.run import RunSettings
from unity_rl.settings.yaml_text import (
    MAX_FILE_BYTES,
    assign,
    parse_yaml,
    read_yaml,
    section_at,
    to_yaml,
)
from unity_rl.storage import mlagents
from unity_rl.storage.folder import (
    CHECKPOINT_NAME,
    CONFIGURATION,
    GIVEN_CONFIG,
    LOGS,
    RunFolder,
    existing_run,
    holds_checkpoints,
)
from unity_rl.storage.ranking import behavior_folders, latest_step, ranked
from unity_rl.unity.images import order_matters

if TYPE_CHECKING:
    from unity_rl.storage.checkpoints import Checkpoint

STEP = re.compile(r"\d[\d,_]*(\.\d+)?(e\+?\d{1,2})?", re.IGNORECASE)  # as --checkpoint takes it
_END_OF_CONFIGURATION = re.compile(r"\n(format_version: \d+|per_behavior: \{\})\s*$")

logger = logging.getLogger(__name__)


def settings_files(settings: RunSettings, record: Record) -> dict[str, str]:
    """Their text, by path in the run. What they leave out goes to the user's private record."""
    data = conceal(settings.to_dict(), settings.env)
    data["format_version"] = data.pop("format_version")  # last, to show that the file is whole
    configuration = to_yaml(data)
    remember_launch(parse_yaml(configuration, CONFIGURATION).data, settings, ["env"])
    given = json.dumps(conceal(record, settings.env), indent=2) + "\n"
    return {CONFIGURATION: configuration, GIVEN_CONFIG: given}


def record_in(folder: RunFolder) -> Record:
    """Of the run that is under way."""
    return parse_record(folder.settings_files[GIVEN_CONFIG], GIVEN_CONFIG) or NO_RECORD


def store_changed_settings(settings: RunSettings, folder: RunFolder) -> None:
    text = settings_files(settings, record_in(folder))[CONFIGURATION]
    folder.change_settings_file(CONFIGURATION, text)


def read_run_config(run: Path, defaults: Callable[[], dict[str, Any]] = dict) -> LoadedConfig:
    """``defaults`` stand in for what neither the file nor a checkpoint has."""
    path, ahead = run / CONFIGURATION, led_by_mlagents(run)
    if is_left_by_mlagents(run):
        return read_stored_config(path, to_yaml(_of_mlagents(path, defaults)))
    if mlagents.is_from_mlagents(path) and not behavior_folders(run):
        mlagents.refuse_tensorflow(run)
        raise InputError(
            f"{run} was made by mlagents-learn, and holds no checkpoint. Put its .pt files back, "
            "or train afresh with another --run-id. 'unity-rl eval' can play an .onnx file."
        )
    if mlagents.is_from_mlagents(path):  # it has been run here since, and did not get as far
        latest = _latest_checkpoints(run)
    elif latest := checkpoints_with_lost_config(run):
        logger.warning(
            "%s is missing or cut short, so the %s settings come from the latest checkpoint.",
            *(path, "run's" if _copy_in(latest, CONFIGURATION) else "algorithm's"),
        )
    text = (
        _copy_in(latest, CONFIGURATION) or to_yaml(_rebuilt(latest, defaults())) if latest else None
    )
    config = read_stored_config(path, text)
    for folder in ahead:
        is_listed = folder.name in section_at(config.document.data, ["per_behavior"])
        place = ("per_behavior", folder.name) * is_listed
        assign(config.document.data, (*place, "algorithm", "architecture"), "mlagents")
    return config


def settings_to_resume(
    run: Path, given: LoadedConfig, overrides: Mapping[str, Any]
) -> tuple[RunSettings, Record, RunSettings | None]:
    """With the record to keep, and the settings that we last ran it with, if we did."""
    is_taken_over = is_left_by_mlagents(run)

    def defaults() -> dict[str, Any]:
        if is_taken_over and is_no_config(given):
            raise InputError(
                f"{run} has no {CONFIGURATION} that can be used. Name the config file that you "
                "gave to mlagents-learn."
            )
        launch = {key: overrides[key] for key in LAUNCH_KEYS if key in overrides}
        return load_settings(given, launch).to_dict()

    stored = read_run_config(run, defaults)
    if stored.description != given.description:
        warn_of_edited_description(stored)
    # With an empty config on record, all of the one that is given now counts as an edit.
    record = NO_RECORD | {"config": {}} if is_taken_over else read_record(run)
    settings, record = resumed_with_edits(stored, record, given, overrides)
    return settings, record, None if is_taken_over else load_settings(stored)


def find_run(path: Path, choice: str | None) -> tuple[Path, str | None]:
    """The run and the choice of checkpoint, given a run's folder, a behaviour's, or a checkpoint.

    A checkpoint that lies in no run has its own folder for one.
    """
    is_file = path.is_file() and path.suffix == ".pt"
    is_file = is_file and bool(
        CHECKPOINT_NAME.fullmatch(path.name) or mlagents.is_from_mlagents(path)
    )
    if not (is_file or is_behavior_folder(path)):
        if os.path.isdir(path) and not holds_checkpoints(path):  # noqa: PTH112 (never raises)
            mlagents.refuse_tensorflow(path)
        return existing_run(path), choice
    if choice is not None and is_file:
        raise InputError(f"--checkpoint chooses within a run folder, and {path} is a checkpoint.")
    path = absolute_path(path)
    if not is_file:
        is_own_file = choice and ((path / choice).is_file() or STEP.fullmatch(choice))
        return path.parent, str(path / choice) if choice and is_own_file else choice or path.name
    run = path.parent.parent
    is_in_run = (run / CONFIGURATION).exists() or (run / LOGS).is_dir()
    return run if is_in_run else path.parent, str(path)


def is_behavior_folder(path: Path) -> bool:
    if not os.path.isdir(path) or holds_checkpoints(path):  # noqa: PTH112 (never raises)
        return False
    return bool(ranked(path) or mlagents.checkpoint_paths(path))


def led_by_mlagents(run: Path) -> list[Path]:
    """The folders of the behaviours that mlagents-learn has trained further than we have."""
    return [
        folder
        for folder in mlagents.trained_folders(run)
        if not ranked(folder) or mlagents.is_beyond(folder, latest_step(folder))
    ]


def is_left_by_mlagents(run: Path) -> bool:
    """Whether the run goes on from its checkpoints, and has no configuration of ours."""
    path = run / CONFIGURATION
    if not led_by_mlagents(run):
        return False
    is_ours = behavior_folders(run) or "\nper_behavior:" in _text_of(path)
    return mlagents.is_from_mlagents(path) or not is_ours


def _of_mlagents(path: Path, defaults: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Its configuration as a run of ours would have stored it. It is not yet trusted."""
    try:
        document = read_yaml(path)
        if not isinstance(document.data, dict) or "checkpoint_settings" not in document.data:
            raise InputError(f"{path} is cut short.")
        document = dataclasses.replace(document, data=without_network_paths(document.data))
        file = read_mlagents_file(document, str(path), quiet=True)
        data = load_settings(LoadedConfig(str(path), document, path, file)).to_dict()
    except InputError as error:
        data, problem = defaults(), f"{path} is missing, as after a kill of mlagents-learn."
        logger.warning(
            "%s The game and its settings are only those that you give now.",
            error if path.exists() else problem,
        )
    # From 1.0 on it reads uncompressed images channels first, whichever way they were sent.
    release = str(mlagents.read_status(path.parent).get("metadata", {}).get("mlagents_version"))
    order = "auto" if release.startswith("0.") else "chw"
    trained_with = {"algorithm.architecture": "mlagents", "float_image_order": order}
    return load_settings(data, trained_with).to_dict()


def stored_settings(run: Path, copy: str | None = None) -> RunSettings | None:
    """From the run's configuration, or a checkpoint's copy of it. None if it cannot be used."""
    path = run / CONFIGURATION
    try:
        if copy is None and mlagents.is_from_mlagents(path):
            return load_settings(read_run_config(run))
        return load_settings(read_stored_config(path, copy))
    except InputError:
        return None


def settings_to_show(run: Path) -> RunSettings | None:
    """Also of a run of mlagents-learn whose checkpoints are gone."""
    if mlagents.is_from_mlagents(path := run / CONFIGURATION) and not holds_checkpoints(run):
        return load_settings(_of_mlagents(path, dict))
    return stored_settings(run)


def checkpoints_with_lost_config(run: Path) -> dict[Path, "Checkpoint"]:
    """The latest of each behaviour if the configuration is missing or cut short, or else none."""
    if _END_OF_CONFIGURATION.search(text := _text_of(run / CONFIGURATION)):
        return {}
    latest = _latest_checkpoints(run)
    return latest if (_copy_in(latest, CONFIGURATION) or "").startswith(text.strip()) else {}


def _text_of(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(MAX_FILE_BYTES).decode(errors="ignore").rstrip("\0")
    return ""


def read_record(run: Path) -> Record | None:
    path = run / GIVEN_CONFIG
    with contextlib.suppress(OSError):
        if record := parse_record(path.read_bytes(), str(path)):
            return record
    return parse_record(_copy_in(_latest_checkpoints(run), GIVEN_CONFIG) or "", str(path))


def _latest_checkpoints(run: Path) -> dict[Path, "Checkpoint"]:
    if not (folders := behavior_folders(run)):
        return {}
    from unity_rl.storage.checkpoints import load_checkpoints  # this loads torch

    try:
        return load_checkpoints(folders)
    except InputError:  # whatever needs the weights reports that
        return {}


def _copy_in(latest: dict[Path, "Checkpoint"], name: str) -> str | None:
    paths = sorted(latest, key=lambda path: path.stat().st_mtime, reverse=True)
    return next(filter(None, (latest[path].settings_files.get(name) for path in paths)), None)


def _rebuilt(latest: dict[Path, "Checkpoint"], config: dict[str, Any]) -> dict[str, Any]:
    """Checkpoints of format 4 hold only the ``algorithm`` section."""
    # Images are read as that release read them, unless the config says how.
    config = {key: value for key, value in config.items() if value != "auto"}
    config["format_version"] = 1
    if any(order_matters(sensor) for each in latest.values() for sensor in each.spec.sensors):
        config.setdefault("float_image_order", "hwc")
    listed = config.setdefault("per_behavior", {})
    config["keep_checkpoints"] = max(3, *(len(ranked(path.parent)) for path in latest))
    for number, checkpoint in enumerate(latest.values()):
        is_own = number or checkpoint.behavior in listed
        section = listed.setdefault(checkpoint.behavior, {}) if is_own else config
        section["algorithm"] = checkpoint.settings.model_dump(mode="json")
        if checkpoint.self_play and not (section.get("self_play") or config.get("self_play")):
            section["self_play"] = {}
    return config

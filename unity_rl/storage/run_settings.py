"""A run's settings on disk. Each checkpoint holds a copy, in case the files are lost."""

import contextlib
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unity_rl.errors import InputError
from unity_rl.settings.loading import LoadedConfig, load_settings, read_stored_config, to_yaml
from unity_rl.settings.private import conceal, remember_launch
from unity_rl.settings.resuming import Record, parse_record
from unity_rl.settings.run import RunSettings
from unity_rl.settings.yaml_text import MAX_FILE_BYTES, parse_yaml
from unity_rl.storage.folder import CONFIGURATION, GIVEN_CONFIG
from unity_rl.storage.ranking import behavior_folders, ranked
from unity_rl.unity.images import order_matters

if TYPE_CHECKING:
    from unity_rl.storage.checkpoints import Checkpoint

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


def read_run_config(run: Path, defaults: Callable[[], dict[str, Any]] = dict) -> LoadedConfig:
    """``defaults`` stand in for what neither the file nor a checkpoint has."""
    path = run / CONFIGURATION
    if not (latest := checkpoints_with_lost_config(run)):
        return read_stored_config(path)
    copy = _copy_in(latest, CONFIGURATION)
    logger.warning(
        "%s is missing or cut short, so %s from the latest checkpoint.",
        *(path, "the run's settings come" if copy else "the algorithm's settings come"),
    )
    return read_stored_config(path, copy or to_yaml(_rebuilt(latest, defaults())))


def stored_settings(run: Path, copy: str | None = None) -> RunSettings | None:
    """From the run's configuration, or a checkpoint's copy of it. None if it cannot be used."""
    try:
        return load_settings(read_stored_config(run / CONFIGURATION, copy))
    except InputError:
        return None


def checkpoints_with_lost_config(run: Path) -> dict[Path, "Checkpoint"]:
    """The latest of each behaviour if the configuration is missing or cut short, or else none."""
    text = ""
    with contextlib.suppress(OSError), (run / CONFIGURATION).open("rb") as file:
        text = file.read(MAX_FILE_BYTES).decode(errors="ignore").rstrip("\0")
    if _END_OF_CONFIGURATION.search(text):
        return {}
    latest = _latest_checkpoints(run)
    return latest if (_copy_in(latest, CONFIGURATION) or "").startswith(text.strip()) else {}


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

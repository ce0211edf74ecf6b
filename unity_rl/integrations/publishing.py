"""A copy of a run that is fit to publish, whichever trainer or release wrote the run.

Only the files that are listed here go into it. Those that can hold a path, the game's arguments or
the computer's name are written afresh without them.
"""

import json
import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from unity_rl.errors import InputError
from unity_rl.files import decode
from unity_rl.settings.loading import load_settings
from unity_rl.settings.mlagents.describing import behaviors_section
from unity_rl.settings.private import conceal, without_module
from unity_rl.settings.yaml_text import parse_yaml, read_yaml, section_at, to_yaml
from unity_rl.storage.episodes import copy_episodes, episode_files
from unity_rl.storage.events import copy_curves
from unity_rl.storage.folder import (
    CHECKPOINT_NAME,
    CONFIGURATION,
    EPISODES,
    EVENTS_PREFIX,
    GIVEN_CONFIG,
    SHIPPED,
    SUMMARY,
    model_path,
)
from unity_rl.storage.mlagents import LATEST, STATUS, is_from_mlagents, trained_folders
from unity_rl.storage.run_settings import read_run_config

_EVENTS = rf"{EVENTS_PREFIX}(?P<seconds>\d+)\.(\d{{9}}|(?P<host>.+\.\d+\.\d+))"
# The paths in a repository that belong to a run, so that a later push may remove them.
RUN_FILE = re.compile(
    rf"[^/]+\.onnx|{SUMMARY}|{GIVEN_CONFIG}|{STATUS}|(?P<folder>[^/]+)/"
    rf"({CHECKPOINT_NAME.pattern}|{LATEST}|(?P=folder)-\d+\.(pt|onnx)|{SHIPPED}|{EPISODES}|"
    rf"{_EVENTS})"
)

logger = logging.getLogger(__name__)


def publish(run: Path, copy: Path, configuration: str) -> dict[str, str]:
    """Fill the folder ``copy``, and return each behaviour's trainer type."""
    from unity_rl.storage.checkpoints import load_checkpoints

    ours = load_checkpoints(each for each in sorted(run.glob("*/")) if _is_inside(each, run))
    folders = {path.parent: each.behavior for path, each in ours.items()}
    folders = {e: e.name for e in trained_folders(run) if _is_inside(e, run)} | folders
    if not folders:
        raise InputError(f"{run} holds no checkpoint, so there is nothing to push. Train it first.")
    if not (_is_inside(run / configuration, run) and (run / configuration).is_file()):
        raise InputError(
            f"{run} has no {configuration}, which mlagents-learn writes only as it exits. Let "
            "training end, or start the run again with 'unity-rl train --resume'."
        )
    read_yaml(run / configuration)  # which refuses a file that is unsafe to load
    config = yaml.safe_load(_public_yaml(decode((run / configuration).read_bytes())))
    if "behaviors" not in config and ours:  # the first release wrote none
        config = behaviors_section(load_settings(read_run_config(run)), folders.values()) | config
    (copy / CONFIGURATION).write_text(to_yaml(config), "utf-8")
    (copy / "config.json").write_text(json.dumps(config, default=str), "utf-8")

    files = [run / SUMMARY, run / GIVEN_CONFIG, run / STATUS]
    for folder in folders:
        files += [model_path(folder), *sorted(folder.iterdir())]
    for number, file in enumerate(files):
        name = file.relative_to(run).as_posix()
        if (match := RUN_FILE.fullmatch(name)) and file.is_file() and _is_inside(file, run):
            if match["host"]:
                name = f"{match['folder']}/{EVENTS_PREFIX}{match['seconds']}.{number:09d}"
            _copy(file, copy / name)

    # The configuration of mlagents-learn also lists behaviours that never appeared.
    listed = config.get("behaviors") or {}
    types = {str(name): str((own or {}).get("trainer_type", "ppo")) for name, own in listed.items()}
    return {name: each for name, each in types.items() if name in folders.values()} or types


def withhold_launch(configuration: Path) -> None:
    """Take out of a stranger's configuration the program, module, arguments and paths it names."""
    try:
        read_yaml(configuration)
        config = _harmless(yaml.safe_load(_public_yaml(decode(configuration.read_bytes()))))
        # Our own reader is more lenient, as with spaces around a key, so it may see more.
        as_read = parse_yaml(to_yaml(config), configuration.name).data
        if _harmless(as_read) != as_read:
            config = _harmless(as_read)
    except InputError:
        logger.warning("%s is left out, since it cannot be read as a config.", configuration.name)
        configuration.unlink()
    else:
        configuration.write_text(to_yaml(config), "utf-8")


def withhold_formulas(episodes: Path) -> None:
    try:
        copy_episodes([episodes], episodes)
    except InputError:
        logger.warning("%s is left out, since it is not a table of episodes.", episodes.name)
        episodes.unlink()


def _harmless(config: dict[str, Any]) -> dict[str, Any]:
    config = without_module(_public(config, config.get("env")))
    for switch in ("force", "resume"):  # either could change the user's own run of that name
        section_at(config, ["checkpoint_settings"]).pop(switch, None)
    return config


def _is_inside(path: Path, run: Path) -> bool:
    return path.resolve().is_relative_to(run.resolve())


def _copy(file: Path, copy: Path) -> None:
    writers: dict[str, Callable[[Path, Path], object]] = {
        ".pt": _copy_checkpoint,
        ".onnx": _copy_model,
        ".json": _copy_json,
        ".csv": _copy_episodes,
    }
    copy.parent.mkdir(exist_ok=True)
    try:
        writers.get(file.suffix, copy_curves)(file, copy)
    except FileNotFoundError:  # the run is still training, and has pruned it
        pass
    except OSError:
        raise
    except Exception:  # a damaged file can raise nearly anything
        copy.unlink(missing_ok=True)
        logger.warning("%s is damaged, so it is left out.", file)


def _copy_checkpoint(file: Path, copy: Path) -> None:
    """It keeps its format, so that the release which wrote it can still read it."""
    import torch

    from unity_rl.storage.checkpoints import load_checkpoint

    if is_from_mlagents(file):  # these hold only weights
        shutil.copyfile(file, copy)
        return
    load_checkpoint(file)  # which verifies its checksums
    contents = torch.load(file, map_location="cpu", weights_only=True)
    contents |= {"experience": None, "settings": _public(contents["settings"])}
    for name, text in contents.get("settings_files", {}).items():
        is_yaml = name == CONFIGURATION
        contents["settings_files"][name] = _public_yaml(text) if is_yaml else _public_record(text)
    with copy.open("wb") as opened:
        torch.save(contents, opened)


def _copy_model(file: Path, copy: Path) -> None:
    """Torch can note in a model the source file that each layer came from."""
    import onnx

    model = onnx.load_from_string(file.read_bytes())
    onnx.helper.strip_doc_string(model)
    copy.write_bytes(model.SerializeToString())


def _copy_episodes(file: Path, copy: Path) -> None:
    """With the rows that wait beside it."""
    copy_episodes([each for each in episode_files(file.parent) if not each.is_symlink()], copy)


def _copy_json(file: Path, copy: Path) -> None:
    text = decode(file.read_bytes())
    data = json.loads(text)
    if file.name == SUMMARY:  # format 1 has full paths
        data["run"] = PureWindowsPath(data["run"]).name
        data["models"] = {name: PureWindowsPath(each).name for name, each in data["models"].items()}
    elif file.name == Path(STATUS).name:
        for section in data.values():
            final = filter(None, [section.get("final_checkpoint")])
            for entry in [*section.get("checkpoints", ()), *final]:
                entry["file_path"] = _from_results(entry["file_path"], file.parent.parent)
                entry["auxillary_file_paths"] = [
                    _from_results(each, file.parent.parent)
                    for each in entry.get("auxillary_file_paths", ())
                ]
    is_record = file.name == Path(GIVEN_CONFIG).name
    copy.write_text(_public_record(text) if is_record else json.dumps(data, indent=2), "utf-8")


def _from_results(path: str, run: Path) -> str:
    """A path in the status file, as it would be with the default results_dir."""
    name = PureWindowsPath(path).name
    folder = PureWindowsPath(path).parent.name if re.search(r"(-\d+\.onnx|\.pt)$", name) else ""
    return Path("results", run.resolve().name, folder, name).as_posix()


def _public(config: Any, env: str | None = None) -> Any:
    # A private record would vouch for the value, and the run may be a stranger's.
    return conceal(config, env, keeps_record=False)


def _public_yaml(text: str) -> str:
    try:
        config = yaml.safe_load(text)
        public = _public(config, config.get("env"))
    except (yaml.YAMLError, ValueError, AttributeError) as error:
        raise InputError(f"The run's {CONFIGURATION} is damaged. Restore it.") from error
    return text if public == config else to_yaml(public)


def _public_record(text: str) -> str:
    record = json.loads(text)
    env = record.get("flags", {}).get("env") or record["config"].get("env")
    return json.dumps(_public(record, env), indent=2) + "\n"

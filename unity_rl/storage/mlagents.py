"""What mlagents-learn leaves in a run's folder: telling it from ours, reading it, and keeping it.

It writes checkpoints as it trains, but its configuration and status only as it exits. So after a
kill those two are missing, or are of an earlier launch. Paths in them are never followed.
"""

import contextlib
import filecmp
import itertools
import json
import logging
import os
import re
import shutil
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unity_rl import windows
from unity_rl.errors import DamagedError, InputError, RunError, is_out_of_memory
from unity_rl.files import decode, read_first_intact, refuse_wrong_file
from unity_rl.settings.yaml_text import MAX_FILE_BYTES

LATEST = "checkpoint.pt"
STATUS = "run_logs/training_status.json"
COPIES = "mlagents-learn-"  # and the step that it had reached: the folder for copies of its files

_CONFIGURATION = "configuration.yaml"
_NUMBERED = re.compile(r"(?!checkpoint-)(?P<behavior>.+)-(?P<step>\d+)\.pt")
_STEP_KEY = "_GlobalSteps__global_step"
_TENSORFLOW_FILES = ("*.ckpt.index", "*.cptk.index", "*.ckpt.meta", "*.cptk.meta")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MLAgentsCheckpoint:
    """It holds weights and a step, but neither settings nor the scene's spec."""

    path: Path
    behavior: str
    steps: int
    modules: dict[str, Any]  # a state dict for each network and optimiser

    @property
    def updates(self) -> int:
        """As its optimisers counted them."""
        optimizers = (each for name, each in self.modules.items() if name.startswith("Optimizer:"))
        states = (state for each in optimizers for state in each.get("state", {}).values())
        return max((int(state.get("step", 0)) for state in states), default=0)


def is_from_mlagents(path: Path) -> bool:
    """Whether it wrote this checkpoint, model, event file, configuration or status file."""
    try:
        if path.suffix == ".pt":
            return _is_checkpoint(path)
        with path.open("rb") as file:
            start = file.read(32 if path.suffix == ".onnx" else MAX_FILE_BYTES)
    except OSError:
        return False
    if path.suffix == ".onnx":  # which begins with its producer's name
        return b"pytorch" in start or b"tf2onnx" in start
    if path.name == _CONFIGURATION:
        keys = set(re.findall(r"^\w+(?=:)", decode(start), re.MULTILINE))
        return "behaviors" in keys and keys.isdisjoint({"format_version", "per_behavior"})
    if path.name == Path(STATUS).name:
        return b'"unity_rl_version"' not in start
    return bool(re.fullmatch(r"events\.out\.tfevents\.\d+\..+\.\d+\.\d+", path.name))


def checkpoint_paths(folder: Path) -> list[Path]:
    """Its checkpoints in a behaviour's folder, latest first.

    The highest number need not be the latest, since its --force deletes nothing.
    """
    paths = [path for path in folder.glob("*.pt") if _has_its_name(path)]
    paths.sort(key=lambda path: (path.name == LATEST, _step_in_name(path)), reverse=True)
    return [path for path in paths if _is_checkpoint(path)]


def trained_folders(run: Path) -> list[Path]:
    """Of the behaviours that have checkpoints of mlagents-learn, without a user's backups."""
    folders = {each.name: each for each in sorted(run.glob("*/")) if checkpoint_paths(each)}

    def is_backup(folder: Path) -> bool:
        named = {
            m["behavior"] for each in folder.iterdir() if (m := _NUMBERED.fullmatch(each.name))
        }
        return folder.name not in named and not named.isdisjoint(folders)

    return [folder for folder in folders.values() if not is_backup(folder)]


def read_checkpoint(path: Path) -> MLAgentsCheckpoint:
    import torch

    refuse_wrong_file(path, "a checkpoint")
    try:
        with path.open("rb") as file:
            if zipfile.ZipFile(file).testzip():  # torch does not check its own checksums
                raise zipfile.BadZipFile("a checksum is wrong")
            file.seek(0)
            modules = torch.load(file, map_location="cpu", weights_only=True)
        steps = int(modules["global_step"][_STEP_KEY])
        networks = [each for each in modules.values() if "param_groups" not in each]
        is_finite = all(each.isfinite().all() for part in networks for each in part.values())
        if steps < 0 or not modules["Policy"]:
            raise ValueError("it holds no policy")
    except PermissionError as error:
        raise InputError(
            f"Cannot read the checkpoint {path}: {windows.explained(error)}"
        ) from error
    except Exception as error:  # a damaged archive can raise nearly anything
        if is_out_of_memory(error):
            raise RunError(f"There is too little memory to read {path}. Free some.") from error
        raise DamagedError(f"{path} is damaged, or is not a checkpoint.") from error
    if not is_finite:
        raise DamagedError(f"The networks in {path} are unusable: they hold NaN or infinity.")
    named = _NUMBERED.fullmatch(path.name)
    folder = path.absolute().parent  # which is renamed along with its behaviour
    behavior = named["behavior"] if named and not (folder / LATEST).exists() else folder.name
    return MLAgentsCheckpoint(path, behavior, steps, modules)


def read_latest(folder: Path) -> MLAgentsCheckpoint:
    """Of a folder that has some, the latest that is intact."""
    return read_first_intact(checkpoint_paths(folder), read_checkpoint)[1]


def is_beyond(folder: Path, step: int) -> bool:
    """Whether its latest intact checkpoint there is of a later step."""
    paths = checkpoint_paths(folder)
    if 0 < max(map(_step_in_name, paths), default=0) <= step:  # which spares loading torch
        return False
    for path in paths:
        with contextlib.suppress(DamagedError):
            return read_checkpoint(path).steps > step
    return False


def refuse_tensorflow(folder: Path) -> None:
    """Call for a run's folder, or a behaviour's, in which no checkpoint was found."""
    if any(
        any(folder.glob(f"{depth}{each}")) for each in _TENSORFLOW_FILES for depth in ("", "*/")
    ):
        raise InputError(
            f"{folder} holds TensorFlow checkpoints, which mlagents-learn wrote up to release "
            "0.23. Neither its later releases nor unity-rl can load them. Train afresh with "
            "another --run-id."
        )


def read_status(run: Path) -> dict[str, dict[str, Any]]:
    """By the name of a behaviour or a parameter. Empty if the file is missing or damaged."""
    copies = sorted(copies_folder(run).glob(STATUS.replace(".", "*.")), key=os.path.getmtime)
    for path in [run / STATUS] if is_from_mlagents(run / STATUS) else copies[-1:]:
        with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
            status = json.loads(decode(path.read_bytes()))
            return {name: each for name, each in status.items() if isinstance(each, dict)}
    return {}


def copies_folder(run: Path) -> Path:
    """There is another once mlagents-learn has trained on."""
    return run / f"{COPIES}{max(map(_step_in_name, run.glob('*/*.pt')), default=0)}"


def keep_copies(run: Path, is_replaced: bool) -> list[Path]:
    """Copy aside those of its files that a run here may replace, and return them.

    A run that ``is_replaced`` loses its checkpoints and curves too, so those are copied as well.
    """
    if not (folders := trained_folders(run)) and not is_from_mlagents(run / _CONFIGURATION):
        return []
    files = [run / _CONFIGURATION, run / STATUS, *run.glob("*.onnx")]
    files += [path for folder in folders for path in folder.iterdir()] if is_replaced else []
    files = list(filter(is_from_mlagents, files))
    # Nothing in a log tells which trainer launched the player.
    logs = [] if copies_folder(run).exists() else sorted(run.glob("run_logs/Player-*.log"))
    copy_aside(run, [*logs, *files])
    return files


def copy_aside(run: Path, files: Iterable[Path]) -> None:
    """No copy is ever overwritten, and none is made twice."""
    folder, names = copies_folder(run), []
    for file in files:
        name = file.relative_to(run)
        if not file.is_file() or not file.resolve().is_relative_to(run.resolve()):
            continue  # a link's target stays as it is
        numbered = (name.with_stem(f"{name.stem}.{number}") for number in itertools.count(2))
        for copy in map(folder.joinpath, itertools.chain([name], numbered)):
            if not copy.resolve().is_relative_to(run.resolve()):
                raise InputError(f"{folder} holds a link that leads out of the run. Remove it.")
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                (partial := copy.with_name(f"{copy.name}.partial")).unlink(missing_ok=True)
                windows.retried(Path(shutil.copy2(file, partial)).replace, copy)
                names.append(name.parts[0] if len(name.parts) == 1 else f"{name.parts[0]}/")
            if filecmp.cmp(file, copy, shallow=False):
                break
    if names:
        logger.info(
            "Files of mlagents-learn that may be replaced were copied to %s: %s.",
            *(folder, ", ".join(sorted(set(names)))),
        )


def _is_checkpoint(path: Path) -> bool:
    """By what it holds, since users rename these files. A damaged one is known by its name."""
    try:
        with zipfile.ZipFile(path) as archive:
            (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(index) as file:
                return _STEP_KEY.encode() in file.read(2**24)
    except Exception:  # a damaged archive can raise nearly anything
        return _has_its_name(path) and path.is_file()


def _has_its_name(path: Path) -> bool:
    named = _NUMBERED.fullmatch(path.name)
    return named["behavior"] == path.absolute().parent.name if named else path.name == LATEST


def _step_in_name(path: Path) -> int:
    named = _NUMBERED.fullmatch(path.name)
    return int(named["step"]) if named else 0

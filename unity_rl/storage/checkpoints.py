"""What a checkpoint holds, and reading it. It is tensors and plain data, so that runs no code."""

import contextlib
import copy
import logging
import os
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from unity_rl import windows
from unity_rl.errors import DamagedError, DivergedError, InputError, RunError, is_out_of_memory
from unity_rl.files import read_first_intact, refuse_wrong_file
from unity_rl.settings.algorithms import AlgorithmSettings, LearningSettings
from unity_rl.settings.migration import migrate_algorithm
from unity_rl.settings.private import conceal
from unity_rl.settings.run import FORMAT_VERSION as SETTINGS_VERSION
from unity_rl.storage.folder import is_folder_of
from unity_rl.storage.migration import migrate_checkpoint
from unity_rl.storage.ranking import ranked
from unity_rl.tape import tensors_in
from unity_rl.types import Spec

logger = logging.getLogger(__name__)

Parts = list[bytes | memoryview]  # a file's contents, end to end

FORMAT_VERSION = 5
_FIRST_RELEASED_VERSION = 4
_MAPPED_FROM_BYTES = 32 * 1024**2


@dataclass(frozen=True)
class Checkpoint:
    """The names of these fields are the keys in the file."""

    behavior: str
    spec: Spec
    settings: LearningSettings
    steps: int
    episodes: int
    recent_returns: list[float]
    algorithm: dict[str, Any]  # its state_dict
    seconds: float = 0.0
    noise_free_returns: list[float] = field(default_factory=list)
    evaluations: list[float] = field(default_factory=list)
    random: dict[str, Any] = field(default_factory=dict)
    experience: dict[str, Any] | None = None
    curriculum: dict[str, Any] = field(default_factory=dict)
    group_returns: list[float] = field(default_factory=list)
    self_play: dict[str, Any] = field(default_factory=dict)
    # Format 4 has none of these.
    scoring: dict[str, Any] = field(default_factory=dict)  # see runner.scores
    episode_scores: dict[str, Any] = field(default_factory=dict)  # see rollout.episode_scores
    findings: list[list[str]] = field(default_factory=list)  # see runner.diagnostics
    game: str | None = None  # its fingerprint
    settings_files: dict[str, str] = field(default_factory=dict)  # a copy of the run's


def serialize(checkpoint: Checkpoint) -> Parts:
    """Into memory: training can then go on, and torch reports a full disk as an internal error."""
    if not _is_finite(checkpoint.algorithm):
        raise DivergedError(checkpoint.behavior, "its weights are not finite")
    contents = {each.name: getattr(checkpoint, each.name) for each in fields(checkpoint)} | {
        "format_version": FORMAT_VERSION,
        "settings_version": SETTINGS_VERSION,
        "spec": checkpoint.spec.to_dict(),
        "settings": conceal(checkpoint.settings.model_dump(mode="json")),
    }
    writer: Any = _PartWriter(unchanging=tensors_in(checkpoint.experience))
    torch.save(contents, writer)
    return writer.parts


def load_checkpoint(path: Path) -> Checkpoint:
    refuse_wrong_file(path, "a checkpoint")
    try:
        file = windows.retried(lambda: path.open("rb"))
    except OSError as error:
        raise InputError(
            f"Cannot read the checkpoint {path}: {windows.explained(error)}"
        ) from error
    try:
        with file:
            contents = _read_archive(path, file)
        version = contents.pop("format_version")
        if is_known := _FIRST_RELEASED_VERSION <= version <= FORMAT_VERSION:
            contents = migrate_checkpoint(contents, version)
            settings = migrate_algorithm(contents["settings"], contents.pop("settings_version"))
            contents["settings"] = TypeAdapter(AlgorithmSettings).validate_python(settings)
            contents["spec"] = Spec.from_dict(contents["spec"])
            checkpoint = Checkpoint(**contents)
    except ValidationError as error:  # the file is sound, so it must not be set aside
        keys = ", ".join(sorted({str(problem["loc"][-1]) for problem in error.errors()}))
        raise InputError(
            f"{path} has settings that this unity-rl does not accept ({keys}). Use the release "
            "that wrote it, or a later one."
        ) from error
    except Exception as error:  # a damaged archive can raise nearly anything
        if is_out_of_memory(error):
            raise RunError(f"There is too little memory to read {path}. Free some.") from error
        raise DamagedError(f"{path} is damaged, or is not a unity-rl checkpoint.") from error
    if not is_known:
        advice = "Upgrade unity-rl" if version > FORMAT_VERSION else "Train afresh"
        raise InputError(
            f"{path} has format version {version}, and this unity-rl reads "
            f"{_FIRST_RELEASED_VERSION} to {FORMAT_VERSION}. {advice}."
        )
    if not _is_finite(checkpoint.algorithm):
        raise DamagedError(f"The policy in {path} is unusable: its weights hold NaN or infinity.")
    return checkpoint


def load_checkpoints(folders: Iterable[Path]) -> dict[Path, Checkpoint]:
    """The latest in each that is a behaviour's folder."""
    loaded = {}
    for folder in filter(ranked, folders):
        path, checkpoint = read_first_intact(reversed(ranked(folder)), load_checkpoint)
        if is_folder_of(checkpoint.behavior, folder):
            loaded[path] = checkpoint
        else:
            logger.warning(
                "Ignoring %s: it is not the folder of '%s'.", folder, checkpoint.behavior
            )
    return loaded


def copied_folders(run: Path) -> set[Path]:
    """Those that hold another folder's checkpoints, so that a user made them and no run did."""
    copies = set()
    for folder in run.glob("*/"):
        for path in ranked(folder):
            with contextlib.suppress(InputError):
                if not is_folder_of(load_checkpoint(path).behavior, folder):
                    copies.add(folder)
                break
    return copies


class _PartWriter:
    """A file in memory, which refers to the ``unchanging`` tensors and does not copy them."""

    def __init__(self, unchanging: Iterable[Tensor]) -> None:
        self.parts: Parts = []
        arrays = (each.numpy().reshape(-1) for each in unchanging)
        self._shared = {(each.ctypes.data, each.nbytes): each for each in arrays}

    def write(self, data: memoryview) -> int:
        """``data`` is good only during this call, so it is copied unless its owner is known."""
        given = np.frombuffer(data, np.uint8)
        owner = self._shared.get((given.ctypes.data, given.nbytes))
        self.parts.append(bytes(data) if owner is None else owner.view(np.uint8).data)
        return given.nbytes

    def flush(self) -> None:
        pass


def _read_archive(path: Path, file: IO[bytes]) -> dict[str, Any]:
    """In a large one, the experience stays on the disk until it is used."""
    if zipfile.ZipFile(file).testzip():  # torch does not check the checksums that it writes
        raise zipfile.BadZipFile("a checksum is wrong")
    # Windows would not let a mapped file be pruned.
    if os.name == "posix" and file.seek(0, os.SEEK_END) >= _MAPPED_FROM_BYTES:
        with contextlib.suppress(RuntimeError, OSError):  # not every file system can map
            mapped = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            return {k: v if k == "experience" else copy.deepcopy(v) for k, v in mapped.items()}
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def _is_finite(state: dict[str, Any]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors_in(state))

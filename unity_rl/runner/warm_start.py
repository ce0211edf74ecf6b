"""The checkpoints that ``initialize_from`` names, and which behaviour takes which."""

import logging
import os
from pathlib import Path

from unity_rl.errors import InputError
from unity_rl.runner.resuming import matched_spec, refuse_other_networks
from unity_rl.runner.selection import select_checkpoints
from unity_rl.settings.run import RunSettings
from unity_rl.storage.checkpoints import Checkpoint, load_checkpoint
from unity_rl.storage.folder import CONFIGURATION, INITIAL, RunFolder
from unity_rl.storage.run_settings import stored_settings
from unity_rl.types import Spec
from unity_rl.unity.images import choose_order, order_matters, package_order

logger = logging.getLogger(__name__)


class WarmStarts:
    def __init__(self, settings: RunSettings, folder: RunFolder, is_under_way: bool) -> None:
        """A new run's sources are read here, so that a bad one is refused before any launch."""
        self._settings = settings
        self._folder = folder
        self._sources: dict[str, dict[Path, Checkpoint]] = {}
        for each in () if is_under_way else settings.every_behavior:
            if each.initialize_from:
                self._source(each.initialize_from)

    @property
    def source_paths(self) -> list[Path]:
        """Of the checkpoints that ``initialize_from`` names."""
        return [path for found in self._sources.values() for path in found]

    def find(self, name: str, spec: Spec) -> tuple[Checkpoint, Spec] | None:
        """From the run of ``initialize_from``: its behaviour of that name, or its only one."""
        own = self._settings.for_behavior(name)
        if own.initialize_from is None:
            return None
        kept = self._folder.behavior_path(name) / INITIAL  # from the run that this one replaced
        is_kept = self._folder.resumed and kept.is_file()
        found = self._source(str(kept) if is_kept else own.initialize_from)
        matches = [path for path, each in found.items() if each.behavior == name or len(found) == 1]
        if not matches:
            names = ", ".join(repr(each.behavior) for each in found.values())
            raise InputError(
                f"{own.initialize_from} has weights for {names}, and none for '{name}'. Under "
                "per_behavior, set its initialize_from to a checkpoint file, or to null."
            )
        path = matches[0]
        refuse_other_networks(found[path], own.algorithm, path)
        spec = matched_spec(name, spec, found[path], path, self._settings)
        trained = stored_settings(path.parent.parent, found[path].settings_files.get(CONFIGURATION))
        if self._settings.kind == "gym" and self._settings.gym_image_layout != "legacy":
            _refuse_other_units(found[path], trained, spec, path)
        if trained:
            _warn_of_image_order(found[path], trained, spec, self._settings.float_image_order, path)
        logger.info("'%s' starts from the weights in %s.", name, path)
        return found[path], spec

    def _source(self, source: str) -> dict[Path, Checkpoint]:
        if source not in self._sources:
            path = Path(source)
            if not os.path.exists(path):  # noqa: PTH110 (never raises)
                raise InputError(
                    f"initialize_from is {path}, which does not exist. Give a run's folder, its "
                    "ID, or a checkpoint file."
                )
            self._sources[source] = (
                {each.path: each.checkpoint for each in select_checkpoints(path, None)}
                if path.is_dir()
                else {path: load_checkpoint(path)}
            )
        return self._sources[source]


def _refuse_other_units(
    checkpoint: Checkpoint, trained: RunSettings | None, spec: Spec, path: Path
) -> None:
    """A board of small numbers has the same shape under either reading."""
    is_legacy = trained is None or trained.gym_image_layout == "legacy"
    for old, new in zip(checkpoint.spec.sensors, spec.sensors, strict=True):
        if is_legacy and (old.dtype, new.dtype) == ("uint8", "float32"):
            raise InputError(
                f"The weights in {path} expect '{new.name}' divided by 255, and a new run keeps "
                "its values. Add --set gym_image_layout=legacy, or train afresh."
            )


def _warn_of_image_order(
    checkpoint: Checkpoint, trained: RunSettings, spec: Spec, setting: str, path: Path
) -> None:
    """A new run reads images rightly, which weights that saw them scrambled do not expect."""
    if not any(map(order_matters, spec.sensors)):
        return
    then = trained.float_image_order, checkpoint.spec.package_version or spec.package_version
    was_right, is_right = (
        choose_order(order, version) == package_order(version)
        for order, version in (then, (setting, spec.package_version))
    )
    if was_right != is_right:
        logger.warning(
            "%s was trained with float_image_order %s, and this run reads uncompressed images in "
            "the other order. Those weights will have to learn to see again.",
            *(path, choose_order(*then)),
        )

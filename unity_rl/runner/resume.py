"""Where a behaviour's learning starts from: its own last checkpoint, or another run's weights."""

import logging
import os
from pathlib import Path

from unity_rl.errors import InputError
from unity_rl.runner.selection import load_latest, select_checkpoints
from unity_rl.settings.algorithms import LearningSettings
from unity_rl.settings.loading import dotted, load_settings, read_stored_config
from unity_rl.settings.run import RunSettings
from unity_rl.storage.checkpoints import Checkpoint, load_checkpoint
from unity_rl.storage.folder import CONFIGURATION, INITIAL, RunFolder, model_path, safe_name
from unity_rl.storage.ranking import set_aside_later_than
from unity_rl.types import Spec
from unity_rl.unity.images import choose_order, order_matters, package_order

# Weights mean something else, or have another shape, when any of these differs.
_STRUCTURE = (
    "name",
    "hidden_sizes",
    "activation",
    "visual_encoder",
    "layer_norm",
    "normalize_observations",
    "value_network",
    "twin_critics",
    "shared_body",
    "memory.size",
)
# And these, where a sensor has that role.
_STRUCTURE_BY_ROLE = {
    "entities": ("entity_encoder", "attention_size"),
    "goal": ("goal_conditioning",),
}

logger = logging.getLogger(__name__)


class InitialCheckpoints:
    """Everything is read, and checked against the settings, before any player starts."""

    def __init__(self, settings: RunSettings, folder: RunFolder) -> None:
        self.stored: dict[str, Checkpoint] = {}  # of resumed behaviours that have yet to appear
        self._settings = settings
        self._folder = folder
        self._paths: dict[str, Path] = {}
        for path, checkpoint in load_latest(folder.path).items() if folder.resumed else ():
            name = checkpoint.behavior
            _refuse_other_networks(checkpoint, settings.for_behavior(name).algorithm, path)
            self.stored[name], self._paths[name] = checkpoint, path
            folder.adopt(name, path.parent)

        self._sources: dict[str, dict[Path, Checkpoint]] = {}
        for each in () if self.stored else settings.every_behavior:
            if each.initialize_from:
                self._source(each.initialize_from)

    @property
    def source_paths(self) -> list[Path]:
        """Of the checkpoints that ``initialize_from`` names."""
        return [path for found in self._sources.values() for path in found]

    def resumed(self, name: str, spec: Spec) -> tuple[Checkpoint, Spec] | None:
        """With the scene's spec as those weights read it."""
        if (checkpoint := self.stored.get(name)) is None:
            if self._folder.resumed:
                logger.warning("The run holds no checkpoint of '%s', so it starts at step 0.", name)
            return None
        return checkpoint, self._matched(name, spec, checkpoint, self._paths[name])

    def shipped(self, name: str) -> Checkpoint:
        """Of a resumed behaviour."""
        selections = select_checkpoints(self._folder.path, None)
        (selection,) = (each for each in selections if each.checkpoint.behavior == name)
        logger.info("'%s' plays %s.", name, selection.path.name)
        return selection.checkpoint

    def commit(self, name: str) -> Path:
        """The behaviour is going ahead from its checkpoint, whose path this returns."""
        logger.info("Resuming '%s' from %s.", name, self._paths[name].name)
        set_aside_later_than(self._paths[name])
        del self.stored[name]
        return self._paths[name]

    def refuse_stranger(self, name: str, scene: dict[str, Spec]) -> None:
        """A scene with none of the run's behaviours is the wrong one, more likely than not."""
        is_new = not (self._folder.path / safe_name(name)).is_dir()
        if is_new and self._folder.holds_earlier_run and self.stored.keys().isdisjoint(scene):
            for known, checkpoint in self.stored.items():
                raise InputError(
                    f"The run trained '{known}', with {checkpoint.spec}, and this scene has "
                    f"'{name}', with {scene[name]}. Resume in the same scene, or start a new run "
                    "from its weights with --initialize-from."
                )

    def refuse_lone_model(self, name: str) -> None:
        model = model_path(self._folder.behavior_path(name))
        if self._folder.resumed and name not in self.stored and model.exists():
            raise InputError(
                f"'{name}' has a model, {model}, and no checkpoint to resume from. Starting again "
                "would replace that model with an untrained one. Put its checkpoints back, move "
                "the model away, or choose another --run-id. 'unity-rl eval' can play it."
            )

    def initial(self, name: str, spec: Spec) -> tuple[Checkpoint, Spec] | None:
        """The namesake in the run that ``initialize_from`` names, or its only behaviour."""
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
        _refuse_other_networks(found[path], own.algorithm, path)
        spec = self._matched(name, spec, found[path], path)
        trained = _settings_of(found[path], path)
        if self._settings.kind == "gym" and self._settings.gym_image_layout != "legacy":
            _refuse_other_units(found[path], trained, spec, path)
        if trained:
            _warn_of_image_order(found[path], trained, spec, self._settings.float_image_order, path)
        logger.info("'%s' starts from the weights in %s.", name, path)
        return found[path], spec

    def _matched(self, name: str, spec: Spec, checkpoint: Checkpoint, path: Path) -> Spec:
        order = spec.sensor_order(checkpoint.spec, self._settings.renamed_sensors)
        if order is None:
            raise InputError(
                f"{path} was trained with {checkpoint.spec}, but '{name}' in this scene has "
                f"{spec}. Use the scene that it was trained on, or train afresh."
            )
        spec = spec.in_order(order)
        if spec.sensor_places != checkpoint.spec.sensor_places:
            logger.info(
                "The sensors of '%s' come in another order now. Each is read as it was in "
                "training, and the new model suits this build.",
                name,
            )
        _warn_of_other_roles(checkpoint, spec, path)
        _warn_of_starting_values(checkpoint, self._settings.for_behavior(name).algorithm)
        return spec.read_as(checkpoint.spec)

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


def _warn_of_starting_values(checkpoint: Checkpoint, settings: LearningSettings) -> None:
    key = "temperature" if getattr(settings, "learn_temperature", False) else "initial_deviation"
    if getattr(settings, key, None) != getattr(checkpoint.settings, key, None):
        logger.warning("'algorithm.%s' has no effect: it goes on from its learned value.", key)


def _refuse_other_networks(checkpoint: Checkpoint, settings: LearningSettings, path: Path) -> None:
    both = checkpoint.settings, settings
    old, new = (dotted(each.model_dump(mode="json").items()) for each in both)
    keys = [*_STRUCTURE, *["attention_size"] * (settings.name == "poca")]
    for sensor in checkpoint.spec.sensors:
        keys += _STRUCTURE_BY_ROLE.get(sensor.role, ())
    for key in keys:
        before, now = old.get(key, "unset"), new.get(key, "unset")
        if before != now:
            raise InputError(
                f"{path} was trained with algorithm.{key} {before}, and this run has {now}. "
                f"Saved weights only fit the network that they were trained in. Set "
                f"algorithm.{key} back to {before}, or start a new run without them."
            )


def _settings_of(checkpoint: Checkpoint, path: Path) -> RunSettings | None:
    """Those of its run. None for one of format 4 that stands alone."""
    configuration = path.parent.parent / CONFIGURATION
    try:
        copy = checkpoint.settings_files.get(CONFIGURATION)
        return load_settings(read_stored_config(configuration, copy))
    except InputError:
        return None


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


def _warn_of_other_roles(checkpoint: Checkpoint, spec: Spec, path: Path) -> None:
    for old, new in zip(checkpoint.spec.sensors, spec.sensors, strict=True):
        if old.role != new.role:
            logger.warning(
                "The sensor '%s' has the role '%s', but the weights in %s read it as '%s', and "
                "go on doing so. To change that, train afresh.",
                *(new.name, new.role, path, old.role),
            )

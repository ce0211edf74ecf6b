"""The checkpoints that ``--resume`` goes on from, and whether they fit the scene and settings."""

import dataclasses
import logging
from pathlib import Path

from unity_rl.algorithms.base import Algorithm
from unity_rl.errors import InputError
from unity_rl.runner import converting
from unity_rl.runner.context import RunContext
from unity_rl.runner.curriculum import describe_lessons
from unity_rl.runner.selection import load_latest, select_checkpoints
from unity_rl.settings.algorithms import LearningSettings
from unity_rl.settings.run import RunSettings
from unity_rl.settings.yaml_text import dotted
from unity_rl.storage import mlagents
from unity_rl.storage.checkpoints import Checkpoint
from unity_rl.storage.folder import model_path, safe_name
from unity_rl.storage.ranking import set_aside_later_than
from unity_rl.storage.run_settings import led_by_mlagents
from unity_rl.types import Spec

# Weights mean something else, or have another shape, when any of these differs.
_STRUCTURE = (
    "name",
    "architecture",
    "hidden_sizes",
    "activation",
    "visual_encoder",
    "layer_norm",
    "actor_layer_norm",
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

_SECONDS_TO_COPY = 10  # files that were copied together have about the same age

logger = logging.getLogger(__name__)


class ResumedCheckpoints:
    """They are checked against the settings before any player is launched."""

    def __init__(self, context: RunContext) -> None:
        settings, folder = context.settings, context.folder
        self.stored: dict[str, Checkpoint] = {}  # of resumed behaviours that have yet to appear
        self._settings = settings
        self._folder = folder
        self._paths: dict[str, Path] = {}
        self._of_mlagents: dict[str, mlagents.MLAgentsCheckpoint] = {}
        latest = load_latest(folder.path) if folder.resumed else {}
        for each in led_by_mlagents(folder.path) if folder.resumed else ():
            latest = {path: own for path, own in latest.items() if path.parent != each}
            saved = self._of_mlagents[each.name] = mlagents.read_latest(each)
            latest[saved.path] = _outline(saved, context)
        for path, checkpoint in latest.items():
            name = checkpoint.behavior
            refuse_other_networks(checkpoint, settings.for_behavior(name).algorithm, path)
            self.stored[name], self._paths[name] = checkpoint, path
            folder.adopt(name, path.parent)

    def resumed(self, name: str, spec: Spec) -> tuple[Checkpoint, Spec] | None:
        """With the scene's spec as those weights read it."""
        if (checkpoint := self.stored.get(name)) is None:
            if self._folder.resumed:
                logger.warning("The run holds no checkpoint of '%s', so it starts at step 0.", name)
            return None
        if saved := self._of_mlagents.get(name):
            checkpoint = dataclasses.replace(checkpoint, spec=converting.spec_of(saved, spec))
        return checkpoint, _matched_spec(name, spec, checkpoint, self._paths[name], self._settings)

    def whole(self, name: str, algorithm: Algorithm) -> Checkpoint | None:
        """One of mlagents-learn's gets its weights by way of the behaviour's new algorithm."""
        if saved := self._of_mlagents.get(name):
            self.stored[name] = converting.completed(self.stored[name], saved, algorithm)
        return self.stored.get(name)

    def shipped(self, name: str) -> Checkpoint:
        """Of a resumed behaviour."""
        if name in self._of_mlagents:
            return self.stored[name]
        selections = select_checkpoints(self._folder.path, None)
        (selection,) = (each for each in selections if each.checkpoint.behavior == name)
        logger.info("'%s' plays %s.", name, selection.path.name)
        return selection.checkpoint

    def commit(self, name: str) -> Path | None:
        """The behaviour is going ahead from its checkpoint. Returns its path, if it is ours."""
        path, checkpoint = self._paths[name], self.stored.pop(name)
        if self._of_mlagents.pop(name, None):
            elo = checkpoint.self_play.get("elo")
            logger.info(
                "Resuming '%s' from %s, which mlagents-learn saved at step %s%s.",
                *(name, path.name, f"{checkpoint.steps:,}"),
                "" if elo is None else f" with an Elo of {elo:.0f}",
            )
            return None
        logger.info("Resuming '%s' from %s.", name, path.name)
        for other in mlagents.checkpoint_paths(path.parent)[:1]:
            if other.stat().st_mtime > path.stat().st_mtime + _SECONDS_TO_COPY:
                logger.warning(
                    "mlagents-learn has saved %s since, but at no later step. That file stays as "
                    "it is. To go on from it, give it to --initialize-from in a new run.",
                    other,
                )
        set_aside_later_than(path)
        return path

    def refuse_other_scene(self, name: str, scene: dict[str, Spec]) -> None:
        """A scene with none of the run's behaviours is the wrong one, more likely than not."""
        is_new = not (self._folder.path / safe_name(name)).is_dir()
        if is_new and self._folder.holds_earlier_run and self.stored.keys().isdisjoint(scene):
            for known, checkpoint in self.stored.items():
                trained = "" if known in self._of_mlagents else f", with {checkpoint.spec}"
                raise InputError(
                    f"The run trained '{known}'{trained}, and this scene has "
                    f"'{name}', with {scene[name]}. Resume in the same scene, or start a new run "
                    "from its weights with --initialize-from."
                )

    def refuse_model_without_checkpoint(self, name: str) -> None:
        model = model_path(self._folder.behavior_path(name))
        if self._folder.resumed and name not in self.stored and model.exists():
            raise InputError(
                f"'{name}' has a model, {model}, and no checkpoint to resume from. Starting again "
                "would replace that model with an untrained one. Put its checkpoints back, move "
                "the model away, or choose another --run-id. 'unity-rl eval' can play it."
            )


def _outline(saved: mlagents.MLAgentsCheckpoint, context: RunContext) -> Checkpoint:
    """With the lessons and the Elo that its run had reached."""
    own, parameters = (
        context.settings.for_behavior(saved.behavior),
        context.settings.environment_parameters,
    )
    lessons, elo = converting.reached(saved)
    unknown = [
        f"the lesson of '{n}'" for n, p in parameters.items() if p.curriculum and n not in lessons
    ]
    unknown += [f"the Elo of '{saved.behavior}'"] * bool(own.self_play and elo is None)
    if unknown:
        logger.warning(
            "mlagents-learn left no record of %s, so that starts afresh.", " or ".join(unknown)
        )
    if saved.path.with_name("last_replay_buffer.hdf5").exists():
        logger.info("The replay buffer that mlagents-learn saved is not read, so it fills again.")
    return dataclasses.replace(
        converting.outline(saved, own.algorithm),
        curriculum=describe_lessons(parameters, lessons) | {"returns": {}},
        self_play={"elo": elo} if own.self_play and elo is not None else {},
        game=context.game,
    )


def _matched_spec(
    name: str, spec: Spec, checkpoint: Checkpoint, path: Path, settings: RunSettings
) -> Spec:
    order = spec.sensor_order(checkpoint.spec, settings.renamed_sensors)
    if order is None:
        raise InputError(
            f"{path} was trained with {checkpoint.spec}, but '{name}' in this scene has "
            f"{spec}. Use the scene that it was trained on, or start a new run that keeps what "
            "still fits, with --initialize-from and another --run-id."
        )
    spec = spec.in_order(order)
    if spec.sensor_places != checkpoint.spec.sensor_places:
        logger.info(
            "The sensors of '%s' come in another order now. Each is read as it was in "
            "training, and the new model suits this build.",
            name,
        )
    _warn_of_other_roles(checkpoint, spec, path)
    warn_of_starting_values(checkpoint, settings.for_behavior(name).algorithm)
    return spec.read_as(checkpoint.spec)


def warn_of_starting_values(checkpoint: Checkpoint, settings: LearningSettings) -> None:
    key = "temperature" if getattr(settings, "learn_temperature", False) else "initial_deviation"
    if getattr(settings, key, None) != getattr(checkpoint.settings, key, None):
        logger.warning(
            "'algorithm.%s' has no effect: it only sets a starting value, and training goes on "
            "from the value that was learned.",
            key,
        )


def refuse_other_networks(checkpoint: Checkpoint, settings: LearningSettings, path: Path) -> None:
    if checkpoint.settings.encoder != settings.encoder:
        raise InputError(
            f"{path} was trained with another encoder than this run's settings give under "
            "'encoders'. Put those back as the run wrote them, or start a new run."
        )
    both = checkpoint.settings, settings
    old, new = (dotted(each.model_dump(mode="json").items()) for each in both)
    keys = [*_STRUCTURE, *["attention_size"] * (settings.name == "poca")]
    for sensor in checkpoint.spec.sensors:
        keys += _STRUCTURE_BY_ROLE.get(sensor.role, ())
    if settings.architecture == "mlagents":  # whose attention has widths of its own
        keys = [key for key in keys if key != "attention_size"]
    for key in keys:
        before, now = old.get(key, "unset"), new.get(key, "unset")
        if before != now:
            raise InputError(
                f"{path} was trained with algorithm.{key} {before}, and this run has {now}. "
                "Saved weights only fit the network that they were trained in. Set "
                f"algorithm.{key} back to {before}, or start a new run without them."
            )


def _warn_of_other_roles(checkpoint: Checkpoint, spec: Spec, path: Path) -> None:
    for old, new in zip(checkpoint.spec.sensors, spec.sensors, strict=True):
        if old.role != new.role:
            logger.warning(
                "The sensor '%s' has the role '%s', but the weights in %s read it as '%s', and "
                "go on doing so. To change that, train afresh.",
                *(new.name, new.role, path, old.role),
            )

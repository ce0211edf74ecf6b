"""Making a trainer for each behaviour as it appears.

It starts afresh, resumes from its own last checkpoint, or takes the weights of another run.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unity_rl.algorithms.base import Algorithm, Context
from unity_rl.algorithms.off_policy import OffPolicyAlgorithm
from unity_rl.algorithms.registry import choose_algorithm
from unity_rl.buffers.capacity import MemoryBudget
from unity_rl.errors import InputError
from unity_rl.onnx_export.packages import unsupported
from unity_rl.runner import hardware
from unity_rl.runner.context import RunContext
from unity_rl.runner.selection import load_latest, select_checkpoints
from unity_rl.runner.trainer import BehaviorTrainer, Callback, InferenceRunner, summarize_stored
from unity_rl.settings.algorithms import LearningSettings, OffPolicySettings, WarmupSettings
from unity_rl.settings.explaining import nearest
from unity_rl.settings.loading import dotted
from unity_rl.settings.resolving import refuse_misspelt_behavior, warn_of_unused_in_scene
from unity_rl.settings.run import RunSettings
from unity_rl.storage.checkpoints import Checkpoint, copied_folders, load_checkpoint
from unity_rl.storage.folder import CONFIGURATION, INITIAL, RunFolder, model_path, safe_name
from unity_rl.storage.ranking import set_aside_later_than
from unity_rl.storage.run_settings import stored_settings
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


class TrainerFactory:
    def __init__(self, context: RunContext, device: torch.device) -> None:
        """Checkpoints that cannot be used are refused here."""
        settings, folder = context.settings, context.folder
        self.trainers: dict[str, BehaviorTrainer] = {}
        self._context = context
        self._settings = settings
        self._pool = context.pool
        self._is_inference = context.options.inference
        self._device = device
        self._budget = MemoryBudget(settings.per_behavior, settings.mlagents_logs)
        self._most_threads = hardware.thread_limit()
        self._checkpoints = InitialCheckpoints(settings, folder)
        self.to_resume = self._checkpoints.stored  # of the behaviours that have yet to appear
        context.curriculum.load(each.curriculum for each in self.to_resume.values())
        if not folder.holds_earlier_run:
            folder.begin()

    def add(self, name: str, spec: Spec, callbacks: Sequence[Callback]) -> BehaviorTrainer:
        checkpoints, settings, folder = self._checkpoints, self._settings, self._context.folder
        curriculum = self._context.curriculum
        for each in self._pool.specs:  # all at once, before any has saved or overwritten a thing
            self._refuse_if_unlisted(each)
            is_under_way = each in checkpoints.stored or each in self.trainers
            if not is_under_way:
                known = [*self._pool.specs, *checkpoints.stored]
                refuse_misspelt_behavior(each, known, settings.per_behavior, curriculum.watched)
        checkpoints.refuse_other_scene(name, self._pool.specs)
        for each in self._pool.specs.keys() - self.trainers.keys():
            checkpoints.refuse_model_without_checkpoint(each)
        source, spec = (
            checkpoints.resumed(name, spec) or checkpoints.warm_start(name, spec) or (None, spec)
        )
        resumed = checkpoints.stored.get(name)
        if settings.renamed_sensors and not (source or folder.resumed):
            logger.warning(
                "'renamed_sensors' has no effect on '%s': it has no earlier weights.", name
            )
        algorithm = self._make_algorithm(name, spec)
        if source and not resumed:
            algorithm.load_weights(source.algorithm)

        only_plays = self._is_inference and folder.resumed
        if folder.holds_earlier_run and not only_plays:  # and only once a run can go ahead
            spared = () if folder.resumed else copied_folders(folder.path)
            folder.begin(spared, checkpoints.source_paths)
        if self._is_inference and resumed:
            source = checkpoints.shipped(name)
        path = checkpoints.commit(name) if resumed else None
        if self._is_inference:
            if source:
                algorithm.load_weights(source.algorithm)
            else:
                logger.warning("'%s' plays untrained. Add --resume or --initialize-from.", name)
            runner = self.trainers[name] = InferenceRunner(
                name, algorithm, settings, folder, curriculum=curriculum, callbacks=callbacks
            )
            runner.max_steps = self._context.options.inference_steps
            return runner
        trainer = self.trainers[name] = BehaviorTrainer(
            name,
            algorithm,
            settings,
            folder,
            resumed,
            resumed_path=path,
            curriculum=curriculum,
            game=self._context.game,
            callbacks=callbacks,
        )
        if reason := unsupported(spec, algorithm.policy.memory is not None):
            logger.warning("'%s' will train, but it cannot be exported as it is. %s", name, reason)
        if trainer.settings.initialize_from and isinstance(algorithm, OffPolicyAlgorithm):
            algorithm.warmup.remaining = 0  # the given policy fills replay better than chance
        if trainer.finished or trainer.solved:
            logger.warning(
                "'%s' is already done, at %s steps. To train on, raise max_steps, its target or "
                "evaluation.patience, whichever ended it.",
                *(name, f"{trainer.steps:,}"),
            )
        return trainer

    @property
    def awaited(self) -> list[str]:
        """Resumed behaviours that have steps left to take, and have yet to appear."""
        stored = self.to_resume
        limits = {name: self._settings.for_behavior(name).max_steps for name in stored}
        return [name for name, limit in limits.items() if stored[name].steps < limit]

    def summaries(self) -> dict[str, dict[str, Any]]:
        return {name: trainer.summary() for name, trainer in self.trainers.items()} | {
            name: summarize_stored(checkpoint) for name, checkpoint in self.to_resume.items()
        }

    def warn_of_untrained(self) -> None:
        for name in self.awaited:
            logger.warning("'%s' did not appear this time, so it was not trained further.", name)
        for name, trainer in self.trainers.items():
            if trainer.learns and not trainer.has_learned:
                logger.warning("'%s' got no update, so it is untrained. Raise max_steps.", name)

    def warn_of_absent_behaviors(self) -> None:
        listed, watched = self._settings.per_behavior, self._context.curriculum.watched
        for subject, names in ("The config lists", listed), ("A curriculum waits for", watched):
            absent = [name for name in names if name not in self._pool.specs]
            if absent and self.trainers:
                logger.warning(
                    "%s %s, which never appeared. The scene had: %s.",
                    *(subject, ", ".join(map(repr, absent)), ", ".join(self._pool.specs)),
                )

    def _refuse_if_unlisted(self, name: str) -> None:
        listed = self._settings.per_behavior
        if name in listed or not self._settings.listed_behaviors_only:
            return
        spare = [each for each in listed if each not in self._pool.specs]
        guess = f" Is '{nearest(name, spare)}' meant to be '{name}'?" if spare else ""
        raise InputError(
            f"The config has no settings for the behaviour '{name}'. The scene has "
            f"{', '.join(map(repr, self._pool.specs))}, and the config lists "
            f"{', '.join(map(repr, listed)) or 'none'}.{guess} List it, or add default_settings "
            "(in our format, set listed_behaviors_only to false)."
        )

    def _make_algorithm(self, name: str, spec: Spec) -> Algorithm:
        settings = self._settings
        own = settings.for_behavior(name)
        absent = settings.per_behavior.keys() - self._pool.specs.keys()
        if absent and name not in settings.per_behavior:
            logger.warning(
                "'%s' takes the run's settings, since the config does not list it. It does "
                "list '%s', which has not appeared.",
                *(name, nearest(name, sorted(absent))),
            )
        algorithm_type = choose_algorithm(own.algorithm.name, name, spec)
        seeds = np.random.SeedSequence([settings.seed or 0, len(self.trainers)]).generate_state(3)
        replay_seed, warmup_seed, noise_seed = seeds.tolist()
        algorithm_context = Context(
            *(spec, self._device, own.max_steps),
            replay_seed=replay_seed,
            warmup_seed=warmup_seed,
            noise_seed=noise_seed,
            budget=None if self._is_inference else self._budget,
            mlagents_logs=settings.mlagents_logs,
            tape=hardware.choose_tape(settings, name, spec, self._device),
            recordings=self._context.recordings,
            behavior=name,
        )
        needed = _for_playing(own.algorithm) if self._is_inference else own.algorithm
        algorithm = algorithm_type(algorithm_context, needed)
        warn_of_unused_in_scene(settings, name, spec)
        if settings.threads is None:
            work = own.algorithm.batch_size * hardware.largest_product(algorithm.policy, spec)
            wanted = hardware.choose_threads(
                hardware.usable_cores(), self._pool.process_count, work
            )
            torch.set_num_threads(max(min(wanted, self._most_threads), torch.get_num_threads()))
        if self._is_inference:
            logger.info("Playing '%s' without learning: %s.", name, spec)
            return algorithm
        threads = torch.get_num_threads()
        place = str(self._device)
        if self._device.type == "cpu":
            place = f"the CPU with {threads} thread{'s' * (threads > 1)}"
        logger.info(
            "Training '%s' with %s on %s: %s.", name, own.algorithm.name.upper(), place, spec
        )
        return algorithm


class InitialCheckpoints:
    """Those that a run starts from. They are checked against the settings before any player
    is launched."""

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

    def refuse_other_scene(self, name: str, scene: dict[str, Spec]) -> None:
        """A scene with none of the run's behaviours is the wrong one, more likely than not."""
        is_new = not (self._folder.path / safe_name(name)).is_dir()
        if is_new and self._folder.holds_earlier_run and self.stored.keys().isdisjoint(scene):
            for known, checkpoint in self.stored.items():
                raise InputError(
                    f"The run trained '{known}', with {checkpoint.spec}, and this scene has "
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

    def warm_start(self, name: str, spec: Spec) -> tuple[Checkpoint, Spec] | None:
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
        _refuse_other_networks(found[path], own.algorithm, path)
        spec = self._matched(name, spec, found[path], path)
        trained = stored_settings(path.parent.parent, found[path].settings_files.get(CONFIGURATION))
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


def _for_playing(settings: LearningSettings) -> LearningSettings:
    """Without the parts that only learning uses, so that their files need not be there."""
    off: dict[str, Any] = dict.fromkeys([*settings.signals, *settings.recordings])
    if isinstance(settings, OffPolicySettings):
        off |= {"warmup": WarmupSettings(), "replay_size": 2 * settings.batch_size}
    return settings.model_copy(update=off)


def _warn_of_starting_values(checkpoint: Checkpoint, settings: LearningSettings) -> None:
    key = "temperature" if getattr(settings, "learn_temperature", False) else "initial_deviation"
    if getattr(settings, key, None) != getattr(checkpoint.settings, key, None):
        logger.warning(
            "'algorithm.%s' has no effect: it only sets a starting value, and training goes on "
            "from the value that was learned.",
            key,
        )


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
                "Saved weights only fit the network that they were trained in. Set "
                f"algorithm.{key} back to {before}, or start a new run without them."
            )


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

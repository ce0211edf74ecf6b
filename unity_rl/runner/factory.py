"""Making a trainer for each behaviour as it appears.

It starts afresh, resumes from its own last checkpoint, or takes the weights of another run.
"""

import logging
from collections.abc import Sequence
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
from unity_rl.runner.auto import AutoChooser
from unity_rl.runner.context import RunContext
from unity_rl.runner.devices import DeviceChooser
from unity_rl.runner.encoders import OwnEncoders
from unity_rl.runner.resuming import ResumedCheckpoints
from unity_rl.runner.trainer import BehaviorTrainer, Callback, InferenceRunner, summarize_stored
from unity_rl.runner.warm_start import WarmStarts
from unity_rl.settings.algorithms import LearningSettings, OffPolicySettings, WarmupSettings
from unity_rl.settings.explaining import nearest
from unity_rl.settings.resolving import refuse_misspelt_behavior, warn_of_unused_in_scene
from unity_rl.storage.checkpoints import copied_folders
from unity_rl.storage.run_settings import store_changed_settings
from unity_rl.types import Spec, Steps

logger = logging.getLogger(__name__)


class TrainerFactory:
    def __init__(self, context: RunContext) -> None:
        """Checkpoints that cannot be used are refused here."""
        settings, folder = context.settings, context.folder
        self.trainers: dict[str, BehaviorTrainer] = {}
        self._context = context
        self._given_weights: set[str] = set()  # behaviours that started from a checkpoint
        self._settings = settings
        self._pool = context.pool
        self._is_inference = context.options.inference
        self.devices = DeviceChooser(settings, lambda: store_changed_settings(settings, folder))
        self._budget = MemoryBudget(settings.per_behavior)
        self._most_threads = hardware.thread_limit()
        self._checkpoints = ResumedCheckpoints(context)
        self.warm_starts = WarmStarts(context, self._checkpoints.stored)
        self.auto = AutoChooser(context, self.warm_starts.trained_settings)
        self._encoders = OwnEncoders(context)
        self.to_resume = self._checkpoints.stored  # of the behaviours that have yet to appear
        context.curriculum.load(each.curriculum for each in self.to_resume.values())
        if not folder.holds_earlier_run:
            folder.begin()

    def check_scene(self, name: str) -> None:
        """Whether it suits the config and the run, now that this behaviour has appeared."""
        checkpoints, settings = self._checkpoints, self._settings
        curriculum = self._context.curriculum
        for each in self._pool.specs:  # all at once, before any has saved or overwritten a thing
            self._refuse_if_unlisted(each)
            is_under_way = each in checkpoints.stored or each in self.trainers
            if not is_under_way:
                known = [*self._pool.specs, *checkpoints.stored]
                refuse_misspelt_behavior(each, known, settings.per_behavior, curriculum.watched)
                self._encoders.trace(each, self._pool.specs[each])
        checkpoints.refuse_other_scene(name, self._pool.specs)
        for each in self._pool.specs.keys() - self.trainers.keys():
            checkpoints.refuse_model_without_checkpoint(each)

    def add(
        self, name: str, spec: Spec, first: Steps | None, callbacks: Sequence[Callback]
    ) -> BehaviorTrainer:
        """``first`` are its first steps, unless they are on another machine."""
        checkpoints, settings, folder = self._checkpoints, self._settings, self._context.folder
        curriculum = self._context.curriculum
        self.check_scene(name)
        self.auto.choose(name, spec)
        source, spec = checkpoints.resumed(name, spec) or (None, spec)
        if start := None if source else self.warm_starts.find(name, spec):
            source, spec = start.checkpoint, start.spec
        if settings.renamed_sensors and not (source or folder.resumed):
            logger.warning(
                "'renamed_sensors' has no effect on '%s': it has no earlier weights.", name
            )
        encoder_weights = self._encoders.choose(name, spec, source)
        algorithm, kernels = self._make_algorithm(name, spec, first, encoder_weights)
        resumed = checkpoints.whole(name, algorithm)
        if start:
            self.warm_starts.load(name, start, algorithm)
        self.warm_starts.correct_guesses(name, self.trainers)

        only_plays = self._is_inference and folder.resumed
        if folder.holds_earlier_run and not only_plays:  # and only once a run can go ahead
            spared = () if folder.resumed else copied_folders(folder.path)
            folder.begin(spared, self.warm_starts.source_paths)
        if self._is_inference and resumed:
            algorithm.load_weights(checkpoints.shipped(name).algorithm)
        path = checkpoints.commit(name) if resumed else None
        if self._is_inference:
            if not source:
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
            kernels=kernels,
            callbacks=callbacks,
        )
        if reason := unsupported(spec, algorithm.policy.memory is not None):
            logger.warning("'%s' will train, but it cannot be exported as it is. %s", name, reason)
        if source:
            self._given_weights.add(name)
            if trainer.settings.initialize_from and isinstance(algorithm, OffPolicyAlgorithm):
                algorithm.warmup.remaining = 0  # the given policy fills replay better than chance
        if trainer.is_frozen:
            weights = "its saved weights" if source else "the random weights that it starts with"
            logger.info("'%s' is frozen, so it keeps %s.", name, weights)
            if name in curriculum.watched:
                logger.warning("A curriculum goes by '%s', whose steps no longer count.", name)
        elif trainer.finished or trainer.solved:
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
        settings = {name: self._settings.for_behavior(name) for name in stored}
        return [
            name
            for name, own in settings.items()
            if stored[name].steps < own.max_steps and not own.is_frozen
        ]

    def summaries(self) -> dict[str, dict[str, Any]]:
        if self.warm_starts.is_refused:  # so that the folder does not block another attempt
            return {}
        return {name: trainer.summary() for name, trainer in self.trainers.items()} | {
            name: summarize_stored(checkpoint) for name, checkpoint in self.to_resume.items()
        }

    def warn_of_untrained(self) -> None:
        for name in self.awaited:
            logger.warning("'%s' did not appear this time, so it was not trained further.", name)
        for name, trainer in self.trainers.items():
            if trainer.learns and not (trainer.has_learned or trainer.is_frozen):
                is_warm = name in self._given_weights
                result = "it keeps its starting weights" if is_warm else "it is untrained"
                logger.warning("'%s' got no update, so %s. Raise max_steps.", name, result)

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

    def _make_algorithm(
        self,
        name: str,
        spec: Spec,
        first: Steps | None,
        encoder_weights: dict[str, torch.Tensor] | None,
    ) -> tuple[Algorithm, hardware.UpdateKernels]:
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

        def make(
            learning: LearningSettings, device: torch.device, budget: MemoryBudget | None
        ) -> tuple[Algorithm, hardware.UpdateKernels]:
            context = Context(
                *(spec, device, own.max_steps or 1),
                replay_seed=replay_seed,
                warmup_seed=warmup_seed,
                noise_seed=noise_seed,
                budget=budget,
                mlagents_logs=settings.mlagents_logs,
                tape=hardware.choose_tape(settings, name, spec, device),
                recordings=self._context.recordings,
                behavior=name,
                encoder_weights=encoder_weights,
            )
            algorithm = algorithm_type(context, learning)
            return algorithm, self._choose_kernels(algorithm)

        learns = not (self._is_inference or own.is_frozen)
        device = self.devices.choose(
            name, spec, learns, first, lambda trial, on: make(trial, on, MemoryBudget())
        )
        needed = _for_playing(own.algorithm) if self._is_inference else own.algorithm
        algorithm, kernels = make(needed, device, None if self._is_inference else self._budget)
        warn_of_unused_in_scene(settings, name, spec)
        if not learns:
            logger.info("Playing '%s' without learning: %s.", name, spec)
            return algorithm, kernels
        threads = max(torch.get_num_threads(), kernels.threads)
        place = str(device)
        if device.type == "cpu":
            place = f"the CPU with {threads} thread{'s' * (threads > 1)}"
        logger.info(
            "Training '%s' with %s on %s: %s.", name, own.algorithm.name.upper(), place, spec
        )
        return algorithm, kernels

    def _choose_kernels(self, algorithm: Algorithm) -> hardware.UpdateKernels:
        """This also raises the threads that torch has between updates."""
        policy, threads = algorithm.policy, 1
        product = hardware.largest_product(policy, algorithm.context.spec)
        work = algorithm.settings.batch_size * product
        if self._settings.threads is None:
            cores, players = hardware.usable_cores(), self._pool.process_count
            beside_players = min(hardware.choose_threads(cores, players, work), self._most_threads)
            torch.set_num_threads(max(beside_players, torch.get_num_threads()))
            if algorithm.on_policy:  # the players have nothing to do until its update ends
                threads = min(hardware.choose_threads(cores, 0, work), self._most_threads)
        is_on_cpu = algorithm.context.device.type == "cpu"
        onednn = is_on_cpu and hardware.choose_onednn(work, bool(policy.memory))
        return hardware.UpdateKernels(threads, onednn)


def _for_playing(settings: LearningSettings) -> LearningSettings:
    """Without the parts that only learning uses, so that their files need not be there."""
    off: dict[str, Any] = dict.fromkeys([*settings.signals, *settings.recordings])
    if isinstance(settings, OffPolicySettings):
        off |= {"warmup": WarmupSettings(), "replay_size": 2 * settings.batch_size}
    return settings.model_copy(update=off)

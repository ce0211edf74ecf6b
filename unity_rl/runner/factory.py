"""Setting up a learner for each behaviour as it appears."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from unity_rl.algorithms.base import Algorithm, Context
from unity_rl.algorithms.off_policy import OffPolicyAlgorithm
from unity_rl.algorithms.registry import choose_algorithm
from unity_rl.buffers.capacity import MemoryBudget
from unity_rl.errors import InputError
from unity_rl.onnx_export.packages import unsupported
from unity_rl.pools.base import Workers
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.runner import hardware
from unity_rl.runner.context import RunContext
from unity_rl.runner.curriculum import Curriculum
from unity_rl.runner.hardware import choose_tape
from unity_rl.runner.resume import InitialCheckpoints
from unity_rl.runner.trainer import BehaviorTrainer, InferenceRunner, summarize_stored
from unity_rl.settings.algorithms import LearningSettings, OffPolicySettings, WarmupSettings
from unity_rl.settings.explaining import nearest
from unity_rl.settings.resolving import refuse_misspelt_behavior, unused_in_scene
from unity_rl.settings.run import RunSettings
from unity_rl.storage.checkpoints import Checkpoint, copied_folders
from unity_rl.storage.folder import RunFolder
from unity_rl.types import Spec

logger = logging.getLogger(__name__)


class TrainerFactory:
    def __init__(
        self,
        settings: RunSettings,
        pool: Workers,
        folder: RunFolder,
        device: torch.device,
        settings_files: Mapping[str, str],
        occasion: RunContext,
        recordings: Recordings,
        game: str | None,
    ) -> None:
        self.learners: dict[str, BehaviorTrainer] = {}
        self.curriculum = Curriculum(settings.environment_parameters)
        self._game = game
        self._budget = MemoryBudget(settings.per_behavior, settings.mlagents_logs)
        self._occasion = occasion
        self._recordings = recordings
        self._settings = settings
        self._pool = pool
        self._folder = folder
        self._device = device
        self._settings_files = settings_files
        self._origins: InitialCheckpoints | None = None
        self._most_threads = hardware.thread_limit()

    def prepare(self) -> list[Checkpoint]:
        """Call once the folder is claimed. Returns the checkpoints that are resumed."""
        self._origins = InitialCheckpoints(self._settings, self._folder)
        self.curriculum.load(each.curriculum for each in self._origins.stored.values())
        if not self._folder.holds_earlier_run:
            self._folder.begin(self._settings_files)
        return list(self._origins.stored.values())

    def add(self, name: str, spec: Spec) -> BehaviorTrainer:
        origins, settings = self._origins, self._settings
        assert origins is not None
        for each in self._pool.specs:  # all at once, before any has saved or overwritten a thing
            self._refuse_if_unlisted(each)
            if each not in origins.stored and each not in self.learners:  # what has begun goes on
                known = [*self._pool.specs, *origins.stored]
                refuse_misspelt_behavior(
                    each, known, settings.per_behavior, self.curriculum.watched
                )
        origins.refuse_stranger(name, self._pool.specs)
        for each in self._pool.specs.keys() - self.learners.keys():
            origins.refuse_lone_model(each)
        source, spec = origins.resumed(name, spec) or origins.initial(name, spec) or (None, spec)
        resumed = origins.stored.get(name)
        initial = None if resumed else source
        if settings.renamed_sensors and not (source or self._folder.resumed):
            logger.warning(
                "'renamed_sensors' has no effect on '%s': it has no earlier weights.", name
            )
        algorithm = self._make_algorithm(name, spec)
        if initial:
            algorithm.load_weights(initial.algorithm)

        only_visits = self._occasion.inference and self._folder.resumed
        if self._folder.holds_earlier_run and not only_visits:  # and only once a run can go ahead
            spared = () if self._folder.resumed else copied_folders(self._folder.path)
            self._folder.begin(self._settings_files, spared, origins.source_paths)
        if self._occasion.inference and resumed:
            source = origins.shipped(name)
        path = origins.commit(name) if resumed else None
        if self._occasion.inference:
            return self._add_performer(name, algorithm, source)
        folder = self._folder
        learner = BehaviorTrainer(
            name, algorithm, settings, folder, resumed, self.curriculum, self._game
        )
        if reason := unsupported(spec, algorithm.policy.memory is not None):
            logger.warning("'%s' will train, but it cannot be exported as it is. %s", name, reason)
        learner.last_saved = path
        if learner.own.initialize_from and isinstance(algorithm, OffPolicyAlgorithm):
            algorithm.warmup.remaining = 0  # the given policy fills replay better than chance
        if learner.finished or learner.solved:
            logger.warning(
                "'%s' is already done, at %s steps. To train on, raise max_steps, its target or "
                "evaluation.patience, whichever ended it.",
                *(name, f"{learner.steps:,}"),
            )
        self.learners[name] = learner
        return learner

    @property
    def awaited(self) -> list[str]:
        """Resumed behaviours that have steps left to take, and have yet to appear."""
        stored = self._origins.stored if self._origins else {}
        limits = {name: self._settings.for_behavior(name).max_steps for name in stored}
        return [name for name, limit in limits.items() if stored[name].steps < limit]

    def summaries(self) -> dict[str, dict[str, Any]]:
        absent = self._origins.stored if self._origins else {}
        return {name: learner.summary() for name, learner in self.learners.items()} | {
            name: summarize_stored(checkpoint) for name, checkpoint in absent.items()
        }

    def warn_of_idle_settings(self) -> None:
        for name in self.awaited:
            logger.warning("'%s' did not appear this time, so it was not trained further.", name)
        for name, learner in self.learners.items():
            if learner.learns and not learner.has_learned:
                logger.warning("'%s' got no update, so it is untrained. Raise max_steps.", name)

    def warn_of_absentees(self) -> None:
        lists = {"The config lists": self._settings.per_behavior}
        for subject, names in (lists | {"A curriculum waits for": self.curriculum.watched}).items():
            absent = [name for name in names if name not in self._pool.specs]
            if absent and self.learners:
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

    def _add_performer(
        self, name: str, algorithm: Algorithm, source: Checkpoint | None
    ) -> BehaviorTrainer:
        if source:
            algorithm.load_weights(source.algorithm)
        else:
            logger.warning("'%s' plays untrained. Add --resume or --initialize-from.", name)
        performer = InferenceRunner(
            name, algorithm, self._settings, self._folder, None, self.curriculum
        )
        performer.max_steps = self._occasion.inference_steps
        self.learners[name] = performer
        return performer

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
        seeds = np.random.SeedSequence([settings.seed or 0, len(self.learners)]).generate_state(3)
        replay_seed, warmup_seed, noise_seed = seeds.tolist()
        tape = choose_tape(settings, name, spec, self._device)
        context = Context(
            *(spec, self._device, own.max_steps),
            replay_seed=replay_seed,
            warmup_seed=warmup_seed,
            noise_seed=noise_seed,
            budget=None if self._occasion.inference else self._budget,
            mlagents_logs=settings.mlagents_logs,
            tape=tape,
            recordings=self._recordings,
            behavior=name,
        )
        needed = _for_playing(own.algorithm) if self._occasion.inference else own.algorithm
        algorithm = algorithm_type(context, needed)
        unused = unused_in_scene(own.algorithm, spec)
        if settings.mlagents_logs:  # such a file's translation sets these, whatever the scene
            unused.pop("attention_size", None)
            unused.pop("initial_deviation", None)
        for key, reason in unused.items():
            logger.warning("'algorithm.%s' has no effect on '%s': %s.", key, name, reason)
        if settings.threads is None:
            work = own.algorithm.batch_size * hardware.largest_product(algorithm.policy, spec)
            wanted = hardware.choose_threads(
                hardware.usable_cores(), self._pool.process_count, work
            )
            torch.set_num_threads(max(min(wanted, self._most_threads), torch.get_num_threads()))
        if self._occasion.inference:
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


def _for_playing(settings: LearningSettings) -> LearningSettings:
    """Without the parts that only learning uses, so that their files need not be there."""
    off: dict[str, Any] = dict.fromkeys([*settings.signals, *settings.recordings])
    if isinstance(settings, OffPolicySettings):
        off |= {"warmup": WarmupSettings(), "replay_size": 2 * settings.batch_size}
    return settings.model_copy(update=off)

"""Setting up a learner for each behaviour as it appears."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unity_rl.algorithms.base import Algorithm, Context
from unity_rl.algorithms.off_policy import OffPolicyAlgorithm
from unity_rl.algorithms.registry import choose_algorithm
from unity_rl.pools.base import EnvPool
from unity_rl.runs import hardware
from unity_rl.runs.learner import Learner, summarize_stored
from unity_rl.runs.origins import Origins
from unity_rl.runs.speed import choose_bf16, choose_compile_point, choose_tape
from unity_rl.settings.explaining import nearest
from unity_rl.settings.run import RunSettings
from unity_rl.settings.scene import unused_in_scene
from unity_rl.steps import Spec
from unity_rl.storage.checkpoints import copied_folders
from unity_rl.storage.folder import RunFolder

logger = logging.getLogger(__name__)


class Roster:
    def __init__(
        self,
        settings: RunSettings,
        pool: EnvPool,
        folder: RunFolder,
        device: torch.device,
        begin: Callable[[Collection[Path]], None],
    ) -> None:
        self.learners: dict[str, Learner] = {}
        self._settings = settings
        self._pool = pool
        self._folder = folder
        self._device = device
        self._begin = begin
        self._origins: Origins | None = None

    def prepare(self) -> None:
        """Call once the folder is claimed."""
        self._origins = Origins(self._settings, self._folder)
        if not self._folder.holds_earlier_run:
            self._begin(())

    def add(self, name: str, spec: Spec) -> Learner:
        origins, settings = self._origins, self._settings
        assert origins is not None
        origins.refuse_stranger(name, self._pool.specs)
        resumed = origins.resumed(name, spec)
        initial = None if resumed else origins.initial(name, spec)
        algorithm = self._make_algorithm(name, spec, resumed.steps if resumed else 0)
        if initial:
            algorithm.load_weights(initial.algorithm)

        if self._folder.holds_earlier_run:  # it is changed only for a run that can train
            self._begin(() if self._folder.resumed else copied_folders(self._folder.path))
        path = origins.commit(name) if resumed else None
        learner = Learner(name, algorithm, settings, self._folder.behavior(name), resumed)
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
        for name in self._settings.per_behavior.keys() - self.learners.keys():
            logger.warning(
                "per_behavior lists '%s', which never appeared. The scene had: %s.",
                *(name, ", ".join(self.learners)),
            )
        for name in self.awaited:
            logger.warning("'%s' did not appear this time, so it was not trained further.", name)
        for name, learner in self.learners.items():
            if not learner.algorithm.updates:
                logger.warning("'%s' got no update, so it is untrained. Raise max_steps.", name)

    def _make_algorithm(self, name: str, spec: Spec, steps_done: int) -> Algorithm:
        settings = self._settings
        own = settings.for_behavior(name)
        absent = settings.per_behavior.keys() - self._pool.specs.keys()
        if absent and name not in settings.per_behavior:
            logger.warning(
                "'%s' takes the run's settings, since per_behavior does not list it. It does "
                "list '%s', which has not appeared.",
                *(name, nearest(name, sorted(absent))),
            )
        algorithm_type = choose_algorithm(own.algorithm.name, name, spec)
        seeds = np.random.SeedSequence([settings.seed or 0, len(self.learners)]).generate_state(3)
        replay_seed, warmup_seed, noise_seed = seeds.tolist()
        taken = sum(learner.algorithm.replay_bytes for learner in self.learners.values())
        tape = choose_tape(settings, name, spec, self._device)
        context = Context(
            *(spec, self._device, own.max_steps),
            replay_seed=replay_seed,
            warmup_seed=warmup_seed,
            noise_seed=noise_seed,
            replay_bytes_taken=taken,
            tape=tape,
            compile_from=choose_compile_point(settings, name, tape, self._device, steps_done),
            bf16=choose_bf16(settings, name, self._device),
        )
        algorithm = algorithm_type(context, own.algorithm)
        for key, reason in unused_in_scene(own.algorithm, spec).items():
            logger.warning("'algorithm.%s' has no effect on '%s': %s.", key, name, reason)
        if settings.threads is None:
            work = own.algorithm.batch_size * hardware.largest_product(algorithm.policy, spec)
            wanted = hardware.choose_threads(
                hardware.usable_cores(), self._pool.process_count, work
            )
            torch.set_num_threads(max(wanted, torch.get_num_threads()))
        logger.info(
            "Training '%s' with %s: %s. Device: %s, torch threads: %d, updates: %s%s.",
            *(name, own.algorithm.name.upper(), spec, self._device, torch.get_num_threads()),
            *(
                "compiled" if context.compile_from == 0 else "tape" if tape else "eager",
                " with bf16" if context.bf16 else "",
            ),
        )
        return algorithm

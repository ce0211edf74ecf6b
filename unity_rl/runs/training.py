"""The training loop."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from unity_rl.algorithms.base import Context
from unity_rl.algorithms.registry import choose_algorithm
from unity_rl.errors import DivergedError
from unity_rl.experience.collector import Collector, Controller
from unity_rl.pools.base import EnvPool
from unity_rl.runs import hardware
from unity_rl.runs.folder import RunFolder
from unity_rl.runs.learner import NOISE_FREE_WORKER, Learner
from unity_rl.runs.progress import Progress
from unity_rl.settings.explaining import nearest
from unity_rl.settings.loading import to_yaml
from unity_rl.settings.run import RunSettings
from unity_rl.settings.scene import unused_in_scene
from unity_rl.steps import Spec

# A behaviour that has left the scene must not keep the run going for ever.
ABSENT_EXCHANGES = 5000

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(self, settings: RunSettings, pool: EnvPool, folder: RunFolder) -> None:
        self._settings = settings
        self._pool = pool
        self._folder = folder
        self._device = hardware.choose_device(settings.device)
        self._learners: dict[str, Learner] = {}

    def run(self, check_stop: Callable[[], None], show_progress: bool) -> str:
        """Train, and save however that ends. Returns ``solved`` or ``finished``."""
        settings = self._settings
        if not self._folder.holds_earlier_run:
            self._begin()
        with (
            hardware.torch_configured(settings.threads or 1, settings.seed or 0, self._device),
            contextlib.ExitStack() as self._at_exit,
            Progress(self._learners, show_progress) as progress,
        ):
            calm = NOISE_FREE_WORKER if settings.noise_free_worker else None
            collector = Collector(self._pool, self._add_behavior, settings.max_episode_steps, calm)
            collector.reset()
            last_heard: dict[str, int] = {}
            for exchange in itertools.count():
                for name, experience in collector.collect().items():
                    self._learners[name].learn(experience)
                    last_heard[name] = exchange
                progress.refresh()

                present = [
                    learner
                    for name, learner in self._learners.items()
                    if exchange - last_heard[name] < ABSENT_EXCHANGES
                ]
                if present and all(learner.solved or learner.finished for learner in present):
                    break
                check_stop()
        for name in settings.per_behavior.keys() - self._learners.keys():
            logger.warning(
                "per_behavior lists '%s', which never appeared. The scene had: %s.",
                *(name, ", ".join(self._learners)),
            )
        for name, summary in self.summaries().items():
            if not summary["updates"]:
                logger.warning("'%s' got no update, so it is untrained. Raise max_steps.", name)
        return "solved" if all(learner.solved for learner in present) else "finished"

    def summaries(self) -> dict[str, dict[str, Any]]:
        return {name: learner.summary() for name, learner in self._learners.items()}

    def _begin(self) -> None:
        self._folder.begin(to_yaml(self._settings.to_dict()))

    def _add_behavior(self, name: str, spec: Spec) -> Controller:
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
        seeds = np.random.SeedSequence([settings.seed or 0, len(self._learners)])
        context = Context(spec, self._device, own.max_steps, *seeds.generate_state(3).tolist())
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
            "Training '%s' with %s: %s. Device: %s, torch threads: %d.",
            *(name, own.algorithm.name.upper(), spec, self._device, torch.get_num_threads()),
        )

        if self._folder.holds_earlier_run:  # --force gives it up only for a run that can train
            self._begin()
        learner = Learner(name, spec, algorithm, settings, self._folder.behavior(name))
        self._learners[name] = learner
        self._at_exit.callback(learner.close)
        self._at_exit.push(functools.partial(_save_last, name, learner))
        return algorithm.controller()


def _save_last(
    name: str, learner: Learner, _: object, error: BaseException | None, __: object
) -> None:
    if not (isinstance(error, DivergedError) and error.behavior == name):
        logger.info("Saved %s", learner.save())

"""The training loop."""

import contextlib
import itertools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from unity_rl.algorithms import sac
from unity_rl.experience.collector import Collector, Controller
from unity_rl.experience.warmup import Warmup
from unity_rl.pools.base import EnvPool
from unity_rl.runs import hardware
from unity_rl.runs.folder import RunFolder
from unity_rl.runs.learner import Learner
from unity_rl.runs.progress import Progress
from unity_rl.settings.loading import to_yaml
from unity_rl.settings.run import RunSettings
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
            Progress(self._learners, settings.max_steps, show_progress) as progress,
        ):
            collector = Collector(self._pool, self._add_behavior)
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
        return "solved" if all(learner.solved for learner in present) else "finished"

    def summaries(self) -> dict[str, dict[str, Any]]:
        return {name: learner.summary() for name, learner in self._learners.items()}

    def _begin(self) -> None:
        self._folder.begin(to_yaml(self._settings.model_dump(mode="json")))

    def _add_behavior(self, name: str, spec: Spec) -> Controller:
        settings = self._settings
        sac.check_spec(name, spec)
        seeds = np.random.SeedSequence([settings.seed or 0, len(self._learners)])
        replay_seed, warmup_seed = seeds.generate_state(2).tolist()
        algorithm = sac.Sac(spec, settings.algorithm, self._device, replay_seed)
        if settings.threads is None:
            largest_layer = max(weights.numel() for weights in algorithm.policy.parameters())
            work = settings.algorithm.batch_size * largest_layer
            wanted = hardware.choose_threads(
                hardware.usable_cores(), self._pool.process_count, work
            )
            torch.set_num_threads(max(wanted, torch.get_num_threads()))
        logger.info(
            "Training '%s' with SAC: %s. Device: %s, torch threads: %d.",
            *(name, spec, self._device, torch.get_num_threads()),
        )

        if self._folder.holds_earlier_run:  # --force gives it up only for a run that can train
            self._begin()
        learner = Learner(name, spec, algorithm, settings, self._folder.behavior(name))
        self._learners[name] = learner
        self._at_exit.callback(learner.close)
        self._at_exit.callback(lambda: logger.info("Saved %s", learner.save()))
        warmup = Warmup(settings.algorithm.warmup, warmup_seed)
        return Controller(algorithm.policy, explore=True, warmup=warmup)

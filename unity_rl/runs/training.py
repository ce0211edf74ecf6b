"""The training loop."""

import contextlib
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, cast

from unity_rl.errors import DivergedError, InputError, PausedError
from unity_rl.experience.collector import Collector, Controller, Source
from unity_rl.experience.recordings import Recordings
from unity_rl.experience.sides import Sides, behavior_of
from unity_rl.pools.base import EnvPool, Workers
from unity_rl.runs import hardware
from unity_rl.runs.exporting import export_or_warn
from unity_rl.runs.league import League
from unity_rl.runs.learner import Learner
from unity_rl.runs.occasion import Occasion
from unity_rl.runs.periodic import Evaluator
from unity_rl.runs.playing import ABSENT_EXCHANGES
from unity_rl.runs.progress import Progress
from unity_rl.runs.roster import Roster
from unity_rl.runs.timing import Stopwatch
from unity_rl.settings.run import RunSettings
from unity_rl.steps import Spec
from unity_rl.storage.folder import EVALUATION_LOGS, RunFolder

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        settings: RunSettings,
        pool: Workers,
        folder: RunFolder,
        begin: Callable[[Collection[Path]], None],
        check_stop: Callable[[], None],
        occasion: Occasion,
        recordings: Recordings,
    ) -> None:
        """``begin`` takes the folder over from an earlier run. It is put off as long as can be."""
        self.stopwatch = Stopwatch()
        self.models: dict[str, str] = {}
        self._settings = settings
        self._pool = pool
        self._folder = folder
        self._check_stop = check_stop
        self._device = hardware.choose_device(settings.device)
        self._roster = Roster(settings, pool, folder, self._device, begin, occasion, recordings)
        self._learners = self._roster.learners
        self._curriculum = self._roster.curriculum
        self._occasion = occasion
        logs = folder.path / EVALUATION_LOGS
        self._evaluator = Evaluator(settings, pool, logs, check_stop, occasion.channels)
        sides = Sides(pool, settings.plays_itself) if settings.has_self_play else None
        self._league = League(sides, pool, self._learners, settings.calm_worker) if sides else None
        self._collector = self._make_collector(sides)

    @property
    def restarts(self) -> int:
        return self._pool.restarts + self._evaluator.restarts

    def summaries(self) -> dict[str, dict[str, Any]]:
        return self._roster.summaries()

    def run(self) -> str:
        """Train, then save and export however that ends. Returns ``solved`` or ``finished``."""
        settings = self._settings
        with (
            hardware.torch_configured(settings.threads or 1, settings.seed or 0, self._device),
            contextlib.ExitStack() as self._at_exit,  # runs last to first, whatever fails
            Progress(self._learners, self._occasion.show_progress) as progress,
        ):
            self._at_exit.callback(self._evaluator.close)
            self._at_exit.callback(self._export)
            self._at_exit.callback(self._roster.warn_of_absentees)
            self._prepare()
            self._evaluator.prepare()
            self._pool.set_parameters(self._curriculum.samplers)
            self._collector.reset()
            while True:
                try:
                    present = self._train(progress)
                    break
                except PausedError as pause:
                    self._pause(pause)
        self._roster.warn_of_idle_settings()
        return "solved" if all(learner.solved for learner in present) else "finished"

    def _prepare(self) -> None:
        resumed = self._roster.prepare()
        if self._league:
            self._league.load(checkpoint.self_play for checkpoint in resumed)

    def _make_collector(self, sides: Sides | None) -> Source:
        settings = self._settings
        if self._occasion.ray is None:
            pool, limit = cast(EnvPool, self._pool), settings.max_episode_steps
            return Collector(pool, self._add_behavior, limit, settings.calm_worker, sides)
        from unity_rl.cluster.collector import ClusterCollector
        from unity_rl.cluster.crew import Crew

        assert isinstance(self._pool, Crew)
        return ClusterCollector(self._pool, self._add_behavior, self._learners, settings, sides)

    def _train(self, progress: Progress) -> list[Learner]:
        """Until every behaviour that is still in the scene is done. Returns those."""
        collector, learners, stopwatch = self._collector, self._learners, self.stopwatch
        last_heard: dict[str, float] = {}
        first = collector.exchanges + 1
        # Out of lockstep, an exchange may be with a single player.
        patience = ABSENT_EXCHANGES * (
            1 if self._settings.lockstep else self._pool.process_count or 1
        )
        while True:
            collected = collector.collect()
            exchange = collector.exchanges - first
            if last_heard:  # until then it was start-up
                stopwatch.add(collector.seconds)
            if reported := collector.take_statistics():
                for learner in learners.values():
                    if not learner.finished:
                        learner.reporter.add_statistics(reported)
            last_heard |= dict.fromkeys(map(behavior_of, collected), exchange)
            if self._league:
                collected = self._league.referee(collected, exchange)
            with stopwatch.timing("learning"):
                for name, experience in collected.items():
                    learners[name].learn(experience)
            if self._league and self._league.change_team_if_due():
                collector.reset()
            if self._curriculum.watched and not self._occasion.inference:
                self._follow_curriculum()
            with stopwatch.timing("saving"):
                for name in collected:
                    learners[name].log_and_save()
            if any(learner.evaluation_due for learner in learners.values()):
                self._evaluate()
            progress.refresh()

            present = [
                learner
                for name, learner in learners.items()
                if exchange - last_heard.get(name, 0) < patience
            ]
            is_done = present and all(learner.solved or learner.finished for learner in present)
            if is_done and not (exchange < patience and self._roster.awaited):
                return present
            self._check_stop()

    def _follow_curriculum(self) -> None:
        progress = {name: learner.progress for name, learner in self._learners.items()}
        if met := self._curriculum.advance(progress):
            needs_reset = self._pool.set_parameters(self._curriculum.samplers)
            if needs_reset or any(criteria.require_reset for criteria in met):
                self._collector.reset()

    def _evaluate(self) -> None:
        with self.stopwatch.timing("evaluation"):
            self._evaluator.evaluate(self._learners, self._curriculum.samplers)
            if self._evaluator.shares_pool:
                self._collector.reset()

    def _pause(self, pause: PausedError) -> None:
        logger.info("%s", pause)
        self._collector.forget_episodes()
        for learner in self._learners.values():
            _save_now(learner)
        self._export()
        logger.info("Press Play to carry on, or Ctrl+C here to end the run.")

    def _add_behavior(self, side: str, spec: Spec) -> Controller:
        name = behavior_of(side)
        learner = self._learners.get(name) or self._add_learner(name, spec)
        return (
            learner.ladder.controller() if learner.ladder and side != name else learner.controller()
        )

    def _add_learner(self, name: str, spec: Spec) -> Learner:
        learner = self._roster.add(name, spec)
        self._at_exit.callback(learner.close)

        @self._at_exit.push
        def save_last(_: object, error: BaseException | None, __: object) -> None:
            has_diverged = isinstance(error, DivergedError) and error.behavior == name
            was_refused = isinstance(error, InputError) and not learner.steps
            if not (has_diverged or was_refused):
                _save_now(learner)

        return learner

    def _export(self) -> None:
        folders = [
            self._folder.behavior(name) for name, each in self._learners.items() if each.learns
        ]
        self.models = export_or_warn(self._folder.path, folders)


def _save_now(learner: Learner) -> None:
    if not learner.learns:
        return
    learner.saver.wait()
    if not (learner.last_saved and learner.last_saved.exists()):
        learner.save()
        learner.saver.wait()
    logger.info("Saved %s", learner.last_saved)

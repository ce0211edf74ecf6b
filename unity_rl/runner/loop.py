"""The training loop."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Mapping
from typing import Any, cast

from unity_rl.errors import (
    DivergedError,
    InputError,
    PausedError,
    RunError,
    StoppedError,
    is_out_of_memory,
)
from unity_rl.pools.base import EnvPool, Workers
from unity_rl.pools.opening import game_fingerprint
from unity_rl.rollout.collector import (
    Collector,
    Controller,
    ExperienceSource,
    TeamSplitter,
    behavior_of,
)
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.runner import hardware
from unity_rl.runner.console import Progress, Stopwatch
from unity_rl.runner.context import RunContext
from unity_rl.runner.episodes import Presence
from unity_rl.runner.eval_callback import EvalCallback
from unity_rl.runner.factory import TrainerFactory
from unity_rl.runner.final_evaluation import Exporter
from unity_rl.runner.self_play import SelfPlay
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.run import RunSettings
from unity_rl.storage.folder import EVALUATION_LOGS, RunFolder
from unity_rl.types import Spec

logger = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        settings: RunSettings,
        pool: Workers,
        folder: RunFolder,
        settings_files: Mapping[str, str],
        check_stop: Callable[[], None],
        occasion: RunContext,
        recordings: Recordings,
    ) -> None:
        self.stopwatch = Stopwatch()
        self.game = game_fingerprint(settings)
        self.unmet: list[str] = []  # a sentence on each goal that the run fell short of
        self._settings = settings
        self._pool = pool
        self._folder = folder
        self._check_stop = check_stop
        self._device = hardware.choose_device(settings.device)
        self._roster = TrainerFactory(
            settings, pool, folder, self._device, settings_files, occasion, recordings, self.game
        )
        self._learners = self._roster.learners
        self._curriculum = self._roster.curriculum
        self._occasion = occasion
        logs = folder.path / EVALUATION_LOGS
        self._evaluator = EvalCallback(settings, pool, logs, check_stop, occasion.channels)
        self.exporter = Exporter(settings, pool, folder.path, check_stop, occasion)
        self._has_finished = False
        sides = TeamSplitter(pool, settings.plays_itself) if settings.has_self_play else None
        self._sides = sides
        self._league = (
            SelfPlay(sides, pool, self._learners, settings.noise_free_index) if sides else None
        )
        self._collector = self._make_collector(sides)

    @property
    def restarts(self) -> int:
        return self._pool.restarts + self._evaluator.restarts

    def summaries(self) -> dict[str, dict[str, Any]]:
        shipped = self.exporter.summaries
        return {
            name: summary | ({"shipped": shipped[name]} if name in shipped else {})
            for name, summary in self._roster.summaries().items()
        }

    def run(self) -> str:
        """Train, then save and export however that ends. Returns ``solved`` or ``finished``."""
        settings = self._settings
        with (
            hardware.torch_configured(settings.threads or 1, settings.seed or 0, self._device),
            contextlib.ExitStack() as self._after_export,
            contextlib.ExitStack() as self._at_exit,  # runs last to first, whatever fails
            Progress(
                self._learners, self._occasion.show_progress, settings.mlagents_logs
            ) as progress,
        ):
            self._at_exit.push(self._export_at_exit)
            self._at_exit.callback(self._evaluator.close)
            self._at_exit.callback(self._roster.warn_of_absentees)
            self._prepare()
            self._evaluator.prepare()
            self._pool.set_parameters(self._curriculum.samplers)
            self._collector.reset()
            while True:
                try:
                    present = self._train(progress)
                    self._has_finished = True
                    break
                except PausedError as pause:
                    self._pause(pause)
            self._roster.warn_of_idle_settings()
            self._report_unmet_goals(present)
        return "solved" if all(learner.solved for learner in present) else "finished"

    def _prepare(self) -> None:
        resumed = self._roster.prepare()
        if self._league:
            self._league.load(checkpoint.self_play for checkpoint in resumed)

    def _make_collector(self, sides: TeamSplitter | None) -> ExperienceSource:
        settings = self._settings
        if self._occasion.ray is None:
            pool, limit = cast(EnvPool, self._pool), settings.max_episode_steps
            return Collector(pool, self._add_behavior, limit, settings.noise_free_index, sides)
        from unity_rl.distributed.actor_group import ActorGroup
        from unity_rl.distributed.collector import ClusterCollector

        assert isinstance(self._pool, ActorGroup)
        return ClusterCollector(self._pool, self._add_behavior, self._learners, settings, sides)

    def _train(self, progress: Progress) -> list[BehaviorTrainer]:
        """Until every behaviour that is still in the scene is done. Returns those."""
        collector, learners, stopwatch = self._collector, self._learners, self.stopwatch
        first = collector.exchanges + 1
        # Out of lockstep, an exchange may be with a single player.
        presence = Presence(1 if self._settings.lockstep else self._pool.process_count or 1)
        awaited: set[str] = set()
        while True:
            is_starting = not learners or collector.exchanges < first
            collected = collector.collect()
            exchange = collector.exchanges - first
            if not is_starting:
                stopwatch.add(collector.seconds)
            if reported := collector.take_statistics():
                for learner in learners.values():
                    if not learner.finished:
                        learner.reporter.add_statistics(reported)
            presence.note(collected, exchange)
            if self._league:
                collected = self._league.referee(collected, exchange)
            with stopwatch.timing("learning"):
                for name, experience in collected.items():
                    learners[name].learn(experience)
            with stopwatch.timing("saving"):
                for name in collected:
                    learners[name].log_and_save()
                for learner in learners.values():
                    learner.save_if_overdue()
            if self._league and self._league.change_team_if_due():
                self._reset()
            for name, learner in learners.items():
                if learner.awaits_outcomes and self._sides and self._sides.is_opponent_only(name):
                    learner.forgo_outcomes()  # under Ray, its last steps can come after its turn
            if any(learner.evaluation_due for learner in learners.values()):
                self._evaluate()
            if self._curriculum.watched and not self._occasion.inference:
                self._follow_curriculum()
            progress.refresh()

            present = [learner for name, learner in learners.items() if name in presence]
            busy = [e.name for e in present if e.awaits_outcomes or not (e.solved or e.finished)]
            if present and not busy and not (exchange < presence.patience and self._roster.awaited):
                return present
            for name in busy:
                if presence.silence(name) > presence.patience and name not in awaited:
                    awaited.add(name)
                    logger.info(
                        "'%s' has asked for no action in %s rounds of decisions. The run waits "
                        "for it.",
                        *(name, f"{presence.patience:,}"),
                    )
            self._check_stop()

    def _follow_curriculum(self) -> None:
        learning = [each for each in self._learners.values() if each.progress < 1]
        progress = {name: learner.progress for name, learner in self._learners.items()}
        if learning and (met := self._curriculum.advance(progress)):
            needs_reset = self._pool.set_parameters(self._curriculum.samplers)
            self._collector.note_new_lesson()
            for learner in learning:
                learner.restart_scores()
            if needs_reset or any(criteria.require_reset for criteria in met):
                self._reset()

    def _reset(self) -> None:
        self._collector.reset()
        for learner in self._learners.values():
            learner.forgo_outcomes()

    def _report_unmet_goals(self, present: list[BehaviorTrainer]) -> None:
        if self._occasion.inference:
            return
        for name, learner in self._learners.items():
            if learner not in present and not (learner.solved or learner.finished):
                self.unmet.append(
                    f"'{name}' left the scene after {learner.steps:,} of its "
                    f"{learner.own.max_steps:,} steps, so the run ended without it."
                )
            self.unmet += learner.unmet_targets()
        self.unmet += self._curriculum.unmet({n: e.progress for n, e in self._learners.items()})
        for sentence in self.unmet:
            logger.warning("%s", sentence)

    def _evaluate(self) -> None:
        with self.stopwatch.timing("evaluation"):
            self._evaluator.evaluate(self._learners, self._curriculum.samplers)
            if self._evaluator.shares_pool:
                self._reset()

    def _pause(self, pause: PausedError) -> None:
        logger.info("%s", pause)
        self._collector.forget_episodes()
        for learner in self._learners.values():
            self._save(learner)
        try:
            self._export()
        except RunError as failure:
            logger.warning("%s", failure)
        for learner in self._learners.values():
            learner.awaits_outcomes = False
            if not learner.finished:  # the scene may be edited before the next Play
                learner.restart_scores()
        logger.info("Press Play to carry on, or Ctrl+C here to end the run.")

    def _add_behavior(self, side: str, spec: Spec) -> Controller:
        name = behavior_of(side)
        learner = self._learners.get(name) or self._add_learner(name, spec)
        ladder = learner.ladder if side != name else None
        return learner.reading_sensors(ladder.controller() if ladder else learner.controller())

    def _add_learner(self, name: str, spec: Spec) -> BehaviorTrainer:
        learner = self._roster.add(name, spec)
        self._after_export.callback(learner.close)

        @self._at_exit.push
        def save_last(_: object, error: BaseException | None, __: object) -> None:
            if error and is_out_of_memory(error):  # its frames hold what filled the memory
                traceback.clear_frames(error.__traceback__)
            has_diverged = isinstance(error, DivergedError) and error.behavior == name
            was_refused = isinstance(error, InputError) and not learner.steps
            if not (has_diverged or was_refused):
                self._save(learner)

        return learner

    def _save(self, learner: BehaviorTrainer) -> None:
        """A run that is cut short before it has learned a thing does not replace an earlier one."""
        has_learned = any(each.has_learned for each in self._learners.values())
        if learner.learns and (has_learned or self._has_finished or not self._folder.is_replacing):
            learner.save_last()

    def _export_at_exit(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._export()
        except RunError as failure:
            if error is None or isinstance(error, StoppedError | KeyboardInterrupt):
                raise
            logger.warning("%s", failure)  # the first failure is the one to report

    def _export(self) -> None:
        if self._folder.is_replacing:
            logger.info("This run has saved nothing, so the earlier one in its folder stays.")
            return
        folders = {
            self._folder.behavior_path(name): each
            for name, each in self._learners.items()
            if each.learns
        }
        self.exporter.export(folders, self._curriculum, may_play=self._has_finished)

"""The training loop: collect experience, learn from it, save, and tell the callbacks."""

import contextlib
import functools
import logging
import sys
import traceback
from typing import Any, cast

from unity_rl.errors import (
    DivergedError,
    InputError,
    PausedError,
    RunError,
    StoppedError,
    is_out_of_memory,
)
from unity_rl.pools.base import EnvPool
from unity_rl.rollout.collector import (
    Collector,
    Controller,
    ExperienceSource,
    TeamSplitter,
    behavior_of,
)
from unity_rl.runner import hardware
from unity_rl.runner.callbacks import (
    EpisodesCallback,
    EvalCallback,
    MLAgentsProgressCallback,
    ProgressCallback,
    TensorBoardCallback,
)
from unity_rl.runner.context import RunContext
from unity_rl.runner.episodes import PresenceMonitor
from unity_rl.runner.exporting import Exporter
from unity_rl.runner.factory import TrainerFactory
from unity_rl.runner.metrics import Stopwatch
from unity_rl.runner.mlagents_files import MLAgentsFilesCallback
from unity_rl.runner.self_play import SelfPlay
from unity_rl.runner.trainer import BehaviorTrainer, Callback
from unity_rl.runner.user_callbacks import GuardedCallback, RunControl
from unity_rl.settings.resolving import refuse_if_all_frozen
from unity_rl.storage.run_settings import store_changed_settings
from unity_rl.types import Spec

logger = logging.getLogger(__name__)


class Runner:
    def __init__(self, context: RunContext, stopwatch: Stopwatch) -> None:
        settings, pool = context.settings, context.pool
        self._context = context
        self._settings = settings
        self._pool = pool
        self._stopwatch = stopwatch
        self._has_finished = self._has_unstored_parameters = False
        self._unmet: list[str] = []  # a sentence on each goal that the run fell short of
        self._just_saved: list[BehaviorTrainer] = []
        self._factory = TrainerFactory(context)
        self._trainers = self._factory.trainers
        self._curriculum = context.curriculum
        self._exporter = Exporter(context)

        self._splitter: TeamSplitter | None = None
        self._self_play: SelfPlay | None = None

        self._evaluation = EvalCallback(context, stopwatch, self._reset)
        self._mlagents_files = MLAgentsFilesCallback(context, self._factory.to_resume)
        self._callbacks: list[Callback] = [
            TensorBoardCallback(context.folder),
            EpisodesCallback(context.folder, pool, settings.noise_free_index),
            self._mlagents_files,
            self._evaluation,
        ]
        if context.options.show_progress and sys.stdout is not None:
            progress = MLAgentsProgressCallback if settings.mlagents_logs else ProgressCallback
            self._callbacks.append(progress(self._curriculum))
        self._control = RunControl(context)
        self._callbacks += (GuardedCallback(e, self._control) for e in context.options.callbacks)

    def run(self) -> str:
        """Train, then save and export however that ends. Returns the run's status."""
        settings = self._settings
        with (
            hardware.torch_configured(settings.threads or 1, settings.seed or 0),
            self._factory.devices,
            contextlib.ExitStack() as self._after_export,
            contextlib.ExitStack() as self._at_exit,  # runs last to first, whatever fails
        ):
            self._at_exit.push(self._export_at_exit)
            for callback in reversed(self._callbacks):
                self._at_exit.callback(callback.on_training_end)
            self._at_exit.callback(self._factory.warn_of_absent_behaviors)
            for callback in self._callbacks:
                callback.on_training_start()
            if self._control.failure:
                return "failed"
            self._take_new_parameters()
            self._survey_scene()
            self._collector = self._make_collector()
            self._pool.set_parameters(self._curriculum.samplers)
            self._collector.reset()
            while True:
                try:
                    present = self._train()
                    self._has_finished = not self._control.failure
                    break
                except PausedError as pause:
                    self._pause(pause)
            if self._control.is_stopping:
                return "stopped"
            self._factory.warn_of_untrained()
            self._report_unmet_goals(present)
        learning = [trainer for trainer in present if not trainer.is_frozen]
        return "solved" if learning and all(each.solved for each in learning) else "finished"

    def summary(self) -> dict[str, Any]:
        """Its part of ``summary.json``."""
        shipped = self._exporter.summaries
        return {
            "restarts": self._pool.restarts + self._evaluation.restarts,
            "unmet": self._unmet,
            "warnings": [
                finding._asdict()
                for trainer in self._trainers.values()
                for finding in trainer.diagnostics.findings
            ],
            "models": self._exporter.models,
            "behaviors": {
                name: summary | ({"shipped": shipped[name]} if name in shipped else {})
                for name, summary in self._factory.summaries().items()
            },
        }

    @property
    def failure(self) -> BaseException | None:
        """What one of the user's callbacks has raised."""
        return self._control.failure

    def announce_end(self, summary: dict[str, Any]) -> None:
        for callback in self._callbacks:
            callback.on_run_end(summary)

    def _survey_scene(self) -> None:
        while True:
            try:
                return self._factory.auto.survey(self._factory.check_scene)
            except PausedError as pause:
                logger.info("%s Press Play to carry on, or Ctrl+C here to end the run.", pause)

    def _make_collector(self) -> ExperienceSource:
        """Whether there is self-play is known only after the survey."""
        settings = self._settings
        if settings.has_self_play:
            self._splitter = TeamSplitter(self._pool, settings.plays_itself)
            self._self_play = SelfPlay(
                self._splitter, self._pool, self._trainers, settings.noise_free_index
            )
            self._self_play.load(each.self_play for each in self._factory.to_resume.values())
        splitter = self._splitter
        if self._context.options.ray is None:
            pool, limit = cast(EnvPool, self._pool), settings.max_episode_steps
            return Collector(pool, self._add_behavior, limit, settings.noise_free_index, splitter)
        from unity_rl.distributed.actor_group import ActorGroup
        from unity_rl.distributed.collector import ClusterCollector

        assert isinstance(self._pool, ActorGroup)
        return ClusterCollector(self._pool, self._add_behavior, self._trainers, settings, splitter)

    def _train(self) -> list[BehaviorTrainer]:
        """Until every behaviour that is still in the scene is done. Returns those."""
        collector, trainers, stopwatch = self._collector, self._trainers, self._stopwatch
        first = collector.exchanges + 1
        # Out of lockstep, an exchange may be with a single player.
        presence = PresenceMonitor(1 if self._settings.lockstep else self._pool.process_count or 1)
        awaited: set[str] = set()
        while True:
            is_starting = not trainers or collector.exchanges < first
            collected = collector.collect()
            exchange = collector.exchanges - first
            if not is_starting:
                stopwatch.add(collector.seconds)
            if reported := collector.take_statistics():
                self._curriculum.add_statistics(reported)
                for trainer in trainers.values():
                    if not trainer.finished:
                        trainer.metrics.add_statistics(reported)
            presence.note(collected, exchange)
            if self._self_play:
                collected = self._self_play.record_games(collected, collector.exchanges)
            with stopwatch.timing("learning"):
                for name, experience in collected.items():
                    trainers[name].learn(experience)
            if self._factory.warm_starts.unused:
                self._factory.warm_starts.refuse_unused(exchange, trainers)
            with stopwatch.timing("saving"):
                for name in collected:
                    trainers[name].log_and_save()
                for trainer in trainers.values():
                    trainer.save_if_overdue()
            if self._self_play and self._self_play.change_team_if_due():
                self._reset()
            if self._splitter:  # under Ray, a behaviour's last steps can come after its turn
                for name, trainer in trainers.items():
                    if trainer.awaits_outcomes and self._splitter.is_opponent_only(name):
                        trainer.forgo_outcomes()
            for callback in self._callbacks:
                callback.on_step(trainers)
            if self._curriculum.watched and not self._context.options.inference:
                self._follow_curriculum()
            has_new_parameters = self._take_new_parameters()
            if self._control.is_stopping:
                return []
            if has_new_parameters and self._pool.set_parameters(self._curriculum.samplers):
                self._reset()

            present = [trainer for name, trainer in trainers.items() if name in presence]
            busy = [e.name for e in present if e.awaits_outcomes or not (e.solved or e.finished)]
            if present and not busy:
                all_frozen = all(each.is_frozen for each in trainers.values())
                if exchange >= presence.patience or not (all_frozen or self._factory.awaited):
                    if all_frozen:
                        refuse_if_all_frozen(self._settings, trainers)
                    return present
            for name in busy:
                if presence.silence(name) > presence.patience and name not in awaited:
                    awaited.add(name)
                    logger.info(
                        "'%s' has asked for no action in %s rounds of decisions. The run waits "
                        "for it.",
                        *(name, f"{presence.patience:,}"),
                    )
            self._context.check_stop()

    def _follow_curriculum(self) -> None:
        learning = [each for each in self._trainers.values() if each.progress < 1]
        if learning and (met := self._curriculum.advance(self._trainers)):
            needs_reset = self._pool.set_parameters(self._curriculum.samplers)
            self._collector.note_new_lesson()
            for trainer in learning:
                trainer.restart_scores()
            if needs_reset or any(criteria.require_reset for criteria in met):
                self._reset()

    def _take_new_parameters(self) -> bool:
        """Those of callbacks become the run's own, so that a resume and ``eval`` have them too."""
        if not (given := self._control.new_parameters):
            return False
        known, self._control.new_parameters = self._settings.environment_parameters, {}
        if not (new := {name: each for name, each in given.items() if each != known.get(name)}):
            return False
        known |= new
        self._curriculum.add_parameters(new)
        self._has_unstored_parameters = True
        for trainer in self._trainers.values():
            if trainer.progress < 1:
                trainer.note_new_parameters()
        return True

    def _store_parameters(self, trainer: BehaviorTrainer) -> None:
        """With a save, and not at each change, which may come in every round."""
        if self._has_unstored_parameters:
            with contextlib.suppress(OSError):  # the next save tries again
                store_changed_settings(self._settings, self._context.folder)
                self._has_unstored_parameters = False
            self._mlagents_files.on_behavior_start(trainer)  # which puts its section back

    def _reset(self) -> None:
        self._collector.reset()
        for trainer in self._trainers.values():
            trainer.forgo_outcomes()

    def _report_unmet_goals(self, present: list[BehaviorTrainer]) -> None:
        if self._context.options.inference:
            return
        for name, trainer in self._trainers.items():
            if trainer not in present and not (trainer.solved or trainer.finished):
                self._unmet.append(
                    f"'{name}' left the scene after {trainer.steps:,} of its "
                    f"{trainer.settings.max_steps:,} steps, so the run ended without it."
                )
            self._unmet += trainer.unmet_targets()
        self._unmet += self._curriculum.unmet(self._trainers)
        self._unmet += self._self_play.unmet() if self._self_play else []
        for sentence in self._unmet:
            logger.warning("%s", sentence)

    def _pause(self, pause: PausedError) -> None:
        logger.info("%s", pause)
        self._collector.forget_episodes()
        for trainer in self._trainers.values():
            self._save(trainer)
        try:
            self._export()
        except RunError as failure:
            logger.warning("%s", failure)
        for trainer in self._trainers.values():
            trainer.pause()
        logger.info("Press Play to carry on, or Ctrl+C here to end the run.")

    def _add_behavior(self, side: str, spec: Spec) -> Controller:
        name = behavior_of(side)
        trainer = self._trainers.get(name) or self._add_trainer(name, spec)
        opponents = trainer.opponents if side != name else None
        return trainer.with_sensor_order(
            opponents.controller() if opponents else trainer.controller()
        )

    def _add_trainer(self, name: str, spec: Spec) -> BehaviorTrainer:
        first = self._collector.batches[name] if isinstance(self._collector, Collector) else None
        trainer = self._factory.add(name, spec, first, self._callbacks)
        trainer.before_save = functools.partial(self._store_parameters, trainer)
        for callback in self._callbacks:
            callback.on_behavior_start(trainer)
        self._after_export.callback(trainer.close)

        @self._at_exit.push
        def save_last(_: object, error: BaseException | None, __: object) -> None:
            if error and is_out_of_memory(error):  # its frames hold what filled the memory
                traceback.clear_frames(error.__traceback__)
            has_diverged = isinstance(error, DivergedError) and error.behavior == name
            was_refused = isinstance(error, InputError) and not trainer.steps
            was_refused |= self._factory.warm_starts.is_refused
            if not (has_diverged or was_refused):
                self._save(trainer)

        return trainer

    def _save(self, trainer: BehaviorTrainer) -> None:
        """A run that is cut short before it has learned a thing does not replace an earlier one."""
        has_learned = any(each.has_learned for each in self._trainers.values())
        may_save = has_learned or self._has_finished or not self._context.folder.is_replacing
        if trainer.learns and may_save:
            self._store_parameters(trainer)  # which may have changed since its last save
            trainer.save_last()
            self._just_saved.append(trainer)

    def _export_at_exit(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._export()
        except RunError as failure:
            if error is None or isinstance(error, StoppedError | KeyboardInterrupt):
                raise
            logger.warning("%s", failure)  # the first failure is the one to report

    def _export(self) -> None:
        while self._just_saved:  # said only now, so that it follows the last progress line
            logger.info("Saved %s", self._just_saved.pop(0).last_saved)
        if self._context.folder.is_replacing:
            logger.info("This run has saved nothing, so the earlier one in its folder stays.")
        else:
            learning = {each.folder: each for each in self._trainers.values() if each.learns}
            self._exporter.export(learning, may_play=self._has_finished)

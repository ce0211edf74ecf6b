"""One behaviour's part of the training loop, and the callbacks' interface to it.

A trainer feeds its algorithm, keeps its scores, saves it, and stops it if it diverges. Logging and
evaluation are left to callbacks.
"""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from unity_rl.algorithms.base import Algorithm
from unity_rl.algorithms.critic_warmup import CriticWarmup
from unity_rl.algorithms.off_policy import OffPolicyAlgorithm
from unity_rl.errors import DivergedError
from unity_rl.rollout.collector import Controller, Experience
from unity_rl.rollout.episode_scores import EpisodeScores, TargetWindow
from unity_rl.rollout.transitions import Episode, Transitions, group_returns
from unity_rl.runner.curriculum import Curriculum
from unity_rl.runner.diagnostics import diagnostics_for
from unity_rl.runner.hardware import UpdateKernels
from unity_rl.runner.metrics import Metrics, MetricsRecorder
from unity_rl.runner.scores import Score, Scores
from unity_rl.runner.self_play import OpponentPool
from unity_rl.settings.run import RunSettings
from unity_rl.storage.checkpoints import Checkpoint
from unity_rl.storage.events import ELO_TAG, LESSON_PREFIX, SECONDS_TAG
from unity_rl.storage.folder import INFERENCE, RunFolder
from unity_rl.storage.ranking import checkpoint_name
from unity_rl.storage.saving import ReplayFiles, Saver

logger = logging.getLogger(__name__)

_RETRY_PAUSES = (0, 0.5, 2.5)  # seconds before each try at the last save


class Callback:
    """Hears what happens in a run. The methods are in the order of their first calls."""

    run: Any  # for a user's callback, its RunControl

    def on_training_start(self) -> None:
        """Before the first step."""

    def on_behavior_start(self, trainer: "BehaviorTrainer") -> None:
        """A behaviour has appeared in the scene, and has its trainer."""

    def on_episodes(
        self, trainer: "BehaviorTrainer", episodes: list[Episode], numbered: list[tuple[int, bool]]
    ) -> None:
        """As they finish. ``numbered`` is what ``EpisodeScores.add`` gave for them."""

    def on_step(self, trainers: Mapping[str, "BehaviorTrainer"]) -> None:
        """After each round of decisions, and the updates that followed from it."""

    def on_metrics(self, trainer: "BehaviorTrainer", metrics: Metrics) -> None:
        """Metrics are taken once, and every callback gets the same."""

    def on_save(self, trainer: "BehaviorTrainer") -> None:
        """A checkpoint has been handed to the thread that writes it."""

    def on_training_end(self) -> None:
        """However training ended: after the last saves, and before the models are exported."""

    def on_behavior_end(self, trainer: "BehaviorTrainer") -> None:
        """After the export, when the behaviour has no more metrics to give."""

    def on_run_end(self, summary: Mapping[str, Any]) -> None:
        """Last of all, with what ``train`` returns."""


class BehaviorTrainer:
    learns = True

    def __init__(
        self,
        name: str,
        algorithm: Algorithm,
        settings: RunSettings,
        run: RunFolder,
        resumed: Checkpoint | None = None,
        *,
        resumed_path: Path | None = None,
        curriculum: Curriculum | None = None,
        game: str | None = None,
        kernels: UpdateKernels | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """``game`` is the fingerprint that tells one build from another."""
        self.name = name
        self.algorithm = algorithm
        self.spec = algorithm.context.spec
        self.settings = settings.for_behavior(name)
        self.steps = self.episodes = 0
        self.max_steps: int | None = self.settings.max_steps
        self.is_frozen = self.learns and self.settings.is_frozen
        self.scores = Scores(self.settings.target_window)
        target = self.settings.target_return if self.settings.average_over_agents else None
        window = TargetWindow(target, self.settings.target_window)
        self.episode_scores = EpisodeScores(window, settings.noise_free_index)
        self.metrics = MetricsRecorder(name, algorithm, settings)
        self.is_resumed = resumed is not None
        self.awaits_outcomes = False  # of its last steps, which may end episodes
        self.evaluation_due = False
        self.before_save: Callable[[], None] = lambda: None
        self.folder = run.behavior(name)
        if run.resumed and not self.learns:  # apart from training's curves
            self.folder /= INFERENCE
            self.folder.mkdir(exist_ok=True)
        self._run_settings = settings
        self._run = run
        self._curriculum = curriculum or Curriculum({})
        self._game = game
        self._kernels = kernels or UpdateKernels()
        self._callbacks = callbacks
        self._last_saved = resumed_path
        self._evaluated_at: int | None = None
        self._has_logged = False
        self._started = self._saved_at = time.monotonic()
        # Nothing tells whether the scene in the Editor is still the same.
        is_same_game = bool(resumed and resumed.game == game and settings.kind != "editor")
        if resumed:
            self._restore(resumed, is_same_game)
        self.first_step = self.steps  # of this launch
        self._steps_before = self.steps  # before the latest experience
        self._saved_steps, self._was_interim = self.steps, False

        replay = algorithm.replay if isinstance(algorithm, OffPolicyAlgorithm) else None
        replay = replay if self.settings.save_replay and self.learns else None
        kept = self.settings.keep_checkpoints, self.settings.keep_spread
        self.saver = Saver(run, self.folder, *kept, replay)
        # The saver must take what this adds to replay as new, and self-play must start from it.
        if not self.is_frozen:
            algorithm.learn_from_recordings()
        self.critic_warmup = CriticWarmup(algorithm)
        self.opponents: OpponentPool | None = None
        if self.settings.self_play:
            seed = [algorithm.context.noise_seed, self.steps]
            self.opponents = OpponentPool(
                algorithm.policy, self.spec, self.settings.self_play, seed
            )
            if resumed and resumed.self_play:
                self.opponents.load_state_dict(resumed.self_play)
        is_untrained = not (self.steps or self.settings.initialize_from or self.is_frozen)
        findings = resumed.findings if resumed and is_same_game else []
        self.diagnostics = diagnostics_for(
            name, self.spec, settings, self.scores, is_untrained and self.learns, findings
        )
        self._launched = time.monotonic()

    @property
    def last_saved(self) -> Path | None:
        """The latest checkpoint, if nothing has changed since it was saved."""
        return None if self.opponents and self.opponents.has_unsaved_games else self._last_saved

    @property
    def finished(self) -> bool:
        return self.progress >= 1 or self.has_levelled_off

    @property
    def has_learned(self) -> bool:
        cloning = self.algorithm.cloning
        return bool(self.algorithm.updates or (cloning and cloning.has_run))

    @property
    def progress(self) -> float:
        if self.is_frozen:  # so it plays on as any finished behaviour does
            return 1.0
        return self.steps / self.max_steps if self.max_steps else 0.0

    @property
    def mean_return(self) -> float | None:
        score = self.scores.training
        return score.mean if score else None

    @property
    def seconds_left(self) -> float | None:
        """Until ``max_steps``, at the pace of this launch."""
        if not self.max_steps or self.steps == self.first_step:
            return None
        pace = (time.monotonic() - self._launched) / (self.steps - self.first_step)
        return pace * max(0, self.max_steps - self.steps)

    @property
    def elo(self) -> float | None:
        return self.opponents.elo if self.opponents else None

    @property
    def episode_limit(self) -> int | None:
        """For evaluations. Unity plays on after a cut, so cutting an episode that would end by
        itself scores only a part of it."""
        return None if self.scores.ends_episodes else self._run_settings.max_episode_steps

    @property
    def solved(self) -> bool:
        """Only the last lesson is the task."""
        target = self.settings.target_return
        evaluation_target = self.settings.evaluation.target_return
        if (target is None and evaluation_target is None) or self._curriculum.pending:
            return False
        evaluation = self.scores.evaluation
        if evaluation and evaluation_target is not None and evaluation.mean >= evaluation_target:
            return True
        if self.settings.average_over_agents:
            return self.episode_scores.window.reached_at is not None
        return target is not None and self.scores.has_reached(target)

    @property
    def has_levelled_off(self) -> bool:
        patience = self.settings.evaluation.patience
        if patience is None or len(scores := self.scores.evaluations) <= patience:
            return False
        gain = max(scores[-patience:]) - max(scores[:-patience])
        is_level = gain <= self.settings.evaluation.min_improvement
        return is_level and not self._curriculum.may_advance(self.name, max(scores[-patience:]))

    def unmet_targets(self) -> list[str]:
        """For a run that has ended, a sentence on each."""
        if self.solved or self.is_frozen or not self.learns:
            return []
        size, window, measures = self.settings.target_window, self.episode_scores.window, {}
        count = min(len(self.scores.own), size)
        if (target := self.settings.target_return) is not None:
            measure = "it has no mean return yet"
            if self.settings.average_over_agents:
                measure = "its agents have not all finished an episode that counts"
                if count := min(len(window.scores), size):
                    measure = (
                        f"its last {count} episodes, each averaged over its agents, had a mean "
                        f"of {window.mean:.4g}"
                    )
                if count < size:
                    measure += f", and the target needs {size} episodes, so raise max_steps"
            elif count:
                mean = self.scores.mean_of_all
                measure = f"its mean return over the last {count} episodes was {mean:.4g}, and "
                is_enough = count == size
                measure += (
                    f"over the most recent ones {self.mean_return:.4g}"
                    if is_enough
                    else f"the target needs {size} episodes"
                )
            measures[f"target_return of {target:g}"] = measure
        if (target := self.settings.evaluation.target_return) is not None:
            score = self.scores.evaluation
            measure = (
                f"its last evaluation scored {score.mean:.4g}" if score else "it was not evaluated"
            )
            measures[f"evaluation.target_return of {target:g}"] = measure
        lesson = " A target counts only in the last lesson." if self._curriculum.pending else ""
        return [
            f"'{self.name}' did not reach its {key}: {why}.{lesson}"
            for key, why in measures.items()
        ]

    def controller(self) -> Controller:
        if self.is_frozen or not self.learns:
            policy = self.algorithm.averaged_policy()
            draws = policy.form != "deterministic" and not self.settings.deterministic
            return Controller(policy, draws)
        controller = self.algorithm.controller()
        if self.settings.deterministic:
            return dataclasses.replace(controller, explore=False, noise=None)
        return controller

    def with_sensor_order(self, controller: Controller) -> Controller:
        """Make it read the sensors in the order that this behaviour's networks were made for."""
        return dataclasses.replace(controller, sensor_places=self.spec.sensor_places)

    def learn(self, experience: Experience) -> None:
        if self.awaits_outcomes:
            self.awaits_outcomes, self._last_saved = False, None
            self._add_episodes(experience)
            return
        self._steps_before = self.steps
        if self.finished:  # it goes on acting until the other behaviours finish
            return
        self._last_saved = None
        self.steps += experience.steps
        self.awaits_outcomes = self.progress >= 1
        self._add_episodes(experience)
        self.diagnostics.add(experience)
        transitions = experience.transitions
        if self._run_settings.noise_free_worker and self.algorithm.on_policy:
            # Its actions were not drawn from the policy.
            transitions = transitions[transitions.workers != self._run_settings.noise_free_index]
        self.metrics.add_transitions(transitions)
        if experience.staleness is not None:
            self.metrics.add_staleness(experience.staleness)
        self._update(transitions)

    def forgo_outcomes(self) -> None:
        """Stop waiting for the outcomes of its last steps, which will never come."""
        if self.awaits_outcomes:
            self.awaits_outcomes = False
            self.log_and_save()

    def pause(self) -> None:
        """The Editor has left Play mode, and the scene may be edited before the next Play."""
        self.awaits_outcomes = False
        if not self.finished:
            self.restart_scores()

    def restart_scores(self) -> None:
        """The game or its lesson has changed."""
        self.scores.restart(self.steps + (self.last_saved is not None))
        self.episode_scores.restart()
        self._evaluated_at = self.diagnostics.trends = None

    def note_new_parameters(self) -> None:
        """From a callback. That may be often, so its recent returns stay."""
        self.scores.rank_from(self.steps + (self.last_saved is not None))
        self._evaluated_at = self.diagnostics.trends = None

    def log_and_save(self) -> None:
        """Do whatever the last ``learn`` has made due."""
        if self.awaits_outcomes:
            return
        if self._has_passed(self.settings.log_interval):
            self._log(is_periodic=True)
        if not self.learns:
            return
        self.saver.keep_up()
        if self._has_passed(self.settings.evaluation.interval):
            self.evaluation_due = True  # which ends with a save
        elif self._has_passed(self.settings.checkpoint_interval) or (
            self.finished and self.steps > self._steps_before
        ):
            self.save()

    def save_if_overdue(self) -> None:
        """Call after every exchange, since a behaviour can fall silent with steps unsaved."""
        if not self.learns or self.evaluation_due:
            return
        is_time = time.monotonic() - self._saved_at >= self._run_settings.checkpoint_seconds
        if self.saver.must_save_again():
            self.save(self._was_interim)
        elif is_time and (self.steps > self._saved_steps or self._is_frozen_and_unsaved):
            self.save(is_interim=not self.finished)

    def save_last(self) -> None:
        """Return once all that it has learned is on the disk."""
        self.saver.wait()
        for pause in _RETRY_PAUSES:
            if self.last_saved and self.saver.is_on_disk(self.last_saved):
                break
            time.sleep(pause)
            self.save()
            self.saver.wait()
        if not self.saver.is_on_disk(self.last_saved):
            raise self.saver.rescue()

    def record_evaluation(self, score: Score | None, scalars: Mapping[str, float] = {}) -> None:
        """There is no score if no episode finished."""
        self.evaluation_due = False
        if score:
            self.scores.add_evaluation(score)
            self._evaluated_at = self.steps
            self._log(scalars)
        self.save()

    def save(self, is_interim: bool = False) -> Path:
        """The file is written on a thread, for which ``saver.wait`` waits."""
        if not self._run_settings.mlagents_logs:  # whose points are all a whole interval apart
            self._log()
        self.before_save()
        algorithm, self._saved_at = self.algorithm, time.monotonic()
        checkpoint = Checkpoint(
            behavior=self.name,
            spec=self.spec,
            settings=self.settings.algorithm,
            steps=self.steps,
            episodes=self.episodes,
            algorithm=algorithm.state_dict(),
            seconds=self.seconds,
            random=algorithm.random_state(),
            experience=algorithm.experience_state() if self.settings.save_replay else None,
            curriculum=self._curriculum.state_dict(),
            self_play=self.opponents.state_dict() if self.opponents else {},
            episode_scores=self.episode_scores.state_dict(),
            findings=[[*key, text] for key, text in self.diagnostics.standing.items()],
            game=self._game,
            settings_files=dict(self._run.settings_files),
            **self.scores.checkpoint_fields(),
        )
        if self.opponents:
            name = checkpoint_name(self.steps, self.opponents.elo, "elo")
        elif self._evaluated_at == self.steps:
            name = checkpoint_name(self.steps, self.scores.evaluations[-1], "eval")
        else:
            name = checkpoint_name(self.steps, self.mean_return, "return")
        self._last_saved = self.saver.save(checkpoint, name, is_interim)
        self._saved_steps, self._was_interim = self.steps, is_interim
        if self.opponents:
            self.opponents.has_unsaved_games = False
        for callback in self._callbacks:
            callback.on_save(self)
        return self._last_saved

    def close(self) -> None:
        """A run that is shorter than one interval still leaves a point."""
        self.saver.close()
        self.algorithm.release_experience()
        if not self._has_logged and self.steps < self.settings.log_interval:
            with contextlib.suppress(DivergedError):  # it is too late to stop for that
                self._log()
        for callback in self._callbacks:
            callback.on_behavior_end(self)

    def summary(self) -> dict[str, Any]:
        counts = self.steps, self.algorithm.updates, self.episodes
        summary = _summarize(*counts, self.scores, self.elo)
        if self.learns:
            summary |= _of_target(
                self.episode_scores.window.reached_at, self.settings.target_window
            )
        if self.metrics.statistics:
            summary["statistics"] = dict(self.metrics.statistics)
        return summary | {"frozen": True} if self.is_frozen else summary

    @property
    def _is_frozen_and_unsaved(self) -> bool:
        return self.is_frozen and not self._last_saved

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def _update(self, transitions: Transitions) -> None:
        self.algorithm.observe(transitions)
        is_waiting = (self.algorithm.steps_until_update or 0) > 0
        with contextlib.nullcontext() if is_waiting else self._kernels.applied():
            if self.critic_warmup.is_due:
                self.critic_warmup.update()
            else:
                self.algorithm.update()

    def _log(self, more: Mapping[str, float] = {}, is_periodic: bool = False) -> None:
        """Take the metrics for the callbacks. Raises ``DivergedError`` if a loss is not finite."""
        step, learning = self.steps, self.algorithm.metrics()
        if is_periodic and self._run_settings.mlagents_logs:
            step -= step % self.settings.log_interval
        lessons = self._curriculum.lessons.items()
        scalars: dict[str, float] = {LESSON_PREFIX + n: each for n, each in lessons}
        if self.opponents:
            scalars[ELO_TAG] = self.opponents.elo
        scalars |= {**learning, **more, SECONDS_TAG: self.seconds}
        self._has_logged = True
        metrics = self.metrics.take(step, scalars, is_periodic)
        for callback in self._callbacks:
            callback.on_metrics(self, metrics)
        for tag, value in learning.items():
            if not math.isfinite(value):
                raise DivergedError(self.name, f"'{tag}' is {value}")

    def _has_passed(self, interval: int | None) -> bool:
        return interval is not None and self.steps // interval > self._steps_before // interval

    def _add_episodes(self, experience: Experience) -> None:
        self.episode_scores.note_agents(experience.agents)
        if not (experience.episodes or experience.scored):
            return
        is_last_lesson = not self._curriculum.pending
        numbered = self.episode_scores.add(experience.episodes, self.steps, is_last_lesson)
        for callback in self._callbacks:
            callback.on_episodes(self, experience.episodes, numbered)
        finished = self._split_noise_free(experience.episodes)
        scored = self._split_noise_free(experience.scored)
        self.episodes += len(finished[0])
        was_cut = self.episode_limit
        self.scores.add(*scored, self.steps)
        if was_cut and not self.episode_limit and self.scores.evaluations:
            self.restart_scores()  # those evaluations were of parts of episodes
        current = [each for each in scored[0] if not each.is_of_earlier_lesson]
        returns = [each.total_reward for each in current]
        self._curriculum.add_returns(self.name, returns, group_returns(current))
        # mlagents-learn logs episodes as they finish, and its curves are compared with these.
        self.metrics.add_episodes(*(finished if self._run_settings.mlagents_logs else scored))

    def _split_noise_free(self, episodes: list[Episode]) -> tuple[list[Episode], list[Episode]]:
        """Those of the workers that explore, and those of the noise-free one."""
        index = self._run_settings.noise_free_index
        exploring = [each for each in episodes if each.worker != index]
        return exploring, [each for each in episodes if each.worker == index]

    def _restore(self, checkpoint: Checkpoint, is_same_game: bool) -> None:
        self.steps, self.episodes = checkpoint.steps, checkpoint.episodes
        self.scores = Scores.of(checkpoint, self.settings.target_window)
        self.episode_scores.load_state_dict(checkpoint.episode_scores, self.steps)
        if not is_same_game:
            self._curriculum.forget_returns()
            self.scores.ends_episodes = False
        values = self._curriculum.state_dict()["values"]
        if not is_same_game or checkpoint.curriculum["values"] != values:
            self.scores.restart(self.steps + 1)
            self.episode_scores.restart()
            logger.info(
                "The game or its parameters may have changed, so the scores of '%s' start afresh.",
                self.name,
            )
        self._started -= checkpoint.seconds
        algorithm, experience = self.algorithm, checkpoint.experience
        algorithm.load_state_dict(checkpoint.algorithm)
        algorithm.load_random_state(checkpoint.random)
        pairs = zip(checkpoint.spec.sensors, self.spec.sensors, strict=True)
        if algorithm.on_policy and any(old.dtype != new.dtype for old, new in pairs):
            experience = None  # an unfinished rollout, which is soon collected again
        if lost := algorithm.load_experience(experience, ReplayFiles(self.folder).read):
            logger.warning(
                "%s steps of replay are missing or damaged in %s. The run goes on without them.",
                *(f"{lost:,}", self.folder),
            )


class InferenceRunner(BehaviorTrainer):
    """Plays a behaviour and logs its returns, without learning or saving."""

    learns = False

    @property
    def solved(self) -> bool:
        return False

    def _update(self, transitions: Transitions) -> None:
        pass


def summarize_stored(checkpoint: Checkpoint) -> dict[str, Any]:
    counts = checkpoint.steps, checkpoint.algorithm["updates"], checkpoint.episodes
    summary = _summarize(*counts, Scores.of(checkpoint), checkpoint.self_play.get("elo"))
    stored = checkpoint.episode_scores
    return summary | (_of_target(stored["reached_at"], stored["target"][1]) if stored else {})


def _of_target(episode: int | None, window: int) -> dict[str, int]:
    return {} if episode is None else {"solved_at_episode": episode, "target_window": window}


def _summarize(
    steps: int, updates: int, episodes: int, scores: Scores, elo: float | None
) -> dict[str, Any]:
    summary = {"steps": steps, "updates": updates, "episodes": episodes, **scores.summary()}
    return summary if elo is None else summary | {"elo": elo}

"""One behaviour's algorithm, with its counters, its scores and when to log, save and evaluate."""

import contextlib
import dataclasses
import logging
import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unity_rl.algorithms.base import Algorithm
from unity_rl.algorithms.off_policy import OffPolicyAlgorithm
from unity_rl.errors import DivergedError
from unity_rl.experience.collector import Controller, Experience
from unity_rl.experience.transitions import Transitions, group_returns
from unity_rl.runs.curriculum import Curriculum
from unity_rl.runs.ladder import Ladder
from unity_rl.runs.reporting import Reporter
from unity_rl.settings.run import NOISE_FREE_WORKER, RunSettings
from unity_rl.storage.checkpoints import Checkpoint
from unity_rl.storage.events import EVALUATION_TAG
from unity_rl.storage.ranking import checkpoint_name
from unity_rl.storage.replay_files import ReplayFiles
from unity_rl.storage.saving import Saver

SCORE_EPISODES = 100

logger = logging.getLogger(__name__)


class Learner:
    learns = True

    def __init__(
        self,
        name: str,
        algorithm: Algorithm,
        settings: RunSettings,
        folder: Path,
        resumed: Checkpoint | None = None,
        curriculum: Curriculum | None = None,
    ) -> None:
        self.name = name
        self.algorithm = algorithm
        self.own = settings.for_behavior(name)
        self.steps = self.episodes = 0
        self.max_steps: int | None = self.own.max_steps
        self.lines: list[str] = []  # for the console
        self.mean_return: float | None = None  # of late, with that of its groups
        self.evaluation_due = False
        self.last_saved: Path | None = None  # if nothing has been learned since
        self._settings = settings
        self._curriculum = curriculum or Curriculum({})
        self._recent_returns: deque[float] = deque(maxlen=SCORE_EPISODES)
        self._group_returns: deque[float] = deque(maxlen=SCORE_EPISODES)
        self._noise_free_returns: deque[float] = deque(maxlen=SCORE_EPISODES)
        self._evaluations: list[float] = []
        self._evaluated_at: int | None = None
        self._started = self._saved_at = time.monotonic()
        if resumed:
            self._restore(resumed, folder)
        self._steps_before = self.steps  # the last exchange
        replay = algorithm.replay if isinstance(algorithm, OffPolicyAlgorithm) else None
        saves_replay = self.own.save_replay and self.learns
        self.saver = Saver(folder, self.own.keep_checkpoints, replay if saves_replay else None)
        algorithm.study_recordings()  # the saver must see it as new, and the ladder as done
        self.ladder = None
        if self.own.self_play:
            seed = [algorithm.context.noise_seed, self.steps]
            self.ladder = Ladder(algorithm.policy, self.own.self_play, seed)
            if resumed and resumed.self_play:
                self.ladder.load_state_dict(resumed.self_play)

        first_step = self.steps + 1 if resumed else 0
        self.reporter = Reporter(
            name, algorithm, folder, first_step, settings, self._curriculum, self.ladder
        )

    @property
    def finished(self) -> bool:
        return self.progress >= 1 or self.has_levelled_off

    @property
    def progress(self) -> float:
        return self.steps / self.max_steps if self.max_steps else 0.0

    @property
    def solved(self) -> bool:
        target, evaluation_target = self.own.target_return, self.own.evaluation.target_return
        if evaluation_target is not None and self._evaluations[-1:] >= [evaluation_target]:
            return True
        if target is None or self.mean_return is None:
            return False
        return self.episodes >= SCORE_EPISODES and self.mean_return >= target

    @property
    def has_levelled_off(self) -> bool:
        scores, patience = self._evaluations, self.own.evaluation.patience
        if patience is None or len(scores) <= patience:
            return False
        gain = max(scores[-patience:]) - max(scores[:-patience])
        return gain <= self.own.evaluation.min_improvement

    def controller(self) -> Controller:
        controller = self.algorithm.controller()
        if self.own.deterministic:
            return dataclasses.replace(controller, explore=False, noise=None)
        return controller

    def learn(self, experience: Experience) -> None:
        self._steps_before = self.steps
        if self.finished:  # it goes on acting until the other behaviours finish
            return
        self.last_saved = None
        self.steps += experience.steps
        transitions, episodes, apart = experience.transitions, experience.episodes, []
        if self._settings.noise_free_worker:
            apart = [e.total_reward for e in episodes if e.worker == NOISE_FREE_WORKER]
            self._noise_free_returns.extend(apart)
            episodes = [episode for episode in episodes if episode.worker != NOISE_FREE_WORKER]
            if self.algorithm.on_policy:  # its actions were not drawn from the policy
                transitions = transitions[transitions.workers != NOISE_FREE_WORKER]
        if episodes:
            self.episodes += len(episodes)
            returns = [episode.total_reward for episode in episodes]
            self._add_returns(returns, group_returns(episodes))
            if not experience.is_of_earlier_lesson:
                self._curriculum.add_returns(self.name, returns)
        self.reporter.add(transitions, episodes, apart)
        if experience.staleness is not None:
            self.reporter.add_staleness(experience.staleness)
        self._study(transitions)

    def log_and_save(self) -> None:
        """Whatever the last ``learn`` has made due."""
        settings = self._settings
        self.saver.keep_up()
        self._log()
        if self._has_passed(self.own.evaluation.interval):
            self.evaluation_due = True  # which ends with a save
        elif self._has_passed(self.own.checkpoint_interval):
            self.save()
        elif (
            self.steps > self._steps_before
            and time.monotonic() - self._saved_at >= settings.checkpoint_seconds
        ):
            self.save(is_interim=not self.finished)

    def record_evaluation(self, scalars: Mapping[str, float]) -> None:
        """``scalars`` is empty if no episode finished."""
        self.evaluation_due = False
        if scalars:
            self._evaluations.append(scalars[EVALUATION_TAG])
            self._evaluated_at = self.steps
            self.reporter.write(self.steps, self._seconds, scalars)
        self.save()

    def save(self, is_interim: bool = False) -> Path:
        """The file is there once ``saver.wait`` has returned."""
        if not self._settings.mlagents_logs:  # whose points are all a whole interval apart
            self.reporter.write(self.steps, self._seconds)
        algorithm, self._saved_at = self.algorithm, time.monotonic()
        checkpoint = Checkpoint(
            behavior=self.name,
            spec=algorithm.context.spec,
            settings=self.own.algorithm,
            steps=self.steps,
            episodes=self.episodes,
            recent_returns=list(self._recent_returns),
            algorithm=algorithm.state_dict(),
            seconds=self._seconds,
            noise_free_returns=list(self._noise_free_returns),
            evaluations=self._evaluations,
            random=algorithm.random_state(),
            experience=algorithm.experience_state() if self.own.save_replay else None,
            curriculum=self._curriculum.state_dict(),
            group_returns=list(self._group_returns),
            self_play=self.ladder.state_dict() if self.ladder else {},
        )
        if self.ladder:
            name = checkpoint_name(self.steps, self.ladder.elo, "elo")
        elif self._evaluated_at == self.steps:
            name = checkpoint_name(self.steps, self._evaluations[-1], "eval")
        else:
            name = checkpoint_name(self.steps, self.mean_return, "return")
        self.last_saved = self.saver.save(checkpoint, name, is_interim)
        return self.last_saved

    def close(self) -> None:
        """A run that is shorter than one interval still leaves a point."""
        self.saver.close()
        if not self.reporter.has_written and self.steps < self.own.log_interval:
            with contextlib.suppress(DivergedError):  # it is too late to stop for that
                self.reporter.write(self.steps, self._seconds)

    def summary(self) -> dict[str, Any]:
        return _summarize(
            *(self.steps, self.algorithm.updates, self.episodes),
            *(self._recent_returns, self._group_returns, self._noise_free_returns),
            *(self._evaluations, self.ladder.elo if self.ladder else None),
        )

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._started

    def _study(self, transitions: Transitions) -> None:
        self.algorithm.observe(transitions)
        self.algorithm.update()

    def _log(self) -> None:
        if not self._has_passed(self.own.log_interval):
            return
        step = self.steps
        if self._settings.mlagents_logs:
            step -= step % self.own.log_interval
            self.lines.append(self.reporter.console_line(step, self._seconds, self.learns))
        self.reporter.write(step, self._seconds)

    def _has_passed(self, interval: int | None) -> bool:
        return interval is not None and self.steps // interval > self._steps_before // interval

    def _add_returns(self, returns: list[float], of_groups: list[float]) -> None:
        self._recent_returns.extend(returns)
        self._group_returns.extend(of_groups)
        if returns:
            shared = statistics.fmean(self._group_returns or [0])
            self.mean_return = statistics.fmean(self._recent_returns) + shared

    def _restore(self, checkpoint: Checkpoint, folder: Path) -> None:
        self.steps, self.episodes = checkpoint.steps, checkpoint.episodes
        self._add_returns(checkpoint.recent_returns, checkpoint.group_returns)
        self._noise_free_returns.extend(checkpoint.noise_free_returns)
        self._evaluations += checkpoint.evaluations
        self._started -= checkpoint.seconds
        algorithm, experience = self.algorithm, checkpoint.experience
        algorithm.load_state_dict(checkpoint.algorithm)
        if checkpoint.random:
            algorithm.load_random_state(checkpoint.random)
        if not checkpoint.spec.stores_like(algorithm.context.spec):
            logger.warning(
                "'%s' now compresses its images otherwise, so replay is lost.", self.name
            )
            experience = None
        if lost := algorithm.load_experience(experience, ReplayFiles(folder).read):
            logger.warning(
                "%s steps of replay are missing or damaged in %s. The run goes on without them.",
                *(f"{lost:,}", folder),
            )


def summarize_stored(checkpoint: Checkpoint) -> dict[str, Any]:
    return _summarize(
        *(checkpoint.steps, checkpoint.algorithm["updates"], checkpoint.episodes),
        *(checkpoint.recent_returns, checkpoint.group_returns, checkpoint.noise_free_returns),
        *(checkpoint.evaluations, checkpoint.self_play.get("elo")),
    )


def _summarize(
    steps: int,
    updates: int,
    episodes: int,
    returns: Sequence[float],
    of_groups: Sequence[float],
    noise_free_returns: Sequence[float],
    evaluations: Sequence[float],
    elo: float | None,
) -> dict[str, Any]:
    mean_return = statistics.fmean(returns) if returns else None
    summary = {"steps": steps, "updates": updates, "episodes": episodes, "mean_return": mean_return}
    if of_groups:
        summary["mean_group_return"] = statistics.fmean(of_groups)
    if elo is not None:
        summary["elo"] = elo
    if noise_free_returns:
        summary["noise_free_return"] = statistics.fmean(noise_free_returns)
    if evaluations:
        summary |= {
            "evaluation_return": evaluations[-1],
            "best_evaluation_return": max(evaluations),
        }
    return summary

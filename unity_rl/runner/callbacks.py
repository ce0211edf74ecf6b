"""The callbacks of a run: TensorBoard, episodes.csv, the console and periodic evaluation."""

import contextlib
import logging
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from unity_rl.errors import PlayerError
from unity_rl.files import printable
from unity_rl.pools.base import EnvPool, Workers
from unity_rl.pools.opening import open_pool
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.transitions import Episode
from unity_rl.runner.context import RunContext
from unity_rl.runner.curriculum import Curriculum
from unity_rl.runner.episodes import EpisodeRunner, beside_training, describe, score_of
from unity_rl.runner.metrics import Metrics, Stopwatch, describe_statistics
from unity_rl.runner.scores import Score
from unity_rl.runner.trainer import BehaviorTrainer, Callback
from unity_rl.settings.private import conceal
from unity_rl.settings.run import evaluation_seed
from unity_rl.settings.yaml_text import to_yaml
from unity_rl.storage.episodes import EpisodeLog, Row
from unity_rl.storage.events import (
    EVALUATION_TAG,
    GROUP_RETURN_TAG,
    RETURN_TAG,
    SECONDS_TAG,
    EventLog,
)
from unity_rl.storage.folder import EVALUATION_LOGS, RunFolder
from unity_rl.types import Spec

_FLUSH_SECONDS, _RETRY_SECONDS = 1.0, 5.0
_BAR_SECONDS = 0.25
_LINE_SECONDS = 10.0
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n:,}/{total:,}{postfix}"
_ENDLESS_FORMAT = "{desc} {n:,}{postfix}"

logger = logging.getLogger(__name__)


class TensorBoardCallback(Callback):
    """Writes an event file in each behaviour's folder."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._logs: dict[str, EventLog] = {}

    def on_behavior_start(self, trainer: BehaviorTrainer) -> None:
        first_step = trainer.steps + 1 if trainer.is_resumed else 0
        log = self._logs[trainer.name] = EventLog(self._run, trainer.folder, first_step)
        lines = to_yaml(conceal(trainer.settings.algorithm.model_dump(mode="json")))
        log.write_text(first_step, "Hyperparameters", textwrap.indent(lines, "    "))

    def on_metrics(self, trainer: BehaviorTrainer, metrics: Metrics) -> None:
        self._logs[trainer.name].write(metrics.step, metrics.scalars, metrics.histograms)

    def on_save(self, trainer: BehaviorTrainer) -> None:
        self._logs[trainer.name].flush()

    def on_behavior_end(self, trainer: BehaviorTrainer) -> None:
        self._logs.pop(trainer.name).close()


class EpisodesCallback(Callback):
    """Writes episodes.csv in each behaviour's folder."""

    def __init__(self, run: RunFolder, pool: Workers, noise_free_worker: int | None) -> None:
        self._run, self._pool, self._noise_free_worker = run, pool, noise_free_worker
        self._logs: dict[str, EpisodeLog] = {}
        self._next_time = 0.0

    def on_behavior_start(self, trainer: BehaviorTrainer) -> None:
        numbers = trainer.episode_scores.numbers
        self._logs[trainer.name] = EpisodeLog(self._run, trainer.folder, trainer.steps, numbers)

    def on_episodes(
        self, trainer: BehaviorTrainer, episodes: list[Episode], numbered: list[tuple[int, bool]]
    ) -> None:
        teams, seconds = self._pool.teams.get(trainer.name, {}), trainer.seconds
        self._logs[trainer.name].add(
            Row(
                *(trainer.steps, seconds, each.worker, each.agent, number),
                *(each.total_reward, each.length),
                group_return=each.group_return,
                team=teams.get(each.stream, 0),
                warmup=each.in_warmup,
                noise_free=each.worker == self._noise_free_worker,
                counts=counts,
                completed=trainer.episode_scores.completed,
            )
            for each, (number, counts) in zip(episodes, numbered, strict=True)
        )

    def on_step(self, trainers: Mapping[str, BehaviorTrainer]) -> None:
        if time.monotonic() >= self._next_time:
            written = [log.flush() for log in self._logs.values()]
            self._next_time = time.monotonic() + (
                _FLUSH_SECONDS if all(written) else _RETRY_SECONDS
            )

    def on_save(self, trainer: BehaviorTrainer) -> None:
        self._logs[trainer.name].save()

    def on_training_end(self) -> None:
        for log in self._logs.values():
            log.save()


class ProgressCallback(Callback):
    """Shows each behaviour's progress: a bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, curriculum: Curriculum) -> None:
        self._curriculum = curriculum
        self._use_bars = sys.stdout.isatty()
        self._trainers: Mapping[str, BehaviorTrainer] = {}
        self._bars: dict[str, tqdm] = {}
        self._marks: dict[str, tuple[float, int]] = {}  # the time and steps when last shown
        self._rates: dict[str, float] = {}
        self._now = self._next_time = 0.0
        self._cleanup = contextlib.ExitStack()

    def on_training_start(self) -> None:
        root = logging.getLogger("unity_rl")
        if self._use_bars and root.handlers:
            self._cleanup.enter_context(logging_redirect_tqdm([root]))

    def on_step(self, trainers: Mapping[str, BehaviorTrainer]) -> None:
        self._trainers, self._now = trainers, time.monotonic()
        if self._now >= self._next_time:
            self._show()

    def on_training_end(self) -> None:
        self._show()
        with contextlib.suppress(OSError):
            self._cleanup.close()

    def _show(self) -> None:
        now = self._now
        self._next_time = now + (_BAR_SECONDS if self._use_bars else _LINE_SECONDS)
        for name, trainer in self._trainers.items():
            then, steps_then = self._marks.get(name, (now, trainer.steps))
            self._marks[name] = now, trainer.steps
            if now > then and trainer.steps > steps_then:
                show = self._update_bar if self._use_bars else self._print_line
                with contextlib.suppress(OSError):  # a closed pipe is no reason to lose the run
                    show(trainer, (trainer.steps - steps_then) / (now - then))

    def _print_line(self, trainer: BehaviorTrainer, rate: float) -> None:
        total = f" of {trainer.max_steps:,}" if trainer.max_steps else ""
        line = f"{trainer.name}: step {trainer.steps:,}{total}, {self._status(trainer, rate)}"
        print(printable(line), flush=True)

    def _update_bar(self, trainer: BehaviorTrainer, rate: float) -> None:
        name = trainer.name
        if name not in self._bars:
            self._bars[name] = tqdm(
                desc=printable(name),
                total=trainer.max_steps,
                bar_format=_BAR_FORMAT if trainer.max_steps else _ENDLESS_FORMAT,
                dynamic_ncols=True,
                file=sys.stdout,
            )
            self._cleanup.callback(self._bars[name].close)
        self._rates[name] = rate = 0.8 * self._rates.get(name, rate) + 0.2 * rate
        self._bars[name].n = min(trainer.steps, trainer.max_steps or trainer.steps)
        self._bars[name].set_postfix_str(printable(self._status(trainer, rate)))

    def _status(self, trainer: BehaviorTrainer, rate: float) -> str:
        """The most useful comes first, since a narrow terminal cuts off the end."""
        left, score, elo = trainer.seconds_left, trainer.mean_return, trainer.elo
        facts = [
            "" if left is None else f"{tqdm.format_interval(left)} left",
            "no mean return yet" if score is None else f"mean return {score:.2f}",
            "" if elo is None else f"Elo {elo:.0f}",
            self._curriculum.describe(),
            f"{rate:,.0f} steps/s",
            describe_statistics(trainer.metrics.statistics),
        ]
        return ", ".join(filter(None, facts))


class MLAgentsProgressCallback(Callback):
    """Prints the line of mlagents-learn, which scripts look for. Our additions follow its end."""

    def __init__(self, curriculum: Curriculum) -> None:
        self._curriculum = curriculum

    def on_metrics(self, trainer: BehaviorTrainer, metrics: Metrics) -> None:
        if not metrics.is_periodic:
            return
        parts = [f"[INFO] {trainer.name}", f"Step: {metrics.step}"]
        parts.append(f"Time Elapsed: {metrics.scalars[SECONDS_TAG]:.3f} s")
        if (returns := metrics.histograms.get(f"{RETURN_TAG}_hist")) is None:
            parts.append("No episode was completed since last summary")
        else:
            parts.append(f"Mean Reward: {returns.mean():.3f}")
            if GROUP_RETURN_TAG in metrics.scalars:
                parts.append(f"Mean Group Reward: {metrics.scalars[GROUP_RETURN_TAG]:.3f}")
            else:
                parts.append(f"Std of Reward: {returns.std():.3f}")
        parts.append("Training" if trainer.learns else "Not Training")
        if trainer.elo is not None:
            parts.append(f"ELO: {trainer.elo:.3f}")
        if (left := trainer.seconds_left) is not None:
            parts.append(f"Time Left: {tqdm.format_interval(left)}")
        if lessons := self._curriculum.describe():
            parts.append(f"Curriculum: {lessons}")
        if reported := describe_statistics(trainer.metrics.statistics):
            parts.append(f"Statistics: {reported}")
        with contextlib.suppress(OSError):  # a closed pipe is no reason to lose the run
            print(printable(". ".join(parts) + "."), flush=True)


class EvalCallback(Callback):
    """Scores the policies whose evaluation is due. It has a player of its own, so that training's
    episodes go on. Only the Editor has to be shared."""

    def __init__(
        self, context: RunContext, stopwatch: Stopwatch, reset_training: Callable[[], None]
    ) -> None:
        self._context = context
        self._settings = context.settings
        self._stopwatch = stopwatch
        self._reset_training = reset_training
        self._shares_pool = context.settings.kind == "editor"
        self._pool = cast(EnvPool, context.pool) if self._shares_pool else None
        self._failed_launches = 0

    @property
    def restarts(self) -> int:
        return self._pool.restarts if self._pool and not self._shares_pool else 0

    def on_training_start(self) -> None:
        """A taken port is then reported at the start, and not hours into the run."""
        evaluates = any(each.evaluation.interval for each in self._settings.every_behavior)
        if evaluates and not self._context.options.inference:
            self._pool = self._pool or self._open()

    def on_step(self, trainers: Mapping[str, BehaviorTrainer]) -> None:
        if not any(trainer.evaluation_due for trainer in trainers.values()):
            return
        with self._stopwatch.timing("evaluation"):
            try:
                self._pool = self._pool or self._open()
                self._pool.set_parameters(self._context.curriculum.samplers)
                self._evaluate(self._pool, trainers)
            except PlayerError as error:
                # Training has shown that the build works, so a bad first launch gets another try.
                self._failed_launches += 1
                most = self._settings.max_restarts
                is_hopeless = most is not None and self._failed_launches > most
                if self._shares_pool or self.restarts or is_hopeless:
                    raise
                logger.warning("This evaluation is skipped, since its player failed. %s", error)
                self._close()
                self._pool = None
                for trainer in trainers.values():
                    if trainer.evaluation_due:
                        trainer.record_evaluation(None)
            if self._shares_pool:
                self._reset_training()

    def on_training_end(self) -> None:
        self._close()

    def _evaluate(self, pool: EnvPool, trainers: Mapping[str, BehaviorTrainer]) -> None:
        """Behaviours that are not due play along."""
        due = {
            name: each.settings.evaluation for name, each in trainers.items() if each.evaluation_due
        }
        seed = evaluation_seed(self._settings.seed)

        def choose(name: str, spec: Spec) -> Controller | None:
            if name not in trainers:
                return None
            algorithm, settings = trainers[name].algorithm, trainers[name].settings.algorithm
            controller = algorithm.evaluation_controller(
                algorithm.averaged_policy(), settings, seed
            )
            return trainers[name].with_sensor_order(controller)

        counts = {name: each.episodes for name, each in due.items()}
        limits = [each.max_episode_steps for each in due.values()]
        limit = min([*limits, *filter(None, (trainers[name].episode_limit for name in due))])
        runner = EpisodeRunner(pool, choose, counts, limit)
        values: dict[str, list[np.ndarray]] = defaultdict(list)
        for collected in runner.exchanges():
            for name in collected.keys() & due.keys():
                if len(seen := collected[name].transitions):
                    estimate = trainers[name].algorithm.estimate_values
                    if (estimates := estimate(seen.observations, seen.forbidden)) is not None:
                        values[name].append(estimates)
            self._context.check_stop()

        played = runner.episodes()
        for name in due:
            if name in played:
                value = np.concatenate(values[name]).mean() if values[name] else None
                _record(trainers[name], played[name], value)
            else:
                logger.warning("No evaluation episode of '%s' finished, so it has no score.", name)
                trainers[name].record_evaluation(None)

    def _close(self) -> None:
        if self._pool and not self._shares_pool:
            self._pool.close()

    def _open(self) -> EnvPool:
        settings, context = self._settings, self._context
        episodes = max(each.evaluation.episodes for each in settings.every_behavior)
        settings = beside_training(settings, episodes, evaluation_seed(settings.seed))
        logs = context.folder.path / EVALUATION_LOGS
        return open_pool(settings, logs, context.check_stop, channels=context.options.channels)


def _record(trainer: BehaviorTrainer, episodes: list[Episode], value: float | None) -> None:
    scores = describe(episodes)
    of_groups = scores.get("mean_group_return", 0)
    score, best = scores["mean_return"] + of_groups, scores["max_return"] + of_groups
    logger.info(
        "Evaluated '%s' at step %s: mean return %.2f over %d episodes of %.0f steps on average. "
        "The best evaluation so far scored %.2f.",
        *(trainer.name, f"{trainer.steps:,}", score, len(episodes), scores["mean_length"]),
        max([score, *trainer.scores.evaluations]),
    )
    trainer.record_evaluation(
        Score(score, score_of(episodes).error),
        {
            EVALUATION_TAG: score,
            "Evaluation/Best Return": best,
            "Evaluation/Episode Length": scores["mean_length"],
        }
        | ({} if value is None else {"Evaluation/Mean Value": value}),
    )
    if trainer.has_levelled_off:
        logger.info(
            "'%s' has not improved in %d evaluations (evaluation.patience), so it stops learning.",
            *(trainer.name, trainer.settings.evaluation.patience),
        )

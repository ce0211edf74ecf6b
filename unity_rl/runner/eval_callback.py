"""Evaluating the policies during training."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast

import numpy as np

from unity_rl.errors import PlayerError
from unity_rl.pools.base import EnvPool, Workers
from unity_rl.pools.opening import open_pool
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.transitions import Episode
from unity_rl.runner.episodes import EpisodeRunner, describe
from unity_rl.runner.scores import Score
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.parameters import Sampler
from unity_rl.settings.run import GYM_COPIES, RunSettings, evaluation_seed
from unity_rl.storage.events import EVALUATION_TAG
from unity_rl.types import Spec
from unity_rl.unity.side_channels import SideChannelRouter

logger = logging.getLogger(__name__)


class EvalCallback:
    """Has workers of its own, so that training's episodes go on. The Editor has to be shared."""

    def __init__(
        self,
        settings: RunSettings,
        training_pool: Workers,
        log_folder: Path,
        check_stop: Callable[[], None],
        channels: SideChannelRouter,
    ) -> None:
        self._channels = channels
        self.shares_pool = settings.kind == "editor"
        self._settings = settings
        self._pool = cast(EnvPool, training_pool) if self.shares_pool else None
        self._log_folder = log_folder
        self._check_stop = check_stop
        self._failed_launches = 0

    @property
    def restarts(self) -> int:
        return self._pool.restarts if self._pool and not self.shares_pool else 0

    def prepare(self) -> None:
        """A taken port is then reported at the start, and not hours into the run."""
        if any(each.evaluation.interval for each in self._settings.every_behavior):
            self._pool = self._pool or self._open()

    def evaluate(
        self, learners: Mapping[str, BehaviorTrainer], samplers: Mapping[str, Sampler]
    ) -> None:
        """Those that are due. The others play along."""
        try:
            self._pool = self._pool or self._open()
            self._pool.set_parameters(samplers)
            self._evaluate(self._pool, learners)
        except PlayerError as error:
            # Training has shown that the build works, so a bad first launch is worth another try.
            self._failed_launches += 1
            most = self._settings.max_restarts
            is_hopeless = most is not None and self._failed_launches > most
            if self.shares_pool or self.restarts or is_hopeless:
                raise
            logger.warning("This evaluation is skipped, since its player failed. %s", error)
            self.close()
            self._pool = None
            for learner in learners.values():
                if learner.evaluation_due:
                    learner.record_evaluation(None)

    def _evaluate(self, pool: EnvPool, learners: Mapping[str, BehaviorTrainer]) -> None:
        due = {name: each.own.evaluation for name, each in learners.items() if each.evaluation_due}
        seed = evaluation_seed(self._settings.seed)

        def choose(name: str, spec: Spec) -> Controller | None:
            if name not in learners:
                return None
            algorithm, settings = learners[name].algorithm, learners[name].own.algorithm
            controller = algorithm.evaluation_controller(algorithm.policy, settings, seed)
            return learners[name].reading_sensors(controller)

        counts = {name: each.episodes for name, each in due.items()}
        limits = [each.max_episode_steps for each in due.values()]
        limit = min([*limits, *filter(None, (learners[name].episode_limit for name in due))])
        trial = EpisodeRunner(pool, choose, counts, limit)
        values: dict[str, list[np.ndarray]] = defaultdict(list)
        for collected in trial.exchanges():
            for name in collected.keys() & due.keys():
                if len(seen := collected[name].transitions):
                    estimate = learners[name].algorithm.estimate_values
                    if (estimates := estimate(seen.observations, seen.forbidden)) is not None:
                        values[name].append(estimates)
            self._check_stop()

        played = trial.episodes()
        for name in due:
            if name in played:
                value = np.concatenate(values[name]).mean() if values[name] else None
                _record(learners[name], played[name], value)
            else:
                logger.warning("No evaluation episode of '%s' finished, so it has no score.", name)
                learners[name].record_evaluation(None)

    def close(self) -> None:
        if self._pool and not self.shares_pool:
            self._pool.close()

    def _open(self) -> EnvPool:
        settings = self._settings
        episodes = max(each.evaluation.episodes for each in settings.every_behavior)
        settings = beside_training(settings, episodes, evaluation_seed(settings.seed))
        return open_pool(settings, self._log_folder, self._check_stop, channels=self._channels)


def beside_training(settings: RunSettings, episodes: int, seed: int) -> RunSettings:
    """For one more player, or some more Gymnasium copies."""
    changes = {
        "num_envs": min(episodes, GYM_COPIES) if settings.kind == "gym" else 1,
        "base_port": settings.base_port and settings.base_port + settings.worker_count,
        "seed": seed,
    }
    return settings.model_copy(update=changes)


def _record(learner: BehaviorTrainer, episodes: list[Episode], value: float | None) -> None:
    scores = describe(episodes)
    of_groups = scores.get("mean_group_return", 0)
    score, best = scores["mean_return"] + of_groups, scores["max_return"] + of_groups
    logger.info(
        "Evaluated '%s' at step %s: mean return %.2f over %d episodes of %.0f steps on average. "
        "The best evaluation so far scored %.2f.",
        *(learner.name, f"{learner.steps:,}", score, len(episodes), scores["mean_length"]),
        max([score, *learner.scores.evaluations]),
    )
    learner.record_evaluation(
        Score(score, Score.of([e.total_reward + e.total_group_reward for e in episodes]).error),
        {
            EVALUATION_TAG: score,
            "Evaluation/Best Return": best,
            "Evaluation/Episode Length": scores["mean_length"],
        }
        | ({} if value is None else {"Evaluation/Mean Value": value}),
    )
    if learner.has_levelled_off:
        logger.info(
            "'%s' has not improved in %d evaluations, so it stops learning.",
            *(learner.name, learner.own.evaluation.patience),
        )

"""One behaviour's algorithm, with its counters, its TensorBoard log and its checkpoints."""

import math
import statistics
from collections import deque
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter
from tensorboardX.proto.summary_pb2 import Summary

from unity_rl.algorithms.base import Algorithm
from unity_rl.errors import DivergedError
from unity_rl.experience.collector import Experience
from unity_rl.experience.transitions import Episode
from unity_rl.runs.checkpoints import Checkpoint, prune_checkpoints, save_checkpoint
from unity_rl.settings.run import RunSettings
from unity_rl.steps import Spec

SCORE_EPISODES = 100
NOISE_FREE_WORKER = 0


class Learner:
    def __init__(
        self, name: str, spec: Spec, algorithm: Algorithm, settings: RunSettings, folder: Path
    ) -> None:
        self._own = settings.for_behavior(name)
        self.steps = 0
        self.max_steps = self._own.max_steps
        self.episodes = 0
        self.mean_return: float | None = None
        self._name = name
        self._spec = spec
        self._algorithm = algorithm
        self._settings = settings
        self._noise_free_returns: deque[float] = deque(maxlen=SCORE_EPISODES)
        self._unlogged_noise_free: list[float] = []
        self._folder = folder
        self._recent_returns: deque[float] = deque(maxlen=SCORE_EPISODES)
        self._unlogged: list[Episode] = []
        self._writer = SummaryWriter(str(folder), flush_secs=10)

    @property
    def finished(self) -> bool:
        return self.steps >= self.max_steps

    @property
    def solved(self) -> bool:
        target = self._own.target_return
        if target is None or self.mean_return is None:
            return False
        return self.episodes >= SCORE_EPISODES and self.mean_return >= target

    def learn(self, experience: Experience) -> None:
        settings = self._settings
        if self.finished:  # it goes on acting until the other behaviours finish
            return
        self.steps += experience.steps
        transitions, episodes = experience.transitions, experience.episodes
        if settings.noise_free_worker:
            apart = [e.total_reward for e in episodes if e.worker == NOISE_FREE_WORKER]
            self._noise_free_returns.extend(apart)
            self._unlogged_noise_free += apart
            episodes = [episode for episode in episodes if episode.worker != NOISE_FREE_WORKER]
            if self._algorithm.on_policy:  # its actions were not drawn from the policy
                transitions = transitions[transitions.workers != NOISE_FREE_WORKER]
        if episodes:
            self.episodes += len(episodes)
            self._unlogged += episodes
            self._recent_returns.extend(episode.total_reward for episode in episodes)
            self.mean_return = statistics.fmean(self._recent_returns)
        self._algorithm.observe(transitions)
        self._algorithm.update()
        before = self.steps - experience.steps
        if self.steps // settings.log_interval > before // settings.log_interval:
            self._log_and_check()
        if self.steps // settings.checkpoint_interval > before // settings.checkpoint_interval:
            self.save()

    def save(self) -> Path:
        self._log_and_check()
        checkpoint = Checkpoint(
            behavior=self._name,
            spec=self._spec,
            settings=self._own.algorithm,
            steps=self.steps,
            episodes=self.episodes,
            recent_returns=list(self._recent_returns),
            algorithm=self._algorithm.state_dict(),
        )
        path = save_checkpoint(checkpoint, self._folder, self.mean_return)
        prune_checkpoints(self._folder, self._settings.keep_checkpoints)
        return path

    def summary(self) -> dict[str, Any]:
        summary = {
            "steps": self.steps,
            "updates": self._algorithm.updates,
            "episodes": self.episodes,
            "mean_return": self.mean_return,
        }
        if self._noise_free_returns:
            summary["noise_free_return"] = statistics.fmean(self._noise_free_returns)
        return summary

    def close(self) -> None:
        self._writer.close()

    def _log_and_check(self) -> None:
        scalars = self._algorithm.metrics()
        episodes, self._unlogged = self._unlogged, []
        if episodes:
            mean = statistics.fmean
            scalars["Environment/Cumulative Reward"] = mean(e.total_reward for e in episodes)
            scalars["Environment/Episode Length"] = mean(e.length for e in episodes)
            if any(group_returns := [episode.total_group_reward for episode in episodes]):
                scalars["Environment/Group Cumulative Reward"] = mean(group_returns)
        if self._unlogged_noise_free:
            scalars["Environment/Noise-free Reward"] = statistics.fmean(self._unlogged_noise_free)
            self._unlogged_noise_free.clear()
        for tag, value in scalars.items():
            # Through the file writer, since add_scalar turns the spaces in a tag into underscores.
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
            self._writer.file_writer.add_summary(summary, self.steps)
        for tag, value in scalars.items():
            if not math.isfinite(value):
                raise DivergedError(self._name, f"'{tag}' is {value}")

"""Behavioural cloning: training a policy to give a recording's actions, beside its algorithm."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unity_rl.buffers.rollout import RolloutBatch, shuffled_rows
from unity_rl.buffers.sequences import run_starts, successor_rows
from unity_rl.models.optimizers import Optimizer
from unity_rl.models.policy import Policy
from unity_rl.rollout.demonstrations import Recording
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import CloningSettings, LearningSettings, MemorySettings
from unity_rl.tape import FastStep


class RecordedStates:
    """What the LSTM last made of the past, so that a run that starts mid-episode has one.

    A state is larger than most steps, so one is kept only for each run's first row.
    """

    def __init__(self, steps: Transitions, memory: MemorySettings) -> None:
        self._successors = successor_rows(steps)
        is_first = run_starts(self._successors, memory.sequence_length) == np.arange(len(steps))
        self._firsts = np.flatnonzero(is_first)  # a recorded episode's rows are consecutive
        self._states = np.zeros((len(self._firsts), memory.size), np.float32)
        self._cut_at, self._state_at_cut = -1, self._states[0]  # where the last batch ended

    def before(self, rows: np.ndarray) -> np.ndarray:
        """Right for the rows at which a batch begins or takes up a run. No other is read."""
        states = self._states[self._firsts.searchsorted(rows, side="right") - 1]
        states[rows == self._cut_at] = self._state_at_cut
        return states

    def keep(self, rows: np.ndarray, states_after: np.ndarray) -> None:
        following = self._successors[rows]
        runs = self._firsts.searchsorted(following, side="right") - 1
        is_first = self._firsts[runs] == following
        self._states[runs[is_first]] = states_after[is_first]
        self._cut_at, self._state_at_cut = following[-1], states_after[-1].copy()


class Cloning:
    def __init__(
        self,
        policy: Policy,
        recorded: Recording,
        settings: CloningSettings,
        algorithm: LearningSettings,
        tape: bool,
    ) -> None:
        self.settings = settings
        self.fast_step = FastStep(tape)
        self._policy = policy
        self._learning_rate = settings.strength * algorithm.learning_rate
        parameters = (each for each in policy.parameters() if each is not policy.log_deviations)
        is_mlagents = settings.schedule == "mlagents"
        rule = algorithm.model_copy(update={"max_gradient_norm": None} if is_mlagents else {})
        self._optimizer = Optimizer(parameters, rule, self._learning_rate)
        # There, a round has the learning rate of the step at which the round before it ran.
        self._lag = getattr(algorithm, "rollout_size", 0) if is_mlagents else 0

        self._recorded, self._device = recorded, policy.temperature.device
        size = min(settings.batch_size or algorithm.batch_size, len(recorded))
        memory = algorithm.memory_settings
        self._states = RecordedStates(recorded.steps, memory) if memory else None
        self._batches = itertools.chain.from_iterable(
            shuffled_rows(recorded.steps, size, memory, self._device) for _ in itertools.count()
        )
        samples = min(settings.samples_per_epoch or len(recorded), len(recorded))
        if is_mlagents and samples < size // (memory.sequence_length if memory else 1):
            samples = len(recorded)  # it takes a limit of less than a batch for none
        self.updates_per_round = settings.epochs and settings.epochs * max(samples // size, 1)
        self.has_run = False

    def run(self, updates: int, steps_so_far: int) -> dict[str, Tensor]:
        """Its learning rate falls to 0 over ``steps``, and there it stops. Returns metrics."""
        steps = max(steps_so_far - self._lag, 0)
        left = 1 - steps / self.settings.steps if self.settings.steps else 1
        if left <= 0 or not updates or not self._learning_rate:
            return {}
        self.has_run = True
        self._optimizer.set_learning_rate(left * self._learning_rate)
        total = torch.zeros((), device=self._device)
        for indices, windows in itertools.islice(self._batches, updates):
            rows = indices.cpu().numpy()
            batch = self._read(rows)._replace(windows=windows)
            loss, states = self._policy.encoder.run_step(self.fast_step, self._learn, batch)
            total += loss.detach()
            if self._states and states is not None:
                self._states.keep(rows, states.detach().cpu().numpy())
        return {"Losses/Pretraining Loss": total / updates}

    def loss(self, features: Tensor, batch: RolloutBatch) -> Tensor:
        """The squared error of the best continuous actions, and each branch's cross-entropy."""
        policy = self._policy
        outputs = policy(features)
        means = outputs.means if policy.form == "clipped" else outputs.means.tanh()
        losses = (means - batch.continuous_actions).square().sum(dim=1)
        if policy.branches.sizes:
            logs = policy.branches.log_probabilities(outputs.scores, batch.forbidden)
            losses = losses - policy.branches.pick(logs, batch.discrete_actions).sum(dim=1)
        return losses.mean()

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:  # or the run had no cloning until now
            self._optimizer.load_state_dict(state)

    def _read(self, rows: np.ndarray) -> RolloutBatch:
        batch = RolloutBatch.of_recording(self._recorded, rows, self._device)
        if self._states:
            batch.observations.append(torch.from_numpy(self._states.before(rows)).to(self._device))
        return batch

    def _learn(self, batch: RolloutBatch) -> tuple[Tensor, Tensor | None]:
        features, states = self._policy.encode(batch.observations, batch.windows)
        loss = self.loss(features, batch)
        self._optimizer.minimize(loss)
        return loss, states

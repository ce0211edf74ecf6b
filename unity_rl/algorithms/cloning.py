"""Behavioural cloning: training a policy to give a recording's actions, beside its algorithm."""

import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unity_rl.acceleration.recording import map_tensors
from unity_rl.acceleration.repeating import Repeater
from unity_rl.algorithms.minibatches import Dealer
from unity_rl.experience.chains import successor_rows
from unity_rl.experience.transitions import Transitions
from unity_rl.experience.windows import Windows
from unity_rl.networks.optimizers import Optimizer
from unity_rl.networks.policy import Policy
from unity_rl.settings.algorithms import LearningSettings
from unity_rl.settings.parts import CloningSettings


class Examples(NamedTuple):
    observations: list[Tensor]
    forbidden: Tensor
    continuous_actions: Tensor
    discrete_actions: Tensor
    windows: Windows[Tensor] | None = None


class Cloning:
    def __init__(
        self,
        policy: Policy,
        recorded: Transitions,
        settings: CloningSettings,
        algorithm: LearningSettings,
        tape: bool,
    ) -> None:
        self.settings = settings
        self.repeater = Repeater(tape)
        self._policy = policy
        self._learning_rate = settings.strength * algorithm.learning_rate
        parameters = (each for each in policy.parameters() if each is not policy.log_deviations)
        self._optimizer = Optimizer(parameters, algorithm, self._learning_rate)

        device, recorded = policy.temperature.device, recorded.with_blank_memory(policy.memory_size)
        arrays = recorded.forbidden, recorded.continuous_actions, recorded.discrete_actions
        self._examples = Examples(
            [torch.from_numpy(array).to(device) for array in recorded.observations],
            *(torch.from_numpy(array).to(device) for array in arrays),  # type: ignore[arg-type]
        )
        self._successors = torch.from_numpy(successor_rows(recorded)).to(device)
        size = min(settings.batch_size or algorithm.batch_size, len(recorded))
        dealer = Dealer(recorded, size, algorithm.remembers, device)
        self._batches = itertools.chain.from_iterable(dealer.epoch() for _ in itertools.count())
        samples = min(settings.samples_per_epoch or len(recorded), len(recorded))
        self.updates_per_round = settings.epochs and settings.epochs * max(samples // size, 1)
        self.has_run = False

    def run(self, updates: int, steps_so_far: int) -> dict[str, Tensor]:
        """Its learning rate falls to 0 over ``steps``, and there it stops. Returns metrics."""
        left = 1 - steps_so_far / self.settings.steps if self.settings.steps else 1
        if left <= 0 or not updates or not self._learning_rate:
            return {}
        self.has_run = True
        self._optimizer.set_learning_rate(left * self._learning_rate)
        total = torch.zeros((), device=self._successors.device)
        for rows, windows in itertools.islice(self._batches, updates):
            batch = map_tensors(operator.itemgetter(rows), self._examples)
            loss, states = self.repeater(self._learn, batch._replace(windows=windows))
            total += loss.detach()
            if states is not None:  # a run that starts mid-episode then has a past to start from
                following = self._successors[rows]
                linked = following >= 0
                self._examples.observations[-1][following[linked]] = states.detach()[linked]
        return {"Losses/Pretraining Loss": total / updates}

    def loss(self, features: Tensor, batch: Examples) -> Tensor:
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

    def _learn(self, batch: Examples) -> tuple[Tensor, Tensor | None]:
        features, states = self._policy.perceive(batch.observations, batch.windows)
        loss = self.loss(features, batch)
        self._optimizer.minimize(loss)
        return loss, states

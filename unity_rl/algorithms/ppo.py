"""Proximal Policy Optimization (Schulman et al., 2017, arXiv:1707.06347).

Advantages are generalised advantage estimates (arXiv:1506.02438), along each agent's own links.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unity_rl.acceleration.recording import map_tensors
from unity_rl.algorithms.base import VALUE_TAG, Algorithm, Context, RowReader
from unity_rl.experience.collector import Controller
from unity_rl.experience.transitions import Transitions
from unity_rl.networks.layers import Mlp
from unity_rl.networks.optimizers import Optimizer, minimize, regression_loss, scheduled
from unity_rl.networks.policy import Outputs, Policy
from unity_rl.settings.algorithms import PpoSettings
from unity_rl.steps import Spec

_VALUES_AT_ONCE = 1024  # bounds the memory that images take as floats


class Minibatch(NamedTuple):
    observations: list[Tensor]
    forbidden: Tensor
    continuous_actions: Tensor  # as drawn, before clipping
    discrete_actions: Tensor
    log_probabilities: Tensor  # [batch], under the policy that acted
    advantages: Tensor  # [batch]
    returns: Tensor  # [batch]

    def rows(self, rows: Tensor) -> "Minibatch":
        return map_tensors(lambda tensor: tensor.index_select(0, rows), self)


class Ppo(Algorithm):
    continuous = discrete = on_policy = True

    @staticmethod
    def make_policy(spec: Spec, settings: PpoSettings) -> Policy:
        policy = Policy(spec, settings, "clipped")
        policy.actor.start_near_zero()
        assert policy.log_deviations is not None
        nn.init.constant_(policy.log_deviations, math.log(settings.initial_deviation))
        return policy

    def __init__(self, context: Context, settings: PpoSettings) -> None:
        super().__init__(context, settings)
        self.settings = settings
        self._rollout: list[Transitions] = []
        self._rollout_size = 0
        # Tensors, so that a recorded update follows their schedules.
        self._clip = torch.tensor(settings.clip, device=context.device)
        self._entropy_weight = torch.tensor(settings.entropy_weight, device=context.device)
        encoder = self.policy.encoder
        self.critic: nn.Module
        if settings.shared_body:
            self.critic = nn.Linear(self.policy.actor.head.in_features, 1)
        else:
            dense = Mlp(encoder.size, settings.hidden_sizes, 1, settings.activation)
            self.critic = nn.Sequential(encoder.twin(), dense)
        self.critic.to(context.device)
        self.actor_optimizer = Optimizer(self.policy.parameters(), settings, settings.learning_rate)
        self.critic_optimizer = Optimizer(
            self.critic.parameters(), settings, settings.critic_learning_rate
        )

    def controller(self) -> Controller:
        return Controller(self.policy, explore=True)

    def store(self, transitions: Transitions) -> None:
        self._rollout.append(transitions)
        self._rollout_size += len(transitions)
        if self.updates == 0:  # later the normaliser holds still, so that each ratio starts at 1
            self.policy.encoder.observe(transitions.observations)

    @property
    def steps_until_update(self) -> int:
        return self.settings.rollout_size - self._rollout_size

    def update(self) -> None:
        settings = self.settings
        if self._rollout_size < settings.rollout_size:
            return
        is_first = self.updates == 0
        rollout = Transitions.concatenate(self._rollout)
        self._rollout, self._rollout_size = [], 0
        self.reward_scaler.update(rollout.rewards)
        self._follow_own_schedules()
        whole = self.prepare(rollout)
        for epoch in range(max(settings.actor_epochs, settings.critic_epochs)):
            order = torch.randperm(len(rollout), device=self.context.device)
            trains = epoch < settings.actor_epochs, epoch < settings.critic_epochs
            learn = functools.partial(self.learn, actor=trains[0], critic=trains[1])
            # Minibatches of one size need one recording. The few rows left over differ each epoch.
            for rows in order[len(order) % settings.batch_size :].split(settings.batch_size):
                self.averages.add(self.repeat(learn, whole.rows(rows), key=trains))
                self.updates += 1
        if not is_first:
            self.policy.encoder.observe(rollout.observations)

    def prepare(self, rollout: Transitions) -> Minibatch:
        """Add the advantages, and the returns that the critic should have predicted."""
        successors = successor_rows(rollout)
        if self.settings.horizon:
            successors = cut_chains(successors, self.settings.horizon)
        last = np.flatnonzero(successors < 0)
        values = self._values(rollout.observations)
        next_values = values[successors]
        next_values[last] = self._values([sensor[last] for sensor in rollout.next_observations])
        gamma = self.settings.gamma
        # δ = r + γ V(s') − V(s). Only a true ending has no future: a time limit bootstraps.
        rewards = rollout.rewards * self.reward_scaler.scale
        errors = rewards + gamma * next_values * ~rollout.terminated - values
        advantages = discounted_sums(errors, successors, gamma * self.settings.gae_lambda)
        self.averages.add({VALUE_TAG: torch.tensor(values.mean())})
        return Minibatch(
            observations=[self.tensor(sensor) for sensor in rollout.observations],
            forbidden=self.tensor(rollout.forbidden),
            continuous_actions=self.tensor(rollout.continuous_actions),
            discrete_actions=self.tensor(rollout.discrete_actions),
            log_probabilities=self.tensor(rollout.log_probabilities),
            advantages=self.tensor((advantages - advantages.mean()) / (advantages.std() + 1e-8)),
            returns=self.tensor(advantages + values),
        )

    def learn(self, batch: Minibatch, actor: bool = True, critic: bool = True) -> dict[str, Tensor]:
        settings, policy = self.settings, self.policy
        metrics: dict[str, Tensor] = {}
        losses, optimizers = [], []
        if actor or settings.shared_body:
            hidden = policy.actor.body(policy.encoder(batch.observations))
        if actor:
            metrics |= self.actor_terms(policy.split(policy.actor.head(hidden)), batch)
            bonus = self._entropy_weight * metrics["Policy/Entropy"]
            losses.append(metrics["Losses/Policy Loss"] - bonus)
            optimizers.append(self.actor_optimizer)
        if critic:
            values = self.critic(hidden if settings.shared_body else batch.observations).flatten()
            loss = metrics["Losses/Value Loss"] = regression_loss(
                values - batch.returns, settings.loss
            )
            losses.append(settings.value_weight * loss if settings.shared_body else loss)
            optimizers.append(self.critic_optimizer)
        minimize(sum(losses[1:], losses[0]), optimizers)
        return metrics

    def actor_terms(self, outputs: Outputs, batch: Minibatch) -> dict[str, Tensor]:
        """L = −E[min(ρ A, clip(ρ, 1 − ε, 1 + ε) A)], with ρ = π(a|s) / π_old(a|s)"""
        log_probabilities, entropies = self.policy.judge(
            outputs, batch.forbidden, batch.continuous_actions, batch.discrete_actions
        )
        # The bound only keeps exp finite when a narrow policy moves far.
        log_ratios = (log_probabilities - batch.log_probabilities).clamp(max=10)
        ratios = log_ratios.exp()
        # The minimum is ρ A up to a ceiling of A + ε |A|, past which it has no gradient.
        ceilings = torch.addcmul(batch.advantages, self._clip, batch.advantages.abs())
        objective = torch.minimum(ratios * batch.advantages, ceilings)
        return {
            "Losses/Policy Loss": -objective.mean(),
            "Policy/Entropy": entropies.mean(),
            "Policy/Approximate KL": (ratios.detach() - 1 - log_ratios.detach()).mean(),
        }

    def state_values(self, observations: list[Tensor], forbidden: Tensor | None = None) -> Tensor:
        if self.settings.shared_body:
            return self.critic(self.policy.actor.body(self.policy.encoder(observations))).flatten()
        return self.critic(observations).flatten()

    def metrics(self) -> dict[str, float]:
        metrics = super().metrics()
        if VALUE_TAG in metrics:
            metrics[f"{VALUE_TAG} Estimate"] = metrics[VALUE_TAG]  # as mlagents-learn names it
        schedules = {"Policy/Epsilon": self._clip, "Policy/Beta": self._entropy_weight}
        return metrics | {tag: value.item() for tag, value in schedules.items()}

    def experience_state(self) -> dict[str, Any]:
        if not self._rollout_size:
            return {}
        return {
            name: list(map(torch.tensor, value))
            if isinstance(value, tuple)
            else torch.tensor(value)
            for name, value in Transitions.concatenate(self._rollout).to_dict().items()
        }

    def load_experience(self, state: dict[str, Any] | None, read_rows: RowReader) -> int:
        if state:
            arrays: dict[str, Any] = {
                name: tuple(map(Tensor.numpy, value)) if isinstance(value, list) else value.numpy()
                for name, value in state.items()
            }
            rollout = Transitions(**arrays)
            # A new tracker counts from 0 again, and -1 means no link, so these go below both.
            shift = rollout.numbers[-1] + 2
            previous = np.where(rollout.previous == -1, -1, rollout.previous - shift)
            rollout = dataclasses.replace(
                rollout, numbers=rollout.numbers - shift, previous=previous
            )
            self._rollout, self._rollout_size = [rollout], len(rollout)
        return 0

    def _follow_own_schedules(self) -> None:
        settings, progress = self.settings, self.progress
        clip = settings.clip, settings.final_clip, settings.clip_schedule
        weight = settings.entropy_weight, settings.final_entropy_weight, settings.entropy_schedule
        self._clip.fill_(scheduled(*clip, progress))
        self._entropy_weight.fill_(scheduled(*weight, progress))

    @torch.no_grad()
    def _values(self, observations: Sequence[np.ndarray]) -> np.ndarray:
        parts = []
        for start in range(0, len(observations[0]), _VALUES_AT_ONCE):
            inputs = [
                self.tensor(sensor[start : start + _VALUES_AT_ONCE]) for sensor in observations
            ]
            parts.append(self.state_values(inputs))
        return torch.cat(parts).cpu().numpy()


def successor_rows(rollout: Transitions) -> np.ndarray:
    """The row of the same episode's next transition, or -1 if the rollout does not hold one."""
    successors = np.full(len(rollout), -1)
    previous_rows = np.searchsorted(rollout.numbers[:-1], rollout.previous)
    linked = rollout.numbers[previous_rows] == rollout.previous
    successors[previous_rows[linked]] = np.flatnonzero(linked)
    return successors


def cut_chains(successors: np.ndarray, length: int) -> np.ndarray:
    """Unlink every so many transitions of an episode, so that the critic stands in for the rest."""
    predecessors, linked = np.full(len(successors), -1), np.flatnonzero(successors >= 0)
    predecessors[successors[linked]] = linked
    places = discounted_sums(np.ones(len(successors)), predecessors, 1.0)  # counting from 1
    return np.where(places % length == 0, -1, successors)


def discounted_sums(errors: np.ndarray, successors: np.ndarray, decay: float) -> np.ndarray:
    """A_t = δ_t + γλ A_{t+1}. Each pass doubles how far ahead the sums reach."""
    sums, weights = errors, np.where(successors < 0, 0, decay).astype(errors.dtype)
    while weights.any():
        sums = sums + weights * sums[successors]
        weights = weights * weights[successors]
        successors = successors[successors]
    return sums

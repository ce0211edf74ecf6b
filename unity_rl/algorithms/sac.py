"""Soft Actor-Critic.

By default this is the form with target critics and a learned temperature (Haarnoja et al., 2018,
arXiv:1812.05905). ``value_network`` selects the original, with a state-value network and its
target (arXiv:1801.01290).
"""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unity_rl.algorithms.bookkeeping import Averages, UpdateSchedule
from unity_rl.errors import InputError
from unity_rl.experience.replay import Replay
from unity_rl.experience.transitions import Transitions
from unity_rl.networks.layers import StackedMlp
from unity_rl.networks.normalizers import RewardScaler
from unity_rl.networks.optimizers import Adam, TargetUpdater
from unity_rl.networks.policy import Policy
from unity_rl.settings.algorithms import SacSettings
from unity_rl.steps import Spec


class Batch(NamedTuple):
    features: Tensor  # [batch, features], normalised observations
    actions: Tensor  # [batch, actions]
    rewards: Tensor  # [batch], scaled n-step sums
    discounts: Tensor  # [batch]
    next_features: Tensor


def make_policy(spec: Spec, settings: SacSettings) -> Policy:
    return Policy(spec, settings.hidden_sizes, settings.activation, settings.normalize_observations)


def check_spec(behavior: str, spec: Spec) -> None:
    if spec.discrete_branches or not spec.continuous_actions:
        problem = "SAC here needs continuous actions and no discrete ones"
    elif any(len(sensor.shape) > 2 for sensor in spec.sensors):
        problem = "SAC here reads vector observations, not images or grids"
    elif not any(sensor.size for sensor in spec.sensors):
        problem = "There is nothing to learn from without observations"
    else:
        return
    raise InputError(f"Behaviour '{behavior}' has {spec}. {problem}: change the agent to match.")


class Sac:
    def __init__(self, spec: Spec, settings: SacSettings, device: torch.device, seed: int) -> None:
        self.settings = settings
        self.updates = 0
        self.replay = Replay(spec, settings.replay_size, seed)
        self.reward_scaler = RewardScaler(settings.gamma, settings.normalize_rewards)
        self._device = device
        self._schedule = UpdateSchedule(settings.steps_per_update, settings.warmup)
        self._averages = Averages()
        self._target_entropy = settings.target_entropy_per_action * spec.continuous_actions

        def network(members: int, inputs: int) -> StackedMlp:
            return StackedMlp(
                members, inputs, settings.hidden_sizes, 1, settings.activation, settings.layer_norm
            )

        self.policy = make_policy(spec, settings).to(device)
        features = self.policy.feature_size
        self.critics = network(2, features + spec.continuous_actions).to(device)
        self.value = network(1, features).to(device) if settings.value_network else None
        tracked = self.value or self.critics
        self.target = copy.deepcopy(tracked).requires_grad_(False)
        self._target_updater = TargetUpdater(self.target, tracked, settings.tau)
        self.log_temperature = nn.Parameter(
            torch.tensor(math.log(settings.temperature), device=device), settings.learn_temperature
        )

        # Adam treats each parameter apart, so losses that share none can share a step.
        after_critics = [*self.policy.parameters(), *(self.value or nn.Identity()).parameters()]
        if settings.learn_temperature:
            after_critics.append(self.log_temperature)
        self._critic_optimizer = Adam(self.critics.parameters(), settings.learning_rate)
        self._actor_optimizer = Adam(after_critics, settings.learning_rate)

    def observe(self, transitions: Transitions) -> None:
        self.policy.normalizer.update(transitions.observations)
        self.reward_scaler.update(transitions.rewards)
        self.replay.add(transitions)
        has_a_batch = self.replay.transition_count >= self.settings.batch_size
        self._schedule.add(len(transitions), has_a_batch)

    def update(self) -> None:
        for _ in range(self._schedule.take()):
            self._averages.add(self.learn(self.sample_batch()))
            self.updates += 1

    def learn(self, batch: Batch) -> dict[str, Tensor]:
        """One gradient step on every network."""
        critic_losses = self.critic_losses(batch)
        self._critic_optimizer.minimize(critic_losses.sum())

        soft_values, log_probabilities = self.soft_values(self.critics, batch.features)
        mean_value, entropy = soft_values.mean(), -log_probabilities.detach().mean()
        # J(π) = E[α log π(a|s) − Q(s, a)]
        loss = policy_loss = -mean_value
        metrics = {}
        if self.value:
            metrics["Losses/Value Loss"] = self.value_loss(batch.features, soft_values)
            loss = loss + metrics["Losses/Value Loss"]
        if self.settings.learn_temperature:
            loss = loss + self.temperature_loss(entropy)
        self._actor_optimizer.minimize(loss)

        self._target_updater.step()
        return metrics | {
            "Losses/Q1 Loss": critic_losses[0],
            "Losses/Q2 Loss": critic_losses[1],
            "Losses/Policy Loss": policy_loss,
            "Policy/Entropy": entropy,
            "Policy/Extrinsic Value": mean_value,
        }

    def soft_values(self, critics: StackedMlp, features: Tensor) -> tuple[Tensor, Tensor]:
        """V(s) = min Q(s, a) − α log π(a|s) for a fresh a ~ π, and that log π. Both [batch]."""
        actions, log_probabilities = self.policy.sample(features)
        first, second = critics(torch.cat([features, actions], dim=1)).squeeze(2)
        temperature = self.log_temperature.detach().exp()
        return torch.minimum(first, second) - temperature * log_probabilities, log_probabilities

    def critic_losses(self, batch: Batch) -> Tensor:
        """J(Q) = E[(Q(s, a) − r − γ^k V̄(s'))²], for each of the two critics."""
        with torch.no_grad():
            if self.value:
                next_values = self.target(batch.next_features).flatten()
            else:
                next_values, _ = self.soft_values(self.target, batch.next_features)
            targets = batch.rewards + batch.discounts * next_values
        estimates = self.critics(torch.cat([batch.features, batch.actions], dim=1)).squeeze(2)
        return (estimates - targets).square().mean(dim=1)

    def value_loss(self, features: Tensor, soft_values: Tensor) -> Tensor:
        """J(V) = E[(V(s) − min Q(s, a) + α log π(a|s))²]"""
        assert self.value is not None
        return (self.value(features).flatten() - soft_values.detach()).square().mean()

    def temperature_loss(self, entropy: Tensor) -> Tensor:
        """J(α) = log α (H − H̄), so α falls while the entropy is above its target."""
        return self.log_temperature * (entropy - self._target_entropy)

    def sample_batch(self) -> Batch:
        settings = self.settings
        sample = self.replay.sample(settings.batch_size, settings.n_step, settings.gamma)

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(self._device)

        return Batch(
            features=self.policy.normalizer([tensor(array) for array in sample.observations]),
            actions=tensor(sample.continuous_actions),
            rewards=tensor(sample.rewards * self.reward_scaler.scale),
            discounts=tensor(sample.discounts),
            next_features=self.policy.normalizer([tensor(a) for a in sample.next_observations]),
        )

    def metrics(self) -> dict[str, float]:
        metrics = self._averages.take()
        if metrics:
            metrics["Policy/Extrinsic Value"] /= self.reward_scaler.scale
            metrics["Policy/Continuous Entropy Coeff"] = math.exp(self.log_temperature.item())
        return metrics

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return parts | {"log_temperature": self.log_temperature.detach(), "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.log_temperature.data.copy_(state["log_temperature"])
        self.updates = state["updates"]

    def _parts(self) -> dict[str, Any]:
        return {
            "policy": self.policy,
            "critics": self.critics,
            "target": self.target,
            "critic_optimizer": self._critic_optimizer,
            "actor_optimizer": self._actor_optimizer,
            "reward_scaler": self.reward_scaler,
            "schedule": self._schedule,
        } | ({"value": self.value} if self.value else {})

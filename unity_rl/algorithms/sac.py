"""Soft Actor-Critic, for continuous, discrete and hybrid actions.

By default this is the form with target critics and a learned temperature (Haarnoja et al., 2018,
arXiv:1812.05905). ``value_network`` selects the original, with a state-value network and its
target (arXiv:1801.01290).

A critic takes the continuous action as input and gives one value per discrete action. Q is the
mean over branches of the chosen values, so its expectation under the policy is exact.

Each reward stream has its own head, target and entropy bonus. The actor follows their mean.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import CRITIC_LOSS_TAGS, ENTROPY_TAG, Context
from unity_rl.algorithms.off_policy import OffPolicyAlgorithm
from unity_rl.buffers.replay import ReplayBatch
from unity_rl.models.critics import Critics, Observed
from unity_rl.models.optimizers import Target, minimize
from unity_rl.models.policy import Outputs, Policy, sample_squashed
from unity_rl.rollout.collector import Controller
from unity_rl.settings.algorithms import SACSettings
from unity_rl.types import Spec


class SoftValues(NamedTuple):
    values: Tensor  # [streams, batch]
    entropies: dict[str, Tensor]  # [batch], for each kind of action that the behaviour has
    outputs: Outputs


class SAC(OffPolicyAlgorithm):
    continuous = discrete = stochastic = True
    settings: SACSettings

    @staticmethod
    def make_policy(spec: Spec, settings: SACSettings) -> Policy:
        return Policy(spec, settings, "squashed")

    def __init__(self, context: Context, settings: SACSettings) -> None:
        super().__init__(context, settings)
        spec, device = context.spec, context.device
        outputs = sum(spec.discrete_branches) or 1
        self.critics = self.make_critics(2, spec.continuous_actions, outputs)
        self.value = self.make_critics(1, 0, 1) if settings.value_network else None
        self.target = Target(self.value or self.critics, settings)
        sizes = {"Continuous": spec.continuous_actions, "Discrete": spec.discrete_branches}
        start = math.log(settings.temperature)
        self.log_temperatures = nn.ParameterDict(
            {kind: nn.Parameter(torch.tensor(start)) for kind, size in sizes.items() if size}
        ).to(device)
        self.networks |= {"critics": self.critics, "target": self.target}
        self.networks["log_temperatures"] = self.log_temperatures

        # Only the critics train the policy's body. The actor reads its features.
        add, rate = self.add_optimizer, settings.learning_rate
        critic_parameters = [*self.critics.shared_parameters(), *self.policy.body_parameters()]
        self.critic_optimizers = [
            add("critic_optimizer", critic_parameters, rate),
            *self.add_head_optimizers("critic_optimizer", self.critics.signal_heads, rate),
        ]
        self.actor_optimizer = add("actor_optimizer", self.policy.actor.parameters(), rate)
        temperatures = self.log_temperatures.parameters()
        self.temperature_optimizer = add("temperature_optimizer", temperatures, rate)
        if self.value:
            self.networks["value"] = self.value
            self.value_optimizers = [
                add("value_optimizer", self.value.shared_parameters(), rate),
                *self.add_head_optimizers("value_optimizer", self.value.signal_heads, rate),
            ]

    def controller(self) -> Controller:
        return Controller(self.policy, explore=True, warmup=self.warmup)

    def update(self) -> None:
        for _ in range(self.schedule.take()):
            batch = self.sample()
            metrics, errors = self.run_step(self.learn, batch)
            self.target.step()
            self.finish_update(batch, metrics, errors)

    def learn(self, batch: ReplayBatch) -> tuple[dict[str, Tensor], Tensor]:
        """One gradient step. Returns metrics and TD errors."""
        features, states = self.policy.encode(batch.observations, batch.windows)
        if states is not None:
            # The states in replay are what an earlier LSTM made of the past. So s' gets the one
            # that follows the last of its k steps in this batch.
            last_rows = torch.arange(-1, len(states) - 1, device=states.device) + batch.steps
            memory = states.detach().index_select(0, last_rows)
            batch = batch._replace(next_observations=[*batch.next_observations[:-1], memory])
        seen = Observed(features, batch.observations, batch.windows)

        # J(Q) = E[(Q(s, a) − r − γ^k V̄(s'))²]
        errors = self.critic_errors(seen, batch)
        critic_losses = self.critic_losses(errors, batch.weights)
        minimize(critic_losses.sum(), self.critic_optimizers)
        metrics = {"Losses/Q1 Loss": critic_losses[0], "Losses/Q2 Loss": critic_losses[1]}

        # J(π) = E[α log π(a|s) − Q(s, a)]. The losses below share no parameter with it, so one
        # backward pass serves them all.
        seen = seen.detach()
        soft = self.soft_values(self.critics, seen, batch.forbidden)
        means = soft.values.mean(dim=1)
        metrics |= self.value_metrics(means)
        loss = metrics["Losses/Policy Loss"] = -self.mean_of_streams(means, 0)
        optimizers = [self.actor_optimizer]
        if self.value:  # J(V) = E[(V(s) − min Q(s, a) + α log π(a|s))²]
            misses = self.value.estimate(seen).squeeze(3) - soft.values.detach()
            metrics["Losses/Value Loss"] = self.critic_losses(misses, batch.weights).squeeze(0)
            loss = loss + metrics["Losses/Value Loss"]
            optimizers += self.value_optimizers
        entropies = {kind: each.detach().mean() for kind, each in soft.entropies.items()}
        if self.settings.learn_temperature:
            loss = loss + self.temperature_loss(entropies, batch.forbidden)
            optimizers.append(self.temperature_optimizer)
        if self.context.mlagents_logs:
            metrics[ENTROPY_TAG] = self.policy.mlagents_entropy(soft.outputs, batch.forbidden)
        else:
            metrics[ENTROPY_TAG] = _total(*entropies.values())
        minimize(loss, optimizers)
        return metrics, self.mean_of_streams(errors, 1)

    def soft_values(self, critics: Critics, seen: Observed, forbidden: Tensor) -> SoftValues:
        """V(s) = min Q(s, a) + α H, with a fresh continuous a ~ π, averaged over discrete ones."""
        outputs = self.policy(seen.features)
        actions, entropies = None, {}
        if "Continuous" in self.log_temperatures:
            actions, log_probabilities = sample_squashed(outputs)
            entropies["Continuous"] = -log_probabilities
        values = critics.estimate(seen, actions)  # [2, streams, batch, discrete actions or 1]
        if branch_count := len(self.policy.branches.sizes):
            logs = self.policy.branches.log_probabilities(outputs.scores, forbidden)
            probabilities = logs.exp()
            values = (probabilities * values).sum(dim=3, keepdim=True) / branch_count
            entropies["Discrete"] = -(probabilities * logs).sum(dim=1)
        bonuses = [self.log_temperatures[kind].detach().exp() * h for kind, h in entropies.items()]
        return SoftValues(_total(torch.minimum(*values.squeeze(3)), *bonuses), entropies, outputs)

    def critic_errors(self, seen: Observed, batch: ReplayBatch) -> Tensor:
        """Q(s, a) − r − γ^k V̄(s'), as [2, streams, batch]."""
        with torch.no_grad():
            following = self.read(batch.next_observations)
            if self.value:
                next_values = self.target.network.estimate(following)[0, :, :, 0]
            else:
                soft = self.soft_values(self.target.network, following, batch.next_forbidden)
                next_values = soft.values
            targets = batch.rewards + self.discounts(batch) * next_values
        estimates = self.critics.estimate(seen, batch.continuous_actions)
        if self.policy.branches.sizes:
            estimates = self.policy.branches.pick(estimates, batch.discrete_actions).mean(dim=3)
        return estimates.flatten(2) - targets

    def temperature_loss(self, entropies: dict[str, Tensor], forbidden: Tensor) -> Tensor:
        """J(α) = log α (H − H̄), so α falls while the entropy is above its target."""
        settings = self.settings
        targets: dict[str, Tensor | float] = {
            "Continuous": settings.target_entropy_per_action * self.context.spec.continuous_actions
        }
        if "Discrete" in entropies:
            largest = self.policy.branches.largest_entropy(forbidden).mean()
            targets["Discrete"] = settings.target_entropy_fraction * largest
        return _total(*(self.log_temperatures[k] * (h - targets[k]) for k, h in entropies.items()))

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> Tensor:
        return self.soft_values(self.critics, self.read(observations), forbidden).values[0]

    def value_layers(self) -> list[nn.Module]:
        networks = self.critics, self.value, self.target.network
        return [head for each in networks if each for head in each.heads]

    def rescale_values(self, ratio: float) -> None:
        super().rescale_values(ratio)
        if self.settings.learn_temperature:  # it is in the rewards' units too
            for log_temperature in self.log_temperatures.values():
                log_temperature.data.add_(math.log(ratio))

    def follow_schedules(self) -> None:
        super().follow_schedules()
        if not self.settings.learn_temperature:  # the setting beats a loaded value
            for log_temperature in self.log_temperatures.values():
                log_temperature.data.fill_(math.log(self.settings.temperature))

    def metrics(self) -> dict[str, float]:
        metrics = super().metrics()
        if self.context.mlagents_logs:  # it reports half the squared error
            metrics |= {tag: metrics[tag] / 2 for tag in CRITIC_LOSS_TAGS if tag in metrics}
        return metrics | {
            f"Policy/{kind} Entropy Coeff": log_temperature.exp().item()
            for kind, log_temperature in self.log_temperatures.items()
        }


def _total(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first)

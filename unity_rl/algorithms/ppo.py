"""Proximal Policy Optimization (Schulman et al., 2017, arXiv:1707.06347).

Advantages are generalised advantage estimates (arXiv:1506.02438), along each agent's own links.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import ENTROPY_TAG, VALUE_TAG, Context
from unity_rl.algorithms.on_policy import Minibatch, OnPolicyAlgorithm
from unity_rl.experience.chains import cut_chains, discounted_sums, successor_rows
from unity_rl.experience.collector import Controller
from unity_rl.experience.transitions import Transitions
from unity_rl.networks.layers import Mlp
from unity_rl.networks.optimizers import Optimizer, minimize, regression_loss
from unity_rl.networks.policy import Outputs
from unity_rl.settings.algorithms import PpoSettings


class Ppo(OnPolicyAlgorithm):
    def __init__(self, context: Context, settings: PpoSettings) -> None:
        super().__init__(context, settings)
        self.settings = settings
        policy = self.policy
        self.critic: nn.Linear | nn.ModuleList
        if settings.shared_body:
            self.critic = nn.Linear(policy.actor.head.in_features, 1)
        else:
            dense = Mlp(policy.feature_size, settings.hidden_sizes, 1, settings.activation)
            self.critic = nn.ModuleList([policy.encoder.twin(), dense])
        self.critic.to(context.device)
        self.actor_optimizer = Optimizer(policy.parameters(), settings, settings.learning_rate)
        self.critic_optimizer = Optimizer(
            self.critic.parameters(), settings, settings.critic_learning_rate
        )

    def controller(self) -> Controller:
        return Controller(self.policy, explore=True)

    def prepare(self, rollout: Transitions) -> Minibatch:
        # Past a cut, or the rollout's end, the critic stands in for the rest of the episode.
        successors = cut_chains(successor_rows(rollout), self.settings.horizon)
        last = np.flatnonzero(successors < 0)
        values = self._values(rollout.observations, np.arange(len(rollout)))
        next_values = values[successors]
        next_values[last] = self._values(rollout.next_observations, last)
        gamma = self.settings.gamma
        # δ = r + γ V(s') − V(s). Only a true ending has no future: a time limit bootstraps.
        rewards = rollout.rewards * self.reward_scaler.scale
        errors = rewards + gamma * next_values * ~rollout.terminated - values
        advantages = discounted_sums(errors, successors, gamma * self.settings.gae_lambda)
        self.averages.add({VALUE_TAG: torch.tensor(values.mean())})
        return self.to_minibatch(rollout, advantages, returns=advantages + values)

    def learn(self, batch: Minibatch, actor: bool = True, critic: bool = True) -> dict[str, Tensor]:
        settings, policy = self.settings, self.policy
        metrics: dict[str, Tensor] = {}
        losses, optimizers = [], []
        if actor or settings.shared_body:
            hidden = policy.actor.body(policy.perceive(batch.observations, batch.windows)[0])
        if actor:
            loss, metrics = actor_loss(self, policy.split(policy.actor.head(hidden)), batch)
            losses.append(loss)
            optimizers.append(self.actor_optimizer)
        if critic:
            shared = settings.shared_body
            values = self.critic(hidden) if shared else self.state_values(batch.observations)
            loss = metrics["Losses/Value Loss"] = regression_loss(
                values.flatten() - batch.returns, settings.loss
            )
            losses.append(settings.value_weight * loss if shared else loss)
            optimizers.append(self.critic_optimizer)
        minimize(sum(losses[1:], losses[0]), optimizers)
        return metrics

    def state_values(self, observations: list[Tensor], forbidden: Tensor | None = None) -> Tensor:
        if isinstance(self.critic, nn.Linear):
            features, _ = self.policy.perceive(observations)
            return self.critic(self.policy.actor.body(features)).flatten()
        encoder, dense = self.critic
        return dense(self.critic_features(encoder, observations)).flatten()

    def value_layers(self) -> list[nn.Module]:
        critic = self.critic
        return [critic if isinstance(critic, nn.Linear) else critic[1].get_submodule("head")]

    @torch.no_grad()
    def _values(self, observations: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
        values = np.empty(len(rows), np.float32)
        for start in range(0, len(rows), self.rows_at_once):
            part = slice(start, start + self.rows_at_once)
            inputs = [self.tensor(sensor[rows[part]]) for sensor in observations]
            values[part] = self.state_values(inputs).cpu().numpy()
        return values


def actor_loss(
    algorithm: OnPolicyAlgorithm, outputs: Outputs, batch: Minibatch
) -> tuple[Tensor, dict[str, Tensor]]:
    """L = −E[min(ρ A, clip(ρ, 1 − ε, 1 + ε) A)] − β H, with ρ = π(a|s) / π_old(a|s); and metrics.

    With separate ratios, each continuous action and each branch has a ρ, and E is over them too.
    """
    policy, advantages = algorithm.policy, batch.advantages
    actions = batch.forbidden, batch.continuous_actions, batch.discrete_actions
    if algorithm.separate_ratios:
        log_probabilities = policy.log_probabilities_by_action(outputs, *actions)
        entropy = logged_entropy = policy.mlagents_entropy(outputs, batch.forbidden)
        advantages = advantages[:, None]
    else:
        log_probabilities, entropies = policy.judge(outputs, *actions)
        entropy = logged_entropy = entropies.mean()
        if algorithm.context.mlagents_logs:
            logged_entropy = policy.mlagents_entropy(outputs, batch.forbidden)
    # The bound only keeps exp finite when a narrow policy moves far.
    log_ratios = (log_probabilities - batch.log_probabilities).clamp(max=10)
    ratios = log_ratios.exp()
    # The minimum is ρ A up to a ceiling of A + ε |A|, past which it has no gradient.
    ceilings = torch.addcmul(advantages, algorithm.clip, advantages.abs())
    policy_loss = -torch.minimum(ratios * advantages, ceilings).mean()
    divergences = ratios.detach() - 1 - log_ratios.detach()  # those of independent actions add up
    return policy_loss - algorithm.entropy_weight * entropy, {
        "Losses/Policy Loss": policy_loss,
        ENTROPY_TAG: logged_entropy,
        "Policy/Approximate KL": divergences.sum() / len(divergences),
    }

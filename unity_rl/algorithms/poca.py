"""Multi-Agent POsthumous Credit Assignment (Cohen et al., 2021, arXiv:2111.05992).

The actor and its objective are PPO's. The critic sees the whole group, and an agent's advantage is
the group's return less a baseline that knows every action but its own.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import VALUE_TAG, Context
from unity_rl.algorithms.on_policy import Minibatch, OnPolicyAlgorithm
from unity_rl.algorithms.ppo import actor_loss
from unity_rl.experience.chains import cut_chains, discounted_sums, successor_rows
from unity_rl.experience.collector import Controller
from unity_rl.experience.teammates import find_teammates
from unity_rl.experience.transitions import Transitions
from unity_rl.networks.group_critic import GroupCritic
from unity_rl.networks.optimizers import Optimizer, minimize, regression_loss
from unity_rl.settings.algorithms import PocaSettings
from unity_rl.signals.base import flat_actions

_BASELINE_TAG = "Policy/Extrinsic Baseline Estimate"


class Groups(NamedTuple):
    """Each agent, and then its teammates."""

    observations: list[Tensor]  # per sensor, [batch × members, ...]
    actions: Tensor  # [batch, members, actions]
    present: Tensor  # [batch, members], 0 or 1


class Poca(OnPolicyAlgorithm):
    def __init__(self, context: Context, settings: PocaSettings) -> None:
        super().__init__(context, settings)
        self.settings = settings
        policy, spec = self.policy, context.spec
        actions = spec.continuous_actions + sum(spec.discrete_branches)
        self.critic_encoder = policy.encoder.twin()
        self.critic = GroupCritic(policy.feature_size, actions, settings).to(context.device)
        self.actor_optimizer = Optimizer(policy.parameters(), settings, settings.learning_rate)
        self.critic_optimizer = Optimizer(
            [*self.critic_encoder.parameters(), *self.critic.parameters()],
            settings,
            settings.critic_learning_rate,
        )

    def controller(self) -> Controller:
        return Controller(self.policy, explore=True, notes_groups=True)

    def passes_per_row(self, first: Transitions | None) -> int:
        """The critic reads each member of a row's group."""
        return 1 + (find_teammates(first).rows.shape[1] if first else 1)

    def count_rewards(self, rollout: Transitions) -> None:
        members, rewards, heirs = find_teammates(rollout)
        self.reward_scaler.update(rewards[heirs], agents=members.shape[1])

    def prepare(self, rollout: Transitions) -> Minibatch:
        members, rewards, heirs = find_teammates(rollout)
        # An agent that leaves early takes over the rest of a teammate's episode.
        successors = cut_chains(successor_rows(rollout), self.settings.horizon)[heirs]
        rewards, terminated = rewards[heirs], rollout.terminated[heirs]

        values, baselines = self._estimates(rollout, rollout.observations, members)
        last = np.flatnonzero(successors < 0)
        survivors = members[heirs[last]]
        survivors[rollout.terminated[survivors]] = -1
        next_values = values[successors]
        next_values[last], _ = self._estimates(rollout, rollout.next_observations, survivors)

        # y = V + Σ (γλ)^k δ, with δ = r + γ V' − V; and A = y − Q
        gamma = self.settings.gamma
        errors = rewards * self.reward_scaler.scale + gamma * next_values * ~terminated - values
        returns = values + discounted_sums(errors, successors, gamma * self.settings.gae_lambda)
        means = {VALUE_TAG: values.mean(), _BASELINE_TAG: baselines.mean()}
        self.averages.add({tag: torch.tensor(mean) for tag, mean in means.items()})
        whole = self.to_minibatch(rollout, returns - baselines, returns)
        return whole._replace(teammates=self.tensor(members))

    def select(self, whole: Minibatch, rows: Tensor) -> Minibatch:
        batch = super().select(whole, rows)
        actions = whole.continuous_actions, whole.discrete_actions
        return batch._replace(teammates=self._gather(whole.observations, *actions, batch.teammates))

    def learn(self, batch: Minibatch, actor: bool = True, critic: bool = True) -> dict[str, Tensor]:
        metrics: dict[str, Tensor] = {}
        losses, optimizers = [], []
        if actor:
            features, _ = self.policy.perceive(batch.observations, batch.windows)
            loss, metrics = actor_loss(self, self.policy(features), batch)
            losses.append(loss)
            optimizers.append(self.actor_optimizer)
        if critic:
            errors = torch.stack(self.judge(batch.teammates)) - batch.returns
            value_loss, baseline_loss = regression_loss(errors, self.settings.loss)
            metrics |= {"Losses/Value Loss": value_loss, "Losses/Baseline Loss": baseline_loss}
            losses.append(value_loss + baseline_loss)
            optimizers.append(self.critic_optimizer)
        minimize(sum(losses[1:], losses[0]), optimizers)
        return metrics

    def judge(self, groups: Groups) -> tuple[Tensor, Tensor]:
        """The value V of each group, and the baseline Q of its first member. Both [batch]."""
        features = self.critic_features(self.critic_encoder, groups.observations)
        return self.critic(features.view(*groups.present.shape, -1), groups.actions, groups.present)

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> None:
        return None  # it values groups, and not agents

    def value_layers(self) -> list[nn.Module]:
        return [self.critic.value_head.head, self.critic.baseline_head.head]

    def metrics(self) -> dict[str, float]:
        metrics = super().metrics()
        if _BASELINE_TAG in metrics:
            metrics[_BASELINE_TAG] /= self.reward_scaler.scale
        return metrics

    def _gather(
        self, observations: list[Tensor], continuous: Tensor, discrete: Tensor, members: Tensor
    ) -> Groups:
        """``members`` is [batch, members] of rows, or -1."""
        actions = flat_actions(continuous[members], discrete[members], self.policy.branches)
        seen = [sensor[members.flatten()] for sensor in observations]
        return Groups(seen, actions, (members >= 0).float())

    @torch.no_grad()
    def _estimates(
        self, rollout: Transitions, observations: tuple[np.ndarray, ...], members: np.ndarray
    ) -> np.ndarray:
        """[2, rows of ``members``], the values and the baselines."""
        seen = list(map(self.tensor, observations))
        actions = self.tensor(rollout.continuous_actions), self.tensor(rollout.discrete_actions)
        parts = self.tensor(members).split(max(self.rows_at_once // members.shape[1], 1))
        estimates = [torch.stack(self.judge(self._gather(seen, *actions, each))) for each in parts]
        return torch.cat(estimates, dim=1).cpu().numpy()

"""Multi-Agent POsthumous Credit Assignment (Cohen et al., 2021, arXiv:2111.05992).

The actor and its objective are PPO's. The critic sees the whole group, and an agent's advantage is
the group's return less a baseline that knows every action but its own.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import VALUE_TAG, Context
from unity_rl.algorithms.ppo import Minibatch, OnPolicyAlgorithm, actor_loss
from unity_rl.buffers.sequences import cut_chains, discounted_sums, find_teammates, successor_rows
from unity_rl.models.layers import MLP, SetAttention
from unity_rl.models.optimizers import Optimizer, minimize, regression_loss
from unity_rl.rewards.base import flat_actions
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import POCASettings


class GroupCritic(nn.Module):
    def __init__(self, features: int, actions: int, settings: POCASettings) -> None:
        super().__init__()
        size, activation = settings.attention_size, settings.activation
        first, rest = settings.hidden_sizes[:1], settings.hidden_sizes[1:]
        self.observer = MLP(features, first, size, activation)
        self.actor = MLP(features + actions, first, size, activation)
        self.attention = SetAttention(size)
        # A mean forgets how many it was taken over, so the heads are told.
        self.value_head = MLP(size + 1, rest, 1, activation)
        self.baseline_head = MLP(size + 1, rest, 1, activation)

    def forward(self, features: Tensor, actions: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """V(o₁ … o_k) and Q(o₁, (o₂, a₂) … (o_k, a_k)), from [batch, members, ·]. Both [batch]."""
        observed = self.observer(features)
        others = self.actor(torch.cat([features[:, 1:], actions[:, 1:]], dim=2))
        members = torch.cat([observed, torch.cat([observed[:, :1], others], dim=1)])
        present = present.repeat(2, 1)
        counts = present.sum(dim=1, keepdim=True).log1p()
        whole, without_action = torch.cat([self.attention(members, present), counts], 1).chunk(2)
        return self.value_head(whole).flatten(), self.baseline_head(without_action).flatten()


_BASELINE_TAG = "Policy/Extrinsic Baseline Estimate"


class Groups(NamedTuple):
    """Each agent, and then its teammates."""

    observations: list[Tensor]  # per sensor, [batch × members, ...]
    actions: Tensor  # [batch, members, actions]
    present: Tensor  # [batch, members], 0 or 1


class POCA(OnPolicyAlgorithm):
    def __init__(self, context: Context, settings: POCASettings) -> None:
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
        return Controller(self.policy, explore=True, tracks_groups=True)

    def passes_per_row(self, first: Transitions | None) -> int:
        """The critic reads each member of a row's group."""
        return 1 + (find_teammates(first).rows.shape[1] if first else 1)

    def count_rewards(self, rollout: Transitions) -> None:
        members, rewards, successors = find_teammates(rollout)
        self.reward_scaler.update(rewards[successors], agents=members.shape[1])

    def prepare(self, rollout: Transitions) -> Minibatch:
        members, rewards, successors = find_teammates(rollout)
        # An agent that leaves early takes over the rest of a teammate's episode.
        successors = cut_chains(successor_rows(rollout), self.settings.horizon)[successors]
        rewards, terminated = rewards[successors], rollout.terminated[successors]

        values, baselines = self._estimates(rollout, rollout.observations, members)
        last = np.flatnonzero(successors < 0)
        survivors = members[successors[last]]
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
            features, _ = self.policy.encode(batch.observations, batch.windows)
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

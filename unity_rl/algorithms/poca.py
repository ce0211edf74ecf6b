"""Multi-Agent POsthumous Credit Assignment (Cohen et al., 2021, arXiv:2111.05992).

The actor and the update are PPO's. The critic sees the whole group, and an agent's advantage is
the group's return less a baseline that knows every action but its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import VALUE_TAG
from unity_rl.algorithms.ppo import PPO, generalized_advantages
from unity_rl.buffers.rollout import RolloutBatch
from unity_rl.buffers.sequences import cut_chains, find_teammates, successor_rows
from unity_rl.models.layers import MLP, SetAttention
from unity_rl.models.optimizers import regression_loss
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import POCASettings

_BASELINE_TAG = "Policy/Extrinsic Baseline Estimate"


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


class Groups(NamedTuple):
    """Each agent, and then its teammates."""

    observations: list[Tensor]  # per sensor, [batch × members, ...]
    actions: Tensor  # [batch, members, actions]
    present: Tensor  # [batch, members], 0 or 1


class POCA(PPO):
    settings: POCASettings
    critic: GroupCritic

    def make_critic(self) -> dict[str, nn.Module]:
        policy, spec = self.policy, self.context.spec
        actions = spec.continuous_actions + sum(spec.discrete_branches)
        self.critic_encoder = policy.encoder.duplicate()
        self.critic = GroupCritic(policy.feature_size, actions, self.settings)
        return {"critic_encoder": self.critic_encoder, "critic": self.critic}

    def controller(self) -> Controller:
        return Controller(self.policy, explore=True, tracks_groups=True)

    def count_rewards(self, steps: Transitions) -> None:
        members, rewards, outcome_rows = find_teammates(steps)
        self.reward_scaler.update(rewards[outcome_rows], agents=members.shape[1])

    def prepare(self, steps: Transitions) -> RolloutBatch:
        settings = self.settings
        members, rewards, outcome_rows = find_teammates(steps)
        # An agent that leaves early takes over the rest of a teammate's episode.
        successors = cut_chains(successor_rows(steps), settings.horizon)[outcome_rows]
        rewards = rewards[outcome_rows] * self.reward_scaler.scale
        terminated = steps.terminated[outcome_rows]

        values, baselines = self._estimates(steps, steps.observations, members)
        last = np.flatnonzero(successors < 0)
        survivors = members[outcome_rows[last]]
        survivors[steps.terminated[survivors]] = -1
        next_values = values[successors]
        next_values[last], _ = self._estimates(steps, steps.next_observations, survivors)

        # The group's λ-return y, and A = y − Q
        returns = values + generalized_advantages(
            rewards, values, next_values, terminated, successors, settings
        )
        means = {VALUE_TAG: values.mean(), _BASELINE_TAG: baselines.mean()}
        self.averages.add({tag: torch.tensor(mean) for tag, mean in means.items()})
        whole = self.to_batch(steps, returns - baselines, returns)
        return whole._replace(teammates=self.tensor(members))

    def minibatches(self, steps: Transitions, whole: RolloutBatch) -> Iterator[RolloutBatch]:
        """Each row's teammates are gathered from the whole rollout."""
        fields = whole.observations, whole.continuous_actions, whole.discrete_actions
        for batch in super().minibatches(steps, whole):
            yield batch._replace(teammates=self._gather(*fields, batch.teammates))

    def critic_loss(
        self, batch: RolloutBatch, hidden: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """E[(V − y)²] + E[(Q − y)²]"""
        assert batch.returns is not None
        errors = torch.stack(self.evaluate_groups(batch.teammates)) - batch.returns
        value_loss, baseline_loss = regression_loss(errors, self.settings.loss)
        metrics = {"Losses/Value Loss": value_loss, "Losses/Baseline Loss": baseline_loss}
        return value_loss + baseline_loss, metrics

    def evaluate_groups(self, groups: Groups) -> tuple[Tensor, Tensor]:
        """The value V of each group, and the baseline Q of its first member. Both [batch]."""
        features = self.critic_features(self.critic_encoder, groups.observations)
        return self.critic(features.view(*groups.present.shape, -1), groups.actions, groups.present)

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> None:
        return None  # it values groups, and not agents

    def passes_per_row(self, first: Transitions | None) -> int:
        """The critic reads each member of a row's group."""
        return 1 + (find_teammates(first).rows.shape[1] if first else 1)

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
        actions = self.policy.branches.join_actions(continuous[members], discrete[members])
        seen = [sensor[members.flatten()] for sensor in observations]
        return Groups(seen, actions, (members >= 0).float())

    @torch.no_grad()
    def _estimates(
        self, steps: Transitions, observations: tuple[np.ndarray, ...], members: np.ndarray
    ) -> np.ndarray:
        """[2, rows of ``members``], the values and the baselines."""
        seen = list(map(self.tensor, observations))
        actions = self.tensor(steps.continuous_actions), self.tensor(steps.discrete_actions)
        parts = self.tensor(members).split(max(self.rows_at_once // members.shape[1], 1))
        groups = (self._gather(seen, *actions, each) for each in parts)
        estimates = [torch.stack(self.evaluate_groups(each)) for each in groups]
        return torch.cat(estimates, dim=1).cpu().numpy()

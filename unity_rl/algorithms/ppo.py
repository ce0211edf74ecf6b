"""Proximal Policy Optimization (Schulman et al., 2017, arXiv:1707.06347).

Advantages are generalised advantage estimates (arXiv:1506.02438), along each agent's own episode.
"""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import ENTROPY_TAG, VALUE_TAG, Algorithm, Context, RowReader
from unity_rl.buffers.capacity import Need, row_bytes
from unity_rl.buffers.rollout import SPARE_SHARE, RolloutBatch, RolloutBuffer
from unity_rl.buffers.sequences import cut_chains, discounted_sums, successor_rows
from unity_rl.models.layers import MLP
from unity_rl.models.normalizers import NORMALIZER_BATCHES
from unity_rl.models.optimizers import minimize, regression_loss, scheduled
from unity_rl.models.policy import Outputs, Policy, make_clipped_policy
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import OnPolicySettings, PPOSettings
from unity_rl.tape import split_rows
from unity_rl.types import Spec

logger = logging.getLogger(__name__)

_STEP_BYTES = 100  # of links, values and advantages, during an update
_MLAGENTS_ACTION_SCALE = 3  # mlagents-learn draws an action so many times larger, and then divides


def generalized_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    successors: np.ndarray,
    settings: OnPolicySettings,
) -> np.ndarray:
    """A_t = δ_t + γλ A_{t+1}, with δ = r + γ V(s') − V(s). ``successors`` holds each row's t + 1.

    Only a true ending has no future: a time limit bootstraps.
    """
    errors = rewards + settings.gamma * next_values * ~terminated - values
    return discounted_sums(errors, successors, settings.gamma * settings.gae_lambda)


class PPO(Algorithm):
    continuous = discrete = on_policy = stochastic = True
    settings: OnPolicySettings
    critic: nn.Module

    @staticmethod
    def make_policy(spec: Spec, settings: OnPolicySettings) -> Policy:
        return make_clipped_policy(spec, settings, settings.initial_deviation)

    def __init__(self, context: Context, settings: OnPolicySettings) -> None:
        super().__init__(context, settings)
        self.rollout = RolloutBuffer(settings.rollout_size, self.policy.encoder.lists)
        self.rows_at_once = self.policy.encoder.rows_at_once(settings.batch_size)
        self.separate_ratios = settings.action_ratios == "separate"
        self.shared_body, self.value_weight = False, 1.0
        if isinstance(settings, PPOSettings) and settings.shared_body:
            self.shared_body, self.value_weight = True, settings.value_weight
        # Tensors, so that a taped update follows their schedules.
        self.clip = torch.tensor(settings.clip, device=context.device)
        self.entropy_weight = torch.tensor(settings.entropy_weight, device=context.device)

        critic = nn.ModuleDict(self.make_critic()).to(context.device)
        self.networks |= critic.items()
        self.critic_optimizer = self.add_optimizer(
            "critic_optimizer", critic.parameters(), settings.critic_learning_rate
        )
        self.actor_optimizer = self.add_optimizer(
            "actor_optimizer", self.policy.parameters(), settings.learning_rate
        )

    def make_critic(self) -> dict[str, nn.Module]:
        """Returns its networks, by their keys in a checkpoint."""
        policy, settings = self.policy, self.settings
        if self.shared_body:
            self.critic = nn.Linear(policy.actor.head.in_features, 1)
        else:
            dense = MLP(policy.feature_size, settings.hidden_sizes, 1, settings.activation)
            self.critic = nn.ModuleList([policy.encoder.duplicate(), dense])
        return {"critic": self.critic}

    def store(self, transitions: Transitions) -> None:
        self.rollout.add(transitions)
        if self._is_untrained:  # later the normaliser holds still, so that each ratio starts at 1
            self.update_normalizers(transitions.observations)

    def update(self) -> None:
        settings = self.settings
        if len(self.rollout) < settings.rollout_size:
            return
        steps, round_ends = self.rollout.transitions(), self.rollout.round_ends
        self.rollout.clear()
        updates_before, was_untrained = self.updates, self._is_untrained

        clip = settings.clip, settings.final_clip, settings.clip_schedule
        weight = settings.entropy_weight, settings.final_entropy_weight, settings.entropy_schedule
        self.clip.fill_(scheduled(*clip, self.progress))
        self.entropy_weight.fill_(scheduled(*weight, self.progress))

        self.count_rewards(steps)
        steps = self.reward_scaler.shape(steps)
        if self.signals:
            rewards = steps.rewards + self._update_signals(steps)
            steps = dataclasses.replace(steps, rewards=rewards)
        whole = self.prepare(steps)

        for epoch in range(max(settings.actor_epochs, settings.critic_epochs)):
            actor, critic = epoch < settings.actor_epochs, epoch < settings.critic_epochs
            learn = functools.partial(self.learn, actor=actor, critic=critic)
            for batch in self.minibatches(steps, whole):
                self.averages.add(self.run_step(learn, batch))
                self.updates += 1

        if self.cloning:
            self.run_cloning(self.cloning.updates_per_round or self.updates - updates_before)
        if not was_untrained:  # or ``store`` has counted these
            self._count_observations(steps.observations, round_ends)

    def count_rewards(self, steps: Transitions) -> None:
        self.reward_scaler.update(steps.rewards)

    def prepare(self, steps: Transitions) -> RolloutBatch:
        """Add the advantages, and the returns that the critic should have predicted."""
        # Past the horizon, or the rollout's end, the critic stands in for the rest of the episode.
        successors = cut_chains(successor_rows(steps), self.settings.horizon)
        last = np.flatnonzero(successors < 0)
        values = self._values(steps.observations, np.arange(len(steps)))
        next_values = values[successors]
        next_values[last] = self._values(steps.next_observations, last)
        rewards = steps.rewards * self.reward_scaler.scale
        advantages = generalized_advantages(
            rewards, values, next_values, steps.terminated, successors, self.settings
        )
        self.averages.add({VALUE_TAG: torch.tensor(values.mean())})
        return self.to_batch(steps, advantages, returns=advantages + values)

    def to_batch(
        self, steps: Transitions, advantages: np.ndarray, returns: np.ndarray
    ) -> RolloutBatch:
        """Advantages are standardised over the whole rollout."""
        whole = RolloutBatch.of(steps, self.context.device)
        log_probabilities = self.tensor(steps.log_probabilities)
        if self.separate_ratios:
            log_probabilities = self._split_by_action(log_probabilities, whole)
        return whole._replace(
            log_probabilities=log_probabilities,
            advantages=self.tensor((advantages - advantages.mean()) / (advantages.std() + 1e-8)),
            returns=self.tensor(returns),
        )

    def minibatches(self, steps: Transitions, whole: RolloutBatch) -> Iterator[RolloutBatch]:
        return whole.minibatches(steps, self.settings.batch_size, self.settings.memory)

    def learn(
        self, batch: RolloutBatch, actor: bool = True, critic: bool = True
    ) -> dict[str, Tensor]:
        """One gradient step of the actor, the critic or both. Returns metrics."""
        policy, hidden = self.policy, None
        metrics: dict[str, Tensor] = {}
        losses, optimizers = [], []
        if actor or self.shared_body:
            hidden = policy.actor.hidden(policy.encode(batch.observations, batch.windows)[0])
        if actor:
            loss, metrics = self.actor_loss(policy.split(policy.actor.head(hidden)), batch)
            losses.append(loss)
            optimizers.append(self.actor_optimizer)
        if critic:
            loss, reported = self.critic_loss(batch, hidden)
            metrics |= reported
            losses.append(loss)
            optimizers.append(self.critic_optimizer)
        minimize(sum(losses[1:], losses[0]), optimizers)
        return metrics

    def actor_loss(self, outputs: Outputs, batch: RolloutBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """L = −E[min(ρ A, clip(ρ, 1 − ε, 1 + ε) A)] − β H, with ρ = π(a|s) / π_old(a|s).

        With separate ratios, each continuous action and each branch has a ρ, and E is over those.
        """
        assert batch.advantages is not None and batch.log_probabilities is not None
        policy, advantages = self.policy, batch.advantages
        actions = batch.forbidden, batch.continuous_actions, batch.discrete_actions
        if self.separate_ratios:
            log_probabilities = policy.log_probabilities_by_action(outputs, *actions)
            entropy = logged_entropy = policy.mlagents_entropy(outputs, batch.forbidden)
            advantages = advantages[:, None]
        else:
            log_probabilities, entropies = policy.judge(outputs, *actions)
            entropy = logged_entropy = entropies.mean()
            if self.context.mlagents_logs:
                logged_entropy = policy.mlagents_entropy(outputs, batch.forbidden)
        # The bound only keeps exp finite when a narrow policy moves far.
        log_ratios = (log_probabilities - batch.log_probabilities).clamp(max=10)
        ratios = log_ratios.exp()
        # The minimum is ρ A up to a ceiling of A + ε |A|, past which it has no gradient.
        ceilings = torch.addcmul(advantages, self.clip, advantages.abs())
        policy_loss = -torch.minimum(ratios * advantages, ceilings).mean()
        divergences = ratios.detach() - 1 - log_ratios.detach()  # independent actions' add up
        return policy_loss - self.entropy_weight * entropy, {
            "Losses/Policy Loss": policy_loss,
            ENTROPY_TAG: logged_entropy,
            "Policy/Approximate KL": divergences.sum() / len(divergences),
        }

    def critic_loss(
        self, batch: RolloutBatch, hidden: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """E[(V(s) − R)²]. With a shared body, V reads ``hidden``, the actor's last hidden layer."""
        assert batch.returns is not None
        values = self.critic(hidden) if self.shared_body else self._value(batch.observations)
        loss = regression_loss(values.flatten() - batch.returns, self.settings.loss)
        return self.value_weight * loss if self.shared_body else loss, {"Losses/Value Loss": loss}

    def critic_features(self, encoder: nn.Module, observations: Sequence[Tensor]) -> Tensor:
        """A critic has no LSTM of its own. It reads what the policy's had made of the past."""
        if self.policy.memory is None:
            return encoder(observations)
        past = observations[-1][:, : self.policy.memory.width]
        return torch.cat([encoder(observations), past], dim=1)

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> Tensor | None:
        return self._value(observations)

    def value_layers(self) -> list[nn.Module]:
        return [self.critic if self.shared_body else self.critic.get_submodule("1.head")]

    @property
    def steps_until_update(self) -> int:
        return self.settings.rollout_size - len(self.rollout)

    def storage_needs(self, spec: Spec) -> list[Need]:
        # A step holds the observations before and after it.
        step = 2 * row_bytes(spec) * (1 + SPARE_SHARE) + _STEP_BYTES
        size = min(self.settings.rollout_size, self.context.max_steps)
        return [Need("the rollout buffer", int(size * step), "rollout_size", size)]

    def metrics(self) -> dict[str, float]:
        metrics = super().metrics()
        if VALUE_TAG in metrics:
            metrics[f"{VALUE_TAG} Estimate"] = metrics[VALUE_TAG]  # as mlagents-learn names it
        has_deviations = ENTROPY_TAG in metrics and self.context.spec.continuous_actions
        if self.context.mlagents_logs and has_deviations:
            metrics[ENTROPY_TAG] += math.log(_MLAGENTS_ACTION_SCALE)
        schedules = {"Policy/Epsilon": self.clip, "Policy/Beta": self.entropy_weight}
        return metrics | {tag: value.item() for tag, value in schedules.items()}

    def experience_state(self) -> dict[str, Any]:
        return self.rollout.state_dict()

    def load_experience(self, state: dict[str, Any] | None, read_rows: RowReader) -> int:
        if state:
            try:
                self.rollout.load_state_dict(state)
            except MemoryError:
                self.rollout.clear()
                logger.warning(
                    "The %s steps that '%s' had collected for its next update do not fit in "
                    "memory, so it collects new ones. Its weights are kept.",
                    *(f"{len(state['numbers']):,}", self.context.behavior),
                )
        return 0

    def release_experience(self) -> None:
        self.rollout.clear()

    @property
    def _is_untrained(self) -> bool:
        return not (self.updates or self._is_loaded)

    def _value(self, observations: list[Tensor]) -> Tensor:
        """V(s), as [batch]."""
        if self.shared_body:
            features, _ = self.policy.encode(observations)
            return self.critic(self.policy.actor.hidden(features)).flatten()
        encoder, dense = self.critic.children()
        return dense(self.critic_features(encoder, observations)).flatten()

    @torch.no_grad()
    def _values(self, observations: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
        """V(s) of those rows, a few at a time."""
        values = np.empty(len(rows), np.float32)
        for start in range(0, len(rows), self.rows_at_once):
            part = slice(start, start + self.rows_at_once)
            inputs = [self.tensor(sensor[rows[part]]) for sensor in observations]
            values[part] = self._value(inputs).cpu().numpy()
        return values

    @torch.no_grad()
    def _split_by_action(self, log_probabilities: Tensor, whole: RolloutBatch) -> Tensor:
        """A rollout holds only their sum, so they are worked out again before the policy changes.

        Where older weights acted, the difference is shared out, so that the sum is still theirs.
        """
        parts = []
        for part in split_rows(whole, self.rows_at_once):
            outputs = self.policy(self.policy.encode(part.observations)[0])
            actions = part.forbidden, part.continuous_actions, part.discrete_actions
            parts.append(self.policy.log_probabilities_by_action(outputs, *actions))
        terms = torch.cat(parts)
        return terms + (log_probabilities - terms.sum(dim=1))[:, None] / terms.shape[1]

    def _update_signals(self, steps: Transitions) -> np.ndarray:
        """Returns their rewards, from before they learn for as many epochs as the actor."""
        assert self.signals is not None
        whole = RolloutBatch.of(steps, self.context.device, with_next=True)
        rewards = self.signal_rewards(whole)
        for _ in range(self.settings.actor_epochs):
            for batch in whole.minibatches(steps, self.settings.batch_size):
                self.averages.add(self.signals.learn(batch))
        return rewards

    def _count_observations(self, observations: Sequence[np.ndarray], ends: Sequence[int]) -> None:
        step = math.ceil(len(ends) / NORMALIZER_BATCHES)  # a round of decisions is never split
        for start, stop in itertools.pairwise([0, *ends[step - 1 : -1 : step], None]):
            self.update_normalizers([sensor[start:stop] for sensor in observations])

"""Proximal Policy Optimization (Schulman et al., 2017, arXiv:1707.06347).

Advantages are generalised advantage estimates (arXiv:1506.02438), along each agent's own links.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import operator
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import (
    BATCHES_OF_MANY_STEPS,
    ENTROPY_TAG,
    VALUE_TAG,
    Algorithm,
    Context,
    RowReader,
)
from unity_rl.buffers.capacity import Need, row_bytes
from unity_rl.buffers.rollout import SPARE_SHARE, Dealer, RolloutBuffer
from unity_rl.buffers.sequences import Windows, cut_chains, discounted_sums, successor_rows
from unity_rl.limits import tightest_limit
from unity_rl.models.layers import MLP
from unity_rl.models.optimizers import Optimizer, minimize, regression_loss, scheduled
from unity_rl.models.policy import Outputs, Policy, make_clipped_policy
from unity_rl.rewards.base import Moves
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.transitions import Membership, Transitions
from unity_rl.settings.algorithms import OnPolicySettings, PPOSettings
from unity_rl.tape import map_tensors, tensors_in
from unity_rl.types import Spec

logger = logging.getLogger(__name__)

_STEP_BYTES = 100  # of links, values and advantages, during an update
_MLAGENTS_ACTION_SCALE = 3  # mlagents-learn draws an action so many times larger, and then divides


class Minibatch(NamedTuple):
    observations: list[Tensor]
    forbidden: Tensor
    continuous_actions: Tensor  # as drawn, before clipping
    discrete_actions: Tensor
    log_probabilities: Tensor  # under the policy that acted; [batch], or by action if separate
    advantages: Tensor  # [batch]
    returns: Tensor  # [batch]
    teammates: Any = None  # for POCA
    windows: Windows[Tensor] | None = None


class OnPolicyAlgorithm(Algorithm):
    continuous = discrete = on_policy = True

    @staticmethod
    def make_policy(spec: Spec, settings: OnPolicySettings) -> Policy:
        return make_clipped_policy(spec, settings, settings.initial_deviation)

    def __init__(self, context: Context, settings: OnPolicySettings) -> None:
        super().__init__(context, settings)
        self._settings = settings
        self.rollout = RolloutBuffer(settings.rollout_size, self.policy.encoder.lists)
        self.rows_at_once = self.policy.encoder.rows_at_once(settings.batch_size)
        self.separate_ratios = settings.action_ratios == "separate"
        # Tensors, so that a recorded update follows their schedules.
        self.clip = torch.tensor(settings.clip, device=context.device)
        self.entropy_weight = torch.tensor(settings.entropy_weight, device=context.device)

    @abstractmethod
    def prepare(self, rollout: Transitions) -> Minibatch:
        """Add the advantages, and the returns that the critic should have predicted."""

    @abstractmethod
    def learn(self, batch: Minibatch, actor: bool = True, critic: bool = True) -> dict[str, Tensor]:
        """One gradient step, by the rules of ``FastStep``. Returns metrics."""

    def storage_needs(self, spec: Spec, settings: OnPolicySettings) -> list[Need]:
        # A step holds the observations before and after it.
        step = 2 * row_bytes(spec) * (1 + SPARE_SHARE) + _STEP_BYTES
        size = min(settings.rollout_size, self.context.max_steps)
        return [Need("the rollout", int(size * step), "rollout_size", size)]

    def select(self, whole: Minibatch, rows: Tensor) -> Minibatch:
        return map_tensors(lambda tensor: tensor.index_select(0, rows), whole)

    def store(self, transitions: Transitions) -> None:
        self.rollout.add(transitions)
        if self._is_untrained:  # later the normaliser holds still, so that each ratio starts at 1
            self.update_normalizers(transitions.observations)

    @property
    def steps_until_update(self) -> int:
        return self._settings.rollout_size - len(self.rollout)

    def update(self) -> None:
        settings = self._settings
        if len(self.rollout) < settings.rollout_size:
            return
        updates_before, has_observed = self.updates, self._is_untrained
        rollout, ends = self.rollout.transitions(), self.rollout.exchange_ends
        self.rollout.clear()
        self._follow_own_schedules()
        self.count_rewards(rollout)
        whole = self.prepare(self._with_signals(self.reward_scaler.shape(rollout)))
        dealer = Dealer(rollout, settings.batch_size, settings.memory, self.context.device)
        for epoch in range(max(settings.actor_epochs, settings.critic_epochs)):
            trains = epoch < settings.actor_epochs, epoch < settings.critic_epochs
            learn = functools.partial(self.learn, actor=trains[0], critic=trains[1])
            for rows, windows in dealer.epoch():
                batch = self.select(whole, rows)._replace(windows=windows)
                self.averages.add(self.repeat(learn, batch, key=trains))
                self.updates += 1
        if self.cloning:
            self.clone(self.cloning.updates_per_round or self.updates - updates_before)
        if not has_observed:
            step = math.ceil(len(ends) / BATCHES_OF_MANY_STEPS)  # an exchange is never split
            for start, stop in itertools.pairwise([0, *ends[step - 1 : -1 : step], None]):
                self.update_normalizers([sensor[start:stop] for sensor in rollout.observations])

    def count_rewards(self, rollout: Transitions) -> None:
        self.reward_scaler.update(rollout.rewards)

    def critic_features(self, encoder: nn.Module, observations: Sequence[Tensor]) -> Tensor:
        """A critic has no LSTM of its own. It reads what the policy's had made of the past."""
        if self.policy.memory is None:
            return encoder(observations)
        past = observations[-1][:, : self.policy.memory.width]
        return torch.cat([encoder(observations), past], dim=1)

    def to_minibatch(
        self, rollout: Transitions, advantages: np.ndarray, returns: np.ndarray
    ) -> Minibatch:
        whole = Minibatch(
            observations=[self.tensor(sensor) for sensor in rollout.observations],
            forbidden=self.tensor(rollout.forbidden),
            continuous_actions=self.tensor(rollout.continuous_actions),
            discrete_actions=self.tensor(rollout.discrete_actions),
            log_probabilities=self.tensor(rollout.log_probabilities),
            advantages=self.tensor((advantages - advantages.mean()) / (advantages.std() + 1e-8)),
            returns=self.tensor(returns),
        )
        if self.separate_ratios:
            return whole._replace(log_probabilities=self._log_probabilities_by_action(whole))
        return whole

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
        if not len(self.rollout):
            return {}
        return {"exchange_ends": self.rollout.exchange_ends.tolist()} | {
            name: list(map(torch.from_numpy, value))
            if isinstance(value, tuple)
            else torch.from_numpy(value)
            for name, value in self.rollout.transitions().to_dict().items()
        }

    def load_experience(self, state: dict[str, Any] | None, read_rows: RowReader) -> int:
        if not state:
            return 0
        arrays: dict[str, Any] = {
            name: tuple(map(Tensor.numpy, value)) if isinstance(value, list) else value.numpy()
            for name, value in state.items()
            if name != "exchange_ends"
        }
        rollout = Transitions(**arrays)
        # A new tracker counts from 0 again, and -1 means no link, so these go below both.
        shift = rollout.numbers[-1] + 2
        previous = np.where(rollout.previous == -1, -1, rollout.previous - shift)
        rollout = dataclasses.replace(rollout, numbers=rollout.numbers - shift, previous=previous)
        if rollout.membership:  # so does its clock
            membership = Membership(*rollout.membership)
            membership.decided_at[:] -= membership.outcome_at.max()
            membership.outcome_at[:] -= membership.outcome_at.max()
        if sum(each.nbytes for each in tensors_in(state)) < tightest_limit().free:
            with contextlib.suppress(MemoryError):
                self.rollout.restore(rollout, state["exchange_ends"])
                return 0
        self.rollout.clear()
        logger.warning(
            "The %s steps that '%s' had collected for its next update do not fit in memory, so "
            "it collects new ones. Its weights are kept.",
            *(f"{len(rollout):,}", self.context.behavior),
        )
        return 0

    def release_experience(self) -> None:
        self.rollout.clear()

    @property
    def _is_untrained(self) -> bool:
        return not (self.updates or self._is_loaded)

    @torch.no_grad()
    def _log_probabilities_by_action(self, whole: Minibatch) -> Tensor:
        """A rollout holds only their sum, so they are worked out again before the policy changes.

        Where older weights acted, the difference is shared out, so that the sum is still theirs.
        """
        parts, step = [], self.rows_at_once
        for start in range(0, len(whole.advantages), step):
            part = map_tensors(operator.itemgetter(slice(start, start + step)), whole)
            outputs = self.policy(self.policy.encode(part.observations)[0])
            actions = part.forbidden, part.continuous_actions, part.discrete_actions
            parts.append(self.policy.log_probabilities_by_action(outputs, *actions))
        terms = torch.cat(parts)
        return terms + (whole.log_probabilities - terms.sum(dim=1))[:, None] / terms.shape[1]

    def _with_signals(self, rollout: Transitions) -> Transitions:
        """They pay for the rollout first, and then learn from it as often as the actor does."""
        if self.signals is None:
            return rollout
        settings, device = self._settings, self.context.device
        moves = Moves.of(rollout, device)
        rewards, metrics = self.signals.compute_rewards(moves)
        self.averages.add(metrics)
        dealer = Dealer(rollout, settings.batch_size, None, device)
        for _ in range(settings.actor_epochs):
            for rows, _windows in dealer.epoch():
                self.averages.add(self.signals.learn(moves.rows(rows)))
        return dataclasses.replace(rollout, rewards=rollout.rewards + rewards)

    def _follow_own_schedules(self) -> None:
        settings, progress = self._settings, self.progress
        clip = settings.clip, settings.final_clip, settings.clip_schedule
        weight = settings.entropy_weight, settings.final_entropy_weight, settings.entropy_schedule
        self.clip.fill_(scheduled(*clip, progress))
        self.entropy_weight.fill_(scheduled(*weight, progress))


class PPO(OnPolicyAlgorithm):
    def __init__(self, context: Context, settings: PPOSettings) -> None:
        super().__init__(context, settings)
        self.settings = settings
        policy = self.policy
        self.critic: nn.Linear | nn.ModuleList
        if settings.shared_body:
            self.critic = nn.Linear(policy.actor.head.in_features, 1)
        else:
            dense = MLP(policy.feature_size, settings.hidden_sizes, 1, settings.activation)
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
            hidden = policy.actor.body(policy.encode(batch.observations, batch.windows)[0])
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
            features, _ = self.policy.encode(observations)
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

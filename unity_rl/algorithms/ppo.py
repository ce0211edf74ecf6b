"""Proximal Policy Optimization (Schulman et al., 2017, arXiv:1707.06347).

Advantages are generalised advantage estimates (arXiv:1506.02438), along each agent's own episode.
Each reward stream has a critic head and advantages of its own, and the actor gets their mean.
"""

import copy
import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import ENTROPY_TAG, Algorithm, Context, RowReader
from unity_rl.buffers.capacity import Need, row_bytes
from unity_rl.buffers.rollout import SPARE_SHARE, RolloutBatch, RolloutBuffer
from unity_rl.buffers.sequences import Unroller, cut_chains, discounted_sums, successor_rows
from unity_rl.models import mlagents
from unity_rl.models.mlagents_moments import load_moments
from unity_rl.models.normalizers import NORMALIZER_BATCHES
from unity_rl.models.optimizers import minimize, regression_loss, scheduled
from unity_rl.models.policy import Outputs, Policy, make_clipped_policy
from unity_rl.models.value_networks import Critic, MLAgentsCritic
from unity_rl.rewards.streams import RewardStream
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import OnPolicySettings, PPOSettings
from unity_rl.tape import split_rows
from unity_rl.types import Spec

logger = logging.getLogger(__name__)

_STEP_BYTES = 100  # of links, values and advantages, during an update
_WEIGHT_OF_UNEVENTFUL = 0.1  # of a rollout's advantages


def generalized_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    successors: np.ndarray,
    stream: RewardStream,
    gae_lambda: float,
) -> np.ndarray:
    """A_t = δ_t + γλ A_{t+1}, with δ = r + γ V(s') − V(s). ``successors`` holds each row's t + 1.

    Only a true ending has no future: a time limit bootstraps. For novelty, so does a true ending.
    """
    has_future = ~terminated | stream.ignores_endings
    errors = rewards + stream.gamma * next_values * has_future - values
    return discounted_sums(errors, successors, stream.gamma * gae_lambda)


def is_uneventful(steps: Transitions) -> bool:
    """Whether every step earned the same and no episode truly ended, as before a sparse goal.

    The advantages are then mostly the critic's errors. A policy that follows those at full weight
    settles on a few actions, and may never find the goal.
    """
    is_even = np.allclose(steps.rewards, steps.rewards[0], rtol=1e-3, atol=0)
    return is_even and not steps.terminated.any()


class PPO(Algorithm):
    continuous = discrete = on_policy = stochastic = True
    settings: OnPolicySettings
    critic: Any  # see models/value_networks.py

    @staticmethod
    def make_policy(spec: Spec, settings: OnPolicySettings) -> Policy:
        return make_clipped_policy(spec, settings, settings.initial_deviation)

    def __init__(self, context: Context, settings: OnPolicySettings) -> None:
        super().__init__(context, settings)
        self.rollout = RolloutBuffer(settings.rollout_size, self.policy.encoder.lists)
        self.rows_at_once = self.policy.encoder.rows_at_once(settings.batch_size)
        self.separate_ratios = settings.action_ratios == "separate"
        self._followed = 1.0  # what the reward scale has multiplied the critic by, in this launch
        self.shared_body, self.value_weight = False, 1.0
        if isinstance(settings, PPOSettings) and settings.shared_body:
            self.shared_body, self.value_weight = True, settings.value_weight
        # Tensors, so that a taped update follows their schedules.
        self.clip = torch.tensor(settings.clip, device=context.device)
        self.entropy_weight = torch.tensor(settings.entropy_weight, device=context.device)
        self.stream_weights = torch.tensor([s.weight for s in self.streams], device=context.device)

        critic = nn.ModuleDict(self.make_critic())
        if settings.architecture == "mlagents":  # its values are in the scene's units when loaded
            self.critic.register_buffer("is_unscaled", torch.tensor(False))
        self.networks |= critic.to(context.device).items()
        rate = settings.critic_learning_rate
        self.critic_optimizers = [self.add_optimizer("critic_optimizer", critic.parameters(), rate)]
        self.actor_optimizer = self.add_optimizer(
            "actor_optimizer", self.policy.parameters(), settings.learning_rate
        )
        # By stream. A signal's are saved apart and start at 0, so that it can be turned on later.
        self.heads = [nn.ModuleList([self.critic] if self.shared_body else self.critic.heads)]
        signal_heads = {s.name: _zeroed(copy.deepcopy(self.heads[0])) for s in self.streams[1:]}
        self.heads += signal_heads.values()
        self.signal_parts |= {f"{name}_head": heads for name, heads in signal_heads.items()}
        self.networks |= self.signal_parts
        self.critic_optimizers += self.add_head_optimizers(
            "head_optimizer", nn.ModuleDict(signal_heads), rate
        )
        lstm = getattr(self.critic, "memory", None)
        self.unroll = None if lstm is None else Unroller(lstm, lstm.size)

    def make_critic(self) -> dict[str, nn.Module]:
        """Returns its networks, by their keys in a checkpoint."""
        if self.shared_body:
            self.critic = nn.Linear(self.policy.actor.head.in_features, 1)
        elif self.settings.architecture == "mlagents":
            self.critic = MLAgentsCritic(self.context.spec, self.policy, self.settings)
        else:
            self.critic = Critic(self.policy, self.settings)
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
        self.set_clip_and_entropy_weight()

        scale = self.reward_scaler.scale
        self.count_rewards(steps)
        self.follow_reward_scale(scale)
        self._scale_loaded_critic()
        steps, bonuses = self.reward_scaler.shape(steps), []
        if self.signals:
            shared, *bonuses = self._update_signals(steps)
            steps = dataclasses.replace(steps, rewards=steps.rewards + shared)
        whole = self.prepare(steps, bonuses)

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

    def set_clip_and_entropy_weight(self) -> None:
        settings = self.settings
        clip = settings.clip, settings.final_clip, settings.clip_schedule
        weight = settings.entropy_weight, settings.final_entropy_weight, settings.entropy_schedule
        self.clip.fill_(scheduled(*clip, self.progress))
        self.entropy_weight.fill_(scheduled(*weight, self.progress))

    def count_rewards(self, steps: Transitions) -> None:
        self.reward_scaler.update(steps.rewards)

    def prepare(self, steps: Transitions, bonuses: Sequence[np.ndarray] = ()) -> RolloutBatch:
        """Add the advantages, and the returns that the critic should have predicted.

        ``bonuses`` are the rewards of each stream after the scene's.
        """
        # Past the horizon, or the rollout's end, the critic stands in for the rest of the episode.
        successors = cut_chains(successor_rows(steps), self.settings.horizon)
        rows, last = np.arange(len(steps)), np.flatnonzero(successors < 0)
        before = after = None
        if self.unroll:
            inputs = self._in_parts(self.critic.encode, steps.observations, rows)
            before, after = self.unroll(inputs, steps)
        values = self._values(steps.observations, rows, before)
        next_values = values[:, successors]
        next_values[:, last] = self._values(steps.next_observations, last, after)
        rewards = [steps.rewards, *bonuses]
        advantages = self.advantages(rewards, values, next_values, steps.terminated, successors)
        self.log_means("Value", values)
        self.log_explained_variance(values, advantages + values)
        return self.to_batch(steps, advantages, advantages + values)._replace(critic_states=before)

    def advantages(
        self,
        rewards: Sequence[np.ndarray],
        values: np.ndarray,
        next_values: np.ndarray,
        terminated: np.ndarray,
        successors: np.ndarray,
    ) -> np.ndarray:
        """[streams, rows], as are the rewards and the values."""
        scale, decay = self.reward_scaler.scale, self.settings.gae_lambda
        advantages = [
            generalized_advantages(scale * given, now, later, terminated, successors, stream, decay)
            for stream, given, now, later in zip(
                self.streams, rewards, values, next_values, strict=True
            )
        ]
        return np.stack(advantages)

    def to_batch(
        self, steps: Transitions, advantages: np.ndarray, returns: np.ndarray
    ) -> RolloutBatch:
        """Advantages are averaged over the streams, and then standardised over the rollout."""
        whole = RolloutBatch.of(steps, self.context.device)
        log_probabilities = self.tensor(steps.log_probabilities)
        if self.separate_ratios:
            log_probabilities = self._split_by_action(log_probabilities, whole)
        advantages = self.stream_weights.cpu().numpy() @ advantages
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        if not self.signals and is_uneventful(steps):
            advantages *= _WEIGHT_OF_UNEVENTFUL
        return whole._replace(
            log_probabilities=log_probabilities,
            advantages=self.tensor(advantages),
            returns=self.tensor(returns).T,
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
            optimizers += self.critic_optimizers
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
            "Policy/Clip Fraction": ((ratios.detach() - 1).abs() > self.clip).float().mean(),
        }

    def critic_loss(
        self, batch: RolloutBatch, hidden: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """E[(V(s) − R)²]. With a shared body, V reads ``hidden``, the actor's last hidden layer."""
        if not self.shared_body:
            hidden = self.critic(batch.observations, batch.critic_states, batch.windows)
        assert hidden is not None
        loss = self.value_loss(self.apply_heads(hidden), batch)
        return self.value_weight * loss if self.shared_body else loss, {"Losses/Value Loss": loss}

    def value_loss(self, values: Tensor, batch: RolloutBatch) -> Tensor:
        """The mean over the streams, each of which has a column in ``values``."""
        assert batch.returns is not None
        return regression_loss((values - batch.returns).T, self.settings.loss) @ self.stream_weights

    def apply_heads(self, hidden: Tensor, which: int = 0) -> Tensor:
        """[batch, streams]"""
        values = [heads[which](hidden) for heads in self.heads]
        return values[0] if len(values) == 1 else torch.cat(values, dim=1)

    def log_means(self, what: str, values: np.ndarray) -> None:
        means = zip(self.streams, values, strict=True)
        self.averages.add({s.tag(what): torch.tensor(each.mean()) for s, each in means if s.weight})

    def log_explained_variance(self, values: np.ndarray, returns: np.ndarray) -> None:
        """1 − Var(R − V) / Var(R) of the scene's stream. Returns that do not vary have none."""
        if self.streams[0].weight and (variance := returns[0].var(dtype=np.float64)) > 1e-12:
            explained = 1 - (returns[0] - values[0]).var(dtype=np.float64) / variance
            self.averages.add({"Policy/Explained Variance": torch.tensor(explained)})

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> Tensor | None:
        if self.unroll:  # the states of its LSTM are known only once a rollout is whole
            return None
        values = self._value(observations)[:, 0]
        return values * self.reward_scaler.scale if self._is_unscaled else values

    def value_layers(self) -> list[nn.Module]:
        return [] if self._is_unscaled else [head for heads in self.heads for head in heads]

    def follow_reward_scale(self, previous: float) -> None:
        """The critic keeps its values in the scene's units (PopArt, arXiv:1602.07714).

        One rare goal moves the scale many times over. It is 1 while there has been no reward.
        """
        ratio = self.reward_scaler.scale / previous
        if ratio != 1 and previous != 1 and not self._is_untrained:
            self.multiply_values(ratio)
            self._followed *= ratio

    def follow_reward_units(self, ratio: float) -> None:
        self.multiply_values(1 / self._followed)  # the loaded values fit the corrected scale
        self._followed = 1.0
        super().follow_reward_units(ratio)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.set_clip_and_entropy_weight()  # they may be reported before the next update

    def load_mlagents(self, modules: Mapping[str, Any]) -> None:
        """The critic's Adam starts anew, since its gradients are in other units here."""
        optimizer = modules.get("Optimizer:value_optimizer") or modules.get("Optimizer:adam")
        load_moments(self.actor_optimizer, self.policy.load_mlagents, modules["Policy"], optimizer)
        super().load_mlagents(modules)
        state = modules.get("Optimizer:critic", {})
        was_shared = any(key.startswith("action_model.") for key in state)
        if not state or (self.shared_body and not was_shared):
            return
        if not self.shared_body:
            self.load_critic_body(state)
        for stream, heads in zip(self.streams, self.heads, strict=True):
            name = f"value_heads.value_heads.{stream.name}"
            _zeroed(heads)
            if f"{name}.weight" in state:
                mlagents.load_layer(heads[0], state, name)
        self.critic.is_unscaled.fill_(True)

    def load_critic_body(self, state: mlagents.State) -> None:
        self.critic.load_mlagents(state)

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
        for tag in metrics.keys() & (stream.tag("Value") for stream in self.streams):
            metrics[f"{tag} Estimate"] = metrics[tag]  # as mlagents-learn names it
        has_deviations = ENTROPY_TAG in metrics and self.context.spec.continuous_actions
        if self.context.mlagents_logs and has_deviations:
            metrics[ENTROPY_TAG] += math.log(mlagents.ACTION_SCALE)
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

    @property
    def _is_unscaled(self) -> bool:
        return bool(getattr(self.critic, "is_unscaled", False))

    def _scale_loaded_critic(self) -> None:
        """mlagents-learn never scales rewards, and our scale is known only from a first rollout."""
        if not self._is_unscaled:
            return
        self.critic.is_unscaled.fill_(False)
        self.multiply_values(self.reward_scaler.scale)
        if self.shared_body and self.reward_scaler.scale != 1:
            self.actor_optimizer.reset()  # it holds the critic's gradients in the old units

    def _value(self, observations: list[Tensor], states: Tensor | None = None) -> Tensor:
        """V(s), as [batch, streams]."""
        if self.shared_body:
            return self.apply_heads(self.policy.actor.hidden(self.policy.encode(observations)[0]))
        return self.apply_heads(self.critic(observations, states, None))

    def _values(
        self, observations: Sequence[np.ndarray], rows: np.ndarray, states: Tensor | None = None
    ) -> np.ndarray:
        """V(s) of those rows, as [streams, rows]."""
        tensors = () if states is None else (states,)
        return (
            self._in_parts(self._value, observations, rows, *tensors).T.contiguous().cpu().numpy()
        )

    @torch.no_grad()
    def _in_parts(
        self,
        network: Callable[..., Tensor],
        observations: Sequence[np.ndarray],
        rows: np.ndarray,
        *others: Tensor,
    ) -> Tensor:
        """``network(observations, *others)`` of those rows, a few at a time."""
        parts = []
        for start in range(0, len(rows), self.rows_at_once):
            part = rows[start : start + self.rows_at_once]
            inputs = [self.tensor(sensor[part]) for sensor in observations]
            parts.append(network(inputs, *(each[part] for each in others)))
        return torch.cat(parts)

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
        """Returns each stream's rewards, from before they learn for as many epochs as the actor."""
        assert self.signals is not None
        whole = RolloutBatch.of(steps, self.context.device, with_next=True)
        rewards = self.stream_rewards(whole)
        for _ in range(self.settings.actor_epochs):
            for batch in whole.minibatches(steps, self.settings.batch_size):
                self.averages.add(self.signals.learn(batch))
        return rewards

    def _count_observations(self, observations: Sequence[np.ndarray], ends: Sequence[int]) -> None:
        step = math.ceil(len(ends) / NORMALIZER_BATCHES)  # a round of decisions is never split
        for start, stop in itertools.pairwise([0, *ends[step - 1 : -1 : step], None]):
            self.update_normalizers([sensor[start:stop] for sensor in observations])


def _zeroed(heads: nn.ModuleList) -> nn.ModuleList:
    for parameter in heads.parameters():
        nn.init.zeros_(parameter)
    return heads

"""Feeding an algorithm from replay. As in ``base``, no learning rule lives here."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unity_rl.algorithms.base import Algorithm, Context, RowReader
from unity_rl.algorithms.bookkeeping import UpdateSchedule
from unity_rl.algorithms.mirror import mirror_if_it_fits
from unity_rl.experience.replay import Replay, Sample, default_capacity, refuse_if_too_large
from unity_rl.experience.transitions import Transitions
from unity_rl.experience.warmup import Warmup
from unity_rl.networks.optimizers import Target
from unity_rl.settings.algorithms import OffPolicySettings


class Batch(NamedTuple):
    observations: list[Tensor]  # per sensor
    forbidden: Tensor  # [batch, sum of branches]
    continuous_actions: Tensor  # [batch, actions]
    discrete_actions: Tensor  # [batch, branches]
    rewards: Tensor  # [batch], or [batch, branches] if per branch; scaled n-step sums
    discounts: Tensor  # [batch], γ^k, or 0 past a true ending
    next_observations: list[Tensor]
    next_forbidden: Tensor
    weights: Tensor | None = None  # [batch], under prioritised replay


class OffPolicyAlgorithm(Algorithm):
    def __init__(
        self, context: Context, settings: OffPolicySettings, per_branch: bool = False
    ) -> None:
        super().__init__(context, settings)
        self._settings = settings
        self._per_branch = per_branch
        capacity = settings.replay_size or max(
            default_capacity(context.spec), 2 * settings.batch_size
        )
        exponent = (
            settings.prioritized_replay.alpha if settings.prioritized_replay.enabled else None
        )
        refuse_if_too_large(context.spec, capacity, context.replay_bytes_taken)
        self.replay = Replay(context.spec, capacity, context.replay_seed, exponent, per_branch)
        self.replay_bytes = capacity * self.replay.row_bytes
        self.mirror = mirror_if_it_fits(self.replay, context.device)
        self._refill = 0  # the transitions that a resumed run needs before it updates
        self.schedule = UpdateSchedule(settings.steps_per_update, settings.warmup)
        self.warmup = Warmup(context.spec, settings.warmup, context.warmup_seed)

    @abstractmethod
    def learn(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """One gradient step. Returns metrics, and TD errors whose last axis is the batch.

        It is recorded and played back, so it must keep to the rules of ``Repeater``.
        """

    @property
    def variant(self) -> Hashable:
        """Whatever makes the next ``learn`` run other operations than the last."""
        return None

    def update_targets(self) -> None:
        for part in vars(self).values():
            if isinstance(part, Target):
                part.step()

    def store(self, transitions: Transitions) -> None:
        self.policy.encoder.observe(transitions.observations)
        rewards = transitions.branch_rewards.ravel() if self._per_branch else transitions.rewards
        self.reward_scaler.update(rewards)
        self.replay.add(transitions)
        needed = max(self._settings.batch_size, 0 if self.replay.is_full else self._refill)
        self.schedule.add(len(transitions), self.replay.transition_count >= needed)

    def update(self) -> None:
        settings = self._settings
        for _ in range(self.schedule.take()):
            sample = self.replay.sample(
                settings.batch_size,
                settings.n_step,
                settings.gamma,
                observations=self.mirror is None,
            )
            metrics, errors = self.repeat(self.learn, self.to_batch(sample), self.variant)
            self.update_targets()
            if settings.prioritized_replay.enabled:
                sizes = errors.detach().abs().reshape(-1, settings.batch_size).mean(dim=0)
                self.replay.prioritize(sample.rows, sizes.cpu().numpy())
            self.averages.add(metrics)
            self.updates += 1

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"Policy/Replay Size": self.replay.transition_count}

    def experience_state(self) -> dict[str, Any]:
        held, priorities = self.replay.held, self.replay.copy_priorities()
        return {
            "rows": [held.start, held.stop],
            "priorities": None if priorities is None else torch.from_numpy(priorities),
        }

    def load_experience(self, state: dict[str, Any] | None, read_rows: RowReader) -> int:
        self.warmup.remaining = max(self.warmup.steps - self.transitions, 0)
        # Trained networks would soon overfit a replay that has only begun to fill again.
        self._refill = min(self._settings.warmup.steps, self.transitions)
        if state is None:
            return 0
        held, priorities = range(*state["rows"]), state["priorities"]
        return self.replay.restore(
            held, read_rows(held), None if priorities is None else priorities.numpy()
        )

    def to_batch(self, sample: Sample) -> Batch:
        weights = None
        if (priority := self._settings.prioritized_replay).enabled:
            beta = priority.beta + (priority.final_beta - priority.beta) * self.progress
            weights = self.tensor(self.replay.importance_weights(sample.rows, beta))
        return Batch(
            observations=self._observations(sample.observations, sample.rows),
            forbidden=self.tensor(sample.forbidden),
            continuous_actions=self.tensor(sample.continuous_actions),
            discrete_actions=self.tensor(sample.discrete_actions),
            rewards=self.tensor(sample.rewards * self.reward_scaler.scale),
            discounts=self.tensor(sample.discounts),
            next_observations=self._observations(sample.next_observations, sample.next_rows),
            next_forbidden=self.tensor(sample.next_forbidden),
            weights=weights,
        )

    def _observations(self, sampled: tuple[np.ndarray, ...], rows: np.ndarray) -> list[Tensor]:
        return self.mirror.take(rows) if self.mirror else list(map(self.tensor, sampled))

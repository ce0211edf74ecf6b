"""What the off-policy algorithms share: warm-up, the rate of updates, and sampling from replay.

No learning rule lives here. Each algorithm's ``update`` asks for its batches.
"""

import copy
import logging
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unity_rl.algorithms.base import RECORDED_STEPS_AT_ONCE, Algorithm, Context, RowReader, Saved
from unity_rl.buffers.capacity import Need, default_capacity, row_bytes
from unity_rl.buffers.replay import ReplayBatch, ReplayBuffer, SavedRows
from unity_rl.models.critics import Critics, MLAgentsCritics, Observed, SignalHeads
from unity_rl.models.normalizers import NORMALIZER_BATCHES
from unity_rl.models.optimizers import Target, regression_loss
from unity_rl.models.policy import Policy
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.exploration import ContinuousNoise, Warmup
from unity_rl.rollout.group_credit import GroupCredit
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import (
    CACLASettings,
    DDPGSettings,
    OffPolicySettings,
    WarmupSettings,
)
from unity_rl.tape import map_tensors
from unity_rl.types import Spec

_SHORTEST_HORIZON = 5  # steps

logger = logging.getLogger(__name__)


class UpdateSchedule:
    """Counts updates per transition, so that adding workers does not change the algorithm."""

    def __init__(self, steps_per_update: float, warmup: WarmupSettings) -> None:
        self._steps_per_update = steps_per_update
        self._warmup = warmup
        self._transitions = 0
        self._owed = 0.0

    def add(self, transitions: int, can_update: bool) -> None:
        """Nothing is owed for transitions that came too early, so there is no catching up."""
        in_warmup = min(max(self._warmup.steps - self._transitions, 0), transitions)
        self._transitions += transitions
        if can_update:
            self._owed += in_warmup / (self._warmup.steps_per_update or math.inf)
            self._owed += (transitions - in_warmup) / self._steps_per_update

    def take(self) -> int:
        due = int(self._owed + 1e-9)  # ten tenths fall just short of 1
        self._owed -= due
        return due

    def state_dict(self) -> dict[str, Any]:
        return {"transitions": self._transitions, "owed": self._owed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._transitions, self._owed = state["transitions"], state["owed"]


class OffPolicyAlgorithm(Algorithm):
    settings: OffPolicySettings

    def __init__(
        self, context: Context, settings: OffPolicySettings, per_branch: bool = False
    ) -> None:
        """With ``per_branch``, a batch has a reward for each branch of discrete actions."""
        self._capacity = settings.replay_size
        super().__init__(context, settings)
        self._per_branch = per_branch
        stored = context.spec.with_memory(self.policy.memory_size)
        if self._capacity is None:
            budget, name = context.budget, context.behavior
            usual = budget.default_replay_size(name, stored) if budget else default_capacity(stored)
            self._capacity = max(usual, 2 * settings.batch_size)
            self.claim_memory()
        priority = settings.prioritized_replay
        self.replay = ReplayBuffer(
            stored,
            self._capacity,
            context.replay_seed,
            priority.alpha if priority.enabled else None,
            per_branch,
            self.policy.encoder.lists,
            context.device,
        )
        self.schedule = UpdateSchedule(settings.steps_per_update, settings.warmup)
        self.warmup = Warmup(context.spec, settings.warmup, context.warmup_seed, context.recordings)
        self.generators |= {"replay": self.replay.random, "warmup": self.warmup.random}
        streams, self.gamma = self.streams, settings.gamma  # the scene's, as it is now
        self.gamma_powers = self.tensor(np.stack([_powers(s.gamma, settings) for s in streams]))
        self._heeds_endings = self.tensor(np.array([[not s.ignores_endings] for s in streams]))
        self._stream_weights = self.tensor(np.array([s.weight for s in streams], np.float32))
        self.signal_names = [stream.name for stream in streams[1:]]  # of those with a head
        self.group_credit = GroupCredit() if getattr(settings, "group_credit", False) else None
        self._refill = 0  # the transitions that a resumed run needs before it updates
        self._first_new_row = 0  # those before it were loaded
        self._shaped_rows: dict[str, Any] | None = None  # those in replay files of format 1

    def store(self, transitions: Transitions) -> None:
        self.update_normalizers(transitions.observations)
        credit = self.group_credit if transitions.membership else None
        for batch in credit.add(transitions, self.gamma) if credit else [transitions]:
            self._add(batch)
        needed = max(self.settings.batch_size, 0 if self.replay.is_full else self.refill)
        self.schedule.add(len(transitions), self.replay.transition_count >= needed)

    @property
    def refill(self) -> int:
        """How many transitions replay must hold before loaded networks learn from it."""
        return self._refill

    def make_critics(self, count: int, actions: int, outputs: int) -> Critics:
        """So many networks, each of which also reads that many continuous actions."""
        context, settings, signals = self.context, self.settings, self.signal_names
        if settings.architecture == "mlagents":
            body = context.spec, settings, self.policy.encoder
            return MLAgentsCritics(count, actions, outputs, signals, *body).to(context.device)
        sizes = [self.policy.feature_size + actions, *settings.hidden_sizes, outputs]
        return Critics(count, sizes, signals, settings).to(context.device)

    def add_signal_heads(self) -> tuple[SignalHeads, Target[SignalHeads]]:
        """For a policy that is its own critic: a head like its own for each signal, and targets."""
        heads = SignalHeads(self.signal_names, lambda: copy.deepcopy(self.policy.actor.head))
        target = Target(heads, self.settings)
        if self.signal_names:
            parts: dict[str, Saved] = {"signal_heads": heads, "target_signal_heads": target}
            self.networks |= parts
            self.signal_parts |= parts
        return heads, target

    def sample(self) -> ReplayBatch:
        """A batch whose rewards are scaled. Where signals have heads of their own, the rewards
        have a first axis of streams."""
        settings, scaler = self.settings, self.reward_scaler
        returns = settings.n_step, self.gamma, scaler.limit
        if memory := settings.memory_settings:
            length, aligned = memory.sequence_length, settings.architecture == "mlagents"
            batch = self.replay.sample_sequences(settings.batch_size, length, *returns, aligned)
        else:
            batch = self.replay.sample(settings.batch_size, *returns)
        rewards = batch.rewards if scaler.factor == 1 else batch.rewards * scaler.factor
        if self.signals:
            shared, *own = self._update_signals(batch)
            rewards = rewards + shared
            if own:
                rewards = torch.stack([rewards, *(each.expand_as(rewards) for each in own)])
        weights = None
        if (priority := settings.prioritized_replay).enabled:
            beta = priority.beta + (priority.final_beta - priority.beta) * self.progress
            weights = self.tensor(self.replay.importance_weights(batch.rows.numpy(), beta))
        return batch._replace(rewards=rewards * scaler.scale, weights=weights)

    def read(self, observations: list[Tensor]) -> Observed:
        return Observed(self.policy.encode(observations)[0], observations)

    def discounts(self, batch: ReplayBatch) -> Tensor:
        """[streams, batch], γ^k, or 0 where the episode terminated. A time limit does not
        terminate it, and novelty goes on through any ending."""
        ends = batch.terminated & self._heeds_endings if self.signal_names else batch.terminated
        return self.gamma_powers.index_select(1, batch.steps).masked_fill(ends, 0)

    def mean_of_streams(self, values: Tensor, dim: int) -> Tensor:
        if not self.signal_names:
            return values.squeeze(dim)
        return values.movedim(dim, -1) @ self._stream_weights

    def critic_losses(self, errors: Tensor, weights: Tensor | None) -> Tensor:
        """[critics, streams, batch] to [critics]"""
        return self.mean_of_streams(regression_loss(errors, self.settings.loss, weights), 1)

    def value_metrics(self, means: Iterable[Tensor]) -> dict[str, Tensor]:
        """From each stream's mean value."""
        pairs = zip(self.streams, means, strict=True)
        return {stream.tag("Value"): mean for stream, mean in pairs if stream.weight}

    def finish_update(self, batch: ReplayBatch, metrics: dict[str, Tensor], errors: Tensor) -> None:
        """Count a gradient step. ``errors`` are its TD errors, whose last axis is the batch."""
        if batch.weights is not None:
            sizes = errors.detach().abs().reshape(-1, len(batch.rows)).mean(dim=0)
            self.replay.prioritize(batch.rows.numpy(), sizes.cpu().numpy())
        self.averages.add(metrics)
        self.updates += 1
        if self.cloning:
            self.run_cloning(self.cloning.updates_per_round or 1)

    def learn_from_recordings(self) -> None:
        super().learn_from_recordings()
        recorded = self._recordings.get("replay_recording")
        if recorded is not None and not self.replay.transition_count:
            rewards = self.rewards_of(recorded.steps)
            for part in np.array_split(rewards, min(NORMALIZER_BATCHES, len(rewards))):
                self.reward_scaler.update_limit(part)
            rows, step = np.arange(len(recorded)), RECORDED_STEPS_AT_ONCE
            for part in np.split(rows, rows[step::step]):
                self._add(recorded[part].with_blank_memory(self.policy.memory_size))

    def follow_schedules(self) -> None:
        super().follow_schedules()
        if (gamma := warmed_up_gamma(self.settings, self.transitions)) != self.gamma:
            self.gamma = gamma
            self.gamma_powers[0] = self.tensor(_powers(gamma, self.settings))

    def rewards_of(self, transitions: Transitions) -> np.ndarray:
        return transitions.branch_rewards if self._per_branch else transitions.rewards

    def follow_reward_units(self, ratio: float) -> None:
        """Replay is not converted: the ratio is an estimate, and may not hold for every reward."""
        super().follow_reward_units(ratio)
        dropped = self._drop_replay_before(self._first_new_row)
        if dropped > self.replay.transition_count and not self.settings.normalize_rewards:
            self.rescale_values(ratio)  # the critics have gone on learning mostly from the old

    def storage_needs(self, spec: Spec) -> list[Need]:
        if not (size := self._capacity):  # the default is chosen from what the rest leaves free
            return []
        return [Need("the replay buffer", size * row_bytes(spec), "replay_size", size)]

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"Policy/Replay Size": self.replay.transition_count}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"schedule": self.schedule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.schedule.load_state_dict(state["schedule"])
        super().load_state_dict(state)

    def experience_state(self) -> dict[str, Any]:
        held, priorities = self.replay.held, self.replay.copy_priorities()
        return {
            "rows": [held.start, held.stop],
            "priorities": None if priorities is None else torch.from_numpy(priorities),
            "shaped_rows": self._shaped_rows,
        }

    def load_experience(self, state: dict[str, Any] | None, read_rows: RowReader) -> int:
        self.warmup.remaining = max(self.warmup.steps - self.transitions, 0)
        # Trained networks would soon overfit a replay that has only begun to fill again.
        self._refill = min(self.settings.warmup.steps, self.transitions)
        if state is None:
            return 0
        held, priorities = range(*state["rows"]), state["priorities"]
        self._first_new_row, parts = held.stop, read_rows(held)
        if (shaped := state.get("shaped_rows")) and shaped["stop"] > held.start:
            self._shaped_rows, parts = shaped, _in_scene_units(parts, shaped)
        lost = self.replay.restore(held, parts, None if priorities is None else priorities.numpy())
        if self._shaped_rows and _lacks_rewards(self._shaped_rows, self.settings):
            self._drop_replay_before(self._shaped_rows["stop"])
        if not self.reward_scaler.count:
            self.reward_scaler.update(self.replay.rewards)
        return lost

    def _add(self, transitions: Transitions) -> None:
        self.reward_scaler.update(self.rewards_of(transitions))
        self.replay.add(transitions)

    def _drop_replay_before(self, row: int) -> int:
        if dropped := self.replay.forget_before(row):
            logger.warning(
                "Behaviour '%s' drops %s earlier steps from its replay buffer, since their rewards "
                "are on another scale than the present ones. Its weights are kept.",
                *(self.context.behavior, f"{dropped:,}"),
            )
        return dropped

    def _update_signals(self, batch: ReplayBatch) -> Tensor:
        """Returns their n-step rewards by stream, which change as they learn, and so are not
        stored."""
        assert self.signals is not None
        settings = self.settings
        steps, counted = self.replay.steps_within(batch, settings.n_step)
        rewards = self.stream_rewards(steps).reshape(-1, *counted.shape) * counted
        interval = settings.steps_per_signal_update or settings.steps_per_update
        rate = settings.steps_per_update / interval
        for _ in range(int((self.updates + 1) * rate) - int(self.updates * rate)):
            first_steps = map_tensors(lambda each: each[: settings.batch_size], steps)
            self.averages.add(self.signals.learn(first_steps))
        ahead = np.arange(settings.n_step, dtype=np.float32)
        pairs = zip([self.gamma, *(s.gamma for s in self.streams[1:])], rewards, strict=True)
        sums = np.stack([gamma**ahead @ each for gamma, each in pairs])
        return self.tensor(sums[:, :, None] if self._per_branch else sums)


class DeterministicAlgorithm(OffPolicyAlgorithm):
    """Its actor gives one continuous action, so it explores by adding noise to that."""

    continuous, discrete = True, False

    @staticmethod
    def make_policy(spec: Spec, settings: OffPolicySettings) -> Policy:
        policy = Policy(spec, settings, "deterministic")
        policy.actor.start_near_zero()
        return policy

    def __init__(self, context: Context, settings: DDPGSettings | CACLASettings) -> None:
        super().__init__(context, settings)
        self.noise = ContinuousNoise(settings.noise, context.noise_seed)
        self.generators["noise"] = self.noise.random

    def controller(self) -> Controller:
        return Controller(self.policy, explore=False, warmup=self.warmup, noise=self.noise)

    def follow_schedules(self) -> None:
        super().follow_schedules()
        self.noise.episodes = self.episodes

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"Policy/Noise": self.noise.sigma}


def warmed_up_gamma(settings: OffPolicySettings, steps: int) -> float:
    """The horizon, 1 / (1 − γ), grows with the square root of the steps (as in BBF, it starts
    short: arXiv:2305.19452)."""
    if steps >= settings.gamma_warmup_steps:
        return settings.gamma
    horizon = math.sqrt(steps / settings.gamma_warmup_steps) / (1 - min(settings.gamma, 0.999))
    return min(1 - 1 / max(horizon, _SHORTEST_HORIZON), settings.gamma)


def _powers(gamma: float, settings: OffPolicySettings) -> np.ndarray:
    """γ^0 to γ^n, rounded as replay rounds them when it sums rewards."""
    if settings.memory_settings:
        return (gamma ** np.arange(settings.n_step + 1)).astype(np.float32)
    return np.cumprod([1, *[gamma] * settings.n_step], dtype=np.float32)


def _in_scene_units(parts: SavedRows, shaped: dict[str, Any]) -> SavedRows:
    """Replay files of format 1 hold rewards that were already clipped and multiplied."""
    for start, part in parts:
        factor = shaped["factor"] if start < shaped["stop"] else 1
        yield start, {**part, "rewards": part["rewards"] / (factor or 1)}


def _lacks_rewards(shaped: dict[str, Any], settings: OffPolicySettings) -> bool:
    """Whether the settings that shaped those rows removed something that is wanted now."""
    was_clipped_more = (shaped["clip"] or math.inf) < (settings.reward_clip or math.inf)
    return bool(settings.reward_scale) and (was_clipped_more or not shaped["factor"])

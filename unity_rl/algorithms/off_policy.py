"""Feeding an algorithm from replay. As in ``base``, no learning rule lives here."""

import dataclasses
import logging
import math
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unity_rl.algorithms.base import (
    BATCHES_OF_MANY_STEPS,
    RECORDED_STEPS_AT_ONCE,
    Algorithm,
    Context,
    RowReader,
    UpdateSchedule,
)
from unity_rl.buffers.capacity import Need, default_capacity, row_bytes
from unity_rl.buffers.replay import Replay, Sample
from unity_rl.buffers.rollout import window_tensors
from unity_rl.buffers.sequences import Windows
from unity_rl.models.optimizers import Target
from unity_rl.rewards.base import Moves
from unity_rl.rollout.exploration import Warmup
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import OffPolicySettings
from unity_rl.types import Spec

logger = logging.getLogger(__name__)

_MOST_OF_FREE_MEMORY = 0.6
_BYTES_AT_ONCE = 64 * 1024**2


class DeviceReplay:
    """Links, priorities and the copy that is saved stay with ``Replay``."""

    def __init__(self, replay: Replay, device: torch.device) -> None:
        self._replay = replay
        self._device = device
        self._next_row = 0
        self._arrays = _arrays(replay)
        self._sensors = [
            torch.empty_like(torch.from_numpy(sensor), device=device) for sensor in self._arrays
        ]

    def take(self, rows: np.ndarray) -> list[Tensor]:
        self._catch_up()
        indices = torch.from_numpy(rows).to(self._device)
        return [sensor.index_select(0, indices) for sensor in self._sensors]

    def _catch_up(self) -> None:
        held, capacity = self._replay.held, len(self._sensors[0])
        self._next_row = max(self._next_row, held.start)
        while self._next_row < held.stop:
            start = self._next_row % capacity
            most = max(1, _BYTES_AT_ONCE // self._replay.row_bytes)
            count = min(held.stop - self._next_row, capacity - start, most)
            for mirrored, sensor in zip(self._sensors, self._arrays, strict=True):
                mirrored[start : start + count] = torch.from_numpy(sensor[start : start + count])
            self._next_row += count


def mirror_if_it_fits(replay: Replay, device: torch.device) -> DeviceReplay | None:
    arrays = _arrays(replay)
    if device.type != "cuda" or len(arrays) < len(replay.observations):  # lists have no fixed size
        return None
    size = sum(sensor.nbytes for sensor in arrays)
    fits = size <= _MOST_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]
    return DeviceReplay(replay, device) if fits else None


def _arrays(replay: Replay) -> list[np.ndarray]:
    return [sensor for sensor in replay.observations if isinstance(sensor, np.ndarray)]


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
    # With memory:
    windows: Windows[Tensor] | None = None
    last_rows: Tensor | None = None  # [batch], the row of the last step that each return sums


class OffPolicyAlgorithm(Algorithm):
    def __init__(
        self, context: Context, settings: OffPolicySettings, per_branch: bool = False
    ) -> None:
        self._capacity = settings.replay_size
        super().__init__(context, settings)
        self._settings = settings
        self._per_branch = per_branch
        stored = context.spec.with_memory(self.policy.memory_size)
        if self._capacity is None:
            budget, name = context.budget, context.behavior
            usual = budget.default_replay_size(name, stored) if budget else default_capacity(stored)
            self._capacity = max(usual, 2 * settings.batch_size)
            self.claim_memory()
        exponent = (
            settings.prioritized_replay.alpha if settings.prioritized_replay.enabled else None
        )
        lists = self.policy.encoder.lists
        self.replay = Replay(
            stored, self._capacity, context.replay_seed, exponent, per_branch, lists
        )
        self.mirror = mirror_if_it_fits(self.replay, context.device)
        self._refill = 0  # the transitions that a resumed run needs before it updates
        self._first_new_row = 0  # those before it were loaded
        self._shaped_rows: dict[str, Any] | None = None  # those in replay files of format 1
        self.schedule = UpdateSchedule(settings.steps_per_update, settings.warmup)
        self.warmup = Warmup(context.spec, settings.warmup, context.warmup_seed, context.recordings)

    @abstractmethod
    def learn(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """One gradient step. Returns metrics, and TD errors whose last axis is the batch.

        It is recorded and played back, so it must keep to the rules of ``FastStep``.
        """

    @property
    def variant(self) -> Hashable:
        """Whatever makes the next ``learn`` run other operations than the last."""
        return None

    def storage_needs(self, spec: Spec, settings: OffPolicySettings) -> list[Need]:
        size = self._capacity
        return [Need("the replay", size * row_bytes(spec), "replay_size", size)] if size else []

    def update_targets(self) -> None:
        for part in vars(self).values():
            if isinstance(part, Target):
                part.step()

    def study_recordings(self) -> None:
        super().study_recordings()
        recorded = self._recordings.get("replay_recording")
        if recorded is not None and not self.replay.transition_count:
            rewards = self.rewards_of(recorded.steps)
            for part in np.array_split(rewards, min(BATCHES_OF_MANY_STEPS, len(rewards))):
                self.reward_scaler.update_limit(part)
            rows, step = np.arange(len(recorded)), RECORDED_STEPS_AT_ONCE
            for part in np.split(rows, rows[step::step]):
                self._add(recorded[part].with_blank_memory(self.policy.memory_size))

    def rewards_of(self, transitions: Transitions) -> np.ndarray:
        return transitions.branch_rewards if self._per_branch else transitions.rewards

    def follow_reward_units(self, ratio: float) -> None:
        """Replay is not converted: the ratio is an estimate, and may not hold for every reward."""
        super().follow_reward_units(ratio)
        dropped = self._drop_replay_before(self._first_new_row)
        if dropped > self.replay.transition_count and not self._settings.normalize_rewards:
            self.rescale_values(ratio)  # the critics have gone on learning mostly from the old

    def store(self, transitions: Transitions) -> None:
        self.update_normalizers(transitions.observations)
        self._add(transitions)
        needed = max(self._settings.batch_size, 0 if self.replay.is_full else self._refill)
        self.schedule.add(len(transitions), self.replay.transition_count >= needed)

    def update(self) -> None:
        settings = self._settings
        for _ in range(self.schedule.take()):
            sample = self._sample()
            if self.signals:
                sample = self._with_signals(sample)
            metrics, errors = self.repeat(self.learn, self.to_batch(sample), self.variant)
            self.update_targets()
            if settings.prioritized_replay.enabled:
                sizes = errors.detach().abs().reshape(-1, settings.batch_size).mean(dim=0)
                self.replay.prioritize(sample.rows, sizes.cpu().numpy())
            self.averages.add(metrics)
            self.updates += 1
            self.clone(1)

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"Policy/Replay Size": self.replay.transition_count}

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
        self._refill = min(self._settings.warmup.steps, self.transitions)
        if state is None:
            return 0
        held, priorities = range(*state["rows"]), state["priorities"]
        self._first_new_row, parts = held.stop, read_rows(held)
        if (shaped := state.get("shaped_rows")) and shaped["stop"] > held.start:
            self._shaped_rows, parts = shaped, _in_scene_units(parts, shaped)
        lost = self.replay.restore(held, parts, None if priorities is None else priorities.numpy())
        if self._shaped_rows and _lacks_rewards(self._shaped_rows, self._settings):
            self._drop_replay_before(self._shaped_rows["stop"])
        if not self.reward_scaler.count:
            self.reward_scaler.update(self.replay.rewards)
        return lost

    def to_batch(self, sample: Sample) -> Batch:
        weights = None
        if (priority := self._settings.prioritized_replay).enabled:
            beta = priority.beta + (priority.final_beta - priority.beta) * self.progress
            weights = self.tensor(self.replay.importance_weights(sample.rows, beta))
        windows = last_rows = None
        if memory := self._settings.memory_settings:
            assert sample.begins is not None and sample.spans is not None
            windows = window_tensors(sample.begins, memory.sequence_length, self.context.device)
            last_rows = self.tensor(np.arange(-1, len(sample.rows) - 1) + sample.spans)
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
            windows=windows,
            last_rows=last_rows,
        )

    def _add(self, transitions: Transitions) -> None:
        self.reward_scaler.update(self.rewards_of(transitions))
        self.replay.add(transitions)

    def _drop_replay_before(self, row: int) -> int:
        if dropped := self.replay.forget_before(row):
            logger.warning(
                "Behaviour '%s' leaves %s earlier steps out of replay, since their rewards cannot "
                "be mixed with the present ones.",
                *(self.context.behavior, f"{dropped:,}"),
            )
        return dropped

    def _sample(self) -> Sample:
        settings = self._settings
        rest = settings.n_step, settings.gamma, self.mirror is None, self.reward_scaler.limit
        if memory := settings.memory_settings:
            sample = self.replay.sample_sequences(
                settings.batch_size, memory.sequence_length, *rest
            )
        else:
            sample = self.replay.sample(settings.batch_size, *rest)
        sample.rewards[:] *= self.reward_scaler.factor
        return sample

    def _with_signals(self, sample: Sample) -> Sample:
        """What they pay is worked out afresh at each draw, since it changes as they learn."""
        assert self.signals is not None
        settings = self._settings
        steps, counted = self.replay.steps_within(sample, settings.n_step, self.mirror is None)
        moves = Moves(
            self._observations(steps.observations, steps.rows),
            self.tensor(steps.continuous_actions),
            self.tensor(steps.discrete_actions),
            self._observations(steps.next_observations, steps.next_rows),
        )
        paid, metrics = self.signals.compute_rewards(moves)
        self.averages.add(metrics)
        interval = settings.steps_per_signal_update or settings.steps_per_update
        rate = settings.steps_per_update / interval
        for _ in range(int((self.updates + 1) * rate) - int(self.updates * rate)):
            self.averages.add(self.signals.learn(moves.rows(slice(settings.batch_size))))

        discounts = settings.gamma ** np.arange(settings.n_step, dtype=np.float32)
        sums = discounts @ (paid.reshape(counted.shape) * counted)
        rewards = sample.rewards + (sums[:, None] if self._per_branch else sums)
        return dataclasses.replace(sample, rewards=rewards)

    def _observations(self, sampled: tuple[np.ndarray, ...], rows: np.ndarray) -> list[Tensor]:
        return self.mirror.take(rows) if self.mirror else list(map(self.tensor, sampled))


def _in_scene_units(
    parts: Iterable[tuple[int, Mapping[str, np.ndarray]]], shaped: dict[str, Any]
) -> Iterator[tuple[int, Mapping[str, np.ndarray]]]:
    for start, part in parts:
        factor = shaped["factor"] if start < shaped["stop"] else 1
        yield start, {**part, "rewards": part["rewards"] / (factor or 1)}


def _lacks_rewards(shaped: dict[str, Any], settings: OffPolicySettings) -> bool:
    """Whether the settings that shaped those rows removed something that is wanted now."""
    was_clipped_more = (shaped["clip"] or math.inf) < (settings.reward_clip or math.inf)
    return bool(settings.reward_scale) and (was_clipped_more or not shaped["factor"])

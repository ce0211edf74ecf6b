"""The only code that matches agents' ids: it joins each decision to that agent's next entry."""

import contextlib
import dataclasses
import heapq
import math
from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterable, Iterator

import numpy as np

from unity_rl.rollout.transitions import Episode, Membership, Transitions
from unity_rl.types import Actions, Spec, Steps, group_keys, key_streams, key_workers

_FIRST_CAPACITY = 32
NO_SLOT = -1
# An agent that leaves without an ending looks like one that is slow to decide. It counts as gone
# after this many batches, or four times the longest silence that any agent has come back from.
MAX_SILENT_BATCHES = 2000
# Up to this many open episodes cost too little to risk forgetting an agent that was only slow.
_ALWAYS_KEPT = 1024
_SWEEP_INTERVAL = 64
# The rest of a dropped episode is not learned from, but an endless one must not lose its agent
# for good.
SKIPPED_ENTRIES = 1000
# An episode that never ends must not hold every later score back. It is not waited for once at
# least 100 do wait, and 50 for each like it: too few are then missing to move a mean by much.
_LEAST_WAITING, _WAITING_PER_OVERDUE = 100, 50


class Tracker:
    """Follows one behaviour. For each batch call ``match``, choose actions, then ``record``."""

    def __init__(self, spec: Spec, memory_size: int = 0, tracks_groups: bool = False) -> None:
        self.slots = Slots(spec, memory_size)
        self.agents = AgentNumbers()
        self._tracks_groups = tracks_groups
        self._has_groups = False
        self._slot_of: dict[int, int] = {}
        self._now = 0
        self._longest_silence = 0
        self._transition_count = 0
        self.dropped_episodes = 0  # to a lost worker, or to values that are not finite
        self.first_of_lesson: float = 0  # the number of the first episode with the present lesson
        self._unscored: list[tuple[int, Episode]] = []  # a heap of finished ones, by number
        self._has_new_endings = False

    def cut_long_episodes(self, steps: Steps, limit: int) -> Steps:
        """Put a truncation before each decision that would take its episode past the limit."""
        repeats = np.ones(len(steps), np.int64)
        seen = set()
        for row, key in enumerate(steps.keys.tolist()):
            slot = None if key in seen or steps.ended[row] else self._slot_of.get(key)
            if slot is not None and self.slots.lengths[slot] + 1 >= limit:
                repeats[row], self.slots.was_cut[slot] = 2, True
            seen.add(key)
        if repeats.max() == 1:
            return steps
        longer = steps[np.repeat(np.arange(len(steps)), repeats)]
        cuts = (repeats.cumsum() - 2)[repeats == 2]
        longer.ended[cuts] = longer.truncated[cuts] = True
        has_mask = longer.has_final_mask
        if has_mask is None:
            has_mask = np.zeros(len(longer), bool)
        has_mask[cuts] = True  # that of the decision which follows
        return dataclasses.replace(longer, has_final_mask=has_mask)

    def match(self, steps: Steps) -> np.ndarray:
        """The slot of each entry's episode, or ``NO_SLOT`` for the ending of an unknown agent.

        An agent that ends and then decides gets two slots, so the new episode starts clean.
        """
        self._now += 1
        slot_of = self._slot_of
        if self._now % _SWEEP_INTERVAL == 0 and len(slot_of) > _ALWAYS_KEPT:
            self._forget_silent_agents()
        keys = steps.keys.tolist()
        if not np.count_nonzero(steps.ended):
            with contextlib.suppress(KeyError):  # unless an episode begins
                return np.fromiter(map(slot_of.__getitem__, keys), np.int64, len(keys))
        slots: list[int] = []
        deciding: set[int] = set()
        for key, ended in zip(keys, steps.ended.tolist(), strict=True):
            if ended:
                slots.append(slot_of.pop(key, NO_SLOT))
                self.agents.release([key])
                continue
            if key not in slot_of:
                slot_of[key] = self.slots.open(self._now)
                deciding = deciding or set(steps.keys[~steps.ended].tolist())
                self.slots.agents[slot_of[key]] = self.agents.take(key, deciding)
            slots.append(slot_of[key])
        return np.array(slots, np.int64)

    def with_memory(self, steps: Steps, slots: np.ndarray) -> Steps:
        memory = np.zeros((len(steps), self.slots.memory.shape[1]), np.float32)
        memory[slots != NO_SLOT] = self.slots.memory[slots[slots != NO_SLOT]]
        return dataclasses.replace(steps, observations=(*steps.observations, memory))

    def record(
        self, steps: Steps, slots: np.ndarray, actions: Actions, faulty: np.ndarray | None = None
    ) -> tuple[Transitions, list[Episode]]:
        """``faulty`` marks entries that must not be learned from; their episodes are dropped."""
        parts, episodes, answered = [], [], 0
        for rows in _runs_without_repeats(slots):
            run_slots, ended = slots[rows], steps.ended[rows]
            if faulty is not None:
                self._drop(run_slots[faulty[rows]])
            parts.append(self._complete_transitions(steps, rows, run_slots))
            if np.count_nonzero(ended):
                episodes += self._end_episodes(steps, rows[ended], run_slots[ended])
                rows, run_slots = rows[~ended], run_slots[~ended]
            # Every decision has a slot, so the runs hold them all, in the order of their actions.
            self._store_decisions(steps, rows, run_slots, actions[answered : answered + len(rows)])
            answered += len(rows)
        return Transitions.concatenate(parts), episodes

    def is_dropped(self, slots: np.ndarray) -> np.ndarray:
        """An unknown agent's ending counts as dropped: it has no episode to lose."""
        return np.append(self.slots.dropped, True)[slots]  # NO_SLOT indexes the last

    @property
    def open_episodes(self) -> int:
        return len(self._slot_of)

    def clear(self) -> None:
        """Forget every open episode, as a reset of the pool requires."""
        self.slots.free += self._slot_of.values()
        self.agents.release(self._slot_of)
        self._slot_of.clear()
        self._unscored.clear()  # without the long ones that they waited for, they are biased

    def forget_worker(self, worker: int) -> None:
        """Its open episodes are neither reported nor ended, so their last steps bootstrap."""
        keys = np.fromiter(self._slot_of, np.int64)
        lost = keys[key_workers(keys) == worker].tolist()
        self.slots.free += map(self._slot_of.pop, lost)
        self.agents.release(lost)
        self.dropped_episodes += len(lost)
        self._unscored = sorted(each for each in self._unscored if each[1].worker != worker)

    def take_scored(self) -> list[Episode]:
        """Finished episodes in the order that they started, each once all earlier ones have ended.

        In the order of finishing, short episodes come first, and their mean is not the policy's.
        """
        if not (self._unscored and (self._has_new_endings or self._now % _SWEEP_INTERVAL == 0)):
            return []
        self._has_new_endings, state = False, self.slots
        slots = np.fromiter(self._slot_of.values(), np.int64)
        slots = slots[~(state.dropped | state.is_overdue | self._silent())[slots]]
        waiting = len(self._unscored)
        if waiting >= _LEAST_WAITING and self._now % _SWEEP_INTERVAL == 0:
            middle = np.median([number for number, _ in self._unscored])
            is_old = state.episode_numbers[slots] < middle
            if waiting >= _WAITING_PER_OVERDUE * np.count_nonzero(is_old):
                state.is_overdue[slots[is_old]] = True
                slots = slots[~is_old]
        oldest = state.episode_numbers[slots].min() if len(slots) else math.inf
        scored = []
        while self._unscored and self._unscored[0][0] < oldest:
            number, episode = heapq.heappop(self._unscored)
            if number < self.first_of_lesson:
                episode = dataclasses.replace(episode, is_of_earlier_lesson=True)
            scored.append(episode)
        return scored

    def _complete_transitions(
        self, steps: Steps, rows: np.ndarray, slots: np.ndarray
    ) -> Transitions:
        state = self.slots
        decided = state.last_seen[slots]
        silence = self._now - min(decided.tolist(), default=self._now)
        self._longest_silence = max(self._longest_silence, silence)
        state.last_seen[slots] = self._now

        # An episode's first entry closes nothing, and its reward was not earned by the policy.
        pending = state.pending[slots]
        if np.count_nonzero(pending) < len(pending):
            rows, slots, decided = rows[pending], slots[pending], decided[pending]
        rewards, group_rewards = steps.rewards[rows], steps.group_rewards[rows]
        state.returns[slots] += rewards
        if np.count_nonzero(group_rewards):
            state.group_returns[slots] += group_rewards
        state.lengths[slots] += 1

        numbers = np.arange(self._transition_count, self._transition_count + len(rows))
        self._transition_count += len(rows)
        previous = state.previous[slots]
        state.previous[slots] = numbers
        ended, truncated = steps.ended[rows], steps.truncated[rows]
        membership: tuple[np.ndarray, ...] = ()
        if self._tracks_groups:
            now = np.full(len(rows), self._now)
            membership = Membership(state.groups[slots], decided, now, rewards)
        rewards = rewards + group_rewards
        if steps.branch_rewards is None:
            branch_rewards = rewards[:, None].repeat(state.discrete_actions.shape[1], axis=1)
        else:
            branch_rewards = steps.branch_rewards[rows]
        forbidden, next_forbidden = state.forbidden.take(slots, 0), steps.forbidden.take(rows, 0)
        if forbidden.size and np.count_nonzero(ended):
            # A target must not count on a masked action. With no final mask, the last one holds.
            unknown = ended if steps.has_final_mask is None else ended & ~steps.has_final_mask[rows]
            next_forbidden[unknown] = forbidden[unknown]
        return Transitions(  # take picks a matrix's rows several times faster than an index does
            numbers=numbers,
            previous=previous,
            workers=key_workers(steps.keys[rows]),
            observations=tuple(sensor.take(slots, 0) for sensor in state.observations),
            forbidden=forbidden,
            continuous_actions=state.continuous_actions.take(slots, 0),
            discrete_actions=state.discrete_actions.take(slots, 0),
            log_probabilities=state.log_probabilities[slots],
            rewards=rewards,
            branch_rewards=branch_rewards,
            next_observations=tuple(sensor.take(rows, 0) for sensor in steps.observations),
            next_forbidden=next_forbidden,
            terminated=ended & ~truncated,
            truncated=truncated,
            membership=membership,
        )

    def _store_decisions(
        self, steps: Steps, rows: np.ndarray, slots: np.ndarray, actions: Actions
    ) -> None:
        state = self.slots
        for stored, sensor in zip(state.observations, steps.observations, strict=True):
            stored[slots] = sensor if len(rows) == len(sensor) else sensor.take(rows, 0)
        if actions.continuous.size:
            state.continuous_actions[slots] = actions.continuous
        if actions.discrete.size:
            state.discrete_actions[slots] = actions.discrete
            state.forbidden[slots] = steps.forbidden.take(rows, 0)
        if actions.log_probabilities is not None:
            state.log_probabilities[slots] = actions.log_probabilities
        self._has_groups = self._has_groups or bool(np.count_nonzero(steps.group_ids))
        if self._has_groups:
            state.groups[slots] = group_keys(steps.keys[rows], steps.group_ids[rows])
        state.pending[slots] = True
        if np.count_nonzero(to_skip := state.skipped_entries[slots]):
            state.pending[slots[to_skip > 0]] = False
            state.skipped_entries[slots[to_skip > 0]] -= 1

    def _end_episodes(self, steps: Steps, rows: np.ndarray, slots: np.ndarray) -> list[Episode]:
        state = self.slots
        state.free += slots.tolist()
        playing: set[int] = set()
        if self._has_groups:  # an episode that begins in this batch has no group yet
            playing = set(state.groups[list(self._slot_of.values())].tolist()) - {0}
        episodes = []
        firsts: dict[int, int] = {}  # by group
        for row, slot in zip(rows.tolist(), slots.tolist(), strict=True):
            if state.dropped[slot]:
                continue
            number, group = state.episode_numbers.item(slot), state.groups.item(slot)
            episode = Episode(
                number=number,
                worker=int(key_workers(steps.keys[row])),
                total_reward=state.returns.item(slot),
                total_group_reward=state.group_returns.item(slot),
                length=state.lengths.item(slot),
                stream=int(key_streams(steps.keys[row])),
                in_group=group != 0,
                in_warmup=state.in_warmup.item(slot),
                final_reward=steps.rewards.item(row) + steps.group_rewards.item(row),
                truncated=steps.truncated.item(row),
                left_early=group in playing,
                was_cut=state.was_cut.item(slot),
                agent=state.agents.item(slot),
                ended_with=firsts.setdefault(group, number) if group else None,
            )
            episodes.append(episode)
            heapq.heappush(self._unscored, (episode.number, episode))
        self._has_new_endings = True
        return episodes

    def _drop(self, slots: np.ndarray) -> None:
        self.dropped_episodes += int(np.count_nonzero(~self.slots.dropped[slots]))
        self.slots.dropped[slots] = True
        self.slots.pending[slots] = False
        self.slots.previous[slots] = -1
        self.slots.skipped_entries[slots] = SKIPPED_ENTRIES

    def _silent(self) -> np.ndarray:
        return self._now - self.slots.last_seen > max(MAX_SILENT_BATCHES, 4 * self._longest_silence)

    def _forget_silent_agents(self) -> None:
        silent = self._silent()
        for key in [key for key, slot in self._slot_of.items() if silent[slot]]:
            self.slots.free.append(self._slot_of.pop(key))
            self.agents.release([key])


class AgentNumbers:
    """Numbers each worker's agents from 0. Unity gives a new id to an agent that is enabled again,
    as does a relaunch, so a new id takes the number of an agent whose episode has ended."""

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}  # by worker
        self._playing: dict[int, tuple[int, int]] = {}  # worker and number, by key
        self._idle: dict[int, OrderedDict[int, int]] = defaultdict(OrderedDict)  # by worker and key

    def take(self, key: int, deciding: Container[int]) -> int:
        """The keys in ``deciding`` are about to take their own numbers back."""
        worker = int(key_workers(np.array(key)))
        idle = self._idle[worker]
        earlier = key if key in idle else next((k for k in idle if k not in deciding), None)
        if earlier is None:
            number = self.counts.get(worker, 0)
            self.counts[worker] = number + 1
        else:
            number = idle.pop(earlier)
        self._playing[key] = worker, number
        return number

    def release(self, keys: Iterable[int]) -> None:
        for key in keys:
            if key in self._playing:
                worker, number = self._playing.pop(key)
                self._idle[worker][key] = number


class Slots:
    """One row of each array per open episode. Rows are reused, and doubled when all are taken."""

    def __init__(self, spec: Spec, memory_size: int = 0) -> None:
        sensors = spec.with_memory(memory_size).sensors
        self.observations = [np.zeros((0, *sensor.shape), sensor.dtype) for sensor in sensors]
        self.forbidden = np.zeros((0, sum(spec.discrete_branches)), bool)
        self.continuous_actions = np.zeros((0, spec.continuous_actions), np.float32)
        self.discrete_actions = np.zeros((0, len(spec.discrete_branches)), np.int64)
        self.log_probabilities = np.zeros(0, np.float32)
        self.pending = np.zeros(0, bool)  # the five above hold a decision awaiting its outcome
        self.groups = np.zeros(0, np.int64)
        self.previous = np.zeros(0, np.int64)
        noise_size = spec.continuous_actions or 1 + len(spec.discrete_branches)  # see Noise
        self.noise = np.zeros((0, noise_size), np.float32)
        self.memory = np.zeros((0, memory_size), np.float32)

        self.episode_numbers = np.zeros(0, np.int64)
        self.agents = np.zeros(0, np.int64)
        self.returns = np.zeros(0, np.float64)
        self.group_returns = np.zeros(0, np.float64)
        self.lengths = np.zeros(0, np.int64)
        self.dropped = np.zeros(0, bool)
        self.was_cut = np.zeros(0, bool)
        self.is_overdue = np.zeros(0, bool)  # so later episodes are scored without it
        self.in_warmup = np.zeros(0, bool)
        self.skipped_entries = np.zeros(0, np.int64)  # how many more yield no transition
        self.last_seen = np.zeros(0, np.int64)  # in batches

        self.capacity = 0
        self.free: list[int] = []
        self.episodes_started = 0

    def open(self, now: int) -> int:
        if not self.free:
            self._grow()
        slot = self.free.pop()
        self.pending[slot] = self.dropped[slot] = False
        self.was_cut[slot] = self.is_overdue[slot] = self.in_warmup[slot] = False
        self.returns[slot] = self.group_returns[slot] = self.noise[slot] = self.memory[slot] = 0
        self.lengths[slot] = self.skipped_entries[slot] = self.groups[slot] = 0
        self.previous[slot] = -1
        self.last_seen[slot] = now
        self.episode_numbers[slot] = self.episodes_started
        self.episodes_started += 1
        return slot

    def _grow(self) -> None:
        extra = self.capacity or _FIRST_CAPACITY

        def extended(array: np.ndarray) -> np.ndarray:
            return np.concatenate([array, np.zeros((extra, *array.shape[1:]), array.dtype)])

        self.observations = [extended(array) for array in self.observations]
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(self, name, extended(value))
        self.free += reversed(range(self.capacity, self.capacity + extra))
        self.capacity += extra


def _runs_without_repeats(slots: np.ndarray) -> Iterator[np.ndarray]:
    """Split the matched rows, in order, so that each part can be handled as one array.

    There is a single part unless an agent decided and then sent more in the same message.
    """
    rows = (slots != NO_SLOT).nonzero()[0]
    matched = slots[rows].tolist()
    start = 0
    if len(set(matched)) < len(matched):
        seen: set[int] = set()
        for index, slot in enumerate(matched):
            if slot in seen:
                yield rows[start:index]
                start, seen = index, set()
            seen.add(slot)
    yield rows[start:]

"""The learner's side: it stands where a ``Collector`` does, and asks actors for their batches.

Off-policy, each actor has two calls waiting, so it never waits for the network; and it gets no more
until the learner has taken one. On-policy, all actors play a round with the same weights, and the
learner sees nothing until the round is whole.
"""

import dataclasses
import math
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from unity_rl.algorithms.base import Algorithm
from unity_rl.distributed.actor_group import ActorGroup, Member
from unity_rl.distributed.messages import Report, replicate, weights_of
from unity_rl.rollout.collector import (
    Controller,
    Experience,
    TeamSplitter,
    behavior_of,
    opponents_of,
)
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.run import RunSettings
from unity_rl.types import Spec, Statistic

_BATCHES_REMEMBERED = 256


class Numbering:
    """For one behaviour of one actor. A link further back than it remembers is dropped."""

    def __init__(self) -> None:
        self._starts: deque[tuple[int, int]] = deque(maxlen=_BATCHES_REMEMBERED)  # theirs, ours

    def renumber(self, batch: Transitions, first: int) -> Transitions:
        """The result is a copy, so that nothing holds on to the object store."""
        batch = batch[np.arange(len(batch))]
        if not len(batch):
            return batch
        self._starts.append((int(batch.numbers[0]), first))
        theirs, ours = np.array(self._starts).T
        places = np.searchsorted(theirs, batch.previous, side="right") - 1
        previous = np.where(places < 0, -1, batch.previous + (ours - theirs)[places])
        return dataclasses.replace(batch, numbers=first + np.arange(len(batch)), previous=previous)


CALLS_AHEAD = 2
_LONGEST_ROUND = 1000  # exchanges


class RemoteBehavior(Protocol):
    algorithm: Algorithm
    learns: bool

    @property
    def finished(self) -> bool: ...


class _Note(NamedTuple):
    """How things stood when a call was made."""

    updates: dict[str, int]
    parameter_changes: int


class ClusterCollector:
    def __init__(
        self,
        crew: ActorGroup,
        make_controller: Callable[[str, Spec], Controller],
        students: Mapping[str, RemoteBehavior],
        settings: RunSettings,
        sides: TeamSplitter | None = None,
    ) -> None:
        self.seconds: dict[str, float] = {}
        self.exchanges = 0.0
        self._crew = crew
        self._make_controller = make_controller
        self._students = students
        self._settings = settings
        self._sides = sides
        self._controllers: dict[str, Controller] = {}
        self._counts: Counter[str] = Counter()  # of transitions
        self._has_published = False  # the weights as they are now
        # Of each actor, the behaviours that it has controllers for.
        self._known: weakref.WeakKeyDictionary[Member, dict[str, Numbering]]
        self._known = weakref.WeakKeyDictionary()
        self._steps_per_exchange: dict[str, float] = {}  # over all actors
        self._publishing_seconds = 0.0

    def reset(self) -> None:
        self._crew.start()
        self._crew.resets += 1

    def forget_episodes(self) -> None:
        self.reset()

    def note_new_lesson(self) -> None:
        pass  # each actor does, when it gets the parameters

    def take_statistics(self) -> list[Statistic]:
        statistics, self._crew.statistics = self._crew.statistics, []
        return statistics

    def collect(self) -> dict[str, Experience]:
        started, waited = time.perf_counter(), self._crew.waited_seconds
        self._has_published, self._publishing_seconds = False, 0.0
        parts: dict[str, list[Experience]] = defaultdict(list)
        while not parts:
            if self._on_policy() or not self._controllers:
                self._play_round(parts)
            else:
                self._take_one_batch(parts)
        collected = {name: Experience.concatenate(each) for name, each in parts.items()}
        waited, publishing = self._crew.waited_seconds - waited, self._publishing_seconds
        bridge = time.perf_counter() - started - waited - publishing
        self.seconds = {"players": waited, "bridge": bridge, "policy": publishing}
        return collected

    def _on_policy(self) -> dict[str, Algorithm]:
        return {
            name: each.algorithm
            for name, each in self._students.items()
            if each.algorithm.on_policy and each.learns and not each.finished
            if not (self._sides and self._sides.is_opponent_only(name))
        }

    def _take_one_batch(self, parts: dict[str, list[Experience]]) -> None:
        self._refill()
        if heard := self._crew.hear():
            self._read(*heard, parts)
            self._refill()

    def _refill(self) -> None:
        """Not while a batch is overdue, or the others would leave its weights ever older."""
        settings = self._settings.ray
        notes = (note for each in self._crew.members if each.is_playing for note in each.calls)
        is_overdue = any(
            self._students[name].algorithm.updates - updates > settings.max_staleness
            for note in notes
            for name, updates in note.updates.items()
        )
        if not is_overdue:
            self._keep_busy(settings.batch_exchanges, CALLS_AHEAD)

    def _play_round(self, parts: dict[str, list[Experience]]) -> None:
        crew, rates = self._crew, Counter[str]()
        self._keep_busy(self._round_length(), 1)
        while True:  # a replacement that is still starting holds up nothing
            if heard := crew.hear():
                self._read(*heard, parts)
                for name, experience in heard[1].experience.items():
                    rates[name] += experience.steps / heard[1].exchanges  # type: ignore[assignment]
            if not any(each.calls for each in crew.members if each.is_playing or not each.failures):
                break
        self._steps_per_exchange |= rates

    def _round_length(self) -> int:
        """Just long enough for the first rollout to fill."""
        lengths = []
        for name, algorithm in self._on_policy().items():
            wanted, rate = algorithm.steps_until_update, self._steps_per_exchange.get(name)
            if wanted is None:
                lengths.append(self._settings.ray.batch_exchanges)
            else:
                lengths.append(math.ceil(wanted / rate) if rate else 2)
        return max(min([*lengths, _LONGEST_ROUND]), 1) if lengths else 1

    def _keep_busy(self, exchanges: int, calls: int) -> None:
        """At first all are awaited, so that a bad start is reported before any training."""
        starting = [each for each in self._crew.members if not (each.is_playing or each.failures)]
        for member in starting or self._crew.members:
            while len(member.calls) < (calls if member.is_playing else 1):
                self._order(member, exchanges * member.is_playing)

    def _order(self, member: Member, exchanges: int) -> None:
        started = time.perf_counter()
        known, replicas = self._known.setdefault(member, {}), {}
        for number, (name, controller) in enumerate(self._controllers.items()):
            if member.is_playing and name not in known:
                steps = self._students[behavior_of(name)].algorithm.transitions
                seed = [self._settings.seed or 0, member.workers.start, number, steps]
                share = len(member.workers) / self._settings.worker_count
                known[name], replicas[name] = Numbering(), replicate(controller, seed, share)
        if not self._has_published:
            self._crew.publish({n: weights_of(each) for n, each in self._controllers.items()})
            self._has_published = True
        updates = {name: each.algorithm.updates for name, each in self._students.items()}
        note = _Note(updates, self._crew.parameter_changes)
        team = self._sides.learning_team if self._sides else None
        self._crew.order(member, exchanges, replicas, note, team)
        self._publishing_seconds += time.perf_counter() - started

    def _read(
        self, member: Member, report: Report, note: _Note, parts: dict[str, list[Experience]]
    ) -> None:
        self.exchanges += report.exchanges / len(self._crew.members)
        for name, spec in report.specs.items():
            if name not in self._controllers:
                self._controllers[name] = self._make_controller(name, spec)
                if self._sides and self._sides.plays_itself(name):
                    side = opponents_of(name)
                    self._controllers[side] = self._make_controller(side, spec)
        for name, experience in report.experience.items():
            numbering = self._known[member][name]
            transitions = numbering.renumber(experience.transitions, self._counts[name])
            self._counts[name] += len(transitions)
            if warmup := self._controllers[name].warmup:
                warmup.remaining = max(warmup.remaining - experience.steps, 0)
            behavior, scored = behavior_of(name), experience.scored
            if note.parameter_changes != self._crew.parameter_changes:
                scored = [dataclasses.replace(each, is_of_earlier_lesson=True) for each in scored]
            parts[name].append(
                dataclasses.replace(
                    experience,
                    transitions=transitions,
                    scored=scored,
                    open_episodes=experience.open_episodes * len(self._crew.members),
                    staleness=self._students[behavior].algorithm.updates - note.updates[behavior],
                )
            )

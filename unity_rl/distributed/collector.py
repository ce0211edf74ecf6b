"""Takes the place of the trainer's ``Collector``, and asks Ray's actors for their batches.

Off-policy, each actor has two calls waiting, so it never waits for the network; and it gets no more
until the trainer has taken one. On-policy, all actors play a round with the same weights, and the
trainer sees nothing until the round is whole.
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
from unity_rl.distributed.actor_group import ActorGroup, ActorHandle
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

CALLS_AHEAD = 2
_LONGEST_ROUND = 1000  # exchanges
_BATCHES_REMEMBERED = 256


class RemoteBehavior(Protocol):
    """What this needs of the runner's trainer of one behaviour."""

    algorithm: Algorithm
    learns: bool

    @property
    def finished(self) -> bool: ...


class _CallState(NamedTuple):
    """The trainer's counts when a call was made, which tell how stale its batch is."""

    updates: dict[str, int]
    parameter_changes: int


class ClusterCollector:
    def __init__(
        self,
        group: ActorGroup,
        make_controller: Callable[[str, Spec], Controller],
        behaviors: Mapping[str, RemoteBehavior],
        settings: RunSettings,
        splitter: TeamSplitter | None = None,
    ) -> None:
        self.seconds: dict[str, float] = {}
        self.exchanges = 0.0
        self._group = group
        self._make_controller = make_controller
        self._behaviors = behaviors
        self._settings = settings
        self._splitter = splitter
        self._controllers: dict[str, Controller] = {}
        self._counts: Counter[str] = Counter()  # of transitions
        self._has_published = False  # the weights as they are now
        # Of each actor, the behaviours that it has controllers for.
        self._numberings: weakref.WeakKeyDictionary[ActorHandle, dict[str, Renumbering]]
        self._numberings = weakref.WeakKeyDictionary()
        self._steps_per_exchange: dict[str, float] = {}  # over all actors
        self._publishing_seconds = 0.0

    def reset(self) -> None:
        self._group.start()
        self._group.resets += 1

    def forget_episodes(self) -> None:
        self.reset()

    def note_new_lesson(self) -> None:
        pass  # each actor does, when it gets the parameters

    def take_statistics(self) -> list[Statistic]:
        statistics, self._group.statistics = self._group.statistics, []
        return statistics

    def collect(self) -> dict[str, Experience]:
        started, waited = time.perf_counter(), self._group.waited_seconds
        self._has_published, self._publishing_seconds = False, 0.0
        parts: dict[str, list[Experience]] = defaultdict(list)
        while not parts:
            if self._on_policy() or not self._controllers:
                self._collect_round(parts)
            else:
                self._collect_batch(parts)
        collected = {name: Experience.concatenate(each) for name, each in parts.items()}
        waited, publishing = self._group.waited_seconds - waited, self._publishing_seconds
        overhead = time.perf_counter() - started - waited - publishing
        self.seconds = {"players": waited, "bridge": overhead, "policy": publishing}
        return collected

    def _on_policy(self) -> dict[str, Algorithm]:
        return {
            name: each.algorithm
            for name, each in self._behaviors.items()
            if each.algorithm.on_policy and each.learns and not each.finished
            if not (self._splitter and self._splitter.is_opponent_only(name))
        }

    def _collect_batch(self, parts: dict[str, list[Experience]]) -> None:
        self._refill()
        if received := self._group.receive():
            self._read(*received, parts)
            self._refill()

    def _refill(self) -> None:
        """Not while a batch is overdue, or the others would leave its weights ever older."""
        settings = self._settings.ray
        states = (state for each in self._group.actors if each.is_playing for state in each.calls)
        is_overdue = any(
            self._behaviors[name].algorithm.updates - updates > settings.max_staleness
            for state in states
            for name, updates in state.updates.items()
        )
        if not is_overdue:
            self._fill_queues(settings.batch_exchanges, CALLS_AHEAD)

    def _collect_round(self, parts: dict[str, list[Experience]]) -> None:
        group, rates = self._group, defaultdict[str, float](float)
        self._fill_queues(self._round_length(), 1)
        while True:  # a replacement that is still starting holds up nothing
            if received := group.receive():
                self._read(*received, parts)
                report = received[1]
                for name, experience in report.experience.items():
                    rates[name] += experience.steps / report.exchanges
            if not any(each.calls for each in group.actors if each.is_playing or not each.failures):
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

    def _fill_queues(self, exchanges: int, calls: int) -> None:
        """At first all are awaited, so that a bad start is reported before any training."""
        starting = [each for each in self._group.actors if not (each.is_playing or each.failures)]
        for actor in starting or self._group.actors:
            while len(actor.calls) < (calls if actor.is_playing else 1):
                self._submit(actor, exchanges * actor.is_playing)

    def _submit(self, actor: ActorHandle, exchanges: int) -> None:
        started = time.perf_counter()
        known, replicas = self._numberings.setdefault(actor, {}), {}
        for number, (name, controller) in enumerate(self._controllers.items()):
            if actor.is_playing and name not in known:
                steps = self._behaviors[behavior_of(name)].algorithm.transitions
                seed = [self._settings.seed or 0, actor.workers.start, number, steps]
                share = len(actor.workers) / self._settings.worker_count
                known[name], replicas[name] = Renumbering(), replicate(controller, seed, share)
        if not self._has_published:
            self._group.publish({n: weights_of(each) for n, each in self._controllers.items()})
            self._has_published = True
        updates = {name: each.algorithm.updates for name, each in self._behaviors.items()}
        state = _CallState(updates, self._group.parameter_changes)
        team = self._splitter.learning_team if self._splitter else None
        self._group.submit(actor, exchanges, replicas, state, team)
        self._publishing_seconds += time.perf_counter() - started

    def _read(
        self,
        actor: ActorHandle,
        report: Report,
        state: _CallState,
        parts: dict[str, list[Experience]],
    ) -> None:
        self.exchanges += report.exchanges / len(self._group.actors)
        for name, spec in report.specs.items():
            if name not in self._controllers:
                self._controllers[name] = self._make_controller(name, spec)
                if self._splitter and self._splitter.plays_itself(name):
                    opponents = opponents_of(name)
                    self._controllers[opponents] = self._make_controller(opponents, spec)
        for name, experience in report.experience.items():
            numbering = self._numberings[actor][name]
            transitions = numbering.renumber(experience.transitions, self._counts[name])
            self._counts[name] += len(transitions)
            if warmup := self._controllers[name].warmup:
                warmup.remaining = max(warmup.remaining - experience.steps, 0)
            behavior, scored = behavior_of(name), experience.scored
            if state.parameter_changes != self._group.parameter_changes:
                scored = [dataclasses.replace(each, is_of_earlier_lesson=True) for each in scored]
            parts[name].append(
                dataclasses.replace(
                    experience,
                    transitions=transitions,
                    scored=scored,
                    open_episodes=experience.open_episodes * len(self._group.actors),
                    staleness=self._behaviors[behavior].algorithm.updates - state.updates[behavior],
                )
            )


class Renumbering:
    """Turns one actor's transition numbers, for one behaviour, into the run's.

    A link to a transition further back than it remembers is dropped.
    """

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

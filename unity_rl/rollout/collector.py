"""The loop's inner step: receive from a pool, choose actions, send them, and record transitions.

One such round with every worker is an *exchange*, after the gRPC call that a player makes.
"""

import functools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from unity_rl.errors import DivergedError, RunError
from unity_rl.pools.base import EnvPool, Workers, teams_of
from unity_rl.rollout.exploration import Noise, Warmup
from unity_rl.rollout.tracker import Tracker
from unity_rl.rollout.transitions import Episode, Transitions
from unity_rl.types import Actions, Spec, Statistic, Steps, key_ids, key_workers

logger = logging.getLogger(__name__)

WINDOW_BATCHES = 10_000
# Broken physics often stays broken until its episode ends, and that is still one fault. The run
# stops when the window holds any of these (faulty batches, batches that dropped an episode).
LIMITS = ((0, 20), (100, 3), (2000, 0))
_WARNINGS_IN_WINDOW = 5
_OPPONENTS = "?opponents"


class ActingPolicy(Protocol):
    memory_size: int  # per agent. If it has any, that is the last of its observations.

    def act(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, explore: bool
    ) -> Actions: ...


@dataclass(frozen=True)
class Controller:
    """How one behaviour's actions are chosen."""

    policy: ActingPolicy
    explore: bool  # whether the policy draws its actions, or gives its best
    warmup: Warmup | None = None
    noise: Noise | None = None
    tracks_groups: bool = False  # whether transitions carry a Membership
    sensor_places: tuple[int, ...] = ()  # see Spec


@dataclass(frozen=True)
class Experience:
    """What one ``collect`` gives for one behaviour."""

    steps: int
    transitions: Transitions
    episodes: list[Episode]  # as they finish
    scored: list[Episode] = field(default_factory=list)  # later, see Tracker.take_scored
    open_episodes: int = 0
    staleness: int | None = None  # under Ray, the updates since the weights that acted
    agents: Mapping[int, int] = field(default_factory=dict)  # how many each worker has had

    @classmethod
    def concatenate(cls, parts: Sequence["Experience"]) -> "Experience":
        return cls(
            sum(part.steps for part in parts),
            Transitions.concatenate([part.transitions for part in parts]),
            [episode for part in parts for episode in part.episodes],
            [episode for part in parts for episode in part.scored],
            max(part.open_episodes for part in parts),
            max((part.staleness for part in parts if part.staleness is not None), default=None),
            {worker: count for part in parts for worker, count in part.agents.items()},
        )


class ExperienceSource(Protocol):
    """What the training loop gets its experience from: a ``Collector``, or Ray's actors."""

    seconds: dict[str, float]  # where the time of the last collect went
    exchanges: float  # so far, of a typical player

    def reset(self) -> None: ...

    def forget_episodes(self) -> None: ...

    def note_new_lesson(self) -> None: ...

    def take_statistics(self) -> list[Statistic]: ...

    def collect(self) -> dict[str, Experience]: ...


@dataclass(eq=False)
class Collector:
    pool: EnvPool
    make_controller: Callable[[str, Spec], Controller]  # called as each behaviour first appears
    max_episode_steps: int | None = None
    noise_free_worker: int | None = None
    splitter: "TeamSplitter | None" = None

    def __post_init__(self) -> None:
        self.trackers: dict[str, Tracker] = {}
        self.batches: dict[str, Steps] = {}  # of the last exchange
        self.seconds: dict[str, float] = {}  # where its time went
        self.exchanges = 0.0
        self._controllers: dict[str, Controller] = {}
        self._monitors: dict[str, FaultMonitor] = {}
        self._has_new_lesson = False

    def reset(self) -> None:
        self.forget_episodes()
        self.pool.reset()

    def forget_episodes(self) -> None:
        for tracker in self.trackers.values():
            tracker.clear()
        self._begin_lesson()  # a reset carries the parameters

    def note_new_lesson(self) -> None:
        """Call once the pool has new parameters. They leave with the next exchange's actions."""
        self._has_new_lesson = True
        for tracker in self.trackers.values():
            tracker.first_of_lesson = math.inf

    def take_statistics(self) -> list[Statistic]:
        return self.pool.take_statistics()

    def collect(self, received: dict[str, Steps] | None = None) -> dict[str, Experience]:
        """One exchange with every worker. The players are simulating again when it returns.

        ``received`` is the pool's last ``recv``, for a caller that had to see it first.
        """
        started, waited, acting = time.perf_counter(), self.pool.waited_seconds, 0.0
        batches = self.batches = self.pool.recv() if received is None else received
        self.exchanges += 1
        if self.splitter:
            batches = self.splitter.split(batches)
        for worker in self.pool.take_lost_workers():
            for tracker in self.trackers.values():
                tracker.forget_worker(worker)
        seen, slots, faulty, actions = {}, {}, {}, {}
        for name, steps in batches.items():
            if name not in self.trackers:
                self._add_behavior(name)
            tracker = self.trackers[name]
            if self.max_episode_steps:
                steps = batches[name] = tracker.cut_long_episodes(steps, self.max_episode_steps)
            if places := self._controllers[name].sensor_places:
                steps = replace(steps, observations=tuple(steps.observations[i] for i in places))
            slots[name] = tracker.match(steps)
            is_dropped = functools.partial(tracker.is_dropped, slots[name])
            faulty[name] = self._monitors[name].check(steps, is_dropped)
            if self._controllers[name].policy.memory_size:
                steps = tracker.with_memory(steps, slots[name])
            seen[name] = steps
            acting -= time.perf_counter()
            try:
                actions[name] = self._act(name, steps, slots[name], faulty[name] is not None)
            except FloatingPointError as error:
                symptom = "the policy's output is not finite"
                raise DivergedError(behavior_of(name), symptom) from error
            acting += time.perf_counter()
        self.pool.send(self.splitter.merge(actions) if self.splitter else actions)

        collected = {}
        for name, steps in seen.items():
            tracker = self.trackers[name]
            outcomes = tracker.record(steps, slots[name], actions[name], faulty[name])
            collected[name] = Experience(
                len(actions[name]),
                *outcomes,
                tracker.take_scored(),
                tracker.open_episodes,
                agents=tracker.agents.counts,
            )
        self._begin_lesson()
        waited = self.pool.waited_seconds - waited
        overhead = time.perf_counter() - started - waited - acting
        self.seconds = {"players": waited, "bridge": overhead, "policy": acting}
        return collected

    def _begin_lesson(self) -> None:
        for tracker in self.trackers.values() if self._has_new_lesson else ():
            tracker.first_of_lesson = tracker.slots.episodes_started
        self._has_new_lesson = False

    def _refuse_empty_choices(self, name: str, forbidden: np.ndarray) -> None:
        starts = self._spec(name).branch_starts
        for branch in np.logical_and.reduceat(forbidden, starts, axis=1).nonzero()[1]:
            raise RunError(
                f"An agent of '{behavior_of(name)}' has masked every action of branch {branch}. "
                "Leave at least one allowed, such as doing nothing."
            )

    def _spec(self, name: str) -> Spec:
        return self.pool.specs[behavior_of(name)]

    def _add_behavior(self, name: str) -> None:
        spec = self._spec(name)
        controller = self._controllers[name] = self.make_controller(name, spec)
        spec = spec.in_order(controller.sensor_places)
        self._monitors[name] = FaultMonitor(behavior_of(name), spec)
        self.trackers[name] = Tracker(spec, controller.policy.memory_size, controller.tracks_groups)

    def _act(self, name: str, steps: Steps, slots: np.ndarray, has_faults: bool) -> Actions:
        controller = self._controllers[name]
        count = steps.decision_count
        rows = slice(None) if count == len(steps) else ~steps.ended
        slots, forbidden = slots[rows], steps.forbidden[rows]
        observations = tuple(sensor[rows] for sensor in steps.observations)
        if has_faults:
            observations = tuple(np.where(np.isfinite(array), array, 0) for array in observations)

        if np.count_nonzero(forbidden):
            self._refuse_empty_choices(name, forbidden)

        warmup, state = controller.warmup, self.trackers[name].slots
        # Memory has to follow an episode even while warm-up plays it.
        if count <= (warmup.remaining if warmup and not controller.policy.memory_size else 0):
            actions = Actions.zeros(count, self._spec(name))
        else:
            actions = controller.policy.act(observations, forbidden, controller.explore)
            if actions.memory is not None:
                state.memory[slots] = actions.memory
            if controller.noise:
                controller.noise.perturb(actions, forbidden, state.noise, slots)
        if warmup and warmup.remaining:
            random = warmup.act(forbidden, state.noise, slots)
            actions[: len(random)] = random
            state.in_warmup[slots[: len(random)]] = True

        if self.noise_free_worker is not None:
            noise_free = np.flatnonzero(key_workers(steps.keys[rows]) == self.noise_free_worker)
            if len(noise_free):
                seen = tuple(sensor[noise_free] for sensor in observations)
                actions[noise_free] = controller.policy.act(
                    seen, forbidden[noise_free], explore=False
                )
        return actions


def opponents_of(behavior: str) -> str:
    """To a collector, they are a behaviour of their own, with its own controller."""
    return behavior + _OPPONENTS


def behavior_of(part: str) -> str:
    return part.removesuffix(_OPPONENTS)


class TeamSplitter:
    """For self-play, splits each batch into the team that learns and its opponents."""

    def __init__(self, workers: Workers, plays_itself: Callable[[str], bool]) -> None:
        self.plays_itself = plays_itself
        self.chosen_team: int | None = None
        self._workers = workers
        self._learning_decisions: dict[str, np.ndarray] = {}  # of the last split

    @property
    def learning_team(self) -> int | None:
        """Until one is chosen, the lowest that has appeared."""
        if self.chosen_team is None:
            self.chosen_team = min(self.teams, default=None)
        return self.chosen_team

    @property
    def teams(self) -> list[int]:
        names = filter(self.plays_itself, self._workers.teams)
        return sorted({team for name in names for team in self.teams_of(name)})

    def teams_of(self, behavior: str) -> set[int]:
        return set(self._workers.teams.get(behavior, {}).values())

    def is_opponent_only(self, behavior: str) -> bool:
        """Whether all its agents are opponents for now."""
        return self.plays_itself(behavior) and self.learning_team not in self.teams_of(behavior)

    def split(self, batches: Mapping[str, Steps]) -> dict[str, Steps]:
        parts, self._learning_decisions = {}, {}
        for name, steps in batches.items():
            if not self.plays_itself(name):
                parts[name] = steps
                continue
            learns = teams_of(self._workers, name, steps.keys) == self.learning_team
            self._learning_decisions[name] = learns[~steps.ended]
            for part, rows in ((name, learns), (opponents_of(name), ~learns)):
                if rows.any():
                    parts[part] = steps[rows]
        return parts

    def merge(self, actions: Mapping[str, Actions]) -> dict[str, Actions]:
        """Those of each part of the last ``split``, back in the order of their entries."""
        merged = dict(actions)
        for name, learns in self._learning_decisions.items():
            whole = Actions.zeros(len(learns), self._workers.specs[name])
            for part, rows in ((name, learns), (opponents_of(name), ~learns)):
                if part in merged:
                    whole[rows] = merged.pop(part)
            merged[name] = whole
        return merged


class FaultMonitor:
    """Watches one behaviour, and stops the run when faults are the rule and not the exception."""

    def __init__(self, behavior: str, spec: Spec) -> None:
        self._behavior = behavior
        self._spec = spec
        self._now = 0
        self._faulty_batches: deque[int] = deque()
        self._dropping_batches: deque[int] = deque()

    def check(self, steps: Steps, already_dropped: Callable[[], np.ndarray]) -> np.ndarray | None:
        """Which entries are faulty, or None if every value is finite. Masks are [entries] bool."""
        self._now += 1
        sent = (steps.rewards, steps.group_rewards, steps.branch_rewards, *steps.observations)
        arrays = [array for array in sent if array is not None and array.dtype != np.uint8]
        if all(np.count_nonzero(np.isfinite(array)) == array.size for array in arrays):
            return None
        faulty = np.zeros(len(steps), bool)
        for array in arrays:
            faulty |= ~np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
        new = np.flatnonzero(faulty & ~already_dropped())
        self._report(self._describe(steps, int(new[0] if len(new) else faulty.argmax())), len(new))
        return faulty

    def _report(self, fault: str, dropped: int) -> None:
        self._faulty_batches.append(self._now)
        if dropped:
            self._dropping_batches.append(self._now)
        for batches in (self._faulty_batches, self._dropping_batches):
            while batches and batches[0] <= self._now - WINDOW_BATCHES:
                batches.popleft()
        faulty, dropping = len(self._faulty_batches), len(self._dropping_batches)
        if any(faulty >= limit[0] and dropping >= limit[1] for limit in LIMITS):
            raise RunError(
                f"{fault}, and such values keep coming. Look for a division by zero or "
                "unstable physics where the scene computes this value."
            )
        if dropped and dropping <= _WARNINGS_IN_WINDOW:
            others = f", as are {dropped - 1} more like it" if dropped > 1 else ""
            logger.warning("%s. Its episode is dropped%s.", fault, others)

    def _describe(self, steps: Steps, row: int) -> str:
        agent = (
            f"Behaviour '{self._behavior}', agent {key_ids(steps.keys)[row]} "
            f"of player {key_workers(steps.keys)[row]}"
        )
        for number, sensor in enumerate(self._spec.sensors):
            values = steps.observations[number][row].ravel()
            for index in np.flatnonzero(~np.isfinite(values)):
                return (
                    f"{agent}: observation {number} ('{sensor.name}') "
                    f"is {_name(values[index])} at index {index}"
                )
        for label, values in (("reward", steps.rewards), ("group reward", steps.group_rewards)):
            if not np.isfinite(values[row]):
                return f"{agent}: the {label} is {_name(values[row])}"
        return f"{agent}: the reward of a branch is not finite"


def _name(value: float) -> str:
    return "NaN" if np.isnan(value) else "infinite"

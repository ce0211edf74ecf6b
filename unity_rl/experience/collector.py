"""A pool, trackers and policies together: actions go out, transitions and episodes come back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from unity_rl.errors import RunError
from unity_rl.experience.faults import FaultMonitor
from unity_rl.experience.tracker import Tracker
from unity_rl.experience.transitions import Episode, Transitions
from unity_rl.experience.warmup import Warmup
from unity_rl.pools.base import EnvPool
from unity_rl.steps import Actions, Spec, Steps


class ActingPolicy(Protocol):
    def act(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, explore: bool
    ) -> Actions: ...


@dataclass(frozen=True)
class Controller:
    """How one behaviour's actions are chosen."""

    policy: ActingPolicy
    explore: bool
    warmup: Warmup | None = None


@dataclass(frozen=True)
class Experience:
    steps: int
    transitions: Transitions
    episodes: list[Episode]


class Collector:
    def __init__(self, pool: EnvPool, make_controller: Callable[[str, Spec], Controller]) -> None:
        """``make_controller`` is called once for each behaviour, when it first appears."""
        self.trackers: dict[str, Tracker] = {}
        self._pool = pool
        self._make_controller = make_controller
        self._controllers: dict[str, Controller] = {}
        self._monitors: dict[str, FaultMonitor] = {}

    def reset(self) -> None:
        self._pool.reset()
        for tracker in self.trackers.values():
            tracker.clear()

    def collect(self) -> dict[str, Experience]:
        """One exchange with every worker. The players are simulating again when it returns."""
        batches = self._pool.recv()
        slots, faulty, actions = {}, {}, {}
        for name, steps in batches.items():
            if name not in self.trackers:
                self._add_behavior(name)
            tracker = self.trackers[name]
            slots[name] = tracker.match(steps)
            faulty[name] = self._monitors[name].check(steps, tracker.is_dropped(slots[name]))
            actions[name] = self._act(name, steps, slots[name], faulty[name])
        self._pool.send(actions)

        collected = {}
        for name, steps in batches.items():
            transitions, episodes = self.trackers[name].record(
                steps, slots[name], actions[name], faulty[name]
            )
            collected[name] = Experience(len(actions[name]), transitions, episodes)
        return collected

    def _add_behavior(self, name: str) -> None:
        spec = self._pool.specs[name]
        self._controllers[name] = self._make_controller(name, spec)
        self._monitors[name] = FaultMonitor(name, spec)
        self.trackers[name] = Tracker(spec)

    def _act(
        self, name: str, steps: Steps, slots: np.ndarray, faulty: np.ndarray | None
    ) -> Actions:
        controller = self._controllers[name]
        count = steps.decision_count
        rows = slice(None) if count == len(steps) else ~steps.ended
        observations = tuple(sensor[rows] for sensor in steps.observations)
        if faulty is not None:
            observations = tuple(np.where(np.isfinite(array), array, 0) for array in observations)

        warmup = controller.warmup
        if count <= (warmup.remaining if warmup else 0):
            actions = Actions.zeros(count, self._pool.specs[name])
        else:
            actions = controller.policy.act(observations, steps.forbidden[rows], controller.explore)
        if warmup and warmup.remaining:
            random = warmup.act(self.trackers[name].slots.noise, slots[rows])
            actions.continuous[: len(random)] = random

        if not np.isfinite(actions.continuous).all():
            raise RunError(
                f"The policy of '{name}' gave a non-finite action for finite observations, so its "
                "weights have diverged. Lower algorithm.learning_rate, and check the scene for "
                "huge rewards."
            )
        return actions

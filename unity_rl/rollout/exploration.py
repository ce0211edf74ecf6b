"""Actions that do not come from a policy alone: idle, random, noisy and warm-up actions."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unity_rl.rollout.action_table import ActionTable
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.settings.algorithms import NoiseSettings, RecordingSettings, WarmupSettings
from unity_rl.types import Actions, Spec
from unity_rl.unity.demonstrations import names_recordings

_LONGEST_HOLD = 30  # steps

logger = logging.getLogger(__name__)


class IdlePolicy:
    memory_size = 0

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def act(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, explore: bool
    ) -> Actions:
        return idle_actions(self._spec, forbidden)


def idle_actions(spec: Spec, forbidden: np.ndarray) -> Actions:
    """Zeros, or the first action of a branch that its mask allows."""
    actions = Actions.zeros(len(forbidden), spec)
    actions.discrete[:] = best_allowed(np.zeros(forbidden.shape), forbidden, spec.discrete_branches)
    return actions


class RandomPolicy:
    """Uniform over the continuous range, and over what each mask allows."""

    memory_size = 0

    def __init__(self, spec: Spec, seed: int) -> None:
        self._spec = spec
        self._random = np.random.default_rng(seed)

    def act(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, explore: bool
    ) -> Actions:
        continuous = self._random.uniform(-1, 1, (len(forbidden), self._spec.continuous_actions))
        discrete = random_allowed(forbidden, self._spec.discrete_branches, self._random)
        return Actions(continuous.astype(np.float32), discrete)


class ContinuousNoise:
    """Gaussian or Ornstein-Uhlenbeck noise that decays with every episode, on any worker."""

    def __init__(self, settings: NoiseSettings, seed: int) -> None:
        self.episodes = 0
        self._settings = settings
        self.random = np.random.default_rng(seed)

    @property
    def sigma(self) -> float:
        settings = self._settings
        floor = min(settings.floor, settings.sigma)
        return max(settings.sigma * settings.decay**self.episodes, floor)

    def perturb(
        self, actions: Actions, forbidden: np.ndarray, state: np.ndarray, slots: np.ndarray
    ) -> None:
        noise = self.random.normal(0, self.sigma, actions.continuous.shape)
        if self._settings.kind == "ou":
            noise = advance_ou(state, slots, noise, self._settings.theta)
        actions.continuous[:] = (actions.continuous + noise).clip(-1, 1)


class EpsilonNoise:
    """Each branch takes a random allowed action with probability ε."""

    def __init__(self, branches: Sequence[int], epsilon: float, seed: int) -> None:
        self.epsilon = epsilon
        self._branches = branches
        self.random = np.random.default_rng(seed)

    def perturb(
        self, actions: Actions, forbidden: np.ndarray, state: np.ndarray, slots: np.ndarray
    ) -> None:
        is_random = self.random.random(actions.discrete.shape) < self.epsilon
        drawn = random_allowed(forbidden, self._branches, self.random)
        actions.discrete[is_random] = drawn[is_random]


class HeldActions:
    """With probability ε, an agent draws an action in every branch and holds it for n steps, where
    P(n) ∝ 1 / n² (Dabney et al., arXiv:2006.01782). One random step moves a body almost nowhere."""

    def __init__(self, spec: Spec, epsilon: float, seed: int) -> None:
        self.epsilon = epsilon
        self._branches, self._starts = spec.discrete_branches, np.array(spec.branch_starts, int)
        self.random = np.random.default_rng(seed)

    def perturb(
        self, actions: Actions, forbidden: np.ndarray, state: np.ndarray, slots: np.ndarray
    ) -> None:
        """An agent's state is the steps that it has left, and then its choices."""
        is_new = (self.random.random(len(slots)) < self.epsilon) & (state[slots, 0] == 0)
        if is_new.any():
            lengths = self.random.zipf(2, np.count_nonzero(is_new)).clip(max=_LONGEST_HOLD)
            drawn = random_allowed(forbidden[is_new], self._branches, self.random)
            state[slots[is_new]] = np.column_stack([lengths, drawn])
        rows = np.flatnonzero(state[slots, 0])
        if len(rows):
            state[slots[rows], 0] -= 1
            held = state[slots[rows], 1:].astype(np.int64)
            is_masked = forbidden[rows[:, None], self._starts + held]
            actions.discrete[rows] = np.where(is_masked, actions.discrete[rows], held)


# Their ``perturb`` changes the actions in place. ``state[slots]`` is each agent's own noise so far.
Noise = ContinuousNoise | EpsilonNoise | HeldActions


class Warmup:
    """An off-policy run's first actions, drawn from a distribution or from the user's table."""

    def __init__(
        self, spec: Spec, settings: WarmupSettings, seed: int, recordings: Recordings | None = None
    ) -> None:
        self.steps = self.remaining = 0 if settings.distribution == "policy" else settings.steps
        self._spec = spec
        self._settings = settings
        self.random = np.random.default_rng(seed)
        self._table: tuple[list[int], np.ndarray] | None = None
        if settings.table and self.steps:
            table = _read_table(settings.table, spec, recordings or Recordings())
            self._table = table.for_actions(spec, settings.table_columns)
            supplied = set(self._table[0]) >= set(range(spec.continuous_actions))
            if supplied and settings.distribution != "uniform":
                logger.warning(
                    "warmup.distribution has no effect: warmup.table gives every action."
                )

    def act(self, forbidden: np.ndarray, noise: np.ndarray, slots: np.ndarray) -> Actions:
        """Actions for the first of ``slots``, as many as there are steps left.

        ``noise`` is [all slots, actions]. It is advanced in place, and the tracker zeroes it for
        each new episode.
        """
        settings = self._settings
        slots, forbidden = slots[: self.remaining], forbidden[: self.remaining]
        self.remaining -= len(slots)
        shape = (len(slots), self._spec.continuous_actions)
        if settings.distribution == "uniform":
            continuous = self.random.uniform(-1, 1, shape)
        else:
            continuous = self.random.normal(0, settings.gaussian_sigma, shape).clip(-1, 1)
        discrete = random_allowed(forbidden, self._spec.discrete_branches, self.random)
        if self._table:
            self._draw_from_table(continuous, discrete, forbidden)
        if settings.ou_sigma and continuous.size:
            increments = self.random.normal(0, settings.ou_sigma, shape)
            continuous += advance_ou(noise, slots, increments, settings.ou_theta)
        return Actions(continuous.clip(-1, 1).astype(np.float32), discrete)

    def _draw_from_table(
        self, continuous: np.ndarray, discrete: np.ndarray, forbidden: np.ndarray
    ) -> None:
        """Overwrites the actions that the table supplies, unless a mask forbids its choice."""
        assert self._table
        actions, table = self._table
        drawn = table[self.random.integers(len(table), size=len(continuous))]
        for action, values in zip(actions, drawn.T, strict=True):
            branch = action - self._spec.continuous_actions
            if branch < 0:
                continuous[:, action] = values
                continue
            columns = self._spec.branch_starts[branch] + values.astype(int)
            allowed = ~forbidden[np.arange(len(values)), columns]
            discrete[allowed, branch] = values[allowed]


def advance_ou(
    state: np.ndarray, slots: np.ndarray, increments: np.ndarray, theta: float
) -> np.ndarray:
    """Ornstein-Uhlenbeck, in unit time steps: x ← x − θ x + σ N(0, 1)"""
    state[slots] += increments - theta * state[slots]
    return state[slots]


def random_allowed(
    forbidden: np.ndarray, branches: Sequence[int], random: np.random.Generator
) -> np.ndarray:
    """[agents, branches], uniform over what each mask allows."""
    return best_allowed(random.random(forbidden.shape), forbidden, branches)


def best_allowed(scores: np.ndarray, forbidden: np.ndarray, branches: Sequence[int]) -> np.ndarray:
    """[agents, branches], the allowed action with the highest score in each branch."""
    scores = np.where(forbidden, -np.inf, scores)
    choices = np.empty((len(scores), len(branches)), np.int64)
    start = 0
    for branch, size in enumerate(branches):
        choices[:, branch] = scores[:, start : start + size].argmax(axis=1)
        start += size
    return choices


def _read_table(name: str, spec: Spec, recordings: Recordings) -> ActionTable:
    if not names_recordings(name):
        return recordings.read_table(name)
    steps = recordings.load(RecordingSettings(path=name), spec).steps
    cells = np.hstack([steps.continuous_actions, steps.discrete_actions])
    return ActionTable(Path(name), [], cells, range(len(cells)))

"""Randomness laid over a policy's actions."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from unity_rl.settings.exploration import NoiseSettings
from unity_rl.steps import Actions


class Noise(Protocol):
    random: np.random.Generator

    def perturb(
        self, actions: Actions, forbidden: np.ndarray, state: np.ndarray, slots: np.ndarray
    ) -> None:
        """Change ``actions`` in place. ``state[slots]`` is each agent's own noise so far."""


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
        strays = self.random.random(actions.discrete.shape) < self.epsilon
        actions.discrete[strays] = random_allowed(forbidden, self._branches, self.random)[strays]


def advance_ou(state: np.ndarray, slots: np.ndarray, kicks: np.ndarray, theta: float) -> np.ndarray:
    """Ornstein-Uhlenbeck, in unit time steps: x ← x − θ x + σ N(0, 1)"""
    state[slots] += kicks - theta * state[slots]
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

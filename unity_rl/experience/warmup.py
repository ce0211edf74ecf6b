"""Random actions for the first steps of a run."""

import numpy as np

from unity_rl.settings.algorithms import WarmupSettings


class Warmup:
    def __init__(self, settings: WarmupSettings, seed: int) -> None:
        self.remaining = settings.steps
        self._settings = settings
        self._random = np.random.default_rng(seed)

    def act(self, noise: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Continuous actions for the first of ``slots``, as many as there are steps left.

        ``noise`` is [slots, actions]. It is advanced in place, and the tracker zeroes it for each
        new episode.
        """
        settings = self._settings
        slots = slots[: self.remaining]
        self.remaining -= len(slots)
        shape = (len(slots), noise.shape[1])
        if settings.distribution == "uniform":
            actions = self._random.uniform(-1, 1, shape)
        else:
            actions = self._random.normal(0, settings.gaussian_sigma, shape).clip(-1, 1)
        if settings.ou_sigma:
            # Ornstein-Uhlenbeck, in unit time steps: x ← x − θ x + σ N(0, 1)
            kicks = self._random.normal(0, settings.ou_sigma, shape)
            noise[slots] += kicks - settings.ou_theta * noise[slots]
            actions += noise[slots]
        return actions.clip(-1, 1).astype(np.float32)

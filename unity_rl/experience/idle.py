"""Actions for agents that nothing controls."""

import numpy as np

from unity_rl.experience.noise import best_allowed
from unity_rl.steps import Actions, Spec


class IdlePolicy:
    """Zeros, or the first action of a branch that its mask allows."""

    memory_size = 0

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def act(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, explore: bool
    ) -> Actions:
        actions = Actions.zeros(len(forbidden), self._spec)
        scores = np.zeros(forbidden.shape)
        actions.discrete[:] = best_allowed(scores, forbidden, self._spec.discrete_branches)
        return actions

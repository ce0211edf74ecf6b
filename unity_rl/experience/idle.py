"""Actions for agents that nothing controls."""

import numpy as np

from unity_rl.steps import Actions, Spec


class IdlePolicy:
    """Zeros, or the first action of a branch that its mask allows."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def act(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, explore: bool
    ) -> Actions:
        actions = Actions.zeros(len(forbidden), self._spec)
        masks = np.split(forbidden, np.cumsum(self._spec.discrete_branches, dtype=int), axis=1)
        for branch, mask in enumerate(masks[:-1]):
            actions.discrete[:, branch] = mask.argmin(axis=1)
        return actions

"""Keeping masked actions from a player, which does not check them and may crash on one."""

import logging

import numpy as np

from unity_rl.experience.idle import IdlePolicy
from unity_rl.steps import Actions, Spec

logger = logging.getLogger(__name__)


class MaskEnforcer:
    """It does not raise, since a library that knows no masks has to be able to train."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def enforce(self, actions: Actions, forbidden: np.ndarray, spec: Spec, behavior: str) -> None:
        """Replace each masked choice, in place, by the first of its branch that is allowed."""
        if not forbidden.any():
            return
        is_masked = np.take_along_axis(forbidden, actions.discrete + spec.branch_starts, axis=1)
        if not is_masked.any():
            return
        allowed = IdlePolicy(spec).act((), forbidden, explore=False).discrete
        actions.discrete[is_masked] = allowed[is_masked]
        if behavior not in self._warned:
            self._warned.add(behavior)
            logger.warning(
                "An agent of '%s' was given an action that its mask forbids. Each such action is "
                "replaced by the first allowed one of its branch, which a model that you export "
                "will not do by itself. Use an algorithm that reads masks, such as MaskablePPO or "
                "unity-rl's own.",
                behavior,
            )

"""Gymnasium's spaces in the trainer's terms."""

from typing import Any

import numpy as np
from gymnasium import spaces

from unity_rl.errors import InputError
from unity_rl.steps import Actions, Sensor

_LARGEST_REAL_BOUND = 1e30  # environments also write "no bound" as the largest float32


class ObservationReader:
    """A Box keeps its shape. Any other space is flattened, with discrete values one-hot."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        if not space.is_np_flattenable:
            raise InputError(
                f"The observation space {space} has no fixed size. "
                "Wrap the environment so that it gives a Box."
            )
        self._space = space
        shape = space.shape if isinstance(space, spaces.Box) else (spaces.flatdim(space),)
        self.sensor = Sensor("observation", tuple(map(int, shape)) or (1,))

    def read(self, observation: Any) -> np.ndarray:
        """Copies, since an environment may reuse its array for the next observation."""
        if not isinstance(self._space, spaces.Box):
            observation = spaces.flatten(self._space, observation)
        return np.array(observation, np.float32).reshape(self.sensor.shape)


class ActionWriter:
    """Maps the trainer's actions, in [-1, 1] or counted from 0, onto an action space."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space
        self.continuous_actions = 0
        self.discrete_branches: tuple[int, ...] = ()
        if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.continuous_actions = space.low.size
            low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
            self._has_low, self._has_high = low > -_LARGEST_REAL_BOUND, high < _LARGEST_REAL_BOUND
            self._low = np.where(self._has_low, low, 0.0)
            self._high = np.where(self._has_high, high, 0.0)
            self._bounded = bool((self._has_low & self._has_high).all())
        elif isinstance(space, spaces.Discrete):
            self.discrete_branches = (int(space.n),)
        elif isinstance(space, spaces.MultiDiscrete):
            self.discrete_branches = tuple(space.nvec.ravel().tolist())
        else:
            raise InputError(
                f"The action space {space} is not supported. Wrap the environment so that it "
                "takes a Box of floats, a Discrete or a MultiDiscrete."
            )

    def write(self, actions: Actions) -> np.ndarray:
        """[copies, *space.shape]"""
        space: Any = self._space
        if not self.continuous_actions:
            return actions.discrete.reshape(-1, *space.shape) + space.start
        unit = actions.continuous.astype(np.float64).clip(-1, 1)
        values = self._low + (unit + 1) / 2 * (self._high - self._low)
        if not self._bounded:
            # Undoing the policy's tanh reaches about ±7, or e^±7 from a single bound.
            free = np.arctanh(unit.clip(-0.999999, 0.999999))
            values = np.select(
                [self._has_low & self._has_high, self._has_low, self._has_high],
                [values, self._low + np.exp(free), self._high - np.exp(-free)],
                free,
            )
        return values.reshape(-1, *space.shape).astype(space.dtype).clip(space.low, space.high)

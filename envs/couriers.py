"""A Gymnasium task for joint control: ``--env gym:unity_rl.envs.couriers:Couriers-v0``."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

SIDE = 5
COURIERS = 2
CELL_PIXELS = 48
MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])


class Couriers(gymnasium.Env[np.ndarray, np.ndarray]):
    """Two couriers share a grid and one observation. Each has a branch, and parcels of its own.

    A courier earns 1 for reaching its parcel, which then appears elsewhere.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = spaces.Box(1 - SIDE, SIDE - 1, (4 * COURIERS,), np.float32)
        self.action_space = spaces.MultiDiscrete([len(MOVES)] * COURIERS)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.couriers, self.parcels = self.np_random.integers(SIDE, size=(2, COURIERS, 2))
        return self._observe(), {"action_mask": self._allowed()}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self._allowed()[np.arange(COURIERS), action].all():
            raise ValueError(f"the action {action} leaves the grid, and was masked")
        self.couriers = self.couriers + MOVES[action]
        arrived = (self.couriers == self.parcels).all(axis=1)
        self.parcels[arrived] = self.np_random.integers(SIDE, size=(arrived.sum(), 2))
        info = {"action_mask": self._allowed(), "branch_rewards": arrived.astype(float)}
        return self._observe(), float(arrived.sum()), False, False, info

    def render(self) -> Any:
        """One courier is red and one green. Their parcels are darker."""
        picture = np.full((SIDE, SIDE, 3), 24, np.uint8)
        for cells, brightness in ((self.parcels, 110), (self.couriers, 255)):
            picture[cells[:, 0], cells[:, 1], np.arange(COURIERS)] = brightness
        return picture.repeat(CELL_PIXELS, axis=0).repeat(CELL_PIXELS, axis=1)

    def _observe(self) -> np.ndarray:
        return np.hstack([self.couriers, self.parcels - self.couriers]).ravel().astype(np.float32)

    def _allowed(self) -> np.ndarray:
        destinations = self.couriers[:, None] + MOVES
        return ((destinations >= 0) & (destinations < SIDE)).all(axis=2)


gymnasium.register("Couriers-v0", f"{__name__}:Couriers", max_episode_steps=40)

"""The action sets of Unity's examples, as tables of the moves that ``World.drive`` takes."""

import numpy as np


def seven_actions(push: float, turn: float) -> np.ndarray:
    """[7, 3]: nothing, forward, back, turn right and left, strafe left and right.

    The set of five actions is the first five.
    """
    ahead, right, turning = np.diag([push, 0.75 * push, turn])
    return np.array([0 * ahead, ahead, -ahead, turning, -turning, -right, right])


def three_branches(push: float, sideways: float, turn: float) -> np.ndarray:
    """[3, 3, 3, 3], by forward or back, right or left, and turn left or right."""
    signs = np.array([0, 1, -1])
    moves = np.zeros((3, 3, 3, 3))
    moves[:, 0, :, 0] = push * signs[:, None]  # a sideways choice replaces this push
    moves[..., 1] = sideways * signs[:, None]
    moves[..., 2] = -turn * signs
    return moves

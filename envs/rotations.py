"""Batched quaternion maths, ordered x, y, z, w.

On arrays this small NumPy's cost is per call, so each formula is written once for a single
value, tabulated, and then applied to a whole batch as one matrix product.
"""

from collections.abc import Callable

import numpy as np


def tabulate(
    function: Callable[[np.ndarray], np.ndarray], inputs: int
) -> tuple[np.ndarray, np.ndarray]:
    """For an affine function, return slope and offset with f(x).ravel() = x @ slope + offset."""
    offset = function(np.zeros(inputs)).ravel()
    return np.stack([function(unit).ravel() - offset for unit in np.eye(inputs)]), offset


def _product(terms: np.ndarray) -> np.ndarray:
    """The quaternion product p q, from the 16 terms p[i] q[j]."""
    xx, xy, xz, xw, yx, yy, yz, yw, zx, zy, zz, zw, wx, wy, wz, ww = terms
    return np.array([wx + xw + yz - zy, wy + yw + zx - xz, wz + zw + xy - yx, ww - xx - yy - zz])


def _matrix(terms: np.ndarray) -> np.ndarray:
    """The rotation matrix of a unit quaternion q, from the 16 terms q[i] q[j]."""
    xx, xy, xz, xw, _, yy, yz, yw, _, _, zz, zw, _, _, _, ww = terms
    return np.array(
        [
            [ww + xx - yy - zz, 2 * (xy - zw), 2 * (xz + yw)],
            [2 * (xy + zw), ww - xx + yy - zz, 2 * (yz - xw)],
            [2 * (xz - yw), 2 * (yz + xw), ww - xx - yy + zz],
        ]
    )


_PRODUCT, _ = tabulate(_product, 16)
_MATRIX, _ = tabulate(_matrix, 16)


def matrices(rotations: np.ndarray) -> np.ndarray:
    """Turn [..., 4] unit quaternions into [..., 3, 3] matrices, whose columns are their axes."""
    return (_terms(rotations, rotations) @ _MATRIX).reshape(*rotations.shape[:-1], 3, 3)


def turn(rotations: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Turn [..., 4] quaternions by [..., 3] vectors (axis × radians) given in their own axes."""
    # The tiny addend avoids 0/0 for a body at rest.
    angles = np.sqrt(np.vecdot(turns, turns) + 1e-30)[..., None]
    halves = angles / 2
    steps = np.concatenate([turns * (np.sin(halves) / angles), np.cos(halves)], axis=-1)
    return (_terms(rotations, steps) @ _PRODUCT).reshape(rotations.shape)


def _terms(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[..., :, None] * right[..., None, :]).reshape(-1, 16)

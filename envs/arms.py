"""Rigid-body dynamics of Reacher's arms, stepped the way Unity's PhysX steps them.

An arm is two free bodies held together by two universal joints. Arrays are indexed
[arm, link, ...], with the upper link first. A link's own y axis points along it, away from the
shoulder. Quaternions are ordered x, y, z, w.
"""

from dataclasses import dataclass

import numpy as np

from .rotations import matrices, tabulate, turn

TICK = 0.02  # seconds
GRAVITY = 9.81
LINK_LENGTH = 6.0
LINK_RADIUS = 0.5
HAND_RADIUS = 1.0
# The upper link swings about a point just above the arm's origin, 4.02 from the link's centre.
SHOULDER = np.array([0.0, 0.02, 0.0])
SHOULDER_TO_CENTRE = 4.02
HANGING_CENTRES = np.array([[0.0, -4.0, 0.0], [0.0, -10.0, 0.0]])
HANGING_ROTATION = np.array([1.0, 0.0, 0.0, 0.0])


def _mass_properties() -> tuple[np.ndarray, np.ndarray]:
    """Return each link's centre of mass along y, [2], and its principal inertia, [2, 3].

    Each link has mass 1, spread evenly over its colliders: a capsule, plus the hand's sphere at
    the tip of the lower link.
    """
    radius, shaft = LINK_RADIUS, LINK_LENGTH - 2 * LINK_RADIUS
    cylinder, caps = np.pi * radius**2 * shaft, 4 / 3 * np.pi * radius**3  # volumes
    along = (cylinder / 2 + 0.4 * caps) * radius**2
    across = cylinder * (3 * radius**2 + shaft**2) / 12
    across += caps * (0.4 * radius**2 + shaft**2 / 4 + 3 * radius * shaft / 8)
    capsule, capsule_inertia = cylinder + caps, np.array([across, along, across])

    hand, tip = 4 / 3 * np.pi * HAND_RADIUS**3, LINK_LENGTH / 2
    centre = tip * hand / (capsule + hand)
    parallel_axis = (capsule * centre**2 + hand * (tip - centre) ** 2) * np.array([1, 0, 1])
    lower_inertia = capsule_inertia + 0.4 * hand * HAND_RADIUS**2 + parallel_axis
    inertia = np.stack([capsule_inertia / capsule, lower_inertia / (capsule + hand)])
    return np.array([0.0, centre]), inertia


MASS_CENTRE, INERTIA = _mass_properties()
_ROOT_INERTIA = np.sqrt(INERTIA)
_IDENTITY = np.eye(13)


@dataclass(frozen=True)
class Engine:
    """Unity's physics settings. The defaults fit the recording of the real scene best."""

    angular_drag: float = 0.05
    max_angular_speed: float = 7.0  # radians per second
    solver_iterations: int = 12


class Arms:
    def __init__(self, count: int, engine: Engine | None = None) -> None:
        self._engine = engine or Engine()
        # All in world axes. Positions and velocities are those of the centres of mass.
        self.position = np.zeros((count, 2, 3))
        self.velocity = np.zeros((count, 2, 3))
        self.angular_velocity = np.zeros((count, 2, 3))
        self.torque = np.zeros((count, 2, 3))
        self._rotation = np.zeros((count, 2, 4))
        self.reset(np.arange(count))

    def reset(self, arms: np.ndarray) -> None:
        """Leave the arms with these indices hanging still."""
        self.position[arms] = HANGING_CENTRES - np.outer(MASS_CENTRE, (0, 1, 0))
        self.velocity[arms] = self.angular_velocity[arms] = self.torque[arms] = 0.0
        self._rotation[arms] = HANGING_ROTATION
        self._axes = matrices(self._rotation)  # [arm, link, world axis, link axis]

    def observe(self) -> np.ndarray:
        """Return [arms, 26]: each link's centre, rotation, angular velocity and velocity."""
        centres = self.position - MASS_CENTRE[:, None] * self._axes[..., 1]
        links = (centres, self._rotation, self.angular_velocity, self.velocity)
        return np.concatenate(links, axis=2).reshape(-1, 26)

    def restore(self, observations: np.ndarray) -> None:
        """Take on the state that `observe` would report as these [arms, 26] values."""
        links = observations.astype(float).reshape(-1, 2, 13)
        centres, rotation, self.angular_velocity, self.velocity = np.split(links, (3, 7, 10), 2)
        self._rotation = rotation / np.linalg.norm(rotation, axis=2, keepdims=True)
        self._axes = matrices(self._rotation)
        self.position = centres + MASS_CENTRE[:, None] * self._axes[..., 1]

    def hand_positions(self) -> np.ndarray:
        return self.position[:, 1] + (LINK_LENGTH / 2 - MASS_CENTRE[1]) * self._axes[:, 1, :, 1]

    def step(self) -> None:
        """Advance by one tick under `torque`."""
        solve = self._joint_solver()
        # PhysX moves the bodies at a velocity that also closes any gap in the joints, then solves
        # again without the gaps, so that closing them leaves no momentum behind.
        moving = solve @ self._free_motion()
        kept = (solve[:, :12, :12] @ moving[:, :12]).reshape(-1, 2, 2, 3)
        moving = moving[:, :12].reshape(-1, 2, 2, 3)

        self.velocity = kept[:, :, 0]
        self.angular_velocity = (self._axes @ (kept[:, :, 1] / _ROOT_INERTIA)[..., None])[..., 0]
        self.position += TICK * moving[:, :, 0]
        self._rotation = turn(self._rotation, moving[:, :, 1] * (TICK / _ROOT_INERTIA))
        self._axes = matrices(self._rotation)

    def _free_motion(self) -> np.ndarray:
        """Return the [arms, 13, 1] motion after gravity, torque and drag, ignoring the joints.

        A motion is each link's velocity and √inertia × spin (about the link's own axes), then a
        constant 1. In these units kinetic energy is a plain sum of squares. Like PhysX, this has
        no gyroscopic term, and caps the spin before the joints act on it.
        """
        spin = (self.angular_velocity[:, :, None] @ self._axes)[:, :, 0]
        spin += (self.torque[:, :, None] @ self._axes)[:, :, 0] * (TICK / INERTIA)
        spin *= 1 - TICK * self._engine.angular_drag
        limit = self._engine.max_angular_speed
        spin /= np.maximum(np.sqrt(np.vecdot(spin, spin)) / limit, 1.0)[..., None]

        motion = np.ones((len(spin), 13, 1))
        links = motion[:, :12].reshape(-1, 2, 2, 3)
        links[:, :, 0] = self.velocity
        links[:, :, 0, 1] -= TICK * GRAVITY
        links[:, :, 1] = spin * _ROOT_INERTIA
        return motion

    def _joint_solver(self) -> np.ndarray:
        """Return the [arms, 13, 13] matrices that take a free motion to one the joints allow.

        PhysX satisfies the elbow, then the shoulder, a fixed number of times, and so stops short
        of the exact answer. Satisfying one joint is the projection I − Jᵀ(JJᵀ)⁻¹[J | gap/tick],
        which makes the whole iteration a matrix power.
        """
        count = len(self._axes)
        relative = self._axes[:, 0].mT @ self._axes[:, 1]
        parts = (self._axes.reshape(count, 6, 3), relative, self.position)
        pose = np.concatenate(parts, axis=1).reshape(count, 33)
        rows = (pose @ _ROWS_SLOPE + _ROWS_OFFSET).reshape(count, 2, 4, 13)
        transposed = rows.mT.copy()  # Jᵀ, once the gaps are removed
        transposed[:, :, 12] = 0.0
        projections = transposed @ (np.linalg.inv(rows @ transposed) @ rows)
        np.subtract(_IDENTITY, projections, out=projections)
        sweep = projections[:, 0] @ projections[:, 1]
        return np.linalg.matrix_power(sweep, self._engine.solver_iterations)


def _joint_rows(pose: np.ndarray) -> np.ndarray:
    """Return one arm's constraints, [shoulder or elbow, 4, 13], as row · motion = 0.

    `pose` holds both links' axes, the lower link's axes in the upper's, and both positions. Three
    rows keep a joint's anchors together; the fourth keeps the child's z axis perpendicular to
    the parent's x axis, which is how PhysX locks the twist.
    """
    upper, lower, relative = pose[:27].reshape(3, 3, 3)
    upper_position, lower_position = pose[27:].reshape(2, 3)
    half = LINK_LENGTH / 2
    elbow_to_mass = half + MASS_CENTRE[1]
    rates = np.zeros((2, 4, 2, 6))  # [joint, row, link, velocity and spin]
    gaps = np.zeros((2, 4))

    rates[0, :3, 0] = _anchor_velocity(upper, -SHOULDER_TO_CENTRE)
    gaps[0, :3] = upper_position - SHOULDER_TO_CENTRE * upper[:, 1] - SHOULDER
    rates[0, 3, 0, 3:] = (-upper[0, 1], upper[0, 0], 0.0)
    gaps[0, 3] = upper[0, 2]

    rates[1, :3, 0] = -_anchor_velocity(upper, half)
    rates[1, :3, 1] = _anchor_velocity(lower, -elbow_to_mass)
    gaps[1, :3] = lower_position - elbow_to_mass * lower[:, 1] - upper_position - half * upper[:, 1]
    rates[1, 3, 0, 3:] = (0.0, -relative[2, 2], relative[1, 2])
    rates[1, 3, 1, 3:] = (-relative[0, 1], relative[0, 0], 0.0)
    gaps[1, 3] = relative[0, 2]

    rates[..., 3:] /= _ROOT_INERTIA
    return np.concatenate([rates.reshape(2, 4, 12), gaps[..., None] / TICK], axis=2)


def _anchor_velocity(axes: np.ndarray, distance: float) -> np.ndarray:
    """The [3, 6] map from velocity and spin to v + R(spin × distance ŷ)."""
    x_axis, _, z_axis = axes.T
    return np.column_stack([np.eye(3), distance * z_axis, np.zeros(3), -distance * x_axis])


_ROWS_SLOPE, _ROWS_OFFSET = tabulate(_joint_rows, 33)

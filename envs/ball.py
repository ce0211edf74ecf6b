"""The stand-in 3DBall. Run it with ``python -m unity_rl.envs.ball --mlagents-port N``."""

import sys

import numpy as np

from .player import main
from .scene import Behavior, Outcome
from .settings import Parameters

TICK = 0.02
GRAVITY = 9.81
HALF_SIDE = 2.5
DEGREES_PER_TICK = 2.0
TILT_LIMIT = 0.25  # of a quaternion component
FRICTION = 0.6  # Unity's default material
MAX_SPIN = 7.0  # rad/s, Unity's default cap
_X, _Z = 0, 2


class Ball3D:
    """Cubes that tilt to keep a ball on top."""

    behavior = Behavior(
        name="3DBall?team=0",
        continuous_actions=2,
        decision_period=5,
        max_step=5000,
        parameters=("mass", "scale"),  # as in Unity, a lone ball's motion does not depend on mass
    )

    def __init__(self, agents: int, random: np.random.Generator, parameters: Parameters) -> None:
        self._random = random
        self._parameters = parameters
        self.rotation = np.zeros((agents, 4))  # the cube's, as x, y, z, w
        self.position = np.zeros((agents, 3))  # the ball's, from the cube's centre
        self.velocity = np.zeros((agents, 3))
        self.spin = np.zeros((agents, 3))
        self._radius = np.zeros((agents, 1))

    def reset(self, agents: np.ndarray) -> None:
        count = len(agents)
        rotation = np.tile([0.0, 0.0, 0.0, 1.0], (count, 1))
        for axis in (_X, _Z):
            rotation = _turned(rotation, axis, self._random.uniform(-10, 10, count))
        self.rotation[agents] = rotation
        self.position[agents] = self._random.uniform((-1.5, 4, -1.5), (1.5, 4, 1.5), (count, 3))
        self.velocity[agents] = 0.0  # Unity's scene leaves the spin as it was
        self._radius[agents, 0] = np.maximum(self._parameters.draw("scale", 1, count), 0.01) / 2

    def observe(self) -> list[np.ndarray]:
        return [np.hstack([self.rotation[:, [_Z, _X]], self.position, self.velocity])]

    def act(self, actions: np.ndarray) -> Outcome:
        for axis, degrees in zip((_Z, _X), DEGREES_PER_TICK * actions.clip(-1, 1).T, strict=True):
            free = np.sign(degrees) * self.rotation[:, axis] < TILT_LIMIT
            self.rotation = _turned(self.rotation, axis, degrees * free)
        x, y, z = self.position.T
        fallen = (y < -2) | (np.abs(x) > 3) | (np.abs(z) > 3)
        return Outcome(np.where(fallen, -1.0, 0.1), fallen)

    def simulate(self) -> np.ndarray:
        """The cube is moved by its transform, so the ball meets it as a surface at rest."""
        self.velocity[:, 1] -= GRAVITY * TICK
        self.spin *= MAX_SPIN / np.maximum(_length(self.spin), MAX_SPIN)

        axes = _matrix(self.rotation)
        local = np.einsum("aij,ai->aj", axes, self.position)
        outward = np.einsum("aij,aj->ai", axes, local - local.clip(-HALF_SIDE, HALF_SIDE))
        distance = np.maximum(_length(outward), 1e-9)
        normal, gap = outward / distance, distance - self._radius

        # The contact takes away whatever speed would carry the ball past the surface this tick.
        approach = np.vecdot(self.velocity, normal)[:, None]
        push = np.maximum(-approach - np.maximum(gap, 0) / TICK, 0)
        # Friction stops the slip of the touching point. A solid sphere needs 2/7 of it for that.
        slip = self.velocity - approach * normal - self._radius * _cross(self.spin, normal)
        grip = -slip * np.minimum(2 / 7, FRICTION * push / np.maximum(_length(slip), 1e-9))
        self.velocity += push * normal + grip
        self.spin -= 2.5 / self._radius * _cross(normal, grip)
        self.position += TICK * self.velocity - np.minimum(gap, 0) * normal
        return np.zeros(len(gap))


def _turned(rotation: np.ndarray, axis: int, degrees: np.ndarray) -> np.ndarray:
    """q ⊗ (a turn about the cube's own x or z axis)"""
    half = np.radians(degrees)[:, None] / 2
    # q ⊗ i = (w, z, −y, −x) and q ⊗ k = (y, −x, w, −z)
    order, signs = ([3, 2, 1, 0], [1, 1, -1, -1]) if axis == _X else ([1, 0, 3, 2], [1, -1, 1, -1])
    return np.cos(half) * rotation + np.sin(half) * rotation[:, order] * signs


def _matrix(rotation: np.ndarray) -> np.ndarray:
    """[agents, 3, 3]: R = (w² − v·v) I + 2 v vᵀ + 2 w [v]×"""
    vector, scalar = rotation[:, :3], rotation[:, 3, None, None]
    skew = np.zeros((len(vector), 3, 3))
    skew[:, [2, 0, 1], [1, 2, 0]] = vector
    outer = vector[:, :, None] * vector[:, None, :]
    return (2 * scalar**2 - 1) * np.eye(3) + 2 * outer + 2 * scalar * (skew - skew.mT)


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    ahead, behind = [1, 2, 0], [2, 0, 1]
    return first[:, ahead] * second[:, behind] - first[:, behind] * second[:, ahead]


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(vectors, vectors))[:, None]


if __name__ == "__main__":
    sys.exit(main(Ball3D, default_agents=12))

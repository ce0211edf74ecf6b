"""The bodies of a scene, with a copy of each in every area."""

from collections.abc import Sequence

import numpy as np

from . import physics, rays
from .physics import BODY, BOX, CONTACT, NO_BODY, SPHERE

GRAVITY = 9.81
FRICTION = 0.6  # of a collider without a material
_MOST_TAGS = 128


class World:
    """``bodies`` is [areas, bodies] of ``physics.BODY``. A scene may read and write its fields.

    The agents are the first bodies, so that an agent's number is also its body's. y is up, the
    floor is at y = 0, and at a yaw θ forward is (x, z) = (sin θ, cos θ).
    """

    def __init__(self, areas: int, gravity_scale: float = 1, floor_friction: float = FRICTION):
        self.bodies = np.zeros((areas, 0), BODY)
        self.tags: list[str] = []
        self._gravity = GRAVITY * gravity_scale
        self._floor_friction = floor_friction
        self._tick = 1
        self._begun: list[list[int]] = []
        self.probes = np.zeros(1, BODY)

    def add(
        self,
        tag: str,
        size: Sequence[float],
        x: float = 0,
        z: float = 0,
        *,
        y: float | None = None,  # of its centre; by default it stands on the floor
        yaw: float = 0,
        form: int = BOX,
        trigger: bool = False,
        mass: float = 0,  # 0 for a body that nothing moves
        drag: float = 0,
        angular_drag: float = 0.05,
        friction: float = FRICTION,
        restitution: float = 0,  # the higher of two bodies' counts
        slides: bool = True,  # otherwise it stays put, but resists only with its own mass
        spins: bool = False,
        falls: bool = True,  # otherwise its height is locked, and the floor does not slow it
        sleeps: bool = False,  # at rest it then costs nothing, and its touches are forgotten
    ) -> int:
        """Add a body of this size in x, y and z to every area, and return its number."""
        width, height, depth = size
        body = np.zeros((len(self.bodies), 1), BODY)
        gyration = (width**2 + depth**2) / (12 if form == BOX else 20 if form == SPHERE else 16)
        fields = {
            **{"on": True, "awake": True, "dynamic": mass > 0, "trigger": trigger},
            **{"sleeps": sleeps, "falls": falls, "slides": slides},
            **{"form": form, "tag": self.tag(tag)},
            **{"x": x, "y": height / 2 if y is None else y, "z": z, "yaw": yaw, "under": NO_BODY},
            **{"half_x": width / 2, "half_y": height / 2, "half_z": depth / 2},
            **{"drag": drag, "angular_drag": angular_drag, "restitution": restitution},
            **{"friction": friction, "floor_friction": (friction + self._floor_friction) / 2},
            "inverse_mass": mass and 1 / mass,
            "inverse_inertia": mass and spins / (mass * gyration),
        }
        for name, value in fields.items():
            body[name] = value
        self.bodies = np.concatenate([self.bodies, body], axis=1, dtype=BODY)
        areas, count = self.bodies.shape
        self._touched = np.zeros((areas, count, count), np.int64)
        self._pairs = np.zeros((4 * areas * count, 3), np.int64)
        self._contacts = np.zeros(16 * count, CONTACT)
        self._solved, self.near = np.zeros((2, count), np.int64)
        self._bounds = np.zeros((-(-count // physics.CHUNK), 4))
        return count - 1

    def add_walls(self, half_x: float, half_z: float, height: float, thickness: float = 1) -> None:
        """Four walls, with their inner faces at ±half_x and ±half_z."""
        width, depth = 2 * (half_x + thickness), 2 * (half_z + thickness)
        for sign in (-1, 1):
            self.add("wall", (thickness, height, depth), x=sign * (half_x + thickness / 2))
            self.add("wall", (width, height, thickness), z=sign * (half_z + thickness / 2))

    def tag(self, name: str) -> int:
        if name not in self.tags:
            self.tags.append(name)
        return self.tags.index(name)

    def columns(self, listed: Sequence[str]) -> np.ndarray:
        """Each tag's place among the listed ones."""
        columns = np.full(_MOST_TAGS, rays.UNLISTED)
        columns[[self.tag(name) for name in listed]] = range(len(listed))
        return columns

    def place(
        self,
        area: int,
        bodies: int | slice,
        x: float | np.ndarray,
        z: float | np.ndarray,
        y: float | np.ndarray | None = None,
        yaw: float | np.ndarray | None = None,
    ) -> None:
        """Switch bodies on and put them somewhere, motionless. None keeps a height or a yaw."""
        own = self.bodies[area, bodies]
        own["x"], own["z"], own["under"] = x, z, NO_BODY
        own["vx"] = own["vy"] = own["vz"] = own["spin"] = 0
        own["on"] = own["awake"] = True
        if y is not None:
            own["y"] = y
        if yaw is not None:
            own["yaw"] = yaw

    def clear_spot(
        self, area: int, random: np.random.Generator, within: float, side: float, y: float
    ) -> tuple[float, float]:
        """Draw x and z in ±within until a flat square of this side at height y touches nothing."""
        probe = self.probes[0]
        probe["form"], probe["yaw"], probe["y"], probe["half_y"] = BOX, 0, y, 0.02
        probe["half_x"] = probe["half_z"] = side / 2
        for _ in range(1000):  # Unity would draw for ever in an area that is too full
            probe["x"], probe["z"] = x, z = random.uniform(-within, within, 2).tolist()
            if physics.is_clear(self.bodies[area], self.probes):
                break
        return x, z

    def drive(self, moves: np.ndarray) -> None:
        """[areas, agents, 3]: add velocity ahead and to the right, then turn right by degrees."""
        physics.drive(self.bodies, moves)

    def simulate(self) -> None:
        self._tick += 1
        work = self._touched, self._pairs, self._contacts, self._solved, self._bounds, self.near
        count = physics.simulate(self.bodies, self._gravity, self._tick, *work)
        self._begun = self._pairs[:count].tolist()

    def entered(self, tag: str, *others: str) -> list[tuple[int, int, int]]:
        """Area, body and other body, for each touch of these tags that began in the last tick.

        This is OnCollisionEnter and OnTriggerEnter. A tag counts as it is now.
        """
        if not self._begun:
            return []
        tags, names = self.bodies["tag"], self.tags
        return [
            (area, body, other)
            for area, a, b in self._begun
            for body, other in ((a, b), (b, a))
            if names[tags[area, body]] == tag and names[tags[area, other]] in others
        ]

    def touching(self, body: int | slice, other: int | slice) -> np.ndarray:
        """For each area, whether they touched in the last tick."""
        return self._touched[:, body, other] == self._tick

    def cast(self, area: int, body: int, length: float, radius: float) -> int:
        """The first body that a sphere swept straight ahead of this one meets, or NO_BODY."""
        sweep = 0.0, float(length), 0.0, 0.0, float(radius)
        own = self.bodies[area]
        return rays.cast(own, np.arange(len(own)), body, *sweep)[0]

    def local_velocities(self, areas: slice, agents: int = 1) -> np.ndarray:
        """[areas, agents, 3]: right, up and forward."""
        own = self.bodies[areas, :agents]
        yaw, x, z = np.radians(own["yaw"]), own["vx"], own["vz"]
        sin, cos = np.sin(yaw), np.cos(yaw)
        return np.stack([x * cos - z * sin, own["vy"], x * sin + z * cos], axis=-1)

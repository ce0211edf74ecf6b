"""Drawings of the stand-ins, made from what their agents observe."""

import itertools
import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw

from .arms import HAND_RADIUS, LINK_LENGTH, LINK_RADIUS, SHOULDER, TICK
from .ball import HALF_SIDE, Ball3D
from .reacher import GOAL_ORBIT, GOAL_SIZE, Reacher
from .rotations import matrices

Colour = tuple[int, int, int]

MOST_AGENTS = 20
_CELL_PIXELS = 160
_OVERSAMPLING = 2  # Pillow draws hard edges, which shrinking then smooths
_SKY, _GUIDE = (32, 38, 50), (62, 72, 90)
_GREEN, _DIM_GREEN, _BLUE, _WHITE = (70, 190, 110), (58, 92, 84), (90, 160, 240), (228, 232, 240)


def _camera(turn: float, tilt: float) -> np.ndarray:
    """Rows: right, down and toward the viewer, in world axes."""
    right = np.array([math.cos(turn), 0, math.sin(turn)])
    level = np.array([math.sin(turn), 0, -math.cos(turn)])
    up = np.array([0, 1, 0])
    toward = math.cos(tilt) * level + math.sin(tilt) * up
    return np.array([right, math.sin(tilt) * level - math.cos(tilt) * up, toward])


_CAMERA = _camera(math.radians(30), math.radians(25))


class _Cell:
    """One agent's square of the picture, ``width`` metres wide around the point ``middle``."""

    def __init__(
        self, pen: ImageDraw.ImageDraw, corner: np.ndarray, width: float, middle: tuple[float, ...]
    ) -> None:
        side = _CELL_PIXELS * _OVERSAMPLING
        self._pen = pen
        self._scale = side / width
        self._origin = (corner + 0.5) * side - self._scale * (_CAMERA[:2] @ middle)

    def line(self, points: np.ndarray, radius: float, colour: Colour) -> None:
        width = max(1, round(2 * radius * self._scale))
        self._pen.line(self._project(points), colour, width, joint="curve")

    def ball(self, centre: np.ndarray, radius: float, colour: Colour) -> None:
        ((x, y),), size = self._project(centre[None]), radius * self._scale
        self._pen.ellipse((x - size, y - size, x + size, y + size), colour)

    def face(self, points: np.ndarray, colour: Colour) -> None:
        self._pen.polygon(self._project(points), colour)

    def _project(self, points: np.ndarray) -> list[tuple[float, float]]:
        return [(x, y) for x, y in (self._origin + self._scale * points @ _CAMERA[:2].T).tolist()]


def _grid(
    observations: np.ndarray,
    draw: Callable[[_Cell, np.ndarray], None],
    width: float,
    middle: tuple[float, ...],
) -> np.ndarray:
    observations = observations[:MOST_AGENTS].astype(float)
    columns = math.ceil(math.sqrt(len(observations)))
    rows = math.ceil(len(observations) / columns)
    side = _CELL_PIXELS * _OVERSAMPLING
    image = Image.new("RGB", (columns * side, rows * side), _SKY)
    for index, observation in enumerate(observations):
        corner = np.array([index % columns, index // columns])
        draw(_Cell(ImageDraw.Draw(image), corner, width, middle), observation)
    return np.asarray(image.reduce(_OVERSAMPLING))


def _draw_arm(cell: _Cell, observation: np.ndarray) -> None:
    """The goal has its default size, which is not observed. It lights up while it is touched."""
    links, goal = observation[:26].reshape(2, 13), observation[26:29]
    elbow, hand = links[:, :3] + LINK_LENGTH / 2 * matrices(links[None, :, 3:7])[0, :, :, 1]
    angles = np.linspace(0, 2 * np.pi, 33)
    cell.line(GOAL_ORBIT * np.stack([np.sin(angles), 0 * angles, np.cos(angles)], 1), 0.08, _GUIDE)
    touching = np.linalg.norm(hand - goal) <= HAND_RADIUS + GOAL_SIZE / 2
    cell.ball(goal, GOAL_SIZE / 2, _GREEN if touching else _DIM_GREEN)
    cell.line(np.array([SHOULDER, elbow, hand]), LINK_RADIUS, _WHITE)
    cell.ball(SHOULDER, 1.5 * LINK_RADIUS, _GUIDE)
    cell.ball(hand, HAND_RADIUS, _BLUE)


def _draw_cube(cell: _Cell, observation: np.ndarray) -> None:
    """Of the cube's rotation only x and z are observed. Its y stays near 0."""
    (z, x), ball = observation[:2], observation[2:5]
    rotation = np.array([x, 0, z, math.sqrt(max(1 - x * x - z * z, 0))])
    axes = matrices(rotation[None, None])[0, 0].T  # the cube's own, in world axes
    is_hidden = ball[1] < HALF_SIDE and ball @ _CAMERA[2] < 0
    if is_hidden:
        cell.ball(ball, 0.5, _WHITE)
    for axis, sign in itertools.product(range(3), (-1, 1)):
        normal, first, second = sign * axes[axis], axes[axis - 1], axes[axis - 2]
        if normal @ _CAMERA[2] > 0:
            corners = normal + np.array(
                [first + second, first - second, -first - second, second - first]
            )
            light = 0.62 + 0.38 * normal @ (0.3, 0.9, -0.3)
            red, green, blue = (round(light * part) for part in _BLUE)
            cell.face(HALF_SIDE * corners, (red, green, blue))
    if not is_hidden:
        cell.ball(ball, 0.5, _WHITE)


# By behaviour: from [agents, observations] to [height, width, 3] bytes, and decisions a second.
PICTURES: dict[str, tuple[Callable[[np.ndarray], np.ndarray], float]] = {
    "Reacher": (
        lambda observations: _grid(observations, _draw_arm, 24, (0, -2.5, 0)),
        1 / (TICK * Reacher.behavior.decision_period),
    ),
    "3DBall": (
        lambda observations: _grid(observations, _draw_cube, 10.5, (0, 0.6, 0)),
        1 / (TICK * Ball3D.behavior.decision_period),
    ),
}

"""Pictures of an area from above, for someone who watches. No agent sees them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .physics import BOX, Body
from .world import World

Colour = tuple[int, int, int]

_BLUE, _GREEN, _RED, _YELLOW = (62, 175, 255), (110, 215, 130), (238, 92, 75), (245, 205, 80)
_PURPLE, _ORANGE, _WHITE = (190, 125, 255), (245, 150, 70), (232, 235, 240)
_FLOOR = 44, 48, 56
# By tag. Any other is white.
_COLOURS = {
    "wall": (120, 124, 132),
    "stone": (175, 178, 184),
    "blueGoal": (40, 95, 140),
    "purpleGoal": (105, 70, 145),
    **dict.fromkeys(["agent", "blueAgent"], _BLUE),
    **dict.fromkeys(["purpleAgent", "frozenAgent", "portal", "symbol_X", "symbol_X_Goal"], _PURPLE),
    **dict.fromkeys(["goal", "food", "switchOn", "visitedTile", "lock"], _GREEN),
    **dict.fromkeys(["badFood", "switchOff", "dragon", "blockVeryLarge"], _RED),
    **dict.fromkeys(["block", "blockLarge", "symbol_O", "symbol_O_Goal"], _ORANGE),
    **dict.fromkeys(["blockSmall", "key", "agentWithKey"], _YELLOW),
}
# What is written on a body. {} is its number.
_LABELS = {
    **dict.fromkeys(["tile", "visitedTile"], "{}"),
    **{f"symbol_{sign}{end}": sign for sign in "OX" for end in ("", "_Goal")},
}

# In pixels of the finished picture.
_LONGEST_SIDE, _MARGIN, _LINE, _SMALLEST_AGENT = 600, 12, 20, 14
_OVERSAMPLING = 2  # Pillow draws hard edges, which shrinking then smooths
_SQUARE = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)])  # each point is right, then ahead
_CIRCLE = np.array([(math.sin(turn), math.cos(turn)) for turn in np.radians(range(0, 360, 15))])
_ARROW = np.array([(0, 0.85), (0.55, -0.55), (0, -0.2), (-0.55, -0.55)])


class TopView:
    """The first area, as far as its fixed bodies reach, with +x to the right and +z up."""

    def __init__(self, world: World, agents: int) -> None:
        self._world, self._agents = world, agents
        fixed = [body for body in world.bodies[0] if body["on"] and not body["dynamic"]]
        points = np.concatenate([_outline(body) for body in fixed])
        (left, bottom), (right, top) = points.min(axis=0), points.max(axis=0)
        self._middle = np.array([left + right, bottom + top]) / 2
        self._scale = (_LONGEST_SIDE - 2 * _MARGIN) / max(right - left, top - bottom)
        self._size = _LONGEST_SIDE, 2 * (round(self._scale * (top - bottom) / 2) + _MARGIN)
        self._font = ImageFont.load_default(17 * _OVERSAMPLING)

    def draw(self, shown_tags: Mapping[int, str]) -> np.ndarray:
        """[height, width, 3] bytes."""
        image = Image.new("RGB", [_OVERSAMPLING * side for side in self._size], _FLOOR)
        pen, bodies = ImageDraw.Draw(image), self._world.bodies[0]
        heights = np.where(bodies["trigger"], 0, bodies["y"] + bodies["half_y"])
        tags = {number: self._world.tags[bodies[number]["tag"]] for number in np.argsort(heights)}
        tags = {
            number: tag for number, tag in {**tags, **shown_tags}.items() if bodies[number]["on"]
        }
        # Walls would hide what is set into them, and nothing may hide an agent.
        for number in sorted(tags, key=lambda each: (each < self._agents, tags[each] != "wall")):
            self._draw_body(pen, bodies[number], number, tags[number])
        legend = [(tag, _COLOURS.get(tag, _WHITE)) for tag in sorted(set(tags.values()))]
        return with_legend(image.reduce(_OVERSAMPLING), legend)

    def _draw_body(self, pen: ImageDraw.ImageDraw, body: Body, number: int, tag: str) -> None:
        is_agent = number < self._agents
        zoom = max(_SMALLEST_AGENT / (2 * body["half_x"] * self._scale), 1) if is_agent else 1
        edge = _FLOOR if body["dynamic"] else None
        pen.polygon(self._project(_outline(body, zoom=zoom)), _COLOURS.get(tag, _WHITE), edge)
        if is_agent:
            pen.polygon(self._project(_outline(body, _ARROW, zoom)), _FLOOR)
        if tag in _LABELS and body["half_z"] * self._scale > 7:  # or it would not fit
            (centre,) = self._project(np.array([[body["x"], body["z"]]]))
            pen.text(centre, _LABELS[tag].format(number), _FLOOR, self._font, anchor="mm")

    def _project(self, points: np.ndarray) -> list[tuple[float, float]]:
        pixels = (points - self._middle) * (self._scale, -self._scale) + np.divide(self._size, 2)
        return [(x, y) for x, y in (_OVERSAMPLING * pixels).tolist()]


def with_legend(image: Image.Image, entries: Sequence[tuple[str, Colour]]) -> np.ndarray:
    """A line beneath the picture, with each text after a square of its colour."""
    whole = Image.new("RGB", (image.width, image.height + _LINE), _FLOOR)
    whole.paste(image)
    pen, font = ImageDraw.Draw(whole), ImageFont.load_default(13)
    x, y = float(_MARGIN), image.height + _LINE // 2
    for text, colour in entries:
        pen.rectangle((x, y - 5, x + 9, y + 4), colour)
        pen.text((x + 14, y), text, _WHITE, font, anchor="lm")
        x += 28 + pen.textlength(text, font)
    return np.asarray(whole)


def _outline(body: Body, shape: np.ndarray | None = None, zoom: float = 1) -> np.ndarray:
    """[points, 2] of x and z: the body's own shape, or another that is fitted into it."""
    if shape is None:
        shape = _SQUARE if body["form"] == BOX else _CIRCLE
    sin, cos = math.sin(math.radians(body["yaw"])), math.cos(math.radians(body["yaw"]))
    points = zoom * shape * (body["half_x"], body["half_z"])
    return points @ [(cos, -sin), (sin, cos)] + (body["x"], body["z"])

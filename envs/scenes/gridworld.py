"""Unity's GridWorld example."""

import functools
import sys
from collections.abc import Callable, Sequence

import numpy as np

from ..messages import ProtocolError
from .player import main
from .scene import ExampleScene
from .sensors import Sensor

HEIGHT, WIDTH = 64, 84
PLUS, CROSS, AGENT = range(3)
_MOVES = (0, 0), (0, 1), (0, -1), (-1, 0), (1, 0)  # in x and z: stay, up, down, left, right
_COLOURS = np.array([(140, 238, 151), (238, 92, 75), (62, 195, 255)], np.uint8)
_FLOOR, _WALL = (71, 74, 79), (137, 139, 143)
_MARGIN = (WIDTH - HEIGHT) // 2
_EMPTY = np.array([_WALL] * _MARGIN + [_FLOOR] * HEIGHT + [_WALL] * _MARGIN, np.uint8).T[:, None]

Cell = tuple[int, int]  # x and z


class GridWorld(ExampleScene):
    """Walk to the green plus or to the red cross, whichever a goal signal asks for."""

    name = "GridWorld"
    default_areas = 9
    decision_period = 1
    max_step = 100
    branches = (len(_MOVES),)
    parameter_names = ("gridSize", "numPlusGoals", "numExGoals")

    def build(self) -> Sequence[Sensor]:
        self.sizes = [0] * self.areas
        self.cells: list[Cell] = [(0, 0)] * self.areas  # the agents'
        self.goals: list[dict[Cell, int]] = [{}] * self.areas
        self.wanted = np.full(self.areas, PLUS)
        return [
            Sensor("CameraSensor", (3, HEIGHT, WIDTH), self._camera),
            Sensor("VectorSensor", (2,), lambda areas: np.eye(2)[self.wanted[areas]], is_goal=True),
        ]

    def reset(self, area: int) -> None:
        size, pluses, crosses = (
            max(int(self.parameter(name, default)), 0)
            for name, default in zip(self.parameter_names, (5, 1, 1), strict=True)
        )
        kinds = [PLUS] * pluses + [CROSS] * crosses
        if len(kinds) >= size**2:  # Unity would look for a free cell for ever
            raise ProtocolError(
                f"a gridSize of {size} has no room for the agent and {len(kinds)} goals. Raise "
                "it, or lower numPlusGoals or numExGoals."
            )
        drawn = self.random.choice(size**2, len(kinds) + 1, replace=False).tolist()
        self.cells[area], *cells = (divmod(number, size) for number in drawn)
        self.sizes[area], self.goals[area] = size, dict(zip(cells, kinds, strict=True))
        self.wanted[area] = self.choose_goal()

    def choose_goal(self) -> int:
        return int(self.random.integers(2))

    def act(self) -> None:
        self.rewards -= 0.01
        for area, action in enumerate(self.discrete.ravel().tolist()):
            if self._leaves_grid(area, action):
                continue
            (x, z), (right, up) = self.cells[area], _MOVES[action]
            cell = self.cells[area] = x + right, z + up
            if cell in self.goals[area]:
                self.rewards[area] = 1 if self.goals[area][cell] == self.wanted[area] else -1
                self.end_episode(area)

    def forbidden(self) -> np.ndarray | None:
        targets = np.array(self.cells)[:, None] + _MOVES
        return ((targets < 0) | (targets >= np.array(self.sizes)[:, None, None])).any(axis=2)

    def top_view(self) -> tuple[Callable[[], np.ndarray], float]:
        from PIL import Image

        from .drawing import with_legend

        def draw() -> np.ndarray:
            seen = self._camera(slice(0, 1))[0].transpose(1, 2, 0).repeat(6, 0).repeat(6, 1)
            wanted = self.wanted[0]
            text = f"Wanted: the {'green plus' if wanted == PLUS else 'red cross'}"
            return with_legend(Image.fromarray(seen), [(text, tuple(_COLOURS[wanted].tolist()))])

        return draw, 1 / 0.15  # Unity's pace when a model plays

    def _leaves_grid(self, area: int, action: int) -> bool:
        (x, z), (right, up), size = self.cells[area], _MOVES[action], self.sizes[area]
        return not (0 <= x + right < size and 0 <= z + up < size)

    def _camera(self, areas: slice) -> np.ndarray:
        pictures = np.empty((areas.stop - areas.start, 3, HEIGHT, WIDTH), np.uint8)
        pictures[:] = _EMPTY
        for area, picture in enumerate(pictures.reshape(len(pictures), 3, -1), areas.start):
            for cell, kind in (*self.goals[area].items(), (self.cells[area], AGENT)):
                picture[:, _pixels(kind, cell, self.sizes[area])] = _COLOURS[kind, :, None]
        return pictures


@functools.lru_cache(4096)
def _pixels(kind: int, cell: Cell, size: int) -> np.ndarray:
    """Those whose centres a shape covers, since Unity's camera does not smooth edges."""
    rows, columns = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    x = (columns - _MARGIN) * size / HEIGHT - 0.5 - cell[0]
    z = (HEIGHT - rows) * size / HEIGHT - 0.5 - cell[1]
    if kind == CROSS:
        x, z = (x + z) / np.sqrt(2), (x - z) / np.sqrt(2)
    near, far = np.sort(np.abs([x, z]), axis=0)
    return np.flatnonzero((far < 0.5) & (far > 0.3 if kind == AGENT else near < 0.1))


if __name__ == "__main__":
    sys.exit(main(GridWorld))

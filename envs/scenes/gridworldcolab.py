"""The simpler GridWorld of Unity's Colab notebooks."""

import sys
from collections.abc import Sequence

from .gridworld import PLUS, GridWorld
from .player import main
from .sensors import Sensor


class GridWorldColab(GridWorld):
    """Walk to the green plus, and avoid the red cross."""

    def build(self) -> Sequence[Sensor]:
        return super().build()[:1]

    def choose_goal(self) -> int:
        return PLUS

    def forbidden(self) -> None:
        return None


if __name__ == "__main__":
    sys.exit(main(GridWorldColab))

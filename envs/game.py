"""What a small game gives its player. Unlike a scene, it may have teams, groups and turns."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Sensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # [size], or a BufferSensor's [most entities, size]
    is_goal: bool = False


@dataclass(frozen=True)
class Side:
    """The values that the agents of one team have in their Behavior Parameters."""

    name: str
    sensors: tuple[Sensor, ...]
    choices: int  # in its one discrete branch


@dataclass(eq=False)
class Agent:
    """A new one is what Unity makes of an agent that is disabled and enabled again: a new id."""

    side: Side
    group: int = 0  # its number within its area, from 1; or 0 for none


class Entry(NamedTuple):
    agent: Agent
    observations: Sequence[Sequence[float]]  # flat
    reward: float = 0.0
    group_reward: float = 0.0
    done: bool = False
    truncated: bool = False


# One area's episode. It yields the entries of each tick, is sent the choices of those that
# decide, in order, and returns its endings. Those leave with the next episode's first entries.
Episode = Generator[list[Entry], list[int], list[Entry]]
Area = Callable[[], Episode]
Game = Callable[[np.random.Generator], Area]


def one_hot(index: int | None, size: int) -> list[float]:
    return [float(place == index) for place in range(size)]

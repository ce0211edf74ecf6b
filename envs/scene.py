"""What a stand-in scene gives the player. Every array has one row per agent."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from .settings import Parameters


@dataclass(frozen=True)
class Behavior:
    """The values a Unity scene sets in the Inspector, shared by all of its agents."""

    name: str
    continuous_actions: int
    decision_period: int  # ticks
    max_step: int  # ticks
    parameters: tuple[str, ...]  # the environment parameters that the scene reads
    discrete_branches: tuple[int, ...] = ()


class Outcome(NamedTuple):
    """What a scene does with SetReward and EndEpisode when it gets an action."""

    rewards: np.ndarray  # these replace what was earned since each agent's previous entry
    ended: np.ndarray


class Scene(Protocol):
    behavior: Behavior

    def __init__(self, agents: int, random: np.random.Generator, parameters: Parameters) -> None:
        """Build the scene. The player resets every agent before it asks for anything else."""

    def reset(self, agents: np.ndarray) -> None:
        """Begin an episode for the agents with these indices (Unity's OnEpisodeBegin)."""

    def observe(self) -> list[np.ndarray]:
        """Return one array per sensor: [agents, size], or bytes in [agents, 3, height, width]."""

    def act(self, actions: np.ndarray) -> Outcome | None:
        """Take unclipped continuous actions, then discrete ones, every tick (OnActionReceived)."""

    def simulate(self) -> np.ndarray:
        """Advance the physics by one tick and return the [agents] rewards it earns."""


@runtime_checkable
class Masking(Protocol):
    def forbidden(self) -> np.ndarray:
        """Return [agents, sum of branches] (WriteDiscreteActionMask)."""

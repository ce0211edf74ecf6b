"""What a stand-in scene gives the player. Every array has one row per agent."""

from dataclasses import dataclass
from typing import Protocol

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


class Scene(Protocol):
    behavior: Behavior

    def __init__(self, agents: int, random: np.random.Generator, parameters: Parameters) -> None:
        """Build the scene. The player resets every agent before it asks for anything else."""

    def reset(self, agents: np.ndarray) -> None:
        """Begin an episode for the agents with these indices (Unity's OnEpisodeBegin)."""

    def observe(self) -> list[np.ndarray]:
        """Return one [agents, size] array per sensor (CollectObservations)."""

    def act(self, actions: np.ndarray) -> None:
        """Take unclipped [agents, continuous_actions], once every tick (OnActionReceived)."""

    def simulate(self) -> np.ndarray:
        """Advance the physics by one tick and return the [agents] rewards it earns."""

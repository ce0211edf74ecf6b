"""The interface between environments and everything that learns from them."""

from collections.abc import Mapping
from typing import Protocol

from unity_rl.settings.parameters import Sampler
from unity_rl.steps import Actions, Spec, Statistic, Steps


class Workers(Protocol):
    """Players or copies, on this machine or on a cluster.

    Behaviours are named without their team. Creating these claims what they need and reports bad
    input, but launches nothing.
    """

    specs: dict[str, Spec]
    """Grows as behaviours appear."""

    teams: dict[str, dict[int, int]]
    """For each behaviour, the team of each of its ``key_streams``."""

    process_count: int
    """How many other processes compete with the trainer for cores."""

    @property
    def restarts(self) -> int:
        """How often a failed worker has been launched again."""

    def start(self) -> None:
        """Launch the players ahead of the first reset, without waiting for them."""

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> bool:
        """For every player, present or future. Returns whether one needs a reset for it."""

    def close(self) -> None: ...


class EnvPool(Workers, Protocol):
    """Workers that are stepped together: ``reset``, then ``recv`` and ``send`` in turn."""

    @property
    def waited_seconds(self) -> float:
        """The time in ``recv`` so far that was the environments', and not the pool's own."""

    def reset(self) -> None:
        """Start every episode afresh. The episodes that were open get no ending."""

    def recv(self) -> dict[str, Steps]:
        """Wait for all workers, or for the first to be ready. Silent behaviours are left out."""

    def send(self, actions: Mapping[str, Actions]) -> None:
        """Answer the decisions of the last ``recv``, in order, without waiting for the result."""

    def take_lost_workers(self) -> list[int]:
        """Those that failed since the last call. Their open episodes get no ending."""

    def take_statistics(self) -> list[Statistic]:
        """What the scene has reported since the last call."""

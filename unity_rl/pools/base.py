"""``EnvPool``, the interface between environments and the trainer, and what all pools share."""

import logging
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from unity_rl.errors import PlayerError, UnityRLError
from unity_rl.settings.parameters import Sampler
from unity_rl.settings.run import EnvSettings
from unity_rl.types import Actions, Spec, Statistic, Steps, key_streams
from unity_rl.unity.side_channels import SideChannelRouter

logger = logging.getLogger(__name__)


class Workers(Protocol):
    """Unity players or copies of a Gymnasium environment, on this machine or on a cluster.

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


def teams_of(workers: Workers, behavior: str, keys: np.ndarray) -> np.ndarray:
    teams = workers.teams.get(behavior, {})
    return np.array([teams.get(each, 0) for each in key_streams(keys).tolist()], np.int64)


@dataclass
class SharedState:
    """What one pool of a run finds out and the others need not: its evaluation has pools too."""

    needs_graphics: bool = False
    _logged: set[str] = field(default_factory=set)

    def log_once(self, level: int, message: str, topic: str = "") -> None:
        """Messages on one ``topic`` count as the same."""
        if (topic or message) not in self._logged:
            self._logged.add(topic or message)
            logger.log(level, "%s", message, extra={"topic": topic or message})


_by_run: weakref.WeakKeyDictionary[SideChannelRouter, SharedState] = weakref.WeakKeyDictionary()


def shared_state(channels: SideChannelRouter) -> SharedState:
    """The pools of one run or adapter are those that share its side channels."""
    return _by_run.setdefault(channels, SharedState())


def count_restart(settings: EnvSettings, earlier: Sequence[float], error: UnityRLError) -> str:
    """Which restart this is, in words. Raises if none is left. ``earlier`` holds their times."""
    most = settings.max_restarts
    if 0 in (most, settings.max_lifetime_restarts):
        raise error
    if reason := reached_limit(settings, earlier):
        raise PlayerError(
            f"{error}\n{reason} Fix the cause or raise that setting, then add --resume."
        ) from error
    if most is None:
        return f"restart {len(earlier) + 1}"
    return f"{_recent(settings, earlier) + 1} of {most} {_period(settings)}"


def reached_limit(settings: EnvSettings, restarts: Sequence[float]) -> str | None:
    """In words, if these restarts leave room for no other."""
    for limit, count, span, key in [
        (settings.max_restarts, _recent(settings, restarts), _period(settings), "max_restarts"),
        (settings.max_lifetime_restarts, len(restarts), "in all", "max_lifetime_restarts"),
    ]:
        if limit is not None and count >= limit:
            return f"It has been restarted {count} times {span}, which is all that {key} allows."
    return None


def _recent(settings: EnvSettings, restarts: Sequence[float]) -> int:
    return sum(time.monotonic() - then < settings.restart_period for then in restarts)


def _period(settings: EnvSettings) -> str:
    seconds = settings.restart_period
    return "within an hour" if seconds == 3600 else f"within {seconds:g} s"

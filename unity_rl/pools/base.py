"""The interface between environments and everything that learns from them."""

from collections.abc import Mapping
from typing import Protocol

from unity_rl.steps import Actions, Spec, Steps


class EnvPool(Protocol):
    """Workers that are stepped together: ``reset``, then ``recv`` and ``send`` in turn.

    Behaviours are named without their team. Creating a pool claims what it needs and reports bad
    input; ``reset`` is what launches players.
    """

    specs: dict[str, Spec]
    """Grows as behaviours appear. It covers every name that ``recv`` has returned."""

    process_count: int
    """How many other processes compete with the trainer for cores."""

    def reset(self) -> None:
        """Start every episode afresh. The episodes that were open get no ending."""

    def recv(self) -> dict[str, Steps]:
        """Wait for every worker. Behaviours with no entries are left out."""

    def send(self, actions: Mapping[str, Actions]) -> None:
        """Answer the decisions of the last ``recv``, in order, without waiting for the result."""

    def close(self) -> None: ...

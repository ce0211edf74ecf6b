"""What the training loop needs from an algorithm."""

from typing import Any, Protocol

from unity_rl.experience.transitions import Transitions
from unity_rl.networks.policy import Policy


class Algorithm(Protocol):
    policy: Policy
    updates: int

    def observe(self, transitions: Transitions) -> None:
        """Take in new experience."""

    def update(self) -> None:
        """Run the gradient steps that are owed, if any."""

    def metrics(self) -> dict[str, float]:
        """Means since the last call, by TensorBoard tag."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data only."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

"""What a reward signal is given, and what it must give."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from unity_rl.models.policy import Branches
from unity_rl.rollout.transitions import Transitions
from unity_rl.tape import map_tensors


class Moves(NamedTuple):
    observations: list[Tensor]
    continuous_actions: Tensor
    discrete_actions: Tensor
    next_observations: list[Tensor]
    expert: Any = None  # as many recorded moves, for GAIL to learn from

    @classmethod
    def of(cls, transitions: Transitions, device: torch.device) -> "Moves":
        moves = cls(
            list(map(torch.from_numpy, transitions.observations)),
            torch.from_numpy(transitions.continuous_actions),
            torch.from_numpy(transitions.discrete_actions),
            list(map(torch.from_numpy, transitions.next_observations)),
        )
        return map_tensors(lambda tensor: tensor.to(device), moves)

    def rows(self, rows: slice | Tensor) -> "Moves":
        if isinstance(rows, slice):
            return map_tensors(lambda tensor: tensor[rows], self)
        return map_tensors(lambda tensor: tensor.index_select(0, rows), self)

    def actions(self, branches: Branches) -> Tensor:
        return flat_actions(self.continuous_actions, self.discrete_actions, branches)


def flat_actions(continuous: Tensor, discrete: Tensor, branches: Branches) -> Tensor:
    """As the scene got them, as one vector."""
    return torch.cat([continuous.clamp(-1, 1), branches.one_hot(discrete)], dim=-1)


class Signal(nn.Module, ABC):
    """Rewards and loss are recorded and played back, so they keep to the rules of ``FastStep``."""

    is_novelty: ClassVar[bool]  # its rewards are errors, whose scale means nothing

    def with_examples(self, moves: Moves) -> Moves:
        """With whatever else ``loss`` needs. This call is not recorded."""
        return moves

    @abstractmethod
    def rewards(self, moves: Moves) -> Tensor:
        """[batch]"""

    @abstractmethod
    def loss(self, moves: Moves) -> tuple[Tensor, dict[str, Tensor]]:
        """And metrics, by TensorBoard tag."""

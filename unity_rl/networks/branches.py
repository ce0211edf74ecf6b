"""Discrete actions. Scores and masks are [batch, sum of branches], one branch after another."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

# Finite, so that a forbidden action adds 0 to an entropy and not NaN.
_FORBIDDEN_SCORE = -1e30


class Branches(nn.Module):
    starts: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = list(sizes)
        starts = list(itertools.accumulate(sizes, initial=0))[:-1]
        self.register_buffer("starts", torch.tensor(starts, dtype=torch.int64), persistent=False)

    def log_probabilities(self, scores: Tensor, forbidden: Tensor) -> Tensor:
        """A log-softmax within each branch, over its allowed actions."""
        return torch.cat([part.log_softmax(1) for part in self._allowed(scores, forbidden)], dim=1)

    def best(self, scores: Tensor, forbidden: Tensor) -> Tensor:
        """[batch, branches]"""
        return torch.stack([part.argmax(1) for part in self._allowed(scores, forbidden)], dim=1)

    def pick(self, scores: Tensor, actions: Tensor) -> Tensor:
        """[..., batch, sum of branches] at [batch, branches] actions, to [..., batch, branches]"""
        return scores.gather(-1, (actions + self.starts).expand(*scores.shape[:-1], -1))

    def one_hot(self, actions: Tensor) -> Tensor:
        """[..., branches] to [..., sum of branches]"""
        blank = torch.zeros(*actions.shape[:-1], sum(self.sizes), device=actions.device)
        return blank.scatter(-1, actions + self.starts, 1.0)

    def largest_entropy(self, forbidden: Tensor) -> Tensor:
        """[batch], that of a uniform choice among the allowed actions."""
        counts = [(~part).sum(dim=1) for part in forbidden.split(self.sizes, dim=1)]
        return torch.stack(counts).clamp(min=1).log().sum(dim=0)

    def _allowed(self, scores: Tensor, forbidden: Tensor) -> Sequence[Tensor]:
        return scores.masked_fill(forbidden, _FORBIDDEN_SCORE).split(self.sizes, dim=1)

"""Attention over sets whose size varies."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.networks.normalizers import ObservationNormalizer
from unity_rl.networks.outliers import Outlier

HEADS = 4
ABSENT_SCORE = -1e6  # finite, so that an empty set gives no NaN
EMPTY_BELOW = 1e-30  # a row's sum of squares
_SLOT_STEP = 4  # lists are cut to a multiple of this, so that a few recorded shapes serve them all
_MOST_SLOTS_TOGETHER = 32


class SetAttention(nn.Module):
    """One block of residual self-attention (Vaswani et al., 2017), and the mean over members."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.queries_keys_values = nn.Linear(size, 3 * size)
        self.output = nn.Linear(size, size)

    def forward(self, members: Tensor, present: Tensor) -> Tensor:
        """[batch, members, size] and [batch, members] of 0 or 1, to [batch, size]"""
        batch, count, size = members.shape
        members = functional.layer_norm(members, (size,))
        parts = self.queries_keys_values(members).view(batch, count, 3, HEADS, -1)
        queries, keys, values = parts.permute(2, 0, 3, 1, 4).unbind()  # [batch, heads, members, ·]
        penalties = (ABSENT_SCORE * (1 - present))[:, None, None]
        if count > _MOST_SLOTS_TOGETHER:  # this kernel never holds the scores of all pairs
            mixed = functional.scaled_dot_product_attention(queries, keys, values, penalties)
        else:
            scores = torch.add(penalties, queries @ keys.mT, alpha=(size // HEADS) ** -0.5)
            mixed = scores.softmax(dim=3) @ values
        mixed = mixed.transpose(1, 2).reshape(batch, count, size)
        members = functional.layer_norm(members + self.output(mixed), (size,))
        shares = present / (present.sum(dim=1, keepdim=True) + 1e-7)
        return (members * shares[:, :, None]).sum(dim=1)


class EntityEncoder(nn.Module):
    """The rows of every BufferSensor, as one set. Rows of zeros are its padding."""

    def __init__(self, widths: Sequence[int], context: int, size: int, normalize: bool) -> None:
        """``context`` is the size of the agent's other features, which each row gets to see."""
        super().__init__()
        self.normalizers = nn.ModuleList(ObservationNormalizer(each, normalize) for each in widths)
        self.embeddings = nn.ModuleList(nn.Linear(width, size) for width in widths)
        self.context = nn.Linear(context, size, bias=False) if context else None
        self.attention = SetAttention(size)

    def forward(self, sensors: Sequence[Tensor], context: Tensor | None) -> Tensor:
        """Long lists are read in groups of like length, so that one full list slows no other."""
        if not are_long(sensors):
            return self._attend(sensors, context)
        counts = torch.cat(list(map(is_filled, sensors)), dim=1).sum(dim=1)
        classes = counts.clamp(min=_MOST_SLOTS_TOGETHER // 2).float().log2().ceil()
        groups, parts = [(classes == each).nonzero().flatten() for each in classes.unique()], []
        for group in groups:
            lists = [trim_slots([rows[group]], rows.shape[1])[0] for rows in sensors]
            parts.append(self._attend(lists, None if context is None else context[group]))
        return torch.cat(parts).index_select(0, torch.cat(groups).argsort())

    def _attend(self, sensors: Sequence[Tensor], context: Tensor | None) -> Tensor:
        embedded = [
            embedding(normalizer([rows.flatten(0, 1)])).view(*rows.shape[:2], -1)
            for rows, normalizer, embedding in zip(
                sensors, self.normalizers, self.embeddings, strict=True
            )
        ]
        members = torch.cat(embedded, dim=1)
        if self.context is not None:
            members = members + self.context(context)[:, None]
        present = torch.cat(list(map(is_filled, sensors)), dim=1)
        return self.attention(functional.silu(members), present.float())

    def observe(self, sensors: Sequence[np.ndarray]) -> list[Outlier | None]:
        outliers = []
        for rows, normalizer in zip(sensors, self.normalizers, strict=True):
            assert isinstance(normalizer, ObservationNormalizer)
            outliers.append(normalizer.update([rows[rows.any(axis=2)]]))
        return outliers


def is_filled(rows: Tensor) -> Tensor:
    """[batch, slots, width] to [batch, slots]"""
    return rows.square().sum(dim=2) >= EMPTY_BELOW


def are_long(sensors: Sequence[Tensor]) -> bool:
    """If so, the operations that read them depend on their values, and cannot be recorded."""
    return sum(rows.shape[1] for rows in sensors) > _MOST_SLOTS_TOGETHER


def trim_slots(batches: Sequence[Tensor], declared: int) -> list[Tensor]:
    """Batches of one sensor, with the filled slots first and few more than the fullest needs."""
    masks = list(map(is_filled, batches))
    fullest = max(int(mask.sum(dim=1).max()) for mask in masks)
    needed = max(math.ceil(fullest / _SLOT_STEP), 1) * _SLOT_STEP
    slots = min(needed, declared) if declared > 2 * _SLOT_STEP else declared
    trimmed = []
    for rows, mask in zip(batches, masks, strict=True):
        if mask[:, slots:].any():
            order = mask.argsort(dim=1, descending=True, stable=True)[:, :slots, None]
            rows = rows.gather(1, order.expand(-1, -1, rows.shape[2]))
        trimmed.append(functional.pad(rows, (0, 0, 0, slots - rows.shape[1])))  # or cut
    return trimmed

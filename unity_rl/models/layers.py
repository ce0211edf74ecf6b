"""The parts that networks are built from: dense layers, an LSTM, a hypernetwork and attention."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.buffers.sequences import Windows
from unity_rl.models.normalizers import ObservationNormalizer, Outlier

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": torch.relu_,
    "tanh": torch.tanh,
}
HYPER_WIDTH = 32
HYPER_CODES = 16
ATTENTION_HEADS = 4
ABSENT_SCORE = -1e6  # finite, so that an empty set gives no NaN
EMPTY_BELOW = 1e-30  # a row's sum of squares
LARGEST_PIXEL = 1e9  # a later layer bounds what a stray value does, unless it overflows
_GAIN_DEVIATION = 3.0  # two one-hot goals then share a tenth of their gains' variance
_SLOT_STEP = 4  # lists are cut to a multiple of this, so that a few tapes serve them all
_MOST_SLOTS_TOGETHER = 32


class MLP(nn.Module):
    def __init__(
        self,
        inputs: int,
        hidden_sizes: Sequence[int],
        outputs: int,
        activation: str,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.layer_norm = layer_norm
        sizes = [inputs, *hidden_sizes]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
        self.head = nn.Linear(sizes[-1], outputs)

    def forward(self, values: Tensor) -> Tensor:
        return self.head(self.hidden(values))

    def hidden(self, values: Tensor) -> Tensor:
        for layer in self.layers:
            values = layer(values)
            if self.layer_norm:
                values = functional.layer_norm(values, values.shape[-1:])
            values = ACTIVATIONS[self.activation](values)
        return values

    @torch.no_grad()
    def start_near_zero(self, gain: float = 0.01) -> None:
        """An untrained actor then has no preference."""
        self.head.weight *= gain
        self.head.bias.zero_()


class BoundedLeakyReLU(nn.LeakyReLU):
    """y / √(1 + mean(y²) / bound²), which only tames images whose values are far beyond 0 to 1.

    A layer norm would give an empty image features as large as a full one's, which slows PPO.
    """

    bound = 4.0  # a root mean square. That of trained features is usually under 1.

    def forward(self, values: Tensor) -> Tensor:
        values = super().forward(values)
        return values * (1 + values.square().mean(dim=1, keepdim=True) / self.bound**2).rsqrt()


class Recurrence(nn.Module):
    """An LSTM's steps. A state is [output, cell], each half of ``size``, as in Unity's own models.

    The gates are in ONNX's order: input, output, forget, and then the new content.
    """

    from_input: nn.Linear
    from_output: nn.Linear

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.width = size, size // 2

    def _gates(self, features: Tensor) -> Tensor:
        """The part of each gate that does not depend on the state."""
        raise NotImplementedError

    def forward(self, features: Tensor, states: Tensor, windows: Windows | None = None) -> Tensor:
        """Each row's state after its step. Within a window, only a run's first state is read."""
        gates, weight = self._gates(features), self.from_output.weight
        if windows is None:
            return _step(gates, states, weight)

        def laid_out(values: Tensor) -> Tensor:
            return values.index_select(0, windows.rows.flatten()).view(*windows.rows.shape, -1)

        grid = _Steps.apply(laid_out(gates), weight, laid_out(states), windows.starts[:, :, None])
        return grid.flatten(0, 1).index_select(0, windows.places)


def _open_gates(gates: Tensor, output: Tensor, weight: Tensor) -> Sequence[Tensor]:
    """i, o, f and the new content g"""
    width = output.shape[1]
    gates, content = torch.addmm(gates, output, weight.T).split_with_sizes([3 * width, width], 1)
    return *gates.sigmoid().chunk(3, dim=1), content.tanh()


def _step(gates: Tensor, state: Tensor, weight: Tensor) -> Tensor:
    """c' = f c + i g, and h' = o tanh c'"""
    output, cell = state.chunk(2, dim=1)
    input_gate, output_gate, forget_gate, content = _open_gates(gates, output, weight)
    cell = torch.addcmul(forget_gate * cell, input_gate, content)
    return torch.cat([output_gate * cell.tanh(), cell], dim=1)


class _Steps(torch.autograd.Function):
    """An LSTM along [length, windows, ·]. Where a run ``starts``, it takes the ``stored`` state.

    Each step is too small to keep a CPU busy, so the count of operations sets the time. This
    backward pass does all that it can for every step at once, and leaves six for each step.
    """

    @staticmethod
    def forward(ctx: Any, gates: Tensor, weight: Tensor, stored: Tensor, starts: Tensor) -> Tensor:
        before, after = [], [stored[0]]
        for step_gates, state, start in zip(gates, stored, starts, strict=True):
            before.append(torch.where(start, state, after[-1]))
            after.append(_step(step_gates, before[-1], weight))
        states = torch.stack(after[1:])
        ctx.save_for_backward(gates, weight, starts, torch.cat(before), states)
        return states

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        gates, weight, starts, before, after = ctx.saved_tensors
        outputs, cells = before.chunk(2, dim=1)
        i, o, f, g = _open_gates(gates.flatten(0, 1), outputs, weight)
        squashed = after.flatten(0, 1).chunk(2, dim=1)[1].tanh()
        # ∂c' by the inputs of i, f and g, and ∂h' by that of o
        parts = g * i * (1 - i), squashed * o * (1 - o), cells * f * (1 - f), i * (1 - g * g)
        slopes = torch.cat(parts, dim=1).view_as(gates)
        cell_slopes = (o * (1 - squashed * squashed)).view(*starts.shape[:2], -1)  # ∂h' / ∂c'
        goes_on = (~starts).to(gates.dtype)
        kept = goes_on * f.view_as(cell_slopes)

        by_outputs, by_cells = gradients.chunk(2, dim=2)
        by_output, by_cell, by_gates = by_outputs[-1], by_cells[-1], []
        for step in reversed(range(len(gates))):
            by_cell = torch.addcmul(by_cell, by_output, cell_slopes[step])
            by_gates.append(torch.cat([by_cell, by_output, by_cell, by_cell], dim=1) * slopes[step])
            if step:
                by_output = by_outputs[step - 1].addcmul(goes_on[step], by_gates[-1] @ weight)
                by_cell = by_cells[step - 1].addcmul(kept[step], by_cell)
        by_all_gates = torch.cat(by_gates[::-1])
        return by_all_gates.view_as(gates), by_all_gates.T @ outputs, None, None


class Memory(Recurrence):
    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(size)
        self.embedding = nn.Linear(inputs, self.width)
        self.from_input = nn.Linear(self.width, 4 * self.width)
        self.from_output = nn.Linear(self.width, 4 * self.width, bias=False)
        nn.init.orthogonal_(self.from_output.weight)
        with torch.no_grad():
            # Cells start with spans of 2 to 64 steps (Tallec and Ollivier, arXiv:1804.11188).
            self.from_input.bias.zero_()
            self.from_input.bias.chunk(4)[2].copy_(torch.linspace(1, 63, self.width).log())

    def _gates(self, features: Tensor) -> Tensor:
        return self.from_input(functional.silu(self.embedding(features)))


class HyperLayer(nn.Module):
    """A dense layer whose weights the goal makes: W(g) = Σ_k z_k(g) W_k."""

    size = HYPER_WIDTH

    def __init__(self, inputs: int, goal_size: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(inputs, HYPER_WIDTH)
        self.code = nn.Linear(goal_size, HYPER_CODES)
        self.bases = nn.Linear(HYPER_WIDTH, HYPER_CODES * HYPER_WIDTH)

    def forward(self, features: Tensor, goals: Tensor) -> Tensor:
        # Mixing the outputs of the W_k is the same, and needs no matrix for each agent.
        hidden = functional.silu(self.embedding(features))
        outputs = self.bases(hidden).view(-1, HYPER_CODES, HYPER_WIDTH)
        mixed = (self.code(goals)[:, :, None] * outputs).sum(dim=1)
        return functional.layer_norm(mixed, (HYPER_WIDTH,))


class GoalGains(nn.Linear):
    """A factor for each of an image's features: 1 + W g, divided by its root mean square.

    Different goals start with nearly unrelated factors, so what is learned for one does not undo
    what is learned for another (as FiLM, arXiv:1709.07871). W is too large for Adam's steps to
    matter, so it stays as it is drawn. A W of 0 changes nothing.
    """

    def __init__(self, goal_size: int, size: int) -> None:
        super().__init__(goal_size, size, bias=False)
        nn.init.normal_(self.weight, std=_GAIN_DEVIATION).requires_grad_(False)

    def forward(self, goals: Tensor) -> Tensor:
        gains = 1 + super().forward(goals)
        return gains / gains.square().mean(dim=1, keepdim=True).sqrt()


class SetAttention(nn.Module):
    """One block of residual self-attention (Vaswani et al., 2017), and the mean over members."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.scale = size, (size // ATTENTION_HEADS) ** -0.5
        self.queries_keys_values = nn.Linear(size, 3 * size)
        self.output = nn.Linear(size, size)

    def forward(self, members: Tensor, present: Tensor) -> Tensor:
        """[batch, members, size] and [batch, members] of 0 or 1, to [batch, size]"""
        batch, count, size = members.shape
        members = functional.layer_norm(members, (size,))
        parts = self.queries_keys_values(members).view(batch, count, 3, ATTENTION_HEADS, -1)
        queries, keys, values = parts.permute(2, 0, 3, 1, 4).unbind()  # [batch, heads, members, ·]
        penalties = (ABSENT_SCORE * (1 - present))[:, None, None]
        if count > _MOST_SLOTS_TOGETHER:  # this kernel never holds the scores of all pairs
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, penalties, scale=self.scale
            )
        else:
            scores = torch.add(penalties, queries @ keys.mT, alpha=self.scale)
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
        embedded = []
        for index, rows in enumerate(sensors):
            normalized = self.normalizers[index]([rows.flatten(0, 1)])
            embedded.append(self.embeddings[index](normalized).view(*rows.shape[:2], -1))
        members = torch.cat(embedded, dim=1)
        if self.context is not None:
            members = members + self.context(context)[:, None]
        present = torch.cat(list(map(is_filled, sensors)), dim=1)
        return self.attention(functional.silu(members), present.float())

    def update_normalizers(self, sensors: Sequence[np.ndarray]) -> list[Outlier | None]:
        outliers = []
        for rows, normalizer in zip(sensors, self.normalizers, strict=True):
            assert isinstance(normalizer, ObservationNormalizer)
            outliers.append(normalizer.update([rows[rows.any(axis=2)]]))
        return outliers


def is_filled(rows: Tensor, empty_below: float = EMPTY_BELOW) -> Tensor:
    """[batch, slots, width] to [batch, slots]"""
    return rows.square().sum(dim=2) >= empty_below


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

"""An LSTM over an agent's features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.experience.windows import Windows


class Memory(nn.Module):
    """A state is [output, cell], so each is half of ``size``, as in Unity's own models."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size, self.width = size, size // 2
        self.embedding = nn.Linear(inputs, self.width)
        # The gates are in ONNX's order: input, output, forget, and then the new content.
        self.from_input = nn.Linear(self.width, 4 * self.width)
        self.from_output = nn.Linear(self.width, 4 * self.width, bias=False)
        nn.init.orthogonal_(self.from_output.weight)
        with torch.no_grad():
            # Cells start with spans of 2 to 64 steps (Tallec and Ollivier, arXiv:1804.11188).
            self.from_input.bias.zero_()
            self.from_input.bias.chunk(4)[2].copy_(torch.linspace(1, 63, self.width).log())

    def forward(
        self, features: Tensor, states: Tensor, windows: Windows[Tensor] | None = None
    ) -> Tensor:
        """Each row's state after its step. Within a window, only a run's first state is read."""
        gates = self.from_input(functional.silu(self.embedding(features)))
        if windows is None:
            return torch.cat(self._step(gates, *states.chunk(2, dim=1)), dim=1)

        def laid_out(values: Tensor) -> Tensor:
            return values.index_select(0, windows.rows.flatten()).view(*windows.rows.shape, -1)

        stored_outputs, stored_cells = laid_out(states).chunk(2, dim=2)  # [length, windows, width]
        outputs, cells = [stored_outputs[0]], [stored_cells[0]]
        for step, step_gates in enumerate(laid_out(gates).unbind()):
            starts = windows.starts[step, :, None]
            output, cell = self._step(
                step_gates,
                torch.where(starts, stored_outputs[step], outputs[-1]),
                torch.where(starts, stored_cells[step], cells[-1]),
            )
            outputs.append(output)
            cells.append(cell)
        grid = torch.cat([torch.cat(outputs[1:]), torch.cat(cells[1:])], dim=1)
        return grid.index_select(0, windows.places)

    def _step(self, gates: Tensor, output: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """c' = f c + i tanh g, and h' = o tanh c'"""
        gates = torch.addmm(gates, output, self.from_output.weight.T)
        valves, content = gates.split_with_sizes([3 * self.width, self.width], dim=1)
        admit, show, keep = valves.sigmoid().chunk(3, dim=1)
        cell = torch.addcmul(keep * cell, admit, content.tanh())
        return show * cell.tanh(), cell

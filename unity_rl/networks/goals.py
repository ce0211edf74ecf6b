"""Goal conditioning with a hypernetwork (Ha et al., 2016, arXiv:1609.09106)."""

from torch import Tensor, nn
from torch.nn import functional

WIDTH = 32
CODES = 16


class HyperLayer(nn.Module):
    """A dense layer whose weights the goal makes: W(g) = Σ_k z_k(g) W_k."""

    size = WIDTH

    def __init__(self, inputs: int, goal_size: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(inputs, WIDTH)
        self.code = nn.Linear(goal_size, CODES)
        self.bases = nn.Linear(WIDTH, CODES * WIDTH)

    def forward(self, features: Tensor, goals: Tensor) -> Tensor:
        # Mixing the outputs of the W_k is the same, and needs no matrix for each agent.
        outputs = self.bases(functional.silu(self.embedding(features))).view(-1, CODES, WIDTH)
        mixed = (self.code(goals)[:, :, None] * outputs).sum(dim=1)
        return functional.layer_norm(mixed, (WIDTH,))

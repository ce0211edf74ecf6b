"""POCA's critic, which sees a whole group."""

import torch
from torch import Tensor, nn

from unity_rl.networks.attention import SetAttention
from unity_rl.networks.layers import Mlp
from unity_rl.settings.algorithms import PocaSettings


class GroupCritic(nn.Module):
    def __init__(self, features: int, actions: int, settings: PocaSettings) -> None:
        super().__init__()
        size, activation = settings.attention_size, settings.activation
        first, rest = settings.hidden_sizes[:1], settings.hidden_sizes[1:]
        self.observer = Mlp(features, first, size, activation)
        self.actor = Mlp(features + actions, first, size, activation)
        self.attention = SetAttention(size)
        # A mean forgets how many it was taken over, so the heads are told.
        self.value_head = Mlp(size + 1, rest, 1, activation)
        self.baseline_head = Mlp(size + 1, rest, 1, activation)

    def forward(self, features: Tensor, actions: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """V(o₁ … o_k) and Q(o₁, (o₂, a₂) … (o_k, a_k)), from [batch, members, ·]. Both [batch]."""
        observed = self.observer(features)
        others = self.actor(torch.cat([features[:, 1:], actions[:, 1:]], dim=2))
        members = torch.cat([observed, torch.cat([observed[:, :1], others], dim=1)])
        present = present.repeat(2, 1)
        counts = present.sum(dim=1, keepdim=True).log1p()
        whole, without_action = torch.cat([self.attention(members, present), counts], 1).chunk(2)
        return self.value_head(whole).flatten(), self.baseline_head(without_action).flatten()

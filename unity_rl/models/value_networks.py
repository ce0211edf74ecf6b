"""The critics of PPO and POCA, in our shapes and in those of mlagents-learn.

A call gives what a critic's last layers read. Its ``heads`` are those layers for the scene's
rewards, and the heads of reward signals read the same.

Our critics have no LSTM: they read what the policy's had made of the past. Those of mlagents-learn
have one of their own, ``memory``, which ``encode`` stops short of.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.buffers.sequences import Windows
from unity_rl.errors import InputError
from unity_rl.models import mlagents
from unity_rl.models.layers import ATTENTION_HEADS, MLP, SetAttention
from unity_rl.models.policy import Policy
from unity_rl.settings.algorithms import LearningSettings
from unity_rl.types import Spec


def with_past(features: Tensor, observations: Sequence[Tensor], width: int) -> Tensor:
    """``width`` is that of the output of the policy's LSTM, or 0 if it has none."""
    return torch.cat([features, observations[-1][:, :width]], dim=1) if width else features


class Critic(nn.ModuleList):
    """An encoder and dense layers, which a checkpoint knows by their places."""

    def __init__(self, policy: Policy, settings: LearningSettings) -> None:
        dense = MLP(policy.feature_size, settings.hidden_sizes, 1, settings.activation)
        super().__init__([policy.encoder.duplicate(), dense])
        self.heads, self._past = [dense.head], policy.memory_size // 2

    def forward(self, observations: Sequence[Tensor], *unused: object) -> Tensor:
        encoder, dense = self.children()
        assert isinstance(dense, MLP)
        return dense.hidden(with_past(encoder(observations), observations, self._past))


class MLAgentsCritic(mlagents.Body):
    def __init__(self, spec: Spec, policy: Policy, settings: LearningSettings) -> None:
        super().__init__(spec, settings, shares=policy.encoder)
        self.head = mlagents.make_value_head(self.size)
        self.heads = [self.head]

    def encode(self, observations: Sequence[Tensor]) -> Tensor:
        return self.dense(self.encoder(observations))

    def forward(  # type: ignore[override]
        self, observations: Sequence[Tensor], states: Tensor | None, windows: Windows | None
    ) -> Tensor:
        return super().forward(observations, states, windows)[0]


class GroupCritic(nn.Module):
    def __init__(self, features: int, actions: int, settings: LearningSettings) -> None:
        super().__init__()
        size, activation = settings.attention_size, settings.activation
        first, rest = settings.hidden_sizes[:1], settings.hidden_sizes[1:]
        self.observer = MLP(features, first, size, activation)
        self.actor = MLP(features + actions, first, size, activation)
        self.attention = SetAttention(size)
        # A mean forgets how many it was taken over, so the heads are told.
        self.value_head = MLP(size + 1, rest, 1, activation)
        self.baseline_head = MLP(size + 1, rest, 1, activation)
        self.heads = [self.value_head.head, self.baseline_head.head]

    def forward(self, features: Tensor, actions: Tensor, present: Tensor) -> Sequence[Tensor]:
        """For V(o₁ … o_k) and for Q(o₁, (o₂, a₂) … (o_k, a_k)), from [batch, members, ·]."""
        members = _members(self.observer, self.actor, features, actions)
        present = present.repeat(2, 1)
        counts = present.sum(dim=1, keepdim=True).log1p()
        whole, without_action = torch.cat([self.attention(members, present), counts], 1).chunk(2)
        return self.value_head.hidden(whole), self.baseline_head.hidden(without_action)


class MLAgentsGroupCritic(nn.Module):
    """V and Q share every layer, and each carries an LSTM state of its own."""

    largest_group: Tensor  # so far. A group's size is given as a share of it, from −1 to 1.

    def __init__(self, features: int, actions: int, settings: LearningSettings) -> None:
        super().__init__()
        size, memory = settings.hidden_sizes[0], settings.memory_settings
        if size % ATTENTION_HEADS:
            raise InputError(
                f"With the architecture mlagents, POCA's critic needs a first hidden size that is "
                f"a multiple of {ATTENTION_HEADS}, and {size} is not. Change hidden_sizes."
            )
        self.observer = mlagents.make_embedding(features, size)
        self.actor = mlagents.make_embedding(features + actions, size)
        self.attention = mlagents.Attention(size)
        self.dense = mlagents.DenseLayers(size, settings.hidden_sizes, gain=(8 * size) ** -0.5)
        self.memory = mlagents.LSTM(self.dense.size, memory.size) if memory else None
        self.head = mlagents.make_value_head((memory.size // 2 if memory else self.dense.size) + 1)
        self.heads = [self.head]
        self.register_buffer("largest_group", torch.ones(()))

    def encode(self, features: Tensor, actions: Tensor, present: Tensor) -> Sequence[Tensor]:
        members = functional.silu(_members(self.observer, self.actor, features, actions))
        return self.dense(self.attention(members, present.repeat(2, 1))).chunk(2)

    def forward(
        self,
        features: Tensor,
        actions: Tensor,
        present: Tensor,
        states: Tensor | None = None,
        windows: Windows | None = None,
    ) -> Sequence[Tensor]:
        """As ``GroupCritic``'s. ``states`` is [batch, 2, size]."""
        both = self.encode(features, actions, present)
        if self.memory is not None:
            assert states is not None
            pairs = zip(both, states.unbind(1), strict=True)
            both = [self.memory(*pair, windows)[:, : self.memory.width] for pair in pairs]
        counts = 2 * present.sum(dim=1, keepdim=True) / self.largest_group - 1
        return [torch.cat([each, counts], dim=1) for each in both]

    def load_mlagents(self, state: mlagents.State, prefix: str = "network_body.") -> None:
        for layer, name in (self.observer, "obs_encoder"), (self.actor, "obs_action_encoder"):
            mlagents.load_layer(layer, state, f"{prefix}{name}.self_ent_encoder.seq_layers.0")
        self.attention.load_mlagents(state, f"{prefix}self_attn.")
        self.dense.load_mlagents(state, f"{prefix}linear_encoder.")
        if self.memory is not None:
            self.memory.load_mlagents(state, f"{prefix}lstm.")
        self.largest_group.copy_(mlagents.read(state, f"{prefix}_current_max_agents", ()))


def _members(observer: nn.Module, actor: nn.Module, features: Tensor, actions: Tensor) -> Tensor:
    """[2 × batch, members, ·]: the groups with no actions, and then with all but the first's."""
    observed = observer(features)
    others = actor(torch.cat([features[:, 1:], actions[:, 1:]], dim=2))
    return torch.cat([observed, torch.cat([observed[:, :1], others], dim=1)])

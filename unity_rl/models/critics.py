"""The critics of the off-policy algorithms, with a head for each reward stream."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.buffers.sequences import Windows
from unity_rl.models import mlagents
from unity_rl.models.encoders import Encoder
from unity_rl.models.layers import ACTIVATIONS, MLP
from unity_rl.settings.algorithms import OffPolicySettings
from unity_rl.types import Spec


class Observed(NamedTuple):
    """A batch of states, both as the sensors gave them and as the policy's body reads them."""

    features: Tensor
    observations: Sequence[Tensor]
    windows: Windows | None = None

    def detach(self) -> "Observed":
        return self._replace(features=self.features.detach())


class SignalHeads(nn.ModuleDict):
    """A last layer for each reward signal. Each starts at 0, and is loaded by its name, so a run
    may turn signals on and off."""

    def __init__(self, names: Iterable[str], make_head: Callable[[], nn.Module]) -> None:
        super().__init__({name: make_head() for name in names})
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
        for key, own in self.state_dict(prefix=prefix).items():
            state[key] = saved.get(key, torch.zeros_like(own))
        super()._load_from_state_dict(state, prefix, *rest)


def action_values(features: Tensor, actor: MLP, heads: SignalHeads) -> tuple[Tensor, Tensor]:
    """Of a policy that is its own critic: the sums over the streams [batch, actions], and their
    parts [streams, batch, actions]."""
    hidden = actor.hidden(features)
    sums, signals = actor.head(hidden), [head(hidden) for head in heads.values()]
    return sums, torch.stack([sums - sum(signals), *signals]) if signals else sums[None]


class Critics(nn.Module):
    """Several independent networks over the policy's features, run as one batched product per
    layer. The last of ``layers`` is the head of the scene's rewards."""

    def __init__(
        self,
        count: int,
        sizes: Sequence[int],
        signals: Iterable[str],
        settings: OffPolicySettings,
    ) -> None:
        """``sizes`` are those of the input, each hidden layer and a head's output."""
        super().__init__()
        self._count = count
        self._activation = ACTIVATIONS[settings.activation]
        self._layer_norm = settings.layer_norm
        pairs = itertools.pairwise(sizes)
        self.layers = nn.ModuleList(_StackedLinear(count, *pair) for pair in pairs)
        self.signal_heads = SignalHeads(signals, lambda: _StackedLinear(count, *sizes[-2:]))

    @property
    def heads(self) -> list[nn.Module]:
        return [self.layers[-1], *self.signal_heads.values()]

    def shared_parameters(self) -> list[Tensor]:
        """All but those of the signals' heads."""
        return [each for key, each in self.named_parameters() if "signal_heads" not in key]

    def duplicate(self) -> "Critics":
        return copy.deepcopy(self)

    def estimate(self, states: Observed, actions: Tensor | None = None) -> Tensor:
        """[count, streams, batch, outputs]"""
        if actions is None:
            return self(states.features)
        return self(torch.cat([states.features, actions], dim=1))

    def forward(self, values: Tensor) -> Tensor:
        values = values.expand(self._count, -1, -1)
        *hidden_layers, scene_head = self.layers
        for layer in hidden_layers:
            values = layer(values)
            if self._layer_norm:
                values = functional.layer_norm(values, values.shape[-1:])
            values = self._activation(values)
        if not self.signal_heads:
            return scene_head(values).unsqueeze(1)
        return torch.stack([head(values) for head in self.heads], dim=1)


class MLAgentsCritics(Critics):
    """As in mlagents-learn, each has a body of its own, and does not read the policy's features.

    Replay holds only the policy's memory, so their LSTMs begin each sequence with none.
    """

    is_imported: Tensor  # whether they came from mlagents-learn, and have had no update since

    def __init__(
        self,
        count: int,
        actions: int,
        outputs: int,
        signals: Iterable[str],
        spec: Spec,
        settings: OffPolicySettings,
        shares: Encoder,
    ) -> None:
        bodies = [mlagents.Body(spec, settings, actions, shares) for _ in range(count)]
        super().__init__(count, [bodies[0].size, outputs], signals, settings)
        self.bodies = nn.ModuleList(bodies)
        self._has_memory = settings.memory_settings is not None
        self._normalizer = (shares.normalizer,)  # in a tuple, so that it is not stored once more
        self.register_buffer("is_imported", torch.tensor(False))

    def duplicate(self) -> Critics:
        return copy.deepcopy(self, {id(each): each for each in self._normalizer})

    def estimate(self, states: Observed, actions: Tensor | None = None) -> Tensor:
        return self(torch.stack([self._run(body, states, actions)[0] for body in self.bodies]))

    def memory_after(self, states: Observed) -> Tensor:
        """Each row's state after its step, in a value network."""
        return self._run(self.bodies[0], states, None)[1]

    def _run(self, body: nn.Module, states: Observed, actions: Tensor | None) -> Any:
        memory = states.observations[-1] if self._has_memory else None
        if memory is not None and states.windows is not None:
            memory = torch.zeros_like(memory)
        return body(states.observations, memory, states.windows, actions)

    @torch.no_grad()
    def load_mlagents(self, state: mlagents.State, prefixes: Sequence[str] = ("",)) -> None:
        """``prefixes`` name each network in the state. A stream that it lacks starts at 0."""
        for index, (body, prefix) in enumerate(zip(self.bodies, prefixes, strict=True)):
            assert isinstance(body, mlagents.Body)
            body.load_mlagents(state, f"{prefix}network_body.")
            for name, head in zip(["extrinsic", *self.signal_heads], self.heads, strict=True):
                key = f"{prefix}value_heads.value_heads.{name}"
                weight, bias = (each[index] for each in head.parameters())
                if f"{key}.weight" in state:
                    weight.copy_(mlagents.read(state, f"{key}.weight", weight.T.shape).T)
                    bias.copy_(mlagents.read(state, f"{key}.bias", bias[0].shape))
                else:
                    weight.zero_()
                    bias.zero_()
        self.is_imported.fill_(True)


class _StackedLinear(nn.Module):
    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, values: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, values, self.weight)

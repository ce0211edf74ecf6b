"""Agents as Unity sends them: deciding at any time, coming and going."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from unity_rl.adapters.checking import to_actions, to_samplers
from unity_rl.adapters.masking import MaskEnforcer
from unity_rl.adapters.opening import Pools, adapter_settings, warn_of_time_limit
from unity_rl.bridge.channels import Switchboard
from unity_rl.errors import InputError
from unity_rl.steps import Spec, Statistic, Steps


class Pool:
    """Call ``recv`` and ``send`` in turn. The players simulate from one until the other."""

    def __init__(
        self,
        env: str | os.PathLike[str],
        *,
        num_envs: int | None = None,
        env_args: Sequence[str] | None = None,
        seed: int | None = None,
        overrides: Mapping[str, Any] | None = None,
        side_channels: Sequence[Any] = (),
    ) -> None:
        settings = adapter_settings(env, overrides, num_envs=num_envs, env_args=env_args, seed=seed)
        warn_of_time_limit(settings)
        self._pools = Pools()
        self._pool = self._pools.open(settings, channels=Switchboard(side_channels))
        self._masks = MaskEnforcer()
        self._asked: dict[str, np.ndarray] | None = None  # the masks of the deciding agents
        self.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def specs(self) -> Mapping[str, Spec]:
        """Those of the behaviours that ``recv`` has returned so far."""
        return self._pool.specs

    def reset(self) -> None:
        """Start every episode afresh. Those that were open get no ending."""
        with self._pools.in_use():
            self._pool.reset()
        self._asked = None

    def recv(self) -> dict[str, Steps]:
        if self._asked is not None:
            raise InputError("Answer each recv with a send, even if no agent was deciding.")
        with self._pools.in_use():
            batches = self._pool.recv()
        self._asked = {name: steps.forbidden[~steps.ended] for name, steps in batches.items()}
        return batches

    def send(self, actions: Mapping[str, Any]) -> None:
        """By behaviour, one action for each entry that was not an ending, in order."""
        if self._asked is None:
            raise InputError("There is nothing to answer. Call recv before each send.")
        deciding = {name for name, masks in self._asked.items() if len(masks)}
        if not (isinstance(actions, Mapping) and deciding <= actions.keys() <= self.specs.keys()):
            raise InputError(
                f"Give send a dictionary of actions, with the keys {sorted(deciding)}."
            )
        checked = {}
        for name in deciding:
            forbidden, spec = self._asked[name], self.specs[name]
            checked[name] = to_actions(actions[name], len(forbidden), spec, name)
            self._masks.enforce(checked[name], forbidden, spec, name)
        with self._pools.in_use():
            self._pool.send(checked)
        self._asked = None

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Environment parameters, each a number or a sampler as in a config."""
        self._pool.set_parameters(to_samplers(parameters))

    def take_statistics(self) -> list[Statistic]:
        return self._pool.take_statistics()

    def take_lost_workers(self) -> list[int]:
        """Those that were launched again since the last call. Their open episodes get no ending."""
        return self._pool.take_lost_workers()

    def close(self) -> None:
        self._pools.close()

"""ONNX models that take turns with a policy's own snapshots as its opponents in self-play."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from unity_rl.errors import InputError
from unity_rl.files import user_path
from unity_rl.models.policy import Policy
from unity_rl.onnx_export.packages import in_player_order
from unity_rl.rollout.collector import ActingPolicy
from unity_rl.types import Actions, Spec


class MixedOpponent:
    """Plays as ``policy``, or as the model that ``choice`` names. It has those methods of a policy
    with which Ray's actors are given their copies."""

    def __init__(self, policy: Policy, paths: Sequence[str], spec: Spec, seed: int) -> None:
        self.choice = -1
        self._policy, self._paths, self._spec, self._seed = policy, paths, spec, seed
        self.memory_size = max(each.memory_size for each in (policy, *self._models))

    @functools.cached_property
    def _models(self) -> list[ActingPolicy]:
        from unity_rl.onnx_export.runtime import OnnxModel, OnnxPolicy, set_seed

        set_seed(self._seed)
        sensors = tuple(self._spec.sensors[index] for index in in_player_order(self._spec))
        spec = dataclasses.replace(self._spec, sensors=sensors, sensor_places=())
        models = [OnnxModel(user_path(path)) for path in self._paths]
        if model := next((each for each in models if not each.fits(spec)), None):
            raise InputError(
                f"self_play.fixed_opponents has {model.path}, which was made for {model}, but the "
                f"behaviour has {spec}. Give a model that was trained for this behaviour."
            )
        return [OnnxPolicy(each, spec, seed=self._seed) for each in models]

    def act(
        self, observations: tuple[np.ndarray, ...], forbidden: np.ndarray, explore: bool
    ) -> Actions:
        """Agents have room for the largest memory, of which each policy uses the start."""
        policy: ActingPolicy = self._policy
        seen = observations[: len(self._spec.sensors)]
        if self.choice >= 0:
            policy = self._models[self.choice]
            seen = tuple(seen[index] for index in in_player_order(self._spec))
        if not (size := policy.memory_size):
            return policy.act(seen, forbidden, explore)
        actions = policy.act((*seen, observations[-1][:, :size].copy()), forbidden, explore)
        assert actions.memory is not None
        memory = np.pad(actions.memory, ((0, 0), (0, self.memory_size - size)))
        return dataclasses.replace(actions, memory=memory)

    def flat_weights(self) -> Tensor:
        return torch.cat([torch.tensor([float(self.choice)]), self._policy.flat_weights()])

    def load_flat_weights(self, weights: Tensor) -> None:
        self.choice = int(weights[0])
        self._policy.load_flat_weights(weights[1:])

    def replica(self) -> "MixedOpponent":
        """It opens the models again when it first needs them, since they cannot be sent."""
        replica = MixedOpponent(self._policy.replica(), self._paths, self._spec, self._seed)
        del replica._models
        return replica

    def cpu(self) -> Self:
        self._policy.cpu()
        return self

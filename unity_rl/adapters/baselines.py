"""A build as a Stable-Baselines3 ``VecEnv``."""

import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from unity_rl.adapters.gym import refuse_options
from unity_rl.adapters.lockstep import Lockstep
from unity_rl.errors import InputError


class UnityVecEnv(VecEnv):
    """One slot for each agent of one behaviour, over all players."""

    def __init__(self, env: str | os.PathLike[str], **options: Any) -> None:
        self.render_mode = None
        self._agents = Lockstep(env, **options)
        self._behavior = self._agents.only_behavior()
        self._spaces = self._agents.spaces[self._behavior]
        spec = self._agents.specs[self._behavior]
        if spec.continuous_actions and spec.discrete_branches:
            self.close()
            raise InputError(
                f"'{self._behavior}' has both continuous and discrete actions, which "
                "Stable-Baselines3 does not support. Use unity-rl's own sac or ppo."
            )
        super().__init__(len(self._agents.slots), self._spaces.observation, self._spaces.action)
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self.teams = np.array(self._agents.teams)
        self._started = time.monotonic()

    def reset(self) -> Any:
        refuse_options(next(filter(None, self._options), None))
        self._agents.reset(self._seeds[0])
        self._reset_seeds()
        self._returns[:] = self._lengths[:] = 0
        return self._observe()

    def step_async(self, actions: np.ndarray) -> None:
        self._agents.send({self._behavior: (actions, self._agents.slots)})

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        self._agents.wait()
        slots = self._agents.slots
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": slot.truncated} for slot in slots]
        rewards = np.array([slot.reward for slot in slots], np.float32)
        self._returns += rewards
        self._lengths += 1
        for index, slot in enumerate(slots):
            if slot.final is not None:
                infos[index]["terminal_observation"] = self._spaces.observe_one(slot.final)
                infos[index]["episode"] = {  # as from a Monitor: the library logs returns from it
                    "r": self._returns.item(index),
                    "l": self._lengths.item(index),
                    "t": time.monotonic() - self._started,
                }
                self._returns[index] = self._lengths[index] = 0
        return self._observe(), rewards, np.array([s.final is not None for s in slots]), infos

    def action_masks(self) -> np.ndarray:
        return self._agents.allowed()

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        self._agents.set_parameters(parameters)

    def close(self) -> None:
        self._agents.close()

    # There are no inner environments. The slots share this object's attributes.

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self, attr_name, value)

    def env_method(
        self, method_name: str, *arguments: Any, indices: Any = None, **keywords: Any
    ) -> list[Any]:
        result = getattr(self, method_name)(*arguments, **keywords)
        is_per_slot = method_name == "action_masks"
        return [result[index] if is_per_slot else result for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _observe(self) -> Any:
        return self._spaces.observe([slot.observations for slot in self._agents.slots])

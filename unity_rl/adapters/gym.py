"""A build as a Gymnasium ``VectorEnv`` or ``Env``."""

import os
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from unity_rl.adapters.lockstep import Lockstep
from unity_rl.errors import InputError


class UnityVectorEnv(VectorEnv[Any, Any, Any]):
    """One slot for each agent of one behaviour, over all players. Unity resets them itself."""

    def __init__(
        self,
        env: str | os.PathLike[str],
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.SAME_STEP,
        **options: Any,
    ) -> None:
        mode = getattr(autoreset_mode, "value", autoreset_mode)
        if mode not in ("SameStep", "NextStep"):
            raise InputError(
                f'autoreset_mode must be "SameStep" or "NextStep", not {mode!r}. Unity starts an '
                "agent's next episode by itself."
            )
        self.autoreset_mode = AutoresetMode(mode)
        self.metadata = {"autoreset_mode": self.autoreset_mode, "render_modes": []}
        self._agents = Lockstep(env, **options)
        self._behavior = self._agents.only_behavior()
        self._spaces = self._agents.spaces[self._behavior]
        self.num_envs = len(self._agents.slots)
        self.teams = np.array(self._agents.teams)
        self.single_observation_space = self._spaces.observation
        self.single_action_space = self._spaces.action
        self.observation_space = batch_space(self._spaces.observation, self.num_envs)
        self.action_space = batch_space(self._spaces.action, self.num_envs)
        self._resetting = np.zeros(self.num_envs, bool)  # the slots whose next step is a reset
        self._first_rewards = np.zeros(self.num_envs)  # of the decision that such a step took

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        refuse_options(options)
        super().reset(seed=seed)
        self._agents.reset(seed)
        self._resetting[:], self._first_rewards[:] = False, 0
        return self._observe()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        slots, resetting = self._agents.slots, self._resetting
        acting = [None if resets else slot for slot, resets in zip(slots, resetting, strict=True)]
        self._agents.send({self._behavior: (actions, acting)})
        self._agents.wait()
        rewards = np.array([slot.reward for slot in slots])
        has_final = np.array([slot.final is not None for slot in slots])
        ended = has_final & ~resetting
        truncated = ended & [slot.truncated for slot in slots]
        if self.autoreset_mode == AutoresetMode.NEXT_STEP:
            rewards = self._move_first_rewards(rewards, has_final)
            self._resetting = ended
        observations, infos = self._observe()
        if self.autoreset_mode == AutoresetMode.SAME_STEP and ended.any():
            finals = np.full(len(slots), None, object)
            for index, slot in enumerate(slots):
                finals[index] = None if slot.final is None else self._spaces.observe_one(slot.final)
            infos |= {"final_obs": finals, "_final_obs": ended}
            infos |= {"final_info": {}, "_final_info": ended.copy()}
        return observations, rewards, ended & ~truncated, truncated, infos

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        self._agents.set_parameters(parameters)

    def close_extras(self, **options: Any) -> None:
        if hasattr(self, "_agents"):  # Gymnasium also closes one that failed to start
            self._agents.close()

    def _move_first_rewards(self, earned: np.ndarray, has_final: np.ndarray) -> np.ndarray:
        """Under NextStep, the step after an ending ignores that slot's action and has no reward.

        A player cannot hold one agent while others go on. That agent then takes its first decision
        idly, and what it earns is added to its next step, so that returns stay the game's own.
        """
        rewards = np.where(self._resetting, 0.0, earned + self._first_rewards)
        # A slot whose player was held still has its ending, and so has one whose idle decision
        # was its whole episode. Neither reward belongs to the episode that starts now.
        self._first_rewards = np.where(self._resetting & ~has_final, earned, 0.0)
        return rewards

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        seen = [
            slot.outcome if has_ended else (slot.observations, slot.forbidden)
            for slot, has_ended in zip(self._agents.slots, self._resetting, strict=True)
        ]
        observations = self._spaces.observe([sensors for sensors, _ in seen])
        allowed = np.stack([~forbidden for _, forbidden in seen]).astype(np.int8)
        masks = {"action_mask": allowed, "_action_mask": np.ones(len(allowed), bool)}
        return observations, masks if allowed.size else {}


class UnityEnv(gymnasium.Env[Any, Any]):
    """For a scene with a single agent."""

    def __init__(self, env: str | os.PathLike[str], **options: Any) -> None:
        self._agents = Lockstep(env, **options)
        self._behavior = self._agents.only_behavior()
        if (count := len(self._agents.slots)) > 1:
            self.close()
            raise InputError(
                f"There are {count} agents of '{self._behavior}', and UnityEnv takes one. Use "
                "UnityVectorEnv, or UnityVecEnv for Stable-Baselines3."
            )
        self._spaces = self._agents.spaces[self._behavior]
        (self.team,) = self._agents.teams
        self.observation_space, self.action_space = self._spaces.observation, self._spaces.action
        self._has_just_ended = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        refuse_options(options)
        super().reset(seed=seed)
        if seed is not None or not self._has_just_ended:  # else Unity has begun the next episode
            self._agents.reset(seed)
        self._has_just_ended = False
        (slot,) = self._agents.slots
        return self._spaces.observe_one(slot.observations), self._spaces.mask_info(slot.forbidden)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (slot,) = self._agents.slots
        self._agents.send({self._behavior: (batch_of([action]), [slot])})
        self._agents.wait()
        self._has_just_ended = slot.final is not None
        seen, forbidden = slot.outcome
        terminated = self._has_just_ended and not slot.truncated
        observation, info = self._spaces.observe_one(seen), self._spaces.mask_info(forbidden)
        return observation, slot.reward, terminated, slot.truncated, info

    def action_masks(self) -> np.ndarray:
        return self._agents.allowed()[0]

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        self._has_just_ended = False  # that episode began with the old values
        self._agents.set_parameters(parameters)

    def close(self) -> None:
        self._agents.close()


def batch_of(actions: list[Any]) -> Any:
    """From single agents' actions. Those of a hybrid space are mappings."""
    if all(isinstance(action, Mapping) for action in actions):
        return {kind: [action.get(kind) for action in actions] for kind in actions[0]}
    return actions


def refuse_options(options: Mapping[str, Any] | None) -> None:
    if options:
        raise InputError("reset takes no options. To change the scene, call set_parameters.")

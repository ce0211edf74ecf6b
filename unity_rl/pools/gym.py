"""Copies of a Gymnasium environment, each playing the part of a worker with one agent."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from unity_rl.errors import InputError, RunError
from unity_rl.pools.gym_spaces import ActionWriter, ObservationReader
from unity_rl.steps import Actions, Spec, Steps, agent_keys

# copy, observation, reward, ended, truncated
_Entry = tuple[int, np.ndarray, float, bool, bool]


def make_environment(env_id: str) -> gymnasium.Env[Any, Any]:
    # gym:MODULE:ID finds a module in the working folder, however the trainer was started.
    if ":" in env_id and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return gymnasium.make(env_id, disable_env_checker=True)
    except Exception as error:
        raise InputError(
            f"Cannot make the Gymnasium environment '{env_id}'. {type(error).__name__}: {error}"
        ) from error


class GymPool:
    def __init__(
        self, name: str, make: Callable[[], gymnasium.Env[Any, Any]], copies: int, seed: int
    ) -> None:
        self.process_count = 0
        self._name = name
        self._environments = [make() for _ in range(copies)]
        self._reader = ObservationReader(self._environments[0].observation_space)
        self._writer = ActionWriter(self._environments[0].action_space)
        self._spec = Spec(
            (self._reader.sensor,), self._writer.continuous_actions, self._writer.discrete_branches
        )
        self.specs = {name: self._spec}
        # Not seed + copy: runs with neighbouring seeds would then share most of their episodes.
        self._seeds: list[int | None] = np.random.SeedSequence(seed).generate_state(copies).tolist()
        self._actions: np.ndarray | None = None

    def reset(self) -> None:
        self._actions = None

    def send(self, actions: Mapping[str, Actions]) -> None:
        self._actions = self._writer.write(actions[self._name])

    def recv(self) -> dict[str, Steps]:
        try:
            entries = self._advance()
        except Exception as error:
            raise RunError(
                f"The Gymnasium environment '{self._name}' raised {error!r}. "
                "Run again with --debug to see where."
            ) from error
        copies, observations, rewards, ended, truncated = zip(*entries, strict=True)
        count = len(entries)
        steps = Steps(
            keys=agent_keys(np.array(copies, np.int64), 0, np.zeros(count, np.int32)),
            observations=(np.array(observations),),
            rewards=np.array(rewards, np.float32),
            ended=np.array(ended),
            truncated=np.array(truncated),
            forbidden=np.zeros((count, sum(self._spec.discrete_branches)), bool),
            group_ids=np.zeros(count, np.int32),
            group_rewards=np.zeros(count, np.float32),
        )
        return {self._name: steps}

    def close(self) -> None:
        environments, self._environments = self._environments, []
        for environment in environments:
            environment.close()

    def _advance(self) -> list[_Entry]:
        if self._actions is None:
            return [self._begin_episode(copy) for copy in range(len(self._environments))]
        entries = []
        for copy, environment in enumerate(self._environments):
            observation, reward, terminated, truncated, _ = environment.step(self._actions[copy])
            ended = bool(terminated or truncated)
            reward = reward.item() if isinstance(reward, np.ndarray) else float(reward)
            observation = self._reader.read(observation)
            entries.append((copy, observation, reward, ended, ended and not terminated))
            if ended:
                entries.append(self._begin_episode(copy))
        return entries

    def _begin_episode(self, copy: int) -> _Entry:
        observation, _ = self._environments[copy].reset(seed=self._seeds[copy])
        self._seeds[copy] = None
        return copy, self._reader.read(observation), 0.0, False, False

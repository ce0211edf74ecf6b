"""The interface of ``unityagents`` 0.4, over a build of any age."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unity_rl.adapters.lockstep import AgentSlot
from unity_rl.adapters.pool import (
    PoolAdapter,
    adapter_settings,
    to_actions,
    to_samplers,
    warn_of_time_limit,
)
from unity_rl.errors import WITHOUT_RESUME, Caller, InputError
from unity_rl.pools.unity import UnityPool
from unity_rl.rollout.exploration import idle_actions
from unity_rl.settings.resolving import NORMAL_SPEED, WINDOW
from unity_rl.types import Spec, Steps, key_ids
from unity_rl.unity.side_channels import SideChannelRouter

# In messages, the arguments that only this adapter has.
OWN_PHRASES = WITHOUT_RESUME | {
    "--env": "`file_name`",
    "--no-graphics": "`no_graphics=True`",
    "--set engine.graphics=true": "`no_graphics=False`",
    "--set base_port=N": "`base_port=N`",
}


class BrainParameters:
    def __init__(self, name: str, spec: Spec) -> None:
        vectors = [sensor for sensor in spec.sensors if not sensor.is_image]
        stacking = len(vectors) == 1 and re.match(r"StackingSensor_size([1-9]\d*)", vectors[0].name)
        self.brain_name = name
        self.num_stacked_vector_observations = stacks = int(stacking[1]) if stacking else 1
        self.vector_observation_space_size = sum(sensor.size for sensor in vectors) // stacks
        self.vector_observation_space_type = "continuous"
        self.camera_resolutions = [
            {"height": each.shape[1], "width": each.shape[2], "blackAndWhite": each.shape[0] == 1}
            for each in spec.sensors
            if each.is_image
        ]
        self.number_visual_observations = len(self.camera_resolutions)
        self.vector_action_space_type = "continuous" if spec.continuous_actions else "discrete"
        sizes = [spec.continuous_actions] if spec.continuous_actions else spec.discrete_branches
        self.vector_action_space_size = sizes[0] if len(sizes) == 1 else list(sizes)

    def __str__(self) -> str:
        return "\n".join(f"{name}: {value}" for name, value in vars(self).items())


@dataclass(frozen=True)
class BrainInfo:
    """A done agent has its last reward and, if it is deciding again, its next first observation."""

    agents: list[int]
    vector_observations: np.ndarray  # [agents, values]
    visual_observations: list[np.ndarray]  # per camera [agents, height, width, channels], 0 to 1
    rewards: list[float]
    local_done: list[bool]
    max_reached: list[bool]


class UnityEnvironment(PoolAdapter):
    def __init__(
        self,
        file_name: str | os.PathLike[str] | None = None,
        worker_id: int = 0,
        base_port: int | None = None,
        curriculum: None = None,
        seed: int = 0,
        docker_training: bool = False,
        no_graphics: bool = False,
        *,
        side_channels: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        """Free ports make ``worker_id`` needless, and Xvfb is used wherever there is no display."""
        if curriculum is not None:
            raise InputError("A curriculum file is not read. Pass its values to reset, as config.")
        caller = Caller([file_name, options], OWN_PHRASES)
        super().__init__(caller)
        overrides = {"base_port": base_port and base_port + worker_id}
        overrides |= options.pop("overrides", {})
        with caller:
            settings = adapter_settings(file_name or "editor", overrides, seed=seed, **options)
        warn_of_time_limit(settings)
        if settings.kind == "gym" or settings.worker_count > 1:
            raise InputError(
                "UnityEnvironment runs one Unity player. For several, or for a Gymnasium "
                "environment, use UnityVectorEnv."
            )
        if settings.kind == "build" and (no_graphics or settings.engine.graphics is None):
            engine = settings.engine.model_copy(update={"graphics": not no_graphics})
            settings = settings.model_copy(update={"engine": engine})
        channels = SideChannelRouter(side_channels)
        self.global_done = False
        self.brains: dict[str, BrainParameters] = {}
        self._engine = settings.engine
        with self._pools.in_use():
            pool = self._pools.open(settings, channels=channels)
        assert isinstance(pool, UnityPool)
        self._pool = pool
        self._agents: dict[str, list[int]] = {}  # the keys in the last result, in its order
        self._batches: dict[str, Steps] = {}  # of the message that is unanswered
        self.reset()
        channels.is_opening = True  # the script's first reset is still to come

    @property
    def brain_names(self) -> list[str]:
        return list(self.brains)

    @property
    def number_brains(self) -> int:
        return len(self.brains)

    external_brain_names = brain_names
    number_external_brains = number_brains

    def reset(
        self, train_mode: bool = True, config: Mapping[str, Any] | None = None
    ) -> dict[str, BrainInfo]:
        self._pool.set_parameters(to_samplers(config or {}))
        self._pool.set_engine(
            self._engine.model_copy(update={} if train_mode else NORMAL_SPEED | WINDOW)
        )
        with self._pools.in_use():
            self._pool.reset()
            return self._receive(is_first=True)

    def step(self, vector_action: Any = None) -> dict[str, BrainInfo]:
        """One action for each agent in the last result; by brain, if there are several."""
        given = {} if vector_action is None else vector_action
        if not isinstance(given, Mapping) and len(self.brains) == 1:
            given = {self.brain_names[0]: given}
        if not isinstance(given, Mapping) or given.keys() - self.brains.keys():
            raise InputError(f"Give step a dictionary of actions, by brain: {self.brain_names}.")
        answers = {
            name: idle_actions(self._pool.specs[name], steps.forbidden[~steps.ended])
            for name, steps in self._batches.items()
        }
        for name in given.keys() & answers.keys():
            steps, keys = self._batches[name], self._agents[name]
            spec = self._pool.specs[name]
            chosen = to_actions(_flattened(given[name]), len(keys), spec, name)
            rows = {key: row for row, key in enumerate(keys)}
            deciding = [rows[key] for key in steps.keys[~steps.ended].tolist()]
            answers[name] = chosen[np.array(deciding, int)]
            self._masks.enforce(answers[name], steps.forbidden[~steps.ended], spec, name)
        with self._pools.in_use():
            self._pool.send(answers)
            return self._receive(is_first=False)

    def _receive(self, is_first: bool) -> dict[str, BrainInfo]:
        """Until some agent decides. Today's builds send endings in messages of their own."""
        slots: dict[str, dict[int, AgentSlot]] = {name: {} for name in self.brains}
        self.global_done = False
        while True:
            self._batches = self._pool.recv()
            self.global_done |= self._pool.scene_ended
            for name, steps in self._batches.items():
                own = slots.setdefault(name, {})
                rewards = (steps.rewards + steps.group_rewards).tolist()
                for row, key in enumerate(steps.keys.tolist()):
                    if not (is_first and steps.ended[row]):
                        slot = own.setdefault(key, AgentSlot(name, key, is_open=True))
                        # Its rewards add up, but none of a new episode goes to the one that ended.
                        counts = not is_first and slot.final is None
                        slot.add_entry(steps, row, rewards[row] if counts else 0.0)
            if any(steps.decision_count for steps in self._batches.values()):
                break
            self._pool.send({})
        was_relaunched = bool(self._pool.take_lost_workers()) and not is_first

        infos = {}
        for name, own in slots.items():
            spec = self._pool.specs[name]
            if name not in self.brains:
                self.brains[name] = BrainParameters(name, spec)
            # An ending comes ahead of the decisions, but its agent must keep its place.
            agents = sorted(own.values(), key=lambda slot: (not slot.is_open, slot.row))
            self._agents[name] = [slot.key for slot in agents]
            infos[name] = _brain_info(spec, agents, was_relaunched)
        return infos


def _flattened(actions: Any) -> Any:
    """``unityagents`` looks only at the number of values, and scripts rely on that."""
    with contextlib.suppress(TypeError, ValueError):
        return np.asarray(actions, float).ravel()
    return actions


def _brain_info(spec: Spec, agents: list[AgentSlot], was_relaunched: bool) -> BrainInfo:
    """A relaunch has cut every episode short."""
    keys = [each.key for each in agents]
    vectors, images = [np.empty((len(keys), 0))], []
    for index, sensor in enumerate(spec.sensors):
        values = np.array([each.observations[index] for each in agents], float)
        if sensor.is_image:
            pixels = values.reshape(len(keys), *sensor.shape).transpose(0, 2, 3, 1)
            images.append(pixels / 255 if sensor.dtype == "uint8" else pixels)
        else:
            vectors.append(values.reshape(len(keys), sensor.size))
    return BrainInfo(
        agents=key_ids(np.array(keys, np.int64)).tolist(),
        vector_observations=np.hstack(vectors),
        visual_observations=images,
        rewards=[each.reward for each in agents],
        local_done=[was_relaunched or each.final is not None for each in agents],
        max_reached=[was_relaunched or each.truncated for each in agents],
    )

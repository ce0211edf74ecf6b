"""Agents in fixed slots, with all players stepped as one, as vector environments need."""

import os
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from unity_rl.adapters.pool import (
    MaskEnforcer,
    OpenPools,
    adapter_settings,
    send_parameters,
    to_actions,
    to_samplers,
)
from unity_rl.errors import WITHOUT_RESUME, Caller, InputError
from unity_rl.pools.base import EnvPool, teams_of
from unity_rl.rollout.exploration import idle_actions
from unity_rl.settings.parameters import Sampler
from unity_rl.types import Actions, Spec, Steps
from unity_rl.unity.side_channels import SideChannelRouter

# A behaviour that has not decided by then is not in the scene.
_MOST_OPENING_MESSAGES = 1000


class Spaces:
    """Sensors other than images are joined into one vector. Several parts make a ``Dict``."""

    def __init__(self, spec: Spec, uint8_images: bool) -> None:
        self._spec = spec
        self._uint8_images = uint8_images
        sensors = spec.sensors
        self._vectors = [index for index, each in enumerate(sensors) if not each.is_image]
        images = [index for index, each in enumerate(sensors) if each.is_image]
        self._images = {f"image_{number}": index for number, index in enumerate(images)}

        parts: dict[str, spaces.Space[Any]] = {}
        for name, index in self._images.items():
            shape, is_camera = sensors[index].shape, sensors[index].dtype == "uint8"
            if is_camera and uint8_images:
                parts[name] = spaces.Box(0, 255, shape, np.uint8)
            else:  # an uncompressed grid can hold any values
                low, high = (0.0, 1.0) if is_camera else (-np.inf, np.inf)
                parts[name] = spaces.Box(low, high, shape)
        size = sum(sensors[index].size for index in self._vectors)
        if size or not parts:
            parts["vector"] = spaces.Box(-np.inf, np.inf, (size,))
        self._has_vector = "vector" in parts
        self.observation = _one_or_all(parts, spaces.Dict)

        kinds: dict[str, spaces.Space[Any]] = {}
        if spec.continuous_actions:
            kinds["continuous"] = spaces.Box(-1, 1, (spec.continuous_actions,))
        if len(branches := spec.discrete_branches) == 1:
            kinds["discrete"] = spaces.Discrete(branches[0])
        elif branches:
            kinds["discrete"] = spaces.MultiDiscrete(list(branches))
        self.action = _one_or_all(kinds, spaces.Dict)

    def observe(self, agents: Sequence[Sequence[np.ndarray]]) -> Any:
        """From each agent's sensors, to a batch."""
        sensors = [np.stack(values) for values in zip(*agents, strict=True)]
        parts = {name: sensors[index] for name, index in self._images.items()}
        for name, images in parts.items():
            if images.dtype == np.uint8 and not self._uint8_images:
                parts[name] = images.astype(np.float32) / 255
        if self._has_vector:
            flat = [sensors[index].reshape(len(agents), -1) for index in self._vectors]
            parts["vector"] = np.hstack([np.empty((len(agents), 0), np.float32), *flat])
        return _one_or_all(parts, dict)

    def observe_one(self, sensors: Sequence[np.ndarray]) -> Any:
        batch = self.observe([sensors])
        if isinstance(batch, dict):
            return {key: each[0] for key, each in batch.items()}
        return batch[0]

    def mask_info(self, forbidden: np.ndarray) -> dict[str, Any]:
        """One agent's mask, in the form that ``action_space.sample`` takes. 1 allows."""
        if not self._spec.discrete_branches:
            return {}
        branches = np.split((~forbidden).astype(np.int8), self._spec.branch_starts[1:])
        mask = branches[0] if len(branches) == 1 else tuple(branches)
        is_hybrid = self._spec.continuous_actions
        return {"action_mask": {"continuous": None, "discrete": mask} if is_hybrid else mask}


def _one_or_all(parts: dict[str, Any], gather: Any) -> Any:
    return next(iter(parts.values())) if len(parts) == 1 else gather(parts)


@dataclass(eq=False)
class AgentSlot:
    """Held by one agent, or by the next to appear once that one's episode has ended."""

    behavior: str
    key: int
    max_steps: int | None = None  # of an episode
    one_episode: bool = False  # for each reset
    row: int = 0  # of its latest entry, in that entry's batch
    observations: list[np.ndarray] = field(default_factory=list)  # per sensor
    forbidden: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    is_open: bool = False  # an episode is under way
    is_idle: bool = False  # until the next reset it takes idle actions, and is not waited for
    length: int = 0  # of that episode, in decisions
    # Of the last step:
    reward: float = 0.0  # its own and its group's
    final: list[np.ndarray] | None = None  # the last observations, if its episode ended
    final_forbidden: np.ndarray | None = None  # and the mask that goes with them
    truncated: bool = False

    @property
    def outcome(self) -> tuple[list[np.ndarray], np.ndarray]:
        """The observations and mask that its last action led to, not those of a new episode."""
        if self.final is None or self.final_forbidden is None:
            return self.observations, self.forbidden
        return self.final, self.final_forbidden

    def add_entry(self, steps: Steps, row: int, reward: float) -> None:
        """A step can span several messages, since Unity sends an ending as soon as it happens."""
        self.row, self.observations = row, [sensor[row] for sensor in steps.observations]
        if self.is_open:  # an episode's first reward was not earned by any action
            self.reward += reward
        if steps.ended[row]:
            has_mask = steps.has_final_mask is not None and steps.has_final_mask[row]
            self.end(bool(steps.truncated[row]), steps.forbidden[row] if has_mask else None)
            return
        self.forbidden = steps.forbidden[row]
        self.length = self.length + 1 if self.is_open else 0
        if self.length == self.max_steps:  # it goes on from here, in a new episode
            self.end(truncated=True)
            self.length = 0
        self.is_open = not self.is_idle

    def end(self, truncated: bool, forbidden: np.ndarray | None = None) -> None:
        """At its latest observations. With no final mask, the last one holds."""
        if self.is_open and self.final is None:
            self.final, self.truncated = self.observations, truncated
            self.final_forbidden = self.forbidden if forbidden is None else forbidden
            self.is_idle = self.one_episode
        self.is_open = False


@dataclass(eq=False)
class AgentSlots:
    """The slots of one player. Agents of behaviours other than ``behaviors`` take idle actions."""

    pool: EnvPool
    behaviors: Collection[str] | None
    one_episode: bool
    masks: MaskEnforcer
    max_episode_steps: int | None

    def __post_init__(self) -> None:
        self.slots: list[AgentSlot] = []
        self.relaunches = 0  # after a failure, or for graphics
        self._is_beginning = True
        self._asked: dict[str, tuple[np.ndarray, list[AgentSlot | None]]] = {}  # with their masks

    def reset(self) -> None:
        self.pool.reset()
        self._is_beginning = True
        for slot in self.slots:
            slot.is_open, slot.is_idle, slot.final = False, False, None

    def step(self, actions: Mapping[str, tuple[Actions, Mapping[AgentSlot, int]]]) -> None:
        """For each behaviour, a batch of actions and the row of each slot in it."""
        for slot in self.slots:
            slot.reward, slot.final, slot.truncated = 0.0, None, False
        self._answer(actions)

    def receive(self) -> bool:
        """Take one message. Returns whether the step is over; if not, the player goes on."""
        batches = self.pool.recv()
        if self.pool.take_lost_workers():
            self.relaunches += 1
            for slot in self.slots:
                slot.end(truncated=True)
        self._asked = {name: self._read(name, steps) for name, steps in batches.items()}
        deciding = {slot for _, slots in self._asked.values() for slot in slots if slot}
        awaited = [slot for slot in self.slots if not slot.is_idle]
        if self.slots and deciding.issuperset(awaited):
            self._is_beginning = False
            return True
        if not deciding.isdisjoint(awaited):
            missing = Counter(slot.behavior for slot in awaited if slot not in deciding)
            name, count = missing.most_common(1)[0]
            raise _not_in_lockstep(f"{count} of '{name}' did not decide when the others did")
        self._answer({})
        return False

    def _read(self, name: str, steps: Steps) -> tuple[np.ndarray, list[AgentSlot | None]]:
        forbidden = steps.forbidden[~steps.ended]
        if self.behaviors is not None and name not in self.behaviors:
            return forbidden, [None] * len(forbidden)
        keys, ended = steps.keys.tolist(), steps.ended.tolist()
        deciding = {key for key, is_ending in zip(keys, ended, strict=True) if not is_ending}
        if self._is_beginning and not any(slot.behavior == name for slot in self.slots):
            limits = self.max_episode_steps, self.one_episode
            self.slots += (AgentSlot(name, key, *limits) for key in sorted(deciding))
        slot_of = {slot.key: slot for slot in self.slots if slot.behavior == name}
        rewards = (steps.rewards + steps.group_rewards).tolist()
        asking: list[AgentSlot | None] = []
        for row, key in enumerate(keys):
            slot = slot_of.get(key)
            if not ended[row]:
                slot = slot or self._give_free_slot(name, key, slot_of, deciding)
                asking.append(slot)
            elif slot:
                asking = [None if each is slot else each for each in asking]
            if slot:
                slot.add_entry(steps, row, rewards[row])
        return forbidden, asking

    def _give_free_slot(
        self, name: str, key: int, slot_of: dict[int, AgentSlot], deciding: set[int]
    ) -> AgentSlot:
        for slot in self.slots:
            if slot.behavior == name and not slot.is_open and slot.key not in deciding:
                del slot_of[slot.key]
                slot.key, slot_of[key] = key, slot
                return slot
        raise _not_in_lockstep(
            f"another agent of '{name}' has joined those that were there at first"
        )

    def _answer(self, chosen: Mapping[str, tuple[Actions, Mapping[AgentSlot, int]]]) -> None:
        answers = {}
        for name, (forbidden, slots) in self._asked.items():
            answers[name] = idle_actions(self.pool.specs[name], forbidden)
            if name in chosen:
                actions, rows = chosen[name]
                pairs = [(at, rows[slot]) for at, slot in enumerate(slots) if slot and slot in rows]
                places, sources = np.array(pairs, int).reshape(-1, 2).T
                answers[name][places] = actions[sources]
                self.masks.enforce(answers[name], forbidden, self.pool.specs[name], name)
        self.pool.send(answers)


def _not_in_lockstep(reason: str) -> InputError:
    return InputError(
        f"The scene's agents cannot be put in lockstep: {reason}. This adapter needs a fixed set "
        "of agents that decide together. Give them one decision period, or use "
        "unity_rl.adapters.Pool, which takes agents as they come."
    )


class Lockstep:
    """All the players, behind the Gymnasium, Stable-Baselines3 and PettingZoo adapters."""

    def __init__(
        self,
        env: str | os.PathLike[str],
        one_episode: bool = False,
        *,
        behavior: str | None = None,
        num_envs: int | None = None,
        env_args: Sequence[str] | None = None,
        seed: int | None = None,
        timeout_wait: float | None = None,
        overrides: Mapping[str, Any] | None = None,
        side_channels: Sequence[Any] = (),
        uint8_images: bool = True,
    ) -> None:
        self._caller = Caller([env, env_args, overrides], WITHOUT_RESUME)
        named = {"num_envs": num_envs, "env_args": env_args, "timeout_wait": timeout_wait}
        with self._caller:
            self._settings = adapter_settings(env, overrides, seed=seed, **named)
        self._channels = SideChannelRouter(side_channels)
        self._behaviors = None if behavior is None else [behavior]
        self._one_episode = one_episode
        self._masks = MaskEnforcer()
        self._samplers: dict[str, Sampler] = {}
        self._stepping: list[AgentSlots] = []
        self._launch()
        self._channels.is_opening = True  # the user's first reset is still to come
        self._behavior_of_slots = [slot.behavior for slot in self.slots]
        self.specs: dict[str, Spec] = {
            slot.behavior: player.pool.specs[slot.behavior]
            for player in self._players
            for slot in player.slots
        }
        self.spaces = {name: Spaces(spec, uint8_images) for name, spec in self.specs.items()}

    @property
    def slots(self) -> list[AgentSlot]:
        return [slot for player in self._players for slot in player.slots]

    @property
    def teams(self) -> list[int]:
        """The Team Id of each slot."""
        return [
            int(teams_of(player.pool, slot.behavior, np.array([slot.key]))[0])
            for player in self._players
            for slot in player.slots
        ]

    def only_behavior(self) -> str:
        if len(self.specs) > 1:
            self.close()
            raise InputError(
                f"The scene has the behaviours {', '.join(map(repr, self.specs))}. Choose one "
                "with behavior=, or use UnityParallelEnv."
            )
        return self._behavior_of_slots[0]

    def reset(self, seed: int | None = None) -> None:
        """A player takes its seed as it starts, so a seed launches them all again."""
        with self._pools.in_use():
            if seed is not None and self._settings.kind != "editor":
                self.close()
                self._settings = self._settings.model_copy(update={"seed": int(seed) % 2**31})
                self._launch()
            else:
                self._begin()
        if [slot.behavior for slot in self.slots] != self._behavior_of_slots:
            raise _not_in_lockstep("after a reset there are other agents than before")

    def send(self, actions: Mapping[str, tuple[Any, Sequence[AgentSlot | None]]]) -> None:
        """For each behaviour, a batch of actions and the slots that they are for, or None.

        A slot with no action acts idly, and a player with none at all is not stepped.
        """
        chosen = {
            name: (
                to_actions(batch, len(slots), self.specs[name], name),
                {slot: row for row, slot in enumerate(slots) if slot},
            )
            for name, (batch, slots) in actions.items()
        }
        acting = {slot for _, rows in chosen.values() for slot in rows}
        self._stepping = [player for player in self._players if not acting.isdisjoint(player.slots)]
        with self._pools.in_use():
            for player in self._stepping:
                player.step(chosen)

    def wait(self) -> None:
        deadline = time.monotonic() + self._settings.timeout_wait
        with self._pools.in_use():
            while self._stepping:
                if time.monotonic() > deadline:
                    raise _not_in_lockstep("some have left, or not decided within timeout_wait")
                relaunches = self._relaunches()
                self._stepping = [player for player in self._stepping if not player.receive()]
                if self._relaunches() > relaunches:  # that time was not the agents'
                    deadline = time.monotonic() + self._settings.timeout_wait

    def allowed(self) -> np.ndarray:
        """[slots, sum of branches] bool"""
        return ~np.stack([slot.forbidden for slot in self.slots])

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        self._samplers |= to_samplers(parameters)
        send_parameters([each.pool for each in self._players], self._settings, self._samplers)

    def close(self) -> None:
        self._pools.close()

    def _relaunches(self) -> int:
        return sum(player.relaunches for player in self._players)

    def _launch(self) -> None:
        """Each player has a pool of its own, so that one can go on while another is held."""
        self._pools, self._players = OpenPools(self._caller), []
        alone = self._settings.model_copy(update={"num_envs": 1})
        limit = alone.max_episode_steps
        try:
            with self._pools.in_use():
                for worker in range(self._settings.worker_count):
                    pool = self._pools.open(alone, channels=self._channels, first_worker=worker)
                    pool.set_parameters(self._samplers)
                    self._players.append(
                        AgentSlots(pool, self._behaviors, self._one_episode, self._masks, limit)
                    )
                self._begin()
        except BaseException:
            self.close()
            raise

    def _begin(self) -> None:
        self._stepping = []
        for player in self._players:
            player.reset()
        waiting = self._players
        for _ in range(_MOST_OPENING_MESSAGES):
            if not (waiting := [player for player in waiting if not player.receive()]):
                return
        raise InputError(
            f"No agent of {self._behaviors or 'any behaviour'} asked for a decision. The scene has "
            f"{list(waiting[0].pool.specs)}. Give behavior= one of those names, or leave it out."
        )

"""A build as a PettingZoo ``ParallelEnv``."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pettingzoo import ParallelEnv

from unity_rl.adapters.gym import batch_of
from unity_rl.adapters.lockstep import AgentSlot, Lockstep, Spaces
from unity_rl.errors import InputError

logger = logging.getLogger(__name__)


class UnityParallelEnv(ParallelEnv):
    """Every agent of every behaviour. One whose episode has ended is idle until the next reset."""

    def __init__(self, env: str | os.PathLike[str], **options: Any) -> None:
        self.metadata = {"name": "unity", "render_modes": []}
        self.render_mode = None
        self._lockstep = Lockstep(env, True, **options)
        counts: Counter[str] = Counter()
        self._spaces: dict[str, Spaces] = {}
        for slot in self._lockstep.slots:
            name = f"{slot.behavior}_{counts[slot.behavior]}"
            self._spaces[name] = self._lockstep.spaces[slot.behavior]
            counts[slot.behavior] += 1
        self.possible_agents = list(self._spaces)
        self.teams = dict(zip(self.possible_agents, self._lockstep.teams, strict=True))
        self.agents: list[str] = []

    def observation_space(self, agent: str) -> Any:
        return self._spaces[agent].observation

    def action_space(self, agent: str) -> Any:
        return self._spaces[agent].action

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if options:  # PettingZoo requires that any be accepted
            logger.warning("reset's options have no effect. Call set_parameters.")
        self._lockstep.reset(seed)
        self.agents = list(self.possible_agents)
        return self._observe(self._live_slots())

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        slots = self._live_slots()
        if missing := slots.keys() - actions.keys():
            raise InputError(f"Every live agent needs an action, and {min(missing)} has none.")
        batches = {}
        for behavior in {slot.behavior for slot in slots.values()}:
            own = {name: slot for name, slot in slots.items() if slot.behavior == behavior}
            batches[behavior] = batch_of([actions[name] for name in own]), list(own.values())
        if slots:
            self._lockstep.send(batches)
            self._lockstep.wait()
        self.agents = [name for name, slot in slots.items() if not slot.is_idle]
        observations, infos = self._observe(slots)
        return (
            observations,
            {name: slot.reward for name, slot in slots.items()},
            {name: slot.is_idle and not slot.truncated for name, slot in slots.items()},
            {name: slot.truncated for name, slot in slots.items()},
            infos,
        )

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        self._lockstep.set_parameters(parameters)

    def render(self) -> None:
        """The player draws its own window."""

    def close(self) -> None:
        self._lockstep.close()

    def _live_slots(self) -> dict[str, AgentSlot]:
        slots = dict(zip(self.possible_agents, self._lockstep.slots, strict=True))
        return {name: slots[name] for name in self.agents}

    def _observe(self, slots: dict[str, AgentSlot]) -> tuple[dict[str, Any], dict[str, Any]]:
        observations, infos = {}, {}
        for name, slot in slots.items():
            seen, forbidden = slot.outcome
            observations[name] = self._spaces[name].observe_one(seen)
            infos[name] = self._spaces[name].mask_info(forbidden)
        return observations, infos

"""The seats of several players, stepped as one."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unity_rl.adapters.checking import to_actions, to_samplers
from unity_rl.adapters.masking import MaskEnforcer
from unity_rl.adapters.opening import Pools, adapter_settings
from unity_rl.adapters.seats import Seat, Table, not_in_lockstep
from unity_rl.adapters.spaces import Spaces
from unity_rl.bridge.channels import Switchboard
from unity_rl.errors import InputError
from unity_rl.settings.parameters import Sampler
from unity_rl.steps import Spec

# A behaviour that has not decided by then is not in the scene.
_MOST_OPENING_MESSAGES = 1000

logger = logging.getLogger(__name__)


class Lockstep:
    def __init__(
        self,
        env: str | os.PathLike[str],
        rests: bool = False,
        *,
        behavior: str | None = None,
        num_envs: int | None = None,
        env_args: Sequence[str] | None = None,
        seed: int | None = None,
        overrides: Mapping[str, Any] | None = None,
        side_channels: Sequence[Any] = (),
        uint8_images: bool = True,
    ) -> None:
        self._settings = adapter_settings(
            env, overrides, num_envs=num_envs, env_args=env_args, seed=seed
        )
        self._channels = Switchboard(side_channels)
        self._behaviors = None if behavior is None else [behavior]
        self._rests = rests
        self._masks = MaskEnforcer()
        self._samplers: dict[str, Sampler] = {}
        self._stepping: list[Table] = []
        self._launch()
        self._channels.is_opening = True  # the user's first reset is still to come
        self._behavior_of_seats = [seat.behavior for seat in self.seats]
        self.specs: dict[str, Spec] = {
            seat.behavior: table.pool.specs[seat.behavior]
            for table in self._tables
            for seat in table.seats
        }
        self.spaces = {name: Spaces(spec, uint8_images) for name, spec in self.specs.items()}

    @property
    def seats(self) -> list[Seat]:
        return [seat for table in self._tables for seat in table.seats]

    def only_behavior(self) -> str:
        if len(self.specs) > 1:
            self.close()
            raise InputError(
                f"The scene has the behaviours {', '.join(map(repr, self.specs))}. Choose one "
                "with behavior=, or use UnityParallelEnv."
            )
        return self._behavior_of_seats[0]

    def reset(self, seed: int | None = None) -> None:
        """A player takes its seed as it starts, so a seed launches them all again."""
        with self._pools.in_use():
            if seed is not None and self._settings.kind != "editor":
                self.close()
                self._settings = self._settings.model_copy(update={"seed": int(seed) % 2**31})
                self._launch()
            else:
                self._begin()
        if [seat.behavior for seat in self.seats] != self._behavior_of_seats:
            raise not_in_lockstep("after a reset there are other agents than before")

    def send(self, actions: Mapping[str, tuple[Any, Sequence[Seat | None]]]) -> None:
        """For each behaviour, a batch of actions and the seats that they are for, or None.

        A seat with no action acts idly, and a player with none at all is not stepped.
        """
        chosen = {
            name: (
                to_actions(batch, len(seats), self.specs[name], name),
                {seat: row for row, seat in enumerate(seats) if seat},
            )
            for name, (batch, seats) in actions.items()
        }
        acting = {seat for _, rows in chosen.values() for seat in rows}
        self._stepping = [table for table in self._tables if not acting.isdisjoint(table.seats)]
        with self._pools.in_use():
            for table in self._stepping:
                table.step(chosen)

    def wait(self) -> None:
        deadline = time.monotonic() + self._settings.timeout_wait
        with self._pools.in_use():
            while self._stepping:
                if time.monotonic() > deadline:
                    raise not_in_lockstep("some have left, or not decided within timeout_wait")
                relaunches = self._relaunches()
                self._stepping = [table for table in self._stepping if not table.listen()]
                if self._relaunches() > relaunches:  # that time was not the agents'
                    deadline = time.monotonic() + self._settings.timeout_wait

    def allowed(self) -> np.ndarray:
        """[seats, sum of branches] bool"""
        return ~np.stack([seat.forbidden for seat in self.seats])

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        self._samplers |= to_samplers(parameters)
        waits = [table.pool.set_parameters(self._samplers) for table in self._tables]
        if any(waits):
            logger.warning("This build takes new parameters only when you call reset.")

    def close(self) -> None:
        self._pools.close()

    def _relaunches(self) -> int:
        return sum(table.relaunches for table in self._tables)

    def _launch(self) -> None:
        """Each player has a pool of its own, so that one can go on while another is held."""
        self._pools, self._tables = Pools(), []
        alone = self._settings.model_copy(update={"num_envs": 1})
        limit = alone.max_episode_steps
        try:
            with self._pools.in_use():
                for worker in range(self._settings.worker_count):
                    pool = self._pools.open(alone, channels=self._channels, first_worker=worker)
                    pool.set_parameters(self._samplers)
                    self._tables.append(
                        Table(pool, self._behaviors, self._rests, self._masks, limit)
                    )
                self._begin()
        except BaseException:
            self.close()
            raise

    def _begin(self) -> None:
        self._stepping = []
        for table in self._tables:
            table.reset()
        waiting = self._tables
        for _ in range(_MOST_OPENING_MESSAGES):
            if not (waiting := [table for table in waiting if not table.listen()]):
                return
        raise InputError(
            f"No agent of {self._behaviors or 'any behaviour'} asked for a decision. The scene has "
            f"{list(waiting[0].pool.specs)}."
        )

"""The player's side of the ML-Agents protocol, version 1.5.0, for any scene."""

import logging
from collections.abc import Mapping

import grpc
import numpy as np
from mlagents_envs.communicator_objects.command_pb2 import RESET

from . import legacy, messages
from .connection import Connection, Exchange, modern_exchange, read_actions, refuse_other_behaviors
from .launch import argument_parser, at_least_one, serve
from .scene import Masking, Scene
from .settings import Parameters, seeded_generator

log = logging.getLogger(__name__)


class Player:
    """Runs a scene in the order of Unity's Academy: decide, act, end episodes, simulate."""

    def __init__(self, scene_type: type[Scene], agents: int, exchange: Exchange) -> None:
        self._scene_type = scene_type
        self._behavior = scene_type.behavior
        self._parameters = Parameters(self._behavior.parameters)
        self._connection = Connection(exchange, self._parameters)
        self._agents = np.arange(agents)
        self._scene_ticks = 0
        self._episode_ticks = np.zeros(agents, dtype=int)
        width = self._behavior.continuous_actions + len(self._behavior.discrete_branches)
        self._actions = np.zeros((agents, width))
        self._forbidden: np.ndarray | None = None  # as of the last decision
        self._rewards = np.zeros(agents)  # earned since each agent's previous entry
        self._outgoing = messages.status_only(messages.OK)

    def run(self) -> None:
        """Play until the trainer closes the session, which raises ``Closed``."""
        self._start(self._connection.handshake())
        while True:
            self._tick()

    def _start(self, seed: int) -> None:
        self._scene = self._scene_type(len(self._agents), seeded_generator(seed), self._parameters)
        self._masks = self._scene.forbidden if isinstance(self._scene, Masking) else None
        self._reset_scene()
        behavior = self._behavior
        messages.add_brain_parameters(
            self._outgoing, behavior.name, behavior.continuous_actions, behavior.discrete_branches
        )

    def _tick(self) -> None:
        deciding = self._scene_ticks % self._behavior.decision_period == 0
        self._scene_ticks += 1
        self._episode_ticks += 1
        if deciding:
            self._forbidden = self._masks() if self._masks else None
            self._queue_entries(self._agents)
        if self._outgoing.HasField("unity_output"):
            self._send_entries(deciding)
        if outcome := self._scene.act(self._actions):
            self._rewards[:] = outcome.rewards
            self._end_episodes(outcome.ended, truncated=False)
        self._end_episodes(self._episode_ticks >= self._behavior.max_step, truncated=True)
        self._rewards += self._scene.simulate()

    def _end_episodes(self, ending: np.ndarray, truncated: bool) -> None:
        (agents,) = ending.nonzero()
        if agents.size:
            # The final observation is taken now, and leaves with the next tick's message.
            self._queue_entries(agents, done=True, truncated=truncated)
            self._begin_episodes(agents)

    def _queue_entries(
        self, agents: np.ndarray, done: bool = False, truncated: bool = False
    ) -> None:
        messages.add_entries(
            self._outgoing,
            self._behavior,
            agents.tolist(),
            self._scene.observe(),
            self._rewards,
            self._forbidden,
            done,
            truncated,
        )
        self._rewards[agents] = 0.0

    def _send_entries(self, deciding: bool) -> None:
        step_input = self._connection.step(self._outgoing)
        self._outgoing = messages.status_only(messages.OK)
        if step_input.command == RESET:
            self._reset_scene()
        elif deciding:
            behavior = self._behavior
            refuse_other_behaviors(step_input, [behavior.name])
            self._actions[:] = read_actions(
                step_input,
                behavior.name,
                len(self._agents),
                behavior.continuous_actions,
                behavior.discrete_branches,
                self._forbidden,
            )

    def _reset_scene(self) -> None:
        self._scene_ticks = 0
        self._begin_episodes(self._agents)

    def _begin_episodes(self, agents: np.ndarray) -> None:
        self._episode_ticks[agents] = 0
        self._actions[agents] = 0.0
        self._scene.reset(agents)


def main(
    scene_type: type[Scene], default_agents: int, faults: Mapping[str, type[Scene]] = {}
) -> int:
    """Run a scene as a Unity build would be run, and return the exit status."""
    parser = argument_parser(scene_type.__doc__)
    legacy_help = "speak API-4, as Udacity's builds do; --port alone implies it"
    parser.add_argument("--legacy", action="store_true", help=legacy_help)
    parser.add_argument(
        "--agents", type=at_least_one, default=default_agents, help="default: %(default)s"
    )
    if faults:
        parser.add_argument("--fault", choices=faults, help="break the game in this way")
    arguments = parser.parse_args()
    scene_type = faults.get(getattr(arguments, "fault", ""), scene_type)

    def run(channel: grpc.Channel) -> None:
        log.info("agents: %d", arguments.agents)
        if arguments.legacy or arguments.mlagents_port is None:
            call = channel.unary_unary(legacy.EXCHANGE_METHOD)
            legacy.LegacyPlayer(scene_type, arguments.agents, call).run()
        else:
            Player(scene_type, arguments.agents, modern_exchange(channel)).run()

    return serve(parser, arguments, scene_type.behavior.name, run)

"""The player's side of the ML-Agents protocol, version 1.5.0, for any scene."""

import argparse
import logging
import sys
from collections.abc import Callable
from pathlib import Path

import grpc
import numpy as np
from mlagents_envs.communicator_objects.command_pb2 import QUIT, RESET
from mlagents_envs.communicator_objects.unity_input_pb2 import UnityInputProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_rl_input_pb2 import UnityRLInputProto

from . import legacy, messages
from .messages import ProtocolError
from .scene import Masking, Scene
from .settings import Parameters, read_side_channels, seeded_generator

EXCHANGE_METHOD = "/communicator_objects.UnityToExternalProto/Exchange"

Exchange = Callable[[UnityMessageProto], UnityMessageProto]

log = logging.getLogger(__name__)


class _Closed(Exception):
    """The trainer ended the session in good order."""


class Player:
    """Runs a scene in the order of Unity's Academy: decide, act, end episodes, simulate."""

    def __init__(self, scene_type: type[Scene], agents: int, exchange: Exchange) -> None:
        self._scene_type = scene_type
        self._behavior = scene_type.behavior
        self._exchange = exchange
        self._parameters = Parameters(self._behavior.parameters)
        self._agents = np.arange(agents)
        self._scene_ticks = 0
        self._episode_ticks = np.zeros(agents, dtype=int)
        width = self._behavior.continuous_actions + len(self._behavior.discrete_branches)
        self._actions = np.zeros((agents, width))
        self._forbidden: np.ndarray | None = None  # as of the last decision
        self._rewards = np.zeros(agents)  # earned since each agent's previous entry
        self._outgoing = messages.status_only(messages.OK)

    def run(self) -> None:
        """Play until the trainer closes the session."""
        try:
            self._handshake()
            while True:
                self._tick()
        except _Closed as reason:
            log.info("closed by %s", reason)

    def _handshake(self) -> None:
        reply = self._call(messages.greeting())
        if not reply.HasField("rl_initialization_input"):
            raise ProtocolError("the trainer's first reply has no initialization input")
        seed = reply.rl_initialization_input.seed
        log.info("seed: %d", seed)
        if (areas := reply.rl_initialization_input.num_areas) > 1:
            log.info("asked for %d areas, which only --agents changes here", areas)
        self._step_input(messages.status_only(messages.OK))
        self._scene = self._scene_type(len(self._agents), seeded_generator(seed), self._parameters)
        self._masks = self._scene.forbidden if isinstance(self._scene, Masking) else None
        self._reset_scene()
        messages.add_brain_parameters(self._outgoing, self._behavior)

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
        step_input = self._step_input(self._outgoing)
        self._outgoing = messages.status_only(messages.OK)
        if step_input.command == RESET:
            self._reset_scene()
        elif deciding:
            self._actions[:] = self._read_actions(step_input)

    def _read_actions(self, step_input: UnityRLInputProto) -> np.ndarray:
        name = self._behavior.name
        if unknown := set(step_input.agent_actions) - {name}:
            raise ProtocolError(f"got actions for {sorted(unknown)}, but the behaviour is {name}")
        sent = step_input.agent_actions[name].value
        rows = [action.continuous_actions[:] + action.discrete_actions[:] for action in sent]
        if not rows:
            return np.zeros_like(self._actions)
        agents, size = self._actions.shape
        if len(rows) != agents or any(len(row) != size for row in rows):
            raise ProtocolError(
                f"expected {agents} actions of {size} values, "
                f"got {len(rows)} of {sorted({len(row) for row in rows})}"
            )
        actions = np.array(rows)
        if np.isnan(actions).any():
            raise ProtocolError("got an action that is not a number")
        if self._forbidden is not None:
            # Unity would carry on. A stand-in exists to show a trainer's mistakes.
            starts = np.cumsum([0, *self._behavior.discrete_branches[:-1]])
            chosen = starts + actions[:, self._behavior.continuous_actions :].astype(int)
            if np.take_along_axis(self._forbidden, chosen, axis=1).any():
                raise ProtocolError("got an action that its mask forbids")
        return actions

    def _reset_scene(self) -> None:
        self._scene_ticks = 0
        self._begin_episodes(self._agents)

    def _begin_episodes(self, agents: np.ndarray) -> None:
        self._episode_ticks[agents] = 0
        self._actions[agents] = 0.0
        self._scene.reset(agents)

    def _step_input(self, message: UnityMessageProto) -> UnityRLInputProto:
        reply = self._call(message)
        if not reply.HasField("rl_input"):
            raise ProtocolError("the trainer's reply has no rl_input")
        read_side_channels(reply.rl_input.side_channel, self._parameters)
        if reply.rl_input.command == QUIT:
            raise _Closed("QUIT")
        return reply.rl_input

    def _call(self, message: UnityMessageProto) -> UnityInputProto:
        reply = self._exchange(message)
        if reply.header.status != messages.OK:
            raise _Closed(f"status {reply.header.status}")
        return reply.unity_input


def main(scene_type: type[Scene], default_agents: int) -> int:
    """Run a scene as a Unity build would be run, and return the exit status."""
    parser = _argument_parser(scene_type, default_agents)
    arguments = parser.parse_args()
    port = arguments.mlagents_port or arguments.port
    if port is None:
        parser.error("give the trainer's port as --mlagents-port")
    if arguments.agents < 1:
        parser.error(f"--agents must be at least 1, not {arguments.agents}")
    try:
        _start_log(arguments.logFile)
    except OSError as error:
        parser.error(f"cannot write the log file: {error}")
    log.info("stand-in for %s, not Unity", scene_type.behavior.name)
    log.info("agents: %d", arguments.agents)

    # gRPC would otherwise send even loopback traffic to the proxy named in http_proxy.
    options = [("grpc.enable_http_proxy", 0)]
    address = f"127.0.0.1:{port}"
    with grpc.insecure_channel(address, options) as channel:
        try:
            if arguments.legacy or arguments.mlagents_port is None:
                call = channel.unary_unary(legacy.EXCHANGE_METHOD)
                legacy.LegacyPlayer(scene_type, arguments.agents, call).run()
            else:
                coding = UnityMessageProto.SerializeToString, UnityMessageProto.FromString
                exchange = channel.unary_unary(EXCHANGE_METHOD, *coding)
                Player(scene_type, arguments.agents, exchange).run()
        except grpc.RpcError as error:
            log.error("no trainer at %s: %s", address, error.details())
            return 1
        except ProtocolError as error:
            log.error("protocol error: %s", error)
            return 1
        except KeyboardInterrupt:
            log.info("interrupted")
            return 130
        except Exception:
            log.exception("crashed")
            return 1
    return 0


def _argument_parser(scene_type: type[Scene], default_agents: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"{scene_type.__name__} stand-in", description=scene_type.__doc__, allow_abbrev=False
    )
    parser.add_argument("--mlagents-port", type=int, help="the trainer's port")
    parser.add_argument("--port", type=int, help="the same; given alone, it implies --legacy")
    parser.add_argument("--legacy", action="store_true", help="speak API-4, as Udacity's builds do")
    parser.add_argument("--agents", type=int, default=default_agents, help="default: %(default)s")
    parser.add_argument("-logFile", metavar="PATH", help="default, or '-': standard output")
    parser.add_argument("-nographics", action="store_true", help="accepted; has no effect")
    parser.add_argument("-batchmode", action="store_true", help="accepted; has no effect")
    return parser


def _start_log(path: str | None) -> None:
    handler: logging.Handler
    if path is None or path == "-":
        handler = logging.StreamHandler(sys.stdout)
    else:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, mode="w", encoding="utf-8")
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[handler])

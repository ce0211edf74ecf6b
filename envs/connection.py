"""A player's calls to its trainer in protocol 1.5.0, and the actions in the replies."""

import logging
from collections.abc import Callable, Sequence

import grpc
import numpy as np
from mlagents_envs.communicator_objects.command_pb2 import QUIT
from mlagents_envs.communicator_objects.unity_input_pb2 import UnityInputProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_rl_input_pb2 import UnityRLInputProto

from . import messages
from .messages import ProtocolError
from .settings import Parameters, read_side_channels

EXCHANGE_METHOD = "/communicator_objects.UnityToExternalProto/Exchange"

Exchange = Callable[[UnityMessageProto | bytes], UnityMessageProto]

log = logging.getLogger(__name__)


class Closed(Exception):
    """The trainer ended the session in good order."""


def modern_exchange(channel: grpc.Channel) -> Exchange:
    def serialize(message: UnityMessageProto | bytes) -> bytes:
        return message if isinstance(message, bytes) else message.SerializeToString()

    return channel.unary_unary(EXCHANGE_METHOD, serialize, UnityMessageProto.FromString)


class Connection:
    def __init__(self, exchange: Exchange, parameters: Parameters) -> None:
        self._exchange = exchange
        self._parameters = parameters

    def handshake(self) -> int:
        """Returns the seed."""
        reply = self._call(messages.greeting())
        if not reply.HasField("rl_initialization_input"):
            raise ProtocolError("the trainer's first reply has no initialization input")
        seed = reply.rl_initialization_input.seed
        log.info("seed: %d", seed)
        if (areas := reply.rl_initialization_input.num_areas) > 1:
            log.info("asked for %d areas, which only its own arguments change here", areas)
        self.step(messages.status_only(messages.OK))
        return seed

    def step(self, message: UnityMessageProto | bytes) -> UnityRLInputProto:
        reply = self._call(message)
        if not reply.HasField("rl_input"):
            raise ProtocolError("the trainer's reply has no rl_input")
        read_side_channels(reply.rl_input.side_channel, self._parameters)
        if reply.rl_input.command == QUIT:
            raise Closed("QUIT")
        return reply.rl_input

    def _call(self, message: UnityMessageProto | bytes) -> UnityInputProto:
        reply = self._exchange(message)
        if reply.header.status != messages.OK:
            raise Closed(f"status {reply.header.status}")
        return reply.unity_input


def refuse_other_behaviors(reply: UnityRLInputProto, names: Sequence[str]) -> None:
    if unknown := set(reply.agent_actions).difference(names):
        raise ProtocolError(f"got actions for {sorted(unknown)}, but there are only {names}")


def read_actions(
    reply: UnityRLInputProto,
    name: str,
    agents: int,
    continuous: int,
    branches: Sequence[int],
    forbidden: np.ndarray | None = None,
) -> np.ndarray:
    """[agents, continuous then discrete actions]. As in Unity, no actions at all mean zeros."""
    size, sent = continuous + len(branches), reply.agent_actions[name].value
    if not sent:
        return np.zeros((agents, size), int)
    if continuous:
        rows = [action.continuous_actions[:] + action.discrete_actions[:] for action in sent]
    else:
        rows = [action.discrete_actions[:] for action in sent]
    if len(rows) != agents or set(map(len, rows)) != {size}:
        raise ProtocolError(
            f"expected {agents} actions of {size} values for {name}, "
            f"got {len(rows)} of {sorted(set(map(len, rows)))}"
        )
    actions = np.array(rows)
    choices = actions[:, continuous:]
    # On so few values, Python's own min and max are quicker than NumPy's.
    by_branch = zip(choices.T.tolist(), branches, strict=True)
    in_range = all(min(chosen) >= 0 and max(chosen) < count for chosen, count in by_branch)
    if not in_range or (continuous and np.isnan(actions).any()):
        raise ProtocolError(f"got an action for {name} that is not a number, or is out of range")
    if forbidden is not None:
        # Unity would carry on. A stand-in exists to show a trainer's mistakes.
        columns = np.cumsum([0, *branches[:-1]]) + choices.astype(int)
        if np.take_along_axis(forbidden, columns, axis=1).any():
            raise ProtocolError("got an action that its mask forbids")
    return actions

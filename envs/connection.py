"""A player's calls to its trainer, in protocol 1.5.0."""

import logging
from collections.abc import Callable

import grpc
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

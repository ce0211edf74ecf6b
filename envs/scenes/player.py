"""The player's side of the protocol for an example scene."""

import logging
from collections.abc import Callable

import grpc
import numpy as np
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from .. import messages
from ..connection import Connection, Exchange, modern_exchange, read_actions, refuse_other_behaviors
from ..launch import argument_parser, at_least_one, serve
from ..settings import Parameters, seeded_generator
from .encoding import Encoder, picture_message
from .scene import ExampleScene

log = logging.getLogger(__name__)


def play(
    scene_type: type[ExampleScene], areas: int, exchange: Exchange, draws: bool = False
) -> None:
    """Play until the trainer closes the session, which raises ``Closed``."""
    parameters = Parameters(scene_type.parameter_names)
    connection = Connection(exchange, parameters)
    scene = scene_type(areas, seeded_generator(connection.handshake()), parameters)
    encoder = Encoder(scene)
    behaviors = np.array(encoder.behaviors)
    names = sorted(set(encoder.behaviors))
    take_pictures = _watch(scene) if draws else bytes

    batches = scene.advance()
    first = UnityMessageProto.FromString(encoder.message(batches, take_pictures()))
    for name in names:
        messages.add_brain_parameters(first, name, scene.continuous_actions, scene.branches)
    reply = connection.step(first)
    while True:
        if reply.command == RESET:
            scene.restart()
        elif not (asking := batches[-1]).done:
            refuse_other_behaviors(reply, names)
            for name in names:
                rows = behaviors[asking.agents] == name if len(names) > 1 else slice(None)
                agents = asking.agents[rows]
                forbidden = None if asking.forbidden is None else asking.forbidden[rows]
                actions = read_actions(
                    reply, name, len(agents), scene.continuous_actions, scene.branches, forbidden
                )
                scene.decide(agents, actions)
        batches = scene.advance()
        reply = connection.step(encoder.message(batches, take_pictures()))


def _watch(scene: ExampleScene) -> Callable[[], bytes]:
    """Returns what gives the pictures since its last call, as a message for the side channel."""
    draw, frame_rate = scene.top_view()
    pictures: list[np.ndarray] = []
    scene.watcher = lambda: pictures.append(draw())

    def take() -> bytes:
        message = picture_message(pictures, frame_rate) if pictures else b""
        pictures.clear()
        return message

    return take


def main(scene_type: type[ExampleScene]) -> int:
    """Run a scene as a Unity build would be run, and return the exit status."""
    parser = argument_parser(scene_type.__doc__)
    parser.add_argument(
        "--areas", type=at_least_one, default=scene_type.default_areas, help="default: %(default)s"
    )
    parser.add_argument("--pictures", action="store_true", help="send them for eval to show")
    arguments = parser.parse_args()

    def run(channel: grpc.Channel) -> None:
        log.info("areas: %d", arguments.areas)
        play(scene_type, arguments.areas, modern_exchange(channel), arguments.pictures)

    return serve(parser, arguments, scene_type.name, run)

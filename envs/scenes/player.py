"""The player's side of the protocol for an example scene."""

import logging
from collections.abc import Callable

import grpc
import numpy as np
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_rl_input_pb2 import UnityRLInputProto

from .. import messages
from ..connection import Connection, Exchange, modern_exchange
from ..launch import argument_parser, at_least_one, serve
from ..messages import ProtocolError
from ..settings import Parameters, seeded_generator
from .encoding import Encoder, picture_message
from .scene import Entries, ExampleScene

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
        elif not batches[-1].done:
            if unknown := set(reply.agent_actions).difference(names):
                raise ProtocolError(
                    f"got actions for {sorted(unknown)}, but there are only {names}"
                )
            for name in names:
                rows = behaviors[batches[-1].agents] == name if len(names) > 1 else slice(None)
                _decide(scene, batches[-1], rows, reply, name)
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


def _decide(
    scene: ExampleScene,
    asking: Entries,
    rows: np.ndarray | slice,
    reply: UnityRLInputProto,
    name: str,
) -> None:
    agents, continuous = asking.agents[rows], scene.continuous_actions
    size = continuous + len(scene.branches)
    sent = reply.agent_actions[name].value
    if not sent:
        return scene.decide(agents, np.zeros((len(agents), size)))
    if continuous:
        values = [action.continuous_actions[:] + action.discrete_actions[:] for action in sent]
    else:
        values = [action.discrete_actions[:] for action in sent]
    if len(values) != len(agents) or set(map(len, values)) != {size}:
        raise ProtocolError(f"expected {len(agents)} actions of {size} values for {name}")
    actions = np.array(values)
    choices = actions[:, continuous:]
    # On so few values, Python's own min and max are quicker than NumPy's.
    branches = zip(choices.T.tolist(), scene.branches, strict=True)
    in_range = all(min(chosen) >= 0 and max(chosen) < count for chosen, count in branches)
    if not in_range or (continuous and np.isnan(actions).any()):
        raise ProtocolError(f"got an action for {name} that is not a number, or is out of range")
    if asking.forbidden is not None:
        # Unity would carry on. A stand-in exists to show a trainer's mistakes.
        chosen = np.cumsum([0, *scene.branches[:-1]]) + choices.astype(int)
        if np.take_along_axis(asking.forbidden[rows], chosen, axis=1).any():
            raise ProtocolError("got an action that its mask forbids")
    scene.decide(agents, actions)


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

"""The player's side of the protocol for a game, which it plays in several areas at once."""

import argparse
import itertools
import weakref
from collections import defaultdict
from typing import Any

import grpc
from mlagents_envs.communicator_objects.command_pb2 import RESET

from . import messages
from .connection import Connection, Exchange, modern_exchange, read_actions
from .game import Agent, Entry, Game
from .launch import argument_parser, at_least_one, serve
from .settings import Parameters, seeded_generator

_GROUPS_PER_AREA = 8


class GamePlayer:
    def __init__(self, game: Game, areas: int, exchange: Exchange) -> None:
        self._game = game
        self._count = areas
        self._connection = Connection(exchange, Parameters(()))
        self._ids: weakref.WeakKeyDictionary[Agent, int] = weakref.WeakKeyDictionary()
        self._new_ids = itertools.count()
        self._branches: dict[str, tuple[int]] = {}  # of each behaviour that has been announced

    def run(self) -> None:
        """Play until the trainer closes the session, which raises ``Closed``."""
        random = seeded_generator(self._connection.handshake())
        self._areas = [self._game(random) for _ in range(self._count)]
        while True:
            self._episodes = [area() for area in self._areas]
            entries = [next(episode) for episode in self._episodes]
            while (choices := self._exchange(entries)) is not None:
                entries = list(map(self._advance, range(self._count), choices))

    def _advance(self, area: int, choices: list[int]) -> list[Entry]:
        try:
            return self._episodes[area].send(choices)
        except StopIteration as end:
            self._episodes[area] = self._areas[area]()
            return end.value + next(self._episodes[area])

    def _exchange(self, entries: list[list[Entry]]) -> list[list[int]] | None:
        """The choices for each area, or None for a reset."""
        message = messages.status_only(messages.OK)
        deciding: dict[str, list[tuple[int, int]]] = defaultdict(list)
        choices: list[list[int]] = [[] for _ in entries]
        for area, own in enumerate(entries):
            for entry in own:
                self._add_entry(message, entry, area)
                if not entry.done:
                    deciding[entry.agent.side.name].append((area, len(choices[area])))
                    choices[area].append(0)
        reply = self._connection.step(message)
        if reply.command == RESET:
            return None
        for name, places in deciding.items():
            actions = read_actions(reply, name, len(places), 0, self._branches[name])
            for (area, place), (choice,) in zip(places, actions.tolist(), strict=True):
                choices[area][place] = choice
        return choices

    def _add_entry(self, message: Any, entry: Entry, area: int) -> None:
        agent, side = entry.agent, entry.agent.side
        if side.name not in self._branches:
            self._branches[side.name] = (side.choices,)
            messages.add_brain_parameters(message, side.name, 0, self._branches[side.name])
        if agent not in self._ids:
            self._ids[agent] = next(self._new_ids)
        info = message.unity_output.rl_output.agentInfos[side.name].value.add()
        group = agent.group and area * _GROUPS_PER_AREA + agent.group
        messages.fill_entry(info, entry, self._ids[agent], group)


def game_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argument_parser(description)
    parser.add_argument("--areas", type=at_least_one, default=32, help="default: %(default)s")
    return parser


def play(game: Game, parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    """Run a game as a Unity build would be run, and return the exit status."""

    def run(channel: grpc.Channel) -> None:
        GamePlayer(game, arguments.areas, modern_exchange(channel)).run()

    return serve(parser, arguments, f"a game in {arguments.areas} areas", run)


def main(game: Game) -> int:
    parser = game_parser(game.__doc__)
    return play(game, parser, parser.parse_args())

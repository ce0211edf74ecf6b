"""The trainer's Ray actors: placing them on nodes, calling them, and replacing lost ones."""

import contextlib
import itertools
import logging
import math
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from unity_rl.distributed.connecting import LOCAL, Connection, room_on_nodes
from unity_rl.distributed.messages import ActorConfig, Report, Request, set_logs_aside, write_pieces
from unity_rl.distributed.processes import CLOSING_SECONDS
from unity_rl.errors import InputError, PlayerError, RunError, UnityRLError
from unity_rl.pools.base import Workers, count_restart, shared_state
from unity_rl.pools.opening import player_program
from unity_rl.rollout.collector import Controller
from unity_rl.settings.parameters import Sampler
from unity_rl.settings.run import RaySettings, RunSettings
from unity_rl.types import Spec, Statistic
from unity_rl.unity.process import make_log_folder
from unity_rl.unity.side_channels import Outbox, SideChannelRouter

logger = logging.getLogger(__name__)

_STARTING_SECONDS = 60.0  # for Python and torch
_SHIPPING_SECONDS_PER_PART = 30.0
_SEEDS_PER_ACTOR = 1_000_033  # apart from the seeds of its players' relaunches


@contextlib.contextmanager
def open_actor_group(
    address: str,
    settings: RunSettings,
    log_folder: Path,
    check_stop: Callable[[], None],
    channels: SideChannelRouter,
) -> Iterator[Workers]:
    if settings.kind == "editor":
        raise InputError("Ray launches players, so it cannot serve the Editor. Give --env a build.")
    if settings.env is None or settings.kind != "build" or address == LOCAL:
        player_program(settings)  # otherwise the build need only be on the nodes
    # One machine takes any number of players, as it does without Ray.
    cpus = math.ceil(settings.worker_count * settings.ray.cpus_per_player)
    with contextlib.closing(Connection(address, cpus, check_stop)) as connection:
        group = ActorGroup(connection, settings, log_folder, check_stop, channels)
        with contextlib.closing(group):
            yield group


@dataclass(eq=False)
class ActorHandle:
    """What the trainer knows of one actor. A replacement gets a new handle."""

    workers: range
    failures: list[float]  # the times at which earlier actors of these workers were lost
    number: int  # by which the driver knows it
    outbox: Outbox
    calls: deque[Any] = field(default_factory=deque)  # for each call under way, the caller's state
    has_answered: bool = False
    is_playing: bool = False
    silent_seconds: float = 0.0

    @property
    def is_scheduled(self) -> bool:
        """Whether Ray has found it CPUs. Of a replacement, that is not known until it answers."""
        return self.has_answered or not self.failures


class ActorGroup:
    """The ``Workers`` of a run on Ray."""

    def __init__(
        self,
        connection: Connection,
        settings: RunSettings,
        log_folder: Path,
        check_stop: Callable[[], None],
        channels: SideChannelRouter,
    ) -> None:
        self.specs: dict[str, Spec] = {}
        self.teams: dict[str, dict[int, int]] = {}
        self.actors: list[ActorHandle] = []
        self.statistics: list[Statistic] = []
        self.restarts = self.resets = self.parameter_changes = 0
        self.waited_seconds = 0.0
        self._connection = connection
        self._numbers = itertools.count()
        self._settings = settings
        self._log_folder = log_folder
        self._check_stop = check_stop
        self._channels = channels
        self._samplers: Mapping[str, Sampler] = {}
        self._last_messages: set[str] = set()
        self._seconds_without_players = 0.0
        self._placements = place(settings.worker_count, connection.free_cpus, settings.ray)
        here = connection.own_node
        self.process_count = sum(len(workers) for node, workers in self._placements if node == here)
        self._timeout = settings.timeout_wait + _STARTING_SECONDS
        self._shipping_seconds = _SHIPPING_SECONDS_PER_PART * connection.ship_build(settings)

    def start(self) -> None:
        if self._placements:
            make_log_folder(self._log_folder)
            actors, nodes = len(self._placements), len({each.node for each in self._placements})
            logger.info(
                "Ray runs the players in %s on %s. An actor is one of its worker processes.",
                f"{actors} actor{'s' * (actors > 1)}",
                f"{nodes} node{'s' * (nodes > 1)}",
            )
        for node, workers in self._placements:
            self.actors.append(self._create_actor(workers, [], node))
        self._placements = []

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> bool:
        self._samplers = {**self._samplers, **samplers}
        self.parameter_changes += 1
        return False  # an actor with legacy players resets them itself

    def publish(self, weights: Any) -> None:
        """For the requests that follow. The weights go into Ray's object store."""
        self._connection.send("publish", cloudpickle.dumps(weights))

    def submit(
        self,
        actor: ActorHandle,
        exchanges: int,
        controllers: Mapping[str, Controller],
        state: Any,
        learning_team: int | None,
    ) -> None:
        """``state`` comes back with the report."""
        frames = self._channels.take(actor.outbox)
        request = Request(
            exchanges, controllers, self._samplers, self.resets, frames, learning_team
        )
        self._connection.send("work", actor.number, cloudpickle.dumps(request))
        actor.calls.append(state)

    def receive(self) -> tuple[ActorHandle, Report, Any] | None:
        """The next report; or None after a moment's wait, or the loss of an actor."""
        started = time.perf_counter()
        result = self._connection.receive()
        actor = next((e for e in self.actors if result and e.number == result.actor), None)
        if actor is None:  # or it has been replaced since
            self._count_wait(time.perf_counter() - started)
            self._check_stop()
            return None
        state = actor.calls.popleft()
        if result.report is None:
            self._check_stop()  # the signal may have ended the actor too
            self._replace(actor, result.error, result.cause)
            return None
        actor.has_answered, actor.silent_seconds = True, 0.0
        self._count_wait(time.perf_counter() - started)
        report: Report = pickle.loads(result.report)
        self._record_logs_and_counts(report)
        if report.error and actor.failures and not actor.is_playing:
            self._replace(actor, str(report.error))  # the build has run, so blame the node
            return None
        if report.error:
            raise report.error
        actor.is_playing = report.is_playing
        self._add_specs(report.specs, actor)
        for name, teams in report.teams.items():
            self.teams.setdefault(name, {}).update(teams)
        self._channels.deliver(report.frames)
        return actor, report, state

    def close(self) -> None:
        """Closing the connection then kills the actors, whether or not they have answered."""
        actors, self.actors = [each for each in self.actors if each.is_scheduled], []
        awaited = {each.number: len(each.calls) + 1 for each in actors}
        for actor in actors:
            self._connection.send("close", actor.number)
        deadline = time.monotonic() + CLOSING_SECONDS
        with contextlib.suppress(UnityRLError):  # the cluster may be gone
            while any(awaited.values()) and time.monotonic() < deadline:
                if (result := self._connection.receive()) and result.actor in awaited:
                    awaited[result.actor] -= 1
                    if result.report:
                        self._record_logs_and_counts(pickle.loads(result.report))

    def _create_actor(self, workers: range, failures: list[float], node: str | None) -> ActorHandle:
        settings = self._settings
        seed = ((settings.seed or 0) + _SEEDS_PER_ACTOR * len(failures)) % 2**31
        own = settings.model_copy(update={"num_envs": len(workers), "seed": seed})
        cpus = len(workers) * settings.ray.cpus_per_player
        config = ActorConfig(own, workers.start, self._channels.for_actor(), str(self._log_folder))
        actor = ActorHandle(workers, failures, next(self._numbers), self._channels.connect())
        self._connection.send("create", actor.number, node, cpus, cloudpickle.dumps(config))
        return actor

    def _count_wait(self, seconds: float) -> None:
        """Only the trainer's waiting counts. A replacement may wait for room without limit."""
        self.waited_seconds += seconds
        seconds = min(seconds, 1.0)  # a laptop's sleep is not a timeout
        shipping = self._shipping_seconds
        for actor in list(self.actors):
            if actor.calls and actor.is_scheduled:
                actor.silent_seconds += seconds
            if actor.silent_seconds > self._timeout + shipping * (not actor.has_answered):
                self._replace(actor, f"it did not answer for {actor.silent_seconds:.0f} s")
        any_is_left = any(actor.is_scheduled for actor in self.actors)
        self._seconds_without_players = (
            0 if any_is_left else self._seconds_without_players + seconds
        )
        if self._seconds_without_players > self._timeout + shipping:
            raise RunError(
                "Every Ray actor that ran players is lost, and Ray has found no free CPUs for a "
                f"new one in {self._timeout:.0f} s. Bring the nodes back, then add --resume."
            )

    def _replace(self, actor: ActorHandle, error: str, cause: str = "") -> None:
        self._connection.send("kill", actor.number)
        self.actors.remove(actor)
        cause = cause or error.partition("\n")[0]
        who = f"The Ray actor that runs players {actor.workers[0]} to {actor.workers[-1]}"
        if not (actor.has_answered or actor.failures):
            raise RunError(
                f"{who} did not start: {error}\nCheck that every node has this release of "
                "unity-rl, and free CPUs."
            )
        loss = PlayerError(f"{who} was lost: {cause.rstrip('.')}.")
        count = count_restart(self._settings, actor.failures, loss)
        logger.warning("%s It will be replaced once a node has free CPUs (%s).", loss, count)
        if actor.is_playing:  # else Ray may have put it on the node that had just died
            set_logs_aside(self._log_folder, actor.workers)
            self.restarts += len(actor.workers)
        replacement = self._create_actor(actor.workers, [*actor.failures, time.monotonic()], None)
        self.actors.append(replacement)

    def _record_logs_and_counts(self, report: Report) -> None:
        write_pieces(self._log_folder, report.logs)
        self.restarts += report.restarts
        self.statistics += report.statistics
        for level, message, topic in report.messages:
            if topic:  # every actor finds the same cameras, and so does evaluation
                shared_state(self._channels).log_once(level, message, topic)
            elif message not in self._last_messages:
                logger.log(level, "%s", message)
        self._last_messages = {message for _, message, _ in report.messages} or self._last_messages

    def _add_specs(self, specs: Mapping[str, Spec], actor: ActorHandle) -> None:
        for name, spec in specs.items():
            if not (known := self.specs.setdefault(name, spec)).stores_like(spec):
                raise InputError(
                    f"Behaviour '{name}' has {known}, but in player {actor.workers[0]} it has "
                    f"{spec}. Put the same build on every node."
                )


class Placement(NamedTuple):
    node: str
    workers: range


def place(players: int, free_cpus: Mapping[str, float], settings: RaySettings) -> list[Placement]:
    """Each player goes to the node that has the most room left."""
    each = settings.cpus_per_player
    room = room_on_nodes(free_cpus, each)
    if sum(room.values()) < players:
        raise InputError(
            f"{players} players need {players * each:g} CPUs, and the cluster has "
            f"{sum(free_cpus.values()):g} free. Add nodes, lower --num-envs, or share CPUs with "
            f"--set ray.cpus_per_player={each / 2:g}."
        )
    counts = dict.fromkeys(room, 0)
    for _ in range(players):
        counts[max(room, key=lambda node: room[node] - counts[node])] += 1

    placements, first = [], 0
    for node, count in counts.items():
        actors = math.ceil(count / settings.players_per_actor)
        for number in range(actors):
            size = len(range(number, count, actors))
            placements.append(Placement(node, range(first, first + size)))
            first += size
    return placements

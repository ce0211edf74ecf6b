"""The actors through their lives: placing, hearing from, replacing and closing them."""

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

from unity_rl.distributed import messages as logs
from unity_rl.distributed.build_transfer import files_to_ship
from unity_rl.distributed.connecting import CLOSING_SECONDS, LOCAL, Connection
from unity_rl.distributed.messages import Assignment, Orders, Report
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


class Placement(NamedTuple):
    node: str
    workers: range


def place(players: int, free_cpus: Mapping[str, float], settings: RaySettings) -> list[Placement]:
    """Each player goes to the node that has the most room left."""
    each = settings.cpus_per_player
    room = {node: math.floor(cpus / each + 1e-6) for node, cpus in free_cpus.items()}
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


_STARTING_SECONDS = 60.0  # for Python and torch
_SHIPPING_SECONDS_PER_PART = 30.0
_SEEDS_PER_ACTOR = 1_000_033  # apart from the seeds of its players' relaunches


@dataclass(eq=False)
class Member:
    """One life of one actor."""

    workers: range
    failures: list[float]  # the times at which its forerunners were lost
    number: int  # by which the driver knows it
    outbox: Outbox
    calls: deque[Any] = field(default_factory=deque)  # the caller's note on each
    has_answered: bool = False
    is_playing: bool = False
    silent_seconds: float = 0.0

    @property
    def has_room(self) -> bool:
        """Not known of a replacement until it answers."""
        return self.has_answered or not self.failures


class ActorGroup:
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
        self.members: list[Member] = []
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
        self._said: set[str] = set()
        self._seconds_without_players = 0.0
        self._placements = place(settings.worker_count, connection.free_cpus, settings.ray)
        here = connection.own_node
        self.process_count = sum(len(workers) for node, workers in self._placements if node == here)
        self._patience = settings.timeout_wait + _STARTING_SECONDS
        self._shipping_seconds = 0.0
        if settings.ray.ship_build and settings.kind == "build":
            results = Path(settings.results_dir).absolute()
            connection.send("ship", *files_to_ship(str(settings.env), results))
            self._shipping_seconds = _SHIPPING_SECONDS_PER_PART * connection.wait_for_reply()

    def start(self) -> None:
        if self._placements:
            make_log_folder(self._log_folder)
            nodes = len({each.node for each in self._placements})
            logger.info("Ray: %d actors on %d nodes.", len(self._placements), nodes)
        for node, workers in self._placements:
            self.members.append(self._hire(workers, [], node))
        self._placements = []

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> bool:
        self._samplers = {**self._samplers, **samplers}
        self.parameter_changes += 1
        return False  # an actor with legacy players resets them itself

    def publish(self, weights: Any) -> None:
        """For the orders that follow. They go into Ray's object store."""
        self._connection.send("publish", cloudpickle.dumps(weights))

    def order(
        self,
        member: Member,
        exchanges: int,
        controllers: Mapping[str, Controller],
        note: Any,
        learning_team: int | None,
    ) -> None:
        """``note`` comes back with the report."""
        frames = self._channels.take(member.outbox)
        orders = Orders(exchanges, controllers, self._samplers, self.resets, frames, learning_team)
        self._connection.send("work", member.number, cloudpickle.dumps(orders))
        member.calls.append(note)

    def hear(self) -> tuple[Member, Report, Any] | None:
        """The next report; or None after a moment's wait, or the loss of an actor."""
        started = time.monotonic()
        answer = self._connection.receive()
        member = next((e for e in self.members if answer and e.number == answer.actor), None)
        if member is None:  # or it has been replaced since
            self._count_wait(time.monotonic() - started)
            self._check_stop()
            return None
        note = member.calls.popleft()
        if answer.report is None:
            self._check_stop()  # the signal may have ended the actor too
            self._replace(member, answer.error, answer.cause)
            return None
        member.has_answered, member.silent_seconds = True, 0.0
        self._count_wait(time.monotonic() - started)
        report: Report = pickle.loads(answer.report)
        self._take_news(report)
        if report.error and member.failures and not member.is_playing:
            self._replace(member, str(report.error))  # the build has run, so blame the node
            return None
        if report.error:
            raise report.error
        member.is_playing = report.is_playing
        self._add_specs(report.specs, member)
        for name, teams in report.teams.items():
            self.teams.setdefault(name, {}).update(teams)
        self._channels.deliver(report.frames)
        return member, report, note

    def close(self) -> None:
        """Closing the connection then kills the actors, whether or not they have answered."""
        members, self.members = [each for each in self.members if each.has_room], []
        awaited = {each.number: len(each.calls) + 1 for each in members}
        for member in members:
            self._connection.send("close", member.number)
        deadline = time.monotonic() + CLOSING_SECONDS
        with contextlib.suppress(UnityRLError):  # the cluster may be gone
            while any(awaited.values()) and time.monotonic() < deadline:
                if (answer := self._connection.receive()) and answer.actor in awaited:
                    awaited[answer.actor] -= 1
                    if answer.report:
                        self._take_news(pickle.loads(answer.report))

    def _hire(self, workers: range, failures: list[float], node: str | None) -> Member:
        settings = self._settings
        seed = ((settings.seed or 0) + _SEEDS_PER_ACTOR * len(failures)) % 2**31
        own = settings.model_copy(update={"num_envs": len(workers), "seed": seed})
        cpus = len(workers) * settings.ray.cpus_per_player
        assignment = Assignment(
            own, workers.start, self._channels.for_actor(), str(self._log_folder)
        )
        member = Member(workers, failures, next(self._numbers), self._channels.connect())
        self._connection.send("create", member.number, node, cpus, cloudpickle.dumps(assignment))
        return member

    def _count_wait(self, seconds: float) -> None:
        """Only the learner's waiting counts. A replacement may wait for room without limit."""
        self.waited_seconds += seconds
        seconds = min(seconds, 1.0)  # a laptop's sleep is not the cluster's silence
        shipping = self._shipping_seconds
        for member in list(self.members):
            if member.calls and member.has_room:
                member.silent_seconds += seconds
            if member.silent_seconds > self._patience + shipping * (not member.has_answered):
                self._replace(member, f"it was silent for {member.silent_seconds:.0f} s")
        any_is_left = any(member.has_room for member in self.members)
        self._seconds_without_players = (
            0 if any_is_left else self._seconds_without_players + seconds
        )
        if self._seconds_without_players > self._patience + shipping:
            raise RunError(
                f"Every actor is lost, and none has found room in {self._patience:.0f} s. Bring "
                "the nodes back, then add --resume."
            )

    def _replace(self, member: Member, error: str, cause: str = "") -> None:
        self._connection.send("kill", member.number)
        self.members.remove(member)
        cause = cause or error.partition("\n")[0]
        who = f"The actor of players {member.workers[0]} to {member.workers[-1]}"
        if not (member.has_answered or member.failures):
            raise RunError(
                f"{who} did not start: {error}\nCheck that every node has this release of "
                "unity-rl, and free CPUs."
            )
        loss = PlayerError(f"{who} was lost: {cause.rstrip('.')}.")
        count = count_restart(self._settings, member.failures, loss)
        logger.warning("%s It is replaced once there is room (%s).", loss, count)
        if member.is_playing:  # else Ray may have put it on the node that had just died
            logs.set_aside(self._log_folder, member.workers)
            self.restarts += len(member.workers)
        successor = self._hire(member.workers, [*member.failures, time.monotonic()], None)
        self.members.append(successor)

    def _take_news(self, report: Report) -> None:
        logs.write_pieces(self._log_folder, report.logs)
        self.restarts += report.restarts
        self.statistics += report.statistics
        for level, message, topic in report.messages:
            if topic:  # every actor finds the same cameras, and so does evaluation
                shared_state(self._channels).log_once(level, message, topic)
            elif message not in self._said:
                logger.log(level, "%s", message)
        self._said = {message for _, message, _ in report.messages} or self._said

    def _add_specs(self, specs: Mapping[str, Spec], member: Member) -> None:
        for name, spec in specs.items():
            if not (known := self.specs.setdefault(name, spec)).stores_like(spec):
                raise InputError(
                    f"Behaviour '{name}' has {known}, but in player {member.workers[0]} it has "
                    f"{spec}. Put the same build on every node."
                )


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
        crew = ActorGroup(connection, settings, log_folder, check_stop, channels)
        with contextlib.closing(crew):
            yield crew

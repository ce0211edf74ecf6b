"""The actors through their lives: placing, hearing from, replacing and closing them."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from unity_rl.bridge.channels import Outbox, Switchboard
from unity_rl.cluster import logs
from unity_rl.cluster.actor import Actor, Assignment
from unity_rl.cluster.mail import Orders, Report
from unity_rl.cluster.parcels import pack
from unity_rl.cluster.placing import place
from unity_rl.errors import InputError, PlayerError, RunError
from unity_rl.experience.collector import Controller
from unity_rl.pools.quota import count_restart
from unity_rl.settings.parameters import Sampler
from unity_rl.settings.run import RunSettings
from unity_rl.steps import Spec, Statistic

_POLL_SECONDS = 0.1
_CLOSING_SECONDS = 15.0
_STARTING_SECONDS = 60.0  # for Python and torch
_SHIPPING_SECONDS_PER_PART = 30.0
_SEEDS_PER_ACTOR = 1_000_033  # apart from the seeds of its players' relaunches
# Ray would kill an actor's guardian, and not the game beneath a launcher script.
_SPARE_CHILDREN = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Member:
    """One life of one actor."""

    workers: range
    failures: list[float]  # the times at which its forerunners were lost
    handle: Any
    outbox: Outbox
    calls: deque[tuple[Any, Any]] = field(default_factory=deque)  # each with the caller's note
    has_answered: bool = False
    is_playing: bool = False
    silent_seconds: float = 0.0

    @property
    def has_room(self) -> bool:
        """Not known of a replacement until it answers."""
        return self.has_answered or not self.failures


class Crew:
    def __init__(
        self,
        settings: RunSettings,
        log_folder: Path,
        check_stop: Callable[[], None],
        channels: Switchboard,
    ) -> None:
        self.specs: dict[str, Spec] = {}
        self.teams: dict[str, dict[int, int]] = {}
        self.members: list[Member] = []
        self.statistics: list[Statistic] = []
        self.restarts = self.resets = self.parameter_changes = 0
        self.waited_seconds = 0.0
        self._settings = settings
        self._log_folder = log_folder
        self._check_stop = check_stop
        self._channels = channels
        self._samplers: Mapping[str, Sampler] = {}
        self._said: set[str] = set()
        self._seconds_without_players = 0.0
        free = {node: each.get("CPU", 0) for node, each in available_resources_per_node().items()}
        self._placements = place(settings.worker_count, free, settings.ray)
        here = ray.get_runtime_context().get_node_id()
        self.process_count = sum(len(workers) for node, workers in self._placements if node == here)
        self._parcel = None
        self._patience = settings.timeout_wait + _STARTING_SECONDS
        if settings.ray.ship_build and settings.kind == "build":
            self._parcel = pack(str(settings.env), Path(settings.results_dir).absolute())

    def start(self) -> None:
        if self._placements:
            self._log_folder.mkdir(parents=True, exist_ok=True)
            nodes = len({each.node for each in self._placements})
            logger.info("Ray: %d actors on %d nodes.", len(self._placements), nodes)
        for node, workers in self._placements:
            self.members.append(self._hire(workers, [], NodeAffinitySchedulingStrategy(node, True)))
        self._placements = []

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> bool:
        self._samplers = {**self._samplers, **samplers}
        self.parameter_changes += 1
        return False  # an actor with legacy players resets them itself

    def order(
        self,
        member: Member,
        exchanges: int,
        controllers: Mapping[str, Controller],
        weights: Any,
        note: Any,
        learning_team: int | None,
    ) -> None:
        """``weights`` is a reference into the object store. ``note`` comes back with the report."""
        frames = self._channels.take(member.outbox)
        orders = Orders(exchanges, controllers, self._samplers, self.resets, frames, learning_team)
        member.calls.append((member.handle.work.remote(orders, weights), note))

    def hear(self) -> tuple[Member, Report, Any] | None:
        """The next report, in turn; or None after a moment's wait, or the loss of an actor."""
        busy = {member.calls[0][0]: member for member in self.members if member.calls}
        started = time.monotonic()
        done, _ = ray.wait(list(busy), timeout=_POLL_SECONDS)
        if not done:
            self._count_wait(time.monotonic() - started)
            self._check_stop()
            return None
        member = busy[done[0]]
        reference, note = member.calls.popleft()
        self.members.append(self.members.pop(self.members.index(member)))
        try:
            report = ray.get(reference, timeout=self._patience)
        except RayError as error:
            self._replace(member, error)
            return None
        member.has_answered, member.silent_seconds = True, 0.0
        self._count_wait(time.monotonic() - started)
        self._take_news(report)
        if report.error and member.failures and not member.is_playing:
            self._replace(member, report.error)  # the build has run, so blame the node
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
        members, self.members = self.members, []
        with contextlib.suppress(RayError):
            for report in _results(
                [each.handle.close.remote() for each in members if each.has_room]
            ):
                self._take_news(report)
            for member in members:  # the guardian of one that did not close ends its players
                ray.kill(member.handle)
            if self._parcel and members:
                _on_every_node(self._parcel.discard)

    def _hire(self, workers: range, failures: list[float], strategy: Any) -> Member:
        settings = self._settings
        seed = ((settings.seed or 0) + _SEEDS_PER_ACTOR * len(failures)) % 2**31
        own = settings.model_copy(update={"num_envs": len(workers), "seed": seed})
        cpus = len(workers) * settings.ray.cpus_per_player
        options = {
            "num_cpus": cpus,
            "scheduling_strategy": strategy,
            "runtime_env": _SPARE_CHILDREN,
        }
        relay, log_folder = self._channels.relay(), str(self._log_folder)
        assignment = Assignment(own, workers.start, self._parcel, relay, log_folder)
        handle = ray.remote(**options)(Actor).remote(assignment)
        return Member(workers, failures, handle, self._channels.connect())

    def _count_wait(self, seconds: float) -> None:
        """Only the learner's waiting counts. A replacement may wait for room without limit."""
        self.waited_seconds += seconds
        seconds = min(seconds, 1.0)  # a laptop's sleep is not the cluster's silence
        shipping = _SHIPPING_SECONDS_PER_PART * len(self._parcel.parts) if self._parcel else 0
        for member in list(self.members):
            if member.calls and member.has_room:
                member.silent_seconds += seconds
            if member.silent_seconds > self._patience + shipping * (not member.has_answered):
                silence = RunError(f"it was silent for {member.silent_seconds:.0f} s")
                self._replace(member, silence)
        any_is_left = any(member.has_room for member in self.members)
        self._seconds_without_players = (
            0 if any_is_left else self._seconds_without_players + seconds
        )
        if self._seconds_without_players > self._patience + shipping:
            raise RunError(
                f"Every actor is lost, and none has found room in {self._patience:.0f} s. Bring "
                "the nodes back, then add --resume."
            )

    def _replace(self, member: Member, error: Exception) -> None:
        ray.kill(member.handle)
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
        cause = lines[-1] if isinstance(error, RayTaskError) else lines[0]
        who = f"The actor of players {member.workers[0]} to {member.workers[-1]}"
        if not (member.has_answered or member.failures):
            raise RunError(
                f"{who} did not start: {error}\nCheck that every node has this release of "
                "unity-rl, and free CPUs."
            ) from error
        loss = PlayerError(f"{who} was lost: {cause.rstrip('.')}.")
        count = count_restart(self._settings, member.failures, loss)
        logger.warning("%s It is replaced once there is room (%s).", loss, count)
        if member.is_playing:  # else Ray may have put it on the node that had just died
            logs.set_aside(self._log_folder, member.workers)
            self.restarts += len(member.workers)
        successor = self._hire(member.workers, [*member.failures, time.monotonic()], "SPREAD")
        self.members[self.members.index(member)] = successor

    def _take_news(self, report: Report) -> None:
        logs.write_pieces(self._log_folder, report.logs)
        self.restarts += report.restarts
        self.statistics += report.statistics
        for level, message in report.messages:
            if message not in self._said:  # every actor finds the same cameras
                logger.log(level, "%s", message)
        self._said = {message for _, message in report.messages} or self._said

    def _add_specs(self, specs: Mapping[str, Spec], member: Member) -> None:
        for name, spec in specs.items():
            if not (known := self.specs.setdefault(name, spec)).stores_like(spec):
                raise InputError(
                    f"Behaviour '{name}' has {known}, but in player {member.workers[0]} it has "
                    f"{spec}. Put the same build on every node."
                )


def _on_every_node(function: Callable[[], None]) -> None:
    task = ray.remote(num_cpus=0)(lambda: function())
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
    _results([task.options(scheduling_strategy=each).remote() for each in places])


def _results(references: list[Any]) -> list[Any]:
    """Of those calls that succeed in time."""
    done, _ = ray.wait(references, num_returns=len(references), timeout=_CLOSING_SECONDS)
    results = []
    for reference in done:
        with contextlib.suppress(RayError):
            results.append(ray.get(reference, timeout=_CLOSING_SECONDS))
    return results

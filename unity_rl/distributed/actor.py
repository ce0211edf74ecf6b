"""What runs on a node: a few players, and the same collector as on a single machine."""

import contextlib
import logging
import pickle
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import cloudpickle
from ray.util import get_node_ip_address

from unity_rl._version import __version__
from unity_rl.distributed.build_transfer import BuildArchive
from unity_rl.distributed.messages import Assignment, LogReader, Orders, Report
from unity_rl.errors import InputError, UnityRLError
from unity_rl.pools.base import EnvPool
from unity_rl.pools.opening import open_pool, player_program
from unity_rl.rollout.collector import Collector, Controller, Experience, TeamSplitter, behavior_of
from unity_rl.types import Steps
from unity_rl.unity.watchdog import Watchdog

if TYPE_CHECKING:
    from unity_rl.distributed.messages import Weights

# A call ends early after this long, so that slow players still report and can be stopped.
LONGEST_CALL_SECONDS = 2.0


class _OutOfTime(Exception):
    """The players are silent, and the call is due to end."""


class _Notebook(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[tuple[int, str, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append((record.levelno, record.getMessage(), getattr(record, "topic", "")))


class Actor:
    """Its messages to and from the learner are pickled, so the driver need not read them."""

    def __init__(self, assignment: bytes, parcel: BuildArchive | None) -> None:
        self._assignment: Assignment = pickle.loads(assignment)
        self._parcel = parcel
        self._folder = Path(tempfile.mkdtemp(prefix="unity-rl-"))
        self._watchdog = Watchdog(self._folder)
        self._logs = LogReader(self._folder)
        self._notebook = _Notebook()
        logger = logging.getLogger("unity_rl")
        logger.addHandler(self._notebook)
        logger.setLevel(logging.INFO)
        self._pool: EnvPool | None = None
        self._controllers: dict[str, Controller] = {}
        self._unanswered: dict[str, Steps] | None = None
        self._resets = self._restarts = 0
        self._deadline = 0.0

    def work(self, orders: bytes, weights: bytes) -> bytes:
        return cloudpickle.dumps(self._work(pickle.loads(orders), weights))

    def close(self) -> bytes:
        if self._pool:
            self._pool.close()
        report = self._with_news(Report(), is_last=True)
        self._watchdog.close()
        return cloudpickle.dumps(report)

    def _work(self, orders: Orders, weights: bytes) -> Report:
        """It stops early at a behaviour that it has no controller for, and reports its spec."""
        report = Report()
        parts: dict[str, list[Experience]] = defaultdict(list)
        try:
            self._assignment.relay.post(orders.frames)
            pool = self._pool or self._open(orders)
            self._deadline = time.monotonic() + LONGEST_CALL_SECONDS
            with contextlib.suppress(_OutOfTime):
                self._follow(pool, orders, pickle.loads(weights))
                self._collect(pool, orders.exchanges, report, parts)
            report.specs, report.statistics = pool.specs, pool.take_statistics()
            report.teams, report.is_playing = pool.teams, bool(pool.specs)
        except UnityRLError as error:
            error.args = (self._as_the_learner_sees_it(str(error)),)
            report.error = error
        report.experience = {name: Experience.concatenate(each) for name, each in parts.items()}
        return self._with_news(report)

    def _with_news(self, report: Report, is_last: bool = False) -> Report:
        restarts = self._pool.restarts if self._pool else 0
        report.restarts, self._restarts = restarts - self._restarts, restarts
        report.logs, report.frames = (
            self._logs.read(is_last),
            self._assignment.relay.take_received(),
        )
        messages, self._notebook.messages = self._notebook.messages, []
        report.messages = [
            (level, self._as_the_learner_sees_it(text), topic) for level, text, topic in messages
        ]
        return report

    def _as_the_learner_sees_it(self, message: str) -> str:
        return message.replace(str(self._folder), self._assignment.log_folder)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTime

    def _open(self, orders: Orders) -> EnvPool:
        assignment, settings = self._assignment, self._assignment.settings
        if assignment.version != __version__:
            raise InputError(
                f"The node {get_node_ip_address()} has unity-rl {__version__}, and the trainer "
                f"has {assignment.version}. Install the same release on every node."
            )
        if self._parcel:
            settings = settings.model_copy(update={"env": str(self._parcel.unpack())})
        try:
            player_program(settings)
        except InputError as error:
            raise InputError(
                f"On the node {get_node_ip_address()}: {error}\nPut the build at that path on "
                "every node, or have it sent there with --set ray.ship_build=true."
            ) from error
        self._pool = pool = open_pool(
            settings,
            self._folder,
            self._check_time,
            channels=assignment.relay,
            first_worker=assignment.first_worker,
        )
        self._sides = TeamSplitter(pool, settings.plays_itself)
        self._collector = Collector(
            pool,
            lambda name, _: self._controllers[name],
            settings.max_episode_steps,
            settings.noise_free_index,
            self._sides if settings.has_self_play else None,
        )
        self._resets, self._samplers = orders.resets, orders.samplers
        pool.set_parameters(orders.samplers)
        self._collector.reset()

        import torch  # while the players start

        torch.set_num_threads(1)
        torch.manual_seed((settings.seed or 0) + assignment.first_worker + 1)
        return pool

    def _follow(self, pool: EnvPool, orders: Orders, weights: "Mapping[str, Weights]") -> None:
        from unity_rl.distributed.messages import load_weights

        self._controllers |= orders.controllers
        self._sides.chosen_team = orders.learning_team
        for name in weights.keys() & self._controllers.keys():
            load_weights(self._controllers[name], weights[name])
        needs_reset = False
        if orders.samplers != self._samplers:
            needs_reset = pool.set_parameters(orders.samplers)
            self._collector.note_new_lesson()
        if needs_reset or orders.resets != self._resets:
            self._collector.reset()
            self._unanswered = None
        self._resets, self._samplers = orders.resets, orders.samplers

    def _collect(
        self, pool: EnvPool, exchanges: int, report: Report, parts: dict[str, list[Experience]]
    ) -> None:
        while True:
            if self._unanswered is None:
                self._unanswered = pool.recv()
            if not exchanges or self._unanswered.keys() - self._controllers.keys():
                break
            batches, self._unanswered = self._unanswered, None
            for name, experience in self._collector.collect(batches).items():
                if name != behavior_of(name):  # of opponents, only the count of steps matters
                    nothing, waiting = experience.transitions[:0], experience.open_episodes
                    experience = Experience(experience.steps, nothing, [], [], waiting)
                parts[name].append(experience)
            report.exchanges += 1
            if report.exchanges == exchanges:
                break
            self._check_time()

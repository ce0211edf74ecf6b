"""What runs on a node: a few players, and the same collector as on a single machine."""

import contextlib
import logging
import os
import pickle
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import cloudpickle
from ray.util import get_node_ip_address

from unity_rl._version import __version__
from unity_rl.distributed.build_transfer import BuildArchive
from unity_rl.distributed.messages import (
    ActorConfig,
    LogReader,
    Report,
    Request,
    Weights,
    load_weights,
)
from unity_rl.errors import InputError, UnityRLError
from unity_rl.pools.base import EnvPool
from unity_rl.pools.opening import open_pool, player_program
from unity_rl.rollout.collector import Collector, Controller, Experience, TeamSplitter, behavior_of
from unity_rl.types import Steps
from unity_rl.unity.watchdog import Watchdog

# A call ends early after this long, so that slow players still report and can be stopped.
LONGEST_CALL_SECONDS = 2.0


class _DeadlinePassed(Exception):
    """The players have sent nothing yet, and the call is due to end."""


class _ListHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[tuple[int, str, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append((record.levelno, record.getMessage(), getattr(record, "topic", "")))


class Actor:
    """Its messages to and from the trainer are pickled, so the driver need not read them."""

    def __init__(
        self, config: bytes, archive: BuildArchive | None, users_variables: Mapping[str, str | None]
    ) -> None:
        for name, value in users_variables.items():  # a game may need the web, which Ray is denied
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._config: ActorConfig = pickle.loads(config)
        self._archive = archive
        self._folder = Path(tempfile.mkdtemp(prefix="unity-rl-"))
        self._watchdog = Watchdog(self._folder)
        self._logs = LogReader(self._folder)
        self._handler = _ListHandler()
        logger = logging.getLogger("unity_rl")
        logger.addHandler(self._handler)
        logger.setLevel(logging.INFO)
        self._pool: EnvPool | None = None
        self._controllers: dict[str, Controller] = {}
        self._pending: dict[str, Steps] | None = None
        self._resets = self._restarts = 0
        self._deadline = 0.0

    def work(self, request: bytes, weights: bytes) -> bytes:
        return cloudpickle.dumps(self._work(pickle.loads(request), weights))

    def close(self) -> bytes:
        if self._pool:
            self._pool.close()
        report = self._add_logs_and_counts(Report(), is_last=True)
        self._watchdog.close()
        return cloudpickle.dumps(report)

    def _work(self, request: Request, weights: bytes) -> Report:
        """It stops early at a behaviour that it has no controller for, and reports its spec."""
        report = Report()
        parts: dict[str, list[Experience]] = defaultdict(list)
        try:
            self._config.channels.post(request.frames)
            pool = self._pool or self._open(request)
            self._deadline = time.monotonic() + LONGEST_CALL_SECONDS
            with contextlib.suppress(_DeadlinePassed):
                self._apply(pool, request, pickle.loads(weights))
                self._collect(pool, request.exchanges, report, parts)
            report.specs, report.statistics = pool.specs, pool.take_statistics()
            report.teams, report.is_playing = pool.teams, bool(pool.specs)
        except UnityRLError as error:
            error.args = (self._with_trainer_paths(str(error)),)
            report.error = error
        report.experience = {name: Experience.concatenate(each) for name, each in parts.items()}
        return self._add_logs_and_counts(report)

    def _add_logs_and_counts(self, report: Report, is_last: bool = False) -> Report:
        restarts = self._pool.restarts if self._pool else 0
        report.restarts, self._restarts = restarts - self._restarts, restarts
        report.logs = self._logs.read(is_last)
        report.frames = self._config.channels.take_received()
        messages, self._handler.messages = self._handler.messages, []
        report.messages = [
            (level, self._with_trainer_paths(text), topic) for level, text, topic in messages
        ]
        return report

    def _with_trainer_paths(self, message: str) -> str:
        return message.replace(str(self._folder), self._config.log_folder)

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise _DeadlinePassed

    def _open(self, request: Request) -> EnvPool:
        config, settings = self._config, self._config.settings
        if config.version != __version__:
            raise InputError(
                f"The node {get_node_ip_address()} has unity-rl {__version__}, and the trainer "
                f"has {config.version}. Install the same release on every node."
            )
        if self._archive:
            settings = settings.model_copy(update={"env": str(self._archive.unpack())})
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
            self._check_deadline,
            channels=config.channels,
            first_worker=config.first_worker,
        )
        self._splitter = TeamSplitter(pool, settings.plays_itself)
        self._collector = Collector(
            pool,
            lambda name, _: self._controllers[name],
            settings.max_episode_steps,
            settings.noise_free_index,
            self._splitter if settings.has_self_play else None,
        )
        self._resets, self._samplers = request.resets, request.samplers
        pool.set_parameters(request.samplers)
        self._collector.reset()

        import torch  # while the players start

        torch.set_num_threads(1)
        torch.manual_seed((settings.seed or 0) + config.first_worker + 1)
        return pool

    def _apply(self, pool: EnvPool, request: Request, weights: Mapping[str, Weights]) -> None:
        self._controllers |= request.controllers
        self._splitter.chosen_team = request.learning_team
        for name in weights.keys() & self._controllers.keys():
            load_weights(self._controllers[name], weights[name])
        needs_reset = False
        if request.samplers != self._samplers:
            needs_reset = pool.set_parameters(request.samplers)
            self._collector.note_new_lesson()
        if needs_reset or request.resets != self._resets:
            self._collector.reset()
            self._pending = None
        self._resets, self._samplers = request.resets, request.samplers

    def _collect(
        self, pool: EnvPool, exchanges: int, report: Report, parts: dict[str, list[Experience]]
    ) -> None:
        while True:
            if self._pending is None:
                self._pending = pool.recv()
            if not exchanges or self._pending.keys() - self._controllers.keys():
                break
            batches, self._pending = self._pending, None
            for name, experience in self._collector.collect(batches).items():
                if name != behavior_of(name):  # of opponents, only the count of steps matters
                    nothing, waiting = experience.transitions[:0], experience.open_episodes
                    experience = Experience(experience.steps, nothing, [], [], waiting)
                parts[name].append(experience)
            report.exchanges += 1
            if report.exchanges == exchanges:
                break
            self._check_deadline()

"""Running the trials of ``tune`` side by side, on this machine or on a Ray cluster.

Each has a process of its own, ``cli/trial.py``, which stops when its standard input closes. So none
outlives the search, however that ends.
"""

import contextlib
import json
import os
import queue
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from unity_rl.distributed.build_transfer import BuildArchive
from unity_rl.distributed.connecting import Connection, room_on_nodes
from unity_rl.distributed.processes import CLOSING_SECONDS, POLL_SECONDS, ChildProcess
from unity_rl.errors import InputError
from unity_rl.settings.run import RunSettings

Job = dict[str, Any]
Result = tuple[int, dict[str, Any]]  # with its job's number


def run_trial(
    job: Job, archive: BuildArchive | None, variables: Mapping[str, str | None]
) -> dict[str, Any]:
    """On a node. ``variables`` are the user's own, where Ray was given others."""
    if archive:
        job = job | {"overrides": job["overrides"] | {"env": str(archive.unpack())}}
    return _finish(_start(job, variables), job)


def _start(job: Job, variables: Mapping[str, str | None]) -> ChildProcess:
    environment = {k: v for k, v in {**os.environ, **variables}.items() if v is not None}
    folder = job["folder"] if Path(job["folder"]).is_dir() else None
    return ChildProcess("unity_rl.cli.trial", env=environment, cwd=folder)


def _finish(process: ChildProcess, job: Job) -> dict[str, Any]:
    """Give it its job, and wait for the result."""
    try:
        process.stdin.write(json.dumps(job, default=str).encode() + b"\n")
        process.stdin.flush()
        return dict(json.loads(process.stdout.readline()))
    except (OSError, ValueError):
        return {"error": f"Its process died.\n{process.log_tail()}".strip()}
    finally:
        _stop(process)
        process.stdout.close()
        process.close(CLOSING_SECONDS)


def _stop(process: ChildProcess) -> None:
    with contextlib.suppress(OSError):
        process.stdin.close()


class LocalTrials:
    def __init__(self) -> None:
        self._results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._started: list[tuple[ChildProcess, threading.Thread]] = []

    def submit(self, number: int, job: Job) -> None:
        try:
            process = _start(job, {})
        except OSError as error:
            self._results.put((number, {"error": str(error)}))
            return
        thread = threading.Thread(
            target=lambda: self._results.put((number, _finish(process, job))), daemon=True
        )
        thread.start()
        self._started.append((process, thread))

    def receive(self) -> Result | None:
        """None if no trial ends in time."""
        with contextlib.suppress(queue.Empty):
            return self._results.get(timeout=POLL_SECONDS)
        return None

    def close(self) -> None:
        for process, _ in self._started:
            _stop(process)
        for _, thread in self._started:
            thread.join(CLOSING_SECONDS)


class RayTrials:
    def __init__(
        self,
        address: str,
        settings: RunSettings,
        cpus: float,
        local_cpus: int,
        check_stop: Callable[[], None],
    ) -> None:
        """``cpus`` are those that each trial reserves."""
        self._cpus = cpus
        self._connection = connection = Connection(address, local_cpus, check_stop)
        try:
            self.room = sum(room_on_nodes(connection.free_cpus, cpus).values())
            if not self.room:
                raise InputError(
                    f"A trial needs {cpus:g} free CPUs on one machine, and the cluster has none "
                    "with so many. Lower --num-envs or ray.cpus_per_player."
                )
            connection.ship_build(settings)
        except BaseException:
            connection.close()
            raise

    def submit(self, number: int, job: Job) -> None:
        self._connection.send("start_trial", number, self._cpus, job)

    def receive(self) -> Result | None:
        return self._connection.receive()

    def close(self) -> None:
        self._connection.close()

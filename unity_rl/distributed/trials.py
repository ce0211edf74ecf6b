"""Running the trials of ``tune`` side by side, on this machine or on a Ray cluster.

Each has a process of its own, ``cli/trial.py``, which stops when its standard input closes. So none
outlives the search, however that ends.
"""

import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from unity_rl.distributed.build_transfer import BuildArchive, files_to_ship
from unity_rl.distributed.connecting import CLOSING_SECONDS, Connection
from unity_rl.errors import InputError
from unity_rl.settings.run import RunSettings
from unity_rl.unity.watchdog import detached

Job = dict[str, Any]
Result = tuple[int, dict[str, Any]]  # with its job's number
_POLL_SECONDS = 0.1
_SHOWN_BYTES = 1000


def run_trial(
    job: Job,
    archive: BuildArchive | None = None,
    variables: Mapping[str, str | None] = {},
    on_start: Callable[["subprocess.Popen[bytes]"], None] = lambda process: None,
) -> dict[str, Any]:
    """``variables`` are the user's own, where Ray was given others."""
    if archive:
        job = job | {"overrides": job["overrides"] | {"env": str(archive.unpack())}}
    environment = {k: v for k, v in {**os.environ, **variables}.items() if v is not None}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "unity_rl.cli.trial"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            cwd=job["folder"] if Path(job["folder"]).is_dir() else None,
            **detached(),
        ) as process,
    ):
        assert process.stdin and process.stdout
        on_start(process)
        with contextlib.suppress(OSError, ValueError):
            process.stdin.write(json.dumps(job, default=str).encode() + b"\n")
            process.stdin.flush()
            return dict(json.loads(process.stdout.readline()))
        log.seek(max(0, log.seek(0, os.SEEK_END) - _SHOWN_BYTES))
        return {"error": f"Its process died. {log.read().decode(errors='replace').strip()}"}


class LocalTrials:
    def __init__(self) -> None:
        self._results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._threads: list[threading.Thread] = []

    def submit(self, number: int, job: Job) -> None:
        def run() -> None:
            try:
                result = run_trial(job, on_start=lambda new: self._processes.update({number: new}))
            except OSError as error:
                result = {"error": str(error)}
            self._processes.pop(number, None)
            self._results.put((number, result))

        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()

    def receive(self) -> Result | None:
        """None if no trial ends in time."""
        with contextlib.suppress(queue.Empty):
            return self._results.get(timeout=_POLL_SECONDS)
        return None

    def close(self) -> None:
        for process in list(self._processes.values()):
            with contextlib.suppress(OSError):
                assert process.stdin
                process.stdin.close()
        for thread in self._threads:
            thread.join(CLOSING_SECONDS)


class RayTrials:
    def __init__(
        self, address: str, settings: RunSettings, cpus: float, local_cpus: int, check_stop: Any
    ) -> None:
        """``cpus`` are those that each trial reserves."""
        self._cpus = cpus
        self._connection = connection = Connection(address, local_cpus, check_stop)
        try:
            self.room = sum(int(free // cpus) for free in connection.free_cpus.values())
            if not self.room:
                raise InputError(
                    f"A trial needs {cpus:g} free CPUs on one machine, and the cluster has none "
                    "with so many. Lower --num-envs or ray.cpus_per_player."
                )
            if settings.ray.ship_build and settings.kind == "build":
                results = Path(settings.results_dir).absolute()
                connection.send("ship", *files_to_ship(str(settings.env), results))
                connection.wait_for_reply()
        except BaseException:
            connection.close()
            raise

    def submit(self, number: int, job: Job) -> None:
        self._connection.send("try_out", number, self._cpus, job)

    def receive(self) -> Result | None:
        return self._connection.receive()

    def close(self) -> None:
        self._connection.close()

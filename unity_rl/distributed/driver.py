"""The process that talks to Ray for the trainer, which Ray calls a driver.

When its cluster dies, Ray ends a driver from C++, with no exception to catch. It also takes over
signals, and tells the cluster a driver's command line. So the trainer, which holds the weights, is
not the driver. This process passes its messages on as bytes, and never loads torch.
"""

import contextlib
import ipaddress
import logging
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from unity_rl.distributed.actor import Actor
from unity_rl.distributed.build_transfer import BuildArchive, pack
from unity_rl.distributed.connecting import LOCAL, cannot_join
from unity_rl.distributed.messages import CallResult
from unity_rl.distributed.processes import CLOSING_SECONDS, MessagePipe, take_pipes
from unity_rl.distributed.trials import Job, run_trial
from unity_rl.errors import InputError, RunError, UnityRLError, install_command
from unity_rl.unity.watchdog import wait_for_parent

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
# Ray would kill an actor's watchdog, and not the game beneath a launcher script.
_SPARE_CHILDREN = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}


class Driver:
    """Actors are known by the numbers that the trainer gives them."""

    def __init__(self, reply: Callable[[Any], None]) -> None:
        self._reply = reply
        self._actors: dict[int, tuple[Any, SimpleQueue[Any]]] = {}  # handles, and calls under way
        self._archive: BuildArchive | None = None
        self._has_had_trials = False
        self._weights: Any = None  # in the object store
        self._users_variables: dict[str, str | None] = {}  # where Ray was given others

    def use_paths(self, module_paths: list[str], script: str) -> None:
        """Ray lets actors import from the folder of the user's script."""
        sys.path[:], sys.argv[0] = module_paths, script

    def start(self, cpus: int) -> None:
        """On the main thread: on Linux, Ray's processes die with the thread that started them."""
        _require_loopback()
        self._block_web_requests()
        try:
            ray.init(LOCAL, num_cpus=cpus, num_gpus=0, include_dashboard=False, **_QUIET)
        except Exception as error:
            raise RunError(
                f"Ray did not start: {error}. Leave out --ray to train without it."
            ) from error
        self._report_nodes()

    def join(self, address: str, runtime_env: dict[str, Any] | None) -> None:
        try:
            ray.init(address, runtime_env=runtime_env, **_QUIET)
        except Exception as error:
            raise cannot_join(address, str(error).strip()) from error
        self._report_nodes()

    def ship(self, files: dict[str, Path], program: str) -> None:
        self._archive = pack(files, program)
        self._reply(len(self._archive.parts))

    def create(self, actor: int, node: str | None, cpus: float, config: bytes) -> None:
        strategy = NodeAffinitySchedulingStrategy(node, soft=True) if node else "SPREAD"
        options: dict[str, Any] = {
            "num_cpus": cpus,
            "scheduling_strategy": strategy,
            "runtime_env": _SPARE_CHILDREN,
        }
        calls: SimpleQueue[Any] = SimpleQueue()
        handle = ray.remote(**options)(Actor).remote(config, self._archive, self._users_variables)
        self._actors[actor] = handle, calls
        threading.Thread(target=self._forward, args=(actor, calls), daemon=True).start()

    def publish(self, weights: bytes) -> None:
        self._weights = ray.put(weights)

    def work(self, actor: int, request: bytes) -> None:
        handle, calls = self._actors[actor]
        calls.put(handle.work.remote(request, self._weights))

    def close(self, actor: int) -> None:
        handle, calls = self._actors[actor]
        calls.put(handle.close.remote())

    def kill(self, actor: int) -> None:
        """Its watchdogs then end its players and remove its folder."""
        handle, calls = self._actors.pop(actor)
        calls.put(None)
        ray.kill(handle)

    def start_trial(self, number: int, cpus: float, job: Job) -> None:
        """A trial of ``tune``. If its machine is lost, Ray starts it once more on another."""
        options: dict[str, Any] = {"num_cpus": cpus, "scheduling_strategy": "SPREAD"}
        task = ray.remote(max_retries=1, runtime_env=_SPARE_CHILDREN, **options)(run_trial)
        call, self._has_had_trials = task.remote(job, self._archive, self._users_variables), True

        def forward() -> None:
            try:
                self._reply((number, ray.get(call)))
            except Exception as error:
                self._reply((number, {"error": str(error).strip() or repr(error)}))

        threading.Thread(target=forward, daemon=True).start()

    def quit(self) -> None:
        archive, had_actors = self._archive, bool(self._actors) or self._has_had_trials
        with contextlib.suppress(RayError):
            for actor in list(self._actors):
                self.kill(actor)
            if archive and had_actors:
                _on_every_node(archive.discard)
        ray.shutdown()

    def _block_web_requests(self) -> None:
        """Ray asks the network which cloud this is, even with its dashboard and statistics off.

        No option stops that, so its proxy is a port that we hold and do not listen on.
        """
        self._dead_end = socket.socket()
        self._dead_end.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{self._dead_end.getsockname()[1]}"
        # These names win over the ones in capitals, but only if they are not empty.
        variables = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost,127.0.0.1"}
        self._users_variables = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)

    def _report_nodes(self) -> None:
        self._reply((_free_cpus(), ray.get_runtime_context().get_node_id()))

    def _forward(self, actor: int, calls: SimpleQueue[Any]) -> None:
        while (call := calls.get()) is not None:
            try:
                self._reply(CallResult(actor, ray.get(call)))
            except Exception as error:
                text = str(error).strip() or repr(error)
                cause = text.splitlines()[-1 if isinstance(error, RayTaskError) else 0].strip()
                self._reply(CallResult(actor, None, text, cause))


def _require_loopback() -> None:
    """Ray listens on the address that it gives this node, which our variables make loopback."""
    if not ipaddress.ip_address(address := ray.util.get_node_ip_address()).is_loopback:
        raise InputError(
            f"Ray {ray.__version__} would be open to other machines at {address}, so --ray local "
            "has not started it. Leave out --ray to train without it, or install a release that "
            f"is known to work: {install_command('ray==2.61.0')}"
        )


def _free_cpus() -> dict[str, float]:
    """By node. Ray's public API tells only what each node has, and what is free in all."""
    try:
        from ray._private.state import available_resources_per_node
    except ImportError:
        free = ray.available_resources().get("CPU", 0)
        nodes = (node for node in ray.nodes() if node["Alive"])
        return {node["NodeID"]: min(node["Resources"].get("CPU", 0), free) for node in nodes}
    return {node: each.get("CPU", 0) for node, each in available_resources_per_node().items()}


def _on_every_node(function: Callable[[], None]) -> None:
    task = ray.remote(num_cpus=0)(lambda: function())
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
    calls = [task.options(scheduling_strategy=each).remote() for each in places]
    ray.wait(calls, num_returns=len(calls), timeout=CLOSING_SECONDS)


def _exit_with_trainer(trainer: int, pipe: MessagePipe) -> None:
    wait_for_parent(trainer, pipe.reader)
    pipe.stop_receiving()
    time.sleep(2 * CLOSING_SECONDS)
    os._exit(1)  # the main thread is stuck in Ray


def _serve(trainer: int) -> None:
    incoming, outgoing = take_pipes()
    pipe = MessagePipe(os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb"))
    threading.Thread(target=_exit_with_trainer, args=(trainer, pipe), daemon=True).start()
    driver = Driver(pipe.send)
    with contextlib.suppress(EOFError):
        while (message := pipe.receive())[0] != "quit":
            try:
                getattr(driver, message[0])(*message[1:])
            except UnityRLError as error:
                pipe.send(error)
            except Exception as error:
                pipe.send(RunError(f"Ray failed: {error}\nCheck 'ray status', then add --resume."))
    driver.quit()


if __name__ == "__main__":
    try:
        _serve(int(sys.argv[1]))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)  # threads may still be waiting for Ray or for the pipe

"""Small builders and readers that several test files share."""

import ctypes
import json
import socket
import subprocess
import sys
import time
import uuid

import grpc
import numpy as np
import psutil

import unity_rl
from unity_rl.storage.events import read_scalars
from unity_rl.types import Actions, Sensor, Spec, Steps
from unity_rl.unity.side_channels import split_frames

IS_WINE = sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version")
UNITY_RL = [sys.executable, "-m", "unity_rl"]
TINY = {"algorithm.hidden_sizes": [16], "algorithm.batch_size": 16, "algorithm.warmup.steps": 40}
TINY_FLAGS = [word for key, value in TINY.items() for word in ("--set", f"{key}={value}")]


def vector_spec(observations=1, actions=1, branches=()):
    return Spec((Sensor("vector", (observations,)),), actions, branches)


def make_steps(entries):
    """From (key, observation, reward, ending), where ending is None, 'terminal' or 'truncated'."""
    keys, observations, rewards, endings = zip(*entries, strict=True)
    return Steps(
        keys=np.array(keys, np.int64),
        observations=(np.array(observations, np.float32).reshape(len(keys), -1),),
        rewards=np.array(rewards, np.float32),
        ended=np.array([ending is not None for ending in endings]),
        truncated=np.array([ending == "truncated" for ending in endings]),
        forbidden=np.zeros((len(keys), 0), bool),
        group_ids=np.zeros(len(keys), np.int32),
        group_rewards=np.zeros(len(keys), np.float32),
    )


def track(tracker, entries, faulty=None):
    """Feed one batch, answering each decision with the negative of its observation."""
    steps = make_steps(entries)
    continuous = -steps.observations[0][~steps.ended, :1]
    actions = Actions(continuous, np.zeros((len(continuous), 0), np.int64))
    return tracker.record(steps, tracker.match(steps), actions, faulty)


def player_notes(run, worker=0):
    """What a fake player wrote down: its facts in one dictionary, and the actions it got."""
    path = run / "run_logs" / f"Player-{worker}.jsonl"
    text = path.read_text() if path.exists() else ""
    facts, actions = {}, []
    for line in map(json.loads, text.split("\n")[:-1]):
        if "actions" in line:
            actions.append(line)
        else:
            facts |= line
    return facts, actions


def parameters_told(run, worker=0):
    """(step, whether it came with a reset, name, the rest of the payload) for each message."""
    told = []
    for line in (run / "run_logs" / f"Player-{worker}.jsonl").read_text().splitlines():
        note = json.loads(line)
        for channel, payload in split_frames(bytes.fromhex(note.get("told", ""))):
            if uuid.UUID(bytes_le=channel) == uuid.UUID("534c891e-810f-11ea-a9d0-822485860400"):
                end = 4 + int.from_bytes(payload[:4], "little")
                told.append((note["at"], note["reset"], payload[4:end].decode(), payload[end:]))
    return told


def read_summary(run):
    return json.loads((run / "summary.json").read_text())


def train_pendulum(**arguments):
    defaults = {"env": "gym:Pendulum-v1", "num_envs": 2, "max_steps": 100, "overrides": TINY}
    return unity_rl.train("sac", **defaults | arguments)


def logged_scalars(folder):
    return {
        tag: {point.step: point.value for point in points}
        for tag, points in read_scalars(folder).items()
    }


def start_command(*arguments, **options):
    command = [*UNITY_RL, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes | options)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def loopback_servers(port, launch):
    """A ``grpc.server`` for Unity's own clients, which would listen on every interface.

    Its servers call ``launch`` once they listen.
    """
    make_server = grpc.server

    def make(*arguments, **options):
        server = make_server(*arguments, **options)
        bind, listen = server.add_insecure_port, server.start
        server.add_insecure_port = lambda _: bind(f"127.0.0.1:{port}")
        server.start = lambda: (listen(), launch())
        return server

    return make

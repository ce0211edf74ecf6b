"""Single parts of the loop: an update, the wire format, and how costs grow with size."""

import re
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measuring import measure

from comparisons.harness import PROGRAMS, Peers
from unity_rl.algorithms.base import Context
from unity_rl.algorithms.sac import SAC
from unity_rl.envs import messages
from unity_rl.envs.reacher import Reacher
from unity_rl.rollout.tracker import Tracker
from unity_rl.settings.run import RunSettings
from unity_rl.types import Actions, Sensor, Spec
from unity_rl.unity.codec import Codec, Envelope

SPEC = Spec((Sensor("vector", (33,)),), 4)
NAME = Reacher.behavior.name
CPU = torch.device("cpu")
ROUNDS = 3  # the two sides take turns, so that a slow spell of the machine falls on both
# Stable-Baselines3's networks and returns.
PLAIN = {"activation": "relu", "layer_norm": False, "normalize_observations": False, "n_step": 1}
UPDATES = [(64, (64, 64), 8), (64, (400, 300), 2.5), (256, (256, 256), 3)]  # with their targets
_KINDS_OF_KERNEL = {
    "Matrix products": r"mm$",
    "Activations and norms": r"relu|silu|threshold|layer_norm",
    "Adam": r"adam",
    "Other kernels": r"",
}


def update(peers: Peers) -> list[list[str]]:
    """Each figure is the better of one and two threads."""
    torch.set_flush_denormal(True)
    rows = [["Layers", "Batch", "Stable-Baselines3", "Eager", "Tape", "Ratio", "Target"]]
    for batch, sizes, target in UPDATES:
        settings, by_threads = PLAIN | {"batch_size": batch, "hidden_sizes": sizes}, []
        for threads in (1, 2):
            torch.set_num_threads(threads)
            ways = [_filled(settings, 2000, tape) for tape in (False, True)]
            command = [peers.baselines, PROGRAMS / "baselines.py", "update", threads, batch, *sizes]
            rounds = [
                [float(measure(command).output), *(_seconds(_updater(way)) for way in ways)]
                for _ in range(ROUNDS)
            ]
            by_threads.append(np.median(rounds, axis=0))
        seconds = np.min(by_threads, axis=0)
        cells = [f"{1000 * each:.2f}" for each in seconds]
        layers = "×".join(map(str, sizes))
        rows.append([layers, str(batch), *cells, f"{seconds[0] / seconds[2]:.1f}", str(target)])
    return rows


def kernels(peers: Peers) -> list[list[str]]:
    """Where the time of a taped update goes, on one thread."""
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    rows = [["Layers", "Batch", "Update", *_KINDS_OF_KERNEL, "Drawing a batch, and the rest"]]
    for batch, sizes, _ in UPDATES:
        algorithm = _filled(PLAIN | {"batch_size": batch, "hidden_sizes": sizes}, 2000)
        whole = _seconds(_updater(algorithm))
        (tape,) = (each.tape for each in algorithm.fast_step._recorded.values())
        times = np.zeros((100, len(tape._steps)))
        with torch.inference_mode():
            for row, column in np.ndindex(times.shape):
                started = time.perf_counter()
                tape._steps[column]()
                times[row, column] = time.perf_counter() - started
        kinds = np.array(list(map(_kind_of, tape._steps)))
        each = np.median(times, axis=0)
        cells = [
            f"{1000 * each[kinds == kind].sum():.2f} in {sum(kinds == kind)}"
            for kind in _KINDS_OF_KERNEL
        ]
        ends = (f"{1000 * seconds:.2f}" for seconds in (whole, whole - each.sum()))
        rows.append(["×".join(map(str, sizes)), str(batch), next(ends), *cells, next(ends)])
    return rows


def codec(peers: Peers) -> list[list[str]]:
    rows = [["Agents", "Official client", "unity-rl", "Ratio", "Target"]]
    for agents, target in [(20, 5), (200, 20)]:
        reader, request = _opened(agents), _message(agents)
        actions = {NAME: Actions.zeros(agents, SPEC)}

        def round_trip(reader=reader, request=request, actions=actions) -> None:
            reader.decode(Envelope.FromString(request).unity_output)
            reader.encode(actions)

        with tempfile.TemporaryDirectory() as folder:
            files = Path(folder, "opening"), Path(folder, "request")
            files[0].write_bytes(_message(agents, opening=True))
            files[1].write_bytes(request)
            command = [peers.mlagents, PROGRAMS / "official_codec.py", *files]
            rounds = [[float(measure(command).output), _seconds(round_trip)] for _ in range(ROUNDS)]
        theirs, mine = 1e6 * np.median(rounds, axis=0)
        rows.append(
            [str(agents), f"{theirs:,.0f}", f"{mine:,.0f}", f"{theirs / mine:.1f}", str(target)]
        )
    return rows


def scaling(peers: Peers) -> list[list[str]]:
    torch.set_num_threads(1)
    steps = [_seconds(_stepper(_filled({}, 0), agents)) / agents for agents in (200, 2000)]
    updates = [_seconds(_updater(_filled({}, size))) for size in (100_000, 1_000_000)]
    return [
        ["Work", "From", "To", "Cost, relative"],
        [
            "A step: decoding, acting, encoding, storing",
            "200 agents",
            "2,000",
            f"{steps[1] / steps[0]:.2f}",
        ],
        [
            "An update of the `sac` preset",
            "100,000 in replay",
            "1,000,000",
            f"{updates[1] / updates[0]:.2f}",
        ],
    ]


def _kind_of(step: Any) -> str:
    name = (step.args[0] if step.func.__name__ == "_copy_from" else step).func.__name__
    return next(kind for kind, pattern in _KINDS_OF_KERNEL.items() if re.search(pattern, name))


def _seconds(call: Callable[[], object]) -> float:
    timeit.timeit(call, number=12)  # past any recording
    return statistics.median(timeit.repeat(call, number=10, repeat=8)) / 10


def _message(agents: int, opening: bool = False) -> bytes:
    random, message = np.random.default_rng(0), messages.status_only(messages.OK)
    if opening:
        messages.add_brain_parameters(message, NAME, SPEC.continuous_actions, ())
    seen, rewards = [random.normal(size=(agents, 33))], random.choice([0, 0.04], agents)
    messages.add_entries(
        message, Reacher.behavior, range(agents), seen, rewards, None, False, False
    )
    return message.SerializeToString()


def _opened(agents: int) -> Codec:
    reader = Codec(0)
    reader.decode(Envelope.FromString(_message(agents, opening=True)).unity_output)
    return reader


def _stepper(algorithm: SAC, agents: int) -> Callable[[], None]:
    reader, request, tracker = _opened(agents), _message(agents), Tracker(SPEC)

    def step() -> None:
        steps = reader.decode(Envelope.FromString(request).unity_output)[NAME]
        slots = tracker.match(steps)
        actions = algorithm.policy.act(steps.observations, steps.forbidden, explore=True)
        reader.encode({NAME: actions})
        algorithm.observe(tracker.record(steps, slots, actions)[0])

    return step


def _filled(changes: dict[str, object], steps: int, tape: bool = True) -> SAC:
    settings = RunSettings(algorithm=changes | {"steps_per_update": 1})
    algorithm = SAC(Context(SPEC, CPU, 10**9, 0, 0, 0, tape=tape), settings.algorithm)
    step = _stepper(algorithm, 1000)
    for _ in range(steps // 1000 + 1):
        step()
    algorithm.schedule.take()
    return algorithm


def _updater(algorithm: SAC) -> Callable[[], None]:
    def update_once() -> None:
        algorithm.schedule.add(1, can_update=True)
        algorithm.update()

    return update_once

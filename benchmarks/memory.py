"""The memory and CPU time of recordings, BufferSensors and saves, at two sizes. For Linux.

python benchmarks/memory.py            # or only some tables: recordings lists saves

Each measurement has a process of its own, with one torch thread.
"""

import argparse
import io
import json
import sys
import tempfile
import time
from pathlib import Path

import unity_rl  # it makes Unity's messages importable

# isort: split
import numpy as np
import torch
from google.protobuf.proto import serialize_length_prefixed
from measuring import argument_parser, describe_machine, measure
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto
from PIL import Image

from unity_rl.algorithms.base import Algorithm, Context
from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.rollout.tracker import Tracker
from unity_rl.runner.selection import load_policy
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.loading import load_settings
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.storage.folder import RunFolder
from unity_rl.types import Sensor, Spec, Steps

AGENTS = 20
CAMERA = Sensor("camera", (3, 84, 84), "uint8")
RECORDED = {"8 values": Sensor("v", (8,)), "200 values": Sensor("v", (200,)), "Camera": CAMERA}
READERS = {
    "inspect": None,
    "cloning": ("ppo", {"cloning.initial_updates": 20}),
    "gail": ("ppo", {}),
    "replay_recording": ("sac", {"replay_size": 256, "batch_size": 128}),  # full at any size
}
# Slots, and how many are filled for most agents and for the first.
LISTS = [(20, 20, 20), (200, 20, 20), (2000, 20, 20), (200, 20, 200), (200, 200, 200)]


def peak_megabytes() -> float:
    """Not from getrusage, whose peak starts at that of the parent process."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def in_new_process(function, *arguments) -> list[float]:
    command = [sys.executable, __file__, "--call", json.dumps([function.__name__, *arguments])]
    return json.loads(measure(command).output)


def make_algorithm(name: str, spec: Spec, changes: dict):
    settings = load_settings(name, {f"algorithm.{key}": value for key, value in changes.items()})
    tape = not any(sensor.is_image for sensor in spec.sensors)
    context = Context(spec, torch.device("cpu"), 10**9, 0, 0, 0, tape=tape)
    return ALGORITHMS[name](context, settings.algorithm), settings


def play(algorithm: Algorithm, observe, steps: int) -> None:
    spec = algorithm.context.spec
    tracker, masks = Tracker(spec), np.zeros((AGENTS, 0), bool)
    zeros, no = np.zeros(AGENTS, np.float32), np.zeros(AGENTS, bool)
    for _ in range(steps // AGENTS + 1):
        batch = Steps(np.arange(AGENTS), observe(), zeros + 1, no, no, masks, zeros, zeros)
        actions = algorithm.policy.act(batch.observations, masks, explore=True)
        algorithm.observe(tracker.record(batch, tracker.match(batch), actions)[0])
        algorithm.update()


def write_recording(path: Path, sensor: Sensor, megabytes: float) -> None:
    random, records = np.random.default_rng(0), io.BytesIO()
    for step in range(300):
        observation = {"name": sensor.name, "shape": sensor.shape}
        if sensor.is_image:
            blocks, png = random.integers(256, size=(12, 12, 3), dtype=np.uint8), io.BytesIO()
            Image.fromarray(blocks.repeat(7, axis=0).repeat(7, axis=1)).save(png, "PNG")
            observation |= {"compression_type": 1, "compressed_data": png.getvalue()}
        else:
            observation["float_data"] = {"data": random.random(sensor.size).tolist()}
        pair = AgentInfoActionPairProto(
            agent_info={"observations": [observation], "reward": 1, "done": step == 299},
            action_info={"continuous_actions": random.random(2).tolist()},
        )
        serialize_length_prefixed(pair, records)
    episodes = max(round(megabytes * 1e6 / records.tell()), 1)
    actions = {"num_continuous_actions": 2}
    with path.open("wb") as file:
        serialize_length_prefixed(DemonstrationMetaProto(number_steps=300 * episodes), file)
        file.seek(33)
        serialize_length_prefixed(BrainParametersProto(brain_name="A", action_spec=actions), file)
        for _ in range(episodes):
            file.write(records.getvalue())


def use_recording(path: str, kind: str, reader: str) -> list[float]:
    started = time.process_time()
    if READERS[reader] is None:
        unity_rl.inspect(path)
    else:
        name, changes = READERS[reader]
        spec = Spec((RECORDED[kind],), 2)
        make_algorithm(name, spec, {f"{reader}.path": path} | changes)[0].learn_from_recordings()
    return [peak_megabytes(), time.process_time() - started]


def train_with_list(name: str, slots: int, filled: int, fullest: int) -> list[float]:
    random = np.random.default_rng(0)
    spec = Spec((Sensor("list", (slots, 6), role="entities"), Sensor("own", (8,))), 2)
    counts = np.array([fullest] + [filled] * (AGENTS - 1))
    places = random.permuted(np.arange(slots) < counts[:, None], axis=1)  # not the first ones

    def observe() -> tuple[np.ndarray, ...]:
        rows = np.zeros((AGENTS, slots, 6), np.float32)
        rows[places] = random.random((counts.sum(), 6), np.float32)
        return rows, random.random((AGENTS, 8), np.float32)

    before, started = peak_megabytes(), time.process_time()
    play(make_algorithm(name, spec, {})[0], observe, 2060)
    return [peak_megabytes() - before, time.process_time() - started]


def save_rollout(steps: int) -> list[float]:
    algorithm, settings = make_algorithm("ppo", Spec((CAMERA,), 2), {"rollout_size": steps + 100})
    images = np.random.default_rng(0).integers(256, size=(AGENTS, *CAMERA.shape), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        trainer = BehaviorTrainer("A", algorithm, settings, RunFolder(Path(folder)))
        play(algorithm, lambda: (images,), steps)
        before = peak_megabytes()
        path = trainer.save()
        trainer.saver.wait()
        saved = peak_megabytes()
        load_policy(load_checkpoint(path))  # as the export at a run's end does
    return [before, saved, peak_megabytes()]


def recordings() -> None:
    print("| Sensor | File (MB) |", " | ".join(f"`{each}`" for each in READERS), "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.demo")
        for kind, sensor in RECORDED.items():
            write_recording(path, sensor, 0)
            fixed = [in_new_process(use_recording, str(path), kind, each)[0] for each in READERS]
            for megabytes in (3, 30):
                write_recording(path, sensor, megabytes)
                size, cells = path.stat().st_size / 1e6, []
                for reader, least in zip(READERS, fixed, strict=True):
                    peak, seconds = in_new_process(use_recording, str(path), kind, reader)
                    cells.append(f"{(peak - least) / size:.1f}, {seconds:.1f} s")
                print(f"| {kind} | {size:.0f} |", " | ".join(cells), "|", flush=True)


def lists() -> None:
    print("| Slots | Filled | PPO, MB | PPO, CPU seconds | SAC, MB | SAC, CPU seconds |")
    for slots, filled, fullest in LISTS:
        results = [
            in_new_process(train_with_list, name, slots, filled, fullest) for name in ("ppo", "sac")
        ]
        label = filled if fullest == filled else f"{filled}, and {fullest} for one agent"
        cells = [f"{megabytes:,.0f} | {seconds:.1f}" for megabytes, seconds in results]
        print(f"| {slots:,} | {label} |", " | ".join(cells), "|", flush=True)


def saves() -> None:
    print("| Steps held | Before (MB) | Added by the save | And by reading it back |")
    for steps in (2000, 20_000):
        before, *peaks = in_new_process(save_rollout, steps)
        added = " | ".join(f"{peak / before - 1:.0%}" for peak in peaks)
        print(f"| {steps:,} | {before:,.0f} | {added} |", flush=True)


TABLES = {"recordings": recordings, "lists": lists, "saves": saves}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)} (default: all)")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - TABLES.keys():
        parser.error(f"there is no table {', '.join(unknown)}")
    torch.set_num_threads(1)
    if arguments.call:
        function, *values = arguments.call
        return print(json.dumps(globals()[function](*values)))
    print(describe_machine())
    for name in arguments.tables or TABLES:
        TABLES[name]()


if __name__ == "__main__":
    main()

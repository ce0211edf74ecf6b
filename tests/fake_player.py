"""A scripted player for tests, written straight on the protobuf library and able to misbehave.

Each agent observes a target in its first value and is paid for matching it with its first action.
What the player was launched with and sent is written, as JSON lines, beside its log.
"""

import argparse
import functools
import io
import json
import os
import random
import signal
import struct
import subprocess
import sys
import time
import uuid
from pathlib import Path

import grpc

import unity_rl  # noqa: F401 (makes the schemas importable)

# isort: split
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
STATISTICS_CHANNEL = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
TRAINERS_CHANNELS = [
    uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le,
    uuid.UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le,
]


def parse_arguments():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add("--mlagents-port", type=int)
    add("--port", type=int)
    add("-logFile", type=Path)
    add("-nographics", action="store_true")
    add("-batchmode", action="store_true")
    add("--behavior", default="Fake")
    add("--agents", type=int, default=4)
    add("--observations", type=int, default=3)
    add("--actions", type=int, default=2)
    add("--branches", type=int, nargs="*", default=[])
    add("--masks", action="store_true", help="forbid one wrong action of each branch")
    add("--camera", action="store_true", help="add a grey 84 by 84 picture")
    add("--corner", action="store_true", help="make one of its pixels pure green")
    add("--grid", choices=["hwc", "chw"], help="add the floats 0 to 39 as an image, in this order")
    add("--camera-at", type=int, help="the step at which a behaviour with a camera appears")
    add("--other-team", nargs="+", help="the sensors of a second team")
    add("--episode-length", type=int, default=10)
    add("--lengths", type=int, nargs="*", help="each agent's episode length; these terminate")
    add("--periods", type=int, nargs="*", help="each agent's decision period")
    add("--new-ids", action="store_true", help="an agent gets another with every episode")
    add("--echo", action="store_true", help="send back what comes on a user's side channel")
    add("--protocol", default="1.5.0")
    add("--package-version", default="")
    add("--sensors", nargs="+", default=["Eyes"], help="vector sensors; the first holds the target")
    add("--sleep", type=float, default=0)
    add("--slow-while", type=Path, help="sleep a little at each step while this file exists")
    add("--slow-worker", type=int, help="the one that sleeps three times as long")
    add("--reward", type=float, help="a constant reward, in place of the task's")
    add("--late-behavior", type=int, help="the step at which a second behaviour appears")
    add("--late-behavior-leaves", type=int, default=10**9)
    add("--child", action="store_true", help="start a process of its own")
    add("--ignore-close", type=int, help="the worker that does so")
    add("--fail", help="abort, exit, quit, freeze, only-endings, nan, inf, nan-reward")
    add("--at", type=int, default=0, help="the step of the failure; -1 is before connecting")
    add("--every", type=int, default=10**9)
    add("--worker", type=int, help="the only worker that fails")
    add("--launches", type=int, default=10**9, help="how many of a worker's launches fail")
    add("--only-headless", action="store_true", help="it does not fail with graphics")
    add("--chatter", type=int, default=0, help="the bytes that it logs at each step")
    add("--statistics", action="store_true", help="report the step, in every aggregation")
    return parser.parse_args()


@functools.cache
def grey_png(corner):
    from PIL import Image

    file = io.BytesIO()
    image = Image.new("RGB", (84, 84), "grey")
    image.putpixel((0, 0), (0, 255, 0) if corner else (128, 128, 128))
    image.save(file, "PNG")
    return file.getvalue()


class FakePlayer:
    def __init__(self, options):
        self.options = options
        path = options.logFile
        if str(path) in ("-", "/dev/stdout"):
            path = Path("Fake-0.log")
        self.worker = int(path.stem.rpartition("-")[2])
        target = 1 if str(options.logFile) == "-" else options.logFile
        self.log = open(target, "w", buffering=1, encoding="utf-8")  # noqa: PTH123, SIM115
        self.notes = path.with_suffix(".jsonl").open("w", buffering=1)
        self.old_protocol = options.protocol < "1.3"
        self.origin = 0  # the step of the last reset
        self.targets = {}
        self.rewards = {}
        self.masks = {}
        self.ids = list(range(options.agents))
        self.echoes = b""
        with path.with_suffix(".launches").open("a") as launches:
            mode = "headless" if options.nographics else "graphics"
            print(mode, os.environ.get("DISPLAY"), file=launches)
        if len(Path(launches.name).read_text().splitlines()) > options.launches:
            options.fail = None
        if options.only_headless and not options.nographics:
            options.fail = None

    def note(self, **facts):
        print(json.dumps(facts), file=self.notes)

    def failing(self, step):
        options = self.options
        due = step >= options.at and (step - options.at) % options.every == 0
        return options.fail if due and options.worker in (None, self.worker) else None

    def maybe_die(self, step):
        failure = self.failing(step)
        if failure in ("abort", "exit"):
            print("NullReferenceException: the last words", file=self.log)
            if failure == "abort":
                os.abort()
            os._exit(3)
        if failure == "freeze":
            time.sleep(600)
        if failure == "quit":
            self.exchange(UnityMessageProto(header={"status": 400}))
            sys.exit(0)

    def call(self, message):
        message.header.status = 200
        try:
            reply = self.exchange(message)
        except grpc.RpcError as error:
            self.note(error=error.code().name)
            reply = UnityMessageProto()
        if reply.header.status != 200:
            self.note(closed=reply.header.status)
            if self.options.ignore_close == self.worker:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                time.sleep(600)
            sys.exit(0)
        return reply.unity_input

    def run(self):
        options = self.options
        child = options.child and subprocess.Popen(
            [sys.executable, "-c", "import time; time.sleep(600)"]
        )
        self.note(arguments=sys.argv[1:], pid=os.getpid(), child=child and child.pid)
        self.note(port=options.mlagents_port)
        self.maybe_die(-1)
        channel = grpc.insecure_channel(f"localhost:{options.mlagents_port}")
        self.exchange = channel.unary_unary(
            METHOD, UnityMessageProto.SerializeToString, UnityMessageProto.FromString
        )
        hello = UnityMessageProto()
        hello.unity_output.rl_initialization_output.communication_version = options.protocol
        hello.unity_output.rl_initialization_output.package_version = options.package_version
        initialization = self.call(hello).rl_initialization_input
        random.seed(initialization.seed)
        print("seed", initialization.seed, file=self.log)
        opening = self.call(UnityMessageProto()).rl_input
        self.note(seed=initialization.seed, side_channel=opening.side_channel.hex())
        self.note(num_areas=initialization.num_areas)
        self.hear(opening, -1)
        for step in range(10**9):
            self.log.write("Debug.Log\n" * (options.chatter // 10))
            self.maybe_die(step)
            time.sleep(options.sleep * (3 if options.slow_worker == self.worker else 1))
            time.sleep(0.1 if options.slow_while and options.slow_while.exists() else 0)
            self.step(step)

    def hear(self, reply, step):
        frames = reply.side_channel
        if reply.command == RESET:
            print("reset", file=self.log)
        if frames or reply.command == RESET:
            self.note(told=frames.hex(), at=step, reset=reply.command == RESET)
        while frames and self.options.echo:
            size = 20 + int.from_bytes(frames[16:20], "little")
            if frames[:16] not in TRAINERS_CHANNELS:
                self.echoes += frames[:size]
            frames = frames[size:]

    def step(self, step):
        options = self.options
        periods = options.periods or [1] * options.agents
        deciding = [agent for agent, period in enumerate(periods) if step % period == 0]
        message = UnityMessageProto()
        starts = {f"{options.behavior}?team=0": 0}
        late = options.late_behavior
        if late is not None and late <= step < options.late_behavior_leaves:
            starts["Late?team=0"] = late
        if options.camera_at is not None and step >= options.camera_at:
            starts["Seeing?team=0"] = options.camera_at
        if options.other_team:
            starts[f"{options.behavior}?team=1"] = 0
        for name, start in starts.items():
            if step == start:
                self.announce(message, name)
            entries = message.unity_output.rl_output.agentInfos[name].value
            for agent in deciding:
                if options.fail == "only-endings":
                    self.fill(entries.add(done=True), name, agent, step)
                    continue
                length = options.lengths[agent] if options.lengths else options.episode_length
                if step > max(start, self.origin) and (step - self.origin) % length == 0:
                    ending = entries.add(done=True, max_step_reached=not options.lengths)
                    self.fill(ending, name, agent, step)
                    self.ids[agent] += options.agents * options.new_ids
                self.fill(entries.add(), name, agent, step)
        for kind, name in enumerate(["Mean", "Latest", "Sum", "Histogram"] * options.statistics):
            payload = struct.pack(f"<i{len(name)}sfi", len(name), name.encode(), step, kind)
            frame = STATISTICS_CHANNEL + struct.pack("<i", len(payload)) + payload
            message.unity_output.rl_output.side_channel += frame
        message.unity_output.rl_output.side_channel += self.echoes
        reply, self.echoes = self.call(message).rl_input, b""
        self.hear(reply, step)
        if reply.command == RESET:
            self.origin = step + 1
        for name, actions in reply.agent_actions.items():
            rows = [
                list(action.vector_actions_deprecated)
                if self.old_protocol
                else [*action.continuous_actions, *action.discrete_actions]
                for action in actions.value
            ]
            assert len(rows) == len(deciding)
            self.note(step=step, behavior=name, actions=rows)
            for agent, row in zip(deciding, rows, strict=True):
                self.rewards[name, agent] = self.compute_rewards(
                    row, self.targets[name, agent], (name, agent)
                )

    def compute_rewards(self, row, target, key):
        """Up to 1 for the first continuous action, and up to 1 shared among the branches."""
        branches = self.options.branches
        count = len(row) - len(branches)
        assert all(abs(value) <= 1 for value in row[:count])
        reward = 1 - abs(row[0] - target) if count else 0
        for branch, choice in enumerate(row[count:]):
            assert not self.masks[key] or choice != self.masks[key][branch]
            reward += (choice == (target > 0)) / len(branches)
        return reward

    def announce(self, message, name):
        options = self.options
        parameters = message.unity_output.rl_initialization_output.brain_parameters.add()
        parameters.brain_name = name
        if self.old_protocol:
            parameters.vector_action_size_deprecated.extend(options.branches or [options.actions])
            parameters.vector_action_space_type_deprecated = 0 if options.branches else 1
        else:
            parameters.action_spec.num_continuous_actions = options.actions
            parameters.action_spec.discrete_branch_sizes.extend(options.branches)

    def fill(self, entry, name, agent, step):
        options = self.options
        entry.id = self.ids[agent]
        entry.reward = self.rewards.pop((name, agent), 0)
        if options.reward is not None:
            entry.reward = options.reward
        values = [random.uniform(-0.8, 0.8) for _ in range(options.observations)]
        self.targets[name, agent] = values[0]
        failure = self.failing(step) if agent == 2 else None
        if failure in ("nan", "inf"):
            values[5] = float(failure)
        if failure == "nan-reward":
            entry.reward = float("nan")
        first, *others = options.other_team if name.endswith("=1") else options.sensors
        readings = {each: [random.uniform(-0.8, 0.8) for _ in values] for each in others}
        readings[first] = values
        for sensor in sorted(readings, key=str.lower):  # as Unity sorts them
            data = {"data": readings[sensor]}
            entry.observations.add(shape=[len(values)], float_data=data, name=sensor)
        self.masks[name, agent] = []
        for size in options.branches if options.masks else ():
            wrong = random.choice([None, *(n for n in range(size) if n != (values[0] > 0))])
            self.masks[name, agent].append(wrong)
            entry.action_mask.extend(choice == wrong for choice in range(size))
        if options.grid:
            by_pixel = [20 * channel + pixel for pixel in range(20) for channel in range(2)]
            entry.observations.add(
                shape=[2, 4, 5],
                dimension_properties=[1, 2, 2],
                float_data={"data": by_pixel if options.grid == "hwc" else range(40)},
                name="Grid",
            )
        if options.camera or name.startswith("Seeing"):
            entry.observations.add(
                shape=[3, 84, 84],
                compression_type=1,
                compressed_data=grey_png(options.corner),
                name="Camera",
            )


if __name__ == "__main__":
    FakePlayer(parse_arguments()).run()

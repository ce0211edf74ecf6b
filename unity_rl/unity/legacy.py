"""Speaking to builds of ML-Agents 0.4 to 0.10, whose protocols are API-4 to API-10."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError
from mlagents_envs.communicator_objects.command_pb2 import RESET

from unity_rl.errors import InputError, RunError
from unity_rl.settings.parameters import Sampler
from unity_rl.types import Actions, Sensor, Spec, Steps, agent_keys
from unity_rl.unity.codec import (
    STATUS_CONTINUE,
    STREAMS_PER_LAUNCH,
    MalformedEntryError,
    check_actions,
)
from unity_rl.unity.images import BadImageError, decode_picture
from unity_rl.unity.protocol import PlayerConfig

logger = logging.getLogger(__name__)

_EXTERNAL = 2  # the brain type that a trainer controls. From API-6 on, a flag says so.
_SPARE_REMEMBERED = 1024  # ids beyond the present agents' whose last entries are kept

# The messages of API-4 to API-10, as far as we read or write them. A map is declared as its list
# of entries, which is the same on the wire.
_BRAIN = {
    1: "int32 vector_size",
    2: "int32 stacks",
    3: "int32[] action_sizes",
    4: "Camera[] cameras",
    6: "int32 is_continuous",
}
_SCHEMA = {
    "Envelope": {1: "Header header", 2: "Output unity_output", 3: "Input unity_input"},
    "Header": {1: "int32 status"},
    "Output": {1: "RLOutput rl_output", 2: "Handshake rl_initialization_output"},
    "Handshake": {5: "bytes[] brains", 6: "Parameters parameters"},
    "Parameters": {1: "Parameter[] entries"},
    "Parameter": {1: "string name", 2: "float value"},
    "FirstBrain": _BRAIN | {8: "string name", 9: "int32 control"},  # API-4
    "Brain": _BRAIN | {7: "string name", 8: "int32 control"},
    "Camera": {1: "int32 width", 2: "int32 height", 3: "bool is_grey"},
    # No build fills the side channel. It is declared so that both generations read alike.
    "RLOutput": {1: "bool global_done", 2: "BrainOutput[] brains", 3: "bytes side_channel"},
    "BrainOutput": {1: "string name", 2: "Agents agents"},
    "Agents": {1: "Agent[] entries"},
    "Agent": {
        1: "float[] vector",
        2: "bytes[] images",
        7: "float reward",
        8: "bool done",
        9: "bool max_step_reached",
        10: "int32 id",
        11: "bool[] forbidden",
    },
    "Input": {1: "RLInput rl_input", 2: "Seed rl_initialization_input"},
    "Seed": {1: "int32 seed"},
    "RLInput": {
        1: "BrainInput[] brains",
        2: "Parameters parameters",
        3: "bool is_training",
        4: "int32 command",
    },
    "BrainInput": {1: "string name", 2: "Actions actions"},
    "Actions": {1: "Action[] entries"},
    "Action": {1: "float[] values"},
}


def _build_classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="legacy.proto", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            kind, name = declaration.split()
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
            kind = kind.removesuffix("[]")
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    classes = message_factory.GetMessages([file])  # in a pool of their own
    return [classes[name] for name in names]


Envelope, FirstBrain, Brain = _build_classes("Envelope", "FirstBrain", "Brain")


def legacy_version(version: str) -> int | None:
    match = re.fullmatch(r"API-([4-9]|10)", version)
    return int(match[1]) if match else None


class LegacyProtocol:
    envelope = Envelope
    listens_only_at_reset = True

    def __init__(
        self, version: int, worker: int, launch: int, seed: int, config: PlayerConfig
    ) -> None:
        self.scene_ended = False
        self._version = version
        self._worker, self._launch, self._seed = worker, launch, seed
        self._config = config
        self._brains: dict[str, Any] = {}  # those that we control
        self._readers: dict[str, BrainReader] = {}
        self._declared: list[str] = []  # the scene's parameters
        self._generators: dict[int, np.random.Generator] = {}  # by seed
        self._warnings: set[str] = set()

    def spec(self, name: str) -> Spec:
        return self._readers[name].spec

    def handshake(self, output: Any) -> bytes:
        initialization = output.rl_initialization_output
        kind = FirstBrain if self._version == 4 else Brain
        try:
            brains = list(map(kind.FromString, initialization.brains))
        except DecodeError as error:
            raise RunError(
                f"The game says that it uses ML-Agents API-{self._version}, but it describes its "
                "brains in another form. Rebuild it with an unmodified ML-Agents package."
            ) from error
        control = _EXTERNAL if self._version <= 5 else 1
        self._brains = {brain.name: brain for brain in brains if brain.control == control}
        if not self._brains:
            raise InputError(
                f"None of the scene's brains ({', '.join(brain.name for brain in brains)}) takes "
                "a trainer's actions. Set its type to External, or tick Control in the Academy."
            )
        self._declared = [entry.name for entry in initialization.parameters.entries]
        self._warn_of_what_it_lacks()
        reply = self._reply()
        reply.unity_input.rl_initialization_input.seed = self._seed
        reply.unity_input.rl_initialization_input.SetInParent()
        return reply.SerializeToString()

    def decode(self, output: Any) -> dict[str, Steps]:
        self.scene_ended = output.rl_output.global_done
        decoded = {}
        for brain in sorted(output.rl_output.brains, key=lambda each: each.name):
            name, entries = brain.name, brain.agents.entries
            if name not in self._brains or not entries:
                continue
            try:
                if name not in self._readers:
                    stream = self._launch * STREAMS_PER_LAUNCH + len(self._readers)
                    reader = BrainReader(self._brains[name], entries[0], self._worker, stream)
                    self._readers[name] = reader
                decoded[name] = self._readers[name].read(entries, self.scene_ended)
            except MalformedEntryError as error:
                raise RunError(
                    f"Player {self._worker}, brain '{name}': {error}. Give all the agents of a "
                    "brain the observations that it declares, and rebuild."
                ) from error
        return decoded

    def encode(self, actions: Mapping[str, Actions]) -> bytes:
        if self.scene_ended:
            return self.reset()
        reply = self._reply()
        rl_input = reply.unity_input.rl_input
        rl_input.SetInParent()
        for name, batch in actions.items():
            entries = rl_input.brains.add(name=name).actions.entries
            for row in np.hstack([batch.continuous.clip(-1, 1), batch.discrete]).tolist():
                entries.add(values=row)
        return reply.SerializeToString()

    def reset(self) -> bytes:
        reply = self._reply()
        rl_input = reply.unity_input.rl_input
        rl_input.command = RESET
        rl_input.is_training = self._config.engine.time_scale > 1
        rl_input.parameters.SetInParent()
        for name, sampler in self._config.parameters.items():
            if name in self._declared:
                rl_input.parameters.entries.add(name=name, value=self._draw(name, sampler))
            else:
                declared = ", ".join(self._declared) or "none"
                self._warn(f"has no parameter '{name}'. Its parameters are: {declared}")
        return reply.SerializeToString()

    def _reply(self) -> Any:
        return self.envelope(header={"status": STATUS_CONTINUE})

    def _draw(self, name: str, sampler: Sampler) -> float:
        given = sampler.sampler_parameters
        if sampler.sampler_type == "constant":
            return given.value
        self._warn(f"cannot draw random values, so '{name}' changes only when the scene is reset")
        seed = self._seed if given.seed < 0 else given.seed
        random = self._generators.setdefault(seed, np.random.default_rng(seed))
        if sampler.sampler_type == "gaussian":
            return random.normal(given.mean, given.st_dev)
        is_single = sampler.sampler_type == "uniform"
        ranges = np.array([(given.min_value, given.max_value)] if is_single else given.intervals)
        widths = ranges[:, 1] - ranges[:, 0]
        low, high = random.choice(ranges, p=widths / widths.sum() if widths.any() else None)
        return random.uniform(low, high)

    def _warn_of_what_it_lacks(self) -> None:
        settings, engine = self._config.settings, self._config.settings.engine
        screen = "width", "height", "quality_level", "target_frame_rate", "capture_frame_rate"
        keys = settings.changed("num_areas")
        if engine.time_scale > 1:  # 1 chooses the build's own settings for watching
            keys += (f"engine.{key}" for key in engine.changed("time_scale", *screen))
        if self._config.channels:
            keys.append("side_channels")
        if keys:
            self._warn(f"is too old for these settings, so they have no effect: {', '.join(keys)}")

    def _warn(self, problem: str) -> None:
        if self._worker == self._launch == 0 and problem not in self._warnings:
            self._warnings.add(problem)
            logger.warning("This build (ML-Agents API-%d) %s.", self._version, problem)


class BrainReader:
    """The entries of one brain, which is what those releases call a behaviour."""

    def __init__(self, brain: Any, first_entry: Any, worker: int, stream: int) -> None:
        sensors = [
            Sensor(f"Camera{number}", (1 if each.is_grey else 3, each.height, each.width), "uint8")
            for number, each in enumerate(brain.cameras)
        ]
        if size := len(first_entry.vector):
            stacks = max(brain.stacks, 1)
            stacking = f"StackingSensor_size{stacks}_" if stacks > 1 else ""  # as named today
            sensors.append(Sensor(f"{stacking}VectorSensor_size{size // stacks}", (size,)))
        sizes = tuple(brain.action_sizes)
        if min(sizes, default=0) < 0:
            raise MalformedEntryError(f"it announced the action sizes {list(sizes)}")
        actions = (sum(sizes), ()) if brain.is_continuous else (0, sizes)
        self.spec = Spec(tuple(sensors), *actions)
        check_actions(brain.name, self.spec)
        self._worker, self._stream = worker, stream
        self._previous: dict[int, tuple[Steps, int]] = {}  # each id's last entry

    def read(self, entries: Sequence[Any], scene_ended: bool) -> Steps:
        """A done entry joins an episode's last reward to the next one's first observation.

        It becomes an ending and a decision. The true final observation is lost, so the ending
        gets the one before. When the whole scene ends there are no decisions: a reset follows.
        """
        sent = self._decode(entries)
        ids, done = sent.keys.tolist(), sent.ended
        if scene_ended:
            rows = np.arange(len(sent))
            steps = dataclasses.replace(
                sent[rows], ended=np.ones(len(sent), bool), truncated=sent.truncated | ~done
            )
        else:
            rows = np.repeat(np.arange(len(sent)), 1 + done)
            steps, restarts = sent[rows], np.flatnonzero(np.diff(rows) == 0) + 1
            steps.ended[restarts] = steps.truncated[restarts] = False
            steps.rewards[restarts] = 0
        for row in np.flatnonzero(steps.ended & done[rows]):
            earlier, earlier_row = self._previous.get(ids[rows[row]], (sent, rows[row]))
            for sensor, before in zip(steps.observations, earlier.observations, strict=True):
                sensor[row] = before[earlier_row]
        steps.forbidden[steps.ended] = False
        steps.keys[:] = agent_keys(self._worker, self._stream, steps.keys)

        if len(self._previous) > len(ids) + _SPARE_REMEMBERED:  # destroyed agents send no ending
            self._previous.clear()
        self._previous.update((key, (sent, row)) for row, key in enumerate(ids))
        return steps

    def _decode(self, entries: Sequence[Any]) -> Steps:
        spec, count = self.spec, len(entries)
        cameras = [sensor for sensor in spec.sensors if sensor.is_image]
        size = sum(sensor.size for sensor in spec.sensors if not sensor.is_image)
        forbidden = np.zeros((count, sum(spec.discrete_branches)), bool)
        for row, entry in enumerate(entries):
            if (len(entry.vector), len(entry.images)) != (size, len(cameras)):
                raise MalformedEntryError(
                    f"agent {entry.id} sent {len(entry.vector)} values and {len(entry.images)} "
                    f"images, but the brain has {spec}"
                )
            if entry.forbidden and len(entry.forbidden) == forbidden.shape[1]:
                forbidden[row] = entry.forbidden
        try:
            observations = [
                np.stack([decode_picture(entry.images[number], each.shape) for entry in entries])
                for number, each in enumerate(cameras)
            ]
        except BadImageError as error:
            raise MalformedEntryError(f"a camera cannot be read: {error}") from error
        if size:
            observations.append(np.array([entry.vector[:] for entry in entries], np.float32))
        return Steps(
            keys=np.array([entry.id for entry in entries], np.int64),
            observations=tuple(observations),
            rewards=np.array([entry.reward for entry in entries], np.float32),
            ended=np.array([entry.done for entry in entries]),
            truncated=np.array([entry.done and entry.max_step_reached for entry in entries]),
            forbidden=forbidden,
            group_ids=np.zeros(count, np.int32),
            group_rewards=np.zeros(count, np.float32),
        )

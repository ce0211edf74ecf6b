"""Speaking to builds of ML-Agents 0.4 to 0.10, whose protocols are API-4 to API-10."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from mlagents_envs.communicator_objects.command_pb2 import RESET

from unity_rl.bridge import legacy_messages
from unity_rl.bridge.codec import STREAMS_PER_LAUNCH
from unity_rl.bridge.dialects import Briefing
from unity_rl.bridge.entries import MalformedEntryError
from unity_rl.bridge.legacy_entries import BrainReader
from unity_rl.bridge.messages import STATUS_CONTINUE
from unity_rl.errors import InputError, RunError
from unity_rl.settings.parameters import Sampler
from unity_rl.settings.run import EnvSettings
from unity_rl.steps import Actions, Spec, Steps

_EXTERNAL = 2  # the brain type that a trainer controls. From API-6 on, a flag says so.

logger = logging.getLogger(__name__)


def legacy_version(version: str) -> int | None:
    match = re.fullmatch(r"API-([4-9]|10)", version)
    return int(match[1]) if match else None


class LegacyDialect:
    envelope = legacy_messages.Envelope
    listens_only_at_reset = True

    def __init__(
        self,
        version: int,
        worker: int,
        launch: int,
        seed: int,
        settings: EnvSettings,
        briefing: Briefing,
    ) -> None:
        self.scene_ended = False
        self._version = version
        self._worker, self._launch, self._seed = worker, launch, seed
        self._settings = settings
        self._briefing = briefing
        self._brains: dict[str, Any] = {}  # those that we control
        self._readers: dict[str, BrainReader] = {}
        self._declared: list[str] = []  # the scene's parameters
        self._generators: dict[int, np.random.Generator] = {}  # by seed
        self._warnings: set[str] = set()

    def spec(self, name: str) -> Spec:
        return self._readers[name].spec

    def greet(self, output: Any) -> bytes:
        hello = output.rl_initialization_output
        kind = legacy_messages.FirstBrain if self._version == 4 else legacy_messages.Brain
        try:
            brains = list(map(kind.FromString, hello.brains))
        except DecodeError as error:
            raise RunError(f"The player's brains are not those of API-{self._version}.") from error
        control = _EXTERNAL if self._version <= 5 else 1
        self._brains = {brain.name: brain for brain in brains if brain.control == control}
        if not self._brains:
            raise InputError(
                f"None of the scene's brains ({', '.join(brain.name for brain in brains)}) takes "
                "a trainer's actions. Set its type to External, or tick Control in the Academy."
            )
        self._declared = [entry.name for entry in hello.parameters.entries]
        self._warn_of_what_it_lacks()
        reply = self._reply()
        reply.unity_input.rl_initialization_input.seed = self._seed
        reply.unity_input.rl_initialization_input.SetInParent()
        return reply.SerializeToString()

    def decode(self, output: Any) -> dict[str, Steps]:
        self.scene_ended = output.rl_output.global_done
        decoded = {}
        for report in sorted(output.rl_output.brains, key=lambda each: each.name):
            name, entries = report.name, report.agents.entries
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
        orders = reply.unity_input.rl_input
        orders.SetInParent()
        for name, batch in actions.items():
            entries = orders.brains.add(name=name).actions.entries
            for row in np.hstack([batch.continuous.clip(-1, 1), batch.discrete]).tolist():
                entries.add(values=row)
        return reply.SerializeToString()

    def reset(self) -> bytes:
        reply = self._reply()
        orders = reply.unity_input.rl_input
        orders.command = RESET
        orders.is_training = self._briefing.engine.time_scale > 1
        orders.parameters.SetInParent()
        for name, sampler in self._briefing.parameters.items():
            if name in self._declared:
                orders.parameters.entries.add(name=name, value=self._draw(name, sampler))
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
        self._warn(f"cannot sample, so '{name}' is drawn only when the whole scene is reset")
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
        settings, engine = self._settings, self._settings.engine
        screen = "width", "height", "quality_level", "target_frame_rate", "capture_frame_rate"
        keys = [*settings.idle(True, "", "num_areas")]
        if engine.time_scale > 1:  # 1 chooses the build's own settings for watching
            keys += (f"engine.{key}" for key in engine.idle(True, "", "time_scale", *screen))
        if self._briefing.channels:
            keys.append("side_channels")
        if keys:
            self._warn(f"cannot be told {', '.join(keys)}")

    def _warn(self, problem: str) -> None:
        if self._worker == self._launch == 0 and problem not in self._warnings:
            self._warnings.add(problem)
            logger.warning("This API-%d build %s.", self._version, problem)

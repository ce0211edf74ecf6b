"""What differs between generations of the protocol, and how the present one is spoken."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from unity_rl.settings.parameters import Sampler
from unity_rl.settings.run import EngineSettings, EnvSettings
from unity_rl.types import Actions, Spec, Steps
from unity_rl.unity import messages
from unity_rl.unity.codec import Codec
from unity_rl.unity.side_channels import SideChannelRouter


@dataclass
class PlayerConfig:
    """What all of a pool's players are told, whenever they start. Replace its values whole."""

    engine: EngineSettings
    parameters: Mapping[str, Sampler]
    channels: SideChannelRouter


class Dialect(Protocol):
    """An ``output`` is the ``unity_output`` of an ``envelope``, and bytes are a whole reply."""

    envelope: Any
    listens_only_at_reset: bool
    scene_ended: bool

    def spec(self, name: str) -> Spec: ...

    def greet(self, output: Any) -> bytes: ...

    def decode(self, output: Any) -> dict[str, Steps]: ...

    def encode(self, actions: Mapping[str, Actions]) -> bytes: ...

    def reset(self) -> bytes: ...


class ModernDialect:
    envelope = messages.Envelope
    listens_only_at_reset = scene_ended = False

    def __init__(
        self, worker: int, launch: int, seed: int, settings: EnvSettings, briefing: PlayerConfig
    ) -> None:
        self._codec = Codec(worker, launch, settings.float_image_order)
        self._seed = seed
        self._num_areas = settings.num_areas
        self._briefing = briefing
        self._outbox = briefing.channels.connect()
        self._engine: EngineSettings | None = None
        self._parameters: Mapping[str, Sampler] = {}

    def spec(self, name: str) -> Spec:
        return self._codec.spec(name)

    def greet(self, output: Any) -> bytes:
        hello = output.rl_initialization_output
        messages.check_protocol_version(hello.communication_version, hello.package_version)
        self._codec.decode(output)
        return messages.initialization_reply(self._seed, self._num_areas)

    def decode(self, output: Any) -> dict[str, Steps]:
        return self._codec.decode(output)

    def encode(self, actions: Mapping[str, Actions]) -> bytes:
        return self._codec.encode(actions, self._news())

    def reset(self) -> bytes:
        engine, has_changed = self._briefing.engine, self._briefing.engine != self._engine
        self._engine = engine
        frames = messages.engine_side_channel(engine) if has_changed else b""
        return messages.reset_reply(frames + self._news())

    def _news(self) -> bytes:
        """The user's messages come last, so that they have the last word."""
        frames, parameters = b"", self._briefing.parameters
        if parameters is not self._parameters:
            for place, (name, sampler) in enumerate(parameters.items()):
                if sampler != self._parameters.get(name):  # sent again, its draws would repeat
                    frames += messages.parameter_side_channel(name, sampler, self._seed + place)
            self._parameters = parameters
        return frames + self._briefing.channels.take(self._outbox)

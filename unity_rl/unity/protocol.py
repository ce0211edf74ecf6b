"""What the trainer says to a player: the handshake, resets, engine settings and parameters.

``ModernProtocol`` speaks to ML-Agents 1.0 and later, and ``LegacyProtocol``, which has the same
members, to earlier builds.
"""

import re
from collections.abc import Mapping
from typing import Any

from mlagents_envs.communicator_objects import command_pb2
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager

from unity_rl._version import __version__
from unity_rl.errors import InputError
from unity_rl.settings.parameters import Sampler, samplers_at
from unity_rl.settings.run import EngineSettings, EnvSettings
from unity_rl.types import Actions, Spec, Steps
from unity_rl.unity.codec import STATUS_CONTINUE, Codec, Envelope
from unity_rl.unity.side_channels import SideChannelRouter

PROTOCOL_VERSION = "1.5.0"


class PlayerConfig:
    """What all of a pool's players are told, whenever they start. Replace its values whole."""

    def __init__(self, settings: EnvSettings, channels: SideChannelRouter) -> None:
        self.settings = settings
        self.channels = channels
        self.engine = settings.engine
        self.parameters: Mapping[str, Sampler] = samplers_at(settings.environment_parameters, {})


class ModernProtocol:
    """An ``output`` is the ``unity_output`` of an ``envelope``, and bytes are a whole reply."""

    envelope = Envelope
    listens_only_at_reset = False  # to new environment parameters
    scene_ended = False  # the last message ended every episode, as only a legacy build's can

    def __init__(self, worker: int, launch: int, seed: int, config: PlayerConfig) -> None:
        self._codec = Codec(worker, launch, config.settings.float_image_order)
        self._seed = seed
        self._config = config
        self._outbox = config.channels.connect()
        self._engine: EngineSettings | None = None
        self._parameters: Mapping[str, Sampler] = {}

    def spec(self, name: str) -> Spec:
        return self._codec.spec(name)

    def handshake(self, output: Any) -> bytes:
        initialization = output.rl_initialization_output
        check_protocol_version(initialization.communication_version, initialization.package_version)
        self._codec.decode(output)
        return initialization_reply(self._seed, self._config.settings.num_areas)

    def decode(self, output: Any) -> dict[str, Steps]:
        return self._codec.decode(output)

    def encode(self, actions: Mapping[str, Actions]) -> bytes:
        return self._codec.encode(actions, self._side_channel_frames())

    def reset(self) -> bytes:
        engine = self._config.engine
        frames = engine_side_channel(engine) if engine != self._engine else b""
        self._engine = engine
        message = Envelope(header={"status": STATUS_CONTINUE})
        message.unity_input.rl_input.command = command_pb2.RESET
        message.unity_input.rl_input.side_channel = frames + self._side_channel_frames()
        return message.SerializeToString()

    def _side_channel_frames(self) -> bytes:
        """Changed parameters, and then the user's own messages, which thus override them."""
        frames, parameters = b"", self._config.parameters
        if parameters is not self._parameters:
            for place, (name, sampler) in enumerate(parameters.items()):
                if sampler != self._parameters.get(name):  # sent again, its draws would repeat
                    frames += parameter_side_channel(name, sampler, self._seed + place)
            self._parameters = parameters
        return frames + self._config.channels.take(self._outbox)


def check_protocol_version(version: str, package_version: str) -> None:
    if not re.fullmatch(r"1(\.\d+){0,2}", version):
        raise InputError(
            f"The game uses the ML-Agents protocol '{version}' (package "
            f"'{package_version}'), and unity-rl supports 1.0 to 1.5, and API-4 to API-10. "
            "Rebuild it with com.unity.ml-agents 1.0 or later."
        )


def initialization_reply(seed: int, num_areas: int = 1) -> bytes:
    message = Envelope(header={"status": STATUS_CONTINUE})
    initialization = message.unity_input.rl_initialization_input
    initialization.seed = seed
    initialization.communication_version = PROTOCOL_VERSION
    initialization.package_version = __version__
    initialization.num_areas = num_areas
    for capability in initialization.capabilities.DESCRIPTOR.fields:
        setattr(initialization.capabilities, capability.name, True)
    return message.SerializeToString()


def engine_side_channel(engine: EngineSettings) -> bytes:
    channel = EngineConfigurationChannel()
    channel.set_configuration_parameters(**engine.model_dump(exclude={"graphics", "monitor"}))
    return bytes(SideChannelManager([channel]).generate_side_channel_messages())


def parameter_side_channel(name: str, sampler: Sampler, seed: int) -> bytes:
    """``seed`` serves a sampler that has none of its own. The player does the drawing."""
    channel, given = EnvironmentParametersChannel(), sampler.sampler_parameters
    seed = seed % 2**31 if given.seed < 0 else given.seed
    match sampler.sampler_type:
        case "constant":
            channel.set_float_parameter(name, given.value)
        case "uniform":
            channel.set_uniform_sampler_parameters(name, given.min_value, given.max_value, seed)
        case "gaussian":
            channel.set_gaussian_sampler_parameters(name, given.mean, given.st_dev, seed)
        case "multirangeuniform":
            channel.set_multirangeuniform_sampler_parameters(name, given.intervals, seed)
    return bytes(SideChannelManager([channel]).generate_side_channel_messages())

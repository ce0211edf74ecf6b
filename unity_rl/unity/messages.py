"""The envelope of every exchange: the handshake, commands, engine settings and parameters."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from mlagents_envs.communicator_objects import command_pb2, unity_message_pb2
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager

from unity_rl._version import __version__
from unity_rl.errors import InputError
from unity_rl.settings.parameters import Sampler
from unity_rl.settings.run import EngineSettings

PROTOCOL_VERSION = "1.5.0"
STATUS_CONTINUE = 200
STATUS_CLOSE = 400


def _build_envelope_class() -> Any:
    """``UnityMessageProto``, with the per-agent parts left as bytes for NumPy to read and write.

    A nested message and a bytes field are the same on the wire, so only the schema changes.
    """
    pool = descriptor_pool.DescriptorPool()
    as_bytes = (".AgentInfoProto", ".ListAgentActionProto")

    @functools.cache
    def add(file: Any) -> None:
        for dependency in file.dependencies:
            add(dependency)
        schema = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        for message in schema.message_type:
            for field in (field for nested in message.nested_type for field in nested.field):
                if field.type_name.endswith(as_bytes):
                    field.type = field.TYPE_BYTES
                    field.ClearField("type_name")
        pool.Add(schema)

    add(unity_message_pb2.DESCRIPTOR)
    name = unity_message_pb2.UnityMessageProto.DESCRIPTOR.full_name
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


Envelope = _build_envelope_class()


def check_protocol_version(version: str, package_version: str) -> None:
    if not re.fullmatch(r"1(\.\d+){0,2}", version):
        raise InputError(
            f"The player speaks ML-Agents protocol '{version}' (package '{package_version}'), and "
            "unity-rl speaks 1.0 to 1.5, and API-4 to API-10. Rebuild it with com.unity.ml-agents "
            "1.0 or later."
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


def reset_reply(side_channel: bytes = b"") -> bytes:
    message = Envelope(header={"status": STATUS_CONTINUE})
    message.unity_input.rl_input.command = command_pb2.RESET
    message.unity_input.rl_input.side_channel = side_channel
    return message.SerializeToString()


def step_reply(actions: Mapping[str, bytes], side_channel: bytes = b"") -> bytes:
    message = Envelope()
    message.header.status = STATUS_CONTINUE
    rl_input = message.unity_input.rl_input
    rl_input.SetInParent()  # the player drops the trainer if this is absent, even with no actions
    if side_channel:
        rl_input.side_channel = side_channel
    for name, encoded in actions.items():
        rl_input.agent_actions[name] = encoded
    return message.SerializeToString()


def close_reply() -> bytes:
    return Envelope(header={"status": STATUS_CLOSE}).SerializeToString()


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

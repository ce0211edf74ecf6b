"""Recording a game of one agent as Unity's Demonstration Recorder does."""

from collections.abc import Callable
from typing import Any

from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

from . import messages
from .game import Area, Entry
from .wire import varint

_METADATA_BYTES = 33


def record(area: Area, expert: Callable[[Entry], int], episodes: int) -> bytes:
    """Each record holds the action that led to it, and a copy of the metadata ends the file."""
    entries, led_here = [], []
    for _ in range(episodes):
        episode, choice = area(), 0
        (entry,) = next(episode)
        while not entry.done:
            entries.append(entry)
            led_here.append(choice)
            choice = expert(entry)
            try:
                (entry,) = episode.send([choice])
            except StopIteration as end:
                (entry,) = end.value
        entries.append(entry)
        led_here.append(choice)

    side, greeting = entries[0].agent.side, messages.status_only(messages.OK)
    messages.add_brain_parameters(greeting, side.name, 0, (side.choices,))
    records = list(greeting.unity_output.rl_initialization_output.brain_parameters)
    for entry, choice in zip(entries, led_here, strict=True):
        records.append(AgentInfoActionPairProto(action_info={"discrete_actions": [choice]}))
        messages.fill_entry(records[-1].agent_info, entry, agent_id=0, group_id=0)
    metadata = DemonstrationMetaProto(
        api_version=1,
        number_steps=len(entries),
        number_episodes=episodes,
        mean_reward=sum(entry.reward for entry in entries) / episodes,
    )
    head = _framed(metadata).ljust(_METADATA_BYTES, b"\0")
    return head + b"".join(map(_framed, records)) + metadata.SerializeToString()


def _framed(message: Any) -> bytes:
    return varint(message.ByteSize()) + message.SerializeToString()

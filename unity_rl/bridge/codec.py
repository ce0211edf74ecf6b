"""One player's messages to arrays, and arrays to replies."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from unity_rl.bridge import messages
from unity_rl.bridge.actions import ActionEncoder
from unity_rl.bridge.entries import MalformedEntryError, decode_entries, read_spec
from unity_rl.bridge.gather import EntryGatherer, UnusualLayoutError
from unity_rl.errors import RunError
from unity_rl.steps import Actions, Spec, Steps, agent_keys


def behavior_name(wire_name: str) -> str:
    """``Walker?team=1`` is ``Walker``."""
    return re.sub(r"\?team=-?\d+$", "", wire_name)


class _Stream:
    """One team of one behaviour."""

    def __init__(self, number: int, parameters: Any, first_entry: bytes) -> None:
        self.number = number
        self.spec = read_spec(parameters, first_entry)
        self.encoder = ActionEncoder(self.spec)
        self._gatherer = EntryGatherer(self.spec, first_entry)

    def decode(self, entries: Sequence[bytes]) -> Steps:
        try:
            return self._gatherer.gather(entries)
        except UnusualLayoutError:
            return decode_entries(entries, self.spec)


class Codec:
    """Learns a player's behaviours as they appear. Names here keep their team suffix."""

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._parameters: dict[str, Any] = {}
        self._streams: dict[str, _Stream] = {}

    def spec(self, name: str) -> Spec:
        return self._streams[name].spec

    def decode(self, output: Any) -> dict[str, Steps]:
        """Read the ``unity_output`` of an envelope. Behaviours with no entries are left out."""
        for parameters in output.rl_initialization_output.brain_parameters:
            self._parameters[parameters.brain_name] = parameters
        decoded = {}
        lists = output.rl_output.agentInfos
        for name in sorted(lists):  # the order of a protobuf map varies between processes
            entries = lists[name].value[:]
            if not entries:
                continue
            try:
                stream = self._streams.get(name) or self._open_stream(name, entries[0])
                steps = stream.decode(entries)
            except (MalformedEntryError, DecodeError) as error:
                raise RunError(
                    f"Player {self._worker}, behaviour '{name}': {error}. Give all the agents of "
                    "a behaviour the same sensors and actions, and rebuild."
                ) from error
            keys = agent_keys(self._worker, stream.number, steps.keys)
            decoded[name] = dataclasses.replace(steps, keys=keys)
        return decoded

    def encode(self, actions: Mapping[str, Actions]) -> bytes:
        return messages.step_reply(
            {name: self._streams[name].encoder.encode(batch) for name, batch in actions.items()}
        )

    def _open_stream(self, name: str, first_entry: bytes) -> _Stream:
        if name not in self._parameters:
            raise MalformedEntryError("it sent agents without announcing their actions")
        self._streams[name] = _Stream(len(self._streams), self._parameters[name], first_entry)
        return self._streams[name]

"""Side channels: messages that travel beside the steps, between Python and every player."""

import contextlib
import itertools
import logging
import struct
import uuid
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Final

from mlagents_envs.side_channel import IncomingMessage, SideChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.float_properties_channel import FloatPropertiesChannel

from unity_rl.errors import InputError, RunError
from unity_rl.types import Statistic

logger = logging.getLogger(__name__)

_AGGREGATIONS: Final = ("mean", "latest", "sum", "histogram")
STATISTICS_CHANNEL = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
_FRAME_HEADER = struct.Struct("<16sI")
_MOST_WARNINGS = 10
# Of each channel's messages since the first reset, how much is kept for players yet to start.
_MOST_KEPT_MESSAGES = 1000
_MOST_KEPT_BYTES = 16 * 1024**2


class Outbox:
    """What one player has yet to be sent."""

    def __init__(self, frames: Iterable[bytes]) -> None:
        self.frames = list(frames)


class SideChannelRouter:
    """A queued message goes to every player, and a channel receives from them all.

    A player that starts late or again gets the earlier messages in their order, but only the
    latest value of each property and parameter.
    """

    def __init__(self, channels: Iterable[SideChannel] = ()) -> None:
        self._channels: dict[bytes, SideChannel] = {}
        for channel in [channels] if isinstance(channels, SideChannel) else channels:
            if not isinstance(channel, SideChannel):
                raise InputError(
                    f"side_channels takes instances of mlagents_envs' SideChannel, not {channel!r}."
                )
            if self._channels.setdefault(channel.channel_id.bytes_le, channel) is not channel:
                raise InputError(
                    f"Two side channels have the id {channel.channel_id}. Give each its own."
                )
        kinds = FloatPropertiesChannel | EnvironmentParametersChannel
        # Their messages begin with the name of the value that they set.
        self._keyed = {key for key, each in self._channels.items() if isinstance(each, kinds)}
        self._outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()
        self._history: dict[Hashable, bytes] = {}  # what a player that starts now is sent
        self._numbers = itertools.count()  # the keys there of messages that set no named value
        self._recent: dict[bytes, deque[int]] = defaultdict(deque)  # by channel
        self._recent_bytes: Counter[bytes] = Counter()
        self._has_dropped: dict[bytes, bool] = {}  # by channel: whether that has been warned of
        self.is_opening = True  # until anything is sent. Messages until then are kept for good.
        self._unknown = {STATISTICS_CHANNEL}

    def __bool__(self) -> bool:
        return bool(self._channels)

    def listen(self, channel: SideChannel) -> None:
        """Add a channel of unity-rl's own that only receives. Call it before a pool is opened."""
        self._channels[channel.channel_id.bytes_le] = channel

    def connect(self) -> Outbox:
        for key in [key for key, has_warned in self._has_dropped.items() if not has_warned]:
            self._has_dropped[key] = True
            logger.warning(
                "Side channel %s has sent too many messages to repeat them all. A player that "
                "starts now gets those from before the first reset, and the last %d messages.",
                *(uuid.UUID(bytes_le=key), len(self._recent[key])),
            )
        outbox = Outbox(self._history.values())
        self._outboxes.add(outbox)
        return outbox

    def take(self, outbox: Outbox) -> bytes:
        for key, channel in self._channels.items():
            queued, channel.message_queue = channel.message_queue, []
            for payload in map(bytes, queued):
                self._post(key, payload)
        self.is_opening = False
        frames, outbox.frames = outbox.frames, []
        return b"".join(frames)

    def deliver(self, frames: bytes) -> None:
        for key, payload in split_frames(frames):
            if key in self._channels:
                _call_channel(self._channels[key], payload)
            elif key not in self._unknown and len(self._unknown) <= _MOST_WARNINGS:
                self._unknown.add(key)
                logger.warning(
                    "The scene sends on side channel %s. To receive that, pass its channel in "
                    "side_channels, from Python.",
                    uuid.UUID(bytes_le=key),
                )

    def for_actor(self) -> "RemoteRouter":
        return RemoteRouter(self._keyed, bool(self))

    def _post(self, key: bytes, payload: bytes) -> None:
        frame = _FRAME_HEADER.pack(key, len(payload)) + payload
        for outbox in self._outboxes:
            outbox.frames.append(frame)
        if key in self._keyed:
            self._history[key, IncomingMessage(payload).read_string()] = frame
            return
        number = next(self._numbers)
        self._history[number] = frame
        if self.is_opening:
            return
        recent, sizes = self._recent[key], self._recent_bytes
        recent.append(number)
        sizes[key] += len(frame)
        while len(recent) > (_MOST_KEPT_MESSAGES if sizes[key] <= _MOST_KEPT_BYTES else 1):
            sizes[key] -= len(self._history.pop(recent.popleft()))
            self._has_dropped.setdefault(key, False)


class RemoteRouter(SideChannelRouter):
    """A Ray actor's router. The channels stay with the trainer, and it passes their bytes on."""

    def __init__(self, keyed: set[bytes], has_channels: bool) -> None:
        super().__init__()
        self._keyed, self._has_channels = keyed, has_channels
        self._received: list[bytes] = []

    def __bool__(self) -> bool:
        return self._has_channels

    def __reduce__(self) -> tuple[type, tuple[set[bytes], bool]]:
        return RemoteRouter, (self._keyed, self._has_channels)

    def post(self, frames: bytes) -> None:
        for key, payload in split_frames(frames):
            self._post(key, payload)

    def deliver(self, frames: bytes) -> None:
        self._received.append(frames)

    def take_received(self) -> bytes:
        received, self._received = self._received, []
        return b"".join(received)


def split_frames(frames: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each one's channel and payload. One that is cut short is left out."""
    position = 0
    while position + _FRAME_HEADER.size <= len(frames):
        channel, size = _FRAME_HEADER.unpack_from(frames, position)
        position += _FRAME_HEADER.size + size
        if position <= len(frames):
            yield channel, frames[position - size : position]


def read_statistics(frames: bytes) -> list[Statistic]:
    """What Unity's ``StatsRecorder`` sent. Malformed messages are skipped."""
    statistics = []
    for payload in (each for key, each in split_frames(frames) if key == STATISTICS_CHANNEL):
        with contextlib.suppress(struct.error, IndexError):
            length = min(struct.unpack_from("<I", payload)[0], len(payload))
            name, value, kind = struct.unpack_from(f"<{length}sfI", payload, 4)
            if name:
                text = name.decode(errors="replace")
                statistics.append(Statistic(text, value, _AGGREGATIONS[kind]))
    return statistics


def _call_channel(channel: SideChannel, payload: bytes) -> None:
    try:
        channel.on_message_received(IncomingMessage(payload))
    except Exception as error:
        raise RunError(
            f"The side channel {type(channel).__name__} failed on a message with {error!r}."
        ) from error

"""The server's side of one gRPC connection: HTTP/2 frames (RFC 9113) in, and frames out.

A player makes one unary call at a time, always of the same method, so little of HTTP/2 is needed.
Headers are never decoded. Nothing here touches a socket.
"""

import io
import logging
import struct
from dataclasses import dataclass, field
from enum import IntEnum

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 1024**3
MAX_FRAME_BYTES = 256 * 1024
MAX_HEADER_BYTES = 64 * 1024

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME_HEADER = struct.Struct(">IBI")  # (length << 8) | type, flags, stream
_SETTING = struct.Struct(">HI")
_MESSAGE_PREFIX = struct.Struct(">BI")  # whether it is compressed, and its length

_DATA, _HEADERS, _PRIORITY, _RST_STREAM, _SETTINGS = range(5)
_PUSH_PROMISE, _PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = range(5, 10)
_END_STREAM = _ACK = 0x1
_END_HEADERS, _PADDED, _HAS_PRIORITY = 0x4, 0x8, 0x20
_MAX_CONCURRENT_STREAMS, _INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 3, 4, 5
_FIXED_LENGTHS = {_PRIORITY: 5, _RST_STREAM: 4, _PING: 8, _WINDOW_UPDATE: 4}
_PRIORITY_BYTES = 5
_31_BITS = _LARGEST_WINDOW = 2**31 - 1
_DEFAULT_WINDOW = 65_535
_FRAME_SIZES = range(2**14, 2**24)  # the first is the default
_WINDOW_REFILL_BYTES = 2**24

# The first time that a connection names a method, HPACK can only spell it out, plainly or in its
# Huffman code. So a search finds it. The shorter service is that of API-10 and earlier.
_EXCHANGE_PATHS = (
    b"/communicator_objects.UnityToExternalProto/Exchange",
    b"/communicator_objects.UnityToExternal/Exchange",
    bytes.fromhex("6087a69b6a310693d911e3e852250bf0a8c9f5bcf83ca4b6543a35d8749d8c1e4938ea98bf"),
    bytes.fromhex("6087a69b6a310693d911e3e852250bf0a8c9f5bcf83ca4b6543a18c1e4938ea98b"),
)


class ErrorCode(IntEnum):
    """HTTP/2's."""

    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    ENHANCE_YOUR_CALM = 11


class Status(IntEnum):
    """gRPC's."""

    ALREADY_EXISTS = 6
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13


class ProtocolError(Exception):
    """The connection cannot go on."""

    def __init__(self, reason: str, code: ErrorCode = ErrorCode.PROTOCOL_ERROR) -> None:
        super().__init__(reason)
        self.code = code


@dataclass(slots=True)
class _Call:
    stream: int
    window: int  # how many more bytes the client takes on this stream
    prefix: bytes = b""
    message: io.BytesIO = field(default_factory=io.BytesIO)  # which gives bytes without a copy
    is_received: bool = False
    unsent: memoryview | None = None  # the rest of the reply


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME_HEADER.pack(len(payload) << 8 | kind, flags, stream) + payload


def _header(name: str, value: str) -> bytes:
    """HPACK's literal that is not indexed, for texts of under 127 bytes."""
    assert len(value) < 127
    return b"\0%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())


_NO_HEADER_TABLE = b"\x20"  # so no size that the client asks for can be too small
_REPLY_HEADERS = b"\x88" + _header("content-type", "application/grpc")  # 0x88 is ":status: 200"
_SUCCESS = _header("grpc-status", "0")


class Connection:
    """Give ``receive`` what arrives, and send and remove what gathers in ``output``.

    It keeps at most one frame, one block of headers, one request and one reply.
    """

    def __init__(self) -> None:
        self.output = bytearray()
        self.calls_exchange = False  # it has named ML-Agents' method
        self._unread = bytearray()  # the start of a frame
        self._has_preface = self._has_settings = False
        self._call: _Call | None = None
        self._last_stream = 0
        self._open_headers: tuple[int, int] | None = None  # their stream and first flags
        self._header_block = bytearray()
        self._table_update = _NO_HEADER_TABLE
        self._received_bytes = 0  # since the client's window was last refilled
        self._window = self._initial_window = _DEFAULT_WINDOW
        self._frame_size = _FRAME_SIZES[0]

    def awaits_reply(self, stream: int) -> bool:
        call = self._call
        return call is not None and call.stream == stream and call.unsent is None

    def receive(self, data: bytes | memoryview) -> tuple[int, bytes] | None:
        """The stream and the message of a request that is now whole, and was not cancelled."""
        if self._unread:
            self._unread += data
        view = memoryview(self._unread or data)
        try:
            position = 0 if self._has_preface else self._read_preface(view)
            if self._has_preface:
                position = self._read_frames(view, position)
        except ProtocolError as error:
            self.go_away(error.code, str(error))
            raise
        if position or not self._unread:
            self._unread = bytearray(view[position:])

        call = self._call
        if call is None or not call.is_received or call.message.closed:
            return None
        with call.message:
            return call.stream, call.message.getvalue()

    def reply(self, stream: int, message: bytes) -> None:
        """It does nothing if the client has cancelled that call."""
        if self._call and self.awaits_reply(stream):
            self._write_headers(stream, _REPLY_HEADERS, 0)
            self._call.unsent = memoryview(_MESSAGE_PREFIX.pack(False, len(message)) + message)
            self._write_data()

    def refuse(self, status: Status, reason: str) -> None:
        """End the present call with an error."""
        assert self._call
        call, self._call = self._call, None
        trailers = _header("grpc-status", str(status.value)) + _header("grpc-message", reason)
        self._write_headers(call.stream, _REPLY_HEADERS + trailers, _END_STREAM)
        if not call.is_received:  # this spares the client the rest of its request
            self.output += _frame(_RST_STREAM, 0, call.stream, ErrorCode.NO_ERROR.to_bytes(4))

    def go_away(self, code: ErrorCode = ErrorCode.NO_ERROR, reason: str = "") -> None:
        """Tell the client to hang up once its present call has ended."""
        if self._has_preface:
            payload = self._last_stream.to_bytes(4) + code.to_bytes(4) + reason.encode()
            self.output += _frame(_GOAWAY, 0, 0, payload)

    def _read_preface(self, data: memoryview) -> int:
        """How many bytes it has read."""
        if not _PREFACE.startswith(data[: len(_PREFACE)]):
            raise ProtocolError("This is not HTTP/2.")
        if len(data) < len(_PREFACE):
            return 0
        self._has_preface = True
        # A stream's window holds the largest message, so only the connection's needs refilling.
        settings = (
            _SETTING.pack(_MAX_CONCURRENT_STREAMS, 1)
            + _SETTING.pack(_INITIAL_WINDOW_SIZE, _LARGEST_WINDOW)
            + _SETTING.pack(_MAX_FRAME_SIZE, MAX_FRAME_BYTES)
        )
        self.output += _frame(_SETTINGS, 0, 0, settings)
        self.output += _frame(_WINDOW_UPDATE, 0, 0, (_LARGEST_WINDOW - _DEFAULT_WINDOW).to_bytes(4))
        return len(_PREFACE)

    def _read_frames(self, data: memoryview, position: int) -> int:
        """Returns the position after the last whole frame."""
        while (start := position + _FRAME_HEADER.size) <= len(data):
            length_and_kind, flags, stream = _FRAME_HEADER.unpack_from(data, position)
            length, kind = length_and_kind >> 8, length_and_kind & 0xFF
            if length > MAX_FRAME_BYTES or length != _FIXED_LENGTHS.get(kind, length):
                raise ProtocolError(f"A frame has {length} bytes.", ErrorCode.FRAME_SIZE_ERROR)
            if start + length > len(data):
                break
            position = start + length
            self._read_frame(kind, flags, stream & _31_BITS, data[start:position])
        return position

    def _read_frame(self, kind: int, flags: int, stream: int, payload: memoryview) -> None:
        """PRIORITY and unknown frames are ignored. So is GOAWAY, since the client then hangs up."""
        if self._open_headers:
            if kind != _CONTINUATION or stream != self._open_headers[0]:
                raise ProtocolError("A block of headers was interrupted.")
            self._read_header_fragment(flags, payload)
        elif not self._has_settings and kind != _SETTINGS:
            raise ProtocolError("The first frame must be SETTINGS.")
        elif kind == _DATA:
            self._read_data(flags, stream, payload)
        elif kind == _HEADERS:
            if stream % 2 == 0:
                raise ProtocolError("A client's streams have odd numbers.")
            self._open_headers = stream, flags
            skipped = _PRIORITY_BYTES if flags & _HAS_PRIORITY else 0
            self._read_header_fragment(flags, _content(payload, flags, skipped))
        elif kind == _WINDOW_UPDATE:
            self._read_window_update(stream, int.from_bytes(payload) & _31_BITS)
        elif kind == _RST_STREAM and stream:
            if self._call and self._call.stream == stream:
                self._call = None
        elif kind == _PING and not stream:
            if not flags & _ACK:
                self.output += _frame(_PING, _ACK, 0, bytes(payload))
        elif kind == _SETTINGS and not stream:
            self._read_settings(flags, payload)
        elif kind in (_RST_STREAM, _PING, _SETTINGS, _PUSH_PROMISE, _CONTINUATION):
            raise ProtocolError(f"A frame of type {kind} is out of place.")

    def _read_header_fragment(self, flags: int, fragment: memoryview) -> None:
        assert self._open_headers
        self._header_block += fragment
        if len(self._header_block) > MAX_HEADER_BYTES:
            raise ProtocolError("The headers are too large.", ErrorCode.ENHANCE_YOUR_CALM)
        if not flags & _END_HEADERS:
            return
        (stream, first_flags), self._open_headers = self._open_headers, None
        if not self.calls_exchange:
            self.calls_exchange = any(path in self._header_block for path in _EXCHANGE_PATHS)
        self._header_block.clear()
        if stream > self._last_stream:
            self._open_call(stream)
        if first_flags & _END_STREAM and (call := self._receiving_call(stream)):
            self._end_request(call)

    def _open_call(self, stream: int) -> None:
        self._last_stream = stream
        if self._call:
            self.output += _frame(_RST_STREAM, 0, stream, ErrorCode.REFUSED_STREAM.to_bytes(4))
            return
        self._call = _Call(stream, self._initial_window)
        if not self.calls_exchange:
            self.refuse(Status.UNIMPLEMENTED, "This port serves only an ML-Agents player.")

    def _receiving_call(self, stream: int) -> _Call | None:
        """None for a stream that is closed: its frames may have been under way at the time."""
        if self._call is None or self._call.stream != stream:
            if stream % 2 == 0 or stream > self._last_stream:
                raise ProtocolError("There is data for a stream that was never opened.")
            return None
        if self._call.is_received:
            raise ProtocolError("There is data after a request's end.", ErrorCode.STREAM_CLOSED)
        return self._call

    def _read_data(self, flags: int, stream: int, payload: memoryview) -> None:
        self._received_bytes += len(payload)
        if self._received_bytes >= _WINDOW_REFILL_BYTES:
            self.output += _frame(_WINDOW_UPDATE, 0, 0, self._received_bytes.to_bytes(4))
            self._received_bytes = 0
        content = _content(payload, flags)
        if call := self._receiving_call(stream):
            missing = _MESSAGE_PREFIX.size - len(call.prefix)
            call.prefix += content[:missing]
            call.message.write(content[missing:])
            if flags & _END_STREAM:
                self._end_request(call)
            else:
                self._check_request(call)

    def _end_request(self, call: _Call) -> None:
        call.is_received = True
        self._check_request(call)

    def _check_request(self, call: _Call) -> None:
        """As it arrives, so that one which will be refused is not stored first."""
        received = len(call.prefix) - _MESSAGE_PREFIX.size + call.message.tell()
        is_compressed, length = _MESSAGE_PREFIX.unpack(call.prefix) if received >= 0 else (0, 0)
        if is_compressed:
            status = Status.UNIMPLEMENTED
            reason = "The message is compressed. Turn off gRPC's compression in the game."
        elif length > MAX_MESSAGE_BYTES:
            status = Status.RESOURCE_EXHAUSTED
            reason = (
                f"The message has {length:,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}. "
                "Use fewer agents or smaller observations."
            )
        elif received > length or (call.is_received and received < length):
            status, reason = Status.INTERNAL, "A call must hold exactly one whole message."
        else:
            return
        logger.warning("A player's call was refused. %s", reason)
        self.refuse(status, reason)

    def _read_settings(self, flags: int, payload: memoryview) -> None:
        if len(payload) % _SETTING.size or (flags & _ACK and payload):
            raise ProtocolError("SETTINGS has a wrong length.", ErrorCode.FRAME_SIZE_ERROR)
        if flags & _ACK:
            return
        self._has_settings = True
        for name, value in _SETTING.iter_unpack(payload):
            if name == _INITIAL_WINDOW_SIZE:
                if self._call:  # its window may become negative
                    self._call.window = _checked(self._call.window + value - self._initial_window)
                self._initial_window = _checked(value)
            elif name == _MAX_FRAME_SIZE:
                if value not in _FRAME_SIZES:
                    raise ProtocolError(f"Frames cannot be limited to {value} bytes.")
                self._frame_size = value
        self.output += _frame(_SETTINGS, _ACK, 0)
        self._write_data()

    def _read_window_update(self, stream: int, increment: int) -> None:
        if not increment:
            raise ProtocolError("A window cannot grow by 0.")
        if not stream:
            self._window = _checked(self._window + increment)
        elif self._call and self._call.stream == stream:
            self._call.window = _checked(self._call.window + increment)
        self._write_data()

    def _write_headers(self, stream: int, block: bytes, flags: int) -> None:
        self.output += _frame(_HEADERS, flags | _END_HEADERS, stream, self._table_update + block)
        self._table_update = b""

    def _write_data(self) -> None:
        """As much of the reply as the client's windows allow."""
        call = self._call
        if call is None or call.unsent is None:
            return
        while call.unsent:
            size = min(len(call.unsent), self._frame_size, self._window, call.window)
            if size <= 0:
                return
            self.output += _FRAME_HEADER.pack(size << 8 | _DATA, 0, call.stream)
            self.output += call.unsent[:size]
            call.unsent = call.unsent[size:]
            self._window -= size
            call.window -= size
        self._write_headers(call.stream, _SUCCESS, _END_STREAM)
        self._call = None


def _content(payload: memoryview, flags: int, skipped: int = 0) -> memoryview:
    """Without its padding, and without the ``skipped`` bytes at its start."""
    start, end = skipped, len(payload)
    if flags & _PADDED:
        start, end = start + 1, end - int.from_bytes(payload[:1])
    if start > end:
        raise ProtocolError("A frame is shorter than its padding.")
    return payload[start:end]


def _checked(window: int) -> int:
    if window > _LARGEST_WINDOW:
        raise ProtocolError("A window is too large.", ErrorCode.FLOW_CONTROL_ERROR)
    return window

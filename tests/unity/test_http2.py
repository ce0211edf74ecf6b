"""Our frames against those of ``h2``, a complete and strict HTTP/2, and against bad input."""

import contextlib
import random
import struct
import tracemalloc

import h2.config
import h2.connection
import hpack
import pytest
from grpc_relay import EXCHANGE
from h2 import events
from h2.settings import SettingCodes
from hyperframe import frame as frames

from unity_rl.unity import http2
from unity_rl.unity.http2 import Connection, ErrorCode, ProtocolError

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
LEGACY = "/communicator_objects.UnityToExternal/Exchange"
LARGEST_WINDOW = 2**31 - 1


def request_headers(path=EXCHANGE):
    return [(":method", "POST"), (":scheme", "http"), (":path", path), (":authority", "localhost")]


def prefixed(message):
    return struct.pack(">BI", 0, len(message)) + message


def raw(kind, flags=0, stream=0, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def opening(stream=1):
    return raw(1, 0x4, stream, hpack.Encoder().encode(request_headers()))


def greeted():
    server = Connection()
    server.receive(PREFACE + raw(4))
    server.output.clear()
    return server


def frames_in(data):
    found, data = [], memoryview(bytes(data))
    while data:
        frame, length = frames.Frame.parse_frame_header(data[:9])
        frame.parse_body(data[9 : 9 + length])
        found.append(frame)
        data = data[9 + length :]
    return found


class Link:
    """An ``h2`` client joined to our server. It raises if we break a window or a frame size."""

    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.client = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="ascii"))
        self.client.initiate_connection()
        self.server = Connection()
        self.requests, self.events, self.pings = [], [], []
        self.deliver()

    def deliver(self, extra=b""):
        """Both ways until neither has more to say. We get the bytes in pieces of any size."""
        data = self.client.data_to_send() + extra
        while data or self.server.output:
            while data:
                size = self.random.choice([1, 2, 9, 100, 20_000, 10**6])
                if request := self.server.receive(data[:size]):
                    self.requests.append(request)
                data = data[size:]
            # One by one, since h2 applies a change of its settings only between two reads.
            for frame in frames_in(self.server.output):
                self.events += self.client.receive_data(frame.serialize())
            self.server.output.clear()
            data = self.client.data_to_send()

    def take(self, kind):
        taken = [each for each in self.events if isinstance(each, kind)]
        self.events = [each for each in self.events if not isinstance(each, kind)]
        return taken

    def open(self, path=EXCHANGE, extra=(), **options):
        stream = self.client.get_next_available_stream_id()
        self.client.send_headers(stream, [*request_headers(path), *extra], **options)
        return stream

    def call(self, body, path=EXCHANGE, end=True):
        stream = self.open(path)
        self.client.send_data(stream, body, end_stream=end)
        self.deliver()
        return stream

    def refusal(self):
        (response,) = self.take(events.ResponseReceived)
        assert response.stream_ended
        headers = dict(response.headers)
        return int(headers["grpc-status"]), headers["grpc-message"]

    def disturb(self, stream):
        """Something that may come between any two frames."""
        choose, extra = self.random.choice, b""
        match self.random.randrange(12):
            case 0:
                self.pings.append(self.random.randbytes(8))
                self.client.ping(self.pings[-1])
            case 1:
                self.client.prioritize(choose([stream, stream + 2]), weight=7)
            case 2:
                size = choose([0, 1, 500, 65_535, 10**6])
                self.client.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: size})
            case 3:
                size = choose([2**14, 20_000, 2**24 - 1])
                self.client.update_settings({SettingCodes.MAX_FRAME_SIZE: size})
            case 4:
                self.client.update_settings({SettingCodes.HEADER_TABLE_SIZE: choose([0, 4096])})
            case 5:
                junk = self.random.randbytes(choose([0, 4, 300]))
                extra = raw(choose([0x0B, 0xFE]), choose([0, 0xFF]), choose([0, stream]), junk)
            case 6:
                extra = raw(6, 0x1, 0, bytes(8))  # the answer to a ping that we never sent
        self.deliver(extra)

    def send_in_pieces(self, stream, body):
        choose = self.random.choice
        while body:
            size = choose([0, 1, 3, 1000, 16_384, self.client.max_outbound_frame_size - 256])
            ends = size >= len(body) and choose([True, False])
            padding = choose([None, None, 0, 1, 255])
            self.client.send_data(stream, body[:size], end_stream=ends, pad_length=padding)
            body = body[size:]
            self.disturb(stream)
            if ends:
                return
        assert not self.requests
        if choose([True, False]):
            self.client.end_stream(stream)
        else:
            self.client.send_headers(stream, [("trailer", "yes")], end_stream=True)
        self.deliver()

    def read_reply(self, stream):
        """Opens the windows only now and then, and by odd amounts."""
        for _ in range(10_000):
            self.deliver()
            if self.take(events.StreamEnded):
                (response,) = self.take(events.ResponseReceived)
                (trailers,) = self.take(events.TrailersReceived)
                assert response.stream_id == stream
                assert response.headers == [
                    (":status", "200"),
                    ("content-type", "application/grpc"),
                ]
                assert trailers.headers == [("grpc-status", "0")]
                return b"".join(each.data for each in self.take(events.DataReceived))
            increment = self.random.choice([1, 77, 30_000, 200_000])
            self.client.increment_flow_control_window(increment, self.random.choice([None, stream]))
            self.deliver()
            self.disturb(stream)
        raise AssertionError("the reply never ended")


@pytest.mark.parametrize("seed", range(40))
def test_any_conversation_carries_the_same_messages_both_ways(seed):
    link = Link(seed)
    choose, randbytes = link.random.choice, link.random.randbytes
    sizes = [0, 1, 3400, 16_379, 16_380, 65_530, 65_531, 400_000]
    for _ in range(12):
        request, reply = randbytes(choose(sizes)), randbytes(choose(sizes))
        priority = choose([{}, {"priority_weight": 3, "priority_depends_on": 0}])
        stream = link.open(choose([EXCHANGE, LEGACY]), [("note", randbytes(9).hex())], **priority)
        fate = choose(["answered"] * 5 + ["cancelled early", "cancelled late"])
        if fate == "cancelled early":
            link.client.send_data(stream, prefixed(request)[:4])
        else:
            link.send_in_pieces(stream, prefixed(request))
            assert link.requests.pop() == (stream, request)
        if fate != "answered":
            link.client.reset_stream(stream)
        link.deliver()
        link.server.reply(stream, reply)
        if fate == "answered":
            assert link.read_reply(stream) == prefixed(reply)
        assert not link.server.output
        assert not link.requests
    assert [each.ping_data for each in link.take(events.PingAckReceived)] == link.pings
    assert not link.take((events.StreamReset, events.ConnectionTerminated))


@pytest.mark.parametrize("seed", range(40))
def test_headers_may_be_padded_and_split_anywhere_and_h2_reads_them_alike(seed):
    rng = random.Random(seed)
    path = rng.choice([EXCHANGE, LEGACY, EXCHANGE[:-1], "/grpc.health.v1.Health/Check"])
    block = hpack.Encoder().encode(request_headers(path), huffman=rng.random() < 0.5)
    cuts = sorted(rng.choices(range(len(block) + 1), k=rng.randrange(4)))
    first, *others = (block[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
    flags = rng.sample(["PADDED", "PRIORITY"], rng.randrange(3))
    padding = rng.randrange(256) * ("PADDED" in flags)
    parts = [frames.HeadersFrame(1, first, flags=flags, pad_length=padding)]
    parts += [frames.ContinuationFrame(1, each) for each in others]
    parts[-1].flags.add("END_HEADERS")
    parts.append(frames.DataFrame(1, prefixed(b"hello"), flags=["END_STREAM"]))
    data = PREFACE + raw(4) + b"".join(each.serialize() for each in parts)

    oracle = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    (seen,) = (e for e in oracle.receive_data(data) if isinstance(e, events.RequestReceived))
    is_exchange = dict(seen.headers)[b":path"].decode() in (EXCHANGE, LEGACY)
    assert Connection().receive(data) == ((1, b"hello") if is_exchange else None)


def test_a_reply_waits_out_a_window_that_a_setting_made_negative():
    server = greeted()
    server.receive(raw(8, 0, 0, (10**6).to_bytes(4)) + opening() + raw(0, 1, 1, prefixed(b"")))

    def sent_after(data):
        server.receive(data)
        sent, server.output = frames_in(server.output), bytearray()
        return sum(len(each.data) for each in sent if isinstance(each, frames.DataFrame))

    server.reply(1, bytes(100_000))
    assert sent_after(b"") == 65_535
    assert sent_after(raw(4, payload=struct.pack(">HI", 4, 65_535 - 1000))) == 0
    assert sent_after(raw(8, 0, 1, (1010).to_bytes(4))) == 10
    assert sent_after(raw(4, payload=struct.pack(">HI", 4, 65_535))) == 1000


def test_the_clients_window_is_refilled_even_by_calls_that_were_refused():
    link, piece = Link(), bytes(http2.MAX_FRAME_BYTES)
    for _ in range(200):
        link.call(b"\1" + piece[1:])
    assert link.client.outbound_flow_control_window > LARGEST_WINDOW - 64 * len(piece)


def test_another_method_is_refused_and_the_connection_goes_on():
    link = Link()
    link.call(prefixed(b""), "/grpc.health.v1.Health/Check")
    assert link.refusal() == (12, "This port serves only an ML-Agents player.")
    stream = link.call(prefixed(b"hello"))
    assert link.requests == [(stream, b"hello")]


@pytest.mark.parametrize(
    ("body", "end", "status", "reason"),
    [
        (struct.pack(">BI", 1, 50), False, 12, "Turn off gRPC's compression"),
        (struct.pack(">BI", 0, 2**30 + 1), False, 8, "1,073,741,825 bytes.* fewer agents"),
        (struct.pack(">BI", 0, 2**32 - 1), False, 8, "4,294,967,295 bytes"),
        (prefixed(b"one") + prefixed(b"two"), False, 13, "exactly one"),
        (prefixed(b"short")[:-1], True, 13, "exactly one"),
        (b"", True, 13, "exactly one"),
    ],
)
def test_a_bad_message_is_refused_as_soon_as_that_shows(body, end, status, reason, caplog):
    link = Link()
    link.call(body, end=end)
    found, text = link.refusal()
    assert found == status
    assert all(part in text for part in reason.split(".*"))
    assert text in caplog.text
    assert len(link.take(events.StreamReset)) == (not end)
    stream = link.call(prefixed(b"next"))
    assert link.requests == [(stream, b"next")]


def test_a_second_call_at_once_is_refused_and_the_first_is_kept():
    server = greeted()
    assert server.receive(opening(1) + raw(0, 1, 1, prefixed(b"first"))) == (1, b"first")
    assert server.receive(opening(3) + raw(0, 1, 3, prefixed(b"second"))) is None
    (reset,) = frames_in(server.output)
    assert (reset.stream_id, reset.error_code) == (3, ErrorCode.REFUSED_STREAM)
    assert server.awaits_reply(1)


def test_a_call_is_still_answered_after_the_client_says_goodbye():
    server = greeted()
    server.receive(opening() + raw(0, 1, 1, prefixed(b"")) + raw(7, payload=bytes(8)))
    server.reply(1, b"last")
    assert frames_in(server.output)[1].data == prefixed(b"last")


def setting(name, value):
    return raw(4, payload=struct.pack(">HI", name, value))


FAULTS = {
    "a frame too large, by its header alone": (raw(0, 0, 1, bytes(2**18 + 1))[:9], 6),
    "endless headers": (raw(1, 0, 1) + raw(9, 0, 1, bytes(2**14)) * 5, 11),
    "interrupted headers": (raw(1, 0, 1) + raw(6, payload=bytes(8)), 1),
    "headers continued on another stream": (raw(1, 0, 1) + raw(9, 4, 3), 1),
    "a continuation of nothing": (raw(9, 4, 1), 1),
    "an even stream": (opening(2), 1),
    "headers without their priority": (raw(1, 0x24, 1, bytes(4)), 1),
    "data on stream 0": (raw(0, 0, 0, b"x"), 1),
    "data before headers": (raw(0, 0, 1, b"x"), 1),
    "data after the end": (opening() + raw(0, 1, 1, prefixed(b"")) + raw(0, 0, 1), 5),
    "too much padding": (opening() + raw(0, 8, 1, b"\3ab"), 1),
    "padding without its length": (opening() + raw(0, 8, 1), 1),
    "a push": (raw(5, 4, 1, bytes(4)), 1),
    "a short ping": (raw(6, payload=bytes(7)), 6),
    "a ping on a stream": (raw(6, 0, 1, bytes(8)), 1),
    "a reset of stream 0": (raw(3, payload=bytes(4)), 1),
    "half a setting": (raw(4, payload=bytes(3)), 6),
    "settings in an acknowledgement": (raw(4, 1, 0, bytes(6)), 6),
    "tiny frames": (setting(5, 100), 1),
    "a huge first window": (setting(4, 2**31), 3),
    "a window that grows by nothing": (raw(8, payload=bytes(4)), 1),
    "a window that overflows": (raw(8, payload=LARGEST_WINDOW.to_bytes(4)), 3),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_the_connection_and_says_why(fault):
    (data, code), server = FAULTS[fault], greeted()
    with pytest.raises(ProtocolError):
        server.receive(data)
    last = frames_in(server.output)[-1]
    assert (type(last), last.error_code) == (frames.GoAwayFrame, code)


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n", b"\x16\x03\x01", PREFACE + opening()])
def test_another_protocol_is_known_by_its_first_bytes(data):
    with pytest.raises(ProtocolError):
        Connection().receive(data)


@pytest.mark.parametrize("seed", range(10))
def test_damaged_traffic_raises_only_protocol_errors_and_gets_only_whole_frames(seed):
    rng, answered = random.Random(seed), 0
    whole = setting(4, 20) + raw(6, payload=bytes(8))
    for stream in (1, 3, 5):
        whole += opening(stream) + raw(0, 9, stream, b"\2" + prefixed(b"hello") + b"\0\0")
        whole += raw(8, 0, stream, (50).to_bytes(4)) + raw(3, 0, stream, bytes(4))
    for _ in range(300):
        data, server = bytearray(whole), greeted()
        for _ in range(rng.randrange(1, 5)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 4, 8, rng.randrange(256)])
        with contextlib.suppress(ProtocolError):
            for start in range(0, len(data), 7):
                if request := server.receive(data[start : start + 7]):
                    server.reply(request[0], bytes(40))
                    answered += 1
        frames_in(server.output)
    assert answered > 100


def test_memory_follows_what_has_arrived_and_is_freed_after_the_call():
    server, piece = greeted(), bytes(2**18)
    tracemalloc.start()
    try:
        server.receive(opening(1) + raw(0, 0, 1, struct.pack(">BI", 0, 2**30)))
        assert tracemalloc.get_traced_memory()[1] < 10_000
        server.receive(raw(3, 0, 1, bytes(4)) + opening(3))
        server.receive(raw(0, 0, 3, struct.pack(">BI", 0, 40 * len(piece))))
        for _ in range(40):
            server.receive(raw(0, 0, 3, piece))
        assert len(server.receive(raw(0, 1, 3))[1]) == 40 * len(piece)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < len(piece)
    assert peak < 1.3 * 40 * len(piece)

"""The server against gRPC's own client, in another process, and against callers that misbehave."""

import base64
import contextlib
import json
import os
import random
import socket
import subprocess
import sys
from collections import deque
from pathlib import Path

import h2.connection
import psutil
import pytest
from grpc_relay import EXCHANGE, CallError, RelayChannel
from shared_files import shared_file
from support import IS_WINE, free_port, is_listening, wait_until

from unity_rl.pools.opening import open_pool
from unity_rl.settings.run import EnvSettings
from unity_rl.unity import event_loop, http2
from unity_rl.unity.codec import Envelope
from unity_rl.unity.event_loop import EventLoop
from unity_rl.unity.server import MAX_CONNECTIONS, PlayerServer

pytestmark = pytest.mark.slow
lists_sockets = pytest.mark.skipif(IS_WINE, reason="Wine does not say whose a socket is")
sends_much = pytest.mark.skipif(IS_WINE, reason="Wine cuts a large send short, and gRPC aborts")

HELLO = Envelope(
    unity_output={"rl_initialization_output": {"communication_version": "1.5.0"}}
).SerializeToString()
STEP = Envelope(header={"status": 200}).SerializeToString()
QUIT = Envelope(header={"status": 400}).SerializeToString()
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]


class Trainer:
    """One server, and the clients that a test opens to it."""

    def __init__(self, loop, stack, port=None):
        self.loop, self.stack, self.inbox = loop, stack, deque()
        self.server = PlayerServer(loop, port, self.inbox.append)
        stack.callback(self.server.close)

    def channel(self, host="localhost", options=()):
        address = f"{host}:{self.server.port}"
        return self.stack.enter_context(RelayChannel(address, [*OPTIONS, *options]))

    def socket(self):
        address = "127.0.0.1", self.server.port
        return self.stack.enter_context(socket.create_connection(address, timeout=60))

    def next_request(self):
        self.loop.run_until(lambda: self.inbox, 60)
        return self.inbox.popleft()

    def exchange(self, channel, request=STEP, reply=b"reply", method=EXCHANGE):
        channel.start(request, method)
        assert self.next_request() == request
        self.server.reply(reply)
        assert channel.finish() == reply

    def connections(self):
        return [
            each
            for each in psutil.Process().net_connections()
            if each.laddr and each.laddr.port == self.server.port and each.raddr
        ]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def loop(stack):
    return stack.enter_context(contextlib.closing(EventLoop()))


@pytest.fixture
def trainer(loop, stack):
    return Trainer(loop, stack)


def refusal(channel, request, **options):
    channel.start(request, **{"timeout": 60} | options)
    with pytest.raises(CallError) as caught:
        channel.finish()
    return caught.value.args


def is_closed(sock):
    with contextlib.suppress(ConnectionError):
        while sock.recv(2**16):
            pass
    return True


@pytest.mark.skipif("UNITY_GRPC_PYTHON" not in os.environ, reason="is for .ci/unity-grpc")
def test_the_players_of_these_tests_use_the_release_that_unity_ships(trainer, build, tmp_path):
    assert trainer.channel().version == "1.10.0"
    for env in (str(build), "standin:3dball"):
        with contextlib.closing(open_pool(EnvSettings(env=env), tmp_path)) as pool:
            pool.reset()
            pool.recv()
            port = pool._supervisor.players[0].server.port
            (caller,) = (
                child
                for child in psutil.Process().children(recursive=True)
                if any(each.raddr and each.raddr.port == port for each in child.net_connections())
            )
            assert caller.cmdline()[0] == os.environ["UNITY_GRPC_PYTHON"]


@lists_sockets
def test_it_listens_on_loopback_only_and_answers_on_each_address(trainer):
    addresses = {
        each.laddr.ip
        for each in psutil.Process().net_connections()
        if each.status == "LISTEN" and each.laddr.port == trainer.server.port
    }
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1"}
    for address in addresses:
        trainer.exchange(trainer.channel(f"[{address}]" if ":" in address else address))


@sends_much
def test_messages_of_every_size_pass_both_ways_on_one_connection(trainer):
    channel, rng = trainer.channel(), random.Random(0)
    sizes = [20_000_000, 0, 1, 16_379, 16_380, 65_530, 65_531, 2**18, 5_000_000]
    trainer.exchange(channel, *map(rng.randbytes, [20_000_000] * 2))  # before any window has grown
    first = trainer.connections()
    for request, reply in zip(sizes, reversed(sizes), strict=True):
        trainer.exchange(channel, rng.randbytes(request), rng.randbytes(reply))
    for _ in range(2000):
        trainer.exchange(channel, rng.randbytes(rng.randrange(9000)), rng.randbytes(700))
    assert trainer.connections() == first


@pytest.mark.extended
def test_a_connection_outlasts_its_largest_window(trainer):
    channel, request = trainer.channel(), bytes(2**26)
    for _ in range(2**31 // len(request) + 2):
        trainer.exchange(channel, request)


def test_the_traffic_of_unitys_own_sdk_passes_unchanged(trainer):
    channel = trainer.channel()
    for line in shared_file("wire/both.jsonl").read_text().splitlines():
        row = json.loads(line)
        trainer.exchange(channel, *map(base64.b64decode, (row["player"], row["trainer"])))


def test_a_legacy_player_is_served(trainer):
    trainer.exchange(trainer.channel(), method="/communicator_objects.UnityToExternal/Exchange")


@sends_much
def test_a_player_is_served_while_the_trainer_is_busy_elsewhere(trainer):
    channel, large = trainer.channel(), bytes(30_000_000)  # more than the system's buffers hold
    channel.start(large)
    wait_until(lambda: trainer.inbox)
    trainer.server.reply(trainer.inbox.pop())
    assert channel.finish() == large


@pytest.mark.extended
def test_a_player_outlasts_a_pause_longer_than_any_of_grpcs_time_limits(trainer):
    channel = trainer.channel()
    channel.start(HELLO)
    with contextlib.suppress(psutil.TimeoutExpired):
        psutil.Process(channel.process.pid).wait(130)
    assert trainer.next_request() == HELLO
    trainer.server.reply(b"late")
    assert channel.finish() == b"late"
    trainer.exchange(channel)


def test_a_frozen_player_holds_up_nobody_and_gets_its_reply_when_it_wakes(trainer, loop, stack):
    channel, other, large = trainer.channel(), Trainer(loop, stack), bytes(30_000_000)
    trainer.exchange(channel, reply=large)  # so that the socket fills before its window does
    channel.start(STEP)
    trainer.next_request()
    psutil.Process(channel.process.pid).suspend()
    trainer.server.reply(large)
    other.exchange(other.channel())
    psutil.Process(channel.process.pid).resume()
    assert channel.finish() == large


def test_closing_does_not_wait_for_a_frozen_player(trainer):
    channel = trainer.channel()
    channel.start(STEP)
    trainer.next_request()
    psutil.Process(channel.process.pid).suspend()
    trainer.server.reply(bytes(30_000_000))
    trainer.server.close()
    assert not trainer.connections()


def test_a_second_player_is_turned_away_and_the_first_may_reconnect(trainer):
    first, second = trainer.channel(), trainer.channel()
    taken = "ALREADY_EXISTS", "This port already has its player."
    trainer.exchange(first, HELLO)
    assert refusal(second, HELLO) == refusal(second, b"\xff not a message") == taken
    first.start(STEP)
    assert trainer.next_request() == STEP
    assert refusal(second, STEP) == taken
    trainer.server.reply(b"yours")
    assert first.finish() == b"yours"
    first.close()
    trainer.exchange(trainer.channel())
    assert refusal(second, HELLO) == taken


@pytest.mark.parametrize("way", ["reconnects", "times out"])
def test_a_reply_to_a_call_that_was_given_up_is_not_taken_for_the_next(way, trainer):
    channel = trainer.channel()
    trainer.exchange(channel)
    channel.start(b"lost", timeout=2 if way == "times out" else None)
    assert trainer.next_request() == b"lost"
    if way == "reconnects":
        channel.close()
        channel = trainer.channel()
    else:
        with pytest.raises(CallError, match="DEADLINE_EXCEEDED"):
            channel.finish()
    channel.start(STEP)
    wait_until(lambda: len(trainer.server._calls) == 2)
    assert not trainer.inbox
    trainer.server.reply(b"stale")
    assert trainer.next_request() == STEP
    trainer.server.reply(b"fresh")
    assert channel.finish() == b"fresh"


@sends_much
def test_a_message_over_the_limit_is_refused_with_advice(trainer, monkeypatch):
    monkeypatch.setattr(http2, "MAX_MESSAGE_BYTES", 1_000_000)
    channel = trainer.channel()
    status, reason = refusal(channel, bytes(20_000_000))
    assert status == "RESOURCE_EXHAUSTED"
    assert "20,000,000 bytes, and the limit is 1,000,000. Use fewer agents" in reason
    trainer.exchange(channel, bytes(1_000_000))


def test_compression_is_refused_with_advice(trainer):
    gzip = [("grpc.default_compression_algorithm", 2)]
    status, reason = refusal(trainer.channel(options=gzip), bytes(100_000))
    assert status == "UNIMPLEMENTED"
    assert "Turn off gRPC's compression" in reason


def test_strays_that_come_first_are_not_taken_for_the_player(trainer):
    browser = trainer.socket()
    browser.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert is_closed(browser)
    trainer.socket().close()
    other_service = trainer.channel()
    for _ in range(2):
        assert refusal(other_service, b"", method="/other.Service/Call")[0] == "UNIMPLEMENTED"
    trainer.exchange(trainer.channel(), HELLO)


@lists_sockets
def test_idle_connections_are_limited_and_never_push_out_the_player(trainer):
    channel = trainer.channel()
    channel.start(HELLO)
    trainer.next_request()
    strays = [trainer.socket() for _ in range(4 * MAX_CONNECTIONS)]
    assert all(map(is_closed, strays[: 1 - MAX_CONNECTIONS]))
    with trainer.loop.lock:
        assert len(trainer.connections()) == MAX_CONNECTIONS
    trainer.server.reply(b"still here")
    assert channel.finish() == b"still here"


def test_a_caller_that_never_reads_is_no_longer_read(trainer):
    stray, client = trainer.socket(), h2.connection.H2Connection()
    client.initiate_connection()
    stray.sendall(client.data_to_send())
    client.ping(bytes(8))
    pings = client.data_to_send() * 10_000
    stray.settimeout(1)
    with pytest.raises(TimeoutError):
        for _ in range(1000):
            stray.sendall(pings)
    (connection,) = trainer.server._clients
    assert 0 < len(connection.http2.output) < 2**21
    trainer.exchange(trainer.channel())


def test_the_held_call_and_later_ones_are_told_to_quit_and_the_port_is_free(loop, stack):
    port = free_port()
    for _ in range(2):
        trainer = Trainer(loop, stack, port)
        channel = trainer.channel()
        channel.start(HELLO)
        trainer.next_request()
        trainer.server.tell_to_quit()
        assert channel.finish() == QUIT
        channel.start(STEP)
        assert channel.finish() == QUIT
        trainer.server.close()
        assert not is_listening(port)
        assert refusal(channel, STEP)[0] == "UNAVAILABLE"


def test_a_program_that_never_closes_tells_its_player_to_quit_and_needs_no_grpc():
    code = (
        "import sys, unity_rl.runner.loop, unity_rl.pools.unity, unity_rl.unity.server as s\n"
        "loop, calls = s.EventLoop(), []\n"
        "server = s.PlayerServer(loop, None, calls.append)\n"
        "print(server.port, 'grpc' in sys.modules, flush=True)\n"
        "loop.run_until(lambda: calls, 60)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as run:
        port, has_grpc = run.stdout.readline().split()
        with RelayChannel(f"localhost:{port}", OPTIONS) as channel:
            channel.start(HELLO)
            assert channel.finish() == QUIT
    assert (run.returncode, has_grpc) == (0, "False")


def test_a_program_that_is_started_inherits_no_socket(trainer):
    trainer.exchange(trainer.channel())
    command = [sys.executable, "-c", "input()"]
    with psutil.Popen(command, stdin=subprocess.PIPE, close_fds=False) as child:
        try:
            assert not child.net_connections()
        finally:
            child.kill()


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="counts Linux's open files")
def test_a_closed_pool_leaves_no_file_open(tmp_path):
    before = set(Path("/proc/self/fd").iterdir())
    pool = open_pool(EnvSettings(env="editor", base_port=free_port()), tmp_path)
    assert not set(Path("/proc/self/fd").iterdir()) <= before
    pool.close()
    assert len(set(Path("/proc/self/fd").iterdir())) <= len(before)


def test_more_sockets_than_one_selector_takes_are_all_served(loop, stack, monkeypatch):
    monkeypatch.setattr(event_loop, "_SOCKETS_PER_SELECTOR", 2)
    for trainer in [Trainer(loop, stack) for _ in range(3)]:
        trainer.exchange(trainer.channel())
    assert max(len(each.get_map()) for each in loop._selectors) == 2


def test_ctrl_c_loses_no_call_while_waiting_and_ends_a_connection_that_it_cuts(
    trainer, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    channel = trainer.channel()
    trainer.exchange(channel)
    for target in ((trainer.loop._selectors[0], "select"), (http2.Connection, "receive")):
        trainer.exchange(channel)
        with trainer.loop.lock, monkeypatch.context() as patch:
            patch.setattr(*target, interrupt)
            channel.start(STEP)
            with pytest.raises(KeyboardInterrupt):
                trainer.next_request()
        if target[1] == "select":
            assert trainer.next_request() == STEP
            trainer.server.reply(b"reply")
            assert channel.finish() == b"reply"
    assert not trainer.server._player.is_open

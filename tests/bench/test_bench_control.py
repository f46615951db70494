"""The benchmark's control connections, with both ends in this process."""

import contextlib
import faulthandler
import pickle
import socket
import time

import msgspec
import pytest

from shardkeep import __version__
from shardkeep._bench import control
from shardkeep._bench.control import Connection, Heartbeat, Hello, Stack, Welcome
from shardkeep._bench.control_server import ControlServer
from shardkeep._bench.settings import Settings
from shardkeep._bench.workload import LLAMAS

SETTINGS = Settings(model=LLAMAS["llama3-8b"][0], layout=LLAMAS["llama3-8b"][1], processes=2)


def hello(**changes):
    return msgspec.structs.replace(Hello("token", __version__, 0, 1, "a", 1, "space"), **changes)


def framed(data):
    return len(data).to_bytes(4, "big") + data


def poll_until(server, condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        server.poll(0.01, heartbeat=False)


@pytest.fixture
def served():
    """Yield a server on the loopback interface, and a function that connects to it."""
    with control.listen(local=True) as listener, contextlib.ExitStack() as stack:

        def connect():
            connection = Connection(socket.create_connection(listener.getsockname()), control.ToRanks)
            stack.callback(connection.close)
            connection.set_timeout(30)
            return connection

        yield stack.enter_context(contextlib.closing(ControlServer(SETTINGS, listener, "token"))), connect


@pytest.mark.parametrize(
    "data",
    [
        framed(msgspec.json.encode(hello(token="wrong"))),
        framed(msgspec.json.encode(hello()))[:-1],
        framed(msgspec.json.encode(Heartbeat())),
        framed(pickle.dumps(hello())),
        b"GET / HTTP/1.1\r\n",
        b"\0",
    ],
    ids=["wrong token", "cut short", "no hello", "pickle", "text", "one byte"],
)
def test_a_stranger_is_dropped_and_holds_up_no_rank(served, data):
    server, connect = served
    _idle, stranger, rank = connect(), connect(), connect()
    stranger.socket.sendall(data)
    rank.send(hello(first_rank=1))
    poll_until(server, lambda: stranger.poll(0) and rank.poll(0))
    assert (stranger.receive(), rank.receive()) == (None, Welcome(SETTINGS))
    assert list(server.by_rank) == [1] and not server.failures and not server.dead


@pytest.mark.parametrize(
    ("changes", "message"), [({"version": "0"}, "rank 0 runs shardkeep 0,"), ({"count": 3}, "not one of 2 ranks")]
)
def test_a_process_that_does_not_belong_to_the_job_is_a_failure(served, changes, message):
    server, connect = served
    connect().send(hello(**changes))
    poll_until(server, lambda: server.failures)
    assert message in server.failures[0].message and not server.members


def test_what_faulthandler_writes_between_messages_is_kept(served):
    server, connect = served
    rank = connect()
    rank.send(hello())
    poll_until(server, lambda: rank.poll(0))
    rank.receive()
    rank.socket.sendall(b"half a li")
    rank.send(Heartbeat(7))
    faulthandler.dump_traceback(rank.socket)
    rank.send(Stack("x" * 20_000))
    rank.close()
    poll_until(server, lambda: server.dead)
    member = server.dead[0]
    assert (member.moved, member.stack) == (7, "x" * 20_000)
    assert member.dump.startswith("half a li") and "test_bench_control.py" in member.dump

"""Versions that are read from the publisher's memory."""

import os
import signal
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
from faults import attempt, mark, wait_for
from ports import free_port
from publishing import blank, holds, state_at
from publishing_soak import soak
from ranks import Job, run_ranks

import shardkeep as sk
from shardkeep._comm.transport import Transport

ANY_PORT = "tcp://127.0.0.1:0"


def serving(address, version, folder=None):
    def serve(rank):
        global publisher  # which goes on serving until the job is closed
        publisher = sk.Publisher(address, dtype=torch.bfloat16)
        publisher.publish(version, state_at(version, 0, torch.float32)).wait()
        return publisher.address

    return Job(2, serve)


def test_any_layout_and_a_publisher_that_starts_late_and_starts_again():
    address, state = f"tcp://127.0.0.1:{free_port()}", blank()
    with sk.Subscriber(address) as subscriber:
        with pytest.raises(TimeoutError):
            subscriber.pull(state, timeout=0.05)
        for version in 7, 3:
            with serving(address, version):
                assert subscriber.pull(state, timeout=30) == version and holds(state, version)
                if version == 7:
                    by_columns = run_ranks(3, lambda rank: holds(s := blank(-1), sk.Subscriber(address).pull(s), -1))
    assert by_columns == [True] * 3


def test_a_whole_training_state():
    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.BatchNorm1d(8))
        return {
            "model": model,
            "optimizer": torch.optim.AdamW(model.parameters()),
            "rng": sk.RNG(),
            "log": [seed] * 9000,
        }

    def step(state):
        state["model"](torch.randn(4, 8)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return [each.clone() for each in state["model"].state_dict().values()]

    step(sent := make(1))
    with sk.Publisher(ANY_PORT) as publisher, sk.Subscriber(publisher.address) as subscriber:
        publisher.publish(1, sent)
        expected = step(sent)
        subscriber.pull(received := make(2))
    assert all(map(torch.equal, step(received), expected)) and received["log"] == sent["log"]


def test_it_listens_only_on_its_address_and_leaves_nothing_behind():
    def run(rank):
        del os.environ["GLOO_SOCKET_IFNAME"]

        def listening():
            return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}

        with sk.Publisher("tcp://127.0.0.2:0") as publisher, sk.Subscriber(publisher.address) as subscriber:
            seen, request, counts = set(), Transport.request, []
            with mock.patch.object(Transport, "request", lambda *args: (request(*args), seen.update(listening()))):
                for version in range(12):
                    publisher.publish(version, state_at(version))
                    subscriber.pull(blank())
                    publisher.wait()
                    publisher._outlet._endpoint.discard(0)
                    counts.append(publisher._outlet._server.num_keys())
        return seen, listening(), counts

    ((seen, left, counts),) = run_ranks(1, run, init=False)
    assert "127.0.0.2" in seen and seen <= {"127.0.0.1", "127.0.0.2"} and not left and counts[-1] <= counts[5]


@pytest.mark.parametrize("late", [0, 1])
def test_ranks_that_close_at_different_times_print_nothing(late, tmp_path):
    def run(rank):
        with sk.Publisher(ANY_PORT) as publisher, open(tmp_path / f"{rank}.log", "w") as log:
            publisher.publish(1, state_at(1)).wait()
            os.dup2(log.fileno(), 2)
            time.sleep(0.5 * (rank == late))
        torch.distributed.barrier()
        return (tmp_path / f"{rank}.log").read_text()

    assert run_ranks(2, run) == ["", ""]


def test_rank_0_closes_though_another_rank_never_does():
    def run(rank):
        publisher = sk.Publisher(ANY_PORT)
        if rank == 0:
            publisher.close()
            sk.Publisher(publisher.address, collective=False).close()  # the port is free
        torch.distributed.barrier()
        return True

    assert run_ranks(2, run) == [True, True]


def test_a_slow_subscriber_delays_nothing_and_gets_no_mix_of_versions():
    request, state, later = Transport.request, blank(), iter([2, 3])
    with sk.Publisher(ANY_PORT) as publisher, sk.Subscriber(publisher.address) as subscriber:
        lock = threading.Lock()

        def slow(*args):
            request(*args)
            with lock:
                for version in later if state["model"]["embedding"].any() or args[2][1] else ():
                    publisher.publish(version, state_at(version)).wait(10)

        publisher.publish(1, state_at(1))
        with mock.patch.object(Transport, "request", slow):
            assert subscriber.pull(state) == 3 and holds(state, 3)


def test_changed_bytes_are_an_error():
    with sk.Publisher(ANY_PORT) as publisher, sk.Subscriber(publisher.address) as subscriber:
        publisher.publish(1, state_at(1)).wait()
        publisher._outlet._arenas[1]._memory[5000] ^= 1
        with pytest.raises(sk.DamageError, match="does not match its hash"):
            subscriber.pull(state := blank())
        publisher.publish(2, state_at(2))
        assert subscriber.pull(state) == 2 and holds(state, 2)


@pytest.mark.clocked
@pytest.mark.parametrize(
    ("rank", "fault"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (0, signal.SIGSTOP), (1, signal.SIGSTOP)]
)
def test_a_publisher_that_dies_or_freezes_is_an_error_on_time(rank, fault):
    request = Transport.request
    with serving(ANY_PORT, 1) as job, sk.Subscriber(job.results()[0], timeout=1) as subscriber:

        def fatal(*args):
            request(*args)
            os.kill(job.processes[rank].pid, fault)

        with mock.patch.object(Transport, "request", fatal):
            outcome = attempt(subscriber.pull, blank(), timeout=1)
    assert "publisher at tcp://" in outcome.message and outcome.seconds < 8


def test_subscribers_that_die_at_any_step_of_connecting_keep_no_other_out(tmp_path):
    def die(rank, address, when):
        def connect(self, store, peer, caller):
            store.add(self._queue_key(peer, "requested"), 1) if when == "between" else ask(self, store, peer, caller)
            mark(tmp_path / when)
            time.sleep(60)

        ask, Transport._ask_to_connect = Transport._ask_to_connect, connect
        sk.Subscriber(address).pull(blank())

    with sk.Publisher(ANY_PORT) as publisher, sk.Subscriber(publisher.address, timeout=20) as subscriber:
        publisher.publish(1, state_at(1))
        for when in "between", "after":
            with Job(1, die, publisher.address, when):
                wait_for(tmp_path / when)
        assert subscriber.pull(state := blank()) == 1 and holds(state, 1)


@pytest.mark.parametrize(
    ("address", "message"),
    [("tcp://127.0.0.1", "no address"), ("tcp://:1", "no address"), ("tcp://0.0.0.0:0", "names no interface")],
)
def test_bad_addresses(address, message):
    with pytest.raises(sk.CheckpointError, match=message):
        sk.Publisher(address)


def test_a_port_that_is_taken():
    with sk.Publisher(ANY_PORT) as first, pytest.raises(sk.CheckpointError, match="Give a free port"):
        sk.Publisher(first.address)


def test_kills_on_both_sides(tmp_path):
    outcomes = soak(tmp_path, 20, address=f"tcp://127.0.0.1:{free_port()}")
    assert outcomes["right"] and outcomes["kills"] and not outcomes["wrong"]

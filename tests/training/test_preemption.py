"""All ranks agree on a step to save at, on a signal or by the clock."""

import itertools
import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from models import refusal
from ranks import Died, Job, run_ranks
from torch.utils.data import DataLoader

import shardkeep as sk


def loop(ckpt, work, start=1):
    """The step at which the loop is told to stop. The ranks' tensors are compared, so a mix of steps fails."""
    for step in itertools.count(start):
        work(step)
        if ckpt.after_step(step, {"step": torch.tensor(step)}):
            assert sk.read(ckpt.path(step))["step"] == step
            return step


@pytest.mark.parametrize("pace", ["in step", "free", "pipeline"])
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path, pace):
    def job(rank):
        rng, stops = random.Random(rank), []
        for trial in range(3):

            def work(step, trial=trial):
                if pace == "in step":
                    dist.all_reduce(torch.ones(1))
                if pace == "pipeline" and rank < 2:
                    dist.send(torch.ones(1), rank + 1)
                if pace == "pipeline" and rank:
                    dist.recv(torch.ones(1), rank - 1)
                time.sleep(rng.random() * 0.002 * (1 + rank))
                if (rank, step) == (trial, 5):
                    signal.raise_signal(signal.SIGUSR1 if trial else signal.SIGTERM)

            with sk.Checkpointer(tmp_path / str(trial), preemption=True) as ckpt:
                stops.append(loop(ckpt, work))
                assert ckpt.steps() == stops[-1:] and ckpt.after_step(stops[-1] + 1, {})
        return stops

    first, *others = run_ranks(3, job)
    assert others == [first, first] and min(first) >= 5


@pytest.mark.clocked
def test_a_rollback_does_not_put_off_the_stop(tmp_path):
    def job(rank):
        with sk.Checkpointer(tmp_path, preemption=True) as ckpt:
            assert not ckpt.after_step(10**9, {})
            dist.barrier()
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.3)
            return loop(ckpt, lambda step: dist.barrier())

    first, second = run_ranks(2, job)
    assert first == second


@pytest.mark.parametrize("world_size", [1, 2])
def test_failed_saves_do_not_cost_the_last_chance(tmp_path, world_size):
    def job(rank):
        bad = {"bad": threading.Lock()}
        with sk.Checkpointer(tmp_path, preemption=True) as ckpt:
            ckpt.save(0, bad)
            signal.raise_signal(signal.SIGTERM)
            with pytest.raises(sk.CheckpointError, match="'worse'"):
                for step in itertools.count(1):
                    dist.barrier()
                    ckpt.after_step(step, {"worse": bad["bad"]})
            assert ckpt.after_step(step + 1, {"fine": 1}) and ckpt.steps() == [step + 1]

    run_ranks(world_size, job)


def test_a_step_that_was_just_saved_keeps_its_metric(tmp_path):
    def job(rank):
        saved = []
        with sk.Checkpointer(tmp_path, preemption=True, on_save=lambda metrics: saved.append(metrics.step)) as ckpt:
            ckpt.save(1, {"step": 1}, metric=0.5)
            signal.raise_signal(signal.SIGTERM)
            assert ckpt.after_step(1, {"step": 1}) and saved == [1]

    run_ranks(1, job)


def test_handlers_are_chained_and_put_back(tmp_path):
    def job(rank):
        calls = []

        def earlier(number, frame):
            calls.append("earlier")

        def later(number, frame):
            calls.append("later")
            ours(number, frame)

        signal.signal(signal.SIGUSR1, earlier)
        with sk.Checkpointer(tmp_path):
            assert signal.getsignal(signal.SIGUSR1) is earlier
        with sk.Checkpointer(tmp_path, preemption=True) as ckpt:
            ours = signal.signal(signal.SIGUSR1, later)
            signal.raise_signal(signal.SIGUSR1)
            assert ckpt.after_step(1, {"step": 1}) and calls == ["later", "earlier"]
        signal.raise_signal(signal.SIGUSR1)
        assert calls == ["later", "earlier"] * 2 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert (
            "main thread" in ThreadPoolExecutor().submit(refusal, sk.Checkpointer, tmp_path, preemption=True).result()
        )

    run_ranks(1, job)


@pytest.mark.clocked
def test_a_checkpointer_that_is_older_than_the_process_group(tmp_path):
    def job(rank):
        with sk.Checkpointer(tmp_path, preemption=True, timeout=10) as ckpt:
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            dist.init_process_group("gloo")
            if rank:
                signal.raise_signal(signal.SIGTERM)
            return loop(ckpt, lambda step: dist.barrier())

    first, second = run_ranks(2, job, init=False)
    assert first == second


def leave_the_process_group(worker):
    os.setpgid(0, 0)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("remedy", [False, True], ids=["forked", "started earlier"])
def test_data_workers_outlive_a_signal_to_the_process_group(tmp_path, number, remedy):
    def job(rank):
        os.setpgid(0, 0)
        options = {"worker_init_fn": leave_the_process_group} if remedy else {}
        loader = DataLoader(range(99), num_workers=1, multiprocessing_context="fork", **options)
        batches = iter(loader) if remedy else None
        with sk.Checkpointer(tmp_path, preemption=True) as ckpt:
            batches = batches or iter(loader)
            next(batches)
            done, sender = multiprocessing.get_context("fork").Pipe()
            if not os.fork():  # a third process signals, as a launcher does
                signal.signal(number, signal.SIG_IGN)
                os.killpg(os.getppid(), number)
                sender.send(None)
                os._exit(0)
            done.recv()
            time.sleep(0.1)
            assert [next(batches).item() for _ in range(20)] == list(range(1, 21))
            assert ckpt.after_step(1, {"step": 1})

            # Python ends both kinds of child with SIGTERM at exit, and waits for them.
            (worker,) = multiprocessing.active_children()
            other = multiprocessing.get_context("fork").Process(target=lambda: (sender.send(None), time.sleep(60)))
            other.start()
            done.recv()
            for child in (worker, other):
                child.terminate()
                child.join(20)
            return worker.exitcode, other.exitcode

    assert run_ranks(1, job, init=False) == [(0, -signal.SIGTERM)]


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.clocked
def test_saving_by_elapsed_time(tmp_path, world_size):
    def job(rank):
        saved, started = [], time.monotonic()
        with sk.Checkpointer(
            tmp_path, save_every_seconds=0.2, on_save=lambda metrics: saved.append(metrics.step)
        ) as ckpt:
            for step in range(1, 41):
                time.sleep(0.02 + 0.005 * rank)
                assert not ckpt.after_step(step, {"step": torch.tensor(step)})
        assert 1 <= len(saved) <= (time.monotonic() - started) / 0.2 and ckpt.steps() == saved
        return saved

    results = run_ranks(world_size, job)
    assert results[0] == results[-1]


def test_a_rank_that_finishes_early_does_not_hold_the_others(tmp_path):
    def job(rank):
        with sk.Checkpointer(tmp_path, preemption=True) as ckpt:
            for step in range(1, 6):
                time.sleep(0.1 * rank)
                if rank and step == 4:
                    signal.raise_signal(signal.SIGTERM)
                assert not ckpt.after_step(step, {"step": step})
        return [thread.name for thread in threading.enumerate() if "agreement" in thread.name]

    assert run_ranks(2, job) == [[], []]


@pytest.mark.clocked
def test_a_dead_rank_is_named(tmp_path):
    def job(rank):
        ckpt = sk.Checkpointer(tmp_path, preemption=True, timeout=2)
        ckpt.save(0, {"step": 0}).wait()
        dist.barrier()
        signal.raise_signal(signal.SIGKILL if rank else signal.SIGTERM)
        with pytest.raises(sk.CheckpointError) as caught:
            loop(ckpt, lambda step: time.sleep(0.01))
        return list(caught.value.ranks)

    with Job(2, job) as running:
        assert running.results() == [[1], Died(-9)]

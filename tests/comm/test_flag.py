"""The flag that every wait of a collective is made on."""

import math
import signal
import threading

from ranks import run_ranks

from shardkeep._comm.interrupts import Flag


def test_a_wait_ends_although_its_time_is_up_before_it_blocks():
    """On a busy machine that happens to a rank's polls, too."""

    def job(rank):
        flag = Flag()
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)  # takes the processor away, as other processes would
        was_set = any(flag.wait(seconds) for seconds in (-1, 0, 1e-9) for _ in range(30_000))
        signal.setitimer(signal.ITIMER_REAL, 0)
        return was_set

    assert run_ranks(1, job, init=False, deadline=20) == [False]


def test_a_thread_or_a_handler_ends_a_wait_with_no_limit():
    def job(rank):
        by_thread, by_handler = Flag(), Flag()
        signal.signal(signal.SIGALRM, lambda *_: (by_handler.set(), by_handler.set()))
        threading.Timer(0.05, by_thread.set).start()
        first = by_thread.wait(math.inf)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        return first, by_handler.wait()

    assert run_ranks(1, job, init=False, deadline=30) == [(True, True)]

"""The program that the supervisor starts: `python -m shardkeep._bench.worker (fork | threads | mpi) RANKS SECONDS`."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import sys
import warnings

import msgspec

from shardkeep._bench.control import ADDRESS_VARIABLE, Address
from shardkeep._bench.rank import serve
from shardkeep._bench.rendezvous import launched
from shardkeep._errors import CheckpointError, as_checkpoint_error


def _run(ranks: range, timeout: float) -> int:
    try:
        address = msgspec.json.decode(bytes.fromhex(os.environ[ADDRESS_VARIABLE]), type=Address)
        serve(lambda: address, ranks, timeout, launched=True)
    except Exception as error:
        print(as_checkpoint_error(error), file=sys.stderr, flush=True)
        return 2
    return 0


def _fork(count: int, timeout: float) -> int:
    """Fork the ranks, which share one import of torch. The parent reports a rank that fails, and kills the rest."""
    if count > 1:
        importlib.import_module("shardkeep._bench.transfers")
    warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of BLAS's threads, which no rank uses
    children: dict[int, int] = {}
    watched = {signal.SIGTERM, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
    try:
        for rank in range(count):
            if not (pid := os.fork()):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, watched)
                os._exit(_run(range(rank, rank + 1), timeout))
            children[pid] = rank
        signal.pthread_sigmask(signal.SIG_UNBLOCK, watched)
        while children:
            pid, status = os.wait()
            rank = children.pop(pid)
            if code := os.waitstatus_to_exitcode(status):
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
                print(f"Rank {rank} {how}.", file=sys.stderr, flush=True)
                return 2
        return 0
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for pid in children:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        for pid in children:
            with contextlib.suppress(OSError):
                os.waitpid(pid, 0)


def main(mode: str, count: int, timeout: float) -> int:
    if mode == "fork":
        return _fork(count, timeout)
    if mode == "threads":
        # Each thread that waits for the GIL wakes once an interval, and with hundreds that is all that gets done.
        sys.setswitchinterval(min(0.5, max(0.005, count / 1024)))
        gc.set_threshold(200_000, 50, 100)  # the heap holds every rank's plans
        return _run(range(count), timeout)
    job = launched({name: value for name, value in os.environ.items() if name != "RANK"})
    if job is None or job.size != count:
        raise CheckpointError(f"The launcher did not start this process as one of {count} ranks.")
    return _run(range(job.rank, job.rank + 1), timeout)


if __name__ == "__main__":
    os._exit(main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3])))  # torch's own exit takes a second

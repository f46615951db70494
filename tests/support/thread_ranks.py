"""Run a function as the ranks of a job on the virtual clock: threads of this process, on one Store.

Ranks pass `group=job.group(rank)` to shardkeep, or use `job.call`. There is no Gloo, so they cannot exchange tensors.
"""

import contextlib
import threading
from unittest import mock

import faults
import pytest
import torch.distributed as dist
from virtual_clock import VirtualClock

from shardkeep._comm import process_groups
from shardkeep._comm.channel import Channel

#: The default, as the docs state it.
TIMEOUT = 300
#: How soon all ranks raise after one has failed.
PROMPT = 1.0
#: How long after the timeout all ranks raise at the latest.
SLACK = 1.0


def is_on_time(seconds):
    """Whether a wait lasted the whole timeout, and hardly longer."""
    return TIMEOUT <= round(seconds, 6) <= TIMEOUT + SLACK


class _Connection:
    """A rank's connection to the Store. It hangs while the Store's server is frozen, and fails once that is dead."""

    def __init__(self, job, store):
        self._job, self._store = job, store

    def clone(self):
        return _Connection(self._job, self.__getattr__("clone")())

    def __getattr__(self, name):
        job = self._job

        def operation(*args):
            if job.server in job.clock.stopped:
                job.clock.until(lambda: job.server not in job.clock.stopped or job.server in job.dead)
            if job.server in job.dead:
                raise RuntimeError("Connection reset by peer")
            if name == "append" or (name == "compare_set" and args[0].endswith("/verdict")):
                job.clock.note_event()
            return getattr(self._store, name)(*args)

        return operation


class _Group(dist.ProcessGroup):
    """A process group with no backend."""

    def __init__(self, channel):
        super().__init__(channel.rank, channel.world_size)
        self.channel, self.collectives = channel, 0


class ThreadJob:
    """A job's ranks, and the faults that they can meet. A process is named by its rank, or is "store".

    `server` is the process that serves the Store. A new job on a used `store` is a restart.
    """

    def __init__(self, clock, world_size=3, *, store=None, server="store"):
        self.clock, self.world_size, self.server = clock, world_size, server
        self.dead = set()
        store = dist.HashStore() if store is None else store
        self.channels = [Channel(_Connection(self, store), rank, world_size) for rank in range(world_size)]
        if server != "store":
            self.channels[server].hosts_store, self.channels[server].store_rank = True, server
        self._groups = list(map(_Group, self.channels))
        self._threads, self._results, self._errors, self._marks = {}, {}, [], {}

    def group(self, rank):
        return self._groups[rank]

    def call(self, operation, path, rank, step=1, **options):
        """`faults.call` for a rank of this job."""
        return faults.call(operation, path, rank, step, group=self.group(rank), **options)

    def run(self, function):
        """Return `function(rank)` of every rank."""
        self.start(function)
        return self.results()

    def start(self, function):
        def main(rank):
            self.clock.process = rank
            try:
                self._results[rank] = function(rank)
            except (Exception, KeyboardInterrupt, pytest.fail.Exception) as error:
                self._errors.append(error)

        self._results.clear()
        for rank in range(self.world_size):
            self._threads[rank] = threading.Thread(target=main, args=(rank,), name=f"rank {rank}", daemon=True)
            self._threads[rank].start()

    def results(self, ranks=None):
        """Wait for some ranks, by default all. The first exception in any rank is raised here."""
        ranks = range(self.world_size) if ranks is None else ranks
        self.clock.until(lambda: self._errors or all(rank in self._results for rank in ranks))
        if self._errors:
            raise self._errors[0]
        return [self._results[rank] for rank in ranks]

    def mark(self, name):
        """Record the time under a name, for other ranks to wait for. The first time stands."""
        self._marks.setdefault(name, self.clock.now())

    def wait_for(self, *names):
        """Wait for marks, and return the latest of their times."""
        self.clock.until(lambda: all(name in self._marks for name in names))
        return max(self._marks[name] for name in names)

    def barrier(self):
        """A collective of the training group, which shardkeep can count."""
        group = self.group(self.clock.process)
        group.collectives += 1
        self.clock.until(lambda: all(other.collectives >= group.collectives for other in self._groups))

    def freeze(self, process):
        """As SIGSTOP does. The process's other threads stop at their next wait."""
        self.clock.stopped.add(process)
        self.clock.sleep(0)

    def thaw(self, process):
        self.clock.stopped.remove(process)
        self.clock.note_event()

    def kill(self, process):
        """As SIGKILL does: no handler runs."""
        self.dead.add(process)
        self.freeze(process)

    def press_ctrl_c(self, rank):
        self.clock.raise_in(self._threads[rank], KeyboardInterrupt())


@contextlib.contextmanager
def virtual_time():
    """Install a virtual clock, and let shardkeep accept the groups of a `ThreadJob`. The `clock` fixture does this."""
    with (
        mock.patch.object(process_groups, "_channel_of", lambda group: group.channel),
        mock.patch.object(process_groups, "collectives_run", lambda group: group.collectives),
        VirtualClock().installed() as clock,
    ):
        yield clock


@contextlib.contextmanager
def before_each(owner, name, action):
    """Within the block, a method first calls `action(*args)`. That can tell the rank by `clock.process`."""
    original = getattr(owner, name)

    def hooked(*args, **options):
        action(*args)
        return original(*args, **options)

    with mock.patch.object(owner, name, hooked):
        yield

"""Kill jobs at random while they save, and check after each kill that nothing is lost or mixed. `make soak` runs it."""

import argparse
import itertools
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist
from ranks import Job, run_ranks
from storage_faults import injecting, kill
from versions import collect, load_version, paths_in, read_version, save_version

import shardkeep as sk

_KILLS_ON_A_PATH = 10


def _log(root, event, number):
    with open(root / "log", "a") as file:
        file.write(f"{event} {number}\n")


def _resume_and_save(rank, root, paths, rows, expected, victims, step, delay):
    loaded = load_version(paths[rank], rows)
    assert loaded == expected, f"loaded {loaded}, and {expected} was read"
    dist.barrier()
    if rank in victims and step is None:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    with injecting(paths[rank], step if rank in victims else None, kill, among=lambda call: call.changes):
        for number in itertools.count((loaded or 0) + 1):
            _log(root, "begun", number)
            try:
                save_version(number, paths[rank], rows, overwrite=True, timeout=30)
            except sk.CheckpointError as error:
                return str(error)
            _log(root, "returned", number)


def _kill_once(chance, root, paths, rows, before):
    """Give the number of the state that is there afterwards, and what became of the save that was hit."""
    size = len(paths)
    victims = chance.choice([range(size), [chance.randrange(size)]])
    step = chance.choice([None, chance.randrange(50), chance.randrange(50)])
    (root / "log").write_text(f"returned {before or 0}\n")
    with Job(size, _resume_and_save, root, paths, rows, before, victims, step, chance.uniform(0, 0.1)) as job:
        ended = wait([process.sentinel for process in job.processes] + job._pipes, 60)
        assert ended, "no rank died"
        time.sleep(chance.choice([0, 0, 0.03]))  # the others go on for a while, as under a launcher
        ranks = [rank for rank in range(size) if job._pipes[rank].poll() or job.processes[rank].sentinel in ended]
        results = job.results(ranks)
        assert all(getattr(result, "exitcode", None) == -signal.SIGKILL for result in results), results
    log = [line.split() for line in (root / "log").read_text().splitlines()]
    returned = max(int(number) for event, number in log if event == "returned")
    begun = max(int(number) for _, number in log)
    after = read_version(paths, rows)
    assert returned <= (after or 0) <= begun, f"found {after}; {returned} had returned and {begun} had begun"
    if chance.random() < 0.5:
        collect(chance.choice([paths, [chance.choice(paths)]]))
        assert read_version(paths, rows) == after, "gc changed the checkpoint"
    return after, "new" if after == begun else "old"


def soak(kills, seed, scratch=None):
    chance, outcomes = random.Random(seed), Counter()
    while outcomes.total() < kills:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            root, number = Path(folder).resolve(), None
            layout, size = chance.choice([("shared", 2), ("private", 2), ("shared", 2), ("private", 2), ("mixed", 3)])
            paths, rows = paths_in(root, layout, size), chance.choice([6, 30_000])  # the larger gets direct I/O
            for _ in range(min(_KILLS_ON_A_PATH, kills - outcomes.total())):
                number, outcome = _kill_once(chance, root, paths, rows, number)
                outcomes[outcome] += 1
            loaded = run_ranks(size, lambda rank, paths, rows: load_version(paths[rank], rows), paths, rows)
            assert loaded == [number] * size
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    found = soak(options.kills, options.seed)
    print(f"{found.total()} kills: {found['old']} left the old state, {found['new']} the new, none lost or mixed")

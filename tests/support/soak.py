"""Kill jobs at random while they save, and check after each kill that nothing is lost or mixed. `make soak` runs it."""

import argparse
import itertools
import os
import random
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from histories import play_histories
from ranks import Died, Job, run_ranks
from storage_faults import injecting, kill
from versions import collect, load_version, paths_in, read_version, save_version, version

import shardkeep as sk

_KILLS_ON_A_PATH = 10
_BASE = torch.arange(100_000.0)


def _log(root, event, number):
    with open(root / "log", "a") as file:
        file.write(f"{event} {number}\n")


def _resume_and_save(rank, root, paths, rows, replicas, expected, victims, step, delay):
    loaded = load_version(paths[rank], rows)
    assert loaded == expected, f"loaded {loaded}, and {expected} was read"
    dist.barrier()
    if rank in victims and step is None:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    with injecting(paths[rank], step if rank in victims else None, kill, among=lambda call: call.changes):
        for number in itertools.count((loaded or 0) + 1):
            _log(root, "begun", number)
            try:
                save_version(number, paths[rank], rows, overwrite=True, replicas=replicas, timeout=30)
            except sk.CheckpointError as error:
                return str(error)
            _log(root, "returned", number)


def _run_until_killed(chance, root, size, before, function, *args, calls=50, seconds=0.1):
    """Give the highest numbers whose save had returned, and had begun."""
    victims = chance.choice([range(size), [chance.randrange(size)]])
    step = chance.choice([None, chance.randrange(calls), chance.randrange(calls)])
    (root / "log").write_text(f"returned {before or 0}\n")
    with Job(size, function, root, *args, before, victims, step, chance.uniform(0, seconds)) as job:
        ended = wait([process.sentinel for process in job.processes] + job._pipes, 60)
        assert ended, "no rank died"
        time.sleep(chance.choice([0, 0, 0.03]))  # the others go on for a while, as under a launcher
        ranks = [rank for rank in range(size) if job._pipes[rank].poll() or job.processes[rank].sentinel in ended]
        results = job.results(ranks)
        for result in results:
            # A rank that is sending replicas sees at once that its partner has gone.
            saw_it = isinstance(result, str) and ("Lost the connection" in result or "Cannot connect" in result)
            assert saw_it or result == Died(-signal.SIGKILL), results
    log = [line.split() for line in (root / "log").read_text().splitlines()]
    return max(int(number) for event, number in log if event == "returned"), max(int(number) for _, number in log)


def _kill_once(chance, root, paths, rows, replicas, before):
    """Give the number of the state that is there afterwards, and what became of the save that was hit."""
    returned, begun = _run_until_killed(chance, root, len(paths), before, _resume_and_save, paths, rows, replicas)
    after = read_version(paths, rows)
    assert returned <= (after or 0) <= begun, f"found {after}; {returned} had returned and {begun} had begun"
    for path in paths if replicas > 1 else ():
        alone = read_version([path], rows) or 0
        assert alone >= (returned if returned != before else 0), f"{path} alone has {alone}; {returned} had returned"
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
            replicas = 1 if layout == "shared" else chance.choice([1, 2])
            for _ in range(min(_KILLS_ON_A_PATH, kills - outcomes.total())):
                number, outcome = _kill_once(chance, root, paths, rows, replicas, number)
                outcomes[outcome] += 1
            loaded = run_ranks(size, lambda rank, paths, rows: load_version(paths[rank], rows), paths, rows)
            assert loaded == [number] * size
    return outcomes


def _tiered_state(number):
    return version(number) | {"base": torch.nn.Parameter(_BASE * (number >= 0), requires_grad=False)}


def _resume_and_train(rank, root, least, victims, step, delay):
    options = {"keep_last": 2, "local_keep_last": 1, "replicas": 2, "timeout": 30}
    ckpt, state = sk.Checkpointer(root / "root", local_dir=root / f"node{rank}", **options), _tiered_state(-1)
    start = ckpt.restore(state) or 0
    assert start >= least, f"resumed from {start}, and {least} was durable"
    if start:
        assert state["number"] == start and torch.equal(state["base"], _BASE)
        assert torch.equal(state["sharded"].tensor, version(start)["sharded"].tensor)
    dist.barrier()
    if rank in victims and step is None:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    with injecting(root, step if rank in victims else None, kill, among=lambda call: call.changes):
        for number in itertools.count(start + 1):
            try:
                ckpt.save(number, _tiered_state(number)).wait()
            except sk.CheckpointError as error:
                return str(error)
            _log(root, "returned", number)


def _newest_in_root(root):
    """Whatever looks committed there must be whole."""
    steps = sk.Checkpointer(root).steps()
    for step in steps:
        folder = root / f"step-{step:08d}"
        assert read_version([folder]) == step and torch.equal(sk.read(folder, keys="base")["base"], _BASE)
    return max(steps, default=0)


def soak_tiers(kills, seed, scratch=None):
    """The same for a Checkpointer that replicates, links, uploads and prunes. Disks are lost between the jobs."""
    chance, losses = random.Random(seed), Counter()
    while losses.total() < kills:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            root, least, uploaded = Path(folder).resolve(), 0, 0
            for _ in range(min(_KILLS_ON_A_PATH, kills - losses.total())):
                returned, _ = _run_until_killed(chance, root, 2, least, _resume_and_train, calls=150, seconds=0.5)
                before, uploaded = uploaded, _newest_in_root(root / "root")
                assert uploaded >= before, f"the root went back from {before} to {uploaded}"
                lost = chance.choice([[], [0], [1], [0, 1]])
                for node in lost:
                    shutil.rmtree(root / f"node{node}", ignore_errors=True)
                # An earlier job's step may have lost one of its two copies already.
                survives = not lost or (len(lost) == 1 and returned > least)
                least = max(uploaded, returned * survives)
                losses[len(lost)] += 1
            steps = run_ranks(2, _resume_only, root)
            assert steps[0] == steps[1] >= least
    return losses


def _resume_only(rank, root):
    return sk.Checkpointer(root / "root", local_dir=root / f"node{rank}").restore(_tiered_state(-1)) or 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--histories", type=int, default=10_000)
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    found = soak(options.kills, options.seed)
    print(f"{found.total()} kills: {found['old']} left the old state, {found['new']} the new, none lost or mixed")
    found = soak_tiers(options.kills // 4, options.seed)
    print(f"{found.total()} kills with tiers: {found[1]} lost a disk, {found[2]} all disks, none lost a durable step")
    found = play_histories(range(options.seed, options.seed + options.histories), "/dev/shm")
    print("No rule was broken in", ", ".join(f"{count} {event}" for event, count in sorted(found.items())))

"""Publish versions while both sides are killed and files are damaged: `python tests/support/publishing_soak.py 500`.

Every pull that returns is compared with the weights of its version.
"""

import json
import logging
import random
import sys
import tempfile
import time
from pathlib import Path

from publishing import blank, holds, state_at, versions_in
from ranks import Job

import shardkeep as sk

SHAPES = {"embedding": (300, 2048), "experts": (3, 10, 50), "frozen": (64, 64)}


def _publish(rank, address, first, last, progress):
    logging.disable()
    with sk.Publisher(address, keep=2, full_every=8, timeout=20) as publisher:
        for version in range(first, last + 1):
            publisher.publish(version, state_at(version, 0, shapes=SHAPES)).wait()
            (progress / f"published-{version}").touch()
        time.sleep(60)  # at a tcp:// address, the last version goes with the publisher


def _subscribe(rank, address, axis, progress):
    logging.disable()
    state = blank(axis, shapes=SHAPES)
    with sk.Subscriber(address, timeout=5) as subscriber:
        while True:
            try:
                version = subscriber.pull(state, timeout=5)
                outcome = "right" if holds(state, version, axis, SHAPES) else "wrong"
            except sk.CheckpointError:
                version, outcome = -1, "raised"
            with open(progress / "pulls", "a") as file:
                file.write(json.dumps([outcome, version]) + "\n")


def soak(folder, count, seed=0, address=None):
    """Return the number of pulls by outcome, and of the kills and damaged files."""
    choose, root, progress = random.Random(seed), folder / "versions", folder / "progress"
    progress.mkdir()
    (progress / "pulls").touch()
    address, totals = address or root, {"right": 0, "wrong": 0, "raised": 0, "kills": 0, "damaged": 0}

    def latest():
        return max((int(each.name.partition("-")[2]) for each in progress.glob("published-*")), default=0)

    def pulls():
        return [json.loads(line) for line in (progress / "pulls").read_text().splitlines(keepends=True) if "\n" in line]

    def start(side, last=count):
        if side == "publisher":
            return Job(choose.randint(1, 2), _publish, address, latest() + 1, last, progress, store_in_rank0=True)
        return Job(
            choose.randint(1, 2), _subscribe, address, choose.choice([None, 0, -1]), progress, store_in_rank0=True
        )

    def wait_until(is_done):
        deadline = time.monotonic() + 60
        while not is_done():
            assert time.monotonic() < deadline, f"stuck at version {latest()}, with the pulls {pulls()[-3:]}"
            time.sleep(0.01)

    jobs = {side: start(side) for side in ("publisher", "subscriber")}
    try:
        while (goal := latest() + choose.randint(2, 8)) < count:
            wait_until(lambda goal=goal: latest() >= goal)
            time.sleep(choose.random() / 20)
            fault = choose.choice(["publisher", "subscriber", "file"][: 2 + (address == root)])
            totals["damaged" if fault == "file" else "kills"] += 1
            if fault == "file":
                _damage(choose, root)
            else:
                jobs.pop(fault).__exit__()
                jobs[fault] = start(fault)
        jobs.pop("publisher").__exit__()
        jobs["publisher"] = start("publisher", last := max(count, latest() + 1))
        wait_until(lambda: ["right", last] in pulls())
    finally:
        for job in jobs.values():
            job.__exit__()
    for outcome, _ in pulls():
        totals[outcome] += 1
    return totals


def _damage(choose, root):
    try:
        folder = root / f"step-{choose.choice(versions_in(root)[-3:]):08d}"
        path = choose.choice(sorted(each for each in folder.rglob("*") if each.suffix in (".json", ".safetensors")))
        with open(path, "r+b") as file:
            file.seek(choose.randrange(path.stat().st_size))
            file.truncate() if choose.random() < 0.2 else file.write(choose.randbytes(2))
    except (FileNotFoundError, IndexError, ValueError):
        pass  # the publisher has just removed it, or just begun it


if __name__ == "__main__":
    from publishing_soak import soak as run  # so that the ranks can import their functions

    with tempfile.TemporaryDirectory() as scratch:
        print(outcomes := run(Path(scratch), int(sys.argv[1])))
    sys.exit(bool(outcomes["wrong"]))

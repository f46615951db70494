"""Versions of a Llama of 1 GiB, in which 1% of the weights move by one or two units in the last place."""

import gc
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from harness import machine
from harness.ranks import largest, launch, timed
from harness.states import State, llama_shapes
from harness.suite import Limit, Ratio, Row, interleave
from harness.trials import on_first_rank, remove

import shardkeep

SIZE = 1 << 30
VERSIONS = 200
REPEATS = 5

ROWS = [
    Row("delta-size", ("shardkeep",), (Limit(1.2),), "%"),
    Row("publish-and-pull", ("shardkeep", "save-and-load"), (Ratio("save-and-load", 3),)),
    Row("publish-pause", ("shardkeep",)),
    Row("publisher-memory", ("shardkeep",), (Limit(64),), "MiB"),
    Row("publisher-growth", ("shardkeep",), (Limit(4),), "MiB"),
    Row("direct-pull", ("shardkeep", "gloo"), (Ratio("gloo", 0.7),)),
]


def measure(plan):
    samples = {}
    for function, ranks, rows in (
        (_stored, plan.ranks, ROWS[:3]),
        (_memory, plan.ranks, ROWS[3:5]),
        (_direct, 3, ROWS[5:]),
    ):
        if rows := [row for row in plan.rows if row.name in {each.name for each in rows}]:
            samples |= launch(ranks, function, replace(plan, rows=rows))
    return samples


def _train(state, generator):
    for local in state.local.values():
        bits = local.view(-1).view(torch.int16).numpy()
        places = np.cumsum(generator.geometric(0.01, len(bits) // 90 + 1)) - 1
        places = places[places < len(bits)]
        bits[places] += generator.choice(np.array([-2, -1, 1, 2], np.int16), len(places))


def _stored(plan):
    """Both contenders read from the disk, as another node would."""
    source, target = (State(llama_shapes(plan.scaled(SIZE))) for _ in range(2))
    root, path, generator = plan.directory / "versions", plan.directory / "checkpoint", np.random.default_rng(0)
    versions, pending = iter(range(1000)), []
    with shardkeep.Publisher(root, full_every=1000) as publisher, shardkeep.Subscriber(root) as subscriber:

        def publish():
            pending.append(publisher.publish(next(versions), source.tensors))
            publisher.wait()

        def turn(name):
            if name == "shardkeep":
                _train(source, generator)
                seconds = timed(publish)
                on_first_rank(machine.evict, root)
                seconds += timed(subscriber.pull, target.tensors)
            else:
                on_first_rank(remove, path)
                seconds = timed(shardkeep.save, target.tensors, path)
                on_first_rank(machine.evict, path)
                seconds += timed(shardkeep.load, target.tensors, path)
            for ours, theirs in zip(target.local.values(), source.local.values(), strict=True):
                assert torch.equal(ours.view(torch.int16), theirs.view(torch.int16))
            first, last = pending[0].wait(), pending[-1].wait()
            own = {"delta-size": 100 * last.bytes / first.bytes, "publish-pause": largest(last.seconds["pause"])}
            return {"publish-and-pull": seconds} | (own if name == "shardkeep" else {})

        source.fill()
        for _ in range(2):  # the full version, and one that fills the second copy
            turn("shardkeep")
        return dict(interleave(plan, turn))


def _memory(plan):
    """The peak beyond two copies of a rank's share, and how much the second half of the versions adds to the first."""
    state, generator = State(llama_shapes(plan.scaled(SIZE // 8))).fill(), np.random.default_rng(0)
    count, sizes = max(4, plan.scaled(VERSIONS)), []

    def publish_all():
        with shardkeep.Publisher(plan.directory / "many") as publisher:
            for version in range(count):
                _train(state, generator)
                publisher.publish(version, state.tensors).wait()
                if version in (count // 2, count - 1):
                    gc.collect()
                    sizes.append(machine.resident())

    peak = machine.extra_memory(publish_all) - 2 * state.nbytes / machine.MIB
    return {
        "publisher-memory": {"shardkeep": [largest(peak)]},
        "publisher-growth": {"shardkeep": [largest(sizes[1] - sizes[0])]},
    }


def _direct(plan):
    """Ranks 0 and 1 have half of each tensor's rows. Rank 2 takes all, with shardkeep or as two plain messages."""
    rank, trainers = dist.get_rank(), dist.new_group([0, 1])
    whole = State(llama_shapes(plan.scaled(SIZE)), None).fill()
    flat = torch.ones(whole.nbytes // 2 if rank < 2 else whole.nbytes, dtype=torch.uint8)
    versions, address = iter(range(1000)), [None]
    if rank < 2:
        halves = {
            key: (each.chunk(2)[rank], each.shape, [rank * len(each) // 2, 0][: each.ndim])
            for key, each in whole.local.items()
        }
        state = {key: shardkeep.Shard(*each) for key, each in halves.items()}
        publisher = shardkeep.Publisher("tcp://127.0.0.1:0", group=trainers)
        address = [publisher.address]
    dist.broadcast_object_list(address)
    subscriber = shardkeep.Subscriber(address[0], collective=False)

    def send():
        for work in (
            [dist.isend(flat, 2)] if rank < 2 else [dist.irecv(half, at) for at, half in enumerate(flat.chunk(2))]
        ):
            work.wait()

    def turn(name):
        if name == "gloo":
            return {"direct-pull": timed(send)}
        publisher.publish(next(versions), state).wait() if rank < 2 else whole.clear()
        seconds = timed(lambda: rank == 2 and subscriber.pull(whole.tensors))
        whole.check(name)
        return {"direct-pull": seconds}

    for name in plan.contenders:
        turn(name)
    return dict(interleave(plan, turn))

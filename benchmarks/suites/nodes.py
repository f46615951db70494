"""Node-local disks: a state of 2 GiB in a directory a rank, and a tiny state on 4 ranks."""

from dataclasses import replace

import torch.distributed as dist
from harness import machine
from harness.contenders import CONTENDERS, DCP, GlooSend
from harness.ranks import largest, launch, timed
from harness.states import State, llama_shapes, small_shapes
from harness.suite import Limit, Ratio, Row, interleave
from harness.trials import on_first_rank, remove

import shardkeep

SIZE = 2 << 30
REPEATS = 5
_TINY_RANKS, _TINY_TENSORS, _TINY_SAVES = 4, 8, 5

_WITHIN_A_TENTH = (Ratio("shared", 1 / 1.1),)
ROWS = [
    Row("private-save", ("shardkeep", "shared"), _WITHIN_A_TENTH),
    Row("private-load", ("shardkeep", "shared"), _WITHIN_A_TENTH),
    Row("private-sent", ("shardkeep",), (Limit(0),), unit="MiB"),
    Row("swapped-load", ("shardkeep", "gloo"), (Ratio("gloo", 0.7),)),
    Row("tiny-save", ("shardkeep", *DCP), (Ratio("dcp", 1),)),
]


def measure(plan):
    samples = {}
    for ranks, function, names in [
        (plan.ranks, _private, ("private-save", "private-load", "private-sent")),
        (plan.ranks, _swapped, ("swapped-load",)),
        (_TINY_RANKS, _tiny, ("tiny-save",)),
    ]:
        if rows := [row for row in plan.rows if row.name in names]:
            samples |= launch(ranks, function, replace(plan, rows=rows))
    return samples


def _node(root, shift=0):
    return root / f"node-{(dist.get_rank() + shift) % dist.get_world_size()}"


def _private(plan):
    state, root = State(llama_shapes(plan.scaled(SIZE))).fill(), plan.directory / "private"
    tree = {"model": state.tensors}
    shardkeep.save(tree, root)  # fills plan caches and buffer pools

    def turn(name):
        path, reports = root / "all" if name == "shared" else _node(root), []
        on_first_rank(remove, root)
        saving = timed(shardkeep.save, tree, path)
        state.clear()
        on_first_rank(machine.evict, root)
        loading = timed(lambda: reports.append(shardkeep.load(tree, path)))
        state.check(name)
        sent = largest(reports[0].peer_bytes / machine.MIB)
        return {"private-save": saving, "private-load": loading, "private-sent": sent}

    return interleave(plan, turn)


def _swapped(plan):
    """Every rank's bytes lie with the next rank, in the page cache, so that the disk does not set the pace."""
    state, root = State(llama_shapes(plan.scaled(SIZE))).fill(), plan.directory / "swapped"
    tree = {"model": state.tensors}
    shardkeep.save(tree, _node(root))
    on_first_rank(machine.warm, root)
    send = GlooSend(state)

    def turn(name):
        if name == "gloo":
            return {"swapped-load": timed(send)}
        state.clear()
        seconds = timed(shardkeep.load, tree, _node(root, 1))
        state.check(name)
        return {"swapped-load": seconds}

    for name in plan.contenders:
        turn(name)
    return interleave(plan, turn)


def _tiny(plan):
    state, root = State(small_shapes(_TINY_TENSORS)).fill(), plan.directory / "tiny"
    contenders = {name: CONTENDERS[name]() for name in plan.contenders}

    def save(contender):
        for number in range(_TINY_SAVES):
            contender.save(state, root / str(number))

    def turn(name):
        on_first_rank(remove, root)
        return {"tiny-save": timed(save, contenders[name]) / _TINY_SAVES}

    for name, contender in contenders.items():
        contender.save(state, root / name)  # fills plan caches and buffer pools

    return interleave(plan, turn)

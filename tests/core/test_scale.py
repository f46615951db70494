"""Many ranks: made-up offers in one process, and the real protocol with threads on one TCPStore."""

import cProfile
import importlib
import pstats
import random
import sys
import threading
from collections import Counter

import msgspec
import pytest
import torch
from faults import attempt
from folders import ROOT
from models import random_tiling

import shardkeep
from shardkeep import Parts, Shard, StateError
from shardkeep._comm.messages import Identity
from shardkeep._comm.store_collective import StoreCollective
from shardkeep._core.boxes import Box, flat_boxes, intersect, whole
from shardkeep._core.plans import Geometry
from shardkeep._core.tiling import Tiling, cover_fault
from shardkeep._core.tree import as_ranges
from shardkeep._load import shared_reads
from shardkeep._load.locate import DirectoryContents, Holders
from shardkeep._save.global_plan import part_names, plan_globally
from shardkeep._save.local_plan import LocalPlan

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "benchmarks")
    layouts, threads = (importlib.import_module(f"harness.{name}") for name in ("layouts", "threads"))

STORE_LIMIT = 8 << 20


def save_twice_and_load(size, path):
    """The job, each rank's counts in the second save, and each rank's calls to storage in the load."""
    job = threads.ThreadJob(size)
    for step in 1, 2:
        job.run(lambda channel, step=step: threads.save(channel, threads.rows_of(channel, step), path))
    counts = [Counter(meter.counts) for meter in job.meters]

    def load(channel):
        state, saved = threads.rows_of(channel, 0), threads.rows_of(channel, 2)
        calls = threads.load(channel, state, path)
        assert state.pop("step") == 2
        assert all(torch.equal(shard.tensor, saved[key].tensor) for key, shard in state.items())
        return calls

    return job, counts, job.run(load)


@pytest.mark.skipif(sys.platform != "linux", reason="takes over a thousand threads")
@pytest.mark.clocked
@pytest.mark.timeout(400)
def test_512_ranks_save_load_and_name_an_absent_rank_at_the_cost_per_rank_of_8(tmp_path):
    _, few_counts, few_calls = save_twice_and_load(8, tmp_path / "few")
    job, counts, calls = save_twice_and_load(512, tmp_path / "many")
    expected = (2e5 + 3e3 + torch.arange(512.0)).repeat_interleave(8).view(1024, 4)
    assert torch.equal(shardkeep.read(tmp_path / "many", keys="w3")["w3"], expected)

    # Rank 0 answers the rounds, and the rank that leads the directory fetches the manifest.
    leader = max(range(1, 512), key=lambda rank: counts[rank]["parts"])
    others = [each for rank, each in enumerate(counts) if rank not in (0, leader)]
    few = [each for each in few_counts[1:] if not each["parts"]]
    assert not any(each["parts"] for each in others)
    assert max(each["operations"] for each in others) <= max(each["operations"] for each in few) + 4
    assert max(each["bytes"] for each in others) <= 1.25 * max(each["bytes"] for each in few)
    assert counts[0]["operations"] < 64
    assert max(calls) <= max(few_calls)

    started = threading.Barrier(512)  # on a busy machine, starting the threads takes longer than the timeout

    def without_one(channel):
        started.wait(120)
        if channel.rank != 300:
            return attempt(threads.save, channel, threads.rows_of(channel, 3), tmp_path / "many", timeout=4)

    outcomes = job.run(without_one)
    assert Counter(tuple(each.ranks) for each in outcomes if each) == {(300,): 511}
    assert shardkeep.read(tmp_path / "many", keys="step") == {"step": 2}
    assert max(meter.largest for meter in job.meters) < STORE_LIMIT


def test_offers_replies_and_a_manifest_beyond_the_stores_limit_travel_in_pieces(tmp_path):
    names = [f"{n}-" + "x" * 100_000 for n in range(90)]
    common = random.Random(0).randbytes(STORE_LIMIT + 1)

    def job(channel):
        state = {name: Shard(torch.tensor([n + channel.rank]), (2,), (channel.rank,)) for n, name in enumerate(names)}
        assert len(LocalPlan(state).encode(False)[0]) > STORE_LIMIT
        threads.save(channel, state, tmp_path)
        with StoreCollective(channel, Identity("save"), 60) as call:
            return call.gather(None, lambda _: common, (None, bytes)) == common

    ranks = threads.ThreadJob(2)
    assert ranks.run(job) == [True] * 2
    assert next(tmp_path.glob("shardkeep-*.json")).stat().st_size > STORE_LIMIT
    assert 1 << 20 < max(meter.largest for meter in ranks.meters) < STORE_LIMIT
    saved = shardkeep.read(tmp_path)
    assert [saved[name].tolist() for name in names] == [[n, n + 1] for n in range(90)]


def test_a_plan_is_reused_only_while_it_fits(tmp_path):
    def state(rank, rows, own, note):
        start, stop = (0, rows) if rank == 0 else (rows + rank - 1, rows + rank)
        shard = Shard(torch.arange(start, stop), (rows + 2,), (start,))
        return {"w": shard, "own": rank if own else 7, "note": note}

    job = threads.ThreadJob(3)
    cases = [(1, False, "a"), (1, False, "b"), (1, False, "c" * 5000), (1, True, "d"), (1, False, "e"), (4, False, "e")]
    for rows, own, note in cases:
        job.run(lambda channel, case=(rows, own, note): threads.save(channel, state(channel.rank, *case), tmp_path))
        saved = shardkeep.read(tmp_path)
        assert (saved["w"].tolist(), saved["note"]) == (list(range(rows + 2)), note)
        assert saved["own"] == ([0, 1, 2] if own else 7)


def test_ranges_of_a_flat_buffer_share_one_outline_and_are_each_written_once():
    shapes = {f"t{n}": (3 + n % 4, 5) for n in range(24)}
    wholes = {
        key: torch.randn(shape, generator=torch.Generator().manual_seed(n))
        for n, (key, shape) in enumerate(shapes.items())
    }
    total = sum(each.numel() for each in wholes.values())

    def local_plan(rank):
        state, base = {}, 0
        for key, tensor in wholes.items():
            start, stop = (min(max(total * each // 16 - base, 0), tensor.numel()) for each in (rank, rank + 1))
            boxes = flat_boxes(whole(tensor.shape), start, stop) or [Box((0, 0), (0, 0))]
            state[key] = Parts(
                Shard(tensor[box.within(whole(tensor.shape))], tensor.shape, box.offset) for box in boxes
            )
            base += tensor.numel()
        return LocalPlan(state | {"tied": state["t3"]})

    local_plans = list(map(local_plan, range(16)))
    blobs = [each.encode(False) for each in local_plans]
    assert len({each[0] for each in blobs}) == 1
    planned = plan_globally(blobs)
    assert planned.plan.tree["tied"].same_as == "t3"
    written = {key: torch.zeros(shape) for key, shape in shapes.items()}
    for rank, each in enumerate(local_plans):
        for item in each.writes(*map(planned.parts.get, part_names(blobs[rank], rank)), rank).items:
            written[item.key][item.box.within(whole(shapes[item.key]))] += item.data
    assert all(torch.equal(written[key], wholes[key]) for key in shapes)
    with pytest.raises(StateError, match="gap"):
        plan_globally(blobs[:7] + blobs[8:])


def calls_made(work):
    profile = cProfile.Profile()
    profile.runcall(work)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("layout", ["fsdp", "hsdp", "3d", "flat", "one-buffer"])
def test_planning_takes_tensors_plus_ranks_and_not_their_product(layout):
    def calls(size, layers):
        local_plans = layouts.Job(layout, size, layers).local_plans()
        return calls_made(lambda: plan_globally(local_plans))

    base = calls(256, 8)
    assert calls(1024, 32) < 4.4 * base


@pytest.mark.parametrize("size", [256, 16384])
def test_an_overlap_and_a_gap_are_found_in_linear_time(size):
    local_plans, rank = layouts.Job("fsdp", size, 1).local_plans(), size // 3

    def refused(change, fault):
        geometry = msgspec.msgpack.decode(local_plans[rank][1], type=Geometry)
        number = next(n for n, cut in enumerate(geometry) if cut.shape == (128256, 16384))
        (box,) = geometry[number].boxes
        geometry[number] = geometry[number]._replace(boxes=(Box(box.offset, (box.shape[0] + change, box.shape[1])),))
        changed = [local_plans[rank][0], msgspec.msgpack.encode(geometry), *local_plans[rank][2:]]
        row = box.offset[0] + box.shape[0] + min(change, 0)
        with pytest.raises(StateError, match=rf"embed_tokens.*{fault}.*element \[{row}, 0\]"):
            plan_globally([*local_plans[:rank], changed, *local_plans[rank + 1 :]])

    assert calls_made(lambda: refused(1, "overlap")) < 100 * size
    refused(-1, "gap")


@pytest.mark.parametrize(("layout", "size"), [("hsdp", 512), ("3d", 512), ("3d", 16384)])
def test_replicas_write_within_5_percent_of_their_mean(layout, size):
    assert layouts.imbalance(plan_globally(layouts.Job(layout, size).local_plans()).plan, size) < 5


def test_the_check_of_many_boxes_agrees_with_that_of_one_at_a_time():
    rng = random.Random(0)
    for _ in range(300):
        shape = tuple(rng.randint(1, 9) for _ in range(rng.randint(1, 5)))
        boxes = list(random_tiling(rng, whole(shape), 5))
        query = rng.choice(list(random_tiling(rng, whole(shape), 2)))
        tiling = Tiling(shape, *zip(*boxes, strict=True))
        assert tiling.fault() is None
        assert sorted(tiling.touching(query)) == [n for n, box in enumerate(boxes) if intersect(box, query)]
        boxes[rng.randrange(len(boxes))] = query
        assert Tiling(shape, *zip(*boxes, strict=True)).fault() == cover_fault(shape, boxes)
        boxes[0] = Box(shape, boxes[0].shape)
        assert Tiling(shape, *zip(*boxes, strict=True)).fault() == "a shard outside the tensor"


def test_holders_of_a_file_are_those_that_list_it():
    rng = random.Random(0)
    files = [rng.sample(range(40), rng.randrange(20)) for _ in range(12)]
    holders = Holders([DirectoryContents(str(n), (), as_ranges(each)) for n, each in enumerate(files)])
    for file in range(41):
        assert [int(each.path) for each in holders.of(file)] == [n for n, each in enumerate(files) if file in each]


def test_teams_give_each_stripe_an_owner_at_a_few_bytes_a_file():
    size, stripe = 2048, shared_reads.STRIPE
    requests = [[(file, 0, 2 * stripe) for file in range(shard, size, 8)] for shard in range(8)]
    needs = [shared_reads.needs(each, [2 * stripe] * size, set(range(size)), True, None) for each in requests]
    parts = shared_reads.form_teams(
        [shared_reads.Reader(needs[rank % 8], f"{rank // 8}") for rank in range(size)]
    ).parts
    parts = {rank: msgspec.msgpack.encode(part) for rank, part in parts.items()}
    assert max(map(len, parts.values())) < 8 * len(requests[0])
    routes = shared_reads.routes(requests[3], msgspec.msgpack.decode(parts[3], type=shared_reads.Shared))
    assert routes.keys() == {(file, number) for file, _, _ in requests[3] for number in (0, 1)}
    assert {owner for owner, _ in routes.values()} <= set(range(3, 3 + 16 * 8, 8))

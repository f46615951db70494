"""Planning 1,092 tensors for 512 and 16,384 made-up ranks, in CPU time of one process, and the protocol's counts."""

import gc
import pickle
import time
import tracemalloc

import msgspec
import torch
from harness import threads
from harness.layouts import LAYERS, LAYOUTS, Headers, Job, imbalance, manifest_of
from harness.suite import SUBJECT, Limit, Ratio, Row

from shardkeep._core import gc_pause
from shardkeep._load import shared_reads
from shardkeep._save.global_plan import plan_globally

SMALL, MEDIUM, LARGE = 64, 512, 16384
REPEATS = 3

_BOTH, _OURS = (SUBJECT, "dcp"), (SUBJECT,)
# DCP's costs follow the number of distinct shards. Where those are few, it is as small and as quick as anything.
_MANY_SHARDS = ("fsdp", "hsdp", "flat")


def _against_dcp(name, layout, least, unit):
    return Row(f"{name}-{layout}", _BOTH, (Ratio("dcp", least),) * (layout in _MANY_SHARDS), unit)


ROWS = [
    row
    for layout in LAYOUTS
    for row in [
        _against_dcp("plan", layout, 50, "ms"),
        _against_dcp("manifest", layout, 100, "kB"),
        Row(f"growth-{layout}", _OURS, (Limit(40),), "x"),
        Row(f"large-{layout}", _OURS, (), "ms"),
        Row(f"again-{layout}", _OURS, (), "ms"),
        Row(f"peak-{layout}", _OURS, (Limit(1024),), "MiB"),
        _against_dcp("load-plan", layout, 1, "ms"),
    ]
]
ROWS += [
    Row(f"{size}balance-{layout}", _OURS, (Limit(5),), "%") for size in ("", "large-") for layout in ("hsdp", "3d")
]
ROWS += [Row("teams", _OURS, (), "ms"), Row("teams-reply", _OURS, (), "kB")]
_COUNTS = {"store-operations": "calls", "store-bytes": "B", "storage-calls": "calls"}
ROWS += [Row(f"{name}-{size}", _OURS, (), unit) for name, unit in _COUNTS.items() for size in (SMALL, MEDIUM)]


def measure(plan):
    samples = {row.name: {} for row in plan.rows}
    for contender, work in (SUBJECT, _ours), ("dcp", _dcp):
        for layout in LAYOUTS:
            wanted = {row.removesuffix(f"-{layout}") for row in plan.rows_of(contender) if row.endswith(f"-{layout}")}
            if wanted:
                for name, figures in work(layout, plan.scaled(LAYERS), wanted, plan.repeats):
                    samples.setdefault(f"{name}-{layout}", {})[contender] = figures
    for size in SMALL, MEDIUM:
        if any(f"{name}-{size}" in samples for name in _COUNTS):
            for name, count in zip(_COUNTS, _counts(size, plan.directory / str(size)), strict=True):
                samples[f"{name}-{size}"] = {SUBJECT: [count]}
    if samples.keys() & {"teams", "teams-reply"}:
        times, parts = _teams(plan.repeats)
        samples |= {"teams": {SUBJECT: times}, "teams-reply": {SUBJECT: [max(map(len, parts)) / 1e3]}}
    return samples


def _timed(work, repeats=1):
    times = []
    for _ in range(repeats):
        result = None
        gc.collect()
        started = time.process_time()
        result = work()
        times.append(1e3 * (time.process_time() - started))
    return times, result


def _ours(layout, layers, wanted, repeats):
    def coordinate(local_plans, votes, earlier=None):
        planned = plan_globally(local_plans, earlier)
        return planned, manifest_of(planned.plan, votes)

    job = Job(layout, MEDIUM, layers)
    local_plans, votes = job.local_plans(), job.votes()
    # Ten at a time, since some kernels count CPU time in steps of 10 ms.
    times, results = _timed(lambda: [len(coordinate(local_plans, votes)[1]) for _ in range(10)], repeats)
    medium = [each / 10 for each in times]
    yield "plan", medium
    yield "manifest", [results[0] / 1e3]
    if "balance" in wanted:
        yield "balance", [imbalance(plan_globally(local_plans).plan, MEDIUM)]
    if wanted <= {"plan", "manifest", "balance"}:
        return
    job = Job(layout, LARGE, layers)
    local_plans, votes = job.local_plans(), job.votes()
    large, (planned, _) = _timed(lambda: coordinate(local_plans, votes), repeats)
    yield "large", large
    if "large-balance" in wanted:
        yield "large-balance", [imbalance(planned.plan, LARGE)]
    yield "growth", [each / base for each, base in zip(large, medium, strict=True)]
    later = [[structure, geometry, job.contents(1), overlay] for structure, geometry, _, overlay in local_plans]
    yield "again", _timed(lambda: coordinate(later, votes, planned), repeats)[0]
    if "peak" in wanted:
        tracemalloc.start()
        coordinate(local_plans, votes)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield "peak", [(peak + sum(map(len, {blob for each in local_plans + votes for blob in each}))) / 2**20]
    held = job.held(0)
    headers = Headers(planned.plan, held)
    data = manifest_of(planned.plan, job.votes(headers.files))
    yield "load-plan", _timed(lambda: headers.plan_load(data, held), repeats)[0]


def _dcp(layout, layers, wanted, repeats):
    """It takes long, so it runs once. It is spared the empty shards, and the pickling of plans between ranks."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    def plan_load(data, held):
        tensors = pickle.loads(data).state_dict_metadata
        for key, boxes in held.items():
            chunks = [ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape)) for box in boxes]
            create_read_items_for_chunk_list(key, tensors[key], chunks)

    if wanted & {"plan", "manifest"}:
        times, data = _dcp_save(Job(layout, MEDIUM, layers))
        yield "plan", times
        yield "manifest", [len(data) / 1e3]
    if "load-plan" in wanted:
        job = Job(layout, SMALL, layers)
        data, held = _dcp_save(job)[1], job.held(0)
        yield "load-plan", _timed(lambda: plan_load(data, held), repeats)[0]


def _dcp_save(job):
    from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan
    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    def item(key, box):
        chunk = ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape))
        return WriteItem(
            MetadataIndex(key, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, sizes[key]),
        )

    def coordinate():
        planner = DefaultSavePlanner()
        planner.set_up_planner({}, is_coordinator=True)
        planned, metadata = planner.create_global_plan(plans)
        metadata.storage_data = {}
        for rank, each in enumerate(planned):
            name = f"__{rank}_0.distcp"
            for number, written in enumerate(each.items):
                metadata.storage_data[written.index] = _StorageInfo(name, number << 20, 1 << 20)
        return pickle.dumps(metadata)

    properties = TensorProperties(torch.bfloat16)
    sizes = {key: torch.Size(shape) for key, shape in job.shapes.items()}
    gc.disable()
    plans = [
        SavePlan([item(key, box) for key, boxes in job.held(rank).items() for box in boxes], planner_data={})
        for rank in range(job.size)
    ]
    gc.enable()
    return _timed(coordinate)


def _teams(repeats):
    """An HSDP load at 16,384 ranks: each rank reads all of the files that the 256 replicas of its shard wrote."""
    sizes = [48 << 20] * LARGE
    files = [range(shard, LARGE, 64) for shard in range(64)]
    needs = [
        shared_reads.needs([(file, 0, sizes[file]) for file in each], sizes, set(each), True, None) for each in files
    ]
    readers = [shared_reads.Reader(needs[rank % 64], f"node-{rank // 8}") for rank in range(LARGE)]

    @gc_pause.paused()
    def decide():
        parts = shared_reads.form_teams(readers).parts
        return list(map(msgspec.msgpack.encode, parts.values()))

    return _timed(decide, repeats)


def _counts(size, path):
    """The most on any rank but 0: Store operations and bytes in a third save, and storage calls in a load."""
    job = threads.ThreadJob(size)
    for step in range(3):
        job.run(lambda channel, step=step: threads.save(channel, threads.rows_of(channel, step), path))
    # The first rank to reach the directory leads it, and fetches the manifest as its part. That may be rank 0 or not.
    others = sorted(job.meters[1:], key=lambda meter: meter.counts["parts"])[:-1]
    counts = [max(meter.counts[name] for meter in others) for name in ("operations", "bytes")]
    return [*counts, max(job.run(lambda channel: threads.load(channel, threads.rows_of(channel, 0), path))[1:])]

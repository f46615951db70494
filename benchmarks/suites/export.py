"""A Llama of 2 GiB under FSDP2, written durably as a Hugging Face folder of 4 shards, or of one file."""

import shutil

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import llama, machine
from harness.contenders import Raw, sync
from harness.ranks import launch, timed
from harness.suite import Ratio, Row, interleave
from harness.trials import on_first_rank, remove
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import shardkeep

SIZE = 2 << 30
REPEATS = 5


def _shardkeep(model, path, shard_size):
    shardkeep.export(model, path, to="hf", files={}, max_shard_size=shard_size)


def _one_file(model, path, shard_size):
    _shardkeep(model, path, 2 * llama.SHARDS * shard_size)


def _save_pretrained(model, path, shard_size):
    gathered = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        bare = llama.on_meta(sum(each.nbytes for each in gathered.values()))  # which knows of no other ranks
        bare.save_pretrained(path, state_dict=gathered, max_shard_size=shard_size)
        sync(*path.iterdir(), path)


def _dcp(on_every_rank):
    """Each rank writes its parts, and then either rank 0 joins them into shards, or each rank joins some."""

    def save(model, path, shard_size):
        from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files_on_every_rank

        state, parts = model.state_dict(), str(path / "sharded")
        shards = {key: 1 + number * llama.SHARDS // len(state) for number, key in enumerate(state)}
        options = {"enable_consolidation": not on_every_rank, "thread_count_consolidation": 4}
        writer = dcp.HuggingFaceStorageWriter(parts if on_every_rank else str(path), shards, 4, True, **options)
        dcp.save(state, storage_writer=writer)
        if on_every_rank:
            consolidate_safetensors_files_on_every_rank(parts, str(path), shards, num_threads=4)
        on_first_rank(lambda: (shutil.rmtree(parts), sync(*path.iterdir(), path)))

    return save


CONTENDERS = {
    "shardkeep": _shardkeep,
    "one-file": _one_file,
    "save_pretrained": _save_pretrained,
    "dcp:first-rank": _dcp(False),
    "dcp:every-rank": _dcp(True),
}
_PEERS = ("save_pretrained", "dcp:first-rank", "dcp:every-rank", "raw")
_TARGETS = (Ratio("raw", 0.8), Ratio("save_pretrained", 1), Ratio("dcp", 1))
ROWS = [
    Row("export", ("shardkeep", *_PEERS), _TARGETS),
    Row("export-one-file", ("one-file", *_PEERS), _TARGETS, subject="one-file"),
]


def measure(plan):
    return launch(plan.ranks, _rank, plan)


def _rank(plan):
    size, path, raw = plan.scaled(SIZE), plan.directory / "model", Raw()
    model, state = llama.allocated(size)

    def turn(name):
        state.fill()
        on_first_rank(remove, path)
        if name == "raw":
            return dict.fromkeys(plan.rows_of(name), timed(raw.save, state, path))
        if name in _PEERS:  # for the page cache, and for the whole tensors that they make
            machine.recycle_memory(size * 13 // 10)
        seconds = timed(CONTENDERS[name], model, path, llama.shard_size(size))
        state.clear()
        shardkeep.load(model, path)
        state.check(name)
        return dict.fromkeys(plan.rows_of(name), seconds)

    for name in plan.contenders:
        turn(name)  # imports modules and fills buffer pools
    return dict(interleave(plan, turn))

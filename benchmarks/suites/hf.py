"""Hugging Face shards of a Llama of 2 GiB, loaded cold into a model under FSDP2."""

import gc
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import llama, machine
from harness.ranks import launch, timed
from harness.states import State
from harness.suite import Ratio, Row, interleave
from harness.trials import on_first_rank

import shardkeep

SIZE = 2 << 30
REPEATS = 5


def _shardkeep(model, path):
    shardkeep.load(model, path)


def _dcp(threads):
    def load(model, path):
        dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(path), thread_count=threads))

    return load


def _files(path):
    return sorted(map(str, path.glob("*.safetensors")))


def _fastsafetensors(together):
    """Either each rank reads some of the files and scatters their rows, or each reads all."""

    def load(model, path):
        from fastsafetensors import SafeTensorsFileLoader

        ranks = dist.get_world_size() if together else 1
        loader = SafeTensorsFileLoader(dist.group.WORLD if together else None, "cpu", nogds=True)
        loader.add_filenames({rank: _files(path)[rank::ranks] for rank in range(ranks)})
        buffers = loader.copy_files_to_device()
        for key, shard in llama.local_tensors(model).items():
            shard.copy_(buffers.get_sharded(key, 0) if together else _own_rows(buffers.get_tensor(key)))
        buffers.close()
        loader.close()

    return load


def _runai(together):
    """Either each rank reads a part and broadcasts it, or each reads all."""

    def load(model, path):
        from runai_model_streamer import SafetensorsStreamer

        os.environ["RUNAI_STREAMER_DIST"] = str(int(together))  # by default it does not broadcast over Gloo
        local = llama.local_tensors(model)
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(_files(path), is_distributed=together, owned=False)
            for key, tensor in streamer.get_tensors():
                local[key].copy_(_own_rows(tensor))

    return load


def _from_pretrained(model, path):
    """It makes a model of its own, where the others fill one that exists."""
    from transformers import LlamaForCausalLM

    return llama.sharded(LlamaForCausalLM.from_pretrained(path, dtype=torch.bfloat16))


CONTENDERS = {
    "shardkeep": _shardkeep,
    "dcp:1-thread": _dcp(1),
    "dcp:4-threads": _dcp(4),
    "fastsafetensors:together": _fastsafetensors(True),
    "fastsafetensors:alone": _fastsafetensors(False),
    "runai:together": _runai(True),
    "runai:alone": _runai(False),
    "from_pretrained": _from_pretrained,
}
_TARGETS = (*(Ratio(peer, 1) for peer in ("dcp", "fastsafetensors", "runai")), Ratio("from_pretrained", 2))
ROWS = [Row("hf-cold-load", tuple(CONTENDERS), _TARGETS)]


def measure(plan):
    launch(1, _save, plan)
    return launch(plan.ranks, _rank, plan)


def _save(plan):
    size = plan.scaled(SIZE)
    model = llama.on_meta(size)
    model.load_state_dict(State(llama.shapes(size), None).fill().tensors, assign=True)
    model.save_pretrained(plan.directory, max_shard_size=llama.shard_size(size))


def _own_rows(tensor):
    return tensor.chunk(dist.get_world_size())[dist.get_rank()]


def _rank(plan):
    model, state = llama.allocated(plan.scaled(SIZE))

    def turn(name):
        state.local = llama.local_tensors(model)
        state.clear()
        gc.collect()
        on_first_rank(machine.evict, plan.directory)
        if name != "shardkeep":  # for the page cache, and for the whole tensors that some make
            machine.recycle_memory(state.nbytes * (dist.get_world_size() + 1) * 13 // 10)
        made = []
        seconds = timed(lambda: made.append(CONTENDERS[name](model, plan.directory)))
        state.local = llama.local_tensors(made[0] or model)
        state.check(name)
        return {"hf-cold-load": seconds}

    for name in plan.contenders:
        turn(name)  # imports modules and fills buffer pools
    return dict(interleave(plan, turn))

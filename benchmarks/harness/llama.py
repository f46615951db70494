"""A Llama of transformers under FSDP2, whose tensors hold the patterns of a `State`."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from harness.states import State, llama_shapes

SHARDS = 4


def shapes(size):
    return {key if key.startswith("lm_head") else f"model.{key}": shape for key, shape in llama_shapes(size).items()}


def shard_size(size):
    """The largest shard's size that gives `SHARDS` files."""
    return size // SHARDS * 11 // 10


def on_meta(size):
    import transformers

    transformers.logging.disable_progress_bar()
    (vocabulary, hidden), (mlp, _) = (
        shapes(size)[f"{key}.weight"] for key in ("lm_head", "model.layers.0.mlp.up_proj")
    )
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, hidden_size=hidden, intermediate_size=mlp, num_attention_heads=4, dtype="bfloat16"
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).bfloat16()


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def local_tensors(model):
    return {key: tensor.to_local() for key, tensor in model.state_dict().items()}


def allocated(size):
    """A sharded model with no values in its weights, and the `State` whose tensors they are."""
    state, model = State(shapes(size)), on_meta(size)
    model.model.rotary_emb = None  # or `to_empty` would spoil its buffers
    sharded(model).to_empty(device="cpu")
    state.tensors, state.local = {}, local_tensors(model)
    return model, state

"""Runs of torchtitan's own Trainer, with its debug model, optimizer, scheduler and loader, on CPU ranks.

torchtitan 0.4 is written for GPUs and for torch 2.15. What stands in here has no part in a checkpoint: the device's
memory statistics, the attention kernel, and the options and names that came with that torch.
"""

import json
import os
from types import SimpleNamespace
from unittest import mock

import hf_models
import tokenizers
import torch
import torch.distributed as dist
import torch.distributed.pipelining as pipelining
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
torch.compile = lambda function=None, **_: function or (lambda inner: inner)
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(name, None)
with mock.patch("torch._utils._get_available_device_type", lambda: "cpu"):
    from torchtitan.tools import utils

utils.device_module = SimpleNamespace(
    **vars(torch.cpu),
    get_device_name=lambda device: "cpu",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)

from torchtitan import trainer as titan_trainer  # noqa: E402
from torchtitan.components.checkpointer import CheckpointManager  # noqa: E402
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer  # noqa: E402
from torchtitan.distributed import fsdp  # noqa: E402
from torchtitan.models.common.attention import FlexInnerAttention  # noqa: E402
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel  # noqa: E402

from shardkeep.integrations.torchtitan import ShardkeepCheckpointManager  # noqa: E402

LAYERS = 2


def _attention(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):
    """FlexAttention has no backward on CPU."""
    q, k, v = (each.transpose(-3, -2) for each in (q_THK, k_THK, v_THV))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, is_causal=True, scale=scale, enable_gqa=enable_gqa).transpose(-3, -2)


def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def write_assets(folder):
    """A tokenizer, the config of the same model in transformers, and the text to train on."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(2048)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="1", eos_token="2").save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 16, "vocab_size": 2048}
    config = transformers.LlamaConfig(num_hidden_layers=LAYERS, architectures=["LlamaForCausalLM"], **sizes)
    config.save_pretrained(folder)
    rows = torch.randint(3, 2048, (200, 11), generator=torch.Generator().manual_seed(0)).tolist()
    (folder.parent / "data.json").write_text("\n".join(json.dumps({"text": " ".join(map(str, row))}) for row in rows))
    return folder


def build(assets, folder, checkpointer, *, steps=6, seed=0, layers=LAYERS, ema=None):
    FlexInnerAttention.forward = _attention
    mesh = _mesh()
    FSDPModule.set_gradient_divide_factor = lambda module, factor: None  # Gloo has no such reduction
    fsdp.MixedPrecisionPolicy = lambda **_: None
    fsdp.fully_shard = lambda module, shard_placement_fn=None, **_: fully_shard(
        module, mesh=mesh, shard_placement_fn=shard_placement_fn
    )
    titan_trainer.time = SimpleNamespace(**vars(titan_trainer.time) | {"sleep": lambda seconds: None})
    titan_trainer.dist_utils.set_pg_timeouts = lambda **_: None
    config = llama3_debugmodel(16, attn_backend="flex")
    config.model.layers[layers:] = []
    config.activation_remat = None
    config.hf_assets_path, config.dump_folder, config.checkpointer = str(assets), str(folder), checkpointer
    config.training.steps, config.debug.seed, config.optim.ema = steps, seed, ema
    config.training.num_tokens_per_microbatch_per_dp_rank, config.training.mixed_precision_param = 16, "float32"
    source = {"data_files": str(assets.parent / "data.json"), "cache_dir": str(assets.parent / "cache")}
    config.dataloader.dataset.dataset.source.load_dataset_kwargs = source
    return config.build()


def weights_of(trainer):
    return {name: hf_models.whole(each).clone() for name, each in trainer.engine.model_parts[0].state_dict().items()}


def train(assets, folder, *, stock=False, stop=None, run=None, **options):
    """Return the loss of each step that was run, and the weights. `options` are the manager's, and `run` the others."""
    manager = CheckpointManager if stock else ShardkeepCheckpointManager
    trainer, losses = build(assets, folder, manager.Config(**{"interval": 2} | options), **run or {}), {}
    trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.update({step: float(loss)})
    if stop is not None:
        trainer.should_continue_training = lambda: trainer.engine.num_completed_steps < stop
    try:
        trainer.train()
    finally:
        trainer.close()
    dist.barrier()
    return losses, weights_of(trainer)


def small_state(folder, *, save):
    """Save or load step 2 of a model of 12 weights, with torchtitan's containers. Return the state afterwards."""

    class Counter(dict):
        def state_dict(self):
            return dict(self)

        load_state_dict = dict.update

    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False)), mesh=_mesh())
    torch.nn.init.ones_(model[0].weight)
    optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=0.125)]).build(
        model_parts=[model]
    )
    schedulers = LRSchedulersContainer.Config(warmup_steps=0).build(optimizers=optimizers, training_steps=4)
    others = {"train_state": Counter(step=2 * save), "dataloader": Counter(dp_world_size=1, dp_rank_0=[7] * save)}
    manager = ShardkeepCheckpointManager.Config(interval=2).build(
        **{"model_parts": [model], "optimizers": optimizers, "lr_schedulers": schedulers, "ema": None},
        **{"extra_states": others, "sd_adapter": None, "base_folder": str(folder)},
    )
    for _ in range(2 * save):
        model(torch.tensor([1.0, -2.0, 4.0])).square().sum().backward()
        optimizers.step()
        schedulers.step()
    assert manager.save(2) if save else manager.load()
    manager.close()
    tensors = {name: hf_models.whole(each) for name, each in (model.state_dict() | optimizers.state_dict()).items()}
    return tensors | schedulers.state_dict() | {name: dict(each) for name, each in others.items()}

"""Megatron's own `pretrain`, with a tiny GPT. Import it only inside a rank's function.

This is the part that users write, their `pretrain_gpt.py`, and what stands in for Transformer Engine. It runs on the
host with Gloo if `megatron_cpu` has been imported, and otherwise on GPUs with NCCL.
"""

import contextlib
import functools
import importlib
import inspect
import sys

import torch
import torch.distributed as dist

on_host = sys.modules.get("megatron_cpu")
training = (on_host.import_without_triton if on_host else importlib.import_module)("megatron.training.training")

from megatron.core import optimizer as optimizers  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.training import arguments, get_args, global_vars, initialize  # noqa: E402

LENGTH, VOCABULARY = 16, 96
FLAGS = f"""
    --distributed-backend {"gloo" if on_host else "nccl"}
    --transformer-impl local --use-cpu-initialization --num-workers 0 --no-one-logger
    --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-rope-fusion
    --no-gradient-accumulation-fusion --no-persist-layer-norm --distributed-timeout-minutes 2
    --mock-data --split 100,0,0 --tokenizer-type NullTokenizer --eval-iters 0 --eval-interval 1000 --log-interval 1000
"""


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return torch.randint(VOCABULARY, (LENGTH + 1,), generator=torch.Generator().manual_seed(index))


def datasets(*_, **__):
    return Tokens(), None, None


datasets.is_distributed = True  # every rank reads its batches by itself


def model(pre_process=True, post_process=True, vp_stage=None, config=None, pg_collection=None):
    args = get_args()
    return GPTModel(
        config or arguments.core_transformer_config_from_args(args),
        get_gpt_layer_local_spec(normalization=args.normalization, qk_layernorm=args.qk_layernorm),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
    )


def forward(batches, gpt):
    def loss(losses):
        total, count = losses.float().sum(), torch.tensor(losses.numel(), dtype=torch.int, device="cuda")
        return total, count, {"lm loss": torch.stack([total.detach().clone(), count])}

    tokens = next(batches).cuda()
    positions = torch.arange(LENGTH, device="cuda").expand(len(tokens), LENGTH)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    return gpt(tokens[:, :-1].contiguous(), positions, future, labels=tokens[:, 1:].contiguous()), loss


class FusedAdam(torch.optim.Optimizer):
    """AdamW that counts steps by group, as Transformer Engine's does. With torch's, Megatron cannot resume."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, **_):
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "bias_correction": True}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in filter(lambda group: group["params"], self.param_groups):
            step = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                if weight.grad is None:  # it has its state all the same, which Megatron-FSDP's saves rely on
                    continue
                mean = state["exp_avg"].lerp_(weight.grad, 1 - first) / (1 - first**step)
                square = state["exp_avg_sq"].lerp_(weight.grad**2, 1 - second) / (1 - second**step)
                weight -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight)


def _on_gloo():
    """Megatron makes dozens of groups, most with the same ranks, and each Gloo group has threads of its own."""
    start, new_group, barrier, made = dist.init_process_group, dist.new_group, dist.barrier, {}

    def shared_group(ranks=None, timeout=None, *_, **__):
        members = tuple(sorted(range(dist.get_world_size()) if ranks is None else ranks))
        if members not in made:
            made[members] = new_group(list(members), timeout=timeout, backend="gloo")
        return made[members]

    dist.init_process_group = lambda backend=None, device_id=None, **options: start("gloo", **options)
    dist.new_group = shared_group
    dist.barrier = lambda group=None, async_op=False, **_: barrier(group, async_op)


def _without_kernels():
    optimizers.Adam = optimizers.distrib_optimizer.Adam = FusedAdam
    optimizers.USING_PYTORCH_OPTIMIZER = False
    optimizers.distrib_optimizer.HAVE_APEX_OR_TE = optimizers.distrib_optimizer.USING_TE_OPTIMIZER = True
    initialize._compile_dependencies = lambda *_, **__: None
    training.set_jit_fusion_options = training.warmup_training_kernels = lambda *_, **__: None
    training.initialize_megatron = functools.partial(training.initialize_megatron, allow_no_cuda=True)


def pretrain(flags, after_step=lambda iteration: None):
    """Run the loop with a command line. Gives the loss of each iteration, on the ranks of the last pipeline stage."""
    if on_host:
        _on_gloo()
    _without_kernels()
    sys.argv = ["pretrain_gpt.py", *FLAGS.split(), *flags]
    losses, log = {}, training.training_log

    def record(*args, **options):
        given = inspect.signature(log).bind(*args, **options).arguments
        if "lm loss" in given["loss_dict"]:
            losses[given["iteration"]] = given["loss_dict"]["lm loss"].item()
        after_step(given["iteration"])
        return log(*args, **options)

    training.training_log = record
    with contextlib.suppress(*[SystemExit] * ("--exit-interval" in flags)):
        _start()
    return losses


def _start():
    if "cfg_container" not in inspect.signature(training.pretrain).parameters:
        training.pretrain(datasets, model, ModelType.encoder_or_decoder, forward)
        return
    from megatron.training import argument_utils

    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    if hasattr(global_vars, "set_run_config"):
        global_vars.set_run_config(config)
        if not hasattr(initialize, "initialize_runtime_services"):  # 0.20 leaves these to the script
            global_vars.initialize_runtime_services(args, training=True)
            argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    training.pretrain(config, datasets, ModelType.encoder_or_decoder, forward)

"""Real training on the device, in jobs whose only backend is NCCL. The reference is the run that never stopped."""

import importlib.metadata
import importlib.util
import json
import os
import runpy
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from commands import command
from devices import BACKEND, DEVICE, gpu_only, most_ranks, needs_device
from folders import ROOT
from models import Block, Net, assert_equal, batch, ddp, fsdp2, plain
from packaging.version import Version
from ports import free_port
from ranks import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import shardkeep as sk

pytestmark = needs_device

fused = partial(torch.optim.AdamW, lr=0.01, fused=True)


def needs(*modules):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def sharded(net, **options):
    return fsdp2(net, fused, init_device_mesh(DEVICE, (dist.get_world_size(),)), **options)


def fsdp1(net):
    policy, device = ModuleWrapPolicy([Block]), net.head.weight.device
    return plain(FullyShardedDataParallel(net, auto_wrap_policy=policy, device_id=device, use_orig_params=True), fused)


LAYOUTS = {
    "ddp": partial(ddp, make=fused),
    "fsdp1": fsdp1,
    "fsdp2": sharded,
    "fsdp2 in bfloat16": partial(sharded, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
    "fsdp2 offloaded": partial(sharded, offload_policy=CPUOffloadPolicy(pin_memory=DEVICE == "cuda")),
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_with_dropout_and_loss_scaling_resumes_exactly(layout, overlap, tmp_path):
    def start(seed):
        net = Net(seed).float().to(DEVICE)
        net.embed.register_forward_hook(lambda module, inputs, output: torch.nn.functional.dropout(output))
        if "bfloat16" in layout:  # FSDP2 casts no buffer
            net.first.scale, net.second.scale = net.first.scale.bfloat16(), net.second.scale.bfloat16()
        scaler = torch.amp.GradScaler(DEVICE, growth_interval=2, enabled=layout == "ddp")
        return LAYOUTS[layout](net).state() | {"scaler": scaler, "rng": sk.RNG()}

    def step(state, number):
        tokens, labels = batch(number).to(DEVICE)
        state["optimizer"].zero_grad()
        loss = torch.nn.functional.cross_entropy(state["model"](tokens), labels)
        state["scaler"].scale(loss).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        return loss.item(), state["scaler"].get_scale()

    def job(rank):
        state, unbroken = start(0), []
        with sk.Checkpointer(tmp_path, overlap=overlap, check_finite=True) as checkpoints:
            for number in range(6):
                unbroken.append(step(state, number))
                if number < 3:
                    checkpoints.save(number, state)
        resumed = start(1)
        with sk.Checkpointer(tmp_path) as checkpoints:
            assert checkpoints.restore(resumed) == 2
        assert [step(resumed, number) for number in range(3, 6)] == unbroken[3:]
        return dist.get_backend()

    assert set(run_ranks(most_ranks(), job, backend=BACKEND)) == {BACKEND}


def run_script(script, *args):
    """As torchrun does."""

    def job(rank):
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], NCCL_SOCKET_IFNAME="lo")
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", HF_HUB_OFFLINE="1")
        sys.argv = [str(ROOT / "examples" / script), *map(str, args)]
        runpy.run_path(sys.argv[0], run_name="__main__")
        return torch.cuda.is_initialized()

    assert all(run_ranks(most_ranks(), job, init=False))


@gpu_only
@pytest.mark.parametrize(
    ("script", "args"),
    [
        ("pretrain.py", [ROOT / "README.md"]),
        pytest.param("with_accelerate.py", [], marks=needs("accelerate", "torchdata")),
    ],
    ids=["pretrain", "accelerate"],
)
def test_the_examples_resume_exactly(script, args, tmp_path):
    for root, steps in ("broken", 7), ("broken", 14), ("unbroken", 14):
        run_script(script, tmp_path / root, *args, f"--steps={steps}", "--save-every=7")
    assert sk.diff(*(tmp_path / root / "step-00000014" for root in ("broken", "unbroken"))).ok


@needs("lightning")
@pytest.mark.parametrize("strategy", ["ShardkeepDDPStrategy", "ShardkeepModelParallelStrategy"])
def test_lightnings_trainer_resumes_exactly(strategy, tmp_path):
    def fit(rank, epochs, saved, resumed=None):
        import lightning
        from torch.distributed.fsdp import fully_shard

        from shardkeep.integrations import lightning as strategies

        class Model(lightning.LightningModule):
            def configure_model(self):
                self.layer = torch.nn.Linear(8, 4)
                if "ModelParallel" in strategy:
                    fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

            def training_step(self, inputs):
                return self.layer(inputs).square().mean()

            def configure_optimizers(self):
                return fused(self.parameters())

        os.environ.update(LOCAL_RANK=str(rank), GROUP_RANK="0", NCCL_SOCKET_IFNAME="lo")
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        torch.manual_seed(0)
        data = torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=4)
        torch.manual_seed(bool(resumed))
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        placed = {"accelerator": DEVICE, "devices": most_ranks(), "strategy": getattr(strategies, strategy)()}
        trainer = lightning.Trainer(max_epochs=epochs, precision="bf16-mixed", **placed, **quiet)
        trainer.fit(Model(), data, ckpt_path=resumed and tmp_path / resumed)
        trainer.save_checkpoint(tmp_path / saved)
        return dist.get_backend()

    for args in (1, "first"), (2, "broken", "first"), (2, "unbroken"):
        assert set(run_ranks(most_ranks(), fit, *args, init=False)) == {BACKEND}
    broken, unbroken = (sk.read(tmp_path / name) for name in ("broken", "unbroken"))
    assert_equal(broken["state_dict"], unbroken["state_dict"])
    assert_equal(broken["optimizer_states"][0]["state"], unbroken["optimizer_states"][0]["state"])


MEGATRON = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 16 --seq-length 16 --bf16
    --normalization RMSNorm --vocab-size 255 --micro-batch-size 1 --global-batch-size 4 --train-iters 6 --lr 1e-2
    --use-distributed-optimizer
"""
if DEVICE == "cpu":  # dropout would share its generator with the data loader, which draws from it at each start
    MEGATRON += "--attention-dropout 0 --hidden-dropout 0"


@needs("megatron")
@pytest.mark.parametrize("mode", ["", "--async-save --use-persistent-ckpt-worker"], ids=["sync", "async"])
def test_megatrons_loop_resumes_exactly(mode, tmp_path):
    if Version(importlib.metadata.version("megatron-core")).release < (0, 17):
        pytest.skip("needs the training loop, which Megatron Core has from 0.17 on")

    def train(rank, port, flags):
        os.environ.update(MASTER_PORT=str(port), LOCAL_RANK=str(rank), NCCL_SOCKET_IFNAME="lo")
        os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="1", TORCHDYNAMO_DISABLE="1")
        if DEVICE == "cpu":
            import megatron_cpu  # noqa: F401
        import megatron_loop

        if flags:
            import shardkeep.megatron

            shardkeep.megatron.install()
        return megatron_loop.pretrain([*MEGATRON.split(), *flags])

    saving = ["--save", str(tmp_path), "--load", str(tmp_path), "--save-interval=3", *mode.split()]
    unbroken, first, second = (
        run_ranks(most_ranks(), train, free_port(), flags, init=False)[-1]
        for flags in ([], [*saving, "--exit-interval", "3"], saving)
    )
    assert (list(second), first | second) == ([4, 5, 6], unbroken)
    assert sk.inspect(tmp_path / "iter_0000003").format == "shardkeep"


@gpu_only
def test_the_doctor_pins_memory(tmp_path):
    findings = json.loads(command("doctor", tmp_path, "--json").stdout)["findings"]
    assert [each["status"] for each in findings if each["check"] == "pinning"] == ["ok"]

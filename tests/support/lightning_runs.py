"""Small runs of the real Trainer and Fabric. Each step has the same six samples at any world size."""

import logging
import os

import lightning as L
import torch
import torch.distributed as dist
from lightning.fabric import strategies as fabric_strategies
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch import callbacks, strategies
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from shardkeep.integrations import fabric as our_fabric
from shardkeep.integrations import lightning as our_trainer

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
STEPS = 4  # in an epoch


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 7))


def parallelize(net, mesh):
    if mesh["tensor_parallel"].size() > 1:
        return parallelize_module(net, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(net, mesh=mesh["data_parallel"])


def dataset():
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(*(torch.randn(6 * STEPS, width, generator=generator) for width in (5, 7)))


def loader(kind="ddp", cls=DataLoader):
    size, rank = (1, 0) if kind.endswith("tp") else (dist.get_world_size(), dist.get_rank())
    data = dataset()
    return cls(data, 6 // size, sampler=DistributedSampler(data, size, rank, shuffle=False))


def mean_of(loss):
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def whole(module):
    state = module.state_dict()
    return {name: each.full_tensor() if isinstance(each, DTensor) else each.clone() for name, each in state.items()}


def warnings():
    """A list that grows by each of shardkeep's warnings."""
    handler, lines = logging.Handler(), []
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("shardkeep").addHandler(handler)
    return lines


class Model(L.LightningModule):
    def __init__(self, seed=0, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.losses, self.is_configured = network(seed), [], False

    def configure_model(self):
        if self.device_mesh is not None and not self.is_configured:
            parallelize(self.net, self.device_mesh)
        self.is_configured = True

    def loss(self, batch):
        return (self.net(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch):
        loss = self.loss(batch)
        self.losses.append(mean_of(loss))
        self.log("own_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5), "interval": "step"}]


def _strategy(kind, ours, stock, *args, **options):
    """`kind` is "ddp", "fsdp" or "tp", after "stock-" for Lightning's own."""
    is_stock = kind.startswith("stock-")
    if kind.endswith("ddp"):
        return (stock.DDPStrategy if is_stock else ours.ShardkeepDDPStrategy)(**options)
    sizes = (1, dist.get_world_size()) if kind.endswith("tp") else (dist.get_world_size(), 1)
    return (stock.ModelParallelStrategy if is_stock else ours.ShardkeepModelParallelStrategy)(*args, *sizes, **options)


def _placement(nodes):
    if nodes:
        os.environ.update(LOCAL_RANK="0", GROUP_RANK=str(dist.get_rank()))
    devices, num_nodes = (1, dist.get_world_size()) if nodes else (dist.get_world_size(), 1)
    return {"accelerator": "cpu", "devices": devices, "num_nodes": num_nodes, "plugins": [TorchElasticEnvironment()]}


def trainer(kind, *callbacks, options=None, nodes=False, **settings):
    return L.Trainer(
        strategy=_strategy(kind, our_trainer, strategies, **options or {}),
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(each, L.pytorch.callbacks.Checkpoint) for each in callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **{"limit_val_batches": 0, **settings, **_placement(nodes)},
    )


def keeper(**options):
    return callbacks.ModelCheckpoint(**{"dirpath": "run", "save_last": True, **options})


def fit(kind, epochs, *callbacks, resume=None, model=None, **settings):
    """The losses. A run that resumes starts from other weights."""
    model = model or Model(seed=7 if resume else 0)
    trainer(kind, *callbacks, max_epochs=epochs, **settings).fit(model, loader(kind), ckpt_path=resume)
    return model.losses


class FabricRun:
    def __init__(self, kind, seed=0, **options):
        args = () if kind.endswith("ddp") else (parallelize,)
        strategy = _strategy(kind, our_fabric, fabric_strategies, *args, **options)
        self.kind, self.fabric = kind, L.Fabric(strategy=strategy, **_placement(False))
        self.fabric.launch()
        self.model = self.fabric.setup_module(network(seed))
        self.optimizer = self.fabric.setup_optimizers(torch.optim.AdamW(self.model.parameters(), 0.05))
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer.optimizer, 3, 0.5)
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler, "epoch": 0}

    def train(self, epochs):
        losses = []
        while self.state["epoch"] < epochs:
            for inputs, targets in loader(self.kind):
                loss = (self.model(inputs) - targets).square().mean()
                self.fabric.backward(loss)
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.scheduler.step()
                losses.append(mean_of(loss))
            self.state["epoch"] += 1
        return losses

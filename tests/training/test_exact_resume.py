"""A run that is killed and resumed equals an unbroken one in every bit."""

import signal

import models
import pytest
import storage_faults as faults
import torch
import torch.distributed as dist
from ranks import Died, Job, run_ranks
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.data import ConcatDataset, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardkeep as sk

STEPS, BATCH = 7, 4
loss_of = nn.functional.cross_entropy


def dataset():
    samples = torch.randint(models.VOCABULARY, (23, 2), generator=torch.Generator().manual_seed(0))
    return ConcatDataset([samples[:14], samples[14:]])


def build(layout, rank):
    """A run, its forward and backward, and the rank's place among the data-parallel ranks."""
    net, world_size = models.Net(0), dist.get_world_size()
    for layer in (net.embed, net.experts):
        layer.register_forward_hook(lambda module, inputs, output: nn.functional.dropout(output, 0.3))
    if layout == "pipeline":
        layers = list(net.named_children())
        stage = nn.Sequential()
        for name, layer in layers[2:] if rank else layers[:2]:
            stage.add_module(name, layer)
        # Given these, torch runs no forward of its own at the first step, which would draw dropout masks.
        shapes = [torch.zeros(2, dtype=torch.long)]
        shapes += [
            torch.zeros(2, n, dtype=torch.float64, requires_grad=True) for n in (models.WIDTH, models.VOCABULARY)
        ]
        pipeline_stage = PipelineStage(stage, rank, 2, torch.device("cpu"), *shapes[rank : rank + 2])
        # Only NCCL needs this greeting, and in torch 2.9 it sends 8 bytes to a buffer of 4, on which Gloo aborts.
        pipeline_stage._get_init_p2p_neighbors_ops = list
        schedule = ScheduleGPipe(pipeline_stage, 2, loss_of)
        return models.plain(stage), lambda x, y: schedule.step(target=y) if rank else schedule.step(x), (0, 1)
    if layout == "ddp_fixed_buckets":  # from three ranks up, a sum depends on where in its bucket a gradient lies
        run = models.plain(nn.parallel.DistributedDataParallel(net, find_unused_parameters=True))
    else:
        run = getattr(models, layout)(net)
    place = (rank // 2, world_size // 2) if layout == "fsdp2_tp" else (rank, world_size)
    return run, lambda x, y: loss_of(run.model(x), y).backward(), place


def train(rank, layout, root, die=False):
    run, backward, (data_rank, data_size) = build(layout, rank)
    torch.manual_seed(10 + data_rank)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(run.optimizer, STEPS)
    options = {"weights": [2, 1], "total": STEPS * BATCH * data_size, "rank": data_rank, "world_size": data_size}
    sampler = sk.BlendedSampler(dataset(), **options)
    state = run.state() | {"scheduler": scheduler, "data": sampler, "rng": sk.RNG()}
    with sk.Checkpointer(root or "unused", keep_last=1, overlap=layout == "fsdp2") as ckpt:
        start = (ckpt.restore(state) or 0) if root else 0
        for step, batch in enumerate(sampler.track(DataLoader(dataset(), BATCH, sampler=sampler)), start + 1):
            backward(*batch.T.contiguous())
            run.optimizer.step()
            run.optimizer.zero_grad()
            scheduler.step()
            if root and step == 3:
                ckpt.save(step, state)
            if die and step == 5:
                ckpt.wait()
                dist.barrier()
                with faults.injecting(root, 0, faults.kill, among=lambda call: call.name == "pwrite"):
                    try:
                        ckpt.save(step, state).wait()
                    finally:
                        signal.raise_signal(signal.SIGKILL)
    return start, run.snapshot()


@pytest.mark.parametrize(
    ("layout", "world_size"),
    [("ddp", 2), ("ddp_fixed_buckets", 3), ("fsdp2", 2), ("hsdp", 4), ("fsdp2_tp", 4), ("pipeline", 2)],
)
def test_a_run_that_is_killed_in_a_save(tmp_path, layout, world_size):
    with Job(world_size, train, layout, tmp_path, True) as job:
        assert job.results() == [Died(-signal.SIGKILL)] * world_size

    def both(rank):
        return train(rank, layout, tmp_path), train(rank, layout, None)

    for (start, resumed), (_, unbroken) in run_ranks(world_size, both):
        assert start == 3
        models.assert_equal(resumed, unbroken)


@pytest.mark.filterwarnings("ignore")
def test_a_stateful_loader_and_a_scaler(tmp_path):
    def job(rank, root, stop_at=None):
        run = models.ddp(models.Net(0))
        torch.manual_seed(rank)
        loader = StatefulDataLoader(dataset(), 2, shuffle=True, num_workers=1, multiprocessing_context="fork")
        scaler, history = torch.amp.GradScaler("cpu", growth_interval=3), []
        state = run.state() | {"loader": loader, "scaler": scaler}
        with sk.Checkpointer(tmp_path / root) as ckpt:
            start = ckpt.restore(state) or 0
            for step, batch in enumerate(loader, start + 1):
                loss = loss_of(run.model(batch[:, 0]), batch[:, 1]) * (torch.inf if step == 2 else 1)
                scaler.scale(loss).backward()
                scaler.step(run.optimizer)
                scaler.update()
                run.optimizer.zero_grad()
                history.append((batch.tolist(), scaler.get_scale()))
                if step == 4:
                    ckpt.save(step, state)
                if step == stop_at:
                    break
        return history, run.snapshot()

    def runs(rank):
        job(rank, "broken", 6)
        return job(rank, "broken"), job(rank, "unbroken")

    for (history, resumed), (whole_history, unbroken) in run_ranks(2, runs):
        assert history == whole_history[4:] and len({scale for _, scale in history}) > 1
        models.assert_equal(resumed, unbroken)

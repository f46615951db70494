"""Pre-train a small byte-level language model on a blend of files with FSDP2, in a run that can be killed at will.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/pretrain.py run README.md LICENSE --weights 3 1

Kill a rank, and torchrun starts the job again from the latest step. Send SIGTERM to torchrun, and the job saves and
stops. Either way, it goes on bit for bit as if nothing had happened. On another number of ranks, it reads the same
batches. Each rank uses a GPU if there are any, and the CPU otherwise.
"""

import argparse
import logging
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import ConcatDataset, DataLoader, Dataset

import shardkeep as sk

LENGTH, WIDTH, LAYERS, WARMUP = 32, 64, 2, 20


class Windows(Dataset):
    """A file's bytes, in pieces of one more than the model's length."""

    def __init__(self, path):
        self.path, self.count = path, max(0, path.stat().st_size - 1) // LENGTH

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.from_numpy(np.fromfile(self.path, np.uint8, LENGTH + 1, offset=index * LENGTH)).long()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        options = {"dropout": 0.1, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **options) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        x = self.embed(tokens) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x.flatten(0, 1))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("root", type=Path, help="the directory for the checkpoints")
    add("files", type=Path, nargs="+", help="the files to train on")
    add(
        "--weights", type=float, nargs="+", help="each file's share of the samples (by default, its share of the bytes)"
    )
    add("--steps", type=int, default=300, help="the step to stop at (%(default)s)")
    add("--save-every", type=int, default=50, help="steps between saves (%(default)s)")
    add("--batch", type=int, default=12, help="sequences a step, over all ranks (%(default)s)")
    args = parser.parse_args()
    if min(args.steps, args.save_every, args.batch) < 1:
        parser.error("--steps, --save-every and --batch must be at least 1")
    return args


def say(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def pretrain(args, device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if args.batch % world_size:
        sys.exit(f"Error: --batch is {args.batch}, which {world_size} ranks cannot share equally.")
    dataset = ConcatDataset([Windows(path) for path in args.files])
    sampler = sk.BlendedSampler(dataset, weights=args.weights, total=args.steps * args.batch)
    loader = DataLoader(
        dataset, args.batch // world_size, sampler=sampler, num_workers=1, multiprocessing_context="fork"
    )

    torch.manual_seed(0)
    model, mesh = Model(), init_device_mesh(device.type, (world_size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
        module.set_force_sum_reduction_for_comms(device.type == "cpu")  # in torch 2.8, Gloo's average is a sum
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(1 + rank)  # the same weights on all ranks, and different dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / WARMUP, (WARMUP / (n + 1)) ** 0.5))

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": sampler, "rng": sk.RNG()}
    with sk.Checkpointer(args.root, keep_last=3, preemption=True) as ckpt:
        start = ckpt.restore(state) or 0
        say(f"starting after step {start}, world size {world_size}, {device.type}")
        for step, batch in enumerate(sampler.track(loader), start + 1):
            tokens = batch.to(device)
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if step % 10 == 0:
                say(f"step {step} loss {loss.item():.4f}")
            if step % args.save_every == 0 or step == args.steps:
                ckpt.save(step, state)
            if ckpt.after_step(step, state):
                say(f"preempted: stopping after step {step}")
                break


def join_job(device):
    """torchrun's Store outlives a restart. Without a fresh prefix, ranks can read the addresses of the dead ones."""
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=world_size)


def main():
    args = parse_arguments()
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"Start this with torchrun: torchrun --standalone --nproc-per-node 2 {' '.join(sys.argv)}")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("shardkeep").setLevel(logging.INFO)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            sys.exit("There are more ranks than GPUs. Start fewer, or set CUDA_VISIBLE_DEVICES= to use the CPU.")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    join_job(device)
    try:
        pretrain(args, device)
    except (OSError, sk.CheckpointError) as error:
        sys.exit(f"Error: {error}")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

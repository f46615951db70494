"""What each rank of the demo does."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from shardkeep import load, save
from shardkeep._cli.demo.checks import Hashes, Resumed, Unbroken

_SAVE_AT, _STEPS = 12, 18
_BATCH, _CONTEXT = 12, 32  # The global batch is the same at any world size that divides it.
_VOCABULARY, _WIDTH, _LAYERS = 128, 64, 2  # 3 divides neither size, so the resumed job's shards are uneven.
_TEXT = b"Save on any layout and load on any other. A load gives the saved bits, or it says why it cannot. " * 8

State = dict[str, Any]


def warm_up() -> None:
    """Make an optimizer before the ranks are forked. The first one imports much of torch, which they then share."""
    torch.optim.AdamW([torch.empty(0, requires_grad=True)])


def train_and_save(path: str) -> Unbroken:
    state = _new_state(seed=1)
    first_loss = _train(state, _SAVE_AT)[1]
    hashes = _hashes(state)
    report = save(state, path, replicas=2)
    return Unbroken(_SAVE_AT, hashes, _train(state, _STEPS), first_loss, report.bytes)


def load_and_train(path: str) -> Resumed:
    state = _new_state(seed=2)
    report = load(state, path)
    return Resumed(state["step"], _hashes(state), _train(state, _STEPS), report.peer_bytes)


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, _WIDTH)
        self.positions = nn.Embedding(_CONTEXT, _WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(_LAYERS)
        )
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, _VOCABULARY)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(inputs) + self.positions(torch.arange(_CONTEXT))
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), targets.flatten())


def _new_state(seed: int) -> State:
    torch.manual_seed(seed)
    model, mesh = _Transformer(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.layers, model):
        sharded = fully_shard(module, mesh=mesh)
        sharded.set_force_sum_reduction_for_comms(True)  # In torch 2.8, Gloo's average is a sum.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * _STEPS)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def _train(state: State, until: int) -> dict[int, float]:
    losses = {}
    windows = torch.tensor(list(_TEXT)).unfold(0, _CONTEXT + 1, 1)
    for step in range(state["step"] + 1, until + 1):
        starts = torch.randint(len(windows), (_BATCH,), generator=torch.Generator().manual_seed(step))
        batch = windows[starts[dist.get_rank() :: dist.get_world_size()]]
        loss = state["model"](batch[:, :-1], batch[:, 1:])
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["step"] = step
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses[step] = total.item() / dist.get_world_size()
    return losses


def _hashes(state: State) -> Hashes:
    """Hash each whole tensor. torch gathers the shards, so the check does not rest on shardkeep."""
    parameters = dict(state["model"].named_parameters())
    return {
        "weights": {name: _hash(parameter) for name, parameter in parameters.items()},
        "optimizer state": {
            f"{name}/{field}": _hash(tensor)
            for name, parameter in parameters.items()
            for field, tensor in sorted(state["optimizer"].state.get(parameter, {}).items())
        },
    }


def _hash(tensor: torch.Tensor) -> str:
    whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()
    return f"{whole.dtype} {list(whole.shape)} {hashlib.sha256(whole.numpy().tobytes()).hexdigest()}"

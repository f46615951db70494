"""The real Megatron-FSDP, outside Megatron's loop, as a model and an optimizer in a state."""

import importlib.metadata
import importlib.util

import pytest
import torch
import torch.distributed as dist
from megatron_ranks import with_megatron
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardkeep as sk

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron.core"), reason="needs megatron-core")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(10, 37), nn.Linear(37, 10)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def start(seed, strategy):
    from megatron.core.distributed.fsdp.src.megatron_fsdp.fully_shard import fully_shard_model, fully_shard_optimizer

    torch.manual_seed(seed)
    model = fully_shard_model(
        nn.Sequential(Block(), Block(), Block()).bfloat16(),
        device_mesh=init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("dp", "tp")),
        dp_shard_dim="dp",
        tp_dim="tp",
        fsdp_unit_modules=[Block],
        zero_dp_strategy=strategy,
        device=torch.device("cpu"),
    )
    return {"model": model, "optimizer": fully_shard_optimizer(torch.optim.Adam(model.parameters(), lr=0.01))}


def train(state, steps):
    """Every rank has the same batch, so that the number of ranks does not change a gradient."""
    losses = []
    for step in steps:
        x, y = torch.randn(2, 8, 10, generator=torch.Generator().manual_seed(step)).bfloat16()
        loss = (state["model"](x) - y).float().square().mean()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["optimizer"].param_groups[0]["lr"] *= 0.9
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("strategy", ["optim_grads_params", "optim_grads"])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "size",
    # Core 0.15 adds up the ranks' gradients where it means to average them, so its updates depend on their number.
    [
        pytest.param(2, marks=pytest.mark.since(megatron="0.16")),
        pytest.param(4, marks=pytest.mark.before(megatron="0.16")),
    ],
)
def test_four_ranks_resume_with_adams_state_and_equal_losses(strategy, overlap, size, tmp_path):
    def first(rank):
        state = start(0, strategy)
        train(state, range(3))
        # Core 0.19 counts one more step, with which it allocates the optimizer's state.
        steps = {int(slots["step"]) for slots in state["optimizer"].state.values() if slots}
        pending = sk.save_async(state, tmp_path, overlap=overlap)
        losses = train(state, range(3, 7))
        pending.wait()
        return losses, steps

    def resumed(rank):
        state = start(1, strategy)
        sk.load(state, tmp_path)
        return train(state, range(3, 7))

    unbroken, after = with_megatron(lambda run: (run(4, first), run(size, resumed)))
    assert after == [losses for losses, _ in unbroken[:size]]
    (step,) = set().union(*(steps for _, steps in unbroken))
    assert step == (4 if importlib.metadata.version("megatron-core").startswith("0.19.") else 3)
    saved = sk.read(tmp_path)["optimizer"]["state"]
    assert len(saved) == 12
    assert all(slots["step"] == step and slots["exp_avg_sq"].all() for slots in saved.values())

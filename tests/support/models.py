"""A small model, the ways to lay it out over ranks, and a single-process reference to compare them with.

Every rank trains on the same batch in float64, so any layout follows the reference to within rounding. The sizes do
not divide by the numbers of ranks.
"""

import re
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep as sk
from shardkeep._core.boxes import Box

VOCABULARY, WIDTH, HIDDEN, EXPERTS = 5, 6, 13, 4
adamw = partial(torch.optim.AdamW, lr=0.01)


def whole(tensor):
    if isinstance(tensor, DTensor) and torch.__version__ < "2.10" and hasattr(tensor.placements[0], "split_factor"):
        # There, `full_tensor` misplaces the uneven shards of FSDP2 over tensor parallelism.
        tensor, mesh = tensor.to_local(), tensor.device_mesh
        for dim in range(mesh.ndim):
            dist.all_gather_object(parts := [None] * mesh.size(dim), tensor, mesh.get_group(dim))
            tensor = torch.cat(parts)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH, bias=False)
        self.register_buffer("scale", torch.rand(WIDTH))

    def forward(self, x):
        return x + self.scale * self.down(self.up(x).tanh())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        return x + (x @ whole(self.weight)).tanh().mean(0)


class Net(nn.Module):
    def __init__(self, seed, tied=False):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.first, self.experts, self.second = Block(), Experts(), Block()
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.double()
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.second(self.experts(self.first(self.embed(tokens)))))


def batch(step):
    return torch.randint(VOCABULARY, (2, 16), generator=torch.Generator().manual_seed(step))


@dataclass
class Run:
    """One rank's model and optimizer."""

    model: nn.Module
    optimizer: torch.optim.Optimizer

    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.optimizer.step()
        return self

    def backward(self, step):
        tokens, labels = batch(step)
        self.model.zero_grad()
        nn.functional.cross_entropy(self.model(tokens), labels).backward()

    def snapshot(self):
        """Whole copies of this rank's weights and optimizer state, by torch's own means."""
        return _snapshot(self.model, getattr(self.optimizer, "optim", self.optimizer))


def _plain_name(name):
    return re.sub(r"\b(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.", "", name)


def _copy(value):
    return whole(value.detach()).clone()


def _snapshot(model, optimizer):
    found = {_plain_name(name): _copy(value) for name, value in model.state_dict().items()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        slots = optimizer.state.get(parameter, {})
        found |= {f"{_plain_name(name)}:{slot}": _copy(slots[slot]) for slot in sorted(slots)}
    return found


def read_snapshot(path):
    tree = sk.read(path)
    states = tree["optimizer"]["state"].items()
    slots = {f"{name.removeprefix('model.')}:{slot}": value for name, each in states for slot, value in each.items()}
    return tree["model"] | slots


def joined(snapshots):
    """The union of the ranks' snapshots, which must agree where they overlap."""
    union = {}
    for snapshot in snapshots:
        for name, value in snapshot.items():
            assert torch.equal(union.setdefault(name, value), value), name
    return union


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-11)


def plain(net, make=adamw):
    return Run(net, make(net.parameters()))


def ddp(net, make=adamw):
    return plain(nn.parallel.DistributedDataParallel(net), make)


def zero(net):
    model = nn.parallel.DistributedDataParallel(net)
    return Run(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **adamw.keywords))


def wrapped(net):
    net.first = checkpoint_wrapper(net.first)
    net.second = torch.compile(checkpoint_wrapper(net.second), backend="eager")
    return plain(torch.compile(nn.parallel.DistributedDataParallel(net), backend="eager"))


def fsdp2(net, make=adamw, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (net.first, net.second, net):
        fully_shard(module, mesh=mesh, **options)
    return plain(net, make)


def _two_dimensions(*names):
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=names)


def hsdp(net):
    return fsdp2(net, mesh=_two_dimensions("replicate", "shard"))


def fsdp2_tp(net):
    mesh = _two_dimensions("dp", "tp")
    for block in (net.first, net.second):
        parallelize_module(
            block, mesh["tp"], {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
        )
    return fsdp2(net, mesh=mesh["dp"])


def expert_parallel(net):
    mesh = _two_dimensions("expert_dp", "ep")
    net.experts.weight = nn.Parameter(distribute_tensor(net.experts.weight.detach(), mesh["ep"], [Shard(0)]))
    fully_shard(net.experts, mesh=mesh["expert_dp"])
    return fsdp2(net)


class Fsdp1(Run):
    def snapshot(self):
        found = {name: _copy(value) for name, value in self.model.state_dict().items()}
        state = FullyShardedDataParallel.full_optim_state_dict(self.model, self.optimizer, rank0_only=False)["state"]
        return found | {f"{name}:{slot}": _copy(value) for name, each in state.items() for slot, value in each.items()}


class Fsdp1Originals(Run):
    """With `use_orig_params`, a parameter's state is a flat piece on each rank that holds some of it."""

    def snapshot(self):
        found = {name: _copy(value) for name, value in self.model.state_dict().items()}
        by_rank = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, {name: value for name, value in super().snapshot().items() if ":" in name})
        for name in sorted(set().union(*by_rank)):
            pieces, shape = [each[name] for each in by_rank if name in each], found[name.partition(":")[0]].shape
            is_whole = name.endswith(":step") or pieces[0].shape == shape
            found |= joined({name: piece} for piece in pieces) if is_whole else {name: torch.cat(pieces).view(shape)}
        return found


def fsdp1(net, use_orig_params, **options):
    policy, cpu = ModuleWrapPolicy([Block]), torch.device("cpu")
    model = FullyShardedDataParallel(
        net, auto_wrap_policy=policy, device_id=cpu, use_orig_params=use_orig_params, **options
    )
    return (Fsdp1Originals if use_orig_params else Fsdp1)(model, adamw(model.parameters()))


class Pipeline(Run):
    """Deals the layers out to the ranks in turn, as stages with an optimizer each.

    A rank saves and updates only its stages. To get their gradients, it borrows the other layers from their owners.
    """

    def __init__(self, net):
        self.model, self._layers = net, list(net.named_children())
        self._stages = [nn.ModuleDict([layer]) for layer in self._layers[dist.get_rank() :: dist.get_world_size()]]
        self._optimizers = [adamw(stage.parameters()) for stage in self._stages]

    def state(self):
        if len(self._stages) == 1:
            return {"model": self._stages[0], "optimizer": self._optimizers[0]}
        return {"model": sk.Parts(self._stages), "optimizer": sk.Parts(self._optimizers)}

    def train(self, steps):
        for step in steps:
            for number, (_, layer) in enumerate(self._layers):
                for tensor in layer.state_dict().values():
                    dist.broadcast(tensor, number % dist.get_world_size())
            self.backward(step)
            for optimizer in self._optimizers:
                optimizer.step()
        return self

    def snapshot(self):
        return joined(map(_snapshot, self._stages, self._optimizers))


def refusal(function, *args, **options):
    """The `CheckpointError` that a call raises, in a form that a rank can return."""
    try:
        function(*args, **options)
    except sk.CheckpointError as error:
        return str(error)
    raise AssertionError(f"{function.__name__} did not raise")


def random_tiling(rng, box, cuts):
    """Boxes that hold each element of `box` once, made by cutting one of them in two, up to `cuts` times."""
    boxes = [box]
    for _ in range(cuts if box.shape else 0):
        number, axis = rng.randrange(len(boxes)), rng.randrange(len(box.shape))
        offset, shape = map(list, boxes[number])
        if (size := shape[axis]) > 1:
            shape[axis] = rng.randrange(1, size)
            boxes[number] = Box(tuple(offset), tuple(shape))
            offset[axis] += shape[axis]
            shape[axis] = size - shape[axis]
            boxes.append(Box(tuple(offset), tuple(shape)))
    return boxes

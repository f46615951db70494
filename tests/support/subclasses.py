"""A tensor subclass that no library has, and a small training loop for those that torchao has."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Packed(torch.Tensor):
    """Rows of 6 elements, whose bytes are in an order of its own."""

    def __new__(cls, data, scale, mode):
        return torch.Tensor._make_wrapper_subclass(cls, (len(scale), 6), dtype=torch.float32)

    def __init__(self, data, scale, mode):
        self.data_, self.scale, self.mode = data, scale, mode

    @classmethod
    def of(cls, rows, seed):
        return cls(
            torch.arange(3 * rows, dtype=torch.uint8).view(3, rows) + seed, torch.arange(rows) + seed / 2, "tiles"
        )

    def __tensor_flatten__(self):
        return ["data_", "scale"], {"mode": self.mode}

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["data_"], inner["scale"], context["mode"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func.overloadpacket.__name__ not in ("detach", "view", "alias"):
            raise NotImplementedError(func)
        return cls(args[0].data_, args[0].scale, args[0].mode)

    def __repr__(self):
        return f"Packed({self.data_}, {self.scale})"


def bits(value):
    """What can be compared for equality: the class of each tensor, and the bytes of its inner ones."""
    if isinstance(value, dict):
        return {name: bits(each) for name, each in value.items()}
    if hasattr(value, "__tensor_flatten__"):
        return type(value).__name__, bits({name: getattr(value, name) for name in value.__tensor_flatten__()[0]})
    return value.dtype, value.shape, value.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def two_layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(96, 128), nn.Linear(128, 128))


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))


def step(model, optimizer):
    """Gradients come from the weights alone, so they are the same bits at any world size."""
    for weight in model.parameters():
        is_sharded = hasattr(weight, "to_local")
        local = weight.to_local().detach() if is_sharded else weight.detach()
        local = local.dequantize() if hasattr(local, "int_data") else getattr(local, "_tensor", local)
        gradient = local * 3 + 0.01
        if is_sharded:
            gradient = type(weight).from_local(
                gradient, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
            )
        weight.grad = gradient
    optimizer.step()
    optimizer.zero_grad()

"""The model and the data of the checkpoints in `tests/fixtures/deepspeed`. No size divides by 2, 3 or 4."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(11, 7), nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.up, self.frozen, self.down = nn.Linear(7, 13), nn.Linear(13, 13), nn.Linear(13, 7)
        self.frozen.requires_grad_(False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens):
        self.calls += 1
        logits = self.head(self.down(self.frozen(self.up(self.embed(tokens[:, :-1])).tanh())))
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def optimizer_for(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    matrices, vectors = ([each for each in trained if each.ndim == ndim] for ndim in (2, 1))
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0, "lr": 0.02}], lr=0.01)


def batch(step, rank, world_size):
    return torch.randint(11, (6, 5), generator=torch.Generator().manual_seed(step))[rank::world_size]

"""A load fills the target's own memory. Whatever else refers to it, the result is the saved bits or an error."""

import numpy as np
import pytest
import torch
from torch import nn, optim

import shardkeep as sk

VIEWS = {
    "prefix": lambda whole: whole[:2],
    "tail": lambda whole: whole[3:],
    "transpose": lambda whole: whole.t(),
    "column": lambda whole: whole[:, 3],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_in_the_target_must_agree_with_their_base(view, tmp_path):
    whole, target = torch.arange(16.0).view(4, 4), torch.zeros(4, 4)
    sk.save({"base": whole, "view": view(whole), "other": -view(whole)}, tmp_path)
    sk.load({"base": target, "view": view(target)}, tmp_path)
    assert torch.equal(target, whole)
    with pytest.raises(sk.CheckpointError, match="'(base|other)' shares its memory"):
        sk.load({"base": target, "other": view(target)}, tmp_path)


def test_views_that_interleave_and_share_no_element(tmp_path):
    whole, target = torch.arange(12.0).view(2, 6), torch.zeros(2, 6)
    sk.save(dict(zip("qkv", whole.chunk(3, 1), strict=True)), tmp_path)
    sk.load(dict(zip("qkv", target.chunk(3, 1), strict=True)), tmp_path)
    assert torch.equal(target, whole)


class Meter:
    def __init__(self, counts, resets=True):
        self.counts, self.resets = counts, resets

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        if self.resets:
            self.counts[...] = 0
        self.counts[...] = state["counts"]


@pytest.mark.parametrize("library", [torch, np], ids=["torch", "numpy"])
def test_an_object_may_reset_its_tensors_before_it_copies(library, tmp_path):
    sk.save({"meter": Meter(library.arange(4))}, tmp_path)
    meter = Meter(library.arange(4) * 7)
    sk.load({"meter": meter}, tmp_path)
    assert meter.counts.tolist() == [0, 1, 2, 3]


def test_a_reset_of_a_tensor_too_large_to_copy_is_an_error(tmp_path):
    shape = (4097, 1024)
    sk.save({"meter": Meter(torch.ones(shape))}, tmp_path)
    meter = Meter(torch.zeros(shape), resets=False)
    sk.load({"meter": meter}, tmp_path)
    assert meter.counts.all()
    meter.resets = True
    with pytest.raises(sk.CheckpointError, match="changed 'meter/counts'"):
        sk.load({"meter": meter}, tmp_path)


def test_groups_that_share_a_rate_tensor_get_their_own_rates(tmp_path):
    model = nn.Linear(2, 2)
    saved = optim.Adam([{"params": model.weight}, {"params": model.bias, "lr": 0.5}], lr=0.25)
    sk.save({"model": model, "optimizer": saved}, tmp_path)
    optimizer = optim.Adam([{"params": model.weight}, {"params": model.bias}], lr=torch.tensor(1.0))
    sk.load({"model": model, "optimizer": optimizer}, tmp_path)
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.25, 0.5]

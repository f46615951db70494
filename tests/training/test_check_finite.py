"""`Checkpointer(check_finite=True)`: what it refuses, what it lets pass, and that a refused save changes nothing."""

import math
import os
import threading

import numpy as np
import pytest
import torch
from nodes import failure_of
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk
from shardkeep._io import block_writes
from shardkeep._io.float_bits import BITS, count_bits, is_finite, passes

MIB = 1 << 20
BAD = [math.nan, math.inf, -math.inf]


def save(root, state, step=1, **options):
    with sk.Checkpointer(root, check_finite=True, **options) as ckpt:
        ckpt.save(step, state).wait()


def refused_keys(root, state, **options):
    with pytest.raises(sk.StateError, match="NaN or Inf") as caught:
        save(root, state, **options)
    return str(caught.value).split("'")[1::2]


def spoiled(size=4, value=math.nan, at=-1, dtype=torch.float32):
    tensor = torch.linspace(-9, 9, size).to(dtype)
    tensor[at] = value
    return tensor


def trained():
    model = nn.Linear(4, 3)
    model.scale = nn.Parameter(torch.tensor(1.0))
    optimizer = torch.optim.Adam(model.parameters())
    (model(torch.ones(4)) * model.scale).sum().backward()
    optimizer.step()
    return model, optimizer


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("name", [name for name in BITS if hasattr(torch, name) and getattr(torch, name).itemsize <= 2])
def test_every_bit_pattern_of_a_short_float_is_judged_as_torch_does(name):
    dtype = getattr(torch, name)
    patterns = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}")
    numbers = torch.frombuffer(bytearray(patterns), dtype=dtype).float()
    finite = numbers.isfinite().tolist()
    for neighbour in (1, len(patterns) // 2 + 1):  # a positive and a negative number
        pairs = np.stack([patterns, np.full_like(patterns, neighbour)], axis=1)
        assert [is_finite(name, pair.tobytes()) for pair in pairs] == finite
    assert count_bits(name, patterns.tobytes()) == (numbers.isnan().sum(), numbers.isinf().sum())


@pytest.mark.parametrize("value", BAD)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64])
def test_one_bad_element_is_found_among_the_largest_finite_ones(tmp_path, dtype, value):
    limits = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=dtype)
    state = {"a": limits, "b": spoiled(3, value, dtype=dtype), "c": limits.clone(), "d": torch.full((2,), -1)}
    assert refused_keys(tmp_path, state) == ["b"]


@pytest.mark.parametrize("at", [0, MIB // 4 - 1, MIB // 4, MIB, -1])
@pytest.mark.parametrize("scale", [1, 0.01])
def test_every_block_of_a_large_or_strided_tensor_is_checked(tmp_path, at, scale):
    large = spoiled(MIB + 6, at=at) * scale
    state = {"first": torch.ones(MIB // 3), "large": large, "last": torch.ones(5), "strided": large.view(2, -1).T}
    assert refused_keys(tmp_path, state) == ["large", "strided"]


@pytest.mark.parametrize(
    "options", [{}, {"overlap": True}, {"staging_bytes": 1}, {"link_unchanged": False}, {"local_dir": "local"}], ids=str
)
def test_a_refused_save_leaves_the_run_as_it_was(tmp_path, options, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, optimizer = trained()
    state, good = {"model": model, "optimizer": optimizer}, model.weight.detach().clone()
    save("run", state, **options)

    def files():  # but for the records that each job with a local tier writes
        return sorted(path for path in tmp_path.rglob("*") if not path.name.startswith("shardkeep-run-"))

    before = files()
    with sk.Checkpointer("run", keep_last=1, local_keep_last=1, check_finite=True, **options) as ckpt:
        model.weight.data[1, 2] = math.nan
        optimizer.state[model.bias]["exp_avg_sq"][0] = math.inf
        for step in (1, 2, 3, 4):
            with pytest.raises(sk.StateError, match="in 'model/weight', 'optimizer/state/model.bias/exp_avg_sq'. If"):
                ckpt.save(step, state).wait()
        assert files() == before
        assert ckpt.restore(state) == 1 and torch.equal(model.weight, good)
        ckpt.save(5, state).wait()


def test_nothing_is_checked_by_default(tmp_path):
    with sk.Checkpointer(tmp_path) as ckpt:
        path = ckpt.save(1, {"w": spoiled()}).wait().path
    assert sk.read(path)["w"][-1].isnan()


def test_what_holds_inf_on_purpose_passes(tmp_path):
    class Attention(nn.Linear):
        def get_extra_state(self):
            return {"amax": spoiled(value=math.inf)}

    model = Attention(2, 2)
    model.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))
    model.observer = torch.ao.quantization.MinMaxObserver()
    assert model.observer.min_val.isinf()
    state = {
        "model": model,
        "wrapped": Holder(model=model, best=torch.tensor(-math.inf)),
        "observer": model.observer.state_dict(),
        "optimizer": torch.optim.SGD([{"params": model.parameters(), "max_norm": torch.tensor(math.inf)}]),
        "scaler": torch.amp.GradScaler("cpu", init_scale=math.inf),
        "best_loss": math.inf,
        "best": torch.tensor(math.inf),
        "own_best": sk.PerRank(torch.tensor(math.nan)),
        "losses": np.array([1.0, math.nan]),
        "rng": sk.RNG(),
    }
    save(tmp_path, state)
    assert sk.read(tmp_path / "step-00000001")["model"]["mask"].isinf().any()


def test_weights_are_checked_however_they_are_given(tmp_path):
    model = nn.Linear(2, 2)
    model.weight.data[0, 0] = -math.inf
    for state, key in [
        (model, "weight"),
        (model.state_dict(), "weight"),
        ({"model": model.state_dict()}, "model/weight"),
        ({"ema": [spoiled()]}, "ema/0"),
        ({"app": Holder(model=model.state_dict())}, "app/model/weight"),
        ({"own": sk.PerRank({"w": spoiled()})}, "own/w"),
        ({"w": sk.Parts([sk.Shard(torch.ones(4), [8], [0]), sk.Shard(spoiled(), [8], [4])])}, "w"),
    ]:
        assert refused_keys(tmp_path, state) == [key]


def test_a_scalar_is_checked_if_it_is_trained(tmp_path):
    model, optimizer = trained()
    model.scale.data.fill_(math.inf)
    optimizer.state[model.scale]["exp_avg"].fill_(math.nan)
    bare = torch.tensor(math.nan, requires_grad=True)
    state = {"model": model, "optimizer": optimizer, "bare": bare, "sgd": torch.optim.SGD([bare])}
    assert refused_keys(tmp_path, state) == ["bare", "model/scale", "optimizer/state/model.scale/exp_avg"]
    state = {"model": model.state_dict(), "sgd": torch.optim.SGD(model.parameters())}
    assert refused_keys(tmp_path, state) == ["model/scale"]


def test_a_weight_is_checked_when_a_buffer_that_is_tied_to_it_stores_it(tmp_path):
    first, second = nn.Module(), nn.Module()
    second.weight = nn.Parameter(spoiled())
    first.register_buffer("table", second.weight.detach())
    assert refused_keys(tmp_path, {"first": first, "second": second}) == ["first/table"]


def test_a_message_names_only_the_first_keys(tmp_path):
    with pytest.raises(sk.StateError, match="in 'w000', .*'w007' and more. If"):
        save(tmp_path, {f"w{number:03}": spoiled() for number in range(500)})


def test_a_file_is_linked_only_if_it_has_passed_the_same_check(tmp_path):
    model = nn.Module()
    model.frozen = nn.Parameter(torch.ones(MIB), requires_grad=False)
    model.register_buffer("mask", spoiled(MIB, -math.inf))
    with sk.Checkpointer(tmp_path, check_finite=True) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"model": model}).wait()
        assert [os.stat(file).st_nlink for file in tmp_path.glob("*2/*/*.safetensors")] == [2, 2]
        with pytest.raises(sk.StateError, match="in 'model/mask'. If"):
            ckpt.save(3, {"model": model.state_dict()}).wait()
        model.frozen[7] = math.nan
        for step in (4, 5):
            with pytest.raises(sk.StateError, match="in 'model/frozen'. If"):
                ckpt.save(step, {"model": model}).wait()


def test_the_caller_does_not_wait_for_the_check_which_sees_the_snapshot(tmp_path, monkeypatch):
    returned, waits = threading.Event(), []
    monkeypatch.setattr(block_writes, "passes", lambda *args: waits.append(returned.wait(20)) or passes(*args))
    weight = torch.ones(5 * MIB)
    with sk.Checkpointer(tmp_path, check_finite=True) as ckpt:
        pending = ckpt.save(1, {"w": weight})
        weight.fill_(math.nan)
        returned.set()
        pending.wait()
    assert waits and all(waits)


@pytest.mark.parametrize("replicas", [1, 2])
def test_all_ranks_get_one_error_with_the_keys_of_all(tmp_path, replicas):
    def rank(rank):
        model = fully_shard(nn.Linear(4, 6), mesh=init_device_mesh("cpu", (3,)))
        own, shared = torch.ones(3), torch.ones(3)
        state = {"model": model, "own": sk.PerRank(own), "shared": shared}
        root, failures = tmp_path / f"node-{rank if replicas > 1 else 0}", []
        with sk.Checkpointer(root, keep_last=1, replicas=replicas, check_finite=True) as ckpt:
            ckpt.save(1, state).wait()
            if rank:
                (own if rank == 1 else model.weight.detach().to_local())[0] = math.inf
            failures.append(failure_of(lambda: ckpt.save(2, state).wait()))
            ckpt.restore(state)
            shared[0] = math.nan
            failures.append(failure_of(lambda: ckpt.save(3, state).wait()))
        return failures

    results = run_ranks(3, rank)
    for (kind, message, ranks, _), replicated in results:
        assert (kind, ranks) == ("StateError", [1, 2]) and "in 'model/weight', 'own'. If" in message
        assert replicated[0] == "StateError" and "in 'shared'. If" in replicated[1]
    assert {file.relative_to(tmp_path).parts[1] for file in tmp_path.glob("*/step-*/**/*.*")} == {"step-00000001"}


def test_nan_in_a_buffer_is_refused_though_the_weights_are_sound(tmp_path):
    model = nn.BatchNorm1d(2)
    model(torch.tensor([[math.inf, 1.0], [-math.inf, 2.0]]))  # a batch that overflowed, whose step a scaler skips
    assert refused_keys(tmp_path, {"model": model}) == ["model/running_mean", "model/running_var"]


def test_a_key_that_only_resembles_extra_state_is_checked(tmp_path):
    assert refused_keys(tmp_path, {"ema_extra_state": {"w": spoiled(value=math.inf)}}) == ["ema_extra_state/w"]

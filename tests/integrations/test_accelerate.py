"""examples/with_accelerate.py on real ranks, and Accelerate's other objects in a state."""

import contextlib
import io
import os
import re
import runpy
import sys

import pytest
import torch
from async_saves import held, slow_copies
from folders import ROOT
from ranks import HUGGING_FACE, as_under_torchrun, run_ranks

import shardkeep as sk
from shardkeep._save import staging
from shardkeep._save.pipeline import Save

EXAMPLE = ROOT / "examples" / "with_accelerate.py"
PRELOAD = HUGGING_FACE


def losses_of(world_size, root, steps, *options):
    def job(rank):
        as_under_torchrun(rank)
        sys.argv = [str(EXAMPLE), str(root), f"--steps={steps}", *options]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        return [float(loss) for loss in re.findall(r"loss (\S+)", output.getvalue())]

    return run_ranks(world_size, job, init=False)[0]


def test_the_same_world_size_resumes_bit_for_bit(tmp_path):
    unbroken = losses_of(2, tmp_path / "unbroken", 33)
    pieces = [losses_of(2, tmp_path / "broken", steps) for steps in (13, 20, 33)]  # in an epoch, and at the end of one
    assert list(map(len, pieces)) == [13, 7, 13] and [loss for piece in pieces for loss in piece] == unbroken
    assert sk.diff(*(tmp_path / root / "step-00000033" for root in ("broken", "unbroken"))).ok


def test_other_world_sizes_read_the_same_batches_at_the_same_rates(tmp_path):
    unbroken = losses_of(2, tmp_path / "unbroken", 33, "--dropout=0")
    stops = [(2, 13), (3, 17), (1, 24), (2, 33)]
    losses = [loss for size, steps in stops for loss in losses_of(size, tmp_path / "broken", steps, "--dropout=0")]
    assert losses == pytest.approx(unbroken, rel=1e-4)


def test_a_scaler_goes_on_from_its_scale_and_its_count(tmp_path):
    def job(rank, steps, resumes):
        from accelerate import Accelerator

        as_under_torchrun(rank)
        accelerator = Accelerator(cpu=True)
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)  # it makes one for a GPU
        torch.manual_seed(resumes)
        model = torch.nn.Linear(3, 2)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        state = {"model": model, "optimizer": optimizer, "scaler": accelerator.scaler}
        if resumes:
            sk.load(state, tmp_path)
        for _ in range(steps):
            accelerator.backward(model(torch.ones(3)).square().sum())
            optimizer.step()
            optimizer.zero_grad()
        sk.save_async(state, tmp_path, overwrite=True, overlap=True).wait()
        return accelerator.scaler.get_scale(), [parameter.tolist() for parameter in model.parameters()]

    unbroken = run_ranks(1, job, 6, False, init=False)
    run_ranks(1, job, 4, False, init=False)
    assert run_ranks(1, job, 2, True, init=False) == unbroken and unbroken[0][0] == 16


def test_overlap_leaves_the_copy_to_the_prepared_optimizers_step(tmp_path):
    def job(rank):
        from accelerate import Accelerator

        as_under_torchrun(rank)
        model = torch.nn.Linear(3, 2)
        optimizer = Accelerator(cpu=True).prepare(torch.optim.SGD(model.parameters(), 0.5))
        state, expected = {"model": model, "optimizer": optimizer}, model.weight.detach().clone()
        staging._LITTLE = 0
        slow_copies(0.1)
        with held(Save, "plan"):
            pending = sk.save_async(state, tmp_path / "stepped", overlap=True)
            model(torch.ones(3)).sum().backward()
        optimizer.step()
        pending.wait()
        assert torch.equal(sk.read(tmp_path / "stepped")["model"]["weight"], expected)
        assert not torch.equal(model.weight, expected)

        with held(Save, "plan"), torch.no_grad():  # only a weight that the call has not copied can be spoiled
            pending = sk.save_async(state, tmp_path / "spoiled", overlap=True)
            model.weight.add_(1)
        with pytest.raises(sk.StateError, match="'model/weight' changed while being copied"):
            pending.wait()

    run_ranks(1, job, init=False)


def test_the_page_and_its_loader_with_batches_by_rank(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (EXAMPLE.parents[1] / "docs/accelerate.md").read_text(), re.DOTALL)
    save, load = example.split("\nsk.load(")

    def job(rank):
        from accelerate import Accelerator

        as_under_torchrun(rank)
        os.chdir(tmp_path)
        exec(example, {"__name__": "__main__"})
        with pytest.raises(sk.StateError, match="Getting the state of 'loader' raised"):
            sk.save({"loader": Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(range(4)))}, "stateless")

    def elsewhere(rank):
        as_under_torchrun(rank)
        os.chdir(tmp_path)
        with pytest.raises(sk.StateError, match="'loader' differs by rank"):
            exec(f"{save[: save.index('sk.save(')]}\nsk.load({load}", {"__name__": "__main__"})

    run_ranks(2, job, init=False)
    run_ranks(1, elsewhere, init=False)

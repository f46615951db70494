"""A Checkpointer links the tensors that have not changed. Only their content decides."""

import contextlib
import errno
import itertools
import random
import shutil

import pytest
import storage_faults as faults
import torch
from nodes import flip, part, whole
from ranks import run_ranks
from states import exact
from torch import nn

import shardkeep as sk

MIB = 1 << 20


def frozen(size=MIB, seed=0):
    return nn.Parameter(torch.rand(size // 4, generator=torch.Generator().manual_seed(seed)), requires_grad=False)


def adapted():
    """A frozen base of 4 MiB, and an adapter of 8 KiB."""
    torch.manual_seed(0)
    base = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).requires_grad_(False)
    return nn.Sequential(base, nn.Linear(512, 2), nn.Linear(2, 512))


@contextlib.contextmanager
def writes(root):
    """Gives the sizes of the writes under `root`."""
    sizes = []

    def hook(call, proceed):
        if call.name == "pwrite":
            sizes.append(len(call.args[1]))
        return proceed()

    with faults.intercepting(root, hook):
        yield sizes


def written(ckpt, root, step, state):
    with writes(root) as sizes:
        ckpt.save(step, state).wait()
    return sum(sizes)


def assert_holds(path, tensors, key=None):
    saved = sk.read(path)
    assert exact(dict(saved[key] if key else saved)) == exact({name: each.detach() for name, each in tensors.items()})


@pytest.mark.parametrize("form", ["module", "state_dict", "bare"])
@pytest.mark.parametrize(
    "options", [{}, {"overlap": True}, {"staging_bytes": 2 * MIB}], ids=["plain", "overlap", "cap"]
)
def test_a_frozen_base_is_written_once(tmp_path, form, options):
    model = adapted()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    sizes, expected = [], {}
    with sk.Checkpointer(tmp_path, **options) as ckpt:
        for step in range(4):
            model(torch.ones(512)).sum().backward()
            optimizer.step()
            expected[step] = {key: tensor.clone() for key, tensor in model.state_dict().items()}
            held = {"module": model, "state_dict": model.state_dict(), "bare": expected[step]}[form]
            sizes.append(written(ckpt, tmp_path, step, {"model": held, "adam": optimizer.state_dict()["state"]}))
    assert sizes[0] > 4 * MIB and max(sizes[1:]) < 0.025 * sizes[0]
    for step, tensors in expected.items():
        assert_holds(ckpt.path(step), tensors, "model")


def test_a_tensor_that_requires_grad_and_stays_the_same_is_linked_too(tmp_path):
    state = {"idle": frozen().requires_grad_(), "busy": frozen().requires_grad_()}
    sizes = []
    with sk.Checkpointer(tmp_path) as ckpt:
        for step in range(5):
            state["busy"].data += 1
            sizes.append(written(ckpt, tmp_path, step, state) // MIB)
            assert_holds(ckpt.path(step), state)
    assert sizes == [2, 2, 2, 1, 1]


def flip_last_bit(state):
    state["a"].detach().numpy().view("uint8")[-1] ^= 1  # no version counter sees this


def swap(state):
    state["a"], state["b"] = state["b"], state["a"]


def transpose(state):
    state["a"].data = state["a"].data.t()  # the same memory and shape


def swap_halves(state):
    state["a"].data = state["a"].data.roll(512, 0)  # the same blocks, in another order


CHANGES = [
    flip_last_bit,
    swap,
    transpose,
    swap_halves,
    lambda state: state.update(a=state["a"].detach().view(torch.int32)),
    lambda state: state.update(a=state["a"].detach().view(512, -1)),
    lambda state: state.update(c=state.pop("a")),
    lambda state: state.update(b=state["a"]),
    lambda state: state.pop("b"),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_tensor_that_does_change_is_saved_as_it_is(tmp_path, change):
    state = {name: nn.Parameter(torch.rand(1024, 1024), requires_grad=False) for name in "ab"}
    with sk.Checkpointer(tmp_path) as ckpt:
        assert [written(ckpt, tmp_path, step, state) // MIB for step in (0, 1)] == [8, 0]
        before = {name: tensor.clone() for name, tensor in state.items()}
        change(state)
        ckpt.save(2, state)
    assert_holds(ckpt.path(2), state)
    assert_holds(ckpt.path(1), before)


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_failures_deletions_and_repeated_steps(tmp_path, seed):
    chance, expected = random.Random(seed), {}
    state = {f"t{number}": frozen(chance.choice([8, 300_000, 300_000]), number) for number in range(6)}
    for name in chance.sample(sorted(state), 3):
        state[name] = chance.choice([state[name].detach(), state[name].detach()[::2], state[name].requires_grad_()])
    ckpt, linked = sk.Checkpointer(tmp_path, staging_bytes=chance.choice([None, 400_000])), 0
    for _ in range(25):
        for name in chance.sample(sorted(state), chance.choice([0, 0, 1, 2])):
            state[name].data[-1] = chance.randrange(2)  # so that old contents come back
        step, failing = chance.randrange(6), chance.choice([None, None, None, 0, 1])
        fault = faults.injecting(tmp_path, failing, faults.fail(errno.EIO), among=is_of_a_data_file)
        with fault, contextlib.suppress(sk.CheckpointError):
            ckpt.save(step, state).wait()
            expected[step] = {name: tensor.clone() for name, tensor in state.items()}
        linked += any(file.stat().st_nlink > 1 for file in tmp_path.rglob("*.safetensors"))
        if expected and chance.random() < 0.2:
            del expected[gone := chance.choice(sorted(expected))]
            shutil.rmtree(ckpt.path(gone))
        for number, tensors in expected.items():
            assert_holds(ckpt.path(number), tensors)
    assert linked > 5


def is_of_a_data_file(call):
    return call.changes and call.name != "unlink" and call.path.endswith(".safetensors")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3), 2)))
def test_any_step_may_be_deleted(tmp_path, order):
    state = {"base": frozen()}
    with sk.Checkpointer(tmp_path) as ckpt:
        for step in range(3):
            ckpt.save(step, state)
    assert [file.stat().st_nlink for file in tmp_path.rglob("*.safetensors")] == [3] * 3
    for step in order:
        shutil.rmtree(ckpt.path(step))
        for left in ckpt.steps():
            assert_holds(ckpt.path(left), state)


def test_it_can_be_turned_off_for_both_tiers(tmp_path):
    with sk.Checkpointer(tmp_path / "root", local_dir=tmp_path / "local", keep_every=1, link_unchanged=False) as ckpt:
        for step in range(2):
            ckpt.save(step, {"base": frozen()})
    assert [file.stat().st_nlink for file in tmp_path.rglob("*.safetensors")] == [1] * 4


def test_a_filesystem_without_links_gets_whole_files(tmp_path):
    state = {"base": frozen()}
    fault = faults.injecting(
        tmp_path, 0, faults.fail(errno.EPERM), among=lambda call: call.name == "link", lasting=True
    )
    with fault, sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, state)
        ckpt.save(1, state)
    assert [file.stat().st_nlink for file in tmp_path.rglob("*.safetensors")] == [1, 1]
    assert_holds(ckpt.path(1), state)


def test_damage_that_a_restore_has_met_is_not_passed_on(tmp_path):
    state = {"base": frozen()}
    with sk.Checkpointer(tmp_path / "root", local_dir=tmp_path / "local") as ckpt:
        ckpt.save(0, state).wait()
        ckpt._series.uploads.wait()
        for file in tmp_path.rglob("*.safetensors"):
            flip(file)
        with pytest.raises(sk.DamageError):
            ckpt.restore({"base": frozen()})
        ckpt.save(1, state)
    for tier in ("root", "local"):
        assert_holds(tmp_path / tier / "step-00000001", state)


def test_replicas_are_linked_too_and_made_again_if_one_is_gone(tmp_path):
    shape = (768, 512)

    def rank(rank):
        node, sizes = tmp_path / "abc"[rank], []
        with sk.Checkpointer(node, replicas=2) as ckpt:
            for step in range(4):
                state = {"base": part(shape, 0), "head": part((6, 6), 0, seed=step)}
                if step == 3 and rank == 0:
                    state["base"].tensor[0, 0] = -1
                sizes.append(written(ckpt, node, step, state) // (MIB // 2))
                if step == 1 and rank == 1:
                    shutil.rmtree(ckpt.path(1))
        return sizes

    # Each rank has half a MiB, and keeps that of the rank before it.
    assert run_ranks(3, rank) == [[2, 0, 1, 1], [2, 0, 2, 1], [2, 0, 1, 0]]
    for step, pair in itertools.product((0, 2, 3), ("ab", "bc", "ca")):
        saved, base = sk.read([tmp_path / node / f"step-{step:08d}" for node in pair]), whole(shape)
        base[0, 0] = -1 if step == 3 else 1
        assert torch.equal(saved["base"], base) and torch.equal(saved["head"], whole((6, 6), step))

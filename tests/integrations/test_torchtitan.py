"""torchtitan's Trainer with our checkpoint manager, against the same with its own."""

import importlib.util
import shutil
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

if importlib.util.find_spec("torchtitan") is None:
    pytest.skip("needs torchtitan", allow_module_level=True)

import doc_pages
import hf_models
import ranks
import storage_faults
import torch
from faults import attempt
from folders import TESTS
from nodes import flip

import shardkeep as sk

RESUMABLE = {"last_save_model_only": False}


def on_ranks(world_size, function):
    """Only the ranks import torchtitan, which changes settings of torch."""

    def as_rank(rank):
        import titan_runs

        ranks.as_under_torchrun(rank)
        return function(titan_runs)

    return ranks.run_ranks(world_size, as_rank, preload=("titan_runs",))[0]


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("titan") / "assets"
    return on_ranks(1, lambda titan: titan.write_assets(folder))


@pytest.fixture(scope="module")
def unbroken(assets):
    """The losses and the last weights of the stock manager's run on two ranks, and its folder."""
    folder = assets.parent / "stock"
    return *on_ranks(2, lambda titan: titan.train(assets, folder, stock=True, **RESUMABLE)), folder


def steps_in(folder):
    return sorted(int(each.name.removeprefix("step-")) for each in folder.glob("checkpoint/step-*"))


def assert_goes_on(ours, unbroken, after):
    assert ours[0] == {step: loss for step, loss in unbroken[0].items() if step > after}
    assert not hf_models.differences(ours[1], unbroken[1])


@pytest.mark.parametrize("mode", ["disabled", "async", "async_with_pinned_mem"])
def test_a_run_resumes_from_its_last_whole_step(tmp_path, assets, unbroken, mode):
    def run(titan):
        titan.train(assets, tmp_path, async_mode=mode, stop=5)
        if mode == "async" and torch.distributed.get_rank() == 0:
            flip(max(tmp_path.glob("checkpoint/step-4/*/rank-*"), key=lambda path: path.stat().st_size))
        return titan.train(assets, tmp_path, async_mode=mode, run={"seed": 1})

    assert_goes_on(on_ranks(2, run), unbroken, after=2 if mode == "async" else 4)
    assert steps_in(tmp_path) == [2, 4, 6]
    assert not hf_models.differences(sk.read(tmp_path / "checkpoint/step-6"), unbroken[1])


def test_a_run_of_dcp_checkpoints_goes_on(tmp_path, assets, unbroken):
    shutil.copytree(unbroken[2] / "checkpoint", tmp_path / "checkpoint")
    (tmp_path / "checkpoint/step-6/.metadata").unlink()  # as a kill leaves it

    def run(titan):
        return titan.train(assets, tmp_path, run={"seed": 1}, **RESUMABLE), titan.train(assets, tmp_path, load_step=2)

    for ours, after in zip(on_ranks(2, run), (4, 2), strict=True):
        assert_goes_on(ours, unbroken, after)


@pytest.mark.parametrize("stock", [False, True])
def test_another_world_size(tmp_path, assets, stock):
    def state(titan, **options):
        trainer = titan.build(assets, tmp_path, titan.ShardkeepCheckpointManager.Config(**options), seed=1)
        assert trainer.engine.load_checkpoint()
        moments = trainer.engine.optim.optimizers.state_dict().items()
        tensors = {name: hf_models.whole(each) for name, each in moments if torch.is_tensor(each)}
        return titan.weights_of(trainer) | tensors, trainer.engine.num_completed_steps

    def resume(titan):
        return attempt(state, titan).message, state(titan, exclude_from_loading=["dataloader"])

    on_ranks(2, lambda titan: titan.train(assets, tmp_path, stock=stock, stop=4))
    message, (tensors, step) = on_ranks(1 if stock else 4, resume)
    assert "2 data-parallel ranks" in message and "exclude_from_loading" in message
    saved = sk.read(tmp_path / "checkpoint/step-4")
    saved |= saved["optimizer"]
    assert step == 4 and not hf_models.differences(tensors, {name: saved[name] for name in tensors})
    assert any(name.endswith("exp_avg") for name in tensors)


def test_the_same_steps_stay(tmp_path, assets):
    def run(titan):
        from torchtitan.config import Function

        exempt = Function.Config(fn=lambda step: step == 2)
        options = {"interval": 1, "keep_latest_k": 2, "purge_exempt": exempt, "async_mode": "async"}
        for name in "stock", "ours":
            titan.train(assets, tmp_path / name, stock=name == "stock", stop=4, **options)
            titan.train(assets, tmp_path / name, stock=name == "stock", **options)

    on_ranks(1, run)
    assert steps_in(tmp_path / "ours") == steps_in(tmp_path / "stock") == [2, 5, 6]


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_the_async_mode_decides_whether_a_save_waits(tmp_path, assets, mode):
    def run(titan):
        trainer = titan.build(assets, tmp_path, titan.ShardkeepCheckpointManager.Config(async_mode=mode))
        returned = threading.Event()

        def hold(call, proceed):
            returned.wait(0.5 if mode == "disabled" else 30)
            return proceed()

        with storage_faults.injecting(tmp_path, 0, hold, among=lambda call: call.name == "pwrite"):
            assert not trainer.engine.checkpointer.save(499) and trainer.engine.checkpointer.save(500)
            was_there = sk.exists(tmp_path / "checkpoint/step-500")
            returned.set()
            trainer.close()
        return was_there

    assert on_ranks(1, run) == (mode == "disabled") and sk.exists(tmp_path / "checkpoint/step-500")


def test_to_hugging_face_and_back(tmp_path, assets, unbroken):
    options = {"last_save_in_hf": True, "export_dtype": "bfloat16"}
    exported = tmp_path / "ours/checkpoint/step-6"

    def run(titan):
        for name in "stock", "ours":
            titan.train(assets, tmp_path / name, stock=name == "stock", **options)
        first = {"initial_load_in_hf": True, "initial_load_path": str(exported), "run": {"seed": 1}}
        return titan.train(assets, tmp_path / "new", stop=0, **first)[1], titan.train(
            assets, tmp_path / "ours", **options
        )

    weights, again = on_ranks(2, run)
    theirs = hf_models.weights_in(tmp_path / "stock/checkpoint/step-6")
    assert theirs and not hf_models.differences(hf_models.opened(exported).state_dict(), theirs)
    assert not hf_models.differences(weights, {name: each.bfloat16().float() for name, each in unbroken[1].items()})
    assert_goes_on(again, unbroken, after=4)  # an export is nothing to resume from


def test_a_refused_export_loses_no_weights(tmp_path, assets):
    other = {"layers": 1, "steps": 1}
    outcome = on_ranks(1, lambda titan: attempt(titan.train, assets, tmp_path, last_save_in_hf=True, run=other))
    assert outcome.error is sk.StateError and sk.read(tmp_path / "checkpoint/step-1")["train_state"]["step"] == 1


def test_an_initial_load_a_seed_and_excluded_keys(tmp_path, assets, unbroken):
    first = {"initial_load_path": str(unbroken[2] / "checkpoint/step-4"), "run": {"seed": 1}}

    def run(titan):
        seed = titan.build(assets, tmp_path / "seed", titan.ShardkeepCheckpointManager.Config())
        seed.engine.save_checkpoint(last_step=True)
        seed.close()
        return (
            titan.train(assets, tmp_path / "seed", run={"seed": 1}),
            titan.train(assets, tmp_path / "all", initial_load_model_only=False, **first),
            titan.train(assets, tmp_path / "model", stop=1, **first)[0],
            titan.train(assets, tmp_path / "seed", load_only=True, load_step=2, exclude_from_loading=["train_state"])[
                0
            ],
        )

    seeded, whole, only_model, recounted = on_ranks(2, run)
    assert_goes_on(seeded, unbroken, after=0)
    assert_goes_on(whole, unbroken, after=4)
    assert recounted[1] == unbroken[0][3]
    assert list(only_model) == [1] and only_model[1] != unbroken[0][1]


def test_a_run_does_not_start_again_beside_its_checkpoints(tmp_path, assets):
    def run(titan):
        titan.train(assets, tmp_path / "final", run={"steps": 1})
        titan.train(assets, tmp_path / "deeper", stop=2)
        cases = ("final", {}), ("deeper", {"run": {"layers": 1}}), ("deeper", {"load_step": 3})
        return [attempt(titan.train, assets, tmp_path / name, **options).message for name, options in cases]

    final, deeper, absent = on_ranks(1, run)
    assert "has only the model" in final and "layers.1" in deeper and "no step 3" in absent


def test_what_does_not_fit_fails_at_the_start(tmp_path, assets):
    def run(titan):
        from shardkeep.integrations import torchtitan as adapter

        def build(**options):
            return attempt(titan.build, assets, tmp_path, adapter.ShardkeepCheckpointManager.Config(**options)).message

        assert "cannot set 'keep_last'" in build(options={"keep_last": 1})
        for name in adapter._METHODS:
            with mock.patch.object(titan.CheckpointManager, name, lambda self, other: None):
                config = adapter.ShardkeepCheckpointManager.Config()
                assert f"CheckpointManager.{name} is gone" in attempt(config.build).message
        with mock.patch("torchtitan.__version__", "0.5.0"):
            return attempt(importlib.reload, adapter).message

    assert "does not know torchtitan 0.5.0" in on_ranks(1, run)


def test_the_golden_step_resumes(tmp_path):
    shutil.copytree(TESTS / "golden/v1-trainers/torchtitan", tmp_path / "old")

    def run(titan):
        return titan.small_state(tmp_path / "old", save=False), titan.small_state(tmp_path / "new", save=True)

    loaded, trained = on_ranks(1, run)
    tensors = [name for name, each in trained.items() if torch.is_tensor(each)]
    torch.testing.assert_close([loaded.pop(name) for name in tensors], [trained.pop(name) for name in tensors])
    assert loaded == trained and len(tensors) == 4


def test_the_page_and_the_way_back(tmp_path, assets, unbroken):
    (block,) = doc_pages.blocks_of("docs/torchtitan.md")

    def run(titan):
        exec(block, names := {"config": SimpleNamespace()})
        names["config"].checkpointer.interval = 2
        trainer = titan.build(assets, tmp_path / "ours", names["config"].checkpointer)
        trainer.train()
        trainer.close()
        if torch.distributed.get_rank() == 0:
            sk.convert(tmp_path / "ours/checkpoint/step-4", tmp_path / "back/checkpoint/step-4", to="dcp")
        torch.distributed.barrier()
        return titan.train(assets, tmp_path / "back", stock=True, run={"seed": 1})

    assert_goes_on(on_ranks(2, run), unbroken, after=4)


def test_the_moving_average_resumes_or_starts_from_the_weights(tmp_path, assets):
    def run(titan):
        from torchtitan.components.optim.ema import EMA

        def average(name, stop, seed=0, **options):
            config = titan.ShardkeepCheckpointManager.Config(interval=2, **options)
            trainer = titan.build(assets, tmp_path / name, config, seed=seed, ema=EMA.Config(decays=[0.5]))
            trainer.should_continue_training = lambda: trainer.engine.num_completed_steps < stop
            trainer.train()
            trainer.close()
            state = trainer.engine.optim.ema.state_dict()
            found = next(each for key, each in state.items() if key.startswith("state.norm.weight."))
            return hf_models.whole(found), titan.weights_of(trainer)["norm.weight"]

        average("run", 2)
        return average("run", 3, 1), average("whole", 3), average("run", 2, 1, exclude_from_loading=["ema"])

    resumed, whole, excluded = on_ranks(1, run)
    assert torch.equal(resumed[0], whole[0]) and not torch.equal(*resumed) and torch.equal(*excluded)


def test_the_root_gets_the_last_full_step_and_the_last_weights_can_be_asked_for(tmp_path, assets):
    def run(titan):
        tiers = {"local_dir": tmp_path / "local", "upload_every": 5}
        others = ["optimizer", "lr_scheduler", "dataloader", "train_state"]
        _, trained = titan.train(assets, tmp_path, options=tiers, run={"steps": 5})
        return trained, titan.train(assets, tmp_path, stop=0, load_only=True, exclude_from_loading=others)[1]

    assert not hf_models.differences(*on_ranks(1, run)) and steps_in(tmp_path) == [4, 5]

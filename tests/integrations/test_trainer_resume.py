"""The Hugging Face Trainer with the mixin goes on as an unbroken run of the stock Trainer does."""

import logging
import shutil
import signal

import pytest

pytest.importorskip("trl")

import hf_models
import torch
from nodes import flip
from ranks import Died
from trainer_runs import SAMPLES, build, data, job, on_ranks, result_of, steps_in, train

import shardkeep as sk

FSDP = {"fsdp": True}
SHARDED = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}


def assert_same(ours, theirs):
    assert ours.losses == theirs.losses
    assert not hf_models.differences(ours.weights, theirs.weights)


def assert_close(ours, theirs):
    """Another world size sums in another order."""
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-4)
    torch.testing.assert_close(ours.weights, theirs.weights, atol=1e-3, rtol=0)


def warnings_of(caplog):
    return " ".join(r.getMessage() for r in caplog.records if r.name == "shardkeep" and r.levelno >= logging.WARNING)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dense with dropout", {"gradient_accumulation_steps": 2}),
        ("dense", FSDP | {"sft": True}),
        ("moe with dropout", FSDP),
        ("moe", {"sft": True}),
        ("lora with dropout", {"sft": True}),
        ("lora", FSDP),
    ],
)
def test_a_run_that_is_killed_in_a_save_resumes_to_the_losses_of_an_unbroken_one(tmp_path, kind, options):
    with job(2, lambda: train(tmp_path / "run", kind, resume=True, killed_in=6, **options)) as killed:
        assert killed.results([1]) == [Died(-signal.SIGKILL)]
    assert steps_in(tmp_path / "run") == [2, 4, 6] and not sk.exists(tmp_path / "run/checkpoint-6")

    def both():
        unbroken = train(tmp_path / "stock", kind, stock=True, save_strategy="no", **options)
        return train(tmp_path / "run", kind, resume=True, seed=1, **options), unbroken

    for resumed, unbroken in on_ranks(2, both):
        assert_same(resumed, unbroken)
        assert resumed.seen == unbroken.seen[8:]


@pytest.mark.parametrize(("before", "after"), [((2, FSDP), (1, {})), ((1, {}), (2, FSDP)), ((2, {}), (4, FSDP))])
def test_another_world_size_and_layout(tmp_path, before, after):
    on_ranks(before[0], lambda: train(tmp_path / "run", stop=4, **before[1]))
    results = on_ranks(after[0], lambda: train(tmp_path / "run", resume=True, seed=1, **after[1]))
    unbroken = train(tmp_path / "stock", stock=True, save_strategy="no")
    assert_close(results[0], unbroken)
    assert sorted(sample for each in results for sample in each.seen) == sorted(unbroken.seen[16:])


@pytest.mark.parametrize("kind", ["dense with dropout", "moe", "lora"])
def test_a_checkpoint_of_the_stock_trainer(tmp_path, kind):
    unbroken = train(tmp_path, kind, stock=True)
    shutil.rmtree(tmp_path / "checkpoint-8")
    (tmp_path / "checkpoint-6/trainer_state.json").unlink()  # as a kill leaves it
    resumed = train(tmp_path, kind, resume=True, seed=1)
    assert_same(resumed, unbroken)
    assert resumed.seen == unbroken.seen[16:]
    assert not list(tmp_path.glob("checkpoint-6/*.safetensors")), "from_pretrained would open stale weights"


@pytest.mark.parametrize("layout", [FSDP, SHARDED])
@pytest.mark.parametrize("kind", ["moe", "lora alone"])
def test_a_checkpoint_of_the_stock_trainer_under_fsdp_resumes_without_it(tmp_path, kind, layout):
    world_size = 1 if (kind, layout) == ("lora alone", FSDP) else 2  # on two CPU ranks, that save crashes
    # On the CPU, the stock `save_model` fails to gather a full model. A resume under FSDP does not read its files.
    skipping = {"save_model": lambda *_, **__: None} if (kind, layout) == ("moe", FSDP) else None
    options = {"stock": True, "save_steps": 4, "attributes": skipping, **layout}
    unbroken = on_ranks(world_size, lambda: train(tmp_path, kind, **options))[0]
    assert list(tmp_path.glob("checkpoint-4/pytorch_model_fsdp*"))
    shutil.rmtree(tmp_path / "checkpoint-8")
    assert_close(train(tmp_path, kind, resume=True, seed=1), unbroken)


def test_a_checkpoint_of_the_stock_trainer_resumes_under_fsdp(tmp_path):
    unbroken = train(tmp_path / "stock", "moe", stock=True, save_steps=4)
    path = tmp_path / "stock/checkpoint-4"
    assert_close(on_ranks(2, lambda: train(tmp_path / "new", "moe", resume=path, seed=1, **FSDP))[0], unbroken)


@pytest.mark.parametrize("stop", [4, 12, 14])
def test_epochs_end_where_they_did(tmp_path, stop):
    options = {"max_steps": -1, "num_train_epochs": 2, "kind": "dense with dropout"}
    train(tmp_path / "run", stop=stop, **options)
    assert_same(train(tmp_path / "run", resume=True, **options), train(tmp_path / "stock", stock=True, **options))


@pytest.mark.parametrize(("batch", "repeated"), [(8, 0), (2, 0), (6, 4)])
@pytest.mark.parametrize("stock", [False, True])
def test_another_global_batch_leaves_out_no_sample(tmp_path, caplog, batch, repeated, stock):
    options = {"max_steps": -1, "num_train_epochs": 2}
    order = train(tmp_path / "stock", stock=True, save_strategy="no", **options).seen
    train(tmp_path / "run", stop=4, stock=stock, **options)
    second = train(tmp_path / "run", resume=True, batch=batch, stop=6, **options)
    said = warnings_of(caplog)
    assert ("NOT exact" in said) == bool(repeated or stock) and f"is now {batch}" in said
    caplog.clear()
    third = train(tmp_path / "run", resume=True, batch=batch, **options)
    assert second.seen + third.seen == order[16 - repeated :] and len(order) == 2 * SAMPLES
    assert third.state.global_step == third.state.max_steps and not warnings_of(caplog)


def test_a_smaller_batch_still_reaches_max_steps(tmp_path):
    train(tmp_path, stop=4, batch=24, max_steps=10)
    assert train(tmp_path, resume=True, batch=4, max_steps=10).state.global_step == 10


def test_a_stream_resumes_and_says_when_its_position_may_be_wrong(tmp_path, caplog):
    stream = {"train_dataset": data().to_iterable_dataset()}
    train(tmp_path / "run", stop=4, **stream)
    assert_same(train(tmp_path / "run", resume=True, **stream), train(tmp_path / "stock", stock=True, **stream))
    assert not warnings_of(caplog)
    train(tmp_path / "run", resume=tmp_path / "run/checkpoint-4", batch=8, **stream)
    assert "NOT exact" in warnings_of(caplog)


def test_a_damaged_step_is_passed_over(tmp_path, caplog):
    unbroken = train(tmp_path, "dense with dropout")
    flip(max(tmp_path.glob("checkpoint-8/*/rank-*"), key=lambda path: path.stat().st_size))
    resumed = train(tmp_path, "dense with dropout", resume=True, seed=1)
    assert_same(resumed, unbroken)
    assert resumed.seen == unbroken.seen[24:] and "Step 8" in warnings_of(caplog)


def test_a_finished_run_takes_no_more_steps(tmp_path):
    finished = train(tmp_path)
    again = train(tmp_path, resume=True, seed=1)
    assert not again.seen and not hf_models.differences(again.weights, finished.weights)


def test_a_rollback_is_what_the_next_resume_follows(tmp_path):
    train(tmp_path, stock=True)
    train(tmp_path, resume=str(tmp_path / "checkpoint-2") + "/", stop=4)
    assert len(train(tmp_path, resume=True).seen) == 16


def test_a_run_does_not_start_from_zero_beside_a_checkpoint(tmp_path, caplog):
    train(tmp_path / "run", resume=True, stop=2)
    assert "starts at step 0" in warnings_of(caplog)
    with pytest.raises(sk.NotFoundError, match="resume_from_checkpoint=.*checkpoint-2"):
        train(tmp_path / "run", resume=True, attributes={"checkpoint_options": {"root": tmp_path / "other"}})
    for path in "run/checkpoint-3", "typo":
        with pytest.raises(sk.NotFoundError):
            train(tmp_path / "run", resume=tmp_path / path)
    flip(next(tmp_path.glob("run/checkpoint-2/*.json")))
    with pytest.raises(sk.DamageError):
        train(tmp_path / "run", resume=True)


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    train(tmp_path / "lora", "lora", stop=2)
    train(tmp_path / "dense", stop=2)
    sk.save({"model": hf_models.tiny("llama")}, tmp_path / "plain")
    for kind, folder in ("dense", "lora/checkpoint-2"), ("lora", "dense/checkpoint-2"), ("dense", "plain"):
        with pytest.raises(sk.StateError):
            train(tmp_path / "new", kind, resume=tmp_path / folder)


def test_the_loss_scale_resumes(tmp_path):
    def run(scale, **options):
        trainer = build(tmp_path, **options)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=3)
        trainer.train(True)
        return trainer.accelerator.scaler.get_scale(), result_of(trainer).state.global_step

    assert run(4.0, max_steps=4) == (8.0, 4)
    assert run(1024.0, max_steps=6) == (16.0, 6)


def test_split_batches_at_another_world_size(tmp_path):
    options = {"max_steps": -1, "num_train_epochs": 1, "accelerator_config": {"split_batches": True}}
    first = on_ranks(2, lambda: train(tmp_path, stop=4, batch=8, **options))  # 4 samples, split between the ranks
    assert sorted(first[0].seen + first[1].seen + train(tmp_path, resume=True, **options).seen) == list(range(SAMPLES))


def test_a_stream_after_a_stock_checkpoint_says_that_its_position_may_be_wrong(tmp_path, caplog):
    stream = {"train_dataset": data().to_iterable_dataset()}
    train(tmp_path, stop=4, stock=True, **stream)
    assert train(tmp_path, resume=True, **stream).seen == list(range(16, 32)) and "NOT exact" in warnings_of(caplog)

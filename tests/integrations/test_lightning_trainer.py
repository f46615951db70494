"""The real Trainer saves and resumes. Stock Lightning, in an unbroken run, is the reference."""

import argparse
import os

import pytest
import torch
import torch.distributed as dist
from lightning_jobs import run, server  # noqa: F401
from torch.distributed.tensor import DTensor

import shardkeep as sk

# ruff: noqa: F811


def close(losses):
    return pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "tp"])
def test_a_resumed_run_has_the_losses_of_an_unbroken_one(run, tmp_path, kind):
    unbroken = run(2, lambda lit: lit.fit(f"stock-{kind}", 3))[0]
    assert run(2, lambda lit: lit.fit(kind, 1, lit.keeper()))[0] == unbroken[:4]
    info = sk.inspect(tmp_path / "run/last.ckpt")
    assert info.format == "shardkeep" and info.world_size == 2
    for key in ("state_dict/net.0.weight", "optimizer_states/0/state/net.0.weight/exp_avg"):
        assert info.entries[key].shards == (1 if kind == "ddp" else 2)
    assert run(2, lambda lit: lit.fit(kind, 3, resume="run/last.ckpt"))[0] == unbroken[4:]
    for size, other in [(3, "fsdp"), (1, "ddp"), (2, "fsdp" if kind == "tp" else "tp")]:
        losses = run(size, lambda lit, other: lit.fit(other, 3, resume="run/last.ckpt"), other)
        assert losses[0] == close(unbroken[4:]), other


@pytest.mark.parametrize(
    ("kind", "options"), [("ddp", {}), ("fsdp", {}), ("fsdp", {"save_distributed_checkpoint": False})]
)
def test_lightnings_own_checkpoints_resume_and_last_is_replaced(run, tmp_path, kind, options):
    unbroken = run(2, lambda lit: lit.fit("stock-ddp", 3))[0]
    run(2, lambda lit: lit.fit(f"stock-{kind}", 1, lit.keeper(), options=options))
    assert run(3, lambda lit: lit.fit("fsdp", 3, resume="run/last.ckpt"))[0] == close(unbroken[4:])

    def switch(lit):
        lines = lit.warnings()
        return lit.fit("ddp", 2, lit.keeper(), resume="last"), lines

    losses, lines = run(2, switch)[0]
    assert losses == close(unbroken[4:8])
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=0-step=4.ckpt", "epoch=1-step=8.ckpt", "last.ckpt"]
    assert len(lines) == 1 and "epoch=0-step=4.ckpt is not a shardkeep checkpoint" in lines[0]
    assert sk.inspect(tmp_path / "run/last.ckpt").format == "shardkeep"
    assert run(2, lambda lit: lit.fit("ddp", 3, lit.keeper(), resume="last"))[0] == close(unbroken[8:])


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_best_weights_only_and_load_from_checkpoint(run, tmp_path, kind):
    def job(lit, kind, root):
        keeper = lit.keeper(dirpath=root, monitor="loss", save_weights_only=True, save_last=False)
        model, trainer = lit.Model(rate=0.03), lit.trainer(kind, keeper, max_epochs=2, limit_val_batches=4)
        trainer.fit(model, lit.loader(), lit.loader())
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        return keeper.best_model_path, trainer.test(model, lit.loader(), "best", verbose=False)[0]["loss"]

    (path, loss), (stock_path, stock_loss) = run(2, job, kind, "ours")[0], run(2, job, "stock-ddp", "stock")[0]
    assert loss == close(stock_loss)

    def evaluate(lit):
        with pytest.raises(KeyError, match="contains only the model"):
            lit.fit(kind, 3, resume=path)
        trainer = lit.trainer(kind, limit_val_batches=4)
        return trainer.validate(lit.Model(seed=5), lit.loader(), path, verbose=False)[0]["loss"]

    assert run(3, evaluate)[0] == close(stock_loss)

    def export(lit):
        torch.save(sk.read(path), "model.ckpt")
        ours, stock = map(lit.Model.load_from_checkpoint, ("model.ckpt", stock_path))
        assert ours.hparams == stock.hparams == {"seed": 0, "rate": 0.03}
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())

    run(1, export)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_hooks_edit_the_checkpoint_and_sharded_tensors_stay_sharded(run, tmp_path, kind):
    def save(lit):
        class Saver(lit.Model):
            def on_save_checkpoint(self, checkpoint):
                weights = checkpoint["state_dict"]
                checkpoint["average"] = {name: 2 * each for name, each in weights.items()}
                checkpoint["note"] = argparse.Namespace(size=3)
                weights["old.bias"] = weights.pop("net.0.bias")
                del weights["net.2.bias"]

        model = Saver()
        lit.fit(kind, 1, lit.keeper(), model=model)
        return lit.whole(model)

    saved = run(2, save)[0]

    def load(lit):
        class Loader(lit.Model):
            def on_load_checkpoint(self, checkpoint):
                weights = checkpoint["state_dict"]
                weights["net.0.bias"] = weights.pop("old.bias")
                del weights["net.2.weight"]
                average = checkpoint["average"]["net.0.weight"]
                moment = checkpoint["optimizer_states"][0]["state"]["net.0.weight"]["exp_avg"]
                assert all(isinstance(each, DTensor) for each in (average, moment, weights["net.0.weight"]))
                assert torch.equal(average.full_tensor(), 2 * saved["net.0.weight"])
                assert checkpoint["note"].size == 3

        with pytest.raises(RuntimeError, match='Missing key.*"net.2.bias"'):
            lit.fit("fsdp", 1, resume="run/last.ckpt", model=lit.Model())
        for cls, restored in ((Loader, ["net.0.weight", "net.0.bias"]), (lit.Model, ["net.0.weight", "net.2.weight"])):
            model = cls(seed=9)
            model.strict_loading, initial = False, lit.whole(model)
            lit.fit("fsdp", 1, resume="run/last.ckpt", model=model)
            torch.testing.assert_close(lit.whole(model), initial | {k: saved[k] for k in restored}, rtol=0, atol=0)

    run(3, load)


def test_several_optimizers_with_zero_and_parameters_in_another_order(run):
    def job(lit, kind, epochs, resume, order):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        class Two(lit.Model):
            automatic_optimization = False

            def training_step(self, batch):
                self.manual_backward(super().training_step(batch))
                for optimizer in self.optimizers():
                    optimizer.step()
                    optimizer.zero_grad()

            def configure_optimizers(self):
                first, second = (list(self.net[layer].parameters())[::order] for layer in (0, 2))
                if kind.endswith("ddp"):
                    return ZeroRedundancyOptimizer(first, torch.optim.Adam, lr=0.05), torch.optim.SGD(second, 0.1, 0.9)
                return torch.optim.Adam(first, 0.05), torch.optim.SGD(second, 0.1, 0.9)

        keepers = [lit.keeper()] if epochs == 1 else []
        return lit.fit(kind, epochs, *keepers, resume=resume, model=Two(seed=3 if resume else 0))

    unbroken = run(2, job, "stock-ddp", 2, None, 1)[0]
    run(2, job, "ddp", 1, None, 1)
    for size, kind in [(3, "fsdp"), (2, "ddp")]:
        assert run(size, job, kind, 2, "run/last.ckpt", -1)[0] == close(unbroken[4:])


def test_regrouped_parameters_are_refused(run):
    def job(lit, layers, resume):
        class Grouped(lit.Model):
            def configure_optimizers(self):
                return torch.optim.Adam([{"params": self.net[layer].parameters()} for layer in layers])

        lit.fit("ddp", 1, lit.keeper(), resume=resume, model=Grouped())

    def resume(lit):
        with pytest.raises(sk.StateError, match="'net.2.weight', 'net.2.bias' in another group"):
            job(lit, (0, 2), "last")

    run(1, job, (2, 0), None)
    run(1, resume)


def test_state_that_differs_by_rank(run, tmp_path):
    def job(lit, epochs, resume=None, **options):
        class Counter(lit.L.Callback):
            seen = None

            def state_dict(self):
                return {"seen": torch.tensor(10 + dist.get_rank())}

            def load_state_dict(self, state):
                self.seen = int(state["seen"])

        class Data(lit.L.LightningDataModule):
            shard = None

            def train_dataloader(self):
                return lit.loader()

            def state_dict(self):
                return {"shard": f"file-{dist.get_rank()}"}

            def load_state_dict(self, state):
                self.shard = state["shard"]

        model, counter, data, lines = lit.Model(), Counter(), Data(), lit.warnings()
        model.register_buffer("own", torch.tensor(0))
        model.on_train_epoch_end = lambda: model.own.fill_(20 + dist.get_rank())
        keeper = lit.keeper(monitor="own_loss", filename="{own_loss:.3f}")
        trainer = lit.trainer(
            "ddp",
            counter,
            keeper,
            max_epochs=epochs,
            max_time={"hours": 1},
            options=options | {"broadcast_buffers": False},
        )
        trainer.fit(model, data, ckpt_path=resume)
        return counter.seen, data.shard, int(model.own), float(keeper.best_model_score), lines

    scores = [result[3] for result in run(2, job, 1)]
    assert scores[0] != scores[1]
    assert sorted(os.listdir(tmp_path / "run")) == ["last.ckpt", f"own_loss={scores[0]:.3f}.ckpt"]
    assert run(2, job, 1, "last") == [(10 + rank, f"file-{rank}", 20 + rank, scores[rank], []) for rank in (0, 1)]

    def refused(lit):
        with pytest.raises(sk.StateError, match="(?s)Counter' differs by rank.*Data' differs by rank.*per_rank="):
            job(lit, 1, "last")

    run(3, refused)
    per_rank = {"callbacks/*Counter": lambda saved: {"seen": sum(each["seen"] for each in saved)}, "*Data": "keep"}
    results = run(3, lambda lit: job(lit, 1, "last", per_rank=per_rank))
    assert [result[:4] for result in results] == [(21, None, 20, scores[0])] * 3
    assert "These buffers differed by rank" in results[0][4][0]


def test_a_ranks_own_scores_and_hyper_parameters_do_not_stop_a_resume(run, tmp_path):
    def job(lit, kind, epochs, resume=None):
        class Plateau(lit.Model):
            def configure_optimizers(self):
                optimizer = torch.optim.AdamW(self.parameters(), 0.05)
                self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
                return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.plateau, "monitor": "own_loss"}}

        model = Plateau()
        model.hparams["local_rank"] = dist.get_rank()
        lit.fit(kind, epochs, *[lit.keeper()] * (epochs == 2), resume=resume, model=model)
        return model.plateau.best

    scores = run(2, job, "ddp", 1)
    run(2, job, "ddp", 2)  # Lightning saves an epoch before the scheduler has seen its score
    assert scores[0] != scores[1] and run(2, job, "ddp", 2, "last") == scores
    assert run(3, job, "fsdp", 2, "last") == [scores[0]] * 3
    saved = sk.read(tmp_path / "run/last.ckpt", keys="hyper_parameters")
    assert saved == {"hyper_parameters": {"seed": 0, "rate": 0.05, "local_rank": 0}}


def test_a_stateful_loader_resumes_mid_epoch_and_is_loud_at_another_size(run):
    def job(lit, kind, steps, resume=None, **options):
        from torchdata.stateful_dataloader import StatefulDataLoader

        model, keepers = lit.Model(seed=2 if resume else 0), [lit.keeper(every_n_train_steps=2)] * (steps == 2)
        trainer = lit.trainer(kind, *keepers, max_steps=steps, options=options)
        trainer.fit(model, lit.loader(cls=StatefulDataLoader), ckpt_path=resume)
        return model.losses

    unbroken = run(2, job, "stock-ddp", 6)[0]
    run(2, job, "ddp", 2)
    assert run(2, job, "ddp", 6, "run/last.ckpt")[0] == unbroken[2:]

    def elsewhere(lit):
        with pytest.raises(sk.StateError, match="combined_loader' differs by rank"):
            job(lit, "ddp", 6, "run/last.ckpt")
        assert lit.trainer("ddp").test(lit.Model(), lit.loader(), "run/last.ckpt", verbose=False)
        assert len(job(lit, "ddp", 6, "run/last.ckpt", per_rank="keep")) == 4

    run(3, elsewhere)


def test_weight_averaging_and_the_scaler_resume_as_with_stock(run):
    def job(lit, kind, epochs, resume=None):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
        precision = lit.L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        model, keepers = lit.Model(seed=2 if resume else 0), [lit.keeper()] * (epochs == 1)
        options = {"precision_plugin": precision}
        lit.fit(kind, epochs, lit.callbacks.WeightAveraging(), *keepers, resume=resume, model=model, options=options)
        return lit.whole(model), scaler.get_scale()

    weights, scale = run(2, job, "stock-ddp", 2)[0]
    run(2, job, "ddp", 1)
    resumed = run(2, job, "ddp", 2, "run/last.ckpt")[0]
    torch.testing.assert_close(resumed[0], weights, rtol=0, atol=0)
    assert resumed[1] == scale == 16


def test_hyper_parameters_that_are_code_are_left_out_with_a_warning(run, tmp_path):
    def job(lit):
        from lightning.pytorch.utilities import AttributeDict

        model, lines = lit.Model(), lit.warnings()
        model.hparams.update(activation=torch.nn.Tanh, args=argparse.Namespace(n=1), more=AttributeDict(sizes=(1, 2)))
        lit.fit("ddp", 1, lit.keeper(save_top_k=0), model=model)
        return lines

    (line,), others = run(2, job)
    assert "not saved: 'activation'." in line and not others
    saved = sk.read(tmp_path / "run/last.ckpt")["hyper_parameters"]
    assert saved == {"seed": 0, "rate": 0.05, "args": argparse.Namespace(n=1), "more": {"sizes": (1, 2)}}


def test_compiled_parts_load_into_plain_ones_and_back(run):
    def job(lit, compiled, epochs, resume):
        model = lit.Model(seed=epochs - 1)
        model.net = torch.compile(model.net, backend="eager") if compiled else model.net
        return lit.fit("ddp", epochs, lit.keeper(), resume=resume, model=model)

    unbroken = run(1, lambda lit: lit.fit("stock-ddp", 3))[0]
    losses = [run(1, job, epochs != 2, epochs, "last" if epochs > 1 else None)[0] for epochs in (1, 2, 3)]
    assert [loss for each in losses for loss in each] == close(unbroken)


def test_errors_name_what_is_wrong(run):
    def job(lit):
        with pytest.raises(sk.NotFoundError, match="No checkpoint at .*nowhere.ckpt"):
            lit.fit("ddp", 1, resume="nowhere.ckpt")
        sk.save({"model": lit.network()}, "other")
        with pytest.raises(sk.StateError, match="other was not saved by a Trainer"):
            lit.fit("ddp", 1, resume="other")
        model = lit.Model()
        model.on_save_checkpoint = lambda checkpoint: checkpoint.update(extra={"function": len})
        with pytest.raises(sk.StateError, match="'extra/function' is a builtins"):
            lit.fit("fsdp", 1, lit.keeper(), model=model)
        for option in ({"per_rank": "last"}, {"replicas": 0}, {"save_distributed_checkpoint": False}):
            with pytest.raises(sk.CheckpointError, match=next(iter(option))):
                lit.trainer("fsdp", options=option)

    run(2, job)


def test_the_learning_rate_finder_puts_the_weights_back(run, tmp_path):
    def job(lit):
        model = lit.Model()
        model.lr, before = 0.1, lit.whole(model)
        tuner = lit.L.pytorch.tuner.Tuner(lit.trainer("ddp", max_epochs=1))
        tuner.lr_find(model, lit.loader(), num_training=4, update_attr=False)
        assert len(model.losses) == 4
        torch.testing.assert_close(lit.whole(model), before, rtol=0, atol=0)

    run(2, job)
    assert not os.listdir(tmp_path)

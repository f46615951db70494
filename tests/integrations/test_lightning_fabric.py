"""The real Fabric saves and loads. Stock Fabric, in an unbroken run, is the reference."""

import pytest
import torch
import torch.distributed as dist
from lightning_jobs import run, server  # noqa: F401

import shardkeep as sk

# ruff: noqa: F811


def first_epoch(lit, kind, options=None):
    fabric_run = lit.FabricRun(kind, **options or {})
    fabric_run.train(1)
    fabric_run.fabric.save("ckpt", fabric_run.state | {"note": "first"})
    return lit.whole(fabric_run.model)


def resumed(lit, kind):
    fabric_run = lit.FabricRun(kind, seed=5)
    assert fabric_run.fabric.load("ckpt", fabric_run.state) == {"note": "first"}
    return fabric_run.train(2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ddp", {}),
        ("fsdp", {}),
        ("tp", {}),
        ("stock-ddp", {}),
        ("stock-fsdp", {}),
        ("stock-fsdp", {"save_distributed_checkpoint": False}),
    ],
)
def test_a_resumed_run_has_the_losses_of_an_unbroken_one(run, tmp_path, kind, options):
    unbroken = run(2, lambda lit: lit.FabricRun(f"stock-{kind.removeprefix('stock-')}").train(2))[0]
    run(2, first_epoch, kind, options)
    if not kind.startswith("stock-"):
        assert sk.inspect(tmp_path / "ckpt").entries["model/0.weight"].shards == (1 if kind == "ddp" else 2)
        assert run(2, resumed, kind)[0] == unbroken[4:]
    for size, other in [(3, "fsdp"), (1, "ddp")]:
        assert run(size, resumed, other)[0] == pytest.approx(unbroken[4:], rel=1e-4), other


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_remainder_and_a_load_with_no_state(run, kind):
    unbroken = run(2, lambda lit: lit.FabricRun("stock-ddp").train(2))[0]
    weights = run(2, first_epoch, "fsdp")[0]

    def job(lit):
        fabric_run = lit.FabricRun(kind, seed=5)
        remainder = fabric_run.fabric.load("ckpt", {"model": fabric_run.model})
        assert set(remainder) == {"scheduler", "epoch", "note"} | ({"optimizer"} if kind == "ddp" else set())
        everything = fabric_run.fabric.load("ckpt")
        for each in (everything["model"], lit.whole(fabric_run.model)):
            torch.testing.assert_close(each, weights, rtol=0, atol=0)
        if kind == "ddp":
            for key in ("optimizer", "scheduler"):
                fabric_run.state[key].load_state_dict(everything[key])
            assert fabric_run.train(1) == pytest.approx(unbroken[4:], rel=1e-4)

    run(3, job)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_filter_strict_and_load_raw(run, kind):
    def job(lit):
        source, target = lit.FabricRun(kind), lit.FabricRun(kind, seed=5)
        fabric, saved, initial = source.fabric, lit.whole(source.model), lit.whole(target.model)
        fabric.save("ckpt", {"model": source.model}, filter={"model": lambda name, _: name.startswith("0.")})
        state = {"model": target.model, "step": 3}
        with pytest.raises(sk.StateError, match="ckpt lacks 'step'.*strict=False"):
            fabric.load("ckpt", state)
        with pytest.raises(RuntimeError, match='Missing key.*"2.weight"'):
            fabric.load("ckpt", {"model": target.model})
        assert fabric.load("ckpt", state, strict=False) == {} and state["step"] == 3
        expected = initial | {name: saved[name] for name in ("0.weight", "0.bias")}
        torch.testing.assert_close(lit.whole(target.model), expected, rtol=0, atol=0)

        if fabric.is_global_zero:
            torch.save(initial, "raw.pt")
        sk.save(source.model, "raw")
        for path, expected in (("raw.pt", initial), ("raw", saved)):
            fabric.load_raw(path, target.model)
            torch.testing.assert_close(lit.whole(target.model), expected, rtol=0, atol=0)

    run(2, job)


def test_two_models_with_equal_names_and_one_optimizer(run):
    def job(lit, kind, saves):
        fabric = lit.FabricRun(kind).fabric
        models = {name: fabric.setup_module(lit.network(seed + saves)) for seed, name in enumerate("ab")}
        order = "ab" if saves else "ba"
        optimizer = torch.optim.Adam([p for name in order for p in models[name].parameters()], 0.1)
        state = {**models, "optimizer": fabric.setup_optimizers(optimizer)}

        def step():
            fabric.backward(sum(model(torch.ones(5)).square().sum() for model in models.values()))
            optimizer.step()
            optimizer.zero_grad()

        if saves:
            step()
            fabric.save("ckpt", state)
        else:
            fabric.load("ckpt", state)
        step()
        return {name: lit.whole(model) for name, model in models.items()}

    torch.testing.assert_close(run(2, job, "ddp", True)[0], run(3, job, "fsdp", False)[0])


def test_an_optimizer_inside_a_list(run):
    def job(lit, kind, saves):
        fabric_run = lit.FabricRun(kind, seed=int(not saves))
        state = {"model": fabric_run.model, "all": [fabric_run.optimizer, fabric_run.scheduler]}
        if saves:
            fabric_run.train(1)
            fabric_run.fabric.save("ckpt", state)
        else:
            fabric_run.fabric.load("ckpt", state)
        return fabric_run.train(2)[:4]

    assert run(2, job, "fsdp", True)[0] == pytest.approx(run(1, job, "ddp", False)[0], rel=1e-4)


def test_state_that_differs_by_rank(run):
    def state_of(lit, fabric, value):
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader = fabric.setup_dataloaders(lit.loader(cls=StatefulDataLoader), use_distributed_sampler=False)
        return {"loader": loader, "best": torch.tensor(value), "more": {"rng": sk.RNG(), "own": sk.PerRank(value)}}

    def save(lit):
        fabric = lit.FabricRun("ddp", seed=dist.get_rank()).fabric
        state = state_of(lit, fabric, dist.get_rank()) | {"step": 1}
        batches = iter(state["loader"])
        next(batches)
        fabric.save("ckpt", state)
        return dist.get_rank(), dist.get_rank(), torch.rand(1).item(), next(batches)[0].tolist()

    def load(lit):
        fabric = lit.FabricRun("ddp", seed=9).fabric
        fabric.load("ckpt", state := state_of(lit, fabric, -1))
        drawn = torch.rand(1).item()
        return int(state["best"]), state["more"]["own"].value, drawn, next(iter(state["loader"]))[0].tolist()

    assert run(2, save) == run(2, load)

    def elsewhere(lit):
        with pytest.raises(sk.StateError, match="(?s)'loader' differs by rank.*'best' differs by rank"):
            load(lit)
        state = {"step": 0}
        assert not {"loader", "best"} & lit.FabricRun("ddp").fabric.load("ckpt", state).keys() and state["step"] == 1
        state = {"best": None}
        lit.FabricRun("ddp", per_rank={"best": max, "*": "keep"}).fabric.load("ckpt", state)
        assert state["best"] == 1

    run(3, elsewhere)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_fabrics_wrappers_go_into_a_plain_save_and_load(run, tmp_path, kind):
    unbroken = run(2, lambda lit: lit.FabricRun("stock-ddp").train(2))[0]

    def job(lit, resumes):
        fabric_run = lit.FabricRun(f"stock-{kind}", seed=int(resumes))
        if resumes:
            sk.load(fabric_run.state, "wrapped")
            return fabric_run.train(2)
        fabric_run.train(1)
        sk.save(fabric_run.state, "wrapped")
        sk.save(fabric_run.state | {"model": torch.compile(fabric_run.model)}, "compiled")
        sk.save(
            fabric_run.state | {"model": fabric_run.model.module, "optimizer": fabric_run.optimizer.optimizer}, "bare"
        )

    run(2, job, False)
    assert sk.diff(tmp_path / "wrapped", tmp_path / "bare").ok and sk.diff(tmp_path / "compiled", tmp_path / "bare").ok
    assert run(3, job, True)[0] == pytest.approx(unbroken[4:], rel=1e-4)


@pytest.mark.parametrize("library", ["accelerate", "lightning", "fabric"])
def test_a_wrapped_optimizer_is_treated_as_the_one_inside(run, library):
    def job(lit):
        def build(order, cls=torch.optim.Adam):
            model = lit.network().bfloat16()
            optimizer = cls([{"params": model[layer].parameters(), "lr": 0.1 + layer} for layer in order])
            return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}

        def wrapped(state):
            if library == "accelerate":
                import accelerate

                prepared = accelerate.Accelerator(cpu=True).prepare(state["optimizer"], state["scheduler"])
                return state | dict(zip(("optimizer", "scheduler"), prepared, strict=True))
            if library == "lightning":
                return state | {"optimizer": lit.L.pytorch.core.optimizer.LightningOptimizer(state["optimizer"])}
            return state | {"optimizer": lit.FabricRun("stock-ddp").fabric.setup_optimizers(state["optimizer"])}

        source, target = build((0, 2)), build((0, 2))
        state = wrapped(source)
        moment = torch.rand(8)  # float32 beside a bfloat16 parameter, which torch's load_state_dict would round
        source["optimizer"].state[source["model"][0].bias] = {"step": torch.tensor(1.0), "exp_avg": moment}
        source["optimizer"].param_groups[1]["lr"] = 0.5
        sk.save(state, "ckpt")
        state = wrapped(target)
        wrapper = state["optimizer"]
        sk.load(state, "ckpt")
        assert state["optimizer"] is wrapper and target["optimizer"].param_groups[1]["lr"] == 0.5
        torch.testing.assert_close(
            target["optimizer"].state[target["model"][0].bias]["exp_avg"], moment, rtol=0, atol=0
        )
        with pytest.raises(sk.StateError, match="scheduler holds its rates by position"):
            sk.load(wrapped(build((2, 0))), "ckpt")
        with pytest.raises(sk.StateError, match="Adam and not Adamax"):
            sk.load(wrapped(build((0, 2), torch.optim.Adamax)), "ckpt")

    run(1, job)

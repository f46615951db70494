"""Optimizer state goes by parameter name into a fresh optimizer, and the next updates are an unbroken run's."""

import copy
from functools import partial

import models
import pytest
import torch
from models import Net, assert_equal, read_snapshot
from ranks import run_ranks
from torch import nn, optim
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, OneCycleLR, ReduceLROnPlateau, SequentialLR

import shardkeep as sk


def muon(parameters):
    return optim.Muon([parameter for parameter in parameters if parameter.ndim == 2], lr=0.02)


SHARDABLE = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9),
    "adamw foreach": partial(optim.AdamW, lr=0.01, foreach=True, amsgrad=True),
    "adamw fused": partial(optim.AdamW, lr=0.01, fused=True),
    "adafactor": partial(optim.Adafactor, lr=0.01),
}
if torch.__version__ >= "2.9":
    SHARDABLE["muon"] = muon
OPTIMIZERS = SHARDABLE | {
    name: getattr(optim, name) for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RMSprop", "Rprop")
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fresh_optimizer_goes_on_bit_for_bit(name, tmp_path):
    unbroken = models.plain(Net(0), OPTIMIZERS[name]).train(range(3))
    sk.save(unbroken.state(), tmp_path)
    run = models.plain(Net(1), OPTIMIZERS[name])
    run.optimizer.register_step_pre_hook(lambda *_: steps.append(None))
    steps = []
    sk.load(run.state(), tmp_path)
    assert not steps
    assert_equal(run.snapshot(), unbroken.snapshot())
    assert_equal(run.train(range(3, 6)).snapshot(), unbroken.train(range(3, 6)).snapshot())


@pytest.fixture(scope="module")
def resharded(tmp_path_factory):
    """For each optimizer: a step in one process, one under FSDP2 on 2 ranks, and one on 3."""
    root = tmp_path_factory.mktemp("optimizers")

    def job(rank, step):
        seen = {}
        for name, make in SHARDABLE.items():
            run = models.fsdp2(Net(1), make)
            sk.load(run.state(), root / f"{name}-{step}")
            seen[name] = run.snapshot()
            if name != "adafactor":  # torch 2.13 cannot step it on sharded DTensors, so its state is only passed on
                run.train([step])
            sk.save(run.state(), root / f"{name}-{step + 1}")
        return seen

    for name, make in SHARDABLE.items():
        sk.save(models.plain(Net(0), make).train([0]).state(), root / f"{name}-1")
    return root, {1: run_ranks(2, job, 1)[-1], 2: run_ranks(3, job, 2)[-1]}


@pytest.mark.parametrize("name", SHARDABLE)
def test_state_reshards_under_fsdp2(resharded, name):
    root, loaded = resharded
    for step, seen in loaded.items():
        assert_equal(seen[name], read_snapshot(root / f"{name}-{step}"))
    if name != "muon":  # it sums in bfloat16, in an order that depends on the layout: see the next test
        expected = models.plain(Net(0), SHARDABLE[name]).train(range(1 if name == "adafactor" else 3)).snapshot()
        models.assert_close(read_snapshot(root / f"{name}-3"), expected)


@pytest.mark.since(torch="2.9")
def test_muon_under_fsdp2_goes_on_bit_for_bit(tmp_path):
    def job(rank):
        unbroken, run = models.fsdp2(Net(0), muon).train([0]), models.fsdp2(Net(1), muon)
        sk.save(unbroken.state(), tmp_path)
        sk.load(run.state(), tmp_path)
        assert_equal(run.train([1]).snapshot(), unbroken.train([1]).snapshot())

    run_ranks(2, job)


def test_saving_a_new_optimizer_changes_nothing(tmp_path):
    saved, untouched = models.plain(Net(0)), models.plain(Net(0))
    sk.save(saved.state(), tmp_path)
    assert not saved.optimizer.state
    assert_equal(saved.train([0]).snapshot(), untouched.train([0]).snapshot())


def test_state_that_was_not_saved_is_cleared(tmp_path):
    sk.save(models.plain(Net(0)).state(), tmp_path)
    run = models.plain(Net(1)).train([7])
    sk.load(run.state(), tmp_path)
    assert_equal(run.train([0]).snapshot(), models.plain(Net(0)).train([0]).snapshot())


def test_foreach_state_loads_into_a_fused_optimizer(tmp_path):
    unbroken = models.plain(Net(0), partial(optim.AdamW, lr=0.03, foreach=True)).train([0])
    sk.save(unbroken.state(), tmp_path)
    run = models.plain(Net(1), partial(optim.AdamW, fused=True))
    sk.load(run.state(), tmp_path)
    assert (run.optimizer.param_groups[0]["fused"], run.optimizer.param_groups[0]["foreach"]) == (True, None)
    models.assert_close(run.train([1]).snapshot(), unbroken.train([1]).snapshot())


def test_state_of_another_kind_of_optimizer_is_refused(tmp_path):
    sk.save(models.plain(Net(0), SHARDABLE["sgd"]).train([0]).state(), tmp_path)
    run = models.plain(Net(1))
    with pytest.raises(sk.CheckpointError, match="'optimizer'.*another kind of optimizer") as caught:
        sk.load(run.state(), tmp_path)
    assert not caught.value.target_modified
    sk.load(run.state(), tmp_path, allow_missing="optimizer/groups")
    assert run.optimizer.param_groups[0]["lr"] == 0.1


def test_scalar_and_frozen_parameters(tmp_path):
    def build(value):
        model = nn.ParameterDict({name: torch.tensor(value, dtype=torch.float64) for name in ("used", "unused")})
        return models.Run(model, optim.NAdam(model.parameters()))

    def step(run):
        run.model["used"].grad = run.model["used"].detach() * 2
        run.optimizer.step()
        return run.snapshot()

    unbroken, run = build(1.0), build(2.0)
    step(unbroken)
    sk.save(unbroken.state(), tmp_path)
    sk.load(run.state(), tmp_path)
    assert_equal(step(run), step(unbroken))


def test_float32_state_beside_bfloat16_weights_is_not_narrowed(tmp_path):
    saved, run = (models.plain(nn.Linear(3, 3, bias=False).bfloat16()) for _ in range(2))
    saved.optimizer.state[saved.model.weight] = {"exp_avg": torch.rand(3, 3)}
    sk.save(saved.state(), tmp_path)
    sk.load(run.state(), tmp_path)
    assert_equal(run.snapshot(), saved.snapshot())


def test_a_rate_that_is_a_tensor_is_filled_in_place(tmp_path):
    sk.save(models.plain(Net(0), partial(optim.AdamW, lr=torch.tensor(0.5))).state(), tmp_path)
    rate = torch.tensor(0.25)
    run = models.plain(Net(1), partial(optim.AdamW, lr=rate))
    sk.load(run.state(), tmp_path)
    assert run.optimizer.param_groups[0]["lr"] is rate and rate == 0.5


def test_an_optimizer_needs_its_parameters_in_the_state(tmp_path):
    with pytest.raises(sk.CheckpointError, match="'optimizer'.*in no module"):
        sk.save({"optimizer": models.plain(Net(0)).optimizer}, tmp_path)


def test_an_option_may_be_absent_but_not_a_weight(tmp_path, caplog):
    saved, run = models.plain(Net(0)).train([0]), models.plain(Net(1))
    del saved.optimizer.param_groups[0]["amsgrad"]
    sk.save(saved.state(), tmp_path)
    assert [key.rpartition("/")[2] for key in sk.load(run.state(), tmp_path).missing] == ["amsgrad"]
    assert run.optimizer.param_groups[0]["amsgrad"] is False and "amsgrad" in caplog.text

    net = Net(1)
    net.extra = nn.Linear(2, 2, bias=False)
    run = models.plain(net)
    with pytest.raises(sk.CheckpointError, match="model/extra.weight"):
        sk.load(run.state(), tmp_path)
    sk.load(run.state(), tmp_path, allow_missing="model/extra.*")
    assert_equal(run.snapshot(), saved.snapshot() | {"extra.weight": net.extra.weight})


def test_renamed_weights_keep_their_state(tmp_path):
    saved = models.plain(Net(0)).train([0])
    sk.save(saved.state(), tmp_path)
    net = Net(1)
    net.output = net.head
    del net.head
    run = models.plain(net)
    sk.load(run.state(), tmp_path, rename={"model/head": "model/output"})
    assert_equal(run.snapshot(), {name.replace("head", "output"): value for name, value in saved.snapshot().items()})


def grouped(parameters, order=1):
    parameters = list(parameters)[::order]
    groups = [
        {"params": [each for each in parameters if each.ndim > 1], "lr": 0.02},
        {"params": [each for each in parameters if each.ndim == 1], "lr": 0.05, "weight_decay": 0.0},
    ]
    return optim.AdamW(groups[::order])


def test_groups_and_parameters_in_another_order(tmp_path):
    unbroken = models.plain(Net(0), grouped).train([0])
    sk.save(unbroken.state(), tmp_path)
    run = models.plain(Net(1), partial(grouped, order=-1))
    for group in run.optimizer.param_groups:
        group["lr"] = 1.0
    sk.load(run.state(), tmp_path)
    assert_equal(run.train([1]).snapshot(), unbroken.train([1]).snapshot())


def test_groups_with_different_options_are_not_merged(tmp_path):
    sk.save(models.plain(Net(0), grouped).state(), tmp_path)
    with pytest.raises(sk.CheckpointError, match="saved in groups with different options"):
        sk.load(models.plain(Net(1)).state(), tmp_path)


def test_chunks_with_different_options_are_not_merged(tmp_path):
    net = Net(0)
    chunks = [optim.AdamW(layer.parameters(), lr=0.1 * number) for number, layer in enumerate(net.children(), 1)]
    sk.save({"model": net, "optimizer": sk.Parts(chunks)}, tmp_path)
    with pytest.raises(sk.CheckpointError, match="saved in groups with different options"):
        sk.load(models.plain(Net(1)).state(), tmp_path)


SCHEDULERS = {
    "lambda": lambda optimizer: LambdaLR(optimizer, lambda step: (step + 1) / 10),
    "one cycle": lambda optimizer: OneCycleLR(optimizer, [0.1, 0.2], total_steps=12),
    "plateau": lambda optimizer: ReduceLROnPlateau(optimizer, patience=2),
    "sequential": lambda optimizer: SequentialLR(
        optimizer, [LinearLR(optimizer, 0.1, total_iters=3), CosineAnnealingLR(optimizer, 8)], [3]
    ),
}


class Scheduled:
    def __init__(self, run, name):
        self.run, self.scheduler = run, SCHEDULERS[name](run.optimizer)
        self.state = run.state() | {"scheduler": self.scheduler}

    def train(self, steps):
        rates = []
        for step in steps:
            rates.append([group["lr"] for group in self.run.optimizer.param_groups])
            self.run.train([step])
            self.scheduler.step(*[1.0] * isinstance(self.scheduler, ReduceLROnPlateau))
        return rates, self.run.snapshot()


@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler_goes_on(name, tmp_path):
    unbroken, resumed = (Scheduled(models.plain(Net(seed), grouped), name) for seed in range(2))
    unbroken.train(range(5))
    sk.save(unbroken.state, tmp_path)
    sk.load(resumed.state, tmp_path)
    assert_equal(resumed.train(range(5, 10)), unbroken.train(range(5, 10)))


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_needs_the_groups_in_their_saved_order(name, tmp_path):
    sk.save(Scheduled(models.plain(Net(0), grouped), name).state, tmp_path)
    with pytest.raises(sk.CheckpointError, match="saved order"):
        sk.load(Scheduled(models.plain(Net(1), partial(grouped, order=-1)), name).state, tmp_path)


def test_schedulers_of_pipeline_chunks(tmp_path):
    unbroken = Scheduled(models.plain(Net(0)), "lambda")
    unbroken.train(range(3))
    sk.save(unbroken.state, tmp_path)
    net = Net(1)
    optimizers = [models.adamw(layer.parameters()) for layer in net.children()]
    schedulers = [SCHEDULERS["lambda"](optimizer) for optimizer in optimizers]
    sk.load({"model": net, "optimizer": sk.Parts(optimizers), "scheduler": sk.Parts(schedulers)}, tmp_path)
    assert [each.state_dict() for each in schedulers] == [unbroken.scheduler.state_dict()] * 5
    assert [each.param_groups[0]["lr"] for each in optimizers] == unbroken.scheduler.get_last_lr() * 5


@pytest.mark.parametrize("build", [models.ddp, models.zero])
def test_a_second_save_holds_the_rate_of_its_own_step(build, tmp_path):
    def job(rank):
        first, resumed = (Scheduled(build(Net(seed)), "lambda") for seed in range(2))
        for steps in (range(2), range(2, 5)):
            first.train(steps)
            sk.save(first.state, tmp_path, overwrite=True)
        sk.load(resumed.state, tmp_path)
        return resumed.train(range(5, 10))

    unbroken = Scheduled(models.plain(Net(0)), "lambda")
    unbroken.train(range(5))
    rates, expected = unbroken.train(range(5, 10))
    results = run_ranks(2, job)
    assert [each for each, _ in results] == [rates, rates]
    models.assert_close(models.joined(snapshot for _, snapshot in results), expected)


class Counting(optim.SGD):
    """Has state of its own beside torch's."""

    calls = 0

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        state = copy.copy(state)
        self.calls = state.pop("calls")
        super().load_state_dict(state)


def test_an_optimizer_with_its_own_state_dict(tmp_path):
    unbroken, run = (models.plain(Net(seed), partial(Counting, momentum=0.9)) for seed in range(2))
    unbroken.train([0]).optimizer.calls = 7
    sk.save(unbroken.state(), tmp_path)
    sk.load(run.state(), tmp_path)
    assert run.optimizer.calls == 7
    assert_equal(run.train([1]).snapshot(), unbroken.train([1]).snapshot())


def test_lbfgs_keeps_its_history(tmp_path):
    def step(run):
        def loss():
            run.backward(0)
            tokens, labels = models.batch(0)
            return nn.functional.cross_entropy(run.model(tokens), labels)

        run.optimizer.step(loss)
        return run.model.state_dict()

    unbroken, run = (models.plain(Net(seed), partial(optim.LBFGS, lr=0.1, max_iter=3)) for seed in range(2))
    step(unbroken)
    sk.save(unbroken.state(), tmp_path)
    sk.load(run.state(), tmp_path)
    assert_equal(step(run), step(unbroken))


@pytest.mark.parametrize("names", ["Adam RAdam", "AdamW NAdam", "Adamax Adam", "RMSprop Adadelta"])
def test_optimizers_with_like_options_are_told_apart(names, tmp_path):
    model = nn.Linear(2, 2)
    saved, other = (getattr(optim, name) for name in names.split())
    sk.save({"model": model, "optimizer": saved(model.parameters(), lr=0.25)}, tmp_path)
    with pytest.raises(sk.CheckpointError, match=f"another kind of optimizer, .* and not {other.__name__}"):
        sk.load({"model": model, "optimizer": other(model.parameters())}, tmp_path)
    extended = type("Extended", (saved,), {})(model.parameters())
    sk.load({"model": model, "optimizer": extended}, tmp_path)
    assert extended.param_groups[0]["lr"] == 0.25


def test_an_optimizer_with_a_load_hook_is_not_narrowed(tmp_path):
    model = nn.Linear(2, 2).bfloat16()
    saved, fresh = optim.SGD(model.parameters()), optim.SGD(model.parameters())
    saved.state[model.weight] = {"master": torch.full((2, 2), 1.001), "codes": torch.tensor([1, 2], dtype=torch.uint8)}
    saved.state[model.bias] = {"master": torch.zeros(2)}
    fresh.register_load_state_dict_post_hook(lambda optimizer: None)
    sk.save({"model": model, "optimizer": saved}, tmp_path)
    sk.load({"model": model, "optimizer": fresh}, tmp_path)
    assert_equal(fresh.state_dict()["state"], saved.state_dict()["state"])


def test_state_that_belongs_to_no_parameter_loads_into_a_fresh_optimizer(tmp_path):
    model = nn.Linear(2, 2)
    saved, fresh = (optim.SGD(model.parameters(), momentum=0.9) for _ in range(2))
    model(torch.ones(2)).sum().backward()
    saved.step()
    saved.state["k"] = torch.tensor([3])
    sk.save({"model": model, "optimizer": saved}, tmp_path)
    sk.load({"model": model, "optimizer": fresh}, tmp_path)
    assert_equal(fresh.state_dict(), saved.state_dict())


def test_an_optimizer_whose_state_dict_is_from_before_its_first_step_is_refused(tmp_path):
    run = models.plain(Net(0))
    stale = run.optimizer.state_dict()
    run.optimizer.register_state_dict_post_hook(lambda *_: stale)
    sk.save(run.state(), tmp_path / "fresh")
    with pytest.raises(sk.StateError, match="'optimizer' has state, but its state_dict"):
        sk.save(run.train([0]).state(), tmp_path / "stepped")
    assert not (tmp_path / "stepped").exists()

"""Objects with a `state_dict`: lazy state, lists that grow, loaders, scalers and schedulers."""

import copy
import itertools
import random
from collections import deque

import numpy as np
import pytest
import torch
from ranks import run_ranks
from states import Holder, exact
from torch import nn
from torch.optim import lr_scheduler as lr
from torchdata.stateful_dataloader import StatefulDataLoader

import shardkeep as sk


def ones(*sizes):
    return [torch.full((size,), float(size)) for size in sizes]


GROWN = {
    "lazy dict": (lambda: {"data": {"a": "b"}}, dict),
    "dicts": (lambda: [{"a": 1}, {"b": 2}], list),
    "mixed": (lambda: [{"a.b": (1, {})}, (), {"t": torch.ones(2)}], list),
    "tensors": (lambda: ones(1, 2, 3), lambda: [torch.zeros(1)]),
    "tuple": (lambda: tuple(ones(1, 2)), lambda: (torch.zeros(1),)),
    "longer deque": (lambda: deque(ones(1, 2, 3), 4), lambda: deque([torch.zeros(1)], 2)),
    "none": (lambda: {"mean": np.ones(2), "n": 3}, lambda: None),
    "shorter values": (lambda: [1], lambda: [5, 6]),
}
ONLY_IN_OBJECTS = {
    "shorter tensors": (lambda: ones(1), lambda: ones(1, 2)),
    "emptied": (list, lambda: ones(1)),
    "rows": (lambda: torch.ones(5, 2), lambda: torch.zeros(1, 2)),
    "from nothing": (lambda: torch.ones(5, 2).long(), lambda: torch.empty(0)),
    "reset": (lambda: None, lambda: torch.zeros(2)),
    "other entries": (lambda: {"b": 1}, lambda: {"a": 1, "c": {}}),
}


@pytest.mark.parametrize("case", GROWN)
def test_what_grew_comes_back(tmp_path, case):
    saved, fresh = GROWN[case]
    sk.save({"x": saved()}, tmp_path)
    target = {"x": fresh()}
    assert sk.load(target, tmp_path).skipped == []
    assert exact(target["x"]) == exact(saved())


@pytest.mark.parametrize("case", GROWN | ONLY_IN_OBJECTS)
def test_an_object_gets_the_state_that_it_gave(tmp_path, case):
    saved, fresh = (GROWN | ONLY_IN_OBJECTS)[case]
    sk.save({"a": Holder({"x": saved()}), "lazy": Holder({"x": saved()}), "unset": Holder({"x": saved()})}, tmp_path)
    target = {"a": Holder({"x": fresh()}), "lazy": Holder({}), "unset": Holder(None)}
    sk.load(target, tmp_path)
    assert [exact(holder.state) for holder in target.values()] == [exact({"x": saved()})] * 3


def test_an_object_may_clear_its_own_containers_first(tmp_path):
    class Clearing(Holder):
        def load_state_dict(self, state):
            self.state["seen"].clear()
            self.state["seen"].extend(state["seen"])

    sk.save(Clearing({"seen": ones(1, 2)}), tmp_path)
    target = Clearing({"seen": [torch.zeros(1)]})
    sk.load(target, tmp_path)
    assert exact(target.state) == exact({"seen": ones(1, 2)})


@pytest.mark.parametrize(
    ("other", "message"), [(nn.Linear(2, 4), "has shape"), (nn.Linear(2, 3, bias=False), "'app/model/bias'")]
)
def test_weights_inside_an_object_do_not_grow(tmp_path, other, message):
    sk.save({"app": Holder({"model": nn.Linear(2, 3).state_dict()})}, tmp_path)
    with pytest.raises(sk.StateError, match=message) as caught:
        sk.load({"app": Holder({"model": other.state_dict()})}, tmp_path)
    assert not caught.value.target_modified


def test_errors_of_an_object_name_its_key(tmp_path):
    broken = Holder({"a": 1})
    sk.save({"x": broken}, tmp_path)
    broken.load_state_dict = lambda state: 1 / 0
    with pytest.raises(sk.StateError, match=r"'x' refused.*ZeroDivisionError") as caught:
        sk.load({"x": broken}, tmp_path)
    assert caught.value.target_modified
    broken.state_dict = lambda: 1 / 0
    with pytest.raises(sk.StateError, match="'x' raised ZeroDivisionError"):
        sk.save({"x": broken}, tmp_path, overwrite=True)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, start):
        self.start, self.done = start, None

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        self.done = self.done or []
        while len(self.done) < 20:
            self.done.append(self.start + len(self.done) + 100 * (worker.id if worker else 0))
            yield self.done[-1]

    def state_dict(self):
        return {} if self.done is None else {"done": list(self.done)}

    def load_state_dict(self, state):
        self.done = state.get("done")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_a_loader_goes_on_where_it_was(tmp_path, workers, kind):
    def job(rank):
        def make(seed):
            torch.manual_seed(seed + rank)
            data = Stream(1000 * rank) if kind == "stream" else list(range(40))
            context = "fork" if workers else None
            return StatefulDataLoader(data, 2, kind == "shuffled", num_workers=workers, multiprocessing_context=context)

        loader, fresh = make(0), make(50)
        batches = iter(loader)
        list(itertools.islice(batches, 3 + rank))
        sk.save({"loader": loader}, tmp_path)
        rest = [batch.tolist() for batch in batches]
        sk.load({"loader": fresh}, tmp_path)
        assert len(rest) >= 6 and [batch.tolist() for batch in fresh] == rest

    run_ranks(2, job)


def test_random_state_is_taken_and_restored_after_objects_that_draw(tmp_path):
    class Drawing(Holder):
        def state_dict(self):
            return {"seed": torch.rand(1).item()}

        def load_state_dict(self, state):
            torch.rand(1)

    state = {"rng": sk.RNG(), "loader": Drawing(None)}
    sk.save(state, tmp_path)
    expected = torch.rand(3)
    sk.load(state, tmp_path)
    assert torch.equal(torch.rand(3), expected)


SCHEDULERS = {
    "lambda": lambda o: lr.LambdaLR(o, lambda step: 1 / (1 + step)),
    "multistep": lambda o: lr.MultiStepLR(o, [2, 7]),
    "cosine": lambda o: lr.CosineAnnealingLR(o, 12),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3, 2),
    "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, 3),
    "one cycle": lambda o: lr.OneCycleLR(o, 0.1, 20),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=2),
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o, 0.1), lr.MultiStepLR(o, [4])], [3]),
    "chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
}


def trainer(seed, scheduler="cosine"):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    state = {"scheduler": SCHEDULERS[scheduler](optimizer), "model": model, "optimizer": optimizer, "rng": sk.RNG()}
    return state | {
        "scaler": torch.amp.GradScaler("cpu", growth_interval=3),
        "data": torch.Generator().manual_seed(seed),
    }


def train(state, steps):
    optimizer, scaler, scheduler = state["optimizer"], state["scaler"], state["scheduler"]
    history = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = state["model"](torch.randn(4, 3, generator=state["data"])).sin().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step(*[1.0] * isinstance(scheduler, lr.ReduceLROnPlateau))
        history.append((loss.item(), optimizer.param_groups[0]["lr"], scaler.get_scale()))
    return history


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_training_resumes_as_if_unbroken(tmp_path, scheduler):
    unbroken = train(trainer(0, scheduler), 11)
    state = trainer(0, scheduler)
    train(state, 5)
    sk.save(state, tmp_path)
    fresh = trainer(1, scheduler)
    sk.load(fresh, tmp_path)
    assert train(fresh, 6) == unbroken[5:]


@pytest.mark.parametrize("steps", [0, 2])
def test_saving_changes_nothing(tmp_path, steps):
    state = trainer(0) | {"history": [1, {"a": np.ones(2)}]}
    train(state, steps)

    def snapshot():
        objects = {key: state[key].state_dict() for key in ("model", "optimizer", "scheduler", "scaler")}
        generators = [random.getstate(), np.random.get_state(), torch.get_rng_state(), state["data"].get_state()]
        weights = [(weight._version, weight.data_ptr(), weight.grad) for weight in state["model"].parameters()]
        return exact(copy.deepcopy([objects, generators, weights, state["history"], list(map(id, state.values()))]))

    before = snapshot()
    sk.save(state, tmp_path)
    assert snapshot() == before

"""Sparse tensors, other libraries' containers and objects, and modules that change their keys as they load."""

import collections
import threading
import types

import pytest
import torch
from omegaconf import OmegaConf
from ranks import run_ranks
from subclasses import bits, sharded
from torch import nn

import shardkeep as sk

bnb, galore = pytest.importorskip("bitsandbytes"), pytest.importorskip("galore_torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]


def sparse(layout, count):
    dense = (torch.arange(24.0).view(4, 6) + 1) * (torch.arange(24).view(4, 6) < count)
    return dense.to_sparse(layout=layout, blocksize=(2, 2) if layout in LAYOUTS[3:] else None)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [0, 15])
def test_a_sparse_buffer_comes_back_with_any_number_of_elements(layout, count, tmp_path):
    def module(count):
        (made := nn.Linear(1, 1)).register_buffer("graph", sparse(layout, count))
        return made

    sk.save({"model": module(count), "bare": sparse(layout, count)}, tmp_path / "saved")
    torch.save({"model": module(count).state_dict(), "bare": sparse(layout, count)}, tmp_path / "torch.pt")
    for path in tmp_path / "saved", tmp_path / "torch.pt":
        model, bare = module(3), sparse(layout, 3)
        sk.load({"model": model, "bare": bare}, path)
        for found in model.graph, bare, sk.read(path)["bare"]:
            torch.testing.assert_close(found, sparse(layout, count), rtol=0, atol=0)


def test_a_sparse_tensor_of_another_shape_or_with_wrong_indices_is_refused(tmp_path):
    wrong = torch.sparse_coo_tensor([[0, 9]], [1.0, 2.0], (3,), check_invariants=False)
    sk.save({"wrong": wrong, "right": torch.ones(3).to_sparse()}, tmp_path / "saved")
    with pytest.raises(sk.StateError, match="'wrong' is a sparse tensor whose indices are wrong"):
        sk.read(tmp_path / "saved")
    with pytest.raises(sk.StateError, match=r"'right' has the shape \[3\]"):
        sk.load({"right": torch.ones(4).to_sparse()}, tmp_path / "saved")


def resumes(fresh, loss, path, before_load=lambda: None):
    """Assert that a run which is saved after two steps takes its next two as an unbroken one does."""

    def train(state):
        for _ in range(2):
            loss(state["model"]).backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
        return bits(state["model"].state_dict())

    torch.manual_seed(0)
    train(state := fresh())
    sk.save(state, path)
    expected = train(state)
    before_load()
    sk.load(state := fresh(), path)
    assert train(state) == expected


@pytest.mark.parametrize("make", [lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), torch.optim.SparseAdam])
def test_a_sparse_embedding_resumes(make, tmp_path):
    def fresh():
        return {"model": (model := nn.Embedding(9, 2, sparse=True)), "optimizer": make(list(model.parameters()))}

    resumes(fresh, lambda model: model(torch.tensor([1, 4, 4])).square().sum(), tmp_path / "saved")


def test_a_hydra_config_is_stored_as_data(tmp_path):
    config = OmegaConf.create({"betas": [0.8, 0.9], "width": 2, "model": {"width": "${width}", "sizes": [{"a": 1}]}})

    def fresh():
        return {
            "model": (model := nn.Linear(2, 2)),
            "optimizer": torch.optim.Adam(model.parameters(), betas=config.betas),
            "config": config,
        }

    resumes(fresh, lambda model: model(torch.ones(2)).square().sum(), tmp_path / "saved")
    assert sk.read(tmp_path / "saved")["config"] == OmegaConf.to_container(config, resolve=True)
    with pytest.raises(sk.StateError, match=r"'config'.*absent"):
        sk.save({"config": OmegaConf.create({"a": "${absent}"})}, tmp_path / "other")


def test_other_mappings_and_sequences_may_hold_tensors(tmp_path):
    def state(value):
        tensors = [torch.full((2,), value) for _ in range(3)]
        return {
            "a": collections.UserDict(x=tensors[0]),
            "b": collections.UserList(tensors[1:2]),
            "c": types.MappingProxyType({"x": tensors[2]}),
            "d": {value: 0}.keys(),
        }

    sk.save(state(1.0), tmp_path / "saved")
    sk.load(target := state(0.0), tmp_path / "saved")
    assert [each.tolist() for each in (target["a"]["x"], target["b"][0], target["c"]["x"])] == [[1, 1]] * 3
    assert type(target["a"]) is collections.UserDict and target["d"] == {1.0}


def test_galore_resumes_once_its_projector_is_registered(tmp_path):
    def fresh():
        group = {"params": [(model := nn.Linear(6, 8, bias=False)).weight], "rank": 2, "update_proj_gap": 9}
        return {"model": model, "optimizer": galore.GaLoreAdamW([group | {"scale": 1, "proj_type": "std"}], lr=0.1)}

    def loss(model):
        return model(torch.eye(6)).square().sum()

    with pytest.raises(sk.StateError, match=r"projector' is a galore_torch.*pass its class to sk\.register"):
        resumes(fresh, loss, tmp_path / "refused")
    with torch.serialization.safe_globals([projector := galore.galore_projector.GaLoreProjector]):
        resumes(fresh, loss, tmp_path / "safe")
    with pytest.raises(sk.StateError, match=r"GaLoreProjector\. Pass that class to sk\.register"):
        sk.load(fresh(), tmp_path / "safe")
    sk.register(projector)
    resumes(fresh, loss, tmp_path / "registered")


def test_a_registered_object_is_updated_in_place_with_its_slots(tmp_path):
    @sk.register
    class Meter:
        __slots__ = ("__dict__", "count")

        def __init__(self, count):
            self.count, self.total = count, torch.tensor(count * 2.0)

    sk.save({"meter": Meter(3)}, tmp_path / "saved")
    sk.load({"meter": (meter := Meter(0))}, tmp_path / "saved")
    assert (meter.count, meter.total.item()) == (3, 6)


@pytest.mark.parametrize("obj", [threading.Lock(), lambda: 0, ValueError("x"), iter([])])
def test_an_object_that_is_more_than_its_attributes_is_refused_and_register_is_not_advised(obj, tmp_path):
    with pytest.raises(sk.StateError, match="'x' is a") as raised:
        sk.save({"x": obj}, tmp_path / "saved")
    assert "register" not in str(raised.value)
    with pytest.raises(sk.StateError, match="register takes"):
        sk.register(type(obj))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: bnb.nn.Linear4bit(64, 64, quant_type="nf4", compress_statistics=True),
        lambda: bnb.nn.Linear4bit(64, 64, quant_type="fp4", compress_statistics=False),
        lambda: bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False),
    ],
    ids=["nf4", "fp4", "int8"],
)
def test_bitsandbytes_layers_come_back_with_their_scales(layer, tmp_path):
    def fresh(gain):
        (made := layer()).weight.data *= gain
        return nn.Sequential(made.to("cpu"))

    model, other, x = fresh(1), fresh(37), torch.randn(2, 64)
    expected, _ = model(x), other(x)
    sk.save({"model": model}, tmp_path / "saved")
    sk.load({"model": other}, tmp_path / "saved")
    assert torch.equal(other(x), expected) and bits(other.state_dict()) == bits(model.state_dict())


def test_the_8_bit_adam_of_bitsandbytes_resumes(tmp_path):
    def fresh():
        return {"model": (model := nn.Linear(64, 128)), "optimizer": bnb.optim.AdamW8bit(model.parameters())}

    resumes(fresh, lambda model: model(torch.ones(64)).square().sum(), tmp_path / "saved")


def test_a_key_that_a_module_would_not_load_is_refused_before_anything_is_touched(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].register_state_dict_post_hook(lambda _, state, prefix, __: state.update({f"{prefix}norm": torch.ones(1)}))
    sk.save(model, tmp_path / "saved")
    with pytest.raises(sk.StateError, match=r"'0\.norm', which its load_state_dict\(\) would refuse") as raised:
        sk.load(model, tmp_path / "saved")
    assert not raised.value.target_modified


def upgraded(hook):
    model = nn.Sequential(nn.Linear(4, 6))
    model[0].register_load_state_dict_pre_hook(
        lambda _, state, prefix, *__: f"{prefix}q" in state and hook(state, prefix)
    )
    return model


def fuse(state, prefix):
    state[f"{prefix}weight"] = torch.cat([state.pop(f"{prefix}q"), state.pop(f"{prefix}k").t()])
    state[f"{prefix}bias"] = state.pop(f"{prefix}beta")
    del state[f"{prefix}obsolete"]


def test_hooks_that_rename_fuse_and_drop_keys_act_as_under_load_state_dict_on_shards(tmp_path):
    old = {"0.q": torch.randn(2, 4), "0.k": torch.randn(4, 4), "0.beta": torch.randn(6), "0.obsolete": torch.ones(1)}
    sk.save({"model": old}, tmp_path / "saved")
    (reference := upgraded(fuse)).load_state_dict(old)

    def job(rank):
        report = sk.load({"model": (model := sharded(upgraded(fuse)))}, tmp_path / "saved", extra="error")
        return bits({name: each.full_tensor() for name, each in model.state_dict().items()}), report.skipped

    assert run_ranks(2, job) == [(bits(reference.state_dict()), ["model/0.obsolete"])] * 2
    sk.save({"model": old | {"0.stray": torch.ones(1)}}, tmp_path / "more")
    with pytest.raises(sk.StateError, match=r"has a place for: 'model/0\.stray'\."):
        sk.load({"model": upgraded(fuse)}, tmp_path / "more")
    with pytest.raises(sk.StateError, match="need the operation mul") as raised:
        sk.load({"model": upgraded(lambda state, _: state["0.q"] * 2)}, tmp_path / "saved", allow_missing="*")
    assert not raised.value.target_modified


def test_torchs_own_hook_takes_the_keys_of_the_old_weight_norm(tmp_path):
    torch.save((old := nn.utils.weight_norm(nn.Linear(3, 2))).state_dict(), tmp_path / "old.pt")
    sk.load(new := nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), tmp_path / "old.pt")
    assert torch.equal(new.weight, old.weight)


def test_a_hook_that_renumbers_layers_replaces_names_that_the_checkpoint_has_too(tmp_path):
    def shift(_, state, prefix, *__):
        if "2.weight" in state:
            state["0.weight"], state["1.weight"] = state.pop("1.weight"), state.pop("2.weight").t()

    sk.save({"model": (old := {"1.weight": torch.randn(2, 2), "2.weight": torch.randn(2, 2)})}, tmp_path / "saved")
    (model := nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in "ab"))).register_load_state_dict_pre_hook(shift)
    sk.load({"model": model}, tmp_path / "saved")
    assert bits(model.state_dict()) == bits({"0.weight": old["1.weight"], "1.weight": old["2.weight"].t()})


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_hook_that_keeps_a_saved_tensor_is_refused_and_leaves_no_trace(is_bound, tmp_path):
    model = nn.Linear(1, 1, bias=False)

    def keep(module, state, *_):
        (model if is_bound else module).temperature = state.pop("temperature")

    model.register_load_state_dict_pre_hook(keep)
    sk.save({"model": {"weight": torch.ones(1, 1), "temperature": torch.tensor(5.0)}}, tmp_path / "saved")
    with pytest.raises(sk.StateError, match="keeping a saved tensor"):
        sk.load({"model": model}, tmp_path / "saved", extra="ignore")
    assert not hasattr(model, "temperature")


def test_hooks_leave_other_modules_as_strict_and_as_lenient_as_they_were(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(norm=torch.ones(1)))
    model.register_load_state_dict_post_hook(lambda _, found: found.unexpected_keys.clear())
    sk.save({"model": model}, tmp_path / "saved")
    assert "model/norm" in sk.load({"model": model}, tmp_path / "saved").loaded
    model.add_module("1", None)
    with pytest.raises(sk.StateError, match=r"place for: 'model/1\.weight'"):
        sk.load({"model": model}, tmp_path / "saved")


def test_registered_classes_with_items_or_with_their_own_state(tmp_path):
    @sk.register
    class Batch(collections.UserDict):
        def __init__(self, count):
            super().__init__(x=torch.full((2,), count))
            self.count = count

    @sk.register
    class Log:
        def __init__(self, lines):
            self.lines, self.lock = lines, threading.Lock()

        def __getstate__(self):
            return {"count": self.lines}

        def __setstate__(self, state):
            self.__init__(state["count"])

    sk.save({"batch": Batch(3), "log": Log(4)}, tmp_path / "saved")
    sk.load({"batch": (batch := Batch(0)), "log": (log := Log(0))}, tmp_path / "saved")
    assert (batch.count, list(batch), batch["x"].tolist(), log.lines) == (3, ["x"], [3, 3], 4)


def test_a_sequence_that_a_load_could_not_fill_is_refused(tmp_path):
    ring = type("Ring", (collections.abc.Sequence,), {"__len__": lambda _: 0, "__getitem__": lambda *_: [][0]})()
    with pytest.raises(sk.StateError, match=r"'ring' is a .*sk\.register"):
        sk.save({"ring": ring}, tmp_path / "saved")


def test_a_pickled_hydra_config_is_read_as_data(tmp_path):
    torch.save({"config": OmegaConf.create(plain := {"betas": [0.8, 0.9], "a": {"b": None}})}, tmp_path / "saved.pt")
    assert sk.read(tmp_path / "saved.pt") == {"config": plain}

"""Tensor subclasses, with torchao's real ones: its low-bit optimizers, float8 training and quantized weights."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from nodes import failure_of
from ranks import run_ranks
from subclasses import Packed, bits, sharded, step, two_layers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import shardkeep as sk
from shardkeep._torch_internals import dtensor_like

float8, optim, quantization = (pytest.importorskip(f"torchao.{name}") for name in ("float8", "optim", "quantization"))
OPTIMIZERS = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]
QUANTIZED = ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "Int8DynamicActivationIntxWeightConfig"]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
PRELOAD = ("torchao",)


@pytest.fixture(autouse=True)
def eager():
    with torch.compiler.set_stance("force_eager"):  # torchao compiles each step, which needs a C++ compiler and minutes
        yield


def training(name, seed=0, wrap=lambda model: model):
    model = wrap(two_layers(seed))
    return {"model": model, "optimizer": getattr(optim, name)(model.parameters(), lr=0.01)}


def features_of(path):
    return json.loads(next(path.glob("shardkeep-*.json")).read_text())["required_features"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_low_bit_optimizer_resumes_to_the_unbroken_runs_updates(name, tmp_path):
    state = training(name)
    step(**state)
    sk.save_async(state, tmp_path / "saved").wait()
    torch.save({key: each.state_dict() for key, each in state.items()}, tmp_path / "torch.pt")
    sk.save(sk.read(tmp_path / "saved"), tmp_path / "again")
    sk.convert(tmp_path / "torch.pt", tmp_path / "converted", to="shardkeep")
    step(**state)
    for path in "saved", "torch.pt":
        sk.load(resumed := training(name, seed=1), tmp_path / path)
        step(**resumed)
        assert bits(resumed["model"].state_dict()) == bits(state["model"].state_dict())
    with pytest.raises(sk.StateError, match="which torch's AdamW cannot update"):
        sk.load(
            {"model": (model := two_layers(1)), "optimizer": torch.optim.AdamW(model.parameters())}, tmp_path / "saved"
        )
    assert sk.diff(tmp_path / "saved", tmp_path / "again").changed == []
    assert features_of(tmp_path / "saved") == features_of(tmp_path / "converted") == ["tensor_subclasses"]


def test_low_bit_state_under_fsdp2_reshards_wherever_its_blocks_stay_whole(tmp_path):
    def save(rank):
        torch.compiler.set_stance("force_eager")
        for name in OPTIMIZERS:
            step(**(state := training(name, wrap=sharded)))
            sk.save(state, tmp_path / name)
            dcp.save(
                dict(zip(state, get_state_dict(*state.values()), strict=True)), checkpoint_id=tmp_path / f"{name}-dcp"
            )
            step(**state)
            yield bits({key: each.full_tensor() for key, each in state["model"].state_dict().items()})

    def resume(rank):
        torch.compiler.set_stance("force_eager")
        for name in OPTIMIZERS:
            for path in name, f"{name}-dcp":
                sk.load(state := training(name, 1, sharded), tmp_path / path)
                step(**state)
                yield bits({key: each.full_tensor() for key, each in state["model"].state_dict().items()})

    expected = run_ranks(2, lambda rank: list(save(rank)))[0]
    for ranks in 1, 4:
        assert run_ranks(ranks, lambda rank: list(resume(rank)))[0] == [each for each in expected for _ in range(2)]
    for _, message, _, modified in run_ranks(
        3, lambda rank: failure_of(sk.load, training("AdamW8bit", 1, sharded), tmp_path / "AdamW8bit")
    ):
        assert (
            "/exp_avg' is a tensor of the class torchao" in message
            and "cut through its blocks" in message
            and not modified
        )


def in_float8(seed, device="cpu"):
    with torch.device(device):
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        return float8.convert_to_float8_training(two_layers(seed), config=config)


def test_float8_training_resumes_with_no_stale_scale_and_its_dcp_checkpoint_loads(tmp_path):
    def job(rank):
        def fresh(seed, device="cpu"):
            return {
                "model": (model := sharded(in_float8(seed, device))),
                "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1),
            }

        def weights(state):
            return bits(
                {key: each.to_local()._tensor for key, each in state["model"].state_dict().items() if "weight" in key}
            )

        state = fresh(0)
        for each in state, (stale := fresh(1)):
            step(**each)
            float8.precompute_float8_dynamic_scale_for_fsdp(each["model"])
        sk.save(state, tmp_path / "saved")
        dcp.save({"model": state["model"].state_dict()}, checkpoint_id=tmp_path / "dcp")
        sk.load(stale, tmp_path / "saved")
        assert stale["model"][0].weight._local_tensor._precomputed_scale is None
        sk.load({"model": (other := fresh(2))["model"]}, tmp_path / "dcp")
        sk.load(meta := fresh(3, "meta"), tmp_path / "saved", device="cpu")
        assert weights(other) == weights(stale) == weights(meta) == weights(state)

    run_ranks(2, job)
    assert features_of(tmp_path / "saved") == []
    sk.load({"model": (plain := two_layers(5))}, tmp_path / "dcp")
    assert bits(plain.state_dict()) == bits(sk.read(tmp_path / "saved")["model"])


def quantized(name, seed, **options):
    quantization.quantize_(model := two_layers(seed).bfloat16(), getattr(quantization, name)(**options))
    return model


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_weights_come_back_into_a_model_and_from_read(name, tmp_path):
    model, x = quantized(name, 0), torch.randn(2, 96).bfloat16()
    sk.save({"model": model}, tmp_path / "saved")
    torch.save({"model": model.state_dict()}, tmp_path / "torch.pt")
    sk.convert(tmp_path / "saved", tmp_path / "cast", to="shardkeep", dtype="float16")
    assert sk.inspect(tmp_path / "cast").entries["model/0.weight/scale"].dtype == str(model[0].weight.scale.dtype)[6:]
    for path in tmp_path / "saved", tmp_path / "torch.pt":
        sk.load({"model": (other := quantized(name, 1))}, path)
        (assigned := two_layers(2).bfloat16().requires_grad_(False)).load_state_dict(
            sk.read(path)["model"], assign=True
        )
        assert torch.equal(other(x), model(x)) and torch.equal(assigned(x), model(x))


def test_another_kind_of_tensor_is_refused_before_anything_is_touched(tmp_path):
    per_group = {"granularity": quantization.PerGroup(32)}
    sk.save(quantized(QUANTIZED[0], 0), tmp_path / "int8")
    sk.save(two_layers(0).bfloat16(), tmp_path / "plain")
    for target, path, message in [
        (two_layers(1), "int8", "is a tensor in the target, but a tensor of the class torchao"),
        (quantized(QUANTIZED[0], 1), "plain", "quantize or convert it afterwards"),
        (quantized(QUANTIZED[1], 1), "int8", "Int8Tensor in the checkpoint, but .*Float8Tensor in the target"),
        (quantized(QUANTIZED[0], 1, **per_group), "int8", r"block_size \[1, 96\] in the checkpoint, but \[1, 32\]"),
    ]:
        with pytest.raises(sk.StateError, match=message) as raised:
            sk.load(target, tmp_path / path, cast=True, extra="ignore")
        assert not raised.value.target_modified
    for to in "hf", "dcp":
        with pytest.raises(sk.StateError, match=r"'0\.weight' is a tensor of the class .* only shardkeep's format"):
            sk.convert(tmp_path / "int8", tmp_path / "out", to=to)


def test_quantized_weights_in_dtensors_reshard_by_rows_and_by_groups_of_columns(tmp_path):
    def weight(seed):
        return quantized("IntxWeightOnlyConfig", seed, granularity=quantization.PerGroup(16))[0].weight.data

    def part(whole, axis, rank, ranks):
        inner = {name: getattr(whole, name).chunk(ranks, axis)[rank].clone() for name in whole.__tensor_flatten__()[0]}
        local = type(whole).__tensor_unflatten__(inner, whole.__tensor_flatten__()[1], None, None)
        like = DTensor.from_local(torch.empty(local.shape), init_device_mesh("cpu", (ranks,)), [Shard(axis)])
        return dtensor_like(like, local)  # `from_local` takes a view, which this class lacks

    def load(rank):
        sk.load(state := {"w": part(weight(1), 1, rank, 3)}, tmp_path / "saved")
        assert bits(state["w"]._local_tensor) == bits(part(weight(0), 1, rank, 3)._local_tensor)

    run_ranks(2, lambda rank: sk.save({"w": part(weight(0), 0, rank, 2)}, tmp_path / "saved"))
    run_ranks(3, load)
    assert bits(sk.read(tmp_path / "saved")["w"]) == bits(weight(0))


def test_an_unknown_class_is_an_inert_record_until_it_is_registered(tmp_path):
    sk.save({"w": (saved := Packed.of(8, 0)), "own": sk.PerRank(Packed.of(4, 1))}, tmp_path / "saved")
    record = (tree := sk.read(tmp_path / "saved"))["w"]
    assert (record.kind, record.name, list(record.data)) == (
        "subclass",
        "subclasses:Packed",
        ["data_", "scale", "(spec)"],
    )
    sk.save({"own": sk.PerRank(tree["own"][0])}, tmp_path / "again")
    assert features_of(tmp_path / "again") == ["tensor_subclasses"]
    sk.register(Packed)
    assert bits(sk.read(tmp_path / "saved")["w"]) == bits(saved)
    assert bits(sk.read(tmp_path / "again")["own"][0]) == bits(Packed.of(4, 1))


def test_an_unknown_class_loads_only_into_shards_like_its_own(tmp_path):
    def state(seed, rows):
        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        return {"w": DTensor.from_local(Packed.of(rows, seed), mesh, [Shard(0)], run_check=False)}

    def job(rank):
        sk.save(saved := state(rank, 4), tmp_path / "saved")
        sk.load(loaded := state(9, 4), tmp_path / "saved")
        assert bits(loaded["w"]._local_tensor) == bits(saved["w"]._local_tensor)

    run_ranks(2, job)
    with pytest.raises(sk.StateError, match=r"'w' was saved in shards of \[4, 6\]"):
        sk.load({"w": Packed.of(8, 0)}, tmp_path / "saved")
    sk.register(Packed)
    assert isinstance(sk.read(tmp_path / "saved")["w"], sk.Record)


def test_a_context_and_a_cache_like_transformer_engines(tmp_path):
    """Its context has the class and a quantizer, and it keeps a transposed copy. It needs a GPU, so this stands in."""

    class Quantizer:
        group = torch.Generator()

    class Engine(Packed):
        def __tensor_flatten__(self):
            names = ["data_", "scale", *["_transpose"] * (self._transpose is not None)]
            return names, {"cls": type(self), "requires_grad": self.requires_grad, "quantizer": Quantizer()}

    saved, target = Engine.of(4, 0), Engine.of(4, 1)
    saved._transpose, target._transpose, target._transpose_invalid = None, target.data_.clone(), False
    sk.save({"w": saved}, tmp_path / "saved")
    sk.load({"w": target}, tmp_path / "saved")
    assert bits(target) == bits(saved) and target._transpose is None and target._transpose_invalid
    assert isinstance(sk.read(tmp_path / "saved")["w"], sk.Record)


def test_a_quantized_weight_that_is_trained_gets_dense_optimizer_state(tmp_path):
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training

    def fresh(seed):
        quantization.quantize_(model := two_layers(seed), int8_weight_only_quantized_training())
        return {"model": model, "optimizer": optim._AdamW(model.parameters())}

    step(**(state := fresh(0)))
    sk.save(state | {"rng": sk.RNG()}, tmp_path / "saved")
    step(**state)
    sk.load((resumed := fresh(1)) | {"rng": sk.RNG()}, tmp_path / "saved")
    step(**resumed)
    assert bits(resumed["model"].state_dict()) == bits(state["model"].state_dict())


def test_uneven_shards_are_stored_if_all_are_quantized_and_refused_by_key_if_only_some_are(tmp_path):
    def job(rank):
        def fresh(rows, columns):
            torch.manual_seed(0)
            model = sharded(torch.nn.Linear(columns, rows, bias=False))
            return {"model": model, "optimizer": optim.AdamW8bit(model.parameters())}

        torch.compiler.set_stance("force_eager")
        step(**(even := fresh(37, 256)))
        sk.save(even, tmp_path / "saved")
        sk.load(loaded := fresh(37, 256), tmp_path / "saved")
        moments = [
            bits(each["optimizer"].state[each["model"].weight]["exp_avg"]._local_tensor) for each in (even, loaded)
        ]
        assert moments[0] == moments[1] and moments[0][0] == "OptimState8bit"
        step(**(mixed := fresh(31, 256)))
        return failure_of(sk.save, mixed, tmp_path / "mixed")

    for error, message, *_ in run_ranks(2, job):
        assert error == "StateError" and "model.weight/exp_avg'" in message and "divides it evenly" in message

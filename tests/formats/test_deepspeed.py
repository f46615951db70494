"""Checkpoints that real DeepSpeed wrote, against its own accessors and its next steps."""

import os
import pickle
import shutil
import types

import pytest
import torch
from folders import TESTS
from nodes import failure_of
from ranks import run_ranks
from safetensors.torch import load_file
from subclasses import bits, sharded
from zero_model import Model, batch, optimizer_for

import shardkeep as sk

FIXTURES = TESTS / "fixtures/deepspeed"
RUNS = ["zero1", "zero2", "zero3", "zero1-bf16", "zero2-bf16", "zero3-bf16"]
STEP = "global_step3"


def expected(name, kind):
    found = load_file(FIXTURES / f"{name}.safetensors")
    return {key.partition("/")[2]: each for key, each in found.items() if key.startswith(f"{kind}/")}


@pytest.mark.parametrize("name", RUNS)
def test_everything_is_as_deepspeeds_accessors_gave_it(name, tmp_path):
    saved, fresh = sk.read(FIXTURES / name), Model().state_dict()
    model, state = saved["model"], saved["optimizer"]["state"]
    frozen = {key: each.bfloat16() if "bf16" in name else each for key, each in fresh.items() if "frozen" in key}
    assert model.pop("head.weight") is model["embed.weight"] and model.pop("calls") == 3
    assert bits(model) == bits(expected(name, "weight") | frozen)
    for slot in "exp_avg", "exp_avg_sq":
        assert bits({key: each[slot] for key, each in state.items()}) == bits(expected(name, slot))
    assert (
        [each["step"].item() for each in state.values()]
        == [3] * 5
        == [3] * len({id(each["step"]) for each in state.values()})
    )
    groups = [(sorted(group["params"]), group["lr"]) for group in saved["optimizer"]["param_groups"]]
    assert groups == [(["down.weight", "embed.weight", "up.weight"], 0.01), (["down.bias", "up.bias"], 0.02)]
    assert (saved["global_steps"], saved["epoch"], saved["seen"].tolist()) == (3, 7, [1, 2])

    assert sk.verify(FIXTURES / name).ok and sk.inspect(FIXTURES / name / STEP).format == "deepspeed"
    sk.convert(FIXTURES / name / STEP, tmp_path / "ours", to="shardkeep")
    assert sk.diff(FIXTURES / name, tmp_path / "ours").ok
    sk.convert(FIXTURES / name, tmp_path / "hf", to="hf")
    assert bits(load_file(tmp_path / "hf/model.safetensors")).items() >= bits(model).items()


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_run_goes_on_under_fsdp2_to_deepspeeds_next_weights(ranks):
    def job(rank):
        for name in RUNS[:3]:
            state = {
                "model": (model := sharded(Model())),
                "optimizer": (optimizer := optimizer_for(model)),
                "global_steps": 0,
            }
            sk.load(state, FIXTURES / name)
            for step in range(state["global_steps"], 5):
                model(batch(step, rank, ranks)).backward()
                optimizer.step()
                optimizer.zero_grad()
            found = {key: each.full_tensor() for key, each in model.named_parameters() if each.requires_grad}
            torch.testing.assert_close(found, expected(name, "later"), rtol=0, atol=2e-6)

    run_ranks(ranks, job)


def test_a_rank_opens_only_the_files_that_it_needs_and_a_missing_one_is_named(tmp_path):
    copy = shutil.copytree(FIXTURES / "zero3", tmp_path / "run")
    (last := copy / STEP / "zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    rows = sk.Shard(torch.zeros(4, 7), (13, 7), (0, 0))
    sk.load({"model": {"up.weight": rows}}, copy, extra="ignore")
    assert torch.equal(rows.tensor, expected("zero3", "weight")["up.weight"][:4])
    with pytest.raises(sk.DamageError, match=f"{last.name} is missing") as raised:
        sk.load({"model": Model()}, copy)
    assert not raised.value.target_modified and not sk.inspect(copy).complete
    shutil.copy(FIXTURES / "zero2" / STEP / last.name, last)
    with pytest.raises(sk.DamageError, match=last.name):
        sk.read(copy)


def test_each_node_has_only_its_own_ranks_files(tmp_path):
    for rank in range(3):
        others = shutil.ignore_patterns(*(f"zero_pp_rank_{other}_*" for other in range(3) if other != rank))
        shutil.copytree(FIXTURES / "zero3", tmp_path / f"node{rank}/run", ignore=others)

    def job(rank):
        os.chdir(tmp_path / f"node{rank}")
        sk.load({"model": (model := Model())}, "/proc/self/cwd/run")  # one path, which differs by node
        return bits(model.state_dict())

    assert run_ranks(3, job) == [bits(sk.read(FIXTURES / "zero3")["model"])] * 3
    assert sk.verify([tmp_path / f"node{rank}/run" for rank in range(3)]).ok


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline"),
        ("layer_01-model_00-model_states.pt", "pipeline"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert"),
    ],
)
def test_other_parallelism_is_unsupported_and_not_damaged(name, kind, tmp_path):
    (shutil.copytree(FIXTURES / "zero1" / STEP, tmp_path / "step") / name).touch()
    error, message, *_ = failure_of(sk.read, tmp_path / "step")
    assert (
        error == "CheckpointError" and f"unsupported: it has been saved with DeepSpeed's {kind} parallelism" in message
    )


def test_a_step_that_is_a_number_as_deepspeeds_own_adam_saves_it(tmp_path):
    for file in shutil.copytree(FIXTURES / "zero2" / STEP, tmp_path / "step").glob("*optim_states.pt"):
        saved = torch.load(file, weights_only=False, pickle_module=tolerant())
        for slots in saved["optimizer_state_dict"]["base_optimizer_state"]["state"].values():
            slots["step"] = int(slots["step"])
        kept = {
            key: each
            for key, each in saved["optimizer_state_dict"].items()
            if key not in ("loss_scaler", "param_slice_mappings")
        }
        torch.save({"optimizer_state_dict": kept | {"zero_stage": 2}}, file)
    sk.load({"model": (model := Model()), "optimizer": (optimizer := optimizer_for(model))}, tmp_path / "step")
    model(batch(3, 0, 1)).backward()
    optimizer.step()
    assert [each["step"].item() for each in optimizer.state.values()] == [4] * 5


def tolerant():
    """A pickle module in which DeepSpeed's classes are stand-ins."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            stand_in = type(name, (), {"__init__": lambda *_: None})
            return stand_in if module.startswith("deepspeed") else super().find_class(module, name)

    return types.SimpleNamespace(Unpickler=Unpickler, __name__="pickle")


def test_a_conversion_resumes_too_and_frozen_weights_may_be_in_the_optimizer(tmp_path):
    sk.convert(FIXTURES / "zero3", tmp_path / "ours", to="shardkeep")
    optimizer = optimizer_for(model := Model())
    optimizer.param_groups[0]["params"].append(model.frozen.weight)
    sk.load({"model": model, "optimizer": optimizer}, tmp_path / "ours")
    assert torch.equal(optimizer.state[model.up.weight]["exp_avg"], expected("zero3", "exp_avg")["up.weight"])


def test_a_trainers_folder_says_where_the_optimizer_is(tmp_path):
    sk.convert(folder := shutil.copytree(FIXTURES / "zero3", tmp_path / "checkpoint-3"), tmp_path / "hf", to="hf")
    shutil.copy(tmp_path / "hf/model.safetensors", folder)
    with pytest.raises(sk.StateError, match="give the folder that the file 'latest' names"):
        sk.load({"model": (model := Model()), "optimizer": optimizer_for(model)}, folder)

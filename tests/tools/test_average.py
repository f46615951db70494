"""`average`, against a mean that torch takes in memory."""

import hf_models
import pytest
import torch
import torch.distributed.checkpoint as dcp
from publishing import cut
from ranks import run_ranks

import shardkeep as sk


def state_at(number):
    generator = torch.Generator().manual_seed(number)
    model = {"w": torch.randn(1500, 1000, generator=generator).bfloat16(), "b": torch.randn(5, generator=generator)}
    model |= {"count": torch.tensor([number]), "mask": torch.tensor([0.1, -torch.inf])}
    return {"model": model, "optim": {"step": torch.tensor(float(number))}, "epoch": number}


def mean(tensors, weights):
    return sum(each.double() * (weight / sum(weights)) for each, weight in zip(tensors, weights, strict=True))


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_any_formats_and_layouts(tmp_path, dtype):
    states, paths = list(map(state_at, range(4))), [tmp_path / name for name in ("columns", "dcp", "one.pt", "last")]
    run_ranks(2, lambda rank: sk.save(state_at(0) | {"model": cut(state_at(0)["model"], -1)}, paths[0]))
    dcp.save(states[1], checkpoint_id=paths[1], no_dist=True)
    torch.save(states[2], paths[2])
    sk.save(states[3], paths[3])
    sk.average(paths, tmp_path / "mean", weights=[1, 2, 3, 4], dtype=dtype)
    got = sk.read(tmp_path / "mean")
    for name in "w", "b", "mask":
        tensors = [each["model"][name] for each in states]
        expected = mean(tensors, [1, 2, 3, 4]).to(dtype or tensors[0].dtype)
        torch.testing.assert_close(got["model"][name], expected, rtol=1e-7 if dtype else 2**-8, atol=1e-15)
        assert (got["model"][name] != expected).float().mean() < 0.01  # float64 sums that fall on a tie
    assert (got["model"]["count"], got["optim"]["step"], got["epoch"]) == (3, 3, 3)


def test_to_a_model_that_opens_from_a_folder_and_a_training_checkpoint(tmp_path):
    models = [hf_models.tiny("llama", seed=seed, tie_word_embeddings=True) for seed in (0, 1)]
    models[0].save_pretrained(tmp_path / "base")
    sk.save({"model": models[1], "optimizer": torch.optim.AdamW(models[1].parameters())}, tmp_path / "tuned")
    for name, order in ("first", 1), ("second", -1):
        sk.average([tmp_path / "base", tmp_path / "tuned"][::order], tmp_path / name, to="hf", files=tmp_path / "base")
        expected = {
            key: mean([each.state_dict()[key] for each in models], [1, 1]).float() for key in models[0].state_dict()
        }
        assert not hf_models.differences(hf_models.opened(tmp_path / name).state_dict(), expected)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": torch.ones(2)}, "lacks 'b'"),
        ({"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}, "also has 'c'"),
        ({"a": torch.ones(2), "b": torch.ones(3)}, r"'b' as float32 \[3\]"),
        ({"a": torch.ones(2), "b": torch.ones(2).long()}, "'b' as int64"),
        ({"a": torch.ones(2), "b": torch.ones(2).to(torch.float8_e4m3fn)}, "'b' in .* is quantized"),
    ],
)
def test_inputs_that_differ_are_refused_by_name(tmp_path, other, message):
    sk.save(other, tmp_path / "first")
    sk.save({"a": torch.zeros(2), "b": torch.zeros(2)}, tmp_path / "last")
    with pytest.raises(sk.StateError, match=message):
        sk.average([tmp_path / "first", tmp_path / "last"], tmp_path / "mean")
    sk.average([tmp_path / "first", tmp_path / "last"], tmp_path / "mean", keys="a")
    assert {name: each.tolist() for name, each in sk.read(tmp_path / "mean").items()} == {"a": [0.5, 0.5]}


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], "ab", [1, float("inf")]])
def test_bad_weights(tmp_path, weights):
    with pytest.raises(sk.CheckpointError, match="weights must be 2 numbers"):
        sk.average(["a", "b"], tmp_path / "mean", weights=weights)


def test_the_command_takes_the_last_steps_that_were_trained_from(tmp_path, in_process):
    with sk.Checkpointer(tmp_path) as ckpt:
        for step in 1, 2, 3, 9:
            ckpt.save(step, {"w": torch.tensor([float(step)])})
        ckpt.restore({"w": torch.zeros(1)}, step=3)
        ckpt.save(4, {"w": torch.tensor([4.0])})
    assert in_process("average", tmp_path, "--last", 3).returncode == 0
    assert sk.read(tmp_path / "average-2-to-4")["w"] == 3 and sk.Checkpointer(tmp_path).steps() == [1, 2, 3, 4, 9]
    steps = [tmp_path / f"step-{step:08d}" for step in (1, 9)]
    assert in_process("average", *steps, "--weights", "3,1", "--out", tmp_path / "two").returncode == 0
    assert sk.read(tmp_path / "two")["w"] == 3
    assert "a run of 4 steps" in in_process("average", tmp_path, "--last", 5).stderr
    assert "--out" in in_process("average", *steps).stderr


def test_weights_that_only_the_last_ties_must_be_equal_in_the_others(tmp_path):
    sk.save({"a": torch.ones(2), "b": torch.ones(2)}, tmp_path / "equal")
    sk.save({"a": torch.ones(2), "b": torch.zeros(2)}, tmp_path / "untied")
    sk.save({"a": (tied := torch.zeros(2)), "b": tied}, tmp_path / "tied")
    with pytest.raises(sk.StateError, match="'a', 'b' are tied"):
        sk.average([tmp_path / "untied", tmp_path / "tied"], tmp_path / "mean")
    sk.average([tmp_path / "equal", tmp_path / "tied"], tmp_path / "mean")
    assert sk.read(tmp_path / "mean")["b"].tolist() == [0.5, 0.5]


def test_adapters_of_different_scales_are_refused(tmp_path):
    import peft

    for alpha in 8, 64:
        config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q_proj"])
        peft.get_peft_model(hf_models.tiny("llama"), config).save_pretrained(tmp_path / str(alpha))
    with pytest.raises(sk.StateError, match="lora_alpha"):
        sk.average([tmp_path / "8", tmp_path / "64"], tmp_path / "mean", to="peft")


def test_only_the_last_checkpoint_needs_a_chosen_value_but_each_needs_the_tensors(tmp_path):
    sk.save({"model": {"w": torch.zeros(2)}}, tmp_path / "a")
    sk.save({"model": {"w": torch.ones(2)}, "ema": {"w": torch.ones(2)}, "epoch": 3}, tmp_path / "b")
    with pytest.raises(sk.StateError, match=r"ema\.w"):
        sk.average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean", keys="ema")
    sk.average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean", keys=["model", "epoch"])
    mean = sk.read(tmp_path / "mean")
    assert (mean["model"]["w"].tolist(), mean["epoch"]) == ([0.5, 0.5], 3)


def test_each_pattern_of_keys_must_match(tmp_path):
    sk.save({"model": {"w": torch.ones(2)}, "ema": {"w": torch.ones(2)}}, tmp_path / "a")
    with pytest.raises(sk.StateError, match=r"matches 'emma'\. The top-level keys are 'model', 'ema'"):
        sk.average([tmp_path / "a"], tmp_path / "mean", keys=["model", "emma"])
    assert not (tmp_path / "mean").exists()

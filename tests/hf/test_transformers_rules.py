"""The private names of transformers that we use, and its conversions when they run on tensors that hold no data."""

import inspect
import random
import re
import sys

import hf_models as hf
import pytest
import torch
import transformers
from transformers import conversion_mapping, core_model_loading

import shardkeep as sk
from shardkeep._core.boxes import Box, whole
from shardkeep._formats.registry import open_source
from shardkeep._io.device_copy import Fence
from shardkeep._io.tensor_reads import Reads
from shardkeep._mapping import transformers_rules
from shardkeep._mapping.mapped_tensors import SavedTensor
from shardkeep._mapping.tracing import Traced

SOURCE = inspect.getsource(transformers_rules)


@pytest.mark.parametrize(("module", "name"), sorted(set(re.findall(r'_private\("([\w.]+)", "(\w+)"\)', SOURCE))))
def test_each_private_name_is_where_we_look_for_it(module, name):
    transformers_rules._private(module, name)


@pytest.mark.parametrize("name", sorted(set(re.findall(r'_attribute\([\w.]+, "(\w+)"\)', SOURCE))))
def test_each_private_attribute_is_on_a_model_or_its_config(name):
    model = hf.tiny("llama")
    assert hasattr(model, name) or hasattr(model.config, name)


def test_a_name_that_has_moved_gives_an_error_that_says_so(tmp_path, monkeypatch):
    (model := hf.tiny("llama")).save_pretrained(tmp_path)
    monkeypatch.delattr(core_model_loading, "rename_source_key")
    with pytest.raises(sk.CheckpointError, match=f"transformers {transformers.__version__} lacks rename_source_key"):
        sk.load(model, tmp_path)


def test_with_an_older_release_names_must_match_and_fused_experts_ask_for_a_newer_one(tmp_path, monkeypatch):
    for model_type in "llama", "mixtral":
        hf.tiny(model_type).save_pretrained(tmp_path / model_type)
    dense, with_experts = hf.tiny("llama", seed=1), hf.tiny("mixtral", seed=1)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.2.0")
    sk.load(dense, tmp_path / "llama")
    assert not hf.differences(dense.state_dict(), hf.weights_in(tmp_path / "llama"))
    with pytest.raises(sk.StateError, match=r"install transformers 5\.5"):
        sk.load(with_experts, tmp_path / "mixtral", allow_missing="*")


def test_a_conversion_that_computes_is_refused_by_name(tmp_path, monkeypatch):
    class Doubling(core_model_loading.ConversionOps):
        def convert(self, tensors, target_patterns, **_):
            return {target_patterns[0]: 2 * next(iter(tensors.values()))[0]}

    (model := hf.tiny("llama")).save_pretrained(tmp_path)
    rule = core_model_loading.WeightConverter("up_proj.weight", "up_proj.weight", operations=[Doubling()])
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda model: [rule])
    with pytest.raises(sk.StateError, match=r"up_proj\.weight' of LlamaForCausalLM with Doubling.* operation mul"):
        sk.load(model, tmp_path)


def random_operation(shape, rng):
    """A function of a tensor of this shape."""
    axis, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    size, order = shape[axis], rng.sample(range(len(shape)), len(shape))
    factor, start = rng.choice([n for n in range(1, size + 1) if size % n == 0]), rng.randrange(size)
    indexes = torch.tensor(rng.choices(range(size), k=3))
    return rng.choice(
        [
            lambda t: t.transpose(axis, other).contiguous(),
            lambda t: t.permute(order).contiguous(),
            lambda t: t.unflatten(axis, (factor, -1)),
            lambda t: t.flatten(min(axis, other), max(axis, other)),
            lambda t: t.reshape(shape[::-1]),
            lambda t: t[(slice(None),) * axis + (slice(start, None, factor),)].clone(),
            lambda t: t[(slice(None),) * axis + (indexes,)].contiguous(),
            lambda t: torch.cat(t.chunk(3, axis)[::-1], axis),
            lambda t: torch.stack(t.unbind(axis), other),
            lambda t: torch.cat([t, t.new_zeros(shape)], axis),
            lambda t: t.unsqueeze(0).select(axis + 1, start).contiguous(),
        ]
    )


def test_random_rearrangements_give_torchs_result_in_any_box(tmp_path):
    sk.save({"w": (saved := torch.arange(1.0, 145.0).view(4, 6, 6))}, tmp_path / "saved")
    source = open_source(tmp_path / "saved", None)
    for seed in range(300):
        rng, expected, traced = random.Random(seed), saved, Traced(SavedTensor("w", source.tree["w"]))
        for _ in range(rng.randint(1, 4)):
            operation = random_operation(expected.shape, rng)
            expected, traced = operation(expected), operation(traced)
        offset = tuple(map(rng.randrange, expected.shape))
        box = Box(offset, tuple(rng.randint(1, size - at) for size, at in zip(expected.shape, offset, strict=True)))
        Reads(source, list(traced.mapped.reads(box, found := torch.full(box.shape, -1.0)))).run(Fence())
        assert torch.equal(found, expected[box.within(whole(expected.shape))]), seed
    source.close()

"""`convert --to hf` of the checkpoints that trainers really leave."""

import json
import subprocess
import sys

import hf_models as hf
import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.optim.swa_utils import AveragedModel

import shardkeep as sk

TOKENS = torch.arange(12).view(2, 6)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    hf.tiny("qwen3_moe", tie_word_embeddings=True).save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def assert_is(folder, model):
    model.save_pretrained(expected := folder.with_name(f"{folder.name}-expected"))
    assert not hf.differences(hf.weights_in(folder), hf.weights_in(expected))
    hf.opened(folder)


class Lit(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.temperature = net, torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return self.net(batch, labels=batch).loss * self.temperature

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_a_lightning_checkpoint_gives_the_model_inside_it(base, tmp_path, in_process):
    module = Lit(hf.opened(base).train())
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", barebones=True)
    trainer.fit(module, torch.utils.data.DataLoader(TOKENS, batch_size=2))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    for name, options in {"found": [], "given": ["--key", "state_dict.net"]}.items():
        done = in_process("convert", tmp_path / "last.ckpt", tmp_path / name, "--to", "hf", "--files", base, *options)
        assert done.returncode == 0 and ("'temperature'" in done.stderr) == (not options), done
        assert_is(tmp_path / name, module.net)


def test_an_average_beside_its_model_is_chosen_by_key(base, tmp_path):
    average = AveragedModel(model := hf.opened(base))
    hf.randomized(model, 1)
    both = torch.nn.ModuleDict({"net": model, "ema": average})
    sk.save({"model": model, "ema": average, "both": both}, tmp_path / "saved", files=sk.inspect(base).files)
    for key, expected in (None, model), ("ema", average.module), ("both.ema", average.module), ("both/net", model):
        sk.convert(tmp_path / "saved", out := tmp_path / str(key).replace("/", "-"), to="hf", key=key)
        assert_is(out, expected)
    with pytest.raises(sk.StateError, match=r"2 such models.*'both\.net'"):
        sk.convert(tmp_path / "saved", tmp_path / "out", to="hf", key="both")


def test_weights_at_the_top_level_go_without_the_training_state_beside_them(base, tmp_path):
    """This is how torchtitan lays a checkpoint out."""
    optimizer = torch.optim.AdamW((model := hf.opened(base)).parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    flat = torch.distributed.checkpoint.state_dict.StateDictOptions(flatten_optimizer_state_dict=True)
    state = {"optimizer": get_optimizer_state_dict(model, optimizer, options=flat), "dataloader": {"rank_0": b"..."}}
    dcp.save(model.state_dict() | state | {"train_state": {"step": torch.tensor(1)}}, checkpoint_id=tmp_path / "saved")
    sk.convert(tmp_path / "saved", tmp_path / "out", to="hf", files=base)
    assert_is(tmp_path / "out", model)
    sk.convert(tmp_path / "saved", tmp_path / "unchecked", to="hf")
    assert hf.weights_in(tmp_path / "unchecked").keys() <= model.state_dict().keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, r"would lack 'model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"no place for 'model\.layers\.1\."),
        ({"moe_intermediate_size": 40}, r"of shape \[12, 80, 32\]"),
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "GPT2LMHeadModel .* would lack"),
        ({"architectures": ["Qwen3MoeForSequenceClassification"]}, "would lack 'score.weight'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
        ({"hidden_size": "wide"}, "cannot build Qwen3MoeForCausalLM"),
    ],
)
def test_an_export_that_would_not_open_as_the_saved_model_is_refused(changes, message, base, tmp_path):
    (config := tmp_path / "config.json").write_text(
        json.dumps(json.loads((base / "config.json").read_text()) | changes)
    )
    sk.save({"model": hf.opened(base)}, tmp_path / "saved", files={"config.json": config})
    with pytest.raises(sk.StateError, match=message):
        sk.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    assert not (tmp_path / "out").exists()
    sk.convert(tmp_path / "saved", tmp_path / "out", to="hf", files=base)


def test_no_config_is_warned_of(base, tmp_path, caplog):
    sk.save({"model": hf.opened(base)}, tmp_path / "saved")
    sk.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    assert "There is no config.json" in caplog.text


def test_drop_leaves_keys_out_of_any_format_and_must_match(tmp_path, in_process):
    sk.save({"model": {"a": torch.ones(2), "b": torch.ones(2)}, "optimizer": {"m": torch.ones(2)}}, tmp_path / "saved")
    arguments = "convert", tmp_path / "saved", tmp_path / "out", "--to", "shardkeep", "--drop", "optimizer", "--drop"
    done = in_process(*arguments, "model/c")
    assert done.returncode and "No saved key matches 'model/c'" in done.stderr
    assert in_process(*arguments, "model/b").returncode == 0
    assert {key: list(value) for key, value in sk.read(tmp_path / "out").items()} == {"model": ["a"]}


def test_without_transformers_files_load_and_convert_and_the_lack_of_a_check_is_told(base, tmp_path):
    sk.save({"model": hf.opened(base)}, tmp_path / "saved", files=sk.inspect(base).files)
    code = f"""
import sys, torch
sys.modules["transformers"] = None
import shardkeep as sk
sk.load({{"model.norm.weight": torch.empty(32)}}, {str(base)!r})
sk.convert({str(tmp_path / "saved")!r}, {str(tmp_path / "out")!r}, to="hf")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Install transformers" in done.stderr, done.stderr


def test_only_top_level_entries_are_taken_for_training_state_and_that_is_told(tmp_path, caplog):
    weights = {"scaler": {"mean": torch.ones(2)}, "position": torch.zeros(2)}
    for name, state, expected in ("inside", {"model": weights}, 2), ("top", weights, 1):
        sk.save(state, tmp_path / name)
        assert sk.convert(tmp_path / name, tmp_path / f"{name}-hf", to="hf").tensors == expected
        assert ("left out: 'scaler'" in caplog.text) == (name == "top")

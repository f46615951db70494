"""The two forms that inference engines take a version in, against what transformers itself writes and opens."""

import json
import subprocess
import sys

import doc_pages
import hf_models
import pytest
import torch
from folders import ROOT, TESTS
from nodes import flip
from publishing import holds

import shardkeep as sk
from shardkeep._load import patching


def nudge(model):
    with torch.no_grad():
        for each in model.parameters():
            each.view(-1)[::97] *= 1.02


@pytest.fixture(params=["directory", "tcp"])
def address(request, tmp_path):
    return tmp_path / "versions" if request.param == "directory" else "tcp://127.0.0.1:0"


def test_pairs_have_the_names_of_the_files(tmp_path, address):
    model = hf_models.tiny("qwen3_moe")
    with sk.Publisher(address, dtype=torch.bfloat16) as publisher, sk.Subscriber(publisher.address) as subscriber:
        for version in 1, 2:
            nudge(model)
            publisher.publish(version, {"model": model}).wait()
        next(subscriber.pull_tensors()[1])  # an engine that fails halfway gets the version again
        number, pairs = subscriber.pull_tensors(timeout=0)
        received = dict(pairs)
        with pytest.raises(TimeoutError):
            subscriber.pull_tensors(timeout=0)
    model.bfloat16().save_pretrained(tmp_path / "theirs")
    assert number == 2 and not hf_models.differences(received, hf_models.weights_in(tmp_path / "theirs"))


def test_a_folder_follows_the_versions(tmp_path, address, monkeypatch):
    model, folder, sizes, run = hf_models.tiny("qwen3_moe"), tmp_path / "served", [], patching.Patching.run
    monkeypatch.setattr(patching.Patching, "run", lambda self, fence: (sizes.append(self.bytes), run(self, fence)))
    (tokenizer := tmp_path / "tokenizer.json").write_text("{}")
    with sk.Publisher(address) as publisher, sk.Subscriber(publisher.address) as subscriber:
        for version in 1, 2, 3:
            nudge(model)
            publisher.publish(version, {"model": model})
            if version == 3:
                flip(folder / "model.safetensors")
            assert subscriber.pull_folder(folder, files=tokenizer) == version
            assert not hf_models.differences(hf_models.opened(folder).state_dict(), model.state_dict())
        with pytest.raises(sk.ExistsError, match="no subscriber put there"):
            subscriber.pull_folder(tmp_path)
    assert json.loads((folder / "shardkeep-version.json").read_text())["version"] == 3
    assert (folder / "tokenizer.json").exists() and not list(tmp_path.glob(".*"))
    assert (sizes[1] < sizes[0] / 5) == ("tcp" not in str(address))


def test_the_example_generates_with_the_trainers_logits(tmp_path):
    hf_models.tiny("llama").save_pretrained(tmp_path / "base")
    command = [sys.executable, ROOT / "examples/publish.py", tmp_path / "versions", "--model", tmp_path / "base"]
    done = subprocess.run([*command, "--steps", "3"], capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    assert [line.endswith("equal logits") for line in done.stdout.splitlines() if "version" in line] == [True] * 3


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaded = {}
    names = {"load_weights": loaded.update}
    for block in doc_pages.blocks_of("docs/publishing.md"):
        exec(block, names)
    for weights in names["served"].state_dict(), loaded, hf_models.weights_in(tmp_path / "served"):
        assert not hf_models.differences(weights, names["model"].bfloat16().state_dict())


def test_the_golden_chain():
    shapes, root = {"embedding": (40, 64), "norm": (7,), "frozen": (16, 16)}, TESTS / "golden/v1-delta"
    for version in 1, 2, 3:
        assert holds(sk.read(root / f"step-{version:08d}"), version, shapes=shapes)
    assert '"required_features":["delta"]' in (root / "step-00000003/shardkeep-000001.json").read_text()


def test_pairs_that_are_cut_off_raise(tmp_path):
    with sk.Publisher(tmp_path) as publisher:
        publisher.publish(1, {"model": hf_models.tiny("llama")})
    with sk.Subscriber(tmp_path) as subscriber:
        next(begun := subscriber.pull_tensors()[1])
        unread = subscriber.pull_tensors()[1]
    for pairs in begun, unread:
        with pytest.raises(sk.CheckpointError, match="not all read"):
            list(pairs)


def test_a_pull_removes_no_file_of_the_user(tmp_path):
    model, folder = hf_models.tiny("llama"), tmp_path / "served"
    with sk.Publisher(tmp_path / "versions") as publisher, sk.Subscriber(publisher.address) as subscriber:
        publisher.publish(1, {"model": model})
        subscriber.pull_folder(folder)
        (folder / "scores.txt").write_text("0.9")
        publisher.publish(2, {"model": model})
        with pytest.raises(sk.ExistsError, match="scores.txt"):
            subscriber.pull_folder(folder)
        (folder / "scores.txt").unlink()
        assert subscriber.pull_folder(folder) == 2


def test_an_adapted_model_under_another_key_comes_merged_and_with_its_config(tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(hf_models.tiny("mixtral"), config)
    with sk.Publisher(tmp_path / "versions") as publisher, sk.Subscriber(publisher.address) as subscriber:
        publisher.publish(1, {"policy": model, "table": sk.Parts([sk.Shard(torch.ones(2), [2], [0])])})
        subscriber.pull_folder(tmp_path / "served", key="policy")
    model.merge_and_unload().save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(hf_models.weights_in(tmp_path / "served"), hf_models.weights_in(tmp_path / "theirs"))
    assert hf_models.opened(tmp_path / "served").config.model_type == "mixtral"

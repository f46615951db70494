"""`sk.export`: the files that go along, and a folder that is whole or absent on every kind of storage."""

import errno
import json
import os
import shutil

import hf_models as hf
import peft
import pytest
import storage_faults
import torch
import transformers
from nodes import failure_of
from object_store import s3, seaweed  # noqa: F401
from ranks import HUGGING_FACE, Died, Job, run_ranks
from torch import nn

import shardkeep as sk

PRELOAD = HUGGING_FACE
CODE = """
import os

from transformers import LlamaConfig, LlamaForCausalLM

open(os.environ["RAN"], "w").close()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""
COMPANIONS = {"tokenizer.json": "{}", "chat_template.jinja": "{{ é }}", "additional_chat_templates/tools.jinja": "x"}
COMPANIONS |= dict.fromkeys(["spm.model", "entity_vocab.json", "vocab-src.json", "tokenizer.model.v3"], "{}")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, folder = hf.tiny("llama").half(), tmp_path_factory.mktemp("llama")
    model.generation_config.update(do_sample=True, temperature=0.3)
    model.save_pretrained(folder)
    (folder / "additional_chat_templates").mkdir()
    for name, text in COMPANIONS.items():
        (folder / name).write_text(text)
    return folder


def loaded(folder, **options):
    sk.load(model := hf.sharded(hf.on_meta(folder, **options)), folder, device="cpu", cast=True)
    return model


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_only_module_is_found_beside_other_parts(llama, tmp_path):
    model, table = hf.opened(llama), sk.Parts([sk.Shard(torch.ones(2), [2], [0])])
    sk.export({"policy": model, "table": table}, tmp_path / "out", to="hf")
    assert not hf.differences(hf.weights_in(tmp_path / "out"), hf.weights_in(llama))
    with pytest.raises(sk.StateError, match="has no module, and no 'model'"):
        sk.export({"table": table}, tmp_path / "none", to="hf")


@pytest.mark.parametrize("chunk", [lambda module: module, nn.Module.state_dict], ids=["module", "state dict"])
def test_a_pipelines_chunks_are_a_model_though_a_rank_holds_none(chunk, tmp_path):
    def job(rank):
        torch.manual_seed(0)
        policy, reference = nn.Linear(2, 2), nn.Linear(2, 2)
        chunks = sk.Parts([] if rank else [chunk(policy)])
        with pytest.raises(sk.StateError, match="has the modules 'policy', 'reference'"):
            sk.export({"policy": chunks, "reference": reference}, tmp_path / "either", to="hf")
        with pytest.raises(sk.StateError, match="has the modules 'policy', 'reference'"):
            sk.export({"policy": chunks, "reference": reference}, tmp_path / "alone", to="hf", collective=False)
        sk.export({"policy": chunks}, tmp_path / "out", to="hf")
        return not hf.differences(hf.weights_in(tmp_path / "out"), policy.state_dict())

    assert run_ranks(2, job) == [True, True]


def test_every_rank_writes_and_the_files_are_those_of_a_conversion(llama, tmp_path):
    def job(rank):
        model = loaded(llama, dtype=torch.bfloat16)
        sk.save({"model": model}, tmp_path / "saved", files=sk.inspect(llama).files)
        with storage_faults.counting(tmp_path) as calls:
            report = sk.export({"model": model, "step": 3}, tmp_path / "out", to="hf", max_shard_size="10KB")
        return report, [call for call in calls if call.name == "create" and call.path.endswith(".safetensors")]

    (report, first), (same, second) = run_ranks(2, job)
    expected = {name: each.bfloat16() for name, each in hf.weights_in(llama).items()}
    assert report == same and (report.tensors, report.bytes) == (21, sum(each.nbytes for each in expected.values()))
    assert min(len(first), len(second)) >= 2
    assert not hf.differences(hf.weights_in(tmp_path / "out"), expected)
    model = hf.opened(tmp_path / "out")
    assert model.dtype == torch.bfloat16 and model.generation_config.temperature == 0.3
    assert all((tmp_path / "out" / name).read_text() == text for name, text in COMPANIONS.items())
    sk.convert(tmp_path / "saved", tmp_path / "converted", to="hf", max_shard_size="10KB")
    assert contents(tmp_path / "converted") == contents(tmp_path / "out")


def test_the_config_follows_a_grown_vocabulary_and_the_old_tokenizer_is_warned_of(llama, tmp_path, caplog):
    (model := hf.opened(llama)).resize_token_embeddings(104, mean_resizing=False)
    sk.export(model, tmp_path / "exported", to="hf")
    assert "The vocabulary has changed" in caplog.text
    sk.save({"model": model}, tmp_path / "saved", files=sk.inspect(llama).files)
    sk.convert(tmp_path / "saved", tmp_path / "converted", to="hf")
    for name in "exported", "converted":
        assert not hf.differences(hf.tensors_of(hf.opened(tmp_path / name)), hf.tensors_of(model))


def test_a_head_that_was_untied_in_training_is_kept(tmp_path):
    model = hf.tiny("llama", tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(torch.randn(96, 32))
    sk.export(model, tmp_path / "out", to="hf")
    assert not hf.differences(hf.tensors_of(hf.opened(tmp_path / "out")), hf.tensors_of(model))


def test_custom_code_is_copied_and_never_run(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("RAN", str(ran := tmp_path / "ran"))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    custom = shutil.copytree(llama, tmp_path / "custom")
    (custom / "own.py").write_text(CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    changes = {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    (custom / "config.json").write_text(json.dumps(json.loads((llama / "config.json").read_text()) | changes))
    report = sk.load(model := hf.opened(llama), custom)
    sk.save({"model": model}, tmp_path / "saved", files=report.files)
    sk.convert(tmp_path / "saved", tmp_path / "converted", to="hf")
    (plain := shutil.copytree(llama, tmp_path / "plain")).joinpath("train.py").touch()
    assert not ran.exists() and "train.py" not in sk.inspect(plain).files
    sk.export(hf.opened(tmp_path / "converted", trust_remote_code=True), tmp_path / "exported", to="hf")
    again = hf.opened(tmp_path / "exported", trust_remote_code=True)
    assert type(again).__name__ == "OwnModel" and not hf.differences(hf.tensors_of(again), hf.tensors_of(model))


def test_on_node_local_disks_the_folder_appears_on_the_first_node_with_another_ranks_file(llama, tmp_path):
    def job(rank):
        (node := tmp_path / f"node{rank}").mkdir()
        os.chdir(node)
        (node / "notes").write_text(f"of rank {rank}")
        sk.export(loaded(llama), "out", to="hf", max_shard_size="10KB", files={"README.md": "notes"} if rank else {})

    run_ranks(2, job)
    assert not hf.differences(hf.weights_in(tmp_path / "node0/out"), hf.weights_in(llama))
    assert (tmp_path / "node0/out/README.md").read_text() == "of rank 1"
    assert os.listdir(tmp_path / "node1") == ["notes"]


def test_a_bucket_gets_the_same_files_and_none_if_a_rank_fails(llama, s3, tmp_path):  # noqa: F811
    s3.proxy.fail("403", method="PUT", path=r"failed/model-00005")

    def job(rank, url):
        model = loaded(llama)
        for path in tmp_path / "out", f"{url}/out":
            sk.export(model, path, to="hf", max_shard_size="10KB")
        failed = failure_of(sk.export, model, f"{url}/failed", to="hf", max_shard_size="10KB")
        return failed, failure_of(sk.export, model, f"{url}/out", to="hf")

    for failed, taken in run_ranks(2, job, s3.url()):
        assert "model-00005" in failed[1] and taken[0] == "ExistsError"
    assert {key.removeprefix("out/"): s3.get(key) for key in s3.keys("")} == contents(tmp_path / "out")
    assert "index.json" in s3.proxy.seen("PUT", "/out/")[-1].path
    sk.convert(llama, s3.url("converted"), to="hf", max_shard_size="10KB")
    assert sk.diff(s3.url("converted"), llama).ok


@pytest.mark.parametrize("fault", ["full", "killed"])
def test_a_failure_on_one_rank_leaves_the_old_model_and_the_next_export_clears_up(fault, llama, tmp_path):
    out = shutil.copytree(llama, tmp_path / "out")

    def job(rank):
        model, action = loaded(llama), storage_faults.kill if fault == "killed" else storage_faults.fail(errno.ENOSPC)
        with storage_faults.injecting(tmp_path, 1 if rank else None, action, among=lambda call: call.name == "pwrite"):
            return failure_of(sk.export, model, out, to="hf", max_shard_size="10KB", overwrite=True, timeout=20)

    with Job(2, job) as ranks:
        first, second = ranks.results()
    assert first[2] == [1] and isinstance(second, Died) == (fault == "killed")
    assert contents(out) == contents(llama)
    report = sk.export(hf.opened(llama), out, to="hf", max_shard_size="10KB", overwrite=True)
    assert "model.safetensors" in report.replaced and os.listdir(tmp_path) == ["out"]
    assert not hf.differences(hf.weights_in(out), hf.weights_in(llama))


def test_nothing_but_a_model_is_overwritten(llama, tmp_path):
    model, out = hf.opened(llama), shutil.copytree(llama, tmp_path / "out")
    with pytest.raises(sk.ExistsError, match="overwrite"):
        sk.export(model, out, to="hf")
    (out / "thesis.tex").write_text("mine")
    with pytest.raises(sk.ExistsError, match=r"thesis\.tex"):
        sk.export(model, out, to="hf", overwrite=True)
    sk.save({"model": model, "step": 5}, tmp_path / "run")
    with pytest.raises(sk.ExistsError, match="not a Hugging Face model"):
        sk.export(model, tmp_path / "run", to="hf", overwrite=True)
    assert sk.read(tmp_path / "run", keys="step") == {"step": 5}
    (out / "thesis.tex").unlink()
    with pytest.raises(sk.ExistsError, match="not an adapter"):
        sk.export(peft.get_peft_model(model, peft.LoraConfig()), out, to="peft", overwrite=True)
    assert contents(out) == contents(llama)


def test_replicas_are_written_once_and_must_be_equal(llama, tmp_path):
    def job(rank):
        model = nn.parallel.DistributedDataParallel(hf.opened(llama))
        sk.export(torch.compile(model), tmp_path / "out", to="hf")
        model.module.model.norm.weight.data += rank
        return failure_of(sk.export, model, tmp_path / "apart", to="hf")

    assert all("model.norm.weight" in message for _, message, *_ in run_ranks(2, job))
    assert os.listdir(tmp_path) == ["out"] and not hf.differences(hf.weights_in(tmp_path / "out"), hf.weights_in(llama))


def test_a_call_that_one_rank_gets_wrong_fails_on_all(llama, tmp_path):
    def job(rank):
        model, out = loaded(llama), tmp_path / "out"
        wrong = {"to": "gguf"}, {"dtype": "bfloat16"}, {"max_shard_size": "20KB"}
        right = {"to": "hf", "max_shard_size": "10KB"}
        return [failure_of(sk.export, model, out, **right | (options if rank else {}))[1] for options in wrong]

    for to, dtype, size in run_ranks(2, job):
        assert "not 'gguf'" in to and "same arguments" in dtype and "same arguments" in size
    assert not os.listdir(tmp_path)


def test_what_is_no_whole_model_is_refused(llama, tmp_path):
    model, short = hf.opened(llama), hf.opened(llama)
    del short.model.layers[1]
    for state, message in [
        (hf.on_meta(llama), "meta tensor"),
        (short, r"would lack 'model\.layers\.1\."),
        (nn.ModuleDict({"student": model, "teacher": short}), "several models, at 'student', 'teacher'"),
        ({"actor": model, "critic": short}, "'actor', 'critic'"),
        ([model], "not a list"),
    ]:
        with pytest.raises(sk.StateError, match=message):
            sk.export(state, tmp_path / "out", to="hf")
    assert not os.listdir(tmp_path)


def test_the_generation_config_is_loaded_and_keeps_the_users_settings_through_an_export(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "hub")
    settings = {"eos_token_id": [2, 7], "temperature": 0.3, "top_k": 9}  # which save_pretrained refuses: no do_sample
    (folder / "generation_config.json").write_text(json.dumps(settings))
    model = hf.on_meta(folder)
    model.generation_config.top_k = 5
    with pytest.raises(sk.StateError):
        sk.load({"model": model, "absent": torch.ones(1)}, folder, device="cpu")
    assert model.generation_config.eos_token_id == 2
    sk.load(model, folder, device="cpu")
    model.generation_config.pad_token_id = 1
    sk.export(model, tmp_path / "out", to="hf", files={})
    written = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert written.items() >= (settings | {"top_k": 5, "pad_token_id": 1}).items()

"""The Trainer's page, its example, and a step that an earlier release saved."""

import json
import shutil

import pytest

pytest.importorskip("trl")

import doc_pages
import hf_models
import torch
import transformers
import trl
from folders import ROOT, TESTS
from trainer_runs import data, model_of, on_ranks, steps_in, tokenizer, train

import shardkeep as sk


def test_the_page(tmp_path):
    model_of("dense").save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    args = trl.SFTConfig(str(tmp_path / "run"), max_steps=2, use_cpu=True, bf16=False, report_to=[])
    names = {"model": str(tmp_path / "base"), "args": args, "data": data()}
    for block in doc_pages.blocks_of("docs/trainer.md"):
        exec(block, names)
    saved = sk.read(tmp_path / "run/checkpoint-2")["model"]
    assert not hf_models.differences(hf_models.opened(tmp_path / "run").state_dict(), saved)


def test_the_example_goes_on_at_another_world_size(tmp_path):
    model_of("dense").save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "book.txt").write_text("\n".join(map(str, range(2, 40))))

    def run(steps):
        import runpy
        import sys

        options = ["--model", tmp_path / "base", "--steps", steps, "--save-every", 1]
        sys.argv[1:] = map(str, [tmp_path / "book.txt", tmp_path / "run", *options])
        runpy.run_path(str(ROOT / "examples/with_trainer.py"), run_name="__main__")

    on_ranks(2, run, 2)
    first = sk.inspect(tmp_path / "run/checkpoint-2")
    on_ranks(1, run, 3)
    assert steps_in(tmp_path / "run") == [2, 3] and sk.inspect(tmp_path / "run/checkpoint-2") == first
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run").eos_token == "1"
    assert torch.isfinite(hf_models.logits(hf_models.opened(tmp_path / "run"))).all()


def test_the_golden_step_resumes(tmp_path):
    golden = TESTS / "golden/v1-trainers"
    shutil.copytree(golden / "trainer", tmp_path / "run")
    resumed = train(tmp_path / "run", resume=True, seed=1, max_steps=4)
    assert len(resumed.seen) == 8
    for step, loss in json.loads((golden / "losses.json").read_text()).items():
        assert resumed.losses[int(step)] == pytest.approx(loss, abs=1e-4)

"""The code on the pages under docs/ runs. `doc_pages.RUN_BY` names the test that must run all blocks of each page."""

import ast
import importlib.util
import json
import os
import re
import shlex
from pathlib import Path

import nodes
import pytest
import torch
import torch.distributed.checkpoint as dcp
from doc_pages import BLOCK, RUN_BY, every_block_must_run, pages_run_by
from folders import ROOT
from megatron_ranks import with_megatron
from object_store import s3, seaweed  # noqa: F401
from ranks import run_ranks
from safetensors.torch import load_file
from states import exact
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardkeep as sk

# ruff: noqa: F811

GPT = ROOT / "tests/fixtures/megatron/gpt_tp2_pp2"


def blocks_of(page, language="python"):
    return re.findall(
        rf"^ *```(?:{language})\n(.*?)^ *```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE
    )


def commands_of(page):
    lines = "".join(blocks_of(page, "sh|console")).splitlines()
    return [
        shlex.split(match[1], comments=True) for line in lines if (match := re.match(r"(?:\$ )?shardkeep (.*)", line))
    ]


def run(code, **names):
    """Run the code, and return the names that it leaves."""
    names["__name__"] = "__main__"
    exec("".join(code), names)
    return names


@pytest.fixture(autouse=True)
def work_in(tmp_path, monkeypatch):
    """Ranks start in the directory that this process has."""
    monkeypatch.chdir(tmp_path)


def test_every_page_with_a_python_block_has_a_test():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    assert {page.relative_to(ROOT).as_posix() for page in pages if BLOCK.search(page.read_text())} == set(RUN_BY)
    for test in RUN_BY.values():
        file, function = test.split("::")
        assert pages_run_by(ROOT / "tests" / file, function)
        module = ast.parse((ROOT / "tests" / file).read_text())
        assert function in [node.name for node in module.body if isinstance(node, ast.FunctionDef)], test


def test_a_test_that_leaves_out_a_block_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n\n```python\ny = 2\n```\n")
    with every_block_must_run(page):
        run(blocks_of(page))
    with pytest.raises(AssertionError, match=r"lines \[5\]"), every_block_must_run(page):
        run(blocks_of(page)[0])
    with pytest.raises(AssertionError, match=r"lines \[1, 5\]"), every_block_must_run(page):
        blocks_of(page)


def test_state():
    code = blocks_of("state.md")

    def job(rank):  # in a process of its own, since it registers a class
        return run(code)["report"].loaded

    assert run_ranks(1, job, init=False) == [["net/weight", "net/bias"]]


def test_training():
    code = blocks_of("training.md")

    def job(rank):
        torch.multiprocessing.set_start_method("fork", force=True)
        first, again = run(code), run(code)
        assert (first["start"], again["start"]) == (0, 100)
        assert exact(again["model"].state_dict()) == exact(first["model"].state_dict())
        first["sampler"].load_state_dict(sk.read("run/step-00000080")["data"])
        assert len(list(first["sampler"].track(first["loader"]))) == 20  # the loader of the second block

    run_ranks(1, job, init=False)
    assert sk.Checkpointer("run").steps() == [60, 80, 100]


def test_average(tmp_path, monkeypatch, in_process):
    monkeypatch.chdir(tmp_path)
    with sk.Checkpointer("run") as ckpt:
        for step in range(10):
            ckpt.save(step, {"model": {"w": torch.tensor([float(step)])}})
    for name, value in ("base", 0.0), ("tuned", 4.0):
        sk.save({"w": torch.tensor([value])}, name)
    assert [in_process(*command).returncode for command in commands_of("average.md")] == [0, 0, 0]
    assert sk.read("run/average-5-to-9")["model"]["w"] == 7 and sk.read("merged")["w"] == 3
    assert load_file("final/model.safetensors")["w"] == 4.5


def test_monitoring(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("WARNING", "shardkeep")  # and puts it back afterwards
    monkeypatch.setattr("logging.root.handlers", [])
    run("".join(blocks_of("monitoring.md")))
    printed = capsys.readouterr()
    assert "Saved step 1" in printed.err and "shardkeep.save.write" in printed.out


def test_runs(capsys):
    model = torch.nn.Linear(8, 8)
    with sk.Checkpointer("run") as ckpt:
        for step in (100, 200):
            ckpt.save(step, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())})
    assert run(blocks_of("runs.md"))["report"].dropped == ["optimizer"]
    assert capsys.readouterr().out == "".join(f"{step} {model.weight.norm().item()}\n" for step in (100, 200))
    assert list(sk.read(ckpt.path(100))) == ["model"]


def test_async():
    names = run(blocks_of("async.md"))
    saved = sk.read(names["report"].path)
    assert saved["optimizer"]["state"]["model.weight"]["step"] == 1
    assert not torch.equal(saved["model"]["weight"], names["model"].weight)


def test_node_local(tmp_path):
    saving, loading = blocks_of("node-local.md")

    def save(rank):
        run(saving.replace("/nvme", f"{tmp_path}/node{rank // 2}"), sk=sk, state=nodes.state_of())

    def load(rank):
        state = nodes.state_of(dim=1, filled=False)
        report = run(loading.replace("/nvme", f"{tmp_path}/node{2 - rank}"), sk=sk, state=state)["report"]
        assert torch.equal(state["w"].tensor, nodes.part(nodes.SMALL, 1).tensor) and report.peer_bytes

    run_ranks(4, save)
    run_ranks(3, load)


def test_tiers(s3, tmp_path):
    code = "".join(blocks_of("tiers.md")).replace("s3://bucket/run", url := s3.url("run"))

    def job(rank):
        with run(code.replace("/nvme", f"{tmp_path}/node{rank}"))["ckpt"] as ckpt:
            for step in range(1, 8):
                ckpt.save(step, nodes.state_of(seed=step))

    run_ranks(2, job)
    assert sk.Checkpointer(url).steps()[-1] == 7
    assert torch.equal(sk.read("node1/run/step-00000007")["w"], nodes.whole(nodes.SMALL, 7))


def check_megatron_page(code, run_ranks):
    def job(rank):
        names = run(code)
        assert names["loaded"]["iteration"] == 100
        return names["rows"].tolist()

    rows = run_ranks(2, job)
    assert sk.inspect("ckpt").format == "shardkeep" and sk.read("ckpt")["weight"].tolist() == rows[0] + rows[1]


def test_megatron():
    if not importlib.util.find_spec("megatron.core"):
        pytest.skip("needs megatron-core")
    installing, saving = blocks_of("megatron.md")
    code = installing + saving.replace("shardkeep.megatron", "megatron.core")
    with_megatron(lambda run_ranks: check_megatron_page(code, run_ranks))


def test_megatron_without_installing():
    check_megatron_page(blocks_of("megatron.md")[1], run_ranks)


@pytest.fixture
def megatron_run(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/iter_0000042").symlink_to(GPT / "checkpoint")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_other_formats(megatron_run):
    with_dcp, *with_shardkeep = blocks_of("other-formats.md")

    def fresh():
        model = torch.nn.Linear(3, 2)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def held(model, optimizer, **_):
        return exact([model.state_dict(), optimizer.state_dict()["state"]])

    trained = fresh()
    trained["model"](torch.ones(3)).sum().backward()
    trained["optimizer"].step()
    dcp.save(dict(zip(["model", "optim"], get_state_dict(*trained.values()), strict=True)), checkpoint_id="old")
    assert held(**run(with_dcp, **fresh())) == held(**(ours := run(with_shardkeep, **fresh()))) == held(**trained)
    assert sk.verify("new").ok and ours["saved"]["args"].num_layers


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_convert(megatron_run, in_process):
    weights = {"w": torch.randn(3, 2)}
    sk.save({"model": weights, "step": 3}, "ckpt")
    dcp.save(weights, checkpoint_id="old-dcp")
    os.symlink("gpt", "Qwen3-8B")  # a Hugging Face model, once the command before has written it
    assert [in_process(*command).returncode for command in commands_of("convert.md")] == [0, 0, 0]
    assert exact(load_file("export/model.safetensors")) == exact({"w": weights["w"].bfloat16()})
    assert sk.inspect("start").format == "megatron"
    assert exact(sk.read(run(blocks_of("convert.md"))["report"].path)) == exact(weights)


def test_bench(in_process):
    """A run is only planned here: the page names hosts, and 512 ranks."""
    config = {"hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 12288, "num_hidden_layers": 36}
    os.mkdir("Qwen3-8B")
    Path("Qwen3-8B/config.json").write_text(json.dumps(config | {"vocab_size": 151936}))
    commands = commands_of("bench.md")
    assert {command[1] for command in commands} == {"datasize", "run"}
    for command in commands:
        done = in_process(*command, *["--what-if"] * (command[1] == "run"))
        assert done.returncode == 0 and "would be refused" not in done.stdout, done

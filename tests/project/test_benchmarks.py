"""The benchmarks run, at a tiny size, and judge their figures rightly. No test here asserts a speed."""

import gc
import importlib
import json
import runpy
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
from folders import ROOT
from ranks import run_ranks

BENCHMARKS = ROOT / "benchmarks"
#: Before these releases, DCP reads Hugging Face files on one thread, and its consolidation on all ranks has no index.
DCP_THREADS, DCP_INDEX = pytest.mark.since(torch="2.9"), pytest.mark.since(torch="2.12")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


def with_a_frozen_heap(function, *args):
    """Each trial collects garbage first, and walking torch's own objects would take most of the test's time."""
    gc.freeze()
    return function(*args)


@pytest.mark.parametrize(
    ("suites", "contenders", "count"),
    [
        (["disk", "small"], ["shardkeep", "dcp:4-threads", "safetensors", "torch.save", "raw"], 6),
        (["memory"], ["shardkeep"], 4),  # each contender takes four new jobs
        pytest.param(["hf"], ["shardkeep", "dcp:1-thread", "from_pretrained"], 1, marks=DCP_THREADS),
        pytest.param(
            ["export"], ["shardkeep", "one-file", "save_pretrained", "dcp:every-rank", "raw"], 2, marks=DCP_INDEX
        ),
    ],
    ids=["speed", "memory", "hf", "export"],
)
def test_the_core_suites_run_and_report_every_target(suites, contenders, count, tmp_path, monkeypatch, capsys):
    # In this process, and with the tests' fork server started first, so that nothing imports torch again.
    run_ranks(1, lambda rank: None, init=False)
    results = tmp_path / "results.json"
    options = ["--suites", *suites, "--contenders", *contenders, "--scale", "0.002", "--repeats", "1"]
    monkeypatch.setattr(sys, "argv", ["run.py", *options, "--directory", str(tmp_path), "--json", str(results)])
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness.ranks import launch

    for suite in suites:
        module = importlib.import_module(f"suites.{suite}")
        monkeypatch.setattr(module, "launch", lambda size, *work: launch(size, with_a_frozen_heap, *work))
    runpy.run_path(str(BENCHMARKS / "run.py"))["main"]()
    printed = capsys.readouterr().out
    rows = {row["row"]: row for row in json.loads(results.read_text())["rows"]}
    assert len(rows) == count
    assert all(row["targets"] and name in printed for name, row in rows.items())
    if "disk" in suites:
        assert [target["peer"] for target in rows["cold-load"]["targets"]] == contenders[1:]
    assert list(tmp_path.iterdir()) == [results]


def test_the_made_up_ranks_fit_the_planner(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness.layouts import Job, manifest_of

    from shardkeep._formats.native import manifest
    from shardkeep._save.global_plan import plan_globally

    job = Job("fsdp", 64, 1)
    data = manifest_of(plan_globally(job.local_plans()).plan, job.votes())
    assert manifest.decode(data, "the benchmark").world_size == 64


def test_a_target_is_judged_by_medians_against_the_peers_best_variant(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness import report
    from harness.suite import Limit, Ratio, Row

    samples = {"shardkeep": [1, 2, 90], "dcp:a": [8, 8, 8], "dcp:b": [1, 3, 9], "raw": [2, 2, 2]}
    row = Row("save", tuple(samples), (Ratio("dcp", 2), Ratio("raw", 0.8), Ratio("absent", 1), Limit(1.5)))
    judged = report.judge("disk", row, samples)
    assert judged["targets"] == [
        {"peer": "dcp:b", "ratio": 1.5, "least": 2, "met": False},
        {"peer": "raw", "ratio": 1, "least": 0.8, "met": True},
        {"most": 1.5, "met": False},
    ]
    assert report.table([judged]).count("MISSED") == 2


def test_the_chart_shows_each_peers_best_median(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness import chart, machine, report
    from harness.suite import Row

    samples = {"shardkeep": [1, 2.25, 90], "dcp:a": [8.5, 8.5, 8.5], "dcp:b": [1, 3.75, 9]}
    rows = [report.judge("disk", Row(name, tuple(samples)), samples) for name in ("save", "not-a-headline")]
    chart.draw({"machine": machine.describe(tmp_path), "ranks": 2, "scale": 0.5, "rows": rows}, tmp_path / "chart.svg")
    texts = [each.text for each in ElementTree.parse(tmp_path / "chart.svg").findall(".//{*}text")]
    assert [text for text in texts if text.endswith(" s")] == ["2.25 s", "3.75 s"]
    assert {"shardkeep", "PyTorch DCP", chart.ROWS["save"]} <= set(texts)
    assert any("0.5 of the sizes" in text for text in texts)


def test_the_data_check_agrees_across_layouts_and_sees_one_wrong_bit():
    def rank(rank):
        sys.path.insert(0, str(BENCHMARKS))
        from harness.states import State

        shapes = {"a": (6, 10), "b": (6, 10), "norm": (8,)}
        rows, columns = State(shapes).fill(), State(shapes, axis=-1).fill()
        for key in shapes:
            wholes = []
            for state, dim in (rows, 0), (columns, -1):
                parts = [None, None]
                dist.all_gather_object(parts, state.local[key].view(torch.int16).tolist())
                wholes.append(torch.cat([torch.tensor(part) for part in parts], dim))
            assert torch.equal(*wholes)
        assert not torch.equal(rows.local["a"].view(torch.int16), rows.local["b"].view(torch.int16))
        rows.check("it")
        rows.local["b"].view(torch.int16)[2, 3] ^= 1
        with pytest.raises(AssertionError, match="wrong data into 'b'"):
            rows.check("it")

    run_ranks(2, rank)


def test_every_suite_imports_without_the_tests_own_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    done = subprocess.run([sys.executable, BENCHMARKS / "run.py", "--list"], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    suites = {path.stem for path in (BENCHMARKS / "suites").glob("[!_]*.py")}
    assert {line.split()[0] for line in done.stdout.splitlines()} == suites


def test_the_page_has_a_figure_for_every_row_and_no_target(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness import machine, page, report

    suites = [importlib.import_module(f"suites.{path.stem}") for path in BENCHMARKS.glob("suites/[a-z]*.py")]
    figures = dict(enumerate((row for suite in suites for row in suite.ROWS), 101))
    rows = [
        report.judge("any", row, {name: [900 if "4-threads" in name else figure] for name in row.contenders})
        for figure, row in figures.items()
    ]
    page.write({"machine": machine.describe(tmp_path), "ranks": 2, "scale": 1, "rows": rows}, tmp_path / "page.md")
    text = (tmp_path / "page.md").read_text()
    assert [row.name for figure, row in figures.items() if f"| {figure}" not in text] == []
    assert "| 900" not in text and "missed" not in text.lower()

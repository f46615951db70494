"""The reports of `shardkeep bench run`, from timings whose figures are known."""

import json
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import pytest

import shardkeep
from shardkeep._bench.checks import survey
from shardkeep._bench.measured import Measured, Results, Timing, generation_share
from shardkeep._bench.page_cache import Eviction, cache_phrase
from shardkeep._bench.report import page as html
from shardkeep._bench.report import stragglers, write_reports
from shardkeep._bench.settings import Settings
from shardkeep._bench.summary import departures, summarise
from shardkeep._bench.workload import LLAMAS
from shardkeep._storage.posix import PosixDirectory

GIB = 2**30
START = "2030-01-02T03:04:05+00:00"


def summary(writes, reads=(), hosts="aabb", gib=(1, 1, 1, 1), text="evicted", **settings):
    model, layout = LLAMAS["llama3-8b"]
    counts = [count * GIB for count in gib]
    results = Results(
        settings=Settings(model=model, layout=layout, processes=len(hosts), folder=text, **settings),
        hosts=list(hosts),
        writes=[Timing(bytes=counts, seconds=[max(own)] * len(own), io_seconds=own) for own in writes],
        reads=[Timing(bytes=counts, seconds=own) for own in reads],
        cache=text,
        generation_share=0.01,
        notes=[text],
    )
    return summarise(results, START, START, text)


class Page(HTMLParser):
    def __init__(self, directory):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((directory / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_metrics_use_the_slowest_rank(tmp_path):
    directory = write_reports(summary([[1, 1, 2, 1], [1, 4, 1, 1]], [[0.25, 0.25, 0.25, 0.5]]), tmp_path)
    assert directory == tmp_path / "checkpointing/llama3-8b/20300102_030405"
    saved = json.loads((directory / "summary.json").read_text())
    assert saved["metric"] == {
        "save_checkpoint_io_mean_GB_per_second": 1.5,
        "save_checkpoint_io_stdev_GB_per_second": 0.5,
        "save_checkpoint_duration_mean_seconds": 3,
        "save_checkpoint_duration_stdev_seconds": 1,
        "load_checkpoint_io_mean_GB_per_second": 8,
        "load_checkpoint_io_stdev_GB_per_second": 0,
        "load_checkpoint_duration_mean_seconds": 0.5,
        "load_checkpoint_duration_stdev_seconds": 0,
        "checkpoint_size_GB": 4,
    }
    assert [each["slowest_rank"] for each in saved["write"]["checkpoints"]] == [2, 1]
    assert saved["official"] is False


def test_runs_in_the_same_second_keep_their_own_reports(tmp_path):
    first, second = (write_reports(summary([], [[seconds] * 4]), tmp_path) for seconds in (1, 2))
    assert "4.00 GiB/s" in Page(first).text and "2.00 GiB/s" in Page(second).text
    assert not any(key.startswith("save") for key in json.loads((first / "summary.json").read_text())["metric"])


@pytest.mark.parametrize(
    "seconds, hosts, gib, expected",
    [
        ([1, 1, 3, 3], "aabb", (1, 1, 1, 1), ": b (3.0x)."),
        ([1, 1, 2, 1], "aaaa", (1, 1, 1, 1), ": rank 2 on a (2.0x)."),
        ([1, 1, 1, 3], "aabb", (1, 1, 1, 1), ": rank 3 on b (3.0x)."),
        ([1, 1, 3, 3], "aabb", (1, 1, 3, 3), "No stragglers."),
        ([1, 1, 1, 1], "aaab", (1, 1, 1, 1), "No stragglers."),
    ],
)
def test_a_straggler_is_slow_for_its_bytes(seconds, hosts, gib, expected):
    assert stragglers(summary([seconds], hosts=hosts, gib=gib).write).endswith(expected)


@pytest.mark.parametrize("shared", [False, True])
def test_a_cache_that_kept_what_each_of_many_hosts_reads_is_reported(shared):
    size = 128 * GIB if shared else GIB
    kept = [Eviction(size, resident=GIB, direct=size)] * 128
    assert cache_phrase(kept, 128 * GIB, False).startswith("NOT bypassed: 100% of the bytes")
    assert cache_phrase([Eviction(size, direct=size)] * 128, 128 * GIB, False).startswith("evicted")


@pytest.mark.parametrize(("cores", "hosts", "share"), [(64, "aaaa", 0.025), (2, "aaaa", 0.2), (2, "aaab", 0.15)])
def test_making_data_spreads_over_threads_only_as_far_as_there_are_cores(cores, hosts, share):
    ranks = [Measured(GIB, 10.0, 9.0, making_seconds=1.0, threads=4, cores=cores)] * 4
    assert generation_share([ranks, ranks], hosts) == pytest.approx(share)


def test_the_page_marks_stragglers_and_says_how_the_run_differs(tmp_path):
    page = Page(write_reports(summary([[1, 1, 1, 3]], scale=0.5, simulate=True, division="closed"), tmp_path))
    assert sum(attributes.get("class") == "slow" for _, attributes in page.tags) == 2  # rank 3, and its host
    for words in ("not official MLPerf", "--scale 0.5", "--simulate", "first 4 of", "at least 4 ranks"):
        assert words in page.text


def test_the_page_shows_any_text_as_text_and_loads_nothing(tmp_path):
    odd = '"></title></svg><script src=x>&amp;\u202e'
    page = Page(write_reports(summary([[1, 1, 1, 3]], [[1] * 4], ["a", "a", odd, odd], text=odd), tmp_path))
    plain = Page(write_reports(summary([[1, 1, 1, 3]], [[1] * 4]), tmp_path))
    assert page.tags == plain.tags
    assert odd[:-1] + "\\u202e" in page.text and "\u202e" not in page.text
    assert not any(tag == "script" or {"src", "href"} & set(attributes) for tag, attributes in page.tags)


def test_the_page_spells_out_what_cannot_be_shown():
    odd = "a\x1b[2J\n\udcff"
    assert "a\\x1b[2J\\n\\udcff" in html(summary([[1, 1, 1, 3]], hosts=[odd] * 4, text=odd)).encode().decode()


def test_a_run_replaces_old_checkpoints_and_a_later_one_reads_and_removes_only_its_own(tmp_path):
    def bench(*flags):
        line = [sys.executable, "-m", "shardkeep", "bench", "run", "-m", "llama3-405b", "-np", "24", "--simulate"]
        line += ["--scale", "1e-5", "-cf", tmp_path / "c", "-rd", tmp_path / "r", *flags]
        done = subprocess.run(line, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    folder = tmp_path / "c/llama3-405b"
    shardkeep.save({"old": 1}, folder / "bench-0001")
    shardkeep.save({"mine": 1}, folder / "other")
    done = bench("-ncw", "2", "-ncr", "0")
    assert "not official MLPerf" in done.stdout and "writing checkpoint 2 of 2" in done.stderr
    assert "only have had a late turn" in done.stdout
    [first] = tmp_path.glob("r/checkpointing/llama3-405b/*/summary.json")
    saved = [shardkeep.inspect(path).entries for path in folder.glob("bench-*")]
    stored = {sum(entry.bytes for entry in entries.values()) for entries in saved}
    assert stored == {json.loads(first.read_text())["total_bytes"]}

    printed = json.loads(bench("-ncw", "0", "-ncr", "2", "--cleanup", "--json").stdout)
    assert printed["metric"] == json.loads(Path(printed["results_dir"], "summary.json").read_text())["metric"]
    assert printed["write"] is None and {each["bytes"] for each in printed["read"]["checkpoints"]} == stored
    assert list(folder.iterdir()) == [folder / "other"]


def test_a_stack_in_an_error_keeps_its_lines(in_process, monkeypatch, tmp_path):
    def fail(settings, show):
        raise shardkeep.CheckpointError("Rank 1 died.\nStack of rank 1:\n  File \x1b[2J")

    monkeypatch.setattr("shardkeep._bench.run.run", fail)
    done = in_process("bench", "run", "-m", "llama3-8b", "-cf", tmp_path, "-rd", tmp_path)
    assert (done.returncode, done.stderr) == (2, "Error: Rank 1 died.\nStack of rank 1:\n  File \\x1b[2J\n")


@pytest.mark.parametrize(
    ("changes", "idle", "rule"),
    [
        ({}, 30, None),
        ({"writes": 0}, 31, "within 30 s"),
        ({"reads": 0}, 0, None),
        ({"reads": 3}, 0, "10 reads"),
        ({"accelerator": None}, 0, "needs --accelerator-type"),
        ({"folder": "/dev/shm/llama3-8b", "results_dir": "/dev/shm/new/results"}, 0, "another filesystem"),
        ({"folder": "/dev/shm/llama3-8b", "results_dir": "/results"}, 0, None),
        ({"model": LLAMAS["llama3-70b"][0], "layout": LLAMAS["llama3-70b"][1]}, 0, "only of llama3-8b"),
    ],
)
def test_each_departure_from_the_closed_division_is_noted(changes, idle, rule):
    model, layout = LLAMAS["llama3-8b"]
    usual = {"model": model, "layout": layout, "processes": 8, "division": "closed", "accelerator": "b200"}
    notes = [note for note in departures(Settings(**usual | changes), "a" * 8, idle) if "division" in note]
    assert [rule in note for note in notes] == ([True] if rule else [])


def test_a_run_that_only_reads_knows_how_old_the_checkpoints_are(tmp_path):
    model, layout = LLAMAS["llama3-8b"]
    shardkeep.save({"a": 1}, tmp_path / "bench-0001")
    with mock.patch("time.time", return_value=time.time() + 100):
        found = survey(
            Settings(model=model, layout=layout, processes=8, writes=0, reads=1), PosixDirectory(str(tmp_path))
        )
    assert 100 <= found.age < 160


def test_the_gap_between_two_runs_ends_when_the_second_starts():
    model, layout = LLAMAS["llama3-8b"]
    settings = Settings(model=model, layout=layout, processes=1, division="open", accelerator="b200")
    reads = [Timing(bytes=[1], seconds=[1.0])]
    results = Results(
        settings=settings, hosts=["a"], writes=[], reads=reads, cache="", generation_share=0, written_at=1000
    )
    for start, is_late in ("1970-01-01T00:17:10+00:00", False), ("1970-01-01T00:17:11+00:00", True):
        found = summarise(results, start, start)
        assert any("within 30 s" in note for note in found.notes) == is_late and found.accelerator == "b200"

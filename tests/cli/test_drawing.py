"""`shardkeep inspect --layouts`."""

import json
import re
import textwrap

import pytest
import torch
from commands import command, rows
from folders import ROOT, TESTS
from ranks import run_ranks
from safetensors import safe_open

import shardkeep as sk
from shardkeep._cli.drawing import show_layouts
from shardkeep._io.source import ShardInfo
from shardkeep._tools.layouts import LayoutInfo

#: For each tensor, its shape and a function from a rank to the offset and shape of each box that it holds.
CUTS = {
    "uneven": ((10,), lambda r: [((3 * r,), (min(3, 10 - 3 * r),))]),
    "copied": ((4, 8), lambda r: [((0, 4 * (r % 2)), (4, 4))]),
    "strided": ((2, 8), lambda r: [((0, r + k), (2, 1)) for k in (0, 4)]),
    "bricks": ((8, 8), lambda r: [[((0, 0), (2, 8)), ((2, 0), (6, 3)), ((2, 3), (3, 5)), ((5, 3), (3, 5))][r]]),
    "cube": ((2, 4, 4), lambda r: [((k, 2 * (r // 2), 2 * ((r + k) % 2)), (1, 2, 2)) for k in (0, 1)]),
}
DRAWN = {
    "uneven": """
        0     3     6     9     10
        ┌─────┬─────┬─────┬─────┐
        │ 0   │ 1   │ 2   │ 3   │
        └─────┴─────┴─────┴─────┘""",
    "copied": """
          0     4     8
        0 ┌─────┬─────┐
          │ 0,2 │ 1,3 │
        4 └─────┴─────┘
        shard      held by  written by
        [0:4,0:4]  0,2      0""",
    "strided": """
          0     1     2     3     4     5     6     7     8
        0 ┌─────┬─────┬─────┬─────┬─────┬─────┬─────┬─────┐
          │ 0   │ 1   │ 2   │ 3   │ 0   │ 1   │ 2   │ 3   │""",
    "bricks": """
          0     3     8
        0 ┌───────────┐
          │ 0         │
        2 ├─────┬─────┤
          │ 1   │ 2   │
        5 │     ├─────┤
          │     │ 3   │
        8 └─────┴─────┘""",
    "cube": """
        dim 0 = 1:2
          0     2     4
        0 ┌─────┬─────┐
          │ 1   │ 0   │
        2 ├─────┼─────┤
          │ 3   │ 2   │""",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("layouts")

    def save(rank):
        state = {
            key: sk.Parts([sk.Shard(torch.ones(size), shape, offset) for offset, size in boxes(rank)])
            for key, (shape, boxes) in CUTS.items()
        }
        sk.save(state | {"norm": torch.ones(4), "large": torch.ones(4096, 1024), "step": 1}, path)

    run_ranks(4, save)
    return path


@pytest.mark.parametrize("key", DRAWN)
def test_drawings(in_process, saved, key):
    text = in_process("inspect", saved, "--layouts", "--keys", key).stdout
    assert textwrap.indent(textwrap.dedent(DRAWN[key]), "  ") in text


def test_json_has_the_holders_that_saved_and_the_writers_whose_files_have_the_bytes(in_process, saved):
    layouts = {
        each["keys"][0]: each
        for each in json.loads(in_process("inspect", saved, "--layouts", "--json").stdout)["layouts"]
    }
    stored = [
        (rank, name)
        for rank, file in enumerate(sorted(saved.glob("*/rank-*")))
        for name in safe_open(file, "pt").keys()  # noqa: SIM118
    ]
    for key, (_, boxes) in CUTS.items():
        shards = layouts[key]["shards"]
        held = {(rank, tuple(each["offset"]), tuple(each["shape"])) for each in shards for rank in each["holders"]}
        assert held == {(rank, *box) for rank in range(4) for box in boxes(rank)}
        for shard in shards:
            box = ",".join(f"{at}:{at + n}" for at, n in zip(shard["offset"], shard["shape"], strict=True))
            assert shard["writers"] == [rank for rank, name in stored if name == f"{key}[{box}]"]
    writers = [rank for rank, name in stored if name == "norm[0:4]"]
    assert layouts["norm"]["shards"] == [{"offset": [0], "shape": [4], "holders": None, "writers": writers}]
    assert json.loads(in_process("inspect", saved, "--json").stdout)["layouts"] is None


def test_it_says_what_is_not_recorded(in_process, saved):
    text = in_process("inspect", saved, "--layouts").stdout
    assert re.search(r"norm\n  \[4\], whole, written by rank \d. Who else held it is not recorded", text)
    assert "[4096, 1024], whole on ranks 0-3, written by ranks 0-3." in text
    assert "No tensor to draw." in in_process("inspect", saved, "--layouts", "--keys", "step").stdout
    megatron = TESTS / "fixtures/megatron/uneven/checkpoint"
    text = in_process("inspect", megatron, "--layouts", "--keys", "empty_middle").stdout
    assert "rank that wrote each" in text and "│ 0   │ 2   │ 3   │" in text and "not recorded" in text


def test_whole_tensors_that_share_a_line_have_one_writer_each(capsys):
    show_layouts([LayoutInfo(["a", "b"], (2,), [ShardInfo((0,), (2,), None, (1, 2))])], everything=False)
    assert "[2], whole, each written by one of ranks 1" in capsys.readouterr().out


def test_ascii(saved):
    text = command("inspect", saved, "--layouts", "--keys", "bricks", PYTHONIOENCODING="ascii").stdout
    assert "  2 |-----------|\n    | 1   | 2   |\n  5 |     |-----|\n" in text


def test_thousands_of_ranks_fit_a_screen(capsys):
    shards = []
    for row in range(64):
        for column in range(16):
            holders = tuple(range(16 * row + column, 16384, 1024))
            shards.append(ShardInfo((100 * row, 10 * column), (100, 10), holders, holders[:1]))
    show_layouts([LayoutInfo([f"w{n}" for n in range(500)], (6400, 160), shards)], everything=False)
    text = capsys.readouterr().out
    assert len(text.splitlines()) < 40 and max(map(len, text.splitlines())) <= 80
    assert re.search(r"│ 0,1024,\.\.,15360 .*│ \.\.\. +│ 15,1039,\.\.,15375 +│", text)
    assert re.search(r"6300 ├.*\n.*│ 1023,2047,\.\.,16383 │\n  6400 └", text)
    assert "497 more tensors" in text and "1,016 more shards" in text
    assert ["[0:100,10:20]", "1,1025,..,15361", "1"] in rows(text)


def test_the_manuals_outputs_are_real(in_process, tmp_path):
    def save(rank):
        sk.save({"model": {"w": sk.Shard(torch.ones(4, 4), (4, 8), (0, 4 * (rank % 2)))}}, tmp_path / "cut")

    def numbers_left_out(text):
        return re.sub(r"Checked .*", "", text)

    run_ranks(4, save)
    manual = (ROOT / "docs/command.md").read_text()
    assert in_process("inspect", tmp_path / "cut", "--layouts").stdout.partition("\n\n")[2] + "```" in manual
    state = {"model": {"w": torch.tensor([torch.nan, torch.inf, -torch.inf])}, "metrics": {"best": torch.inf}}
    sk.save(state | {"loss": sk.PerRank(torch.nan)}, tmp_path / "nan")
    assert numbers_left_out(in_process("verify", tmp_path / "nan", "--finite").stdout) in numbers_left_out(manual)

"""The `shardkeep` command: inspect, verify and diff."""

import json
import re
import shutil
import subprocess

import pytest
import torch
import torch.distributed as dist
from commands import COMMAND, command, flip_a_bit, rows
from ranks import run_ranks

import shardkeep as sk

HOSTILE = ["[bold red]x[/]", "a\x1b[2Jb", "line\nbreak", "\u202eturned", "\x9b31m", "größe", "dot.", "{0}"]


@pytest.fixture
def small(tmp_path):
    weight = torch.arange(8192.0).view(64, 128)
    sk.save({"model": {"embed": weight, "head": weight}, "step": 7}, tmp_path / "ckpt", files={"code.py": __file__})
    return tmp_path / "ckpt"


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    root = tmp_path_factory.mktemp("nodes")

    def save(rank):
        state = {
            "rows": sk.Shard(torch.ones(4, 8), (8, 8), (4 * rank, 0)),
            "columns": sk.Shard(torch.ones(8, 4), (8, 8), (0, 4 * rank)),
            "cursor": sk.PerRank(dist.get_rank()),
        }
        sk.save(state, root / f"node{rank}")

    run_ranks(2, save)
    return root / "node0", root / "node1"


@pytest.mark.parametrize("name", ["--help", "inspect", "verify", "ls"])
def test_torch_is_not_imported(small, name):
    done = command(name, small.parent if name == "ls" else small, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "numpy"}


def test_version(in_process):
    assert in_process("--version").stdout == f"shardkeep {sk.__version__}\n"


@pytest.mark.parametrize("args", [["inspect"], ["diff", "a"], ["verify", "a", "--fast"], ["nothing"]])
def test_bad_usage(in_process, args):
    done = in_process(*args)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Error:" in done.stderr


@pytest.mark.parametrize("name", ["inspect", "verify", "diff"])
def test_a_path_with_no_checkpoint_gives_one_message(in_process, small, name):
    done = in_process(name, *[small.parent] * (2 if name == "diff" else 1), "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch(rf"Error: No checkpoint at .*Did you mean {re.escape(str(small))}\?\n", done.stderr)


def test_inspect_shows_sizes_dtypes_ties_values_and_files(in_process, small):
    shown = rows(in_process("inspect", small).stdout)
    assert ["model/", "32.0 KiB", "2 entries"] in shown
    assert ["embed", "32.0 KiB", "float32 [64, 128]", "whole"] in shown
    assert ["head", "float32 [64, 128]", "tied to model/embed"] in shown
    assert ["step", "= 7"] in shown
    assert ["files", "code.py"] in shown


def test_inspect_filters_by_glob(in_process, small):
    report = json.loads(in_process("inspect", small, "--json", "--keys", "model.e*", "--keys", "step").stdout)
    assert list(report["entries"]) == ["model/embed", "step"]
    assert report["entries"]["model/embed"]["shape"] == [64, 128]
    assert report["bytes"] == sum(path.stat().st_size for path in small.glob("*/**/*") if path.is_file())
    assert "head" not in in_process("inspect", small, "--keys", "*embed").stdout
    missed = in_process("inspect", small, "--keys", "step", "--keys", "modle")
    assert missed.returncode == 2
    assert "'modle'" in missed.stderr and "'model', 'step'" in missed.stderr


def test_inspect_an_empty_state(in_process, tmp_path):
    sk.save({}, tmp_path)
    done = in_process("inspect", tmp_path)
    assert done.returncode == 0 and "0 tensors" in done.stdout


def test_inspect_stays_short_at_20000_tensors(in_process, tmp_path):
    names = [f"layers.{layer}.experts.{expert}.w" for layer in range(100) for expert in range(100)]
    state = {
        "model": {name: torch.zeros(8 if name.startswith("layers.7.") else 4) for name in names},
        "tables": {f"t{number:x}x{number}_": torch.zeros(1 + number % 50) for number in range(10_000)},
    }
    sk.save(state, tmp_path)
    text = in_process("inspect", tmp_path).stdout
    shown = rows(text)
    assert len(shown) < 100
    assert ["{0..6,8..99}.experts.", "1.6 KiB", "x99", "100 entries"] in shown
    assert ["{0..99}.w", "16 B", "x100", "float32 [4]", "whole"] in shown
    assert ["7.experts.{0..99}.w", "32 B", "x100", "float32 [8]", "whole"] in shown
    assert re.search(r"and 9,9\d\d more", text) and "--all" in text
    listed = {row[0] for row in rows(in_process("inspect", tmp_path, "--all").stdout)}
    assert listed >= {f"{top}/{name}" for top in state for name in state[top]}

    with subprocess.Popen([*COMMAND, "inspect", tmp_path, "--all"], stdout=-1, stderr=-1) as piped:
        piped.stdout.readline()
        piped.stdout.close()
        assert (piped.stderr.read(), piped.wait()) == (b"", 141)


def test_keys_stay_text(in_process, tmp_path):
    a, b = tmp_path / "[red]a\x1b[1m", tmp_path / "b"
    sk.save({key: torch.zeros(1) for key in HOSTILE}, a)
    sk.save({key: torch.ones(1) for key in HOSTILE}, b)
    for args in (["inspect", a], ["inspect", a, "--all"], ["diff", a, b]):
        text = in_process(*args).stdout
        assert text.replace("\n", "").isprintable()
        for spelled in ("[bold red]x[", r"a\x1b[2Jb", r"line\nbreak", r"\u202eturned", r"\x9b31m", "größe", "dot."):
            assert spelled in text
    assert in_process("inspect", a / "none").stderr.rstrip().isprintable()
    assert set(HOSTILE[1:]) <= set(json.loads(in_process("inspect", a, "--json").stdout)["entries"])
    assert r"gr\xf6\xdfe" in command("inspect", a, PYTHONIOENCODING="ascii").stdout


def test_inspect_reads_the_manifest_once(in_process, small, monkeypatch):
    from shardkeep._formats.native import manifest

    read = []
    monkeypatch.setattr(manifest, "decode", lambda *args, real=manifest.decode: read.append(1) or real(*args))
    assert in_process("inspect", small).returncode == 0 and read == [1]


def test_inspect_says_which_part_is_here(in_process, nodes):
    done = in_process("inspect", nodes[0])
    assert done.returncode == 0
    assert re.search(rf"  here +rank 0 .*:{re.escape(str(nodes[0]))}\n", done.stdout)
    assert re.search(rf"not here +rank 1 .*:{re.escape(str(nodes[1]))}\n", done.stdout)
    both = in_process("inspect", *nodes).stdout
    assert "not here" not in both
    assert ["rows", "256 B", "float32 [8, 8]", "2 shards on dim 0"] in rows(both)
    assert ["columns", "256 B", "float32 [8, 8]", "2 shards on dim 1"] in rows(both)
    assert ["cursor", "per rank", "2 ranks"] in rows(both)


def test_verify_needs_every_node(in_process, nodes):
    assert in_process("verify", *nodes).returncode == 0
    done = in_process("verify", nodes[1])
    assert done.returncode == 1
    assert re.search(rf"not here +rank 0 .*:{re.escape(str(nodes[0]))}\n", done.stdout)
    report = json.loads(in_process("verify", nodes[1], "--json").stdout)
    assert not report["ok"]
    assert [bool(part["absent"]) for part in report["parts"]] == [True, False]


def test_verify_passes_no_checkpoint_that_it_did_not_read(in_process, small, tmp_path):
    flip_a_bit(next(small.glob("*/rank-*")))
    torch.save({"w": torch.ones(1)}, tmp_path / "other.pt")
    sk.save({"w": torch.ones(1)}, later := tmp_path / "later")
    for other in (small, tmp_path / "other.pt"):
        done = in_process("verify", other, later)
        assert (done.returncode, done.stdout) == (2, "") and f"is not the one at {other}." in done.stderr
        assert len(done.stderr.splitlines()) == 1
    done = in_process("verify", later, tmp_path / "typo")
    assert done.returncode == 0 and f"There is nothing at {tmp_path / 'typo'}." in done.stderr
    stale = shutil.copytree(later, tmp_path / "stale")
    sk.save({"w": torch.zeros(1)}, later, overwrite=True)
    assert sk.verify([stale, later]).ok


def test_copy_points_to_convert_for_another_format(in_process, tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "other.pt")
    done = in_process("copy", tmp_path / "other.pt", tmp_path / "new")
    assert done.returncode == 2 and "shardkeep convert" in done.stderr and not (tmp_path / "new").exists()


def test_damage_gives_status_1_and_names_the_file(in_process, small):
    (data,) = small.glob("*/*.safetensors")
    flip_a_bit(data)
    done = in_process("verify", small)
    assert done.returncode == 1 and data.name in done.stdout
    done = in_process("diff", small, small)
    assert done.returncode == 1 and data.name in done.stderr
    (manifest,) = small.glob("*.json")
    flip_a_bit(manifest)
    done = in_process("inspect", small)
    assert done.returncode == 1 and manifest.name in done.stderr


def test_diff_finds_no_difference_between_layouts(in_process, tmp_path):
    whole = torch.arange(24.0).view(4, 6)
    sk.save({"w": whole}, tmp_path / "a")
    halves = [sk.Shard(whole[:, at : at + 3], (4, 6), (0, at)) for at in (0, 3)]
    sk.save({"w": sk.Parts(halves)}, tmp_path / "b")
    done = in_process("diff", tmp_path / "a", tmp_path / "b")
    assert (done.returncode, done.stdout) == (0, "Same: 1 entry, bit for bit.\n")


def test_diff_describes_each_change(in_process, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    old = {"w": torch.zeros(3, 4), "nan": torch.zeros(2), "grown": torch.ones(2), "cast": torch.ones(2), "step": 1}
    new = {"w": torch.zeros(3, 4), "nan": torch.tensor([0, torch.nan]), "grown": torch.ones(3), "step": 2}
    new["w"][1, 2], new["w"][2, 0], new["cast"] = 0.25, -1.5, torch.ones(2).half()
    sk.save(old | {"gone": 0}, a)
    sk.save(new | {f"new{number}": 0 for number in range(25)}, b)
    done = in_process("diff", a, b)
    assert done.returncode == 1
    shown = rows(done.stdout)
    assert ["w", "float32 [3, 4]: 2 elements differ, by up to 1.5, first at [1, 2]"] in shown
    assert ["grown", "float32 [2] -> float32 [3]"] in shown
    assert ["cast", "float32 [2] -> float16 [2]: equal values"] in shown
    assert ["step", "1 -> 2"] in shown
    assert shown[:2] == [[f"Only in {a}:"], ["gone"]]
    assert "and 5 more" in done.stdout
    assert {row[0] for row in rows(in_process("diff", a, b, "--all").stdout)} >= {f"new{n}" for n in range(25)}

    report = json.loads(in_process("diff", a, b, "--json").stdout, parse_constant=pytest.fail)
    largest = {change["key"]: change["max_abs_diff"] for change in report["changed"]}
    assert (report["ok"], largest["w"], largest["nan"], len(report["only_in_b"])) == (False, 1.5, "nan", 25)

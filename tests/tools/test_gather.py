"""`shardkeep gather`, and how `shardkeep gc` reports."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from commands import command
from nodes import data_file, flip, state_of, whole
from ranks import Job, run_ranks

import shardkeep as sk

SHAPE = (2049, 1025)  # each file takes two requests, and ends within a page


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("gather")
    run_ranks(2, lambda rank: sk.save(state_of(SHAPE), root / "ab"[rank], files={"src/code.py": __file__}))
    return root


@pytest.fixture
def shardkeep(saved, tmp_path, monkeypatch, in_process):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return in_process


def contents(*directories):
    return {
        file.relative_to(top): file.read_bytes() for top in directories for file in top.glob("*/**/*") if file.is_file()
    }


def test_the_copy_is_whole_and_a_second_run_mends_it(shardkeep, saved, tmp_path):
    done = shardkeep("gather", "b", "a", "new/whole")
    target = tmp_path / "new/whole"
    assert done.returncode == 0 and f"{target} is whole" in done.stdout
    assert contents(target) == contents(saved / "a", saved / "b")
    assert torch.equal(sk.read(target)["w"], whole(SHAPE)) and len(sk.inspect(target).parts) == 1
    flip(data_file(target, 1))
    report = json.loads(shardkeep("gather", "a", "b", target, "--json").stdout)
    size = sum(map(len, contents(target).values()))
    assert report == {"path": str(target), "bytes": size, "copied": data_file(target, 1).stat().st_size}
    assert contents(target) == contents(saved / "a", saved / "b")


def test_a_nodes_directory_is_completed_in_place(shardkeep, saved, tmp_path):
    shutil.copytree("a", "c")
    flip(data_file(tmp_path / "a", 0))
    assert shardkeep("gather", "a", "b", "c", "a").returncode == 0
    assert contents(tmp_path / "a") == contents(saved / "a", saved / "b")


@pytest.mark.parametrize("target", ["whole", "a"])
def test_damage_commits_nothing_and_costs_no_file(shardkeep, tmp_path, target):
    flip(data_file(tmp_path / "a", 0))
    before = data_file(tmp_path / "a", 0).read_bytes()
    done = shardkeep("gather", "a", "b", target)
    assert (done.returncode, done.stdout) == (1, "") and "rank-00000" in done.stderr
    assert data_file(tmp_path / "a", 0).read_bytes() == before
    assert not list(tmp_path.glob("whole/*.json")) and not list(tmp_path.rglob(".shardkeep-tmp-*"))


def test_a_missing_node_and_a_taken_target_are_refused(shardkeep, tmp_path):
    done = shardkeep("gather", "a", "whole")
    assert done.returncode == 1 and "rank 1 on host" in done.stderr and not (tmp_path / "whole").exists()
    sk.save({"step": 1}, "other")
    done = shardkeep("gather", "a", "b", "other")
    assert done.returncode == 2 and "another checkpoint" in done.stderr and sk.read("other") == {"step": 1}
    assert shardkeep("gather", "a").returncode == 2


def test_under_torchrun_each_rank_gives_its_own_directory(saved, tmp_path):
    (tmp_path / "node0").symlink_to(saved / "b")
    (tmp_path / "node1").symlink_to(saved / "a")
    line = f'exec "{sys.executable}" -m shardkeep gather "node$RANK" "whole$RANK" --json'
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python", "sh", "-c", line]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(torchrun, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["path"] == str(tmp_path / "whole0")
    assert contents(tmp_path / "whole0") == contents(saved / "a", saved / "b")
    assert sk.verify(tmp_path / "whole0").ok and not (tmp_path / "whole1").exists()


def test_gc_lists_and_then_removes_a_crashed_save(shardkeep, saved, tmp_path):
    def crash(rank):
        os.pwrite = lambda *args, real=os.pwrite: os._exit(1) if len(args[1]) > 1 << 20 else real(*args)
        sk.save({"w": whole(SHAPE)}, tmp_path / "a", overwrite=True)

    with Job(1, crash) as job:
        job.results()
    before = contents(tmp_path / "a")
    report = json.loads(command("gc", "--dry-run", "--json", "a", "b").stdout)
    (leftover,) = report["leftovers"]
    assert report["dry_run"] and leftover["removable"] and report["bytes"] == leftover["bytes"] > 0
    assert "Would remove 1 leftover" in shardkeep("gc", "--dry-run", tmp_path).stdout
    assert contents(tmp_path / "a") == before
    done = shardkeep("gc", "a", "b")
    assert done.returncode == 0 and leftover["path"] in done.stdout and "Removed 1 leftover" in done.stdout
    assert contents(tmp_path / "a") == contents(saved / "a")
    assert shardkeep("gc", "a").stdout == "No leftovers.\n"
    assert shardkeep("gc", "nowhere").returncode == shardkeep("gc", "a", "--stale-after", "-1").returncode == 2


def test_gc_waits_for_another_machines_save_until_it_is_stale(shardkeep, tmp_path, monkeypatch):
    from shardkeep._save import liveness

    (folder,) = (each for each in (tmp_path / "a").iterdir() if each.is_dir())
    (folder / ".writing").write_text("0 elsewhere\n")
    (tmp_path / "a/shardkeep-000001.json").unlink()
    assert liveness.is_alive("elsewhere") is None
    assert "Kept 1" in shardkeep("gc", "a").stdout and folder.exists()
    assert shardkeep("gc", "a", "--stale-after", "0").returncode == 0 and not folder.exists()

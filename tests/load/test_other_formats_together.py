"""Other libraries' checkpoints load with shared reads, and through peers where a node lacks their files."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from ranks import run_ranks

import shardkeep as sk
from shardkeep._errors import log

#: One path that leads to each rank's own working directory, as `/nvme/ckpt` leads to each node's own disk.
NODE_LOCAL = "/proc/self/cwd"
NAMES = {"hf": "ckpt", "dcp": "ckpt", "torch": "ckpt.pt"}


def weights(seed=0):
    return {name: torch.randn(1 << 20, generator=torch.Generator().manual_seed(seed + ord(name))) for name in "abc"}


def write(kind, folder, state):
    folder.mkdir(exist_ok=True)
    path = folder / NAMES[kind]
    if kind == "dcp":
        dcp.save(state, storage_writer=dcp.FileSystemWriter(path, thread_count=3), no_dist=True)
    elif kind == "torch":
        torch.save(state, path)
    else:
        path.mkdir()
        safetensors.torch.save_file(state, path / "model.safetensors")
        (path / "config.json").write_text('{"a": 1}')
    return path


def load(path, seed=0, **options):
    target = {name: torch.zeros(1 << 20) for name in "abc"}
    report = sk.load(target, path, **options)
    assert all(map(torch.equal, target.values(), weights(seed).values()))
    return report.peer_bytes, {name: Path(at).read_text() for name, at in report.files.items()}


def on_nodes(tmp_path, job, count=2):
    def rank(rank):
        (tmp_path / str(rank)).mkdir(exist_ok=True)
        os.chdir(tmp_path / str(rank))
        return job(rank)

    return run_ranks(count, rank)


@pytest.mark.parametrize("kind", NAMES)
def test_two_ranks_read_each_byte_once(kind, tmp_path):
    path = write(kind, tmp_path, weights())
    results = run_ranks(2, lambda rank: (load(path, share_reads=True)[0], load(path, share_reads=False)[0]))
    assert sum(shared for shared, _ in results) >= 12 << 20
    assert [alone for _, alone in results] == [0, 0]


@pytest.mark.parametrize("holder", [0, 1])
@pytest.mark.parametrize("kind", NAMES)
def test_a_node_with_nothing_reads_from_the_one_with_the_checkpoint(kind, holder, tmp_path):
    write(kind, tmp_path / str(holder), weights())
    results = on_nodes(tmp_path, lambda rank: load(f"{NODE_LOCAL}/{NAMES[kind]}"))
    assert results[holder][0] == 0 and results[1 - holder][0] >= 12 << 20
    assert [files for _, files in results] == [{"config.json": '{"a": 1}'} if kind == "hf" else {}] * 2


def test_dcp_files_that_are_spread_over_the_nodes(tmp_path):
    path = write("dcp", tmp_path / "0", weights())
    (tmp_path / "1/ckpt").mkdir(parents=True)
    shutil.move(path / "__0_1.distcp", tmp_path / "1/ckpt")
    assert all(peer_bytes >= 4 << 20 for peer_bytes, _ in on_nodes(tmp_path, lambda rank: load(f"{NODE_LOCAL}/ckpt")))


def test_a_stale_file_on_a_node_with_no_listing_is_refused(tmp_path):
    write("dcp", tmp_path / "0", weights())
    (write("dcp", tmp_path / "1", weights(9)) / ".metadata").unlink()

    def job(rank):
        with pytest.raises(sk.CheckpointError, match="Several nodes have __0_0.distcp") as raised:
            load(f"{NODE_LOCAL}/ckpt")
        return raised.value.target_modified

    assert on_nodes(tmp_path, job) == [False, False]


@pytest.mark.parametrize("one_path", [False, True])
def test_ranks_with_files_of_their_own_never_get_anothers_bytes(one_path, tmp_path):
    paths = [write("torch", tmp_path / str(rank), weights(rank * 9)) for rank in range(2)]

    def job(rank):
        return load(f"{NODE_LOCAL}/ckpt.pt" if one_path else paths[rank], rank * 9, share_reads=True)[0]

    assert on_nodes(tmp_path, job) == [0, 0]


@pytest.mark.parametrize("kind", NAMES)
def test_a_new_node_is_refused_copies_that_differ(kind, tmp_path):
    for node in range(2):
        write(kind, tmp_path / str(node), weights(node * 9))

    def job(rank):
        with pytest.raises(sk.CheckpointError, match="Several nodes have .* with different contents") as raised:
            load(f"{NODE_LOCAL}/{NAMES[kind]}")
        return raised.value.target_modified

    assert on_nodes(tmp_path, job, 3) == [False] * 3


@pytest.mark.parametrize("kind", NAMES)
def test_a_new_node_reads_from_equal_copies_with_one_warning(kind, tmp_path):
    write(kind, tmp_path / "0", weights())
    shutil.copytree(tmp_path / "0", tmp_path / "1")

    def job(rank):
        with mock.patch.object(log, "warning") as warning:
            peer_bytes, _ = load(f"{NODE_LOCAL}/{NAMES[kind]}")
        return peer_bytes > 0, [call.args[0] % call.args[1:] for call in warning.call_args_list]

    (_, (text,)), *others = on_nodes(tmp_path, job, 3)
    assert "missing on rank 2" in text and others == [(False, []), (True, [])]


def test_a_stray_file_and_damage_that_no_rank_reads_stop_no_load(tmp_path):
    path = shutil.copytree(write("dcp", tmp_path / "0", weights()), tmp_path / "1/ckpt")
    stored = dcp.FileSystemReader(path).read_metadata().storage_data
    (path / next(at.relative_path for index, at in stored.items() if index.fqn == "b")).write_bytes(b"cut")
    (path / "log.txt").touch()

    def job(rank):
        target = {"a": torch.zeros(1 << 20)}
        sk.load(target, f"{NODE_LOCAL}/ckpt", extra="ignore")
        return torch.equal(target["a"], weights()["a"])

    assert on_nodes(tmp_path, job) == [True, True]


def test_a_file_whose_name_is_not_utf8_is_named(tmp_path):
    path = write("torch", tmp_path, weights()).rename(tmp_path / os.fsdecode(b"caf\xe9.pt"))
    with pytest.raises(sk.CheckpointError, match="caf.* is not UTF-8"):
        load(path)

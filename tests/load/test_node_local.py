"""Saves and loads with no shared filesystem."""

import os
import shutil
import socket
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from nodes import LARGE, SMALL, data_file, failure_of, flip, load_and_check, state_of, whole
from ranks import run_ranks

import shardkeep as sk
from shardkeep._storage.posix import PosixDirectory


def save(root, nodes, shape=SMALL, **options):
    """`nodes` has a letter for each rank: the directory that it sees."""

    def rank(rank):
        sk.save(state_of(shape), root / nodes[rank], **options)

    run_ranks(len(nodes), rank)


def load(root, nodes, *args, **options):
    return run_ranks(len(nodes), lambda rank: load_and_check(root / nodes[rank], *args, **options))


def same_path_on(node):
    """Makes `/proc/self/cwd/ckpt` this node's own directory, as a mount namespace would."""
    node.mkdir(exist_ok=True)
    os.chdir(node)
    return "/proc/self/cwd/ckpt"


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    root = tmp_path_factory.mktemp("nodes")
    (root / "vocab").write_bytes(bytes(range(256)) * 20_000)
    save(root, "aabb", files={"tokenizer/vocab": root / "vocab"})
    return root


@pytest.fixture
def root(two_nodes, tmp_path):
    return shutil.copytree(two_nodes, tmp_path / "nodes")


@pytest.mark.parametrize("nodes", ["aaaa", "abcd", "aabc", "abab"])
def test_the_probe_finds_who_shares_a_directory_under_one_host_name_and_path(tmp_path, nodes):
    def rank(rank):
        path = same_path_on(tmp_path / nodes[rank])
        sk.save(state_of(), path)
        load_and_check(path, dim=1)

    run_ranks(4, rank)
    sharing = {node: [rank for rank in range(4) if nodes[rank] == node] for node in nodes}
    assert len({(tmp_path / node / "ckpt/shardkeep-000001.json").read_bytes() for node in nodes}) == 1
    for node, ranks in sharing.items():
        assert sorted(int(file.name.split("-")[1]) for file in (tmp_path / node).rglob("rank-*")) == ranks
        parts = sk.inspect(tmp_path / node / "ckpt").parts
        assert [part.ranks for part in parts] == list(sharing.values())
        assert [part.ranks for part in parts if not part.absent] == [ranks]


def test_two_nodes_of_eight_ranks(tmp_path):
    def rank(rank):
        sk.save(state_of(), same_path_on(tmp_path / "ab"[rank // 8]))
        load_and_check(same_path_on(tmp_path / "ab"[rank // 8]))
        return load_and_check(same_path_on(tmp_path / "ba"[rank // 8]), dim=1).peer_bytes

    assert all(run_ranks(16, rank))
    assert torch.equal(sk.read([tmp_path / "a/ckpt", tmp_path / "b/ckpt"])["w"], whole(SMALL))


def test_the_same_layout_sends_no_sharded_tensor(tmp_path):
    def rank(rank):
        state = {"w": state_of()["w"], "step": 3}
        sk.save(state, tmp_path / "aabb"[rank])
        return sk.load(state, tmp_path / "aabb"[rank]).peer_bytes

    assert run_ranks(4, rank) == [0] * 4


@pytest.mark.parametrize(
    ("nodes", "dim"), [("bbaa", 0), ("abab", 1), ("ab", 0), ("abbbb", 1), ("xab", 0), ("eexba", 1)]
)
def test_any_order_count_and_layout_and_new_nodes(root, nodes, dim):
    (root / "e").mkdir()
    reports = load(root, nodes, SMALL, dim)
    assert any(report.peer_bytes for report in reports)
    for node, report in zip(nodes, reports, strict=True):
        vocab = Path(report.files["tokenizer/vocab"])
        assert vocab.is_relative_to(root / node) and vocab.read_bytes() == (root / "vocab").read_bytes()
    assert not list(root.rglob(".shardkeep-tmp-*"))


def test_a_node_that_joined_takes_part_in_the_next_save(root):
    def rank(rank):
        path = root / "xab"[rank]
        load_and_check(path)
        sk.save(state_of(seed=5), path, overwrite=True)
        load_and_check(root / "abx"[rank], seed=5)

    run_ranks(3, rank)
    assert [len(list((root / node).iterdir())) for node in "xab"] == [2, 2, 2]


def test_files_reach_a_node_that_cannot_write_its_directory(root, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(root))
    report = load(root, ["a", "b", "vocab/below-a-file"])[2]
    assert Path(report.files["tokenizer/vocab"]).read_bytes() == (root / "vocab").read_bytes()


def test_a_damaged_saved_file_is_mended_from_another_node(root):
    flip(next((root / "b").rglob("vocab")))
    for report in load(root, "aabb"):
        assert Path(report.files["tokenizer/vocab"]).read_bytes() == (root / "vocab").read_bytes()


def test_a_default_group_with_no_cpu_collectives(tmp_path):
    def rank(rank):
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        dist.init_process_group("cuda:gloo", store=store, rank=rank, world_size=2)
        with pytest.raises(RuntimeError, match="cpu"):
            dist.all_reduce(torch.ones(1))
        sk.save(state_of(), tmp_path / "ab"[rank])
        return load_and_check(tmp_path / "ba"[rank]).peer_bytes

    assert all(run_ranks(2, rank, init=False))


def test_two_sub_groups_trade_at_once(tmp_path):
    def rank(rank):
        group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        sk.save(state_of(seed=rank % 2, group=group), tmp_path / "abcd"[rank], group=group)
        return load_and_check(tmp_path / "cdab"[rank], seed=rank % 2, group=group).peer_bytes

    assert all(run_ranks(4, rank))


def test_a_lost_node_is_named_before_any_target_is_touched(root, two_nodes):
    def rank(rank):
        target = state_of(filled=False)
        failure = failure_of(sk.load, target, root / "xaa"[rank])
        assert not target["w"].tensor.any() and target["step"] == 0
        return failure

    first, *others = run_ranks(3, rank)
    kind, message, _, modified = first
    assert others == [first, first] and (kind, modified) == ("DamageError", False)
    for text in (data_file(root / "b", 2).name, data_file(root / "b", 3).name, "ranks 2", socket.gethostname()):
        assert text in message
    assert str(two_nodes / "b") in message and "rank-00000" not in message


@pytest.mark.parametrize("where", [0.0, 0.5])
def test_a_damaged_block_comes_from_another_copy_or_fails_every_rank(tmp_path, where):
    save(tmp_path, "ab", LARGE)
    shutil.copytree(tmp_path / "a", tmp_path / "c")
    flip(data_file(tmp_path / "a", 0), where)

    def rank(rank):
        load_and_check(tmp_path / "abc"[rank], LARGE, 1)
        failure = failure_of(load_and_check, tmp_path / "bba"[rank], LARGE, 1)
        load_and_check(tmp_path / "cbb"[rank], LARGE)
        return failure

    (failure,) = {(kind, message, modified) for kind, message, _, modified in run_ranks(3, rank)}
    assert failure[0] == "DamageError" and str(data_file(tmp_path / "a", 0)) in failure[1]
    assert failure[2] == bool(where)


def test_whole_copies_at_one_path_stand_in_for_each_other(tmp_path):
    save(tmp_path, ["a/ckpt"] * 2, LARGE)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    flip(data_file(tmp_path / "a/ckpt", 0))
    reports = run_ranks(2, lambda rank: load_and_check(same_path_on(tmp_path / "ab"[rank]), LARGE))
    assert 0 < reports[0].peer_bytes < 5 << 20 and not reports[1].peer_bytes


def hide(is_hidden, seconds):
    """Like a network filesystem's cache, which for a time does not show what other hosts made."""
    until, names, size = time.monotonic() + seconds, PosixDirectory.names, PosixDirectory.size

    def shown(name):
        return time.monotonic() > until or not is_hidden(name)

    PosixDirectory.names = lambda self, name="": [each for each in names(self, name) if shown(f"{name}/{each}")]
    PosixDirectory.size = lambda self, name: size(self, name) if shown(name) else None


@pytest.mark.parametrize("hidden", ["", "shardkeep-", "rank-00000"])
@pytest.mark.clocked
def test_a_cache_that_hides_new_files_from_one_rank(tmp_path, hidden):
    def rank(rank):
        sk.save(state_of(seed=1), tmp_path)
        sk.save(state_of(seed=2), tmp_path, overwrite=True)
        if rank == 1:
            hide(lambda name: hidden in name, 2)
        load_and_check(tmp_path, dim=1, seed=2)

    run_ranks(4, rank)


def test_a_cache_that_hides_the_other_ranks_files_during_a_save(tmp_path):
    def rank(rank):
        if rank == 1:
            hide(lambda name: "rank-00000" in name or ".writing" in name, 2)
        sk.save(state_of(), tmp_path)
        load_and_check(tmp_path, dim=1)

    run_ranks(2, rank)
    assert sk.verify(tmp_path).ok


@pytest.mark.clocked
def test_the_wait_for_files_that_no_rank_sees_is_bounded(tmp_path):
    def rank(rank):
        sk.save(state_of(), tmp_path)
        PosixDirectory.is_remote = True
        hide(lambda name: "rank-" in name, 0.4)
        load_and_check(tmp_path)
        hide(lambda name: "rank-" in name, 3600)
        return failure_of(load_and_check, tmp_path, timeout=1)

    assert all(kind == "DamageError" and "missing" in message for kind, message, *_ in run_ranks(2, rank))

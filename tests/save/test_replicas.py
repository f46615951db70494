"""`replicas=`: every byte on several nodes."""

import errno
import logging
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import storage_faults as faults
import torch
from nodes import SMALL, data_file, failure_of, flip, load_and_check, state_of, whole
from ranks import run_ranks
from versions import paths_in, read_version, save_version

import shardkeep as sk
from shardkeep._comm.transport import Transport
from shardkeep._save.replication import Member, choose_partners

SEVERAL_REQUESTS = (2560, 2048)  # 20 MiB


def save(root, nodes, shape=SMALL, replicas=2, **options):
    """`nodes` has a letter for each rank: the directory that it sees."""
    run_ranks(len(nodes), lambda rank: sk.save(state_of(shape), root / nodes[rank], replicas=replicas, **options))


def copies_in(root):
    """The nodes that have each data file. All copies must be equal."""
    copies = {}
    for file in sorted(root.glob("*/*/*.safetensors")):
        copies.setdefault(file.name, []).append(file)
    assert all(len({file.read_bytes() for file in files}) == 1 for files in copies.values())
    return {name: "".join(file.parts[-3] for file in files) for name, files in sorted(copies.items())}


def warnings_of(function, *args, **options):
    handler, lines = logging.Handler(logging.WARNING), []
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("shardkeep").addHandler(handler)
    function(*args, **options)
    return lines


@pytest.mark.parametrize(("nodes", "replicas"), [("aaab", 2), ("abcd", 2), ("aabc", 3)])
def test_every_file_is_on_that_many_nodes(tmp_path, nodes, replicas):
    save(tmp_path, nodes, replicas=replicas)
    copies = copies_in(tmp_path)
    assert [len(set(holders)) for holders in copies.values()] == [replicas] * 4
    assert all(node in holders for node, holders in zip(nodes, copies.values(), strict=True))
    assert len(set(Counter("".join(copies.values())).values())) == 1  # each node has as many files


def test_each_of_three_uneven_nodes_is_lost_in_turn(tmp_path):
    (tmp_path / "vocab").write_text("words")
    save(tmp_path / "saved", "aabc", files={"vocab": tmp_path / "vocab"})
    for lost, nodes in [("a", "cb"), ("b", "xacya"), ("c", "bca")]:
        root = shutil.copytree(tmp_path / "saved", tmp_path / lost)
        shutil.rmtree(root / lost)
        reports = run_ranks(
            len(nodes), lambda rank, root, nodes: load_and_check(root / nodes[rank], dim=1), root, nodes
        )
        assert all(Path(report.files["vocab"]).read_text() == "words" for report in reports)


@pytest.mark.parametrize("seed", range(20))
def test_copies_are_spread_evenly(seed):
    chance = random.Random(seed)
    counts = [chance.choice([4, 6, 8]) for _ in range(chance.randint(4, 60))]
    leaders = [sum(counts[:node]) for node, count in enumerate(counts) for _ in range(count)]
    members = [Member(leader, f"host{leader}", chance.randint(900, 1100) << 20) for leader in leaders]
    copies = chance.choice([2, 3])
    chosen = choose_partners(members, copies)
    stored, received = Counter(), Counter(partner for partners in chosen for partner in partners)
    for rank, partners in enumerate(chosen):
        assert len({leaders[each] for each in (rank, *partners)}) == copies
        for each in (rank, *partners):
            stored[leaders[each]] += members[rank].size
    assert max(stored.values()) <= 1.2 * stored.total() / len(counts)
    for leader in set(leaders):
        loads = [received[rank] for rank in range(len(leaders)) if leaders[rank] == leader]
        assert max(loads) - min(loads) <= 1


def test_a_copy_goes_to_another_host_before_another_disk_of_the_same():
    members = [Member(rank, f"host{rank // 4}", 1 << 20) for rank in range(8)]
    assert [partner // 4 for (partner,) in choose_partners(members, 2)] == [1] * 4 + [0] * 4


def test_a_few_bytes_more_or_less_do_not_change_the_partners():
    def chosen(seed):
        chance = random.Random(seed)
        return choose_partners(
            [Member(rank - rank % 2, "", (1 << 30) + chance.randint(-99, 99)) for rank in range(8)], 2
        )

    assert chosen(0) == chosen(1) == chosen(2)


def test_a_block_that_fails_its_hash_comes_from_the_other_copy(tmp_path):
    save(tmp_path, "ab", SEVERAL_REQUESTS)
    assert list(copies_in(tmp_path).values()) == ["ab", "ab"]
    flip(data_file(tmp_path / "a", 0), 0.1)
    flip(data_file(tmp_path / "b", 0), 0.9)  # neither copy is sound, but each block is in one of them
    lines = run_ranks(2, lambda rank: warnings_of(load_and_check, tmp_path / "ab"[rank], SEVERAL_REQUESTS))
    assert len(lines[0]) == 1 and "does not match its hash" in lines[0][0] and "rank 1's" in lines[0][0]
    assert lines[1] == []
    flip(data_file(tmp_path / "b", 0), 0.1)
    failures = run_ranks(2, lambda rank: failure_of(load_and_check, tmp_path / "ab"[rank], SEVERAL_REQUESTS))
    assert [failure[0] for failure in failures] == ["DamageError"] * 2


def test_impossible_replicas_are_an_error_on_every_rank_and_leave_nothing(tmp_path):
    def rank(rank):
        return [
            failure_of(sk.save, state_of(), tmp_path / "aab"[rank], replicas=3)[1],
            failure_of(sk.save, state_of(), tmp_path / "shared", replicas=2)[1],
            failure_of(sk.save, state_of(), tmp_path / "aab"[rank], replicas=1 + (rank == 2))[1],
        ]

    for too_many, shared, unequal in run_ranks(3, rank):
        assert "replicas=3 needs 3 nodes" in too_many and "write to 2" in too_many
        assert "a shared filesystem counts as one node" in shared
        assert "replicas is 1 on rank 0 and 2 on rank 2" in unequal
    assert "replicas=2 needs 2 nodes" in failure_of(sk.save, {"w": torch.ones(1)}, tmp_path / "one", replicas=2)[1]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_a_replica_that_cannot_be_written_fails_the_save(tmp_path, call):
    paths = paths_in(tmp_path, "private")

    def rank(rank):
        save_version(1, paths[rank], replicas=2)

        def is_replica(each):
            return rank == 1 and each.name == call and "rank-00000" in each.path

        with faults.injecting(tmp_path, 0, faults.fail(errno.ENOSPC), among=is_replica):
            failure = failure_of(save_version, 2, paths[rank], replicas=2, overwrite=True)
        sk.save(state_of(), paths[rank].with_name("next"), replicas=2)
        return failure[1]

    assert all("ENOSPC" in message and "rank 1" in message for message in run_ranks(2, rank))
    assert [read_version([path]) for path in paths] == [1, 1]


def test_a_block_that_is_damaged_on_the_wire_fails_the_save(tmp_path):
    def rank(rank):
        def request(self, peer, request, buffer, data=None, real=Transport.request):
            if data is not None and rank == 0:
                data = memoryview(bytearray(data))
                data[-1] ^= 1
            real(self, peer, request, buffer, data)

        Transport.request = request
        return failure_of(sk.save, state_of(), tmp_path / "ab"[rank], replicas=2)[1]

    assert all("damaged on its way from rank 0" in message for message in run_ranks(2, rank))
    assert not list(tmp_path.rglob("shardkeep-*.json"))


def test_async_saves_with_a_cap_on_some_ranks(tmp_path):
    shape = (768, 1024)

    def rank(rank):
        state = state_of(shape)
        pending = sk.save_async(state, tmp_path / "abc"[rank], replicas=2, staging_bytes=[0, 4096, None][rank])
        state["w"].tensor.zero_()
        pending.wait()

    run_ranks(3, rank)
    for pair in ("ab", "bc", "ca"):
        assert torch.equal(sk.read([tmp_path / node for node in pair])["w"], whole(shape))


def test_after_a_crash_at_any_point_either_node_alone_has_a_whole_save(tmp_path):
    (tmp_path / "live").mkdir()
    paths = paths_in(tmp_path / "live", "private")
    run_ranks(2, lambda rank: save_version(1, paths[rank], replicas=2))
    journal = faults.Journal(tmp_path / "live")

    def rank(rank):
        with journal.recording():
            save_version(2, paths[rank], replicas=2, overwrite=True)
        journal.note("returned")

    run_ranks(2, rank)
    found, returned = {}, False
    for label, trees in journal.crashes():
        returned |= label == "returned"
        for kind, tree in trees.items():
            for node in ("node0", "node1"):
                part = tuple(item for item in tree.items() if item[0].startswith(node))
                if part not in found:
                    found[part] = read_version([faults.plant(dict(part), tmp_path / str(len(found))) / node / "ckpt"])
                assert found[part] in ({2} if returned else {1, 2}), (label, kind, node)
    assert returned and set(found.values()) == {1, 2}

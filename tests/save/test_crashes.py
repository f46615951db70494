"""A kill, a power loss or a storage error at every step of a save, and what `gc` makes of the remains."""

import errno
import itertools
import os
import re
import shutil
import signal

import pytest
import torch.distributed as dist
from ranks import Died, Job, run_ranks
from soak import soak
from storage_faults import Halted, Journal, fail, halt, injecting, intercepting, kill, plant, short_write, tree_of
from versions import collect, load_version, paths_in, read_version, save_version

import shardkeep as sk
from shardkeep._save.folder import SaveFolder

CASES = pytest.mark.parametrize(("layout", "old"), list(itertools.product(["shared", "private"], [None, 1])))


def shape_of(tree):
    """Equal for trees that differ only in random names, temporary files and how much data is written."""
    names = [name for name in tree if not re.search("-tmp-|/files/", name)]
    return tuple(sorted(re.sub("[0-9a-f]{16}", "*", name) for name in names))


def as_a_reader_sees(tree):
    """The manifests, and the folders of the saves that they name."""
    manifests = b"".join(content for name, content in tree.items() if name.endswith(".json"))
    ids = [save_id.decode() for save_id in re.findall(rb'"save_id":"(\w+)"', manifests)]
    wanted = re.compile("|".join([r"\.json$", *(f"{save_id}/[^.]" for save_id in ids)]))
    return tuple(item for item in tree.items() if wanted.search(item[0]))


def skipping_syncs(root):
    """Where no machine stops, a sync only costs time."""
    return intercepting(root, lambda call, proceed: None if call.name == "fsync" else proceed())


def check_gc(root, layout, number, **options):
    paths = list(dict.fromkeys(paths_in(root, layout)))
    with skipping_syncs(root):
        for given in [*([path] for path in paths if len(paths) > 1), paths]:
            collect(given, **options)
    assert read_version(paths) == number


def check_recovery(roots, layout):
    """A new job loads what `read` gives, on all ranks alike, and saves. `gc` then leaves only that save."""

    def recover(rank):
        loaded = []
        for root in roots:
            path = paths_in(root, layout)[rank]
            loaded.append(load_version(path))
            with skipping_syncs(root):
                save_version(3, path, overwrite=loaded[-1] is not None)
        return loaded

    expected = [read_version(paths_in(root, layout)) for root in roots]
    assert run_ranks(2, recover) == [expected] * 2
    for root in roots:
        for folder in root.glob("*/ckpt/*"):  # an empty folder is spared while it is new
            for path in (folder, *folder.glob(".shardkeep-tmp-*")):
                os.utime(path, (0, 0))
        check_gc(root, layout, 3, stale_after=0)
        for path in paths_in(root, layout):
            assert len(os.listdir(path)) == 2, tree_of(path).keys()


@CASES
def test_all_ranks_die_or_the_power_fails_at_every_step(tmp_path, layout, old):
    root = plant({}, tmp_path / "live")
    paths = paths_in(root, layout)
    if old:
        run_ranks(2, lambda rank: save_version(old, paths[rank]))
    journal = Journal(root)

    def save(rank):
        with journal.recording():
            save_version(2, paths[rank], overwrite=True)
        journal.note("returned")

    run_ranks(2, save)
    found, collected, kept, returned = {}, set(), {}, False
    roots = (tmp_path / str(number) for number in itertools.count())
    for label, trees in journal.crashes():
        returned |= label == "returned"
        for kind, tree in trees.items():
            if (key := as_a_reader_sees(tree)) not in found:
                found[key] = read_version(paths_in(plant(tree, next(roots)), layout))
            if kind in ("kill", "synced") and (kind, shape_of(tree)) not in collected:
                collected.add((kind, shape_of(tree)))
                check_gc(plant(tree, next(roots)), layout, found[key], stale_after=0)
                if kind == "kill":
                    kept[shape_of(tree)] = plant(tree, next(roots))
            assert found[key] in ([2] if returned else [old, 2]), (label, kind)
    assert returned and set(found.values()) == {old, 2}
    check_recovery(list(kept.values()), layout)


def rank_0_leads(rank):
    """Or the calls of a rank in a shared directory would differ from run to run."""
    claim = SaveFolder.claim

    def in_turn(folder):
        if rank:
            dist.barrier()
            return claim(folder)
        try:
            claim(folder)
        finally:
            dist.barrier()

    SaveFolder.claim = in_turn


FAULTS = {
    "death": (halt, {"among": lambda call: call.changes, "lasting": True}),
    "full": (fail(errno.ENOSPC), {"among": lambda call: call.name in ("create", "pwrite", "mkdir"), "lasting": True}),
    "error": (fail(errno.EIO), {}),
    "lost answer": (fail(errno.EIO, done=True), {"among": lambda call: call.name in ("link", "mkdir", "create")}),
    "short": (short_write, {"among": lambda call: call.name == "pwrite"}),
}


@pytest.mark.parametrize(
    ("layout", "old", "kinds"),
    [
        ("shared", None, ["death", "full", "error"]),
        ("shared", 1, ["death", "error", "lost answer"]),
        ("private", None, ["death", "full"]),
        ("private", 1, list(FAULTS)),
    ],
)
def test_one_rank_meets_a_fault_at_every_call(tmp_path, layout, old, kinds):
    template = plant({}, tmp_path / "template")

    def attempt(rank, root, kind, step):
        fault, options = FAULTS[kind]
        if rank == 0:
            shutil.copytree(template, root)
        dist.barrier()
        with skipping_syncs(root), injecting(root, step, fault, **options) as hit:
            try:
                save_version(2, paths_in(root, layout)[rank], overwrite=True)
                outcome = None
            except (sk.CheckpointError, Halted) as error:
                outcome = str(error), getattr(error, "ranks", None)
        both = [None, None]
        dist.all_gather_object(both, (hit[:1], outcome))
        return both

    def run(rank):
        if old:
            save_version(old, paths_in(template, layout)[rank])
        rank_0_leads(rank)
        results = []
        for kind, victim in itertools.product(kinds, range(2)):
            for step in itertools.count():
                root = tmp_path / f"{kind}-{victim}-{step}"
                both = attempt(rank, root, kind, step if rank == victim else None)
                if not both[victim][0]:
                    assert step, f"{kind} never struck"
                    break
                results.append((root, kind, victim, both[victim][0], [outcome for _, outcome in both]))
        return results

    seen = set()
    for root, kind, victim, hit, outcomes in run_ranks(2, run)[0]:
        number, other = read_version(paths_in(root, layout)), outcomes[1 - victim]
        case = root.name, hit, outcomes
        if other is None:
            assert number == 2 and (outcomes[victim] is None or kind == "death"), case
        else:
            message, ranks = other
            assert kind != "short" and outcomes[victim] and ranks == [victim], case
            assert kind == "death" or re.search("ENOSPC|EIO|EEXIST", message), case
            allowed = [2] if "committed all the same" in message else [old, 2] if "unknown" in message else [old]
            assert number in allowed, case
        if (shape := shape_of(tree_of(root))) not in seen:
            seen.add(shape)
            check_gc(root, layout, number)


@pytest.mark.parametrize("rows", [6, 30_000])
def test_every_write_is_short(tmp_path, rows):
    with injecting(tmp_path, 0, short_write, lasting=True):
        save_version(1, tmp_path / "ckpt", rows)
    assert read_version([tmp_path / "ckpt"], rows) == 1


def test_a_kill_half_way_through_an_overwrite_leaves_the_old_state(tmp_path):
    def overwrite(rank):
        save_version(1, tmp_path / "last", 30_000)
        with injecting(tmp_path, 0, kill, among=lambda call: call.name == "pwrite" and "rank-" in call.path):
            save_version(2, tmp_path / "last", 30_000, overwrite=True)

    with Job(1, overwrite) as job:
        assert job.results() == [Died(-signal.SIGKILL)]
    assert read_version([tmp_path / "last"], 30_000) == 1
    assert [leftover.removable for leftover in collect([tmp_path / "last"])] == [True]
    assert len(os.listdir(tmp_path / "last")) == 2
    assert read_version([tmp_path / "last"], 30_000) == 1


def test_a_save_into_directories_that_were_never_synced_survives_power_loss(tmp_path):
    root = plant({}, tmp_path / "live")
    journal = Journal(root)
    with journal.recording():
        os.makedirs(root / "run/ckpt")
        save_version(1, root / "run/ckpt")
    _, trees = list(journal.crashes())[-1]
    assert read_version([plant(trees["synced"], tmp_path / "after") / "run/ckpt"]) == 1


def test_the_power_fails_while_gc_clears_up_after_a_commit_that_was_not_synced(tmp_path):
    root = plant({}, tmp_path / "live")
    save_version(1, root / "ckpt")
    journal = Journal(root)

    def after_commit(call):
        return call.name == "fsync" and (root / "ckpt/shardkeep-000002.json").exists()

    with journal.recording():
        with injecting(root, 0, halt, among=after_commit), pytest.raises(Halted):
            save_version(2, root / "ckpt", overwrite=True)
        assert len(collect([root / "ckpt"])) == 2
    trees = {tuple(tree.items()) for _, trees in journal.crashes() for tree in trees.values()}
    assert {read_version([plant(dict(tree), tmp_path / str(n)) / "ckpt"]) for n, tree in enumerate(trees)} == {1, 2}


def test_short_soak(tmp_path):
    assert soak(6, seed=0, scratch=tmp_path).total() == 6

"""Saves that meet another job, a stale node, a lost Store or `gc`."""

import errno
import os
import shutil
import threading

import pytest
import torch.distributed as dist
from faults import mark, wait_for
from ranks import Job, run_ranks
from storage_faults import counting, fail, injecting, kill, tree_of
from versions import collect, load_version, paths_in, read_version, save_version

import shardkeep as sk

LAYOUTS = pytest.mark.parametrize("layout", ["shared", "private"])


def commits(call):
    return call.name == "link" and call.path.endswith(".json")


def changes(call):
    return call.changes


def beside(work):
    """A fault that lets `work` run to its end first, on a thread whose calls are seen as usual."""

    def fault(call, proceed):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        return proceed()

    return fault


def pause(folder):
    def fault(call, proceed):
        mark(folder / "paused")
        wait_for(folder / "go")
        return proceed()

    return fault


def outcome_of(*args, **options):
    try:
        save_version(*args, **options)
    except sk.CheckpointError as error:
        return error
    return None


@LAYOUTS
@pytest.mark.parametrize(("overwrite", "rival_saves"), [(False, 1), (True, 1), (True, 2)])
def test_of_two_jobs_the_one_that_commits_first_wins_whole(tmp_path, layout, overwrite, rival_saves):
    paths = paths_in(tmp_path, layout)

    def slow(rank):
        if overwrite:
            save_version(1, paths[rank])
        with injecting(tmp_path, 0, pause(tmp_path), among=commits):
            return type(outcome_of(2, paths[rank], overwrite=overwrite))

    def fast(rank):
        wait_for(tmp_path / "paused")
        for _ in range(rival_saves):  # a second frees the name that the slow job is about to take
            save_version(3, paths[1 - rank], overwrite=overwrite)

    with Job(2, slow) as job:
        run_ranks(2, fast)
        mark(tmp_path / "go")
        assert job.results() == [sk.ExistsError] * 2
    assert read_version(paths) == 3
    collect(paths)
    assert [len(os.listdir(path)) for path in paths] == [2, 2]


@LAYOUTS
def test_two_jobs_race_freely(tmp_path, layout):
    def race(rank):
        groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
        job, won = rank // 2, []
        for turn in range(10):
            dist.barrier()
            path = paths_in(tmp_path / str(turn), layout)[rank % 2]
            try:
                sk.save({f"part{rank % 2}": [job] * 1000}, path, group=groups[job])
                won.append(True)
            except sk.ExistsError:
                won.append(False)
        return won

    for turn, won in enumerate(zip(*run_ranks(4, race), strict=True)):
        assert won in [(True, True, False, False), (False, False, True, True)]
        expected = [int(won[2])] * 1000
        assert sk.read(paths_in(tmp_path / str(turn), layout)) == {"part0": expected, "part1": expected}


@pytest.mark.parametrize("replacement_is_new", [False, True])
def test_a_stale_node_is_never_mixed_in(tmp_path, replacement_is_new):
    a, stale, c, d = paths_in(tmp_path, "private", 4)
    now = [d if replacement_is_new else a, c]

    def run(rank):
        for _ in range(3):  # the stale node has the higher generation if all others are new
            save_version(1, [a, stale][rank], overwrite=True)
        save_version(2, now[rank], overwrite=True)
        with pytest.raises(sk.DamageError, match="not whole"):
            load_version([now[0], stale][rank])

    run_ranks(2, run)
    assert run_ranks(3, lambda rank: load_version([stale, *now][rank])) == [2] * 3
    collect([stale, *now])
    assert read_version([stale, *now]) == 2


@LAYOUTS
def test_the_store_is_lost_after_the_vote(tmp_path, layout):
    paths = paths_in(tmp_path, layout)

    def run(rank):
        save_version(1, paths[rank])
        with injecting(tmp_path, 0, pause(tmp_path), among=commits):
            return str(outcome_of(2, paths[rank], overwrite=True))

    with Job(2, run) as job:
        wait_for(tmp_path / "paused")
        job.store = None
        mark(tmp_path / "go")
        for message in job.results():
            assert "Lost the job's Store" in message and "outcome is unknown" in message
    number = read_version(paths)
    assert number in (1, 2)
    collect(paths)
    assert read_version(paths) == number


def test_gc_at_every_step_of_a_save_harms_nothing(tmp_path):
    save_version(0, tmp_path)
    with counting(tmp_path) as calls:
        save_version(0, tmp_path, overwrite=True)
    for step in range(sum(map(changes, calls))):
        with injecting(tmp_path, step, beside(lambda: collect([tmp_path], stale_after=0)), among=changes) as hit:
            save_version(step, tmp_path, overwrite=True)
        assert hit and read_version([tmp_path]) == step


@pytest.mark.clocked
def test_gc_spares_a_dead_node_while_another_can_still_commit(tmp_path):
    paths = paths_in(tmp_path, "private")

    def run(rank):
        save_version(1, paths[rank])
        with injecting(tmp_path, 0, pause(tmp_path), among=commits):
            outcome_of(2, paths[rank], overwrite=True, timeout=3)

    with Job(2, run) as job:
        wait_for(tmp_path / "paused")
        job.processes[1].kill()
        job.processes[1].join()
        assert [leftover.removable for leftover in collect(paths)] == [False, False]
        mark(tmp_path / "go")
        manifest = paths[0] / "shardkeep-000002.json"
        while not manifest.exists():
            assert not job._pipes[0].poll(0.02) or manifest.exists()
    assert read_version(paths) == 2


def test_gc_spares_a_part_that_another_node_may_have_committed(tmp_path):
    paths = paths_in(tmp_path, "private")

    def run(rank):
        with injecting(tmp_path, 0 if rank else None, kill, among=commits):
            save_version(1, paths[rank])

    with Job(2, run) as job:
        job.results([1])
    copy = shutil.copytree(paths[1], tmp_path / "copy")
    before = tree_of(paths[1])
    collect([paths[1]])
    collect([paths[1], copy])
    (paths[0] / "shardkeep-000001.json").write_text("damaged")
    collect(paths)
    assert tree_of(paths[1]) == before and any("rank-" in name for name in before)


def test_gc_does_not_take_a_folder_that_it_cannot_examine_for_a_stale_one(tmp_path):
    folder = tmp_path / "0123456789abcdef"
    folder.mkdir()
    (folder / ".writing").write_text("0 another-machine 0 1 1\n")
    (folder / "rank-00000-0.safetensors").write_text("data")
    broken = injecting(folder, 0, fail(errno.EIO), among=lambda call: call.name in ("lstat", "scandir"), lasting=True)
    with broken, pytest.raises(sk.CheckpointError, match="EIO"):
        collect([tmp_path])
    assert [leftover.removable for leftover in collect([tmp_path])] == [False]
    assert [leftover.removable for leftover in collect([tmp_path], stale_after=0)] == [True]


def test_gc_and_overwrites_leave_a_users_files(tmp_path):
    path, original = tmp_path / "ckpt", tmp_path / "original"
    save_version(1, original)
    path.mkdir()
    for entry in original.iterdir():
        (path / entry.name).symlink_to(entry)
    (path / ("a" * 16)).symlink_to(next(entry for entry in original.iterdir() if entry.is_dir()))
    own = [path / name for name in ("notes.txt", "logs/a", f"{'b' * 16}/model.bin", f"{'c' * 16}/files/a")]
    for file in own:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    save_version(2, path, overwrite=True)
    collect([tmp_path], stale_after=0)
    assert [file.read_text() for file in own] == ["mine"] * 4
    assert (read_version([original]), read_version([path])) == (1, 2)

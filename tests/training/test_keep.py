"""What one save of a Checkpointer adds: files of its own, and steps to keep."""

import pytest
from runs import state_at, steps_in

import shardkeep as sk


def test_named_steps_stay_until_a_save_leaves_them_out(tmp_path):
    with sk.Checkpointer(tmp_path, keep_last=1) as ckpt:
        for step, keep, left in (1, (), [1]), (2, [1], [1, 2]), (3, {1, 7}, [1, 3]), (4, [3], [3, 4]), (5, (), [5]):
            ckpt.save(step, state_at(step), keep=keep).wait()
            assert steps_in(tmp_path) == left
        with pytest.raises(sk.CheckpointError, match="A step is an int"):
            ckpt.save(6, state_at(6), keep=["best"]).wait()


def test_a_step_that_keeps_itself_is_uploaded_and_does_not_fill_the_local_tier(tmp_path):
    options = {"local_dir": tmp_path / "local", "local_keep_last": 1, "upload_every": 100, "keep_last": 1}
    for steps in (1, 2, 3), (4, 5):
        with sk.Checkpointer(tmp_path / "root", **options) as ckpt:
            for step in steps:
                ckpt.save(step, state_at(step), keep=[2])
    assert steps_in(tmp_path / "root") == [2, 5] and steps_in(tmp_path / "local") == [5]


def test_the_files_of_a_step_join_those_of_the_run(tmp_path):
    (path := tmp_path / "note.txt").write_text("a")
    with sk.Checkpointer(tmp_path / "run", files={"every": path}) as ckpt:
        ckpt.save(1, state_at(1), files={"once": path})
        ckpt.save(2, state_at(2))
    assert [sorted(sk.inspect(ckpt.path(step)).files) for step in (1, 2)] == [["every", "once"], ["every"]]

"""Real s3fs and rclone mounts of a real S3 server. What a save leaves is checked through the bucket's URL."""

import os

import pytest
import torch
from mounts import mounted
from object_store import s3, seaweed  # noqa: F401
from ranks import run_ranks
from states import exact
from versions import load_version, read_version, save_version, version

import shardkeep as sk
from shardkeep._storage import mounts

# ruff: noqa: F811

ROWS = 300_001  # 12 MB: several requests, and an upload in parts


@pytest.fixture
def s3fs(s3, tmp_path):
    with mounted("s3fs", s3, tmp_path) as point:
        yield point


@pytest.fixture(params=["rclone", "rclone-writes"])
def rclone(request, s3, tmp_path):
    """A mount that has a checkpoint at `old`."""
    save_version(1, s3.url("old"), ROWS)
    with mounted(request.param, s3, tmp_path) as point:
        yield point


@pytest.mark.parametrize("rows", [6, 30_001, ROWS])
def test_s3fs_has_each_save_in_the_bucket_when_it_returns(s3, s3fs, rows):
    path, url = s3fs / "run/ckpt", s3.url("run/ckpt")
    save_version(1, path, rows)
    assert read_version([url], rows) == load_version(path, rows) == 1
    with pytest.raises(sk.ExistsError):
        save_version(2, path, rows)
    save_version(2, path, rows, overwrite=True)
    assert read_version([url], rows) == load_version(path, rows) == 2
    sk.save_async(version(3, rows), path, overwrite=True).wait()
    assert read_version([url], rows) == load_version(path, rows) == 3
    assert len(s3.keys("run")) == 2 and sk.verify(path).ok


def test_s3fs_under_a_checkpointer_that_prunes_and_would_link(s3, s3fs):
    state = {"frozen": torch.randn(1 << 22), "w": torch.zeros(100_001)}
    with sk.Checkpointer(s3fs / "run", keep_last=2) as ckpt:
        for step in range(1, 6):
            state["w"] += 1
            ckpt.save(step, state)
    assert sk.Checkpointer(s3.url("run")).steps() == [4, 5] and sk.verify(s3.url("run/step-00000004")).ok
    assert {key.split("/")[1] for key in s3.keys("run/step-")} == {"step-00000004", "step-00000005"}
    target = {key: torch.empty_like(tensor) for key, tensor in state.items()}
    assert sk.Checkpointer(s3fs / "run").restore(target) == 5 and exact(target) == exact(state)


@pytest.mark.parametrize("shared", [True, False], ids=["one mount", "a mount each"])
def test_s3fs_with_two_ranks(s3, s3fs, tmp_path, shared):
    def job(rank, paths):
        loaded = []
        for number in range(1, 5):
            save_version(number, paths[rank], 30_001, overwrite=True)
            loaded.append(load_version(paths[rank], 30_001))
        return loaded

    with mounted("s3fs", s3, tmp_path / "other") as other:
        assert run_ranks(2, job, [s3fs / "ckpt", (s3fs if shared else other) / "ckpt"]) == [[1, 2, 3, 4]] * 2
    assert read_version([s3.url("ckpt")], 30_001) == 4 and len(s3.keys("ckpt")) == 4


@pytest.mark.parametrize("to", ["shardkeep", "dcp", "megatron", "hf"])
def test_s3fs_takes_a_conversion(s3, s3fs, to):
    weights = {"w": torch.randn(100_001)}
    sk.save(weights, s3fs / "ckpt")
    sk.convert(s3fs / "ckpt", s3fs / "out", to=to)
    assert exact(sk.read(s3.url("out"))) == exact(weights) and sorted(os.listdir(s3fs)) == ["ckpt", "out"]


def test_s3fs_fails_a_save_whose_upload_is_refused_and_keeps_the_old_one(s3, s3fs):
    save_version(1, s3fs / "ckpt", 30_001)
    s3.proxy.fail("403", method="PUT", path="rank-")
    with pytest.raises(sk.CheckpointError, match="rank-00000"):
        save_version(2, s3fs / "ckpt", 30_001, overwrite=True)
    assert read_version([s3.url("ckpt")], 30_001) == 1


def test_rclone_loads_and_refuses_every_write_before_it_begins(s3, rclone, tmp_path):
    def run():
        with sk.Checkpointer(rclone / "run", keep_last=1) as ckpt:
            ckpt.save(1, version(2))

    before = s3.keys()
    s3.proxy.requests.clear()
    for write in (
        lambda: save_version(2, rclone / "new"),
        lambda: save_version(2, rclone / "old", overwrite=True),
        lambda: sk.save_async(version(2), rclone / "new").wait(),
        lambda: sk.convert(rclone / "old", rclone / "new", to="dcp"),
        lambda: sk.convert(rclone / "old", rclone / "new", to="shardkeep"),
        run,
        lambda: sk.Checkpointer(rclone / "run", local_dir=tmp_path / "local").save(1, version(2)).wait(),
    ):
        with pytest.raises(sk.CheckpointError, match="rclone mount.*bucket's URL"):
            write()

    def job(rank):
        with pytest.raises(sk.CheckpointError, match="rclone mount.*bucket's URL"):
            save_version(2, rclone / "old", ROWS, overwrite=True)
        return load_version(rclone / "old", ROWS)

    assert run_ranks(2, job) == [1, 1]
    assert s3.keys() == before and not s3.proxy.seen("PUT|POST|COPY", s3.prefix) and os.listdir(rclone) == ["old"]


def test_a_mount_with_only_sequential_writes_is_refused_whatever_its_name(s3, tmp_path, monkeypatch):
    mount_of = mounts.mount_of
    monkeypatch.setattr(mounts, "mount_of", lambda path: mount_of(path)._replace(type="fuse"))
    with mounted("rclone", s3, tmp_path) as point:
        with pytest.raises(sk.CheckpointError, match="out of order.*bucket's URL"):
            save_version(1, point / "ckpt")
        assert not os.listdir(point) and not s3.proxy.seen(path="rank-|writing")

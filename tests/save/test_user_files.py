"""`files=`: local files that commit with a checkpoint."""

import os
import random
from pathlib import Path

import pytest
from ranks import run_ranks
from reference_reader import Reader

import shardkeep as sk


def put(path, data):
    path.write_bytes(data)
    return path


def loaded_files(path):
    return {name: Path(local).read_bytes() for name, local in sk.load({"step": 0}, path).files.items()}


def test_names_and_sizes(tmp_path, monkeypatch):
    sizes = {"empty": 0, "a/b/c d é.json": 5, "a/page": 4096, "request": 4 << 20, "large": (9 << 20) + 1}
    data = {name: random.Random(size).randbytes(size) for name, size in sizes.items()}
    files = {name: put(tmp_path / str(size), data[name]) for name, size in sizes.items()}
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("4096")
    sk.save({"step": 1}, "ckpt", files=files | {"empty": "~/0", "a/page": "link"})
    for file in files.values():
        file.write_text("changed since")
    assert loaded_files("ckpt") == Reader("ckpt").files() == data
    assert sk.verify("ckpt").bytes == sum(sizes.values())


@pytest.mark.parametrize("directories", [1, 2])
def test_one_rank_that_has_a_file_is_enough(directories, tmp_path):
    data = {"everywhere": b"a", "named/by one": b"b", "held by one": random.Random(0).randbytes(5 << 20), "empty": b""}
    paths = {name: put(tmp_path / str(number), data[name]) for number, name in enumerate(data)}

    def job(rank):
        files = paths if rank == 2 else {"everywhere": paths["everywhere"], "held by one": tmp_path / "absent"}
        path = tmp_path / f"node{rank % directories}"
        sk.save({"step": 1}, path, files=files if rank else None)
        assert loaded_files(path) == data

    run_ranks(3, job)
    for node in range(directories):
        assert Reader(tmp_path / f"node{node}").files() == data


def test_ranks_that_disagree(tmp_path):
    def job(rank):
        own = put(tmp_path / f"config{rank}", b"same" if rank < 2 else b"else")
        cases = [
            ({"config": own}, r"'config'.* differs between ranks 0, 2"),
            ({"config": tmp_path / "absent"}, "'config'.*absent, which does not exist"),
            ({"a/b" if rank else "a": tmp_path / "config0"}, "both 'a' and 'a/b'"),
            ({"../up": own} if rank == 1 else None, r"'\.\./up'"),
        ]
        for files, words in cases:
            with pytest.raises(sk.CheckpointError, match=words):
                sk.save({"step": 1}, tmp_path / "ckpt", files=files)

    run_ranks(3, job)
    assert not (tmp_path / "ckpt").exists()


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "a/../b", "/abs", "a/", "a\\b", "a\0", "\ud800", 1], ids=ascii)
def test_bad_names(name, tmp_path):
    with pytest.raises(sk.CheckpointError, match="files has the name"):
        sk.save({}, tmp_path / "ckpt", files={name: put(tmp_path / "file", b"x")})
    assert os.listdir(tmp_path) == ["file"]


def test_bad_sources_leave_the_old_checkpoint(tmp_path):
    path = tmp_path / "ckpt"
    sk.save({"step": 1}, path)
    os.mkfifo(tmp_path / "pipe")
    cases = [
        (["vocab.txt"], "files takes a dict"),
        ({"a": b"contents"}, "'a'.*not a bytes"),
        ({"a": tmp_path}, "'a'.*is the directory"),
        ({"a": tmp_path / "pipe"}, "'a'.*not a regular file"),
        ({"a": tmp_path / "absent"}, "'a'.*does not exist"),
        ({"a": tmp_path / os.fsdecode(b"caf\xe9")}, "'a'.*does not exist"),
        ({"n" * 300: put(tmp_path / "file", b"x")}, "nnn.*too long"),
    ]
    for files, words in cases:
        with pytest.raises(sk.CheckpointError, match=words):
            sk.save({"step": 2}, path, files=files, overwrite=True)
        assert sk.read(path) == {"step": 1}
        assert set(os.listdir(path)) <= {"shardkeep-000001.json", sk.inspect(path).save_id}


@pytest.mark.parametrize("later", [b"ELSE", b"", b"same and more"])
def test_a_file_that_changes_during_the_save(later, tmp_path, monkeypatch):
    source, makedirs = put(tmp_path / "log", b"same"), os.makedirs

    def change_first(*args, **options):
        source.write_bytes(later)
        makedirs(*args, **options)

    monkeypatch.setattr(os, "makedirs", change_first)
    with pytest.raises(sk.CheckpointError, match="'log'.* changed"):
        sk.save({"step": 1}, tmp_path / "ckpt", files={"log": source})
    assert not list(tmp_path.glob("ckpt/*.json"))


def test_files_carry_over_from_the_checkpoint_that_is_replaced(tmp_path):
    path = tmp_path / "ckpt"
    sk.save({"step": 1}, path, files={"vocab": put(tmp_path / "vocab", b"words")})
    sk.save({"step": 2}, path, files=sk.inspect(path).files, overwrite=True)
    assert loaded_files(path) == {"vocab": b"words"}

"""Where checkpoints lie: odd paths, paths that hold none, and overwriting."""

import os
import re
import subprocess

import pytest
import torch
from ranks import run_ranks

import shardkeep as sk


def save(path, step=1, **options):
    return sk.save({"w": torch.full((3,), float(step)), "step": step}, path, **options)


def step_at(path):
    state = {"w": torch.zeros(3), "step": 0}
    sk.load(state, path)
    assert state["w"].tolist() == sk.read(path)["w"].tolist() == [state["step"]] * 3
    assert sk.verify(path).ok and sk.inspect(path).complete and sk.diff(path, path).ok
    return state["step"]


def contents(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


NAMES = ["with space", "résumé 模型", "slash/", "a/b/c", "./dot//x", "[a]*?%20{}", "-x", "a~", os.fsdecode(b"caf\xe9")]


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_odd_names(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(name)
    save(f"{tmp_path}/{name}", 2, overwrite=True)
    assert (tmp_path / name / "shardkeep-000002.json").is_file()
    assert step_at(name) == step_at(tmp_path / name) == 2


def test_home_and_file_urls(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save("~/ckpt")
    assert step_at("~/ckpt") == step_at(tmp_path / "ckpt") == step_at(f"file://{tmp_path}/ckpt") == 1


def test_symlinks(tmp_path):
    real, link = tmp_path / "deep" / "real", tmp_path / "link"
    real.mkdir(parents=True)
    link.symlink_to(real)
    save(link)
    save(f"{link}/", 2, overwrite=True)
    assert link.is_symlink() and step_at(link) == step_at(real) == step_at(f"{link}/../real") == 2


def test_ranks_may_spell_one_directory_differently(tmp_path):
    (tmp_path / "réal dir").mkdir()
    (tmp_path / "link").symlink_to("réal dir")

    def job(rank):
        path = [f"{tmp_path}/réal dir/", tmp_path / "link"][rank]
        sk.save({"w": sk.Shard(torch.tensor([rank]), (2,), (rank,))}, path)
        state = {"w": torch.tensor([9, 9])}
        sk.load(state, path)
        return state["w"].tolist()

    assert run_ranks(2, job) == [[0, 1]] * 2
    assert len(sk.inspect(tmp_path / "link").parts) == 1


@pytest.mark.parametrize("command", [["mv"], ["cp", "-r"], ["cp", "-rl"], ["cp", "-rs"]], ids=" ".join)
def test_moved_and_copied(command, tmp_path):
    (tmp_path / "vocab").write_text("words")
    save(tmp_path / "a", files={"vocab": tmp_path / "vocab"})
    subprocess.run([*command, tmp_path / "a", tmp_path / "b"], check=True)
    assert step_at(tmp_path / "b") == 1
    assert sk.inspect(tmp_path / "b").files["vocab"].startswith(f"{tmp_path}/b/")
    save(tmp_path / "b", 2, overwrite=True)
    assert step_at(tmp_path / "b") == 2
    assert command == ["mv"] or step_at(tmp_path / "a") == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("nothing", "does not exist"),
        ("run/step-3", "does not exist.*run/step-9"),
        ("empty", "empty"),
        ("other", "model.pt"),
        ("other/model.pt", "a file"),
        ("dangling", "link to gone"),
        ("run", "Did you mean .*run/step-10\\? There are 2"),
        ("run/step-9/shardkeep-000001.json", "a file.*Did you mean .*run/step-9\\?"),
        ("uncommitted", "has not committed"),
    ],
)
def test_a_path_with_no_checkpoint(name, words, tmp_path):
    for folder in ("empty", "other", "uncommitted/0123456789abcdef"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "other/model.pt").write_text("x")
    (tmp_path / "dangling").symlink_to("gone")
    for step in (9, 10):
        save(tmp_path / f"run/step-{step}")
    for attempt in (sk.read, sk.inspect, sk.verify, step_at, lambda path: sk.diff(tmp_path / "run/step-9", path)):
        with pytest.raises(sk.NotFoundError, match=f"{re.escape(str(tmp_path / name))}: .*{words}"):
            attempt(tmp_path / name)


def test_every_rank_hears_that_there_is_no_checkpoint(tmp_path):
    def job(rank):
        with pytest.raises(sk.NotFoundError, match="empty"):
            sk.load({"step": 0}, tmp_path)

    run_ranks(2, job)


@pytest.mark.parametrize("path", [None, 3, b"bytes", "", "a\0b", []], ids=repr)
def test_what_is_not_a_path(path):
    for attempt in (save, sk.read, step_at):
        with pytest.raises(sk.CheckpointError, match="path is a non-empty str|list of directories is empty"):
            attempt(path)


@pytest.mark.parametrize("below", ["", "/ckpt"])
def test_saving_onto_a_file(below, tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    with pytest.raises(sk.CheckpointError, match="Cannot create the directory .*model.pt"):
        save(f"{tmp_path}/model.pt{below}", overwrite=True)
    assert contents(tmp_path) == {"model.pt": b"mine"}


def test_an_existing_checkpoint_needs_overwrite(tmp_path):
    save(tmp_path)
    before = contents(tmp_path), sorted(os.listdir(tmp_path))

    def job(rank):
        with pytest.raises(sk.ExistsError, match=f"{tmp_path}.*overwrite=True"):
            save(tmp_path, 2)

    job(0)
    assert (contents(tmp_path), sorted(os.listdir(tmp_path))) == before
    run_ranks(3, job)
    assert contents(tmp_path) == before[0]


def test_overwrite_removes_only_the_superseded_save(tmp_path):
    mine = {"notes.txt": b"a", "logs/1.txt": b"b", "0123456789abcdef/rank-00000-0.safetensors": b"c"}
    mine |= {"shardkeep-notes.json": b"d", "shardkeep-000001.json.bak": b"e"}
    for name, data in mine.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    save(tmp_path / "inner", 5)
    mine = contents(tmp_path)
    run_ranks(2, lambda rank: save(tmp_path, files={"notes": tmp_path / "notes.txt"}))
    old = sk.inspect(tmp_path).save_id
    save(tmp_path, 2, overwrite=True)
    new, after = sk.inspect(tmp_path).save_id, contents(tmp_path)
    assert after.items() >= mine.items() and not (tmp_path / old).exists()
    assert after.keys() - mine.keys() == {"shardkeep-000002.json", f"{new}/rank-00000-0.safetensors"}
    assert step_at(tmp_path) == 2


def test_a_damaged_checkpoint_can_be_overwritten_but_only_on_request(tmp_path):
    save(tmp_path)
    (tmp_path / "shardkeep-000001.json").write_text("{")
    with pytest.raises(sk.ExistsError):
        save(tmp_path, 2)
    save(tmp_path, 2, overwrite=True)
    assert step_at(tmp_path) == 2

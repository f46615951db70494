"""`convert(overwrite=True)` replaces a checkpoint, and nothing else."""

import json
import os
import signal

import pytest
import torch
from commands import command, flip_a_bit
from object_store import s3, seaweed  # noqa: F401
from ranks import Died, Job

import shardkeep as sk
from shardkeep._formats import hf_writer
from shardkeep._tools import output_directory

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FORMATS = ["shardkeep", "dcp", "megatron", "hf"]


@pytest.fixture
def old(tmp_path):
    return saved(tmp_path / "old", 0)


@pytest.fixture
def new(tmp_path):
    return saved(tmp_path / "new", 1)


@pytest.fixture
def dst(tmp_path, old):
    sk.convert(old, tmp_path / "dst", to="hf")
    return tmp_path / "dst"


def saved(path, number):
    sk.save({"w": torch.full((5000,), float(number)), "b": torch.ones(2)}, path, files={"NOTES.md": __file__})
    return path


def number_at(path):
    return sk.read(path)["w"][0].item()


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def refusal(root, source, target):
    before = contents(root)
    for dry_run in (True, False):
        with pytest.raises(sk.ExistsError) as caught:
            sk.convert(source, target, to="hf", overwrite=True, dry_run=dry_run)
    assert contents(root) == before
    return str(caught.value)


@pytest.mark.parametrize("was", FORMATS)
@pytest.mark.parametrize("to", FORMATS)
def test_any_format_replaces_any_other(tmp_path, old, new, was, to):
    target = tmp_path / "dst"
    first = sk.convert(old, target, to=was, overwrite=True, **({"max_shard_size": 8} if was == "hf" else {}))
    before = contents(tmp_path)
    planned = sk.convert(new, target, to=to, overwrite=True, dry_run=True).replaced
    assert not first.replaced and contents(tmp_path) == before
    assert {target / name for name in planned} == {
        path for path in target.rglob("*") if not path.is_dir() or path.is_symlink()
    }
    assert sk.convert(new, target, to=to, overwrite=True).replaced == planned
    assert number_at(target) == 1 and sk.verify(target).ok and sorted(os.listdir(tmp_path)) == ["dst", "new", "old"]
    sk.convert(new, tmp_path / "fresh", to=to)
    assert len(contents(target)) == len(contents(tmp_path / "fresh"))


@pytest.mark.parametrize("name", ["results.csv", "tokenizer.json", "evals/mmlu/score.json", ".git/HEAD"])
def test_other_files_beside_the_checkpoint_stop_it(tmp_path, new, dst, name):
    (dst / name).parent.mkdir(parents=True, exist_ok=True)
    (dst / name).write_text("mine")
    assert f"holds {name}, which would be lost" in refusal(tmp_path, new, dst)


def test_a_file_among_the_data_files_stops_it(tmp_path, old, new):
    (next(old.glob("*/files")) / "mine").touch()
    assert "files/mine, which would be lost" in refusal(tmp_path, new, old)


def test_a_file_that_comes_during_the_conversion_stops_it(new, dst, monkeypatch):
    write = hf_writer.write
    monkeypatch.setattr(hf_writer, "write", lambda job: (dst / "late").touch() or write(job))
    with pytest.raises(sk.ExistsError, match="holds late"):
        sk.convert(new, dst, to="hf", overwrite=True)
    assert number_at(dst) == 0 and (dst / "late").exists()


def test_the_source_is_never_replaced(tmp_path, dst):
    (tmp_path / "alias").symlink_to(dst)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/model.safetensors").symlink_to(dst / "model.safetensors")
    for source in (dst, tmp_path / "alias", dst / "model.safetensors", tmp_path / "links"):
        assert "the source is read from there" in refusal(tmp_path, source, dst)
    assert "the source is read from there" in refusal(tmp_path, dst, tmp_path / "alias")
    assert "the source is read from there" in refusal(tmp_path, dst, tmp_path)


def test_a_run_its_steps_and_what_is_no_checkpoint_are_never_replaced(tmp_path, old, new):
    with sk.Checkpointer(tmp_path / "run") as ckpt:
        step = ckpt.save(7, {"w": torch.ones(1)}).wait().path
    (tmp_path / "megatron").mkdir()
    (tmp_path / "megatron/latest_checkpointed_iteration.txt").write_text("7")
    iteration = saved(tmp_path / "megatron/iter_0000007", 0)
    torch.save({"w": torch.ones(1)}, tmp_path / "model.pt")
    flip_a_bit(next(old.glob("*.json")))
    for target, reason in [
        (tmp_path / "run", "it is not a checkpoint"),
        (tmp_path / "megatron", "it is not a checkpoint"),
        (step, "a step of a run"),
        (iteration, "a step of a run"),
        (tmp_path / "model.pt", "not an empty directory"),
        (old, "cannot be told from others"),
    ]:
        assert reason in refusal(tmp_path, new, target)
    for _ in range(2):
        report = sk.convert(step, tmp_path / "export", to="shardkeep", overwrite=True)
    assert report.replaced


def test_a_link_to_the_target_stays_a_link(tmp_path, new, dst):
    (tmp_path / "latest").symlink_to(dst)
    sk.convert(new, tmp_path / "latest", to="dcp", overwrite=True)
    assert (tmp_path / "latest").is_symlink() and number_at(dst) == 1


def test_a_failed_conversion_leaves_the_old_checkpoint(tmp_path, new, dst):
    flip_a_bit(next(new.rglob("*.safetensors")))
    before = contents(tmp_path)
    with pytest.raises(sk.DamageError):
        sk.convert(new, dst, to="hf", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("swapped", [False, True])
def test_a_kill_at_the_swap_leaves_one_whole_checkpoint(tmp_path, new, dst, swapped):
    def killed(rank):
        exchange = output_directory._exchange
        output_directory._exchange = lambda *paths: (swapped and exchange(*paths), os.kill(os.getpid(), signal.SIGKILL))
        sk.convert(new, dst, to="hf", overwrite=True)

    with Job(1, killed, init=False) as job:
        assert job.results() == [Died(-signal.SIGKILL)]
    assert number_at(dst) == swapped
    sk.convert(new, dst, to="hf", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["dst", "new", "old"]


def test_a_filesystem_that_cannot_swap_gets_two_renames_and_the_first_is_undone(tmp_path, new, dst, monkeypatch):
    rename = os.rename

    def interrupted(source, target):
        rename(source, target)
        if ".replaced-" in target:
            raise KeyboardInterrupt

    monkeypatch.setattr(output_directory, "_exchange", lambda *paths: False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "rename", interrupted)
        sk.convert(new, dst, to="hf", overwrite=True)
    assert number_at(dst) == 0
    sk.convert(new, dst, to="hf", overwrite=True)
    assert number_at(dst) == 1 and sorted(os.listdir(tmp_path)) == ["dst", "new", "old"]


def test_in_an_object_store_the_commit_replaces_the_old_save(s3, old, new):
    sk.convert(old, s3.url("dst"), to="shardkeep")
    before = s3.keys()
    report = sk.convert(new, s3.url("dst"), to="shardkeep", overwrite=True)
    assert sorted(f"dst/{name}" for name in report.replaced) == before and not set(before) & set(s3.keys())
    s3.put("dst/mine", b"1")
    for source, reason in (old, "holds mine"), (s3.url("dst"), "the source is read from there"):
        with pytest.raises(sk.ExistsError, match=reason):
            sk.convert(source, s3.url("dst"), to="shardkeep", overwrite=True)
    assert number_at(s3.url("dst")) == 1


def test_the_command_lists_in_a_dry_run_and_then_replaces(new, dst):
    line = ["convert", new, dst, "--to", "hf"]
    assert "--overwrite" in command(*line).stderr
    done = command(*line, "--overwrite", "--dry-run")
    assert "model.safetensors" in done.stdout and "remove 2 files" in done.stdout and number_at(dst) == 0
    done = command(*line, "--overwrite", "--json")
    assert json.loads(done.stdout)["replaced"] == ["NOTES.md", "model.safetensors"] and number_at(dst) == 1

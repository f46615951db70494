"""`None` means empty: roots that hold other names, other formats and lost manifests. Also `exists` and `ls`."""

import errno
import json
import os
import shutil

import pytest
import storage_faults as faults
import torch
import torch.distributed.checkpoint as dcp
from models import refusal
from nodes import state_of
from object_store import s3, seaweed  # noqa: F401
from ranks import Died, Job, run_ranks
from runs import age, damage, fill, folder, restored, state_at, steps_in, warnings_in
from safetensors.torch import save_file

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save_dcp(step, path):
    dcp.save(state_at(step), checkpoint_id=path, no_dist=True)


def save_as_trainer(step, path):
    path.mkdir(parents=True)
    save_file({"w": state_at(step)["w"]}, path / "model.safetensors")
    torch.save({}, path / "optimizer.pt")
    (path / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def save_native(step, path):
    sk.save(state_at(step), path)


def save_torch(step, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state_at(step), path)


@pytest.mark.parametrize(
    ("name", "save", "advice"),
    [
        ("step-500", save_native, "name='step-{step}'"),
        ("step-500", save_dcp, "name='step-{step}'"),
        ("checkpoint-500", save_as_trainer, "name='checkpoint-{step}'"),
        ("iter_0000500", save_dcp, "name='iter_{step:07d}'"),
        ("global_step500/mp_rank_00_model_states.pt", save_torch, "global_step500"),
        ("step-00000500/state.pt", save_torch, "state.pt"),
        ("checkpoint/step-500", save_dcp, "has checkpoint"),
        ("final", save_native, "has final"),
        ("last.pt", save_torch, "last.pt"),
        ("checkpoint.pth.tar", save_torch, "checkpoint.pth.tar"),
        ("checkpoints/best.pt", save_torch, "has checkpoints"),
        ("ckpt/step-00000500", save_native, "has ckpt"),
        ("ckpt_500.pt", save_torch, "ckpt_500.pt"),
        ("epoch=3-step=500.ckpt", save_torch, "step=500.ckpt"),
        (".", save_dcp, "PyTorch DCP"),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_root_with_anything_like_a_checkpoint_is_not_empty_and_keeps_it(tmp_path, name, save, advice):
    save(500, tmp_path / name)
    before = faults.tree_of(tmp_path)
    with pytest.raises(sk.CheckpointError) as raised:
        restored(tmp_path)
    assert advice in str(raised.value) and not isinstance(raised.value, sk.NotFoundError)
    fill(tmp_path, [1, 600, 601], keep_last=1)
    assert before.items() <= faults.tree_of(tmp_path).items()


def test_logs_data_and_a_save_that_never_finished_are_no_checkpoint(tmp_path):
    for name in ("train.bin", "logs/0.txt", "wandb/run-20260101/x", "eval_step_0/samples.txt", "config.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "checkpoint-0").mkdir()

    def die_in_the_save(rank):
        with faults.injecting(
            tmp_path, 0, faults.kill, among=lambda call: "/rank-" in call.path and "sync" in call.name
        ):
            fill(tmp_path, [1])

    with Job(1, die_in_the_save) as job:
        assert job.results() == [Died(-9)]
    assert list(tmp_path.glob("step-00000001/*/rank-*")) and restored(tmp_path) == (None, -1)


@pytest.mark.parametrize("name", ["step-{step:08d}", "step-{step}"])
def test_a_run_of_dcp_checkpoints_resumes_and_none_of_them_is_pruned(tmp_path, name):
    for step in (500, 90, 400):
        save_dcp(step, tmp_path / name.format(step=step))
    assert restored(tmp_path, name=name) == (500, 500)
    fill(tmp_path, [410, 420], resume=400, name=name, keep_last=1)
    assert restored(tmp_path, name=name) == (420, 420)
    assert sk.Checkpointer(tmp_path, name=name).steps() == [90, 400, 420, 500]
    age(tmp_path, 5)
    save_dcp(600, tmp_path / name.format(step=600))
    assert restored(tmp_path, name=name) == (600, 600)


def test_an_export_in_a_pruned_steps_folder_and_a_half_written_one_are_not_resumed(tmp_path, caplog):
    fill(tmp_path, [1, 2], keep_last=1)
    age(tmp_path, 5)
    save_as_trainer(1, folder(tmp_path, 1))
    save_dcp(3, folder(tmp_path, 3))
    (folder(tmp_path, 3) / ".metadata").unlink()
    save_dcp(9, tmp_path / "checkpoint-9")
    assert restored(tmp_path) == (2, 2)
    assert "checkpoint-9, step-00000003" in warnings_in(caplog)[0]


@pytest.mark.parametrize("keep_last", [None, 2])
def test_the_data_of_a_step_that_has_lost_its_manifest_stays(tmp_path, keep_last):
    fill(tmp_path, [500])
    damage(tmp_path, 500, "lost manifest")
    before = faults.tree_of(tmp_path)
    with pytest.raises(sk.DamageError, match="lost its manifest"):
        restored(tmp_path)
    fill(tmp_path, [1, 2, 3, 501], keep_last=keep_last)
    assert before.items() <= faults.tree_of(tmp_path).items()
    fill(tmp_path, [502], resume=True, keep_last=keep_last)
    assert folder(tmp_path, 500).exists() == (keep_last is None)


def test_a_bucket_has_no_data_of_a_step_before_its_marker(s3):  # noqa: F811
    s3.proxy.fail("503", method="PUT", path=r"\.writing", times=3)
    url = s3.url("run")
    run_ranks(2, lambda rank: sk.Checkpointer(url).save(1, state_of()).wait().bytes)
    paths = [request.path for request in s3.proxy.seen("PUT") if not request.fault]
    assert paths[0].endswith(".writing") and sum("rank-" in path for path in paths) == 2


@pytest.mark.parametrize("name", ["checkpoint-{step}", "{step:03d}.ckpt", "ema {step:d} (é)"])
def test_a_name_spells_the_steps_of_both_tiers(tmp_path, name):
    fill(tmp_path / "root", [9, 10, 1000], name=name, keep_last=2, local_dir=tmp_path / "local")
    for tier in ("root", "local"):
        found = {path.name for path in (tmp_path / tier).iterdir() if path.is_dir()}
        assert found == {name.format(step=10), name.format(step=1000)}
    assert restored(tmp_path / "root", name=name) == (1000, 1000)


@pytest.mark.parametrize(
    "name", ["step", "{}", "a/{step}", "{step}-{step}", "{step:x}", "{step:8d}", "{epoch}", 7, None]
)
def test_a_bad_name(tmp_path, name):
    assert refusal(sk.Checkpointer, tmp_path, name=name).startswith("name must be")


@pytest.mark.parametrize("save", [save_native, save_dcp, save_as_trainer, save_torch])
def test_exists(tmp_path, caplog, save):
    path = tmp_path / "ckpt"
    assert sk.exists(path) is False and sk.exists(tmp_path) is False
    save(1, path)
    assert sk.exists(path) is True and sk.exists(tmp_path) is False
    with faults.injecting(path, 0, faults.fail(errno.EACCES), lasting=True):
        assert "Permission denied" in refusal(sk.exists, path)
    largest = max(
        [path] if path.is_file() else [*path.rglob("*.safetensors"), *path.glob("*.distcp")], key=os.path.getsize
    )
    os.truncate(largest, 50)
    assert sk.exists(path) is False and largest.name in caplog.text


def test_exists_does_not_call_one_nodes_part_absent(tmp_path):
    run_ranks(2, lambda rank: sk.save(state_of(), tmp_path / str(rank)).bytes)
    assert sk.exists([tmp_path / "0", tmp_path / "1"])
    assert "2 directories" in refusal(sk.exists, tmp_path / "0")


@pytest.mark.parametrize(
    ("name", "save", "kind"),
    [
        ("checkpoint-{}", save_as_trainer, "hf"),
        ("step-{}", save_dcp, "dcp"),
        ("iter_{:07d}", save_native, "shardkeep"),
    ],
)
def test_ls_lists_other_trainers_steps(tmp_path, in_process, name, save, kind):
    for step in (90, 500, 1000):
        save(step, tmp_path / name.format(step))
    if kind == "shardkeep":
        (tmp_path / "latest_checkpointed_iteration.txt").write_text("500\n")
    report = json.loads(in_process("ls", tmp_path, "--json").stdout)
    assert [(each["step"], each["format"]) for each in report["steps"]] == [(90, kind), (500, kind), (1000, kind)]
    assert report["latest"] == (500 if kind == "shardkeep" else 1000) and report["ok"]
    assert f"{name.format(500)} ({kind})" in in_process("ls", tmp_path).stdout


def test_ls_marks_abandoned_steps_and_those_that_it_cannot_open(tmp_path, in_process):
    fill(tmp_path, [1, 2, 3])
    fill(tmp_path, [4], resume=1)
    shutil.copytree(folder(tmp_path, 1), tmp_path / "ema-1")
    save_torch(5, tmp_path / "global_step5/mp_rank_00_model_states.pt")
    rows = {line.split()[0]: line for line in in_process("ls", tmp_path).stdout.splitlines()}
    assert [step for step in "1234" if "abandoned" in rows[step]] == ["2", "3"] and "latest" in rows["4"]
    assert "global_step5" in rows["5"] and steps_in(tmp_path) == [1, 2, 3, 4]
    assert json.loads(in_process("ls", tmp_path, "--name", "ema-{step}", "--json").stdout)["latest"] == 1


def test_a_step_that_is_a_link_to_unmounted_storage_is_not_passed_over(tmp_path):
    fill(tmp_path, [5])
    folder(tmp_path, 500).symlink_to(tmp_path / "mnt/step")
    assert "which is not there" in refusal(restored, tmp_path)


def test_exists_does_not_say_that_a_run_with_steps_is_not_there(tmp_path):
    assert not sk.exists(tmp_path)
    fill(tmp_path, [5])
    assert "root of a run" in refusal(sk.exists, tmp_path)

"""What the Trainer's strategies leave on disk: pruning, links, overwrites, private disks and exceptions."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import object_store
import psutil
import pytest
import torch.distributed as dist
from lightning_jobs import run, server  # noqa: F401
from object_store import s3, seaweed  # noqa: F401

import shardkeep as sk

# ruff: noqa: F811


def names(directory):
    return sorted(os.listdir(directory))


def step_of(path):
    return sk.read(path, keys="global_step")["global_step"]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_model_checkpoint_leaves_the_names_that_it_does_with_stock(run, tmp_path, save_last):
    def job(lit, kind):
        for _ in range(2):  # the second run finds the names taken
            keeper = lit.keeper(dirpath=kind, save_last=save_last, monitor="own_loss", save_top_k=2)
            lit.fit(kind, 4, keeper)
        return lit.fit(kind, 5, lit.keeper(dirpath=kind, save_last=False, save_top_k=0), resume="last")

    losses = {kind: run(2, job, kind)[0] for kind in ("stock-ddp", "ddp", "fsdp")}
    assert "last-v1.ckpt" in names(tmp_path / "stock-ddp") and len(names(tmp_path / "stock-ddp")) == 6
    for kind in ("ddp", "fsdp"):
        assert names(tmp_path / kind) == names(tmp_path / "stock-ddp")
        assert (tmp_path / kind / "last.ckpt").is_symlink() == (save_last == "link")
        assert all(sk.verify(path).ok for path in (tmp_path / kind).iterdir())
        assert losses[kind] == pytest.approx(losses["stock-ddp"], rel=1e-4) and len(losses[kind]) == 4


def test_a_save_replaces_a_link_and_spares_what_it_leads_to(run, tmp_path):
    run(2, lambda lit: lit.fit("ddp", 1, lit.keeper(save_last="link", save_top_k=-1)))
    run(2, lambda lit: lit.fit("ddp", 2, lit.keeper(save_top_k=-1, enable_version_counter=False), resume="last"))
    steps = {path.name: step_of(path) for path in (tmp_path / "run").iterdir()}
    assert steps == {"epoch=0-step=4.ckpt": 4, "epoch=1-step=8.ckpt": 8, "last.ckpt": 8}


def test_pruning_takes_the_manifest_first_and_spares_other_files(run, tmp_path):
    def job(lit):
        removed = []
        sys.addaudithook(lambda event, args: removed.append(str(args[0])) if event == "os.remove" else None)
        trainer = lit.trainer("fsdp", max_epochs=1)
        trainer.fit(lit.Model(), lit.loader())
        trainer.save_checkpoint("run/old.ckpt")
        for name in ("old.ckpt/notes.txt", "mine/data.txt", "file.ckpt"):
            Path("run", name).parent.mkdir(exist_ok=True)
            Path("run", name).touch()
        dist.barrier()
        removed.clear()
        for name in ("old.ckpt", "mine", "file.ckpt", "absent"):
            trainer.strategy.remove_checkpoint(f"run/{name}")
        return [os.path.basename(name) for name in removed]

    removed, by_other_rank = run(2, job)
    assert removed[0] == "shardkeep-000001.json" and len(removed) > 2 and not by_other_rank
    left = sorted(str(path.relative_to(tmp_path / "run")) for path in (tmp_path / "run").rglob("*"))
    assert left == ["file.ckpt", "mine", "mine/data.txt", "old.ckpt", "old.ckpt/notes.txt"]


@pytest.mark.parametrize("before", ["stock-ddp", "ddp", None])
def test_a_failed_save_leaves_last_as_it_was(run, tmp_path, before):
    if before:
        run(2, lambda lit: lit.fit(before, 1, lit.keeper(save_top_k=0)))

    def job(lit):
        def full(*_):
            raise OSError(28, "No space left on device")

        if dist.get_rank() == 1:
            os.fsync = os.fdatasync = full
        with pytest.raises(sk.CheckpointError, match="No space left"):
            lit.fit("fsdp", 2, lit.keeper(save_top_k=0, enable_version_counter=False), resume="last")

    run(2, job)
    assert step_of(tmp_path / "run/last.ckpt") == 4 if before else not (tmp_path / "run/last.ckpt").exists()
    losses = run(2, lambda lit: lit.fit("fsdp", 2, lit.keeper(save_top_k=0), resume="last"))[0]
    assert len(losses) == (4 if before else 8)


def test_private_disks_are_pruned_by_rank_0s_choice_and_resume_on_other_nodes(run, tmp_path):
    def job(lit, disks, epochs, resume):
        os.makedirs(disks[dist.get_rank()], exist_ok=True)
        os.chdir(disks[dist.get_rank()])
        keeper = lit.keeper(monitor="score", save_top_k=2)
        keeper.dirpath = "run"  # relative, so that one name is another directory on each node
        model = lit.Model(seed=4 if resume else 0)
        scores = [[3, 2, 1, 0], [2, 3, 1, 0], [0] * 4][dist.get_rank()]  # rank 1 would prune another one first
        model.on_train_epoch_end = lambda: model.log("score", float(scores[model.current_epoch]))
        return lit.fit("fsdp", epochs, *[keeper] * (not resume), resume=resume, model=model, nodes=True)

    unbroken = run(2, lambda lit: lit.fit("stock-ddp", 4))[0]
    run(2, job, "ab", 3, None)
    for disk in "ab":
        assert names(tmp_path / disk / "run") == ["epoch=1-step=8.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"]
        assert not sk.inspect(tmp_path / disk / "run/last.ckpt").complete
    assert run(3, job, "cba", 4, "run/last.ckpt")[0] == pytest.approx(unbroken[12:], rel=1e-4)


def test_replicas_outlast_rank_0s_disk_and_the_run_saves_on(run, tmp_path):
    def job(lit, disks, epochs, resume):
        os.makedirs(disks[dist.get_rank()], exist_ok=True)
        os.chdir(disks[dist.get_rank()])
        keeper = lit.keeper(enable_version_counter=False)
        keeper.dirpath = "run"
        return lit.fit("fsdp", epochs, keeper, resume=resume, nodes=True, options={"replicas": 2})

    unbroken = run(2, lambda lit: lit.fit("stock-ddp", 4))[0]
    run(2, job, "ab", 2, None)
    shutil.rmtree(tmp_path / "a")
    assert run(2, job, "cb", 3, "run/last.ckpt")[0] == pytest.approx(unbroken[8:12], rel=1e-4)
    for disk in "cb":
        assert names(tmp_path / disk / "run") == ["epoch=2-step=12.ckpt", "last.ckpt"]
    assert run(1, job, "c", 3, "run/last.ckpt") == [[]]
    assert run(2, job, "cd", 4, "run/last.ckpt")[0] == pytest.approx(unbroken[12:], rel=1e-4)


def die_at_a_sync(is_due):
    """On both ranks. Rank 0 serves the Store, so it goes last, or rank 1 might raise before its own end."""
    pids, is_first = [None, None], dist.get_rank() == 0
    dist.all_gather_object(pids, os.getpid())

    def sync(_):
        if is_due():
            with contextlib.suppress(psutil.NoSuchProcess):
                while is_first and psutil.Process(pids[1]).status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = os.fdatasync = sync


@pytest.mark.parametrize("saves", [0, 1])
def test_a_kill_during_a_save_resumes_from_the_one_before(run, tmp_path, saves):
    def job(lit):
        model = lit.Model()
        die_at_a_sync(lambda: len(model.losses) > saves * lit.STEPS)
        lit.fit("fsdp", 2, lit.keeper(save_top_k=0, every_n_train_steps=lit.STEPS), model=model)

    unbroken = run(2, lambda lit: lit.fit("stock-ddp", 2))[0]
    with pytest.raises(AssertionError, match="ranks died"):
        run(2, job)
    assert names(tmp_path / "run") == ["last.ckpt" if saves else "last.ckpt.partial"]

    def resume(lit):
        return lit.fit("fsdp", 2, lit.keeper(save_top_k=0), resume="last", model=lit.Model(seed=saves))

    assert run(3, resume)[0] == pytest.approx(unbroken[4 * saves :], rel=1e-4)
    assert not [name for name in names(tmp_path / "run") if name.endswith(".partial")]


def test_a_kill_during_a_save_for_slurm_resumes_from_the_one_before(run, tmp_path):
    def job(lit, epochs, killed):
        model, trainer = lit.Model(seed=epochs - 1), lit.trainer("fsdp", max_epochs=epochs, default_root_dir=".")
        trainer.fit(model, lit.loader(), ckpt_path="hpc" if epochs > 1 else None)
        path = trainer._checkpoint_connector.hpc_save_path(".")  # what Lightning's signal handler saves to
        dist.barrier()
        if killed:
            die_at_a_sync(lambda: True)
        trainer.save_checkpoint(path)
        return model.losses

    unbroken = run(2, lambda lit: lit.fit("stock-ddp", 3))[0]
    run(2, job, 1, False)
    with pytest.raises(AssertionError, match="ranks died"):
        run(2, job, 2, True)
    assert len(names(tmp_path)) == 2
    assert run(3, job, 3, False)[0] == pytest.approx(unbroken[4:], rel=1e-4)
    assert names(tmp_path) == ["hpc_ckpt_1.ckpt", "hpc_ckpt_2.ckpt"]


def test_a_path_in_the_home_directory(run, tmp_path):
    def job(lit):
        os.environ["HOME"] = os.path.abspath("home")
        fabric = lit.FabricRun("ddp").fabric
        for step in (1, 2):
            fabric.save("~/ckpt", {"global_step": step})
        return fabric.load("~/ckpt")

    assert run(2, job) == [{"global_step": 2}] * 2
    assert names(tmp_path / "home") == ["ckpt"] and step_of(tmp_path / "home/ckpt") == 2


def test_storage_options_reach_saves_loads_and_pruning(run, s3):
    url, environment = s3.url("run"), object_store.environment(s3.proxy.endpoint) | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    options = {"storage_options": {"access_key_id": object_store.KEY, "secret_access_key": object_store.SECRET}}

    def job(lit):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(environment, AWS_EC2_METADATA_DISABLED="true")
        trainer = lit.trainer("ddp", max_epochs=1, options=options)
        trainer.fit(lit.Model(), lit.loader())
        for name in ("old", "new"):
            trainer.save_checkpoint(f"{url}/{name}.ckpt")
        trainer.strategy.remove_checkpoint(f"{url}/old.ckpt")
        with pytest.raises(sk.CheckpointError):
            lit.FabricRun("ddp").fabric.load(f"{url}/new.ckpt")
        return lit.FabricRun("ddp", **options).fabric.load(f"{url}/new.ckpt")["global_step"]

    assert run(2, job) == [4, 4]
    assert {key.split("/")[1] for key in s3.keys("run")} == {"new.ckpt"}


def test_an_object_store(run, s3):
    url, environment = s3.url("run"), object_store.environment(s3.proxy.endpoint)

    def job(lit, epochs, resume):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(environment, AWS_EC2_METADATA_DISABLED="true")
        return lit.fit("fsdp", epochs, lit.keeper(dirpath=url), resume=resume)

    unbroken = run(2, lambda lit: lit.fit("stock-ddp", 3))[0]
    run(2, job, 2, None)
    assert run(3, job, 3, f"{url}/last.ckpt")[0] == pytest.approx(unbroken[8:], rel=1e-4)
    assert {re.search(r"[^/]+\.ckpt", key)[0] for key in s3.keys("run")} == {"epoch=2-step=12.ckpt", "last.ckpt"}


def fail_at_step_3(lit, kind, failing, options):
    """The ranks not in `failing` stop there too and call nothing more, as if in a collective that never ends."""

    class Fragile(lit.Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["file"] = dist.get_rank()

        def on_train_batch_start(self, *_):
            if self.global_step == 3:
                raise ValueError("bad batch")

    keeper = lit.keeper(save_on_exception=True)
    if dist.get_rank() not in failing:
        keeper.on_exception = lambda *_: None
    try:
        lit.fit(kind, 2, keeper, model=Fragile(), options=options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_an_exception_on_every_rank_is_saved(run, tmp_path, kind):
    assert run(2, fail_at_step_3, kind, [0, 1], {}) == ["ValueError: bad batch"] * 2
    assert step_of(tmp_path / "run/last.ckpt") == 3 and sk.inspect(tmp_path / "run/last.ckpt").world_size == 2


@pytest.mark.clocked
def test_under_ddp_rank_0_saves_its_exception_alone(run, tmp_path):
    assert run(2, fail_at_step_3, "ddp", [0], {"checkpoint_timeout": 3})[0] == "ValueError: bad batch"
    assert names(tmp_path / "run") == ["epoch=0-step=3.ckpt", "last.ckpt"]

    def resume(lit):
        with pytest.raises(sk.StateError, match="'file' differs by rank"):
            lit.fit("ddp", 2, resume="run/last.ckpt")
        return lit.fit("ddp", 2, resume="run/last.ckpt", options={"per_rank": "first"})

    assert len(run(2, resume)[0]) == 5


@pytest.mark.parametrize(("kind", "rank"), [("ddp", 1), ("fsdp", 0)])
@pytest.mark.clocked
def test_other_lone_exceptions_save_nothing_and_do_not_hang(run, tmp_path, kind, rank):
    error = run(2, fail_at_step_3, kind, [rank], {"checkpoint_timeout": 3})[rank]
    assert f"Rank {rank} saved no checkpoint, since not every rank had the exception" in error
    assert not (tmp_path / "run").exists()


def test_without_lightning_the_error_says_what_to_install():
    script = """
import importlib, sys
sys.modules["lightning"] = None
for name in ("lightning", "fabric"):
    try:
        importlib.import_module(f"shardkeep.integrations.{name}")
    except ImportError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True)
    assert output.stdout.count("pip install 'shardkeep[lightning]'") == 2

"""Small runs whose every step can be told from its contents."""

import os
import time

import torch

import shardkeep as sk


def state_at(value):
    return {"w": torch.full((8,), float(value)), "value": value}


def fill(root, steps, *, resume=False, plus=0, **options):
    """A job that saves `steps`, each with its number `plus` something. `resume` is True or a step."""
    with sk.Checkpointer(root, **options) as ckpt:
        if resume:
            ckpt.restore(state_at(-1), step=None if resume is True else resume)
        for step in steps:
            ckpt.save(step, state_at(step + plus)).wait()
            if ckpt._series.uploads:
                ckpt._series.uploads.wait()


def restored(root, **options):
    """The step that a new job resumes from, and the value in it."""
    state = state_at(-1)
    step = sk.Checkpointer(root, **options).restore(state)
    assert state["w"].tolist() == [state["value"]] * 8
    return step, state["value"]


def folder(root, step):
    return root / f"step-{step:08d}"


def steps_in(root):
    return sorted(int(path.parent.name[5:]) for path in root.glob("step-*/shardkeep-*.json"))


def damage(root, step, part="data"):
    (path,) = folder(root, step).glob("*/rank-00000-*" if part == "data" else "*.json")
    data = bytearray(path.read_bytes())
    data[4096 if part == "data" else len(data) // 2] ^= 1
    path.unlink() if part == "lost manifest" else path.write_bytes(data)


def age(directory, seconds):
    for path in (directory, *directory.rglob("*")):
        os.utime(path, (time.time() - seconds,) * 2)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]

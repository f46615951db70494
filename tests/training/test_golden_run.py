"""A run that the first release saved on two ranks goes on, in this one, on one."""

import shutil

import torch
from folders import TESTS
from golden.make_run import Training

import shardkeep as sk


def test_it_resumes_with_its_weights_schedule_data_position_and_metrics(tmp_path):
    root = shutil.copytree(TESTS / "golden" / "v1-run", tmp_path / "run")
    resumed, unbroken = Training(), Training()
    with sk.Checkpointer(root, keep_last=1, keep_best=1) as ckpt:
        assert ckpt.restore(resumed.state) == 3
        assert [resumed.step() for _ in range(3)] == [[104, 200], [100, 101], [203, 108]]
        ckpt.save(6, resumed.state, metric=1.0).wait()
        assert ckpt.steps() == [2, 6]
    for _ in range(6):
        unbroken.step()
    torch.testing.assert_close(resumed.model.weight, unbroken.model.weight)  # other processors may round differently
    assert resumed.scheduler.get_last_lr() == [0.125 / 8]

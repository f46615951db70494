"""Write a golden Checkpointer root: `PYTHONPATH=tests/support python tests/golden/make_run.py NEW_DIRECTORY`.

`v1-run` was made by this script. It stands for the runs that users have, so it is never made again.
"""

import shutil
import sys
import tempfile
from unittest import mock

import torch
from ranks import run_ranks
from torch.utils.data import ConcatDataset, DataLoader

import shardkeep as sk

METRICS = {1: 0.5, 2: 0.25, 3: 0.75}


class Training:
    """Every rank takes the same step, so that any number of ranks reach the same weights."""

    def __init__(self):
        self.model = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.ones_(self.model.weight)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.125)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        data = ConcatDataset([range(100, 110), range(200, 205)])
        self.sampler = sk.BlendedSampler(data, weights=[2, 1], seed=7)
        self._batches = self.sampler.track(DataLoader(data, batch_size=2, sampler=self.sampler))
        self.state = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "sampler")}

    def step(self):
        """Gives this rank's samples."""
        self.optimizer.zero_grad()
        self.model(torch.tensor([1.0, -2.0])).square().sum().backward()
        self.optimizer.step()
        self.scheduler.step()
        return next(self._batches).tolist()


def make(destination):
    def train(rank, root):
        training = Training()
        with mock.patch("socket.gethostname", lambda: "node"), sk.Checkpointer(root) as ckpt:
            for step, metric in METRICS.items():
                training.step()
                ckpt.save(step, training.state, metric=metric)

    with tempfile.TemporaryDirectory() as folder:
        run_ranks(2, train, f"{folder}/run")
        shutil.copytree(f"{folder}/run", destination)


if __name__ == "__main__":
    from golden import make_run as importable  # the ranks find its classes by name

    importable.make(sys.argv[1])

"""Write a step of each trainer: `PYTHONPATH=tests/support python tests/golden/make_trainers.py NEW`.

`v1-trainers` was made by this script, and is never made again. The losses are those of the steps that came next.
"""

import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import ranks


def _trainer(rank):
    import trainer_runs

    losses = trainer_runs.train(Path("trainer"), max_steps=4).losses
    return {step: losses[step] for step in (3, 4)}


def _torchtitan(rank):
    import titan_runs

    return titan_runs.small_state(Path("torchtitan"), save=True)


def make(destination):
    ranks._context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, mock.patch("socket.gethostname", lambda: "node"):

        def run(save):
            def as_rank(rank):
                os.chdir(folder)
                ranks.as_under_torchrun(rank)
                return save(rank)

            return ranks.run_ranks(2, as_rank)[0]

        losses = run(_trainer)
        run(_torchtitan)
        shutil.copytree(Path(folder, "trainer/checkpoint-2"), Path(destination, "trainer/checkpoint-2"))
        shutil.copytree(Path(folder, "torchtitan/checkpoint"), Path(destination, "torchtitan/checkpoint"))
        Path(destination, "losses.json").write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    make(sys.argv[1])

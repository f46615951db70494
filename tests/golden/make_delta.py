"""Write a full version and two deltas: `PYTHONPATH=tests/support python tests/golden/make_delta.py NEW`.

`v1-delta` was made by this script, and is never made again.
"""

import multiprocessing
import shutil
import sys
import tempfile
from unittest import mock

import ranks
from publishing import state_at

import shardkeep as sk

SHAPES = {"embedding": (40, 64), "norm": (7,), "frozen": (16, 16)}


def _publish(rank, folder):
    with sk.Publisher(folder) as publisher:
        for version in 1, 2, 3:
            publisher.publish(version, state_at(version, 0, shapes=SHAPES))


if __name__ == "__main__":
    ranks._context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch, mock.patch("socket.gethostname", lambda: "node"):
        ranks.run_ranks(2, _publish, scratch, store_in_rank0=True)
        shutil.copytree(scratch, sys.argv[1])

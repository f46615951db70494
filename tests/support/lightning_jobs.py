"""The fixture `run`: as `run_ranks`, but the ranks are forked from a process that has imported Lightning.

That import takes seconds, and patches `torch.compile`, so neither each rank nor pytest's process should do it.
`run(world_size, function, *args)` calls `function(lit, *args)`, where `lit` is the module `lightning_runs`.
"""

import contextlib
import importlib
import multiprocessing
import os
import signal
import traceback

import cloudpickle
import pytest
import ranks


def _serve(pipe):
    os.setsid()
    import lightning_runs

    for module in ("omegaconf", "botocore.session"):  # each rank would import these for itself
        importlib.import_module(module)
    ranks._context = multiprocessing.get_context("fork")
    while True:
        world_size, function, args, directory = cloudpickle.loads(pipe.recv_bytes())
        os.chdir(directory)

        def job(rank, world_size=world_size, function=function, args=args):
            os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(world_size), GROUP_RANK="0")
            return function(lightning_runs, *args)

        try:
            reply = True, ranks.run_ranks(world_size, job, store_in_rank0=True)
        except Exception:
            reply = False, traceback.format_exc()
        pipe.send_bytes(cloudpickle.dumps(reply))


@pytest.fixture(scope="module")
def server():
    pipe, other_end = ranks._context.Pipe()
    process = ranks._context.Process(target=_serve, args=(other_end,))
    with ranks._processes, other_end:
        process.start()
    yield pipe
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    ranks._end([process], [pipe])


@pytest.fixture
def run(server, tmp_path):
    """The ranks work in `tmp_path`."""

    def run(world_size, function, *args):
        server.send_bytes(cloudpickle.dumps((world_size, function, args, tmp_path)))
        assert server.poll(170), "the job did not end in time"
        succeeded, result = cloudpickle.loads(server.recv_bytes())
        assert succeeded, result
        return result

    return run

"""Jobs whose ranks have Megatron Core. Importing it takes seconds, so one process does, and forks the ranks."""

import multiprocessing
import os
import sys
import threading

import psutil
import ranks


def with_megatron(function):
    """Give `function(run)`, where `run` is like `run_ranks`."""

    def host(rank):
        if checkout := os.environ.get("MEGATRON_LM"):
            sys.path.insert(0, checkout)
        import megatron_cpu  # noqa: F401

        ranks._context = multiprocessing.get_context("fork")
        return function(_run)

    return ranks.run_ranks(1, host, init=False, deadline=170)[0]


def _run(world_size, function, *args, **options):
    def watched(rank):
        threading.Thread(target=_end_with_host, daemon=True).start()
        try:
            return function(rank, *args)
        finally:  # Megatron's own writer leaves a process behind.
            for child in psutil.Process().children(recursive=True):
                child.kill()

    # A host with a Store's thread could not fork.
    return ranks.run_ranks(world_size, watched, store_in_rank0=True, **options)


def _end_with_host():
    multiprocessing.parent_process().join()
    os._exit(1)

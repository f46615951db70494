"""Ways to save a `State` durably to a directory, and to load it back into the same tensors."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardkeep
from harness.ranks import largest
from shardkeep._storage.buffers import USE_HUGE_PAGES


class Shardkeep:
    """With its defaults: hashed, verified and synced."""

    buffered = False  # whether its I/O goes through the page cache
    keeps_data = True

    def save(self, state, path):
        shardkeep.save({"model": state.tensors}, path)

    def load(self, state, path):
        shardkeep.load({"model": state.tensors}, path)


class Dcp:
    """PyTorch's distributed checkpoints, with the plan cache. It syncs its files by default."""

    buffered = keeps_data = True

    def __init__(self, threads):
        self._threads = threads

    def save(self, state, path):
        writer = dcp.FileSystemWriter(path, thread_count=self._threads)
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save({"model": state.tensors}, storage_writer=writer, planner=planner)

    def load(self, state, path):
        dcp.load({"model": state.tensors}, checkpoint_id=path)


class TorchCheckpointing:
    """Meta's torch-checkpointing, in its fastest form: no resharder. It does not sync, so that is added here."""

    buffered = keeps_data = True

    def __init__(self):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = CheckpointManager.Config.with_sync_save()
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)  # its direct writes fail on ext4
        self._manager = config.build()

    def save(self, state, path):
        self._manager.save(str(path), {"model": state.tensors})
        dist.barrier()  # one rank renames the directory
        sync(*sorted(path.iterdir())[dist.get_rank() :: dist.get_world_size()], path)

    def load(self, state, path):
        self._manager.load(path, into={"model": state.tensors})


class FilePerRank:
    """Each rank's local tensors in a file of its own: no plan, no commit and no resharding."""

    buffered = keeps_data = True

    def __init__(self, write, read):
        self._write, self._read = write, read

    def save(self, state, path):
        path.mkdir(exist_ok=True)
        self._write(state.local, _own_file(path))
        sync(_own_file(path), path)

    def load(self, state, path):
        for key, tensor in self._read(_own_file(path)).items():
            state.local[key].copy_(tensor)


class Raw:
    """The disk's speed: as many bytes as the state has, by direct I/O from and to a few buffers. It moves no tensor."""

    buffered = keeps_data = False
    REQUEST, THREADS = 4 << 20, 4

    def __init__(self):
        self._buffers = [mmap.mmap(-1, self.REQUEST, mmap.MAP_PRIVATE) for _ in range(self.THREADS)]
        for buffer in self._buffers:
            buffer.madvise(USE_HUGE_PAGES)
            buffer.write(os.urandom(self.REQUEST))

    def save(self, state, path):
        path.mkdir(exist_ok=True)
        self._transfer(os.pwritev, state.nbytes, _own_file(path), os.O_WRONLY | os.O_CREAT)
        sync(_own_file(path), path)

    def load(self, state, path):
        self._transfer(os.preadv, state.nbytes, _own_file(path), os.O_RDONLY)

    def _transfer(self, call, size, file, mode):
        offsets = range(0, size, self.REQUEST)
        pending = iter(offsets)
        descriptor = os.open(file, mode | os.O_DIRECT, 0o666)
        try:
            if mode & os.O_CREAT:
                os.posix_fallocate(descriptor, 0, len(offsets) * self.REQUEST)
            with ThreadPoolExecutor(self.THREADS) as pool:
                moved = sum(pool.map(lambda buf: sum(call(descriptor, [buf], at) for at in pending), self._buffers))
        finally:
            os.close(descriptor)
        if moved < size:
            raise OSError(f"Only {moved:,} of the {size:,} bytes of {file} were moved.")


class GlooSend:
    """The network's speed: each rank sends as many bytes as the state has to the next, in one message."""

    def __init__(self, state):
        self._outgoing, self._incoming = (torch.ones(int(largest(state.nbytes)), dtype=torch.uint8) for _ in range(2))

    def __call__(self):
        rank, size = dist.get_rank(), dist.get_world_size()
        for work in [dist.irecv(self._incoming, (rank - 1) % size), dist.isend(self._outgoing, (rank + 1) % size)]:
            work.wait()


def _own_file(path):
    return path / f"rank-{dist.get_rank()}"


def sync(*paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


CONTENDERS = {
    "shardkeep": Shardkeep,
    "dcp:1-thread": lambda: Dcp(1),
    "dcp:4-threads": lambda: Dcp(4),
    "torch-checkpointing": TorchCheckpointing,
    "safetensors": lambda: FilePerRank(safetensors.torch.save_file, safetensors.torch.load_file),
    "torch.save": lambda: FilePerRank(torch.save, lambda file: torch.load(file, mmap=True)),
    "raw": Raw,
}
DCP = ("dcp:1-thread", "dcp:4-threads")

"""The page cache, memory, and what the machine is. Linux only."""

import mmap
import os
import platform
import re
from pathlib import Path

import torch

import shardkeep
from shardkeep._storage.buffers import USE_HUGE_PAGES

MIB = 1 << 20


def _files(directory):
    return [path for path in Path(directory).rglob("*") if path.is_file()]


def evict(directory):
    """Drop a directory's files from the page cache. Needs no root."""
    for path in _files(directory):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # dirty pages would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(directory):
    """Bring a directory's files into the page cache."""
    buffer = bytearray(4 * MIB)
    for path in _files(directory):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def recycle_memory(size):
    """Touch and free memory for the page cache to grow into.

    Some virtual machines hand free memory back to the host. Its next use is then so slow that a writer through the
    page cache would look three times slower than it is.
    """
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        memory.madvise(USE_HUGE_PAGES)
        for at in range(0, size, mmap.PAGESIZE):
            memory[at] = 1


def extra_memory(work, *args):
    """MiB by which this process's peak resident size during `work(*args)` passes its size before."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _kib("/proc/self/status", "VmRSS")
    work(*args)
    return (_kib("/proc/self/status", "VmHWM") - before) / 1024


def resident():
    """This process's resident size in MiB."""
    return _kib("/proc/self/status", "VmRSS") / 1024


def bytes_from_disk():
    """The bytes that this process has made block devices read."""
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)[1])


def _kib(path, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(path).read_text())[1])


def describe(directory):
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines()]
    gpu = {"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    return gpu | {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": f"{_kib('/proc/meminfo', 'MemTotal') / MIB:.0f} GiB",
        "filesystem": max((point, kind) for point, kind in mounts if directory.resolve().is_relative_to(point))[1],
        "linux": platform.release(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "shardkeep": shardkeep.__version__,
    }

"""The checks that touch no storage. Every rank calls each, and gets the findings of all."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import platform
import random
import resource
from collections.abc import Iterator

import torch

from shardkeep import __version__
from shardkeep._comm.collective import Collective
from shardkeep._comm.store_collective import StoreCollective
from shardkeep._comm.transport import Receive, Request, Transport
from shardkeep._errors import CheckpointError
from shardkeep._io.buffer_pool import Buffer
from shardkeep._io.device_copy import pin
from shardkeep._tools.doctor.findings import Finding, pool

_MESSAGE = 1 << 20  # many packets, since a wrong MTU lets small messages through
# A rank's connections to the Store: torch's, a Checkpointer's three channels, and a transport each for two of those.
_SOCKETS_PER_RANK = 6
_OTHER_FILES = 256


def versions(call: Collective) -> list[Finding]:
    found = f"shardkeep {__version__}, torch {torch.__version__}, Python {platform.python_version()}."
    findings = pool(call, [Finding("versions", "ok", found)])
    if len(findings) == 1:
        return findings
    return [dataclasses.replace(each, status="note", advice="Install the same on every node.") for each in findings]


def open_files(call: Collective) -> list[Finding]:
    """Any node may come to serve the Store, in a rank or in torchrun, whose limit its ranks inherit."""
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], _SOCKETS_PER_RANK * call.world_size + _OTHER_FILES
    if limit == resource.RLIM_INFINITY:
        return pool(call, [Finding("open files", "ok", "There is no limit.")])
    most = max(0, limit - _OTHER_FILES) // _SOCKETS_PER_RANK
    found = f"The limit of {limit:,} lets the Store serve about {most:,} ranks."
    if limit >= needed:
        return pool(call, [Finding("open files", "ok", found)])
    return pool(call, [Finding("open files", "fail", found, f"Run `ulimit -n {needed}`, or more, before torchrun.")])


def network(call: Collective) -> list[Finding]:
    """Each rank fetches bytes from the next, so that every node makes a connection and takes one."""
    if not isinstance(call, StoreCollective):
        return [Finding("network", "note", "Not checked, with one rank.", "Run this under torchrun on all nodes.")]

    @contextlib.contextmanager
    def serve(caller: int, request: Request, receive: Receive) -> Iterator[memoryview]:
        yield memoryview(bytearray(random.Random(call.rank).randbytes(_MESSAGE)))

    call.barrier()
    transport, peer = call.closing(Transport(call, serve)), (call.rank + 1) % call.world_size
    answer = bytearray(_MESSAGE)
    call.run(lambda: transport.request(peer, (), memoryview(answer)), f"reaching rank {peer}")
    if answer != random.Random(peer).randbytes(_MESSAGE):
        raise CheckpointError(f"The bytes from rank {peer} were damaged on their way.")
    hosts = call.gather(call.host, lambda hosts: len(set(hosts)), (str, int))
    where = "one host" if hosts == 1 else f"{hosts:,} hosts"
    return [Finding("network", "ok", f"Each rank reaches the next, on {where}.")]


def pinning(call: Collective) -> list[Finding]:
    with call.progress.waiting():  # CUDA can take long to start, and the examination has a deadline of its own
        finding = call.run(_try_pinning, "pinning memory")
    return pool(call, [finding])


def _try_pinning() -> Finding:
    if not torch.cuda.is_available():
        return Finding("pinning", "note", "Not checked, with no GPU.", "If the job uses GPUs, run this on its nodes.")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    buffer = Buffer()
    if not pin(buffer.address, len(buffer.view), device):
        found = "Host memory cannot be pinned, so copies from the GPU are slower and pauses longer."
        return Finding("pinning", "note", found, "Raise the limit on locked memory (`ulimit -l`).")
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(buffer.address)
    return Finding("pinning", "ok", f"Host memory can be pinned for {torch.cuda.get_device_name(device)}.")

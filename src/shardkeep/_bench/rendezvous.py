"""Ranks that torchrun, mpirun or srun started: how each learns its rank, and finds rank 0."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec
import xxhash

from shardkeep._bench.control import Address, is_loopback, listen, new_token
from shardkeep._errors import CheckpointError
from shardkeep._storage.directory import Directory
from shardkeep._storage.posix import PosixDirectory

# The innermost launcher comes first: torchrun may run under mpirun or srun, and mpirun inside a Slurm allocation.
_LAUNCHERS = [
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""),
    ("srun", "SLURM_PROCID", "SLURM_NTASKS", ""),
]
_JOB_NAMES = (
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "OMPI_MCA_orte_precondition_transports",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)
_LAST_STEP = 0xFFFFFFF0  # Slurm numbers the shell of an allocation above this


@dataclass(frozen=True)
class Launched:
    launcher: str
    rank: int
    size: int
    one_host: bool


def launched(env: Mapping[str, str] = os.environ) -> Launched | None:
    """Return this process's rank and job, or None if no launcher started it."""
    for launcher, rank_name, size_name, local_name in _LAUNCHERS:
        if rank_name not in env or size_name not in env:
            continue
        if rank_name == "PMI_RANK" and local_name not in env and "SLURM_PROCID" in env:
            continue  # srun sets these too
        if launcher == "srun" and not _in_slurm_step(env):
            continue
        try:
            rank, size = int(env[rank_name]), int(env[size_name])
        except ValueError:
            rank = size = 0
        if not 0 <= rank < size:
            raise CheckpointError(
                f"{rank_name}={env[rank_name]} and {size_name}={env[size_name]} do not describe a rank of a job."
            )
        if launcher == "srun":
            return Launched(launcher, rank, size, env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES")) == "1")
        return Launched(launcher, rank, size, env.get(local_name) == str(size))
    return None


def _in_slurm_step(env: Mapping[str, str]) -> bool:
    """Return whether srun started this process. A batch script has SLURM_PROCID too, but is the only process."""
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID"))
    if step is None:
        return "SLURM_JOB_ID" not in env or "SLURM_STEP_NODELIST" in env or "MASTER_PORT" in env
    return step.isdigit() and int(step) < _LAST_STEP


def first_node(nodes: str) -> str:
    """Return the first name in a Slurm list such as `gpu[07-09,12],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


class Rendezvous:
    """How the ranks find rank 0: at an address that all can work out, or at one that rank 0 publishes.

    Rank 0 publishes it in torchrun's Store if there is one, and otherwise in a file.
    """

    def __init__(self, job: Launched, folder: Directory, timeout: float) -> None:
        env = os.environ
        self._job, self._timeout = job, timeout
        self._name = xxhash.xxh3_64_hexdigest(repr([job.size, *(env.get(name) for name in _JOB_NAMES)]).encode())
        self._key = f".shardkeep-bench-{os.getuid()}-{self._name}"
        self._master = env.get("MASTER_ADDR", "")
        self._store: Any = None
        self._port = 0
        self._folder: Directory | None = None
        if self._master and "MASTER_PORT" in env:
            if not (env["MASTER_PORT"].isdigit() and 0 < int(env["MASTER_PORT"]) < 65536):
                raise CheckpointError(f"MASTER_PORT={env['MASTER_PORT']} is not a port.")
            self._port = int(env["MASTER_PORT"])
        elif job.one_host:
            self._folder = PosixDirectory(tempfile.gettempdir())
        elif job.launcher == "srun" and (nodes := env.get("SLURM_STEP_NODELIST")):
            self._master, self._port = first_node(nodes), 20000 + int(self._name, 16) % 12000
        else:
            self._folder = folder
        self._agent = bool(self._port) and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.local = job.one_host or (bool(self._port) and is_loopback(self._master))

    @property
    def advice(self) -> str:
        if self._folder is None or self.local:
            return ""
        return (
            f" Ranks meet through {self._folder.location}. If hosts do not share it, set MASTER_ADDR and MASTER_PORT."
        )

    @contextlib.contextmanager
    def host(self) -> Iterator[tuple[socket.socket, Address]]:
        """On rank 0, listen and publish the address. Yield the listening socket and the address."""
        fixed = bool(self._port) and not self._agent
        with listen(self.local, self._port if fixed else 0) as listener, contextlib.ExitStack() as stack:
            address = self._address(listener.getsockname()[1], self._name if fixed else new_token())
            if self._agent:
                self._agents_store().set(self._key, msgspec.json.encode(address))
            elif self._folder is not None:
                self._folder.make()
                self._folder.remove_file(self._key)
                self._folder.publish(self._key, msgspec.json.encode(address), durable=False)
                stack.callback(self._folder.remove_file, self._key)
            yield listener, address

    def find(self) -> Address | None:
        """On another rank, return rank 0's address, or None if it is not published yet."""
        if self._agent:
            store = self._agents_store()
            published = store.get(self._key) if store.check([self._key]) else None
        elif self._folder is not None:
            # Listing the folder makes a network filesystem forget that the file was absent.
            listed = self.local or self._key in self._folder.names()
            published = self._folder.read(self._key, 4096) if listed else None
        else:
            return self._address(self._port, self._name)
        return msgspec.json.decode(published, type=Address) if published else None

    def _address(self, port: int, token: str) -> Address:
        hosts = ["127.0.0.1"] if self.local else [self._master or socket.gethostname()]
        return Address(hosts, port, token)

    def _agents_store(self) -> Any:
        """Return a client of torchrun's own Store, which occupies MASTER_PORT."""
        if self._store is None:
            from torch.distributed import TCPStore

            host = "127.0.0.1" if self.local else self._master
            self._store = TCPStore(host, self._port, timeout=timedelta(seconds=self._timeout))
        return self._store

"""Start the processes that run ranks, and leave none of them behind."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import msgspec

from shardkeep._bench.control import ADDRESS_VARIABLE, Address, is_loopback, is_this_host
from shardkeep._bench.settings import Settings
from shardkeep._errors import CheckpointError

_PASSED_ON = ("AWS_", "GOOGLE_", "AZURE_", "SHARDKEEP_", "PYTHONPATH", "GLOO_SOCKET_IFNAME")
_GRACE = 5.0
_TAIL = 3000


def uses_mpi(settings: Settings) -> bool:
    """Return whether mpirun starts the ranks. It listens on every interface, so local ranks use it only if asked."""
    asked = bool(settings.hosts and (settings.mpi_params or settings.mpi_bin != "mpirun"))
    return not settings.simulate and (asked or not is_local(settings))


def is_local(settings: Settings) -> bool:
    return settings.simulate or all(is_this_host(host.name) for host in settings.hosts)


def worker_command(mode: str, count: int, timeout: float) -> list[str]:
    return [sys.executable, "-m", "shardkeep._bench.worker", mode, str(count), f"{timeout:g}"]


def mpi_command(settings: Settings, timeout: float) -> list[str]:
    counts: dict[str, int] = {}
    for host in settings.hosts:
        name = "localhost" if is_local(settings) else host.name
        counts[name] = counts.get(name, 0) + host.ranks
    hosts = ",".join(f"{name}:{count}" for name, count in counts.items())
    command = [settings.mpi_bin, "-n", str(settings.processes)]
    if _is_hydra(settings.mpi_bin):  # Hydra passes on the whole environment, and needs none of Open MPI's flags
        command += ["-hosts", hosts]
    else:
        command += ["--host", hosts]
        command += ["--bind-to", "none"] * ("--bind-to" not in settings.mpi_params)  # a rank has several threads
        command += ["--oversubscribe"] * settings.oversubscribe + ["--allow-run-as-root"] * settings.allow_run_as_root
        for name in sorted({ADDRESS_VARIABLE, *(name for name in os.environ if name.startswith(_PASSED_ON))}):
            command += ["-x", name]
    return [*command, *settings.mpi_params, *worker_command("mpi", settings.processes, timeout)]


def _is_hydra(program: str) -> bool:
    try:
        answer = subprocess.run([program, "--version"], capture_output=True, timeout=10, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"HYDRA" in answer.stdout or b"Intel(R) MPI" in answer.stdout


def own_addresses(settings: Settings) -> list[str]:
    """Return the addresses at which the other hosts may reach this one: its interfaces towards them, then its name."""
    if is_local(settings):
        return ["127.0.0.1"]
    found = []
    for host in [host for host in settings.hosts if not is_this_host(host.name)][:2]:
        with contextlib.suppress(OSError):
            family, kind, _, _, address = socket.getaddrinfo(host.name, 22, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # this only picks a route, and sends nothing
                found.append(probe.getsockname()[0])
    return list(dict.fromkeys([*sorted(found, key=is_loopback), socket.gethostname()]))


class Launch:
    """A command in a session of its own, so that Ctrl-C reaches the supervisor alone."""

    def __init__(self, command: Sequence[str], address: Address) -> None:
        self.name = "The process that runs the local ranks" if command[0] == sys.executable else command[0]
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        env = {**os.environ, ADDRESS_VARIABLE: msgspec.json.encode(address).hex()}
        env.setdefault("OMP_NUM_THREADS", "1")
        try:
            self._process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            self._output.close()
            raise CheckpointError(
                f"Cannot run {command[0]}: {error.strerror}. Install Open MPI or give its path with --mpi-bin, or "
                "start the ranks with torchrun or srun."
            ) from error

    def status(self) -> int | None:
        return self._process.poll()

    def output(self) -> str:
        descriptor = self._output.fileno()
        start = max(0, os.fstat(descriptor).st_size - _TAIL)
        return os.pread(descriptor, _TAIL, start).decode(errors="replace").strip()

    def end(self, timeout: float) -> None:
        """Wait for `timeout` seconds, then send SIGTERM, then SIGKILL. On SIGTERM the command kills its own ranks."""
        process = self._process
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        if process.poll() is None:
            process.terminate()
            process.send_signal(signal.SIGCONT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)
        if process.poll() != 0:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)
        self._output.close()

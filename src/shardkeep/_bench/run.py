"""Run a benchmark. This process supervises; the ranks are in processes that it starts or joins."""

from __future__ import annotations

import contextlib
import shlex
import signal
import threading
from collections.abc import Callable, Iterator

import msgspec

from shardkeep._bench import checks, control, launch, rank
from shardkeep._bench.control import Address
from shardkeep._bench.launch import Launch
from shardkeep._bench.measured import Results
from shardkeep._bench.phases import Phases
from shardkeep._bench.rendezvous import Launched, Rendezvous, launched
from shardkeep._bench.settings import Settings
from shardkeep._bench.sizing import amount, sizes
from shardkeep._bench.supervisor import Supervisor
from shardkeep._errors import CheckpointError
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import directory_at

_LEAST_TO_ANSWER = 3.0
_FILES_A_THREAD = 6  # both ends of a connection to the Store, and two descriptors each for two files


def run(settings: Settings, show: Callable[[str], None]) -> Results | None:
    """Run the benchmark, and return its results.

    In a launcher's job, the ranks other than 0 return None, or exit the process if the job fails.
    """
    job = _job(settings)
    folder = directory_at(settings.folder, None, settings.timeout)
    timeout = _time_to_answer(settings, job)
    rendezvous = Rendezvous(job, folder, timeout) if job else None
    if job and rendezvous and job.rank:
        rank.serve(rendezvous.find, range(job.rank, job.rank + 1), timeout + 2, rendezvous.advice)
        return None
    show(f"checking: {settings.model.name} on {settings.processes} ranks, in {folder.location}")
    _check_here(settings, folder, job)
    # A rank on another host may have another working directory, or another home.
    shared = msgspec.structs.replace(settings, folder=folder.location)
    local = rendezvous.local if rendezvous else launch.is_local(settings)
    with contextlib.ExitStack() as stack:
        if rendezvous:
            listener, address = stack.enter_context(rendezvous.host())
        else:
            listener = stack.enter_context(control.listen(local))
            address = Address(launch.own_addresses(settings), listener.getsockname()[1], control.new_token())
        supervisor = Supervisor(shared, listener, address.token, show)
        stack.enter_context(_noting_signals(supervisor))
        stack.push(lambda kind, *_: supervisor.end(failed=kind is not None))
        show(f"starting the ranks: {_how(settings, job)}")
        own = msgspec.structs.replace(address, hosts=["127.0.0.1"]) if job else address
        supervisor.launch = Launch(_command(settings, job, timeout + 2), own)
        supervisor.wait_for_ranks(timeout, rendezvous.advice if rendezvous else "")
        return Phases(settings, supervisor, show).run(local, folder.is_object_store)


def describe(settings: Settings) -> str:
    """Return what `run` would do, without starting a rank or writing a file."""
    job, needs = _job(settings), sizes(settings)
    folder = directory_at(settings.folder, None, settings.timeout)
    lines = [f"Ranks: {_how(settings, job)}"]
    if not job and launch.uses_mpi(settings):
        lines.append(f"Command: {shlex.join(_command(settings, job, _time_to_answer(settings, job) + 2))}")
    lines.append(
        f"Work: write {settings.writes} and read {settings.reads} checkpoints of {amount(needs.total_bytes)} in "
        f"{folder.location}, then {'remove' if settings.cleanup else 'keep'} them"
    )
    try:
        _check_here(settings, folder, job, look=not folder.is_object_store)
    except CheckpointError as error:
        lines.append(f"Checks: it would be refused. {error}")
    else:
        lines.append("Checks: passed, as far as can be told before the ranks start")
    return "\n".join(lines)


def _job(settings: Settings) -> Launched | None:
    job = launched()
    if job is None or job.size == 1:  # one task of a scheduler may start the ranks itself
        return None
    if settings.simulate:
        raise CheckpointError(f"--simulate runs all ranks in one process, but {job.launcher} started {job.size}.")
    if job.size != settings.processes:
        raise CheckpointError(
            f"{job.launcher} started {job.size} ranks, but --num-processes is {settings.processes}. Make them equal."
        )
    return job


def _time_to_answer(settings: Settings, job: Launched | None) -> float:
    imports_first = job.launcher == "torchrun" if job else not launch.uses_mpi(settings)
    return settings.import_timeout if imports_first else max(settings.timeout, _LEAST_TO_ANSWER)


def _how(settings: Settings, job: Launched | None) -> str:
    if job:
        return f"{job.size} that {job.launcher} started"
    if settings.simulate:
        return f"{settings.processes} threads of one local process"
    if launch.uses_mpi(settings):
        return f"{settings.processes} through {settings.mpi_bin}"
    return f"{settings.processes} local processes"


def _command(settings: Settings, job: Launched | None, timeout: float) -> list[str]:
    if job:  # rank 0 gets a process of its own, so that this one can name it if it hangs
        return launch.worker_command("fork", 1, timeout)
    if launch.uses_mpi(settings):
        return launch.mpi_command(settings, timeout)
    return launch.worker_command("threads" if settings.simulate else "fork", settings.processes, timeout)


def _check_here(settings: Settings, folder: Directory, job: Launched | None, look: bool = True) -> None:
    """Make the checks that need no rank. Each host repeats them once the ranks have started."""
    needed = 64 + settings.processes * (_FILES_A_THREAD if settings.simulate else 2)
    if (limit := control.allow_many_files()) < needed:
        raise CheckpointError(
            f"{settings.processes} ranks need {needed:,} open files in one process, and the limit is {limit:,}. Raise "
            "it with ulimit -n."
        )
    if job:
        return
    if not launch.is_local(settings):
        checks.check_fit(settings, sizes(settings), {})
        return
    host = rank.host_name()
    surveys = {host: checks.survey(settings, folder)} if look and not folder.is_object_store else {}
    checks.check_fit(settings, sizes(settings, [host] * settings.processes), surveys)
    if surveys:
        checks.check_readable(settings, list(surveys.values()))


@contextlib.contextmanager
def _noting_signals(supervisor: Supervisor) -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into a flag on the supervisor.

    A launcher sends SIGTERM when a rank dies, and the supervisor must live to name that rank and end the others.
    """
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:
                before[number] = signal.signal(number, lambda *_: setattr(supervisor, "terminated", True))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

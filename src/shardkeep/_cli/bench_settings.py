"""Turn the flags of `shardkeep bench` into settings, and refuse those that make no sense."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import shlex
import tempfile
from typing import Any

from shardkeep._bench.hf_config import read_model
from shardkeep._bench.settings import Settings, assign_hosts
from shardkeep._bench.workload import LLAMAS, Layout, Model
from shardkeep._cli.bench_flags import Flags
from shardkeep._errors import CheckpointError, log
from shardkeep._formats.native.manifest import MAX_RANKS

LEVELS = ("DEBUG", "VERBOSE", "INFO", "STATUS", "WARNING", "ERROR", "CRITICAL")
_ACCELERATOR_GIB = {"b200": 180, "mi355": 288}  # in GiB, like all of MLPerf's sizes
_PARAMS: dict[str, tuple[str, type]] = {
    "model.parallelism.tensor": ("tp", int),
    "model.parallelism.pipeline": ("pp", int),
    "model.parallelism.data": ("dp", int),
    "model.parallelism.zero_stage": ("zero", int),
    "checkpoint.checkpoint_folder": ("folder", str),
    "checkpoint.num_checkpoints_write": ("writes", int),
    "checkpoint.num_checkpoints_read": ("reads", int),
    "checkpoint.time_between_checkpoints": ("pause", float),
}


def settings_from(flags: Flags) -> Settings:
    flags = _with_params(flags)
    _check(flags)
    name = flags.model.strip().lower()
    model, usual = LLAMAS[name] if name in LLAMAS else (read_model(flags.model), None)
    layout = _layout(flags, model, usual)
    processes = flags.processes or layout.ranks
    settings = Settings(
        model=model,
        layout=layout,
        processes=processes,
        hosts=assign_hosts(flags.hosts or [], processes, flags.oversubscribe),
        host_memory=None if flags.memory is None else math.ceil(flags.memory * 2**30),
        folder=_folder(flags.folder, model.name) if flags.folder else "",
        results_dir=_absolute(flags.results_dir or os.path.join(tempfile.gettempdir(), "mlperf_storage_results")),
        writes=flags.writes,
        reads=(flags.writes or 10) if flags.reads is None else flags.reads,
        scale=flags.scale,
        simulate=flags.simulate,
        cleanup=flags.cleanup,
        timeout=flags.timeout,
        pause=0.0 if flags.simulate else flags.pause,
        division="closed" if flags.closed else "open" if flags.open else None,
        accelerator=flags.accelerator and flags.accelerator.lower(),
        mpi_bin=flags.mpi_bin,
        mpi_params=_mpi_params(flags),
        oversubscribe=flags.oversubscribe,
        allow_run_as_root=flags.allow_run_as_root,
    )
    for flag, path in (("--checkpoint-folder", settings.folder), ("--results-dir", settings.results_dir)):
        try:
            path.encode()
        except UnicodeEncodeError:
            raise CheckpointError(f"{path} is not UTF-8, so it cannot be sent to the ranks. Change {flag}.") from None
    _check_rules(flags, settings, usual)
    return settings


def _with_params(flags: Flags) -> Flags:
    changes: dict[str, Any] = {}
    for param in flags.params or []:
        key, _, value = param.partition("=")
        key = key.lstrip("+").removeprefix("workload.")
        if key == "checkpoint.fsync" and value.lower() == "true":
            continue
        if key not in _PARAMS:
            raise CheckpointError(f"--params cannot set {key!r}. It takes {', '.join(_PARAMS)}.")
        name, kind = _PARAMS[key]
        try:
            changes[name] = kind(value)
        except ValueError:
            raise CheckpointError(f"{key} in --params cannot be {value!r}.") from None
    return dataclasses.replace(flags, **changes)


def _check(flags: Flags) -> None:
    for flag, value, least, most in [
        ("--num-processes", flags.processes, 1, MAX_RANKS),
        ("--num-checkpoints-write", flags.writes, 0, 10**6),
        ("--num-checkpoints-read", flags.reads, 0, 10**6),
        ("--loops", flags.loops, 1, 10**6),
        ("--pause", flags.pause, 0, 10**6),
        ("--tp", flags.tp, 1, MAX_RANKS),
        ("--pp", flags.pp, 1, MAX_RANKS),
        ("--dp", flags.dp, 1, MAX_RANKS),
        ("--zero", flags.zero, 1, 3),
    ]:
        if value is not None and not least <= value <= most:
            raise CheckpointError(f"{flag} must be from {least} to {most:,}, not {value}.")
    for flag, value, most in [
        ("--scale", flags.scale, 1),
        ("--timeout", flags.timeout, 10**6),
        ("--client-host-memory-in-gb", flags.memory, 10**6),
    ]:
        if value is not None and not 0 < value <= most:
            raise CheckpointError(f"{flag} must be above 0 and at most {most:,}, not {value:g}.")
    if flags.open and flags.closed:
        raise CheckpointError("Give --open or --closed, not both.")
    if flags.exec_type.lower() != "mpi":
        raise CheckpointError(f"--exec-type can only be mpi, not {flags.exec_type!r}. Run this inside the container.")
    if flags.log_level.upper() not in LEVELS:
        raise CheckpointError(f"--stream-log-level is one of {', '.join(LEVELS)}, not {flags.log_level!r}.")
    if flags.accelerator is not None and flags.accelerator.lower() not in _ACCELERATOR_GIB:
        raise CheckpointError(f"--accelerator-type is {' or '.join(_ACCELERATOR_GIB)}, not {flags.accelerator!r}.")
    if flags.results_dir and _is_url(flags.results_dir):
        raise CheckpointError("--results-dir must be a local directory, not a URL.")
    if flags.dlio is not None:
        log.warning("--dlio-bin-path (-dp) has no effect, since DLIO is not used. The number of replicas is --dp.")


def _layout(flags: Flags, model: Model, usual: Layout | None) -> Layout:
    tp, pp = flags.tp or (usual.tp if usual else 1), flags.pp or (usual.pp if usual else 1)
    dp = flags.dp or (usual.dp if usual else 1)
    if pp > model.layers:
        raise CheckpointError(f"--pp is {pp}, but {model.name} has only {model.layers} layers.")
    if model.heads % tp:
        raise CheckpointError(f"--tp is {tp}, which does not divide the {model.heads} heads of {model.name}.")
    if flags.processes and flags.processes > tp * pp * dp:
        if flags.dp:
            raise CheckpointError(f"TP {tp} x PP {pp} x DP {dp} has {tp * pp * dp} ranks, not {flags.processes}.")
        dp, spare = divmod(flags.processes, tp * pp)
        if spare:
            raise CheckpointError(
                f"{flags.processes} processes are not a multiple of TP x PP = {tp * pp}. Use {dp * tp * pp} or "
                f"{(dp + 1) * tp * pp}."
            )
    elif usual is None and not (flags.processes or flags.tp or flags.pp or flags.dp):
        raise CheckpointError("A config.json needs a layout. Give --num-processes, or --tp, --pp and --dp.")
    if tp * pp * dp > MAX_RANKS:
        raise CheckpointError(f"TP {tp} x PP {pp} x DP {dp} has more than {MAX_RANKS:,} ranks.")
    return Layout(tp, pp, dp, flags.zero or (usual.zero if usual else 3 if pp == 1 else 1))


def _check_rules(flags: Flags, settings: Settings, usual: Layout | None) -> None:
    broken = []
    if flags.closed and usual and settings.layout != usual:
        broken.append(f"--closed fixes {settings.model.name} at {usual.ranks} processes ({usual}). Use --open.")
    if flags.accelerator:
        needed = sum(map(settings.workload().bytes_of, range(settings.processes))) / 2**30
        if needed > (held := _ACCELERATOR_GIB[flags.accelerator.lower()] * settings.processes):
            broken.append(
                f"The {flags.accelerator} accelerators hold {held:,} GiB, and the state is {needed:,.0f} GiB."
            )
    for message in broken:
        if not flags.allow_invalid:
            raise CheckpointError(f"{message} To run it all the same, give --allow-invalid-params.")
        log.warning("%s", message)


def _mpi_params(flags: Flags) -> tuple[str, ...]:
    try:
        params = shlex.split(flags.mpi_params or "")
    except ValueError as error:
        raise CheckpointError(f"Cannot split --mpi-params into arguments: {error}.") from None
    if flags.mpi_btl not in (None, "auto"):
        params += ["--mca", "btl", f"{flags.mpi_btl},self"]
    return tuple(params)


def _is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][\w+]+:/", path) is not None


def _absolute(path: str) -> str:
    """Return an absolute path, since ranks on other hosts may start in another directory."""
    return os.path.join(os.getcwd(), expanded) if not os.path.isabs(expanded := os.path.expanduser(path)) else expanded


def _folder(given: str, name: str) -> str:
    return f"{(given if _is_url(given) else _absolute(given)).rstrip('/')}/{name}"

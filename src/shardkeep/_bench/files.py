"""The files that a run leaves, in the directory where MLPerf's tool would put them."""

from __future__ import annotations

import itertools
import os
from datetime import datetime
from pathlib import Path

import msgspec

from shardkeep._bench.page import page
from shardkeep._bench.summary import Summary
from shardkeep._errors import CheckpointError
from shardkeep._storage.posix import reporting


def check_results_dir(results_dir: str, model: str) -> None:
    """Refuse now what would otherwise lose the figures of a long run. Nothing is created."""
    wanted = Path(results_dir, "checkpointing", model)
    nearest = next(path for path in (wanted, *wanted.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise CheckpointError(f"Cannot write results: {nearest} is not a writable directory. Change --results-dir.")


def write_reports(summary: Summary, results_dir: str) -> Path:
    parent = Path(results_dir, "checkpointing", summary.model)
    stamp = datetime.fromisoformat(summary.start).strftime("%Y%m%d_%H%M%S")
    with reporting("write", str(parent)):
        parent.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            directory = parent / (stamp if attempt == 1 else f"{stamp}_{attempt}")
            try:
                directory.mkdir()
            except FileExistsError:
                continue
            break
        (directory / "summary.json").write_bytes(msgspec.json.format(msgspec.json.encode(summary)) + b"\n")
        (directory / "report.html").write_text(page(summary), encoding="utf-8")
    return directory

"""A run's reports: its files, the HTML page, and the tables that the page shares with the terminal."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from statistics import median

import msgspec

from shardkeep._bench import plots
from shardkeep._bench.plots import Bar, figure, text
from shardkeep._bench.sizing import amount
from shardkeep._bench.summary import STRAGGLING, Phase, Summary, Worker, spread
from shardkeep._errors import CheckpointError, name_ranks, some
from shardkeep._storage.posix import nearest_existing, reporting

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5b6577; --line: #dde1e8; --paper: #fff; --panel: #f4f6f9;
  --bar: #7aa7d9; --slow: #d9560b }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --faint: #9aa4b5; --line: #333b49; --paper: #14181f;
  --panel: #1d232d; --bar: #3f6fa8; --slow: #f0803c } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1120px;
  margin: 2rem auto; padding: 0 1.25rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin: 0 } h2 { margin: 0 } h3 { font-size: 1rem; margin: 1.5rem 0 0 }
p { margin: .2rem 0 .6rem } .faint, th { color: var(--faint); font-weight: 400 } .faint { font-size: .87rem }
aside { background: var(--panel); border-left: 4px solid var(--slow); padding: .6rem 1rem .1rem; margin: 1rem 0 }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 420px), 1fr)); gap: 0 3rem }
section { display: grid; grid-row: span 6; grid-template-rows: subgrid; max-width: 720px; margin-bottom: 2rem }
.headline { font-size: 2rem; font-weight: 600; margin: 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; margin-top: .4rem }
th, td { text-align: left; padding: .2rem .8rem .2rem 0; border-bottom: 1px solid var(--line); vertical-align: top }
th, td:not(:last-child) { white-space: nowrap }
svg { width: 100%; display: block } svg text { font-size: 12px; fill: var(--faint) }
.bar { fill: var(--bar) } .slow { fill: var(--slow) } .grid { stroke: var(--line) }
circle { fill: var(--ink); opacity: .65; pointer-events: none }
"""


def check_results_dir(results_dir: str, model: str) -> None:
    """Raise if the reports could not be written, before a long run and not after it. Nothing is created."""
    nearest = nearest_existing(os.path.join(results_dir, "checkpointing", model))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        raise CheckpointError(f"Cannot write results: {nearest} is not a writable directory. Change --results-dir.")


def write_reports(summary: Summary, results_dir: str) -> Path:
    """Write summary.json and report.html to a new directory, named as MLPerf's tool names it, and return that."""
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


def facts(summary: Summary) -> list[tuple[str, str]]:
    rows = [(name, text) for name, text in (("System", summary.system), ("Accelerator", summary.accelerator)) if text]
    rows += [
        ("Model", f"{summary.model}, {summary.layout}"),
        ("Ranks", f"{summary.num_processes:,} on {summary.num_hosts:,} host{'s' * (summary.num_hosts != 1)}"),
        ("Checkpoint", f"{amount(summary.total_bytes)} ({summary.total_bytes:,} bytes)"),
        ("Folder", summary.checkpoint_folder),
    ]
    if summary.write:
        rows.append(
            ("Writes", f"synced and committed; making the data took up to {summary.generation_share:.1%} of the time")
        )
    if summary.read:
        rows.append(("Reads", f"verified; cache {summary.cache or 'not checked'}"))
    return rows


def checkpoint_rows(phase: Phase) -> list[list[str]]:
    rows = [["Checkpoint", "Seconds", "GiB/s", "Slowest rank"]]
    for number, checkpoint in enumerate(phase.checkpoints, 1):
        slowest = f"{checkpoint.slowest_rank} on {phase.ranks[checkpoint.slowest_rank].host}"
        rows.append([str(number), figure(checkpoint.seconds), figure(checkpoint.gib_per_second), slowest])
    seconds = spread([checkpoint.seconds for checkpoint in phase.checkpoints])
    speed = spread([checkpoint.gib_per_second for checkpoint in phase.checkpoints])
    if len(phase.checkpoints) > 1:
        rows += [[name, figure(seconds[at]), figure(speed[at]), ""] for at, name in enumerate(("Mean", "Deviation"))]
    return rows


def stragglers(phase: Phase) -> str:
    """Return a sentence that names slow hosts, then slow ranks. If a few ranks hold a host up, it names those."""
    hosts = [
        host
        for host in sorted(phase.hosts, key=lambda host: -host.slowdown)
        if host.straggler and not 0 < sum(phase.ranks[rank].straggler for rank in host.ranks) <= len(host.ranks) / 2
    ]
    named = {host.host for host in hosts}
    ranks = sorted((rank for rank in phase.ranks if rank.straggler), key=lambda rank: -rank.slowdown)
    slow = [f"{host.host} ({host.slowdown:.1f}x)" for host in hosts]
    slow += [f"rank {rank.ranks[0]} on {rank.host} ({rank.slowdown:.1f}x)" for rank in ranks if rank.host not in named]
    return f"Stragglers, against the median: {some(slow, 3)}." if slow else "No stragglers."


def page(summary: Summary) -> str:
    """Return the report as one HTML page, which loads nothing and runs nothing."""
    title = text(f"Checkpoint benchmark: {summary.model}")
    notes = "".join(f"<p>{text(note)}</p>" for note in summary.notes)
    rows = "".join(f"<tr><th>{text(name)}</th><td>{text(value)}</td></tr>" for name, value in facts(summary))
    sections = "\n".join(_section(name, phase) for name, phase in summary.phases.items())
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{_STYLE}</style>
<h1>{title}</h1>
<p class="faint">{text(summary.start)}, shardkeep {text(summary.version)}</p>
<aside><p><strong>{text(summary.statement)}</strong></p>{notes}</aside>
<main>
{sections}
</main>
<h2>The run</h2>
<table>{rows}</table>
</html>
"""


def _section(name: str, phase: Phase) -> str:
    speed, deviation = spread([checkpoint.gib_per_second for checkpoint in phase.checkpoints])
    seconds, _ = spread([checkpoint.seconds for checkpoint in phase.checkpoints])
    speeds, times = [], []
    for number, checkpoint in enumerate(phase.checkpoints, 1):
        tip = f"Checkpoint {number}: {figure(checkpoint.gib_per_second)} GiB/s, {figure(checkpoint.seconds)} s"
        own = checkpoint.rank_seconds
        speeds.append(Bar(str(number), checkpoint.gib_per_second, tip))
        times.append(Bar(str(number), checkpoint.seconds, tip, dots=(min(own), median(own), max(own))))
    hosts = [
        _worker(host, label, [max(each.rank_seconds[rank] for rank in host.ranks) for each in phase.checkpoints])
        for host, label in zip(phase.hosts, _short([host.host for host in phase.hosts]), strict=True)
    ]
    ranks = [_worker(rank, str(rank.ranks[0]), []) for rank in phase.ranks]
    head, *body = checkpoint_rows(phase)
    table = _row(head, "th") + "".join(_row(row, "td") for row in body)
    orange = f"Orange: at least {STRAGGLING:g} times the median, in time and in time for each byte."
    blocks = [
        f'<div><h2>{name}</h2><p class="headline">{figure(speed)} GiB/s</p>'
        f'<p class="faint">Deviation {figure(deviation)} GiB/s. {figure(seconds)} s for a checkpoint.</p>'
        f"<p>{text(stragglers(phase))}</p></div>",
        _block("Speed of each checkpoint", "", plots.columns(speeds, "checkpoint", "GiB/s")),
        _block(
            "Time of each checkpoint",
            "Dots: when the fastest, the median and the slowest rank were done with their own bytes.",
            plots.columns(times, "checkpoint", "seconds"),
        ),
        _block("Time of each rank", orange, plots.columns(ranks, "rank", "seconds")),
        _block("Time of each host", "The mean time of its slowest rank. Dots: checkpoints.", plots.rows(hosts, "s")),
        _block("Figures", "", f"<table>{table}</table>"),
    ]
    return f"<section>{''.join(blocks)}</section>"


def _short(hosts: list[str]) -> list[str]:
    """Return the hosts' names without their domains, if the short names are still distinct."""
    names = [host.partition(".")[0] for host in hosts]
    return names if len(set(names)) == len(names) and not any(name.isdigit() for name in names) else hosts


def _worker(worker: Worker, label: str, dots: list[float]) -> Bar:
    took = f"{figure(worker.seconds)} s, {figure(worker.gib_per_second)} GiB/s"
    return Bar(label, worker.seconds, f"{worker.host}, {name_ranks(worker.ranks)}: {took}", worker.straggler, dots)


def _block(heading: str, legend: str, body: str) -> str:
    return f'<div><h3>{heading}</h3><p class="faint">{legend}</p>{body}</div>'


def _row(cells: Iterable[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{text(cell)}</{tag}>' for cell in cells)}</tr>"

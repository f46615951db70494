"""The words and tables that the terminal and the page share."""

from __future__ import annotations

from shardkeep._bench.checks import amount
from shardkeep._bench.plots import figure
from shardkeep._bench.summary import Phase, Summary, spread
from shardkeep._errors import some


def facts(summary: Summary) -> list[tuple[str, str]]:
    rows = [("System", summary.system)] if summary.system else []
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
    """Slow hosts, then slow ranks, each with the slowest first. Where a few ranks hold a host up, they are named."""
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

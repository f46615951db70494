"""`shardkeep inspect`."""

from __future__ import annotations

import dataclasses
import functools
import re
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from shardkeep._cli import output, progress
from shardkeep._cli.drawing import show_layouts
from shardkeep._cli.options import All, Json, Paths
from shardkeep._cli.output import Status, Style, Styled, counted, say
from shardkeep._cli.parts import show_parts
from shardkeep._cli.table import table
from shardkeep._cli.tree import Leaf, leaf_row, show_tree
from shardkeep._core.keys import matching
from shardkeep._errors import size, some

if TYPE_CHECKING:
    from shardkeep._core.tree import Layout
    from shardkeep._io.source import Source
    from shardkeep._tools.inspect import CheckpointInfo, EntryInfo
    from shardkeep._tools.layouts import LayoutInfo

_VALUE_WIDTH = 22
_NON_FINITE = re.compile(r'\{"float":"([0-9a-f]{16})"\}')

Keys = Annotated[
    list[str] | None,
    typer.Option("--keys", metavar="GLOB", help="Show only the keys that match, and what is below them. Repeatable."),
]
Layouts = Annotated[
    bool, typer.Option("--layouts", help="Draw which rank holds which part of each tensor, in place of the tree.")
]


def inspect(
    paths: Paths, keys: Keys = None, layouts: Layouts = False, everything: All = False, as_json: Json = False
) -> Status:
    """Show what a checkpoint holds.

    Prints a tree with sizes, dtypes and layouts, from the manifest alone. For a checkpoint on several nodes, it says
    which parts are here and where the rest was written. It also shows every other format that convert reads.

    \b
    Examples:
      shardkeep inspect ckpt
      shardkeep inspect ckpt --keys 'model/layers.0.*' --all
      shardkeep inspect ckpt --keys model/lm_head.weight --layouts
      shardkeep inspect /mnt/node0/ckpt /mnt/node1/ckpt

    Exit status: 0 shown, 1 the manifest is damaged, 2 bad usage or cannot run.
    """
    with progress.showing("Reading"):
        info, source, chosen, cuts = _read(paths, keys, layouts)
    if as_json:
        output.print_json(dataclasses.replace(info, entries=chosen), layouts=cuts)
        return Status.FINE
    _show_heading(info, everything)
    show_parts(info.parts, everything)
    if keys:
        say()
        say(f"{len(chosen):,} of {counted(len(info.entries), 'entry', 'entries')} selected:")
    if cuts is None:
        say()
        _show_entries(_leaves(chosen, source), everything)
    else:
        show_layouts(cuts, everything)
    return Status.FINE


def _read(
    paths: list[str], globs: list[str] | None, layouts: bool
) -> tuple[CheckpointInfo, Source, dict[str, EntryInfo], list[LayoutInfo] | None]:
    from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective
    from shardkeep._formats.registry import open_source
    from shardkeep._tools.inspect import describe
    from shardkeep._tools.layouts import layouts_of

    with Collective("inspect", DEFAULT_TIMEOUT) as call:
        doing = f"opening {some(paths, 4)}"
        source = call.run(lambda: open_source(paths, whole=False), doing)
        info = call.run(lambda: describe(source), doing)
        chosen = _matching(info.entries, globs) if globs else info.entries
        cuts = call.run(lambda: layouts_of(source, chosen), doing) if layouts else None
    return info, source, chosen, cuts


def _show_entries(leaves: Iterator[tuple[str, Leaf]], everything: bool) -> None:
    if everything:
        table((leaf_row(key, leaf) for key, leaf in leaves), right=[1])
    elif not show_tree(leaves):
        say()
        say(Styled("Some entries are not shown. Choose some with --keys GLOB, or list all with --all.", Style.DIM))


def _matching(entries: dict[str, EntryInfo], globs: list[str]) -> dict[str, EntryInfo]:
    chosen = matching(entries, globs, "--keys")
    return {key: entry for key, entry in entries.items() if key in chosen}


def _show_heading(info: CheckpointInfo, everything: bool) -> None:
    from shardkeep._formats.registry import FORMATS

    tensors = sum(entry.kind == "tensor" for entry in info.entries.values())
    others = counted(len(info.entries) - tensors, "other entry", "other entries")
    row = FORMATS[info.format]
    ranks = f" by {counted(info.world_size, 'rank')}" if row.has_ranks else ""
    rows = [
        ["saved", f"{info.committed_at:%Y-%m-%d %H:%M:%S} UTC{ranks}"],
        ["format", f"{row.title} {info.version}, save {info.save_id}" if info.version else row.title],
        ["size", f"{size(info.bytes)}: {counted(tensors, 'tensor')}, {others}"],
    ]
    if info.files:
        rows.append(["files", some(info.files, len(info.files) if everything else 8)])
    say(Styled(info.path, Style.BOLD))
    table(rows, indent=2)
    if not info.complete:
        say("  ", Styled("Not all of this checkpoint's files are here.", Style.NOTE))


def _leaves(entries: dict[str, EntryInfo], source: Source) -> Iterator[tuple[str, Leaf]]:
    from msgspec.structs import replace

    from shardkeep._core.tree import Tensor, Value

    @functools.cache
    def tensor(node: Tensor, stored: int, shards: int) -> Leaf:
        kind = f"{node.dtype} {list(node.shape)}"
        if node.same_as:
            return Leaf(None, kind, f"tied to {node.same_as}")
        if layout := source.layout(node):
            return Leaf(stored, kind, _describe(layout))
        return Leaf(stored, kind, "whole" if shards == 1 else f"{shards:,} shards")

    for key, entry in entries.items():
        node = source.tree[key]
        if isinstance(node, Tensor):
            yield key, tensor(replace(node, turn=0, split=1, rank=0), entry.bytes, entry.shards)
        elif isinstance(node, Value):
            encoded = source.inline_value(node)
            yield key, Leaf(None, "a value" if encoded is None else _preview(encoded), "")
        else:
            yield key, Leaf(None, "per rank", counted(entry.shards, "rank"))


def _preview(encoded: bytes) -> str:
    """Return a short form of a saved value. A tagged type would read badly, so it shows as "a value"."""
    text = encoded.decode(errors="replace")
    if match := _NON_FINITE.fullmatch(text):
        return f"= {struct.unpack('>d', bytes.fromhex(match[1]))[0]}"
    if text.startswith("{") or (text.startswith("[") and "{" in text):
        return "a value"
    return f"= {text if len(text) <= _VALUE_WIDTH else text[: _VALUE_WIDTH - 3] + '...'}"


def _describe(layout: Layout) -> str:
    fewest, most = min(map(len, layout.holders), default=1), max(map(len, layout.holders), default=1)
    ranks = f"{most:,} ranks" if fewest == most else f"{fewest:,} to {most:,} ranks"
    if len(layout.holders) <= 1:
        return f"whole on {ranks}" if most > 1 else "whole"
    axes = [str(axis) for axis, starts in enumerate(zip(*layout.offsets, strict=False)) if any(starts)]
    cut = f"{len(layout.holders):,} shards on {'dim' if len(axes) == 1 else 'dims'} {','.join(axes)}"
    return f"{cut}, each on {ranks}" if most > 1 else cut

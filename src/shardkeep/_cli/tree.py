"""Draw keys as a tree that fits a screen or two, however many there are.

Numbered siblings that hold the same things (layers, experts) fold into one. Branches then open from the top down for
as long as there is room.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardkeep._cli import output
from shardkeep._cli.output import Piece, Style, Styled, counted, size

_ROWS = 80
_SIBLINGS = 24

# A name keeps its separator, so "a.b" and "a/b" stay apart, and the names down a path join to give the key.
_NAMES = re.compile(r"[^./]*[./]|[^./]+")
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,17})([^0-9]*)\Z", re.DOTALL)


class Leaf(NamedTuple):
    """What is shown beside a key. Leaves fold together only if they are equal."""

    bytes: int | None
    type: str
    note: str


@dataclass(slots=True, eq=False)
class _Node:
    name: str
    leaf: Leaf | None = None
    children: dict[str, _Node] = field(default_factory=dict)
    count: int = 0
    bytes: int = 0
    form: int = 0  # equal for nodes with equal contents
    copies: int = 1
    shown: list[_Node] = field(default_factory=list)


def show_tree(leaves: Iterable[tuple[str, Leaf]]) -> bool:
    """Print the tree, and say whether it accounts for every leaf."""
    root = _Node("")
    for key, leaf in leaves:
        node = root
        for name in _NAMES.findall(key):
            node = node.children.get(name) or node.children.setdefault(name, _Node(name))
        if key.endswith("."):  # that name may also lead to longer keys
            node = node.children.setdefault("", _Node(""))
        node.leaf = leaf
    _measure(root, {})
    whole = _open(root)
    lines = ("├─ ", "└─ ", "│  ") if output.can_print("├─└│") else ("|- ", "`- ", "|  ")
    output.table([row for top in root.shown for row in _rows(top, "", "", lines)], right=[1])
    return whole


def _measure(root: _Node, forms: dict[object, int]) -> None:
    nodes = [root]
    for node in nodes:
        nodes += node.children.values()
    for node in reversed(nodes):
        if node.leaf:
            node.count, node.bytes = 1, node.leaf.bytes or 0
            node.form = forms.setdefault(node.leaf, len(forms))
            continue
        for child in node.children.values():
            node.count += child.count
            node.bytes += child.bytes
        node.form = forms.setdefault(tuple([(name, child.form) for name, child in node.children.items()]), len(forms))


def _open(root: _Node) -> bool:
    whole, room, waiting = True, _ROWS, deque([root])
    while waiting:
        node = waiting.popleft()
        children = _folded(node.children.values())
        # A lone child shares its parent's row, unless it stands for several.
        if node is not root and len(children) == 1 and children[0].copies == 1:
            only = children[0]
            node.name, node.leaf, node.children = node.name + only.name, only.leaf, only.children
            waiting.appendleft(node)
            continue
        if len(children) > _SIBLINGS + 1:
            whole, rest = False, children[_SIBLINGS:]
            count, total = sum(n.count * n.copies for n in rest), sum(n.bytes * n.copies for n in rest)
            children[_SIBLINGS:] = [_Node(f"and {sum(n.copies for n in rest):,} more", count=count, bytes=total)]
        if len(children) > room:
            whole = False
            continue
        room -= len(children)
        node.shown = children
        waiting += children
    return whole


def _folded(siblings: Iterable[_Node]) -> list[_Node]:
    groups: dict[object, list[tuple[re.Match[str] | None, _Node]]] = {}
    for node in siblings:
        match = _NUMBERED.match(node.name)
        groups.setdefault((match[1], match[3], node.form) if match else node, []).append((match, node))
    folded = []
    for group in groups.values():
        match, first = group[0]
        if match and len(group) > 1:
            first.name = f"{match[1]}{{{_runs(int(each[2]) for each, _ in group if each)}}}{match[3]}"
            first.copies = len(group)
        folded.append(first)
    return folded


def _runs(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    spans = [str(first) if first == last else f"{first}..{last}" for first, last in runs]
    return ",".join(spans if len(spans) <= 5 else [*spans[:3], "...", spans[-1]])


def _rows(node: _Node, lead: str, indent: str, lines: tuple[str, str, str]) -> Iterator[list[Piece]]:
    each = f"each of {node.copies:,}" if node.copies > 1 else ""
    if node.leaf:
        yield leaf_row(lead + node.name, node.leaf._replace(note=", ".join(filter(None, [node.leaf.note, each]))))
        return
    entries = Styled(counted(node.count, "entry", "entries"), Style.DIM)
    yield [lead + node.name, size(node.bytes) if node.bytes else "", entries, Styled(each, Style.DIM)]
    for child in node.shown:
        last = child is node.shown[-1]
        yield from _rows(child, indent + lines[last], indent + ("   " if last else lines[2]), lines)


def leaf_row(name: str, leaf: Leaf) -> list[Piece]:
    return [name, "" if leaf.bytes is None else size(leaf.bytes), leaf.type, Styled(leaf.note, Style.DIM)]

"""Draw keys as a tree that fits a screen or two, however many there are.

Numbered siblings that hold the same things (layers, experts) fold into one. Branches then open from the top down for
as long as there is room.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from shardkeep._cli import output
from shardkeep._cli.output import Piece, Style, Styled, counted
from shardkeep._cli.table import table
from shardkeep._core.tree import as_ranges
from shardkeep._errors import size

if TYPE_CHECKING:
    from rich.tree import Tree

_ROWS = 60
_SIBLINGS = 20
_GUIDES = ("  ", "│ ", "├ ", "└ ")  # These are half as wide as rich's own, which leaves room for deep keys.

# A name keeps its separator, so "a.b" and "a/b" stay apart, and the names down a path join to form the key.
_NAMES = re.compile(r"[^./]*[./]")
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,17})([^0-9]*)\Z", re.DOTALL)


class Leaf(NamedTuple):
    """The columns beside a key. Leaves fold together only if they are equal."""

    bytes: int | None
    type: str
    note: str


class _Node(msgspec.Struct, eq=False, gc=False):
    name: str
    leaf: Leaf | None = None
    children: dict[str, _Node] = {}
    count: int = 0
    bytes: int = 0
    form: int = 0  # Nodes with equal contents have the same number.
    copies: int = 1
    is_rest: bool = False  # The node stands for the siblings that are left out.
    shown: list[_Node] = []


def show_tree(leaves: Iterable[tuple[str, Leaf]]) -> bool:
    """Print the tree, and return whether it accounts for every leaf."""
    from rich.tree import Tree

    root = _Node("")
    branches = {"": root}
    for key, leaf in leaves:
        start = max(key.rfind("."), key.rfind("/")) + 1
        path, last = key[:start], key[start:]  # `last` is empty if the key ends in a dot
        node = branches.get(path)
        if node is None:
            node = root
            for name in _NAMES.findall(path):
                node = node.children.get(name) or node.children.setdefault(name, _Node(name))
            branches[path] = node
        node.children[last] = _Node(last, leaf)
    _measure(root, {})
    whole = _open(root)
    drawing = Tree("", hide_root=True)
    drawing.TREE_GUIDES = [_GUIDES]
    rows = list(_rows(root, drawing))
    table(([name, *row[1:]] for name, row in zip(output.render(drawing), rows, strict=True)), right=[1])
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
    """Choose the rows, and return whether they cover every leaf. Each top-level entry opens a whole level at a time."""
    root.shown = _capped(_folded(root.children.values()))
    whole, room = not any(node.is_rest for node in root.shown), _ROWS - len(root.shown)
    levels = deque([top] for top in root.shown)
    while levels:
        level = levels.popleft()
        opened = [_capped(_below(node)) for node in level]
        below = [child for children in opened for child in children]
        if len(below) > room:
            whole = False
        elif below:
            whole, room = whole and not any(node.is_rest for node in below), room - len(below)
            for node, children in zip(level, opened, strict=True):
                node.shown = children
            levels.append(below)
    return whole


def _below(node: _Node) -> list[_Node]:
    """Return the rows under a node. A lone child moves up into the node's own row."""
    children = _folded(node.children.values())
    while len(children) == 1 and 1 in (node.copies, children[0].copies):
        only = children[0]
        node.name, node.copies = node.name + only.name, node.copies * only.copies
        node.leaf, node.count, node.bytes = only.leaf, only.count, only.bytes
        children = _folded(only.children.values())
    return children


def _capped(siblings: list[_Node]) -> list[_Node]:
    rest = siblings[_SIBLINGS:]
    if len(rest) <= 1:
        return siblings
    count, total = sum(node.count * node.copies for node in rest), sum(node.bytes * node.copies for node in rest)
    name = f"and {sum(node.copies for node in rest):,} more"
    return [*siblings[:_SIBLINGS], _Node(name, count=count, bytes=total, is_rest=True)]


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
    spans = [str(start) if stop == start + 1 else f"{start}..{stop - 1}" for start, stop in as_ranges(list(numbers))]
    return ",".join(spans if len(spans) <= 5 else [*spans[:3], "...", spans[-1]])


def _rows(parent: _Node, drawing: Tree) -> Iterator[list[Piece]]:
    """Add the names below `parent` to `drawing`, and yield a row for each of them."""
    for node in parent.shown:
        times = f"x{node.copies:,}" if node.copies > 1 else ""
        if node.leaf:
            yield leaf_row(node.name, node.leaf, times)
        else:
            entries = Styled(counted(node.count, "entry", "entries"), Style.DIM)
            yield [node.name, size(node.bytes) if node.bytes else "", times, entries]
        yield from _rows(node, drawing.add(output.styled(node.name).text))


def leaf_row(name: str, leaf: Leaf, times: str = "") -> list[Piece]:
    return [name, "" if leaf.bytes is None else size(leaf.bytes), times, leaf.type, Styled(leaf.note, Style.DIM)]

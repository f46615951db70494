"""What a rank gets of the state that was kept per rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardkeep._core.tree import RankLocal, Value
from shardkeep._errors import StateError, name_ranks
from shardkeep._io.tensor_reads import ReadItem
from shardkeep._mapping.mapping import Mapping
from shardkeep._state import rng
from shardkeep._state.build import NOTHING, Builder
from shardkeep._state.findings import Findings
from shardkeep._state.options import LoadOptions
from shardkeep._state.records import Classes
from shardkeep._state.results import Supplied


class RankChooser:
    """Chooses whose state this rank gets. Its `builder` does so for the per-rank entries that it meets."""

    def __init__(
        self,
        saved: Mapping,
        classes: Classes,
        options: LoadOptions,
        findings: Findings,
        rank: int,
        world_size: int,
        read: Callable[[list[ReadItem]], None],
    ) -> None:
        self._saved, self._options, self._findings = saved, options, findings
        self._rank, self._world_size, self._read = rank, world_size, read
        self._same_size = saved.source.world_size == world_size
        self.builder = Builder(saved, classes, self.build)

    def choose(self, key: str, node: RankLocal, *, counts_for_all: bool = False) -> Supplied | None:
        """Put one rank's subtree in place of a per-rank entry, or else return what to use instead.

        `counts_for_all` is for a loader that counts the whole job's batches, as any did in a job of one rank.
        """
        findings, source = self._findings, self._saved.source
        if self._same_size and node.holds(self._rank):
            self._saved.take_from(key, self._rank)
            return None
        policy, first = self._options.policy(key, node.reason), node.ranks[0][0]
        if policy == "error" and counts_for_all and source.world_size == 1:
            policy = "first"
        change = f"saved by {name_ranks(node.holders())} of {source.world_size}, loaded on {self._world_size}"
        if policy == "first" or (policy == "error" and node.reason == "buffer"):
            if policy == "error":
                findings.notice(f"These buffers differed by rank ({change}). All ranks take rank {first}'s: {{}}.", key)
            elif node.reason == "rng" and self._world_size > 1:
                findings.notice(
                    "With per_rank='first', all ranks draw the same random numbers: {}. For distinct streams, give "
                    "per_rank as a dict that names the other keys only.",
                    key,
                )
            self._saved.take_from(key, first)
            return None
        if policy == "keep":
            findings.missing.append(key)
            return Supplied(NOTHING)
        if policy == "error" and node.reason != "rng":
            findings.problem(
                f"{key!r} differs by rank ({change}), so rank {self._rank} has no value of its own.",
                "Say what it gets: per_rank='first', per_rank='keep', or a function of the list of saved values.",
            )
            return Supplied(NOTHING)
        findings.loaded.append(key)
        if callable(policy):
            return Supplied(self._merge(key, node, policy))
        findings.notice(
            f"Random state cannot be resumed exactly ({change}). Each rank derives a new stream: {{}}.", key
        )
        state = source.rank_tree(first)[self._saved.stored_key(key)]
        seed = source.value(key, state) if isinstance(state, Value) else b""
        return Supplied(rng.derive(seed, self._rank, self._world_size))

    def build(self, key: str, node: RankLocal) -> Any:
        """The value for a per-rank entry that the target has no node for."""
        if self._same_size and not node.holds(self._rank):
            return NOTHING
        chosen = self.choose(key, node)
        return self.builder.build(key) if chosen is None else chosen.value

    def _merge(self, key: str, node: RankLocal, merge: Callable[[list[Any]], Any]) -> Any:
        builder = Builder(self._saved, self.builder.classes, self.build)
        values = builder.every_rank(key, node)
        self._saved.put_back(key, node)
        self._read(builder.read_items)
        try:
            return merge(values)
        except Exception as error:
            raise StateError(f"The per_rank function raised {type(error).__name__} for {key!r}: {error}") from error

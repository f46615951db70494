"""The load pipeline: match the target, check on all ranks, and only then read and restore."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from shardkeep._comm.collective import Collective
from shardkeep._errors import CheckpointError, log, some
from shardkeep._io.device_copy import Fence
from shardkeep._io.phases import Phases, log_load
from shardkeep._io.source import Source
from shardkeep._io.tensor_reads import ReadItem, Reads
from shardkeep._load import conventions, pretrained
from shardkeep._load.peer_files import PeerFiles
from shardkeep._mapping.streaming import check_equal
from shardkeep._state.capture import Capture
from shardkeep._state.held import HeldTensor, nodes_of
from shardkeep._state.markers import Shard
from shardkeep._state.match import Match
from shardkeep._state.meta import Allocator
from shardkeep._state.options import LoadOptions
from shardkeep._state.results import Restorer
from shardkeep._torch_internals import clear_caches


@dataclass(frozen=True)
class LoadReport:
    """What a load did on this rank. Keys are paths with `/` between their parts.

    Attributes:
        loaded: The entries that were filled or replaced.
        missing: The entries of the target that keep their own values.
        skipped: The saved entries that no rank asked for.
        bytes: The bytes of tensors that were read.
        peer_bytes: The bytes that came from other ranks, headers included.
        seconds: The time in each phase: "plan", "read" and "restore".
        files: The local path of each file that was saved with `files=`, or that lies beside another format's weights.
    """

    loaded: list[str]
    missing: list[str]
    skipped: list[str]
    bytes: int
    peer_bytes: int
    seconds: dict[str, float]
    files: dict[str, str]


class Load:
    """One rank's part in a load. Enter it around the collective, so that errors say whether the target was touched.

    With `verify_first`, everything is read twice, and damage is found before any target is touched.
    """

    def __init__(self, call: Collective, verify_first: bool = False) -> None:
        self.call, self._verify_first = call, verify_first
        self._phase = Phases("load")
        self._touched: Callable[[], bool] = lambda: False
        self._allocator: Allocator | None = None
        self._undo: pretrained.Undo = []

    def __enter__(self) -> Load:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, CheckpointError):
            error.target_modified = self._touched()
        if error and not self._touched():
            for undo in self._undo:
                undo()
            if self._allocator:
                self._allocator.undo()

    def run(
        self,
        state: Any,
        source: Source,
        peer_files: PeerFiles | None,
        options: LoadOptions,
        plan_reads: Callable[[Match, Fence], Reads] | None = None,
    ) -> LoadReport:
        with self._phase("plan"):
            match, reads, fence, skipped, files = self._plan(state, source, peer_files, options, plan_reads)
        with self._phase("read"):
            self._read(source, match, reads, fence)
        with self._phase("restore"):
            self._touched = lambda: True
            for tensor in match.filled_subclasses:
                clear_caches(tensor)
            Restorer(match.builder).restore(match.capture.root, match.result)
            self._finish(match)
        seconds, peer_bytes = self._phase.seconds, peer_files.peer_bytes if peer_files else 0
        log_load(self.call.rank, source.location, reads.bytes, seconds)
        loaded, missing = (list(dict.fromkeys(keys)) for keys in (match.findings.loaded, match.findings.missing))
        return LoadReport(loaded, missing, list(dict.fromkeys(skipped)), reads.bytes, peer_bytes, seconds, files)

    def _plan(
        self,
        state: Any,
        source: Source,
        peer_files: PeerFiles | None,
        options: LoadOptions,
        plan_reads: Callable[[Match, Fence], Reads] | None,
    ) -> tuple[Match, Reads, Fence, list[str], dict[str, str]]:
        call, doing = self.call, f"reading {source.location}"
        self._allocator = Allocator(options.device) if options.device else None
        capture = Capture(state, loading=True, allocator=self._allocator)

        # Reads that are planned by what the target holds must wait for the caller's streams.
        earlier = Fence(piece for held in capture.tensors for piece in held.pieces) if plan_reads else Fence()

        def read_now(read_items: list[ReadItem]) -> None:
            Reads(source, read_items).run(Fence())

        def match_target() -> Match:
            fitted = conventions.fit(source, capture, options.rename)
            arrange = partial(pretrained.arrange, capture, self._undo)
            return Match(capture, fitted, options, call.rank, call.world_size, read_now, arrange)

        match = call.run(match_target, doing)
        asked_by_any = self._pool_requests(match)

        def prepare() -> tuple[list[str], Reads, dict[str, str]]:
            skipped = match.add_extras(asked_by_any)
            self._initialize(match)
            reads = plan_reads(match, earlier) if plan_reads else Reads(source, match.read_items, call.rank)
            return skipped, reads, source.local_files

        skipped, reads, files = call.run(prepare, doing)
        if self._verify_first:  # the next round makes all ranks wait for this
            call.run(reads.check, doing)
        fence = Fence(item.target for item in match.read_items)
        # After this round, every rank's target fits, and every file that it needs is there.
        if peer_files and source.shares_files:
            peer_files.form_teams(reads.requests, source.data_files, options.share_reads)
        else:
            call.barrier()
        return match, reads, fence, skipped, files

    def _read(self, source: Source, match: Match, reads: Reads, fence: Fence) -> None:
        def read() -> None:
            reads.run(fence)
            check_equal(source, match.expected)

        call, targets = self.call, [item.target for item in match.read_items]
        self._touched = lambda: reads.touched or call.world_size > 1
        try:
            call.run(read, f"reading {source.location}")
        finally:
            if reads.touched:
                torch.autograd.graph.increment_version([target for target in targets if not target.is_inference()])
        call.barrier()

    def _initialize(self, match: Match) -> None:
        """Give values to whatever was on the meta device and will not be read."""
        if self._allocator is None:
            return
        findings, missing = match.findings, set(match.findings.missing)
        held = [each for each in nodes_of(match.capture.root) if isinstance(each, HeldTensor)]
        for each in held:
            if each.key in findings.resized and self._allocator.holds(_tensor_of(each)):
                for piece in each.pieces:
                    piece.detach().zero_()
        self._allocator.finish(
            [_tensor_of(each) for each in held if each.key not in missing],
            [_tensor_of(each) for each in held if each.key in missing and each.key not in findings.kept],
        )

    def _pool_requests(self, match: Match) -> set[str]:
        """Return the keys of the source that any rank asks for."""
        tree = match.saved.source.tree
        asked = {stored for key in match.asked for stored in match.saved.stored_keys(key)}
        if self.call.world_size > 1:
            mine = np.packbits(np.fromiter(map(asked.__contains__, tree), bool, len(tree))).tobytes()
            pooled = self.call.gather(mine, _union, (bytes, bytes))
            if pooled != mine:
                bits = np.unpackbits(np.frombuffer(pooled, np.uint8)).tolist()
                asked.update(key for key, bit in zip(tree, bits, strict=False) if bit)
        return asked

    def _finish(self, match: Match) -> None:
        """The last round. Each distinct warning is logged once, by the first rank that has it."""
        lines = [
            text.replace("{}", some(map(repr, dict.fromkeys(keys)))) for text, keys in match.findings.notices.items()
        ]
        speakers = self.call.gather(lines, _first_with_each, (list[str], dict[str, int]))
        for line in lines:
            if speakers.get(line) == self.call.rank:
                log.warning("%s", line)


def _tensor_of(held: HeldTensor) -> object:
    return held.obj.tensor if isinstance(held.obj, Shard) else held.obj


def _first_with_each(warnings: list[list[str]]) -> dict[str, int]:
    speakers: dict[str, int] = {}
    for rank, lines in enumerate(warnings):
        for line in lines:
            speakers.setdefault(line, rank)
    return dict(list(speakers.items())[:32])  # no flood from thousands of ranks


def _union(masks: list[bytes]) -> bytes:
    return bytes(np.bitwise_or.reduce([np.frombuffer(mask, np.uint8) for mask in set(masks)]))

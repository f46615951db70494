"""All that an integration may use beyond the public API. `integrations` and `megatron` import no other private module.

A change to a name here is checked against every integration, and a change to any other name need not be.
"""

from __future__ import annotations

from typing import Any

from shardkeep import _progress as progress
from shardkeep import _torch_internals as internals
from shardkeep._comm.channel import Channel
from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective, Reply, run_alone
from shardkeep._comm.process_groups import (
    check_timeout,
    collective_on,
    open_channel,
    open_collective,
    resolve_group,
    side_channel,
)
from shardkeep._core import keys
from shardkeep._core.boxes import Box, Shape, flat_boxes, intersect, whole
from shardkeep._core.dtypes import is_lossless
from shardkeep._core.tiling import cover_fault
from shardkeep._core.tree import STATEFUL, Branch, RankLocal, Tensor, Tree, Unsaved, Value, children_of
from shardkeep._errors import check_count, explain, log, name_ranks, some
from shardkeep._formats.hf_writer import WEIGHT_FILE
from shardkeep._formats.megatron import ASIDE, DCP_NOTE, NOTE
from shardkeep._formats.native import discovery
from shardkeep._formats.native import manifest as manifests
from shardkeep._formats.native.discovery import ManifestSummary
from shardkeep._formats.native.reader import THROUGH_DCP, require_native
from shardkeep._formats.registry import TRACKER, detect, open_source
from shardkeep._formats.torch_save.archive_reader import MAGIC
from shardkeep._io.device_copy import Fence
from shardkeep._io.phases import Phases, log_load
from shardkeep._io.source import Source
from shardkeep._io.tensor_reads import ReadItem, Reads, read_box
from shardkeep._io.torch_dtypes import DTYPE_NAMES, DTYPES, torch_dtype
from shardkeep._load.opening import open_together
from shardkeep._publishing.publisher import withdraw_versions
from shardkeep._publishing.subscriber import read_version
from shardkeep._save.async_save import PendingSave, start_async, wait_for_pending
from shardkeep._save.leftovers import clear_unfinished, uncommit
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.options import SaveOptions
from shardkeep._save.pipeline import Hooks, Save, run_save
from shardkeep._save.user_files import UserFiles
from shardkeep._state import values
from shardkeep._state.build import Builder
from shardkeep._state.containers import make_container
from shardkeep._state.held import HeldObject, HeldOptimizer, HeldPerRank, nodes_of
from shardkeep._state.loaders import counts_own_data, current_state, load_state
from shardkeep._state.modules import plain_name
from shardkeep._state.optimizers import GROUPS, STATE, local_optimizer, unwrapped
from shardkeep._state.options import Extra, LoadOptions, Policy
from shardkeep._state.records import GENERATOR, Classes, kind_of
from shardkeep._state.values import Encoder, is_stateful
from shardkeep._storage.base import ALIGN
from shardkeep._storage.bucket import SCHEMES
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory
from shardkeep._storage.paths import Path, StorageOptions, directory_at
from shardkeep._tools.live_model import adapter_state, describe
from shardkeep._training.for_trainers import FoundStep, TrainerCheckpointer

__all__ = [
    "ALIGN",
    "ASIDE",
    "DCP_NOTE",
    "DEFAULT_TIMEOUT",
    "DTYPES",
    "DTYPE_NAMES",
    "GENERATOR",
    "GROUPS",
    "MAGIC",
    "NOTE",
    "SCHEMES",
    "STATE",
    "STATEFUL",
    "TEMPORARY_PREFIX",
    "THROUGH_DCP",
    "TRACKER",
    "WEIGHT_FILE",
    "Box",
    "Branch",
    "Builder",
    "Channel",
    "Classes",
    "Collective",
    "Directory",
    "Encoder",
    "Extra",
    "Fence",
    "FoundStep",
    "HeldObject",
    "HeldOptimizer",
    "HeldPerRank",
    "Hooks",
    "LoadOptions",
    "LocalPlan",
    "ManifestSummary",
    "Path",
    "PendingSave",
    "Phases",
    "Policy",
    "RankLocal",
    "ReadItem",
    "Reads",
    "Reply",
    "Save",
    "SaveOptions",
    "Shape",
    "Source",
    "StorageOptions",
    "Tensor",
    "TrainerCheckpointer",
    "Tree",
    "Unsaved",
    "UserFiles",
    "Value",
    "adapter_state",
    "check_count",
    "check_timeout",
    "children_of",
    "clear_unfinished",
    "collective_on",
    "counts_own_data",
    "cover_fault",
    "current_state",
    "decode_value",
    "describe",
    "detect",
    "directory_at",
    "discovery",
    "encode_value",
    "explain",
    "flat_boxes",
    "internals",
    "intersect",
    "is_lossless",
    "is_stateful",
    "keys",
    "kind_of",
    "load_state",
    "local_optimizer",
    "log",
    "log_load",
    "make_container",
    "manifests",
    "name_of",
    "name_ranks",
    "nodes_of",
    "open_channel",
    "open_collective",
    "open_source",
    "open_together",
    "peek",
    "plain_name",
    "progress",
    "read_box",
    "read_version",
    "require_native",
    "resolve_group",
    "run_alone",
    "run_save",
    "side_channel",
    "some",
    "start_async",
    "torch_dtype",
    "uncommit",
    "unwrapped",
    "values",
    "wait_for_pending",
    "whole",
    "withdraw_versions",
]  # fmt: skip


def peek(path: Path) -> Source:
    """Open a checkpoint on this rank alone, for its tree and its notes. Its data may be on other nodes."""
    return run_alone("inspect", lambda: open_source(path, whole=False), f"opening {path}")


def encode_value(value: object) -> bytes:
    return Encoder(Classes(), arrays=True).encode(value, keys.ROOT)


def decode_value(encoded: bytes, key: str = keys.ROOT) -> Any:
    return values.decode(encoded, Classes(), key)


def name_of(key: str) -> Any:
    """Return the dict key or list position that the last part of a key stands for."""
    return keys.parse_component(keys.last(key), lambda encoded: decode_value(encoded, key))

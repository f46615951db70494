"""Route a real Megatron's checkpoint calls through shardkeep."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shardkeep import CheckpointError
from shardkeep._support import log
from shardkeep.megatron._choosing import NoDirectory
from shardkeep.megatron._claims import refuse_msc
from shardkeep.megatron._trackers import Tracking
from shardkeep.megatron.dist_checkpointing import core, serialization
from shardkeep.megatron.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

_TESTED = "0.15 to 0.21"
_PACKAGE = "megatron.core.dist_checkpointing"
#: Megatron's own async saves, up to 0.19, and NVRx's. Each has a module with the queue and `state_dict_saver`.
_ASYNC = {f"{_PACKAGE}.strategies": "async_utils", "nvidia_resiliency_ext.checkpointing.async_ckpt": "core"}
_NEEDED = ("save", "load", "load_common_state_dict", "check_is_distributed_checkpoint")
_ROUTED = (
    "save", "load", "load_common_state_dict", "load_content_metadata", "load_plain_tensors", "load_tensors_metadata",
    "load_sharded_metadata", "remove_sharded_tensors",
)  # fmt: skip
_QUEUE_METHODS = ("schedule_async_request", "maybe_finalize_async_calls", "get_num_unfinalized_calls", "close")

Function = Callable[..., Any]


def install() -> None:
    """Make the installed Megatron save and load through shardkeep. Call it on every rank, before any save or load.

    Its `dist_checkpointing` functions are replaced in every module that has imported them, and so are the methods of
    its async queue and of NVRx's. Its shard classes and strategy objects stay. If `megatron.training` can be imported,
    its `fsdp_dtensor` and `torch_dcp` formats are served too, and nodes with disks of their own get its tracker files.
    A second call does nothing.

    Raises:
        CheckpointError: If this Megatron lacks something that must be replaced. Nothing is replaced then.
    """
    try:
        real = importlib.import_module(_PACKAGE)
    except ImportError as error:
        raise CheckpointError(
            f"install() needs Megatron Core, which cannot be imported: {error}. Without it, use "
            "`from shardkeep.megatron import dist_checkpointing`."
        ) from error
    if Tracking.installed:
        return
    changes = _Changes()
    try:
        router = _Router(real)
        _route_functions(changes, router, real)
        _route_queues(changes, router)
        _route_loop(changes)
    except (AttributeError, ImportError) as error:
        version = getattr(sys.modules["megatron.core"], "__version__", "")
        raise CheckpointError(
            f"shardkeep cannot serve Megatron Core {version}, and has replaced nothing: {error}. It is tested with "
            f"{_TESTED}. Upgrade shardkeep, or install one of those releases."
        ) from error
    changes.apply()
    Tracking.installed = True
    log.info("Megatron's checkpoints go through shardkeep.")


class _Changes:
    """The patches to Megatron. They are collected first, so that all are made or none is."""

    def __init__(self) -> None:
        self._functions: dict[int, Function] = {}
        self._attributes: list[tuple[object, str, object]] = []

    def replace(self, original: Function, function: Function) -> None:
        """Replace a function in every module that has it, under any name."""
        self._functions[id(original)] = function

    def wrap(self, original: Function, wrapper: Function) -> None:
        """As `replace`, by a function that is given the original first."""
        self.replace(original, functools.wraps(original)(lambda *args, **given: wrapper(original, *args, **given)))

    def set(self, owner: object, name: str, value: object) -> None:
        getattr(owner, name)  # raises if Megatron has renamed it, since ours would then never be used
        self._attributes.append((owner, name, value))

    def apply(self) -> None:
        functions = self._functions
        for module in list(sys.modules.values()):
            if inspect.ismodule(module):
                names = vars(module)
                names.update({name: functions[id(old)] for name, old in list(names.items()) if id(old) in functions})
        for owner, name, value in self._attributes:
            setattr(owner, name, value)


def _optional(name: str) -> ModuleType | None:
    """Import a module, or return None: a module that cannot be imported cannot save anything either."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _route_functions(changes: _Changes, router: _Router, real: Any) -> None:
    strategy = importlib.import_module(f"{_PACKAGE}.strategies.torch").TorchDistLoadShardedStrategy
    ours: dict[str, Function] = {name: getattr(serialization, name) for name in _ROUTED}
    ours["check_is_distributed_checkpoint"] = core.check_is_distributed_checkpoint
    ours["get_default_load_sharded_strategy"] = lambda **_: strategy()
    for name, function in ours.items():
        if name in _NEEDED or hasattr(real.serialization, name) or hasattr(real, name):
            original = getattr(real.serialization, name, None) or getattr(real, name)
            changes.replace(original, router.route(original, function))


def _route_queues(changes: _Changes, router: _Router) -> None:
    """Replace the async queues' methods. Not the classes: the training loop may make its queue when it is imported."""

    def method(name: str) -> Function:
        def routed(self: object, *args: Any, **options: Any) -> Any:
            queue = vars(self).setdefault("_shardkeep", AsyncCallsQueue())
            return router.call(getattr(queue, name), *args, **options)

        return routed

    for package, name in _ASYNC.items():
        if module := _optional(f"{package}.{name}"):
            cls = module.AsyncCallsQueue
            for each in _QUEUE_METHODS:
                changes.set(cls, each, method(each))
            if hasattr(cls, "warmup_persistent_caller"):
                changes.set(cls, "warmup_persistent_caller", staticmethod(_start_no_worker))


def _route_loop(changes: _Changes) -> None:
    if not (module := _optional("megatron.training.checkpointing")):
        return
    from shardkeep.megatron import _loop  # it imports DCP, which takes a second

    loop = _loop.Loop(module)
    changes.wrap(module.save_checkpoint, loop.save_checkpoint)
    changes.wrap(module.load_checkpoint, loop.load_checkpoint)
    changes.wrap(module.load_args_from_checkpoint, loop.load_args)
    changes.wrap(module._get_checkpoint_format, loop.checkpoint_format)
    changes.set(module, "torch", _loop.torch_for_the_loop())
    changes.set(module, "FileSystemReader", _loop.Reader)
    queues = importlib.import_module("megatron.training.async_utils")
    changes.replace(queues.init_persistent_async_worker, _start_no_worker)
    if hasattr(queues, "get_save_and_finalize_callbacks"):
        changes.wrap(queues.get_save_and_finalize_callbacks, _loop.request_async)
        for saver in filter(None, (_optional(f"{package}.state_dict_saver") for package in _ASYNC)):
            changes.wrap(saver.save_state_dict_async_plan, _loop.plan_async)


def _start_no_worker(*_: object, **__: object) -> None:
    pass


class _Router:
    """Translates arguments, results and errors between a real Megatron's API and ours."""

    def __init__(self, real: Any) -> None:
        self._mapping = real.mapping
        theirs = real.core.CheckpointingException
        self._errors = {
            cls: type(cls.__name__, (cls, theirs), {}) for cls in (core.CheckpointingException, NoDirectory)
        }

    def call(self, function: Function, *args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except core.CheckpointingException as error:
            both = self._errors.get(type(error), type(error))
            raise both(str(error), ranks=error.ranks, target_modified=error.target_modified) from error.__cause__

    def route(self, original: Function, function: Function) -> Function:
        theirs, ours = inspect.signature(original), inspect.signature(function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in ours.values())

        @functools.wraps(original)
        def routed(*args: Any, **options: Any) -> Any:
            given = theirs.bind(*args, **options).arguments  # by name, since positions differ between releases
            given.pop("async_strategy", None)  # whichever queue it names is ours
            given.pop("cache_metadata", None)  # a manifest is quick to read
            refuse_msc(given.get("checkpoint_dir"))
            for name in [name for name in given if name not in ours and not takes_any]:
                if given.pop(name) != theirs.parameters[name].default:
                    raise CheckpointError(f"shardkeep does not know the argument {name!r} of {original.__name__}.")
            result = self.call(function, **given)
            if function in (serialization.load_tensors_metadata, serialization.load_sharded_metadata):
                return {key: self._their_shard(shard) for key, shard in result.items()}
            return result

        return routed

    def _their_shard(self, shard: Any) -> Any:
        cls = getattr(self._mapping, type(shard).__name__)
        return cls(
            **{each.name: vars(shard)[each.name] for each in dataclasses.fields(cls) if each.name in vars(shard)}
        )

"""`Subscriber`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardkeep._api.load import check_load_options, read_tree
from shardkeep._comm import clock
from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective, run_alone
from shardkeep._comm.interrupts import guarded
from shardkeep._comm.process_groups import check_timeout, is_timeout, resolve_group
from shardkeep._errors import CheckpointError, DamageError, NotFoundError, TimedOut, log
from shardkeep._formats import hf_writer
from shardkeep._formats.conversion import Conversion
from shardkeep._formats.foreign import local_files
from shardkeep._io.device_copy import Fence
from shardkeep._io.phases import Phases
from shardkeep._load.patching import Contents, Partial, Patching, check_sums
from shardkeep._load.pipeline import Load, LoadReport
from shardkeep._publishing.direct import DirectFeed
from shardkeep._publishing.folders import check_replaceable, write_folder
from shardkeep._publishing.stored import StoredFeed
from shardkeep._publishing.versions import DIRECT, Feed, Version
from shardkeep._save.async_save import open_after_pending
from shardkeep._save.user_files import UserFiles
from shardkeep._state.match import Match
from shardkeep._state.options import LoadOptions
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import Path, StorageOptions, directory_at
from shardkeep._tools.convert import DEFAULT_SHARD_SIZE
from shardkeep._tools.output_directory import staged

T = TypeVar("T")
OpenCall = Callable[[], Collective]
Files = Mapping[str, Path] | Path | None

_SLOWEST_POLL = 0.5  # seconds


class Subscriber:
    """Takes the versions of a `Publisher`, in any layout. It may start before the publisher, or at any time after.

    Each method waits for a version that is newer than the last one that it returned, and takes the newest.

    Args:
        address: The publisher's address.
        storage_options: Settings for an object store, beyond those in the environment.
        timeout: Seconds without progress, of the storage, the publisher or another rank, after which every rank raises.
        group: The ranks that take part in `pull`. By default all, or this process alone if there is no process group.
        collective: If false, this rank pulls by itself, even inside a job.

    Attributes:
        last_load: The report of the last `pull`.
    """

    def __init__(
        self,
        address: Path,
        *,
        storage_options: StorageOptions = None,
        timeout: float = DEFAULT_TIMEOUT,
        group: dist.ProcessGroup | None = None,
        collective: bool = True,
    ) -> None:
        check_timeout(timeout)
        if isinstance(address, str) and address.startswith(DIRECT):
            self._feed: Feed = DirectFeed(address, timeout)
        else:
            open_root = partial(directory_at, address, storage_options, timeout)
            self._feed = StoredFeed(run_alone("Subscriber", open_root, "reading settings", timeout))
        self._timeout, self._group, self._collective = timeout, group, collective
        self._given: Version | None = None
        self._damaged: set[str] = set()
        self._contents = Contents()
        self._pairs: Generator[Any, None, bool] | None = None
        self.last_load: LoadReport | None = None

    @guarded
    def pull(self, state: Any, *, timeout: float = 300, **options: Any) -> int:
        """Fill `state` in place with a version, and return its number. Every rank calls this.

        Args:
            state: The target, as for `load`. If it is as the last pull left it, only the changes are read.
            timeout: Seconds to wait for a version.
            **options: `device`, `allow_missing`, `allow_resized`, `extra`, `per_rank`, `cast`, `rename` and
                `share_reads`, as for `load`.

        Raises:
            TimeoutError: If no version comes in time.
            CheckpointError: If its `target_modified` is true, do not use the target until a pull has returned.
        """
        group = resolve_group(self._group, self._collective)

        def open_call() -> Collective:
            return open_after_pending("pull", self._feed.address, self._timeout, group)

        options = check_load_options(options, "pull", "timeout")
        return self._take(open_call, timeout, partial(self._load, open_call, state, options))[0]

    def _load(self, open_call: OpenCall, state: Any, options: dict[str, Any], version: Version) -> None:
        matching = LoadOptions(**options)
        planned: list[Patching] = []

        def plan_reads(match: Match, fence: Fence) -> Patching:
            held = Contents() if match.expected else self._contents  # memory that two keys share would be patched twice
            planned.append(Patching(source, match.read_items, held, fence, call.rank))
            return planned[0]

        with self._feed.holding(open_call, version), Load(call := open_call()) as loading, call:
            source, files = self._feed.open(call, version)
            report = loading.run(state, source, files, matching, plan_reads)
            call.gather(planned[0].partials, check_sums, (list[Partial], None))
        self._contents, self.last_load = planned[0].contents, report

    @guarded
    def pull_folder(self, path: Path, *, timeout: float = 300, key: str | None = None, files: Files = None) -> int:
        """Make a local folder the Hugging Face model of a version, and return its number. This process acts alone.

        The folder has the old version or the new one at every instant. Of the weights that are as the last call left
        them, only the changes are read.

        Args:
            path: A folder that is absent or empty, or that holds only what this method has written.
            timeout: Seconds to wait for a version.
            key: Where the model is in the published state. By default "model".
            files: The tokenizer and other files that go along: a folder, or a dict from names to paths.
        """
        folder = directory_at(path)
        run_alone("pull", partial(check_replaceable, folder), f"examining {folder.location}", self._timeout)

        def write(version: Version) -> None:
            since = clock.now()
            with self._converting(version, folder, key, files) as (call, job), staged(folder, True) as job.directory:
                work = partial(write_folder, job, folder, version.number, self._contents)
                contents = call.run(work, f"writing {folder.location}")
            self._contents = contents
            log.info("Pulled version %d to %s in %.2f s.", version.number, folder.location, clock.now() - since)

        return self._take(self._open_alone, timeout, write)[0]

    @guarded
    def pull_tensors(
        self, *, timeout: float = 300, key: str | None = None, files: Files = None
    ) -> tuple[int, Iterator[tuple[str, torch.Tensor]]]:
        """Return a version's number, and its weights by their names in Hugging Face files. This process acts alone.

        The iterator reads one whole CPU tensor at a time. Read it to its end before you close the subscriber or pull
        again. After an error, the next call returns all the weights again.

        Args:
            timeout: Seconds to wait for a version.
            key: Where the model is in the published state. By default "model".
            files: The model's config, unless the publisher had a model of transformers.
        """

        def read(version: Version) -> Generator[Any, None, bool]:
            since = clock.now()
            with self._converting(version, directory_at("."), key, files) as (call, job):
                planned = call.run(lambda: hf_writer.plan_model(job), f"reading {self._feed.address}")
                yield None
                for name, view in (each for tensors in planned.weights.values() for each in tensors.items()):
                    try:
                        tensor = call.run(partial(job.reader.tensor, view), f"reading {self._feed.address}")
                    except DamageError:
                        self._note_damage(call, version)
                        raise
                    yield name, tensor
            self._given = version
            log.info("Pulled the tensors of version %d in %.2f s.", version.number, clock.now() - since)
            return True

        def begin(version: Version) -> Generator[Any, None, bool]:
            next(pairs := read(version))
            return pairs

        number, pairs = self._take(self._open_alone, timeout, begin)
        self._given, self._pairs = None, pairs  # the engine may take only some of the weights
        return number, _to_the_end(pairs, number)

    def _open_alone(self) -> Collective:
        return Collective("pull", self._timeout)

    @contextlib.contextmanager
    def _converting(
        self, version: Version, directory: Directory, key: str | None, files: Files
    ) -> Iterator[tuple[Collective, Conversion]]:
        with self._feed.holding(self._open_alone, version), self._open_alone() as call:
            given = UserFiles(call.run(lambda: local_files(files), "reading files=")).bring_to_first(call, directory)
            source, _ = self._feed.open(call, version)
            yield call, Conversion(source, directory, key, None, DEFAULT_SHARD_SIZE, given)

    def _take(
        self, open_call: OpenCall, timeout: float, read: Callable[[Version], T], number: int | None = None
    ) -> tuple[int, T]:
        """Return `read` of the newest version that is whole. Every rank takes the same turns."""
        if timeout != 0 and not is_timeout(timeout):
            raise CheckpointError(f"timeout must be a finite number of seconds from 0 up, not {timeout!r}.")
        self._end_pairs()
        since, given, failure = clock.now(), self._given, None
        tried: Version | None = None
        is_modified, last_error = False, None
        try:
            while True:
                with open_call() as call:
                    found = call.run(self._feed.versions, f"asking {self._feed.address}") if call.rank == 0 else []
                    own = found, clock.now() - since, clock.now() - since >= timeout
                    found, waited, is_late = call.broadcast(own, tuple[list[Version], float, bool]) or own
                    if tried and tried.save_id in (each.save_id for each in found):  # or else it was only overtaken
                        self._note_damage(call, tried)
                        failure = failure or last_error
                    elif tried and is_late:
                        raise TimedOut(f"Each version of {self._feed.address} was replaced before it was read.")
                listed = {each.save_id for each in found}
                self._damaged &= listed
                newer = (each for each in found if not given or _is_newer(each, given, given.save_id in listed))
                usable = (each for each in newer if each.save_id not in self._damaged and number in (None, each.number))
                if (tried := next(usable, None)) is None:
                    if failure or is_late:
                        raise failure or self._nothing_came(timeout)
                    clock.sleep(max(0.005, min(waited / 10, _SLOWEST_POLL)))
                    continue
                try:
                    result = read(tried)
                except (DamageError, NotFoundError) as error:
                    last_error, is_modified = error, is_modified or error.target_modified
                    continue
                if failure and call.rank == 0:
                    log.warning("Version %d is taken, since a later one cannot be read. %s", tried.number, failure)
                self._given = tried
                return tried.number, result
        except BaseException as error:
            if isinstance(error, CheckpointError):
                is_modified = error.target_modified = is_modified or error.target_modified
            if is_modified or not isinstance(error, CheckpointError):
                self._given = None  # any whole version is better than what the target has
            raise

    def _note_damage(self, call: Collective, version: Version) -> None:
        self._damaged.add(version.save_id)
        if call.rank == 0:
            call.run(self._feed.report_damage, f"writing to {self._feed.address}")

    def _nothing_came(self, timeout: float) -> TimedOut:
        after = f" after version {self._given.number}" if self._given else ""
        damaged = " Some that are there could not be read." if self._damaged else ""
        self._damaged.clear()  # they may have been mended
        return TimedOut(f"No version{after} came from {self._feed.address} in {timeout:g} s.{damaged}")

    def _end_pairs(self) -> None:
        pairs, self._pairs = self._pairs, None
        if pairs:
            pairs.close()

    def close(self) -> None:
        """Let go of the connection, and of any version that is being read."""
        self._end_pairs()
        self._feed.close()

    def __enter__(self) -> Subscriber:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _to_the_end(pairs: Generator[T, None, bool], number: int) -> Iterator[T]:
    if not (yield from pairs):
        raise CheckpointError(
            f"The weights of version {number} were not all read before the Subscriber was closed or pulled again. "
            "Read them while it is open."
        )


def _is_newer(version: Version, given: Version, is_listed: bool) -> bool:
    """`is_listed` says whether `given` is still there. In a directory that was emptied, jobs count from 1 again."""
    is_later = version.position > given.position or (not is_listed and version.position[1] > given.position[1])
    return is_later and version.save_id != given.save_id


def read_version(subscriber: Subscriber, number: int, timeout: float) -> dict[Any, Any]:
    """Wait for one version, and return it as `read` would."""

    def read(version: Version) -> dict[Any, Any]:
        with subscriber._open_alone() as call:
            source, _ = subscriber._feed.open(call, version)
            return call.run(lambda: read_tree(source, None, Phases("load")), f"reading {source.location}")

    return subscriber._take(subscriber._open_alone, timeout, read, number)[1]

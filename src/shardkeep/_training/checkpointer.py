"""Numbered checkpoints under one root, for a training loop."""

from __future__ import annotations

import atexit
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Literal

import torch.distributed as dist

from shardkeep._api.load import check_load_options, load_from
from shardkeep._api.save import check_staging_bytes, warm_staging
from shardkeep._comm.collective import Collective, run_alone_or_here
from shardkeep._comm.interrupts import guarded
from shardkeep._comm.process_groups import (
    as_one_call,
    check_timeout,
    expect_collective,
    is_timeout,
    open_collective,
    resolve_group,
    side_channel,
)
from shardkeep._errors import CheckpointError, check_count
from shardkeep._formats.native import manifest as manifests
from shardkeep._load.pipeline import LoadReport
from shardkeep._runs.naming import DEFAULT_NAME, Naming, as_step, checked_step
from shardkeep._runs.retention import Retention
from shardkeep._runs.steps import Step
from shardkeep._runs.tier import Tier
from shardkeep._save.async_save import (
    PendingSave,
    has_failed,
    raise_or_log,
    raise_unseen,
    start_async,
    wait_for_pending,
)
from shardkeep._save.incremental import SavedFiles
from shardkeep._save.options import SaveOptions
from shardkeep._save.user_files import UserFiles
from shardkeep._storage.paths import Path, StorageOptions, directory_at
from shardkeep._training.agreement import Agreement
from shardkeep._training.restoring import Candidate, Restore
from shardkeep._training.signals import Signals
from shardkeep._training.step_save import SaveMetrics, Series, StepHooks
from shardkeep._training.tiers import Tiers
from shardkeep._training.uploads import Uploads


class Checkpointer:
    """Saves steps in the background, prunes old ones, and restores the latest. Every rank makes the same calls.

    Args:
        root: The directory for the steps. It belongs to one job at a time.
        name: A template for the name of a step's directory. By default it is "step-{step:08d}".
        keep_last: Keep this many of the latest steps. With no `keep_` option, all are kept.
        keep_every: Also keep the steps that are multiples of this.
        keep_best: Also keep this many steps with the best `metric`.
        best: Whether the "min" or the "max" metric is best.
        local_dir: A fast directory on each node. Steps commit there first, and are copied to `root` in the background.
        local_keep_last: How many of the latest steps `local_dir` keeps. The `keep_` options are for `root`.
        upload_every: With `local_dir`, copy every so many saves to `root`, besides those that `keep_every` or
            `keep_best` keeps. `close` copies the last one.
        link_unchanged: Do not store again the tensors that are as in the last save. Linked steps share any damage.
        files: Local files, by name, that commit with every step.
        replicas: How many nodes keep each byte: of `local_dir` if there is one, or else of `root`.
        overlap: Copy parameters and optimizer state beside the next forward and backward. See `save_async`.
        staging_bytes: A cap on the host memory that a save copies into.
        check_replicas: Compare, by hash, the tensors that several ranks hold under one key.
        check_finite: Fail a save that holds NaN or Inf in weights or optimizer state, before anything is pruned.
        preemption: On SIGTERM or SIGUSR1 to any rank, `after_step` saves and tells the loop to stop.
        save_every_seconds: `after_step` saves when this long has passed since the last save.
        continue_on_failure: A failed save is logged, and the next `save` does not raise it.
        on_save: Called on every rank, on the save's thread, with the figures of each committed save.
        storage_options: Settings for an object store, beyond those in the environment.
        timeout: Seconds without progress after which every rank raises.
        group: The ranks that take part.
        collective: If false, this rank acts by itself, even inside a job.

    Attributes:
        last_load: The report of the last `restore`, or None if that loaded nothing.
    """

    def __init__(
        self,
        root: Path,
        *,
        name: str = DEFAULT_NAME,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best: Literal["min", "max"] = "min",
        local_dir: Path | None = None,
        local_keep_last: int = 2,
        upload_every: int = 1,
        link_unchanged: bool = True,
        files: Mapping[str, Path] | None = None,
        replicas: int = 1,
        overlap: bool = False,
        staging_bytes: int | None = None,
        check_replicas: bool = True,
        check_finite: bool = False,
        preemption: bool = False,
        save_every_seconds: float | None = None,
        continue_on_failure: bool = False,
        on_save: Callable[[SaveMetrics], object] | None = None,
        storage_options: StorageOptions = None,
        timeout: float = 300,
        group: dist.ProcessGroup | None = None,
        collective: bool = True,
    ) -> None:
        check_timeout(timeout)
        check_staging_bytes(staging_bytes)
        naming, retention = Naming(name), Retention(keep_last, keep_every, keep_best, best)
        check_count("local_keep_last", local_keep_last)
        check_count("upload_every", upload_every)

        def tier(path: Path, retention: Retention) -> Tier:
            return Tier(directory_at(path, storage_options, timeout), naming, retention)

        def open_tiers() -> Tiers:
            local = None if local_dir is None else tier(local_dir, Retention(local_keep_last, named=False))
            return Tiers(tier(root, retention), local)

        self._tiers = run_alone_or_here("Checkpointer", open_tiers, "examining the root and local_dir", timeout)
        self._location = self._tiers.root.root.location
        SaveOptions(self._tiers.root.root, True, UserFiles(files), replicas)  # checks them
        if save_every_seconds is not None and not is_timeout(save_every_seconds):
            raise CheckpointError(f"save_every_seconds must be a positive number, not {save_every_seconds!r}.")
        if on_save is not None and not callable(on_save):
            raise CheckpointError(f"on_save must be a function, not {on_save!r}.")
        self._series = Series(self._tiers, on_save, SavedFiles() if link_unchanged else None)
        self._upload_every = upload_every
        self._files, self._replicas, self._check_replicas = files, replicas, check_replicas
        self._overlap, self._staging_bytes, self._check_finite = overlap, staging_bytes, check_finite
        self._continue_on_failure, self._timeout = continue_on_failure, timeout
        self._group_option, self._collective = group, collective
        self.last_load: LoadReport | None = None
        self._pending: PendingSave | None = None
        self._pending_step: int | None = None
        self._uploads_key, self._agreement_key = object(), object()
        self._closed = self._must_stop = self._stopped = False
        self._every_seconds, self._agrees_alone = save_every_seconds, self._group is None
        self._signals = Signals() if preemption else None
        self._agreement: Agreement | None = None
        if preemption or save_every_seconds:
            self._agreement = self._new_agreement()
            atexit.register(self._stop_watching)

    @property
    def _group(self) -> dist.ProcessGroup | None:
        return resolve_group(self._group_option, self._collective)

    def _new_agreement(self) -> Agreement:
        signals = self._signals
        channel = side_channel(self._group, self._agreement_key)
        return Agreement(channel, self._timeout, self._every_seconds, lambda: bool(signals and signals.received))

    def _joined(self, agreement: Agreement) -> Agreement:
        """Replace an agreement that was made before the process group."""
        if self._agrees_alone and self._group is not None:
            agreement.close()
            agreement = self._agreement = self._new_agreement()
            self._agrees_alone = False
        return agreement

    @guarded
    def save(
        self,
        step: int,
        state: Any,
        *,
        metric: float | None = None,
        files: Mapping[str, Path] | None = None,
        keep: Iterable[int] = (),
    ) -> PendingSave:
        """Start to save a step, after waiting for the save before and raising its error, if any.

        Args:
            step: The step's number. A step that exists is replaced.
            state: What `save` takes.
            metric: Ranks the step for `keep_best`. Only rank 0's value is used.
            files: Local files, by name, that commit with this step, besides the Checkpointer's own.
            keep: Steps that the root keeps until the next save, whatever the `keep_` options say. Only rank 0's
                value is used.
        """
        since = time.monotonic()
        expect_collective(lambda: self._open_save(step))
        self._wait_for_turn()
        return self._start_save(step, state, since, metric, files, keep)

    def _open_save(self, step: int) -> Collective:
        number = as_step(step)
        folder = self._tiers.first.folder(number or 0)
        return open_collective("save", folder.location, self._timeout, self._group, number)

    def _start_save(
        self,
        step: int,
        state: Any,
        since: float,
        metric: float | None = None,
        files: Mapping[str, Path] | None = None,
        keep: Iterable[int] = (),
    ) -> PendingSave:
        number = as_step(step)
        series = self._series
        folder = self._tiers.first.folder(number or 0)
        hooks = StepHooks(series, number or 0, since)
        if len(self._tiers.all) > 1 and series.uploads is None:
            channel, link = side_channel(self._group, self._uploads_key), series.saved_files is not None
            series.uploads = Uploads(self._tiers, self._upload_every, channel, self._timeout, link)

        def options() -> SaveOptions:
            checked_step(step)
            given = {**(self._files or {}), **files} if isinstance(files, Mapping) else files or self._files
            chosen = SaveOptions(folder, True, UserFiles(given), self._replicas, self._check_replicas)
            chosen.notes = {"step": number} | ({} if (score := _as_metric(metric)) is None else {"metric": score})
            if kept := sorted(set(map(checked_step, keep if isinstance(keep, Iterable) else [keep]))):
                chosen.notes["keep"] = kept
            chosen.earlier, chosen.check_finite = series.saved_files, self._check_finite
            chosen.is_step = True
            return chosen

        if self._pending:
            self._pending._dismiss()  # this save takes the place of one that failed
        self._pending, self._pending_step = PendingSave(self._open_save(step), folder.location, hooks), number
        if self._agreement:
            self._agreement.note_save()
        pending = start_async(self._pending, state, options, self._overlap, self._staging_bytes, since)
        if series.uploads and not threading.main_thread().is_alive():
            series.uploads.wait()  # Python no longer waits for threads once it runs `atexit` functions
        return pending

    @guarded
    def after_step(self, step: int, state: Any) -> bool:
        """Call this on every rank after every step, for `preemption` and `save_every_seconds`. It rarely waits.

        Returns True, on all ranks at the same step, when that step is durable and the loop should stop.
        """
        self._check_open()
        checked_step(step)
        if self._agreement is None or self._stopped:
            return self._stopped
        agreement = self._joined(self._agreement)
        passed = agreement.last.passed + 1

        def is_due(wait: bool) -> bool:
            request = agreement.at_step(passed, wait=wait)
            self._must_stop |= request.stop  # if this save fails and the loop goes on, the next step tries again
            return (request.save or self._must_stop) and self._pending_step != step

        expect_collective(lambda: self._open_save(step) if is_due(wait=False) else None)
        saves = is_due(wait=True)
        if self._must_stop:
            since = time.monotonic()
            # An earlier failure must not cost the last chance to save.
            if not self._finish_pending(raising=False) or self._pending_step != step:
                self._start_save(step, state, since).wait()
            if uploads := self._series.uploads:  # the local disks may go with the job
                uploads.add_last()
                uploads.wait()
            self._stopped = True
        elif saves:
            self.save(step, state)
        return self._stopped

    @guarded
    def restore(self, state: Any, *, step: int | None = None, required: bool = False, **options: Any) -> int | None:
        """Load the step that was committed last, or `step`, and return its number.

        The result is None only if the root holds nothing that looks like a checkpoint.

        Args:
            state: The target, as for `load`.
            step: The step to load. Without it, a damaged latest step is passed over with a warning.
            required: Raise if there is nothing to load.
            **options: `device`, `allow_missing`, `allow_resized`, `extra`, `per_rank`, `cast`, `rename` and
                `share_reads`, as for `load`.
        """
        options = {name: list(value) if isinstance(value, Iterator) else value for name, value in options.items()}

        def load(candidate: Candidate, verify_first: bool) -> None:
            self._load(candidate, state, options, verify_first)

        return self._restore(load, step, required, options)

    def _restore(
        self,
        load: Callable[[Candidate, bool], None],
        step: int | None,
        required: bool,
        options: Mapping[str, Any],
        any_format: bool = False,
    ) -> int | None:
        def open_call() -> Collective:
            return open_collective("restore", self._location, self._timeout, self._group, as_step(step))

        def run() -> Step | None:
            self.last_load = None
            with open_call() as call:
                if step is not None:
                    checked_step(step)
                check_load_options(
                    options, "restore", "step, required"
                )  # a mistake shows in the first run, and not at the first resume
                call.barrier()
            self._series.forget_files()
            leaves = any(map(options.get, ("allow_missing", "allow_resized")))
            leaves |= options.get("per_rank", "error") != "error"
            return Restore(self._tiers, open_call, load, as_step(step), leaves, any_format).run(required)

        expect_collective(open_call)
        self._wait_for_turn()
        if (restored := as_one_call(self._group, open_call, run)) is None:
            return None
        self._series.parent, self._pending_step = restored, None
        if self._agreement:
            self._agreement.note_save()
        return restored.step

    def _load(self, candidate: Candidate, state: Any, options: Mapping[str, Any], verify_first: bool) -> LoadReport:
        chosen, tier, fallback = candidate
        self.last_load = load_from(
            *(state, tier.folder(chosen.step), options, self._group, self._timeout),
            step=chosen.step,
            is_native=chosen.is_committed,
            fallback=fallback,
            verify_first=verify_first,
        )
        return self.last_load

    def warm(self, state: Any) -> None:
        """Allocate and pin the memory that saving `state` needs, so that the first save is as quick as the rest."""
        self._check_open()
        warm_staging(
            state,
            staging_bytes=self._staging_bytes,
            timeout=self._timeout,
            group=self._group_option,
            collective=self._collective,
        )

    def steps(self) -> list[int]:
        """The committed steps in this rank's directories, ascending. Any rank may call this alone."""

        def list_steps() -> list[int]:
            found = (step for catalog in self._tiers.catalogs_here() for step in catalog.here().steps)
            return sorted({step.step for step in found if step.state != "unknown"})

        return run_alone_or_here("steps", list_steps, f"listing {self._location}", self._timeout)

    def path(self, step: int) -> str:
        """A step's directory, for `load`, `read` and the rest: under the root, unless only `local_dir` has it."""
        number = checked_step(step)

        def find() -> str:
            *local, root = (catalog.folder(number) for catalog in self._tiers.catalogs_here())
            only_local = local and manifests.generations(local[0].names()) and not manifests.generations(root.names())
            return (local[0] if only_local else root).location

        return run_alone_or_here("path", find, f"listing {self._location}", self._timeout)

    def wait(self) -> None:
        """Wait until the last save is durable, or raise its error. Uploads from `local_dir` go on."""
        self._finish_pending(raising=True)

    def close(self, *, abort: bool = False) -> None:
        """Finish the last save and its upload, or with `abort` stop them on all ranks. Raises any unseen error."""
        self._close(abort, upload_last=True)

    @guarded
    def _close(self, abort: bool, upload_last: bool) -> None:
        self._closed = True
        try:
            if abort and self._pending and not self._pending.done():
                self._pending.abort()
            wait_for_pending()
            try:
                self._finish_pending(raising=True)
            finally:
                if uploads := self._series.uploads:
                    uploads.close(abort, upload_last)
        finally:
            atexit.unregister(self._stop_watching)
            self._stop_watching()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            # After an error the other ranks may not be closing, and a new upload would wait for them.
            self._close(False, upload_last=error is None or isinstance(error, SystemExit))
        except CheckpointError as failure:
            raise_or_log(failure, error, "save")

    def _stop_watching(self) -> None:
        if self._signals:
            self._signals.close()
        if self._agreement:
            self._agreement.close()

    def _check_open(self) -> None:
        if self._closed:
            raise CheckpointError("This Checkpointer is closed.")

    def _wait_for_turn(self) -> None:
        """Wait for the last save, and raise its error unless it was an interrupt, which the program has had."""
        self._check_open()
        wait_for_pending()
        self._check_open()  # a signal handler may have closed it meanwhile
        was_interrupted = self._pending is not None and self._pending._call.reason == "interrupt"
        self._finish_pending(raising=not (self._continue_on_failure or was_interrupted))

    def _finish_pending(self, *, raising: bool) -> bool:
        """Wait for the last save, and return whether it succeeded. True if there was none."""
        wait_for_pending()
        if self._pending is None or not has_failed(self._pending):
            return True
        self._pending_step = None
        if raising:
            raise_unseen(self._pending)
        return False


def _as_metric(metric: Any) -> float | None:
    try:
        score = None if metric is None else float(metric)
    except (TypeError, ValueError, RuntimeError):
        raise CheckpointError(f"metric must be a number, not {metric!r}.") from None
    return score if score is not None and math.isfinite(score) else None
